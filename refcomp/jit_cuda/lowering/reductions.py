"""Cross-thread reductions: each thread keeps a partial result, and the threads combine them as a tree."""

from __future__ import annotations

from functools import partial

from refcomp.analysis import prove
from refcomp.jit_cuda.lowering.common import carries, may_conflict, serial
from refcomp.lowering.edit import redirect
from refcomp.spec import ir
from refcomp.spec.access import Access, accesses, update_of
from refcomp.spec.affine import greatest, ranges_of
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, all_of, all_zero, only_sizes, op, substitute, variables
from refcomp.spec.instructions import INSTRUCTIONS, shuffle
from refcomp.spec.ir import THREAD_AXES, WARP, Alloc, Body, Call, For, Func, If, LoopKind, Loops, Stmt, Store, Tile
from refcomp.spec.names import Namer, unique_names
from refcomp.spec.node import Node, rewrite

_ASKS_FOR = "reduce_across"


def defer_thread_reductions(func: Func) -> Func:
    """Make a `threadIdx` loop over a reduce axis serial for now, and annotate it with its axis.

    Once its block is erased, the init and the updates within a bound loop would be a race.
    """
    found = accesses(func)

    def updates(init: Access) -> list[Access]:
        return [access for access in found if access.writes and access.block is init.block]

    summed = {
        loop.var
        for init in found
        for depth, loop in enumerate(init.loops if init.in_init and init.writes else ())
        if loop.thread in THREAD_AXES
        and loop.var in variables(init.conditions)
        and may_conflict(updates(init), updates(init), [outer.var for outer in init.loops[:depth]], [loop.var])
    }

    def defer(node: Node) -> Node | None:
        if isinstance(node, For) and node.thread in THREAD_AXES and node.var in summed:
            return serial(node).but(annotations=((_ASKS_FOR, node.thread),))
        return None

    return rewrite(func, defer)


def reduce_across_threads(func: Func) -> Func:
    """Rewrite each `threadIdx` loop that accumulates into one element. One that is left alone will run serially."""
    namer = Namer(func)

    def visit(node: Stmt, outer: Loops, uniform: bool) -> Stmt:
        if isinstance(node, For) and (threads := _thread_loop(node)):
            found = accesses(node, outer)
            for access in found:
                if access.writes and (guard := _guard(access, threads, found, len(outer))) is not None:
                    return visit(_as_tree(node, threads, access, len(outer), guard, namer, uniform), outer, uniform)
        if isinstance(node, For) and (axis := node.annotation(_ASKS_FOR)):
            node = node.but(annotations=())
            node = node if carries(node, outer, ir.results(node)) else node.but(kind=LoopKind.BOUND, thread=axis)
        # A shuffle needs every lane of its warp, so nothing around it may let some lanes go another way.
        uniform &= isinstance(node, Alloc) or (isinstance(node, For) and _for_whole_warps(node))
        return ir.map_inner(node, partial(visit, uniform=uniform), outer)

    return unique_names(ir.map_inner(func, partial(visit, uniform=True)))


def _for_whole_warps(loop: For) -> bool:
    divides_lanes = loop.kind is LoopKind.VECTOR or loop.thread == "threadIdx.x"
    return only_sizes(loop.extent) and not divides_lanes and not loop.annotations


def _thread_loop(loop: For) -> For | None:
    """The thread loop that `loop` is, or that it holds alone through serial loops."""
    if loop.thread in THREAD_AXES or loop.annotation(_ASKS_FOR):
        return loop
    alone = not loop.concurrent and len(loop.body) == 1
    return _thread_loop(loop.body[0]) if alone and isinstance(loop.body[0], For) else None


def _split_loops(write: Access, depth: int) -> tuple[list[For], list[For]]:
    """The loops below `depth` that pick the element, and those that accumulate into it."""
    picks, loops = variables(write.indices), write.loops[depth:]
    return [loop for loop in loops if loop.var in picks], [loop for loop in loops if loop.var not in picks]


def _guard(write: Access, threads: For, found: list[Access], depth: int) -> Expr | None:
    """If `write` accumulates across `threads` and can move to partial results: where it has any term. Else None."""
    spatial, summed = _split_loops(write, depth)
    over = {loop.var for loop in summed}
    if not update_of(write.stmt) or threads.var not in over or write.buffer in ir.allocated(write.loops[depth]):
        return None
    if write.in_while or not write.is_certain or variables(loop.extent for loop in (*spatial, threads)) & over:
        return None
    # Two values of the spatial loops must not pick one element, as each gets partial results of its own.
    if may_conflict([write], [write], [loop.var for loop in write.loops[:depth]], [loop.var for loop in spatial]):
        return None
    for other in found:
        if other.buffer == write.buffer and other.stmt is not write.stmt:
            # Only an init, which comes before every term, may stay behind.
            first = all_zero(loop.var for loop in other.loops if loop.var in over)
            before = other.writes and other.order < write.order and other.indices == write.indices
            if not (before and prove(first, other.loops, other.conditions)):
                return None
    if sum(access.writes and access.stmt is write.stmt for access in found) > 1:
        return None
    # An element with no term must stay untouched. The first term stands for all, if it runs whenever any does.
    runs = all_of([*(loop.extent > 0 for loop in summed), *write.conditions])
    guard = substitute(runs, dict.fromkeys(over, ZERO))
    return guard if prove(guard, write.loops, write.conditions) else None


def _as_tree(region: For, threads: For, write: Access, depth: int, guard: Expr, namer: Namer, uniform: bool) -> Stmt:
    """Each thread sums in its `own` register. One warp, if its control flow is `uniform`, combines them by shuffles."""
    update = update_of(write.stmt)
    assert update is not None
    spatial, ranges, dtype = _split_loops(write, depth)[0], ranges_of(write.loops), write.buffer.dtype
    picks, lane = tuple(loop.var for loop in spatial), threads.var
    shape = [max(greatest(loop.extent, ranges), 1) for loop in (*spatial, threads)]
    axis = threads.thread or threads.annotation(_ASKS_FOR)
    shuffles = uniform and shape == [WARP] and axis == "threadIdx.x" and dtype in shuffle.DTYPES
    labels = [namer.name(f"{write.buffer.name}_{suffix}") for suffix in ("own", "part")]
    own, part = (Buffer(x, tuple(map(Const, shape)), dtype, "lanes" if shuffles else "local") for x in labels)

    def each(count: int, target: Buffer, value: Expr) -> Body:
        return ir.nest([*spatial, threads.but(extent=Const(count))], (Store(target, (*picks, lane), value),))

    sums = own.but(name=namer.name(f"{own.name}_sum"), scope="local") if shuffles else own
    moved = redirect(write.stmt, write.buffer, sums, lambda _: (*picks, lane))
    result, left = own if shuffles else part, shape[-1]
    body = (
        *each(left, sums, update.identity),
        rewrite(region, lambda node: moved if node is write.stmt else None),
        *each(left, result, sums[*picks, lane]),
    )
    # Each round combines lane i with lane i + half: by a shuffle, or else in memory, with barriers inserted later.
    while left > 1:
        half = (left + 1) // 2
        if shuffles:
            body += (Call(INSTRUCTIONS[f"shuffle_{half}_{dtype}"], (Tile(own, (ZERO,)), Tile(part, (ZERO,)))),)
            body += each(WARP, own, op(update.op, own[lane], part[lane]))
        else:
            body += each(left - half, part, op(update.op, part[*picks, lane], part[*picks, lane + half]))
        left = half
    total = Store(write.buffer, write.indices, op(update.op, write.buffer[write.indices], result[*picks, 0]))
    body = (*body, *ir.nest(spatial, (If(guard, (total,)),)))
    return ir.allocating(reversed(dict.fromkeys((sums, own, part))), body)[0]
