"""The elementary functions, each defined once in basic operations, so that every target gives the same bits.

Each function below builds the expression for its operand's type. None branches or reads a table, so all vectorise.
The method is the usual one (Muller, Elementary Functions): reduce the argument to a short interval, evaluate a
polynomial that `polynomials` derives for it, and undo the reduction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal, localcontext
from functools import cache, partial
from itertools import pairwise
from math import inf, nan

from refcomp.spec import special_functions
from refcomp.spec.dtypes import F32, F64, I32, I64, U32, U64, DType
from refcomp.spec.expr import Const, Expr, Op, Var, bitcast, cast, const, op
from refcomp.spec.polynomials import PRECISE, fit, pi, series

Pair = tuple[Expr, Expr]
"""A double-word number: a float, and a much smaller correction."""

_FRACTION = {F32: 23, F64: 52}
_BIAS = {F32: 127, F64: 1023}
_INT = {F32: I32, F64: I64}
_LN2 = Decimal(2).ln(PRECISE)
_LOG2_ERFC = "0 -1.6279977 -0.91751491 -0.1515158 0.033055042 -0.0048308031 0.00039948701 -1.3002989e-05"
"""log2(erfc(x)), lowest power first: a weighted minimax fit up to 3.9, which keeps falling beyond that."""
_fma, _select, _abs, _equal = partial(op, "fma"), partial(op, "select"), partial(op, "abs"), partial(op, "eq")


@dataclass(frozen=True)
class Definition:
    """Straight-line code: each step names one operation on constants, parameters and earlier steps."""

    params: tuple[Var, ...]
    steps: tuple[tuple[Var, Op], ...]
    result: Expr


@cache
def definition(name: str, dtype: DType) -> Definition:
    """The function `name` for float32 or float64."""
    params = tuple(Var(letter, dtype) for letter in ("xy" if name == "pow" else "x"))
    steps: list[tuple[Var, Op]] = []

    @cache
    def flatten(expr: Expr) -> Expr:
        if not isinstance(expr, Op):
            return expr
        step = expr.but(args=tuple(map(flatten, expr.args)))
        steps.append((var := Var(f"t{len(steps)}", expr.dtype), step))
        return var

    with localcontext(PRECISE):
        result = flatten(_FUNCTIONS[name](*params))
    return Definition(params, tuple(steps), result)


def _bits(x: Expr) -> Expr:
    return bitcast(x, _INT[x.dtype])


def _times_sign(value: Expr, x: Expr) -> Expr:
    return bitcast(op("xor", _bits(value), op("and", _bits(x), _INT[x.dtype].lowest)), x.dtype)


def _clamp(x: Expr, low: float | None, high: float) -> Expr:
    """It keeps a NaN, as `min` and `max` do, but this form is one instruction on x86."""
    x = _select(x > high, high, x)
    return x if low is None else _select(x < low, low, x)


def _pieces(value: Decimal, dtype: DType, count: int = 2) -> list[Const]:
    """Floats whose sum is `value`, each correcting the ones before."""
    head = const(float(value), dtype)
    return [head] + (_pieces(value - Decimal.from_float(head.value), dtype, count - 1) if count > 1 else [])


def _horner(x: Expr, coefficients: Sequence[Decimal]) -> Expr:
    result: Expr = const(float(coefficients[-1]), x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, float(coefficient))
    return result


def _polynomial(x: Expr, function: Callable[[Decimal], Decimal], low: float, high: float, *degrees: int) -> Expr:
    """`function` on an interval. `degrees` are for float32 and for float64."""
    return _horner(x, fit(function, low, high, degrees[x.dtype is F64]))


def _odd(x: Expr, ratio: Callable[[int], tuple[int, int]], limit: float, *degrees: int) -> Expr:
    """x times a series in x squared, for x up to `limit`."""
    square = x * x
    return _fma(x * square, _polynomial(square, lambda z: (series(z, ratio) - 1) / z, 0, limit * limit, *degrees), x)


def _sum(a: Expr, b: Expr, correction: Expr) -> Pair:
    """Fast2Sum: a + b + correction, where a is 0 or no smaller than b."""
    total = a + b
    return total, ((a - total) + b) + correction


def _product(a: Pair, b: Pair) -> Pair:
    """An fma recovers exactly what rounding the high parts' product lost."""
    high = a[0] * b[0]
    return high, _fma(a[0], b[1], _fma(a[1], b[0], _fma(a[0], b[0], -high)))


def _nearest(x: Expr, factor: float, offset: int) -> Pair:
    """The whole number n nearest to x * factor, and an integer whose low bits hold n + offset."""
    # Floats this large are whole numbers, so the addition rounds to one, and leaves it in the low bits of the fraction.
    magic = 1.5 * 2 ** _FRACTION[x.dtype] + offset
    shifted = _fma(x, factor, magic)
    return shifted - magic, _bits(shifted)


def _power_of_two(biased: Expr, dtype: DType) -> Expr:
    return bitcast(op("shl", biased, _FRACTION[dtype]), dtype)


def _scale(value: Expr, twice_biased: Expr) -> Expr:
    """value * 2^n in two steps, so that it overflows and underflows as it should."""
    half = op("shr", twice_biased, 1)
    return value * _power_of_two(half, value.dtype) * _power_of_two(twice_biased - half, value.dtype)


def _exp_range(x: Expr, unit: float = float(_LN2)) -> Expr:
    """At the low end the scale is exactly 0, which spares a masked softmax the slow path for subnormals."""
    return _clamp(x, -2 * _BIAS[x.dtype] * unit, (_BIAS[x.dtype] + 3) * unit)


def _exp_reduce(x: Expr, offset: int) -> tuple[Expr, Expr, Callable[[Expr], Expr]]:
    """Cody and Waite's x = n ln 2 + r: the bits of n + offset, r's exact main part, and what adds the rest of r."""
    n, biased = _nearest(x, float(1 / _LN2), offset)
    high, low = _pieces(-_LN2, x.dtype)
    return biased, _fma(n, high, x), partial(_fma, n, low)


def _exp_tail(r: Expr, *degrees: int) -> Expr:
    """(e^r - 1 - r) / r^2."""
    return _polynomial(r, lambda z: series(z, lambda k: (1, k + 2)) / 2, -0.347, 0.347, *degrees)


def _exp_small(r: Expr) -> Expr:
    return _fma(_fma(_exp_tail(r, 4, 10), r, 1), r, 1)


def _exp(x: Expr, doublings: int = 0) -> Expr:
    """e^x * 2^doublings, which is finite wherever that product is."""
    biased, r, corrected = _exp_reduce(_exp_range(x), 2 * _BIAS[x.dtype] + doublings)
    return _scale(_exp_small(corrected(r)), biased)


def _exp2(x: Expr) -> Expr:
    x = _exp_range(x, 1)
    n, biased = _nearest(x, 1, 2 * _BIAS[x.dtype])
    return _scale(_exp_small((x - n) * float(_LN2)), biased)


def _expm1_moderate(x: Expr) -> Expr:
    """e^x - 1 = 2^n (e^r - 1) + (2^n - 1), which does not cancel near 0."""
    biased, r, corrected = _exp_reduce(x, _BIAS[x.dtype])
    r, scale = corrected(r), _power_of_two(biased, x.dtype)
    return _fma(scale, _fma(r * r, _exp_tail(r, 4, 10), r), scale - 1)


def _expm1(x: Expr) -> Expr:
    return _select(_equal(x, 0), x, _select(x > 40, _exp(x), _expm1_moderate(_clamp(x, -40, 40))))


def _tanh(x: Expr) -> Expr:
    grown = _expm1_moderate(_clamp(_abs(x), None, 20) * 2)
    return _times_sign(grown / (grown + 2), x)


def _sigmoid(x: Expr) -> Expr:
    # e^-|x| cannot overflow, and keeps the lower tail's precision. So one power of two scales it, and a fixed one
    # then makes it as subnormal as it should be. At the clamp the first is exactly 0.
    lifted, size = _BIAS[x.dtype] + 64, _abs(x)
    biased, r, corrected = _exp_reduce(-_clamp(size, None, lifted * float(_LN2)), lifted)
    small = _exp_small(corrected(r)) * _power_of_two(biased, x.dtype) * 2.0**-64
    return _select(x < 0, small, 1) / (small + 1)


def _sinh(x: Expr) -> Expr:
    size = _abs(x)
    half = _exp(size, -1)
    near = _odd(size, lambda k: (1, 2 * k * (2 * k + 1)), 1, 3, 6)  # where the difference below would cancel
    return _times_sign(_select(size < 1, near, half - 0.25 / half), x)


def _cosh(x: Expr) -> Expr:
    half = _exp(_abs(x), -1)
    return half + 0.25 / half


def _sigmoid_approx(x: Expr) -> Expr:
    """In float32 it has no division, which on a GPU is a branch."""
    if x.dtype is F64:
        return _sigmoid(x)
    small = op("exp2_approx", _abs(x) * float(-1 / _LN2))
    inverse = _horner(total := small + 1, [Decimal(70) / 33, Decimal(-16) / 11, Decimal(32) / 99])  # within 1%
    for _ in range(2):  # Newton's steps
        inverse = _fma(_fma(-total, inverse, 1), inverse, inverse)
    return _select(x < 0, small * inverse, inverse)


def _erf_approx(x: Expr) -> Expr:
    """In float32 its error is absolute, so it suits a sum with 1, as in GELU."""
    if x.dtype is F64:
        return _erf(x)
    return _times_sign(1 - op("exp2_approx", _horner(_abs(x), list(map(Decimal, _LOG2_ERFC.split())))), x)


def _erf(x: Expr) -> Expr:
    factor = 2 / pi().sqrt()

    def over_x(z: Decimal) -> Decimal:
        return factor * series(-z, lambda k: (2 * k - 1, k * (2 * k + 1)))

    radius = 1.5 if x.dtype is F32 else 2.5  # erf rounds to 1 from 1 + 2 * radius on
    centre = Decimal.from_float(1 + radius)
    size = _abs(x)
    near = _fma(size, _polynomial(size * size, lambda z: over_x(z) - 1, 0, 1, 6, 12), size)
    shifted = _clamp(size, None, 1 + 2 * radius) - float(centre)
    terms = fit(lambda t: 1 - (centre + t) * over_x((centre + t) ** 2), -radius, radius, 13 if x.dtype is F32 else 36)
    even, odd = (_horner(shifted * shifted, terms[first::2]) for first in (0, 1))  # Estrin: two short chains overlap
    rest = _fma(odd, shifted, even)
    return _times_sign(_select(size < 1, near, 1 - rest), x)


def _log_reduce(x: Expr) -> tuple[Expr, Expr, Expr]:
    """A positive x as 2^e (1 + f), with 1 + f within a factor of root 2 of 1: e, f and s = f / (2 + f)."""
    fraction, subnormal = _FRACTION[x.dtype], x < 2.0 ** (1 - _BIAS[x.dtype])
    bits = _bits(_select(subnormal, x * 2.0**fraction, x))
    # Subtracting the bits of root 1/2 makes the exponent field step up at root 2, not at 2.
    root_half = (_BIAS[x.dtype] - 1 << fraction) + int((Decimal(2).sqrt() - 1) * 2**fraction)
    exponent = op("shr", bits - root_half, fraction)
    f = bitcast(bits - op("shl", exponent, fraction), x.dtype) - 1
    return cast(cast(_select(subnormal, exponent - fraction, exponent), I32), x.dtype), f, f / (f + 2)


def _log_tail(square: Expr, first: int, *degrees: int) -> Expr:
    """log(1 + f) is the sum of 2 s^k / k over odd k. This is the part from k = `first` on, over s^first."""

    def tail(z: Decimal) -> Decimal:
        return 2 * series(z, lambda k: (first + 2 * k - 2, first + 2 * k)) / first

    return _polynomial(square, tail, 0, 0.0295, *degrees)


def _log_edges(x: Expr, ordinary: Expr) -> Expr:
    return _select(x > 0, _select(x < inf, ordinary, inf), _select(_equal(x, 0), const(-inf, x.dtype), nan))


def _log(x: Expr, correction: Expr | None = None) -> Expr:
    e, f, s = _log_reduce(x)
    high, low = _pieces(_LN2, x.dtype)
    small = e * low if correction is None else _fma(e, low, correction)
    small = _fma(s, _fma(s * s, _log_tail(s * s, 3, 2, 6), -f), small)
    return _log_edges(x, _fma(e, high, f + small))


def _log1p(x: Expr) -> Expr:
    # log(1 + x) = log(whole) + (what rounding 1 + x lost) / whole, to first order.
    whole = x + 1
    return _select(_equal(whole, 1), x, _log(whole, (x - (whole - 1)) / whole))


def _log_pair(x: Expr) -> Pair:
    """The logarithm of a positive, finite x, with about 12 more bits than a float holds."""
    e, f, quotient = _log_reduce(x)
    zero = const(0, x.dtype)
    s = quotient, _fma(-quotient, f, _fma(quotient, -2, f)) / (f + 2)
    square = _product(s, s)
    third, third_low = _pieces(Decimal(2) / 3, x.dtype)
    tail = _product(square, _sum(third, square[0] * _log_tail(square[0], 5, 3, 7), third_low))
    part = _product(s, _sum(const(2, x.dtype), *tail))
    high, low = _pieces(_LN2, x.dtype)
    whole = _product((e, zero), (high, low))
    return _sum(*_sum(whole[0], part[0], whole[1] + part[1]), zero)


def _log_base(x: Expr, base: int) -> Expr:
    high, low = _pieces(1 / Decimal(base).ln(), x.dtype)
    main, correction = _product(_log_pair(x), (high, low))
    return _log_edges(x, main + correction)


def _pow(x: Expr, y: Expr) -> Expr:
    """C's pow. It is precise enough before the last rounding that a result which a float can hold is exact."""
    size, one = _abs(x), const(1, x.dtype)
    log, log_low = _log_pair(size)
    power, power_low = _product((_log_edges(size, log), log_low), (y, const(0, x.dtype)))
    biased, r, corrected = _exp_reduce(_exp_range(power), 2 * _BIAS[x.dtype])
    r_low = corrected(_select(_equal(_exp_range(power), power), power_low, 0))
    rounded = r + r_low
    main, correction = _sum(one, r, _fma(rounded * rounded, _exp_tail(rounded, 5, 10), r_low))
    result = _scale(main + correction, biased)
    # C's special cases: an odd power keeps the sign, a fractional one of a negative number is NaN, and some are 1.
    whole = _equal(op("floor", y), y)
    result = _select(op("and", whole, op("ne", op("floor", y * 0.5) * 2, y)), _times_sign(result, x), result)
    result = _select(op("or", whole, op("or", x >= 0, _equal(x, -inf))), result, nan)
    unit = op("or", _equal(x, 1), op("and", _equal(x, -1), _equal(_abs(y), inf)))
    return _select(op("or", unit, _equal(y, 0)), 1, result)


def _inverse_hyperbolic(size: Expr, excess: Expr) -> Expr:
    """log(1 + excess), or log(2 size) where computing the excess may have overflowed."""
    large = size > 2.0**60
    return _log1p(_select(large, size, excess)) + _select(large, const(float(_LN2), size.dtype), 0)


def _asinh(x: Expr) -> Expr:
    size = _abs(x)
    return _times_sign(_inverse_hyperbolic(size, _fma(size, size / (op("sqrt", _fma(x, x, 1)) + 1), size)), x)


def _acosh(x: Expr) -> Expr:
    above = x - 1
    return _select(x < 1, nan, _inverse_hyperbolic(x, above + op("sqrt", _fma(above, above, above * 2))))


def _atanh(x: Expr) -> Expr:
    size = _abs(x)
    ratio = size / (1 - size)  # the difference is exact from a half on; below that, its error is scaled down
    return _times_sign(_log1p(_select(size < 0.5, _fma(size, ratio, size), ratio) * 2) * 0.5, x)


def _turns(size: Expr) -> Expr:
    """Payne and Hanek's reduction: a float32 of at least a half, as a fraction of a turn in 64 bits.

    Only 96 bits of 1 / 2 pi matter: those before them give whole turns, and those after them too little. Integers
    serve cores without float64 too.
    """
    bits = bitcast(size, U32)
    place = op("shr", bits, 23) - 126
    table = [const(int(2 ** (8 + 32 * at) / (2 * pi())) % 2**32, U32) for at in range(8)]
    # The exponent says where those 96 bits start. Selects pick the words, in place of a read from memory.
    words: list[Expr] = [*table[:4]]
    for at in range(1, 5):
        words = [_select(place >= 32 * at, later, word) for later, word in zip(table[at:], words, strict=False)]
    shift = op("and", place, 31)
    high, middle, low = (cast(op("or", op("shl", a, shift), op("shr", b, 32 - shift)), U64) for a, b in pairwise(words))
    digits = cast(op("or", op("and", bits, 2**23 - 1), 2**23), U64)
    return op("shl", digits * high, 32) + digits * middle + op("shr", digits * low, 32)


def _quadrant(size: Expr) -> tuple[Expr, Expr, Expr]:
    """A size as n pi/2 + r: n's low bits, sin r and cos r."""
    if size.dtype is F32:
        turns = _turns(size) + 2**61  # an eighth more, so that the top two bits are the nearest quarter
        top, middle, low = (
            cast(op("and", cast(op("shr", turns, at), I32), 2**width - 1), F32) * 2.0 ** (at - 62)
            for at, width in ((40, 22), (20, 20), (0, 20))
        )
        quarter, correction = _pieces(pi() / 2, F32)
        main, rest = _sum(top - 0.5, middle, low)
        r = _fma(main, quarter, _fma(main, correction, rest * quarter))
        r = _select(size < 0.75, size, _select(size < inf, r, nan))
        bits = _select(size < 0.75, 0, cast(op("shr", turns, 62), I32))
    else:
        # Cody and Waite's reduction, with pi / 2 in three parts. Beyond its reach the result is NaN.
        r = _select(size < 2.0**45, size, nan)
        n, bits = _nearest(r, float(2 / pi()), 0)
        for part in _pieces(-pi() / 2, F64, 3):
            r = _fma(n, part, r)
    cosine = _polynomial(r * r, lambda z: -series(-z, lambda k: (1, (2 * k + 1) * (2 * k + 2))) / 2, 0, 0.63, 3, 6)
    return bits, _odd(r, lambda k: (-1, 2 * k * (2 * k + 1)), 0.793, 3, 6), _fma(r * r, cosine, 1)


def _has_bit(bits: Expr, bit: int) -> Expr:
    return op("ne", op("and", bits, bit), 0)


def _shifted_sine(x: Expr, quarters: int) -> Expr:
    """The sine of |x| plus some quarter turns."""
    n, sine, cosine = _quadrant(_abs(x))
    n = n + quarters if quarters else n
    value = _select(_has_bit(n, 1), cosine, sine)
    return _select(_has_bit(n, 2), -value, value)


def _tan(x: Expr) -> Expr:
    n, sine, cosine = _quadrant(_abs(x))
    odd = _has_bit(n, 1)
    return _times_sign(_select(odd, -cosine, sine) / _select(odd, sine, cosine), x)


def _angle_less(quarters: int, angle: Expr) -> Expr:
    high, low = _pieces(quarters * pi() / 2, angle.dtype)
    return high - (angle - low)


def _arc(x: Expr) -> Pair:
    """Whether |x| is over a half; and acos |x| if so, or else asin |x|."""
    size = _abs(x)
    far = size > 0.5
    # Near 1 the series is slow, so use acos x = 2 asin sqrt((1 - x) / 2).
    reduced = _select(far, op("sqrt", _fma(size, -0.5, 0.5)), size)
    angle = _odd(reduced, lambda k: ((2 * k - 1) ** 2, 2 * k * (2 * k + 1)), 0.5, 5, 12)
    return far, _select(far, angle * 2, angle)


def _asin(x: Expr) -> Expr:
    far, angle = _arc(x)
    return _times_sign(_select(far, _angle_less(1, angle), angle), x)


def _acos(x: Expr) -> Expr:
    far, angle = _arc(x)
    return _select(far, _select(x < 0, _angle_less(2, angle), angle), _angle_less(1, _times_sign(angle, x)))


def _atan(x: Expr) -> Expr:
    def tail(z: Decimal) -> Decimal:  # Euler's series, which converges at 1 too
        return (series(z / (1 + z), lambda k: (2 * k, 2 * k + 1)) / (1 + z) - 1) / z

    size = _abs(x)
    t = _select(size > 1, 1 / size, size)
    angle = _fma(t * (t * t), _polynomial(t * t, tail, 0, 1, 8, 20), t)
    return _times_sign(_select(size > 1, _angle_less(1, angle), angle), x)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "exp2_approx": lambda x: special_functions.exp2(x) if x.dtype is F32 else _exp2(x),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: _log_base(x, 2),
    "log10": lambda x: _log_base(x, 10),
    "log1p": _log1p,
    "pow": _pow,
    "sigmoid": _sigmoid,
    "sigmoid_approx": _sigmoid_approx,
    "erf": _erf,
    "erf_approx": _erf_approx,
    "rsqrt": lambda x: 1 / op("sqrt", x),
    "sin": lambda x: _times_sign(_shifted_sine(x, 0), x),
    "cos": lambda x: _shifted_sine(x, 1),
    "tan": _tan,
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
NAMES = tuple(_FUNCTIONS)
