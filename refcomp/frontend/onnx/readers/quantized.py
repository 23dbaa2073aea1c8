"""Readers of the operators that change a type, to and from the storage formats too, or multiply quantised integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomp import ops
from refcomp.frontend.networks import channels_first, channels_last, kernel_first
from refcomp.frontend.onnx.protos import STORAGE, dtype_of
from refcomp.frontend.onnx.readers import networks
from refcomp.frontend.onnx.scope import Scope
from refcomp.graph.products import Product, Window
from refcomp.ops.base import as_float, require, wide
from refcomp.ops.packed import Format
from refcomp.spec.dtypes import F32, I8, U8
from refcomp.spec.tensor import Tensor


def _value(scope: Scope, place: int, x: Tensor) -> Tensor:
    """The node's input at a place. If it holds codes, the numbers that they stand for."""
    format = scope.context.formats.get(scope.node.input[place])
    return ops.decode(x, format.name) if format else x


def _target(scope: Scope) -> Format | None:
    """The format of the node's output, if that must hold codes."""
    return scope.context.formats.get(scope.node.output[0])


def Cast(scope: Scope, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return CastLike(scope, x, x, saturate, round_mode) if _target(scope) else _value(scope, 0, x).astype(dtype_of(to))


def CastLike(scope: Scope, x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    x = _value(scope, 0, x)
    if format := _target(scope):
        return ops.encode(x, format.name, bool(saturate) and "float" in format.name, round_mode)
    return x.astype(like.dtype)


def BitCast(scope: Scope, x: Tensor, *, to: int) -> Tensor:
    return ops.bitcast(x, dtype_of(to))


def QuantizeLinear(
    scope: Scope,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    format, x, scale = _target(scope), _value(scope, 0, x), _value(scope, 1, scale)
    stated = U8 if format or not output_dtype else dtype_of(output_dtype)
    if zero is None:
        zero = ops.full(scale.shape, 0, stated)
    elif output_dtype:
        fits = zero.dtype is stated and scope.context.formats.get(scope.node.input[2]) == STORAGE.get(output_dtype)
        require(fits, "quantize.2", f"output_dtype is not that of the zero point {zero}")
    scale = scale.astype(dtype_of(precision)) if precision else as_float(scale)
    scale, zero = (networks.per_element(param, x, axis, block_size) for param in (scale, zero))
    if format is None:
        return ops.quantize(x, scale, zero)
    zero = ops.decode(zero, format.name)
    if zero.dtype.is_int:
        return ops.encode(ops.quantize(x, scale, zero), format.name)
    steps = wide(x.astype(scale.dtype) / scale)
    return ops.encode(steps + zero.astype(steps.dtype), format.name, bool(saturate))


def DequantizeLinear(
    scope: Scope,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x, scale = _value(scope, 0, x), _value(scope, 1, scale)
    zero = ops.full(() if block_size else scale.shape, 0, x.dtype) if zero is None else _value(scope, 2, zero)
    if block_size:  # a scale for each element would be far larger than packed weights
        y = ops.dequantize_blocks(x, wide(scale), zero, axis, block_size)
    else:
        y = ops.dequantize(x, *(networks.per_element(param, x, axis) for param in (wide(scale), zero)))
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


def _per_line(param: Tensor, x: Tensor, axis: int) -> Tensor:
    """`per_element`, but a batch of matrices may have its parameters in that shape already."""
    return param if param.ndim > 1 else networks.per_element(param, x, axis)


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
    steps = Window(*networks.window_of(x, networks.kernel_of(w, kernel_shape), **window), group)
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
    return _requantized(total, x_scale, networks.per_element(w_scale, total, 1), scale, zero)
