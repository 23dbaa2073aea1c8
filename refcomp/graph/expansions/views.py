"""Follows a stack of matrices back through transposes, slices and broadcasts, so that a kernel can read it in place.

The queries of `permute(reshape(x, (b, n, 3, 12, 64)), (2, 0, 3, 1, 4))[0]` are the columns from `64 * head` on of the
matrices `x[b]`. Grouped heads, which an exporter repeats, are the matrices `keys[b, head // group]`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from refcomp import ops
from refcomp.graph.stages import StagePattern
from refcomp.ops.base import Shape, flat_index, is_one, spread, unflatten
from refcomp.spec.access import reads_memory
from refcomp.spec.affine import Simplifier
from refcomp.spec.expr import Const, Expr, Load, Op, Var, variables
from refcomp.spec.node import find
from refcomp.spec.scalar import Dim, Scalar, as_expr, greatest_of, product
from refcomp.spec.tensor import Tensor

PIECE = 8
"""Rows and their parts must start at a multiple of so many elements, to be read in pieces of 16 bytes."""
_ROW, _COLUMN = Var("view row"), Var("view column")


class View(NamedTuple):
    """Element (i, j) of a matrix is `source[*lead, row + i, column + j]`. `corner` has those, in the `batch_axes`."""

    source: Tensor
    corner: tuple[Dim, ...]


def batch_axes(rank: int) -> list[Var]:
    """The variables that stand for a matrix's place in its stack."""
    return [Var(f"view axis {axis}") for axis in range(rank)]


def _before_reshape(indices: Sequence[Expr], after: Shape, before: Shape) -> list[Expr]:
    """Both shapes are cut wherever they hold as many elements so far, which keeps sizes out of the divisions."""
    ends = {str(product(after[:end])): end for end in range(len(after) + 1)}
    cuts = [(at, ends[n]) for at in range(1, len(before)) if (n := str(product(before[:at]))) in ends]
    found: list[Dim] = []
    for (a, b), (c, d) in pairwise([(0, 0), *cuts, (len(before), len(after))]):
        found += unflatten(flat_index(list(map(Scalar, indices[b:d])), after[b:d]), before[a:c])
    return list(map(as_expr, found))


def _copied(x: Tensor, indices: Sequence[Expr]) -> Iterator[tuple[Tensor, Sequence[Expr]]]:
    """An element, and each earlier one of which it is a copy."""
    yield x, indices
    if x.origins and (first := x.origins[0]).callee is ops.reshape:
        yield from _copied(source := first.inputs[0], _before_reshape(indices, x.shape, source.shape))
    elif x.stage and len(x.stage.inputs) == 1 and (pattern := StagePattern(x.stage)).is_copy():
        load = pattern.element(indices)
        if isinstance(load, Load) and not any(map(reads_memory, load.indices)):
            yield from _copied(x.stage.inputs[0], load.indices)


def first_source(x: Tensor) -> Tensor:
    """The earliest tensor from which `x` is copied."""
    return [source for source, _ in _copied(x, batch_axes(x.ndim))][-1]


def _is_affine(index: Expr) -> bool:
    products = (x for x in find(index, Op) if x.name not in ("add", "sub"))
    return all(isinstance(x.args[-1], Const) for x in products)


def _as_view(source: Tensor, indices: Sequence[Expr], rules: Simplifier) -> View | None:
    """The element at `indices` as one of a matrix, if one axis follows the row and those after it the column."""
    indices = [rules.simplify(at) for at in indices]
    axis = next((axis for axis, at in enumerate(indices) if _ROW in variables(at)), None)
    if axis is None and rules.interval(_ROW)[1] > 0:
        return None
    # A single row gets an axis of its own.
    cut, rest = (source.ndim - 1,) * 2 if axis is None else (axis, axis + 1)
    row = Const(0) if axis is None else indices[axis] - _ROW
    column = as_expr(flat_index(list(map(Scalar, indices[rest:])), source.shape[rest:])) - _COLUMN
    corner, width = [rules.simplify(at) for at in (*indices[:cut], row, column)], product(source.shape[rest:])
    aligned = not any(rules.alignment(rules.linear(x)) % PIECE for x in (corner[-1], as_expr(width)))
    fixed = variables(corner).isdisjoint((_ROW, _COLUMN)) and all(map(_is_affine, corner))
    if not (aligned and fixed and source.ndim):
        return None
    shape = *source.shape[:cut], 1 if axis is None else source.shape[axis], width
    return View(ops.reshape(source, shape), tuple(map(Scalar, corner)))


def view_of(x: Tensor, batch: Shape) -> View:
    """The earliest place that holds the matrices of `x`, broadcast to a `batch`, in rows that can be fetched."""
    axes = [*batch_axes(len(batch)), _ROW, _COLUMN]
    extents = (*batch, *x.shape[-2:])
    rules = Simplifier({var: (0, max(greatest_of(n) - 1, 0)) for var, n in zip(axes, extents, strict=True)})
    indices = list(map(as_expr, spread(x.shape, axes)))
    views = (_as_view(*element, rules) for element in reversed(list(_copied(x, indices))[1:]))
    plain = [0 if is_one(n) else Scalar(var) for n, var in zip(x.shape[:-2], axes, strict=False)]
    return next(filter(None, views), View(x, (*plain, 0, 0)))
