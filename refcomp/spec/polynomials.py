"""Derives the constants and polynomials of the elementary functions, in decimal arithmetic that every host shares."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Context, Decimal

PRECISE = Context(prec=90)
"""The context that callers work in. Reducing the largest float32 angle takes 232 bits of pi."""


def series(z: Decimal, ratio: Callable[[int], tuple[int, int]]) -> Decimal:
    """The power series in `z` that starts with 1, and whose k-th coefficient is the one before times `ratio(k)`."""
    total, term, k = Decimal(0), Decimal(1), 0
    while total + term != total:
        k += 1
        above, below = ratio(k)
        total, term = total + term, term * z * above / below
    return total


def pi() -> Decimal:
    """Six times the arcsine of a half."""
    return 3 * series(Decimal("0.25"), lambda k: ((2 * k - 1) ** 2, 2 * k * (2 * k + 1)))


def fit(function: Callable[[Decimal], Decimal], low: float, high: float, degree: int) -> list[Decimal]:
    """The coefficients, lowest first, of the polynomial that meets `function` at the interval's Chebyshev points."""
    # The points are rounded coarsely so that the host's cosine cannot affect them.
    cosines = [round(math.cos(math.pi * (k + 0.5) / (degree + 1)) * 2**16) / 2**16 for k in range(degree + 1)]
    points = [Decimal.from_float((low + high + (high - low) * cosine) / 2) for cosine in cosines]
    # Newton's divided differences, and then his form of the polynomial multiplied out by Horner's rule.
    differences = [function(point) for point in points]
    for order in range(1, degree + 1):
        for k in range(degree, order - 1, -1):
            differences[k] = (differences[k] - differences[k - 1]) / (points[k] - points[k - order])
    coefficients: list[Decimal] = []
    for point, difference in zip(reversed(points), reversed(differences), strict=True):
        shifted = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
        coefficients = [a - point * b for a, b in shifted]
    return coefficients
