"""wmma: a warp fills, loads, multiplies and stores 16x16 fragments on the tensor cores. The names are TVM's."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import BF16, F16, F32, I8, I32, DType
from refcomp.spec.expr import Buffer, Const
from refcomp.spec.instructions.parts import assign, i, j, k, multiply_add, operand, over_all, registers, vector
from refcomp.spec.ir import Instruction, Needs, Store

SIDE = 16
PRODUCTS = ((F16, F16), (F16, F32), (BF16, F32), (I8, I32))
"""Each operand type, with the type that it accumulates in."""
SPELLING = {F16: "f16", BF16: "bf16", F32: "f32", I8: "s8", I32: "s32"}

_OPERAND_REGISTERS = {F16: 8, BF16: 4, I8: 2}
_ACCUMULATOR_REGISTERS = {F16: 4, F32: 8, I32: 8}
"""How many 32-bit registers of a fragment each thread holds. Which elements they are, PTX does not say."""


def records() -> Iterator[Instruction]:
    """Every wmma instruction."""
    for dtype in _ACCUMULATOR_REGISTERS:
        yield _fill(dtype)
        yield from (_store(dtype, scope) for scope in ("global", "shared"))
    for dtype in _OPERAND_REGISTERS:
        for scope in ("global", "shared"):
            yield from (_load(dtype, role, scope) for role in ("a", "b", "b_trans"))
    for factor, accumulator in PRODUCTS:
        yield from (_sync(factor, accumulator, transposed) for transposed in (False, True))


def _tile(name: str, dtype: DType, scope: str) -> Buffer:
    return operand(name, (SIDE, SIDE), dtype, scope)


def _record(name: str, store: Store, template: str, rule: str = "") -> Instruction:
    body = over_all(name, store)
    needs = tuple(Needs((param.scope,), min(32, SIDE * param.dtype.bytes), 16) for param in body.params)
    feature = "sm_80" if body.params[0].dtype is BF16 else "sm_75"
    return Instruction(name, body, needs, (("cuda", template),), feature, "warp", tensor_core=rule)


def _address(param: str, scope: str) -> str:
    pointer = f'"r"(shared_address(${param}))' if scope == "shared" else f'"l"(${param})'
    return f'{pointer}, "r"((unsigned)${{{param}_stride}})'


def _fill(dtype: DType) -> Instruction:
    fragment = _tile("C", dtype, "wmma.accumulator")
    template = " = ".join(f"$C[{place}]" for place in range(_ACCUMULATOR_REGISTERS[dtype])) + " = 0;"
    zero = Const(0.0 if dtype.is_float else 0, dtype)
    return _record(f"wmma_fill_16x16x16_{SPELLING[dtype]}", Store(fragment, (i, j), zero), template)


def _load(dtype: DType, role: str, scope: str) -> Instruction:
    memory, fragment = _tile("A", dtype, scope), _tile("C", dtype, f"wmma.matrix_{role[0]}")
    count, order = _OPERAND_REGISTERS[dtype], "col" if role == "b_trans" else "row"
    template = (
        f'asm volatile("wmma.load.{role[0]}.sync.aligned.{order}.m16n16k16.{scope}.{SPELLING[dtype]}'
        f' {vector(0, count)}, [%{count}], %{count + 1};"'
        f' : {registers("=r", "$C", range(count))} : {_address("A", scope)} : "memory");'
    )
    name = f"wmma_load_16x16x16_{SPELLING[dtype]}_{role}_{scope}"
    return _record(name, assign(fragment[i, j], memory[i, j]), template)


def _store(dtype: DType, scope: str) -> Instruction:
    fragment, memory = _tile("A", dtype, "wmma.accumulator"), _tile("C", dtype, scope)
    values = registers("r", "$A", range(count := _ACCUMULATOR_REGISTERS[dtype]))
    template = (
        f'asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.{scope}.{SPELLING[dtype]}'
        f' [%0], {vector(2, count)}, %1;" :: {_address("C", scope)}, {values} : "memory");'
    )
    return _record(f"wmma_store_16x16x16_{SPELLING[dtype]}_{scope}", assign(memory[i, j], fragment[i, j]), template)


def _sync(factor: DType, accumulator: DType, transposed: bool) -> Instruction:
    a, b = _tile("A", factor, "wmma.matrix_a"), _tile("B", factor, "wmma.matrix_b")
    c = _tile("C", accumulator, "wmma.accumulator")
    narrow, wide = SPELLING[factor], SPELLING[accumulator]
    types = f"{wide}.{wide}" if factor is F16 else f"{wide}.{narrow}.{narrow}.{wide}"
    inputs, sums = _OPERAND_REGISTERS[factor], _ACCUMULATOR_REGISTERS[accumulator]
    factors = ", ".join(registers("r", array, range(inputs)) for array in ("$A", "$B"))
    template = (
        f'asm volatile("wmma.mma.sync.aligned.row.{"col" if transposed else "row"}.m16n16k16.{types}'
        f' {vector(0, sums)}, {vector(sums, inputs)}, {vector(sums + inputs, inputs)}, {vector(0, sums)};"'
        f" : {registers('+r', '$C', range(sums))} : {factors});"
    )
    name = f"wmma_sync_16x16x16_{narrow}{narrow}{wide}" + "_trans" * transposed
    return _record(name, multiply_add(c[i, j], a[i, k], b[j, k] if transposed else b[k, j]), template, "wmma")
