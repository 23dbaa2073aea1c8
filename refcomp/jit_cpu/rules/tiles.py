"""The rules that keep a tile of a reduction's outputs in registers: for contractions, and for windows such as pools."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

from refcomp.jit_cpu.emitter import PREFETCH
from refcomp.jit_cpu.rules.costs import Tiling, best_tiling, count, moving
from refcomp.jit_cpu.rules.moves import contract, current, use_threads
from refcomp.jit_cpu.rules.rows import suits_rows
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule, patterns
from refcomp.schedule.patterns import Stage, most
from refcomp.schedule.rules import require
from refcomp.spec.access import footprint
from refcomp.spec.affine import quotient_or_remainder
from refcomp.spec.backend import Options
from refcomp.spec.errors import ScheduleError
from refcomp.spec.expr import Const, Load, Op, variables
from refcomp.spec.ir import For, Store
from refcomp.spec.node import find

FEW_TASKS = 8
"""With fewer blocks of panels than this, threads share the rows too."""


def contraction(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Matrix products and convolutions, in any layout."""
    require(patterns.contraction(stage), "it is not a sum of products")
    require(not suits_rows(stage, target, options), "a dot product for each output is quicker")
    return window(sch, stage, target, options)


def window(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Any reduction with several outputs. Each keeps the order of its terms."""
    require(stage.reduce, "it is not a reduction")
    block, after = sch.get_block(stage.name), patterns.epilogue(sch.func, stage)
    contract(sch, block, stage, target, options)
    _split_groups(sch, block)
    stage, _ = current(sch, block)
    require(count(*stage.spatial) > 1, "it has one output")
    tiling = best_tiling(stage, target, options)
    assert tiling
    finish = sch.get_block(after.name) if after else sch.cache_write(block, 0, "local")
    nest = _arrange(sch, block, stage, tiling, target, options)
    sch.reverse_compute_at(finish, nest.panels)
    shareable = [*nest.batch, nest.blocks, *nest.rows]
    if tiling.packed:
        shareable = _pack(sch, block, tiling, nest, target, options) or shareable
    _vectorize_tile(sch, block, finish, nest)
    with suppress(ScheduleError):  # a sum that may be empty keeps its init where it is
        sch.decompose_reduction(block, nest.reduce[0])
    use_threads(sch, shareable, tiling.cycles)
    return f"{tiling}, with {after.name}" if after else str(tiling)


def _split_groups(sch: Schedule, block: Any) -> None:
    """Split a loop that an index divides, as a grouped convolution's channels, so that each access is linear."""
    stage, handles = current(sch, block)
    divided = dict(filter(None, (quotient_or_remainder(node, "floordiv") for node in find(stage.loads, Op))))
    for loop in stage.spatial:
        if loop.var in divided and isinstance(loop.extent, Const) and most(loop) % divided[loop.var] == 0:
            sch.split(handles[loop.var], [None, divided[loop.var]])


class _Nest(NamedTuple):
    """The loops of a tiled reduction, outermost first. The last of the `tile` is its vector loop.

    A panel is the part of the shared operand that one column of tiles reads. A block is as many panels as stay in L2
    while the `rows`, which do not move that operand, run past them.
    """

    batch: list[Any]
    blocks: Any
    rows: list[Any]
    panels: Any
    reduce: list[Any]
    tile: list[Any]


def _block_size(stage: Stage, tiling: Tiling, rows: int, target: CpuTarget, options: Options) -> int:
    """How many panels make a block."""
    panels = math.ceil(count(tiling.across) / tiling.width)
    if tiling.shared is None or rows == 1:
        return 1
    panel_bytes = max(count(*stage.reduce), 1) * tiling.width * tiling.shared.dtype.bytes
    room = target.l2_bytes // 2
    if tiling.packed and tiling.shared.buffer.name in options.constants:
        others = sum(footprint(load.buffer) for load in stage.loads if load != tiling.shared)
        room = 0 if others <= room else room if panels * panel_bytes <= room else room // 2
    return math.ceil(panels / math.ceil(panels / max(room // panel_bytes, 1)))


def _arrange(sch: Schedule, block: Any, stage: Stage, tiling: Tiling, target: CpuTarget, options: Options) -> _Nest:
    _, handles = current(sch, block)
    others = [loop for loop in stage.spatial if loop is not tiling.across]
    batch = others if tiling.shared is None else moving(tiling.shared, others)
    rows = [loop for loop in others if loop not in batch]
    columns, vector = sch.split(handles[tiling.across.var], [None, tiling.width])
    blocks, panels = sch.split(columns, [None, _block_size(stage, tiling, count(*rows), target, options)])
    tile = [vector]
    if tiling.down:
        handles[tiling.down.var], row = sch.split(handles[tiling.down.var], [None, tiling.height])
        tile.insert(0, row)
    outer, middle, inner = ([handles[loop.var] for loop in loops] for loops in (batch, rows, stage.reduce))
    sch.reorder(*outer, blocks, *middle, panels, *inner, *tile)
    return _Nest(outer, blocks, middle, panels, inner, tile)


def _axis(access: Load | Store, loop: For) -> int:
    """The axis of an access that a loop moves."""
    return max(axis for axis, index in enumerate(access.indices) if loop.var in variables(index))


def _vectorize_tile(sch: Schedule, block: Any, finish: Any, nest: _Nest) -> None:
    """Make the tile contiguous along its vector loop, and read it out in the same vectors."""
    (stage, _), (after, handles), vector = current(sch, block), current(sch, finish), sch.get(nest.tile[-1])
    axis, own = _axis(stage.store, vector), after.loops[len(nest.batch) + len(nest.rows) + 2 :]
    tile = next(load for load in after.loads if load.buffer == stage.store.buffer)
    along = next(loop for loop in reversed(own) if loop.var in variables(tile.indices[axis]))
    if stage.stride(stage.store, vector) != 1:
        sch.transform_layout(block, ("write", 0), lambda *at: (*at[:axis], *at[axis + 1 :], at[axis]))
    if along is not own[-1]:
        sch.reorder(*(handles[loop.var] for loop in own if loop is not along), handles[along.var])
    for loop in nest.tile[:-1]:
        sch.unroll(loop)
    sch.vectorize(nest.tile[-1])
    sch.vectorize(handles[along.var])


def _pack(sch: Schedule, block: Any, tiling: Tiling, nest: _Nest, target: CpuTarget, options: Options) -> list[Any]:
    """Copy the shared operand into panels: a block at a time if threads can share the blocks, or else all at first.

    A graph does the latter at build time for a constant. Returns the loops that threads should share, if not all.
    """
    assert tiling.shared is not None
    name, axis, width = tiling.shared.buffer.name, _axis(tiling.shared, tiling.across), tiling.width
    reads = [load for load in current(sch, block)[0].loads if load.buffer.name == name]
    copy, outer = sch.cache_read(block, name, "global"), [*nest.batch, nest.blocks]
    many = count(*map(sch.get, outer)) >= FEW_TASKS
    by_block = many and name not in options.constants and len(reads) == 1
    if by_block:
        sch.compute_at(copy, nest.blocks)
    stage, handles = current(sch, copy)
    own = stage.loops[len(outer) * by_block :]
    loops = [handles[loop.var] for loop in own]
    at = next(at for at, loop in enumerate(own) if loop.var in variables(stage.store.indices[axis]))
    loops[at], vector = sch.split(loops[at], [None, width])
    sch.reorder(*loops, vector)
    sch.transform_layout(copy, ("write", 0), lambda *i: (i[axis] // width, *i[:axis], *i[axis + 1 :], i[axis] % width))
    sch.vectorize(vector)
    if name not in options.constants:
        use_threads(sch, [] if by_block else loops, count(*own) / 4)
        return outer if by_block else []
    if many:  # weights arrive cold, so the tiles of one block fetch the next between them
        passes = count(*map(sch.get, nest.rows)) // (
            1 if all(isinstance(sch.get(r).extent, Const) for r in nest.rows) else 2
        )
        step = math.ceil(width * tiling.shared.dtype.bytes / max(passes, 1))
        sch.annotate(nest.blocks, PREFETCH, (current(sch, copy)[0].store.buffer.name, step))
    return outer if many else []
