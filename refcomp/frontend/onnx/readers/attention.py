"""The reader of `Attention`. ONNX's function body would hold the scores of 16-bit inputs in 16 bits."""

from __future__ import annotations

import math
from functools import reduce

from refcomp import ops
from refcomp.frontend.networks import hiding, repeated_heads, scaled_scores, unless_hidden
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import is_one, require
from refcomp.spec.dtypes import BOOL, DType
from refcomp.spec.scalar import Dim, as_dim
from refcomp.spec.tensor import Tensor

_HEADS_AND_TOKENS = (0, 2, 1, 3)


def by_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, tokens, heads * size) as (batch, heads, tokens, size)."""
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, as_dim(x.shape[2] // heads))), _HEADS_AND_TOKENS)


def by_tokens(x: Tensor) -> Tensor:
    """The inverse of `by_heads`."""
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.transpose(x, _HEADS_AND_TOKENS), (batch, tokens, heads * size))


def _given_bias(scope: Scope, mask: Tensor, keys: Dim, dtype: DType) -> Tensor:
    """The node's mask as numbers to add. One that is too short hides the last keys."""
    bias = hiding(mask, dtype) if mask.dtype is BOOL else mask.astype(dtype)
    if not bias.ndim or (scope.opset < 24 and is_one(bias.shape[-1])) or bias.shape[-1] >= keys:
        return bias
    return ops.pad(bias, [*[(0, 0)] * (bias.ndim - 1), (0, as_dim(keys - bias.shape[-1]))], value=-math.inf)


def _visible(queries: Dim, keys: Dim, past: Dim, lengths: Tensor | None, left: int, right: int) -> list[Tensor]:
    """The conditions on which a query sees a key, by their places. A negative `left` or `right` sets no limit."""
    key, query, conditions = ops.arange(keys), ops.expand_dims(ops.arange(queries, past), 1), []
    if lengths is not None:  # the queries are the last of each sample's valid keys
        ends = ops.expand_dims(lengths, (1, 2, 3))
        query, conditions = query + (ends - queries), [key < ends]
    return conditions + [query - key <= left] * (left >= 0) + [key - query <= right] * (right >= 0)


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
    scores = scaled_scores(q, repeated_heads(k, heads), scale)
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    visible = _visible(queries, keys, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    biases = [hiding(reduce(ops.bitwise_and, visible), scores.dtype)] if visible else []
    biases += [] if mask is None else [_given_bias(scope, mask, keys, scores.dtype)]
    bias = reduce(ops.add, biases) if biases else None
    masked = capped if bias is None else capped + bias
    weights = ops.softmax(masked.astype("float64") if dtype_of(softmax_precision).bits > 32 else masked)
    # The softmax of a row with no visible key is NaN, and ONNX wants zeros. A causal mask alone leaves no such row.
    if bias is not None and bias.ndim and (mask is not None or lengths is not None or left_window_size >= 0):
        weights = unless_hidden(weights, bias)
    # The weights stay wide: over more than 2^14 keys, most would be subnormal in f16.
    y = ops.matmul(weights, repeated_heads(v, heads).astype(weights.dtype)).astype(q.dtype)
    y = by_tokens(y) if packed else y
    return y, k, v, (scores, capped, masked, weights)[qk_matmul_output_mode].astype(q.dtype)
