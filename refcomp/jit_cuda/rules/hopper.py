"""Hopper's rule for contractions: a producer fills a ring of swizzled tiles, which warpgroups multiply with wgmma."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import gcd

from refcomp.jit_cuda.codegen.vectors import WIDEST, run_length
from refcomp.jit_cuda.rules.loops import bind_blocks, fuse_runs, share_out
from refcomp.jit_cuda.rules.matmul import COLUMN, ROW, TERM, Matmul, matrices, split_both, tile_loops
from refcomp.jit_cuda.rules.threads import thread_per_sum
from refcomp.jit_cuda.target import MAX_EXTENTS, Gpu
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import Contraction, Stage, most, stage_named, volume
from refcomp.schedule.library.rules import require, result_of
from refcomp.schedule.pipelining import MAX_STAGES
from refcomp.spec.affine import Simplifier
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import F32, I32, DType
from refcomp.spec.expr import Const, Load, Op, Var, substitute, variables
from refcomp.spec.instructions import INSTRUCTIONS
from refcomp.spec.instructions.mma import DEPTH_BYTES, HEIGHT, SPELLING, WIDTHS, wgmma_name
from refcomp.spec.instructions.tma import ROW_BYTES, ROWS
from refcomp.spec.ir import WARPGROUP
from refcomp.support.errors import ScheduleError

ENOUGH_STAGES = 4
LOAD_BYTES, TILE_CYCLES, LAUNCH_CYCLES = 48, 1500, 4000
"""For choosing a tiling: what a multiprocessor fetches in a cycle, and the fixed cost of a tile and of a launch."""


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
        parts = f", each sum in {self.parts} parts" * (self.parts > 1)
        return "{}x{} tiles".format(*self.shape) + parts

    def cycles(self, matmul: Matmul, gpu: Gpu) -> float:
        """A guess at the time."""
        (height, width), size = self.shape, matmul.found.left.dtype.bytes
        rows, columns, terms = map(volume, matmul.runs[ROW:])
        outputs = volume(matmul.found.stage.spatial)
        tiles = outputs // (rows * columns) * -(-rows // height) * -(-columns // width) * self.parts
        step = max(height * width / 32, (height + width) * ROW_BYTES / LOAD_BYTES)
        tile = -(-terms * size // self.parts // ROW_BYTES) * step + height * width / 16 + TILE_CYCLES / 2
        combine = LAUNCH_CYCLES + 8 * outputs * self.parts / gpu.processors / 16 if self.parts > 1 else 0
        return -(-tiles // gpu.processors) * tile + combine


def for_wgmma(stage: Stage, gpu: Gpu, options: Options) -> Contraction:
    """A stage as a contraction that wgmma may compute."""
    require("sm_90a" in gpu.features, "the card has no wgmma")
    found = matrices(stage)
    operand, total = found.left.dtype, stage.store.buffer.dtype
    known = operand in SPELLING and found.right.dtype is operand and total is (F32 if operand.is_float else I32)
    require(known, f"no wgmma sums {operand} into {total}")
    require(operand is not F32 or gpu.tf32, "float32 keeps all its bits, unless the target has -tf32")
    require(total.is_int or not options.strict, "a tensor core rounds in its own way, which strict forbids")
    return found


def warpgroups(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each warpgroup sums 64 rows in its registers, applies the elementwise stages there, and stores through shared."""
    matmul = Matmul(sch, for_wgmma(stage, gpu, options))
    depth, first = ROW_BYTES // matmul.found.left.dtype.bytes, matmul.runs[TERM][0]
    rest = volume(matmul.runs[TERM][1:])
    parts = [n for n in range(1, 33) if n == 1 or (most(first) % n == 0 and most(first) // n * rest % depth == 0)]
    parts = parts if isinstance(first.extent, Const) else [1]
    tilings = [Tiling(*sizes) for sizes in product((2, 1), WIDTHS[::-1], parts)]
    tiling = options.knob("tiling", sorted(tilings, key=lambda each: each.cycles(matmul, gpu)))
    if tiling.parts == 1:
        return f"{tiling}, {_schedule(matmul, tiling, gpu, options)}"
    partial = _in_parts(sch, stage, stage.loops.index(first), tiling.parts)
    thread_per_sum(sch, stage_named(sch.func, stage.name) or stage, gpu, options)
    return f"{tiling}, {_schedule(Matmul(sch, matrices(partial)), tiling, gpu, options)}"


def _in_parts(sch: Schedule, stage: Stage, at: int, parts: int) -> Stage:
    """Split-K: a contraction for the partial sums, which the stage then adds up."""
    part, _ = sch.split(sch.get_loops(sch.get_block(stage.name))[at], [parts, None])
    name = sch.get(sch.rfactor(part, 0)).name
    return require(stage_named(sch.func, name), "its parts are not a plain nest")


def _schedule(matmul: Matmul, tiling: Tiling, gpu: Gpu, options: Options) -> str:
    sch, block, found = matmul.sch, matmul.block, matmul.found
    dtype, depth = found.left.dtype, ROW_BYTES // found.left.dtype.bytes
    across = [
        dtype.bytes == 2 and matmul.runs_along(load, axis) and not matmul.runs_along(load, TERM)
        for load, axis in ((found.left, ROW), (found.right, COLUMN))
    ]
    orders = [(TERM, axis) if turned else (axis, TERM) for axis, turned in zip((ROW, COLUMN), across, strict=True)]
    fetches, write = matmul.stage(orders, [*tiling.shape, depth])
    fetches = [_fetch(sch, block, copy, options) for copy in fetches]
    sch.set_scope(block, 0, "wgmma")
    out = sch.reindex_cache_write(write, 0, "shared", lambda *at: at)
    sch.swizzle(write, 0)
    *batch, i, j, k = sch.get_loops(block)
    top, left, i, j = split_both(sch, (i, j), tiling.shape)
    (group, i), (step, term, k) = sch.split(i, [None, HEIGHT]), sch.split(k, [None, 4, DEPTH_BYTES // dtype.bytes])
    sch.reorder(step, group, term, i, j, k)
    for fetch in fetches:
        sch.compute_at(fetch, step, preserve_unit_loops=True)
    stages, columns = _room(sch, write, tiling, gpu, options)
    drain = _drain(sch, write, out, left, columns)
    init = sch.decompose_reduction(block, step)
    starter = sch.get_loops(init)[-3]
    by_holder(sch, sch.get_loops(init)[-2:])
    sch.unroll(term)
    sch.tensorize(i, wgmma_name(tiling.width, dtype, "km"[across[0]] + "kn"[across[1]]))
    engines = [move_tile(sch, fetch, "load", dtype) for fetch in fetches]
    for loop in (starter, group, drain):
        sch.bind(loop, "threadIdx.y")
    turns = _deal(sch, [*batch, top, left], gpu.processors, options)
    sch.pipeline(step, stages, producer=True)
    return f"{stages} stages by {' and '.join(dict.fromkeys(engines))}" + f", {turns} tiles a block" * (turns > 1)


def _fetch(sch: Schedule, block: Handle, copy: Handle, options: Options) -> Handle:
    """The block that fills an operand's tiles. What cannot be read in wide pieces is first packed in global memory."""
    stage = stage_named(sch.func, sch.get(copy).name)
    if not stage or not _is_wide(stage) or (stage.loads[0].buffer.name in options.constants and _is_folded(stage)):
        copy = sch.cache_read(block, result_of(sch, copy).name, "shared")
    sch.set_scope(copy, 0, "shared")
    sch.swizzle(copy, 0)
    return copy


def _is_wide(copy: Stage) -> bool:
    """Whether a copy only moves aligned pieces of 16 bytes, or leaves them zero."""
    value, along, lane = copy.store.value, copy.store.indices[-1], Var("lane.")
    while not isinstance(value, Load):
        match value:
            case Op("if_then_else", (_, inside, Const())):
                value = inside
            case _:
                return False
    width = WIDEST // value.dtype.bytes
    ranges = {loop.var: (0, most(loop)) for loop in copy.loops} | {lane: (0, width - 1)}
    indices = substitute(value.indices, {var: var * width + lane for var in variables(along)})
    return run_length(value.buffer, indices, lane, width, Simplifier(ranges)) == width


def _is_folded(copy: Stage) -> bool:
    """Whether the matrix that a copy fills is other than the last two axes of its source."""
    return not all(isinstance(index, Var) for index in copy.loads[0].indices[-2:]) or any(
        variables(index) & variables(copy.store.indices[-2:]) for index in copy.loads[0].indices[:-2]
    )


def _room(sch: Schedule, write: Handle, tiling: Tiling, gpu: Gpu, options: Options) -> tuple[int, int]:
    """Shares out shared memory. Returns the stages of the ring, and how many columns leave at a time."""
    (height, width), size = tiling.shape, result_of(sch, write).dtype.bytes
    fits = []
    for columns in (n for n in (width, width // 2, width // 4, width // 8) if n == width or n * size >= ROW_BYTES):
        left = gpu.shared_bytes - 1024 - height * max(columns * size, ROW_BYTES)
        if (stages := min(left // ((height + width) * ROW_BYTES), MAX_STAGES)) >= 2:
            fits += [(count, columns) for count in range(stages, 1, -1)]
    return options.knob("stages and columns", sorted(fits, key=lambda fit: -min(fit[0], ENOUGH_STAGES)))


def _drain(sch: Schedule, write: Handle, out: Handle, tile: Handle, columns: int) -> Handle:
    """Finish each tile: its holders `write` some columns into shared memory, from where they go `out`."""
    dtype = result_of(sch, write).dtype
    sch.reverse_compute_at(write, tile, preserve_unit_loops=True)
    group, part, *loops = split_both(sch, sch.get_loops(write)[-2:], (HEIGHT, columns))
    sch.reverse_compute_at(out, part, preserve_unit_loops=True)
    sch.unroll(part)
    by_holder(sch, loops)
    move_tile(sch, out, "store", dtype)
    return group


def by_holder(sch: Schedule, loops: Sequence[Handle], run: int = 2) -> None:
    """Give each element of 64 rows of a wgmma fragment to the thread that holds it, a `run` of neighbours at a time."""
    (warp, half, row), (piece, holder, pair) = sch.split(loops[0], [4, 2, 8]), sch.split(loops[1], [None, 4, run])
    sch.reorder(warp, row, holder, piece, half, pair)
    sch.bind(sch.fuse(warp, row, holder), "threadIdx.x")
    sch.unroll(piece)
    sch.unroll(half)
    sch.vectorize(pair)


def move_tile(sch: Schedule, copy: Handle, way: str, dtype: DType) -> str:
    """Load or store a swizzled tile by the copy engine, or failing that by a warpgroup's threads. Says which."""
    sch.reorder(*(loops := tile_loops(sch, copy) if way == "load" else sch.get_loops(copy)[-2:]))
    length = most(sch.get(loops[1]))
    if (name := f"tma_{way}_{dtype}") in INSTRUCTIONS and length * dtype.bytes % ROW_BYTES == 0:
        trial = sch.copy()
        with suppress(ScheduleError):
            for attempt in (trial, sch):
                top, left, corner, _ = split_both(attempt, loops, (ROWS, ROW_BYTES // dtype.bytes))
                attempt.unroll(top)
                attempt.unroll(left)
                attempt.tensorize(corner, name)
            return "TMA"
    width = gcd(WIDEST // dtype.bytes, length)
    if most(sch.get(loops[0])) * length % (WARPGROUP * width):
        # A ragged last turn would reach past the last row, and lowering would make room for that. So pad each row.
        loops[1:] = sch.split(loops[1], [max(1 << (length // width - 1).bit_length(), 2), width])
    sch.unroll(share_out(sch, loops, {"threadIdx.x": WARPGROUP}, width)[0])
    return "cp.async"


def bind_grid(sch: Schedule, grid: Sequence[Handle]) -> None:
    """Give each iteration of some loops a block of its own, as a launch with mbarriers needs."""
    *others, last = fuse_runs(sch, grid)
    fits = len(others) < 3 and all(most(sch.get(loop)) <= MAX_EXTENTS["blockIdx.y"] for loop in others)
    require(fits and most(sch.get(last)) <= MAX_EXTENTS["blockIdx.x"], "its sizes may be more than one grid holds")
    bind_blocks(sch, [*others, last])


def _deal(sch: Schedule, grid: Sequence[Handle], places: int, options: Options) -> int:
    """Give out the tiles, in bands that share operands in L2. Returns how many each block takes in turn."""
    *batch, top, left = grid
    if not all(isinstance(sch.get(loop).extent, Const) for loop in grid):
        bind_grid(sch, grid)
        return 1
    tiles, tall = volume(map(sch.get, grid)), most(sch.get(top))
    band = options.knob("band", [n for n in (16, 8, 12, 10, 6, 4, 1, 2, 32) if tall % n == 0])
    if tiles > places and band > 1 and most(sch.get(left)) > 8:
        top, within = sch.split(top, [None, band])
        sch.reorder(left, within)
        grid = [*batch, top, left, within]
    least = -(-tiles // places)
    turns = options.knob("turns", [*(n for n in range(least, least + least // 5 + 1) if tiles % n == 0), 1])
    blocks = sch.fuse(*grid)
    if turns > 1:
        turn, blocks = sch.split(blocks, [turns, None])
        sch.reorder(blocks, turn)
    sch.bind(blocks, "blockIdx.x")
    return turns
