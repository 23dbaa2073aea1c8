"""Rules for contractions. Each is rewritten as a matmul, whose operands go through shared memory a tile at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd

from refcomp.jit_cuda.lowering.pipeline import STAGES
from refcomp.jit_cuda.rules.loops import bind_blocks, inline_copies, runs, share_out
from refcomp.jit_cuda.target import WARP, Gpu
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.patterns import Contraction, Stage, contraction, epilogue, most, stage_named, volume
from refcomp.schedule.rules import require
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import DType
from refcomp.spec.errors import ScheduleError
from refcomp.spec.expr import ONE, Expr, Load, substitute, variables
from refcomp.spec.instructions.wmma import PRODUCTS, SIDE, SPELLING
from refcomp.spec.ir import For, written

ENOUGH_BLOCKS = 120
"""About one block for each multiprocessor."""
LEAST_SIDE, LEAST_WORK = 4, 1 << 15
"""Below these, a thread for each output is about as fast, and quicker to build."""


@dataclass(frozen=True)
class Tiling:
    """A block's tile: a grid of `workers` (threads or warps), each with a `part`, that take `depth` terms a step."""

    workers: tuple[int, int]
    part: tuple[int, int]
    depth: int
    stages: int = 3

    @property
    def shape(self) -> tuple[int, int]:
        return self.workers[0] * self.part[0], self.workers[1] * self.part[1]

    def __str__(self) -> str:
        return "{}x{}x{} tiles, {}x{} for each of {}x{}".format(*self.shape, self.depth, *self.part, *self.workers)


WARP_TILINGS = (Tiling((2, 2), (64, 64), 32), Tiling((2, 2), (32, 32), 32), Tiling((2, 2), (16, 16), 64))
THREAD_TILINGS = (
    Tiling((16, 16), (8, 4), 32, 2),
    Tiling((16, 16), (4, 4), 16),
    Tiling((16, 8), (2, 4), 32),
    Tiling((16, 8), (1, 2), 32),
)


def tensor_cores(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each warp sums its part of a tile in wmma fragments, which leave through shared memory a row at a time."""
    found = _matrices(stage)
    operand, total = found.left.dtype, stage.store.buffer.dtype
    require(found.right.dtype is operand and (operand, total) in PRODUCTS, f"no wmma sums {operand} into {total}")
    require(total.is_int or not options.strict, "a tensor core rounds in its own way, which strict forbids")
    tiling = _choose(WARP_TILINGS, found)
    tiling = replace(tiling, depth=tiling.depth * 2 // operand.bytes)
    matmul = _Matmul(sch, found, tiling, ("threadIdx.z", "threadIdx.y"), "shared", tiling.depth)
    block, narrow, wide = matmul.block, SPELLING[operand], SPELLING[total]
    store = sch.cache_write(block, 0, "wmma.accumulator")
    _skew(sch, store, total)
    term, row, column = sch.get_loops(block)[-3:]
    term, k = sch.split(term, [None, SIDE])
    row, column, i, j = _split_both(sch, (row, column), (SIDE, SIDE))
    sch.reorder(term, row, column, i, j, k)
    trans = "_trans" * matmul.transposed
    loads = {}
    for role, fetch in zip(("a", f"b{trans}"), matmul.fetches, strict=True):
        loads[role] = sch.cache_read(block, _result(sch, fetch), f"wmma.matrix_{role[0]}")
        sch.compute_at(loads[role], term, preserve_unit_loops=True)
    matmul.place_fetches()
    *warps, row, column = matmul.drain(store)
    row, _, corner, _ = _split_both(sch, (row, column), (SIDE, SIDE))
    sch.reverse_compute_at(matmul.write, row, preserve_unit_loops=True)
    init = sch.decompose_reduction(block, matmul.step)
    starters = sch.get_loops(init)[-6:-4]
    for role, load in loads.items():
        tiles = _split_both(sch, sch.get_loops(load)[-2:], (SIDE, SIDE))
        _tensorize(sch, load, tiles[2], f"wmma_load_16x16x16_{narrow}_{role}_shared", 2)
    _tensorize(sch, init, sch.get_loops(init)[-2], f"wmma_fill_16x16x16_{wide}", 2)
    _tensorize(sch, block, i, f"wmma_sync_16x16x16_{narrow}{narrow}{wide}{trans}", 3)
    _tensorize(sch, store, corner, f"wmma_store_16x16x16_{wide}_shared", 2)
    share_out(sch, sch.get_loops(matmul.write)[-2:], {"threadIdx.x": WARP}, _width(total, most(found.columns[-1])))
    matmul.bind([starters, warps], {"threadIdx.x": WARP})
    return f"{tiling} warps"


def register_tiles(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each thread sums its part of a tile in registers, in the order written."""
    found = _matrices(stage)
    tiling = _choose(THREAD_TILINGS, found)
    tiling = replace(tiling, depth=tiling.depth * 4 // max(found.left.dtype.bytes, found.right.dtype.bytes, 4))
    matmul = _Matmul(sch, found, tiling, ("threadIdx.y", "threadIdx.x"), "local", 1)
    matmul.place_fetches()
    *threads, row, column = matmul.drain(matmul.write)
    for loop in (*sch.get_loops(matmul.block)[-3:], row):
        sch.unroll(loop)
    if stage.store.buffer.dtype.is_float and not options.strict:
        with suppress(ScheduleError):
            sch.contract(matmul.block)
    *starters, _, _ = sch.get_loops(sch.decompose_reduction(matmul.block, matmul.step))[-4:]
    sch.vectorize(column)
    matmul.bind([starters, threads], {})
    return f"{tiling} threads"


def _matrices(stage: Stage) -> Contraction:
    found = contraction(stage)
    require(found, "not a sum of products")
    assert found is not None
    sides = [volume(loops) for loops in (found.rows, found.columns, stage.reduce)]
    require(min(sides) >= LEAST_SIDE and volume(stage.loops) >= LEAST_WORK, "too small or too thin to tile")
    require(len(_runs(stage.reduce)) == 1, "its sums run over more than one size parameter")
    return found


def _choose(tilings: Sequence[Tiling], found: Contraction) -> Tiling:
    """The largest tiling that keeps the card busy, and whose tiles are not mostly padding."""
    rows, columns = (volume(_runs(loops)[-1]) for loops in (found.rows, found.columns))
    for tiling in tilings:
        height, width = tiling.shape
        if 2 * rows > height and 2 * columns > width and volume(found.stage.spatial) >= ENOUGH_BLOCKS * height * width:
            return tiling
    return tilings[-1]


def _runs(loops: Sequence[For]) -> list[list[For]]:
    moving = [loop for loop in loops if loop.extent != ONE]
    return runs(moving, [loop.extent for loop in moving])


class _Matmul:
    """A contraction as `C[..., i, j] += A[..., i, k] * B[..., k, j]`, with a copy for each operand and the result.

    Its loops are the grid, then a `step` along k, then the workers, then the terms, rows and columns of one worker.
    `i` and `j` are padded to whole tiles, and `k` to a multiple of `padding`.
    """

    def __init__(
        self, sch: Schedule, found: Contraction, tiling: Tiling, axes: tuple[str, str], scope: str, padding: int
    ) -> None:
        stage = found.stage
        self.sch, self.found, self.tiling, self.axes = sch, found, tiling, axes
        self.block = block = sch.get_block(stage.name)
        (*more_rows, rows), (*more_columns, columns) = _runs(found.rows), _runs(found.columns)
        self.runs = [*_runs(found.batch), *more_rows, *more_columns, rows, columns, *_runs(stage.reduce)]
        sch.transform_block_layout(block, self._fused)
        self.transposed = stage.stride(found.right, self.runs[-1][-1]) == 1
        self.sides = [(found.left, -3, -1), (found.right, -2, -1) if self.transposed else (found.right, -1, -2)]
        for load, *last in self.sides:
            sch.reindex_cache_read(block, load.buffer.name, "global", self._order(load, last))
        sch.reindex_cache_write(block, 0, "global", lambda *at: at[:-1])
        sch.pad_einsum(block, [*[1] * (len(self.runs) - 3), *tiling.shape, padding])
        self.fetches, (self.write,) = sch.get_producers(block), sch.get_consumers(block)
        for fetch in self.fetches:
            inline_copies(sch, sch.get(fetch).name)
            sch.set_scope(fetch, 0, "shared")
        while (copy := stage_named(sch.func, sch.get(self.write).name)) and (after := epilogue(sch.func, copy)):
            sch.reverse_compute_inline(sch.get_block(after.name))
        sch.set_scope(block, 0, scope)
        *batch, i, j, k = sch.get_loops(block)
        top, left, i, j = _split_both(sch, (i, j), tiling.shape)
        *self.workers, i, j = _split_both(sch, (i, j), tiling.part)
        self.step, k = sch.split(k, [None, tiling.depth])
        sch.reorder(self.step, *self.workers, k, i, j)
        self.grid = [*batch, top, left]

    def _fused(self, *at: Expr) -> list[Expr]:
        """The block's new axes, given its old ones."""
        place = {axis.value: index for axis, index in zip(self.found.stage.block.axes, at, strict=True)}
        return [reduce(lambda high, x: high * x.extent + place[x.var], run[1:], place[run[0].var]) for run in self.runs]

    def _order(self, load: Load, last: Sequence[int]) -> Callable[..., list[Expr]]:
        """The axes of an operand's copy: the batch axes that move it, and then `last`."""
        moved = [at for at, run in enumerate(self.runs[:-3]) if any(loop.var in variables(load) for loop in run)]
        return lambda *at: [at[axis] for axis in (*moved, *last)]

    def place_fetches(self) -> None:
        """Copy each step's operands into shared tiles, some steps ahead."""
        for fetch, (load, *_) in zip(self.fetches, self.sides, strict=True):
            self.sch.compute_at(fetch, self.step, preserve_unit_loops=True)
            _skew(self.sch, fetch, load.dtype)
        if volume(self.runs[-1]) > 2 * self.tiling.depth:
            self.sch.annotate(self.step, STAGES, self.tiling.stages)

    def drain(self, block: Handle) -> list[Handle]:
        """Move the block that reads the sums to the end of each tile. Returns its workers, rows and columns."""
        self.sch.reverse_compute_at(block, self.grid[-1], preserve_unit_loops=True)
        return _split_both(self.sch, self.sch.get_loops(block)[-2:], self.tiling.part)

    def bind(self, more_workers: Sequence[Sequence[Handle]], lanes: Mapping[str, int]) -> None:
        """Bind the grid and each pair of worker loops. All threads fetch, along the axis that is contiguous."""
        sch, stride = self.sch, self.found.stage.stride
        threads = {**dict(zip(self.axes, self.tiling.workers, strict=True)), **lanes}
        for fetch, (load, slow, fast) in zip(self.fetches, self.sides, strict=True):
            loops, along = _tile_loops(sch, fetch), self.runs[fast][-1]
            if stride(load, along) != 1 and stride(load, self.runs[slow][-1]) == 1:
                loops.reverse()
            sch.reorder(*loops)
            share_out(sch, loops, threads, _width(load.dtype, most(along)) if stride(load, along) == 1 else 1)
        for workers in (self.workers, *more_workers):
            for loop, axis in zip(workers, self.axes, strict=True):
                sch.bind(loop, axis)
        bind_blocks(sch, self.grid)


def _split_both(sch: Schedule, loops: Sequence[Handle], shape: tuple[int, int]) -> list[Handle]:
    """Two loops as the two that pick a tile of this shape, and the two within it."""
    (top, row), (left, column) = (sch.split(loop, [None, n]) for loop, n in zip(loops, shape, strict=True))
    sch.reorder(top, left, row, column)
    return [top, left, row, column]


def _tile_loops(sch: Schedule, copy: Handle) -> list[Handle]:
    """The two innermost loops of a copy: first the one over the rows that it writes, then the one along them."""
    loops, block = sch.get_loops(copy)[-2:], sch.get(copy)
    last = substitute(block.body[0].indices[-1], block.bindings)
    return loops if sch.get(loops[1]).var in variables(last) else loops[::-1]


def _width(dtype: DType, extent: int) -> int:
    return gcd(WIDEST // dtype.bytes, extent)


def _result(sch: Schedule, block: Handle) -> str:
    (buffer,) = written(sch.get(block))
    return buffer.name


def _skew(sch: Schedule, block: Handle, dtype: DType) -> None:
    """Put the rows of a shared tile an odd number of wide accesses apart, so that they start in different banks."""
    sch.storage_align(block, 0, -2, 2 * WIDEST // dtype.bytes, WIDEST // dtype.bytes)


def _tensorize(sch: Schedule, block: Handle, loop: Handle, instruction: str, around: int) -> None:
    """Fragments are registers, so the loops `around` an instruction, which pick them, are unrolled."""
    loops = sch.get_loops(block)
    for outer in loops[: loops.index(loop)][-around:]:
        sch.unroll(outer)
    sch.tensorize(loop, instruction)
