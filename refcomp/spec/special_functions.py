"""A model of `ex2.approx.ftz.f32`, the power of two that the special-function unit of an NVIDIA GPU computes.

The unit is a quadratic interpolator in fixed point (Oberman and Siu, 2005), whose structure the envytools project
worked out for older cards. The coefficients here were fitted to an H200's results.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import inf
from operator import add

from refcomp.spec.dtypes import F32, I32, I64
from refcomp.spec.expr import Expr, bitcast, cast, const, op

# fmt: off
_SEGMENTS = (
    (33554432, 22713, 494), (33919815, 22960, 501), (34289179, 23210, 506), (34662562, 23463, 511),
    (35040015, 23718, 518), (35421574, 23977, 521), (35807289, 24238, 527), (36197206, 24502, 532),
    (36591369, 24768, 541), (36989822, 25038, 546), (37392613, 25311, 551), (37799794, 25586, 559),
    (38211406, 25865, 564), (38627501, 26147, 568), (39048128, 26431, 577), (39473334, 26719, 583),
    (39903170, 27010, 589), (40337687, 27304, 596), (40776934, 27602, 600), (41220967, 27902, 609),
    (41669833, 28206, 615), (42123589, 28513, 622), (42582283, 28824, 627), (43045974, 29138, 633),
    (43514714, 29455, 641), (43988558, 29776, 647), (44467562, 30100, 655), (44951783, 30428, 661),
    (45441275, 30759, 670), (45936098, 31094, 677), (46436311, 31432, 686), (46941968, 31775, 691),
    (47453132, 32121, 699), (47969864, 32471, 705), (48492222, 32824, 715), (49020266, 33182, 721),
    (49554062, 33543, 730), (50093671, 33908, 739), (50639156, 34277, 748), (51190579, 34651, 753),
    (51748008, 35028, 763), (52311507, 35409, 773), (52881143, 35795, 779), (53456980, 36185, 787),
    (54039088, 36579, 796), (54627535, 36977, 806), (55222390, 37380, 813), (55823722, 37787, 822),
    (56431604, 38198, 833), (57046103, 38614, 842), (57667294, 39035, 849), (58295251, 39460, 858),
    (58930045, 39889, 870), (59571751, 40324, 877), (60220444, 40763, 887), (60876202, 41207, 896),
    (61539101, 41655, 909), (62209217, 42109, 917), (62886631, 42568, 925), (63571421, 43031, 938),
    (64263669, 43500, 946), (64963455, 43973, 959), (65670860, 44452, 969), (66385969, 44936, 980),
)
# fmt: on
"""The constant, linear and quadratic coefficients for each 64th of a power."""
_ROUNDING = 0x77E2
_select, _and, _shr = partial(op, "select"), partial(op, "and"), partial(op, "shr")


def _pick(words: Sequence[Expr], number: Expr, bit: int = 1) -> Expr:
    """`words[number]` by a tree of selects, in place of a read from memory."""
    if len(words) == 1:
        return words[0]
    odd = op("ne", _and(number, bit), 0)
    return _pick([_select(odd, high, low) for low, high in zip(words[::2], words[1::2], strict=True)], number, 2 * bit)


def _square(x: Expr) -> Expr:
    """About x^2 / 2^19, for an x of 17 bits. Each partial product is cut short before they are added."""
    rows = (_and(_shr(x, bit), 1) * _shr(x, 18 - bit) for bit in range(2, 17))
    return _shr(reduce(add, rows), 1)


def exp2(x: Expr) -> Expr:
    """2^x for a float32, with no subnormal result."""
    size = cast(op("min", op("abs", x), 128) * 2.0**23, I32)  # with 23 bits of fraction
    # A negative operand has its bits inverted, unless it is a whole number.
    fixed = _select(x < 0, _select(op("eq", _and(size, 2**23 - 1), 0), -size, op("not", size)), size)
    word = _pick([const(a << 32 | b << 12 | c, I64) for a, b, c in _SEGMENTS], _shr(fixed, 17))
    offset = _and(fixed, 2**17 - 1)
    terms = _and(_shr(word, 12), 2**20 - 1) * cast(offset, I64) + _and(word, 2**12 - 1) * cast(_square(offset), I64)
    digits = cast(_shr(op("shl", _shr(word, 32), 13) + terms + _ROUNDING, 15), I32)  # from 2^23 to 2^24
    bits = op("shl", _shr(fixed, 23) + 126, 23) + digits
    return _select(x < 128, _select(bits < 2**23, 0, bitcast(bits, F32)), x * const(inf, F32))
