"""Operators that read between the elements of a signal or image. Channels are last."""

from __future__ import annotations

import math
from collections.abc import Sequence

from refcomp.ops import te
from refcomp.ops.base import Shape, as_float, axis_of, clamped, floats, operator, put, reduce_axes, require
from refcomp.ops.elementwise import ceil, clip, maximum, minimum, where
from refcomp.ops.movement import arange, expand_dims, full, repeated, reshape, split, squeeze
from refcomp.ops.reductions import reduce_sum
from refcomp.spec.dtypes import F64, INDEX, DType
from refcomp.spec.scalar import Condition, Dim, Reduction, Scalar, as_dim, largest
from refcomp.spec.tensor import Tensor

_RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}
_FEW_TAPS = 256
"""More taps than this are added in f64, because the error of an f32 sum grows with its length."""


def _precise(coordinates: Tensor, y: Tensor) -> Tensor:
    """Coordinates in the dtype of what they sample, unless their own is wider."""
    return coordinates if coordinates.dtype is F64 else coordinates.astype(y.dtype)


def _tap_factors(weight: Scalar, value: Scalar, few: Condition = True) -> tuple[Scalar, Scalar]:
    """The factors of a tap. One without weight adds nothing, even if its element is an infinity or NaN."""
    value = te.select(weight == 0, 0, value)
    return (weight, value) if few else (weight.astype(F64), value.astype(F64))


def _taps(
    coordinates: Tensor, dtype: DType, mode: str, cubic: float = -0.75, stretch: float | Shape = 1
) -> tuple[Tensor, Tensor]:
    """For each coordinate, along a new last axis: the indices around it, which may be outside, and their weights."""
    fits = mode in _RADIUS and (isinstance(stretch, Sequence) or stretch >= 1)
    require(fits, "sample.1", f"there is no {mode!r} filter of width {stretch}")
    if isinstance(stretch, Sequence):
        old, new = largest(*stretch, 1), largest(stretch[1], 1)
        reach, width = as_dim((_RADIUS[mode] * old - 1) // new + 1), te.const(old, INDEX).astype(F64) / new
    else:
        reach, width = math.ceil(_RADIUS[mode] * stretch), te.const(stretch, F64)
    near_only = mode == "nearest"
    shape = (*coordinates.shape, 1 if near_only else 2 * reach)

    def place(*at: Scalar) -> Scalar:
        centre = coordinates[at[:-1]]
        return te.round(centre).astype(INDEX) if near_only else te.floor(centre).astype(INDEX) + (at[-1] - reach + 1)

    def weight(*at: Scalar) -> Scalar:
        centre = coordinates[at[:-1]]
        gap = abs(centre - te.floor(centre) - (at[-1] - reach + 1)).astype(dtype) / width.astype(dtype)
        if mode != "cubic":
            return te.select(te.isnan(gap), gap, 1) if near_only else te.max(1 - gap, 0)
        # Keys's kernel, by its roots, so that it is exactly 0 at the other whole numbers.
        near, far = (((cubic + 2) * gap - 1) * gap - 1) * (gap - 1), (gap - 1) * (gap - 2) * (gap - 2) * cubic
        return te.select(gap <= 1, near, te.select(gap >= 2, 0, far))

    return te.compute(shape, place, "places"), te.compute(shape, weight, "weights")


@operator
def interpolate(
    x: Tensor,
    coordinates: Tensor,
    axis: int,
    mode: str = "linear",
    cubic: float = -0.75,
    stretch: float | Shape = 1,
    exclude_outside: bool = False,
) -> Tensor:
    """`x` at fractional positions along an axis, by a "linear" or "cubic" filter that is `stretch` times as wide.

    A pair of extents stands for their ratio, or 1 if that is less. The edges repeat, or are given no weight.
    """
    axis, y = axis_of(axis, x.ndim), floats(x, "interpolate")
    n = x.shape[axis]
    require(coordinates.ndim == 1, "interpolate.1", f"the coordinates {coordinates} are not a vector")
    places, weights = _taps(_precise(coordinates, y), y.dtype, mode, cubic, stretch)
    if exclude_outside:
        weights = where((places >= 0) & (places < n), weights, 0)
    if exclude_outside or stretch != 1:  # the weights no longer add up to 1
        total = reduce_sum(weights, -1, True)
        weights = where((total < 0) | (total > 0), weights / total, 0)
    tap = te.reduce_axis((0, places.shape[-1]), "tap")

    def element(*at: Scalar) -> Reduction:
        value = y[put(at, axis, clamped(places[at[axis], tap], n))]
        return te.dot(*_tap_factors(weights[at[axis], tap], value, places.shape[-1] <= _FEW_TAPS), tap)

    return te.compute(put(x.shape, axis, *coordinates.shape), element, "interpolate").astype(x.dtype)


@operator
def sample(x: Tensor, coordinates: Tensor, mode: str = "linear", padding: str = "zeros") -> Tensor:
    """`x` (batch, *space, channels) at `coordinates` (batch, *any, spatial axes), by "nearest", "linear" or "cubic".

    Outside it are "zeros", or what NumPy's "edge", "reflect" or "symmetric" padding gives.
    """
    space = x.shape[1:-1]
    fits = min(x.ndim - 1, coordinates.ndim) >= 2 and coordinates.shape[0] == x.shape[0]
    require(fits and coordinates.shape[-1] == len(space), "sample.2", f"{coordinates} are not places in {x}")
    require(padding in ("zeros", "edge", "reflect", "symmetric"), "sample.3", f"there is no padding {padding!r}")
    y = as_float(x)
    parts = [squeeze(part, -1) for part in split(_precise(coordinates, y), -1, [1] * len(space))]
    if padding in ("zeros", "edge"):  # these give the same from here to infinity, which has no fraction
        parts = [clip(part, -2, n + 1) for part, n in zip(parts, space, strict=True)]
    # The filter is separable: a tap's weight is the product of one from each axis's table.
    tables = [_taps(part, y.dtype, mode) for part in parts]
    taps = reduce_axes((places.shape[-1] for places, _ in tables), "tap")

    def element(*at: Scalar) -> Reduction:
        axes = [(places[(*at[:-1], tap)], n) for (places, _), tap, n in zip(tables, taps, space, strict=True)]
        weights = [table[(*at[:-1], tap)] for (_, table), tap in zip(tables, taps, strict=True)]
        value = y[(at[0], *(repeated(i, n, padding) for i, n in axes), at[-1])]
        if padding == "zeros":
            value = te.if_then_else(te.all(*((i >= 0) & (i < n) for i, n in axes)), value, 0)
        return te.dot(*_tap_factors(math.prod(weights[1:], start=weights[0]), value), taps)

    return te.compute((*coordinates.shape[:-1], x.shape[-1]), element, "sample").astype(x.dtype)


def _bins(
    starts: Tensor, lengths: Tensor, bins: int, n: Dim, samples: Dim, fixed: bool, mode: str, dtype: DType
) -> list[Tensor]:
    """The taps (region, bin, sample, 2) along one axis of `roi_align`. Samples that a region lacks repeat its last."""
    start, size = reshape(starts, (-1, 1, 1)), reshape(lengths, (-1, 1, 1)) / bins
    count = full(size.shape, samples, size.dtype) if fixed else ceil(size)
    number, corner = arange(samples, dtype=size.dtype), expand_dims(arange(bins, dtype=size.dtype), 1) * size + start
    points = corner + (minimum(number, count - 1) + 0.5) * size / maximum(count, 1)
    counted = (points >= -1) & (points <= n) & (count > (number if mode == "avg" else 0))
    places, weights = _taps(clip(points, 0, n - 1), dtype, "linear")
    weights = weights / expand_dims(count, -1).astype(dtype) if mode == "avg" else weights
    weights = where(expand_dims(counted, -1), weights, 0)
    return [places, weights] if fixed or mode != "avg" else _by_pixel(places, weights)


def _by_pixel(places: Tensor, weights: Tensor) -> list[Tensor]:
    """Taps (region, bin, pixel, 1) with the same sum. Samples that are at most a pixel apart share theirs."""
    shape, taps = (*places.shape[:2], places.shape[2] + 2, 1), reduce_axes(places.shape[2:])
    pixels = te.compute(shape, lambda region, i, pixel, _: places[region, i, 0, 0] + pixel, "pixels")

    def weight(*at: Scalar) -> Reduction:
        return te.sum(te.select(places[(*at[:2], *taps)] == pixels[at], weights[(*at[:2], *taps)], 0), taps)

    return [pixels, te.compute(shape, weight, "weights")]


@operator
def roi_align(
    x: Tensor,
    images: Tensor,
    starts: Tensor,
    lengths: Tensor,
    bins: Sequence[int],
    samples: Dim,
    fixed: bool,
    mode: str = "avg",
) -> Tensor:
    """Regions of `x` (batch, height, width, channels), each cut into `bins` that take the "avg" or "max" of samples.

    A region has an image, and a start and length (y, x). A bin has `samples` each way if that is `fixed`, and
    otherwise one for each pixel, of which `samples` is the most. As in ONNX, "max" is over weighted corners.
    """
    fits = x.ndim == 4 and images.ndim == 1 and starts.shape == lengths.shape == (*images.shape, 2)
    require(fits and mode in ("avg", "max"), "roi_align.1", f"the regions {starts} or the mode {mode!r} do not fit {x}")
    y = floats(x, "roi_align")
    corners, sizes = (split(_precise(part, y), 1, [1, 1]) for part in (starts, lengths))
    sides = zip(corners, sizes, bins, x.shape[1:3], strict=True)
    (rows, down), (columns, across) = (_bins(*side, samples, fixed, mode, y.dtype) for side in sides)
    inner = reduce_axes((*rows.shape[2:], *columns.shape[2:]))
    few = mode == "max" or (fixed and 4 * samples * samples <= _FEW_TAPS)

    def element(region: Scalar, i: Scalar, j: Scalar, channel: Scalar) -> Reduction:
        first, second = (region, i, *inner[:2]), (region, j, *inner[2:])
        value = y[images[region], clamped(rows[first], x.shape[1]), clamped(columns[second], x.shape[2]), channel]
        weight = down[first] * across[second]  # the same for all channels, so a branch skips a tap that has none
        factors = [part if few else part.astype(F64) for part in (weight, te.if_then_else(weight != 0, value, 0))]
        return te.dot(factors[0], factors[1], inner) if mode == "avg" else te.max(factors[0] * factors[1], inner)

    return te.compute((*images.shape, *bins, x.shape[-1]), element, "roi_align").astype(x.dtype)
