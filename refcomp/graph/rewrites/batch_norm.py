"""Folds a batch norm with fixed statistics into the weights and bias of the convolution or matmul before it."""

from __future__ import annotations

from refcomp import ops
from refcomp.graph.rewrites import Site
from refcomp.ops.base import is_one, wide
from refcomp.spec.tensor import Tensor


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`(x @ w + b - mean) * f + bias` is `x @ (w * f) + ((b - mean) * f + bias)`, if `f` varies only by channel.

    A scaled weight, or a term made with it, may leave the dtype's range. So by default the norm stays in the epilogue.
    """
    if not (site.fast_math and (norm := site.made_by(y, ops.normalize))):
        return None
    total, before = norm.x, 0
    if narrowed := site.made_by(total, ops.astype, alone=True):
        total = narrowed.x
    if biased := site.made_by(total, ops.add, alone=True):
        total, before = (biased.y, biased.x) if site.known(biased.x) else (biased.x, biased.y)
    conv, matmul = (site.made_by(total, operator, alone=True) for operator in (ops.conv, ops.matmul))
    if not (conv or matmul) or total.shape != y.shape or not total.dtype.is_float or isinstance(norm.epsilon, Tensor):
        return None
    weight, parts = conv.weight if conv else matmul.y, (before, norm.mean, norm.variance, norm.scale, norm.bias)
    by_channel = all(all(map(is_one, part.shape[:-1])) for part in parts if isinstance(part, Tensor))
    if not (by_channel and site.known(weight, *parts) and weight.dtype.is_float and weight.ndim > 1):
        return None
    dtype = wide(total).dtype
    before, mean, variance, scale, bias = (
        ops.reshape(part, part.shape[-1:]).astype(dtype) if isinstance(part, Tensor) else part for part in parts
    )
    factor = scale / ops.sqrt(variance + norm.epsilon)
    scaled = (weight.astype(dtype) * factor).astype(weight.dtype)
    if conv:
        total = ops.conv(conv.x, scaled, conv.strides, conv.pads, conv.dilations, conv.groups, dtype)
    else:
        total = ops.matmul(matmul.x, scaled, dtype)
    return ops.astype(total + ((before - mean) * factor + bias), y.dtype, storage=True)
