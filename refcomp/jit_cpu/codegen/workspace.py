"""Where a kernel's allocations live: small ones on the stack, and the others in a workspace that each thread has."""

from __future__ import annotations

from typing import NamedTuple

from refcomp.jit_cpu.target import CACHE_LINE, CpuTarget
from refcomp.spec.addresses import footprint, strides
from refcomp.spec.affine import simplify
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, op, variables
from refcomp.spec.ir import Alloc, For, Func, LoopKind, Stmt, inner, statements_of

_STACK_BUFFER_BYTES = 4 << 10
_STACK_BYTES, _FIRMWARE_STACK_BYTES = 32 << 10, 1 << 10


class Workspace(NamedTuple):
    """The byte offset of each allocation that is not on the stack, and the bytes in all, as formulas of the sizes."""

    offsets: dict[Buffer, Expr]
    size: Expr


def _bytes(buffer: Buffer) -> Expr:
    """The size of a buffer in one call, which may be far less than at the sizes' bounds."""
    if not variables(buffer.shape) or buffer.layout.swizzle or buffer.layout.panel:
        return Const(footprint(buffer))
    return op("max", strides(buffer)[0] * buffer.shape[0] * buffer.dtype.bytes, 0)


def workspace(func: Func, target: CpuTarget) -> Workspace:
    """Fill the stack in program order. A buffer that is allocated within a vector has a copy for each lane."""
    sizes: dict[Buffer, Expr] = {}
    spilled: set[Buffer] = set()
    stack_left = _FIRMWARE_STACK_BYTES if target.bare_metal else _STACK_BYTES
    largest = min(_STACK_BUFFER_BYTES, stack_left * 3 // 4)  # a register tile must still find room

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
            visit(child, max(lanes, stmt.lanes) if isinstance(stmt, For) else lanes)

    for stmt in func.body:
        visit(stmt, 1)
    offsets: dict[Buffer, Expr] = {}
    total: Expr = ZERO
    for buffer in filter(spilled.__contains__, sizes):
        offsets[buffer] = total
        total = simplify(total + (sizes[buffer] + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE, {})
    return Workspace(offsets, total)
