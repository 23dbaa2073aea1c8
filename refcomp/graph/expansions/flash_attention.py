"""FlashAttention (Dao et al., 2022): `attention` a tile at a time, so that no matrix of scores is ever whole.

    for each block of queries:
        start:  fetch the queries; peak = lowest; total = sums = 0
        for each block of keys:
            score:      scores = scale * queries @ keys.T + mask
            accumulate: the online softmax, and sums += weights @ values
        finish: result = sums / total

The tiles are shaped for the accumulators of mma.sync and wgmma, which spread each row over four threads, two columns at
a time. Where the blocks of queries are few, each takes a share of the keys, and a second func merges their results.
That is Flash-Decoding (Dao et al., 2023).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from refcomp import ops
from refcomp.graph.expansions.views import ROW, View, batch_axes, view_of
from refcomp.graph.masks import uniform_value
from refcomp.ops import te
from refcomp.ops.base import Shape, is_one, spread, store_at, wide
from refcomp.ops.linear import attention_scale
from refcomp.ops.memo import remembered
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import BF16, F16, F32, INDEX, DType
from refcomp.spec.expr import Expr, Var, substitute, variables
from refcomp.spec.graph import call, leaves
from refcomp.spec.ir import Alloc, Body, For, Func, If, allocating, nest
from refcomp.spec.scalar import Dim, Local, Reduction, Scalar, as_dim, as_expr, ceil_div, greatest_of, product, surely
from refcomp.spec.tensor import Stage, Tensor, block_nest, make_func

STRIP, DEPTH = 64, 16
"""The most queries that one matrix product takes, which are the rows of a wgmma; and the terms it takes at once."""
PARTS = 4
"""A row's peak and total are each kept in so many parts, one for each thread that holds columns of the row."""
FEW_STEPS = 4
"""A block with no more tiles of keys than this gains less from skipping or sharing them than a launch costs."""
MOST_SHARES = 32
_CHANGES = 1 << 32
_INDICES = Local("i"), Local("j"), Local("k")
i, j, k = map(Scalar, _INDICES)  # the row, column and term in every block
_PART = j // 2 % PARTS  # the part that holds column j
_COLUMN = (k // 2 * PARTS + j) * 2 + k % 2  # the kth column that part j holds


def _block(name: str, extents: Shape, body: Body) -> Body:
    """A block over rows `i` and columns `j`, and over terms `k` if there is a third extent."""
    ranges = zip(_INDICES, ("spatial", "spatial", "reduce"), map(as_expr, extents), strict=False)
    return block_nest(name, list(ranges), body)


def _fill(name: str, tile: Tensor, value: Scalar | float, *terms: int) -> Body:
    """The block `tile[i, j] = value`."""
    return _block(name, (*tile.shape, *terms), store_at(tile, (i, j), value))


def _loop(name: str, extent: Dim, body: Callable[[Scalar], Body]) -> Body:
    return (For(var := Local(name), as_expr(as_dim(extent)), body(Scalar(var))),)


def _all(tests: Sequence[Scalar | bool]) -> Scalar | None:
    """A conjunction without its tests that are just True, or None if no other is left."""
    return te.all(*left) if (left := [test for test in tests if test is not True]) else None


def _where(tests: Sequence[Scalar | bool], body: Body) -> Body:
    return body if (test := _all(tests)) is None else (If(test.expr, body),)


def _within(index: Scalar, extent: Dim, step: int) -> Scalar:
    """An index into tiles of so many, moved back where the last reaches past the `extent`."""
    return index if surely(extent % step == 0) else te.min(index, extent - 1)


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _placed(indices: Sequence[Dim], batch: Sequence[Dim], token: Dim) -> list[Scalar]:
    """Some indices of a view, for one token."""
    values = dict(zip([*batch_axes(len(batch)), ROW], map(as_expr, (*batch, token)), strict=True))
    return [Scalar(substitute(as_expr(at), values)) for at in indices]


class _Operand:
    """A parameter that holds matrices of `tokens` by `features`. Their tiles have a `width` in multiples of `step`."""

    def __init__(self, name: str, view: View, tokens: Dim, features: int, step: int) -> None:
        self.tensor, self.corner = Tensor(view.source.shape, view.source.dtype, name), view.corner
        self.flags = view.kept and Tensor(view.kept[0].shape, view.kept[0].dtype, f"kept_{name}")
        self.flag = view.kept[1] if view.kept else ()
        self.tokens, self.features, self.width = tokens, features, _rounded_up(features, step)

    def place(self, batch: Sequence[Dim], token: Dim) -> tuple[Scalar, ...]:
        """The indices of a token's feature `j`."""
        *lead, row, column = _placed(self.corner, batch, token)
        return *lead, row + token, column + j

    def fetched(self, batch: Sequence[Dim], token: Dim, whole: bool, used: int) -> Scalar:
        """Feature `j` of a token, or 0 if there is none. `whole` says that every token of the tile exists.

        Nothing depends on the features from `used` on. If that is all of the padding, it may hold the next head's
        features: a copy engine stops only at the end of a row.
        """
        place = self.place(batch, token)
        across = j < self.features if used > self.features else place[-1] < self.tensor.shape[-1]
        test = _all([whole or token < self.tokens, self.width == self.features or across])
        value = self.tensor[place]
        value = te.if_then_else(self.flags[_placed(self.flag, batch, token)], value, 0) if self.flags else value
        return value if test is None else te.if_then_else(test, value, 0)


def _group(heads: Dim, corners: Sequence[Dim], axis: Var, most: int) -> int:
    """How many neighbouring heads, up to `most`, have the same keys and values, whose views have these `corners`."""

    def shared(size: int) -> bool:
        moved: dict[Var, Expr] = {axis: axis * size + (member := Var("group member"))}
        ranges = {axis: (0, greatest_of(heads) // size - 1), member: (0, size - 1)}
        return not any(member in variables(simplify(substitute(as_expr(at), moved), ranges)) for at in corners)

    return next((n for n in range(most, 1, -1) if type(heads) is int and heads and heads % n == 0 and shared(n)), 1)


def _census(mask: Tensor, rows: int, columns: int) -> Tensor:
    """For each tile of a mask, how many of its elements show a key, plus `_CHANGES` times how many are not zero."""
    *batch, queries, keys = mask.shape
    row, key = te.reduce_axis((0, 1 if is_one(queries) else rows), "row"), te.reduce_axis((0, columns), "key")

    def count(*at: Scalar) -> Reduction:
        place = _within(at[-2] * rows + row, queries, rows), _within(at[-1] * columns + key, keys, columns)
        added = mask[(*at[:-2], *place)].astype(F32)
        return te.sum((added != -math.inf).astype(INDEX) + (added != 0).astype(INDEX) * _CHANGES, [row, key])

    return te.compute((*batch, ceil_div(queries, rows), ceil_div(keys, columns)), count, "census")


class _Weights:
    """The exponentials of a softmax, as powers of two. A `factor` is log2(e) times any scale that a score still lacks.

    With a `rate`, which is a power of two near the factor, a weight takes just one fma before its power.
    """

    def __init__(self, rate: float | None, halvings: int, depth: int) -> None:
        self.rate, self.halvings = rate, halvings
        # The peak starts finite, so that a block whose keys are all masked does not subtract -inf from -inf.
        # With a `rate` it is multiplied, so it is only just below any sum of `depth` float16 products and a mask.
        self.lowest = te.min_value(F32) if rate is None else te.const(-(2.0**33) * max(depth, 16), F32)

    def exponent(self, score: Scalar, peak: Scalar, factor: Scalar) -> Scalar:
        if self.rate is None:
            return te.fma(score - peak, factor, te.const(-self.halvings, F32))
        # The peak's own exponent is what rounding its product lost. Past 1, that product has no bits below the point,
        # so no score near it is known well enough to be weighed. The exact `rate` then keeps the weights in range.
        factor = te.select(te.abs(te.fma(peak, factor, -(peak * factor))) < 1, factor, self.rate)
        return te.fma(score, factor, -(peak * factor))

    def decay(self, old: Scalar, new: Scalar, factor: Scalar) -> Scalar:
        """What turns the weights under an `old` peak into those under a `new` one."""
        if self.rate is None:
            return te.exp2_approx((old - new) * factor)
        return te.exp2_approx(self.exponent(old, new, factor) - self.exponent(old, old, factor))


class _Tiling:
    """Writes the funcs. In its methods, `top` and `left` are the first row and the first key of the blocks at hand,
    and `first` is the row of the query block at which a strip starts.

    Where the queries are few, the `group` of heads that share keys also share a block, whose row `r` is then token
    `r // group` of head `r % group`.
    """

    def __init__(
        self,
        operands: Sequence[_Operand],
        batch: Shape,
        scale: float | None,
        mask: Tensor | None,
        reach: Dim | None,
        tile: Sequence[int],
    ) -> None:
        (self.query, self.key, self.value, self.result), (self.rows, self.columns, step, *strip) = operands, tile
        self.scales, self.mask, self.reach = Tensor((2,), F32, "scales"), mask, reach
        self.strip, self.dtype = math.gcd(self.rows, *strip or [STRIP]), self.query.tensor.dtype
        self.depth = _rounded_up(self.key.features, math.gcd(step, DEPTH))
        corners = [at for x in (self.key, self.value) for at in (*x.corner, *x.flag)]
        room = self.rows // max(greatest_of(self.query.tokens), 1)
        self.group = _group(batch[-1], corners, batch_axes(len(batch))[-1], room) if batch else 1
        self.height = as_dim(self.query.tokens * self.group)
        self.stack = (*batch[:-1], *(as_dim(n // self.group) for n in batch[-1:]))
        self.loops = [For(Local(f"batch{axis}"), as_expr(n), ()) for axis, n in enumerate(self.stack)]
        self.batch = [Scalar(loop.var) for loop in self.loops]
        self.blocks, self.steps = ceil_div(self.height, self.rows), ceil_div(self.key.tokens, self.columns)
        # A positive scale keeps the order of the scores, so it can wait for the exponent. A mask is divided by it.
        self.deferred = bool(scale and 2**-20 < scale < 2**20) and (mask is None or mask.dtype is self.dtype is F16)
        rate = 2.0 ** math.frexp(scale or 1)[1] if self.deferred and self.dtype is F16 else None
        # The weights add up to as much as the number of keys. bfloat16 values fill float32's range, so their sums
        # stay finite only if the weights are scaled down by that much. The total is too, so the scale cancels.
        halvings = greatest_of(self.key.tokens).bit_length() * (self.dtype is BF16)
        self.weights = _Weights(rate, halvings, self.depth)
        self.census: Tensor | None = None
        self.scratch: list[Tensor] = []
        self.queries = self.tile("queries", self.rows, self.query.width, self.dtype)
        names = "peak", "total", "factor", "unit"  # the last two keep the `scales` in registers
        self.peak, self.total, self.factor, self.unit = (self.tile(name, self.rows, PARTS) for name in names)
        self.sums = self.tile("sums", self.rows, self.value.width)

    def tile(self, name: str, rows: int, columns: int, dtype: DType = F32) -> Tensor:
        self.scratch.append(Tensor((rows, columns), dtype, name))
        return self.scratch[-1]

    def scales_for(self, scale: Tensor) -> Tensor:
        """An exponent's factor; and the unit, which multiplies a mask if the scale is deferred, or else a score."""
        log2_e = 1 / te.log(te.const(2, F32))  # a formula, since no float is that number over the reals
        factor, unit = (scale[()] * log2_e, 1 / scale[()]) if self.deferred else (log2_e, scale[()])
        return te.compute((2,), lambda at: te.select(at == 0, factor, unit), "scales")

    def strips(self, body: Callable[[Scalar], Body]) -> Body:
        return _loop("strip", self.rows // self.strip, lambda strip: body(strip * self.strip))

    def update(self, name: str, state: Tensor, first: Scalar, value: Scalar | float, *terms: int) -> Body:
        """The block `state[first + i, j] = value`, over one strip."""
        return _block(name, (self.strip, state.shape[1], *terms), store_at(state, (first + i, j), value))

    def whose(self, row: Dim) -> tuple[list[Dim], Dim]:
        """The place in the batch and the token that a row stands for."""
        if self.group == 1:
            return [*self.batch], row
        return [*self.batch[:-1], self.batch[-1] * self.group + row % self.group], row // self.group

    def exists(self, row: Scalar) -> Scalar | bool:
        return surely(self.height % self.rows == 0) or row < self.height

    def counts(self, top: Scalar, left: Scalar) -> Scalar:
        """The `_census` of a tile."""
        assert self.census
        return self.census[spread(self.census.shape, [*self.whose(0)[0], top // self.rows, left // self.columns])]

    def func(self, shares: int, results: Sequence[Tensor], finish: Callable[[Scalar, Scalar, Dim], Body]) -> Func:
        """Each of some `shares` takes every so-manyth tile of keys. `finish` writes `results` for a strip of one."""

        def query_block(number: Scalar, share: Dim) -> Body:
            top, steps = number * self.rows, self.steps
            if self.reach is not None or self.census:  # the longest blocks start first, so a GPU ends with short ones
                top = te.max(self.blocks - 1 - number, 0) * self.rows  # the clamp lets intervals show that it is inside
            if self.reach is not None:
                steps = te.min(steps, (self.whose(top + self.rows - 1)[1] + self.reach) // self.columns + 1)
            steps = (steps - share + shares - 1) // shares if shares > 1 else steps
            middle = _loop("key_block", steps, lambda step: self.key_block(top, (step * shares + share) * self.columns))
            start, end = self.strips(lambda at: self.start(top, at)), self.strips(lambda at: finish(top, at, share))
            return start + middle + end

        def shared(number: Scalar) -> Body:
            return _loop("share", shares, lambda at: query_block(number, at)) if shares > 1 else query_block(number, 0)

        body = nest(self.loops, _loop("query_block", self.blocks, shared))
        inputs = (y for x in (self.query, self.key, self.value) for y in (x.tensor, x.flags))
        params = *inputs, self.scales, self.mask, self.census, *results
        return make_func("attention", list(filter(None, params)), [Stage((), tuple(self.scratch), body)])

    def start(self, top: Scalar, first: Scalar) -> Body:
        state = store_at(self.peak, (first + i, j), self.weights.lowest) + store_at(self.total, (first + i, j), 0)
        for at, register in enumerate((self.factor, self.unit)):
            state += store_at(register, (first + i, j), self.scales[at])
        batch, token = self.whose(top + first + i)
        query = self.query.fetched(batch, token, surely(self.height % self.rows == 0), self.query.width)
        body = _block("state", (self.strip, PARTS), state) + self.update("queries", self.queries, first, query)
        return body + self.update("no_sums", self.sums, first, 0)

    def key_block(self, top: Scalar, left: Scalar) -> Body:
        keys = self.tile("keys", self.columns, self.key.width, self.dtype)
        values = self.tile("values", self.columns, self.value.width, self.dtype)
        batch, whole = self.whose(0)[0], surely(self.key.tokens % self.columns == 0)
        fetch = _fill("keys", keys, self.key.fetched(batch, left + i, whole, self.depth))
        fetch += _fill("values", values, self.value.fetched(batch, left + i, whole, self.value.features))

        def step(first: Scalar) -> Body:
            outer, self.scratch = self.scratch, []
            scores = self.tile("scores", self.strip, self.columns)
            body = self.score(scores, keys, top, first, left) + self.accumulate(scores, values, first)
            own, self.scratch = self.scratch, outer
            return allocating([x.buffer for x in own], body)

        return fetch + _where([not self.census or self.counts(top, left) % _CHANGES > 0], self.strips(step))

    def scaled(self, scores: Tensor, top: Scalar, first: Scalar, left: Scalar) -> Body:
        """Scale the scores, and add the mask."""
        score, unit = scores[i, j], self.unit[first + i, _PART]
        plain = () if self.deferred else _fill("scaled", scores, score * unit)
        if self.mask is None:
            return plain
        batch, token = self.whose(_within(top + first + i, self.height, self.rows))
        column = _within(left + j, self.key.tokens, self.columns)
        added = self.mask[spread(self.mask.shape, [*batch, token, column])].astype(F32)
        total = te.fma(added, unit, score) if self.deferred else te.fma(score, unit, added)
        masked = _fill("masked", scores, te.select(added == -math.inf, -math.inf, total))
        return (If((self.counts(top, left) >= _CHANGES).expr, masked, plain),) if self.census else masked

    def score(self, scores: Tensor, keys: Tensor, top: Scalar, first: Scalar, left: Scalar) -> Body:
        """Multiply, scale and add the mask. Then hide the keys that a row must not see, in the tiles that have any."""
        product = te.fma(wide(self.queries[first + i, k]), wide(keys[j, k]), scores[i, j])
        body = _fill("no_scores", scores, 0) + _fill("scores", scores, product, self.depth)
        body += self.scaled(scores, top, first, left)
        if self.reach is None and surely(self.key.tokens % self.columns == 0):
            return body

        def hidden(row: Dim, column: Dim) -> Scalar:
            absent = left + column > self.key.tokens - 1
            return absent if self.reach is None else absent | (left + column > self.whose(top + row)[1] + self.reach)

        hide = _fill("hide", scores, te.select(hidden(first + i, j), -math.inf, scores[i, j]))
        return (*body, If(hidden(first, self.columns - 1).expr, hide))

    def all_reduce(self, parts: Tensor, first: Scalar, join: Callable[[Scalar, Scalar], Scalar]) -> Body:
        """Give each part of a row the value of the whole, by a butterfly: part `j` meets `j ^ 1`, and then `j ^ 2`."""
        other, body = self.tile(f"other_{parts.name}", self.strip, PARTS), Body()
        for bit in (1, 2):
            body += _fill(f"swap_{parts.name}_{bit}", other, parts[first + i, j + bit - j // bit % 2 * (2 * bit)])
            body += self.update(f"{parts.name}_{bit}", parts, first, join(parts[first + i, j], other[i, j]))
        return body

    def accumulate(self, scores: Tensor, values: Tensor, first: Scalar) -> Body:
        """One step of the online softmax (Milakov and Gimelshein, 2018).

        After it, total == sum(exp(score - peak)) over the keys so far, and `sums` weighs the values likewise. So when
        the peak rises, both decay by exp(old - new).
        """
        peak, total, sums = (state[first + i, j] for state in (self.peak, self.total, self.sums))
        decay, terms = self.tile("decay", self.strip, PARTS), self.columns // PARTS
        weights = self.tile("weights", self.strip, self.columns, self.dtype)
        weight = te.exp2_approx(
            self.weights.exponent(scores[i, j], *(x[first + i, _PART] for x in (self.peak, self.factor)))
        )
        decayed = store_at(decay, (i, j), self.weights.decay(decay[i, j], peak, self.factor[first + i, j]))
        decayed += store_at(self.total, (first + i, j), total * decay[i, j])
        return (
            _fill("old_peak", decay, peak)
            + self.update("peak", self.peak, first, te.max(peak, scores[i, _COLUMN]), terms)
            + self.all_reduce(self.peak, first, te.max)
            + _block("decay", decay.shape, decayed)
            + _fill("weights", weights, weight.astype(self.dtype))
            # The total is of the weights as rounded, so the result is a true mean, and within the values' range.
            + self.update("total", self.total, first, total + wide(weights[i, _COLUMN]), terms)
            + self.update("decayed", self.sums, first, sums * decay[i, _PART])
            + self.update("sums", self.sums, first, te.fma(wide(weights[i, k]), wide(values[k, j]), sums), self.columns)
        )

    def guarded(self, value: Scalar, total: Scalar, guard: str) -> Scalar:
        """An element of the result, rounded, or 0 if its row's `total` shows that the guard wants that."""
        if guard or not surely(self.key.tokens > 0):  # the total is 0 if no key is seen, and NaN if a score is
            value = te.select({"masked": total != 0, "nan": total > 0}.get(guard, self.key.tokens > 0), value, 0)
        return value.astype(self.dtype)

    def store(self, row: Dim, value: Scalar) -> Body:
        """Store feature `j` of a row's result."""
        return store_at(self.result.tensor, self.result.place(*self.whose(row)), value)

    def output(self, top: Scalar, first: Scalar, store: Body) -> Body:
        """A strip's block that runs a `store` for each row and feature that exists."""
        inside = self.exists(top + first + i), self.result.width == self.result.features or j < self.result.features
        return _block("result", (self.strip, self.result.width), _where(inside, store))

    def whole(self, guard: str) -> Func:
        """The func in which a block of queries meets all its keys."""

        def finish(top: Scalar, first: Scalar, _: Dim) -> Body:
            inverse, body = self.tile("inverse", self.strip, PARTS), self.all_reduce(self.total, first, te.sum)
            means = self.tile("means", self.strip, self.result.width, self.dtype)
            mean = self.guarded(self.sums[first + i, j] * inverse[i, _PART], self.total[first + i, _PART], guard)
            body += _fill("inverse", inverse, 1 / self.total[first + i, j]) + _fill("means", means, mean)
            return body + self.output(top, first, self.store(top + first + i, means[i, j]))

        return self.func(1, [self.result.tensor], finish)

    def split(self, guard: str, shares: int) -> tuple[Func, Func]:
        """The func that gives the online softmax's state for each share of the keys, and the func that merges those."""
        widths = {"peaks": PARTS, "totals": PARTS, "partial": self.result.features}
        parts = [Tensor((*self.stack, shares, self.height, n), F32, name) for name, n in widths.items()]
        peaks, totals, partial = parts

        def finish(top: Scalar, first: Scalar, share: Dim) -> Body:
            at, own = (*self.batch, share, top + first + i, j), (first + i, j)
            state = store_at(peaks, at, self.peak[own]) + store_at(totals, at, self.total[own])
            body = self.all_reduce(self.total, first, te.sum)
            body += _block("shares", (self.strip, PARTS), _where([self.exists(top + first + i)], state))
            return body + self.output(top, first, store_at(partial, at, self.sums[own]))

        # Merging is one more online softmax, but the peak is found first, so that no load waits for another.
        state = Tensor((3,), F32, "state")
        peak, total, sums = (state[at] for at in range(3))

        def raise_peak(share: Scalar) -> Body:
            return store_at(state, (0,), te.max(peak, peaks[(*self.batch, share, i, 0)]))

        def add(share: Scalar) -> Body:
            weight = self.weights.decay(peaks[(*(at := (*self.batch, share, i)), 0)], peak, self.scales[0])
            body = store_at(state, (1,), te.fma(weight, totals[(*at, 0)], total))
            return body + store_at(state, (2,), te.fma(weight, partial[(*at, j)], sums))

        body = sum((store_at(state, (at,), x) for at, x in enumerate((self.weights.lowest, 0, 0))), Body())
        body += _loop("high", shares, raise_peak) + _loop("share", shares, add)
        body += self.store(i, self.guarded(sums / total, total, guard))
        rows = [For(_INDICES[0], as_expr(self.height), ()), For(_INDICES[1], as_expr(self.result.features), ())]
        stage = Stage((), (), nest([*self.loops, *rows], (Alloc(state.buffer, body),)))
        merge = make_func("merge_shares", [*parts, self.scales, self.result.tensor], [stage])
        return self.func(shares, parts, finish), merge


def _tiled(
    shape: Shape,
    views: Sequence[tuple[Tensor, tuple[Dim, ...], tuple[Tensor, tuple[Dim, ...]] | None]],
    batch: Shape,
    matrices: Sequence[tuple[Dim, int]],
    scale: Tensor,
    known: float | None,
    mask: Tensor | None,
    reach: Dim | None,
    guard: str,
    tile: Sequence[int],
    processors: int,
) -> Tensor:
    """Each operand, and then the result, has a view and the shape of its `matrices`. The scale may be `known`."""
    sides = zip(("Q", "K", "V", "result"), views, matrices, strict=True)
    operands = [_Operand(name, View(*view), *matrix, tile[2]) for name, view, matrix in sides]
    tiling = _Tiling(operands, batch, known, mask and Tensor(mask.shape, mask.dtype, "mask"), reach, tile)
    scales, steps = tiling.scales_for(scale), greatest_of(tiling.steps)
    arguments = [*leaves(views[:3], Tensor), scales, *filter(None, [mask])]
    # A mask that the heads share is worth a pass that finds the tiles which it hides, and those which it leaves alone.
    if mask and steps > FEW_STEPS and mask.ndim and not is_one(mask.shape[-1]) and all(map(is_one, mask.shape[-3:-2])):
        census = _census(ops.reshape(mask, (1,) * (2 - mask.ndim) + mask.shape), tiling.rows, tiling.columns)
        tiling.census, arguments = Tensor(census.shape, INDEX, "census"), [*arguments, census]
    blocks = max(greatest_of(product((*tiling.stack, tiling.blocks))), 1)
    few = FEW_STEPS if greatest_of(tiling.height) <= tiling.strip else 4 * FEW_STEPS  # more rows take longer to merge
    shares = min(processors // blocks, steps // 2, MOST_SHARES) if steps > few else 1
    if shares < 2:
        return ops.reshape(call(tiling.whole(guard), arguments)[0], shape)
    share, merge = tiling.split(guard, shares)
    return ops.reshape(call(merge, [*call(share, arguments), scales])[0], shape)


def flash_attention(
    y: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor | float | None,
    mask: Tensor | None,
    reach: Dim | None,
    guard: str,
    packed: Sequence[bool],
    tile: Sequence[int],
    processors: int,
) -> Tensor:
    """The result `y` of `attention`, as calls of funcs that read the operands where they were first stored."""
    stored = query, key, value, Tensor(y.shape, y.dtype, "result")
    q, k, v, result = (ops.moveaxis(x, -3, -2) if own else x for x, own in zip(stored, packed, strict=True))
    batch = result.shape[:-2]
    *lead, tokens, heads, size = y.shape if packed[3] else (*y.shape[:-1], 1, y.shape[-1])
    axes = list(map(Scalar, batch_axes(len(batch))))
    corner = (*axes[:-1], 0, axes[-1] * size) if packed[3] else (*axes, 0, 0)
    output = Tensor((*lead, tokens, as_dim(heads * size)), y.dtype, "result"), corner, None
    views = *(tuple(view_of(x, batch)) for x in (q, k, v)), output  # plain tuples, which `remembered` can compare
    matrices, scale = tuple(x.shape[-2:] for x in (q, k, v, result)), attention_scale(query, scale)
    arguments = y.shape, views, batch, matrices, scale, uniform_value(scale), mask, reach, guard, tile, processors
    return remembered(_tiled, arguments)
