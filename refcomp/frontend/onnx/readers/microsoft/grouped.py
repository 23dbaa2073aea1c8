"""The reader of onnxruntime's GroupQueryAttention, which adds a call's tokens to a cache and attends to that."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Required, TypedDict, Unpack

from refcomp import ops
from refcomp.frontend.onnx.readers.attention import over_cache
from refcomp.frontend.onnx.readers.microsoft.attention import has_rows, looked_up, merged_heads, rotated, split_heads
from refcomp.frontend.onnx.scope import Scope, refuse
from refcomp.graph.expansions.cached_attention import PLACES
from refcomp.ops.control import scalar
from refcomp.spec.dtypes import F32, I64
from refcomp.spec.scalar import Dim, largest, smallest
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

_NOWHERE = -(1 << 40)
"""A start from which no row reaches a cache. A GPU goes on after a trap, so a call that traps must write there."""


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


def _all(condition: Tensor) -> Tensor:
    return ops.equal(ops.reduce_sum((~condition).astype(I64)), 0)


def _operands(
    scope: Scope, given: Sequence[Tensor], norms: tuple[Tensor | None, Tensor | None], form: _Grouped
) -> Sequence[Tensor]:
    """The queries, keys and values as (batch, token, head, feature), from three tensors or from one."""
    heads = [form["num_heads"], *[form["kv_num_heads"]] * 2]
    q, k, v = map(split_heads, given, heads) if given[1:] else ops.split(split_heads(given[0], sum(heads)), 2, heads)
    if any(norms):
        usual = form.get("qk_norm_epsilon", 1e-6)
        (q,) = scope.standard("RMSNormalization", q, norms[0], epsilon=form.get("q_norm_epsilon", usual))
        (k,) = scope.standard("RMSNormalization", k, norms[1], epsilon=form.get("k_norm_epsilon", usual))
    return q, k, v


class _Places:
    """Where a call's `new` tokens lie: from each sample's start, which is checked, to before its end."""

    def __init__(self, last: Tensor, total: Tensor, new: Dim, counts: Tensor | None) -> None:
        self.ends, self.total = last.astype(I64) + 1, ops.reshape(total, ()).astype(I64)
        if counts is None:  # a first prompt starts at 0, and may be padded at its end
            self.starts = ops.where(ops.equal(self.total, new), 0, self.ends - new)
        else:
            self.starts = self.ends - (counts := ops.reshape(counts, last.shape).astype(I64))
            self.require((counts >= 0) & (counts <= new), "a count in query_seqlens is negative, or exceeds the tokens")
        fits = (self.starts >= 0) & (self.ends > 0) & (self.ends <= self.total)
        self.require(fits, "a length in seqlens_k is less than the new tokens, or more than the total")

    def require(self, condition: Tensor, message: str) -> None:
        self.starts = ops.checked(ops.where(_all(condition), self.starts, _NOWHERE), condition, message)


def _turned(
    parts: Sequence[Tensor], tables: Sequence[Tensor | None], positions: Tensor, at: _Places, form: _Grouped
) -> list[Tensor]:
    cos, sin = tables
    if cos is None or sin is None:
        raise InvalidProgram("do_rotary needs the inputs cos_cache and sin_cache")
    turns = looked_up(cos, sin, positions, cos.shape[1])
    at.starts = ops.where(_all(has_rows(cos, positions)), at.starts, _NOWHERE)
    return [rotated(x, *turns, form.get("rotary_interleaved", 0), 2) for x in parts]


def _written(past: Tensor | None, rows: Tensor, starts: Tensor, total: Dim, is_shared: bool) -> Tensor:
    """The present. Unless it shares the past's buffer, it has `total` places or more, and zeros past the new rows."""
    if past is None:
        past = ops.full((*rows.shape[:2], total, rows.shape[3]), 0, rows.dtype)
    elif not is_shared:
        past = ops.pad(past, [(0, 0), (0, 0), (0, largest(total - past.shape[2], 0)), (0, 0)])
        past = ops.where(ops.expand_dims(ops.arange(past.shape[2]), 1) < ops.expand_dims(starts, (1, 2, 3)), past, 0)
    return ops.write_cache(past, rows, starts)


def _slid(past: Tensor, rows: Tensor, at: _Places, window: int, origin: Tensor) -> tuple[Tensor, Tensor]:
    """For a cache that evicts: its places from `origin` on with the new rows, to attend to; and its present.

    Once it is full it drops all but the last `window - 1` places, and moves those to its start.
    """
    capacity = scalar(past.shape[2])
    batch = ops.maximum(capacity - window + 1, 1)
    before, after = ((ops.maximum(n - capacity, 0) + batch - 1) // batch * batch for n in (at.starts, at.ends))
    staged = ops.full((*rows.shape[:2], rows.shape[2] + window + PLACES, rows.shape[3]), 0, rows.dtype)
    staged = ops.write_cache(ops.write_cache(staged, past, before - origin), rows, at.starts - origin)
    moved = ops.write_cache(past, staged, ops.where((after > before) & (at.starts >= 0), origin - after, _NOWHERE))
    return staged, ops.write_cache(moved, rows, at.starts - after)


def _length(scope: Scope, pasts: Sequence[Tensor | None], total: Tensor, at: _Places, exact: bool) -> Dim:
    """How many places of the presents to attend to: the total length, or else a bound that needs no input's value."""
    capacities = [x.shape[2] for place, x in enumerate(pasts) if x and scope.shares(3 + place, 1 + place)]
    needs_total = exact or len(capacities) < len(pasts) or not total.varies
    length = reduce(smallest, [scope.number(total), *capacities] if needs_total else capacities)
    at.require(at.total <= length, "the total sequence length is more than the cache has room for")
    held = reduce(smallest, [x.shape[2] if x else 0 for x in pasts])
    at.require(at.starts <= held, "a length in seqlens_k is more than the past and the new tokens")
    return length


def _staged_length(pasts: Sequence[Tensor | None], at: _Places, window: int, new: Dim) -> Dim:
    """The same for caches that evict."""
    for past in pasts:
        if past is None or window < 0:
            raise InvalidProgram("sliding_window_cache needs a local_window_size and a past")
        at.require(scalar(past.shape[2]) >= window, "a sliding cache has less room than its local_window_size")
    return new + window + PLACES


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
    window, slides = form.get("local_window_size", -1), form.get("sliding_window_cache")
    refuse(k_scale=k_scale, v_scale=v_scale, local_window_size=window == 0, attention_bias=slides and bias)
    refuse(**{name: form.get(name) for name in ("qk_output", "kv_cache_bit_width")})
    refuse(**{name: form.get(name, "NONE") != "NONE" for name in ("k_quant_type", "v_quant_type")})
    q, k, v = _operands(scope, [query, key, value] if key and value else [query], (q_norm, k_norm), form)
    batch, new, groups, size = k.shape
    at = _Places(ops.reshape(last_places, (batch,)), total_length, new, query_seqlens)
    pasts = [x and ops.reshape(x, (batch, groups, x.shape[2], size)) for x in (past_key, past_value)]
    length = _staged_length(pasts, at, window, new) if slides else _length(scope, pasts, total_length, at, bool(bias))
    ends = ops.expand_dims(at.ends, 1)
    places = ops.minimum(ops.expand_dims(at.starts, 1) + ops.arange(new), ends - 1)  # padding repeats the last
    if form.get("do_rotary"):
        q, k = _turned((q, k), (cos, sin), position_ids or places, at, form)
    ends, rows = places + 1 if form.get("causal", 1) else ends, [ops.moveaxis(x, 1, 2) for x in (k, v)]
    if slides:  # the staged places start a tile, so that each sum has the order that it has in a whole cache
        origin = ops.maximum(at.starts + 1 - window, 0) // PLACES * PLACES
        pairs = zip(filter(None, pasts), rows, strict=True)
        caches, presents = zip(*(_slid(past, x, at, window, origin) for past, x in pairs), strict=True)
        ends = ends - ops.expand_dims(origin, 1)
    else:
        written = (_written(pasts[n], rows[n], at.starts, length, scope.shares(3 + n, 1 + n)) for n in (0, 1))
        caches = presents = tuple(written)
    sinks = sinks or (ops.constant([0], F32) if form.get("smooth_softmax") == 1 else None)
    more = {"starts": ends - window if window > 0 else None, "bias": bias and ops.take_range(bias, 3, 0, length)}
    scale, cap = form.get("scale") or None, form.get("softcap", 0)
    y = over_cache(q, caches[0], caches[1], length, ends, scale, softcap=cap, sinks=sinks, **more)
    return merged_heads(y), *presents
