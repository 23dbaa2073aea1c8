"""Rules for contractions on any card: an implicit GEMM, whose operands all threads fetch into shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads, tile_loops
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Handle, Im2col, Options, Schedule, Stage, most, require, steps, volume
from refcomp.schedule.library.contractions import COLUMN, ROW, TERM, Contraction, as_contraction
from refcomp.schedule.pipelining import STAGES
from refcomp.spec.dtypes import HALVES
from refcomp.spec.instructions.wmma import PRODUCTS, SIDE, SPELLING
from refcomp.spec.ir import WARP

ENOUGH_BLOCKS = 120
"""About one block for each multiprocessor."""
LEAST_SIDE, LEAST_WORK = 4, 1 << 15
"""Below these, a thread for each output is about as fast, and quicker to build."""
LARGE_MATRIX, FEW_MATRICES = 1 << 20, 32
ROUNDS = "a tensor core rounds in its own way, which strict forbids"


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


def worth_tiling(stage: Stage, tensor_cores: bool = True) -> Contraction:
    """A stage as a contraction that is large enough for tiles, and has one axis of terms."""
    found = require(as_contraction(stage), "not a sum of products")
    rows, *sides = (volume(loops) for loops in (found.rows, found.columns, stage.reduce))
    # A few rows by a large matrix are bound by reading the matrix. A tensor core's pipeline does that at the memory's
    # limit, and has time to spare for a tile that is nearly all padding.
    matrices = volume(found.batch)  # a few, as when a sum is split in parts
    large = matrices <= FEW_MATRICES and matrices * prod(sides) >= LARGE_MATRIX
    streams = tensor_cores and found.right.dtype in HALVES and large
    if streams and not found.rows:
        found = replace(found, rows=tuple(loop for loop in stage.spatial if most(loop) == 1)[-1:])
    thick = min(sides) >= LEAST_SIDE and (rows >= LEAST_SIDE or (streams and found.rows))
    require(thick and volume(stage.loops) >= LEAST_WORK, "too small or too thin to tile")
    require(len(found.terms) == 1, "its sums run over more than one size parameter")
    return found


def tensor_cores(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each warp sums its part of a tile in wmma fragments, which leave through shared memory a row at a time."""
    found = worth_tiling(stage)
    operand, total = found.left.dtype, stage.store.buffer.dtype
    require(found.right.dtype is operand and (operand, total) in PRODUCTS, f"no wmma sums {operand} into {total}")
    require(total.is_int or not options.strict, ROUNDS)
    tiling = _choose(WARP_TILINGS, found, options)
    tiling = replace(tiling, depth=tiling.depth * 2 // operand.bytes)
    # An instruction cannot stop short, so the terms are padded too.
    gemm, fragment = _SharedTiles(sch, found, tiling, "shared", tiling.depth), (SIDE, SIDE)
    store = sch.cache_write(gemm.block, 0, "wmma.accumulator")
    _skew(sch, store)
    term, k = sch.split(gemm.tile[0], [None, SIDE])
    gemm.arrange([term, *steps.tile_2d(sch, gemm.tile[1:], fragment), k], workers=gemm.workers)
    trans, loads = "_trans" * found.is_contiguous(found.right, TERM), {}
    for role, fetch in zip(("a", f"b{trans}"), gemm.operands, strict=True):
        loads[role] = sch.cache_read(gemm.block, steps.result_of(sch, fetch).name, f"wmma.matrix_{role[0]}")
        sch.compute_at(loads[role], term, preserve_unit_loops=True)
    gemm.pipeline_fetches()
    # A fragment's layout is opaque, so the epilogue cannot run on it: each row of fragments is stored first.
    *warps, row, column = steps.tile_2d(sch, gemm.fuse_epilogue(store)[-2:], tiling.part)
    row, *_ = steps.tile_2d(sch, (row, column), fragment)
    sch.reverse_compute_at(gemm.finish, row, preserve_unit_loops=True)
    init, narrow, wide = gemm.start_accumulators(), SPELLING[operand], SPELLING[total]
    for role, load in loads.items():
        tiles = steps.tile_2d(sch, sch.get_loops(load)[-2:], fragment)
        _tensorize(sch, tiles[:3], f"wmma_load_16x16x16_{narrow}_{role}_shared")
    _tensorize(sch, init[-4:-1], f"wmma_fill_16x16x16_{wide}")
    _tensorize(sch, gemm.tile[:4], f"wmma_sync_16x16x16_{narrow}{narrow}{wide}{trans}")
    _tensorize(sch, sch.get_loops(store)[-4:-1], f"wmma_store_16x16x16_{wide}_shared")
    width = access_width(total, most(found.columns[-1]))
    bind_threads(sch, sch.get_loops(gemm.finish)[-2:], {"threadIdx.x": WARP}, width)
    gemm.bind(("threadIdx.z", "threadIdx.y"), [init[:2], warps], {"threadIdx.x": WARP})
    return f"{tiling} warps"


def register_tiles(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each thread sums its part of a tile in registers, in the order written."""
    found = worth_tiling(stage, tensor_cores=False)
    tiling = _choose(THREAD_TILINGS, found, options)
    tiling = replace(tiling, depth=tiling.depth * 4 // max(found.left.dtype.bytes, found.right.dtype.bytes, 4))
    gemm = _SharedTiles(sch, found, tiling, "local", 1)  # padded terms would turn a sum of -0.0 into 0.0
    gemm.pipeline_fetches()
    *threads, row, column = steps.tile_2d(sch, gemm.fuse_epilogue()[-2:], tiling.part)
    steps.unroll(sch, [*gemm.tile, row])
    steps.use_fma(sch, gemm.stage)
    init = gemm.start_accumulators()
    sch.vectorize(column)
    gemm.bind(("threadIdx.y", "threadIdx.x"), [init[:2], threads], {})
    return f"{tiling} threads"


def _choose(tilings: Sequence[Tiling], found: Contraction, options: Options) -> Tiling:
    """The largest tiling that keeps the card busy, and whose tiles are not mostly padding."""
    rows, columns, outputs = volume(found.axes[ROW]), volume(found.axes[COLUMN]), volume(found.stage.spatial)
    fit = [*(x for x in tilings[:-1] if 2 * rows > x.shape[0] and 2 * columns > x.shape[1]), tilings[-1]]
    tiling = options.knob("tiling", [next((x for x in fit if outputs >= ENOUGH_BLOCKS * prod(x.shape)), fit[-1]), *fit])
    (down, across), (height, width) = tiling.workers, tiling.part
    workers = min(down, ceil(rows / height)), min(across, ceil(columns / width))  # none is left with only padding
    return replace(tiling, workers=workers, stages=options.knob("stages", [tiling.stages, 2, 3, 4]))


class _SharedTiles(Im2col):
    """The skeleton with a block for each tile, and a grid of warps or threads that each take a part of it.

    The sums live in `scope`. Rows and columns are padded to whole tiles, and terms to a multiple of `padding`.
    """

    def __init__(self, sch: Schedule, found: Contraction, tiling: Tiling, scope: str, padding: int) -> None:
        # B's tile keeps its operand's order, so that fetching it needs no transpose.
        layouts = (ROW, TERM), (COLUMN, TERM) if found.is_contiguous(found.right, TERM) else (TERM, COLUMN)
        super().__init__(sch, found, layouts, [*tiling.shape, padding])
        self.tiling = tiling
        self.inline_neighbours()
        for fetch in self.operands:
            sch.set_scope(fetch, 0, "shared")
        sch.set_scope(self.block, 0, scope)
        i, j, k = self.split_matmul(tiling.shape[:1], tiling.shape[1:], [tiling.depth])
        (down, i), (across, j) = sch.split(i, [None, tiling.part[0]]), sch.split(j, [None, tiling.part[1]])
        self.arrange([k, i, j], workers=[down, across])

    def pipeline_fetches(self) -> None:
        """Copy each step's operands into shared tiles, some steps ahead (software pipelining)."""
        for fetch in self.operands:
            self.sch.compute_at(fetch, self.steps[0], preserve_unit_loops=True)
            _skew(self.sch, fetch)
        if volume(self.found.axes[TERM]) > 2 * self.tiling.depth:
            self.sch.annotate(self.steps[0], STAGES, self.tiling.stages)

    def bind(self, axes: tuple[str, str], more_workers: Sequence[Sequence[Handle]], lanes: Mapping[str, int]) -> None:
        """Bind the grid, and each pair of worker loops to `axes`. All threads fetch, along the contiguous axis."""
        sch, found = self.sch, self.found
        threads = {**dict(zip(axes, self.tiling.workers, strict=True)), **lanes}
        for fetch, load, (slow, fast) in zip(self.operands, (found.left, found.right), self.layouts, strict=True):
            loops, is_wide = tile_loops(sch, fetch), found.is_contiguous(load, fast)
            if not is_wide and found.is_contiguous(load, slow):
                loops.reverse()
            sch.reorder(*loops)
            bind_threads(sch, loops, threads, access_width(load.dtype, most(found.axes[fast][-1])) if is_wide else 1)
        for workers in (self.workers, *more_workers):
            for loop, axis in zip(workers, axes, strict=True):
                sch.bind(loop, axis)
        bind_blocks(sch, self.outer)


def _skew(sch: Schedule, block: Handle) -> None:
    """Avoid bank conflicts: put the rows of a shared tile an odd number of wide accesses apart."""
    width = access_width(steps.result_of(sch, block).dtype)
    sch.storage_align(block, 0, -2, 2 * width, width)


def _tensorize(sch: Schedule, loops: Sequence[Handle], instruction: str) -> None:
    """Put an instruction at the last of some loops. The others pick fragments, which are registers, so they unroll."""
    steps.unroll(sch, loops[:-1])
    sch.tensorize(loops[-1], instruction)
