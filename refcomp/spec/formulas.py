"""Extents as formulas of size parameters, so that one compiled kernel serves every size in a range.

Python's `min`, `max` and `if` must know which side holds, and raise `Undecided` if that differs from size to size.
These functions keep both sides instead. Where the ranges settle the matter, they give what Python's would.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial, reduce

from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Const, Expr, Op, cast
from refcomp.spec.node import find
from refcomp.spec.scalar import Condition, Dim, Scalar, as_dim, as_expr, as_shape, scalar_op, surely

_MAX_DENOMINATOR = 1 << 16
"""A float stands for the nearest fraction with no larger a denominator: 0.60000002 for 3/5."""


def _extreme(name: str, beats: Callable[[Dim, Dim], Condition], extents: Iterable[Dim]) -> Dim:
    kept: list[Dim] = []
    # The order makes equal sets of extents give equal formulas, and lets a constant win a tie.
    for extent in sorted(as_shape(extents), key=lambda n: "" if isinstance(n, int) else str(n)):
        if not any(surely(beats(other, extent)) for other in kept):
            kept = [extent, *(other for other in kept if not surely(beats(extent, other)))]
    return as_dim(reduce(partial(scalar_op, name), kept))


def smallest(*extents: Dim) -> Dim:
    """The minimum of some extents, without those that are never below another."""
    return _extreme("min", operator.le, extents)


def largest(*extents: Dim) -> Dim:
    """The maximum of some extents, without those that are never above another."""
    return _extreme("max", operator.ge, extents)


def ceil_div(extent: Dim, divisor: int) -> Dim:
    """A quotient, rounded up."""
    return as_dim((extent - 1) // divisor + 1)


def _ratio(expr: Expr) -> tuple[Dim, Dim]:
    """A numerator and a denominator that an expression would equal if floats did not round."""
    match expr:
        case Const(value) if math.isfinite(value):
            return Fraction(value).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
        case Op("add" | "sub" | "mul" | "div" as name, (left, right), dtype) if dtype.is_float:
            (a, b), (c, d) = _ratio(left), _ratio(right)
            tops = {"add": a * d + c * b, "sub": a * d - c * b, "mul": a * c, "div": a * d}
            return tops[name], b * (c if name == "div" else d)
        case Op("cast", (value,), dtype) if dtype.is_float:
            return _ratio(value)
        case Op("cast" | "floor" | "ceil" as name, (value,)):
            top, bottom = _ratio(value)
            return (top + bottom - 1 if name == "ceil" else top) // bottom, 1
    return Scalar(cast(expr, INDEX)), 1


def without_floats(extent: Scalar) -> Dim:
    """An extent that is cast from floats, such as `int(float(n) * 0.6)`, as an integer formula: `3 * n // 5`.

    Nothing can be proved about a float. So the formula is a guess, which is compared with the extent at every size.
    """
    guess = as_dim(_ratio(extent.expr)[0])
    exact = not any(node.dtype.is_float for node in find(as_expr(guess), Expr)) and extent == guess
    return guess if exact else int(extent)
