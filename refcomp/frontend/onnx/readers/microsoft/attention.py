"""Readers of onnxruntime's attention operators and position embeddings.

Each gives a softmax between two matmuls, in the form that the rewrite to `attention` looks for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Required, TypedDict, Unpack

import numpy as np

from refcomp import ops
from refcomp.frontend.networks import hiding, repeated_heads, scaled_scores
from refcomp.frontend.onnx.context import Ints
from refcomp.frontend.onnx.readers.attention import by_heads, by_tokens
from refcomp.frontend.onnx.readers.microsoft import qlinear
from refcomp.frontend.onnx.readers.microsoft.fused import plus
from refcomp.frontend.onnx.scope import Scope, refuse
from refcomp.ops.base import Shape, require, wide
from refcomp.spec.dtypes import F32, I64
from refcomp.spec.scalar import Dim, largest, surely
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram


class _Heads(TypedDict, total=False):
    num_heads: Required[int]
    scale: float
    mask_filter_value: float
    unidirectional: int


class _Projected(_Heads, total=False):
    do_rotary: int
    rotary_embedding_dim: int
    past_present_share_buffer: int


class _Grouped(TypedDict, total=False):
    num_heads: Required[int]
    kv_num_heads: Required[int]
    scale: float
    causal: int
    local_window_size: int
    softcap: float
    smooth_softmax: int
    do_rotary: int
    rotary_interleaved: int
    qk_norm_epsilon: float
    q_norm_epsilon: float
    k_norm_epsilon: float
    qk_output: int
    sliding_window_cache: int
    k_quant_type: str
    v_quant_type: str
    kv_cache_bit_width: int


def kept_keys(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Which keys a mask keeps, shaped like the scores. It has a flag for each, or each sample's end and then start."""
    require(1 <= mask.ndim <= 3, "mask.1", f"a mask of the shape of {mask} is not supported")
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)

    def places(start: Dim) -> Tensor:
        return ops.expand_dims(ops.take_range(mask, 0, start, batch).astype(I64), (1, 2, 3))

    key = ops.arange(keys)
    has_starts = not surely(mask.shape[0] == batch) and mask.shape[0] == 2 * batch
    return (key < places(0)) & (key >= places(batch)) if has_starts else key < places(0)


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    return by_tokens(ops.matmul(weights, repeated_heads(v, weights.shape[1]).astype(weights.dtype)).astype(v.dtype))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, past: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, form: _Heads
) -> tuple[Tensor, Tensor, Tensor]:
    """The result for operands that are split by heads, and the keys and values with their `past` before them."""
    is_square = surely(q.shape[2] == k.shape[2])
    if past:
        k, v = (ops.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
    scores, keys = scaled_scores(q, k, form.get("scale") or None), k.shape[2]
    biases = [] if bias is None else [bias.astype(scores.dtype)]
    if mask is not None:  # a finite penalty, so a sample with no key left still has weights
        penalty = form.get("mask_filter_value", -10000.0)
        biases.append(ops.where(kept_keys(mask, q.shape[0], keys), ops.constant(0, scores.dtype), penalty))
    if form.get("unidirectional") and not surely(q.shape[2] == 1):
        start = past[0].shape[2] if past else 0
        query = ops.expand_dims(ops.arange(q.shape[2], start), 1)
        if not is_square:  # the last query sees every key, however many there are
            query = ops.where(query < start + q.shape[2] - 1, query, keys)
        biases.append(hiding(ops.arange(keys) - query <= 0, scores.dtype))
    return _weighted(ops.softmax(reduce(ops.add, biases, scores)), v), k, v


def _self_attention(
    parts: Sequence[Tensor], mask: Tensor | None, past: Tensor | None, bias: Tensor | None, form: _Projected
) -> tuple[Tensor, Tensor | None]:
    """The result for projected queries, keys and values. The last two are stacked in the past and in the present."""
    refuse(past_present_share_buffer=form.get("past_present_share_buffer"))
    q, k, v = (by_heads(part, form["num_heads"]) for part in parts)
    earlier = [] if past is None else [ops.squeeze(part, 0) for part in ops.split(past, 0, [1, 1])]
    if form.get("do_rotary"):  # GPT-NeoX's, with the usual base
        width, start = form.get("rotary_embedding_dim") or int(q.shape[3]), earlier[0].shape[2] if earlier else 0
        rates = ops.constant(10000 ** -(np.arange(0, width, 2) / width), F32)
        angles = ops.expand_dims(ops.arange(q.shape[2], start).astype(F32), (0, 2)) * rates
        q, k = (_rotated(x, ops.cos(angles), ops.sin(angles), 0) for x in (q, k))
    y, k, v = _attend(q, k, v, earlier, mask, bias, form)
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
    return _self_attention(parts, mask, past, attention_bias, form)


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
    return _self_attention(ops.split(whole, -1, [weights.shape[-1] // 3] * 3), mask, past, None, form)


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
    return _attend(q, k, v, list(filter(None, (past_key, past_value))), mask, attention_bias, form)


def _looked_up(cos: Tensor, sin: Tensor, places: Tensor, count: Dim) -> tuple[Tensor, Tensor]:
    cos, sin = (ops.gather(ops.take_range(table, 1, 0, count), places) for table in (cos, sin))
    return cos, sin


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotary embedding of each head's first features. `cos` and `sin` are (batch, token, pair of features)."""
    half, width, y = cos.shape[-1], 2 * cos.shape[-1], wide(x)
    cos, sin, interleaved = *(ops.expand_dims(part.astype(y.dtype), 1) for part in (cos, sin)), int(interleaved != 0)
    real, imaginary = (ops.take_range(y, 3, at if interleaved else at * half, half, 1 + interleaved) for at in (0, 1))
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
    y = by_heads(x, num_heads or int(x.shape[2] // (2 * cos.shape[1]))) if x.ndim == 3 else x
    if places.ndim < 2:  # it is the place of the first token
        places = ops.expand_dims(ops.arange(y.shape[2]), 0) + ops.reshape(places, ())
    y = _rotated(y, *_looked_up(cos, sin, places, (rotary_embedding_dim or y.shape[3]) // 2), interleaved)
    return by_tokens(y) if x.ndim == 3 else y


def _cached(past: Tensor | None, new: Tensor, places: Tensor, total: Dim) -> Tensor:
    """A cache of `total` rows or more: its `past`, the `new` rows at `places` (batch, token), and then zeros."""
    past = ops.take_range(new, 2, 0, 0) if past is None else past
    grown = ops.pad(past, [(0, 0), (0, 0), (0, largest(total - past.shape[2], 0)), (0, 0)])
    # Rows that are not in use may hold anything, and a weight of 0 would not hide a NaN.
    earlier = ops.expand_dims(ops.arange(grown.shape[2]) < ops.take_range(places, 1, 0, 1), (1, 3))
    rows = ops.expand(ops.expand_dims(places, (1, 3)), new.shape)
    return ops.scatter_elements(ops.where(earlier, grown, 0), rows, new, 2)


def _grouped_weights(scores: Tensor, last: Tensor, bias: Tensor | None, sinks: Tensor | None, form: _Grouped) -> Tensor:
    """The softmax in which each query sees the keys up to its `last`. A sink is one more score, with no value."""
    cap, window, keys = form.get("softcap", 0), form.get("local_window_size", -1), scores.shape[-1]
    scores = plus(ops.tanh(scores / cap) * cap if cap > 0 else scores, bias and ops.take_range(bias, 3, 0, keys))
    back = ops.expand_dims(last, (1, 3)) - ops.arange(keys)
    scores = scores + hiding((back >= 0) & (back < window) if window > 0 else back >= 0, scores.dtype)
    if sinks is None and form.get("smooth_softmax") != 1:
        return ops.softmax(scores)
    sink = ops.constant(0, scores.dtype) if sinks is None else ops.expand_dims(sinks.astype(scores.dtype), (1, 2))
    peak = ops.maximum(ops.reduce_max(scores, -1, True), sink)
    weights = ops.exp(scores - peak)
    return weights / (ops.reduce_sum(weights, -1, True) + ops.exp(sink - peak))


def GroupQueryAttention(
    scope: Scope,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    **form: Unpack[_Grouped],
) -> tuple[Tensor, ...]:
    refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    refuse(**{name: form.get(name) for name in ("qk_output", "sliding_window_cache", "kv_cache_bit_width")})
    refuse(**{name: form.get(name, "NONE") != "NONE" for name in ("k_quant_type", "v_quant_type")})
    refuse(local_window_size=form.get("local_window_size") == 0)
    heads, (batch, new, width) = [form["num_heads"], *[form["kv_num_heads"]] * 2], query.shape
    parts = [query, key, value] if key and value else ops.split(query, 2, [n * width // sum(heads) for n in heads])
    q, k, v = map(by_heads, parts, heads)
    if q_norm or k_norm:
        usual = form.get("qk_norm_epsilon", 1e-6)
        (q,) = scope.standard("RMSNormalization", q, q_norm, epsilon=form.get("q_norm_epsilon", usual))
        (k,) = scope.standard("RMSNormalization", k, k_norm, epsilon=form.get("k_norm_epsilon", usual))
    # The new tokens are a sample's last, but for a first prompt, which starts at 0 and may be padded at its end.
    total, last = scope.number(total_length), ops.reshape(last_places, (batch, 1)).astype(I64)
    start = ops.where(ops.equal(ops.reshape(total_length, ()).astype(I64), new), 0, last + 1 - new)
    wrong = (start < 0) | (last < 0) | (last >= total)  # such a length traps, at a place that no cache has
    places = ops.where(wrong, 1 << 40, start) + ops.arange(new)
    if form.get("do_rotary"):
        if cos is None or sin is None:
            raise InvalidProgram("do_rotary needs the inputs cos_cache and sin_cache")
        turns = _looked_up(cos, sin, position_ids or places, cos.shape[1])
        q, k = (_rotated(x, *turns, form.get("rotary_interleaved", 0)) for x in (q, k))
    k, v = _cached(past_key, k, places, total), _cached(past_value, v, places, total)
    keys, values = (ops.take_range(x, 2, 0, total) for x in (k, v))
    scores = scaled_scores(q, repeated_heads(keys, heads[0]), form.get("scale") or None)
    seen = ops.minimum(places, last) if form.get("causal", 1) else last
    return _weighted(_grouped_weights(scores, seen, bias, sinks, form), values), k, v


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
