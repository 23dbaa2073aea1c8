"""Readers of the operators that multiply quantised integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomp import ops
from refcomp.frontend.onnx.readers.networks import (
    channels_first,
    channels_last,
    kernel_first,
    kernel_of,
    per_element,
    window_of,
)
from refcomp.frontend.onnx.scope import Scope
from refcomp.graph.products import Product, Window
from refcomp.ops.base import require, wide
from refcomp.spec.dtypes import F32, I8, U8
from refcomp.spec.tensor import Tensor


def _per_line(param: Tensor, x: Tensor, axis: int) -> Tensor:
    """`per_element`, but a batch of matrices may have its parameters in that shape already."""
    return param if param.ndim > 1 else per_element(param, x, axis)


def _sums(product: Product, zero: Tensor | None, weight_zero: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x, weight, window = product
    for dtype in (x.dtype, weight.dtype):
        require(dtype in (I8, U8), "dtype.4", f"a quantised operand must be int8 or uint8, not {dtype}")
    shift = ops.constant(0, weight.dtype) if weight_zero is None else _per_line(weight_zero, weight, -1)
    if zero is None or (zero.constant and not zero.constant.array.any()):
        return product.quantized(0, shift, bias)
    return product.quantized(ops.reshape(zero, ()) if window else _per_line(zero, x, -2), shift, bias)


def MatMulInteger(
    scope: Scope, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if a.ndim == 1:
        return ops.squeeze(MatMulInteger(scope, ops.expand_dims(a, 0), b, a_zero, b_zero), -min(b.ndim, 2))
    if b.ndim == 1:
        return ops.squeeze(MatMulInteger(scope, a, ops.expand_dims(b, 1), a_zero, b_zero), -1)
    return _sums(Product(a, b), a_zero, b_zero)


def ConvInteger(
    scope: Scope,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    bias: Tensor | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **window: Any,
) -> Tensor:
    """Only `QLinearConv` gives it a `bias`."""
    fits = bias is None or bias.shape == w.shape[:1]
    require(fits, "conv.3", f"the bias {bias} is not one number for each output channel")
    steps = Window(*window_of(x, kernel_of(w, kernel_shape), **window), group)
    product = Product(channels_last(x), kernel_first(w), steps)
    return channels_first(_sums(product, x_zero, w_zero and ops.reshape(w_zero, [-1]), bias and bias.astype("int32")))


def _requantized(total: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    steps = total.astype(F32) * (wide(first) * wide(second) / wide(scale))
    return ops.quantize(steps, ops.constant(1, F32), zero)


def QLinearMatMul(scope: Scope, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    a_scale = _per_line(a_scale, a, -2)
    return _requantized(MatMulInteger(scope, a, b, a_zero, b_zero), a_scale, b_scale, scale, zero)


def QLinearConv(scope: Scope, *inputs: Tensor, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = ConvInteger(scope, x, w, x_zero, w_zero, bias[0] if bias else None, **window)
    return _requantized(total, x_scale, per_element(w_scale, total, 1), scale, zero)
