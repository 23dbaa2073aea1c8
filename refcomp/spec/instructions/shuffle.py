"""Shuffles: each thread of a warp takes a value from the thread whose number differs from its own in one bit."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import F32, I32, DType
from refcomp.spec.instructions.parts import assign, i, j, operand, over_all
from refcomp.spec.ir import Instruction, Needs

DTYPES = (F32, I32)


def rows_name(bit: int, scope: str) -> str:
    """The name of a shuffle among the holders of each row of a fragment."""
    return f"shuffle_rows_{bit}_{F32}" + "_mma" * (scope == "mma")


def records() -> Iterator[Instruction]:
    """`shuffle` works on a value for each lane, and `shuffle_rows` on a value for each of the four holders of a row."""
    for bit in (1, 2, 4, 8, 16):
        yield from (_shuffle(f"shuffle_{bit}_{dtype}", dtype, bit, (32,), "lanes", "warp") for dtype in DTYPES)
    for rows, scope, issuer in (64, "wgmma", "warpgroup"), (16, "mma", "warp"):
        yield from (_shuffle(rows_name(bit, scope), F32, bit, (rows, 4), scope, issuer) for bit in (1, 2))


def _shuffle(name: str, dtype: DType, bit: int, shape: tuple[int, ...], scope: str, issuer: str) -> Instruction:
    source, target = operand("A", shape, dtype, scope), operand("C", shape, dtype, scope)
    *row, own = (i, j)[: len(shape)]
    partner = own + bit - own // bit % 2 * (2 * bit)  # own ^ bit, in arithmetic that proofs can follow
    body = over_all(name, assign(target[*row, own], source[*row, partner]))
    template = " ".join(f"$C[{at}] = __shfl_xor_sync(~0u, $A[{at}], {bit});" for at in range(len(shape)))
    return Instruction(name, body, (Needs((scope,)),) * 2, (("cuda", template),), "sm_75", issuer)
