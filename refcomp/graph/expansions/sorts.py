"""Sorting on a GPU: a block merge-sorts a tile in shared memory, and each later launch merges pairs of runs.

Where only the first few of a row are wanted, each tile gives just its first few, and those are sorted again.
"""

from __future__ import annotations

from collections.abc import Callable

from refcomp import ops
from refcomp.graph.expansions.blocks import THREADS, power_of_two
from refcomp.ops import te
from refcomp.ops.sorting import Item, Items, assign, least, merge, precedes, read, select
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import I32, INDEX, DType
from refcomp.spec.scalar import Dim, Scalar, ceil_div, greatest_of, product, surely
from refcomp.spec.tensor import Tensor

Source = Callable[[Scalar, Scalar], Item]
"""The item at a place in a row."""

CHUNK = 4
"""How many items a thread sorts in its registers, and then how many of each merge it gives."""


def _positions(n: Dim) -> DType:
    """A GPU has 32-bit registers. A merge looks up to two runs ahead."""
    return I32 if greatest_of(n) < 1 << 28 else INDEX


def _sort_chunk(code: Code, given: Callable[[Scalar], Item], words: int) -> Callable[[Scalar], Item]:
    """A thread's own items in order, by the network of a bubble sort."""
    held = [code.array([CHUNK], INDEX, "held") for _ in range(words)]
    with code.loop(CHUNK, "item") as item:
        assign(code, read(held, item), given(item))
    with code.each([CHUNK - 1] * 2) as (done, item), code.when(item + done < CHUNK - 1):
        a, b = ([code.let(word, "word") for word in read(held, item + side)] for side in (0, 1))
        assign(code, read(held, item), least(a, b))
        assign(code, read(held, item + 1), select(precedes(a, b), b, a))
    return lambda item: read(held, item)


class _Sort:
    """Sorts rows of `n` items. `last` is an item that comes after all others."""

    def __init__(self, source: Source, rows: Dim, n: Dim, last: Item) -> None:
        self.source, self.rows, self.n, self.last = source, rows, n, last
        self.tile = min(max(power_of_two(n), CHUNK), THREADS * CHUNK)
        self.tiles = ceil_div(n, self.tile) if greatest_of(n) > self.tile else 1

    def room(self, *shape: Dim) -> list[Tensor]:
        return [Tensor((self.rows, *shape), INDEX, "runs") for _ in self.last]

    def sort_tiles(self, code: Code, kept: Dim, target: Source) -> None:
        """Writes the first `kept` items of each tile, one tile after another. A block takes several short rows."""
        tile, stacked = self.tile, min(THREADS * CHUNK // self.tile, greatest_of(self.rows))
        first, levels = CHUNK.bit_length() - 1, (tile // CHUNK).bit_length() - 1
        with code.each([ceil_div(self.rows, stacked), self.tiles]) as (top, number):
            runs = [code.array([stacked, 2, tile], INDEX, "tile", "shared") for _ in self.last]
            with code.each([stacked, tile // CHUNK]) as (row, thread):

                def given(item: Scalar) -> Item:
                    """An item has its index, so any thread may start with it. Neighbours take neighbours."""
                    line, at = top * stacked + row, number * tile + item * (tile // CHUNK) + thread
                    inside = (line < self.rows) & (at < self.n)
                    return [
                        te.if_then_else(inside, *pair) for pair in zip(self.source(line, at), self.last, strict=True)
                    ]

                own = _sort_chunk(code, given, len(runs))
                with code.loop(CHUNK, "item") as item:
                    assign(code, read(runs, row, first % 2, thread * CHUNK + item), own(item))
            if levels:
                with code.loop(levels, "level") as level:
                    merge(code, runs, level + first, CHUNK, True, I32)
            with code.each([stacked, kept]) as (row, place), code.when(top * stacked + row < self.rows):
                written = target(top * stacked + row, number * kept + place)
                assign(code, written, read(runs, row, (first + levels) % 2, place))

    def first(self, count: Dim) -> Source:
        """The first `count` items of each row."""
        code, most = Code(), greatest_of(count)
        if greatest_of(self.n) <= self.tile or most <= self.tile // 2:
            kept = min(most, self.tile)
            best = self.room(self.tiles * kept)
            self.sort_tiles(code, kept, lambda *at: read(best, *at))
            code.define(best)
            rest = _Sort(lambda *at: read(best, *at), self.rows, best[0].shape[1], self.last)
            return rest.source if greatest_of(self.n) <= self.tile else rest.first(count)
        runs, done = self.room(2, self.tiles * self.tile), self.tile.bit_length() - 1
        self.sort_tiles(code, self.tile, lambda row, at: read(runs, row, done % 2, at))
        with code.loop(levels := greatest_of(self.tiles - 1).bit_length(), "level") as level:
            merge(code, runs, level + done, CHUNK, True, _positions(self.n))
        code.define(runs)
        return lambda row, at: read(runs, row, (done + levels) % 2, at)


def sorted_items(items: Items, count: Dim) -> Source:
    """The first `count` items in each row of a matrix, in order."""
    (rows,), n = items.rows, items.n

    def source(row: Scalar, at: Scalar) -> Item:
        return items.item(items.key([row], at), at)

    if surely(count == 1) and items.packed:
        at = te.reduce_axis((0, n), "item")
        best = te.compute([rows], lambda row: te.min(source(row, at)[0], at), "best")
        return lambda row, _: [best[row]]
    return _Sort(source, rows, n, items.last).first(count)


def as_rows(x: Tensor) -> Tensor:
    """A tensor as a matrix with the same last axis."""
    return ops.reshape(x, (product(x.shape[:-1]), x.shape[-1]))


def argsort(exact: bool, x: Tensor, axis: int, count: Dim | None, descending: bool) -> Tensor:
    keys = ops.moveaxis(x, axis, -1)
    items, count = Items(as_rows(keys), descending), keys.shape[-1] if count is None else count
    ordered = sorted_items(items, count)
    order = te.compute((*items.rows, count), lambda *at: items.index(ordered(*at)), "order")
    return ops.moveaxis(ops.reshape(order, (*keys.shape[:-1], count)), -1, axis)
