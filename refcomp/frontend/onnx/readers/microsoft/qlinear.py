"""Readers of the operators on quantised integers that onnxruntime adds to ONNX's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Unpack

from refcomp import ops
from refcomp.frontend import networks as layouts
from refcomp.frontend.onnx.context import Ints, Reader
from refcomp.frontend.onnx.readers import networks, quantized
from refcomp.frontend.onnx.readers.microsoft.fused import Convolution, plus
from refcomp.frontend.onnx.readers.signals import Recurrence
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import axis_of, wide
from refcomp.spec.dtypes import F32, DType
from refcomp.spec.tensor import Tensor


def QuantizeLinear(scope: Scope, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantized.QuantizeLinear(scope, x, scale, zero, axis)


def DequantizeLinear(scope: Scope, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantized.DequantizeLinear(scope, x, scale, zero, axis)


def _scalars(scale: Tensor, zero: Tensor | None, dtype: DType) -> tuple[Tensor, Tensor]:
    return ops.reshape(scale, ()), ops.constant(0, dtype) if zero is None else ops.reshape(zero, ())


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return ops.dequantize(x, *_scalars(scale, zero, x.dtype))


def _coded(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return ops.quantize(y, *_scalars(scale, zero, like.dtype))


def _binary(operator: Callable[[Tensor, Tensor], Tensor]) -> Reader:
    def reader(
        scope: Scope,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _coded(operator(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a)

    return reader


QLinearAdd, QLinearMul = _binary(ops.add), _binary(ops.multiply)


def _between(change: Callable[[Tensor], Tensor], x: Tensor, params: Sequence[Tensor], last: int = 0) -> Tensor:
    """`change` of the numbers that `x` stands for, quantised. `params` are the scale and zero point of each.

    If the channels of `x` come `last`, so do the result's, though `change` has them first.
    """
    x_scale, x_zero, scale, *rest = params
    (zero,), real = rest or [None], _real(x, x_scale, x_zero)  # type: ignore[list-item]
    y = layouts.channels_last(change(layouts.channels_first(real))) if last else change(real)
    return _coded(y, scale, zero, x)


def QLinearSigmoid(scope: Scope, x: Tensor, *params: Tensor) -> Tensor:
    return _between(ops.sigmoid, x, params)


def QLinearLeakyRelu(scope: Scope, x: Tensor, *params: Tensor, alpha: float = 0.01) -> Tensor:
    return _between(lambda real: ops.leaky_relu(real, alpha), x, params)


def QLinearSoftmax(scope: Scope, x: Tensor, *params: Tensor, opset: int, axis: int = -1) -> Tensor:
    first = axis_of(axis, x.ndim)
    return _between(lambda real: ops.softmax(real, first if opset >= 13 else range(first, x.ndim)), x, params)


def QLinearReduceMean(scope: Scope, x: Tensor, *params: Tensor, axes: Ints, keepdims: int) -> Tensor:
    return _between(lambda real: ops.reduce_mean(real, axes or None, bool(keepdims)), x, params)


def QLinearGlobalAveragePool(scope: Scope, x: Tensor, *params: Tensor, channels_last: int = 0) -> Tensor:
    return _between(lambda real: scope.standard("GlobalAveragePool", real)[0], x, params, channels_last)


def QLinearAveragePool(
    scope: Scope,
    x: Tensor,
    *params: Tensor,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Unpack[networks.Pool],
) -> Tensor:
    def pool(real: Tensor) -> Tensor:
        return scope.standard("AveragePool", real, count_include_pad=count_include_pad, **window)[0]

    return _between(pool, x, params, channels_last)


def NhwcMaxPool(scope: Scope, x: Tensor, **window: Unpack[networks.Pool]) -> Tensor:
    return layouts.channels_last(scope.standard("MaxPool", layouts.channels_first(x), **window)[0])


def QLinearConcat(scope: Scope, scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return ops.concat([_coded(_real(*part), scale, zero, zero) for part in parts], axis)


def QLinearWhere(scope: Scope, condition: Tensor, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    return _coded(ops.where(condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)), scale, zero, x)


def QLinearConv(
    scope: Scope, x: Tensor, *inputs: Tensor, channels_last: int = 0, **window: Unpack[Convolution]
) -> Tensor:
    (y,) = scope.standard("QLinearConv", layouts.channels_first(x) if channels_last else x, *inputs, **window)
    return layouts.channels_last(y) if channels_last else y


def QGemm(
    scope: Scope,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = (ops.transpose(x) if trans else x for x, trans in ((a, transA), (b, transB)))
    (total,) = scope.standard("MatMulInteger", left, right, a_zero, b_zero)
    total, factor = (total if bias is None else total + bias).astype(F32), a_scale * alpha * b_scale
    return total * factor if scale is None else _coded(total * (factor / scale), ops.constant(1, F32), zero, a)


def MatMulIntegerToFloat(
    scope: Scope,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    (total,) = scope.standard("MatMulInteger", a, b, a_zero, b_zero)
    return plus(total.astype(F32) * (wide(a_scale) * wide(b_scale)), bias).astype(a_scale.dtype)


def DynamicQuantizeMatMul(
    scope: Scope, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = scope.standard("DynamicQuantizeLinear", a, outputs=3)
    return MatMulIntegerToFloat(scope, codes, b, scale, b_scale, zero, b_zero, bias)


def DynamicQuantizeLSTM(
    scope: Scope, x: Tensor, w: Tensor, r: Tensor, *inputs: Tensor, input_forget: int = 0, **form: Unpack[Recurrence]
) -> tuple[Tensor, ...]:
    """The weights are dequantised. onnxruntime also rounds `x` and each state to 8 bits, which this does not."""
    bias, lengths, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = inputs

    def weights(codes: Tensor, *params: Tensor) -> Tensor:
        by_column = (ops.reshape(param, (codes.shape[0], 1, -1)) for param in params)
        return ops.transpose(ops.dequantize(codes, *by_column), (0, 2, 1))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return scope.standard("LSTM", x, w, r, bias, lengths, h, c, peepholes, outputs=3, input_forget=input_forget, **form)
