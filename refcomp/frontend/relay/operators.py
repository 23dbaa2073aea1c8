"""Each of Relay's operators in terms of refcomp's. A reader takes the operator's arguments and attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from refcomp import ops
from refcomp.frontend import layers
from refcomp.frontend.layers import Curve, Numbers, arranged, known, need
from refcomp.graph.matching import untransposed
from refcomp.graph.products import Product, Window
from refcomp.ops.base import Axes, Shape, axes_of, axis_of, wide
from refcomp.ops.linear import Pads
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.tensor import Tensor

Ints = Sequence[int]
_Tensors = tuple[Tensor, ...]
Value = Tensor | tuple["Value", ...]
_Operator = Callable[..., Tensor]


def _laid(x: Tensor, old: str, new: str) -> Tensor:
    need(sorted(old) == sorted(new) and len(new) == x.ndim, f"{x} cannot go from the layout {old} to {new}")
    return arranged(x, [old.index(axis) for axis in new])


def _along(axis: int, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """An operator for the last axis, applied to another."""
    order = sorted(range(x.ndim), key=lambda each: each == axis_of(axis, x.ndim))
    return arranged(change(arranged(x, order)), np.argsort(order).tolist())


def _each(values: int | Shape, rank: int) -> list[int]:
    return np.broadcast_to(np.array(values), rank).tolist()


def _window(
    rank: int, strides: int | Ints = 1, padding: int | Ints = 0, dilation: int | Ints = 1
) -> tuple[Ints, Pads, Ints]:
    """Padding is one width, one for each axis, or those before each axis and then those after."""
    ends = _each(padding, rank) * 2 if np.size(padding) <= rank else _each(padding, 2 * rank)
    return _each(strides, rank), list(zip(ends[:rank], ends[rank:], strict=True)), _each(dilation, rank)


def _values(x: Tensor) -> Numbers:
    """A scale or zero point, as one number if it is the same for every channel."""
    values = known(x).ravel().astype(np.float64 if x.dtype.is_float else np.int64)
    return values if np.any(values != values[0]) else values[0].item()


def _layer(product: Product, quantization: Sequence[Tensor], dtype: str | None) -> Tensor:
    if not quantization:
        return product.result(dtype)
    zero, weight_zero, _, _ = quantization  # the scales matter only to a later requantize
    need(zero.dtype.is_int and weight_zero.dtype.is_int, "the zero points, which come first, must be integers")
    return layers.accumulated(product, int(_values(zero)), _values(weight_zero)).astype(dtype or "int32")


def _conv(space: str, x: Tensor, weight: Tensor, *quantization: Tensor, groups: int = 1, **named: Any) -> Tensor:
    last, source = f"N{space}C", named.pop("data_layout", f"NC{space}")
    x, weight = _laid(x, source, last), _laid(weight, named.pop("kernel_layout", f"OI{space}"), f"{space}IO")
    kernel, target, dtype = weight.shape[:-2], named.pop("out_layout", source), named.pop("out_dtype", None)
    if 1 < groups == x.shape[-1] == weight.shape[-1]:  # depthwise, where I is the multiplier
        weight = layers.reshaped(_laid(weight, f"{space}IO", f"{space}OI"), (*kernel, 1, -1))
    stated = [*_each(named.pop("kernel_size", kernel), len(space)), named.pop("channels", weight.shape[-1])]
    need(stated == [*kernel, weight.shape[-1]], f"kernel_size or channels is not that of {weight}, in {space}IO")
    product = Product(x, weight, Window(*_window(len(space), **named), groups))
    return _laid(_layer(product, quantization, dtype), last, target)


def _dense(x: Tensor, weight: Tensor, *quantization: Tensor, units: int = 0, out_dtype: str | None = None) -> Tensor:
    need(weight.ndim == 2 and units in (0, weight.shape[0]), f"the weights {weight} are not a matrix of {units} units")
    return _layer(Product(x, arranged(weight, (1, 0))), quantization, out_dtype)


def _average(x: Tensor, *window: object) -> Tensor:
    return ops.average_pool(x, *window) if x.dtype.is_float else ops.integer_pool(x, *window, nearest=False)


def _pool(pool: _Operator, space: str, x: Tensor, pool_size: Ints, ceil_mode: bool = False, **named: Any) -> Tensor:
    last, source = f"N{space}C", named.pop("layout", f"NC{space}")
    target, counted = named.pop("out_layout", source), [True] if named.pop("count_include_pad", False) else []
    window = _each(pool_size, len(space)), *_window(len(space), **named), bool(ceil_mode), *counted
    return _laid(pool(_laid(x, source, last), *window), last, target)


def _adaptive(pool: _Operator, x: Tensor, output_size: int | Ints = (), layout: str = "NCHW", **named: Any) -> Tensor:
    space = _laid(x, layout, "NHWC").shape[1:3]
    kernel, rest = np.divmod(list(map(int, space)), _each(output_size or space, 2))
    need(not any(rest), f"the output size must divide {space}")
    return _pool(pool, "HW", x, kernel.tolist(), strides=kernel, layout=layout, **named)


def _batch_norm(
    x: Tensor, *tensors: Tensor, axis: int = 1, center: bool = True, scale: bool = True, **epsilon: float
) -> Value:
    gamma, beta, mean, variance = tensors
    statistics = mean, variance, gamma if scale else 1, beta if center else 0
    return _along(axis, x, lambda y: ops.normalize(y, *statistics, **epsilon)), mean, variance


def _reshape(x: Tensor, newshape: int | Ints, allowzero: bool = False) -> Tensor:
    """0 copies an extent, -1 is what is left, -2 copies the rest, -3 joins two, and -4 splits one into the next two."""
    old, new, codes = list(x.shape), [], iter(np.ravel(newshape).tolist())
    for code in codes:
        taken = len(old) if code == -2 else 2 if code == -3 else 1
        used, old = old[:taken], old[taken:]
        if code == -4:
            pair = next(codes, 0), next(codes, 0)
            new += [used[0] // max(pair) if n == -1 else n for n in pair]
        else:
            new += used if code == -2 or (code == 0 and not allowzero) else [used[0] * used[1] if code == -3 else code]
    return layers.reshaped(x, new)


def _reduce(operator: _Operator, x: Tensor, axis: Axes = None, keepdims: bool = False, exclude: bool = False) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return operator(x, [n for n in range(x.ndim) if n not in axes] if exclude and axis is not None else axes, keepdims)


def _strided_slice(
    x: Tensor, begin: Ints, end: Ints, strides: Ints = (), slice_mode: str = "end", axes: Ints = ()
) -> Tensor:
    ranges, steps = [slice(None)] * x.ndim, [*strides, *[1] * x.ndim]
    for axis, start, stop, step in zip(axes or range(x.ndim), begin, end, steps, strict=False):
        ranges[axis] = layers.span(start, stop) if slice_mode == "size" else slice(start, stop, step)
    return layers.sliced(x, ranges)


def _expand_dims(x: Tensor, axis: int, num_newaxis: int = 1) -> Tensor:
    at = axis_of(axis, x.ndim + 1)
    return layers.reshaped(x, (*x.shape[:at], *[1] * min(num_newaxis, MAX_RANK + 1), *x.shape[at:]))


def _requantize(x: Tensor, *quantization: Tensor, axis: int = -1, out_dtype: str = "int8", **named: str) -> Tensor:
    mode = {"UPWARD": "up", "TONEAREST": "away"}.get(named.pop("rounding", "UPWARD"), "")
    need(mode and named in ({}, {"compute_dtype": "int64"}), "it must round UPWARD or TONEAREST, and compute in int64")
    scale, zero, unit, start = map(_values, quantization)
    source, order = untransposed(x)
    if np.ndim(scale) + np.ndim(zero) == 0 and source is not x:
        axis = order.index(x.ndim - 1)  # any axis will do, and this one needs no transpose
    return _along(axis, x, lambda y: layers.requantized(y, scale / unit, zero, int(start), out_dtype, rounding=mode))


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, out_dtype: str = "int8", axis: int = -1) -> Tensor:
    return _along(axis, x, lambda y: layers.quantized(y, _values(scale), _values(zero), out_dtype))


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor, out_dtype: str = "float32", axis: int = -1) -> Tensor:
    return _along(axis, x, lambda y: layers.dequantized(y, _values(scale), _values(zero)).astype(out_dtype))


def _saturated(x: Tensor, like: Tensor) -> Tensor:
    return ops.clip(x, like.dtype.lowest, like.dtype.highest).astype(like.dtype)


def _qnn_add(sign: int, x: Tensor, y: Tensor, *scales: Tensor, lhs_axis: int = -1, rhs_axis: int = -1) -> Tensor:
    left = _requantize(x, *scales[:2], *scales[4:], axis=lhs_axis, out_dtype="int32")
    right = _requantize(y, *scales[2:], axis=rhs_axis, out_dtype="int32") - _values(scales[5])
    return _saturated(left + right if sign > 0 else left - right, x)


def _qnn_mul(x: Tensor, y: Tensor, *scales: Tensor, lhs_axis: int = -1, rhs_axis: int = -1) -> Tensor:
    need(all(np.ndim(_values(value)) == 0 for value in scales), "scales for each channel are not supported")
    total = layers.multiplied(x, _values(scales[1]), y, _values(scales[3]))
    scale = ops.constant(_values(scales[0]) * _values(scales[2]), "float32")
    return _requantize(total, scale, ops.constant(0), *scales[4:], out_dtype=x.dtype)


def _qnn_concatenate(parts: _Tensors, scales: _Tensors, zeros: _Tensors, *result: Tensor, axis: int = 0) -> Tensor:
    sides = zip(parts, scales, zeros, strict=True)
    return ops.concat([_requantize(*side, *result, out_dtype=side[0].dtype) for side in sides], axis)


def _qnn_pool(x: Tensor, *quantization: Tensor, **window: Any) -> Tensor:
    return _saturated(_pool(_average, "HW", _requantize(x, *quantization, out_dtype="int32"), **window), x)


def _qnn_table(curve: Curve, x: Tensor, *quantization: Tensor) -> Tensor:
    scale, zero, unit, start = map(_values, quantization)
    return layers.tabulated(lambda real: curve(real) / unit, x, float(scale), int(zero), int(start))


_SAME_NAMES = (
    "add subtract multiply divide floor_divide maximum minimum power negative exp log sqrt erf tanh sigmoid floor "
    "ceil sign where copy equal not_equal less less_equal greater greater_equal left_shift right_shift bitwise_and "
    "bitwise_or bitwise_xor bitwise_not"
)
_REDUCTIONS = {"sum": ops.reduce_sum, "mean": ops.reduce_mean, "max": ops.reduce_max, "min": ops.reduce_min}
_POOLS, _SPACES = {"max": ops.max_pool, "avg": _average}, {"1d": "W", "2d": "HW", "3d": "DHW"}
READERS: dict[str, Callable[..., Value]] = {
    **{name: ops.OPERATORS[name] for name in _SAME_NAMES.split()},
    **{name: partial(_reduce, operator) for name, operator in _REDUCTIONS.items()},
    **{f"nn.conv{rank}": partial(_conv, space) for rank, space in _SPACES.items()},
    **{f"nn.{a}_pool{b}": partial(_pool, pool, space) for a, pool in _POOLS.items() for b, space in _SPACES.items()},
    **{f"nn.adaptive_{a}_pool2d": partial(_adaptive, pool) for a, pool in _POOLS.items()},
    **{f"nn.global_{a}_pool2d": partial(_adaptive, pool, output_size=1) for a, pool in _POOLS.items()},
    "abs": ops.absolute,
    "round": ops.round_away,
    "rsqrt": lambda x: (1 / ops.sqrt(wide(x))).astype(x.dtype),
    "cast": lambda x, dtype: x.astype(dtype),
    "clip": lambda x, a_min, a_max: layers.clipped(x, a_min, a_max),
    "fixed_point_multiply": lambda x, multiplier, shift: ops.requantize(
        x, multiplier * 2.0 ** (shift - 31), 0, x.dtype, rounding="up"
    ),
    "argmax": partial(_reduce, lambda x, axes, keep: ops.arg_extreme(x, *axes, keepdims=keep).astype("int32")),
    "reshape": _reshape,
    "squeeze": lambda x, axis=None: ops.squeeze(x, axis),
    "expand_dims": _expand_dims,
    "transpose": lambda x, axes=None: arranged(x, axes_of(axes or range(x.ndim)[::-1], x.ndim)),
    "layout_transform": lambda x, src_layout, dst_layout: _laid(x, src_layout, dst_layout),
    "concatenate": lambda parts, axis=0: ops.concat(parts, axis),
    "strided_slice": _strided_slice,
    "nn.dense": _dense,
    "nn.bias_add": lambda x, bias, axis=1: _along(axis, x, lambda y: y + bias),
    "nn.batch_norm": _batch_norm,
    "nn.batch_flatten": lambda x: _reshape(x, (0, -1)),
    "nn.dropout": lambda x, rate=0.5: (x, ops.full(x.shape, 1, x.dtype)),
    "nn.pad": lambda x, pad_value=0, *, pad_width, pad_mode="constant": ops.pad(x, pad_width, pad_mode, pad_value),
    "nn.relu": ops.relu,
    "nn.leaky_relu": lambda x, alpha=0.25: ops.leaky_relu(x, alpha),
    "nn.prelu": lambda x, alpha, axis=1: _along(axis, x, lambda y: ops.leaky_relu(y, alpha)),
    "nn.softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "nn.log_softmax": lambda x, axis=-1: ops.log_softmax(x, axis),
    "qnn.conv2d": lambda x, weight, zero, *rest, **named: _conv("HW", x, weight, zero, *rest, **named),
    "qnn.dense": lambda x, weight, zero, *rest, **named: _dense(x, weight, zero, *rest, **named),
    "qnn.requantize": _requantize,
    "qnn.quantize": _quantize,
    "qnn.dequantize": _dequantize,
    "qnn.add": partial(_qnn_add, 1),
    "qnn.subtract": partial(_qnn_add, -1),
    "qnn.mul": _qnn_mul,
    "qnn.concatenate": _qnn_concatenate,
    "qnn.avg_pool2d": _qnn_pool,
    "qnn.sigmoid": partial(_qnn_table, layers.sigmoid),
    "qnn.tanh": partial(_qnn_table, layers.tanh),
}
