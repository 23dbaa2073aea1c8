"""Computes on the integers of a quantised network, where its graph says to dequantise them first."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from refcomp import ops
from refcomp.graph.folding import constant_value, is_normal
from refcomp.graph.matching import Site, at_rank, by_channel, is_scalar, producer
from refcomp.graph.products import Product
from refcomp.ops.base import Shape
from refcomp.ops.linear import Pads, Steps
from refcomp.spec.dtypes import F32, I8, I16, I32, U8, DType
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Origin, Tensor

_EPILOGUES = (ops.add, ops.relu, ops.maximum, ops.minimum, ops.clip)


class _Quantized(NamedTuple):
    """`(steps - zero) * scale`. `zeros` has the values in `zero`."""

    steps: Tensor
    scale: Tensor
    zero: Tensor
    zeros: np.ndarray

    @property
    def per_tensor(self) -> bool:
        return is_scalar(self.scale) and is_scalar(self.zero)

    @property
    def magnitude(self) -> int:
        """The most that `abs(steps - zero)` can be."""
        dtype = self.steps.dtype
        return int(max(int(self.zeros.max()) - dtype.lowest, dtype.highest - int(self.zeros.min())))


def _quantized(y: Tensor) -> _Quantized | None:
    """A float32 tensor as dequantised bytes with constant zero points, also through transposes and reshapes."""
    match producer(y):
        case Origin(ops.dequantize, [x, scale, zero]) if x.dtype is zero.dtype in (I8, U8) and x.shape == y.shape:
            zeros = constant_value(zero)
            return _Quantized(x, scale, zero, zeros) if y.dtype is F32 and zeros is not None and zeros.size else None
        case Origin(ops.transpose | ops.moveaxis | ops.reshape as move, [x, *how]) if found := _quantized(x):
            if found.per_tensor or move is not ops.reshape:
                pair = found.scale, found.zero
                scale, zero = (ops.reshape(z, ()) if is_scalar(z) else move(at_rank(z, x.ndim), *how) for z in pair)
                return _Quantized(move(found.steps, *how), scale, zero, found.zeros)
    return None


def _pool(image: Tensor, kernel: Shape, strides: Steps, pads: Pads, dilations: Steps, ceil: bool) -> Tensor | None:
    """A positive scale keeps the order of the steps, so the maximum may be taken on those."""
    x = _quantized(image)
    scale = constant_value(x.scale) if x and x.per_tensor else None
    if x is None or scale is None or not 0 < scale.item() < math.inf:
        return None
    axes = zip(pads or (), kernel, image.shape[1:], strict=False)
    inside = (type(pad) is int and 0 <= pad < size and surely(n > 0) for ends, size, n in axes for pad in ends)
    if {*(dilations or [1])} != {1} or not all(inside):
        return None  # a window might hold nothing but padding
    return ops.dequantize(ops.max_pool(x.steps, kernel, strides, pads, dilations, ceil), x.scale, x.zero)


def _after_product(y: Tensor, site: Site) -> bool:
    """Whether `y` is a product of dequantised bytes, but for a bias and an activation."""
    if product := Product.of(call := producer(y)):
        return bool(_quantized(product.x) and _quantized(product.weight))
    varying = [x for x in call.inputs if not site.known(x)] if call and call.callee in _EPILOGUES else []
    return len(varying) == 1 and _after_product(varying[0], site)


def _requantized(x: Tensor, scale: Tensor, zero: Tensor, site: Site) -> Tensor | None:
    """A division takes as long as a hundred terms of the sum, but a reciprocal may land one step away."""
    value = constant_value(scale) if is_scalar(scale) and x.dtype is scale.dtype is F32 else None
    if value is None or not 2**-100 < value.item() < 2**100 or value.item() == 1 or not _after_product(x, site):
        return None
    return ops.quantize(x * (1 / scale), ops.constant(1, F32), zero)


def _dequantized(total: Tensor, first: Tensor, second: Tensor, site: Site) -> Tensor | None:
    """An int32 sum times two scales, in an order in which only the last product can leave the range of float32."""
    s, t = (None if (values := constant_value(x)) is None else values.astype(np.float64) for x in (first, second))
    if site.fast_math or (s is not None and t is not None and is_normal(s * t, F32)):
        return total.astype(F32) * (first * second)
    if t is not None and is_normal(np.stack([t, t * 2**31]), F32):
        return total.astype(F32) * second * first
    return None


def _on_integers(product: Product, site: Site, activations: DType | None, channels: int) -> Tensor | None:
    shape, window = product.weight.shape, product.window
    if not (site.known(product.weight) and (window or len(shape) == 2) and all(type(n) is int for n in shape)):
        return None
    x, w = _quantized(product.x), _quantized(product.weight)
    if not (x and w and x.per_tensor and by_channel(w.scale) and by_channel(w.zero)):
        return None  # a scale that varies along the sum cannot leave it
    if math.prod(shape[:-1]) * x.magnitude * w.magnitude > I32.highest:
        return None
    if window and window.groups > 1:  # no dot product instruction applies
        activations, channels = None, 1
    # The steps and their zero point move together into the range of the kind of byte that the target takes.
    shift = int(activations.lowest - x.steps.dtype.lowest) if activations else 0
    steps = (x.steps.astype(I16) + shift).astype(activations) if shift else x.steps
    total = Product(steps, w.steps, window).quantized(x.zeros.item() + shift, w.zero, channels=channels)
    return _dequantized(total, ops.reshape(x.scale, ()), ops.reshape(w.scale, w.scale.shape[-1:]), site)


def rewrite(y: Tensor, site: Site, activations: DType | None = None, channels: int = 1) -> Tensor | None:
    """`((x - z) * s) @ (w * t)` is `(x @ w - z * sum(w)) * (s * t)`.

    The target's dot product takes `activations` of one kind of byte, and so many `channels` at once.
    """
    match call := site.producer(y):
        case Origin(ops.quantize, [x, scale, zero]) if site.fast_math:
            return _requantized(x, scale, zero, site)
        case Origin(ops.max_pool, arguments):
            return _pool(*arguments)
    product = Product.of(call)
    return _on_integers(product, site, activations, channels) if product and y.dtype is F32 else None
