"""Scatters on a GPU, without atomics: the updates are sorted by their target, and each element takes its own.

The sort is stable, so an element combines its updates in the order of the definition, and gets the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcomp import ops
from refcomp.graph.expansions.blocks import count_up_to
from refcomp.graph.expansions.sorts import as_rows, sorted_items
from refcomp.graph.matching import at_rank, producer
from refcomp.ops import te
from refcomp.ops.base import Shape, axis_of, clamped, flat_index, put, spread
from refcomp.ops.loops import assignment, is_compensated, is_composed, update
from refcomp.ops.movement import wrapped
from refcomp.ops.sorting import Items
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import I32, INDEX
from refcomp.spec.scalar import Dim, Scalar, greatest_of, product
from refcomp.spec.tensor import Origin, Tensor

STEP, LINES = 0.4, 1 << 17
"""Without a sort, a thread takes the updates of a line in turn: the microseconds of each, and the lines at a time."""
SORT, KEYS, ELEMENTS = 12, 10_000, 400_000
"""With one: the microseconds of its launches, and how many keys, and elements of the result, take one more."""
AHEAD = 8
"""Where an element has many updates, its thread loads so many at a time, so that the waits for them overlap."""


def _worth_sorting(keys: Shape, count: Dim, x: Tensor, updates: Tensor) -> bool:
    sorted_keys, elements, given = (greatest_of(product(shape)) for shape in (keys, x.shape, updates.shape))
    return SORT + sorted_keys / KEYS + elements / ELEMENTS < STEP * max(greatest_of(count), given / LINES)


def _keys(shape: tuple[Dim, ...], extents: Shape, indices: Callable[..., Sequence[Scalar]]) -> Tensor:
    """Each update's target, as a position in `extents`. An index out of range traps."""
    code, keys = Code(), Tensor(shape, I32 if greatest_of(product(extents)) < I32.highest else INDEX, "targets")
    with code.each(shape) as at:
        place = [code.let(wrapped(index, n), "index") for index, n in zip(indices(*at), extents, strict=True)]
        inside = te.all(*((index >= 0) & (index < n) for index, n in zip(place, extents, strict=True)))
        code.require(inside, "an index into y is out of bounds")
        code.set(keys[at], te.select(inside, flat_index(place, extents), -1).astype(keys.dtype))
    return code.define([keys])


class _Sorted:
    """Rows of keys in order. The updates of target `t` are those from `starts[row, t]` to `starts[row, t + 1]`."""

    def __init__(self, keys: Tensor, targets: Dim) -> None:
        self.items, self.lines = (items := Items(as_rows(keys), False)), keys.shape[:-1]
        self.ahead = AHEAD if greatest_of(items.n) >= 2 * AHEAD * greatest_of(targets) else 1
        self.ordered, code = sorted_items(items, items.n), Code()
        self.starts = Tensor((*items.rows, targets + 1), I32 if items.packed else INDEX, "starts")
        with code.each(self.starts.shape) as (row, target):
            before = count_up_to(code, lambda i: items.key_of(self.ordered(row, i)), items.n, target - 1)
            code.set(self.starts[row, target], before.astype(self.starts.dtype))
        code.define([self.starts])

    def apply(
        self,
        code: Code,
        line: Sequence[Dim],
        target: Scalar,
        y: Scalar,
        given: Callable[[Scalar], Scalar],
        combine: str,
    ) -> None:
        """Combines the element `y` with its updates. `given` has an update by its number in the line."""
        rows, targets = self.starts.shape
        row, n = clamped(flat_index(line, self.lines), rows), self.items.n
        start, end = (code.let(self.starts[row, clamped(target + side, targets)], "bound") for side in (0, 1))

        def value(place: Scalar) -> Scalar:
            return given(clamped(self.items.index(self.ordered(row, clamped(place.astype(INDEX), n))), n))

        with code.when(start < end):
            if combine == "none":
                return code.set(y, value(end - 1))
            place, total = code.variable(start, "place"), code.variable(y, "total")
            lost = code.variable(te.const(0, y.dtype), "lost") if is_compensated(y.dtype, combine) else None
            with code.during(place < end):
                held = code.array([self.ahead], y.dtype, "updates")
                with code.loop(self.ahead, "ahead") as ahead:
                    code.set(held[ahead], value(te.min(place + ahead, end - 1)))
                with code.loop(self.ahead, "turn") as turn, code.when(place + turn < end):
                    update(code, total, lost, held[turn], combine)
                code.set(place, te.min(place.astype(INDEX) + self.ahead, end).astype(place.dtype))
            code.set(y, total)


def scatter_elements(
    exact: bool, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str
) -> Tensor | None:
    axis, shape = axis_of(axis, x.ndim), updates.shape
    match producer(indices):
        case Origin(ops.expand, [source, _]):  # lines that have the same indices need one sort
            indices = at_rank(source, x.ndim)
    lines, count, n = put(indices.shape, axis), shape[axis], x.shape[axis]
    if is_composed(x.dtype, combine) or not _worth_sorting((*lines, count), count, x, updates):
        return None
    keys = _keys((*lines, count), [n], lambda *at: [indices[spread(indices.shape, (*at[:axis], at[-1], *at[axis:-1]))]])
    code, y, segments = Code(), Tensor(x.shape, x.dtype, "scatter"), _Sorted(keys, n)
    with code.each(put(shape, axis, n)) as at:
        segments.apply(
            code, spread(lines, put(at, axis)), at[axis], y[at], lambda i: updates[put(at, axis, i)], combine
        )
    return code.define([y], assignment(y, x))


def scatter_nd(exact: bool, x: Tensor, indices: Tensor, updates: Tensor, combine: str) -> Tensor | None:
    depth, count = int(indices.shape[-1]), product(indices.shape[:-1])
    if not depth or is_composed(x.dtype, combine) or not _worth_sorting([count], count, x, updates):
        return None
    extents, rows, slices = x.shape[:depth], as_rows(indices), ops.reshape(updates, (count, *x.shape[depth:]))
    keys = _keys((count,), extents, lambda i: [rows[i, part] for part in range(depth)])
    code, y, segments = Code(), Tensor(x.shape, x.dtype, "scatter"), _Sorted(keys, product(extents))
    with code.each(x.shape) as at:
        segments.apply(code, [], flat_index(at[:depth], extents), y[at], lambda i: slices[(i, *at[depth:])], combine)
    return code.define([y], assignment(y, x))
