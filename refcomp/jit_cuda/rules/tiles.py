"""Which contractions are worth tiling, and the rule for any of them: an implicit GEMM in each thread's registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads, tile_loops
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Handle, Im2col, Options, Schedule, Stage, is_fixed, most, require, steps, volume
from refcomp.schedule.library.contractions import COLUMN, ROW, TERM, Contraction, as_contraction
from refcomp.schedule.pipelining import STAGES
from refcomp.spec.dtypes import HALVES

ENOUGH_BLOCKS = 120
"""About one block for each multiprocessor."""
LEAST_SIDE, LEAST_WORK = 4, 1 << 15
"""Below these, a thread for each output is about as fast, and quicker to build."""
LARGE_MATRIX, FEW_MATRICES = 1 << 20, 32
SMALL_GROUP, LONG_WINDOW = 8, 64
"""The most outputs of a group that one thread takes, and the fewest terms that make a window worth tiles."""
MOST_TAPS = 256
"""The most terms of a window that a thread sums with no tiles."""
BAND = 8
"""Blocks go down a band of about so many columns of tiles before the next, so that its part of B stays in L2."""
ROUNDS = "a tensor core rounds in its own way, which strict forbids"


@dataclass(frozen=True)
class Tiling:
    """A block's tile: a grid of threads, each with a `part`, that take `depth` terms a step."""

    workers: tuple[int, int]
    part: tuple[int, int]
    depth: int
    stages: int = 3

    @property
    def shape(self) -> tuple[int, int]:
        return self.workers[0] * self.part[0], self.workers[1] * self.part[1]

    def __str__(self) -> str:
        return "{}x{}x{} tiles, {}x{} for each of {}x{}".format(*self.shape, self.depth, *self.part, *self.workers)


THREAD_TILINGS = (
    Tiling((16, 16), (8, 4), 32, 2),
    Tiling((16, 16), (4, 4), 16),
    Tiling((16, 8), (2, 4), 32),
    Tiling((16, 8), (1, 2), 32),
)
NARROW_TILINGS = (Tiling((32, 8), (4, 4), 16), Tiling((32, 4), (4, 4), 16), Tiling((64, 2), (2, 4), 16))
"""For products with few columns, such as a convolution's groups."""


def in_small_groups(found: Contraction) -> bool:
    """Whether it is a convolution in groups, each with so few channels that one thread can take them all."""
    few = volume(found.columns) <= SMALL_GROUP and volume(found.stage.reduce) <= MOST_TAPS
    return found.is_grouped and found.image is not None and few and most(found.stage.reduce[-1]) <= SMALL_GROUP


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
    # A window reads each pixel many times, which only a tile makes cheap, however few channels it is summed into.
    slides = (
        tensor_cores and found.image is not None and (found.is_grouped or not found.batch) and sides[1] >= LONG_WINDOW
    )
    if slides and not found.rows:
        found = replace(found, rows=tuple(loop for loop in stage.spatial if most(loop) == 1)[-1:])
    thick = (min(sides) >= LEAST_SIDE and (rows >= LEAST_SIDE or (streams and found.rows))) or (slides and found.rows)
    require(not in_small_groups(found), "its groups are too small to tile")
    require(thick and volume(stage.loops) >= LEAST_WORK, "too small or too thin to tile")
    require(len(found.terms) == 1, "its sums run over more than one size parameter")
    return found


def register_tiles(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each thread sums its part of a tile in registers, in the order written."""
    found = worth_tiling(steps.by_groups(sch, stage), tensor_cores=False)
    tiling = _choose(found, options)
    tiling = replace(tiling, depth=tiling.depth * 4 // max(found.left.dtype.bytes, found.right.dtype.bytes, 4))
    gemm = _SharedTiles(sch, found, tiling)
    gemm.pipeline_fetches()
    *threads, row, column = steps.tile_2d(sch, gemm.fuse_epilogue()[-2:], tiling.part)
    steps.unroll(sch, [*gemm.tile, row])
    steps.use_fma(sch, gemm.stage)
    init = gemm.start_accumulators()
    sch.vectorize(column)
    gemm.bind([init[:2], threads])
    return f"{tiling} threads"


def _choose(found: Contraction, options: Options) -> Tiling:
    """The largest tiling that keeps the card busy, and whose tiles are not mostly padding."""
    rows, columns, outputs = volume(found.axes[ROW]), volume(found.axes[COLUMN]), volume(found.stage.spatial)
    *larger, least = *(x for x in NARROW_TILINGS if columns <= x.shape[1]), *THREAD_TILINGS
    fit = [*(x for x in larger if 2 * rows > x.shape[0] and 2 * columns > x.shape[1]), least]
    tiling = options.knob("tiling", [next((x for x in fit if outputs >= ENOUGH_BLOCKS * prod(x.shape)), fit[-1]), *fit])
    (down, across), (height, width) = tiling.workers, tiling.part
    workers = min(down, ceil(rows / height)), min(across, ceil(columns / width))  # none is left with only padding
    return replace(tiling, workers=workers, stages=options.knob("stages", [tiling.stages, 2, 3, 4]))


class _SharedTiles(Im2col):
    """The skeleton with a block for each tile, and a grid of threads that each take a part of it."""

    def __init__(self, sch: Schedule, found: Contraction, tiling: Tiling) -> None:
        # B's tile keeps its operand's order, so that fetching it needs no transpose.
        layouts = (ROW, TERM), (COLUMN, TERM) if found.is_contiguous(found.right, TERM) else (TERM, COLUMN)
        super().__init__(sch, found, layouts, [*tiling.shape, 1])  # padded terms would turn a sum of -0.0 into 0.0
        self.tiling = tiling
        self.inline_neighbours()
        for fetch in self.operands:
            sch.set_scope(fetch, 0, "shared")
        sch.set_scope(self.block, 0, "local")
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

    def bind(self, more_workers: Sequence[Sequence[Handle]]) -> None:
        """Bind the grid, and each pair of loops over threads. All threads fetch, along the contiguous axis."""
        sch, found, axes = self.sch, self.found, ("threadIdx.y", "threadIdx.x")
        threads = dict(zip(axes, self.tiling.workers, strict=True))
        for fetch, load, (slow, fast) in zip(self.operands, (found.left, found.right), self.layouts, strict=True):
            loops, is_wide = tile_loops(sch, fetch), found.is_contiguous(load, fast)
            if not is_wide and found.is_contiguous(load, slow):
                loops.reverse()
            sch.reorder(*loops)
            bind_threads(sch, loops, threads, access_width(load.dtype, most(found.axes[fast][-1])) if is_wide else 1)
        for workers in (self.workers, *more_workers):
            for loop, axis in zip(workers, axes, strict=True):
                sch.bind(loop, axis)
        bind_tiles(self)


def bind_tiles(gemm: Im2col) -> None:
    """Give each tile a block, in an order in which those that run together read the same memory."""
    (*batch, top, left), sch, found = gemm.outer, gemm.sch, gemm.found
    grid, across = gemm.outer, sch.get(left)
    if found.is_grouped:  # the groups lie side by side in each pixel
        grid = [*batch[1:], top, batch[0], left]
    elif is_fixed(across) and most(across) > 2 * BAND and most(sch.get(top)) > 1:
        width = next(n for n in (*range(BAND, 2 * BAND), *range(BAND, 0, -1)) if most(across) % n == 0)
        band, left = sch.split(left, [None, width])
        grid = [*batch, band, top, left]
    sch.reorder(*grid)
    bind_blocks(sch, steps.collapse(sch, grid))


def _skew(sch: Schedule, block: Handle) -> None:
    """Avoid bank conflicts: put the rows of a shared tile an odd number of wide accesses apart."""
    width = access_width(steps.result_of(sch, block).dtype)
    sch.storage_align(block, 0, -2, 2 * width, width)
