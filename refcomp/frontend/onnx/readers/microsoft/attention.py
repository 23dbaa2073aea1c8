"""Readers of onnxruntime's attention operators and position embeddings.

One with a cache of keys and values gives `cached_attention`. The others give a softmax between two matmuls, in the form
that the rewrite to `attention` looks for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Required, TypedDict, Unpack

import numpy as np

from refcomp import ops
from refcomp.frontend.networks import hiding, scaled_scores
from refcomp.frontend.onnx.context import Ints
from refcomp.frontend.onnx.readers.attention import by_heads, by_tokens, over_cache
from refcomp.frontend.onnx.readers.microsoft import qlinear
from refcomp.frontend.onnx.readers.microsoft.fused import plus
from refcomp.frontend.onnx.scope import Scope, refuse
from refcomp.graph.matching import at_rank
from refcomp.ops.base import Shape, require, wide
from refcomp.spec.dtypes import F32, I64
from refcomp.spec.scalar import Dim, surely
from refcomp.spec.tensor import Tensor

_NO_SUCH_POSITION = "a position is negative, or past the end of the rotary embedding's tables"


class _Heads(TypedDict, total=False):
    num_heads: Required[int]
    scale: float
    mask_filter_value: float
    unidirectional: int


class _Projected(_Heads, total=False):
    do_rotary: int
    rotary_embedding_dim: int
    past_present_share_buffer: int


def kept_keys(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Which keys a mask keeps, shaped like the scores. It has a flag for each, or each sample's end and then start."""
    require(1 <= mask.ndim <= 3, "mask.1", f"a mask of the shape of {mask} is not supported")
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)

    mask = ops.checked(mask, mask >= 0, "an attention mask has a negative length or start")

    def places(start: Dim) -> Tensor:
        return ops.expand_dims(ops.take_range(mask, 0, start, batch).astype(I64), (1, 2, 3))

    key = ops.arange(keys)
    has_starts = not surely(mask.shape[0] == batch) and mask.shape[0] == 2 * batch
    return (key < places(0)) & (key >= places(batch)) if has_starts else key < places(0)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, tokens, heads * size) as (batch, tokens, heads, size)."""
    return ops.reshape(x, (*x.shape[:2], heads, int(x.shape[2]) // heads))


def merged_heads(x: Tensor) -> Tensor:
    return ops.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Sequence[Tensor] | None,
    mask: Tensor | None,
    bias: Tensor | None,
    form: _Heads,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result for operands that are split by heads, and the keys and values with their `past` before them.

    That is None if there is no cache, and empty if this call starts one.
    """
    is_square, queries, dtype = surely(q.shape[2] == k.shape[2]), q.shape[2], wide(q).dtype
    if past:
        k, v = (ops.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
    keys, biases, last = k.shape[2], [] if bias is None else [bias.astype(dtype)], None
    if mask is not None:  # a finite penalty, so a sample with no key left still has weights
        penalty = form.get("mask_filter_value", -10000.0)
        biases.append(ops.where(kept_keys(mask, q.shape[0], keys), ops.constant(0, dtype), penalty))
    if form.get("unidirectional") and not surely(queries == 1):
        start = past[0].shape[2] if past else 0
        last = ops.arange(queries, start)
        if not is_square:  # the last query sees every key, however many there are
            last = ops.where(last < start + queries - 1, last, keys)
    if past is None:
        biases += [] if last is None else [hiding(ops.arange(keys) - ops.expand_dims(last, 1) <= 0, dtype)]
        weights = ops.softmax(reduce(ops.add, biases, scaled_scores(q, k, form.get("scale") or None)))
        return by_tokens(ops.matmul(weights, v.astype(dtype)).astype(v.dtype)), k, v
    ends = ops.full((1, 1), keys, I64) if last is None else ops.expand_dims(last + 1, 0)
    added = at_rank(reduce(ops.add, biases), 4) if biases else None
    return (
        merged_heads(over_cache(ops.moveaxis(q, 1, 2), k, v, keys, ends, form.get("scale") or None, bias=added)),
        k,
        v,
    )


def _self_attention(
    scope: Scope,
    parts: Sequence[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    form: _Projected,
) -> tuple[Tensor, Tensor | None]:
    """The result for projected queries, keys and values. The last two are stacked in the past and in the present."""
    refuse(past_present_share_buffer=form.get("past_present_share_buffer"))
    q, k, v = (by_heads(part, form["num_heads"]) for part in parts)
    earlier = [] if past is None else [ops.squeeze(part, 0) for part in ops.split(past, 0, [1, 1])]
    if form.get("do_rotary"):  # GPT-NeoX's, with the usual base
        width, start = form.get("rotary_embedding_dim") or int(q.shape[3]), earlier[0].shape[2] if earlier else 0
        rates = ops.constant(10000 ** -(np.arange(0, width, 2) / width), F32)
        angles = ops.expand_dims(ops.arange(q.shape[2], start).astype(F32), (0, 2)) * rates
        q, k = (rotated(x, ops.cos(angles), ops.sin(angles), 0) for x in (q, k))
    y, k, v = _attend(q, k, v, earlier if earlier or scope.wants(1) else None, mask, bias, form)
    return y, ops.concat([ops.expand_dims(x, 0) for x in (k, v)]) if k.shape[-1] == v.shape[-1] else None


def Attention(
    scope: Scope,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    qkv_hidden_sizes: Ints = (),
    **form: Unpack[_Projected],
) -> tuple[Tensor, Tensor | None]:
    refuse(past_sequence_length=past_sequence_length)
    # The weights are split, which the build does once, rather than the product at every call.
    sizes: Shape = qkv_hidden_sizes or [weights.shape[-1] // 3] * 3
    pairs = zip(ops.split(weights, 1, sizes), [None] * 3 if bias is None else ops.split(bias, 0, sizes), strict=True)
    parts = [plus(ops.matmul(x, weight, wide(x).dtype), shift).astype(x.dtype) for weight, shift in pairs]
    return _self_attention(scope, parts, mask, past, attention_bias, form)


def QAttention(
    scope: Scope,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    scale_of_weights: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    zero_of_weights: Tensor | None = None,
    past: Tensor | None = None,
    **form: Unpack[_Projected],
) -> tuple[Tensor, Tensor | None]:
    whole = qlinear.MatMulIntegerToFloat(scope, x, weights, x_scale, scale_of_weights, x_zero, zero_of_weights, bias)
    return _self_attention(scope, ops.split(whole, -1, [weights.shape[-1] // 3] * 3), mask, past, None, form)


def MultiHeadAttention(
    scope: Scope,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    **form: Unpack[_Heads],
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    heads, parts = form["num_heads"], list[Tensor]()
    for x in filter(None, (query, key, value)):
        if x.ndim == 5:  # several operands as (batch, token, head, operand, feature)
            each = ops.split(x, 3, [1] * int(x.shape[3]))
            parts += [ops.reshape(part, (*x.shape[:2], x.shape[2] * x.shape[4])) for part in each]
        else:
            parts.append(x)
    if bias is not None:  # keys and values that are split by heads come from a cache, and have had theirs
        shifts = ops.split(bias, 0, [x.shape[-1] * (1 if x.ndim == 3 else heads) for x in parts])
        parts = [x + shift if x.ndim == 3 else x for x, shift in zip(parts, shifts, strict=True)]
    q, k, v = (by_heads(x, heads) if x.ndim == 3 else x for x in parts)
    past = list(filter(None, (past_key, past_value)))
    # Attention to an encoder's keys gives a present too, but no later call adds to that.
    grows = past or (scope.wants(1) and surely(q.shape[2] == k.shape[2]))
    return _attend(q, k, v, past if grows else None, mask, attention_bias, form)


def looked_up(cos: Tensor, sin: Tensor, places: Tensor, count: Dim) -> tuple[Tensor, Tensor]:
    """The first `count` columns of both tables, at some positions."""
    places = ops.checked(places, has_rows(cos, places), _NO_SUCH_POSITION)
    cos, sin = (ops.gather(ops.take_range(table, 1, 0, count), places) for table in (cos, sin))
    return cos, sin


def has_rows(table: Tensor, places: Tensor) -> Tensor:
    return (places >= 0) & (places < table.shape[0])


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int, heads: int = 1) -> Tensor:
    """Rotary embedding of each head's first features. `cos` and `sin` are (batch, token, pair of features), and `x`
    has those axes and one of `heads`.
    """
    half, width, y = cos.shape[-1], 2 * cos.shape[-1], wide(x)
    cos, sin = (ops.expand_dims(part.astype(y.dtype), heads) for part in (cos, sin))
    step = 2 if interleaved else 1
    real, imaginary = (ops.take_range(y, 3, at if interleaved else at * half, half, step) for at in (0, 1))
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    if interleaved:
        parts = [ops.reshape(ops.concat([ops.expand_dims(part, 4) for part in parts], 4), (*x.shape[:3], width))]
    return ops.concat([*parts, ops.take_range(y, 3, width, x.shape[3] - width)], 3).astype(x.dtype)


def RotaryEmbedding(
    scope: Scope,
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    y, heads = (split_heads(x, num_heads or int(x.shape[2] // (2 * cos.shape[1]))), 2) if x.ndim == 3 else (x, 1)
    if places.ndim < 2:  # it is the place of the first token
        places = ops.expand_dims(ops.arange(y.shape[3 - heads]), 0) + ops.reshape(places, ())
    y = rotated(y, *looked_up(cos, sin, places, (rotary_embedding_dim or y.shape[3]) // 2), interleaved, heads)
    return merged_heads(y) if x.ndim == 3 else y


def RelativePositionBias(
    scope: Scope, table: Tensor, queries: Tensor, keys: Tensor, *, max_distance: int, is_bidirectional: int = 0
) -> Tensor:
    """T5's: near distances have a bucket each, and far ones share buckets that widen logarithmically."""
    count, heads = map(int, table.shape)
    side = count // 2 if is_bidirectional else count
    exact, distances = side // 2, np.arange(max_distance + 1, dtype=np.float32)
    share = np.log(np.maximum(distances, exact) / exact) / np.float32(math.log(max_distance / exact))
    buckets = np.where(distances < exact, distances, np.minimum(exact + share * (side - exact), side - 1))
    ahead = ops.arange(scope.number(keys)) - ops.expand_dims(ops.arange(scope.number(queries)), 1)
    distance = ops.clip(ops.absolute(ahead) if is_bidirectional else -ahead, 0, max_distance)
    chosen = ops.gather(ops.constant(buckets.astype(np.int64)), distance)
    chosen = ops.where(ahead > 0, chosen + side, chosen) if is_bidirectional else chosen
    return ops.gather(ops.reshape(table, (1, heads, count)), chosen, 2)  # the table is stored column by column
