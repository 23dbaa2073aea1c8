"""What the ONNX and torch readers share: layers whose channels come first, and the steps of attention."""

from __future__ import annotations

import math

from refcomp import ops
from refcomp.ops.base import Shape, axis_of, require, wide
from refcomp.spec.dtypes import F64, HALVES, DType, DTypeLike
from refcomp.spec.scalar import Dim, as_dim, surely
from refcomp.spec.tensor import Tensor

_HEADS_AND_TOKENS = (0, 2, 1, 3)
_SHORT_AXIS = 1024
"""Up to this extent, f32 holds a position to a ten-thousandth of a pixel."""
_FAR = 16
"""A grid's coordinate at which every tap is outside the image, whose edges are at -1 and 1."""


def channels_last(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, *range(2, x.ndim), 1))


def channels_first(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def along_axis(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """A vector, shaped to broadcast along one axis of another tensor."""
    return ops.reshape(values, (*values.shape, *[1] * (like.ndim - axis_of(axis, like.ndim) - values.ndim)))


def kernel_first(weight: Tensor) -> Tensor:
    """Weights (outputs, channels, *kernel) as (*kernel, channels, outputs)."""
    return ops.transpose(weight, (*range(2, weight.ndim), 1, 0))


def biased(y: Tensor, bias: Tensor | None, dtype: DTypeLike) -> Tensor:
    """A convolution's result with its channels first. The bias is added before the sums are rounded to `dtype`."""
    fits = bias is None or bias.shape == y.shape[-1:]
    require(fits, "conv.3", f"the bias {bias} is not one number for each output channel")
    return channels_first((y if bias is None else y + bias.astype(y.dtype)).astype(dtype))


def as_positions(x: Tensor, space: Shape) -> Tensor:
    """`x` in a dtype that can tell the places within a pixel apart, anywhere in this space."""
    return wide(x) if all(surely(n <= _SHORT_AXIS) for n in space) else x.astype(F64)


def grid_sampled(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    """`x` at the points of a grid, whose coordinates go from -1 to 1 and have the last spatial axis first."""
    grid = ops.flip(as_positions(grid, x.shape[2:]), -1)
    grid = (ops.fmod(grid, 4) if padding_mode == "reflection" else ops.clip(grid, -_FAR, _FAR)) + 1  # 4 is a period
    space = ops.extents(x.shape[2:]).astype(grid.dtype)
    places = grid / 2 * (space - 1) if align_corners else (grid * space - 1) / 2
    names = {"border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    y = ops.sample(channels_last(x), places, mode, names.get(padding_mode, padding_mode))
    return channels_first(y)


def by_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, tokens, heads * size) as (batch, heads, tokens, size)."""
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, as_dim(x.shape[2] // heads))), _HEADS_AND_TOKENS)


def by_tokens(x: Tensor) -> Tensor:
    """The inverse of `by_heads`."""
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.transpose(x, _HEADS_AND_TOKENS), (batch, tokens, heads * size))


def repeated_heads(x: Tensor, heads: Dim) -> Tensor:
    """Grouped-query attention: each head of keys or values, once for each head of queries in its group."""
    batch, own, *rest = x.shape
    if own == heads:
        return x
    return ops.reshape(ops.expand(ops.expand_dims(x, 2), (batch, own, heads // own, *rest)), (batch, heads, *rest))


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """The scaled products, in f32 or f64."""
    transposed, dtype = ops.transpose(k, (0, 1, 3, 2)), wide(q).dtype
    factor = 1 / math.sqrt(max(int(q.shape[-1]), 1)) if scale is None else scale
    if q.dtype in HALVES or abs(factor) > 1:  # a 16-bit query times the factor would be rounded again
        return ops.matmul(q, transposed, dtype) * factor
    return ops.matmul(q * factor, transposed)


def hiding(seen: Tensor, dtype: DType) -> Tensor:
    """What to add to scores so that only some are seen."""
    return ops.where(seen, ops.constant(0, dtype), -math.inf)


def unless_hidden(weights: Tensor, bias: Tensor) -> Tensor:
    """Zeros for the rows in which a bias hides every key, whose softmax is NaN."""
    return ops.where(ops.equal(ops.reduce_max(bias, -1, True), -math.inf), 0, weights)
