"""Computes on the integers of a quantised network, where its graph says to dequantise them first."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from refcomp import ops
from refcomp.graph.rewrites import Site, is_normal
from refcomp.ops.base import is_one
from refcomp.spec.dtypes import F32, I8, I16, I32, U8, DType
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Tensor

_FINISHES = (ops.add, ops.relu, ops.maximum, ops.minimum, ops.clip)


class _Quantized(NamedTuple):
    """`(steps - zero) * scale`. `zeros` has the values in `zero`."""

    steps: Tensor
    scale: Tensor
    zero: Tensor
    zeros: Any

    def span(self) -> tuple[int, int]:
        """The least and the most that `steps - zero` can be."""
        dtype = self.steps.dtype
        return int(dtype.lowest) - int(self.zeros.max()), int(dtype.highest) - int(self.zeros.min())


def _quantized(y: Tensor, site: Site) -> _Quantized | None:
    """A float32 tensor as dequantised bytes with constant zero points, also through transposes."""
    if made := site.made_by(y, ops.dequantize):
        zeros = site.value(made.zero)
        fits = y.dtype is F32 and made.x.dtype is made.zero.dtype in (I8, U8) and made.x.shape == y.shape
        return _Quantized(made.x, made.scale, made.zero, zeros) if fits and zeros is not None and zeros.size else None
    for move in (ops.transpose, ops.moveaxis, ops.reshape):
        if (made := site.made_by(y, move)) and (found := _quantized(made.x, site)):
            _, *how = vars(made).values()
            parts = [x if _single(x) else ops.reshape(x, (1,) * (made.x.ndim - x.ndim) + x.shape) for x in found[1:3]]
            if move is not ops.reshape or all(map(_single, parts)):
                scale, zero = (ops.reshape(x, ()) if _single(x) else move(x, *how) for x in parts)
                return _Quantized(move(found.steps, *how), scale, zero, found.zeros)
    return None


def _single(x: Tensor, but_last: bool = False) -> bool:
    return all(map(is_one, x.shape[: -1 if but_last else None]))


def _recoded(x: _Quantized, dtype: DType) -> tuple[Tensor, int]:
    """The steps and the zero point, both moved to the range of another kind of byte."""
    shift = int(dtype.lowest - x.steps.dtype.lowest)
    return (x.steps.astype(I16) + shift).astype(dtype) if shift else x.steps, x.zeros.item() + shift


def _pool(pool: Any, site: Site) -> Tensor | None:
    """A positive scale keeps the order of the steps."""
    x = _quantized(pool.x, site)
    scale = x and site.value(x.scale)
    if x is None or scale is None or not (_single(x.scale) and _single(x.zero) and 0 < scale.item() < math.inf):
        return None
    axes = zip(pool.pads or (), pool.kernel, pool.x.shape[1:], strict=False)
    inside = (type(pad) is int and 0 <= pad < size and surely(n > 0) for pads, size, n in axes for pad in pads)
    if {*(pool.dilations or [1])} != {1} or not all(inside):
        return None  # a window might hold nothing but padding
    return ops.dequantize(ops.max_pool(x.steps, *list(vars(pool).values())[1:]), x.scale, x.zero)


def _after_product(y: Tensor, site: Site) -> bool:
    """Whether `y` is a product of dequantised bytes, but for a bias and an activation."""
    call = y.origins[-1] if y.origins else None
    if call and call.callee in (ops.conv, ops.matmul):
        return all(_quantized(x, site) for x in call.inputs)
    varying = [x for x in call.inputs if not site.known(x)] if call and call.callee in _FINISHES else []
    return len(varying) == 1 and _after_product(varying[0], site)


def _requantized(made: Any, site: Site) -> Tensor | None:
    """A division takes as long as a hundred terms of the sum, but a reciprocal may land one step away."""
    scale = site.value(made.scale) if _single(made.scale) and made.x.dtype is made.scale.dtype is F32 else None
    if scale is None or not 2**-100 < scale.item() < 2**100 or scale.item() == 1 or not _after_product(made.x, site):
        return None
    return ops.quantize(made.x * (1 / made.scale), ops.constant(1, F32), made.zero)


def _dequantized(total: Tensor, first: Tensor, second: Tensor, site: Site) -> Tensor | None:
    """An int32 sum times two scales, in an order in which only the last product can leave the range of float32."""
    s, t = (None if (values := site.value(scale)) is None else values.astype(np.float64) for scale in (first, second))
    if site.fast_math or (s is not None and t is not None and is_normal(s * t, F32)):
        return total.astype(F32) * (first * second)
    if t is not None and is_normal(np.stack([t, t * 2**31]), F32):
        return total.astype(F32) * second * first
    return None


def rewrite(y: Tensor, site: Site, activations: DType | None = None, channels: int = 1) -> Tensor | None:
    """`((x - z) * s) @ (w * t)` is `(x @ w - z * sum(w)) * (s * t)`.

    The target's dot product takes `activations` of one kind of byte, and so many `channels` at once.
    """
    if made := site.made_by(y, ops.quantize):
        return _requantized(made, site) if site.fast_math else None
    if pool := site.made_by(y, ops.max_pool):
        return _pool(pool, site)
    conv, matmul = (site.made_by(y, operator) for operator in (ops.conv, ops.matmul))
    if not (conv or matmul) or y.dtype is not F32:
        return None
    left, right = (conv.x, conv.weight) if conv else (matmul.x, matmul.y)
    if not (site.known(right) and (conv or right.ndim == 2) and all(type(n) is int for n in right.shape)):
        return None
    x, w = _quantized(left, site), _quantized(right, site)
    if not (x and w and _single(x.scale) and _single(x.zero) and _single(w.scale, True) and _single(w.zero, True)):
        return None
    if math.prod(right.shape[:-1]) * math.prod(max(map(abs, each.span())) for each in (x, w)) > I32.highest:
        return None
    weight, dense = w.steps, not conv or conv.groups == 1
    if w.zeros.any() or weight.dtype is U8:
        weight = (weight.astype(I16) - w.zero.astype(I16)).astype(I8 if w.span() == (I8.lowest, I8.highest) else I16)
    steps, zero = _recoded(x, activations if activations and dense else x.steps.dtype)
    excess = ops.reduce_sum(weight.astype(I32), range(weight.ndim - 1)) * zero
    if conv:
        more = -right.shape[-2] % channels if dense else 0
        steps = ops.pad(steps, [(0, 0), *(conv.pads or [(0, 0)] * (y.ndim - 2)), (0, more)], value=zero)
        weight = ops.pad(weight, [*[(0, 0)] * (y.ndim - 2), (0, more), (0, 0)])
        total = ops.conv(steps, weight, conv.strides, None, conv.dilations, conv.groups, I32)
    else:
        total = ops.matmul(steps, weight, I32)
    scales = ops.reshape(x.scale, ()), ops.reshape(w.scale, w.scale.shape[-1:])
    return _dequantized(total - excess if zero else total, *scales, site)
