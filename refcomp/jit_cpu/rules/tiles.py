"""The rules that keep a tile of a reduction's outputs in vector registers, with packed operands and cache blocking."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY
from refcomp.jit_cpu.rules.costs import Tiling, in_groups, lanes, tilings, trips
from refcomp.jit_cpu.rules.rows import suits_rows
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CACHE_LINE, CpuTarget
from refcomp.ops.base import put
from refcomp.schedule.library import Cursor, Direct, Handle, Options, Schedule, Stage, is_fixed, most, require, steps
from refcomp.schedule.library.contractions import as_contraction, groups
from refcomp.schedule.library.patterns import axis_of, indexed_by
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import interval
from refcomp.spec.expr import Buffer, Load, variables
from refcomp.spec.ir import For
from refcomp.support.errors import ScheduleError

RUN = 2048
"""The bytes in a row that are enough for the hardware prefetcher to run ahead."""
STREAMS = 8
"""How many rows it can follow at once."""
SHORT_SUM = 256
"""With no more terms than this, a tile's time depends on how well its results stream."""
FEW_TASKS = 8
"""With fewer blocks of panels than this, threads share the rows too."""
UNROLLED_UPDATES = 64
"""A short last loop of a sum is written out if that makes no more updates of registers than this."""
L3_BYTES = 16
"""About how many a core fetches from L3 in a cycle."""
TILES = 12
"""How many register tiles the tuner may choose from."""


def contraction(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Matrix products and convolutions, in any layout."""
    require(as_contraction(stage), "it is not a sum of products")
    require(not suits_rows(stage, target, options), "a dot product for each output is quicker")
    return window(sch, stage, target, options)


def window(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Any reduction with several outputs. Each keeps the order of its terms."""
    require(stage.reduce, "it is not a reduction")
    require(trips(*stage.spatial) > 1, "it has one output")
    _split_groups(Cursor(sch, sch.get_block(stage.name)))
    gemm = BlockedGemm(sch, stage, target, options)
    outcome = gemm.describe(gemm.tiling)
    # Weights that overflow L2 take time to fetch, however few the products. Threads each bring an L2 of their own.
    fetched = sum(footprint(load.buffer) for load in stage.loads if load.buffer.name in options.constants)
    use_threads(sch, gemm.build(), max(gemm.tiling.cycles, fetched / L3_BYTES * (fetched > target.l2_bytes)))
    return outcome


def _split_groups(cursor: Cursor) -> None:
    """Split a loop that an index divides, as a grouped convolution's channels, so that each access is linear."""
    for loop, each in groups(cursor.stage).items():
        cursor.split(loop, each)


class BlockedGemm(Direct):
    """The skeleton with Goto's cache blocking. From the outside in: batch, blocks, slabs, rows, panels, terms, tile.

    A panel is the part of the shared operand that one column of tiles reads. A block is as many panels as stay in L2
    while the rows, which do not move that operand, run past them. Where that is few, the sum is cut into slabs of
    terms. In BLIS's names, a tile is mr by nr, a block is nc wide, and a slab is kc deep.
    """

    def __init__(self, sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> None:
        super().__init__(sch, stage, target.has_fma)
        self.target, self.options = target, options
        self.padding: Handle | None = None
        self.weights: Buffer | None = None
        """The shared operand in the order of use: its panels if they are packed at build time, or else itself."""
        best, *others = self.tilings()[:TILES]
        self.tiling = options.knob("tile", [self._narrowed(best), best, *others])

    def tilings(self) -> list[Tiling]:
        """The register tiles to choose from, quickest first."""
        return tilings(self.stage, self.target, self.options)

    def build(self) -> list[Handle]:
        """Take every step but the choice of a parallel loop. Returns the loops that threads may share."""
        self.pad_last_panel()
        shareable = self.block_for_caches()
        self.vectorize_epilogue(self.tiling.across)
        for load in self.tiling.packed:
            self.pack(load)
        self.vector_kernel()
        if self.target.has_caches and as_contraction(self.stage):
            self.unroll_and_prefetch()
        return shareable

    def _is_constant(self, load: Load) -> bool:
        return load.buffer.name in self.options.constants

    def _lies_in_order(self, tiling: Tiling, shared: Load) -> bool:
        """Whether a large operand that is packed at each call has each panel in one piece, as torch's weights do."""
        stage, size = self.stage, footprint(shared.buffer)
        whole = (
            is_fixed(tiling.across, *stage.reduce) and size == trips(tiling.across, *stage.reduce) * shared.dtype.bytes
        )
        return (
            whole and size > self.target.l2_bytes // 4 and stage.stride(shared, tiling.across) == trips(*stage.reduce)
        )

    def _narrowed(self, tiling: Tiling) -> Tiling:
        """A vector by a matrix that streams from memory goes best if the streams advance a cache line at a time."""
        shared, is_one_row = tiling.shared, trips(*self.stage.spatial) <= trips(tiling.across)
        if shared is not None and is_one_row and not tiling.packed and self._block_sizes(tiling, shared, 1)[1]:
            return replace(tiling, width=min(tiling.width, CACHE_LINE // shared.dtype.bytes))
        return tiling

    def pad_last_panel(self) -> None:
        """Fill a last panel whose width varies with zeros, to spare the sum its masks."""
        before, tiling = self.stage, self.tiling
        vectors = [load for load in before.loads if indexed_by(load, [tiling.across])]
        may_be_empty = any(interval(loop.extent, {})[0] < 1 for loop in before.reduce)  # and leave nothing to copy out
        if is_fixed(tiling.across) or vectors != [tiling.shared] or tiling.shared not in tiling.packed or may_be_empty:
            return
        with suppress(ScheduleError):  # an index of a window cannot be padded
            self.padding = self.pad(tiling.across, tiling.width)
            loads = dict(zip(before.loads, self.stage.loads, strict=True))
            across, packed = self.stage.loops[before.loops.index(tiling.across)], [loads[x] for x in tiling.packed]
            self.tiling = replace(tiling, across=across, shared=loads[vectors[0]], packed=tuple(packed))

    def _block_sizes(self, tiling: Tiling, shared: Load, rows: int) -> tuple[int, int]:
        """How many panels fit in a block; and how many terms make a slab, or 0 if a block takes them all."""
        stage, panels, terms = self.stage, math.ceil(trips(tiling.across) / tiling.width), trips(*self.stage.reduce)
        line, room, slab = tiling.width * shared.dtype.bytes, self.target.l2_bytes // 2, 0  # a term's bytes in a panel
        fits, packed = panels * terms * line <= room, shared in tiling.packed
        if packed and (self._is_constant(shared) or self._lies_in_order(tiling, shared)):
            # The weights pass through once. If all else stays in L2 meanwhile, a block need hold only one panel.
            others = [x.buffer for x in (stage.accesses if terms <= SHORT_SUM else stage.loads) if x != shared]
            batches = trips(*stage.spatial) // (rows * trips(tiling.across))
            room = 0 if sum(map(footprint, others)) // batches <= room else room if fits else room // 2
        elif not fits and is_fixed(*stage.reduce) and stage.stride(shared, tiling.across) == 1:
            # Whole columns would be read in short pieces. A slab has fewer terms, and a longer `run` of bytes of each.
            tasks = FEW_TASKS if packed else 2  # enough blocks that each is packed when it is used
            longest = min(max(math.ceil(panels / tasks) * line, RUN // tasks * 2), 4 * RUN)
            run = min(max(room // 2 // rows, RUN // 4), longest, panels * line)
            slab = room // run if packed else STREAMS if rows <= 16 and panels > 1 else 0
            slab *= terms > 2 * slab
            terms, room = (slab, slab * run) if slab else (terms, room)
        return max(room // (terms * line), 1) if terms and (rows > 1 or slab) else 1, slab

    def _choose_blocks(self, rows: int) -> tuple[int, int]:
        """`_block_sizes`, or the tuner's, with the blocks made even."""
        shared, terms = self.tiling.shared, trips(*self.stage.reduce)
        if shared is None or not terms:
            return 1, 0
        panels = math.ceil(trips(self.tiling.across) / self.tiling.width)
        fitting, slab = self._block_sizes(self.tiling, shared, rows)
        fitting = self.options.knob("panels", [fitting, *(n for n in (1, 2, 4, 8, 16) if n < 2 * panels)])
        slabs = [n for n in (8, 64, 128, 256, 512) if is_fixed(*self.stage.reduce) and 2 * n <= terms]
        return math.ceil(panels / math.ceil(panels / fitting)), self.options.knob("slab", [slab, 0, *slabs])

    def block_for_caches(self) -> list[Handle]:
        """Split and order the loops. Returns those that threads may share."""
        sch, stage, tiling, vector = self.sch, self.stage, self.tiling, lanes(self.stage, self.target)
        others = [loop for loop in stage.spatial if loop.var != tiling.across.var]
        self.batch = others if tiling.shared is None else indexed_by(tiling.shared, others)
        rows = [loop for loop in others if loop not in self.batch]
        per_block, slab = self._choose_blocks(trips(*rows))
        tile, self.panel_width = self.split(tiling.across, tiling.width), tiling.width
        if tiling.shared in tiling.packed and trips(*rows) <= tiling.height and tiling.width % vector == 0:
            # One row of tiles reads the panels once, and memory is quicker read in several streams.
            self.panel_width = self.options.knob("strip", [vector, tiling.width])
            tile = sch.split(tile[0], [None, self.panel_width])
        columns = self[tiling.across]
        whole = per_block >= most(sch.get(columns))  # a split would leave empty panels where the extent varies
        blocks, panels = (sch.add_unit_loop(columns), columns) if whole else sch.split(columns, [None, per_block])
        self.panels: Handle = panels
        tile[:0] = self.split(tiling.down, tiling.height) if tiling.down else []
        self.slabs, self.terms = [], self.handles(stage.reduce)
        if slab:
            at, first = next((at, loop) for at, loop in enumerate(stage.reduce) if most(loop) > 1)
            parts = min(math.ceil(trips(*stage.reduce) / slab), most(first))
            *self.slabs, self.terms[at] = sch.split(self[first], [None, math.ceil(most(first) / parts)])
        outer, self.rows = [*self.handles(self.batch), blocks], self.handles(rows)
        if slab:  # a block's sums outlast each slab, so they wait in memory
            self.arrange(tile, outer, [*self.slabs, *self.rows, self.panels, *self.terms])
        else:
            self.arrange(tile, [*outer, *self.rows, self.panels], self.terms)
        tasks, passes = trips(*map(sch.get, outer)), trips(*map(sch.get, self.rows))
        shares_blocks = tasks >= FEW_TASKS or passes < FEW_TASKS * (tasks if slab else 1)
        self.packing_loops = [*outer, *self.slabs] if shares_blocks else []
        return outer if shares_blocks else self.rows if slab else [*outer, *self.rows]

    def pack(self, load: Load) -> None:
        """Copy an operand into panels: a block at a time if threads share the blocks, and otherwise all at first.

        A graph does the latter at build time for a constant.
        """
        sch, is_shared, is_constant = self.sch, load == self.tiling.shared, self._is_constant(load)
        along, width = (self.tiling.across, self.panel_width) if is_shared else (self.tiling.down, self.tiling.height)
        reads = [each for each in Cursor(sch, self.block).stage.loads if each.buffer == load.buffer]
        if along is None or not reads:  # both factors are one buffer, which is packed already
            return
        axis, block = axis_of(load, along), sch.cache_read(self.block, load.buffer.name, "global", [self.block])
        if is_shared and self.padding:
            sch.compute_inline(self.padding)
        indices, grouped = list(load.indices), in_groups(self.stage, load, along)
        if grouped:  # each group gets an axis, and so panels, of its own
            each = most(along)
            sch.transform_layout(block, ("write", 0), lambda *at: put(at, axis, at[axis] // each, at[axis] % each))
            copy = Cursor(sch, block)
            copy.split(next(x for x in copy.stage.loops if x.var in variables(copy.stage.store.indices[axis])), each)
            indices[axis : axis + 1] = indices[axis], along.var
            axis += 1
        home = self.packing_loops if is_shared and len(reads) == 1 and not (is_constant or grouped) else []
        if home:
            sch.compute_at(block, home[-1])
        copy = Cursor(sch, block)
        own = list(copy.stage.loops[len(home) :])
        across = next(loop for loop in reversed(own) if loop.var in variables(copy.stage.store.indices[axis]))
        (piece,) = copy.split(across, width)
        loops = [*copy.handles(own), piece] if is_constant else _by_cache_lines(copy, own, across, piece)
        if loops != sch.get_loops(block)[len(home) :]:
            sch.reorder(*loops)
        # The panels lie in the order of use: the batch's axes, the panel, the terms' axes, the place in the panel.
        batch = {loop.var for loop in self.batch}
        ranks = [1 if at == axis else 0 if variables(index) & batch else 2 for at, index in enumerate(indices)]
        steps.block_layout(sch, block, sorted(range(len(ranks)), key=ranks.__getitem__), {axis: width})
        sch.vectorize(loops[-1])
        if not home and not is_constant:
            use_threads(sch, loops[:-1], trips(*own) / 4)
        if is_shared and is_constant:
            self.weights = copy.stage.store.buffer
        elif home and self._lies_in_order(self.tiling, load):
            self.weights = load.buffer

    def unroll_and_prefetch(self) -> None:
        """Spend fewer instructions on the sum's last loop, and let the tiles of one block of weights fetch the next."""
        sch, tiling, knob = self.sch, self.tiling, self.options.knob
        if not (loops := [loop for loop in self.terms if most(sch.get(loop)) > 1]):
            return
        last, terms = sch.get(loops[-1]), 1
        updates = tiling.height * math.ceil(tiling.width / lanes(self.stage, self.target))
        is_short = most(last) * updates <= UNROLLED_UPDATES
        if len(loops) > 1 and is_fixed(last) and is_short:
            sch.unroll(loops.pop())
            terms = most(last)
        elif most(last) >= STREAMS:
            usual = 8 if is_short else 4 if updates <= 16 else 2
            sch.annotate(loops[-1], UNROLL_BY, knob("unroll", [usual, 1, 2, 4, 8]))
        if self.weights and not self.slabs and self.panel_width == tiling.width and knob("prefetch", [True, False]):
            # Each row of tiles fetches its share of the next block. Rows that vary are taken to be half as many.
            rows, line = list(map(sch.get, self.rows)), tiling.width * self.weights.dtype.bytes
            passes = trips(*rows) / (1 if is_fixed(*rows) else 2)
            block = line * trips(*self.stage.reduce) * most(sch.get(self.panels))
            sch.annotate(loops[-1], PREFETCH, (self.weights.name, math.ceil(terms * line / max(passes, 1)), block))


def _by_cache_lines(copy: Cursor, own: list[For], across: For, piece: Handle) -> list[Handle]:
    """An order for the loops of a copy into panels, with the vector loop last, that uses up each cache line at once.

    Rows and panels often lie a power of two apart, and few such lines stay in L1. `piece` was split from `across`.
    """
    (source,), width, last = copy.stage.loads, most(copy.sch.get(piece)), own[-1]
    line = CACHE_LINE // source.dtype.bytes
    inner = [piece]
    if across is not last and copy.stage.stride(source, last) == 1 and most(last) >= STREAMS * line and width > STREAMS:
        inner = [piece, *copy.split(last, line)]  # it transposes: read a line of each of the panel's rows
    elif across is last and own[:-1] and width < line and most(own[-2]) > STREAMS:
        inner = [*copy.split(own[-2], STREAMS), piece]  # a line serves several panels: take a few rows at a time
    return [*copy.handles(own), *inner]
