"""Spells attention as two matmuls with no view between them, so that fusion can make it one kernel."""

from __future__ import annotations

from refcomp import ops
from refcomp.graph.matching import Site, is_scalar, untransposed
from refcomp.ops.base import Shape, is_one
from refcomp.spec.expr import Const
from refcomp.spec.tensor import Origin, Tensor


def _rebatched(x: Tensor, batch: Shape) -> Tensor:
    """The same matrices with other batch axes. A transpose of each stays last, for a matmul to read in place."""
    source, order = untransposed(x)
    if order == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
        return ops.moveaxis(_rebatched(source, batch), -2, -1)
    return ops.reshape(x, (*batch, *x.shape[-2:]))


def _same_matrices(x: Tensor, y: Tensor) -> bool:
    return min(x.ndim, y.ndim) > 2 and x.buffer.shape[-2:] == y.buffer.shape[-2:]


def _batched_product(y: Tensor, site: Site) -> tuple[Tensor, Tensor] | None:
    """The factors of `y`, if it is one product for each of their matrices, and neither is a weight."""
    match site.producer(y):
        case Origin(ops.matmul, [a, b, None]) if a.ndim > 2 and a.buffer.shape[:-2] == b.buffer.shape[:-2]:
            return None if site.known(a) or site.known(b) else (a, b)
    return None


def _unmerged(weights: Tensor, site: Site) -> Tensor | None:
    """A softmax with the batch axes that its scores had before they were reshaped."""
    match site.producer(weights, alone=True):
        case Origin(ops.reshape, [x, _]) if _same_matrices(x, weights):
            return _unmerged(x, site) or (x if site.before(x, ops.softmax, alone=True) is not x else None)
        case Origin(ops.softmax, [scores, axis]) if axis in (-1, weights.ndim - 1, (-1,), (weights.ndim - 1,)):
            x = site.before(scores, ops.reshape, alone=True)
            return ops.softmax(x) if x is not scores and _same_matrices(x, scores) else None
    return None


def _unrepeated(x: Tensor, site: Site) -> Tensor | None:
    """Matrices that were repeated along the last batch axis, as grouped heads are: the same work on each just once."""
    source, order = untransposed(x)
    if order == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
        return (once := _unrepeated(source, site)) and ops.transpose(once, order)
    match site.producer(x):
        case Origin(ops.astype, [source, *_]):
            return (once := _unrepeated(source, site)) and once.astype(x.dtype)
        case Origin(ops.multiply, [Tensor() as source, number]) if is_scalar(number) and source.ndim == x.ndim:
            return (once := _unrepeated(source, site)) and once * number
    if (spread := site.before(x, ops.reshape)).ndim != x.ndim + 1:
        return None
    once, (*batch, groups, _, rows, columns) = site.before(spread, ops.expand), spread.buffer.shape
    fits = x.buffer.shape[:-3] == tuple(batch) and _same_matrices(x, spread) and once is not spread
    fits = fits and all(type(n) is int and n > 0 for n in spread.shape[-4:-2])
    if fits and once.buffer.shape == (*batch, groups, Const(1), rows, columns):
        return ops.reshape(once, (*once.shape[:-3], *once.shape[-2:]))
    return None


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`attention` is its definition. And `reshape(q @ k)` is `reshape(q) @ reshape(k)`, if only batch axes change.

    An exporter writes the latter for torch's `bmm`: heads and samples share an axis, except where the mask is added.
    In a decoder's step, the heads that share keys or values become the rows of one product, so those are not copied.
    """
    match site.producer(y):
        case Origin(ops.attention, arguments):
            return ops.attention.define(*arguments)
        case Origin(ops.reshape, [x, _]) if _same_matrices(x, y) and len(site.readers[x]) == 1:
            is_masked = all(reader and getattr(reader.callee, "pointwise", False) for reader in site.readers[y])
            if is_masked and (factors := _batched_product(x, site)):
                return ops.matmul(*(_rebatched(factor, y.shape[:-2]) for factor in factors))
    if not (factors := _batched_product(y, site)):
        return None
    if is_one(y.shape[-2]) and (once := _unrepeated(factors[1], site)):
        *batch, groups, terms, _ = once.shape
        return ops.reshape(
            ops.matmul(ops.reshape(factors[0], (*batch, groups, y.shape[-3] // groups, terms)), once), y.shape
        )
    if weights := _unmerged(factors[0], site):
        return ops.reshape(ops.matmul(weights, _rebatched(factors[1], weights.shape[:-2])), y.shape)
    return None
