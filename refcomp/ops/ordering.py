"""Sorting and selection. Where the size of a result depends on the data, the caller works it out first and gives it."""

from __future__ import annotations

import math
from collections.abc import Callable

from refcomp.ops import te
from refcomp.ops.base import Shape, axis_of, clamped, floats, operator, put, require
from refcomp.ops.elementwise import minimum, where
from refcomp.ops.loops import accumulate, repeat, row, scatter_elements
from refcomp.ops.movement import arange, flip, gather, gather_elements, moveaxis, pad, reshape, transpose
from refcomp.ops.reductions import reduce_max, reduce_min
from refcomp.spec.affine import greatest
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import ZERO, Expr
from refcomp.spec.scalar import Dim, Reduction, Scalar, as_expr, product, surely
from refcomp.spec.tensor import Tensor


def _bisect(limit: Dim, holds: Callable[[Scalar], Scalar]) -> Reduction:
    """The largest count up to `limit` that `holds`, or 0. If one holds, so must all those below it."""
    bits = greatest(as_expr(limit), {}).bit_length()
    bit = te.reduce_axis((0, bits), "bit")

    def update(found: Expr) -> Expr:
        # A binary search without branches: it tries each bit of the count, from the highest.
        trial = clamped(Scalar(found) + (1 << (bits - 1 - bit)) - 1, limit) + 1
        return te.select(holds(trial), trial, found).expr

    return Reduction((bit,), ZERO, update)


def _paired(rows: Shape, count: Dim, width: int, end: Dim, item: Callable[..., Scalar]) -> Tensor:
    """`count` runs of `item(*row, run, place)`, as (*rows, pair, 2, width + 1). What they leave unfilled is `end`."""

    def element(*at: Scalar) -> Scalar:
        run = 2 * at[-3] + at[-2]
        return te.if_then_else((run < count) & (at[-1] < width), item(*at[:-3], run, at[-1]), end)

    return te.compute((*rows, (count + 1) // 2, 2, width + 1), element, "runs")


def _merge(keys: Tensor, runs: Tensor, length: int, descending: bool) -> Callable[..., Scalar]:
    """The first `length` items of each pair of sorted runs, merged. The items are indices into `keys`.

    This is merge path (Odeh and others, 2012). A binary search finds how many of the first `k` items come from the
    first run, for each `k` on its own, so that no item waits for the one before.
    """
    width = runs.shape[-1] - 1

    def item(at: tuple[Scalar, ...], side: int, place: Scalar) -> Scalar:
        return runs[(*at[:-1], side, clamped(place, width + 1))]

    def from_first(*at: Scalar) -> Reduction:
        def holds(taken: Scalar) -> Scalar:
            pair = item(at, 0, taken - 1), item(at, 1, at[-1] - taken)
            low, high = (keys[(*at[:-2], clamped(i, keys.shape[-1]))] for i in pair[:: -1 if descending else 1])
            return (taken <= at[-1]) & ((low <= high) | te.isnan(high) if keys.dtype.is_float else low <= high)

        return _bisect(width, holds)

    taken = te.compute((*runs.shape[:-2], length + 1), from_first, "taken")

    def merged(*at: Scalar) -> Scalar:
        before, after = taken[at], taken[(*at[:-1], at[-1] + 1)]
        return te.select(after > before, item(at, 0, before), item(at, 1, at[-1] - before))

    return merged


@operator
def argsort(x: Tensor, axis: int = -1, count: Dim | None = None, descending: bool = False) -> Tensor:
    """The indices that sort an axis, or the first `count` of them. Equal elements keep their order; NaN is largest."""
    keys = moveaxis(x, axis, -1)
    *rows, n = keys.shape
    count = n if count is None else count
    require(count >= 0 and count <= n, "argsort.1", f"axis {axis} of {x} does not have {count} elements")
    last = x.dtype.lowest if descending else math.nan if x.dtype.is_float else x.dtype.highest
    keys = pad(keys, [(0, 0)] * len(rows) + [(0, 1)], value=last)  # index n ends each run, and sorts after the rest
    # A bottom-up merge sort. Only the first `count` of a run can matter, so no run grows longer than that.
    runs, width, item = n, 1, lambda *at: at[-2]
    while not surely(runs <= 1):
        pairs = _paired(rows, runs, width, n, item)
        runs, width = pairs.shape[-3], min(2 * width, max(greatest(as_expr(count), {}), 1))
        item = _merge(keys, pairs, width, descending)
    order = te.compute((*rows, count), lambda *at: item(*at[:-1], te.const(0, INDEX), at[-1]), "argsort")
    return moveaxis(order, -1, axis)


@operator
def true_positions(mask: Tensor, count: Dim) -> Tensor:
    """Along the last axis, the first `count` indices at which `mask` is not zero. Any more are that axis's extent."""
    totals, n = accumulate(mask.astype("bool").astype("int64"), -1), mask.shape[-1]

    if not surely(n > 0):  # the search reads at least one total
        totals = pad(totals, [(0, 0)] * (mask.ndim - 1) + [(0, 1)], value=INDEX.highest)

    def element(*at: Scalar) -> Reduction:  # the true element number k is where the prefix sum passes k
        return _bisect(n, lambda past: totals[(*at[:-1], past - 1)] <= at[-1])

    return te.compute((*mask.shape[:-1], count), element, "positions")


@operator
def sorted_kinds(x: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    """The indices that sort the slices along an axis, and whether each in that order differs from the one before."""
    n = x.shape[axis_of(axis, x.ndim)]
    rows = reshape(moveaxis(x, axis, 0), (n, product(put(x.shape, axis % x.ndim))))
    columns = flip(transpose(rows), 0)  # stable sorts from the last column to the first give lexicographic order

    def by_column(column: Scalar, order: Tensor) -> list[Tensor]:
        return [gather(order, argsort(gather(row(columns, column), order)))]

    if surely(rows.shape[1] == 1):
        order = argsort(reshape(rows, [n]))
    else:
        (order,) = repeat("sort", rows.shape[1], [arange(n)], by_column)
    ordered, column = gather(rows, order), te.reduce_axis((0, rows.shape[1]), "column")

    def is_new(i: Scalar) -> Reduction:
        this, last = ordered[i, column], ordered[te.max(i - 1, 0), column]
        return te.max((this != last) & ~(te.isnan(this) & te.isnan(last)), column, init=i == 0)

    return order, te.compute((n,), is_new, "is_new")


@operator
def unique(x: Tensor, count: Dim, axis: int = 0, ascending: bool = True) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `count` distinct slices along an axis; where each first is; which each slice is; and how often each occurs.

    They are in ascending order, or in order of appearance.
    """
    order, is_new = sorted_kinds(x, axis)
    starts = true_positions(is_new, count + 1)
    firsts = gather(order, pad(starts, [(0, -1)]))
    kinds = scatter_elements(order, order, accumulate(is_new.astype("int64"), 0) - 1)
    sizes = te.compute((count,), lambda i: starts[i + 1] - starts[i], "sizes")
    if not ascending:
        by_first = argsort(firsts)
        firsts, sizes = gather(firsts, by_first), gather(sizes, by_first)
        kinds = gather(scatter_elements(by_first, by_first, arange(count)), kinds)
    return gather(x, firsts, axis), firsts, kinds, sizes


@operator
def suppress_overlaps(corners: Tensor, scores: Tensor, candidates: Tensor, count: Dim, threshold: Tensor) -> Tensor:
    """For each batch and class, the `count` best-scoring `candidates` that overlap no better one; then -1.

    `corners` is (batch, boxes, 4), `scores` is (batch, classes, boxes), and `candidates` has each class's box numbers,
    as `true_positions` gives them. Two boxes overlap if their intersection over their union is above `threshold`.
    """
    fits = scores.ndim == 3 and corners.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits and scores.shape[:2] == candidates.shape[:-1], "suppress_overlaps.1", f"{corners} do not fit {scores}")
    boxes, n = floats(corners, "suppress_overlaps"), scores.shape[2]
    scores = gather_elements(scores, minimum(candidates, n - 1), 2)

    def sides(batch: Scalar, box: Scalar) -> list[tuple[Scalar, Scalar]]:
        ends = [(boxes[batch, box, axis], boxes[batch, box, axis + 2]) for axis in (0, 1)]
        return [(te.min(*pair), te.max(*pair)) for pair in ends]

    def choose(_: Scalar, left: Tensor) -> list[Tensor]:
        """One step of greedy non-maximum suppression: the boxes that are still left, and the one that it chose."""
        top = reduce_max(where(left, scores, scores.dtype.lowest), 2, True)
        best = reduce_min(where(left & (scores >= top), candidates, n), 2)

        def stays(*at: Scalar) -> Scalar:
            pair = [sides(at[0], clamped(box, n)) for box in (candidates[at], best[at[:2]])]
            height, width = (te.max(te.min(a[1], b[1]) - te.max(a[0], b[0]), 0) for a, b in zip(*pair, strict=True))
            union = sum((y[1] - y[0]) * (x[1] - x[0]) for y, x in pair) - height * width
            overlaps = height * width / union > threshold[(0,) * threshold.ndim]
            return left[at] & (candidates[at] != best[at[:2]]) & ~overlaps

        return [te.compute(left.shape, stays, "stays"), where(best < n, best, -1)]

    return moveaxis(repeat("suppress", count, [candidates < n], choose)[1], 0, -1)
