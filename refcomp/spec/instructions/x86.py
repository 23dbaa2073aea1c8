"""x86 integer dot products: each lane of `C` gains the dot product of `A` with one row of `B`."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.dtypes import I8, I16, I32, U8, DType
from refcomp.spec.expr import Buffer, Const, Var, cast
from refcomp.spec.ir import For, Func, Instruction, Needs, Store


def records() -> Iterator[Instruction]:
    """vpdpbusd, the widest under TVM's name, and pmaddwd. The quickest come first."""
    for name, n, feature in (("dot_16x4_vnni", 16, "avx512vnni"), ("dot_8x4_avxvnni", 8, "avxvnni")):
        operands = f"<{n} x i32> %C, <{4 * n} x i8> %each, <{4 * n} x i8> %B"
        yield _dot(
            name, U8, I8, n, feature, f"%C.out = call <{n} x i32> @llvm.x86.avx512.vpdpbusd.{32 * n}({operands})"
        )
    for n, feature, call in (
        (16, "avx512bw", "avx512.pmaddw.d.512"),
        (8, "avx2", "avx2.pmadd.wd"),
        (4, "sse2", "sse2.pmadd.wd"),
    ):
        pairs = f"%pairs = call <{n} x i32> @llvm.x86.{call}(<{2 * n} x i16> %each, <{2 * n} x i16> %B)"
        yield _dot(f"dot_{n}x2_{feature}", I16, I16, n, feature, f"{pairs}\n%C.out = add <{n} x i32> %C, %pairs")


def _dot(name: str, left: DType, right: DType, lanes: int, feature: str, template: str) -> Instruction:
    depth, i, k = I32.bytes // left.bytes, Var("i"), Var("k")
    a, b = Buffer("A", (Const(depth),), left), Buffer("B", (Const(lanes), Const(depth)), right)
    c = Buffer("C", (Const(lanes),), I32)
    update = Store(c, (i,), c[i] + cast(a[k], I32) * cast(b[i, k], I32))
    body = Func(name, (a, b, c), (For(i, Const(lanes), (For(k, Const(depth), (update,)),)),))
    row, picks = f"<{depth} x i{left.bits}>", ", ".join(f"i32 {at % depth}" for at in range(lanes * depth))
    repeat = f"%each = shufflevector {row} %A, {row} poison, <{lanes * depth} x i32> <{picks}>"
    return Instruction(name, body, (Needs(),) * 3, (("llvm", f"{repeat}\n{template}"),), feature)
