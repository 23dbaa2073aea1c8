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
from refcomp.spec.expr import Const, Expr, Load, Op, Var, const, variables
from refcomp.spec.node import find
from refcomp.spec.scalar import Dim, Scalar, as_expr, greatest_of, product, surely
from refcomp.spec.tensor import Handle, Tensor

PIECE = 8
"""Rows and their parts must start at a multiple of so many elements, to be read in pieces of 16 bytes."""
ROW, _COLUMN = Var("view row"), Var("view column")
_Element = tuple[Tensor, Sequence[Expr], Load | None]


class View(NamedTuple):
    """Element (i, j) of a matrix is `source[*lead, row + i, column + j]`. `corner` has those, in the `batch_axes`.

    A row is 0 unless it is `kept`, as the unused places of a cache are. That element's indices also have `ROW`.
    """

    source: Tensor
    corner: tuple[Dim, ...]
    kept: tuple[Tensor, tuple[Dim, ...]] | None = None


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


def _tensor(load: Load) -> Tensor:
    assert isinstance(load.buffer, Handle)
    return load.buffer.tensor


def _flag_indices(kept: Load | None) -> tuple[Expr, ...]:
    return () if kept is None else kept.indices


def _copied(x: Tensor, indices: Sequence[Expr], kept: Load | None = None) -> Iterator[_Element]:
    """An element, and each earlier one of which it is a copy where a flag is `kept`."""
    yield x, indices, kept
    if x.origins and (first := x.origins[0]).callee is ops.reshape:
        yield from _copied(source := first.inputs[0], _before_reshape(indices, x.shape, source.shape), kept)
    elif x.stage and (pattern := StagePattern(x.stage)).nest and not pattern.reduces:
        match value := pattern.element(indices):
            case Op("select", (Load() as flag, Load() as load, fill)) if kept is None and fill == const(0, x.dtype):
                value, kept = load, flag
        if isinstance(value, Load) and not any(map(reads_memory, (*value.indices, *_flag_indices(kept)))):
            yield from _copied(_tensor(value), value.indices, kept)


def first_sources(x: Tensor) -> list[Tensor]:
    """The earliest tensor from which `x` is copied, and any flags that say where."""
    *_, (source, _, kept) = _copied(x, batch_axes(x.ndim))
    return [source] if kept is None else [source, _tensor(kept)]


def _is_affine(index: Expr) -> bool:
    products = (x for x in find(index, Op) if x.name not in ("add", "sub"))
    return all(isinstance(x.args[-1], Const) for x in products)


def _as_view(source: Tensor, indices: Sequence[Expr], kept: Load | None, rules: Simplifier) -> View | None:
    """The element at `indices` as one of a matrix, if one axis follows the row and those after it the column."""
    indices = [rules.simplify(at) for at in indices]
    axis = next((axis for axis, at in enumerate(indices) if ROW in variables(at)), None)
    if axis is None and rules.interval(ROW)[1] > 0:
        return None
    # A single row gets an axis of its own.
    cut, rest = (source.ndim - 1,) * 2 if axis is None else (axis, axis + 1)
    row = Const(0) if axis is None else indices[axis] - ROW
    column = as_expr(flat_index(list(map(Scalar, indices[rest:])), source.shape[rest:])) - _COLUMN
    corner, width = [rules.simplify(at) for at in (*indices[:cut], row, column)], product(source.shape[rest:])
    aligned = not any(rules.alignment(rules.linear(x)) % PIECE for x in (corner[-1], as_expr(width)))
    fixed = variables(corner).isdisjoint((ROW, _COLUMN)) and all(map(_is_affine, corner))
    flag = [rules.simplify(at) for at in _flag_indices(kept)]
    if not (aligned and fixed and source.ndim) or _COLUMN in variables(flag) or not all(map(_is_affine, flag)):
        return None
    shape = *source.shape[:cut], 1 if axis is None else source.shape[axis], width
    flags = None if kept is None else (_tensor(kept), tuple(map(Scalar, flag)))
    return View(ops.reshape(source, shape), tuple(map(Scalar, corner)), flags)


def _storage(x: Tensor) -> Tensor:
    """The tensor of which `x` is a reshape, or else `x`."""
    return _storage(first.inputs[0]) if x.origins and (first := x.origins[0]).callee is ops.reshape else x


def view_of(x: Tensor, batch: Shape) -> View:
    """The earliest place that holds the matrices of `x`, broadcast to a `batch`, in rows that can be fetched."""
    axes = [*batch_axes(len(batch)), ROW, _COLUMN]
    extents = (*batch, *x.shape[-2:])
    rules = Simplifier({var: (0, max(greatest_of(n) - 1, 0)) for var, n in zip(axes, extents, strict=True)})
    indices = list(map(as_expr, spread(x.shape, axes)))
    earlier = (_as_view(*element, rules) for element in list(_copied(x, indices))[1:])
    plain = [0 if is_one(n) else Scalar(var) for n, var in zip(x.shape[:-2], axes, strict=False)]
    views = [View(x, (*plain, 0, 0)), *filter(None, earlier)]
    # Among the shapes of one storage, prefer the one whose matrices end with the last row, as a copy engine needs.
    same = [view for view in reversed(views) if _storage(view.source) is _storage(views[-1].source)]
    return next((view for view in same if surely(view.source.shape[-2] == x.shape[-2])), same[0])
