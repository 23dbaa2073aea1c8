"""The two algorithms that put rows in order: a tournament for the first few elements, and a merge sort for all.

Both work on *items*. An item is an integer key and its index, so no two are equal, and any sort of them is stable.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refcomp.ops import te
from refcomp.ops.base import Shape, clamped, wide
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import I32, INDEX, DType
from refcomp.spec.scalar import Dim, Reduction, Scalar, ceil_div, greatest_of, largest
from refcomp.spec.tensor import Tensor

Item = Sequence[Scalar]
"""int64 words, the most significant first. A 32-bit key shares one with its index."""
Row = Sequence[Scalar]

_CHUNK = 64
"""How many items of a merge follow from one binary search."""


def _key(value: Scalar) -> Scalar:
    """A signed integer in the same order as the values. Both zeros are one key, and every NaN is the highest."""
    value, signed = wide(value), INDEX if value.dtype.bits == 64 else I32
    if (value.dtype.is_signed and value.dtype.is_int) or value.dtype.bits < 32:
        return value.astype(signed)
    bits = te.reinterpret(signed, value)
    if value.dtype.is_int:
        return bits ^ signed.lowest
    size, infinity = bits & signed.highest, np.array(np.inf, value.dtype.numpy).view(signed.numpy).item()
    return te.select(size > infinity, signed.highest, te.select(bits < 0, -size, size))


def precedes(a: Item, b: Item) -> Scalar:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def select(condition: Scalar, a: Item, b: Item) -> Item:
    return [te.select(condition, *pair) for pair in zip(a, b, strict=True)]


def least(a: Item, b: Item) -> Item:
    return [te.min(a[0], b[0])] if len(a) == 1 else select(precedes(a, b), a, b)


def _held(code: Code, item: Item) -> Item:
    return [code.let(word, "word") for word in item]


def assign(code: Code, target: Item, item: Item) -> None:
    for place, word in zip(target, _held(code, item), strict=True):
        code.set(place, word)


def read(words: Sequence[Tensor], *at: Dim) -> Item:
    return [word[at] for word in words]


class Items:
    """The items along the last axis of `x`. Those past its end come after all the others."""

    def __init__(self, x: Tensor, descending: bool) -> None:
        self.x, self.descending, self.rows, self.n = x, descending, x.shape[:-1], x.shape[-1]
        self.packed = x.dtype.bits <= 32 and greatest_of(self.n) < 1 << 31
        self.last = [te.const(INDEX.highest, INDEX)] * (2 - self.packed)

    def key(self, row: Row, index: Scalar) -> Scalar:
        key = _key(self.x[(*row, index)])
        return te.if_then_else(index < self.n, ~key if self.descending else key, key.dtype.highest)

    def item(self, key: Scalar, index: Scalar) -> Item:
        return [key.astype(INDEX) << 32 | index] if self.packed else [key.astype(INDEX), index]

    def index(self, item: Item) -> Scalar:
        return item[0] & 0xFFFFFFFF if self.packed else item[1]

    def key_of(self, item: Item) -> Scalar:
        return item[0] >> 32 if self.packed else item[0]

    def room(self, shape: Shape, name: str) -> list[Tensor]:
        """A tensor for each word, with this shape in each row."""
        return [Tensor((*self.rows, *shape), INDEX, name) for _ in self.last]


class Tournament(Items):
    """Gives the indices of a row in order, one at a time: a winner tree (Knuth, TAOCP 5.4.1) over groups of items.

    Item `i` is in group `i % groups`, so one pass in vectors finds the least of each. Those are the leaves of `tree`,
    in which node `k` is the lesser of `2 * k` and `2 * k + 1`. The time does not depend on the data.
    """

    def __init__(self, x: Tensor, descending: bool) -> None:
        super().__init__(x, descending)
        self.size = 16 if greatest_of(self.n) > 512 else 4
        self.groups = groups = self.n // self.size + 2
        self.tree = self.room([2 * groups], "tree")
        shape, member = (*self.rows, self.size, groups), te.reduce_axis((0, self.size), "member")
        self.keys = te.compute(shape, lambda *at: self.key(at[:-2], at[-2] * groups + at[-1]), "keys")

        def best(*at: Scalar) -> Reduction:
            item = self._member(at[:-1], member, at[-1])
            joint = te.comm_reducer(least, lambda *_: self.last)
            return te.min(item[0], member) if self.packed else joint(item, member)

        leaves = te.compute((*self.rows, groups), best, "leaves")
        self.leaves: Sequence[Tensor] = leaves if isinstance(leaves, tuple) else [leaves]

    def _member(self, row: Row, member: Scalar, group: Scalar) -> Item:
        return self.item(self.keys[(*row, member, group)], member * self.groups + group)

    def start(self, code: Code, row: Row) -> None:
        """Play every match."""
        assign(code, read(self.tree, *row, 0), self.last)
        with code.loop(self.groups, "leaf") as leaf:
            assign(code, read(self.tree, *row, self.groups + leaf), read(self.leaves, *row, leaf))
        with code.loop(self.groups - 1, "match") as back:
            node = self.groups - 1 - back
            sides = (read(self.tree, *row, 2 * node + side) for side in (0, 1))
            assign(code, read(self.tree, *row, node), least(*sides))

    def pop(self, code: Code, row: Row) -> Scalar:
        """The winner's index. The next item of its group takes its place, and replays its matches up to the root."""
        winner = _held(code, read(self.tree, *row, 1))
        group = code.let(self.index(winner) % self.groups, "group")
        best = [code.variable(word, "best") for word in self.last]
        with code.loop(self.size, "member") as member:
            item = _held(code, self._member(row, member, clamped(group, self.groups)))
            assign(code, best, least(best, select(precedes(winner, item), item, self.last)))

        def node(number: Scalar) -> Item:
            return read(self.tree, *row, clamped(number, 2 * self.groups))

        assign(code, node(self.groups + group), best)
        with code.loop(greatest_of(2 * self.groups - 1).bit_length() - 1, "level") as level:
            at = te.max((self.groups + group) >> level, 1)  # the root's rival is node 0, which always loses
            assign(code, best, least(best, node(at ^ 1)))
            assign(code, node(te.max(at >> 1, 1)), best)
        return self.index(winner)


def first_few(x: Tensor, count: Dim, descending: bool) -> Tensor:
    """The indices of the first `count` items of each row, in time linear in the row and then logarithmic for each."""
    code, items, order = Code(), Tournament(x, descending), Tensor((*x.shape[:-1], count), INDEX, "argsort")
    with code.each(items.rows) as row:
        items.start(code, row)
        with code.loop(count, "place") as place:
            code.set(order[(*row, place)], items.pop(code, row))
    return code.define([order, *items.tree])


def merge(code: Code, runs: Sequence[Tensor], level: Dim, chunk: int, search: bool, whole: DType = INDEX) -> None:
    """Merges pairs of runs of `2 ^ level` items, from one side of `runs` (*rows, 2, items) to the other.

    This is merge path (Odeh and others, 2012). A binary search finds how many of the items before a chunk come from
    the first run, so that no chunk waits for another. A chunk that is a whole pair needs no `search`.
    Places in a row are worked out in the dtype `whole`.
    """
    *rows, _, n = runs[0].shape
    with code.each([*rows, n // chunk]) as (*row, number):
        width, start = code.let(te.const(1, whole) << te.const(level).astype(whole), "width"), number * chunk
        first = code.let(start.astype(whole) & -2 * width, "first")
        second, end = (code.let(te.min(first + width * part, te.const(n).astype(whole)), "bound") for part in (1, 2))
        left = code.variable(first, "left")

        def from_first(i: Scalar, done: Scalar) -> tuple[Scalar, Item, Item]:
            """Whether item `i` comes next, when the output is at `done`; that item; and the second run's."""
            j = code.let(second + done.astype(whole) - i, "right")
            a, b = (_held(code, read(runs, *row, level % 2, clamped(at.astype(INDEX), n))) for at in (i, j))
            return code.let((i < second) & ((j >= end) | precedes(a, b)), "takes"), a, b

        if search:
            with code.loop(level + 1, "bit") as bit:
                trial = code.let(left + (width >> bit.astype(whole)), "trial")
                code.set(
                    left, te.select((trial <= start.astype(whole)) & from_first(trial - 1, start - 1)[0], trial, left)
                )
        with code.loop(chunk, "step") as step:
            takes, a, b = from_first(left, start + step)
            assign(code, read(runs, *row, (level + 1) % 2, start + step), select(takes, a, b))
            code.set(left, left + takes.astype(whole))


def merge_sort(x: Tensor, count: Dim, descending: bool) -> Tensor:
    """The indices of the first `count` items of each row, by a bottom-up merge sort of all."""
    code, items = Code(), Items(x, descending)
    n = largest(ceil_div(items.n, _CHUNK), 1) * _CHUNK
    runs, short, levels = items.room([2, n], "runs"), _CHUNK.bit_length() - 1, greatest_of(n - 1).bit_length()
    with code.each([*items.rows, n]) as (*row, index):
        assign(code, read(runs, *row, 0, index), items.item(items.key(row, index), index))
    for level in range(short - 1):
        merge(code, runs, level, 2 << level, search=False)
    with code.loop(levels - (short - 1), "level") as later:
        merge(code, runs, later + (short - 1), _CHUNK, search=True)
    code.define(runs)
    return te.compute((*items.rows, count), lambda *at: items.index(read(runs, *at[:-1], levels % 2, at[-1])), "order")
