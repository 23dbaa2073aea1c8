"""A 3x3 convolution by Winograd's minimal filtering, with matrices from the Toom-Cook construction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from refcomp.ops import te
from refcomp.ops.base import Shape, clamped, operator, require, store_at
from refcomp.ops.linear import Pads, _Window, matmul
from refcomp.ops.movement import reshape
from refcomp.spec.data import constant
from refcomp.spec.dtypes import F32, I32
from refcomp.spec.ir import Body, For, If, nest
from refcomp.spec.scalar import Local, Scalar, as_dim, as_expr, product, surely
from refcomp.spec.tensor import Tensor, define

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each size of tile, where its polynomials are evaluated, besides infinity. Every matrix entry is then exact, and
these lose a third of what 0, 1, -1, 2, -2 do to rounding."""


def _matrices(tile: int) -> tuple[Any, Any, Any, Any]:
    """The transforms of inputs, weights and outputs, and what each row of the weights' is to be divided by."""
    points = np.array(POINTS[tile], float)
    bases = [np.poly(np.delete(points, at)) for at in range(len(points))]
    inputs = [*(np.append(base[::-1], 0) for base in bases), np.poly(points)[::-1]]
    weights, outputs = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (3, tile))
    return inputs, weights, outputs.T, [*map(np.polyval, bases, points), 1.0]


def _combined(factors: Iterable[Any], terms: Iterable[Scalar]) -> Scalar:
    (factor, term), *rest = zip(factors, terms, strict=True)
    return reduce(lambda total, pair: te.fma(*pair, total), rest, factor * term)


def _transformed(matrix: np.ndarray, row: Scalar, terms: Sequence[Scalar]) -> Scalar:
    """One row of a matrix times a vector. Zero entries are skipped, or an infinity there would reach the result."""
    *others, last = (
        _combined(map(float, entries[entries != 0]), compress(terms, entries)) for entries in np.asarray(matrix)
    )
    return reduce(lambda rest, at: te.select(row == at, others[at], rest), reversed(range(len(others))), last)


def _patches(x: Tensor, window: _Window, tile: int) -> Tensor:
    """Each tile's inputs in Winograd's domain: (size, size, batch, tiles down, tiles across, channels)."""
    (batch, height, width, channels), ((top, _), (left, _)), steps = x.shape, window.pads, range(tile + 2)
    down, across = (as_dim((extent + tile - 1) // tile) for extent in window.shape)
    matrix = _matrices(tile)[0]

    def column(a: Scalar, n: Scalar, row: Scalar, w: Scalar, c: Scalar) -> Scalar:
        rows, w = [row * tile + (i - top) for i in steps], w - left
        inside = (te.all(h >= 0, h < height, w >= 0, w < width) for h in rows)
        pixels = (x[n, clamped(h, height), clamped(w, width), c] for h in rows)
        return _transformed(matrix, a, [te.select(*each, 0) for each in zip(inside, pixels, strict=True)])

    def patch(a: Scalar, b: Scalar, n: Scalar, row: Scalar, t: Scalar, c: Scalar) -> Scalar:
        return _transformed(matrix, b, [columns[a, n, row, t * tile + j, c] for j in steps])

    columns = te.compute((tile + 2, batch, down, across * tile + 2, channels), column, "to_winograd")
    columns.internal = True
    return te.compute((tile + 2, tile + 2, batch, down, across, channels), patch, "patches")


def _taps(weight: Tensor, tile: int) -> Tensor:
    """The weights in Winograd's domain: (size * size, channels, outputs)."""
    _, spread, _, divisors = _matrices(tile)
    matrix, divisors = (constant(np.kron(table, table), F32) for table in (spread, divisors))

    def tap(at: Scalar, c: Scalar, o: Scalar) -> Scalar:
        terms = (weight[k // 3, k % 3, c, o] for k in range(9))
        return _combined((matrix[at, k] for k in range(9)), terms) / divisors[at]

    return te.compute(((tile + 2) ** 2, *weight.shape[2:]), tap, "taps")


class _Direct(NamedTuple):
    """Which pixels of the result take the direct sum, and those sums. The others' are never written, nor read."""

    taken: Tensor
    sums: Tensor


def _direct(x: Tensor, weight: Tensor, window: _Window, limit: float) -> _Direct:
    """The direct sum of each window that holds a value past `limit`. Such windows are rare, so the loops are plain."""
    (batch, height, width, channels), ((top, _), (left, _)), outputs = x.shape, window.pads, weight.shape[-1]
    c = te.reduce_axis((0, channels), "c")
    large = te.compute(x.shape[:-1], lambda *at: te.max((abs(x[(*at, c)]) > limit).astype(I32), c), "large")
    taken, sums = Tensor((batch, *window.shape), I32, "taken"), Tensor((batch, *window.shape, outputs), F32, "direct")

    def each(extents: Shape, body: Callable[..., Body]) -> Body:
        loops = [For(Local("i"), as_expr(extent), ()) for extent in extents]
        return nest(loops, body(*(Scalar(loop.var) for loop in loops)))

    def pixel(n: Scalar, h: Scalar, w: Scalar) -> Body:
        def read(tensor: Tensor, r: Scalar, s: Scalar, *rest: Scalar) -> Scalar:
            row, column = h + r - top, w + s - left
            inside = te.all(row >= 0, row < height, column >= 0, column < width)
            return te.if_then_else(inside, tensor[(n, row, column, *rest)], te.const(0, tensor.dtype))

        def add(r: Scalar, s: Scalar, c: Scalar, o: Scalar) -> Body:
            return store_at(sums, (n, h, w, o), te.fma(read(x, r, s, c), weight[r, s, c, o], sums[n, h, w, o]))

        look = each((3, 3), lambda r, s: store_at(taken, (n, h, w), taken[n, h, w] | read(large, r, s)))
        total = each([outputs], lambda o: store_at(sums, (n, h, w, o), 0)) + each((3, 3, channels, outputs), add)
        return *store_at(taken, (n, h, w), 0), *look, If((taken[n, h, w] > 0).expr, total)

    define([taken, sums], each(taken.shape, pixel))
    return _Direct(taken, sums)


def _pixels(products: Tensor, space: Shape, tile: int, direct: _Direct | None) -> Tensor:
    """The image whose tiles, laid out as `_patches` gives them, are `products` in Winograd's domain."""
    size, _, batch, _, _, outputs = products.shape
    matrix, steps = _matrices(tile)[2], range(size)

    def row(i: Scalar, b: Scalar, *at: Scalar) -> Scalar:
        return _transformed(matrix, i, [products[(a, b, *at)] for a in steps])

    def pixel(n: Scalar, h: Scalar, w: Scalar, o: Scalar) -> Scalar:
        value = _transformed(matrix, w % tile, [rows[h % tile, b, n, h // tile, w // tile, o] for b in steps])
        return te.if_then_else(direct.taken[n, h, w] > 0, direct.sums[n, h, w, o], value) if direct else value

    rows = te.compute((tile, *products.shape[1:]), row, "from_winograd")
    rows.internal = True
    return te.compute((batch, *space, outputs), pixel, "pixels")


@operator
def winograd_conv(x: Tensor, weight: Tensor, pads: Pads = None, tile: int = 4, limit: float = 0) -> Tensor:
    """`conv` of a float32 image with a 3x3 `weight` over the reals, by F(`tile` x `tile`, 3 x 3). `tile` is 2 or 4.

    Its transforms add pixels, which may overflow or cancel infinities. So with a `limit`, a window that holds a larger
    value takes the direct sum.
    """
    fits = x.ndim == 4 and weight.shape[:-1] == (3, 3, x.shape[-1]) and x.dtype is weight.dtype is F32
    require(fits and tile in POINTS, "winograd_conv.1", f"no tile of {tile} takes the 3x3 weights {weight} over {x}")
    window = _Window(x, (3, 3), None, pads, None)
    has_pixels = all(surely(n > 0) for n in x.shape[1:3]) and not any(surely(n == 0) for n in window.shape)
    require(has_pixels, "winograd_conv.2", f"{x} or its result has no pixels")
    patches = _patches(x, window, tile)
    *grid, channels = patches.shape
    products = matmul(reshape(patches, ((tile + 2) ** 2, product(grid[2:]), channels)), _taps(weight, tile))
    direct = _direct(x, weight, window, limit) if limit else None
    return _pixels(reshape(products, (*grid, weight.shape[-1])), window.shape, tile, direct)
