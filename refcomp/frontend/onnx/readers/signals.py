"""Readers of the operators that resample images, and of those that run along a signal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import TypedDict, Unpack

from refcomp import ops
from refcomp.frontend.networks import as_positions, channels_first, channels_last, grid_sampled
from refcomp.frontend.onnx.context import Ints
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.readers.networks import Window, kernel_of, window_of
from refcomp.frontend.onnx.readers.selection import checked_lengths
from refcomp.frontend.onnx.scope import Scope, is_fixed
from refcomp.ops.base import Shape, as_float, axes_of, put, require, wide
from refcomp.spec.dtypes import F32, F64, INDEX
from refcomp.spec.scalar import Dim, as_dim, greatest_of, product, surely
from refcomp.spec.tensor import Tensor

_TIE = 1e-6
"""A position in f32 that is so near the middle between two elements counts as there."""
_NEAR_START = 1 << 16
"""Up to this position, f32 holds it to a hundredth of an element."""
_WIDTH_STEPS = 1 << 20
"""The width of a filter whose scale is a tensor becomes a size, in so many steps to a pixel."""


Ratio = tuple[Tensor, Tensor]
"""A scale as the new length of a stretch and the old, in f64."""


def _scaled(scope: Scope, extent: Dim, scale: float) -> Dim:
    """An extent times a float32, rounded down. Unless the scale has few bits, the product is rounded first."""
    above, below = scale.as_integer_ratio()
    if below <= 1024:
        return as_dim(extent * above // below)
    return scope.number((ops.extents([extent]).astype(F32) * scale).astype(INDEX))


def _nearest(sources: Tensor, transform: str, rounding: str, by_scales: bool) -> Tensor:
    """The index that each position picks.

    A scale of 0.6 is 0.60000002, so which side of a tie a position falls on is a matter of rounding. Then it is
    rounded as in onnxruntime, which divides by the scale in f32, for as long as that keeps the elements apart.
    """
    middle = 0.5
    if by_scales and transform not in ("align_corners", "tf_crop_and_resize"):
        shift, middle = 0.5 * (transform not in ("asymmetric", "tf_half_pixel_for_nn")), middle + _TIE
        sources = ops.where(sources < _NEAR_START, (sources + shift).astype(F32).astype(F64) - shift, sources)
    moved = sources + {"round_prefer_floor": -middle, "round_prefer_ceil": middle, "floor": 0, "ceil": 0}[rounding]
    return (ops.ceil if rounding in ("round_prefer_floor", "ceil") else ops.floor)(moved).astype("int64")


def _sources(transform: str, n: Dim, size: Dim, scale: Fraction | Ratio | None, region: Sequence[Tensor]) -> Tensor:
    """Where each element of a resized axis lies in the original, in f64. `region` is a start and an end.

    A position is one quotient of exact integers, so a whole number or a tie comes out as just that.
    """
    at, last = ops.arange(size, dtype=F64), ops.full((), size - 1, F64)
    if not isinstance(scale, tuple):
        parts = scale.as_integer_ratio() if scale else (size, n)
        scale = ops.full((), parts[0], F64), ops.full((), parts[1], F64)
    new, old = scale
    centred = (2 * at + 1) * old - new
    match transform:
        case "half_pixel":
            return centred / (2 * new)
        case "half_pixel_symmetric":
            return (centred + (new * n - old * size)) / (2 * new)
        case "pytorch_half_pixel":
            return ops.where(last > 0, centred / (2 * new), 0)
        case "align_corners":
            return ops.where(last > 0, at * (n - 1) / last, 0)
        case "tf_crop_and_resize":
            start, end = region
            return ops.where(last > 0, (start * (last - at) + end * at) * (n - 1) / last, (start + end) / 2 * (n - 1))
    require(transform in ("asymmetric", "tf_half_pixel_for_nn"), "resize.1", f"there is no transform {transform!r}")
    return (at if transform == "asymmetric" else at + 0.5) * old / new


Target = tuple[Dim, Fraction | Ratio | None]
"""An axis's new size, and its scale if that is not the ratio of the sizes."""


def _require_targets(fits: object, count: int) -> None:
    require(fits, "resize.2", f"it needs either a positive scale or a size for each of {count} axes")


def _scaled_by_sizes(scope: Scope, extents: list[Dim], scales: Tensor) -> list[Target]:
    """Scales that the model works out from sizes stay a tensor, so that one graph serves them all."""
    _require_targets(scales.shape == (len(extents),), len(extents))
    sizes = (ops.extents(extents).astype(F32) * scales).astype(INDEX)
    kinds = ops.not_equal(scales, 1).astype(INDEX) - (~(scales > 0)).astype(INDEX) * 2
    answers = scope.known(ops.concat([sizes, kinds]), key=scope.key("scaled")).tolist()
    _require_targets(all(kind >= 0 for kind in answers[len(extents) :]), len(extents))
    ratios = [
        (ops.reshape(part.astype(F64), ()), ops.full((), 1, F64)) for part in ops.split(scales, 0, [1] * len(extents))
    ]
    axes = zip(extents, answers, answers[len(extents) :], ratios, strict=False)
    return [(as_dim(size), ratio) if changes else (n, Fraction(1)) for n, size, changes, ratio in axes]


def _same_aspect(scope: Scope, extents: list[Dim], sizes: Shape, larger: bool) -> list[Target]:
    """Every axis gets the scale of the one that changes least, or most."""
    if all(type(n) is int for n in (*extents, *sizes)):
        scale = (max if larger else min)(Fraction(int(size), int(n)) for size, n in zip(sizes, extents, strict=True))
        return [(math.floor(scale * int(n) + Fraction(1, 2)), scale) for n in extents]
    wanted, given = ops.extents(sizes), ops.extents(extents)
    decisive = ops.arg_extreme(wanted.astype(F64) / given.astype(F64), 0, largest=larger)
    new, old = ops.gather(wanted, decisive), ops.gather(given, decisive)
    return [(size, (new.astype(F64), old.astype(F64))) for size in scope.numbers((2 * new * given + old) // (2 * old))]


def _targets(
    scope: Scope, extents: list[Dim], scales: Tensor | Sequence[float] | None, sizes: Tensor | None, policy: str
) -> list[Target]:
    asked = scope.key("scaled") in scope.tracer.env
    if isinstance(scales, Tensor) and (asked or not (scales.varies or is_fixed(scales))):
        return _scaled_by_sizes(scope, extents, scales)
    factors, wanted = scope.numbers(scales) or [], scope.numbers(sizes) or []
    fits = bool(factors) != bool(wanted) and len(factors or wanted) == len(extents) and all(s > 0 for s in factors)
    _require_targets(fits, len(extents))
    if factors:
        return [(_scaled(scope, n, scale), Fraction(scale)) for n, scale in zip(extents, factors, strict=True)]
    if policy == "stretch":
        return [(size, None) for size in wanted]
    return _same_aspect(scope, extents, wanted, {"not_larger": False, "not_smaller": True}[policy])


def _copies(transform: str, rounding: str, n: Dim, target: Target) -> int:
    """How many times in a row the nearest elements are each element of an axis, or 0 if it is not so plain."""
    size, scale = target
    times = greatest_of(size) // max(greatest_of(n), 1)
    centred = transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric") and "round" in rounding
    aligned = transform in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"
    plain = centred or aligned or (transform, rounding, times) == ("asymmetric", "round_prefer_floor", 2)
    return times if plain and scale in (None, times) and surely(size == n * times) else 0


def _stretch(scope: Scope, n: Dim, target: Target) -> float | Shape:
    """How much wider an antialiasing filter is."""
    size, scale = target
    if isinstance(scale, tuple):
        return scope.number(ops.rint(scale[1] / scale[0] * _WIDTH_STEPS).astype(INDEX)), _WIDTH_STEPS
    if scale is None and type(n) is type(size) is int:
        return max(int(n) / max(int(size), 1), 1)
    return max(float(1 / scale), 1) if scale else (n, size)


def Resize(
    scope: Scope,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    old, chosen = scope.opset < 11, axes_of(axes, x.ndim)
    scales = roi if old and roi is not None else scales  # opset 10 has its scales second
    transform, extents = "asymmetric" if old else coordinate_transformation_mode, [x.shape[axis] for axis in chosen]
    crops = transform == "tf_crop_and_resize"
    ends = ops.split(ops.astype(roi, F64), 0, [1] * 2 * len(chosen)) if crops else ()
    y, inside = x if mode == "nearest" else as_float(x), []
    targets = _targets(scope, extents, scales, sizes, keep_aspect_ratio_policy)
    by_scales = sizes is None or surely(product(sizes.shape) == 0)
    # The filters are separable, so each axis is resized on its own.
    for place, (axis, n, (size, scale)) in enumerate(zip(chosen, extents, targets, strict=True)):
        if not crops and (scale == 1 or (scale is None and surely(size == n))):
            continue
        if mode == "nearest":
            shrinks = old and (scale < 1 if isinstance(scale, Fraction) else size < n)
            rounding = ("ceil" if shrinks else "floor") if old else nearest_mode
            if times := _copies(transform, rounding, n, (size, scale)):
                y = ops.upsample(y, axis, times)
                continue
            sources = _sources(transform, n, size, scale, ends[place :: len(chosen)])
            y = ops.gather(y, ops.clip(_nearest(sources, transform, rounding, by_scales), 0, n - 1), axis)
        else:
            sources = _sources(transform, n, size, scale, ends[place :: len(chosen)])
            stretch = _stretch(scope, n, (size, scale)) if antialias else 1
            y = ops.interpolate(y, sources, axis, mode, cubic_coeff_a, stretch, bool(exclude_outside))
        if crops:
            inside.append(ops.reshape((sources >= 0) & (sources <= n - 1), put([1] * x.ndim, axis, size)))
    for mask in inside:
        y = ops.where(mask, y, ops.constant(extrapolation_value).astype(y.dtype))
    return (ops.rint(y) if y.dtype.is_float and not x.dtype.is_float else y).astype(x.dtype)


def Upsample(scope: Scope, x: Tensor, scales: Tensor | Sequence[float], mode: str = "nearest") -> Tensor:
    return Resize(scope, x, scales=scales, mode=mode.replace("bilinear", "linear"))


def AffineGrid(scope: Scope, theta: Tensor, size: Tensor, align_corners: int = 0) -> Tensor:
    batch, _, *space = scope.numbers(size)
    rank = len(space)
    fits = theta.shape == (batch, rank, rank + 1)
    require(fits, "AffineGrid.1", f"{theta} is not {batch} affine maps of {rank} axes")
    *columns, y = ops.split(wide(theta), 2, [1] * (rank + 1))
    each = (batch, *[1] * rank, rank)
    y = ops.reshape(y, each)
    for axis, (n, column) in enumerate(zip(space, reversed(columns), strict=True)):
        span = ops.maximum(ops.full((), n - 1, "int64"), 1) if align_corners else ops.full((), n, "int64")
        steps = ops.arange(n, 0 if align_corners else 1, 2) - span
        places = steps.astype(y.dtype) / span.astype(y.dtype)  # from -1 to 1, each with one rounding
        y = y + ops.reshape(column, each) * ops.reshape(places, put([1] * (rank + 1), axis, n))
    return y.astype(theta.dtype)


def GridSample(
    scope: Scope, x: Tensor, grid: Tensor, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    return grid_sampled(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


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
    starts, lengths = (as_positions(part, x.shape[2:]) for part in (starts, lengths))
    y = ops.roi_align(channels_last(x), images, starts, lengths, bins, samples, sampling_ratio > 0, mode)
    return channels_first(y)


def DeformConv(
    scope: Scope,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = (),
    **window: Unpack[Window],
) -> Tensor:
    (batch, channels, *space), kernel, shape = x.shape, kernel_of(weight, kernel_shape), offsets.shape[2:]
    rank, images, taps, points = len(kernel), batch * offset_group, product(kernel), product(shape)
    # As in im2col, the input under each tap of each window becomes a matrix. Here each tap is moved by its offset.
    grid = []
    for axis, (stride, (before, _), dilation) in enumerate(zip(*window_of(x, kernel, **window), strict=True)):
        within = ops.reshape(ops.arange(kernel[axis], 0, dilation), put([1] * 2 * rank, axis, -1))
        corner = ops.reshape(ops.arange(shape[axis], -before, stride), put([1] * rank, axis, -1))
        grid.append(ops.reshape(ops.expand(within + corner, (*kernel, *shape)), (taps, points, 1)))
    shifts = ops.moveaxis(ops.reshape(as_positions(offsets, space), (images, taps, rank, points)), 2, -1)
    planes = channels_last(ops.reshape(wide(x), (images, channels // offset_group, *space)))
    found = channels_first(ops.sample(planes, shifts + ops.concat(grid, -1).astype(shifts.dtype)))
    found = found if mask is None else found * ops.reshape(wide(mask), (images, 1, taps, points))
    depth = weight.shape[1] * taps
    y = ops.reshape(wide(weight), (group, -1, depth)) @ ops.reshape(found, (batch, group, depth, points))
    y = ops.reshape(y, (batch, weight.shape[0], *shape))
    return (y if bias is None else y + ops.expand_dims(wide(bias), range(1, rank + 1))).astype(x.dtype)


def DFT(
    scope: Scope,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    require(onesided or not inverse, "dft.1", "the inverse of a two-sided spectrum is not supported")
    along = (-2 if scope.opset >= 20 else 1) if axis is None else int(scope.number(axis))
    natural = 2 * (x.shape[along] - 1) if inverse else x.shape[along]
    return ops.fourier(x, along, natural if length is None else scope.number(length), bool(inverse), bool(onesided))


def STFT(
    scope: Scope, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, onesided: int = 1
) -> Tensor:
    x = ops.expand_dims(x, -1) if x.ndim == 2 else x
    size = scope.number(length) if length is not None else x.shape[1] if window is None else window.shape[0]
    hop = int(scope.number(step))
    starts = ops.arange((x.shape[1] - size) // hop + 1, 0, hop)
    frames = ops.gather(wide(x), ops.expand_dims(starts, 1) + ops.arange(size), 1)
    frames = frames if window is None else frames * ops.expand_dims(wide(window), 1)
    return ops.fourier(frames, 2, size, False, bool(onesided)).astype(x.dtype)


def _cosine_sum(
    scope: Scope, size: Tensor, terms: Sequence[float], periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    """The window `terms[0] - terms[1] * cos(t) + terms[2] * cos(2 * t)`, in f64. A lone point is the peak."""
    n = scope.number(size)
    span = ops.full((), n if periodic else n - 1, F64)
    angles = ops.where(span > 0, ops.arange(n, dtype=F64) / span, 0.5) * math.tau
    waves = [ops.cos(angles * order) * (term * (-1) ** order) for order, term in enumerate(terms)]
    return reduce(ops.add, waves).astype(dtype_of(output_datatype))


def HannWindow(scope: Scope, size: Tensor, **form: int) -> Tensor:
    return _cosine_sum(scope, size, (0.5, 0.5), **form)


def HammingWindow(scope: Scope, size: Tensor, alpha: float = 0.54, beta: float = 0.46, **form: int) -> Tensor:
    return _cosine_sum(scope, size, (alpha, beta) if scope.opset >= 29 else (25 / 46, 21 / 46), **form)


def BlackmanWindow(scope: Scope, size: Tensor, **form: int) -> Tensor:
    return _cosine_sum(scope, size, (0.42, 0.5, 0.08), **form)


_PARAMETERS = {"leakyrelu": [0.01], "thresholdedrelu": [1.0], "elu": [1.0], "hardsigmoid": [0.2, 0.5]}
_PARAMETERS |= {"affine": [1.0, 0.0], "scaledtanh": [1.0, 1.0]}
"""The default alpha and beta of the activations that take any."""


class Recurrence(TypedDict, total=False):
    """The attributes that the recurrent operators share."""

    direction: str
    layout: int
    hidden_size: int
    clip: float
    activations: Sequence[str]
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]


def _recurrent(kind: str, usual: list[str], inputs: Sequence[Tensor], form: Recurrence) -> tuple[Tensor, ...]:
    """One `ops.recurrent` for each direction. `usual` has the cell's default activations."""
    x, w, r, *optional = inputs
    bias, lengths, h, c, peepholes = map(dict(enumerate(optional)).get, range(5))
    lengths = lengths and checked_lengths(lengths, x.shape[1 if form.get("layout") else 0])
    if batch_first := form.get("layout"):
        x, h, c = ops.moveaxis(x, 0, 1), h and ops.moveaxis(h, 0, 1), c and ops.moveaxis(c, 0, 1)
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[form.get("direction", "forward")]
    fits = form.get("hidden_size", 0) in (0, r.shape[-1])
    require(fits, "recurrent.3", f"hidden_size is not that of the weights {r}")
    # Only an activation that has an alpha or a beta takes the next one from the node's lists.
    given = iter(form.get("activation_alpha", ())), iter(form.get("activation_beta", ()))
    names = [name.lower() for name in form.get("activations") or usual * len(ways)]
    functions = [(name, *map(next, given, _PARAMETERS.get(name, ()))) for name in names]
    bias = ops.full((len(ways), 2 * w.shape[1]), 0, x.dtype) if bias is None else bias
    zeros = ops.full((len(ways), x.shape[1], r.shape[2]), 0, x.dtype)
    states = [zeros if state is None else state for state in ((h, c) if "lstm" in kind else (h,))]
    weights = [w, ops.take_range(bias, 1, 0, w.shape[1]), r, ops.take_range(bias, 1, w.shape[1], w.shape[1])]
    weights += [] if peepholes is None else ops.split(peepholes, 1, [r.shape[2]] * 3)
    results = []
    for way, reverse in enumerate(ways):
        own = ([ops.squeeze(ops.take_range(part, 0, way, 1), 0) for part in parts] for parts in (weights, states))
        activations = functions[way * len(usual) :][: len(usual)]
        history, *finals = ops.recurrent(kind, x, *own, activations, lengths, form.get("clip"), reverse)
        if lengths is not None:  # as in onnxruntime, an empty sequence ends in zeros, whatever its first state
            finals = [ops.where(ops.expand_dims(lengths > 0, 1), y, 0) for y in finals]
        results.append((history, *finals))
    stacked = (ops.concat([ops.expand_dims(y, -3) for y in parts], -3) for parts in zip(*results, strict=True))
    return tuple(ops.moveaxis(y, -2, 0) if batch_first else y for y in stacked)


def RNN(scope: Scope, *inputs: Tensor, **form: Unpack[Recurrence]) -> tuple[Tensor, ...]:
    return _recurrent("rnn", ["tanh"], inputs, form)


def GRU(scope: Scope, *inputs: Tensor, linear_before_reset: int = 0, **form: Unpack[Recurrence]) -> tuple[Tensor, ...]:
    return _recurrent("gru_reset_after" if linear_before_reset else "gru", ["sigmoid", "tanh"], inputs, form)


def LSTM(scope: Scope, *inputs: Tensor, input_forget: int = 0, **form: Unpack[Recurrence]) -> tuple[Tensor, ...]:
    return _recurrent("lstm_coupled" if input_forget else "lstm", ["sigmoid", "tanh", "tanh"], inputs, form)
