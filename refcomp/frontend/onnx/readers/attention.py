"""The reader of `Attention`. ONNX's function body would hold the scores of 16-bit inputs in 16 bits."""

from __future__ import annotations

import math
from functools import reduce

from refcomp import ops
from refcomp.frontend.networks import by_heads, by_tokens, hiding, repeated_heads, scaled_scores, unless_hidden
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.graph.matching import at_rank
from refcomp.ops.base import is_one, require, wide
from refcomp.spec.dtypes import BOOL, HALVES, DType
from refcomp.spec.scalar import Dim, as_dim
from refcomp.spec.tensor import Tensor


def over_cache(
    q: Tensor, k: Tensor, v: Tensor, length: Dim, ends: Tensor, scale: float | None, **more: Tensor | float | None
) -> Tensor:
    """`cached_attention`, with the default scale. As in `scaled_scores`, a small one is applied to the queries."""
    factor = 1 / math.sqrt(max(int(q.shape[-1]), 1)) if scale is None else scale
    if q.dtype not in HALVES and abs(factor) <= 1:
        q, factor = q * factor, 1
    q = ops.reshape(q, (*q.shape[:2], *map(int, q.shape[2:])))
    k, v = (ops.reshape(x, (x.shape[0], int(x.shape[1]), x.shape[2], int(x.shape[3]))) for x in (k, v))
    return ops.cached_attention(q, k, v, length, ends, scale=factor, **more)


def _given_bias(scope: Scope, mask: Tensor, keys: Dim, dtype: DType) -> Tensor:
    """The node's mask as numbers to add. One that is too short hides the last keys."""
    bias = hiding(mask, dtype) if mask.dtype is BOOL else mask.astype(dtype)
    if not bias.ndim or (scope.opset < 24 and is_one(bias.shape[-1])):
        return bias
    if bias.shape[-1] == keys or bias.shape[-1] > keys:  # an equation ties two sizes, where `>=` narrows their ranges
        return bias
    return ops.pad(bias, [*[(0, 0)] * (bias.ndim - 1), (0, as_dim(keys - bias.shape[-1]))], value=-math.inf)


def _visible(queries: Dim, keys: Dim, past: Dim, lengths: Tensor | None, left: int, right: int) -> list[Tensor]:
    """The conditions on which a query sees a key, by their places. A negative `left` or `right` sets no limit."""
    key, query, conditions = ops.arange(keys), ops.expand_dims(ops.arange(queries, past), 1), []
    if lengths is not None:  # the queries are the last of each sample's valid keys
        ends = ops.expand_dims(lengths, (1, 2, 3))
        query, conditions = query + (ends - queries), [key < ends]
    return conditions + [query - key <= left] * (left >= 0) + [key - query <= right] * (right >= 0)


def _decoded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Dim,
    lengths: Tensor | None,
    window: tuple[int, int],
    scale: float | None,
    **more: Tensor | float | None,
) -> Tensor:
    """Attention over a cache, split by heads. Each query sees the keys that `_visible` says."""
    (left, right), queries, keys = window, q.shape[2], k.shape[2]
    ends = ops.full((1, 1), keys, "int64") if lengths is None else ops.expand_dims(lengths, 1)
    query = ops.expand_dims(ops.arange(queries, past), 0)
    query = query if lengths is None else query + (ends - queries)
    ends, starts = ops.minimum(ends, query + (right + 1)) if right >= 0 else ends, query - left if left >= 0 else None
    return ops.moveaxis(over_cache(ops.moveaxis(q, 1, 2), k, v, keys, ends, scale, starts=starts, **more), 1, 2)


def Attention(
    scope: Scope,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    packed, past = q.ndim == 3, 0 if past_k is None else past_k.shape[2]
    fits = q.ndim == k.ndim == v.ndim and (min(q_num_heads, kv_num_heads) > 0 if packed else q.ndim == 4)
    require(fits, "Attention.1", f"{q}, {k} and {v} need 4 axes each, or 3 and the numbers of heads")
    fits = (past_k is None) == (past_v is None) and (past_k is None or lengths is None)
    require(fits, "Attention.2", "past keys and past values go together, and not with nonpad_kv_seqlen")
    fits = min(left_window_size, right_window_size) >= -1 and qk_matmul_output_mode in range(4)
    require(fits, "Attention.3", "a window's size must be -1 or more, and qk_matmul_output_mode from 0 to 3")
    if packed:
        q, k, v = by_heads(q, q_num_heads), by_heads(k, kv_num_heads), by_heads(v, kv_num_heads)
    if past_k is not None:
        k, v = ops.concat([past_k, k], 2), ops.concat([past_v, v], 2)
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    window, is_wider = (left_window_size, 0 if is_causal else right_window_size), dtype_of(softmax_precision).bits > 32
    # 16-bit operands with a past stay in the form in which a GPU can prove the mask causal.
    has_cache = lengths is not None or (past_k is not None and q.dtype not in HALVES)
    if has_cache and not scope.wants(3) and not is_wider:
        added = mask and at_rank(_given_bias(scope, mask, keys, wide(q).dtype), 4)
        y = _decoded(q, k, v, past, lengths, window, scale, softcap=softcap, bias=added)
        return by_tokens(y) if packed else y, k, v
    scores = scaled_scores(q, repeated_heads(k, heads), scale)
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    visible = _visible(queries, keys, past, lengths, *window)
    biases = [hiding(reduce(ops.bitwise_and, visible), scores.dtype)] if visible else []
    biases += [] if mask is None else [_given_bias(scope, mask, keys, scores.dtype)]
    bias = reduce(ops.add, biases) if biases else None
    masked = capped if bias is None else capped + bias
    weights = ops.softmax(masked.astype("float64") if is_wider else masked)
    # The softmax of a row with no visible key is NaN, and ONNX wants zeros. A causal mask alone leaves no such row.
    if bias is not None and bias.ndim and (mask is not None or lengths is not None or left_window_size >= 0):
        weights = unless_hidden(weights, bias)
    # The weights stay wide: over more than 2^14 keys, most would be subnormal in f16.
    y = ops.matmul(weights, repeated_heads(v, heads).astype(weights.dtype)).astype(q.dtype)
    y = by_tokens(y) if packed else y
    return y, k, v, (scores, capped, masked, weights)[qk_matmul_output_mode].astype(q.dtype)
