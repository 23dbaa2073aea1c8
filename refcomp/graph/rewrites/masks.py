"""Proves what an attention mask holds, for every size, from the operators that make it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from refcomp.graph.matching import Site
from refcomp.graph.stages import StagePattern
from refcomp.ops.base import Shape, spread
from refcomp.spec.access import reads_memory
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import CHOICES, COMPARISONS, Const, Expr, Load, Op, Var, const, op
from refcomp.spec.ir import For
from refcomp.spec.node import Node, rewrite
from refcomp.spec.scalar import Dim, as_dim, as_expr, surely
from refcomp.spec.tensor import Handle, Tensor
from refcomp.support.locks import lazy_import


def _formula(load: Node) -> Expr | None:
    """An element of a tensor that depends on no input, as an expression of its indices where that is possible."""
    if not isinstance(load, Load) or not isinstance(load.buffer, Handle):
        return None
    x, at = load.buffer.tensor, load.indices
    if x.constant and (array := x.constant.array) is not None and array.size and x.ndim >= 2:
        below, above = array.flat[0], array.flat[array.shape[-1] - 1]
        if (array == np.where(np.tri(*array.shape[-2:], dtype=np.bool_), below, above)).all():  # a stored triangle
            choice = op("select", at[-1] <= at[-2], const(below.item(), x.dtype), const(above.item(), x.dtype))
            return rewrite(choice, _formula)
    pattern = StagePattern(x.stage) if x.stage else None
    return rewrite(pattern.element(at), _formula) if pattern and pattern.nest and not pattern.reduces else None


def uniform_value(
    x: Tensor, site: Site, shape: Shape = (), region: Callable[[Var, Var], Expr] | None = None
) -> np.ndarray | None:
    """The one value that `x`, broadcast to `shape`, provably has in a region of its last two axes; or None."""
    with lazy_import():  # islpy is slow to import
        from refcomp.analysis.solver import prove
    loops = [For(Var(f"axis {axis}"), as_expr(extent), ()) for axis, extent in enumerate(shape or x.shape)]
    facts = [region(loops[-2].var, loops[-1].var)] if region else []

    def value(expr: Expr) -> np.ndarray | None:
        if not isinstance(expr, Op):
            return np.array(expr.value, expr.dtype.numpy) if isinstance(expr, Const) else None
        if expr.name in COMPARISONS and expr.args[0].dtype is INDEX and not reads_memory(expr):
            if prove(expr, loops, facts):
                return np.array(True)
            return np.array(False) if prove(op("not", expr), loops, facts) else None
        if expr.name in CHOICES:
            return None if (choice := value(expr.args[0])) is None else value(expr.args[1 if choice else 2])
        args = [known for known in map(value, expr.args) if known is not None]
        return apply(expr.name, args, expr.dtype) if len(args) == len(expr.args) else None

    sources = x.origins[-1].inputs if x.origins else [x]  # a mask that the rewrite made is new to the site
    element = x[spread(x.shape, [loop.var for loop in loops])].expr
    return value(rewrite(element, _formula)) if site.known(*sources) else None


def causal_reach(mask: Tensor, site: Site, shape: Shape) -> Dim | None:
    """How far past its own place a query sees, if that is all that a mask says: 0, or the length of a cache."""

    def is_causal(reach: Expr) -> bool:
        seen = uniform_value(mask, site, shape, lambda i, j: j <= i + reach)
        return seen == 0 and uniform_value(mask, site, shape, lambda i, j: j > i + reach) == -math.inf

    return next((n for n in (0, as_dim(shape[-1] - shape[-2])) if surely(n >= 0) and is_causal(as_expr(n))), None)
