"""`cached_attention` with an online softmax (Milakov and Gimelshein, 2018), a tile of the cache at a time.

    for each group of heads, and each block of queries:
        for each tile of places that one of them sees:
            transpose its keys
            for each query that sees it:  scores = heads @ keys, the online softmax, and sums += weights @ values
        result = sums / total

The rows of each product are the heads of one query. So a group reads each key once, and a hidden value is skipped
rather than weighed by 0. Tiles start at multiples of `PLACES`, and a query's arithmetic involves no other: it has the
same bits alone, as when decoding, and within a prompt.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from refcomp.ops import te
from refcomp.ops.base import spread, wide
from refcomp.ops.statements import Code
from refcomp.spec.affine import greatest
from refcomp.spec.dtypes import I32, INDEX
from refcomp.spec.scalar import Dim, Scalar, as_expr, ceil_div
from refcomp.spec.tensor import Tensor

PLACES = 64
"""The places of a tile. With `LANES` it fixes the order of the sums. No other size here changes a bit."""
LANES = 8
"""A query's total of weights is kept in so many parts, and place `i` goes to the part `i % LANES`."""
QUERIES = 32
"""How many queries share a transposed tile."""
_QUAD = 4  # the features of each key in one transpose
_REGISTERS = 12  # of `LANES` floats, for a product's sums


def _register_tile(rows: int, columns: int) -> tuple[int, int]:
    """The divisors of both that waste least, on two ports for loads and two for an `fma` that takes four cycles."""

    def cost(tile: tuple[int, int]) -> tuple[float, int]:
        height, vectors = tile[0], -(-tile[1] // LANES)
        return max(height * vectors, height + vectors, 8) / math.prod(tile), -tile[1]

    heights, widths = ([n for n in range(1, whole + 1) if whole % n == 0] for whole in (rows, columns))
    return min(((h, w) for h in heights for w in widths if h * -(-w // LANES) <= _REGISTERS), key=cost)


def _higher(peak: Scalar, score: Scalar) -> Scalar:
    """One instruction, where `max` takes several to pass a NaN on. That reaches the result through its weight."""
    return te.select(score > peak, score, peak)


@dataclass
class _Attention:
    """Writes the statements. `row` is a query's place in its block, `head` a head's in its group, and `left` the
    first place of a tile.
    """

    y: Tensor
    query: Tensor
    keys: Tensor
    values: Tensor
    length: Dim
    ends: Tensor
    starts: Tensor | None
    scale: float
    softcap: float
    bias: Tensor | None
    sinks: Tensor | None

    def tiled(self) -> Tensor:
        self.code, self.dtype = (code := Code()), wide(self.query).dtype
        (batch, tokens, heads, _), groups = self.y.shape, int(self.keys.shape[1])
        self.heads, self.rows = int(heads) // groups, max(min(greatest(as_expr(tokens), {}), QUERIES), 1)
        self.result, blocks = Tensor(self.y.shape, self.y.dtype, "attention"), ceil_div(tokens, self.rows)
        with code.loop(batch, "sample") as self.sample, code.loop(blocks * groups, "task") as task:
            # In a causal prompt the last blocks take longest, so threads start with those.
            self.group, self.top = task % groups, (blocks - 1 - task // groups) * self.rows
            self.block()
        return code.define([self.result])

    def queries(self) -> Iterator[Scalar]:
        """A loop over the block's rows, around what is written for the one item."""
        with self.code.loop(self.rows, "row") as row, self.code.when(self.top + row < self.y.shape[1]):
            yield row

    def place(self, row: Scalar, head: Dim, feature: Scalar) -> tuple[Dim, ...]:
        return self.sample, self.top + row, self.group * self.heads + head, feature

    def limits(self, row: Scalar) -> tuple[Scalar, Scalar]:
        """The first place that a query sees, and the one past its last."""
        at, starts, ends = (self.sample, self.top + row), self.starts, self.ends
        start = te.const(0, INDEX) if starts is None else self.code.let(starts[spread(starts.shape, at)], "start")
        return start, self.code.let(te.min(ends[spread(ends.shape, at)], self.length), "end")

    def block(self) -> None:
        code, state = self.code, (self.rows, self.heads)
        self.peak = code.array(state, self.dtype, "peak")
        self.total = code.array((*state, LANES), self.dtype, "total")
        self.sums = code.array((*state, self.y.shape[3]), self.dtype, "sums")
        low, high = code.variable(te.max_value(INDEX), "low"), code.variable(te.const(0, INDEX), "high")
        for row in self.queries():
            self.start(row)
            start, end = self.limits(row)
            code.set(low, te.min(low, start))
            code.set(high, te.max(high, end))
        with code.loop(ceil_div(self.length, PLACES), "tile") as tile:
            left = tile * PLACES
            with code.when((left < high) & (left + PLACES > low)):
                keys = self.transposed(left)
                for row in self.queries():
                    start, end = self.limits(row)
                    with code.when((left < end) & (left + PLACES > start)):
                        self.accumulate(row, keys, left, start, end)
        for row in self.queries():
            self.finish(row)

    def start(self, row: Scalar) -> None:
        # The peak starts finite, so that a tile whose scores are all -inf does not subtract -inf from -inf.
        code, lowest = self.code, te.min_value(self.dtype)
        with code.loop(self.heads, "head") as head:
            sinks, at = self.sinks, [self.group * self.heads + head]
            sink = None if sinks is None else sinks[spread(sinks.shape, at)].astype(self.dtype)
            code.set(peak := self.peak[row, head], lowest if sink is None else _higher(lowest, sink))
            with code.loop(LANES, "lane") as lane:
                code.set(self.total[row, head, lane], 0)
            if sink is not None:
                code.set(self.total[row, head, 0], te.exp(sink - peak))
            with code.loop(self.y.shape[3], "feature") as feature:
                code.set(self.sums[row, head, feature], 0)

    def transposed(self, left: Scalar) -> Tensor:
        """A tile's keys as (feature, place), through small tiles that fit in registers. The last key fills it up."""
        code, size = self.code, int(self.keys.shape[3])
        keys, width = code.array((size, PLACES), self.dtype, "keys"), math.gcd(size, _QUAD)
        with code.loop(PLACES // LANES, "strip") as strip, code.loop(size // width, "quad") as quad:
            small = code.array((LANES, width), self.dtype, "small")
            with code.loop(width, "feature") as feature:
                for lane in range(LANES):
                    place = te.min(left + strip * LANES + lane, self.length - 1)
                    key = self.keys[self.sample, self.group, place, quad * width + feature]
                    code.set(small[lane, feature], key.astype(self.dtype))
            with code.loop(LANES, "lane") as each:
                for column in range(width):
                    code.set(keys[quad * width + column, strip * LANES + each], small[each, column])
        return keys

    def product(
        self,
        shape: tuple[int, int],
        factors: Callable[[Scalar, Scalar, Scalar], tuple[Scalar, Scalar]],
        counts: Callable[[Scalar], Scalar] = lambda term: te.all(),
    ) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """Gives the head, the column and the sum of each element of a product with so many terms and columns."""
        code, (height, width) = self.code, _register_tile(self.heads, shape[1])
        with code.loop(self.heads // height, "heads") as down, code.loop(shape[1] // width, "columns") as across:
            tile = code.array((height, width), self.dtype, "products")
            with code.loop(width, "column") as j:
                for i in range(height):
                    code.set(tile[i, j], 0)
            with code.loop(shape[0], "term") as term, code.when(counts(term)), code.loop(width, "column") as j:
                for i in range(height):
                    pair = (x.astype(self.dtype) for x in factors(down * height + i, term, across * width + j))
                    code.set(tile[i, j], te.fma(*pair, tile[i, j]))
            with code.loop(width, "column") as j:
                for i in range(height):
                    yield down * height + i, across * width + j, tile[i, j]

    def scores(self, row: Scalar, keys: Tensor, left: Scalar, start: Scalar, end: Scalar) -> Tensor:
        code, scores = self.code, self.code.array((self.heads, PLACES), self.dtype, "scores")

        def factors(head: Scalar, feature: Scalar, place: Scalar) -> tuple[Scalar, Scalar]:
            return self.query[self.place(row, head, feature)], keys[feature, place]

        # Within the tile, the limits fit in as many lanes as the scores do.
        first, past = (code.let(te.min(te.max(at, left) - left, PLACES).astype(I32), "limit") for at in (start, end))
        for head, place, total in self.product((int(keys.shape[0]), PLACES), factors):
            score = total if self.scale == 1 else total * self.scale
            score = te.tanh(score / self.softcap) * self.softcap if self.softcap > 0 else score
            if (bias := self.bias) is not None:
                at = spread(bias.shape, (self.sample, self.group * self.heads + head, self.top + row, left + place))
                score += te.if_then_else(left + place < self.length, bias[at].astype(self.dtype), 0)
            seen = place.astype(I32) < past
            seen = seen if self.starts is None else seen & (place.astype(I32) >= first)
            code.set(scores[head, place], te.select(seen, score, -math.inf))
        return scores

    def accumulate(self, row: Scalar, keys: Tensor, left: Scalar, start: Scalar, end: Scalar) -> None:
        """After it, total == sum(exp(score - peak)) over the places so far, and `sums` weighs the values likewise.

        So when the peak rises, both decay by exp(old - new).
        """
        code, scores = self.code, self.scores(row, keys, left, start, end)
        decay, steps = code.array((self.heads,), self.dtype, "decay"), range(0, PLACES, LANES)
        with code.loop(self.heads, "head") as head:
            peaks, peak = code.array((LANES,), self.dtype, "peaks"), self.peak[row, head]
            with code.loop(LANES, "lane") as lane:
                code.set(peaks[lane], _highest(code, [scores[head, step + lane] for step in steps]))
            higher = code.let(_higher(peak, _highest(code, [peaks[at] for at in range(LANES)])), "higher")
            code.set(decay[head], peak - higher)
            code.set(peak, higher)
        with code.loop(self.heads, "head") as head:
            code.set(decay[head], te.exp(decay[head]))
        with code.loop(self.heads, "head") as head:
            with code.loop(PLACES, "place") as place:
                code.set(scores[head, place], te.exp(scores[head, place] - self.peak[row, head]))
            with code.loop(LANES, "lane") as lane:
                total, added = self.total[row, head, lane], reduce(te.sum, (scores[head, n + lane] for n in steps))
                code.set(total, te.fma(total, decay[head], added))

        def factors(head: Scalar, place: Scalar, feature: Scalar) -> tuple[Scalar, Scalar]:
            return scores[head, place], self.values[self.sample, self.group, left + place, feature]

        def is_seen(place: Scalar) -> Scalar:
            below = (left + place < end) & (left + place < self.length)  # the second is what a proof can use
            return below if self.starts is None else below & (left + place >= start)

        for head, feature, added in self.product((PLACES, int(self.y.shape[3])), factors, is_seen):
            code.set(self.sums[row, head, feature], te.fma(self.sums[row, head, feature], decay[head], added))

    def finish(self, row: Scalar) -> None:
        code = self.code
        with code.loop(self.heads, "head") as head:
            total = code.let(reduce(te.sum, (self.total[row, head, lane] for lane in range(LANES))), "whole")
            share = code.let(te.select(total == 0, 0, 1 / total), "share")
            with code.loop(self.y.shape[3], "feature") as feature:
                mean = self.sums[row, head, feature] * share
                code.set(self.result[self.place(row, head, feature)], mean.astype(self.y.dtype))


def _highest(code: Code, scores: list[Scalar]) -> Scalar:
    """The highest of a power of two of scores, by pairs."""
    while len(scores) > 1:
        scores = [code.let(_higher(*pair), "pair") for pair in zip(scores[::2], scores[1::2], strict=True)]
    return scores[0]


def cached_attention(
    y: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Dim,
    ends: Tensor,
    starts: Tensor | None,
    scale: float,
    softcap: float,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """The result `y` of `cached_attention`, as one stage."""
    return _Attention(y, query, keys, values, length, ends, starts, scale, softcap, bias, sinks).tiled()
