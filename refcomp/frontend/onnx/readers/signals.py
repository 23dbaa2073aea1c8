"""Readers of the operators that resample images, and of those that run along a signal."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refcomp.frontend.onnx.readers.networks import channels_first, channels_last, kernel_of, window_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.spec import ops
from refcomp.spec.ops.base import as_float, axes_of, put, require, wide
from refcomp.spec.scalar import Dim, as_dim, product, surely
from refcomp.spec.tensor import Tensor

_ROUNDINGS = {
    "round_prefer_floor": lambda at: ops.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: ops.floor(at + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def _padded(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return inputs + (None,) * (count - len(inputs))


def _scaled(extent: Dim, scale: float) -> Dim:
    """An extent times a float32, rounded down. It stays symbolic if the product is exact."""
    above, below = scale.as_integer_ratio()
    return as_dim(extent * above // below) if below <= 1024 else int(np.float32(scale) * np.float32(int(extent)))


def _sources(transform: str, n: Dim, size: Dim, scale: Any, region: Any) -> Tensor:
    """Where each element of a resized axis lies in the original, in float32. `region` is a start and an end."""
    at, last = ops.arange(size, dtype="float32"), ops.full((), size - 1)
    scale = ops.full((), size) / n if scale is None else ops.full((), scale)
    centred = (at + 0.5) / scale - 0.5
    match transform:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return (1 - size / (scale * n)) * n / 2 + centred
        case "pytorch_half_pixel":
            return ops.where(last > 0, centred, 0)
        case "align_corners":
            return ops.where(last > 0, at * (n - 1) / last, 0)
        case "tf_crop_and_resize":
            start, end = region
            return ops.where(
                last > 0, start * (n - 1) + at * (end - start) * (n - 1) / last, (start + end) / 2 * (n - 1)
            )
    require(transform in ("asymmetric", "tf_half_pixel_for_nn"), "resize.1", f"there is no transform {transform!r}")
    return (at if transform == "asymmetric" else at + 0.5) / scale


def _targets(extents: list[Dim], scales: Any, sizes: Any, policy: str) -> list[tuple[Dim, float | None]]:
    """Each axis's new size, and its scale if that is not the ratio of the sizes."""
    fits = bool(scales) != bool(sizes) and len(scales or sizes) == len(extents) and all(s > 0 for s in scales or ())
    require(fits, "resize.2", f"it needs either a positive scale or a size for each of {len(extents)} axes")
    if scales:
        return [(_scaled(n, scale), scale) for n, scale in zip(extents, scales, strict=True)]
    if policy == "stretch":
        return [(size, None) for size in sizes]
    pick = {"not_larger": min, "not_smaller": max}[policy]
    scale = pick(int(size) / int(n) for size, n in zip(sizes, extents, strict=True))
    return [(math.floor(scale * int(n) + 0.5), scale) for n in extents]


def Resize(
    scope: Scope,
    x: Tensor,
    *inputs: Any,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    old, chosen = scope.opset < 11, axes_of(axes, x.ndim)
    roi, scales, sizes = _padded((None, *inputs) if old else inputs, 3)
    transform, extents = "asymmetric" if old else coordinate_transformation_mode, [x.shape[axis] for axis in chosen]
    crops = transform == "tf_crop_and_resize"
    ends = ops.split(roi.astype("float32"), 0, [1] * 2 * len(chosen)) if crops else ()
    y, inside = x if mode == "nearest" else as_float(x), []
    targets = _targets(extents, scope.numbers(scales), scope.numbers(sizes), keep_aspect_ratio_policy)
    for place, (axis, n, (size, scale)) in enumerate(zip(chosen, extents, targets, strict=True)):
        if not crops and (scale == 1 or (scale is None and surely(size == n))):
            continue
        sources = _sources(transform, n, size, scale, ends[place :: len(chosen)])
        if mode == "nearest":
            rounding = ("ceil" if scale and scale < 1 else "floor") if old else nearest_mode
            y = ops.gather(y, ops.clip(_ROUNDINGS[rounding](sources).astype("int64"), 0, n - 1), axis)
        else:
            stretch = max(1 / scale if scale else int(n) / max(int(size), 1), 1) if antialias else 1
            y = ops.interpolate(y, sources, axis, mode, cubic_coeff_a, stretch, bool(exclude_outside))
        if crops:
            inside.append(ops.reshape((sources >= 0) & (sources <= n - 1), put([1] * x.ndim, axis, size)))
    for mask in inside:
        y = ops.where(mask, y, ops.constant(extrapolation_value).astype(y.dtype))
    return (ops.rint(y) if y.dtype.is_float and not x.dtype.is_float else y).astype(x.dtype)


def Upsample(scope: Scope, x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    return Resize(scope, x, scales, mode=mode.replace("bilinear", "linear"))


def GridSample(
    scope: Scope, x: Tensor, grid: Tensor, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    grid = ops.flip(wide(grid), -1) + 1
    space = ops.extents(x.shape[2:]).astype(grid.dtype)
    places = grid / 2 * (space - 1) if align_corners else (grid * space - 1) / 2
    names = {"border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    y = ops.sample(channels_last(x), places, mode.removeprefix("bi"), names.get(padding_mode, padding_mode))
    return channels_first(y)


def RoiAlign(
    scope: Scope,
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    centred = scope.opset >= 16 and {"half_pixel": True, "output_half_pixel": False}[coordinate_transformation_mode]
    bins = output_height, output_width
    ends, starts = ops.split(ops.flip(wide(regions), 1) * spatial_scale - 0.5 * centred, 1, [2, 2])
    lengths = ends - starts if centred else ops.maximum(ends - starts, 1)
    pixels = ops.ceil(lengths / ops.constant(bins, lengths.dtype)).astype("int64")
    samples = sampling_ratio or scope.extent(ops.maximum(ops.reduce_max(pixels), 1))
    y = ops.roi_align(channels_last(x), images, starts, lengths, bins, samples, sampling_ratio > 0, mode)
    return channels_first(y)


def DeformConv(
    scope: Scope,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Any = None,
    mask: Any = None,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Any = None,
    **window: Any,
) -> Tensor:
    (batch, channels, *space), kernel, shape = x.shape, kernel_of(weight, kernel_shape), offsets.shape[2:]
    rank, images, taps, points = len(kernel), batch * offset_group, product(kernel), product(shape)
    grid = []
    for axis, (stride, (before, _), dilation) in enumerate(zip(*window_of(x, kernel, **window), strict=True)):
        within = ops.reshape(ops.arange(kernel[axis], 0, dilation), put([1] * 2 * rank, axis, -1))
        corner = ops.reshape(ops.arange(shape[axis], -before, stride), put([1] * rank, axis, -1))
        grid.append(ops.reshape(ops.expand(within + corner, (*kernel, *shape)), (taps, points, 1)))
    shifts = ops.moveaxis(ops.reshape(wide(offsets), (images, taps, rank, points)), 2, -1)
    planes = channels_last(ops.reshape(wide(x), (images, channels // offset_group, *space)))
    found = channels_first(ops.sample(planes, shifts + ops.concat(grid, -1).astype(shifts.dtype)))
    found = found if mask is None else found * ops.reshape(wide(mask), (images, 1, taps, points))
    depth = weight.shape[1] * taps
    y = ops.reshape(wide(weight), (group, -1, depth)) @ ops.reshape(found, (batch, group, depth, points))
    y = ops.reshape(y, (batch, weight.shape[0], *shape))
    return (y if bias is None else y + ops.expand_dims(wide(bias), range(1, rank + 1))).astype(x.dtype)


def DFT(scope: Scope, x: Tensor, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0) -> Tensor:
    require(onesided or not inverse, "dft.1", "the inverse of a two-sided spectrum is not supported")
    axis = (-2 if scope.opset >= 20 else 1) if axis is None else int(scope.number(axis))
    natural = 2 * (x.shape[axis] - 1) if inverse else x.shape[axis]
    return ops.fourier(x, axis, natural if length is None else scope.number(length), bool(inverse), bool(onesided))


def STFT(scope: Scope, x: Tensor, step: Tensor, window: Any = None, length: Any = None, onesided: int = 1) -> Tensor:
    x = ops.expand_dims(x, -1) if x.ndim == 2 else x
    size = scope.number(length) if length is not None else x.shape[1] if window is None else window.shape[0]
    hop = int(scope.number(step))
    starts = ops.arange((x.shape[1] - size) // hop + 1, 0, hop)
    frames = ops.gather(x, ops.expand_dims(starts, 1) + ops.arange(size), 1)
    frames = frames if window is None else frames * ops.expand_dims(window, 1)
    return ops.fourier(frames, 2, size, False, bool(onesided))


_PARAMETERS = {"leakyrelu": [0.01], "thresholdedrelu": [1.0], "elu": [1.0], "hardsigmoid": [0.2, 0.5]}
_PARAMETERS |= {"affine": [1.0, 0.0], "scaledtanh": [1.0, 1.0]}
"""The default alpha and beta of the activations that take any."""


def _recurrent(
    kind: str,
    usual: list[str],
    inputs: tuple[Any, ...],
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    clip: float | None = None,
    activations: Any = None,
    activation_alpha: Any = (),
    activation_beta: Any = (),
) -> tuple[Tensor, ...]:
    x, w, r, bias, lengths, h, c, peepholes = _padded(inputs, 8)
    x, h, c = (ops.moveaxis(part, 0, 1) if layout and part is not None else part for part in (x, h, c))
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    require(r.shape[-1] == (hidden_size or r.shape[-1]), "recurrent.3", f"hidden_size is not that of the weights {r}")
    given = iter(activation_alpha), iter(activation_beta)
    names = [name.lower() for name in activations or usual * len(ways)]
    functions = [(name, *map(next, given, _PARAMETERS.get(name, ()))) for name in names]
    bias = ops.full((len(ways), 2 * w.shape[1]), 0, x.dtype) if bias is None else bias
    zeros = ops.full((len(ways), x.shape[1], r.shape[2]), 0, x.dtype)
    states = [zeros if state is None else state for state in ((h, c) if "lstm" in kind else (h,))]
    weights = [w, ops.take_range(bias, 1, 0, w.shape[1]), r, ops.take_range(bias, 1, w.shape[1], w.shape[1])]
    weights += [] if peepholes is None else ops.split(peepholes, 1, [r.shape[2]] * 3)
    results = []
    for way, reverse in enumerate(ways):
        own = ([ops.squeeze(ops.take_range(part, 0, way, 1), 0) for part in parts] for parts in (weights, states))
        results.append(
            ops.recurrent(kind, x, *own, functions[way * len(usual) :][: len(usual)], lengths, clip, reverse)
        )
    stacked = (ops.concat([ops.expand_dims(y, -3) for y in parts], -3) for parts in zip(*results, strict=True))
    return tuple(ops.moveaxis(y, -2, 0) if layout else y for y in stacked)


def RNN(scope: Scope, *inputs: Any, **attributes: Any) -> Any:
    return _recurrent("rnn", ["tanh"], inputs, **attributes)


def GRU(scope: Scope, *inputs: Any, linear_before_reset: int = 0, **attributes: Any) -> Any:
    return _recurrent("gru_reset_after" if linear_before_reset else "gru", ["sigmoid", "tanh"], inputs, **attributes)


def LSTM(scope: Scope, *inputs: Any, input_forget: int = 0, **attributes: Any) -> Any:
    return _recurrent("lstm_coupled" if input_forget else "lstm", ["sigmoid", "tanh", "tanh"], inputs, **attributes)
