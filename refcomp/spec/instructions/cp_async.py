"""cp.async: a thread starts a copy of 4, 8 or 16 bytes from global to shared memory, which a `Wait` completes."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import BF16, F16, F32, I8, DType
from refcomp.spec.instructions.parts import assign, i, operand, over_all
from refcomp.spec.ir import Instruction, Needs

WIDTHS = (4, 8, 16)


def name(dtype: DType, count: int, cached: bool = True) -> str:
    """The name of the copy of `count` elements. One that is not `cached` bypasses L1."""
    return f"cp_async_{count}x{dtype}" + "_l2" * (not cached)


def records() -> Iterator[Instruction]:
    """A copy for each dtype and width."""
    for dtype in DType:
        yield from (_copy(dtype, width) for width in WIDTHS if width >= dtype.bytes)
    yield from (_copy(dtype, WIDTHS[-1], cached=False) for dtype in (F16, BF16, I8, F32))


def _copy(dtype: DType, width: int, cached: bool = True) -> Instruction:
    count = width // dtype.bytes
    source, target = operand("A", (count,), dtype), operand("C", (count,), dtype, "shared")
    body = over_all(name(dtype, count, cached), assign(target[i], source[i]))
    template = (
        f'asm volatile("cp.async.{"ca" if cached else "cg"}.shared.global [%0], [%1], {width};"'
        ' :: "r"(shared_address($C)), "l"($A) : "memory");'
    )
    needs = (Needs(("global",), width), Needs(("shared",), width))
    return Instruction(body.name, body, needs, (("cuda", template),), feature="sm_80", queue="copy")
