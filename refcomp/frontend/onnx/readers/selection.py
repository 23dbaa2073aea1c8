"""Readers of the operators that scatter, sort and select. Some have results whose size depends on the data."""

from __future__ import annotations

from refcomp import ops
from refcomp.frontend.onnx.context import Ints, Listed, Reader
from refcomp.frontend.onnx.scope import Scope, is_fixed
from refcomp.ops.base import axis_of, put, unflatten
from refcomp.ops.ordering import distinct
from refcomp.spec.scalar import Dim, product, smallest
from refcomp.spec.tensor import Tensor


def _counting(extent: Dim, axis: int, rank: int) -> Tensor:
    """The indices along one axis, shaped to broadcast."""
    return ops.reshape(ops.arange(extent), put([1] * rank, axis, extent))


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, [product(x.shape)])


def _cumulative(combine: str) -> Reader:
    def reader(scope: Scope, x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
        return ops.accumulate(x, int(scope.number(axis)), combine, bool(exclusive), bool(reverse))

    return reader


CumSum, CumProd = map(_cumulative, ("add", "mul"))


def LogCumSumExp(scope: Scope, x: Tensor, axis: int = 0) -> Tensor:
    return ops.accumulate(x, axis, "logaddexp")


def TensorScatter(
    scope: Scope, cache: Tensor, update: Tensor, starts: Tensor | None = None, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    places = _counting(update.shape[axis], axis, cache.ndim)
    places = places if starts is None else places + ops.expand_dims(starts, range(1, cache.ndim))
    places = ops.remainder(places, cache.shape[axis]) if {"linear": False, "circular": True}[mode] else places
    return ops.scatter_elements(cache, ops.expand(places, update.shape), update, axis)


def MaxUnpool(
    scope: Scope,
    x: Tensor,
    indices: Tensor,
    shape: Listed = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = len(kernel_shape)
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, range(rank), strict=True)
    space = [(n - 1) * stride + size - sum(pads[axis::rank]) for n, size, stride, axis in axes]
    whole = scope.numbers(shape) or [*x.shape[:2], *space]
    return ops.reshape(ops.scatter_elements(ops.full([product(whole)], 0, x.dtype), _flat(indices), _flat(x)), whole)


def checked_lengths(lengths: Tensor, steps: Dim) -> Tensor:
    """The same `sequence_lens`. A call fails if one is out of range."""
    fits = (lengths >= 0) & (lengths <= steps)
    return ops.checked(lengths, fits, "sequence_lens must be from 0 to the number of steps")


def ReverseSequence(scope: Scope, x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times = _counting(x.shape[time_axis], time_axis, x.ndim)
    lengths = checked_lengths(lengths, x.shape[time_axis])
    ends = ops.reshape(lengths, put([1] * x.ndim, batch_axis, x.shape[batch_axis]))
    return ops.gather_elements(x, ops.expand(ops.where(times < ends, ends - 1 - times, times), x.shape), time_axis)


def TopK(
    scope: Scope, x: Tensor, k: Tensor | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    indices = ops.argsort(x, axis, scope.number(k), bool(largest))
    return ops.gather_elements(x, indices, axis), indices


def _count(scope: Scope, mask: Tensor) -> Dim:
    return scope.extent(ops.reduce_sum(mask.astype("bool").astype("int64")), product(mask.shape))


def _coordinates(scope: Scope, mask: Tensor) -> list[Tensor]:
    """For each axis, the indices of the elements that are not zero."""
    return unflatten(ops.true_positions(_flat(mask), _count(scope, mask)), mask.shape or (1,))


def _stacked(parts: list[Tensor], axis: int) -> Tensor:
    return ops.concat([ops.expand_dims(part, axis) for part in parts], axis)


def NonZero(scope: Scope, x: Tensor) -> Tensor:
    return ops.take_range(_stacked(_coordinates(scope, x), 0), 0, 0, x.ndim)


def Compress(scope: Scope, x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    (chosen,) = _coordinates(scope, condition)
    return ops.gather(_flat(x) if axis is None else x, chosen, axis or 0)


def Unique(scope: Scope, x: Tensor, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x = _flat(x) if axis is None else x
    order, is_new = ops.sorted_kinds(x, axis or 0)
    return distinct(x, order, is_new, _count(scope, is_new), axis or 0, bool(sorted))


def NonMaxSuppression(
    scope: Scope,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    if center_point_box:
        centres, sizes = ops.split(boxes, -1, [2, 2])
        boxes = ops.concat([centres - sizes / 2, centres + sizes / 2], -1)
    allowed = ops.equal(scores, scores) if least_score is None else scores > least_score
    largest = ops.maximum(ops.reduce_max(ops.reduce_sum(allowed.astype("int64"), -1)), 0)
    candidates = ops.true_positions(allowed, scope.extent(largest, scores.shape[-1]))
    limit = ops.constant(0, "int64") if most is None else ops.maximum(ops.reshape(most, ()), 0)
    room = smallest(scores.shape[-1], scope.number(limit)) if is_fixed(limit) else scores.shape[-1]
    count = scope.extent(ops.minimum(largest, limit), room)
    overlap = ops.constant(0, boxes.dtype) if overlap is None else overlap
    chosen = ops.suppress_overlaps(boxes, scores, candidates, count, overlap)
    places = _coordinates(scope, chosen >= 0)
    return _stacked([*places[:2], ops.gather_nd(chosen, _stacked(places, 1))], 1)
