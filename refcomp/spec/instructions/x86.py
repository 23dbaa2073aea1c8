"""x86 integer dot products: each lane of `C` gains the dot product of `A` with one row of `B`."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import I8, I16, I32, U8, DType
from refcomp.spec.instructions.parts import i, k, multiply_add, operand, over_all
from refcomp.spec.ir import Instruction, Needs

_PMADDWD = {16: ("avx512bw", "avx512.pmaddw.d.512"), 8: ("avx2", "avx2.pmadd.wd"), 4: ("sse2", "sse2.pmadd.wd")}
"""The feature and LLVM's intrinsic, by the number of lanes."""


def records() -> Iterator[Instruction]:
    """vpdpbusd, the widest under TVM's name, and pmaddwd. The quickest come first."""
    for name, n, feature in (("dot_16x4_vnni", 16, "avx512vnni"), ("dot_8x4_avxvnni", 8, "avxvnni")):
        call = f"@llvm.x86.avx512.vpdpbusd.{32 * n}(<{n} x i32> %C, <{4 * n} x i8> %each, <{4 * n} x i8> %B)"
        yield _dot(name, U8, I8, n, feature, f"%C.out = call <{n} x i32> {call}")
    for n, (feature, call) in _PMADDWD.items():
        pairs = f"%pairs = call <{n} x i32> @llvm.x86.{call}(<{2 * n} x i16> %each, <{2 * n} x i16> %B)"
        yield _dot(f"dot_{n}x2_{feature}", I16, I16, n, feature, f"{pairs}\n%C.out = add <{n} x i32> %C, %pairs")


def _dot(name: str, left: DType, right: DType, lanes: int, feature: str, template: str) -> Instruction:
    """The template finds `A`, broadcast to every lane, in `%each`."""
    depth = I32.bytes // left.bytes
    a, b, c = operand("A", (depth,), left), operand("B", (lanes, depth), right), operand("C", (lanes,), I32)
    body = over_all(name, multiply_add(c[i], a[k], b[i, k]))
    row, picks = f"<{depth} x i{left.bits}>", ", ".join(f"i32 {at % depth}" for at in range(lanes * depth))
    repeat = f"%each = shufflevector {row} %A, {row} poison, <{lanes * depth} x i32> <{picks}>"
    return Instruction(name, body, (Needs(),) * 3, (("llvm", f"{repeat}\n{template}"),), feature)
