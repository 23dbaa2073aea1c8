"""Identities over the reals: expands floating-point arithmetic and `exp` into quotients of polynomials."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from fractions import Fraction

from refcomp.spec.expr import Const, Expr, Op

Monomial = frozenset[tuple[Hashable, Fraction]]
"""Atoms, each with a power. An atom is an expression that is not taken apart, or the exponential of a monomial."""
Polynomial = dict[Monomial, Fraction]
Quotient = tuple[Polynomial, Polynomial]

_ONE: Polynomial = {frozenset(): Fraction(1)}
_MOST_PRODUCTS = 20_000


def _collected(terms: Iterable[tuple[Hashable, Fraction]]) -> dict:
    sums: dict[Hashable, Fraction] = defaultdict(Fraction)
    for key, amount in terms:
        sums[key] += amount
    return {key: amount for key, amount in sums.items() if amount}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    if len(left) * len(right) > _MOST_PRODUCTS:
        raise OverflowError
    return _collected(
        (frozenset(_collected([*a, *b]).items()), x * y) for a, x in left.items() for b, y in right.items()
    )


def _sum(left: Quotient, right: Quotient, sign: int) -> Quotient:
    (a, b), (c, d) = left, right
    if b != d:
        a, c, b = _times(a, d), _times(c, b), _times(b, d)
    return _collected([*a.items(), *((term, sign * factor) for term, factor in c.items())]), b


def _expanded(expr: Expr) -> Quotient:
    match expr:
        case Const(value) if math.isfinite(value):
            return _collected([(frozenset(), Fraction(value))]), _ONE
        case Op("cast", (value,)) if value.dtype.is_float:
            return _expanded(value)
        case Op("neg", (value,)):
            return _sum(({}, _ONE), _expanded(value), -1)
        case Op("add" | "sub" as name, (left, right)):
            return _sum(_expanded(left), _expanded(right), 1 if name == "add" else -1)
        case Op("fma", (left, right, last)):
            return _expanded(left * right + last)
        case Op("mul" | "div" as name, (left, right)):
            (a, b), (c, d) = _expanded(left), _expanded(right)[:: 1 if name == "mul" else -1]
            if len(d) == 1:  # dividing by one term leaves a polynomial, with negative powers
                ((term, factor),) = d.items()
                return _times(_times(a, c), {frozenset((atom, -power) for atom, power in term): 1 / factor}), b
            if d:
                return _times(a, c), _times(b, d)
        case Op("exp", (value,)) if (power := _expanded(value))[1] == _ONE:  # exp(a + 2 * b) is exp(a) * exp(b) ** 2
            return {frozenset(power[0].items()): Fraction(1)}, _ONE
    return {frozenset([(expr, Fraction(1))]): Fraction(1)}, _ONE


def equal_over_the_reals(left: Expr, right: Expr) -> bool:
    """Whether two floating-point expressions provably have one value, wherever neither divides by 0."""
    try:
        return not _sum(_expanded(left), _expanded(right), -1)[0]
    except OverflowError:
        return False
