"""Primitives that move a block under another's loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from refcomp.analysis.dataflow import StoreBlock, in_loops
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, Location, Refusal, condition, first_accepted, primitive
from refcomp.schedule.primitives import motion, regions
from refcomp.schedule.primitives.inlining import compute_inline
from refcomp.spec.access import Access, accesses, inner_vars, reads_memory, under, uses
from refcomp.spec.affine import Simplifier
from refcomp.spec.expr import Expr, Load, Var, substitute, variables
from refcomp.spec.ir import BLOCK_AXES, Axis, Block, For, Func
from refcomp.spec.names import Namer
from refcomp.spec.node import find


@condition(
    "a loop that holds the block's partner",
    "Choose one of the loops of a consumer, or for reverse_compute_at of a producer.",
)
def partner_inside(partners: Sequence[Access], block: Block, loop: For) -> str | None:
    """The loop holds a consumer of the block or, for `reverse_compute_at`, any other statement."""
    return None if partners else f'No partner of block "{block.name}" stands within {loop.var.name}.'


def _moved(outputs: Sequence[StoreBlock], loop: For, region: regions.Region, index: int) -> Edit:
    """Run a pure block over a region, under a loop, after its producers there and before its consumers."""
    old = outputs[0]
    func = edit.replace(old.func, old.block, ())
    around = [*edit.loops_around(func, loop), loop]
    inputs = {access.buffer for access in old.inputs}
    readers = [access.stmt for each in outputs for access in uses(func, each.store.buffer) if not access.writes]
    last = min(edit.places(func, around, readers), default=len(edit.loop_named(func, loop.var.name).body))
    writers = [access.stmt for access in accesses(func) if access.writes and access.buffer in inputs]
    makers = edit.places(func, around, writers)
    first = max((at + 1 for at in makers if at < last), default=0)
    # It may stand anywhere after the last producer, and before the first consumer.
    place = {-1: last, -2: first}.get(index, index)
    if not first <= place <= last:
        raise Refusal(f"The index is {index}.", f"Give -1, -2, or a position from {first} to {last}.")
    block = old.block.but(guard=regions.guard_in_axes(old.block))
    after = edit.insert(func, around, place, region.around(block, around))
    return Edit(after, rounds=max(motion.check_move(each, after, block) for each in outputs))


CONDITIONS = (motion.plain_outputs, *motion.MOVE, motion.ordered_terms, partner_inside)


@primitive(needs=CONDITIONS, exact=False)
def compute_at(
    func: Func, block: Block, loop: For | Location, preserve_unit_loops: bool = False, index: int = -1
) -> Edit:
    """Compute, in each iteration of a consumer's loop, the part of a block that the iteration reads.

    The block gets a new loop for each axis. In `shared` scope the part covers all the threads of the GPU block.
    `index` is its position in the loop's body: -1 for the last that is possible, and -2 for the first.
    It rounds only if earlier steps had reordered the block's sum, since the new loops restore the order.
    """
    if isinstance(loop, Location):
        return compute_inline(func, block) if loop is Location.INLINE else Edit(func)
    old, *_ = outputs = motion.pure_outputs(func, block)
    reads = under((read for each in outputs for read in each.readers), loop)
    partner_inside(reads, block, loop)
    around = [*edit.loops_around(func, loop), loop]
    inner = inner_vars(reads, len(around))
    if old.store.buffer.scope == "shared":  # the threads fill one tile together, so their loops count as inner
        inner |= {outer.var for outer in around if outer.thread and outer.thread not in BLOCK_AXES}
    # For each read, the point of the axes that writes its element. The box holds all of those.
    wanted = [(read, regions.solved(block.axes, old.store.indices, read.indices)) for read in reads]
    axes = list(wanted[0][1])
    box = regions.axis_window(axes, [(read, list(values.values())) for read, values in wanted], inner)
    # An axis that no index uses, such as a reduce axis, keeps its whole extent.
    sides = dict(zip([*block.axes, *axes], [*regions.whole(block.axes), *box], strict=True))
    return _moved(outputs, loop, regions.boxed(Namer(func), tuple(sides.values()), preserve_unit_loops), index)


@primitive(needs=CONDITIONS, exact=False)
def reverse_compute_at(func: Func, block: Block, loop: For, preserve_unit_loops: bool = False, index: int = -1) -> Edit:
    """Compute, in each iteration of a producer's loop, the part of a block whose inputs have just become ready.

    The block gets a new loop for each axis or, where no box fits the producer's tile, copies of the producer's loops.
    Under a reduce loop it waits for the last iteration. `index` and rounding are as for `compute_at`.
    """
    old, *_ = outputs = motion.pure_outputs(func, block)
    inputs, inside = {access.buffer for access in old.inputs}, under(accesses(func), loop)
    writes = [access for access in inside if access.writes and access.buffer in inputs]
    partner_inside([access for access in inside if access not in old.own], block, loop)
    depth = len(edit.loops_around(func, loop)) + 1
    waits = [test for write in writes for test in _last_terms(write, depth)]
    found = _ready_regions(old, writes, depth, preserve_unit_loops)
    waiting = (replace(region, conditions=[*region.conditions, *waits]) for region in found)
    return first_accepted(partial(_moved, outputs, loop, region, index) for region in waiting)


def _last_terms(write: Access, depth: int) -> list[Expr]:
    """The conditions that the outer loops which only add terms to an element are at their ends."""
    summed = variables(in_loops(write, [axis.var for axis in write.block.reduce_axes] if write.block else []))
    loops = [loop for loop in write.loops[:depth] if loop.var in summed - variables(write.indices)]
    return [loop.var >= loop.extent - 1 for loop in loops]


def _ready_regions(old: StoreBlock, writes: Sequence[Access], depth: int, keep_units: bool) -> Iterator[regions.Region]:
    """Guesses at the runs of a consumer that some writes make possible, the plainest first."""
    block, inner = old.block, inner_vars(writes, depth)
    loads = [load for load in find(block, Load) if not any(map(reads_memory, load.indices))]
    guesses = [
        (write, regions.solved(block.axes, _window_end(block, load), write.indices))
        for write in {write.buffer: write for write in writes}.values()
        for load in loads
        if load.buffer == write.buffer and all(map(write.is_static, write.indices))
    ]
    # First a box. Where several inputs bound one axis, the block can go only as far as the slowest.
    sides = dict(zip(block.axes, regions.whole(block.axes), strict=True))
    seen: set[Axis] = set()
    for write, values in guesses:
        box = regions.axis_window(list(values), [(write, list(values.values()))], inner)
        for axis, side in zip(values, box, strict=True):
            if axis not in seen or _is_tighter(write.simplifier, side, sides[axis]):
                sides[axis] = side
            seen.add(axis)
    yield regions.boxed(Namer(old.func), tuple(sides.values()), keep_units)
    # Then the producer's own loops, for a tile that is no box, as after a fuse.
    for write, values in guesses[-1:]:
        namer = Namer(old.func)
        tile = regions.mirrored(namer, write, depth, list(values.values()))
        others = [axis for axis in block.axes if axis not in values]
        rest = regions.boxed(namer, regions.whole(others), keep_units)
        placed = dict(zip([*values, *others], [*tile.values, *rest.values], strict=True))
        yield regions.Region([*tile.loops, *rest.loops], [placed[axis] for axis in block.axes], tile.conditions)


def _window_end(block: Block, load: Load) -> list[Expr]:
    """A load's indices, with a reduce axis that shares one with a spatial axis at its end: a window waits for that."""
    ends: dict[Var, Expr] = {axis.var: axis.extent - 1 for axis in block.reduce_axes}
    return [substitute(at, ends) if variables(at) & block.bindings.keys() - ends.keys() else at for at in load.indices]


def _is_tighter(rules: Simplifier, side: tuple[Expr, Expr], other: tuple[Expr, Expr]) -> bool:
    """Whether a range is shorter than another or, being as long, lags behind it."""
    longer, ahead = rules.interval(side[1] - other[1]), rules.interval(side[0] - other[0])
    return longer[0] < 0 if longer != (0, 0) else ahead[1] < 0
