"""Rules for contractions on any card. All threads fetch the operands into shared memory, a tile at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import gcd, prod

from refcomp.jit_cuda.codegen.vectors import WIDEST
from refcomp.jit_cuda.rules.loops import bind_blocks, share_out
from refcomp.jit_cuda.rules.matmul import COLUMN, ROW, TERM, Matmul, matrices, split_both, tile_loops
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import Stage, most, volume
from refcomp.schedule.library.rules import require, result_of
from refcomp.schedule.pipelining import STAGES
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import DType
from refcomp.spec.instructions.wmma import PRODUCTS, SIDE, SPELLING
from refcomp.spec.ir import WARP
from refcomp.support.errors import ScheduleError

ENOUGH_BLOCKS = 120
"""About one block for each multiprocessor."""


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
    found = matrices(stage)
    operand, total = found.left.dtype, stage.store.buffer.dtype
    require(found.right.dtype is operand and (operand, total) in PRODUCTS, f"no wmma sums {operand} into {total}")
    require(total.is_int or not options.strict, "a tensor core rounds in its own way, which strict forbids")
    tiling = _choose(WARP_TILINGS, plain := Matmul(sch, found), options)
    tiling = replace(tiling, depth=tiling.depth * 2 // operand.bytes)
    matmul = _Tiled(plain, tiling, ("threadIdx.z", "threadIdx.y"), "shared", tiling.depth)
    block, narrow, wide = matmul.block, SPELLING[operand], SPELLING[total]
    store = sch.cache_write(block, 0, "wmma.accumulator")
    _skew(sch, store, total)
    term, row, column = sch.get_loops(block)[-3:]
    term, k = sch.split(term, [None, SIDE])
    row, column, i, j = split_both(sch, (row, column), (SIDE, SIDE))
    sch.reorder(term, row, column, i, j, k)
    trans = "_trans" * matmul.transposed
    loads = {}
    for role, fetch in zip(("a", f"b{trans}"), matmul.fetches, strict=True):
        loads[role] = sch.cache_read(block, result_of(sch, fetch).name, f"wmma.matrix_{role[0]}")
        sch.compute_at(loads[role], term, preserve_unit_loops=True)
    matmul.place_fetches()
    *warps, row, column = matmul.drain(store)
    row, _, corner, _ = split_both(sch, (row, column), (SIDE, SIDE))
    sch.reverse_compute_at(matmul.write, row, preserve_unit_loops=True)
    init = sch.decompose_reduction(block, matmul.step)
    starters = sch.get_loops(init)[-6:-4]
    for role, load in loads.items():
        tiles = split_both(sch, sch.get_loops(load)[-2:], (SIDE, SIDE))
        _tensorize(sch, load, tiles[2], f"wmma_load_16x16x16_{narrow}_{role}_shared", 2)
    _tensorize(sch, init, sch.get_loops(init)[-2], f"wmma_fill_16x16x16_{wide}", 2)
    _tensorize(sch, block, i, f"wmma_sync_16x16x16_{narrow}{narrow}{wide}{trans}", 3)
    _tensorize(sch, store, corner, f"wmma_store_16x16x16_{wide}_shared", 2)
    share_out(sch, sch.get_loops(matmul.write)[-2:], {"threadIdx.x": WARP}, _width(total, most(found.columns[-1])))
    matmul.bind([starters, warps], {"threadIdx.x": WARP})
    return f"{tiling} warps"


def register_tiles(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each thread sums its part of a tile in registers, in the order written."""
    found = matrices(stage)
    tiling = _choose(THREAD_TILINGS, plain := Matmul(sch, found), options)
    tiling = replace(tiling, depth=tiling.depth * 4 // max(found.left.dtype.bytes, found.right.dtype.bytes, 4))
    matmul = _Tiled(plain, tiling, ("threadIdx.y", "threadIdx.x"), "local", 1)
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


def _choose(tilings: Sequence[Tiling], matmul: Matmul, options: Options) -> Tiling:
    """The largest tiling that keeps the card busy, and whose tiles are not mostly padding."""
    rows, columns, outputs = volume(matmul.runs[ROW]), volume(matmul.runs[COLUMN]), volume(matmul.found.stage.spatial)
    fit = [*(x for x in tilings[:-1] if 2 * rows > x.shape[0] and 2 * columns > x.shape[1]), tilings[-1]]
    tiling = options.knob("tiling", [next((x for x in fit if outputs >= ENOUGH_BLOCKS * prod(x.shape)), fit[-1]), *fit])
    workers = min(tiling.workers[0], -(-rows // tiling.part[0])), min(tiling.workers[1], -(-columns // tiling.part[1]))
    return replace(tiling, workers=workers, stages=options.knob("stages", [tiling.stages, 2, 3, 4]))


class _Tiled:
    """A matmul whose loops are the grid, a `step` along k, the workers, and then one worker's terms, rows and columns.

    `i` and `j` are padded to whole tiles, and `k` to a multiple of `padding`.
    """

    def __init__(self, matmul: Matmul, tiling: Tiling, axes: tuple[str, str], scope: str, padding: int) -> None:
        sch, found, block = matmul.sch, matmul.found, matmul.block
        self.sch, self.found, self.block = sch, found, block
        self.runs, self.tiling, self.axes = matmul.runs, tiling, axes
        self.transposed = matmul.runs_along(found.right, TERM)
        orders = (ROW, TERM), (COLUMN, TERM) if self.transposed else (TERM, COLUMN)
        self.sides = [(load, *order) for load, order in zip((found.left, found.right), orders, strict=True)]
        self.fetches, self.write = matmul.stage(orders, [*tiling.shape, padding])
        for fetch in self.fetches:
            sch.set_scope(fetch, 0, "shared")
        sch.set_scope(block, 0, scope)
        *batch, i, j, k = sch.get_loops(block)
        top, left, i, j = split_both(sch, (i, j), tiling.shape)
        *self.workers, i, j = split_both(sch, (i, j), tiling.part)
        self.step, k = sch.split(k, [None, tiling.depth])
        sch.reorder(self.step, *self.workers, k, i, j)
        self.grid = [*batch, top, left]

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
        return split_both(self.sch, self.sch.get_loops(block)[-2:], self.tiling.part)

    def bind(self, more_workers: Sequence[Sequence[Handle]], lanes: Mapping[str, int]) -> None:
        """Bind the grid and each pair of worker loops. All threads fetch, along the axis that is contiguous."""
        sch, stride = self.sch, self.found.stage.stride
        threads = {**dict(zip(self.axes, self.tiling.workers, strict=True)), **lanes}
        for fetch, (load, slow, fast) in zip(self.fetches, self.sides, strict=True):
            loops, along = tile_loops(sch, fetch), self.runs[fast][-1]
            if stride(load, along) != 1 and stride(load, self.runs[slow][-1]) == 1:
                loops.reverse()
            sch.reorder(*loops)
            share_out(sch, loops, threads, _width(load.dtype, most(along)) if stride(load, along) == 1 else 1)
        for workers in (self.workers, *more_workers):
            for loop, axis in zip(workers, self.axes, strict=True):
                sch.bind(loop, axis)
        bind_blocks(sch, self.grid)


def _width(dtype: DType, extent: int) -> int:
    return gcd(WIDEST // dtype.bytes, extent)


def _skew(sch: Schedule, block: Handle, dtype: DType) -> None:
    """Put the rows of a shared tile an odd number of wide accesses apart, so that they start in different banks."""
    sch.storage_align(block, 0, -2, 2 * WIDEST // dtype.bytes, WIDEST // dtype.bytes)


def _tensorize(sch: Schedule, block: Handle, loop: Handle, instruction: str, around: int) -> None:
    """Fragments are registers, so the loops `around` an instruction, which pick them, are unrolled."""
    loops = sch.get_loops(block)
    for outer in loops[: loops.index(loop)][-around:]:
        sch.unroll(outer)
    sch.tensorize(loop, instruction)
