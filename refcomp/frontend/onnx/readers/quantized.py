"""Readers of the operators that multiply quantised integers."""

from __future__ import annotations

from typing import Any

from refcomp import ops
from refcomp.frontend.onnx.readers.networks import (
    biased,
    channels_last,
    kernel_first,
    kernel_of,
    per_element,
    window_of,
)
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import require, wide
from refcomp.spec.tensor import Tensor


def _per_line(param: Tensor, x: Tensor, axis: int) -> Tensor:
    """`per_element`, but a batch of matrices may have its parameters in that shape already."""
    return param if param.ndim > 1 else per_element(param, x, axis)


def _centred(x: Tensor, zero: Any, axis: int) -> Tensor:
    """An 8-bit tensor less its zero point, kept narrow so that the instructions for small integers apply."""
    require(
        x.dtype.is_int and x.dtype.bits == 8, "dtype.4", f"a quantised operand must be int8 or uint8, not {x.dtype}"
    )
    if zero is None or (zero.constant and not zero.constant.array.any()):
        return x
    return x.astype("int16") - _per_line(zero, x, axis).astype("int16")


def MatMulInteger(scope: Scope, a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    centred, b = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    if centred is a or min(a.ndim, b.ndim) < 2:
        return ops.matmul(centred, b, "int32")
    columns = ops.reduce_sum(b.astype("int32"), -2, True)
    return ops.matmul(a, b, "int32") - columns * _per_line(a_zero, a, -2).astype("int32")


def _integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Any,
    w_zero: Any,
    bias: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    **window: Any,
) -> Tensor:
    """`x` stays as it is: its zero point fills the padding, and becomes part of the bias."""
    strides, pads, dilations = window_of(x, kernel_of(w, kernel_shape), **window)
    w, fill = _centred(w, w_zero, 0), 0
    if _centred(x, x_zero, 1) is not x:
        fill = ops.reshape(x_zero, ())
        excess = ops.reduce_sum(w.astype("int32"), range(1, w.ndim)) * fill.astype("int32")
        bias = -excess if bias is None else bias - excess
    padded = ops.pad(channels_last(x), [(0, 0), *pads, (0, 0)], value=fill)
    return biased(ops.conv(padded, kernel_first(w), strides, None, dilations, group, "int32"), bias, "int32")


def ConvInteger(scope: Scope, x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **window: Any) -> Tensor:
    return _integer_conv(x, w, x_zero, w_zero, **window)


def _requantized(total: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    steps = total.astype("float32") * (wide(first) * wide(second) / wide(scale))
    return ops.quantize(steps, ops.constant(1, "float32"), zero)


def QLinearMatMul(scope: Scope, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    a_scale = _per_line(a_scale, a, -2)
    return _requantized(MatMulInteger(scope, a, b, a_zero, b_zero), a_scale, b_scale, scale, zero)


def QLinearConv(scope: Scope, *inputs: Any, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = _integer_conv(x, w, x_zero, w_zero, *bias, **window)
    return _requantized(total, x_scale, per_element(w_scale, total, 1), scale, zero)
