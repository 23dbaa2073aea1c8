"""Turns a softmax between two matmuls into the `attention` operator, whose softmax runs along with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from refcomp import ops
from refcomp.analysis import prove
from refcomp.graph.rewrites import Site
from refcomp.ops.base import axes_of, is_one
from refcomp.ops.blocked import STRIP
from refcomp.schedule.library.patterns import as_stage
from refcomp.spec import node
from refcomp.spec.access import reads_memory
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BF16, F16, F32, INDEX
from refcomp.spec.expr import CHOICES, COMPARISONS, TRUE, Const, Expr, Load, Op, Var, const, op, substitute
from refcomp.spec.ir import For
from refcomp.spec.scalar import Dim, as_dim, as_expr, surely
from refcomp.spec.tensor import Handle, Tensor

FEATURES = range(8, 129, 8)
"""The head sizes whose rows are whole pieces of 16 bytes, and whose sums fit in registers."""


@dataclass(frozen=True)
class _Scores:
    """`query @ turned`, times the `factors`, plus the `masks`."""

    query: Tensor
    turned: Tensor
    factors: tuple[Tensor, ...] = ()
    masks: tuple[Tensor, ...] = ()


def _tensor(x: Any, like: Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else ops.constant(x, like.dtype)


def _scaled(y: Tensor, site: Site, alone: bool) -> tuple[Tensor, Tensor] | None:
    """`y` as a tensor times one float32 number."""
    for x, factor, divides in site.scalings(y, alone):
        factor = ops.reshape(_tensor(factor, y), ()).astype(F32)
        return x, 1 / factor if divides else factor
    return None


def _uncast(y: Tensor, site: Site) -> Tensor:
    while (call := site.made_by(y, ops.astype, alone=True)) and {call.x.dtype, y.dtype} <= {F16, BF16, F32}:
        y = call.x
    return y


def _scores(y: Any, site: Site) -> _Scores | None:
    if not isinstance(y, Tensor):
        return None
    y = _uncast(y, site)
    if call := site.made_by(y, ops.matmul, alone=True):
        return _Scores(call.x, call.y)
    if (scaled := _scaled(y, site, True)) and (found := _scores(scaled[0], site)) and not found.masks:
        return replace(found, factors=(*found.factors, scaled[1]))
    call = site.made_by(y, ops.add, alone=True) or site.made_by(y, ops.where, alone=True)
    for x, other, first in ((call.x, call.y, True), (call.y, call.x, False)) if call else ():
        if (found := _scores(x, site)) and x.buffer.shape == y.buffer.shape:
            mask = _tensor(other, y)
            if hasattr(call, "condition"):
                if _everywhere(mask, site) != -math.inf:
                    continue
                mask = ops.where(call.condition, *((0, mask) if first else (mask, 0)))
            return replace(found, masks=(*found.masks, mask))
    return None


def _inlined(load: node.Node) -> Expr | None:
    """An element of a tensor that depends on no input, as an expression of its indices where that is possible."""
    if not isinstance(load, Load) or not isinstance(load.buffer, Handle):
        return None
    x, at = load.buffer.tensor, load.indices
    if x.constant and (array := x.constant.array) is not None and array.size and x.ndim >= 2:
        below, above = array.flat[0], array.flat[array.shape[-1] - 1]
        if (array == np.where(np.tri(*array.shape[-2:], dtype=np.bool_), below, above)).all():
            choice = op("select", at[-1] <= at[-2], const(below.item(), x.dtype), const(above.item(), x.dtype))
            return node.rewrite(choice, _inlined)
    nest = as_stage(x.stage.body[0]) if x.stage and len(x.stage.body) == 1 else None
    own = [loop.var for loop in nest.loops] if nest else []
    if not nest or list(nest.store.indices) != own or any(each.buffer is x.buffer for each in nest.loads):
        return None
    return node.rewrite(substitute(nest.store.value, dict(zip(own, at, strict=True))), _inlined)


def _everywhere(x: Tensor, site: Site, shape: Any = None, region: Any = lambda i, j: TRUE) -> Any:
    """The one value that `x`, broadcast to `shape`, provably has in a region of its last two axes; or None."""
    loops = [For(Var(f"axis {axis}"), as_expr(extent), ()) for axis, extent in enumerate(shape or x.shape)]
    facts = [region(loops[-2].var, loops[-1].var)] if shape else []

    def value(expr: Expr) -> Any:
        if not isinstance(expr, Op):
            return np.array(expr.value, expr.dtype.numpy) if isinstance(expr, Const) else None
        if expr.name in COMPARISONS and expr.args[0].dtype is INDEX and not reads_memory(expr):
            if prove(expr, loops, facts):
                return np.array(True)
            return np.array(False) if prove(op("not", expr), loops, facts) else None
        if expr.name in CHOICES:
            return None if (choice := value(expr.args[0])) is None else value(expr.args[1 if choice else 2])
        args = [value(arg) for arg in expr.args]
        return None if any(arg is None for arg in args) else apply(expr.name, args, expr.dtype)

    place = [0 if is_one(n) else loop.var for n, loop in zip(x.shape, loops[len(loops) - x.ndim :], strict=True)]
    sources = x.origins[-1].inputs if x.origins else [x]  # a mask that this rewrite made is new to the site
    return value(node.rewrite(x[place].expr, _inlined)) if site.known(*sources) else None


def _reach(mask: Tensor, site: Site, shape: tuple[Dim, ...]) -> Dim | None:
    """How far past its own place a query sees, if that is all that a mask says."""
    for reach in (as_expr(each) for each in (0, as_dim(shape[-1] - shape[-2])) if surely(each >= 0)):
        seen = _everywhere(mask, site, shape, lambda i, j, reach=reach: j <= i + reach)
        if seen == 0 and _everywhere(mask, site, shape, lambda i, j, reach=reach: j > i + reach) == -math.inf:
            return as_dim(reach)
    return None


def _joined(earlier: Tensor, later: Tensor) -> Tensor:
    """Two masks as one. The later may stand for a `where`, which hides a key whatever was added to its score."""
    earlier, later = earlier.astype(F32), later.astype(F32)
    return ops.where(ops.equal(later, -math.inf), later, earlier + later)


def _guarded(y: Tensor, site: Site) -> tuple[Tensor, str, Tensor | None]:
    """Weights without the `where` that zeroes empty rows; the guard that does the same; and the mask that it tests."""
    call = site.made_by(y, ops.where, alone=True)
    if call and isinstance(call.y, Tensor) and _everywhere(_tensor(call.x, y), site) == 0:
        unequal, equal = (site.made_by(call.condition, each) for each in (ops.not_equal, ops.equal))
        readers = len(site.readers[call.y])
        if unequal and unequal.x is unequal.y is call.y and readers == 2 and len(site.readers[call.condition]) == 1:
            return call.y, "nan", None
        highest: Any = site.made_by(equal.x, ops.reduce_max) if equal and readers == 1 else None
        by_rows = highest and highest.keepdims and axes_of(highest.axes, highest.x.ndim) == (highest.x.ndim - 1,)
        if by_rows and _everywhere(_tensor(equal.y, equal.x), site) == -math.inf:
            return call.y, "masked", highest.x
    return y, "", None


def _packed(rank: int) -> tuple[int, ...]:
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 2 else ()


def _operand(x: Tensor, order: tuple[int, ...], site: Site, factors: list[Tensor] | None) -> tuple[Tensor, bool]:
    """A tensor from which `attention` reads a transpose of `x`, and whether it is packed. It adds to `factors`."""
    if call := site.made_by(x, ops.transpose):
        before = axes_of(range(x.ndim)[::-1] if call.axes is None else call.axes, x.ndim)
        return _operand(call.x, tuple(before[axis] for axis in order), site, factors)
    if factors is not None and (scaled := _scaled(x, site, False)):
        factors.append(scaled[1])
        return _operand(scaled[0], order, site, factors)
    stored = [order[axis] for axis in _packed(x.ndim)]
    moved = [axis for axis in stored if not is_one(x.shape[axis])]
    if stored and moved == sorted(moved) and list(order) != sorted(order) and x.shape[order[-1]] % STRIP == 0:
        return ops.reshape(x, [x.shape[axis] for axis in stored]), True
    return ops.transpose(x, order), False


def rewrite(y: Tensor, site: Site, tile: Sequence[int] = ()) -> Tensor | None:
    """`softmax(q @ k * scale + mask) @ v`, with its factors anywhere, and the transposes of heads around it."""
    turn = site.made_by(y, ops.transpose)
    packed = bool(turn) and turn.axes is not None and axes_of(turn.axes, y.ndim) == _packed(y.ndim)
    cast = site.made_by(result := turn.x if packed else y, ops.astype, alone=packed)
    last = site.made_by(cast.x if cast else result, ops.matmul, alone=packed or bool(cast))
    if not last or y.dtype not in (F16, BF16) or (cast and cast.x.dtype is not F32):
        return None
    widened = cast and site.made_by(last.y, ops.astype)
    values = widened.x if widened else last.y
    weights, guard, tested = _guarded(_uncast(last.x, site), site)
    softmax = site.made_by(weights, ops.softmax, alone=not guard)
    if not softmax or axes_of(softmax.axes, weights.ndim) != (weights.ndim - 1,):
        return None
    found, rank = _scores(softmax.x, site), y.ndim
    if not found or any(x.ndim != rank or x.dtype is not y.dtype for x in (found.query, found.turned, values)):
        return None
    sizes = [x.shape[-1] for x in (found.query, values)]
    if rank < 2 or not all(type(n) is int and n in FEATURES for n in sizes) or (tested and found.masks != (tested,)):
        return None
    masks, reach = [], None
    for mask in (mask for mask in found.masks if _everywhere(mask, site) != 0):
        if reach is not None or (reach := _reach(mask, site, weights.shape)) is None:
            masks.append(mask)
    factors, plain = list(found.factors), tuple(range(rank))
    moved = factors if y.dtype is F16 or site.fast_math else None  # an unscaled sum of bfloat16s may overflow float32
    queries = _operand(found.query, plain, site, moved)
    keys = _operand(found.turned, (*plain[:-2], rank - 1, rank - 2), site, moved)
    operands, layouts = zip(queries, keys, _operand(values, plain, site, None), strict=True)
    scale = reduce(ops.multiply, factors) if factors else 1.0
    added = reduce(_joined, masks) if masks else None
    tile = tile or [*(STRIP if surely(tokens <= STRIP) else 2 * STRIP for tokens in weights.shape[-2:]), STRIP]
    return ops.attention(*operands, scale, added, reach, guard, (*layouts, packed), tile)
