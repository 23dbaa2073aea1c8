"""Finds a softmax between two matmuls, however it is spelled, and makes it one `attention` for FlashAttention."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from refcomp import ops
from refcomp.graph.expansions.flash_attention import FEW_STEPS, STRIP
from refcomp.graph.expansions.views import PIECE
from refcomp.graph.masks import as_causal, has_lowest, lowest, narrowed, premises, uniform_value, with_infinities
from refcomp.graph.matching import Operand, Site, as_tensor, untransposed
from refcomp.ops.base import Axes, Shape, axes_of
from refcomp.spec.dtypes import F16, F32, HALVES, DType
from refcomp.spec.scalar import Dim, greatest_of, product
from refcomp.spec.tensor import Origin, Tensor

MOST_FEATURES = 256
"""The widest head whose sums fit in registers."""
SHORT = 2048
"""With no more keys than this, the start and the end of a large tile take too much of its time."""


@dataclass(frozen=True)
class _Scores:
    """`query @ key_t`, times the `factors`, plus the `masks`. The product may have been `rounded` to 16 bits.

    The `fills` are those masks whose finite numbers replace a score, and are not added to it.
    """

    query: Tensor
    key_t: Tensor
    rounded: bool
    factors: tuple[Tensor, ...] = ()
    masks: tuple[Tensor, ...] = ()
    fills: tuple[Tensor, ...] = ()
    unmasked: Tensor | None = None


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
            return _Scores(query, key_t, y.dtype in HALVES)
        case Origin(ops.add | ops.where, [*condition, first, second]):
            for x, other in ((first, second), (second, first)):
                if not (found := _scores(x, site)) or x.buffer.shape != y.buffer.shape:
                    continue
                mask = as_tensor(other, y.dtype)
                if condition and (fill := uniform_value(mask)) not in (-math.inf, lowest(mask)):
                    continue
                if condition:  # `where(seen, x, -inf)` is `x + where(seen, 0, -inf)`
                    mask = ops.where(*condition, *((0, mask) if x is first else (mask, 0)))
                    found = found if fill == -math.inf else replace(found, fills=(*found.fills, mask))
                return replace(found, masks=(*found.masks, mask), unmasked=found.unmasked or as_tensor(x, y.dtype))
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
        case Origin(ops.where, [test, fill, Tensor() as weights]) if uniform_value(as_tensor(fill, y.dtype)) == 0:
            readers = len(site.readers[weights])
        case _:
            return y, "", None
    match site.producer(test):
        case Origin(ops.not_equal, [a, b]) if a is b is weights and readers == 2 and len(site.readers[test]) == 1:
            return weights, "nan", None  # torch's `where(isnan(weights), 0, weights)`
        case Origin(ops.equal, [peak, least]) if readers == 1:
            match site.producer(peak):  # ONNX's `where(max(mask) == -inf, 0, weights)`
                case Origin(ops.reduce_max, [mask, axes, keepdims]) if keepdims and _is_last(axes, mask):
                    if uniform_value(as_tensor(least, peak.dtype)) == -math.inf:
                        return weights, "masked", mask
    return y, "", None


def _packed(rank: int) -> tuple[int, ...]:
    """The order that swaps heads and tokens."""
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 2 else ()


def _unscaled(x: Tensor, site: Site, factors: list[Tensor]) -> Tensor:
    """An operand without the numbers that multiply it, before or after a transpose. It adds those to `factors`."""
    source, order = untransposed(x)
    if source is not x:
        return ops.transpose(_unscaled(source, site, factors), order)
    if scaling := next(site.scalings(x, alone=False), None):
        factors.append(scaling.factor(F32))
        return _unscaled(scaling.x, site, factors)
    return x


def _operands(found: _Scores, site: Site) -> tuple[Tensor, Tensor, Tensor | float]:
    """The queries, the transposed keys and the scale."""
    factors, of_keys = list(found.factors), list[Tensor]()
    query, key_t = found.query, _unscaled(found.key_t, site, of_keys)
    if query.dtype is F16 or site.fast_math:
        query, factors = _unscaled(query, site, factors), [*factors, *of_keys]
    # An unscaled sum of bfloat16s may overflow float32. But the queries can take a small factor of the keys, which are
    # then read in place.
    elif any((value := uniform_value(x)) is None or abs(value) > 1 for x in of_keys):
        key_t = found.key_t
    elif of_keys:
        query = reduce(ops.multiply, of_keys, query.astype(F32)).astype(query.dtype)
    return query, key_t, reduce(ops.multiply, factors) if factors else 1.0


def _masks(found: _Scores, shape: Shape, columns: int) -> tuple[Tensor | None, Dim | None] | None:
    """The one mask that must be read, and the reach of the first causal one. None if the masks have no such form."""
    masks, added, reach = [mask for mask in found.masks if uniform_value(mask) != 0], list[Tensor](), None
    for mask in masks:
        if reach is None and (causal := as_causal(mask, shape, alone=len(masks) == 1)):
            reach, added = causal.reach, [*added, *filter(None, [causal.rest])]
        elif mask in found.fills:
            return None
        else:
            added.append(narrowed(mask))
    if len(masks) == 1 and reach is None and greatest_of(shape[-1]) > FEW_STEPS * columns:
        return with_infinities(added[0]), None  # so that the tiles which it hides are skipped
    return reduce(_joined, added) if added else None, reach


def _padded(x: Tensor) -> Tensor:
    """An operand whose rows are whole pieces."""
    extra = -int(x.shape[-1]) % PIECE
    return ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, extra)]) if extra else x


def _tile(scores: Shape, features: int, processors: int) -> tuple[int, int, int]:
    """The queries, keys and features of a tile, as measured on Hopper."""
    heads, queries, keys = map(greatest_of, (product(scores[:-2]), *scores[-2:]))
    few = queries <= STRIP or heads * queries <= 2 * STRIP * processors
    if features > STRIP:  # the widest heads leave registers and shared memory for fewer keys
        return STRIP if few else 2 * STRIP, STRIP if keys <= STRIP or features > 2 * STRIP else 2 * STRIP, STRIP
    # A narrow head spends as long on exponentials as on products, so the two need many warpgroups to overlap.
    if (keys <= SHORT and queries > STRIP) or keys <= STRIP:
        return STRIP, STRIP, STRIP
    return STRIP if few else 3 * STRIP, 2 * STRIP, STRIP


def _warp_tile(queries: Dim, features: int, room: int) -> tuple[int, ...]:
    """The largest tile for mma.sync whose queries, and two stages of keys and values, fit in `room` bytes.

    A warp that takes 32 queries loads each fragment of keys half as often, but has no registers for a wide head's sums.
    """
    rows, width = next((n for n in (16, 32, 64) if greatest_of(queries) <= n), 128), features + -features % 32
    tiles = [(128, 64, 32, 32)] * (rows == 128 and width <= 128) + [(min(rows, 64), keys, 32, 16) for keys in (64, 32)]
    return next((tile for tile in tiles if (tile[0] + 4 * tile[1]) * 2 * width <= room), tiles[-1])


def rewrite(
    y: Tensor,
    site: Site,
    tile: Sequence[int] = (),
    processors: int = 0,
    warps: int = 0,
    dtypes: Collection[DType] = HALVES,
) -> Tensor | None:
    """`softmax(q @ k * scale + mask) @ v`, with its factors anywhere, and the transposes of heads around it.

    It takes operands of these `dtypes`. For a card with no wgmma, `warps` is the shared memory that a block should use.
    """
    # From the result back: a swap of heads and tokens, a cast from float32, the second matmul, a guard, the softmax.
    rank, (by_heads, order) = y.ndim, untransposed(y)
    packed = rank > 2 and order == _packed(rank)
    total = site.before(result := by_heads if packed else y, ops.astype, alone=packed)
    match site.producer(total, alone=total is not y):
        case Origin(ops.matmul, [weights, values, _]) if total is result or total.dtype is F32:
            values = site.before(values, ops.astype) if total.dtype is F32 else values
            weights, guard, tested = _guarded(_uncast(weights, site), site)
        case _:
            return None
    match site.producer(weights, alone=not guard):
        case Origin(ops.softmax, [scores, axes]) if _is_last(axes, weights) and (found := _scores(scores, site)):
            alike = all(x.ndim == rank > 1 and x.dtype is values.dtype for x in (found.query, found.key_t, values))
        case _:
            return None
    # A result may stay in float32 only by a mask's promotion, after the scores were rounded to 16 bits.
    alike = alike and values.dtype in dtypes and (y.dtype is values.dtype or (y.dtype is F32 and found.rounded))
    sizes = [n for x in (found.query, values) if alike and type(n := x.shape[-1]) is int and 0 < n <= MOST_FEATURES]
    if len(sizes) < 2 or (tested and found.masks != (tested,)):
        return None
    if not tile:
        widest = max(sizes)
        tile = _warp_tile(weights.shape[-2], widest, warps) if warps else _tile(weights.shape, widest, processors)
    if not (masks := _masks(found, weights.shape, tile[1])):
        return None
    site.premises |= {mask: premises(mask) for mask in found.masks}
    if found.unmasked and (finite := [mask for mask in found.masks if has_lowest(mask)]):
        # The lowest finite number hides a key unless a score is nearly as large. The graph rounds such a score by 8 or
        # more, which changes its weight thousands of times over.
        site.domain = ops.reduce_max(ops.absolute(found.unmasked.astype(F32))) < -lowest(finite[0]) / 4
    query, key_t, scale = _operands(found, site)
    operands = map(_padded, (query, ops.moveaxis(key_t, -1, -2), values))
    attended = ops.attention(*operands, scale, *masks, guard, (False, False, False, packed), tile, processors)
    return ops.take_range(attended, -1, 0, sizes[1]).astype(y.dtype)
