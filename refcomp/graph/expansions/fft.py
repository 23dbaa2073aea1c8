"""Fourier transforms on a GPU: a block takes a row through all of Stockham's passes in shared memory, in float32."""

from __future__ import annotations

from functools import partial

from refcomp import ops
from refcomp.graph.expansions.blocks import THREADS
from refcomp.graph.stages import StagePattern
from refcomp.ops import te
from refcomp.ops.base import wide
from refcomp.ops.spectra import bluestein, chirp_length, root, transformed
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import F32
from refcomp.spec.expr import Load
from refcomp.spec.node import Node, rewrite
from refcomp.spec.scalar import Dim, Scalar, ceil_div, greatest_of
from refcomp.spec.tensor import Handle, Tensor

LONGEST, MOST_TERMS = 4096, 128
"""The most points that fit in shared memory twice, and the most that a length's prime factors may add up to."""


def _radices(n: int) -> list[int]:
    """The prime factors of a length, with its twos in pairs."""
    radix = next((radix for radix in (4, *range(2, n + 1)) if n % radix == 0), 1)
    return [radix, *_radices(n // radix)] if n > 1 else []


def _element(points: Tensor, x: Tensor, *at: Scalar) -> Scalar:
    """An element of the `points`, without the elementwise stages that make them from the operand `x` or a spectrum."""

    def inline(node: Node) -> Node | None:
        if not (isinstance(node, Load) and isinstance(node.buffer, Handle)):
            return None
        stage = StagePattern(y.op) if (y := node.buffer.tensor) is not x and y.varies else None
        return rewrite(stage.element(node.indices), inline) if stage and stage.nest and not stage.reduces else None

    return Scalar(rewrite(points[at].expr, inline))


def _pass(code: Code, source: Tensor, target: Tensor, radix: int, done: int) -> None:
    """Decimation in time. Point `m * done + k` is frequency `k` of every `n // done`th point from the `m`th on."""
    (rows, _, n), order = source.shape, done * radix
    roots = te.compute((2, order), lambda part, power: root(power, order, part).astype(F32), "roots")
    with code.each([rows, n]) as (row, place):
        first, k = place // order, place % order
        sums = [code.variable(source[row, part, first * done + k % done], "sum") for part in (0, 1)]
        with code.loop(radix - 1, "digit") as digit:
            at, power = (first + n // order * (digit + 1)) * done + k % done, (digit + 1) * k % order
            re, im, cos, sin = map(code.let, (source[row, 0, at], source[row, 1, at], roots[0, power], roots[1, power]))
            code.set(sums[0], te.fma(re, cos, te.fma(-im, sin, sums[0])))
            code.set(sums[1], te.fma(re, sin, te.fma(im, cos, sums[1])))
        for part, total in enumerate(sums):
            code.set(target[row, part, place], total)


def _forward(x: Tensor, points: Tensor, count: Dim) -> Tensor:
    """The first `count` frequencies of (rows, 1 or 2 parts, points). A block takes several short rows."""
    rows, parts, n = points.shape[0], points.shape[1], int(points.shape[2])
    code, y, stacked = Code(), Tensor((rows, 2, count), F32, "fourier"), min(-(-THREADS // n), greatest_of(rows))
    with code.loop(ceil_div(rows, stacked), "rows") as top:
        source, target = (code.array((stacked, 2, n), F32, "points", "shared") for _ in range(2))
        with code.each([stacked, n, 2]) as (row, place, part):
            given = _element(points, x, top * stacked + row, part, place)
            code.set(source[row, part, place], te.if_then_else((top * stacked + row < rows) & (part < parts), given, 0))
        done = 1
        for radix in _radices(n):
            _pass(code, source, target, radix, done)
            source, target, done = target, source, done * radix
        with code.each([stacked, 2, count]) as (row, part, k), code.when(top * stacked + row < rows):
            code.set(y[top * stacked + row, part, k], source[row, part, k])
    return code.define([y])


def fourier(exact: bool, x: Tensor, axis: int, length: Dim, inverse: bool, onesided: bool) -> Tensor | None:
    """The definition works in float64, which most cards are slow at, and takes two launches for each pass."""
    if exact or wide(x).dtype is not F32:
        return None

    def by_chirps(points: Tensor, count: Dim) -> Tensor:
        return ops.take_range(bluestein(points, lambda y: _forward(x, y, y.shape[2])), 2, 0, count)

    if isinstance(length, int) and length <= LONGEST and sum(_radices(length)) <= MOST_TERMS:
        return transformed(partial(_forward, x), F32, x, axis, length, inverse, onesided)
    return transformed(by_chirps, F32, x, axis, length, inverse, onesided) if chirp_length(length) <= LONGEST else None
