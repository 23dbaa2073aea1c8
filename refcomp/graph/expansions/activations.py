"""GELU and the sigmoid of 16-bit floats on a GPU, from its own power of two.

In a matmul's epilogue the exact functions take as long as hundreds of its terms. These take a third of their
instructions and have no branch. They err by under a fifth of what rounding the result to float16 does.
"""

from __future__ import annotations

from functools import reduce
from math import e as euler
from math import log2, pi, sqrt

from refcomp import ops
from refcomp.graph.matching import producer
from refcomp.ops import te
from refcomp.ops.base import elementwise
from refcomp.spec.dtypes import F32, HALVES
from refcomp.spec.scalar import Scalar, scalar_op
from refcomp.spec.tensor import Tensor

_TAIL = (-1.1493127e-6, 4.9935876e-5, -8.5397341e-4, 8.2637604e-3, -5.3568926e-2, -0.45875745, -1.1511682, -1.0)
"""log2 of the normal distribution's tail beyond t, highest power first: a fit on [0, 5.5], which falls beyond it."""
_RECIPROCAL = (32 / 99, -16 / 11, 70 / 33)
"""1 / d on [1, 2], within 1%."""


def _horner(coefficients: tuple[float, ...], x: Scalar) -> Scalar:
    first, second, *rest = coefficients
    return reduce(lambda total, each: scalar_op("fma", total, x, each), rest, scalar_op("fma", x, first, second))


def _sigmoid(x: Scalar) -> Scalar:
    small = te.exp2_approx(abs(x) * -log2(euler))  # it cannot overflow, and keeps the lower tail's precision
    inverse = _horner(_RECIPROCAL, total := small + 1)
    for _ in range(2):  # Newton's steps, since a division has a branch
        inverse = scalar_op("fma", scalar_op("fma", -total, inverse, 1), inverse, inverse)
    return scalar_op("select", x < 0, small * inverse, inverse)


def _normal_distribution(x: Scalar) -> Scalar:
    tail = te.exp2_approx(_horner(_TAIL, abs(x)))
    return scalar_op("select", x < 0, tail, 1 - tail)


def _has_16_bits(x: Tensor) -> bool:
    """Whether it is of a 16-bit dtype, or has just been widened from one."""
    made = producer(x)
    widened = made is not None and made.callee is ops.astype and made.inputs[0].dtype in HALVES
    return x.dtype in HALVES or (widened and x.dtype is F32)


def sigmoid(exact: bool, x: Tensor) -> Tensor | None:
    """It is good to a few units in float32's last place, times the size of `x`."""
    if exact or not _has_16_bits(x):
        return None
    return elementwise("sigmoid", lambda value: _sigmoid(value.astype(F32)).astype(x.dtype), x)


def gelu(exact: bool, x: Tensor, approximate: str) -> Tensor | None:
    """The distribution is found from its tail, so a negative `x` loses nothing to cancellation."""

    def element(value: Scalar) -> Scalar:
        y, slope = value.astype(F32), 2 * sqrt(2 / pi)
        if approximate == "none":
            return (y * _normal_distribution(y)).astype(x.dtype)
        return (y * _sigmoid(y * scalar_op("fma", y * y, 0.044715 * slope, slope))).astype(x.dtype)

    return None if exact or x.dtype not in HALVES else elementwise("gelu", element, x)
