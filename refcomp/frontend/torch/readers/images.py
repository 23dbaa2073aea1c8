"""Readers of the operators that pool and resample images. Their channels are first, and the batch is optional."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from refcomp import ops
from refcomp.frontend.networks import channels_first, channels_last, grid_sampled
from refcomp.frontend.torch.call import Call, Ints, Readers, counting, typed
from refcomp.frontend.torch.readers.networks import each_axis
from refcomp.graph.matching import at_rank
from refcomp.ops.base import Shape, floats
from refcomp.spec.dtypes import F32, F64, INDEX
from refcomp.spec.scalar import Dim, as_dim, greatest_of, product, surely
from refcomp.spec.tensor import Tensor

reads = Readers()


def _pooled(operator: Callable[..., Tensor], x: Tensor, kernel: Shape, *window: object) -> Tensor:
    return channels_first(operator(channels_last(at_rank(x, len(kernel) + 2)), kernel, *window))


def _window(rank: int, kernel: Ints, strides: Ints, pads: Ints) -> tuple[Ints, Ints, list[tuple[int, int]]]:
    return each_axis(kernel, rank), each_axis(strides or kernel, rank), [(n, n) for n in each_axis(pads, rank)]


def _max_pool(
    rank: int, call: Call, x: Tensor, kernel: Ints, strides: Ints, pads: Ints, dilations: Ints, ceil: bool
) -> list[Tensor]:
    window = *_window(rank, kernel, strides, pads), each_axis(dilations, rank), ceil
    return [_pooled(operator, x, *window) for operator in (ops.max_pool, ops.max_pool_indices)[: 1 + call.wants(1)]]


def _average_pool(rank: int, call: Call, x: Tensor, kernel: Ints, strides: Ints, pads: Ints, *form: int) -> Tensor:
    (sizes, steps, ends), (ceil, count_padding, divisor) = _window(rank, kernel, strides, pads), form
    if not divisor:
        return _pooled(ops.average_pool, x, sizes, steps, ends, None, ceil, count_padding)
    # With padding as far as the last window reaches, every window has the whole kernel's count.
    axes = zip(x.shape[-rank:], call.shape[-rank:], sizes, steps, ends, strict=True)
    reach = [(first, (count - 1) * step + size - n - first) for n, count, size, step, (first, _) in axes]
    padded = ops.pad(floats(x, "a pool"), [(0, 0)] * (x.ndim - rank) + reach)
    return _pooled(ops.average_pool, padded, sizes, steps) * product(sizes) / divisor


def _bins(n: Dim, count: Dim) -> tuple[Tensor, Tensor]:
    """The indices in each window of an adaptive pool, of which a short one repeats its last; and their numbers."""
    at = counting(count, 0, 2)
    starts, ends = at * n // count, (at * n + (n + count - 1)) // count
    return ops.minimum(starts + ops.arange(as_dim(n // count + 2)), ends - 1), ends - starts


def _even_windows(x: Tensor, sizes: Shape) -> list[int] | None:
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    even = all(type(n) is type(count) is int and n % count == 0 for n, count in pairs)
    return [int(n // count) for n, count in pairs] if even else None


@reads("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Tensor, sizes: Shape) -> Tensor:
    if kernel := _even_windows(x, sizes):
        return _pooled(ops.average_pool, x, kernel, kernel)
    y = floats(x, "a pool")
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        places, lengths = _bins(x.shape[axis], count)
        lengths, later = ops.reshape(lengths, (count, *[1] * (x.ndim - axis))), x.ndim - axis
        terms = ops.where(counting(places.shape[1], 0, later) < lengths, ops.gather(y, places, axis), 0)
        y = ops.squeeze(ops.reduce_sum(terms, axis + 1, True) / lengths.astype(y.dtype), axis + 1)
    return y


@reads("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Tensor, sizes: Shape) -> list[Tensor]:
    if kernel := _even_windows(x, sizes):
        return _max_pool(len(sizes), call, x, kernel, kernel, [0], [1], False)
    space = x.shape[-len(sizes) :]
    y, origins = x, ops.expand(ops.reshape(ops.arange(product(space)), space), x.shape)
    for axis, count in reversed(list(enumerate(sizes, x.ndim - len(sizes)))):  # in this order the first maximum wins
        windows, sources = (ops.gather(part, _bins(x.shape[axis], count)[0], axis) for part in (y, origins))
        best = ops.gather_elements(sources, ops.arg_extreme(windows, axis + 1, True), axis + 1)
        y, origins = ops.reduce_max(windows, axis + 1), ops.squeeze(best, axis + 1)
    return [y, origins]


def _scales(rank: int, given: Sequence[float | Sequence[float] | None]) -> Sequence[float | None]:
    """The factors that the caller gave, in one list or one by one. They take the place of the sizes' ratios."""
    listed = given[0] if isinstance(given[0], tuple) else given
    return [
        scale if isinstance(scale, int | float) and scale > 0 else None for scale in [*listed, *[None] * rank][:rank]
    ]


def _ratio(n: Dim, size: Dim, scale: float | None) -> Tensor:
    return typed(n, F64) / typed(size, F64) if scale is None else typed(1 / scale, F64)


def _nearest(centred: bool, call: Call, x: Tensor, _: Shape | None, *given: float | Sequence[float] | None) -> Tensor:
    y = x
    for axis, scale in enumerate(_scales(x.ndim - 2, given), 2):
        n, size = x.shape[axis], call.shape[axis]
        times = greatest_of(size) // max(greatest_of(n), 1)
        if times and surely(size == n * times) and (scale in (None, times) or (times <= 2 and not centred)):
            y = ops.upsample(y, axis, times) if times > 1 else y
        else:  # torch works the places out in float32
            sources = ops.arange(size, 0.5 * centred, 1, F32) * _ratio(n, size, scale).astype(F32)
            y = ops.gather(y, ops.minimum(sources.astype(INDEX), n - 1), axis)
    return y


def _interpolated(
    mode: str, antialias: bool, call: Call, x: Tensor, _: Shape | None, corners: bool, *given: float | None
) -> Tensor:
    y = floats(x, "interpolation")
    for axis, scale in enumerate(_scales(x.ndim - 2, given), 2):
        n, size = x.shape[axis], call.shape[axis]
        if (mode == "linear" or antialias or scale is None) and size == n:
            continue
        ratio = typed(n - 1, F64) / ops.maximum(typed(size - 1, F64), 1) if corners else _ratio(n, size, scale)
        ratio = ops.where(typed(size, INDEX) > 1, ratio, 0) if corners else ratio
        if antialias:
            width = (
                ((n - 1, size - 1) if size > 1 else 1) if corners else (n, size) if scale is None else max(1 / scale, 1)
            )
            y = ops.interpolate(y, ops.arange(size, 0.5, 1, F64) * ratio - 0.5, axis, mode, -0.5, width, True)
        else:
            sources = ops.arange(size, 0 if corners else 0.5, 1, F64) * ratio
            y = ops.interpolate(y, sources if corners else sources - 0.5, axis, mode)
    return y


@reads("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sampler(call: Call, x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, corners: bool = True) -> Tensor:
    return grid_sampled(
        x, grid, ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding], corners
    )


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    reads(f"upsample_nearest{_rank}d upsample_nearest{_rank}d.vec")(partial(_nearest, False))
    reads(f"_upsample_nearest_exact{_rank}d _upsample_nearest_exact{_rank}d.vec")(partial(_nearest, True))
    reads(f"upsample_{_linear}{_rank}d upsample_{_linear}{_rank}d.vec")(partial(_interpolated, "linear", False))
for _rank in (2, 3):
    reads(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    reads(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
reads("upsample_bicubic2d upsample_bicubic2d.vec")(partial(_interpolated, "cubic", False))
reads("_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec")(partial(_interpolated, "linear", True))
reads("_upsample_bicubic2d_aa _upsample_bicubic2d_aa.vec")(partial(_interpolated, "cubic", True))
