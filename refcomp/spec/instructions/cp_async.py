"""cp.async: a thread starts a copy of 4, 8 or 16 bytes from global to shared memory, which a `Wait` completes."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Const, Var
from refcomp.spec.ir import For, Func, Instruction, Needs, Store

WIDTHS = (4, 8, 16)


def name(dtype: DType, count: int) -> str:
    """The name of the copy of `count` elements."""
    return f"cp_async_{count}x{dtype}"


def records() -> Iterator[Instruction]:
    """A copy for each dtype and width."""
    for dtype in DType:
        yield from (_copy(dtype, width) for width in WIDTHS if width >= dtype.bytes)


def _copy(dtype: DType, width: int) -> Instruction:
    count, i = width // dtype.bytes, Var("i")
    source, target = Buffer("A", (Const(count),), dtype), Buffer("C", (Const(count),), dtype, "shared")
    body = Func(name(dtype, count), (source, target), (For(i, Const(count), (Store(target, (i,), source[i]),)),))
    template = (  # into padded rows, a copy through L1 (.ca) is faster than one that bypasses it
        f'asm volatile("cp.async.ca.shared.global [%0], [%1], {width};"'
        ' :: "r"((unsigned)__cvta_generic_to_shared($C)), "l"($A) : "memory");'
    )
    needs = (Needs(("global",), width), Needs(("shared",), width))
    return Instruction(body.name, body, needs, (("cuda", template),), feature="sm_80", asynchronous=True)
