"""Each of TFLite's operators in terms of refcomp's. A reader takes a `Call` and then the operator's inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from refcomp import ops
from refcomp.frontend import layers
from refcomp.frontend.layers import Curve, Numbers, arranged, known, need
from refcomp.graph.products import Product, Window
from refcomp.ops.base import Operator, Shape, axis_of
from refcomp.ops.linear import Pads, same_pads
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

_ACTIVATIONS = {0: (None, None), 1: (0, None), 2: (-1, 1), 3: (0, 6)}
"""The bounds of NONE, RELU, RELU_N1_TO_1 and RELU6, by their codes in the schema."""


class Options(Protocol):
    """An operator's table of options. It has a method for each field, named as in the schema."""

    def __getattr__(self, field: str) -> Callable[..., int]: ...


class Value(NamedTuple):
    """A tensor. If it is quantised it stands for `scale * (tensor - zero)`, where both may vary along `axis`."""

    tensor: Tensor
    scale: np.ndarray | None = None
    zero: np.ndarray = np.array(0)
    axis: int = 0

    def whole(self) -> tuple[float, int]:
        """The one scale and zero point of an 8-bit tensor."""
        scale = self.scale.item() if self.scale is not None and self.scale.size == 1 else 0
        fits = self.tensor.dtype.bits == 8 and scale > 0
        need(fits, f"{self.tensor} is not supported here: it must have 8 bits and one positive scale")
        return scale, int(self.zero)

    def real(self) -> Tensor:
        """The tensor in float32."""
        if self.scale is None:
            need(self.tensor.dtype.is_float, f"{self.tensor} has no scale")
            return self.tensor.astype("float32")
        shape = (-1, *[1] * (self.tensor.ndim - 1 - self.axis)) if self.scale.ndim else ()
        return layers.dequantized(self.tensor, self.scale.reshape(shape), self.zero.reshape(shape))


class Call(NamedTuple):
    """An operator's first result as the file declares it, and its table of options."""

    out: Value
    options: Options

    def limits(self, activation: int | None = None) -> list[int | None]:
        """The bounds that an activation, by default the fused one, puts on the result."""
        activation = self.options.FusedActivationFunction() if activation is None else activation
        need(activation in _ACTIVATIONS, f"the fused activation {activation} is not supported")
        if self.out.scale is None:
            return list(_ACTIVATIONS[activation])
        scale, zero = self.out.whole()
        # LiteRT divides in float32, and rounds ties away from zero.
        steps = [n if n is None else float(np.float32(n) / np.float32(scale)) for n in _ACTIVATIONS[activation]]
        return [n if n is None else zero + int(np.clip(n + np.copysign(0.5, n), -256, 256)) for n in steps]

    def finish(
        self, total: Tensor, scale: Numbers, zero: int = 0, activation: int | None = None, rounding: str = "twice"
    ) -> Tensor:
        """`scale * (total - zero)` on the result's scale, and activated."""
        (unit, start), dtype = self.out.whole(), self.out.tensor.dtype
        return layers.requantized(total, scale / unit, zero, start, dtype, *self.limits(activation), rounding=rounding)

    def window(self, x: Value, kernel: Shape, dilations: Sequence[int] = (1, 1)) -> tuple[Sequence[int], Pads]:
        """Strides and pads."""
        strides = self.options.StrideH(), self.options.StrideW()
        valid = self.options.Padding()
        return strides, None if valid else same_pads(x.tensor.shape[1:-1], kernel, strides, dilations)


def _layer(
    call: Call, x: Value, weight: Value, order: Sequence[int], bias: Value | None, window: Window | None = None
) -> Tensor:
    """A convolution or a dense layer. `order` puts the output channels of its weights last."""
    if x.scale is None:
        need(x.tensor.dtype.is_float, f"{x.tensor} has no scale")
        y = Product(x.tensor, arranged(weight.real(), order), window).result()
        return ops.clip(y + bias.tensor if bias else y, *call.limits())
    scale, zero = x.whole()
    if weight.scale is None:
        raise InvalidProgram(f"the weights {weight.tensor} have no scale")
    need(weight.scale.size == 1 or weight.axis == order[-1], "the weights' scales must be by output channel")
    total = layers.accumulated(Product(x.tensor, arranged(weight.tensor, order), window), zero, weight.zero)
    rounding = "twice" if window else "float"  # as LiteRT's reference kernels for each do
    return call.finish(total + bias.tensor if bias else total, scale * weight.scale, rounding=rounding)


def _conv(order: Sequence[int], call: Call, x: Value, weight: Value, bias: Value | None = None) -> Tensor:
    dilations = call.options.DilationHFactor(), call.options.DilationWFactor()
    groups = int(x.tensor.shape[-1] // weight.tensor.shape[order[-2]])
    window = Window(*call.window(x, weight.tensor.shape[1:3], dilations), dilations, groups)
    return _layer(call, x, weight, order, bias, window)


def _dense(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Tensor:
    need(not call.options.WeightsFormat(), "shuffled weights are not supported")
    rows = x._replace(tensor=ops.reshape(x.tensor, (-1, weight.tensor.shape[-1])))
    y = _layer(call, rows, weight, (1, 0), bias)
    return ops.reshape(y, (*x.tensor.shape[:-1], y.shape[-1])) if call.options.KeepNumDims() else y


def _pool(floating: Operator, integer: Operator, call: Call, x: Value) -> Tensor:
    kernel = call.options.FilterHeight(), call.options.FilterWidth()
    y = (floating if x.scale is None else integer)(x.tensor, kernel, *call.window(x, kernel))
    return layers.clipped(y, *call.limits())


def _binary(operator: Operator, call: Call, x: Value, y: Value) -> Tensor:
    if x.scale is None:
        return ops.clip(operator(x.tensor, y.tensor), *call.limits())
    need(operator is not ops.divide, "it is supported only on floats")
    scales, zeros = zip(x.whole(), y.whole(), call.out.whole(), strict=True)
    if operator is not ops.multiply:
        return ops.quantized_add(x.tensor, y.tensor, scales, zeros, *call.limits(), operator is ops.subtract)
    return call.finish(layers.multiplied(x.tensor, zeros[0], y.tensor, zeros[1]), scales[0] * scales[1])


def _relu(activation: int, call: Call, x: Value) -> Tensor:
    if x.scale is None:
        return ops.clip(x.tensor, *call.limits(activation))
    return call.finish(x.tensor, *x.whole(), activation)


def _leaky_relu(call: Call, x: Value) -> Tensor:
    if x.scale is None:
        return ops.leaky_relu(x.tensor, call.options.Alpha())
    scale, zero = x.whole()
    need(call.options.Alpha() >= 0, "a negative alpha is supported only on floats")
    sides = (call.finish(x.tensor, scale * slope, zero, 0) for slope in (call.options.Alpha(), 1))
    return ops.where(x.tensor < zero, *sides)


def _unary(operator: Callable[[Tensor], Tensor], curve: Curve | None, call: Call, x: Value) -> Tensor:
    """An `operator` on floats, and a table of its `curve` on 8 bits."""
    if x.scale is None:
        return operator(x.tensor)
    if curve is None:
        raise InvalidProgram("it is supported only on floats")
    unit, zero = call.out.whole()
    return layers.tabulated(lambda real: curve(real) * (1 / np.float32(unit)), x.tensor, *x.whole(), zero)


def _softmax(call: Call, x: Value) -> Tensor:
    beta = call.options.Beta()
    if x.scale is None:
        return ops.softmax(x.tensor if beta == 1 else x.tensor * beta)
    fits = np.allclose(call.out.whole(), (1 / 256, x.tensor.dtype.lowest), 1e-3)
    need(fits, "its result must be in 256ths, counted from the lowest value")
    return ops.quantized_softmax(x.tensor, beta * x.whole()[0])


def _quantize(call: Call, x: Value) -> Tensor:
    if x.scale is None:
        return layers.quantized(x.tensor, *call.out.whole(), call.out.tensor.dtype)
    return call.finish(x.tensor, *x.whole(), 0)


def _reduce(operator: Operator, call: Call, x: Value, axes: Value) -> Tensor:
    gone = sorted({axis_of(axis, x.tensor.ndim) for axis in _numbers(axes)})
    keep = bool(call.options.KeepDims())
    if x.scale is None or operator in (ops.reduce_max, ops.reduce_min):
        return operator(*_unscaled(call, x), gone, keep)
    (scale, zero), (unit, start) = x.whole(), call.out.whole()
    if operator is ops.reduce_mean:
        return ops.quantized_mean(x.tensor, gone, keep, scale / unit, (zero, start))
    return call.finish(ops.reduce_sum(x.tensor.astype("int32") - zero, gone, keep), scale, activation=0)


def _unscaled(call: Call, *values: Value) -> list[Tensor]:
    alike = all(x.scale is None or x.whole() == call.out.whole() for x in values)
    need(alike, "its inputs and its result must have one scale and zero point")
    return [x.tensor for x in values]


def _join(stacked: bool, call: Call, *parts: Value) -> Tensor:
    need(stacked or not call.options.FusedActivationFunction(), "a fused activation is not supported")
    axis = call.options.Axis()
    return ops.concat([ops.expand_dims(x, axis) if stacked else x for x in _unscaled(call, *parts)], axis)


def _numbers(x: Value) -> list[int]:
    return known(x.tensor).ravel().tolist()


def _pad(call: Call, x: Value, widths: Value, value: Value | None = None) -> Tensor:
    return ops.pad(x.tensor, known(widths.tensor).tolist(), value=value.tensor if value else int(call.out.zero))


def _slice(call: Call, x: Value, starts: Value, sizes: Value) -> Tensor:
    return layers.sliced(x.tensor, [layers.span(*pair) for pair in zip(_numbers(starts), _numbers(sizes), strict=True)])


def _strided_slice(call: Call, x: Value, *bounds: Value) -> Tensor:
    masks, ranges = call.options, []
    plain = not (masks.EllipsisMask() or masks.NewAxisMask() or masks.Offset())
    need(plain, "ellipses, new axes and ends that are offsets are not supported")
    for axis, (start, end, step) in enumerate(zip(*map(_numbers, bounds), strict=True)):
        # Bit `axis` of a mask says that the begin or the end is left open, or that one index is taken.
        first = None if masks.BeginMask() >> axis & 1 else start
        whole = slice(first, None if masks.EndMask() >> axis & 1 else end, step)
        ranges.append(slice(first, (first or 0) + 1 or None) if masks.ShrinkAxisMask() >> axis & 1 else whole)
    gone = [axis for axis in range(len(ranges)) if masks.ShrinkAxisMask() >> axis & 1]
    return ops.squeeze(layers.sliced(x.tensor, ranges), gone)


def _split(call: Call, axis: Value, x: Value) -> list[Tensor]:
    (along,), count = _numbers(axis), call.options.NumSplits()
    need(0 < count <= x.tensor.shape[along], f"{x.tensor} cannot be cut in {count}")
    return ops.split(x.tensor, along, [x.tensor.shape[along] // count] * count)


def _arg_extreme(largest: bool, call: Call, x: Value, axis: Value) -> Tensor:
    return ops.arg_extreme(x.tensor, *_numbers(axis), largest=largest).astype(call.out.tensor.dtype)


def _reshape(call: Call, x: Value, shape: Value | None = None) -> Tensor:
    """To its second input, or else to its option. A shape that the model works out is taken as the file stores it."""
    if shape and shape.tensor.ndim == 1:
        return layers.reshaped(x.tensor, _numbers(shape) if shape.tensor.constant else call.out.tensor.shape)
    extents = [call.options.NewShape(at) for at in range(call.options.NewShapeLength())]
    return layers.reshaped(x.tensor, () if extents == [0] else extents)  # an old way to write a scalar's shape


def _squeeze(call: Call, x: Value) -> Tensor:
    axes = {axis_of(call.options.SqueezeDims(at), x.tensor.ndim) for at in range(call.options.SqueezeDimsLength())}
    return layers.reshaped(x.tensor, ops.squeeze(x.tensor, sorted(axes) or None).shape)


_FLOAT_ONLY = {"ABS": ops.absolute, "EXP": ops.exp, "LOG": ops.log, "NEG": ops.negative, "SQRT": ops.sqrt}
_FLOAT_ONLY |= {"RSQRT": lambda x: 1 / ops.sqrt(x), "SQUARE": lambda x: x * x, "LOG_SOFTMAX": ops.log_softmax}
_FLOAT_ONLY |= {"HARD_SWISH": lambda x: x * (ops.clip(x + 3, 0, 6) / 6)}
_BINARY = {"ADD": ops.add, "SUB": ops.subtract, "MUL": ops.multiply, "DIV": ops.divide}
_REDUCERS = {"MEAN": ops.reduce_mean, "SUM": ops.reduce_sum, "REDUCE_MAX": ops.reduce_max, "REDUCE_MIN": ops.reduce_min}
READERS: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    **{name: partial(_unary, operator, None) for name, operator in _FLOAT_ONLY.items()},
    **{name: partial(_binary, operator) for name, operator in _BINARY.items()},
    **{name: partial(_reduce, operator) for name, operator in _REDUCERS.items()},
    **{name: partial(_relu, code) for code, name in enumerate(("RELU", "RELU_N1_TO_1", "RELU6"), 1)},
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    "CONV_2D": partial(_conv, (1, 2, 3, 0)),
    "DEPTHWISE_CONV_2D": partial(_conv, (1, 2, 0, 3)),
    "FULLY_CONNECTED": _dense,
    "AVERAGE_POOL_2D": partial(_pool, ops.average_pool, ops.integer_pool),
    "MAX_POOL_2D": partial(_pool, ops.max_pool, ops.max_pool),
    "SOFTMAX": _softmax,
    "LOGISTIC": partial(_unary, ops.sigmoid, layers.sigmoid),
    "TANH": partial(_unary, ops.tanh, layers.tanh),
    "LEAKY_RELU": _leaky_relu,
    "QUANTIZE": _quantize,
    "DEQUANTIZE": lambda call, x: x.real(),
    "CAST": lambda call, x: x.tensor.astype(call.out.tensor.dtype),
    "MAXIMUM": lambda call, *pair: ops.maximum(*_unscaled(call, *pair)),
    "MINIMUM": lambda call, *pair: ops.minimum(*_unscaled(call, *pair)),
    "ARG_MAX": partial(_arg_extreme, True),
    "ARG_MIN": partial(_arg_extreme, False),
    "CONCATENATION": partial(_join, False),
    "PACK": partial(_join, True),
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda call, x, axis: layers.reshaped(x.tensor, ops.expand_dims(x.tensor, _numbers(axis)).shape),
    "SHAPE": lambda call, x: ops.constant(x.tensor.shape, call.out.tensor.dtype),
    "TRANSPOSE": lambda call, x, order: arranged(x.tensor, _numbers(order)),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "SPLIT": _split,
}
