"""Rewrites any contraction as a matmul, with a copy for each operand and the result, for the tile rules to schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce

from refcomp.jit_cuda.rules.loops import inline_copies, runs
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import Contraction, Stage, contraction, epilogue, stage_named, volume
from refcomp.schedule.library.rules import require, result_of
from refcomp.spec.expr import ONE, Expr, Load, substitute, variables
from refcomp.spec.ir import For
from refcomp.support.errors import ScheduleError

LEAST_SIDE, LEAST_WORK = 4, 1 << 15
"""Below these, a thread for each output is about as fast, and quicker to build."""
ROW, COLUMN, TERM = -3, -2, -1
"""The places of the matmul's axes, after those of its batch."""


def matrices(stage: Stage) -> Contraction:
    """A stage as a contraction that is worth tiling."""
    found = require(contraction(stage), "not a sum of products")
    sides = [volume(loops) for loops in (found.rows, found.columns, stage.reduce)]
    require(min(sides) >= LEAST_SIDE and volume(stage.loops) >= LEAST_WORK, "too small or too thin to tile")
    require(len(_runs(stage.reduce)) == 1, "its sums run over more than one size parameter")
    return found


def _runs(loops: Sequence[For]) -> list[list[For]]:
    moving = [loop for loop in loops if loop.extent != ONE]
    return runs(moving, [loop.extent for loop in moving])


class Matmul:
    """A contraction as `C[..., i, j] += A[..., i, k] * B[..., k, j]`. Each of `runs` has the loops of one axis."""

    def __init__(self, sch: Schedule, found: Contraction) -> None:
        self.sch, self.found, self.block = sch, found, sch.get_block(found.stage.name)
        (*more_rows, rows), (*more_columns, columns) = _runs(found.rows), _runs(found.columns)
        self.runs = [*_runs(found.batch), *more_rows, *more_columns, rows, columns, *_runs(found.stage.reduce)]

    def runs_along(self, load: Load, axis: int) -> bool:
        """Whether an operand is contiguous along an axis."""
        return self.found.stage.stride(load, self.runs[axis][-1]) == 1

    def stage(self, orders: Sequence[tuple[int, int]], padding: Sequence[int]) -> tuple[list[Handle], Handle]:
        """Make the copies, which take in the stages before and after, and pad i, j and k to multiples.

        Each of `orders` has the last two axes of an operand's copy. Returns the blocks that copy A and B in, and
        the one that copies out.
        """
        sch, block = self.sch, self.block
        sch.transform_block_layout(block, self._fused)
        for load, order in zip((self.found.left, self.found.right), orders, strict=True):
            sch.reindex_cache_read(block, load.buffer.name, "global", self._order(load, order))
        sch.reindex_cache_write(block, 0, "global", lambda *at: at[:-1])
        sch.pad_einsum(block, [*[1] * (len(self.runs) - 3), *padding])
        fetches, (write,) = sch.get_producers(block), sch.get_consumers(block)
        staged = matrices(require(stage_named(sch.func, sch.get(block).name), "its padded form is not a plain nest"))
        fetches.sort(key=lambda fetch: result_of(sch, fetch) != staged.left.buffer)
        for fetch in fetches:
            inline_copies(sch, sch.get(fetch).name)
        with suppress(ScheduleError):  # a stage that cannot join, as when it reads another result too, stays apart
            while (copy := stage_named(sch.func, sch.get(write).name)) and (after := epilogue(sch.func, copy)):
                sch.reverse_compute_inline(sch.get_block(after.name))
        return fetches, write

    def _fused(self, *at: Expr) -> list[Expr]:
        """The block's new axes, given its old ones."""
        place = {axis.value: index for axis, index in zip(self.found.stage.block.axes, at, strict=True)}
        return [reduce(lambda high, x: high * x.extent + place[x.var], run[1:], place[run[0].var]) for run in self.runs]

    def _order(self, load: Load, last: Sequence[int]) -> Callable[..., list[Expr]]:
        """The axes of an operand's copy: the batch axes that move it, and then `last`."""
        movers = self.found.stage.movers(load)
        moved = [at for at, run in enumerate(self.runs[:-3]) if any(loop.var in movers for loop in run)]
        return lambda *at: [at[axis] for axis in (*moved, *last)]


def split_both(sch: Schedule, loops: Sequence[Handle], shape: tuple[int, int]) -> list[Handle]:
    """Two loops as the two that pick a tile of this shape, and the two within it."""
    (top, row), (left, column) = (sch.split(loop, [None, n]) for loop, n in zip(loops, shape, strict=True))
    sch.reorder(top, left, row, column)
    return [top, left, row, column]


def tile_loops(sch: Schedule, copy: Handle) -> list[Handle]:
    """The two innermost loops of a copy: first the one over the rows that it writes, then the one along them."""
    loops, block = sch.get_loops(copy)[-2:], sch.get(copy)
    last = substitute(block.body[0].indices[-1], block.bindings)
    return loops if sch.get(loops[1]).var in variables(last) else loops[::-1]
