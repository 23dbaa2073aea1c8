"""Reductions over axes, and the normalisations made from them."""

from __future__ import annotations

from collections.abc import Callable

from refcomp.ops import te
from refcomp.ops.base import (
    Axes,
    as_float,
    axes_of,
    axis_of,
    elementwise,
    floats,
    in_lanes,
    operator,
    pointwise,
    put,
    reduce_axes,
    require,
    wide,
)
from refcomp.ops.elementwise import absolute, exp, log, log1p, power, sqrt, where
from refcomp.ops.movement import reshape
from refcomp.spec.scalar import Reduction, Scalar, product, surely
from refcomp.spec.tensor import Tensor


def _reduce(name: str, fold: Callable[..., Reduction], x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    gone = sorted(axes_of(axes, x.ndim))
    inner = dict(zip(gone, reduce_axes(x.shape[axis] for axis in gone), strict=True))
    kept = [axis for axis in range(x.ndim) if keepdims or axis not in inner]

    def element(*at: Scalar) -> Reduction:
        place = dict(zip(kept, at, strict=True)) | inner
        return fold(x[[place[axis] for axis in range(x.ndim)]], list(inner.values()))

    if not gone:
        return x
    y = te.compute([1 if axis in inner else x.shape[axis] for axis in kept], element, name)
    return in_lanes(y) if fold is te.sum else y


@operator
def reduce_sum(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes. Floats are added in blocks, in an order that the index alone fixes."""
    require(x.dtype.is_int or x.dtype.is_float, "reduce_sum.1", "bool has no sum")
    return _reduce("sum", te.sum, wide(x), axes, keepdims).astype(x.dtype)


@operator
def reduce_prod(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over some axes, in ascending order."""
    require(x.dtype.is_int or x.dtype.is_float, "reduce_prod.1", "bool has no product")
    return _reduce("prod", te.prod, wide(x), axes, keepdims).astype(x.dtype)


@operator
def reduce_max(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The maximum over some axes. NaN wins."""
    return _reduce("max", te.max, x, axes, keepdims)


@operator
def reduce_min(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The minimum over some axes. NaN wins."""
    return _reduce("min", te.min, x, axes, keepdims)


@operator
def reduce_mean(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes, divided by the count."""
    count = product(x.shape[axis] for axis in axes_of(axes, x.ndim))
    # The sum may not fit where the mean does.
    y = x.astype("int64") if x.dtype.is_int and x.dtype.bits < 64 else wide(x)
    return (reduce_sum(y, axes, keepdims) / count).astype(x.dtype)


@operator
def norm(x: Tensor, axes: Axes = None, keepdims: bool = False, p: float = 2) -> Tensor:
    """The `p`-norm over some axes."""
    return p_norm(x, p, lambda powers: reduce_sum(powers, axes, keepdims))


def p_norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The `p`-th root of the `total` of the `p`-th powers."""
    require(p > 0, "norm.1", f"there is no {p}-norm")
    y = wide(x) if p == 1 else as_float(x)
    if p in (1, 2):
        return (total(absolute(y)) if p == 1 else sqrt(total(y * y))).astype(x.dtype)
    return power(total(power(absolute(y), p)), 1 / p).astype(x.dtype)


@operator
def logsumexp(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The logarithm of the sum of the exponentials, without overflow."""
    y = as_float(x)
    top = reduce_max(y, axes, True)
    top = where(absolute(top) < float("inf"), top, 0)  # or a row of -inf would subtract -inf from itself
    total = reduce_sum(exp(y - top), axes, keepdims)
    return (log(total) + reshape(top, total.shape)).astype(x.dtype)


@operator
def arg_extreme(x: Tensor, axis: int, keepdims: bool = False, largest: bool = True, last: bool = False) -> Tensor:
    """The first index of the maximum or minimum along an axis, or the last. NaN wins."""
    axis = axis_of(axis, x.ndim)
    require(not surely(x.shape[axis] == 0), "arg_extreme.1", f"axis {axis} of {x} is empty")
    best = (reduce_max if largest else reduce_min)(x, axis, True)

    def element(*at: Scalar) -> Scalar:
        found = (x[at] == best[put(at, axis, 0)]) | te.isnan(x[at])
        return te.select(found, at[axis], -1 if last else x.shape[axis])

    return (reduce_max if last else reduce_min)(te.compute(x.shape, element, "candidates"), axis, keepdims)


@operator
def softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    """Exponentials along some axes, scaled to sum to one."""
    y = floats(x, "softmax")
    weights = exp(y - reduce_max(y, axes, keepdims=True))
    total = reduce_sum(weights, axes, keepdims=True)
    return elementwise("scale", lambda weight, whole: weight * (1 / whole), weights, total).astype(x.dtype)


@operator
def log_softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, accurate near 0 too."""
    y = floats(x, "log_softmax")
    peak = reduce_max(y, axes, keepdims=True)

    def total(name: str, term: Callable[[Scalar], Scalar]) -> Tensor:  # each pass subtracts anew, so that none stores
        return reduce_sum(elementwise(name, lambda value, top: term(value - top), y, peak), axes, True)

    # The largest term is exactly 1, and log1p keeps the digits of the others that adding them to it would lose.
    others = total("exp", lambda gap: te.select(gap == 0, 0, te.exp(gap)))
    others += total("ties", lambda gap: (gap == 0).astype(y.dtype)) - 1
    return (y - peak - log1p(others)).astype(x.dtype)


@operator
def moments(x: Tensor, axes: Axes = -1) -> tuple[Tensor, Tensor]:
    """The mean and the variance over some axes, which stay with extent 1. They are in f32 for 16-bit floats."""
    y = floats(x, "moments")
    mean = reduce_mean(y, axes, keepdims=True)
    centred = y - mean  # two passes, since the mean square less the squared mean would cancel
    return mean, reduce_mean(centred * centred, axes, keepdims=True)


@pointwise
def normalize(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | float = 1,
    bias: Tensor | float = 0,
    epsilon: float = 1e-5,
) -> Tensor:
    """`fma(x - mean, scale / sqrt(variance + epsilon), bias)`: batch normalisation, given the statistics."""
    y = floats(x, "normalize")
    mean, variance = mean.astype(y.dtype), variance.astype(y.dtype)
    scale, bias = (value.astype(y.dtype) if isinstance(value, Tensor) else value for value in (scale, bias))
    return elementwise("normalize", te.fma, y - mean, scale / sqrt(variance + epsilon), bias).astype(x.dtype)


@operator
def layer_norm(
    x: Tensor, scale: Tensor | float = 1, bias: Tensor | float = 0, axes: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    """`x` brought to mean 0 and variance 1 over some axes, then scaled and moved."""
    y = floats(x, "layer_norm")
    scale, bias = (value.astype(y.dtype) if isinstance(value, Tensor) else value for value in (scale, bias))
    mean, variance = moments(y, axes)
    return ((y - mean) * (1 / sqrt(variance + epsilon)) * scale + bias).astype(x.dtype)
