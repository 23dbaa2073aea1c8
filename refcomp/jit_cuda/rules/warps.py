"""The rule for contractions on tensor cores with no wgmma: a multistage GEMM, as CUTLASS has for Ampere.

All threads fetch swizzled tiles with cp.async, some steps ahead. Each warp loads its fragments from those with
ldmatrix, and multiplies them with mma.sync.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import ceil, gcd, prod

from refcomp.jit_cuda.lowering.versioning import VERSIONED
from refcomp.jit_cuda.rules.convolutions import with_wide_pixels
from refcomp.jit_cuda.rules.gemm import bind_fragment, fetch_tiles, split_sums, sum_parts, tile_axes
from refcomp.jit_cuda.rules.loops import access_width, bind_threads, tile_loops
from refcomp.jit_cuda.rules.tiles import ROUNDS, bind_tiles, worth_tiling
from refcomp.jit_cuda.target import Gpu
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule.library import Handle, Im2col, Options, Schedule, Stage, most, require, steps, volume
from refcomp.schedule.library.contractions import COLUMN, ROW, TERM, Contraction
from refcomp.schedule.pipelining import STAGES
from refcomp.spec.dtypes import HALVES, DType
from refcomp.spec.expr import SWIZZLES
from refcomp.spec.instructions import INSTRUCTIONS, cp_async
from refcomp.spec.instructions.mma import DEPTH_BYTES, ldmatrix_name, mma_name
from refcomp.spec.instructions.wmma import PRODUCTS, SIDE
from refcomp.spec.ir import WARP

SHAPES = (
    *(((2, 2), part) for part in ((64, 64), (64, 48), (32, 64), (32, 32), (32, 16), (16, 16))),
    *(((4, 1), (32, columns)) for columns in (64, 48, 32, 16)),
    *(((1, 4), (16, columns)) for columns in (32, 16)),
)
"""The grids that a block's four warps may form, and each one's rows and columns. Eight warps wait more at barriers."""
DEPTHS = (128, 64, 256, 32)
SHARED_BYTES, L2_BYTES, FETCH_CYCLES, LAUNCH_CYCLES = 128, 40, 850, 4000
"""What shared memory and L2 give a multiprocessor in a cycle, the latency of a fetch, and the cost of a launch."""
SECTORS = 64
"""Fewer bytes of a matrix's row than this take as long to fetch. A window's pixels are gathered anyway."""
STORE_CYCLES = {False: 0.28, True: 0.1}
"""For each result, by whether it is staged."""
REGISTERS, MOST_REGISTERS, RESERVED_BYTES = 1 << 16, 255, 1024
"""A multiprocessor's registers, a thread's, and the shared memory kept for each block from sm_80 on."""
NARROWEST = cp_async.WIDTHS[0]
REUSED = 512
"""An operand that meets so many rows or columns of the other is fetched often enough to be worth packing."""


@dataclass(frozen=True)
class Tiling:
    """A block's tile: a grid of `warps` with a `part` each. A step takes `depth` bytes of each row along the sum.

    The ring holds the tiles of `stages` steps, and `parts` blocks share each sum.
    """

    warps: tuple[int, int]
    part: tuple[int, int]
    depth: int
    stages: int
    parts: int = 1
    staged: bool = False
    """Whether the results leave through shared memory."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.warps[0] * self.part[0], self.warps[1] * self.part[1]

    @property
    def shared_bytes(self) -> int:
        piece = prod(self.warps) * WARP * WIDEST  # a tile is whole rounds of the threads' fetches
        ring = self.stages * sum(ceil(side * self.depth / piece) * piece for side in self.shape)
        return ring + self.staged * prod(self.warps) * SIDE * self.part[1] * 2

    def registers(self, gpu: Gpu) -> int:
        """About how many a thread has. With no cp.async, they also hold its part of the next step's tiles."""
        held = 0 if "sm_80" in gpu.features else sum(self.shape) * self.depth // (prod(self.warps) * WARP * 4)
        return prod(self.part) // 26 + 56 + held

    def __str__(self) -> str:
        tiles = "{}x{} tiles, {}x{} for each of {}x{} warps".format(*self.shape, *self.part, *self.warps)
        parts = f", each sum in {self.parts} parts" * (self.parts > 1)
        return f"{tiles}{parts}, {self.stages} stages of {self.depth} bytes" + ", staged results" * self.staged

    def cycles(self, found: Contraction, gpu: Gpu) -> float:
        """A guess at the time. Its constants are fitted to 34 tilings of nine products on an H200, to within 10%."""
        (height, width), outputs, warps = self.shape, volume(found.stage.spatial), prod(self.warps)
        rows, columns, terms = map(volume, found.axes[ROW:])
        tiles = outputs // (rows * columns) * ceil(rows / height) * ceil(columns / width) * self.parts
        count = ceil(terms * found.left.dtype.bytes / self.parts / self.depth)
        # A step is bound by the tensor cores or by moving its tiles, and they overlap only in part.
        products = height * width / 2 / gpu.products
        fetched = (height + width) * (max(SECTORS / self.depth, 1) if found.image is None else 1)
        moves = max((warps * sum(self.part) + height + width) / SHARED_BYTES, fetched / L2_BYTES)
        busy = self.depth * (max(products, moves) + min(products, moves) / 5) + 20
        # A block also waits, at its barrier and for its fetch. Those that share its multiprocessor fill that time.
        alone = max(
            busy + self.depth + 80, FETCH_CYCLES / (self.stages - 1) if self.stages > 1 else busy + FETCH_CYCLES
        )
        registers = warps * WARP * self.registers(gpu)
        reserved = RESERVED_BYTES * ("sm_80" in gpu.features)
        room = (gpu.shared_bytes + reserved) // (self.shared_bytes + reserved)
        resident, each = min(room, REGISTERS // registers), ceil(tiles / gpu.processors)
        sums = count * max(each * busy, ceil(each / resident) * alone) + ceil(each / resident) * FETCH_CYCLES / 4
        combine = LAUNCH_CYCLES + outputs * self.parts / gpu.processors / 2 if self.parts > 1 else 0
        stores = height * min(width, columns) * STORE_CYCLES[self.staged]
        return sums + each * stores + combine


def mma_depth(dtype: DType, total: DType, gpu: Gpu) -> int:
    """The terms of the deepest mma.sync that the card has for these types. With none, the rule declines."""
    depths = [size // dtype.bytes for size in (DEPTH_BYTES, DEPTH_BYTES // 2) if (dtype, total) in PRODUCTS]
    usable = (n for n in depths if (x := INSTRUCTIONS.get(mma_name(dtype, total, n))) and x.feature in gpu.features)
    return require(next(usable, 0), f"no mma.sync of the card sums {dtype} into {total}")


def _tilings(found: Contraction, gpu: Gpu) -> Iterator[Tiling]:
    """Those that fit the card. With no cp.async, a fetch runs only one step ahead."""
    for shape, depth, staged in product(SHAPES, DEPTHS, (False, True)):
        # A part of a sum in 16 bits could overflow where the whole does not. Parts in 32 bits need no wider stores.
        whole = staged or found.stage.store.buffer.dtype in HALVES
        cuts = [1] if whole else sum_parts(found, depth // found.left.dtype.bytes)
        count = ceil(volume(found.axes[TERM]) * found.left.dtype.bytes / depth)
        for stages, parts in product({min(n, count) for n in ((2, 3, 4) if "sm_80" in gpu.features else (2,))}, cuts):
            tiling = Tiling(*shape, depth, stages, parts, staged)
            if tiling.shared_bytes <= gpu.shared_bytes and tiling.registers(gpu) <= MOST_REGISTERS:
                yield tiling


def tensor_cores(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """Each warp sums its part of a tile in its registers, and applies the elementwise stages there."""
    found = worth_tiling(steps.by_groups(sch, stage))
    dtype, total = found.left.dtype, stage.store.buffer.dtype
    require(found.right.dtype is dtype, "its factors differ in type")
    mma_depth(dtype, total, gpu)
    require(total.is_int or not options.strict, ROUNDS)
    # Where one column of tiles reads an image, narrow pieces cost less than a copy with wide ones.
    once = min(volume(found.rows), volume(found.columns)) <= max(across * part[1] for (_, across), part in SHAPES)
    found = with_wide_pixels(sch, found, WIDEST // 2, NARROWEST if once else WIDEST)
    tiling = options.knob("tiling", sorted(_tilings(found, gpu), key=lambda each: each.cycles(found, gpu)))
    _schedule(sch, split_sums(sch, found, tiling.parts, gpu, options), tiling, gpu, options)
    return str(tiling)


def _schedule(sch: Schedule, found: Contraction, tiling: Tiling, gpu: Gpu, options: Options) -> None:
    dtype, layouts = found.left.dtype, (tile_axes(found, found.left, ROW), tile_axes(found, found.right, COLUMN))
    sizes = *tiling.shape, tiling.depth // dtype.bytes
    gemm = Im2col(sch, found, layouts, sizes)  # an instruction cannot stop short, so the terms are padded too
    gemm.inline_neighbours()
    reused = [found.image is None and volume(found.axes[other]) >= REUSED for other in (COLUMN, ROW)]
    fetches = dict(
        fetch_tiles(gemm, x, options, WIDEST if n else NARROWEST) for x, n in zip(gemm.operands, reused, strict=True)
    )
    sch.set_scope(gemm.block, 0, "mma")
    staged = tiling.staged and steps.result_of(sch, gemm.finish).dtype.bytes <= 2  # four wider pairs fill a sector
    out = sch.reindex_cache_write(gemm.finish, 0, "shared", lambda *at: at) if staged else None
    rows, columns = zip(tiling.warps, tiling.part, strict=True)
    down, i, across, j, k = gemm.split_matmul(rows, columns, sizes[TERM:])
    gemm.arrange([i, j, k], workers=[down, across])
    for fetch, (_, fast) in zip(fetches, layouts, strict=True):
        sch.compute_at(fetch, gemm.steps[0], preserve_unit_loops=True)
        sch.swizzle(fetch, 0, gcd(sizes[fast] * dtype.bytes, SWIZZLES[0]))
    finishers = _finish(gemm, out, tiling.part)
    *starters, row, column = gemm.start_accumulators()
    bind_fragment(sch, [row, column], scope="mma")
    tiles = {steps.result_of(sch, x).name: fast != TERM for x, (_, fast) in zip(fetches, layouts, strict=True)}
    multiply(sch, gemm.block, tiles, dtype, gpu)
    axes = "threadIdx.z", "threadIdx.y"
    for fetch, width in fetches.items():
        sch.reorder(*(loops := tile_loops(sch, fetch)))
        threads = {**dict(zip(axes, tiling.warps, strict=True)), "threadIdx.x": WARP}
        sch.unroll(bind_threads(sch, loops, threads, width)[0])
    for workers in (starters, gemm.workers, finishers):
        for loop, axis in zip(workers, axes, strict=True):
            sch.bind(loop, axis)
    sch.annotate(gemm.steps[0], STAGES, max(tiling.stages, 2))  # even a single step's loads are then all in flight
    bind_tiles(gemm)


def _finish(gemm: Im2col, out: Handle | None, part: tuple[int, int]) -> list[Handle]:
    """Apply the epilogue to the fragments. Returns its loops over the warps.

    A lane holds only two neighbours of a row. For wider stores, the copy `out` takes 16 rows at a time through shared.
    """
    sch = gemm.sch
    *warps, row, column = steps.tile_2d(sch, gemm.fuse_epilogue()[-2:], part)
    if out:
        strip, row = sch.split(row, [None, SIDE])
        sch.unroll(strip)
        sch.reverse_compute_at(out, strip, preserve_unit_loops=True)
        dtype = steps.result_of(sch, out).dtype
        sch.swizzle(gemm.finish, 0, max(gcd(part[1] * dtype.bytes, SWIZZLES[0]), SWIZZLES[-1]))
        width = access_width(dtype, most(gemm.found.columns[-1]))
        sch.unroll(bind_threads(sch, sch.get_loops(out)[-2:], {"threadIdx.x": WARP}, width)[0])
    sch.annotate(bind_fragment(sch, [row, column], scope="mma"), VERSIONED, True)
    return warps


def multiply(sch: Schedule, block: Handle, tiles: Mapping[str, bool], dtype: DType, gpu: Gpu) -> None:
    """Compute a warp's product, which is a block's last three loops, by mma.sync.

    `tiles` names the operands that are in shared memory, B last, and says of each whether its rows run across the sum.
    """
    total = steps.result_of(sch, block).dtype
    depth, (i, j, k) = mma_depth(dtype, total, gpu), sch.get_loops(block)[-3:]
    term, k = sch.split(k, [None, DEPTH_BYTES // dtype.bytes])  # as many terms as an ldmatrix loads
    *halves, k = sch.split(k, [None, depth]) if depth * dtype.bytes < DEPTH_BYTES else [k]
    top, left, i, j = steps.tile_2d(sch, (i, j), (SIDE, SIDE))
    sch.reorder(term, *halves, top, left, i, j, k)
    for name, transposed in tiles.items():
        _load_fragments(sch, sch.read_at(term, block, name, "mma"), transposed, for_b=name == [*tiles][-1])
    steps.unroll(sch, [term, *halves, top, left])
    sch.tensorize(i, mma_name(dtype, total, depth))


def _load_fragments(sch: Schedule, load: Handle, transposed: bool, for_b: bool) -> None:
    if transposed:
        sch.transform_layout(load, ("write", 0), lambda *at: [*at[:-2], at[-1], at[-2]])
    dtype = steps.result_of(sch, load).dtype
    sch.reorder(*(loops := tile_loops(sch, load)))
    *fragments, corner, _ = steps.tile_2d(sch, loops, (SIDE, DEPTH_BYTES // dtype.bytes))
    steps.unroll(sch, fragments)
    sch.tensorize(corner, ldmatrix_name(dtype, transposed, for_b))
