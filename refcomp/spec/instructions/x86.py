"""x86 integer dot products: each lane of `C` gains the dot product of `A` with one row of `B`."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.addresses import shape_at
from refcomp.spec.dtypes import I8, I16, I32, U8, DType
from refcomp.spec.expr import Const, cast, op
from refcomp.spec.instructions.parts import i, k, multiply_add, operand, over_all
from refcomp.spec.ir import For, Func, Instruction, Needs, Store

PMADDWD = {16: ("avx512bw", "avx512.pmaddw.d.512"), 8: ("avx2", "avx2.pmadd.wd"), 4: ("sse2", "sse2.pmadd.wd")}
"""The feature and LLVM's intrinsic, by the number of lanes."""
PMADDUBSW = {
    16: ("avx512bw", "avx512.pmaddubs.w.512"),
    8: ("avx2", "avx2.pmadd.ub.sw"),
    4: ("ssse3", "ssse3.pmadd.ub.sw.128"),
}


def records() -> Iterator[Instruction]:
    """Every instruction of this family."""
    yield from exact_dots()
    yield from saturating_dots()


def exact_dots() -> Iterator[Instruction]:
    """vpdpbusd, the widest under TVM's name, and pmaddwd. The quickest come first."""
    for name, n, feature in (("dot_16x4_vnni", 16, "avx512vnni"), ("dot_8x4_avxvnni", 8, "avxvnni")):
        call = f"@llvm.x86.avx512.vpdpbusd.{32 * n}(<{n} x i32> %C, <{4 * n} x i8> %each, <{4 * n} x i8> %B)"
        yield _record(_dot(name, U8, I8, n), feature, f"%C.out = call <{n} x i32> {call}")
    for n, (feature, _) in PMADDWD.items():
        yield _record(_dot(f"dot_{n}x2_{feature}", I16, I16, n), feature, _add_pairs(n, "%each", "%B"))


def saturating_dots() -> Iterator[Instruction]:
    """pmaddubsw, which saturates the sum of two products to int16, and then a pmaddwd by ones. The widest is first."""
    for n, (feature, call) in PMADDUBSW.items():
        plain = _dot(f"dot_{n}x4_saturating_{feature}", U8, I8, n)
        a, b, c = plain.params
        even, odd = (cast(a[term], I32) * cast(b[i, term], I32) for term in (k * 2, k * 2 + 1))
        pair = op("min", op("max", even + odd, I16.lowest), I16.highest)
        body = plain.but(body=(For(i, Const(n), (For(k, Const(2), (Store(c, (i,), c[i] + pair),)),)),))
        halves = f"%halves = call <{2 * n} x i16> @llvm.x86.{call}(<{4 * n} x i8> %each, <{4 * n} x i8> %B)"
        yield _record(body, feature, f"{halves}\n{_add_pairs(n, '%halves', 'splat (i16 1)')}")


def _add_pairs(lanes: int, left: str, right: str) -> str:
    call = f"@llvm.x86.{PMADDWD[lanes][1]}(<{2 * lanes} x i16> {left}, <{2 * lanes} x i16> {right})"
    return f"%pairs = call <{lanes} x i32> {call}\n%C.out = add <{lanes} x i32> %C, %pairs"


def _dot(name: str, left: DType, right: DType, lanes: int) -> Func:
    depth = I32.bytes // left.bytes
    a, b, c = operand("A", (depth,), left), operand("B", (lanes, depth), right), operand("C", (lanes,), I32)
    return over_all(name, multiply_add(c[i], a[k], b[i, k]))


def _record(body: Func, feature: str, template: str) -> Instruction:
    """The template finds `A`, broadcast to every lane, in `%each`."""
    a, b, _ = body.params
    lanes, depth = shape_at(b, {})
    row, picks = f"<{depth} x i{a.dtype.bits}>", ", ".join(f"i32 {at % depth}" for at in range(lanes * depth))
    repeat = f"%each = shufflevector {row} %A, {row} poison, <{lanes * depth} x i32> <{picks}>"
    return Instruction(body.name, body, (Needs(),) * 3, (("llvm", f"{repeat}\n{template}"),), feature)
