"""Running error analysis (Higham, 2002, section 3.3): float64 values, each with a bound on its own float32 error.

A formula written on `Bounded` arrays gives the exact answer, and how far a sound evaluation of that formula can be from
it. An element's bound comes from the elements that it is made of, and from no others. Nothing here uses refcomp.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Axes = int | tuple[int, ...]
Map = Callable[[np.ndarray], np.ndarray]

SINGLE = np.finfo(np.float32)
ULP = float(SINGLE.eps)
"""What one float32 operation may lose. It is two roundings, which leaves room for `x * (1 / y)` and its like."""
FUNCTION_ULPS = 4
SUM_CHAIN = 64
PRODUCT_CHAIN = 1024
"""The most terms that an accurate sum, or sum of products, may add one after another. A tree joins such chains."""


@dataclass(frozen=True)
class Bounded:
    """`error` is NaN where there is no bound, as after a step that may overflow. A NaN survives every later step."""

    value: np.ndarray
    error: np.ndarray

    @staticmethod
    def of(x: Bounded | ArrayLike) -> Bounded:
        if isinstance(x, Bounded):
            return x
        value = np.asarray(x).astype(np.float64)
        return Bounded(value, np.broadcast_to(0.0, value.shape))

    @property
    def size(self) -> np.ndarray:
        """The largest magnitude that the computed number can have."""
        return np.abs(self.value) + self.error

    def moved(self, move: Map) -> Bounded:
        """The result of a function that only rearranges elements, or pads them with zeros."""
        return Bounded(move(self.value), move(self.error))

    def rounded(self, dtype: DTypeLike = np.float32, ulps: float = 1) -> Bounded:
        """With `ulps` more of error in a dtype. An exact zero, infinity or NaN stays exact."""
        limits, size = ml_dtypes.finfo(dtype), self.size
        step = np.maximum(size * float(limits.eps), float(limits.smallest_subnormal) * (size > 0))
        overflows = size >= float(limits.max) * (1 + float(limits.eps) / 4)
        error = np.where(overflows, np.nan, self.error + ulps * step)
        return Bounded(self.value, np.where(np.isfinite(self.value), error, 0))

    def __neg__(self) -> Bounded:
        return Bounded(-self.value, self.error)

    def __abs__(self) -> Bounded:
        return Bounded(np.abs(self.value), self.error)

    def __add__(self, other: Bounded | ArrayLike) -> Bounded:
        other = Bounded.of(other)
        return Bounded(self.value + other.value, self.error + other.error).rounded()

    def __sub__(self, other: Bounded | ArrayLike) -> Bounded:
        return self + -Bounded.of(other)

    def __mul__(self, other: Bounded | ArrayLike) -> Bounded:
        other = Bounded.of(other)
        return Bounded(self.value * other.value, self.error * other.size + np.abs(self.value) * other.error).rounded()

    def __truediv__(self, other: Bounded | ArrayLike) -> Bounded:
        other = Bounded.of(other)
        value, least = self.value / other.value, np.abs(other.value) - other.error
        return Bounded(value, np.where(least > 0, (self.error + np.abs(value) * other.error) / least, np.nan)).rounded()

    def monotone(self, function: Map) -> Bounded:
        """The image under a function that never turns, such as a clip. It adds no rounding."""
        value, low, high = map(function, (self.value, self.value - self.error, self.value + self.error))
        return Bounded(value, np.where(np.isfinite(value), np.maximum(np.abs(high - value), np.abs(value - low)), 0))

    def through(self, function: Map) -> Bounded:
        """The image under a monotone elementary function, whose results may be flushed where they are subnormal."""
        y = self.monotone(function).rounded(ulps=FUNCTION_ULPS)
        return Bounded(y.value, y.error + float(SINGLE.tiny) * (np.abs(y.value) < SINGLE.tiny) * (y.size > 0))

    def sqrt(self) -> Bounded:
        """The root of something that cannot be negative as it is written."""
        return self.monotone(lambda x: np.sqrt(np.maximum(x, 0))).rounded()

    def max(self, axes: Axes) -> Bounded:
        return self.monotone(lambda x: x.max(axes, keepdims=True))

    def sum(self, axes: Axes) -> Bounded:
        """The sum over some axes, which stay with extent 1."""
        total = self.moved(lambda x: x.sum(axes, keepdims=True))
        return _summed(total, self.size.sum(axes, keepdims=True), self.value.size // total.value.size, SUM_CHAIN)

    def mean(self, axes: Axes) -> Bounded:
        total = self.sum(axes)
        return total / (self.value.size // total.value.size)

    def cumsum(self, axis: int) -> Bounded:
        total = self.moved(lambda x: x.cumsum(axis))
        return _summed(total, self.size.cumsum(axis), self.value.shape[axis], 1)


def _summed(total: Bounded, magnitude: np.ndarray, count: int, chain: int) -> Bounded:
    """A sum of `count` terms, with the roundings of its additions. `magnitude` is the sum of the terms' sizes."""
    additions = min(count, chain) + math.log2(count) + 2
    lost = additions * ULP / 2 * magnitude + count * float(SINGLE.smallest_subnormal) * (magnitude > 0)
    error = np.where(magnitude + lost < SINGLE.max, total.error + lost, np.nan)
    return Bounded(total.value, np.where(np.isfinite(total.value), error, 0))


def contract(
    product: Callable[[np.ndarray, np.ndarray], np.ndarray],
    x: Bounded,
    y: Bounded,
    count: int,
    reach: np.ndarray | None = None,
) -> Bounded:
    """A bilinear `product` whose outputs have `count` terms each. Its roundings may scale with `reach`, for `|y|`."""
    value, magnitude = product(x.value, y.value), product(x.size, y.size if reach is None else reach)
    error = product(x.error, y.size) if x.error.any() else np.zeros_like(value)
    error = error + product(np.abs(x.value), y.error) if y.error.any() else error
    return _summed(Bounded(value, error), magnitude, count, PRODUCT_CHAIN)


def matmul(x: Bounded, y: Bounded) -> Bounded:
    return contract(np.matmul, x, y, x.value.shape[-1])


def where(condition: np.ndarray, x: Bounded | ArrayLike, y: Bounded | ArrayLike) -> Bounded:
    x, y = Bounded.of(x), Bounded.of(y)
    return Bounded(np.where(condition, x.value, y.value), np.where(condition, x.error, y.error))


def exponentials(x: Bounded, axes: Axes) -> tuple[Bounded, np.ndarray]:
    """`exp(x - peak)`, and the peak. One that is masked, or as far below the peak as if it were, is exactly zero."""
    peak = x.value.max(axes, keepdims=True)
    return where(x.value + x.error < peak - 200, 0, (x - peak).through(np.exp)), peak


def softmax(x: Bounded, axes: Axes) -> Bounded:
    weights, _ = exponentials(x, axes)
    return weights / weights.sum(axes)


def log_softmax(x: Bounded, axis: int) -> Bounded:
    """The peak's own 1 stays out of the sum, so that a result near 0 is held to its own size."""
    weights, peak = exponentials(x, axis)
    top = np.zeros(x.value.shape, bool)
    np.put_along_axis(top, x.value.argmax(axis, keepdims=True), True, axis)
    return x - peak - where(top, Bounded(np.zeros(top.shape), x.error), weights).sum(axis).through(np.log1p)


def moments(x: Bounded, axes: Axes) -> tuple[Bounded, Bounded]:
    """`x` less its mean, and the variance, in two passes."""
    centred = x - x.mean(axes)
    return centred, (centred * centred).mean(axes)
