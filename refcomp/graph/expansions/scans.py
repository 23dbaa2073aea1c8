"""Running totals on a GPU, by reduce-then-scan (Merrill and Grimshaw, 2009). The order follows from the shape alone.

A block scans a tile in shared memory. If a line has several tiles, a first launch gives the total of each, and the scan
of those totals is what each tile starts from.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcomp import ops
from refcomp.graph.expansions.blocks import THREADS, count_up_to, power_of_two
from refcomp.ops import te
from refcomp.ops.base import axis_of, wide
from refcomp.ops.loops import Running
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import I32, INDEX, DType
from refcomp.spec.ir import WARP
from refcomp.spec.scalar import Dim, Scalar, ceil_div, greatest_of, product
from refcomp.spec.tensor import Tensor

CHUNK = 15
"""The most neighbouring terms that a thread adds. Their number is odd, so that a warp's threads use different banks."""
GROUP = 16
"""How many threads' totals one thread scans."""
SHORT = 16
"""A line of up to so many terms gets one thread."""


class _Line:
    """A scan along the middle axis of `x`, as the terms come in it."""

    def __init__(self, x: Tensor, running: Running, exclusive: bool = True, reverse: bool = False) -> None:
        self.x, self.running, self.exclusive, self.reverse = x, running, exclusive, reverse

    def place(self, outer: Scalar, term: Scalar, inner: Scalar) -> tuple[Scalar, ...]:
        return outer, self.x.shape[1] - 1 - term if self.reverse else term, inner

    def step(self, code: Code, state: Sequence[Scalar], term: Scalar, result: Scalar, exclusive: bool) -> None:
        before = code.let(state[0], "before")
        self.running.add(code, state, code.let(wide(term), "term"))
        code.set(result, _narrowed(before if exclusive else state[0], result.dtype))

    def in_order(self) -> Tensor:
        """A thread for each line, which gives the bits of the definition."""
        code, y, (outer, n, inner) = Code(), Tensor(self.x.shape, self.x.dtype, "accumulate"), self.x.shape
        with code.each([outer, inner]) as (row, column):
            state = self.running.variables(code)
            with code.loop(n, "term") as term:
                at = self.place(row, term, column)
                self.step(code, state, self.x[at], y[at], self.exclusive)
        return code.define([y])


def _narrowed(total: Scalar, dtype: DType) -> Scalar:
    """A 16-bit result rounds to float32 first, as the definition's does."""
    return total.astype(wide(te.const(0, dtype)).dtype).astype(dtype)


class _Tiles(_Line):
    """A block has `rows` by `lanes` lines. Each of a line's `threads` takes a `chunk` of the terms in the tile."""

    def __init__(self, x: Tensor, running: Running, exclusive: bool = True, reverse: bool = False) -> None:
        super().__init__(x, running, exclusive, reverse)
        (outer, n, inner), most = x.shape, greatest_of(x.shape[1])
        self.lanes = min(power_of_two(inner), WARP)
        self.threads = min(power_of_two(ceil_div(most, CHUNK)), THREADS // self.lanes)
        self.rows = min(THREADS // (self.lanes * self.threads), greatest_of(outer))
        self.tiles = -(-most // (self.threads * CHUNK))
        self.chunk = -(-most // (self.tiles * self.threads)) | 1
        self.length = self.threads * self.chunk
        tiles = ceil_div(n, self.length) if self.tiles > 1 else 1
        self.grid = ceil_div(outer, self.rows), tiles, ceil_div(inner, self.lanes)

    def scanned(self) -> Tensor:
        if self.tiles == 1:
            return self._launch(self.x.shape, self.x.dtype)
        totals = self._launch((self.x.shape[0], self.grid[1], self.x.shape[2]), self.running.dtype, only_totals=True)
        return self._launch(self.x.shape, self.x.dtype, _Tiles(totals, self.running).scanned())

    def _scan(self, code: Code, state: Sequence[Scalar], count: int, at: Callable[[Scalar], Scalar], own: bool) -> None:
        """One thread scans some elements of shared memory in place. The tile's `own` terms may be inclusive."""
        with code.loop(count, "term") as term:
            self.step(code, state, at(term), at(term), self.exclusive or not own)

    def _launch(
        self, shape: Sequence[Dim], dtype: DType, carries: Tensor | None = None, only_totals: bool = False
    ) -> Tensor:
        code, y, running, (outer, n, inner) = (
            Code(),
            Tensor(tuple(shape), dtype, "accumulate"),
            self.running,
            self.x.shape,
        )
        rows, lanes, width = self.rows, self.lanes, min(self.threads, GROUP)
        with code.each(self.grid) as (top, tile, left):

            def exists(row: Scalar, lane: Scalar) -> Scalar:
                return (top * rows + row < outer) & (left * lanes + lane < inner)

            def in_x(row: Scalar, term: Scalar, lane: Scalar) -> tuple[Scalar, tuple[Scalar, ...]]:
                at = tile * self.length + term
                return exists(row, lane) & (at < n), self.place(top * rows + row, at, left * lanes + lane)

            terms = code.array((rows, self.length, lanes), wide(self.x[0, 0, 0]).dtype, "terms", "shared")
            chunks = code.array((rows, self.threads, lanes), running.dtype, "chunks", "shared")
            groups = code.array((rows, self.threads // width, lanes), running.dtype, "groups", "shared")
            with code.each(terms.shape) as at:
                inside, place = in_x(*at)
                code.set(terms[at], te.if_then_else(inside, wide(self.x[place]), running.starts[0]))
            with code.each(chunks.shape) as (row, thread, lane):
                state = running.variables(code)
                with code.loop(self.chunk, "term") as term:
                    running.add(code, state, terms[row, thread * self.chunk + term, lane])
                code.set(chunks[row, thread, lane], state[0])
            with code.each(groups.shape) as (row, group, lane):
                state = running.variables(code)
                self._scan(code, state, width, lambda i: chunks[row, group * width + i, lane], False)
                code.set(groups[row, group, lane], state[0])
            with code.each([rows, lanes]) as (row, lane), code.when(exists(row, lane)):
                state, line = running.variables(code), (top * rows + row, tile, left * lanes + lane)
                if carries:
                    code.set(state[0], carries[line])
                self._scan(code, state, self.threads // width, lambda i: groups[row, i, lane], False)
                if only_totals:
                    code.set(y[line], state[0])
            if not only_totals:
                with code.each(chunks.shape) as (row, thread, lane):
                    code.set((state := running.variables(code))[0], groups[row, thread // width, lane])
                    running.add(code, state, chunks[row, thread, lane])
                    self._scan(code, state, self.chunk, lambda i: terms[row, thread * self.chunk + i, lane], True)
                with code.each(terms.shape) as at, code.when(in_x(*at)[0]):
                    code.set(y[in_x(*at)[1]], terms[at].astype(dtype))
        return code.define([y])


def accumulate(exact: bool, x: Tensor, axis: int, combine: str, exclusive: bool, reverse: bool) -> Tensor:
    """A product of floats keeps its order: after a 0, the product of some later factors may overflow."""
    axis, running = axis_of(axis, x.ndim), Running(x.dtype, combine, exclusive)
    lines = ops.reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    rounds = x.dtype.is_float and combine not in ("max", "min")
    if greatest_of(x.shape[axis]) <= SHORT or (rounds and (exact or combine == "mul")):
        return _Line(lines, running, exclusive, reverse).in_order()
    return _Tiles(lines, running, exclusive, reverse).scanned()


def true_positions(exact: bool, mask: Tensor, count: Dim) -> Tensor:
    """True element `j` comes after all the places at which the running count is `j` or less."""
    n = mask.shape[-1]
    counts = ops.accumulate(mask.astype("bool").astype(I32 if greatest_of(n) <= I32.highest else INDEX), -1)
    code, positions = Code(), Tensor((*mask.shape[:-1], count), INDEX, "positions")
    with code.each(positions.shape) as (*line, place):
        code.set(positions[(*line, place)], count_up_to(code, lambda i: counts[(*line, i)], n, place))
    return code.define([positions])
