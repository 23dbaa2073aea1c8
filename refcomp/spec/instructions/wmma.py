"""wmma: a warp fills, loads, multiplies and stores 16x16 fragments on the tensor cores. The names are TVM's."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import BF16, F16, F32, I8, I32, DType
from refcomp.spec.expr import Buffer, Const, Var, cast
from refcomp.spec.ir import Body, For, Func, Instruction, Needs, Store

SIDE = 16
PRODUCTS = ((F16, F16), (F16, F32), (BF16, F32), (I8, I32))
"""Each operand type, with the type that it accumulates in."""
SPELLING = {F16: "f16", BF16: "bf16", F32: "f32", I8: "s8", I32: "s32"}

_OPERAND_REGISTERS = {F16: 8, BF16: 4, I8: 2}
_ACCUMULATOR_REGISTERS = {F16: 4, F32: 8, I32: 8}
_I, _J, _K = Var("i"), Var("j"), Var("k")


def records() -> Iterator[Instruction]:
    """Every wmma instruction."""
    for dtype in _ACCUMULATOR_REGISTERS:
        yield _fill(dtype)
        yield from (_store(dtype, scope) for scope in ("global", "shared"))
    for dtype in _OPERAND_REGISTERS:
        for scope in ("global", "shared"):
            yield from (_load(dtype, role, scope) for role in ("a", "b", "b_trans"))
    for operand, accumulator in PRODUCTS:
        yield from (_sync(operand, accumulator, transposed) for transposed in (False, True))


def _tile(name: str, dtype: DType, scope: str) -> Buffer:
    return Buffer(name, (Const(SIDE), Const(SIDE)), dtype, scope)


def _record(name: str, params: tuple[Buffer, ...], store: Store, template: str) -> Instruction:
    multiplies = len(params) == 3
    body: Body = (store,)
    for var in (_K, _J, _I) if multiplies else (_J, _I):
        body = (For(var, Const(SIDE), body),)
    needs = tuple(Needs((param.scope,), min(32, SIDE * param.dtype.bytes), 16) for param in params)
    rule = "wmma" if multiplies else ""
    return Instruction(name, Func(name, params, body), needs, (("cuda", template),), "sm_80", "warp", tensor_core=rule)


def operands(first: int, count: int) -> str:
    """A run of an `asm` statement's operands, as a PTX vector."""
    return "{" + ",".join(f"%{first + place}" for place in range(count)) + "}"


def _registers(constraint: str, param: str, count: int) -> str:
    return ", ".join(f'"{constraint}"(${param}[{place}])' for place in range(count))


def _address(param: str, scope: str) -> str:
    pointer = f'"r"(shared_address(${param}))' if scope == "shared" else f'"l"(${param})'
    return f'{pointer}, "r"((unsigned)${{{param}_stride}})'


def _fill(dtype: DType) -> Instruction:
    fragment = _tile("C", dtype, "wmma.accumulator")
    template = " = ".join(f"$C[{place}]" for place in range(_ACCUMULATOR_REGISTERS[dtype])) + " = 0;"
    zero = Const(0.0 if dtype.is_float else 0, dtype)
    return _record(f"wmma_fill_16x16x16_{SPELLING[dtype]}", (fragment,), Store(fragment, (_I, _J), zero), template)


def _load(dtype: DType, role: str, scope: str) -> Instruction:
    memory, fragment = _tile("A", dtype, scope), _tile("C", dtype, f"wmma.matrix_{role[0]}")
    count, order = _OPERAND_REGISTERS[dtype], "col" if role == "b_trans" else "row"
    template = (
        f'asm volatile("wmma.load.{role[0]}.sync.aligned.{order}.m16n16k16.{scope}.{SPELLING[dtype]}'
        f' {operands(0, count)}, [%{count}], %{count + 1};"'
        f' : {_registers("=r", "C", count)} : {_address("A", scope)} : "memory");'
    )
    name = f"wmma_load_16x16x16_{SPELLING[dtype]}_{role}_{scope}"
    return _record(name, (memory, fragment), Store(fragment, (_I, _J), memory[_I, _J]), template)


def _store(dtype: DType, scope: str) -> Instruction:
    fragment, memory = _tile("A", dtype, "wmma.accumulator"), _tile("C", dtype, scope)
    count = _ACCUMULATOR_REGISTERS[dtype]
    template = (
        f'asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.{scope}.{SPELLING[dtype]}'
        f' [%0], {operands(2, count)}, %1;" :: {_address("C", scope)}, {_registers("r", "A", count)} : "memory");'
    )
    name = f"wmma_store_16x16x16_{SPELLING[dtype]}_{scope}"
    return _record(name, (fragment, memory), Store(memory, (_I, _J), fragment[_I, _J]), template)


def _sync(operand: DType, accumulator: DType, transposed: bool) -> Instruction:
    a, b = _tile("A", operand, "wmma.matrix_a"), _tile("B", operand, "wmma.matrix_b")
    c = _tile("C", accumulator, "wmma.accumulator")
    product = cast(a[_I, _K], accumulator) * cast(b[_J, _K] if transposed else b[_K, _J], accumulator)
    narrow, wide = SPELLING[operand], SPELLING[accumulator]
    types = f"{wide}.{wide}" if operand is F16 else f"{wide}.{narrow}.{narrow}.{wide}"
    inputs, sums = _OPERAND_REGISTERS[operand], _ACCUMULATOR_REGISTERS[accumulator]
    template = (
        f'asm volatile("wmma.mma.sync.aligned.row.{"col" if transposed else "row"}.m16n16k16.{types}'
        f' {operands(0, sums)}, {operands(sums, inputs)}, {operands(sums + inputs, inputs)}, {operands(0, sums)};"'
        f" : {_registers('+r', 'C', sums)} : {_registers('r', 'A', inputs)}, {_registers('r', 'B', inputs)});"
    )
    name = f"wmma_sync_16x16x16_{narrow}{narrow}{wide}" + "_trans" * transposed
    return _record(name, (a, b, c), Store(c, (_I, _J), c[_I, _J] + product), template)
