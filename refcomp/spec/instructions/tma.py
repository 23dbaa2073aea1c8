"""Hopper's copy engine (TMA): one thread moves 64 rows of 128 bytes between global and swizzled shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import BF16, F16, F32, I8, I32, DType
from refcomp.spec.expr import Buffer, Const, Var
from refcomp.spec.ir import For, Func, Instruction, Needs, Store

ROWS, ROW_BYTES = 64, 128
DTYPES = (F16, BF16, I8, F32, I32)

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
    shape, i, j = (Const(ROWS), Const(ROW_BYTES // dtype.bytes)), Var("i"), Var("j")
    source, target = (Buffer(label, shape, dtype, scope) for label, scope in zip("AC", scopes, strict=True))
    body = For(i, shape[0], (For(j, shape[1], (Store(target, (i, j), source[i, j]),)),))
    sides = {"global": Needs(("global",), 16, 16, clipped=True), "shared": Needs(("shared",), ROW_BYTES, swizzled=True)}
    needs = tuple(sides[scope] for scope in scopes)
    return Instruction(name, Func(name, (source, target), (body,)), needs, (("cuda", template),), "sm_90a", queue=queue)
