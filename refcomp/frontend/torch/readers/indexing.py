"""Readers of the operators that pick or update the elements that a tensor names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.torch.call import Call, Operand, Readers, along, before, equals, flat, typed, viewed
from refcomp.graph.matching import at_rank, is_scalar
from refcomp.ops.base import broadcast, is_one, put, unflatten, wide
from refcomp.spec.dtypes import BOOL, INDEX, U8
from refcomp.spec.scalar import Dim, product, surely
from refcomp.spec.tensor import Tensor

reads = Readers()
Indices = Sequence[Tensor | None]
_COMBINATIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _from_front(indices: Tensor) -> Tensor:
    """Indices of which torch refuses a negative one. That goes out of range, where it traps and does not wrap."""
    return ops.where(indices < 0, indices.dtype.highest, indices)


@reads("embedding")
def embedding(call: Call, table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return ops.gather(table, _from_front(indices))


@reads("index_select")
def index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    y, axis = along(x, dim)
    return ops.gather(y, _from_front(flat(indices)), axis)


@reads("gather")
def gather(call: Call, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    y, axis = along(x, dim)
    return ops.gather_elements(y, _from_front(at_rank(indices, y.ndim)), axis)


@reads("take")
def take(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return ops.gather(flat(x), indices)


def _coordinates(call: Call, mask: Tensor, expected: Dim | None) -> list[Tensor]:
    """For each axis, the indices of the elements that are not zero."""
    chosen = flat(mask).astype(BOOL)
    return unflatten(ops.true_positions(chosen, call.count(chosen, expected)), mask.shape or (1,))


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    shape = broadcast([part.shape for part in parts])
    return ops.concat([ops.expand_dims(ops.expand(part.astype(INDEX), shape), -1) for part in parts], -1)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def _by_axis(call: Call, rank: int, indices: Indices, picked: Callable[[int], Dim | None]) -> dict[int, Tensor]:
    """The indices along each axis that has any. A mask stands for the coordinates of its true elements.

    `picked` gives an extent of what is picked, by its axis from the back, if that is known beforehand.
    """
    spans = [index.ndim if index and _is_mask(index) else 1 for index in indices]
    need(all(spans), "a mask of no axes is not supported")
    owners = [index for index, span in zip(indices, spans, strict=True) for _ in range(span)]
    axes = [axis for axis, index in enumerate(owners) if index]
    count = picked(len(axes) + _place(axes) - rank - 1) if any(map(_is_mask, indices)) else None
    listed: list[Tensor] = []
    for index in filter(None, indices):
        listed += _coordinates(call, index, count) if _is_mask(index) else [index]
        count = listed[-1].shape[0] if _is_mask(index) else count
    return dict(zip(axes, listed, strict=True))


def _place(axes: Collection[int]) -> int:
    """Where the axes of the indices go: in place of those that they index if these are neighbours, or else first."""
    return min(axes) if max(axes) - min(axes) < len(axes) else 0


def _first(chosen: dict[int, Tensor], rank: int) -> list[int]:
    return [*chosen, *(axis for axis in range(rank) if axis not in chosen)]


@reads("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Tensor, indices: Indices) -> Tensor:
    chosen = _by_axis(call, x.ndim, indices, call.extent)
    shape, start = broadcast([part.shape for part in chosen.values()]), _place(chosen)
    if len(chosen) == 1:
        return ops.gather(x, chosen[start], start)
    varying = [axis - part.ndim for part in chosen.values() for axis, n in enumerate(part.shape) if not is_one(n)]
    if varying == sorted(set(varying)) and list(chosen) == list(range(start, start + len(chosen))):
        # Each index has axes of its own, as in a resize, so one gather follows another.
        y = x
        for axis, part in chosen.items():
            y = ops.gather(y, flat(part), axis)
        return viewed(y, (*x.shape[:start], *shape, *x.shape[start + len(chosen) :]))
    y = ops.gather_nd(ops.transpose(x, _first(chosen, x.ndim)), _stacked(list(chosen.values())))
    rest = list(range(len(shape), y.ndim))
    return ops.transpose(y, [*rest[:start], *range(len(shape)), *rest[start:]])


@reads("index_put _unsafe_index_put")
def index_put(call: Call, x: Tensor, indices: Indices, given: Tensor, accumulate: bool) -> Tensor:
    (*skipped, last), values, combine = indices, typed(given, x.dtype), "add" if accumulate else "none"
    if last and _is_mask(last) and not any(skipped) and is_scalar(values) and not accumulate:
        mask = viewed(last.astype(BOOL), last.shape + (1,) * (x.ndim - len(skipped) - last.ndim))
        return ops.where(mask, ops.reshape(values, ()), x)

    def picked(axis: int) -> Dim | None:
        return None if -axis > values.ndim or is_one(values.shape[axis]) else values.shape[axis]

    chosen = _by_axis(call, x.ndim, indices, picked)
    shape, start, order = broadcast([part.shape for part in chosen.values()]), _place(chosen), _first(chosen, x.ndim)
    rest = [x.shape[axis] for axis in order[len(chosen) :]]
    whole = (*rest[:start], *shape, *rest[start:])
    updates = ops.expand(viewed(values, values.shape[max(values.ndim - len(whole), 0) :]), whole)
    if len(chosen) == 1 and start:  # as into a cache, which is then not transposed
        places = flat(chosen[start])
        return _scatter_slices(x, start, places, viewed(updates, put(x.shape, start, *places.shape)), combine)
    own = range(start, start + len(shape))
    updates = ops.transpose(updates, [*own, *(axis for axis in range(len(whole)) if axis not in own)])
    y = ops.scatter_nd(ops.transpose(x, order), _stacked(list(chosen.values())), updates, combine)
    return ops.transpose(y, [order.index(axis) for axis in range(x.ndim)])


def _spread(places: Tensor, axis: int, like: Tensor) -> Tensor:
    return ops.expand(ops.reshape(places, put([1] * like.ndim, axis, *places.shape)), like.shape)


def _scatter_slices(x: Tensor, axis: int, places: Tensor, updates: Tensor, combine: str) -> Tensor:
    if axis == 0:
        return ops.scatter_nd(x, ops.expand_dims(places, 1), updates, combine)
    return ops.scatter_elements(x, _spread(places, axis, updates), updates, axis, combine)


@reads("index_copy")
def index_copy(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, combine: str = "none") -> Tensor:
    (y, axis), places = along(x, dim), _from_front(flat(indices))
    return _scatter_slices(y, axis, places, viewed(source, put(y.shape, axis, *places.shape)), combine)


@reads("index_add")
def index_add(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Operand) -> Tensor:
    times = ops.bitwise_and if x.dtype is BOOL else ops.multiply
    return index_copy(
        call, x, dim, indices, source if equals(alpha, 1) else times(source, typed(alpha, x.dtype)), "add"
    )


@reads("put")
def put_flat(call: Call, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return viewed(
        ops.scatter_elements(flat(x), flat(indices), flat(source), 0, "add" if accumulate else "none"), x.shape
    )


@reads("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Operand, reduce: str = "", include_self: bool = True
) -> Tensor:
    if surely(product(indices.shape) == 0):
        return x
    y, axis = along(x, dim)
    places, updates = _from_front(at_rank(indices, y.ndim)), typed(source, x.dtype)
    for at, n in enumerate(places.shape[: updates.ndim]):
        updates = ops.take_range(updates, at, 0, n)

    def scattered(start: Tensor, values: Operand, combine: str) -> Tensor:
        return ops.scatter_elements(start, places, ops.expand(typed(values, start.dtype), places.shape), axis, combine)

    combine = _COMBINATIONS.get(reduce, "none")
    if not include_self:
        y = scattered(y, {"add": 0, "mul": 1, "max": x.dtype.lowest, "min": x.dtype.highest}[combine], "none")
    if reduce != "mean":
        return scattered(y, updates, combine)
    total, count = scattered(wide(y), updates, "add"), scattered(ops.full(y.shape, int(include_self), INDEX), 1, "add")
    return (ops.divide if x.dtype.is_float else ops.floor_divide)(total, ops.maximum(count, 1).astype(total.dtype))


reads("scatter_add")(lambda *given: scatter(*given, reduce="add"))  # type: ignore[misc]


@reads("index_reduce")
def index_reduce(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, **form: bool) -> Tensor:
    updates, axis = along(source, dim)
    return scatter(call, x, dim, _spread(flat(indices), axis, updates), updates, reduce, **form)


@reads("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    return ops.take_range(_stacked(_coordinates(call, x, call.extent(0))), 1, 0, x.ndim)


@reads("nonzero_static")
def nonzero_static(call: Call, x: Tensor, *, size: Dim, fill_value: int) -> Tensor:
    places = ops.true_positions(flat(x), size)
    return ops.where(ops.expand_dims(places < product(x.shape), 1), _stacked(unflatten(places, x.shape)), fill_value)


def _triangle_indices(upper: bool, call: Call, rows: Dim, columns: Dim, offset: Dim) -> Tensor:
    inside = flat(ops.triangle(ops.full((rows, columns), 1, INDEX), offset, upper))
    return ops.transpose(_stacked(unflatten(ops.true_positions(inside, call.shape[1]), (rows, columns))))


reads("tril_indices")(partial(_triangle_indices, False))
reads("triu_indices")(partial(_triangle_indices, True))


@reads("masked_select")
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    return index(call, flat(ops.expand(x, mask.shape)), [flat(ops.expand(mask, x.shape))])


@reads("masked_scatter")
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    # A mask that is the same along a row, as where an image's tokens go into a text's, is counted once for the row.
    rows, size = before(mask, ops.expand) or mask, product(source.shape)
    shape = broadcast([x.shape, mask.shape])
    width = shape[-1] if shape and rows.ndim and is_one(rows.shape[-1]) else 1
    chosen = ops.expand(rows, shape if is_one(width) else (*shape[:-1], 1))
    counts = flat(chosen).astype(INDEX)
    call.check(ops.reduce_sum(counts) * width <= size, "masked_scatter has fewer elements than its mask takes")
    if surely(size == 0):
        return ops.expand(x, shape)
    starts = ops.reshape(ops.accumulate(counts, 0, "add", True), chosen.shape) * width
    places = starts if is_one(width) else starts + ops.arange(width)
    return ops.where(chosen, ops.gather(flat(source), ops.minimum(places, size - 1)), x)


@reads("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: Call, table: Tensor, indices: Tensor, offsets: Tensor, *form: Tensor | int | None) -> Tensor:
    _, mode, _, weights, _, padding = form
    (bags, width), starts = call.shape, offsets.astype(INDEX)
    # What belongs to no bag goes to one more, which is dropped.
    owners = ops.search_sorted(starts, ops.arange(indices.shape[0]), True) - 1
    owners = ops.expand_dims(ops.where(ops.equal(indices, padding) | (owners < 0), bags, owners), 1)
    rows = wide(embedding(call, table, indices))
    rows = rows * ops.expand_dims(wide(weights), 1) if isinstance(weights, Tensor) else rows
    start = ops.full((bags + 1, width), rows.dtype.lowest if mode == 2 else 0, rows.dtype)
    y = ops.scatter_nd(start, owners, rows, "max" if mode == 2 else "add")
    if mode:
        counts = ops.scatter_nd(ops.full((bags + 1, 1), 0, INDEX), owners, ops.full(owners.shape, 1, INDEX), "add")
        y = ops.where(counts > 0, y if mode == 2 else y / counts.astype(y.dtype), 0)
    return ops.take_range(y, 0, 0, bags)
