"""What the TFLite and Relay readers share. It keeps weights constant and gathers each layer's biases into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcomp.spec import ops
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.tensor import Tensor

MAX_OPERATORS = 5_000
MAX_ELEMENTS = 2**31 - 1


def need(condition: Any, reason: str) -> None:
    """Refuse the model unless the condition holds."""
    if not condition:
        raise InvalidProgram(reason)


def known(x: Tensor) -> np.ndarray:
    """The contents of a tensor that must be constant."""
    need(x.constant, f"{x.name}, a {x}, must be a constant")
    return x.constant.array


def made_by(x: Tensor, operator: Any) -> tuple[Any, ...]:
    """The arguments with which an operator gave `x`, or none if it did not."""
    return next((origin.arguments for origin in x.origins if origin.callee is operator), ())


def arranged(x: Tensor, order: Sequence[int]) -> Tensor:
    """A transpose that is worked out at once if `x` is constant, and that joins a transpose before it."""
    if x.constant:
        return ops.constant(known(x).transpose(order))
    source, first = made_by(x, ops.transpose) or (x, range(x.ndim))
    return ops.transpose(source, [first[axis] for axis in order]) if source is not x else ops.transpose(x, order)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A reshape that is worked out at once if `x` is constant."""
    return ops.constant(known(x).reshape(shape)) if x.constant else ops.reshape(x, shape)


def unbiased(x: Tensor) -> tuple[Tensor, Any]:
    """An int32 tensor without the constants that were added along its last axis, and their sum."""
    source, bias = made_by(x, ops.add) or (x, None)
    if not (isinstance(bias, Tensor) and bias.constant and str(x.dtype) == "int32" and bias.ndim <= 1):
        return x, 0
    if not isinstance(source, Tensor) or source.shape != x.shape:
        return x, 0
    source, earlier = unbiased(source)
    return source, earlier + known(bias)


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
    if np.any(weight_zero):
        offset = np.asarray(weight_zero, np.int16 if weight.dtype.bits == 8 else np.int32)
        if weight.constant:
            centred = known(weight) - offset
            weight = ops.constant(centred, "int8" if np.all(centred == centred.astype(np.int8)) else None)
        else:
            weight = weight.astype(offset.dtype) - offset
    total = multiply(x, weight, dtype="int32")
    if not zero:
        return total
    if weight.constant:
        return total + known(weight).sum(axes, np.int32) * np.int32(-zero)
    return total + ops.reduce_sum(weight.astype("int32"), axes) * -zero


def quantized(x: Tensor, scale: Any, zero: Any, dtype: Any) -> Tensor:
    """`x / scale` rounded with ties away from zero, moved by `zero`, and saturated."""
    return (ops.round_away(x / np.asarray(scale, np.float32)) + np.asarray(zero, np.float32)).astype(dtype)


def dequantized(x: Tensor, scale: Any, zero: Any) -> Tensor:
    """`(x - zero) * scale` in float32."""
    return ops.dequantize(x, np.asarray(scale, np.float32), np.asarray(zero, np.int32))


def tabulated(function: Callable[[np.ndarray], Any], x: Tensor, scales: Sequence[Any], zeros: Sequence[Any]) -> Tensor:
    """A function of an 8-bit tensor's real values, as a table. The scales and zero points are those of both sides."""
    values = (np.arange(256, dtype=np.float32) + np.float32(x.dtype.lowest - zeros[0])) * np.float32(scales[0])
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.float32(function(values)) * (1 / np.float32(scales[1]))).astype(np.float64)
    table = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zeros[1], x.dtype.lowest, x.dtype.highest)
    return ops.lookup(x, table.astype(x.dtype.numpy))


def sliced(x: Tensor, ranges: Sequence[slice]) -> Tensor:
    """`x[ranges]`, as NumPy's."""
    for axis, part in enumerate(ranges):
        kept = range(x.shape[axis])[part]
        x = ops.take_range(x, axis, max(kept.start, 0), len(kept), kept.step)
    return x
