"""Winograd's minimal filtering for a 3x3 convolution (Lavin and Gray, 2016), with matrices by Toom-Cook.

A tile of outputs is `A' ((G w G') * (B' d B)) A`, where `d` is its patch of inputs and `w` the filter. Summed over the
channels, the elementwise product is one matmul for each place in the patch. `B` and `A` are applied in two passes, down
and then across.

F(2x2, 3x3) needs only sums, and a division by 4 that can wait until the end. So on bytes it is exact, in int16 factors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import compress

import numpy as np

from refcomp.ops import te
from refcomp.ops.base import Shape, clamped, store_at
from refcomp.ops.linear import Pads, matmul
from refcomp.ops.movement import reshape
from refcomp.spec.dtypes import F32, I16, I32
from refcomp.spec.ir import Body, For, If, nest
from refcomp.spec.scalar import Dim, Local, Scalar, as_dim, as_expr, product
from refcomp.spec.tensor import Tensor, constant, define

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each size of tile, where its polynomials are evaluated, besides infinity. Every matrix entry is then exact, and
these lose a third of what 0, 1, -1, 2, -2 do to rounding."""


def _multiply_add(total: Scalar, pair: tuple[Scalar | float, Scalar]) -> Scalar:
    factor, term = pair
    return te.fma(factor, term, total) if total.dtype.is_float else total + term * factor


def _widened(value: Scalar) -> Scalar:
    return value if value.dtype.is_float else value.astype(I16)


def _dot(factors: Iterable[Scalar | float], terms: Iterable[Scalar]) -> Scalar:
    (factor, term), *rest = zip(factors, terms, strict=True)
    return reduce(_multiply_add, rest, factor * term)


def _row_times(matrix: np.ndarray, row: Scalar, terms: Sequence[Scalar]) -> Scalar:
    """One row of a matrix times a vector. Zero entries are skipped, or an infinity there would reach the result."""
    number = float if terms[0].dtype.is_float else int
    *others, last = (_dot(map(number, entries[entries != 0]), compress(terms, entries)) for entries in matrix)
    return reduce(lambda rest, at: te.select(row == at, others[at], rest), reversed(range(len(others))), last)


def _vandermonde(tile: int, terms: int) -> np.ndarray:
    """Evaluates a polynomial of so many terms at the points. Its value at infinity is its leading coefficient."""
    return np.vstack([np.vander(POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])


def _lagrange(tile: int) -> list[np.ndarray]:
    """For each finite point, the polynomial that is 0 at the others, with its leading coefficient first."""
    return [np.poly(np.delete(POINTS[tile], at)) for at in range(tile + 1)]


def _patches(x: Tensor, space: Shape, top: Dim, left: Dim, tile: int) -> Tensor:
    """`B' d B` for each tile: (size, size, batch, tiles down, tiles across, channels)."""
    (batch, height, width, channels), steps = x.shape, range(tile + 2)
    down, across = (as_dim((extent + tile - 1) // tile) for extent in space)
    matrix = np.array([*(np.append(basis[::-1], 0) for basis in _lagrange(tile)), np.poly(POINTS[tile])[::-1]])

    def column(a: Scalar, n: Scalar, row: Scalar, w: Scalar, c: Scalar) -> Scalar:
        rows, w = [row * tile + (i - top) for i in steps], w - left
        inside = (te.all(h >= 0, h < height, w >= 0, w < width) for h in rows)
        pixels = (_widened(x[n, clamped(h, height), clamped(w, width), c]) for h in rows)  # padding needs no branch
        return _row_times(matrix, a, [te.select(*each, 0) for each in zip(inside, pixels, strict=True)])

    def patch(a: Scalar, b: Scalar, n: Scalar, row: Scalar, t: Scalar, c: Scalar) -> Scalar:
        return _row_times(matrix, b, [columns[a, n, row, t * tile + j, c] for j in steps])

    columns = te.compute((tile + 2, batch, down, across * tile + 2, channels), column, "to_winograd")
    return te.compute((tile + 2, tile + 2, batch, down, across, channels), patch, "patches")


def _taps(weight: Tensor, tile: int) -> Tensor:
    """`G w G'`: (size * size, channels, outputs). Every division of the interpolation is here, at build time."""
    tables = _vandermonde(tile, 3), np.array([*map(np.polyval, _lagrange(tile), POINTS[tile]), 1.0])
    entries, quotients = (np.kron(table, table) for table in tables)
    exact = weight.dtype.is_int  # and then the taps are four times as large, which makes them whole
    matrix = constant(4 * entries / quotients[:, None], I16) if exact else constant(entries, F32)
    divisors = constant(quotients, F32)

    def tap(at: Scalar, c: Scalar, o: Scalar) -> Scalar:
        total = _dot((matrix[at, k] for k in range(9)), (_widened(weight[k // 3, k % 3, c, o]) for k in range(9)))
        return total if exact else total / divisors[at]

    return te.compute(((tile + 2) ** 2, *weight.shape[2:]), tap, "taps")


def _direct(x: Tensor, weight: Tensor, shape: Shape, top: Dim, left: Dim, limit: float) -> tuple[Tensor, Tensor]:
    """Which pixels have a value past `limit` in their window, and their direct sums. The other sums are not written.

    Such windows are rare, so the loops are plain.
    """
    (_, height, width, channels), outputs = x.shape, shape[-1]
    c = te.reduce_axis((0, channels), "c")
    large = te.compute(x.shape[:-1], lambda *at: te.max((abs(x[(*at, c)]) > limit).astype(I32), c), "large")
    taken, sums = Tensor(tuple(shape[:-1]), I32, "taken"), Tensor(tuple(shape), F32, "direct")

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
    return taken, sums


def winograd(y: Tensor, x: Tensor, weight: Tensor, pads: Pads, tile: int, limit: float) -> Tensor:
    """The result `y` of `winograd_conv`, by F(`tile` x `tile`, 3 x 3)."""
    (top, _), (left, _) = pads or [(0, 0)] * 2
    patches = _patches(x, y.shape[1:3], top, left, tile)
    *grid, channels = patches.shape
    patches = reshape(patches, ((tile + 2) ** 2, product(grid[2:]), channels))
    products = reshape(matmul(patches, _taps(weight, tile), y.dtype), (*grid, y.shape[-1]))
    matrix, steps = _vandermonde(tile, tile).T, range(tile + 2)

    def row(i: Scalar, b: Scalar, *at: Scalar) -> Scalar:
        return _row_times(matrix, i, [products[(a, b, *at)] for a in steps])

    def pixel(n: Scalar, h: Scalar, w: Scalar, o: Scalar) -> Scalar:
        value = _row_times(matrix, w % tile, [rows[h % tile, b, n, h // tile, w // tile, o] for b in steps])
        if not limit:
            return value if y.dtype.is_float else value >> 2
        taken, sums = _direct(x, weight, y.shape, top, left, limit)
        return te.if_then_else(taken[n, h, w] > 0, sums[n, h, w, o], value)

    rows = te.compute((tile, *products.shape[1:]), row, "from_winograd")
    return te.compute(y.shape, pixel, "pixels")
