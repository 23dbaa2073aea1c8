"""Dot products of int8 with weights of 2, 4 or 8 bits: each lane of `C` gains that of `A` with one column of `B`.

`B` holds unsigned codes in 32-bit words, and a lane sums its own words. One shift and one mask turn a vector of words
into four neighbouring codes for each lane, which is the operand of vpdpbusd, pmaddubsw and sdot. Each record is a short
run of those. What it does to `B` alone, LLVM hoists out of a loop over rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from refcomp.spec.dtypes import I8, I32, U8, U32
from refcomp.spec.expr import Const, Expr, cast, op
from refcomp.spec.instructions.parts import i, k, operand
from refcomp.spec.instructions.x86 import PMADDUBSW, PMADDWD
from refcomp.spec.ir import For, Func, Instruction, Needs, Store


def shift_of(place: Expr, bits: int) -> Expr:
    """Where a column's code starts in its word. With 4 bits, codes 0 to 3 are the low nibbles and 4 to 7 the high."""
    return cast(place % 4 * 8 + place // 4 % (8 // bits) * bits, U32)


def code_in(word: Expr, place: Expr, bits: int) -> Expr:
    """A column's code, as a uint8, from the word that holds it."""
    return cast(op("and", op("shr", word, shift_of(place, bits)), (1 << bits) - 1), U8)


class _Template:
    """The lines of one record. Every value in it is a vector of `lanes` words, and is cast where it is used."""

    def __init__(self, dot: PackedDot) -> None:
        self.dot, self.lines, self.words = dot, list[str](), f"<{dot.lanes} x i32>"

    def let(self, text: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def picked(self, vector: str, length: int, places: Iterable[int]) -> str:
        kind, picks = f"<{length} x i32>", ", ".join(f"i32 {at}" for at in places)
        return self.let(f"shufflevector {kind} {vector}, {kind} poison, {self.words} <{picks}>")

    def bytes(self, words: str) -> str:
        """A value as an argument of bytes."""
        kind = f"<{4 * self.dot.lanes} x i8>"
        return f"{kind} {self.let(f'bitcast {self.words} {words} to {kind}')}"

    def field(self, words: str, shift: int, bits: int) -> str:
        """The same few bits of each byte."""
        shifted = self.let(f"lshr {self.words} {words}, splat (i32 {shift})")
        return self.let(f"and {self.words} {shifted}, splat (i32 {0x01010101 * ((1 << bits) - 1)})")

    def steps(self) -> Iterator[tuple[str, str]]:
        """For each four terms, the codes of every column, and the activations in every lane."""
        bits, depth, lanes = self.dot.bits, self.dot.depth, self.dot.lanes
        fours = self.let(f"bitcast <{depth} x i8> %A to <{depth // 4} x i32>")
        for step in range(depth // 4):
            row, part = divmod(step, 8 // bits)
            words = self.picked("%B", depth * bits // 32 * lanes, range(row * lanes, (row + 1) * lanes))
            yield self.field(words, part * bits, bits), self.picked(fours, depth // 4, [step] * lanes)


def _vnni(code: _Template) -> str:
    total, call = "%C", f"call {code.words} @llvm.x86.avx512.vpdpbusd.{32 * code.dot.lanes}"
    for codes, terms in code.steps():
        total = code.let(f"{call}({code.words} {total}, {code.bytes(codes)}, {code.bytes(terms)})")
    return total


def _pmaddubsw(code: _Template) -> str:
    """16 products of a nibble and an int8 add up to 30,720 at most, so int16 holds them. A byte is two nibbles."""
    total, steps, lanes = "%C", list(code.steps()), code.dot.lanes
    halves = f"<{2 * lanes} x i16>"
    for shift in range(0, code.dot.bits, 4):
        partial = "zeroinitializer"
        for codes, terms in steps:
            operands = f"{code.bytes(code.field(codes, shift, 4))}, {code.bytes(terms)}"
            pairs = code.let(f"call {halves} @llvm.x86.{PMADDUBSW[lanes][1]}({operands})")
            partial = code.let(f"add {halves} {partial}, {pairs}")
        operands = f"{halves} {partial}, {halves} splat (i16 {1 << shift})"
        sums = code.let(f"call {code.words} @llvm.x86.{PMADDWD[lanes][1]}({operands})")
        total = code.let(f"add {code.words} {total}, {sums}")
    return total


def _sdot(code: _Template) -> str:
    """Both factors are signed, so a code of 8 bits is taken as `(code - 128) - (-128)`."""
    total, excess, signs = "%C", "zeroinitializer", "splat (i32 -2139062144)"
    call = f"call {code.words} @llvm.aarch64.neon.sdot.v4i32.v16i8"
    for codes, terms in code.steps():
        if code.dot.bits == 8:
            excess = code.let(f"{call}({code.words} {excess}, {code.bytes(signs)}, {code.bytes(terms)})")
        signed = code.let(f"xor {code.words} {codes}, {signs}") if code.dot.bits == 8 else codes
        total = code.let(f"{call}({code.words} {total}, {code.bytes(signed)}, {code.bytes(terms)})")
    return code.let(f"sub {code.words} {total}, {excess}")


class PackedDot(NamedTuple):
    """`depth` terms for each of `lanes` columns. `write` gives the template's lines, and returns its result."""

    bits: int
    depth: int
    lanes: int
    feature: str
    write: Callable[[_Template], str]

    @property
    def name(self) -> str:
        return f"dot_{self.lanes}x{self.depth}_uint{self.bits}_{self.feature}"


_UNITS = (
    (16, "avx512vnni", _vnni),
    (16, "avx512bw", _pmaddubsw),
    (8, "avxvnni", _vnni),
    (8, "avx2", _pmaddubsw),
    (4, "dotprod", _sdot),
)
DOTS = tuple(PackedDot(bits, depth, *unit) for unit in _UNITS for bits, depth in ((4, 32), (4, 16), (8, 16), (2, 16)))
"""The quickest come first."""


def records() -> Iterator[Instruction]:
    """Every instruction of this family."""
    for dot in DOTS:
        each, code = 32 // dot.bits, _Template(dot)
        a, c = operand("A", (dot.depth,), I8), operand("C", (dot.lanes,), I32)
        b = operand("B", (dot.depth // each, dot.lanes), U32)
        update = Store(c, (i,), c[i] + cast(a[k], I32) * cast(code_in(b[k // each, i], k, dot.bits), I32))
        body = Func(dot.name, (a, b, c), (For(i, Const(dot.lanes), (For(k, Const(dot.depth), (update,)),)),))
        result = f"%C.out = bitcast {code.words} {dot.write(code)} to {code.words}"
        yield Instruction(dot.name, body, (Needs(),) * 3, (("llvm", "\n".join([*code.lines, result])),), dot.feature)
