"""What the TFLite and Relay readers share. It keeps weights constant and gathers each layer's biases into one."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from refcomp import ops
from refcomp.graph.matching import producer, untransposed
from refcomp.graph.products import Product
from refcomp.spec.dtypes import F32, I32, DTypeLike
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.scalar import Dim
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

MAX_ELEMENTS = 2**31 - 1
MISFITS = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What Python, NumPy and flatbuffers raise for a model's offsets, lengths and values when they make no sense."""
Numbers = float | np.ndarray
"""A scale, zero point or bias: one number, or one for each channel."""
Curve = Callable[[np.ndarray], np.ndarray]


def need(condition: object, reason: str) -> None:
    """Refuse the model unless the condition holds."""
    if not condition:
        raise InvalidProgram(reason)


def within_limits(x: Tensor) -> Tensor:
    """A tensor, unless it is too large."""
    fits = x.ndim <= MAX_RANK and math.prod(n or 1 for n in x.shape) <= MAX_ELEMENTS
    need(fits, f"{x!r:.80} has more than {MAX_RANK} axes or {MAX_ELEMENTS:,} elements")
    return x


def known(x: Tensor) -> np.ndarray:
    """The contents of a tensor that must be constant."""
    need(x.constant, f"{x.name} ({x}) must be a constant")
    return x.constant.array


def arranged(x: Tensor, order: Sequence[int]) -> Tensor:
    """A transpose that is worked out at once if `x` is constant, and that joins a transpose before it."""
    if x.constant:
        return ops.constant(known(x).transpose(order))
    source, first = untransposed(x)
    return ops.transpose(source, [first[axis] for axis in order])


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """A reshape that is worked out at once if `x` is constant."""
    return ops.constant(known(x).reshape(shape)) if x.constant else ops.reshape(x, shape)


def accumulated(product: Product, zero: int, weight_zero: Numbers) -> Tensor:
    """A quantised layer's int32 sums."""
    x, weight, _ = product
    need(x.dtype.is_int and weight.dtype.is_int, f"quantised operands must be integers, not {x} and {weight}")
    return product.quantized(zero, ops.constant(weight_zero, I32))


def unbiased(x: Tensor) -> tuple[Tensor, Numbers]:
    """An int32 tensor without the constants that were added along its last axis, and their sum."""
    total: Numbers = 0
    while x.dtype is I32 and (call := producer(x)) and call.callee is ops.add and len(call.inputs) == 2:
        source, bias = call.inputs
        if not (bias.constant and bias.ndim <= 1 and source.shape == x.shape):
            break
        x, total = source, total + known(bias)
    return x, total


def requantized(
    x: Tensor, scale: Numbers, source_zero: Numbers, zero: int, dtype: DTypeLike, *limits: int | None, rounding: str
) -> Tensor:
    """`ops.requantize` of `x - source_zero`. The biases in `x` move into it, so the kernel adds only one."""
    x, bias = unbiased(x)
    scales, biases = (np.asarray(each).tolist() for each in (scale, bias - source_zero))
    return ops.requantize(x, scales, zero, dtype, *limits, bias=biases, rounding=rounding)


def multiplied(x: Tensor, x_zero: Numbers, y: Tensor, y_zero: Numbers) -> Tensor:
    """The elementwise product of two quantised tensors, in int32."""
    return (x.astype(I32) - x_zero) * (y.astype(I32) - y_zero)


def quantized(x: Tensor, scale: Numbers, zero: Numbers, dtype: DTypeLike) -> Tensor:
    """`x / scale` rounded with ties away from zero, moved by `zero`, and saturated."""
    return (ops.round_away(x / ops.constant(scale, F32)) + ops.constant(zero, F32)).astype(dtype)


def dequantized(x: Tensor, scale: Numbers, zero: Numbers) -> Tensor:
    """`(x - zero) * scale` in float32."""
    return ops.dequantize(x, np.asarray(scale, np.float32), np.asarray(zero, np.int32))


def sigmoid(x: np.ndarray) -> np.ndarray:
    """The logistic function as C computes it in float32, whichever routines NumPy has for that type."""
    return 1 / (1 + np.exp(-x, dtype=np.float64).astype(np.float32))


def tanh(x: np.ndarray) -> np.ndarray:
    """The hyperbolic tangent, likewise."""
    return np.tanh(x, dtype=np.float64).astype(np.float32)


def tabulated(function: Curve, x: Tensor, scale: float, zero: int, result_zero: int) -> Tensor:
    """A function from an 8-bit tensor's real values to steps of the result, rounded and kept as a table."""
    need(x.dtype.bits == 8, f"{x} must have 8 bits")
    steps = function((np.arange(256, dtype=np.float32) + (x.dtype.lowest - zero)) * scale)
    table = np.nan_to_num(np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64))) + result_zero
    return ops.lookup(x, np.clip(table, x.dtype.lowest, x.dtype.highest).astype(x.dtype.numpy))


def clipped(x: Tensor, *ends: float | None) -> Tensor:
    """`ops.clip`, with ends that may lie outside the range of an integer dtype."""
    number = float if x.dtype.is_float else int
    return ops.clip(x, *(n if n is None else number(min(max(n, x.dtype.lowest), x.dtype.highest)) for n in ends))


def span(start: int, size: int) -> slice:
    """So many elements from `start`, or all the rest if `size` is negative."""
    return slice(start, None if size < 0 else start + size)


def sliced(x: Tensor, ranges: Sequence[slice]) -> Tensor:
    """`x[ranges]`, as NumPy's."""
    for axis, part in enumerate(ranges):
        kept = range(x.shape[axis])[part]
        x = ops.take_range(x, axis, max(kept.start, 0), len(kept), kept.step)
    return x
