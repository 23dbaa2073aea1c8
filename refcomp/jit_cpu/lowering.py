"""The CPU's lowering passes. The last two settle the shape of every loop, so that the emitter has nothing to choose.

After them a loop is one of these:
    unrolled            its extent is a constant, and its body is written out that often
    with `lanes` > 1    one machine vector. If its extent may be less than that, the other lanes are masked off
    any other           a loop in the machine code, which threads share if it is parallel
"""

from __future__ import annotations

from collections.abc import Container
from functools import partial

from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY, UNROLL_COUNTS
from refcomp.jit_cpu.codegen.workspace import workspace
from refcomp.jit_cpu.target import CpuTarget
from refcomp.lowering import host_passes, peel_tails, split_loops, unswitch_loops
from refcomp.spec import elementary, ir
from refcomp.spec.addresses import address
from refcomp.spec.affine import Simplifier, ranges_of, simplifier, simplify
from refcomp.spec.backend import Pass
from refcomp.spec.dtypes import F32, F64
from refcomp.spec.expr import ONE, ZERO, Buffer, Const, Expr, Load, Op, op, substitute, variables
from refcomp.spec.ir import LANES, Alloc, Body, For, Func, LoopKind, Loops, Stmt, Store, map_inner, statements_of
from refcomp.spec.names import Namer, unique_names
from refcomp.spec.node import find, walk

UNROLL_LIMIT = 512
"""The most statements that one loop may expand to."""
SHORT_LOOP = 8
"""A loop of up to this many iterations, or vectors, may be unrolled without being asked to."""
_FEW_LANES = 8
_COPY_BYTES = 16
"""What a core without vectors copies or fills in one step, by words."""


def passes(target: CpuTarget) -> list[Pass]:
    """The passes, in order."""
    # With no masks to pad by, a test for padding costs a branch, so it should not be made for every element.
    peel = Pass("peel_tails", peel_tails)
    extra = [peel, Pass("split_loops", split_loops)] if target.has_vectors else [Pass("unswitch", unswitch_loops), peel]
    return [
        *host_passes("llvm", extra),
        Pass("plan_unrolling", partial(plan_unrolling, target=target), on_lowered=True),
        Pass("strip_mine", partial(strip_mine, target=target), on_lowered=True),
    ]


def lanes_of(loop: For, target: CpuTarget) -> int:
    """How many iterations of a loop can run as one vector: 1 unless all take the same path through inner loops."""
    if loop.kind is not LoopKind.VECTOR:
        return 1
    accesses = [node for node in walk(loop) if isinstance(node, Load | Store)]
    if not target.has_vectors:
        match loop:
            case For(var, Const(), (Store(buffer, _, Load() | Const()),)) if buffer.dtype.is_int:
                starts = [simplify(address(each.buffer, each.indices) - var, {}) for each in accesses]
                return 1 if var in variables(starts) else _COPY_BYTES // buffer.dtype.bytes
    varying, private = {loop.var}, set[Buffer]()

    def varies(expr: Expr) -> bool:
        return any(node in varying or (isinstance(node, Load) and node.buffer in private) for node in walk(expr))

    for stmt in ir.statements(loop.body):
        if isinstance(stmt, ir.While | ir.Call) or (isinstance(stmt, For) and (stmt.concurrent or varies(stmt.extent))):
            return 1
        if isinstance(stmt, ir.Let) and varies(stmt.value):
            varying.add(stmt.var)
        elif isinstance(stmt, Alloc):
            private.add(stmt.buffer)
    # What all lanes share, such as the int64 that picks a row, takes no vector.
    return target.lanes(x.buffer.dtype for x in accesses if isinstance(x, Store) or varies(x))


def _elementary_calls(loop: For) -> set[Op]:
    return {node for node in find(loop, Op) if node.name in elementary.NAMES}


def interleaving(loop: For) -> int:
    """How many vectors of a loop to compute side by side.

    An elementary function is one long chain of dependent steps, and a core cannot look far enough ahead to overlap it
    with the next iteration's. The longer the chains, the more registers each takes, so the fewer fit.
    """
    calls = _elementary_calls(loop)
    if not calls or any(isinstance(stmt, For | Alloc) for stmt in ir.statements(loop.body)):
        return 1
    steps = sum(len(elementary.definition(call.name, F64 if call.dtype is F64 else F32).steps) for call in calls)
    return 4 if steps <= 28 else 2 if steps <= 56 else 1


def _code_size(body: Body, target: CpuTarget) -> int:
    """About how many statements are written for `body`, if its short loops are all unrolled."""
    total = 0
    for stmt in body:
        size = _code_size(ir.inner(stmt), target) or 1
        if isinstance(stmt, For) and isinstance(stmt.extent, Const):
            copies = max(-(-stmt.extent.value // lanes_of(stmt, target)), 1)
            most = SHORT_LOOP if stmt.kind is not LoopKind.UNROLLED else UNROLL_LIMIT // size
            size *= copies if copies <= most else 1 + (stmt.kind is LoopKind.VECTOR)  # a loop, and a vector's tail
        total += size
    return total


def _unrolls(loop: For, stack: Container[Buffer], target: CpuTarget) -> bool:
    """Whether to unroll: if asked to, or if a short, cheap, innermost loop picks the elements of a stack buffer.

    LLVM's scalar replacement turns such a buffer into registers once all its indices are constants.
    """
    if not isinstance(loop.extent, Const) or loop.kind is LoopKind.PARALLEL:
        return False
    if loop.kind is not LoopKind.UNROLLED:
        if loop.extent.value > SHORT_LOOP or _elementary_calls(loop):
            return False
        nested = statements_of(loop.body, For)
        own = {each.var for each in (loop, *nested)}
        uses = (variables(x.indices) for x in walk(loop) if isinstance(x, Load | Store) and x.buffer in stack)
        if not any(loop.var in used and (used <= own or loop.concurrent) for used in uses):
            return False
        if any(each.kind is LoopKind.SERIAL and not _unrolls(each, stack, target) for each in nested):
            return False
    return loop.extent.value * _code_size(loop.body, target) <= UNROLL_LIMIT


def plan_unrolling(func: Func, target: CpuTarget) -> Func:
    """Leave the kind "unroll" on exactly the loops to write out, and `UNROLL_BY` only where it can pay."""
    stack = ir.allocated(func) - workspace(func, target).offsets.keys()

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        if isinstance(stmt, For):
            if stmt.annotation(UNROLL_BY) and (
                stmt.annotation(UNROLL_BY) not in UNROLL_COUNTS or statements_of(stmt, ir.If)
            ):
                stmt = stmt.with_annotations({UNROLL_BY: None})
            if lanes_of(stmt, target) == 1 and _unrolls(stmt, stack, target) != (stmt.kind is LoopKind.UNROLLED):
                stmt = stmt.but(kind=LoopKind.SERIAL if stmt.kind is LoopKind.UNROLLED else LoopKind.UNROLLED)
        return map_inner(stmt, visit)

    return map_inner(func, visit)


def strip_mine(func: Func, target: CpuTarget) -> Func:
    """Cut each vector loop into loops of exactly one machine vector.

    With 8 lanes, `for i in vectorized(83)` becomes:
        for i_1 in vectorized(10):                  it stays a loop: only one with `lanes` is a vector
            for i in vectorized(8, lanes=8): ...    at i_1 * 8 + i
        for i in vectorized(3, lanes=3): ...        at 80 + i; or with lanes=4, where masks are cheap
    """
    namer = Namer(func)

    def visit(stmt: Stmt, around: Loops) -> Stmt | Body:
        if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTOR:
            return map_inner(stmt, visit, around)
        rules = simplifier(ranges_of(around))
        most, lanes = rules.interval(stmt.extent)[1], lanes_of(stmt, target)
        if min(most, lanes) < 2:
            return map_inner(stmt.with_annotations({LANES: None}), visit, around)
        return _strips(stmt, min(lanes, _power_of_two(most)), rules, target, namer)

    return unique_names(map_inner(func, visit))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _strips(loop: For, lanes: int, rules: Simplifier, target: CpuTarget, namer: Namer) -> Body:
    """One vector loop as interleaved vectors, then single ones, then the tail. Any of the three may be missing."""
    wide, extent = lanes * interleaving(loop), rules.simplify(op("max", loop.extent, 0))
    if loop.lanes == wide and extent == Const(wide):
        return (loop,)  # this pass has been here before

    def vector(start: Expr, count: Expr, width: int) -> Body:
        if count == ONE:
            return substitute(loop.body, {loop.var: start})
        body = loop.body if start == ZERO else substitute(loop.body, {loop.var: start + loop.var})
        return () if count == ZERO else (For(loop.var, count, body, LoopKind.VECTOR, annotations=((LANES, width),)),)

    def vectors(start: Expr, count: Expr, width: int, hints: ir.Annotations) -> Body:
        start, count = rules.simplify(start), rules.simplify(count)
        if isinstance(count, Const) and count.value < 2:
            return vector(start, Const(count.value * width), width)
        room = min(SHORT_LOOP, UNROLL_LIMIT // max(_code_size(loop.body, target), 1))
        short = width == lanes and isinstance(count, Const) and count.value <= room
        outer = namer.var(loop.var.name)
        body = vector(outer * width if start == ZERO else start + outer * width, Const(width), width)
        return (For(outer, count, body, LoopKind.UNROLLED if short else LoopKind.VECTOR, annotations=hints),)

    body: Body = ()
    left = extent
    if lanes < wide <= rules.interval(extent)[1] // 2:
        body, left = vectors(ZERO, extent // wide, wide, _prefetching(loop, wide)), extent % wide
    body += vectors(
        extent - left, left // lanes, lanes, tuple(pair for pair in loop.annotations if pair[0] == UNROLL_BY)
    )
    left = rules.simplify(extent % lanes)
    awkward = not isinstance(left, Const) or (left.value > _FEW_LANES and left.value.bit_count() > 1)
    awkward = awkward and target.has_vectors and not target.has_masks
    if awkward and rules.interval(extent)[0] >= lanes and _can_repeat(loop):
        # A whole vector that overlaps the one before is quicker than a masked one, or one of many odd bytes.
        last = vector(rules.simplify(extent - lanes), Const(lanes), lanes)
        return body + ir.guarded(rules.simplify(left > 0), last)
    if isinstance(left, Const):  # a narrower vector, which LLVM splits into the widths that the machine has
        lanes = _power_of_two(left.value) if target.has_masks else left.value
    return body + vector(rules.simplify(extent - left), left, lanes)


def _can_repeat(loop: For) -> bool:
    """Whether running an iteration again changes nothing: the loop is one store, and reads nothing that it writes."""
    match loop.body:
        case (Store(buffer),):
            return buffer not in ir.loaded(loop)
    return False


def _prefetching(loop: For, iterations: int) -> ir.Annotations:
    """What a loop that runs so many `iterations` of `loop` at a time must prefetch."""
    match loop.annotation(PREFETCH):
        case (*names, int(step), block):
            return ((PREFETCH, (*names, step * iterations, block)),)
    return ()
