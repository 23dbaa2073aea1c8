"""A decoder's cache of keys and values, which is (batch, head, place, feature): writing it, and attending to it."""

from __future__ import annotations

import math
from contextlib import ExitStack

from refcomp.ops.base import broadcast, is_one, operator, require, wide
from refcomp.ops.elementwise import equal, exp, maximum, tanh, where
from refcomp.ops.linear import matmul
from refcomp.ops.loops import assignment
from refcomp.ops.movement import arange, expand_dims, moveaxis, reshape, take_range
from refcomp.ops.reductions import reduce_max, reduce_min, reduce_sum, softmax
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import INDEX
from refcomp.spec.scalar import Dim, Scalar
from refcomp.spec.tensor import Tensor, constant


@operator
def write_cache(cache: Tensor, rows: Tensor, starts: Tensor, by_features: bool = False) -> Tensor:
    """The cache with some `rows` of places written from each sample's start on. Those outside it are dropped.

    `by_features` puts the loop over features outside that over places, where a GPU's threads can share it.
    """
    fits = cache.ndim == rows.ndim == 4 and cache.dtype is rows.dtype and starts.dtype is INDEX
    fits = fits and (*rows.shape[:2], rows.shape[3]) == (*cache.shape[:2], cache.shape[3])
    fits = fits and starts.shape == cache.shape[:1]
    require(fits, "write_cache.1", f"{cache} does not take the rows {rows} at the int64 starts {starts}")
    code, result, at = Code(), Tensor(cache.shape, cache.dtype, "write_cache"), dict[int, Scalar]()
    with ExitStack() as loops:
        for axis in (0, 1, 3, 2) if by_features else range(4):
            at[axis] = loops.enter_context(code.loop(rows.shape[axis], ("sample", "head", "token", "feature")[axis]))
            if axis == 2:
                place = code.let(starts[at[0]] + at[2], "place")
                loops.enter_context(code.when((place >= 0) & (place < cache.shape[2])))
        code.set(result[at[0], at[1], place, at[3]], rows[at[0], at[1], at[2], at[3]])
    return code.define([result], assignment(result, cache))


def _by_groups(x: Tensor, groups: Dim) -> Tensor:
    """An axis of heads, the second, as one of groups and one within a group."""
    heads = (1, 1) if is_one(x.shape[1]) else (groups, x.shape[1] // groups)
    return reshape(x, (x.shape[0], *heads, *x.shape[2:]))


def _weights(scores: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return where(equal(reduce_max(mask, -1, True), -math.inf), 0, softmax(scores + mask))
    peak = maximum(reduce_max(scores := scores + mask, -1, True), sinks)
    weights = exp(scores - peak)
    return weights / (reduce_sum(weights, -1, True) + exp(sinks - peak))


@operator
def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Dim,
    ends: Tensor,
    starts: Tensor | None = None,
    scale: float = 1,
    softcap: float = 0,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Grouped-query attention, in which each query sees the places of two caches from its start to before its end.

    `query` and the result are (batch, token, head, feature), and `ends` and `starts` (batch, token). No place from
    `length` on is seen, and one that no query sees may hold anything. A query that sees nothing gives 0. A score is
    scaled, brought within any `softcap` by tanh, and given its `bias` (batch, head, token, `length`). A head's sink is
    one more score, with no value. A build [expands](../guides/graphs.md#expansions) it to an online softmax.
    """
    fits = query.ndim == keys.ndim == values.ndim == 4 and all(x.dtype.is_float for x in (query, keys, values))
    fits = fits and all(type(n) is int and n > 0 for n in (*query.shape[2:], keys.shape[1], values.shape[3]))
    require(fits, "cached_attention.1", f"{query}, {keys} and {values} need floats in 4 axes, with constant heads")
    (batch, tokens, heads, size), groups, dtype = query.shape, keys.shape[1], wide(query).dtype
    fits = keys.shape[:3] == values.shape[:3] and (keys.shape[0], keys.shape[3]) == (batch, size)
    fits = bool(fits and heads % groups == 0 and 0 <= length <= keys.shape[2])
    require(fits, "cached_attention.2", f"{keys} and {values} are not caches of {length} places or more for {query}")
    shapes = [(ends, (batch, tokens)), (starts, (batch, tokens)), (bias, (batch, heads, tokens, length))]
    given = [(x, shape) for x, shape in [*shapes, (sinks, (heads,))] if x is not None]
    fits = all(x.ndim == len(shape) and broadcast([shape, x.shape]) == shape for x, shape in given)
    fits = fits and ends.dtype is INDEX and (starts is None or starts.dtype is INDEX)
    require(fits, "cached_attention.3", f"its int64 ranges, its bias or its sinks do not fit {query}")

    place, last = arange(length), expand_dims(ends, (1, 2, 4))
    seen, used = place < last, expand_dims(place, 1) < reduce_max(last, 3, True)
    if starts is not None:
        first = expand_dims(starts, (1, 2, 4))
        seen, used = seen & (place >= first), used & (expand_dims(place, 1) >= reduce_min(first, 3, True))
    # A weight of 0 would not hide a NaN that an unused place holds.
    k, v = (where(used, take_range(expand_dims(x, 2), 3, 0, length), 0) for x in (keys, values))
    scores = matmul(_by_groups(moveaxis(query, 1, 2), groups), moveaxis(k, 3, 4), dtype) * scale
    scores = tanh(scores / softcap) * softcap if softcap > 0 else scores
    mask = where(seen, constant(0, dtype) if bias is None else _by_groups(bias.astype(dtype), groups), -math.inf)
    sinks = sinks and _by_groups(expand_dims(sinks.astype(dtype), (0, 2, 3)), groups)
    y = matmul(_weights(scores, mask, sinks), v.astype(dtype)).astype(query.dtype)
    return moveaxis(reshape(y, (batch, heads, tokens, values.shape[3])), 1, 2)
