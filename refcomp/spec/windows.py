"""Bounds inference: the box of a buffer that some accesses touch as inner loops run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import gcd

from refcomp.spec.access import Access
from refcomp.spec.affine import Linear, Simplifier, quotient_or_remainder
from refcomp.spec.expr import Expr, Var, only_sizes, variables

Window = tuple[tuple[Expr, Expr], ...]
"""An origin and an extent for each axis of a buffer."""


def sweep(access: Access, expr: Expr, inner: Collection[Var]) -> tuple[Linear, Linear] | None:
    """`(origin, width)` such that `expr` stays within `origin` to `origin + width` as the `inner` loops run.

    The origin depends on the other loops and the width on sizes alone. None if there is no such pair.
    """
    rules = access.simplifier
    form = rules.linear(expr)
    origin, width = Linear({}, form.offset), Linear({})
    for atom, factor in form.terms.items():
        low, high = rules.interval(atom)
        start, reach = Linear({}, low), Linear({}, high - low)
        loop = next((loop for loop in access.loops if loop.var == atom), None)
        if not access.is_static(atom):
            pass  # only its interval is known
        elif variables(atom).isdisjoint(inner):
            start, reach = Linear({atom: 1}), Linear({})
        elif loop and only_sizes(loop.extent):
            reach = rules.linear(loop.extent).plus(-1)
        elif (parts := quotient_or_remainder(atom, "floordiv")) and (top := sweep(access, parts[0], inner)):
            # (origin + t) // d - origin // d <= (origin % d + t) // d, and origin % d is at most `furthest`:
            # for (8 * i + t) // 4 with t <= 7, that is 0, so the width is 1.
            step = gcd(parts[1], *top[0].terms.values())
            furthest = parts[1] - step + top[0].offset % step
            start, reach = rules.floordiv(top[0], parts[1]), rules.floordiv(top[1].plus(furthest), parts[1])
        origin = origin.plus(start if factor > 0 else start.plus(reach), factor)
        width = width.plus(reach, abs(factor))
    return (origin, width) if rules.fits(form) else None


def window(found: Sequence[Access], inner: Collection[Var]) -> Window:
    """A box that holds every in-bounds element which some accesses to one buffer touch as the `inner` loops run.

    Origins depend on the other loops, and the box may stick out of the buffer. Extents depend on sizes alone.
    """
    rules = found[0].simplifier
    box = []
    for axis, size in enumerate(found[0].buffer.shape):
        swept = [sweep(access, access.indices[axis], inner) for access in found]
        whole = rules.linear(size)
        hull = _hull(rules, [pair for pair in swept if pair]) if all(swept) else None
        # The whole axis will do where the hull is unknown, or is no smaller.
        if hull is None or rules.span(hull[1].plus(whole, -1))[0] >= 0 or rules.span(hull[1])[1] > rules.span(whole)[1]:
            hull = Linear({}), whole
        box.append((hull[0].expr(), hull[1].expr()))
    return tuple(box)


def _hull(rules: Simplifier, swept: list[tuple[Linear, Linear]]) -> tuple[Linear, Linear]:
    """The origin and extent of a range that holds all the given ones."""
    origin, width = swept[0]
    below = min(rules.span(start.plus(origin, -1))[0] for start, _ in swept)
    above = max(rules.span(start.plus(reach).plus(origin, -1).plus(width, -1))[1] for start, reach in swept)
    return origin.plus(below), width.plus(above - below + 1)
