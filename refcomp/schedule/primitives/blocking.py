"""A primitive that gives blocks to plain loops, so that the other steps and the default rules apply to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, takewhile
from math import prod

from refcomp.analysis.coverage import is_private
from refcomp.analysis.dataflow import any_precedes, common_depth
from refcomp.analysis.dependence import Conflict, conflict
from refcomp.analysis.order import apart
from refcomp.lowering import edit
from refcomp.schedule.primitive import condition, primitive
from refcomp.spec.access import accesses, reads_memory, uses
from refcomp.spec.affine import greatest
from refcomp.spec.expr import ONE, ZERO, Buffer, Expr, Layout, Load, only_sizes, substitute, variables
from refcomp.spec.ir import (
    Axis,
    Block,
    Body,
    For,
    Func,
    Let,
    Loops,
    Stmt,
    Store,
    allocated,
    loaded,
    nest,
    statements,
    written,
)
from refcomp.spec.limits import excess
from refcomp.spec.names import Namer, unique_buffers, unique_names
from refcomp.spec.node import Node, find, rewrite


@dataclass(frozen=True)
class _Leaf:
    """A store, the loops around it, and the value that its element starts from."""

    loops: Loops
    store: Store
    start: Expr | None = None

    @property
    def spatial(self) -> list[For]:
        return [loop for loop in self.loops if loop.var in variables(self.store.indices)]

    @property
    def reduces(self) -> bool:
        return len(self.spatial) < len(self.loops) and self.store.buffer in loaded(self.store)


def _leaves(body: Body, loops: Loops = ()) -> Iterator[_Leaf]:
    for stmt in body:
        if isinstance(stmt, For):
            yield from _leaves(stmt.body, (*loops, stmt.but(body=())))
        elif isinstance(stmt, Store):
            yield _Leaf(loops, stmt)


def _inlined(node: Node) -> Body | None:
    if isinstance(node, Let) and not loaded(node.value) & written(node.body):
        return substitute(node.body, {node.var: node.value})
    return None


def _elements(shape: Sequence[Expr]) -> int:
    return prod(greatest(extent, {}) for extent in shape)


def _expanded(func: Func, buffer: Buffer) -> Func:
    """Scalar expansion: a buffer that is private to some loops gets an axis for each, unless that outgrows the func."""
    found = uses(func, buffer)
    loops = list(takewhile(partial(is_private, func, buffer), found[0].loops[: common_depth(found)])) if found else []
    kept = [at for at, n in enumerate(buffer.shape) if n != ONE or any(x.indices[at] != ZERO for x in found)]
    shape = *(loop.extent for loop in loops), *(buffer.shape[at] for at in kept)
    room = max(_elements(each.shape) for each in (*func.params, buffer))
    if not found or (buffer in func.scratch and not loops) or not only_sizes(shape) or _elements(shape) > room:
        return func
    new = buffer.but(shape=shape, scope="global", layout=Layout())
    func = edit.without_alloc(func, buffer)
    func = edit.redirect(func, buffer, new, lambda at: (*(loop.var for loop in loops), *(at[axis] for axis in kept)))
    return func.but(scratch=(*func.scratch, new))


@condition("loops and stores alone", "Write each store in a T.sblock, with its axes.")
def plain_stores(func: Func) -> str | None:
    """The func is serial loops, whose extents depend on sizes alone, around stores, named values and temporaries."""
    for stmt in statements(func):
        if isinstance(stmt, For) and (stmt.concurrent or not only_sizes(stmt.extent)):
            return f"The loop {stmt.var.name} is not serial, or its extent depends on another loop."
        if not isinstance(stmt, For | Store):
            return f"The func has `{_heading(stmt)}`, which cannot be taken out."
    return excess(func) and "With its named values written out, the func is too large."


def _heading(stmt: Stmt) -> str:
    return str(stmt.but(body=()) if hasattr(stmt, "body") else stmt).splitlines()[0][:80]


@condition("stores that can run one after another", "Write each store in a T.sblock, with its axes.")
def separable_stores(func: Func, leaves: Sequence[_Leaf]) -> Conflict | str | None:
    """No store depends on a later one, and each writes its elements once or accumulates into them."""
    found = accesses(func)
    writes = [access for access in found if access.writes]
    for leaf, write in zip(leaves, writes, strict=True):
        target = leaf.store.buffer[leaf.store.indices]
        own = {load for load in find(leaf.store, Load) if load.buffer == target.buffer}
        if own - {target} or any(map(reads_memory, target.indices)):
            return f"{target} is picked by data, or computed from other elements of its buffer."
        if clash := conflict(write, write, (), apart(loop.var for loop in leaf.spatial)):
            return clash
    starts = [0, *(write.order + 1 for write in writes)]  # a store's reads come just before its write
    each = [found[start : write.order + 1] for start, write in zip(starts, writes, strict=False)]
    return next(filter(None, (any_precedes(late, early, 0) for early, late in combinations(each, 2))), None)


def _start_of(init: _Leaf, update: _Leaf) -> Expr | None:
    """The value that `init` gives an element, in the loops of `update`, if it sets just those that it sums."""
    if init.store.buffer != update.store.buffer or init.store.buffer in loaded(init.store):
        return None
    places = dict(zip(init.store.indices, update.store.indices, strict=True))
    names = {loop.var: places.get(loop.var, loop.var) for loop in init.loops}
    sides = {(names[loop.var], loop.extent) for loop in init.loops}
    same = len(sides) == len(init.loops) and sides == {(loop.var, loop.extent) for loop in update.spatial}
    store = substitute(init.store, names)
    return store.value if same and store.indices == update.store.indices else None


def _with_inits(leaves: Sequence[_Leaf]) -> list[_Leaf]:
    """Each store that starts an accumulation becomes its init, if those in between have nothing to do with it."""
    done: list[_Leaf] = []
    for leaf in leaves:
        used = [at for at, x in enumerate(done) if leaf.store.buffer in {x.store.buffer, *_inputs(x)}]
        start = _start_of(done[used[-1]], leaf) if leaf.reduces and used else None
        if start is not None and loaded(start).isdisjoint(x.store.buffer for x in done[used[-1] :]):
            del done[used[-1]]
            leaf = replace(leaf, start=start)
        done.append(leaf)
    return done


def _inputs(leaf: _Leaf) -> set[Buffer]:
    return loaded([leaf.store] if leaf.start is None else [leaf.store, leaf.start])


def _as_block(namer: Namer, leaf: _Leaf) -> Body:
    names = {loop.var: namer.var(f"v{loop.var.name}") for loop in leaf.loops}
    kinds = ["reduce" if leaf.reduces and loop not in leaf.spatial else "spatial" for loop in leaf.loops]
    axes = tuple(Axis(names[x.var], kind, x.extent, x.var) for x, kind in zip(leaf.loops, kinds, strict=True))
    init = () if leaf.start is None else (leaf.store.but(value=leaf.start),)
    block = Block(namer.block(leaf.store.buffer.name), axes, substitute((leaf.store,), names))
    return nest(leaf.loops, (block.but(init=substitute(init, names)),))


@primitive(needs=[plain_stores, separable_stores])
def form_blocks(func: Func) -> Func:
    """Give each store of a func that has no blocks its own loops, and a block that is named after its buffer.

    This is loop distribution. A temporary within loops gets an axis for each, and a store that starts a sum becomes its
    init. The default rules take this step first.
    """
    func = rewrite(unique_buffers(func), _inlined)
    if not excess(func) and not edit.blocks_in(func):
        for buffer in (*func.scratch, *sorted(allocated(func), key=lambda each: each.name)):
            func = _expanded(func, buffer)
    plain_stores(func)
    separable_stores(func, leaves := list(_leaves(func.body)))
    namer = Namer(func)
    return unique_names(func.but(body=tuple(stmt for leaf in _with_inits(leaves) for stmt in _as_block(namer, leaf))))
