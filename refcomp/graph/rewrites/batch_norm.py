"""Folds a batch norm with fixed statistics into the weights and bias of the convolution or matmul before it."""

from __future__ import annotations

from refcomp import ops
from refcomp.graph.matching import Operand, Site, by_channel
from refcomp.graph.products import Product
from refcomp.ops.base import wide
from refcomp.spec.tensor import Origin, Tensor


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`(x @ w + b - mean) * f + bias` is `x @ (w * f) + ((b - mean) * f + bias)`, if `f` varies only by channel.

    A scaled weight, or a term made with it, may leave the dtype's range. So by default the norm stays in the epilogue.
    """
    match site.producer(y):
        case Origin(ops.normalize, [x, *statistics, int() | float() as epsilon]) if site.fast_math:
            total, shift = _unbiased(site.before(x, ops.astype, alone=True), site)
        case _:
            return None
    product, parts = Product.of(site.producer(total, alone=True)), (shift, *statistics)
    if not (product and total.shape == y.shape and total.dtype.is_float and all(map(by_channel, parts))):
        return None
    weight, dtype = product.weight, wide(total).dtype
    if not (site.known(weight, *parts) and weight.dtype.is_float and weight.ndim > 1):
        return None
    before, mean, variance, scale, bias = (
        ops.reshape(part, part.shape[-1:]).astype(dtype) if isinstance(part, Tensor) else part for part in parts
    )
    factor = scale / ops.sqrt(variance + epsilon)
    total = product._replace(weight=(weight.astype(dtype) * factor).astype(weight.dtype)).result(dtype)
    return ops.astype(total + ((before - mean) * factor + bias), y.dtype, storage=True)


def _unbiased(y: Tensor, site: Site) -> tuple[Tensor, Operand]:
    """`y` as a tensor plus a bias, which may be 0."""
    match site.producer(y, alone=True):
        case Origin(ops.add, [Tensor() as x, bias]) if not site.known(x):
            return x, bias
        case Origin(ops.add, [bias, Tensor() as x]):
            return x, bias
    return y, 0
