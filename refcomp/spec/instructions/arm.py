"""Arm's multiply-adds: each lane `j` of `C` gains the dot product of `A` with its share of `B`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from refcomp.spec.dtypes import F32, I8, I16, I32, DType
from refcomp.spec.expr import Expr, op
from refcomp.spec.instructions.parts import j, k, multiply_add, operand, over_all
from refcomp.spec.ir import Instruction, Needs, Store


class Dot(NamedTuple):
    """`C[j] += A[k] * B[place(j, k)]`, for each of `lanes` values of `j` and `depth` values of `k`."""

    name: str
    left: DType
    right: DType
    lanes: int
    depth: int
    feature: str
    template: str
    interleaved: bool = False

    def place(self, j: Expr, k: Expr) -> Expr:
        """Where a lane's `k`th factor lies in `B`."""
        return k * self.lanes + j if self.interleaved else j * self.depth + k


def _unpack(name: str) -> str:
    """Lines that sign-extend an operand's even bytes into the halves of one word, and its odd bytes into another's."""
    return f"""
        %{name}.word = bitcast <4 x i8> %{name} to i32
        %{name}.turned = call i32 @llvm.fshr.i32(i32 %{name}.word, i32 %{name}.word, i32 8)
        %{name}.even = call i32 @llvm.arm.sxtb16(i32 %{name}.word)
        %{name}.odd = call i32 @llvm.arm.sxtb16(i32 %{name}.turned)"""


# SMLAD adds the two products of the 16-bit halves of two words to a third.
_SMLAD = """
    %a = bitcast <2 x i16> %A to i32
    %b = bitcast <2 x i16> %B to i32
    %C.out = call i32 @llvm.arm.smlad(i32 %a, i32 %b, i32 %C)"""
_SMLAD_2X2 = f"""{_unpack("B")}
    %a = bitcast <2 x i16> %A to i32
    %c0 = extractelement <2 x i32> %C, i32 0
    %c1 = extractelement <2 x i32> %C, i32 1
    %d0 = call i32 @llvm.arm.smlad(i32 %a, i32 %B.even, i32 %c0)
    %d1 = call i32 @llvm.arm.smlad(i32 %a, i32 %B.odd, i32 %c1)
    %half = insertelement <2 x i32> poison, i32 %d0, i32 0
    %C.out = insertelement <2 x i32> %half, i32 %d1, i32 1"""
_SMLAD_1X4 = f"""{_unpack("A")}{_unpack("B")}
    %half = call i32 @llvm.arm.smlad(i32 %A.even, i32 %B.even, i32 %C)
    %C.out = call i32 @llvm.arm.smlad(i32 %A.odd, i32 %B.odd, i32 %half)"""
_SDOT = f"""
    %each = shufflevector <4 x i8> %A, <4 x i8> poison, <16 x i32> <{", ".join(f"i32 {at % 4}" for at in range(16))}>
    %C.out = call <4 x i32> @llvm.aarch64.neon.sdot.v4i32.v16i8(<4 x i32> %C, <16 x i8> %B, <16 x i8> %each)"""
_FMLA = """
    %first = insertelement <4 x float> poison, float %A, i32 0
    %each = shufflevector <4 x float> %first, <4 x float> poison, <4 x i32> zeroinitializer
    %C.out = call <4 x float> @llvm.fma.v4f32(<4 x float> %each, <4 x float> %B, <4 x float> %C)"""

SMLAD = Dot("dot_1x2_smlad", I16, I16, 1, 2, "dsp", _SMLAD)
SMLAD_2X2 = Dot("dot_2x2_smlad", I16, I8, 2, 2, "dsp", _SMLAD_2X2, interleaved=True)
SMLAD_1X4 = Dot("dot_1x4_smlad", I8, I8, 1, 4, "dsp", _SMLAD_1X4)
SDOT = Dot("dot_4x4_sdot", I8, I8, 4, 4, "dotprod", _SDOT)
FMLA = Dot("dot_4x1_fmla", F32, F32, 4, 1, "neon", _FMLA)


def records() -> Iterator[Instruction]:
    """SMLAD alone, and after SXTB16 on one operand or on both; and NEON's SDOT and FMLA, by element."""
    for dot in (SMLAD, SMLAD_2X2, SMLAD_1X4, SDOT, FMLA):
        a = operand("A", (dot.depth,), dot.left)[k]
        b = operand("B", (dot.lanes * dot.depth,), dot.right)[dot.place(j, k)]
        c = operand("C", (dot.lanes,), F32 if dot.left.is_float else I32)
        update = Store(c, (j,), op("fma", a, b, c[j])) if c.dtype.is_float else multiply_add(c[j], a, b)
        yield Instruction(dot.name, over_all(dot.name, update), (Needs(),) * 3, (("llvm", dot.template),), dot.feature)
