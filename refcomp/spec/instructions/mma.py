"""The tensor-core instructions whose fragments have a known layout: a warp's mma.sync, and a warpgroup's wgmma.

A name ends in how A and then B are given: `k` for rows that run along the sum, `m` or `n` for rows that run across it,
and `r` for registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from refcomp.spec.dtypes import BF16, F16, F32, I8, I32, DType
from refcomp.spec.instructions.parts import assign, i, j, k, multiply_add, operand, over_all, registers, vector
from refcomp.spec.instructions.wmma import PRODUCTS, SIDE
from refcomp.spec.ir import Func, Instruction, Needs

SPELLING = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8"}
HEIGHT, WIDTHS, DEPTH_BYTES = 64, (64, 128, 192, 256), 32
"""A wgmma's rows, its choice of columns, and the bytes that it takes of each row along the sum."""


def wgmma_name(width: int, dtype: DType, orders: str) -> str:
    """The name of a wgmma."""
    return f"wgmma_{HEIGHT}x{width}x{DEPTH_BYTES // dtype.bytes}_{SPELLING[dtype]}_{orders}"


def mma_name(dtype: DType, total: DType, depth: int) -> str:
    """The name of an mma.sync over `depth` terms."""
    return f"mma_{SIDE}x{SIDE}x{depth}_{SPELLING[dtype]}_kk" + "_f16" * (total is F16)


def ldmatrix_name(dtype: DType, transposed: bool, for_b: bool) -> str:
    """The name of an ldmatrix."""
    return f"ldmatrix_{SPELLING[dtype]}" + "_trans" * transposed + "_b" * for_b


def records() -> Iterator[Instruction]:
    """Every instruction of the family."""
    for dtype in SPELLING:
        for orders in ("kk", "kn", "mk", "mn", "rn") if dtype.bytes == 2 else ("kk",):
            yield from (_wgmma(width, dtype, orders) for width in WIDTHS)
        if dtype is not F32:
            yield from (_ldmatrix(dtype, *kind) for kind in product((False, True)[: dtype.bytes], (False, True)))
    for dtype, total in PRODUCTS:
        yield _mma(dtype, total, DEPTH_BYTES // dtype.bytes)
        if dtype is not BF16:  # Turing's are half as deep
            yield _mma(dtype, total, DEPTH_BYTES // 2 // dtype.bytes)


def _product(name: str, dtype: DType, total: DType, shape: Sequence[int], orders: str, scopes: Sequence[str]) -> Func:
    extents = dict(zip((i, j, k), shape, strict=True))
    places = (k, i) if orders[0] == "m" else (i, k), (k, j) if orders[1] == "n" else (j, k), (i, j)
    sides = zip("ABC", places, (dtype, dtype, total), scopes, strict=True)
    a, b, c = (operand(label, (extents[x], extents[y]), kind, scope)[x, y] for label, (x, y), kind, scope in sides)
    return over_all(name, multiply_add(c, a, b))


def _sums(dtype: DType, places: range) -> str:
    return registers("+f" if dtype.is_float else "+r", "$C", places)


def _words(param: str, places: range, constraint: str = "r") -> str:
    return registers(constraint, f"((uint32*)${param})", places)


def _types(dtype: DType, total: DType) -> str:
    return f"{'f' if total.is_float else 's'}{total.bits}.{SPELLING[dtype]}.{SPELLING[dtype]}"


def _wgmma(width: int, dtype: DType, orders: str) -> Instruction:
    name, count, in_registers = wgmma_name(width, dtype, orders), width // 2, orders[0] == "r"
    total, depth = F32 if dtype.is_float else I32, DEPTH_BYTES // dtype.bytes
    scopes = "wgmma" if in_registers else "shared", "shared", "wgmma"
    body = _product(name, dtype, total, (HEIGHT, width, depth), orders, scopes)
    first = _words("A", range(4)) if in_registers else '"l"(matrix_descriptor($A, 0))'
    flags = ["1"] * (3 if dtype.is_float else 1)  # add to C; then the signs of A and B
    # Only 16-bit operands in shared memory have a flag that says they are transposed.
    flags += [str(int(order != "k")) for order in orders if order != "r" and dtype.bytes == 2]
    template = (
        f'asm volatile("wgmma.mma_async.sync.aligned.m{HEIGHT}n{width}k{depth}.{_types(dtype, total)}'
        f" {vector(0, count)}, {vector(count + 1, 4) if in_registers else f'%{count + 1}'}, %{count},"
        f' {", ".join(flags)};" : {_sums(dtype, range(count))} : "l"(matrix_descriptor($B, ${{B_panel}})), {first});'
    )
    needs = [
        Needs(("wgmma",)) if order == "r" else Needs(("shared",), DEPTH_BYTES if order == "k" else 128, swizzled=True)
        for order in orders + "r"
    ]
    return Instruction(name, body, tuple(needs), (("cuda", template),), "sm_90a", "warpgroup", "wgmma", "wgmma")


def _mma(dtype: DType, total: DType, depth: int) -> Instruction:
    """A 16x16 tile of sums. PTX's instruction has 8 columns, and Turing's for bytes has 8 rows, so it takes several.

    A thread's words of a fragment go down before they go across, a word for each block of 8 rows and 16 bytes.
    """
    name, words = mma_name(dtype, total, depth), depth * dtype.bytes // 8  # of each operand
    rows = 8 if (dtype, words) == (I8, 2) else 16
    count, across = rows * total.bytes // 16, words // 2  # the words of one instruction's sums, and of its B
    shape = f"m{rows}n8k{depth}.row.col.{_types(dtype, total)}.{_types(dtype, total)[:3]}"
    parts = []
    for at, (right, down) in enumerate(product(range(2), range(16 // rows))):
        left, sums = range(down, words, 16 // rows), range(at * count, (at + 1) * count)
        parts.append(
            f'asm volatile("mma.sync.aligned.{shape} {vector(0, count)}, {vector(count, len(left))},'
            f' {vector(count + len(left), across)}, {vector(0, count)};"'
            f" : {_words('C', sums, '+r') if total is F16 else _sums(dtype, sums)}"
            f" : {_words('A', left)}, {_words('B', range(right, words, 2))});"
        )
    body, needs = _product(name, dtype, total, (SIDE, SIDE, depth), "kk", ("mma",) * 3), (Needs(("mma",)),) * 3
    feature = "sm_75" if words == 2 else "sm_80"
    return Instruction(name, body, needs, (("cuda", " ".join(parts)),), feature, "warp", tensor_core="mma.sync")


def _ldmatrix(dtype: DType, transposed: bool, for_b: bool) -> Instruction:
    """Four blocks of 8 rows and 16 bytes. Each lane gives the address of one such row.

    They land in four neighbouring registers, and mma.sync wants each operand in neighbours too. So that no moves are
    needed, the blocks of A are taken downward first, and those of B across.
    """
    name, half = ldmatrix_name(dtype, transposed, for_b), 16 // dtype.bytes
    memory, fragment = operand("A", (16, 2 * half), dtype, "shared"), operand("C", (16, 2 * half), dtype, "mma")
    body = over_all(name, assign(fragment[i, j], memory[j, i] if transposed else memory[i, j]))
    down, across = ("lane() / 16", "lane() / 8 % 2") if transposed != for_b else ("lane() / 8 % 2", "lane() / 16")
    template = (
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16'
        f' {"{%0,%2,%1,%3}" if for_b else vector(0, 4)}, [%4];" : {_words("C", range(4), "=r")}'
        f' : "r"(shared_address(${{A_at}}({down} * 8 + lane() % 8, {across} * {half}))) : "memory");'
    )
    needs = Needs(("shared",), 16, 16), Needs(("mma",))
    return Instruction(name, body, needs, (("cuda", template),), "sm_75", "warp")
