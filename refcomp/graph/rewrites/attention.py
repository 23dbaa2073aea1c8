"""Finds a softmax between two matmuls, however it is spelled, and makes it one `attention` for FlashAttention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from refcomp import ops
from refcomp.graph.expansions.flash_attention import STRIP
from refcomp.graph.matching import Operand, Site, as_tensor, untransposed
from refcomp.graph.rewrites.masks import causal_reach, uniform_value
from refcomp.ops.base import Axes, axes_of, is_one
from refcomp.spec.dtypes import F16, F32, HALVES
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Origin, Tensor

FEATURES = range(8, 129, 8)
"""The head sizes whose rows are whole pieces of 16 bytes, and whose sums fit in registers."""


@dataclass(frozen=True)
class _Scores:
    """`query @ key_t`, times the `factors`, plus the `masks`."""

    query: Tensor
    key_t: Tensor
    factors: tuple[Tensor, ...] = ()
    masks: tuple[Tensor, ...] = ()


def _uncast(y: Tensor, site: Site) -> Tensor:
    while (x := site.before(y, ops.astype, alone=True)) is not y and {x.dtype, y.dtype} <= {*HALVES, F32}:
        y = x
    return y


def _scores(y: Operand, site: Site) -> _Scores | None:
    """`y` as scores, if nothing else reads it or any step toward it."""
    if not isinstance(y, Tensor):
        return None
    y = _uncast(y, site)
    match site.producer(y, alone=True):
        case Origin(ops.matmul, [query, key_t, _]):
            return _Scores(query, key_t)
        case Origin(ops.add | ops.where, [*condition, first, second]):
            for x, other in ((first, second), (second, first)):
                if not (found := _scores(x, site)) or x.buffer.shape != y.buffer.shape:
                    continue
                mask = as_tensor(other, y.dtype)
                if condition and uniform_value(mask, site) != -math.inf:
                    continue
                if condition:  # `where(seen, x, -inf)` is `x + where(seen, 0, -inf)`
                    mask = ops.where(*condition, *((0, mask) if x is first else (mask, 0)))
                return replace(found, masks=(*found.masks, mask))
    for scaling in site.scalings(y, alone=True):
        if (found := _scores(scaling.x, site)) and not found.masks:
            return replace(found, factors=(*found.factors, scaling.factor(F32)))
    return None


def _joined(earlier: Tensor, later: Tensor) -> Tensor:
    """Two masks as one. The later may stand for a `where`, which hides a key whatever was added to its score."""
    earlier, later = earlier.astype(F32), later.astype(F32)
    return ops.where(ops.equal(later, -math.inf), later, earlier + later)


def _is_last(axes: Axes, x: Tensor) -> bool:
    return axes_of(axes, x.ndim) == (x.ndim - 1,)


def _guarded(y: Tensor, site: Site) -> tuple[Tensor, str, Tensor | None]:
    """Weights without the `where` that zeroes empty rows; the guard that does the same; and the mask that it tests."""
    match site.producer(y, alone=True):
        case Origin(ops.where, [test, fill, Tensor() as weights]) if uniform_value(as_tensor(fill, y.dtype), site) == 0:
            readers = len(site.readers[weights])
        case _:
            return y, "", None
    match site.producer(test):
        case Origin(ops.not_equal, [a, b]) if a is b is weights and readers == 2 and len(site.readers[test]) == 1:
            return weights, "nan", None  # torch's `where(isnan(weights), 0, weights)`
        case Origin(ops.equal, [peak, lowest]) if readers == 1:
            match site.producer(peak):  # ONNX's `where(max(mask) == -inf, 0, weights)`
                case Origin(ops.reduce_max, [mask, axes, keepdims]) if keepdims and _is_last(axes, mask):
                    if uniform_value(as_tensor(lowest, peak.dtype), site) == -math.inf:
                        return weights, "masked", mask
    return y, "", None


def _packed(rank: int) -> tuple[int, ...]:
    """The order that swaps heads and tokens."""
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 2 else ()


def _operand(x: Tensor, order: tuple[int, ...], site: Site, factors: list[Tensor] | None) -> tuple[Tensor, bool]:
    """A tensor from which `attention` reads a transpose of `x`, and whether it is packed. It adds to `factors`."""
    source, before = untransposed(x)
    if source is not x:
        return _operand(source, tuple(before[axis] for axis in order), site, factors)
    if factors is not None and (scaling := next(site.scalings(x, alone=False), None)):
        factors.append(scaling.factor(F32))
        return _operand(scaling.x, order, site, factors)
    stored = [order[axis] for axis in _packed(x.ndim)]
    moved = [axis for axis in stored if not is_one(x.shape[axis])]
    # A tile of a packed head is read in place, so it must not reach into the next head.
    if stored and moved == sorted(moved) and list(order) != sorted(order) and x.shape[order[-1]] % STRIP == 0:
        return ops.reshape(x, [x.shape[axis] for axis in stored]), True
    return ops.transpose(x, order), False


def rewrite(y: Tensor, site: Site, tile: Sequence[int] = ()) -> Tensor | None:
    """`softmax(q @ k * scale + mask) @ v`, with its factors anywhere, and the transposes of heads around it."""
    # From the result back: a swap of heads and tokens, a cast from float32, the second matmul, a guard, the softmax.
    rank, (by_heads, order) = y.ndim, untransposed(y)
    packed = rank > 2 and order == _packed(rank)
    total = site.before(result := by_heads if packed else y, ops.astype, alone=packed)
    match site.producer(total, alone=total is not y):
        case Origin(ops.matmul, [weights, values, _]) if y.dtype in HALVES and (total is result or total.dtype is F32):
            values = values if total is result else site.before(values, ops.astype)
            weights, guard, tested = _guarded(_uncast(weights, site), site)
        case _:
            return None
    match site.producer(weights, alone=not guard):
        case Origin(ops.softmax, [scores, axes]) if _is_last(axes, weights) and (found := _scores(scores, site)):
            alike = all(x.ndim == rank > 1 and x.dtype is y.dtype for x in (found.query, found.key_t, values))
        case _:
            return None
    fits = alike and all(type(n := x.shape[-1]) is int and n in FEATURES for x in (found.query, values))
    if not fits or (tested and found.masks != (tested,)):
        return None
    masks, reach = [], None  # a mask of zeros is dropped, and the first causal one becomes the `reach`
    for mask in (mask for mask in found.masks if uniform_value(mask, site) != 0):
        if reach is not None or (reach := causal_reach(mask, site, weights.shape)) is None:
            masks.append(mask)
    factors, plain = list(found.factors), tuple(range(rank))
    moved = factors if y.dtype is F16 or site.fast_math else None  # an unscaled sum of bfloat16s may overflow float32
    queries = _operand(found.query, plain, site, moved)
    keys = _operand(found.key_t, (*plain[:-2], rank - 1, rank - 2), site, moved)
    operands, layouts = zip(queries, keys, _operand(values, plain, site, None), strict=True)
    scale = reduce(ops.multiply, factors) if factors else 1.0
    added = reduce(_joined, masks) if masks else None
    tile = tile or [*(STRIP if surely(tokens <= STRIP) else 2 * STRIP for tokens in weights.shape[-2:]), STRIP]
    return ops.attention(*operands, scale, added, reach, guard, (*layouts, packed), tile)
