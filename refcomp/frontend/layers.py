"""What the TFLite and Relay readers share. It keeps weights constant and gathers each layer's biases into one."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcomp import ops
from refcomp.spec.dtypes import I32
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.scalar import Dim
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

MAX_ELEMENTS = 2**31 - 1
MISFITS = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What Python, NumPy and flatbuffers raise for a model's offsets, lengths and values when they make no sense."""


def need(condition: Any, reason: str) -> None:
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


def made_by(x: Tensor, operator: Any) -> tuple[Any, ...]:
    """The arguments with which an operator gave `x`, or none if it did not."""
    return next((origin.arguments for origin in x.origins if origin.callee is operator), ())


def arranged(x: Tensor, order: Sequence[int]) -> Tensor:
    """A transpose that is worked out at once if `x` is constant, and that joins a transpose before it."""
    if x.constant:
        return ops.constant(known(x).transpose(order))
    source, first = made_by(x, ops.transpose) or (x, range(x.ndim))
    return ops.transpose(source, [first[axis] for axis in order])


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """A reshape that is worked out at once if `x` is constant."""
    return ops.constant(known(x).reshape(shape)) if x.constant else ops.reshape(x, shape)


def unbiased(x: Tensor) -> tuple[Tensor, Any]:
    """An int32 tensor without the constants that were added along its last axis, and their sum."""
    total: Any = 0
    while x.dtype is I32 and (terms := made_by(x, ops.add)):
        source, bias = terms
        if not (getattr(bias, "constant", None) and bias.ndim <= 1 and source.shape == x.shape):
            break
        x, total = source, total + known(bias)
    return x, total


def requantized(x: Tensor, scale: Any, source_zero: Any, *result: Any, **named: Any) -> Tensor:
    """`ops.requantize` of `x - source_zero`, with the biases in `x` moved into it."""
    x, bias = unbiased(x)
    return ops.requantize(x, np.asarray(scale).tolist(), *result, bias=np.asarray(bias - source_zero).tolist(), **named)


def accumulated(multiply: Callable[..., Tensor], x: Tensor, weight: Tensor, zero: int, weight_zero: Any) -> Tensor:
    """The int32 product of `x - zero` and `weight - weight_zero`, where the last axis of `weight` is the result's.

    `x` stays as it is, so that 8-bit instructions apply, and its zero point becomes a bias.
    """
    need(x.dtype.is_int and weight.dtype.is_int, f"quantised operands must be integers, not {x} and {weight}")
    axes = tuple(range(weight.ndim - 1))
    if weight.constant:
        centred = known(weight).astype(np.int32) - weight_zero
        dtype = next((kind for kind in ("int8", "int16") if np.array_equal(centred, centred.astype(kind))), I32)
        weight, bias = ops.constant(centred, dtype), np.asarray(centred.sum(axes) * -zero).astype(np.int32)
    else:
        weight = weight.astype("int32") - np.asarray(weight_zero, np.int32) if np.any(weight_zero) else weight
        bias = ops.reduce_sum(weight.astype("int32"), axes) * -zero
    total = multiply(x, weight, dtype="int32")
    return total + bias if zero else total


def quantized(x: Tensor, scale: Any, zero: Any, dtype: Any) -> Tensor:
    """`x / scale` rounded with ties away from zero, moved by `zero`, and saturated."""
    return (ops.round_away(x / np.asarray(scale, np.float32)) + np.asarray(zero, np.float32)).astype(dtype)


def dequantized(x: Tensor, scale: Any, zero: Any) -> Tensor:
    """`(x - zero) * scale` in float32."""
    return ops.dequantize(x, np.asarray(scale, np.float32), np.asarray(zero, np.int32))


def sigmoid(x: np.ndarray) -> np.ndarray:
    """The logistic function as C computes it in float32, whichever routines NumPy has for that type."""
    return 1 / (1 + np.exp(-x, dtype=np.float64).astype(np.float32))


def tabulated(function: Callable[[np.ndarray], Any], x: Tensor, scale: float, zero: int, result_zero: int) -> Tensor:
    """A function from an 8-bit tensor's real values to steps of the result, rounded and kept as a table."""
    need(x.dtype.bits == 8, f"{x} must have 8 bits")
    steps = function((np.arange(256, dtype=np.float32) + (x.dtype.lowest - zero)) * scale)
    table = np.nan_to_num(np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64))) + result_zero
    return ops.lookup(x, np.clip(table, x.dtype.lowest, x.dtype.highest).astype(x.dtype.numpy))


def clipped(x: Tensor, *ends: Any) -> Tensor:
    """`ops.clip`, with ends that may lie outside the range of an integer dtype."""
    number = float if x.dtype.is_float else int
    return ops.clip(x, *(n if n is None else number(min(max(n, x.dtype.lowest), x.dtype.highest)) for n in ends))


def sliced(x: Tensor, ranges: Sequence[slice]) -> Tensor:
    """`x[ranges]`, as NumPy's."""
    for axis, part in enumerate(ranges):
        kept = range(x.shape[axis])[part]
        x = ops.take_range(x, axis, max(kept.start, 0), len(kept), kept.step)
    return x
