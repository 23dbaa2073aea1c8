"""A 3x3 convolution by Winograd's minimal filtering, with matrices from the Toom-Cook construction."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from refcomp.spec import te
from refcomp.spec.data import constant
from refcomp.spec.dtypes import F32
from refcomp.spec.ops.base import Shape, clamped, operator, require
from refcomp.spec.ops.linear import Pads, _Window, matmul
from refcomp.spec.ops.movement import reshape
from refcomp.spec.scalar import Scalar, product
from refcomp.spec.tensor import Tensor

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


def _combined(factors: Iterable[Scalar], terms: Iterable[Scalar]) -> Scalar:
    (factor, term), *rest = zip(factors, terms, strict=True)
    return reduce(lambda total, pair: te.fma(*pair, total), rest, factor * term)


def _patches(x: Tensor, window: _Window, tile: int) -> Tensor:
    """Each tile's inputs in Winograd's domain: (size, size, batch, tiles down, tiles across, channels)."""
    (batch, height, width, channels), ((top, _), (left, _)), steps = x.shape, window.pads, range(tile + 2)
    down, across = (-(-extent // tile) for extent in window.shape)
    matrix = constant(_matrices(tile)[0], F32)

    def column(a: Scalar, n: Scalar, row: Scalar, w: Scalar, c: Scalar) -> Scalar:
        """A factor of zero pads without a branch."""
        rows, w = [row * tile + (i - top) for i in steps], w - left
        inside = (te.all(h >= 0, h < height, w >= 0, w < width).astype(F32) for h in rows)
        terms = (x[n, clamped(h, height), clamped(w, width), c] * next(inside) for h in rows)
        return _combined((matrix[a, i] for i in steps), terms)

    def patch(a: Scalar, b: Scalar, n: Scalar, row: Scalar, t: Scalar, c: Scalar) -> Scalar:
        return _combined((matrix[b, j] for j in steps), (columns[a, n, row, t * tile + j, c] for j in steps))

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


def _pixels(products: Tensor, space: Shape, tile: int) -> Tensor:
    """The image whose tiles, laid out as `_patches` gives them, are `products` in Winograd's domain."""
    size, _, batch, _, _, outputs = products.shape
    matrix, steps = constant(_matrices(tile)[2], F32), range(size)

    def row(i: Scalar, b: Scalar, *at: Scalar) -> Scalar:
        return _combined((matrix[i, a] for a in steps), (products[(a, b, *at)] for a in steps))

    def pixel(n: Scalar, h: Scalar, w: Scalar, o: Scalar) -> Scalar:
        return _combined(
            (matrix[w % tile, b] for b in steps), (rows[h % tile, b, n, h // tile, w // tile, o] for b in steps)
        )

    rows = te.compute((tile, *products.shape[1:]), row, "from_winograd")
    rows.internal = True
    return te.compute((batch, *space, outputs), pixel, "pixels")


@operator
def winograd_conv(x: Tensor, weight: Tensor, pads: Pads = None, tile: int = 4) -> Tensor:
    """`conv` of a float32 image with a 3x3 `weight` over the reals, by F(`tile` x `tile`, 3 x 3). `tile` is 2 or 4."""
    fits = x.ndim == 4 and weight.shape[:-1] == (3, 3, x.shape[-1]) and x.dtype is weight.dtype is F32
    require(fits and tile in POINTS, "winograd_conv.1", f"no tile of {tile} takes the 3x3 weights {weight} over {x}")
    window = _Window(x, (3, 3), None, pads, None)
    require(min(*x.shape[1:3], *window.shape) > 0, "winograd_conv.2", f"{x} or its result has no pixels")
    patches = _patches(x, window, tile)
    *grid, channels = patches.shape
    products = matmul(reshape(patches, ((tile + 2) ** 2, product(grid[2:]), channels)), _taps(weight, tile))
    return _pixels(reshape(products, (*grid, weight.shape[-1])), window.shape, tile)
