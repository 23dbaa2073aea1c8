"""Hopper's copy engine (TMA): one thread moves 64 rows of 128 bytes between global and swizzled shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import BF16, F16, F32, I8, I32, DType
from refcomp.spec.instructions.parts import assign, i, j, operand, over_all
from refcomp.spec.ir import Instruction, Needs

ROWS, ROW_BYTES = 64, 128
DTYPES = (F16, BF16, I8, F32, I32)

# `expect_tx` tells the mbarrier how many more bytes must land before its phase can end.
_LOAD = (
    f'asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%1], {ROWS * ROW_BYTES};'
    ' cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5}], [%1];"'
    ' :: "r"(shared_address($C)), "r"($mbarrier), $A : "memory");'
)
_STORE = (
    'asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"'
    ' :: "r"(shared_address($A)), $C : "memory");'
)


def records() -> Iterator[Instruction]:
    """A load and a store for each dtype."""
    for dtype in DTYPES:
        yield _copy(f"tma_load_{dtype}", dtype, ("global", "shared"), _LOAD, "mbarrier")
        yield _copy(f"tma_store_{dtype}", dtype, ("shared", "global"), _STORE, "store")


def _copy(name: str, dtype: DType, scopes: tuple[str, str], template: str, queue: str) -> Instruction:
    shape = ROWS, ROW_BYTES // dtype.bytes
    source, target = operand("A", shape, dtype, scopes[0]), operand("C", shape, dtype, scopes[1])
    body = over_all(name, assign(target[i, j], source[i, j]))
    sides = {"global": Needs(("global",), 16, 16, clipped=True), "shared": Needs(("shared",), ROW_BYTES, swizzled=True)}
    needs = tuple(sides[scope] for scope in scopes)
    return Instruction(name, body, needs, (("cuda", template),), "sm_90a", queue=queue)
