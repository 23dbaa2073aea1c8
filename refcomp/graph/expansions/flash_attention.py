"""FlashAttention (Dao et al., 2022): `attention` a tile at a time, so that no matrix of scores is ever whole.

    for each block of queries:
        start:  fetch the queries; peak = lowest; total = sums = 0
        for each block of keys:
            score:      scores = scale * queries @ keys.T + mask
            accumulate: the online softmax, and sums += weights @ values
        finish: result = sums / total

The tiles are shaped for Hopper's wgmma, whose accumulator spreads each row over four threads, two columns at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from refcomp.ops import te
from refcomp.ops.base import Shape, spread, store_at, wide
from refcomp.ops.linear import attention_scale
from refcomp.ops.movement import reshape
from refcomp.spec.affine import greatest
from refcomp.spec.dtypes import BF16, F32, DType
from refcomp.spec.graph import call
from refcomp.spec.ir import Body, For, Func, If, nest
from refcomp.spec.scalar import Dim, Local, Scalar, as_dim, as_expr, surely
from refcomp.spec.tensor import Stage, Tensor, block_nest, make_func

STRIP = 64
"""The most queries that one matrix product takes: the rows of a wgmma."""
PARTS = 4
"""A row's peak and total are each kept in so many parts, one for each thread that holds columns of the row."""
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


class _Operand:
    """A parameter, read as (batch..., token, feature). A `packed` one is stored as (..., token, head * feature)."""

    def __init__(self, name: str, x: Tensor, packed: bool, step: int) -> None:
        shape, self.packed, self.step = x.shape, packed, step
        *self.batch, self.tokens, self.features = (*shape[:-3], shape[-2], shape[-3], shape[-1]) if packed else shape
        self.tensor = Tensor((*shape[:-2], as_dim(shape[-2] * shape[-1])) if packed else shape, x.dtype, name)
        self.width = -(-int(self.features) // step) * step  # of a tile, whose last features may be zeros

    def place(self, batch: Sequence[Scalar], token: Scalar) -> tuple[Dim, ...]:
        """The indices of a token's feature `j`."""
        at = spread(self.batch, batch)
        return (*at[:-1], token, at[-1] * self.features + j) if self.packed else (*at, token, j)

    def inside(self, rows: int, token: Scalar) -> list[Scalar]:
        """What must hold for feature `j` of a token to exist, in tiles of so many rows."""
        sides = (token, self.tokens, rows), (j, self.features, self.step)
        return [at < extent for at, extent, step in sides if not surely(extent % step == 0)]


class _Tiling:
    """Writes the func. In its methods, `top` and `left` are the first query and the first key of the blocks at hand,
    and `first` is the row of the query block at which a strip starts.
    """

    def __init__(
        self, operands: Sequence[_Operand], mask: Tensor | None, reach: Dim | None, tile: Sequence[int]
    ) -> None:
        (self.query, self.key, self.value, self.result), (self.rows, self.columns, _) = operands, tile
        self.scale, self.mask, self.reach = Tensor((), F32, "scale"), mask, reach
        self.strip, self.dtype = math.gcd(self.rows, STRIP), self.query.tensor.dtype
        self.loops = [For(Local(f"batch{axis}"), as_expr(n), ()) for axis, n in enumerate(self.result.batch)]
        self.batch = [Scalar(loop.var) for loop in self.loops]
        self.scratch: list[Tensor] = []
        self.queries = self.tile("queries", self.rows, self.query.width, self.dtype)
        self.peak, self.total = (self.tile(name, self.rows, PARTS) for name in ("peak", "total"))
        self.sums = self.tile("sums", self.rows, self.value.width)

    def tile(self, name: str, rows: int, columns: int, dtype: DType = F32) -> Tensor:
        self.scratch.append(Tensor((rows, columns), dtype, name))
        return self.scratch[-1]

    def strips(self, body: Callable[[Scalar], Body]) -> Body:
        return _loop("strip", self.rows // self.strip, lambda strip: body(strip * self.strip))

    def update(self, name: str, state: Tensor, first: Scalar, value: Scalar | float, *terms: int) -> Body:
        """The block `state[first + i, j] = value`, over one strip."""
        return _block(name, (self.strip, state.shape[1], *terms), store_at(state, (first + i, j), value))

    def fetched(self, operand: _Operand, rows: int, token: Scalar) -> Scalar:
        """Feature `j` of a token, or 0 past the end of either."""
        found, tests = operand.tensor[operand.place(self.batch, token)], operand.inside(rows, token)
        return te.if_then_else(te.all(*tests), found, 0) if tests else found

    def func(self, guard: str) -> Func:
        blocks = (self.query.tokens + self.rows - 1) // self.rows

        def query_block(number: Scalar) -> Body:
            top, steps = number * self.rows, (self.key.tokens + self.columns - 1) // self.columns
            if self.reach is not None:  # the longest blocks start first, so that a GPU ends with short ones
                top = (blocks - 1 - number) * self.rows
                steps = te.min(steps, (top + self.rows - 1 + self.reach) // self.columns + 1)
            start = self.strips(lambda first: self.start(top, first))
            middle = _loop("key_block", steps, lambda step: self.key_block(top, step * self.columns))
            return start + middle + self.strips(lambda first: self.finish(top, first, guard))

        body = nest(self.loops, _loop("query_block", blocks, query_block))
        params = self.query.tensor, self.key.tensor, self.value.tensor, self.scale, self.mask, self.result.tensor
        return make_func("attention", list(filter(None, params)), [Stage((), tuple(self.scratch), body)])

    def start(self, top: Scalar, first: Scalar) -> Body:
        # The peak starts finite, so that a block whose keys are all masked does not subtract -inf from -inf.
        state = store_at(self.peak, (first + i, j), te.min_value(F32)) + store_at(self.total, (first + i, j), 0)
        body = self.update("queries", self.queries, first, self.fetched(self.query, self.rows, top + first + i))
        return body + _block("state", (self.strip, PARTS), state) + self.update("no_sums", self.sums, first, 0)

    def key_block(self, top: Scalar, left: Scalar) -> Body:
        keys = self.tile("keys", self.columns, self.key.width, self.dtype)
        values = self.tile("values", self.columns, self.value.width, self.dtype)
        scores = self.tile("scores", self.strip, self.columns)
        return (
            _fill("keys", keys, self.fetched(self.key, self.columns, left + i))
            + _fill("values", values, self.fetched(self.value, self.columns, left + i))
            + self.strips(lambda at: self.score(scores, keys, top, at, left) + self.accumulate(scores, values, at))
        )

    def score(self, scores: Tensor, keys: Tensor, top: Scalar, first: Scalar, left: Scalar) -> Body:
        """Multiply, scale and add the mask. Then hide the keys that a row must not see, in the tiles that have any."""
        score, scaled = scores[i, j], scores[i, j] * self.scale[()]
        if self.mask is not None:
            sides = (top + first + i, self.query.tokens, self.rows), (left + j, self.key.tokens, self.columns)
            place = [at if surely(n % step == 0) else te.min(at, n - 1) for at, n, step in sides]
            added = self.mask[spread(self.mask.shape, [*self.batch, *place])].astype(F32)
            scaled = te.select(added == -math.inf, -math.inf, te.fma(score, self.scale[()], added))
        product = te.fma(wide(self.queries[first + i, k]), wide(keys[j, k]), score)
        body = _fill("no_scores", scores, 0) + _fill("scores", scores, product, self.key.width)
        body += _fill("scaled", scores, scaled)
        if self.reach is None and surely(self.key.tokens % self.columns == 0):
            return body

        def hidden(row: Dim, column: Dim) -> Scalar:
            absent = left + column > self.key.tokens - 1
            return absent if self.reach is None else absent | (left + column > top + row + self.reach)

        hide = _fill("hide", scores, te.select(hidden(first + i, j), -math.inf, score))
        return (*body, If(hidden(0, self.columns - 1).expr, hide))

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
        weight = te.falloff(scores[i, j] - self.peak[first + i, _PART])
        if self.dtype is BF16:
            # The weights add up to as much as the number of keys. bfloat16 values fill float32's range, so their sums
            # stay finite only if the weights are scaled down by that much. The total is too, so the scale cancels.
            weight *= 2.0 ** -greatest(as_expr(self.key.tokens), {}).bit_length()
        decayed = store_at(decay, (i, j), te.exp(decay[i, j] - peak))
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

    def finish(self, top: Scalar, first: Scalar, guard: str) -> Body:
        result, token, total = self.result, top + first + i, self.total[first + i, _PART]
        value = self.sums[first + i, j] * (1 / total)
        if guard or not surely(self.key.tokens > 0):  # the total is 0 if no key is seen, and NaN if a score is
            value = te.select({"masked": total != 0, "nan": total > 0}.get(guard, self.key.tokens > 0), value, 0)
        store = store_at(result.tensor, result.place(self.batch, token), value.astype(self.dtype))
        if tests := result.inside(self.rows, token):
            store = (If(te.all(*tests).expr, store),)
        return self.all_reduce(self.total, first, te.sum) + _block("result", (self.strip, result.width), store)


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
) -> Tensor:
    """The result `y` of `attention`, as the call of one func."""
    operands = list(map(_Operand, ("Q", "K", "V", "result"), (query, key, value, y), packed, [tile[2]] * 4))
    func = _Tiling(operands, mask and Tensor(mask.shape, mask.dtype, "mask"), reach, tile).func(guard)
    arguments = [reshape(x, operand.tensor.shape) for x, operand in zip((query, key, value), operands, strict=False)]
    (tiled,) = call(func, [*arguments, *filter(None, (attention_scale(query, scale), mask))])
    return reshape(tiled, y.shape)
