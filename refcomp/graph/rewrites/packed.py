"""Moves what picks or transposes packed weights to before their unpacking, where it works on the bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from refcomp import ops
from refcomp.graph.folding import unpacks
from refcomp.graph.matching import Site, at_rank, is_scalar, producer, untransposed
from refcomp.ops.base import Operator, axis_of, is_one
from refcomp.ops.packed import FORMATS
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.scalar import product
from refcomp.spec.tensor import Origin, Tensor, in_order


def is_packed(x: Tensor) -> bool:
    """Whether a tensor is made from codes, which a build never widens."""
    return any(unpacks(y) for call in in_order([x], producer) for y in call.outputs)


def _through(w: Tensor, move: Callable[[Tensor], Tensor], axes: tuple[int | None, int]) -> Tensor | None:
    """The step that made the matrix `w`, on operands that have been moved; or None if that is not elementwise.

    `axes` says what becomes of each axis of `w`, with None for one along which the move does not keep blocks whole.
    """

    def moved(x: Tensor) -> Tensor:
        return ops.reshape(x, ()) if is_scalar(x) else move(at_rank(x, 2))

    match producer(w) if is_packed(w) else None:
        case Origin(ops.dequantize_blocks, [x, scale, zero, axis, size]) if axes[axis] is not None:
            return ops.dequantize_blocks(move(x), move(scale), move(zero) if zero.ndim else zero, axes[axis], size)
        case Origin(Operator(pointwise=True) as step, arguments) if not all(map(is_scalar, leaves(arguments, Tensor))):
            return step(*mapped(arguments, Tensor, moved))
    return None


def _repacked(data: Tensor, format: str, rows: int, columns: int, flip: bool) -> Tensor:
    """The bytes of a row-major matrix, or of its transpose, with the codes of neighbouring rows sharing each."""
    bits = FORMATS[format].bits
    each, shifts = 8 // bits, np.arange(0, 8, bits, dtype=np.uint8)
    if flip and columns % each == 0:
        return ops.transpose(ops.reshape(data, (rows, columns // each)))
    # Plain arithmetic, since a build folds that, and would leave `unpack` to each call.
    codes = ops.reshape(ops.right_shift(ops.expand_dims(data, 1), shifts) & (1 << bits) - 1, [-1])
    codes = ops.reshape(ops.take_range(codes, 0, 0, rows * columns), (rows, columns))
    codes = ops.transpose(codes) if flip else codes
    codes = ops.reshape(ops.pad(codes, [(0, -codes.shape[0] % each), (0, 0)]), (-1, each, codes.shape[1]))
    return ops.reduce_sum(ops.left_shift(codes, shifts[:, None]), 1)


def _by_columns(w: Tensor, flip: bool = False) -> Tensor:
    """A matrix, or its transpose, from bytes of which a row has one for each column: a vector of them is one load."""
    source, _ = untransposed(w)
    match producer(w):
        case Origin(ops.transpose, _) if is_packed(source):
            return _by_columns(source, not flip)
        case Origin(ops.unpack, [data, format, [int(rows), int(columns)] as shape, None]) if rows * columns:
            return ops.unpack(_repacked(data, format, rows, columns, flip), format, shape[:: -1 if flip else 1], 0)
    result = _through(w, partial(_by_columns, flip=flip), (1, 0) if flip else (0, 1))
    return result or (ops.transpose(w) if flip else w)


def slices(codes: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`gather`. If each slice is whole bytes of a stored tensor, only those are unpacked."""
    rest = codes.shape[axis + 1 :]
    match producer(codes):
        case Origin(ops.unpack, [data, format, _, None]) if product(rest) * FORMATS[format].bits % 8 == 0:
            lines = ops.reshape(data, (*codes.shape[: axis + 1], FORMATS[format].bytes_for(rest)))
            *outer, _ = (picked := ops.gather(lines, indices, axis)).shape
            return ops.reshape(ops.unpack(picked, format, (*outer, product(rest)), -1), (*outer, *rest))
    return ops.gather(codes, indices, axis)


def _rows(w: Tensor, indices: Tensor) -> Tensor:
    """Some rows of a table, of which no others are unpacked."""
    if is_one(w.shape[0]):  # it is broadcast
        return ops.reshape(w, w.shape[1:])
    return _through(w, partial(_rows, indices=indices), (None, -1)) or slices(w, indices, 0)


def _needs_repacking(w: Tensor) -> bool:
    calls = in_order([w], producer)
    flat = any(call.callee is ops.unpack and call.outputs[0].ndim == 2 and call.arguments[3] is None for call in calls)
    return flat or any(call.callee is ops.transpose and is_packed(call.inputs[0]) for call in calls)


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`gather(unpack(b))` is `unpack(gather(b))`. And a matmul's weights are packed along its sum, at build time."""
    match site.producer(y):
        case Origin(ops.matmul, [x, w, dtype]) if w.ndim == 2 and site.known(w) and _needs_repacking(w):
            return ops.matmul(x, _by_columns(w), dtype)
        case Origin(ops.gather, [w, indices, axis]) if w.ndim == 2 and axis_of(axis, 2) == 0 and site.known(w):
            is_table = is_packed(w) and not is_one(w.shape[0])
            return _rows(w, indices) if is_table else None
    return None
