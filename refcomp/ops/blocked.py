"""FlashAttention: a tile at a time, with an online softmax, so that no matrix of scores is ever whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from refcomp.ops import te
from refcomp.ops.base import broadcast, operator, require, spread, store_at, wide
from refcomp.ops.movement import reshape
from refcomp.spec.affine import greatest
from refcomp.spec.data import constant
from refcomp.spec.dtypes import BF16, F32, HALVES, DType
from refcomp.spec.graph import call
from refcomp.spec.ir import Body, For, Func, If
from refcomp.spec.scalar import Dim, Local, Scalar, as_dim, as_expr, surely
from refcomp.spec.tensor import Stage, Tensor, block_nest, make_func

STRIP, PARTS = 64, 4
"""The most queries that are taken together, and the parts in which a row's peak and total are each gathered."""
GUARDS = ("", "masked", "nan")


def _part(column: Scalar) -> Scalar:
    """Pairs of columns go to the parts in turn."""
    return column // 2 % PARTS


def _column(part: Scalar, term: Scalar) -> Scalar:
    return (term // 2 * PARTS + part) * 2 + term % 2


def _block(name: str, extents: Sequence[Dim], body: Callable[..., Body]) -> Body:
    """A block over rows and columns, and over terms if there is a third extent."""
    kinds = "spatial", "spatial", "reduce"
    ranges = [(Local(index), kind, as_expr(n)) for index, kind, n in zip("ijk", kinds, extents, strict=False)]
    return block_nest(name, ranges, body(*(Scalar(var) for var, _, _ in ranges)))


def _loop(name: str, extent: Any, body: Callable[[Scalar], Body]) -> Body:
    return (For(var := Local(name), as_expr(as_dim(extent)), body(Scalar(var))),)


class _View:
    """A parameter as (batch..., token, feature). A `packed` one is stored as (..., token, head * feature)."""

    def __init__(self, name: str, shape: Sequence[Dim], dtype: DType, packed: bool, step: int) -> None:
        self.given, self.packed, self.step = tuple(shape), packed, step
        *self.batch, self.tokens, self.features = (*shape[:-3], shape[-2], shape[-3], shape[-1]) if packed else shape
        self.tensor = Tensor((*shape[:-2], as_dim(shape[-2] * shape[-1])) if packed else self.given, dtype, name)
        self.width = -(-self.features // step) * step

    def place(self, batch: Sequence[Scalar], token: Scalar, feature: Scalar) -> tuple[Any, ...]:
        at = spread(self.batch, batch)
        return (*at[:-1], token, at[-1] * self.features + feature) if self.packed else (*at, token, feature)

    def inside(self, rows: Dim, token: Scalar, feature: Scalar) -> list[Scalar]:
        """What must hold for an element of a tile to exist."""
        sides = (token, self.tokens, rows), (feature, self.features, self.step)
        return [at < extent for at, extent, step in sides if not surely(extent % step == 0)]


class _Blocked:
    """The func of `attention`. Its scratch holds a band of queries, and what that has gathered from the keys."""

    def __init__(self, views: Sequence[_View], mask: Tensor | None, reach: Dim | None, tile: Sequence[int]) -> None:
        (self.query, self.key, self.value, self.result), (self.rows, self.columns, _) = views, tile
        self.strip = math.gcd(self.rows, STRIP)
        self.scale, self.mask, self.reach = Tensor((), F32, "scale"), mask, reach
        self.batch = [Scalar(Local(f"batch{axis}")) for axis in range(len(self.result.batch))]
        self.scratch: list[Tensor] = []
        self.queries = self.tile("queries", self.rows, self.query.width, self.query.tensor.dtype)
        self.peak, self.total = (self.tile(name, self.rows, PARTS) for name in ("peak", "total"))
        self.sums = self.tile("sums", self.rows, self.value.width)
        # The weights add up to as much as the number of keys. bfloat16 values fill float32's range, so their sums stay
        # finite only if the weights are scaled down by that much. The total is too, so the scale cancels.
        most_keys = greatest(as_expr(self.key.tokens), {})
        self.unit = 2.0 ** -most_keys.bit_length() if self.queries.dtype is BF16 else 1

    def tile(self, name: str, rows: int, columns: Dim, dtype: DType = F32) -> Tensor:
        self.scratch.append(Tensor((rows, columns), dtype, name))
        return self.scratch[-1]

    def strips(self, body: Callable[[Scalar], Body]) -> Body:
        return _loop("strip", self.rows // self.strip, lambda strip: body(strip * self.strip))

    def fetch(self, tile: Tensor, view: _View, top: Scalar, rows: int, first: Any = 0) -> Body:
        def copy(i: Scalar, j: Scalar) -> Body:
            token = top + first + i
            found, tests = view.tensor[view.place(self.batch, token, j)], view.inside(tile.shape[0], token, j)
            return store_at(tile, (first + i, j), te.if_then_else(te.all(*tests), found, 0) if tests else found)

        return _block(tile.name, (rows, view.width), copy)

    def func(self, guard: str) -> Func:
        bands = (self.query.tokens + self.rows - 1) // self.rows

        def band(number: Scalar) -> Body:
            top, turns = number * self.rows, (self.key.tokens + self.columns - 1) // self.columns
            if self.reach is not None:  # the longest bands start first, so that a GPU ends with short ones
                top = (bands - 1 - number) * self.rows
                turns = te.min(turns, (top + self.rows - 1 + self.reach) // self.columns + 1)
            start = self.strips(lambda first: self.start(top, first))
            middle = _loop("turn", turns, lambda turn: self.turn(top, turn * self.columns))
            return start + middle + self.strips(lambda first: self.finish(top, first, guard))

        body = _loop("band", bands, band)
        for index, extent in zip(self.batch[::-1], self.result.batch[::-1], strict=True):
            body = (For(index.expr, as_expr(extent), body),)  # type: ignore[arg-type]
        params = self.query.tensor, self.key.tensor, self.value.tensor, self.scale, self.mask, self.result.tensor
        return make_func("attention", [x for x in params if x is not None], [Stage((), tuple(self.scratch), body)])

    def start(self, top: Scalar, first: Scalar) -> Body:
        def state(i: Scalar, j: Scalar) -> Body:
            return store_at(self.peak, (first + i, j), te.min_value(F32)) + store_at(self.total, (first + i, j), 0)

        sums = _block("no_sums", (self.strip, self.value.width), lambda i, j: store_at(self.sums, (first + i, j), 0))
        return (
            self.fetch(self.queries, self.query, top, self.strip, first)
            + _block("state", (self.strip, PARTS), state)
            + sums
        )

    def turn(self, top: Scalar, left: Scalar) -> Body:
        """Take in one tile of keys and their values."""
        keys = self.tile("keys", self.columns, self.key.width, self.queries.dtype)
        values = self.tile("values", self.columns, self.value.width, self.queries.dtype)
        scores = self.tile("scores", self.strip, self.columns)
        body = self.fetch(keys, self.key, left, self.columns) + self.fetch(values, self.value, left, self.columns)
        return body + self.strips(lambda at: self.score(scores, keys, top, at, left) + self.gather(scores, values, at))

    def score(self, scores: Tensor, keys: Tensor, top: Scalar, first: Scalar, left: Scalar) -> Body:
        """Multiply, scale and add the mask. Then hide the keys that a row must not see, in the tiles that have any."""
        mask, last = self.mask, self.key.tokens - 1

        def product(i: Scalar, j: Scalar, k: Scalar) -> Body:
            return store_at(scores, (i, j), te.fma(wide(self.queries[first + i, k]), wide(keys[j, k]), scores[i, j]))

        def scaled(i: Scalar, j: Scalar) -> Body:
            if mask is None:
                return store_at(scores, (i, j), scores[i, j] * self.scale[()])
            sides = (top + first + i, self.query.tokens, self.rows), (left + j, self.key.tokens, self.columns)
            place = [at if surely(n % step == 0) else te.min(at, n - 1) for at, n, step in sides]
            added = mask[spread(mask.shape, [*self.batch, *place])].astype(F32)
            # A key that is masked out has no say, even if its score is infinite or NaN.
            score = te.select(added == -math.inf, -math.inf, te.fma(scores[i, j], self.scale[()], added))
            return store_at(scores, (i, j), score)

        def hidden(i: Any, j: Any) -> Scalar:
            return left + j > last if self.reach is None else (left + j > last) | (left + j > top + i + self.reach)

        def hide(i: Scalar, j: Scalar) -> Body:
            return store_at(scores, (i, j), te.select(hidden(first + i, j), -math.inf, scores[i, j]))

        body = _block("no_scores", scores.shape, lambda i, j: store_at(scores, (i, j), 0))
        body += _block("scores", (*scores.shape, self.key.width), product) + _block("scaled", scores.shape, scaled)
        if self.reach is None and surely(self.key.tokens % self.columns == 0):
            return body
        return (*body, If(hidden(0, self.columns - 1).expr, _block("hide", scores.shape, hide)))

    def combine(self, parts: Tensor, first: Any, join: Callable[[Scalar, Scalar], Scalar]) -> Body:
        """Give each part of a row the value of the whole, by two exchanges."""
        other = self.tile(f"other_{parts.name}", self.strip, PARTS)

        def exchange(bit: int) -> Body:
            def swap(i: Scalar, j: Scalar) -> Body:
                return store_at(other, (i, j), parts[first + i, j + bit - j // bit % 2 * (2 * bit)])

            def joined(i: Scalar, j: Scalar) -> Body:
                return store_at(parts, (first + i, j), join(parts[first + i, j], other[i, j]))

            name = f"{parts.name}_{bit}"
            return _block(f"swap_{name}", other.shape, swap) + _block(name, other.shape, joined)

        return exchange(1) + exchange(2)

    def gather(self, scores: Tensor, values: Tensor, first: Scalar) -> Body:
        """Weigh the values. What was gathered before decays by as much as each row's peak rises."""
        peak, total, sums, terms = self.peak, self.total, self.sums, (self.strip, PARTS, self.columns // PARTS)
        decay, weights = (
            self.tile("decay", self.strip, PARTS),
            self.tile("weights", self.strip, self.columns, values.dtype),
        )

        def rise(i: Scalar, j: Scalar, k: Scalar) -> Body:
            return store_at(peak, (first + i, j), te.max(peak[first + i, j], scores[i, _column(j, k)]))

        def fade(i: Scalar, j: Scalar) -> Body:
            factor = store_at(decay, (i, j), te.exp(decay[i, j] - peak[first + i, j]))
            return factor + store_at(total, (first + i, j), total[first + i, j] * decay[i, j])

        def weigh(i: Scalar, j: Scalar) -> Body:
            weight = te.exp(scores[i, j] - peak[first + i, _part(j)])
            return store_at(weights, (i, j), (weight if self.unit == 1 else weight * self.unit).astype(weights.dtype))

        def add(i: Scalar, j: Scalar, k: Scalar) -> Body:
            # The total is of the weights as rounded, so the result is a true mean, and within the values' range.
            return store_at(total, (first + i, j), total[first + i, j] + wide(weights[i, _column(j, k)]))

        def shrink(i: Scalar, j: Scalar) -> Body:
            return store_at(sums, (first + i, j), sums[first + i, j] * decay[i, _part(j)])

        def product(i: Scalar, j: Scalar, k: Scalar) -> Body:
            return store_at(sums, (first + i, j), te.fma(wide(weights[i, k]), wide(values[k, j]), sums[first + i, j]))

        body = _block("old_peak", decay.shape, lambda i, j: store_at(decay, (i, j), peak[first + i, j]))
        body += _block("peak", terms, rise) + self.combine(peak, first, te.max) + _block("decay", decay.shape, fade)
        body += _block("weights", scores.shape, weigh) + _block("total", terms, add)
        shape = self.strip, self.value.width
        return body + _block("decayed", shape, shrink) + _block("sums", (*shape, self.columns), product)

    def finish(self, top: Scalar, first: Scalar, guard: str) -> Body:
        result = self.result

        def write(i: Scalar, j: Scalar) -> Body:
            total, tests = self.total[first + i, _part(j)], result.inside(self.rows, top + first + i, j)
            value = self.sums[first + i, j] * (1 / total)
            if guard or not surely(self.key.tokens > 0):
                value = te.select({"masked": total != 0, "nan": total > 0}.get(guard, self.key.tokens > 0), value, 0)
            store = store_at(
                result.tensor, result.place(self.batch, top + first + i, j), value.astype(result.tensor.dtype)
            )
            return (If(te.all(*tests).expr, store),) if tests else store

        return self.combine(self.total, first, lambda a, b: a + b) + _block("result", (self.strip, result.width), write)


@operator
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor | float | None = None,
    mask: Tensor | None = None,
    reach: Dim | None = None,
    guard: str = "",
    packed: Sequence[bool] = (False,) * 4,
    tile: Sequence[int] = (128, 128, 64),
) -> Tensor:
    """`softmax(scale * query @ key.T + mask) @ value` in f16 or bf16, a `tile` of queries and keys at a time.

    The default `scale` is one over the root of the head size. With `reach`, query `i` sees the keys up to `i + reach`,
    so 0 is causal. A row whose keys are all masked is NaN; the `guard` "masked" makes that 0, and "nan" any row whose
    softmax is NaN. Operands and result are (batch..., token, feature), or (..., token, head, feature) where `packed`.
    Features are padded with zeros to a multiple of the last number of `tile`.
    """
    operands, rank = (query, key, value), query.ndim
    fits = query.dtype in HALVES and rank >= 2 + any(packed)
    fits = fits and all(x.dtype is query.dtype and x.ndim == rank and type(x.shape[-1]) is int for x in operands)
    require(fits, "attention.1", f"{operands} need one rank, a constant last extent, and all float16 or all bfloat16")
    q, k, v = (
        _View(name, x.shape, x.dtype, own, tile[2]) for name, x, own in zip("QKV", operands, packed, strict=False)
    )
    alike = q.features == k.features > 0 and v.features > 0 and k.tokens == v.tokens
    require(alike, "attention.2", f"{key} needs the features of {query} and the tokens of {value}")
    whole = (*(batch := broadcast([x.batch for x in (q, k, v)])), q.tokens, k.tokens)
    if not isinstance(scale, Tensor):
        scale = constant(q.features**-0.5 if scale is None else scale, F32)
    fits = mask is None or (mask.dtype.is_float and mask.ndim <= rank and broadcast([whole, mask.shape]) == whole)
    fits = fits and scale.dtype is F32 and not scale.ndim
    require(fits, "attention.3", f"it needs a float32 scalar for a scale, and a float mask that broadcasts to {whole}")
    fits = (reach is None or surely(reach >= 0)) and guard in GUARDS and all(n > 0 and n % 8 == 0 for n in tile)
    require(fits, "attention.4", f"it needs no negative reach, a guard of {GUARDS}, and a tile in multiples of 8")
    shape = (*batch[:-1], q.tokens, batch[-1]) if packed[3] else (*batch, q.tokens)
    result = _View("result", (*shape, v.features), query.dtype, packed[3], tile[2])
    added = None if mask is None else Tensor(mask.shape, mask.dtype, "mask")
    given = [reshape(x, view.tensor.shape) if view.packed else x for x, view in zip(operands, (q, k, v), strict=True)]
    (y,) = call(
        _Blocked((q, k, v, result), added, reach, tile).func(guard), [*given, scale, *[mask] * (mask is not None)]
    )
    return reshape(y, result.given) if result.packed else y
