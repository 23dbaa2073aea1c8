"""Readers of the operators that sort, search and count."""

from __future__ import annotations

import math

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.torch.call import Call, Operand, Readers, along, flat, literal, typed, viewed
from refcomp.frontend.torch.readers.pointwise import is_nan
from refcomp.ops.base import wide
from refcomp.ops.ordering import distinct
from refcomp.spec.dtypes import INDEX
from refcomp.spec.scalar import Dim, product, surely
from refcomp.spec.tensor import Tensor

reads = Readers()
Picked = tuple[Tensor, Tensor]
"""Some elements along an axis, and their indices."""


def _picked(x: Tensor, indices: Tensor, axis: int) -> Picked:
    return ops.gather_elements(x, indices, axis), indices


@reads("sort sort.stable")
def sort(call: Call, x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> Picked:
    y, axis = along(x, dim)
    return _picked(y, ops.argsort(y, axis, None, descending), axis)


@reads("topk")
def topk(call: Call, x: Tensor, k: Dim, dim: int, largest: bool, _: bool) -> Picked:
    y, axis = along(x, dim)
    return _picked(y, ops.argsort(y, axis, k, largest), axis)


@reads("kthvalue")
def kthvalue(call: Call, x: Tensor, k: Dim, dim: int, _: bool) -> Picked:
    y, axis = along(x, dim)
    return _picked(y, ops.take_range(ops.argsort(y, axis, k), axis, k - 1, 1), axis)


def _median(x: Tensor, dim: int | None, skips_nan: bool) -> Picked:
    """The lower of the middle two. NaNs are sorted last, and the first is the answer unless they are skipped."""
    if surely(product(x.shape) == 0):
        return typed(math.nan, x.dtype), typed(0, INDEX)
    y, axis = along(flat(x) if dim is None else x, dim or 0)
    numbers = ops.reduce_sum((~is_nan(y)).astype(INDEX), axis, True)
    middle = ops.maximum(numbers - 1, 0) // 2
    rank = middle if skips_nan else ops.where(numbers < y.shape[axis], numbers, middle)
    return _picked(y, ops.gather_elements(ops.argsort(y, axis), rank, axis), axis)


reads("median median.dim")(lambda call, x, dim=None, keepdim=False: _median(x, dim, False))
reads("nanmedian nanmedian.dim")(lambda call, x, dim=None, keepdim=False: _median(x, dim, True))


@reads("mode")
def mode(call: Call, x: Tensor, dim: int, _: bool) -> list[Tensor]:
    y = ops.moveaxis(*along(x, dim), -1)
    ordered, order = _picked(y, ops.argsort(y), -1)
    starts, ends = (ops.search_sorted(ordered, ordered, right) for right in (False, True))
    last = ops.gather_elements(ends - 1, ops.arg_extreme(ends - starts, -1, True), -1)
    return [ops.moveaxis(part, -1, dim) for part in _picked(y, ops.gather_elements(order, last, -1), -1)]


@reads("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    call: Call, rows: Tensor, x: Operand, *, out_int32: bool, right: bool, side: str = "", sorter: Tensor | None = None
) -> Tensor:
    rows, wanted = (
        typed(ops.gather_elements(rows, sorter, -1) if sorter else rows, call.promoted),
        typed(x, call.promoted),
    )
    found = ops.search_sorted(rows, flat(wanted) if rows.ndim == 1 else wanted, right or side == "right")
    return viewed(found, wanted.shape)


@reads("bucketize.Tensor bucketize.Scalar")
def bucketize(call: Call, x: Operand, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(call, boundaries, x, out_int32=out_int32, right=right)


@reads("repeat_interleave.Tensor")
def repeat_interleave(call: Call, repeats: Tensor, *, output_size: Dim | None) -> Tensor:
    need(output_size is not None, "without an output_size, its result has no bound")
    counts = flat(repeats).astype(INDEX)
    call.check(
        (counts >= 0) & ops.equal(ops.reduce_sum(counts), output_size), "the repeats do not fill the output_size"
    )
    return ops.search_sorted(ops.accumulate(counts, 0), ops.arange(output_size), True)


@reads("histc")
def histc(call: Call, x: Tensor, bins: int, *ends: Operand) -> Tensor:
    y = flat(wide(x) if x.dtype.is_float else x.astype("float64"))
    low, high = (typed(end, y.dtype) for end in ends)
    if literal(ends[0], "min") == literal(ends[1], "max") and not surely(y.shape[0] == 0):
        low, high = ops.reduce_min(y), ops.reduce_max(y)
        call.check(high - low < math.inf, "the range of a histogram is not finite")
        low, high = (ops.where(low < high, end, end + more) for end, more in ((low, -1), (high, 1)))
    places = ops.clip(((y - low) * bins / (high - low)).astype(INDEX), 0, bins - 1)
    return ops.scatter_elements(ops.full([bins], 0, INDEX), places, ((y >= low) & (y <= high)).astype(INDEX), 0, "add")


def _runs(call: Call, x: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The runs of equal elements in some order: their values, which each element is in, and their lengths."""
    need(not surely(order.shape[0] == 0), "an empty tensor is not supported")
    ordered, places = ops.gather(flat(x), order), ops.arange(order.shape[0])
    is_new = ops.not_equal(ordered, ops.gather(ordered, ops.maximum(places - 1, 0))) | ops.equal(places, 0)
    values, _, kinds, lengths = distinct(flat(x), order, is_new, call.count(is_new, call.extent(0)), 0, True)
    return values, viewed(kinds, x.shape), lengths


@reads("_unique2")
def unique(call: Call, x: Tensor, _: bool, *asked: bool) -> list[Tensor | None]:
    values, *others = _runs(call, x, ops.argsort(flat(x)))
    return [values, *(y if wanted else ops.full([0], 0, INDEX) for y, wanted in zip(others, asked, strict=True))]


@reads("unique_consecutive")
def unique_consecutive(call: Call, x: Tensor, inverse: bool, counts: bool, dim: int | None) -> list[Tensor | None]:
    need(dim is None or x.ndim == 1, "it is supported only on single elements, and not on slices")
    values, *others = _runs(call, x, ops.arange(product(x.shape)))
    return [
        values,
        *(y if wanted else ops.full([0], 0, INDEX) for y, wanted in zip(others, (inverse, counts), strict=True)),
    ]
