"""Stores a matmul's packed weights in the order in which a CPU reads them, whatever the number of rows.

A rule could lay them out, but only for its own kernel. In the graph, a lookup of embeddings can read the same panels as
the output layer that shares its table, and so the table is in memory once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from refcomp import ops
from refcomp.graph.folding import unpacks
from refcomp.graph.matching import Site, at_rank, is_scalar, producer, untransposed
from refcomp.graph.rewrites.packed import is_packed
from refcomp.ops.base import Operator, axis_of, is_one
from refcomp.ops.packed import FORMATS
from refcomp.spec.dtypes import BF16, F16, F32, I8, I64, U8, U16, DType
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.tensor import Origin, Tensor
from refcomp.support.pages import page_out

STREAMS = 4
"""Neighbouring panels of codes lie so many places apart, because memory is quicker read in several at once."""


class _Stored(NamedTuple):
    """A constant matrix, with a column for each of the product's. It has codes of so many `bits`, or else numbers."""

    matrix: Tensor
    bits: int

    def read(self, rows: int, lanes: int, columns: Tensor | None = None) -> Tensor:
        """`from_panels` of its panels. Scales are few, and make one stream."""
        if self.bits:
            return ops.from_panels(ops.to_panels(self.matrix, lanes, STREAMS, self.bits), rows, self.bits, columns)
        half = _exact_half(self.matrix)
        panels = ops.to_panels(ops.bitcast(self.matrix.astype(half), U16) if half else self.matrix, lanes * STREAMS)
        values = ops.from_panels(panels, rows, 0, columns)
        return ops.bitcast(values, half).astype(self.matrix.dtype) if half else values


def _exact_half(x: Tensor) -> DType | None:
    """A 16-bit float that holds every element. Scales have no more bits than the weights that they were taken from."""
    root = _root(untransposed(x)[0])
    if x.dtype is not F32 or (values := root.constant and root.constant.array) is None:
        return None
    if root.dtype in (BF16, F16):
        return root.dtype
    with np.errstate(all="ignore"):
        found = next((half for half in (BF16, F16) if (values.astype(half.numpy) == values).all()), None)
    page_out(values)
    return found


def _root(x: Tensor) -> Tensor:
    """The tensor whose values `x` has, in another shape or a wider float."""
    match producer(x):
        case Origin(ops.reshape, [source, _]):
            return _root(source)
        case Origin(ops.astype, [source, *_]) if x.dtype is F32 and source.dtype in (BF16, F16):
            return _root(source)
    return x


def _stored(w: Tensor, depth: int) -> _Stored | None:
    """What a matrix is the values of, if it is a constant or the codes in one. The product has `depth` terms."""
    match producer(w):
        case Origin(ops.unpack, [data, format, _, 0]) if not is_packed(data):
            return _Stored(data, FORMATS[format].bits)
        case _ if is_packed(w):
            return None
    if w.dtype in (I8, U8) and w.shape[0] == depth:
        return _Stored(w if w.dtype is U8 else ops.bitcast(w, U8), 8)
    return _Stored(w, 0)


def _parts(w: Tensor, depth: int) -> Iterator[_Stored | None]:
    """The constants from which a matrix is made column by column, with a None for any other step."""
    match producer(w):
        case _ if found := _stored(w, depth):
            yield found
        case Origin(ops.dequantize_blocks, [*operands, 0, _]) | Origin(Operator(pointwise=True), operands):
            for x in leaves(operands, Tensor):
                yield from _parts(at_rank(x, 2), depth) if _by_columns(x) else ()
        case _:
            yield None


def _by_columns(x: Tensor) -> bool:
    return not (is_scalar(x) or is_one(x.shape[-1]))


def _in_panels(w: Tensor, depth: int, lanes: int) -> Tensor:
    """A matrix from its `_parts` in panels. It gains columns, up to a whole turn of the streams."""
    if not _by_columns(w):
        return w
    call = producer(w := at_rank(w, 2))
    if (found := _stored(w, depth)) is None:
        assert call
        return call.callee(*mapped(call.arguments, Tensor, partial(_in_panels, depth=depth, lanes=lanes)))
    values = found.read(int(w.shape[0]), lanes)
    if not (call and unpacks(w)):
        return ops.bitcast(values, w.dtype) if values.dtype is not w.dtype else values
    return values if call.arguments[1].startswith("uint") else ops.decode(values, call.arguments[1])


def _weights(call: Origin | None, site: Site) -> list[Tensor]:
    """The operands of a product that can go in panels. The first has a row for each term."""
    match call:
        case Origin(ops.matmul, [_, w, _]) if w.ndim == 2 and site.known(w) and is_packed(w):
            found = [w]
        case Origin(ops.matmul_blocks, [_, *operands, _]) if site.known(*operands):
            found = [x for x in operands if x.ndim]
        case _:
            return []
    depth, columns = found[0].shape
    fixed = isinstance(depth, int) and isinstance(columns, int) and depth > 1 and columns > 1
    return found if fixed and all(part for w in found for part in _parts(w, depth)) else []


def _shared(table: Tensor, site: Site) -> _Stored | None:
    """The weights of some product that are the transpose of a table, as the model stores both."""
    for weights in (_weights(call, site) for call in site.calls if call.callee in (ops.matmul, ops.matmul_blocks)):
        for part in filter(None, (part for w in weights for part in _parts(w, int(weights[0].shape[0])))):
            source, order = untransposed(part.matrix)
            if order == (1, 0) and source.shape == table.shape and _root(source) is _root(table):
                return part
    return None


def _looked_up(part: _Stored, indices: Tensor, lanes: int) -> Tensor:
    """Some columns of a matrix as rows, from its panels. An index out of range stays so, past their padding too."""
    (rows, count), each, indices = part.matrix.shape, 8 // (part.bits or 8), indices.astype(I64)
    columns = ops.where(indices < count, ops.where(indices < 0, indices + count, indices), -1)
    values = part.read(int(rows) * each, lanes, columns)
    if each == 1:
        return values
    codes = ops.reshape(values, (*indices.shape, rows, each))
    return ops.reduce_sum(ops.left_shift(codes, np.arange(0, 8, part.bits, dtype=np.uint8)), -1)


def rewrite(y: Tensor, site: Site, lanes: int) -> Tensor | None:
    """A packed matrix is `from_panels(to_panels(w))`, of which the build folds the inner half. A vector has `lanes`."""
    site.by_layout = True
    match call := site.producer(y):
        case Origin(ops.gather, [table, indices, axis]) if table.ndim == 2 and site.known(table):
            part = _shared(table, site) if axis_of(axis, 2) == 0 else None
            return part and _looked_up(part, indices, lanes).astype(y.dtype)
        case Origin(callee, arguments) if weights := _weights(call, site):
            moved = {w: _in_panels(w, int(weights[0].shape[0]), lanes) for w in weights}
            padded = callee(arguments[0], *mapped(arguments[1:], Tensor, lambda w: moved.get(w, w)))
            return ops.take_range(padded, padded.ndim - 1, 0, y.shape[-1])
    return None
