"""Primitives that keep values which would otherwise be computed again: sliding windows, and tables of indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from refcomp.analysis.dataflow import StoreBlock, common_depth
from refcomp.analysis.dependence import conflict
from refcomp.analysis.order import later, runs_before
from refcomp.analysis.solver import prove
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, condition, primitive
from refcomp.schedule.primitives import motion, regions
from refcomp.schedule.primitives.layouts import plain_accesses
from refcomp.schedule.primitives.operands import Which, pick, scope_named, scratch_only
from refcomp.spec.access import Access, inner_vars, reads_memory, window
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Layout, Load, Op, all_of, any_of, substitute, variables
from refcomp.spec.ir import Block, Body, Func, Store
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, find, map_children


def _overlaps(found: StoreBlock) -> list[tuple[int, int, Expr]]:
    """For each axis along which a shared loop slides a window: the loop's depth, the axis, and what is new."""
    write, depth = found.write, common_depth([found.write, *found.readers])
    rules, slides = write.simplifier, []
    for axis, (origin, extent) in enumerate(window([write], inner_vars([write], depth))):
        steps = rules.linear(origin).terms
        sliding = [(steps[x.var], at) for at, x in enumerate(write.loops[:depth]) if steps.get(x.var, 0) > 0]
        if sliding and isinstance(extent, Const) and (overlap := extent.value - min(sliding)[0]) > 0:
            at = min(sliding)[1]
            slides.append((at, axis, any_of([write.loops[at].var < 1, write.indices[axis] - origin >= overlap])))
        elif not sliding and isinstance(extent, Const):  # a window that moves by uneven steps, as in upsampling
            for at, loop in [(at, x) for at, x in enumerate(write.loops[:depth]) if x.var in variables(origin)][-1:]:
                end = substitute(origin, {loop.var: loop.var - 1}) + extent
                if prove(all_of([origin < end, origin + extent >= end]), write.loops):
                    slides.append((at, axis, any_of([loop.var < 1, write.indices[axis] >= end])))
    return sorted(slides, key=lambda slide: slide[:2])


@condition("windows that overlap", "Use compute_at first, under a loop whose iterations read overlapping parts.")
def sliding_window(found: StoreBlock) -> str | None:
    """A loop around the block and its readers moves the part that the block writes by less than its width."""
    if _overlaps(found):
        return None
    return f"No two iterations of a shared loop compute one element of {found.store.buffer.name}."


@condition(
    "a ring that is long enough", "Leave the buffer whole, or write the loops so that the window only moves forward."
)
def live_elements(found: StoreBlock, axis: int, length: int, depth: int) -> object:
    """Nothing is written to an element's place in the ring before the last use of that element."""
    write = found.write
    # Drop the folded axis, and look for a use of an element after the write of one a whole ring ahead of it.
    for use in (write, *found.readers):
        first, second = (replace(x, indices=(*x.indices[:axis], ZERO, *x.indices[axis + 1 :])) for x in (write, use))
        place = later(use.indices[axis], use.loops)
        passed = all_of([runs_before(write, use), write.indices[axis] >= place + length])
        if clash := conflict(first, second, [loop.var for loop in write.loops[:depth]], passed):
            return f"Elements {length} apart along axis {axis} are in use at once: {clash}"
    return None


ROLL = (scratch_only, plain_accesses, sliding_window, motion.unchanged_inputs, motion.ready_values, live_elements)


@primitive(needs=[*motion.PURE, *ROLL])
def rolling_buffer(func: Func, block: Block, write_buffer_index: Which) -> Func:
    """Skip the elements that the last iteration computed, and fold the outermost sliding axis into a ring."""
    buffer, old = pick(block, write_buffer_index, writes=True), motion.pure(func, block)
    scratch_only(func, buffer)
    plain_accesses(func, buffer)
    sliding_window(old)
    slides = _overlaps(old)
    depth, axis, _ = slides[0]
    # First the sliding window: the first iteration computes all of it, and later ones only what is new.
    guard = edit.open_parts([block.guard, *(test for _, _, test in slides)], old.write.loops)
    after = edit.replace(func, block, block.but(guard=guard))
    new = motion.pure(after, block)
    motion.ready_values(new, new.readers, depth)
    motion.ready_values(old, old.readers, depth)
    motion.unchanged_inputs([(func, old.inputs)], depth)
    # Then storage folding: one window is live at a time, so the index can be taken modulo its length.
    found: Sequence[Access] = [old.write, *old.readers]
    length = window(found, inner_vars(found, depth + 1))[axis][1]
    if not isinstance(length, Const):
        return after
    live_elements(new, axis, length.value, depth)
    ring = buffer.but(shape=(*buffer.shape[:axis], length, *buffer.shape[axis + 1 :]), layout=Layout())
    return edit.rebuffer(after, buffer, ring, lambda at: (*at[:axis], at[axis] % length, *at[axis + 1 :]))


@condition("axes within their extents", "Declare each axis with the extent that it really has.")
def honest_axes(found: StoreBlock) -> str | None:
    """The block's body depends on its axes alone, and they stay within their declared extents."""
    return found.stray_axis


@primitive(needs=[motion.one_store, honest_axes])
def cache_index(func: Func, block: Block, storage_scope: str, cse_thresh: int = 0) -> Edit:
    """Put in a table each index of a block's inputs that divides, if it occurs `cse_thresh` times or more.

    Returns the blocks that fill the tables, which come first in the func.
    """
    found, namer, scope = motion.store_block(func, block), Namer(func), scope_named(storage_scope)
    honest_axes(found)
    loads = [load for load in find(block.body, Load) if load.buffer != found.store.buffer]
    counts = Counter(index for load in loads for index in load.indices if variables(index) & block.bindings.keys())
    tables: dict[Node, Load] = {}
    fills: Body = ()
    for index, count in counts.items():
        divides = any(node.name in ("floordiv", "floormod", "div", "mod") for node in find(index, Op))
        if divides and count >= cse_thresh and not reads_memory(index):
            axes = tuple(axis.but(kind="spatial") for axis in block.axes if axis.var in variables(index))
            table = Buffer(namer.name(f"index_var_{len(tables)}"), tuple(axis.extent for axis in axes), INDEX, scope)
            entry = table[tuple(axis.var for axis in axes)]
            fill = Block(namer.block(f"index_{len(tables)}"), axes, (Store(table, entry.indices, index),))
            fills += regions.everywhere(namer, fill)
            tables[index] = entry

    def change(node: Node) -> Node:
        if isinstance(node, Load) and node in loads:
            return node.but(indices=tuple(tables.get(index, index) for index in node.indices))
        return map_children(node, change)

    after = edit.insert(edit.replace(func, block, block.but(body=map_children(block.body, change))), [], 0, fills)
    return Edit(after.but(scratch=(*func.scratch, *(entry.buffer for entry in tables.values()))), edit.blocks_in(fills))
