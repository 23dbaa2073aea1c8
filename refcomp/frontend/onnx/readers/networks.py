"""Readers of convolutions, pools, normalisations and losses. ONNX has channels first; refcomp, last.

The losses have readers since ONNX's function bodies would refuse a batch with no samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Required, TypedDict, Unpack

import numpy as np

from refcomp import ops
from refcomp.frontend.networks import along_axis, biased, channels_first, channels_last, kernel_first
from refcomp.frontend.onnx.context import Ints
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import Operator, Shape, axis_of, floats, put, require, wide
from refcomp.ops.linear import same_pads
from refcomp.spec.dtypes import BOOL, F16
from refcomp.spec.scalar import Dim, as_dim, largest, product
from refcomp.spec.tensor import Tensor


class Window(TypedDict, total=False):
    """The attributes that place a sliding window."""

    auto_pad: str
    pads: Ints
    strides: Ints
    dilations: Ints


class Pool(Window, total=False):
    kernel_shape: Required[Ints]
    ceil_mode: int


def window_of(
    x: Tensor, kernel: Shape, auto_pad: str = "NOTSET", pads: Ints = (), strides: Ints = (), dilations: Ints = ()
) -> tuple[Ints, Sequence[tuple[Dim, Dim]], Ints]:
    """The strides, pairs of pads and dilations that a node's attributes mean."""
    rank = len(kernel)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    require(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "window.4", f"no auto_pad is {auto_pad!r}")
    require(len(pads) == 2 * rank, "window.5", f"the pads {list(pads)} are not two for each of {rank} spatial axes")
    stated = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad == "NOTSET":
        return strides, stated, dilations
    found = same_pads(x.shape[2:], kernel, strides, dilations) if auto_pad != "VALID" else [(0, 0)] * rank
    found = [(after, before) for before, after in found] if auto_pad == "SAME_LOWER" else found
    require(not any(pads) or stated == found, "window.6", f"the pads {list(pads)} are not those of {auto_pad}")
    return strides, found, dilations


def kernel_of(weight: Tensor, stated: Ints | None) -> tuple[Dim, ...]:
    """The weights' spatial shape, which a node may state too."""
    kernel = tuple(weight.shape[2:])
    require(tuple(stated or kernel) == kernel, "conv.2", f"kernel_shape {stated} is not that of the weights {weight}")
    return kernel


def Conv(
    scope: Scope,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Unpack[Window],
) -> Tensor:
    require(x.dtype is weight.dtype, "dtype.4", f"conv cannot multiply {x.dtype} by {weight.dtype}")
    steps = window_of(x, kernel_of(weight, kernel_shape), **window)
    return biased(ops.conv(channels_last(x), kernel_first(weight), *steps, group, wide(x).dtype), bias, x.dtype)


def ConvTranspose(
    scope: Scope,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Unpack[Window],
) -> Tensor:
    space, kernel = x.shape[2:], kernel_of(weight, kernel_shape)
    auto_pad, extra = window.get("auto_pad"), output_padding or [0] * len(kernel)
    if same := auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        window["auto_pad"] = "VALID"
    strides, pads, dilations = window_of(x, kernel, **window)
    if output_shape or same:  # the pads crop what is not wanted. If too little is there, the end is filled
        wanted = output_shape[-len(space) :] if output_shape else [n * s for n, s in zip(space, strides, strict=True)]
        axes = zip(space, kernel, strides, dilations, extra, wanted, strict=True)
        totals = [s * (n - 1) + more + (size - 1) * d + 1 - out for n, size, s, d, more, out in axes]
        befores = [largest(total if auto_pad == "SAME_UPPER" else total + 1, 0) // 2 for total in totals]
        pads = [(before, total - before) for before, total in zip(befores, totals, strict=True)]
    pads = [(before, after - more) for (before, after), more in zip(pads, extra, strict=True)]
    y = ops.conv_transpose(channels_last(x), kernel_first(weight), strides, pads, dilations, group, wide(x).dtype)
    return biased(y, bias, x.dtype)


def Col2Im(scope: Scope, x: Tensor, image: Tensor, block: Tensor, **window: Unpack[Window]) -> Tensor:
    space, kernel = scope.numbers(image), scope.ints(block)
    strides, pads, dilations = window_of(x, kernel, **window)
    axes = zip(space, kernel, strides, pads, dilations, strict=True)
    places = [(n + sum(ends) - (size - 1) * dilation - 1) // stride + 1 for n, size, stride, ends, dilation in axes]
    channels = x.shape[1] // product(kernel)
    # The inverse of im2col: each column is one window's elements, and windows that overlap are added.
    patches = ops.transpose(ops.reshape(x, (x.shape[0], channels, product(kernel), x.shape[2])), (0, 3, 2, 1))
    patches = ops.reshape(patches, (x.shape[0], *places, *kernel, channels))
    patches = patches.astype("int32") if x.dtype is BOOL else patches
    return channels_first(ops.overlap_add(patches, space, strides, pads, dilations).astype(x.dtype))


def _pool(
    operator: Operator, x: Tensor, *more: float, kernel_shape: Ints, ceil_mode: int = 0, **window: Unpack[Window]
) -> Tensor:
    steps = window_of(x, kernel_shape, **window)
    return channels_first(operator(channels_last(x), kernel_shape, *steps, bool(ceil_mode), *more))


def AveragePool(scope: Scope, x: Tensor, count_include_pad: int = 0, **window: Unpack[Pool]) -> Tensor:
    return _pool(ops.average_pool, x, bool(count_include_pad), **window)


def LpPool(scope: Scope, x: Tensor, p: float = 2, **window: Unpack[Pool]) -> Tensor:
    return _pool(ops.norm_pool, x, p, **window)


def MaxPool(scope: Scope, x: Tensor, storage_order: int = 0, **window: Unpack[Pool]) -> tuple[Tensor, ...]:
    y, space = _pool(ops.max_pool, x, **window), x.shape[2:]
    if not scope.wants(1):
        return (y,)
    places = _pool(ops.max_pool_indices, x, **window)
    if storage_order:  # look up each element's column-major position by its row-major one
        positions = ops.transpose(ops.reshape(ops.arange(product(space)), space[::-1]))
        places = ops.gather(ops.reshape(positions, [-1]), places)
    planes = ops.reshape(ops.arange(product(x.shape[:2])), (*x.shape[:2], *[1] * len(space)))
    return y, places + planes * product(space)


def GlobalAveragePool(scope: Scope, x: Tensor) -> Tensor:
    return ops.reduce_mean(x, range(2, x.ndim), True)


def GlobalMaxPool(scope: Scope, x: Tensor) -> Tensor:
    return ops.reduce_max(x, range(2, x.ndim), True)


def GlobalLpPool(scope: Scope, x: Tensor, p: float = 2) -> Tensor:
    return ops.norm(x, range(2, x.ndim), True, p)


def LRN(scope: Scope, x: Tensor, **attributes: float) -> Tensor:
    return channels_first(ops.local_response_norm(channels_last(x), **attributes))


def LpNormalization(scope: Scope, x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    y = floats(x, "LpNormalization")
    if x.dtype is not F16:  # whose squares f32 holds. Scaling a row by a power of two keeps the bits of its result
        far = 2.0 ** (np.finfo(y.dtype.numpy).maxexp * 3 // 4)
        peak = ops.reduce_max(ops.absolute(y), axis, True)
        y = y * ops.where(peak > far**0.5, 1 / far, ops.where(peak < far**-0.5, far, ops.constant(1, y.dtype)))
    length = ops.norm(y, axis, True, p)
    return ops.where(ops.equal(length, 0), 0, y / length).astype(x.dtype)


def MeanVarianceNormalization(
    scope: Scope, x: Tensor, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = ops.moments(x, axes or None)
    return ((wide(x) - mean) / (ops.sqrt(variance) + epsilon)).astype(x.dtype)


def BatchNormalization(
    scope: Scope,
    x: Tensor,
    *params: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor | tuple[Tensor, ...]:
    scale, bias, *stored = (along_axis(param, min(1, x.ndim - 1), x) for param in params)
    is_modern = scope.opset >= 7 and (training_mode or not scope.wants(1))
    require(is_modern, "batch_norm.1", "this old form is not supported")
    if not training_mode:
        return ops.normalize(x, *stored, scale, bias, epsilon)
    current = ops.moments(x, put(range(x.ndim), 1))
    running = [
        (wide(old) * momentum + ops.reshape(new, old.shape).astype(wide(old).dtype) * (1 - momentum)).astype(old.dtype)
        for old, new in zip(params[2:], current, strict=True)
    ]
    return ops.normalize(x, *current, scale, bias, epsilon), *running


def InstanceNormalization(scope: Scope, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return ops.layer_norm(x, along_axis(scale, 1, x), along_axis(bias, 1, x), range(2, x.ndim), epsilon)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the precision that a node asks for, if that is more than its own and than f32."""
    return x.astype(stash) if (stash := dtype_of(stash_type)).bits > 32 else x


def GroupNormalization(
    scope: Scope, x: Tensor, *params: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    each = as_dim(x.shape[1] // num_groups)
    groups = ops.reshape(_stashed(x, stash_type), (x.shape[0], num_groups, each, product(x.shape[2:])))
    scale, bias = (ops.reshape(param, (num_groups, each if scope.opset >= 21 else 1, 1)) for param in params)
    return ops.reshape(ops.layer_norm(groups, scale, bias, (2, 3), epsilon).astype(x.dtype), x.shape)


def RMSNormalization(
    scope: Scope, x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = floats(_stashed(x, stash_type), "RMSNormalization")
    unit = y / ops.sqrt(ops.reduce_mean(y * y, range(axis_of(axis, x.ndim), x.ndim), True) + epsilon)
    dtype = max(unit.dtype, wide(scale).dtype, key=lambda each: each.bits)
    return (unit.astype(dtype) * scale.astype(dtype)).astype(scale.dtype)


def LayerNormalization(
    scope: Scope,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axes, stash = range(axis_of(axis, x.ndim), x.ndim), dtype_of(stash_type)
    precise = _stashed(x, stash_type)
    mean, variance = ops.moments(precise, axes)
    y = ops.layer_norm(precise, scale, 0 if bias is None else bias, axes, epsilon).astype(x.dtype)
    return y, mean.astype(stash), (1 / ops.sqrt(variance + epsilon)).astype(stash)


def per_element(param: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point that is per tensor, per axis or per block, shaped to broadcast with `x`."""
    if block_size:
        return ops.gather(param, ops.arange(x.shape[axis]) / block_size, axis)
    return ops.reshape(param, ()) if product(param.shape) == 1 else along_axis(param, axis, x)


class _Form(TypedDict, total=False):
    ignore_index: int
    reduction: str


def NegativeLogLikelihoodLoss(
    scope: Scope, x: Tensor, labels: Tensor, weights: Tensor | None = None, **form: Unpack[_Form]
) -> Tensor:
    ignore_index, reduction = form.get("ignore_index"), form.get("reduction", "mean")
    require(reduction in ("none", "sum", "mean"), "loss.1", f"there is no reduction {reduction!r}")
    require(x.ndim > 1 and labels.shape == put(x.shape, 1), "loss.2", f"{labels} is not one label for each row of {x}")
    y, labels = floats(x, "a loss"), labels.astype("int64")
    counted = ops.full(labels.shape, 1, "bool") if ignore_index is None else ops.not_equal(labels, ignore_index)
    labels = ops.where(counted, labels, 0)  # an ignored label need not be a class, and must not trap
    shares = counted.astype(y.dtype) if weights is None else ops.where(counted, ops.gather(wide(weights), labels), 0)
    chosen = ops.squeeze(ops.gather_elements(y, ops.expand_dims(labels, 1), 1), 1)
    losses = ops.where(counted, -chosen * shares, 0)
    if reduction != "none":
        losses = ops.reduce_sum(losses) / ops.reduce_sum(shares) if reduction == "mean" else ops.reduce_sum(losses)
    return losses.astype(x.dtype)


def SoftmaxCrossEntropyLoss(scope: Scope, x: Tensor, *inputs: Tensor, **form: Unpack[_Form]) -> tuple[Tensor, Tensor]:
    logs = ops.log_softmax(wide(x), 1)
    return NegativeLogLikelihoodLoss(scope, logs, *inputs, **form).astype(x.dtype), logs.astype(x.dtype)
