"""How the emitter expands a func: the lanes of each vector loop, which loops unroll, and where allocations live."""

from __future__ import annotations

from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec import elementary
from refcomp.spec.addresses import address, footprint, strides
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import F32, F64
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, Op, Var, op, variables
from refcomp.spec.ir import (
    Alloc,
    Body,
    Call,
    For,
    Func,
    Let,
    LoopKind,
    Stmt,
    Store,
    While,
    inner,
    statements,
    statements_of,
)
from refcomp.spec.node import walk

UNROLL_LIMIT = 512
"""The most statements that one loop may expand to."""
STRAIGHT_VECTORS = 8
"""A vector loop of up to this many registers is written out, and a longer one stays a loop."""
STACK_BUFFER_BYTES = 4 << 10
STACK_BYTES = 32 << 10
SMALL_STACK_BYTES = 1 << 10
CACHE_LINE = 64


def lanes_of(loop: For, target: CpuTarget) -> int:
    """How many iterations of a loop run as one vector: 1 unless all lanes take the same path through inner loops."""
    if loop.kind is not LoopKind.VECTOR:
        return 1
    if not target.has_vectors:  # it can still copy and fill by words
        match loop:
            case For(var, Const(), (Store(buffer, _, Load() | Const()) as store,)) if buffer.dtype.is_int:
                places = [address(node.buffer, node.indices) for node in walk(store) if isinstance(node, Load | Store)]
                rests = [simplify(place - var, {}) for place in places]
                return 1 if var in variables(rests) else 16 // buffer.dtype.bytes
    varying: set[Var] = {loop.var}
    private: set[Buffer] = set()

    def varies(expr: Expr) -> bool:
        return any(node in varying or (isinstance(node, Load) and node.buffer in private) for node in walk(expr))

    for stmt in statements(loop.body):
        if isinstance(stmt, While | Call) or (isinstance(stmt, For) and (stmt.concurrent or varies(stmt.extent))):
            return 1
        if isinstance(stmt, Let) and varies(stmt.value):
            varying.add(stmt.var)
        elif isinstance(stmt, Alloc):
            private.add(stmt.buffer)
    return target.lanes(node.buffer.dtype for node in walk(loop) if isinstance(node, Load | Store))


def chains(loop: For) -> int:
    """How many vectors of a loop to compute side by side. An elementary function is one long chain, and a core
    cannot look far enough ahead to overlap it with the next."""
    calls = {node for node in walk(loop) if isinstance(node, Op) and node.name in elementary.NAMES}
    steps = sum(len(elementary.definition(call.name, F64 if call.dtype is F64 else F32).steps) for call in calls)
    if not calls or any(isinstance(stmt, For | Alloc) for stmt in statements(loop.body)):
        return 1
    return 4 if steps <= 28 else 2 if steps <= 56 else 1


def expanded_size(body: Body, target: CpuTarget) -> int:
    """About how many statements are written for `body`, if its small loops are all unrolled."""
    total = 0
    for stmt in body:
        size = expanded_size(inner(stmt), target) or 1
        if isinstance(stmt, For) and isinstance(stmt.extent, Const):
            copies = max(-(-stmt.extent.value // lanes_of(stmt, target)), 1)
            most = STRAIGHT_VECTORS if stmt.kind is not LoopKind.UNROLLED else UNROLL_LIMIT // size
            size *= copies if copies <= most else 1 + (stmt.kind is LoopKind.VECTOR)
        total += size
    return total


def unrolls(loop: For, stack: set[Buffer], target: CpuTarget) -> bool:
    """Whether to unroll: if asked to, or if a short, cheap, innermost loop picks the elements of a stack buffer.

    Such a buffer becomes registers once all its indices are constants.
    """
    if not isinstance(loop.extent, Const):
        return False
    if loop.kind is not LoopKind.UNROLLED:
        if loop.extent.value > STRAIGHT_VECTORS:
            return False
        loops = [loop, *statements_of(loop.body, For)]
        own = {each.var for each in loops}
        nodes = list(walk(loop))
        uses = [variables(node.indices) for node in nodes if isinstance(node, Load | Store) and node.buffer in stack]
        costly = any(isinstance(node, Op) and node.name in elementary.NAMES for node in nodes)
        if (
            loop.kind is LoopKind.PARALLEL
            or costly
            or not any(loop.var in used and (used <= own or loop.concurrent) for used in uses)
        ):
            return False
        if any(each.kind is LoopKind.SERIAL and not unrolls(each, stack, target) for each in loops[1:]):
            return False
    return loop.extent.value * expanded_size(loop.body, target) <= UNROLL_LIMIT


def _bytes(buffer: Buffer) -> Expr:
    """The size of a buffer in one call, which may be far less than at the sizes' bounds."""
    if not variables(buffer.shape) or buffer.layout.swizzle or buffer.layout.panel:
        return Const(footprint(buffer))
    return op("max", strides(buffer)[0] * buffer.shape[0] * buffer.dtype.bytes, 0)


def workspace(func: Func, target: CpuTarget) -> tuple[dict[Buffer, Expr], Expr]:
    """The allocations that are not on the stack, each with its byte offset in a thread's workspace; and the total.

    A buffer that is allocated within a vector loop has a copy for each lane.
    """
    sizes: dict[Buffer, Expr] = {}
    spilled: set[Buffer] = set()
    stack_left = SMALL_STACK_BYTES if target.bare_metal else STACK_BYTES
    largest = min(STACK_BUFFER_BYTES, stack_left * 3 // 4)  # a register tile must still find room

    def visit(stmt: Stmt, lanes: int) -> None:
        nonlocal stack_left
        if isinstance(stmt, Alloc):
            size = simplify(_bytes(stmt.buffer) * lanes, {})
            sizes[stmt.buffer] = op("max", size, sizes.get(stmt.buffer, ZERO))
            shared = any(each.kind is LoopKind.PARALLEL for each in statements_of(stmt, For))
            if not shared and isinstance(size, Const) and size.value <= min(largest, stack_left):
                stack_left -= size.value
            else:
                spilled.add(stmt.buffer)
        for child in inner(stmt):
            visit(child, max(lanes, lanes_of(stmt, target)) if isinstance(stmt, For) else lanes)

    for stmt in func.body:
        visit(stmt, 1)
    offsets: dict[Buffer, Expr] = {}
    total: Expr = ZERO
    for buffer in filter(spilled.__contains__, sizes):
        offsets[buffer] = total
        total = simplify(total + (sizes[buffer] + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE, {})
    return offsets, total
