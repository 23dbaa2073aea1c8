"""Hopper's rule for contractions: a warp-specialised, persistent GEMM.

A producer warpgroup fills a ring of swizzled tiles in shared memory, and consumer warpgroups multiply them with wgmma.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, gcd

from refcomp.jit_cuda.lowering.versioning import VERSIONED
from refcomp.jit_cuda.rules.convolutions import suits_warps, with_wide_pixels
from refcomp.jit_cuda.rules.gemm import bind_fragment, fetch_tiles, split_sums, sum_parts, tile_axes
from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads, tile_loops
from refcomp.jit_cuda.rules.tiles import ROUNDS, worth_tiling
from refcomp.jit_cuda.target import MAX_EXTENTS, Gpu
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule.library import Handle, Im2col, Options, Schedule, Stage, most, require, steps, volume
from refcomp.schedule.library.contractions import COLUMN, ROW, TERM, Contraction
from refcomp.schedule.library.patterns import is_fixed
from refcomp.schedule.pipelining import MAX_STAGES
from refcomp.spec.dtypes import F32, I32
from refcomp.spec.instructions import INSTRUCTIONS
from refcomp.spec.instructions.mma import DEPTH_BYTES, HEIGHT, SPELLING, WIDTHS, wgmma_name
from refcomp.spec.instructions.tma import ROW_BYTES, ROWS
from refcomp.spec.ir import WARPGROUP
from refcomp.support.errors import ScheduleError

ENOUGH_STAGES = 4
RESERVED_BYTES = 1024
"""The shared memory that is left for mbarriers and alignment."""
LOAD_BYTES, TILE_CYCLES, LAUNCH_CYCLES = 48, 1500, 4000
"""For choosing a tiling: what a multiprocessor fetches in a cycle, and the fixed cost of a tile and of a launch."""
_SHAPES = [(groups, width) for groups in (2, 3, 1) for width in WIDTHS[::-1] if groups * width <= 576]
"""The warpgroups and widths whose sums fit in the registers."""


@dataclass(frozen=True)
class Tiling:
    """A block's tile: `groups` warpgroups, each with 64 rows of `width` columns. `parts` blocks share each sum."""

    groups: int
    width: int
    parts: int

    @property
    def shape(self) -> tuple[int, int]:
        return HEIGHT * self.groups, self.width

    def __str__(self) -> str:
        return "{}x{} tiles".format(*self.shape) + f", each sum in {self.parts} parts" * (self.parts > 1)

    def grid(self, found: Contraction, gpu: Gpu) -> tuple[int, int, bool]:
        """The rows of tiles, the waves of blocks that all tiles take, and whether each block can stay for every wave.

        For that the waves must divide the tiles. Empty rows of tiles can see to it, in the last wave's idle blocks.
        """
        (height, width), (rows, columns, _) = self.shape, map(volume, found.axes[ROW:])
        tall, across = ceil(rows / height), volume(found.stage.spatial) // (rows * columns) * ceil(columns / width)
        waves = ceil(tall * across * self.parts / gpu.processors)
        unit = waves // gcd(waves, across * self.parts)
        padded = ceil(tall / unit) * unit
        stays = is_fixed(*found.stage.spatial) and padded * across * self.parts <= waves * gpu.processors
        return padded if stays else tall, waves, stays

    def cycles(self, found: Contraction, gpu: Gpu) -> float:
        """A guess at the time: waves of tiles, whose steps are each bound by the tensor cores or by the fetches."""
        (height, width), (_, waves, stays) = self.shape, self.grid(found, gpu)
        step = max(height * width / 32, (height + width) * ROW_BYTES / LOAD_BYTES)
        sums = ceil(volume(found.axes[TERM]) * found.left.dtype.bytes / self.parts / ROW_BYTES) * step
        partial_sums = volume(found.stage.spatial) * self.parts
        combine = LAUNCH_CYCLES + 8 * partial_sums / gpu.processors / 16 if self.parts > 1 else 0
        wave = sums + height * width / 16 + TILE_CYCLES / 2
        return waves * wave + (0 if stays else (waves - 1) * TILE_CYCLES) + combine


def for_wgmma(stage: Stage, gpu: Gpu, options: Options) -> Contraction:
    """A stage as a contraction that wgmma may compute."""
    require("sm_90a" in gpu.features, "the card has no wgmma")
    found = worth_tiling(stage)
    operand, total = found.left.dtype, stage.store.buffer.dtype
    known = operand in SPELLING and found.right.dtype is operand and total is (F32 if operand.is_float else I32)
    require(known, f"no wgmma sums {operand} into {total}")
    require(operand is not F32 or gpu.tf32, "float32 keeps all its bits, unless the target has -tf32")
    require(total.is_int or not options.strict, ROUNDS)
    return found


def warpgroups(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each warpgroup sums 64 rows in its registers, applies the elementwise stages there, and stores through shared."""
    # float32 must have been rounded to tf32 beforehand, and a grouped convolution's is not.
    is_float32 = any(load.dtype is F32 for load in stage.loads[:1])
    found = for_wgmma(stage if is_float32 else steps.by_groups(sch, stage), gpu, options)
    require(is_float32 or not suits_warps(found), "its groups or its pixels are too narrow for wgmma's tiles")
    found = with_wide_pixels(sch, found, WIDEST)
    parts = sum_parts(found, ROW_BYTES // found.left.dtype.bytes)
    tilings = [Tiling(*shape, n) for shape in _SHAPES for n in parts]
    tiling = options.knob("tiling", sorted(tilings, key=lambda each: each.cycles(found, gpu)))
    tall = tiling.grid(found, gpu)[0] if is_fixed(*found.axes[ROW]) else 1
    found = split_sums(sch, found, tiling.parts, gpu, options)
    return f"{tiling}, {_schedule(sch, found, tiling, tall, gpu, options)}"


def _schedule(sch: Schedule, found: Contraction, tiling: Tiling, tall: int, gpu: Gpu, options: Options) -> str:
    dtype, layouts = found.left.dtype, (tile_axes(found, found.left, ROW), tile_axes(found, found.right, COLUMN))
    gemm = Im2col(sch, found, layouts, [tall * tiling.shape[0], tiling.width, ROW_BYTES // dtype.bytes])
    gemm.inline_neighbours()
    fetches = [fetch_tiles(gemm, copy, options)[0] for copy in gemm.operands]
    for fetch in fetches:
        sch.swizzle(fetch, 0)
    sch.set_scope(gemm.block, 0, "wgmma")
    out = sch.reindex_cache_write(gemm.finish, 0, "shared", lambda *at: at)
    sch.swizzle(gemm.finish, 0)
    depths = ROW_BYTES // DEPTH_BYTES, DEPTH_BYTES // dtype.bytes  # the instructions of a step, and the terms of each
    i, j, term, k = gemm.split_matmul(tiling.shape[:1], tiling.shape[1:], depths)
    group, i = sch.split(i, [None, HEIGHT])
    gemm.arrange([term, i, j, k], workers=[group])
    for fetch in fetches:
        sch.compute_at(fetch, gemm.steps[0], preserve_unit_loops=True)
    stages, columns = _plan_shared_memory(tiling, steps.result_of(sch, gemm.finish).dtype.bytes, gpu, options)
    # The epilogue runs on the fragments. It writes some columns at a time to shared memory, from where they go out.
    finisher, part, *fragment = steps.tile_2d(sch, gemm.fuse_epilogue()[-2:], (HEIGHT, columns))
    sch.reverse_compute_at(out, part, preserve_unit_loops=True)
    sch.unroll(part)
    sch.annotate(bind_fragment(sch, fragment), VERSIONED, True)
    copy_tile(sch, out, "store")
    wgmma = wgmma_name(tiling.width, dtype, "".join("mnk"[fast] for _, fast in layouts))
    starter, *fragment = gemm.instruction_kernel(wgmma, 3)
    bind_fragment(sch, fragment)
    engines = [copy_tile(sch, fetch, "load") for fetch in fetches]
    for loop in (starter, group, finisher):
        sch.bind(loop, "threadIdx.y")
    tiles = _bind_persistent(sch, gemm.outer, gpu.processors, options)
    return pipeline(sch, gemm.steps[0], stages, engines) + f", {tiles} tiles a block" * (tiles > 1)


def pipeline(sch: Schedule, loop: Handle, stages: int, engines: Sequence[str]) -> str:
    """Give a loop's fetches to a producer warpgroup. Returns what the report says."""
    sch.pipeline(loop, stages, producer=True)
    return f"{stages} stages by {' and '.join(dict.fromkeys(engines))}"


def _plan_shared_memory(tiling: Tiling, result_bytes: int, gpu: Gpu, options: Options) -> tuple[int, int]:
    """The stages of the ring, and how many columns of the result leave at a time. Fewer columns allow more stages."""
    (height, width), fits = tiling.shape, []
    room = gpu.shared_bytes - RESERVED_BYTES
    for columns in (width // n for n in (1, 2, 3, 4, 6, 8) if n == 1 or width * result_bytes % (n * ROW_BYTES) == 0):
        left = room - height * ceil(columns * result_bytes / ROW_BYTES) * ROW_BYTES
        fits += [(stages, columns) for stages in range(min(left // ((height + width) * ROW_BYTES), MAX_STAGES), 1, -1)]
    require(fits, "two stages do not fit in shared memory")
    return options.knob("stages and columns", sorted(fits, key=lambda fit: -min(fit[0], ENOUGH_STAGES)))


def copy_tile(sch: Schedule, copy: Handle, way: str) -> str:
    """Load or store a swizzled tile by the copy engine, or failing that by a warpgroup's threads. Says which."""
    sch.reorder(*(loops := tile_loops(sch, copy) if way == "load" else sch.get_loops(copy)[-2:]))
    length, dtype = most(sch.get(loops[1])), steps.result_of(sch, copy).dtype
    if (name := f"tma_{way}_{dtype}") in INSTRUCTIONS and length * dtype.bytes % ROW_BYTES == 0:
        with suppress(ScheduleError):
            for attempt in (sch.copy(), sch):  # only the last step tells whether TMA fits, so rehearse them on a copy
                top, left, corner, _ = steps.tile_2d(attempt, loops, (ROWS, ROW_BYTES // dtype.bytes))
                steps.unroll(attempt, [top, left])
                attempt.tensorize(corner, name)
            return "TMA"
    width = access_width(dtype, length)
    if most(sch.get(loops[0])) * length % (WARPGROUP * width):
        # A ragged last round would reach past the last row, and lowering would make room for that. So pad each row.
        loops[1:] = sch.split(loops[1], [max(1 << (length // width - 1).bit_length(), 2), width])
    sch.unroll(bind_threads(sch, loops, {"threadIdx.x": WARPGROUP}, width)[0])
    return "cp.async"


def bind_grid(sch: Schedule, grid: Sequence[Handle]) -> None:
    """Give each iteration of some loops a block of its own, as a launch with mbarriers needs."""
    *others, last = steps.collapse(sch, grid)
    fits = len(others) < 3 and all(most(sch.get(loop)) <= MAX_EXTENTS["blockIdx.y"] for loop in others)
    require(fits and most(sch.get(last)) <= MAX_EXTENTS["blockIdx.x"], "its sizes may be more than one grid holds")
    bind_blocks(sch, [*others, last])


def _bind_persistent(sch: Schedule, grid: Sequence[Handle], processors: int, options: Options) -> int:
    """Launch about one block for each multiprocessor, if the tiles divide so. Returns how many tiles each takes."""
    *batch, top, left = grid
    if not is_fixed(*map(sch.get, grid)):
        bind_grid(sch, grid)
        return 1
    tiles, tall = volume(map(sch.get, grid)), most(sch.get(top))
    # Grouped rasterisation: a wave of tiles covers a few rows by a few columns, whose operands stay in L2 together.
    group = options.knob("band", [n for n in (16, 8, 12, 10, 6, 4, 1, 2, 32) if tall % n == 0])
    if tiles > processors and group > 1 and most(sch.get(left)) > 8:
        top, within = sch.split(top, [None, group])
        sch.reorder(left, within)
        grid = [*batch, top, left, within]
    least = ceil(tiles / processors)
    waves = options.knob("turns", [least, 1] if tiles % least == 0 else [1])
    blocks = sch.fuse(*grid)
    if waves > 1:
        wave, blocks = sch.split(blocks, [waves, None])
        sch.reorder(blocks, wave)
    sch.bind(blocks, "blockIdx.x")
    return waves
