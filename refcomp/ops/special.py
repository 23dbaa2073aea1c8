"""Special functions. Each is summed in f64 from a series or an integral, to about eleven digits, and then rounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate

from refcomp.ops import te
from refcomp.ops.base import broadcast, pointwise, require, spread
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import F64
from refcomp.spec.scalar import Scalar
from refcomp.spec.tensor import Tensor

_BERNOULLI = dict(
    zip(range(2, 18, 2), (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510), strict=True)
)
_SHIFT = 10
"""From here on, the asymptotic series in Bernoulli's numbers have every digit."""
_EULER = 0.5772156649015329
_ROOT_PI = math.sqrt(math.pi)


def _each(name: str, formula: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    """`formula(code, *elements)` over tensors that broadcast together."""
    fits = all(x.dtype is operands[0].dtype and x.dtype.is_float for x in operands)
    require(fits, "special.1", f"{name} needs floating point of one dtype, not {list(operands)}")
    code, result = Code(), Tensor(broadcast([x.shape for x in operands]), F64, name)
    with code.each(result.shape) as at:
        code.set(result[at], formula(code, *(code.let(x[spread(x.shape, at)].astype(F64), "x") for x in operands)))
    return code.define([result]).astype(operands[0].dtype)


def _real(value: float) -> Scalar:
    return te.const(value, F64)


def _horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """A polynomial, from its constant term up."""
    return reduce(lambda total, term: total * x + term, coefficients[-2::-1], _real(coefficients[-1]))


def _erfcx(code: Code, x: Scalar) -> Scalar:
    """For `x >= 0`: the trapezoidal rule on its integral, with a term for the pole (Chiarella and Reichel, 1968)."""
    total = code.variable(0.5 / x, "total")
    with code.loop(13, "node") as node:
        square = code.let((node + 1).astype(F64) * (node + 1).astype(F64) / 4, "square")
        code.set(total, total + te.exp(-square) / (square / x + x))
    growth = code.let(te.exp(x * x), "growth")
    pole = te.select(x < math.tau, 2 * growth / te.expm1(2 * math.tau * x), 0)
    return code.let(te.select(x < 0.5, growth * (1 - te.erf(x)), total / math.pi - pole), "erfcx")


@pointwise
def erfc(x: Tensor, scaled: bool = False) -> Tensor:
    """`1 - erf(x)`, accurate in its tail too. If `scaled`, that times `exp(x * x)`."""

    def formula(code: Code, x: Scalar) -> Scalar:
        tail = _erfcx(code, code.let(abs(x), "size"))
        if scaled:
            return te.select(x < 0, 2 * te.exp(x * x) - tail, tail)
        return te.select(x < 0.5, 1 - te.erf(x), te.exp(-x * x) * tail)

    return _each("erfc", formula, x)


@pointwise
def erfinv(x: Tensor, complement: bool = False) -> Tensor:
    """The inverse of `erf`, or of its `complement`, `erfc`."""

    def formula(code: Code, x: Scalar) -> Scalar:
        value = code.let(1 - x if complement else x, "value")
        rest = code.let(te.min(x, 2 - x) if complement else 1 - abs(x), "rest")
        # Newton's method on log(erfc(y)), which is concave, so that it closes in from this upper bound.
        y = code.variable(te.sqrt(-te.log(rest)), "y")
        with code.loop(6, "step"):
            tail = _erfcx(code, y)
            code.set(y, y + (te.log(tail) - y * y - te.log(rest)) * tail * (_ROOT_PI / 2))
        size = abs(value)  # near 0 the rest has lost digits, which one step on erf itself restores
        near = te.select(size < 1e-8, size * (_ROOT_PI / 2), y - (te.erf(y) - size) * te.exp(y * y) * (_ROOT_PI / 2))
        found = te.select(rest == 0, math.inf, te.select(size < 0.5, near, y))
        return te.select(value < 0, -found, found)

    return _each("erfinv", formula, x)


def _log_gamma(code: Code, x: Scalar) -> Scalar:
    """For `x > 0`: Stirling's series, after a small `x` is moved up by the recurrence."""
    far = code.let(te.select(x < _SHIFT, x + _SHIFT, x), "far")
    skipped = te.select(x < _SHIFT, te.log(math.prod((x + step for step in range(1, _SHIFT)), start=x)), 0)
    series = _horner(1 / (far * far), [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]) / far
    value = (far - 0.5) * (te.log(far) - 1) + (math.log(math.tau) - 1) / 2 + series - skipped
    return code.let(te.select((x == 1) | (x == 2), 0, value), "log_gamma")


@pointwise
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""

    def formula(code: Code, x: Scalar) -> Scalar:
        value = _log_gamma(code, code.let(te.select(x > 0, x, 1 - x), "positive"))
        reflected = te.log(math.pi / abs(te.sin((x - te.round(x)) * math.pi))) - value
        return te.select(x > 0, value, te.select(x == te.round(x), math.inf, reflected))

    return _each("lgamma", formula, x)


@pointwise
def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`. It is NaN at the negative whole numbers."""

    def formula(code: Code, x: Scalar) -> Scalar:
        near = code.let(te.select(x < 0, 1 - x, x), "near")
        far = code.let(near + _SHIFT, "far")
        series = _horner(1 / (far * far), [0, *(number / k for k, number in _BERNOULLI.items())])
        value = code.let(
            te.log(far) - 0.5 / far - series - sum(1 / (near + step) for step in range(1, _SHIFT)) - 1 / near
        )
        reflected = te.select(x == te.round(x), math.nan, value - math.pi / te.tan((x - te.round(x)) * math.pi))
        return te.select(x < 0, reflected, value)

    return _each("digamma", formula, x)


def _hurwitz(code: Code, s: Scalar, q: Scalar) -> Scalar:
    """For `q > 0`: the first terms, and the Euler-Maclaurin formula for the others."""
    total, far = code.variable(_real(0), "total"), code.let(q + _SHIFT, "far")
    with code.loop(_SHIFT, "term") as term:
        code.set(total, total + te.power(q + term.astype(F64), -s))
    rising, tail = code.let(s / far, "rising"), far / (s - 1) + 0.5
    for k, number in _BERNOULLI.items():
        tail = tail + rising * (number / math.factorial(k))
        rising = code.let(rising * ((s + (k - 1)) * (s + k) / (far * far)), "rising")
    first = code.let(te.power(far, -s), "first")
    return code.let(total + te.select(first == 0, 0, first * tail), "zeta")


@pointwise
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function: the sum of `(q + k) ^ -s` over `k` from 0."""

    def formula(code: Code, s: Scalar, q: Scalar) -> Scalar:
        start = code.let(te.select(q < 0, q - te.floor(q), q), "start")
        value = code.variable(_hurwitz(code, s, start), "value")
        with code.when(q < 0):  # the terms below 0 are those from `1 - start` to `-q`, with a sign
            below = _hurwitz(code, s, 1 - start) - _hurwitz(code, s, 1 - q)
            code.set(value, value + te.power(_real(-1), s) * below)
        is_pole = (s == 1) | ((s > 1) & (q <= 0) & (q == te.floor(q)))
        return te.select(is_pole, math.inf, te.select(s < 1, math.nan, value))

    return _each("zeta", formula, s, q)


def _gamma_share(upper: bool, code: Code, a: Scalar, x: Scalar) -> Scalar:
    """A series gives the lower share left of the peak, and Legendre's continued fraction the upper one right of it."""
    weight = code.let(te.exp(a * te.log(x) - x - _log_gamma(code, a)), "weight")
    is_left, is_wide = code.let(x < a + 1, "is_left"), a > 1e6
    runs = code.let((weight > 0) & ~is_wide, "runs")
    total, term, n = (
        code.variable(start, name) for start, name in ((1 / a, "total"), (1 / a, "term"), (_real(0), "n"))
    )
    with code.during(runs & is_left & (term > total * 1e-17)):
        code.set(n, n + 1)
        code.set(term, term * x / (a + n))
        code.set(total, total + term)
    with code.when(~is_left):  # Lentz's method
        above, below = code.variable(_real(math.inf), "above"), code.variable(1 / (x + 1 - a), "below")
        code.set(total, below)
        with code.during(runs & (abs(above * below - 1) > 1e-15) & (n < 1e5)):
            code.set(n, n + 1)
            top, bottom = code.let(n * (a - n), "top"), code.let(x + 1 - a + 2 * n, "bottom")
            code.set(below, 1 / (bottom + top * below))
            code.set(above, bottom + top / above)
            code.set(total, total * above * below)
    share = te.select(runs, weight * total, 0)
    # Those take about sqrt(a) steps. For a large `a` the cube root of `x` is nearly normal (Wilson and Hilferty).
    deviation = (te.power(x / a, 1 / 3) - 1 + 1 / (9 * a)) * te.sqrt(4.5 * a)
    normal = (1 + te.erf(-deviation if upper else deviation)) / 2
    value = te.select(is_wide, normal, te.select(is_left == upper, 1 - share, share))
    value = te.select(a == 0, _real(not upper), value)
    return te.select((a >= 0) & (x >= 0) & (a + x > 0), value, math.nan)


@pointwise
def incomplete_gamma(a: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    """The share of the gamma function's integral at `a` that lies below `x`, or the `upper` share."""
    return _each("incomplete_gamma", partial(_gamma_share, upper), a, x)


def _bessel_series(code: Code, x: Scalar, kind: str, order: int) -> Scalar:
    """The power series (DLMF 10.2.2, 10.8.1, 10.25.2 and 10.31.1)."""
    term = code.variable(x / 2 if order else _real(1), "term")
    digammas = code.variable(_real(order / 2 - _EULER), "digammas")
    plain, weighted = code.variable(_real(0), "plain"), code.variable(_real(0), "weighted")
    with code.loop(45, "step") as step:
        k = code.let((step + 1).astype(F64), "k")
        code.set(plain, plain + term)
        code.set(weighted, weighted + term * digammas)
        code.set(term, term * x * x / (k * (k + order) * (4 if kind in "ik" else -4)))
        code.set(digammas, digammas + (1 / k + 1 / (k + order)) / 2)
    if kind in "ij":
        return plain
    singular = te.log(x / 2) * plain - weighted
    value = (singular - order / x) * (2 / math.pi) if kind == "y" else singular + 1 / x if order else -singular
    return te.select(x == 0, -math.inf if kind == "y" else math.inf, value)


def _bessel_tail(code: Code, x: Scalar, kind: str, order: int) -> Scalar:
    """The value at a large `x`, without the exponential of "i" and "k"."""
    if kind == "k":  # the trapezoidal rule on the integral of exp(x - x cosh(t)) cosh(order t), DLMF 10.32.9
        width, total = code.let(te.asinh(te.sqrt(20 / x)) / 12, "width"), code.variable(_real(0.5), "total")
        with code.loop(24, "node") as node:
            half = code.let(te.sinh((node + 1).astype(F64) * width / 2), "half")
            code.set(total, total + te.exp(-2 * x * half * half) * (1 + 2 * order * half * half))
        return te.select(width == 0, 0, total * width)
    # Hankel's expansion, DLMF 10.17 and 10.40.
    terms = list(accumulate(range(1, 24), lambda a, k: a * (4 * order - (2 * k - 1) ** 2) / (8 * k), initial=1.0))
    if kind == "i":
        return _horner(-1 / x, terms) / te.sqrt(x * math.tau)
    even, odd = _horner(-1 / (x * x), terms[::2]), _horner(-1 / (x * x), terms[1::2]) / x
    phase = (order + (kind == "y") + 0.5) * math.pi / 2
    angle = te.min(x, 2.0**44)  # sin has no value much further out, where the function is below 2e-7
    sine, cosine = code.let(te.sin(angle), "sine"), code.let(te.cos(angle), "cosine")
    along, across = cosine * math.cos(phase) + sine * math.sin(phase), sine * math.cos(phase) - cosine * math.sin(phase)
    return (even * along - odd * across) * te.sqrt(2 / math.pi / x)


@pointwise
def bessel(x: Tensor, kind: str, order: int = 0, scaled: bool = False) -> Tensor:
    """A Bessel function of order 0 or 1: "j" or "y", or the modified "i" or "k", `scaled` to lose their exponential."""
    reach = {"j": 12, "y": 12, "i": 20, "k": 2}.get(kind)
    require(reach and order in (0, 1), "bessel.1", f"there is no Bessel function {kind!r} of order {order}")

    def formula(code: Code, x: Scalar) -> Scalar:
        size = code.let(abs(x), "size")
        near, far = _bessel_series(code, size, kind, order), _bessel_tail(code, size, kind, order)
        if kind in "ik":
            growth = te.exp(size if kind == "i" else -size)
            near, far = (near / growth, far) if scaled else (near, far * growth)
        value = code.let(te.select(size <= reach, near, far), "value")
        return te.select(x < 0, math.nan if kind in "yk" else -value if order else value, value)

    return _each("bessel", formula, x)
