"""Sorting and selection. Where the size of a result depends on the data, the caller works it out first and gives it."""

from __future__ import annotations

from refcomp.ops import te
from refcomp.ops.base import axis_of, broadcast, clamped, floats, operator, put, require, spread
from refcomp.ops.elementwise import minimum
from refcomp.ops.loops import accumulate, repeat, row, scatter_elements
from refcomp.ops.movement import arange, flip, gather, gather_elements, moveaxis, reshape, take_range, transpose
from refcomp.ops.sorting import Tournament, first_few, merge_sort
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Expr
from refcomp.spec.scalar import Dim, Reduction, Scalar, greatest_of, product, surely
from refcomp.spec.tensor import Tensor

BOX = 5
"""How many numbers `box_of` gives."""
_FEW = 1024
"""A tournament gives up to so many elements, or an eighth of a row. Each waits for the last, as a merge's do not."""


@operator
def argsort(x: Tensor, axis: int = -1, count: Dim | None = None, descending: bool = False) -> Tensor:
    """The indices that sort an axis, or the first `count` of them. Equal elements keep their order; NaN is largest."""
    keys = moveaxis(x, axis, -1)
    n = keys.shape[-1]
    count = n if count is None else count
    require(count >= 0 and count <= n, "argsort.1", f"axis {axis} of {x} does not have {count} elements")
    sort = first_few if greatest_of(count) <= max(_FEW, greatest_of(n) // 8) else merge_sort
    return moveaxis(sort(keys, count, descending), -1, axis)


@operator
def search_sorted(rows: Tensor, x: Tensor, right: bool = False) -> Tensor:
    """How many elements of an ascending row are below each of `x`, or with `right` not above it. NaN is largest.

    Each row of `x` is looked up in its own of `rows`, which broadcast.
    """
    fits = (
        0 < rows.ndim <= x.ndim and rows.dtype is x.dtype and broadcast([rows.shape[:-1], x.shape[:-1]]) == x.shape[:-1]
    )
    require(fits, "search_sorted.1", f"{rows} does not have a row of its dtype for each row of {x}")
    n, bits = rows.shape[-1], greatest_of(rows.shape[-1]).bit_length()
    bit = te.reduce_axis((0, bits), "bit")

    def count(*at: Scalar) -> Reduction:
        def with_bit(total: Expr) -> Expr:  # a binary search, which finds the count from its top bit down
            trial = Scalar(total) + (te.const(1, INDEX) << bits - 1 - bit)
            last, wanted = rows[(*spread(rows.shape[:-1], at[:-1]), clamped(trial - 1, n))], x[at]
            below = (last <= wanted) | te.isnan(wanted) if right else ~(last >= wanted) & ~te.isnan(last)
            return te.select(te.if_then_else(trial <= n, below, False), trial, Scalar(total)).expr

        return Reduction((bit,), te.const(0, INDEX).expr, with_bit)

    return te.compute(x.shape, count, "search")


@operator
def true_positions(mask: Tensor, count: Dim) -> Tensor:
    """Along the last axis, the first `count` indices at which `mask` is not zero. Any more are that axis's extent."""
    code, n = Code(), mask.shape[axis_of(-1, mask.ndim)]
    positions = Tensor((*mask.shape[:-1], count + 1), INDEX, "positions")
    with code.each(positions.shape) as at:
        code.set(positions[at], n)
    with code.each(mask.shape[:-1]) as line:
        found = code.variable(te.const(0, INDEX), "found")
        free = positions[(*line, clamped(found, count + 1))]
        with code.loop(n, "index") as index:  # every index is stored, and only a true one kept: no branch to mispredict
            code.set(free, index)
            code.set(found, found + mask[(*line, index)].astype("bool").astype(INDEX))
        code.set(free, n)
    return take_range(code.define([positions]), -1, 0, count)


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
    return distinct(x, order, is_new, count, axis, ascending)


def distinct(
    x: Tensor, order: Tensor, is_new: Tensor, count: Dim, axis: int, ascending: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`unique`, for a caller that has the `sorted_kinds` already, since the count comes from them."""
    starts = true_positions(is_new, count + 1)
    firsts = gather(order, take_range(starts, 0, 0, count))
    kinds = scatter_elements(order, order, accumulate(is_new.astype("int64"), 0) - 1)
    sizes = te.compute((count,), lambda i: starts[i + 1] - starts[i], "sizes")
    if not ascending:
        by_first = argsort(firsts)
        firsts, sizes = gather(firsts, by_first), gather(sizes, by_first)
        kinds = gather(scatter_elements(by_first, by_first, arange(count)), kinds)
    return gather(x, firsts, axis), firsts, kinds, sizes


def box_of(code: Code, corners: list[Scalar]) -> list[Scalar]:
    """The least corner of a box, its greatest, and its area."""
    ends = [code.let(pick(corners[axis], corners[axis + 2]), "end") for pick in (te.min, te.max) for axis in (0, 1)]
    return [*ends, code.let((ends[2] - ends[0]) * (ends[3] - ends[1]), "area")]


def overlap(a: list[Scalar], b: list[Scalar]) -> Scalar:
    """The intersection of two boxes over their union. A NaN in either is in its area, so plain comparisons will do."""

    def shared(axis: int) -> Scalar:
        low = te.select(a[axis] > b[axis], a[axis], b[axis])
        high = te.select(a[axis + 2] < b[axis + 2], a[axis + 2], b[axis + 2])
        return te.select(high - low > 0, high - low, 0)

    both = shared(0) * shared(1)
    return both / (a[4] + b[4] - both)


@operator
def suppress_overlaps(corners: Tensor, scores: Tensor, candidates: Tensor, count: Dim, threshold: Tensor) -> Tensor:
    """For each batch and class, the `count` best-scoring `candidates` that overlap no better one; then -1.

    `corners` is (batch, boxes, 4), `scores` is (batch, classes, boxes), and `candidates` has each class's box numbers,
    as `true_positions` gives them. Two boxes overlap if their intersection over their union is above `threshold`.
    """
    fits = scores.ndim == 3 and corners.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits and scores.shape[:2] == candidates.shape[:-1], "suppress_overlaps.1", f"{corners} do not fit {scores}")
    boxes, n, length = floats(corners, "suppress_overlaps"), scores.shape[2], candidates.shape[2]
    code, chosen = Code(), Tensor((*scores.shape[:2], count), INDEX, "suppress")
    kept = Tensor((*chosen.shape, BOX), boxes.dtype, "kept")
    with code.each(chosen.shape) as at:
        code.set(chosen[at], -1)
    with code.each(kept.shape) as at:
        code.set(kept[at], 0)
    if surely(n == 0) or surely(length == 0) or surely(count == 0):
        return code.define([chosen, kept])
    ranking = Tournament(gather_elements(scores, minimum(candidates, n - 1), 2), descending=True)
    # The boxes come best first, and no more of them are ranked than it takes to keep `count`.
    with code.each(scores.shape[:2]) as line:
        ranking.start(code, line)
        tried, found = (code.variable(te.const(0, INDEX), name) for name in ("tried", "found"))
        with code.during((tried < length) & (found < count)):
            number = code.let(candidates[(*line, clamped(ranking.pop(code, line), length))], "number")
            code.set(tried, tried + 1)
            with code.when(number < n):
                box = box_of(code, [boxes[line[0], clamped(number, n), part] for part in range(4)])
                passed = code.variable(te.const(0, INDEX), "passed")
                other = [kept[(*line, clamped(passed, count), part)] for part in range(BOX)]
                with code.during((passed < found) & ~(overlap(box, other) > threshold[(0,) * threshold.ndim])):
                    code.set(passed, passed + 1)
                with code.when(passed == found):
                    code.set(chosen[(*line, clamped(found, count))], number)
                    for place, value in zip(other, box, strict=True):
                        code.set(place, value)
                    code.set(found, found + 1)
    return code.define([chosen, kept, *ranking.tree])
