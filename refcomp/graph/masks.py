"""Proves what an attention mask holds, for every size, from the operators that make it."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from refcomp import ops
from refcomp.graph.matching import producer
from refcomp.graph.stages import StagePattern
from refcomp.ops.base import Shape, is_one, spread
from refcomp.spec.access import reads_memory
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BOOL, INDEX, as_dtype
from refcomp.spec.expr import (
    CHOICES,
    COMPARISONS,
    FALSE,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    Var,
    const,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import For
from refcomp.spec.node import Node, derived, find, rewrite
from refcomp.spec.scalar import Dim, as_dim, as_expr, surely
from refcomp.spec.tensor import Data, Handle, Tensor, in_order
from refcomp.support.locks import lazy_import

_QUERY, _KEY = Var("the query"), Var("the key")


def _axes(rank: int) -> list[Var]:
    return [*(Var(f"axis {axis}") for axis in range(rank - 2)), _QUERY, _KEY][:rank]


@derived
def _stored(data: Data) -> Expr | None:
    """A constant in terms of its `_axes`, if it is what exporters fold masks into: a number, a count or a triangle."""
    if (array := data.array) is None or not array.size:
        return None
    dtype, at, first = as_dtype(array.dtype), _axes(array.ndim), array.flat[0]
    long = [axis for axis, n in enumerate(array.shape) if n > 1]
    if (array == first).all():
        return const(first.item(), dtype)
    if dtype is INDEX and len(long) == 1 and (np.diff(array.ravel()) == 1).all():
        return at[long[0]] + int(first)
    if array.ndim < 2:
        return None
    rows, columns = array.shape[-2:]
    for reach in (0, max(columns - rows, 0)):
        if (array == np.where(np.tri(rows, columns, reach, np.bool_), first, last := array.flat[columns - 1])).all():
            return op("select", _QUERY + reach >= _KEY, const(first.item(), dtype), const(last.item(), dtype))
    return None


def _is_matrix(x: Tensor) -> bool:
    return x.ndim > 1 and not any(map(is_one, x.shape[-2:]))


def _elementwise(x: Tensor) -> StagePattern | None:
    """The stage that a formula goes through. It stops at a vector that depends on an input."""
    pattern = StagePattern(x.stage) if x.stage and (_is_matrix(x) or not x.varies) else None
    return pattern if pattern and pattern.nest and not pattern.reduces else None


def premises(mask: Tensor) -> list[Tensor]:
    """The tensors that a mask's formula reads. What is proved of it holds whatever their values."""
    calls = in_order([mask], lambda x: producer(x) if _elementwise(x) else None)
    made = {y for call in calls for y in call.outputs}
    return [x for x in (mask, *(x for call in calls for x in call.inputs)) if x not in made]


def _formula(load: Node) -> Expr | None:
    """An element of a tensor as an expression of its indices, and of the vectors that depend on inputs."""
    if not isinstance(load, Load) or not isinstance(load.buffer, Handle):
        return None
    if (x := load.buffer.tensor).constant and (found := _stored(x.constant)) is not None:
        return substitute(found, dict(zip(_axes(x.ndim), load.indices, strict=True)))
    return rewrite(pattern.element(load.indices), _formula) if (pattern := _elementwise(x)) else None


def _element(x: Tensor, shape: Shape = (), region: Expr = TRUE) -> Expr:
    """The formula of `x`, broadcast to `shape`, with all worked out that is the same throughout a region."""
    with lazy_import():  # islpy is slow to import
        from refcomp.analysis.solver import prove
    extents = shape or x.shape
    axes = _axes(len(extents))
    loops = [For(var, as_expr(extent), ()) for var, extent in zip(axes, extents, strict=True)]

    @cache
    def fold(expr: Expr) -> Expr:
        if not isinstance(expr, Op):
            return expr
        if expr.name in COMPARISONS and expr.args[0].dtype is INDEX and not reads_memory(expr):
            return TRUE if prove(expr, loops, [region]) else FALSE if prove(op("not", expr), loops, [region]) else expr
        args = tuple(map(fold, expr.args))
        known = [arg for arg in args if isinstance(arg, Const)]
        if expr.name in CHOICES and isinstance(args[0], Const):
            return args[1 if args[0].value else 2]
        if len(known) == len(args):
            values = [np.array(arg.value, arg.dtype.numpy) for arg in known]
            return const(apply(expr.name, values, expr.dtype).item(), expr.dtype)
        # One operand may settle the result. A key that -inf hides has no say, whatever else is added to it.
        settles = {"and": False, "or": True} if expr.dtype is BOOL else {"add": -math.inf}
        return next((arg for arg in known if arg.value == settles.get(expr.name)), expr.but(args=args))

    return fold(rewrite(x[spread(x.shape, axes)].expr, _formula))


def uniform_value(x: Tensor, shape: Shape = (), region: Expr = TRUE) -> float | None:
    """The one value that `x`, broadcast to `shape`, provably has in a region of its last two axes; or None."""
    return found.value if isinstance(found := _element(x, shape, region), Const) else None


def lowest(x: Tensor) -> float:
    """The lowest finite number of a mask's type, which exporters write where torch has -inf."""
    return x.dtype.finite_range[0]


def has_lowest(mask: Tensor) -> bool:
    """Whether a mask is made with the `lowest` number."""
    return any(x.value == lowest(mask) for x in find(_element(mask), Const))


def _last_row(mask: Tensor, formula: Expr) -> Tensor:
    """A mask, or just its last row if a formula for it is the same for every query."""
    alike = _is_matrix(mask) and _QUERY not in variables(formula) and surely(mask.shape[-2] > 0)
    return ops.take_range(mask, -2, mask.shape[-2] - 1, 1) if alike else mask


def narrowed(mask: Tensor) -> Tensor:
    """A padding mask as one row, where it was repeated for each query. Any other mask as it is."""
    return _last_row(mask, _element(mask))


class Causal(NamedTuple):
    """A mask in which a query sees no key more than `reach` past its own place. It adds the `rest` to the others."""

    reach: Dim
    rest: Tensor | None


def as_causal(mask: Tensor, shape: Shape, alone: bool) -> Causal | None:
    """A mask as a causal one, whose reach is 0 or the length of a cache. `alone` says that no other mask is added.

    The lowest finite number hides a key only from a query that sees another, so then the mask must say nothing more.
    """
    for reach in (n for n in (0, as_dim(shape[-1] - shape[-2])) if surely(n >= 0)):
        last = _QUERY + as_expr(reach)
        seen, fill = _element(mask, shape, last >= _KEY), uniform_value(mask, shape, last < _KEY)
        if isinstance(seen, Const) and seen.value == 0 and (fill == -math.inf or (alone and fill == lowest(mask))):
            return Causal(reach, None)
        if fill == -math.inf and _is_matrix(mask):
            return Causal(reach, _last_row(mask, seen))  # the last query sees the most
    return None


def with_infinities(mask: Tensor) -> Tensor:
    """A mask that is made with the lowest finite number, with -inf for that in each row which leaves a key alone."""
    if not (_is_matrix(mask) and has_lowest(mask)):
        return mask
    return ops.where(ops.equal(mask, lowest(mask)) & (ops.reduce_max(mask, -1, True) >= 0), -math.inf, mask)
