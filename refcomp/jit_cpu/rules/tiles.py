"""The rules that keep a tile of a reduction's outputs in registers: for contractions, and for windows such as pools."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY
from refcomp.jit_cpu.rules.costs import Tiling, count, lanes, moving, tilings
from refcomp.jit_cpu.rules.moves import contract, current, local_sums, use_threads
from refcomp.jit_cpu.rules.rows import suits_rows
from refcomp.jit_cpu.target import CACHE_LINE, CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library import patterns
from refcomp.schedule.library.patterns import Stage, most
from refcomp.schedule.library.rules import require
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import interval, quotient_or_remainder
from refcomp.spec.backend import Options
from refcomp.spec.expr import Buffer, Const, Load, Op, variables
from refcomp.spec.ir import Block, For, Store, written
from refcomp.spec.node import find
from refcomp.support.errors import ScheduleError

RUN = 2048
"""The bytes in a row that are enough for the hardware to fetch ahead."""
STREAMS = 8
"""How many rows it can follow at once."""
SHORT_SUM = 256
"""With no more terms than this, a tile's time depends on how well its results stream."""
FEW_TASKS = 8
"""With fewer blocks of panels than this, threads share the rows too."""
UNROLLED_UPDATES = 64
"""A short last loop of a sum is written out if that makes no more updates of registers than this."""
TILES = 12
"""How many register tiles the tuner may choose from."""


def contraction(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Matrix products and convolutions, in any layout."""
    require(patterns.contraction(stage), "it is not a sum of products")
    require(not suits_rows(stage, target, options), "a dot product for each output is quicker")
    return window(sch, stage, target, options)


def window(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Any reduction with several outputs. Each keeps the order of its terms."""
    require(stage.reduce, "it is not a reduction")
    block, after = sch.get_block(stage.name), patterns.epilogue(sch.func, stage)
    following = takewhile(lambda nest: stage.block not in find(nest, Block), reversed(sch.func.body))
    if after and written(tuple(following)) & {load.buffer for load in after.loads}:  # it needs a later result too
        after = None
    contract(sch, block, stage, target, options)
    _split_groups(sch, block)
    stage, _ = current(sch, block)
    require(count(*stage.spatial) > 1, "it has one output")
    best, *others = tilings(stage, target, options)[:TILES]
    tiling = options.knob("tile", [_narrowed(stage, best, target, options), best, *others])
    finish = local_sums(sch, block, after)
    outcome = f"{tiling}, with {after.name}" if after else str(tiling)
    stage, tiling, padding = _pad(sch, block, stage, tiling)
    nest = _Nest(sch, block, stage, tiling, target, options)
    sch.reverse_compute_at(finish, nest.blocks if nest.slabs else nest.panels)
    for load in tiling.packed:
        nest.pack(load, padding if load == tiling.shared else None)
    nest.vectorize(finish)
    with suppress(ScheduleError):  # a sum that may be empty keeps its init where it is
        sch.decompose_reduction(block, [*nest.slabs, *nest.reduce][0])
    nest.tighten(target)
    use_threads(sch, nest.shareable, tiling.cycles)
    return outcome


def _narrowed(stage: Stage, tiling: Tiling, target: CpuTarget, options: Options) -> Tiling:
    """A vector by a matrix that streams from memory goes best if the streams advance a cache line at a time."""
    if tiling.shared is None or tiling.packed or count(*stage.spatial) > count(tiling.across):
        return tiling
    streams = _blocking(stage, tiling, [], target, replace(options, decisions=None))[1]
    return replace(tiling, width=min(tiling.width, CACHE_LINE // tiling.shared.dtype.bytes)) if streams else tiling


def _pad(sch: Schedule, block: Any, before: Stage, tiling: Tiling) -> tuple[Stage, Tiling, Any]:
    """Fill a last panel whose width varies with zeros, to spare the sum its masks. Also returns the padding block."""
    vectors = [load for load in before.loads if moving(load, [tiling.across])]
    if isinstance(tiling.across.extent, Const) or vectors != [tiling.shared] or tiling.shared not in tiling.packed:
        return before, tiling, None
    if any(interval(loop.extent, {})[0] < 1 for loop in before.reduce):  # an empty sum leaves nothing to copy out
        return before, tiling, None
    try:
        sch.pad_einsum(block, [tiling.width if axis.value == tiling.across.var else 1 for axis in before.block.axes])
    except ScheduleError:  # an index of a window
        return before, tiling, None
    sch.compute_inline(*sch.get_consumers(block))
    stage, _ = current(sch, block)
    new: dict[Any, Any] = dict(
        zip((None, *before.loops, *before.loads), (None, *stage.loops, *stage.loads), strict=True)
    )
    fields = {name: new[getattr(tiling, name)] for name in ("across", "down", "shared")}
    tiling = replace(tiling, **fields, packed=tuple(new[load] for load in tiling.packed))
    return stage, tiling, sch.get_block(fields["shared"].buffer.name)


def _split_groups(sch: Schedule, block: Any) -> None:
    """Split a loop that an index divides, as a grouped convolution's channels, so that each access is linear."""
    stage, handles = current(sch, block)
    divided = dict(filter(None, (quotient_or_remainder(node, "floordiv") for node in find(stage.loads, Op))))
    for loop in stage.spatial:
        if loop.var in divided and isinstance(loop.extent, Const) and most(loop) % divided[loop.var] == 0:
            sch.split(handles[loop.var], [None, divided[loop.var]])


def _axis(access: Load | Store, loop: For) -> int:
    """The axis of an access that a loop moves."""
    return max(axis for axis, index in enumerate(access.indices) if loop.var in variables(index))


def _blocking(stage: Stage, tiling: Tiling, rows: list[For], target: CpuTarget, options: Options) -> tuple[int, int]:
    """How many panels make a block; and how many terms of a sum a slab, or 0 if a block takes them all."""
    shared, panels, terms = tiling.shared, math.ceil(count(tiling.across) / tiling.width), count(*stage.reduce)
    if shared is None or not terms:
        return 1, 0
    line, room, slab, height = tiling.width * shared.dtype.bytes, target.l2_bytes // 2, 0, count(*rows)
    fixed = all(isinstance(loop.extent, Const) for loop in stage.reduce)
    if shared in tiling.packed and shared.buffer.name in options.constants:
        batches = count(*stage.spatial) // (height * count(tiling.across))
        passing = [
            *(load.buffer for load in stage.loads if load != shared),
            *[stage.store.buffer] * (terms <= SHORT_SUM),
        ]
        others = sum(map(footprint, passing)) // batches
        room = 0 if others <= room else room if panels * terms * line <= room else room // 2
    elif panels * terms * line > room and fixed and stage.stride(shared, tiling.across) == 1:
        tasks = FEW_TASKS if shared in tiling.packed else 2  # enough blocks that each is packed when it is used
        longest = min(max(math.ceil(panels / tasks) * line, RUN // tasks * 2), 4 * RUN)
        run = min(max(room // 2 // height, RUN // 4), longest, panels * line)
        slab = room // run if shared in tiling.packed else STREAMS if height <= 16 and panels > 1 else 0
        slab *= terms > 2 * slab
        terms, room = (slab, slab * run) if slab else (terms, room)
    fitting = max(room // (terms * line), 1) if height > 1 or slab else 1
    fitting = options.knob("panels", [fitting, *(n for n in (1, 2, 4, 8, 16) if n < 2 * panels)])
    slabs = [n for n in (8, 64, 128, 256, 512) if fixed and 2 * n <= count(*stage.reduce)]
    return math.ceil(panels / math.ceil(panels / fitting)), options.knob("slab", [slab, 0, *slabs])


def _whole_lines(
    sch: Schedule, copy: Stage, own: list[For], loops: list[Any], at: int, piece: Any
) -> tuple[list[Any], Any]:
    """The outer loops and the vector loop of a copy into panels, so that it is done with each cache line at once.

    Rows and panels often lie a power of two apart, and few such lines stay in L1. `loops[at]` and `piece` are the two
    parts of `own[at]`.
    """
    (source,), width = copy.loads, most(sch.get(piece))
    line, last = CACHE_LINE // source.dtype.bytes, len(own) - 1
    if at < last and copy.stride(source, own[last]) == 1 and most(own[last]) >= STREAMS * line and width > STREAMS:
        lines, run = sch.split(loops[last], [None, line])
        return [*loops[:last], lines, piece], run
    if at == last > 0 and width < line and most(own[last - 1]) > STREAMS:
        groups, rows = sch.split(loops[last - 1], [None, STREAMS])
        return [*loops[: last - 1], groups, loops[last], rows], piece
    return loops, piece


class _Nest:
    """The loops of a tiled reduction. From the outside in: batch, blocks, slabs, rows, panels, reduce and tile.

    A panel is the part of the shared operand that one column of tiles reads. A block is as many panels as stay in L2
    while the rows, which do not move that operand, run past them. Where that is few, a sum is taken in slabs.
    """

    def __init__(
        self, sch: Schedule, block: Any, stage: Stage, tiling: Tiling, target: CpuTarget, options: Options
    ) -> None:
        self.sch, self.block, self.stage, self.tiling, self.options = sch, block, stage, tiling, options
        _, handles = current(sch, block)
        others = [loop for loop in stage.spatial if loop is not tiling.across]
        self.batch = others if tiling.shared is None else moving(tiling.shared, others)
        rows = [loop for loop in others if loop not in self.batch]
        panels, slab = _blocking(stage, tiling, rows, target, options)
        columns, *self.tile = sch.split(handles[tiling.across.var], [None, tiling.width])
        self.strip = tiling.width
        self.weights: Buffer | None = None
        vector = lanes(stage, target)
        if tiling.shared in tiling.packed and count(*rows) <= tiling.height and tiling.width % vector == 0:
            self.strip = options.knob("strip", [vector, tiling.width])  # memory is quicker read in several streams
            self.tile = sch.split(self.tile[0], [None, self.strip])
        whole = panels >= most(sch.get(columns))  # a split would leave empty panels where the extent varies
        self.blocks, self.panels = (
            (sch.add_unit_loop(columns), columns) if whole else sch.split(columns, [None, panels])
        )
        if tiling.down:
            handles[tiling.down.var], row = sch.split(handles[tiling.down.var], [None, tiling.height])
            self.tile.insert(0, row)
        self.slabs = []
        if slab:
            first = next(loop for loop in stage.reduce if most(loop) > 1)
            parts = min(math.ceil(count(*stage.reduce) / slab), most(first))
            *self.slabs, handles[first.var] = sch.split(handles[first.var], [None, math.ceil(most(first) / parts)])
        self.outer = [*(handles[loop.var] for loop in self.batch), self.blocks]
        self.rows, self.reduce = ([handles[loop.var] for loop in loops] for loops in (rows, stage.reduce))
        sch.reorder(*self.outer, *self.slabs, *self.rows, self.panels, *self.reduce, *self.tile)
        blocks, passes = (count(*map(sch.get, loops)) for loops in (self.outer, self.rows))
        self.many = blocks >= FEW_TASKS or passes < FEW_TASKS * (blocks if slab else 1)
        self.shareable = self.outer if self.many else self.rows if slab else [*self.outer, *self.rows]

    def tighten(self, target: CpuTarget) -> None:
        """Spend fewer instructions on the sum's last loop, and let the tiles of one block of weights fetch the next."""
        sch, tiling = self.sch, self.tiling
        loops = [loop for loop in self.reduce if most(sch.get(loop)) > 1]
        if not target.has_caches or not loops or not patterns.contraction(self.stage):
            return
        last, terms = sch.get(loops[-1]), 1
        updates = tiling.height * math.ceil(tiling.width / lanes(self.stage, target))
        if len(loops) > 1 and last.extent == Const(most(last)) and most(last) * updates <= UNROLLED_UPDATES:
            sch.unroll(loops.pop())
            terms = most(last)
        elif most(last) >= STREAMS:
            usual = 8 if most(last) * updates <= UNROLLED_UPDATES else 4 if updates <= 16 else 2
            sch.annotate(loops[-1], UNROLL_BY, self.options.knob("unroll", [usual, 1, 2, 4, 8]))
        if (
            self.weights
            and not self.slabs
            and self.strip == tiling.width
            and self.options.knob("prefetch", [True, False])
        ):
            rows, line = list(map(sch.get, self.rows)), tiling.width * self.weights.dtype.bytes
            passes = count(*rows) / (2 if variables(loop.extent for loop in rows) else 1)
            block = line * count(*self.stage.reduce) * most(sch.get(self.panels))
            sch.annotate(loops[-1], PREFETCH, (self.weights.name, math.ceil(terms * line / max(passes, 1)), block))

    def vectorize(self, finish: Any) -> None:
        """Make the tile contiguous along its vector loop, and read it out in the same vectors."""
        sch, vector = self.sch, self.sch.get(self.tile[-1])
        (stage, _), (after, handles) = current(sch, self.block), current(sch, finish)
        axis, own = _axis(stage.store, vector), [loop for loop in after.loops if loop not in stage.loops]
        tile = next(load for load in after.loads if load.buffer == stage.store.buffer)
        along = next(loop for loop in reversed(own) if loop.var in variables(tile.indices[axis]))
        if stage.stride(stage.store, vector) != 1:
            sch.transform_layout(self.block, ("write", 0), lambda *at: (*at[:axis], *at[axis + 1 :], at[axis]))
        if along is not own[-1]:
            sch.reorder(*(handles[loop.var] for loop in own if loop is not along), handles[along.var])
        for loop in self.tile[:-1]:
            sch.unroll(loop)
        sch.vectorize(self.tile[-1])
        sch.vectorize(handles[along.var])

    def pack(self, load: Load, padding: Any) -> None:
        """Copy an operand into panels: a block at a time if threads share the blocks, and otherwise all at first.

        A graph does the latter at build time for a constant.
        """
        sch, tiling, name = self.sch, self.tiling, load.buffer.name
        along, width = (tiling.across, self.strip) if load == tiling.shared else (tiling.down, tiling.height)
        reads = [each for each in current(sch, self.block)[0].loads if each.buffer.name == name]
        if along is None or not reads:  # both factors are one buffer, which is packed already
            return
        axis, copy = _axis(load, along), sch.cache_read(self.block, name, "global", [self.block])
        if padding:
            sch.compute_inline(padding)
        home = [*self.outer, *self.slabs] if self.many and len(reads) == 1 and load == tiling.shared else []
        if home and name not in self.options.constants:
            sch.compute_at(copy, home[-1])
        stage, handles = current(sch, copy)
        own = [loop for loop in stage.loops if handles[loop.var] not in home]
        loops = [handles[loop.var] for loop in own]
        at = max(at for at, loop in enumerate(own) if loop.var in variables(stage.store.indices[axis]))
        loops[at], vector = sch.split(loops[at], [None, width])
        if name not in self.options.constants:
            loops, vector = _whole_lines(sch, stage, own, loops, at, vector)
        if [*loops, vector] != sch.get_loops(copy)[-len(loops) - 1 :]:
            sch.reorder(*loops, vector)
        batch = {loop.var for loop in self.batch}
        first = [a for a, index in enumerate(load.indices) if a != axis and variables(index) & batch]
        rest = [a for a in range(len(load.indices)) if a != axis and a not in first]
        sch.transform_layout(  # in the order of use
            copy,
            ("write", 0),
            lambda *i: (*(i[a] for a in first), i[axis] // width, *(i[a] for a in rest), i[axis] % width),
        )
        sch.vectorize(vector)
        if not home and name not in self.options.constants:
            use_threads(sch, loops, count(*own) / 4)
        if load == tiling.shared and name in self.options.constants:
            self.weights = stage.store.buffer
