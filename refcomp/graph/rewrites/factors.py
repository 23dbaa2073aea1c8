"""Gathers the constant factors around a matmul into one multiplication, as in attention; and spares GELU a division."""

from __future__ import annotations

import math

from refcomp import ops
from refcomp.graph.folding import constant_value, is_normal
from refcomp.graph.matching import Site
from refcomp.spec.dtypes import F32, F64
from refcomp.spec.tensor import Origin, Tensor


def _scaled(y: Tensor, site: Site, alone: bool = True) -> tuple[Tensor, list[Tensor], bool]:
    """`y` as a tensor times one constant or none, and whether the graph divides there."""
    for scaling in site.scalings(y, alone):
        if site.known(scaling.number):
            return scaling.x, [scaling.factor(y.dtype)], scaling.divides
    return y, [], False


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`(a * p) @ (b * q) / r` is `(a @ b) * (p * q / r)`, and `erf(x / r)` is `erf(x * (1 / r))`.

    The first is for `fast_math`: the unscaled product may overflow, and a `floor` needs the exact quotient.
    """
    if y.dtype not in (F32, F64):
        return None
    if (operand := site.before(y, ops.erf)) is not y:
        x, factors, divides = _scaled(operand, site)
        return ops.erf(x * factors[0]) if divides and is_normal(constant_value(factors[0]), y.dtype) else None
    if not site.fast_math:
        return None
    product, after, divides = _scaled(y, site, alone=False)
    match site.producer(product, alone=product is not y):
        case Origin(ops.matmul, [a, b, _]) if a.dtype is y.dtype and not (site.known(a) or site.known(b)):
            (a, first, _), (b, second, _) = _scaled(a, site), _scaled(b, site)
            if first or second or divides:
                factor, *others = *first, *second, *after
                return ops.matmul(a, b) * math.prod(others, start=factor)
    return None
