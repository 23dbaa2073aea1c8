"""Gathers the constant factors around a matmul into one multiplication, as in attention; and spares GELU a division."""

from __future__ import annotations

import math

import numpy as np

from refcomp import ops
from refcomp.graph.rewrites import Site, is_normal
from refcomp.spec.dtypes import F32, F64
from refcomp.spec.tensor import Tensor


def _scaled(y: Tensor, site: Site, alone: bool = True) -> tuple[Tensor, list[Tensor], bool]:
    """`y` as a tensor times a constant, if it is that; the constant; and whether it takes a division."""
    for x, factor, divides in site.scalings(y, alone):
        constant = ops.constant(np.array(factor, y.dtype.numpy)) if isinstance(factor, int | float) else factor
        if isinstance(constant, Tensor) and site.known(constant) and x.dtype is constant.dtype is y.dtype:
            constant = ops.reshape(constant, ())
            return x, [1 / constant if divides else constant], divides
    return y, [], False


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`(a * p) @ (b * q) / r` is `(a @ b) * (p * q / r)`, and `erf(x / r)` is `erf(x * (1 / r))`.

    The first is for `fast_math`: the unscaled product may overflow, and a `floor` needs the exact quotient.
    """
    if y.dtype not in (F32, F64):
        return None
    if call := site.made_by(y, ops.erf):
        x, factors, divides = _scaled(call.x, site)
        return ops.erf(x * factors[0]) if divides and is_normal(site.value(factors[0]), y.dtype) else None
    if not site.fast_math:
        return None
    product, after, divides = _scaled(y, site, alone=False)
    call = site.made_by(product, ops.matmul, alone=product is not y)
    if not call or site.known(call.x) or site.known(call.y) or call.x.dtype is not y.dtype:
        return None
    (a, first, _), (b, second, _) = _scaled(call.x, site), _scaled(call.y, site)
    if not (first or second or divides):
        return None
    factor, *others = *first, *second, *after
    return ops.matmul(a, b) * math.prod(others, start=factor)
