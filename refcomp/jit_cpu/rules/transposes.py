"""The rule for a matrix by a vector whose terms keep their order: small tiles are transposed in registers.

Lanes along a row would regroup its sum, and a row's bits would then differ from those that it gets within a larger
matrix product. So each lane takes a row of its own, as in a register tile, but the rows are still read in vectors.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import compress
from typing import Any

from refcomp.jit_cpu.rules.costs import PAGE, count, lanes, moving, price, tilings
from refcomp.jit_cpu.rules.moves import contract, current, local_sums, use_threads
from refcomp.jit_cpu.rules.rows import suits_rows
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library import patterns
from refcomp.schedule.library.patterns import Stage
from refcomp.schedule.library.rules import require
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import F32
from refcomp.spec.expr import Load, variables
from refcomp.support.errors import ScheduleError

TERMS = 4
"""The terms of each row in a tile. A load with this stride is a few shuffles."""
TILES = 4
"""How many tiles are taken along the same rows in turn: a cache line of float32, so that none is fetched twice."""
MOST_VECTORS = 4


def _copy(sch: Schedule, block: Any, stage: Stage, load: Load) -> Any:
    """A local copy of an operand with an axis for each loop that moves it, so that a tile of it is a small box."""
    used = [axis.value in variables(load) for axis in stage.block.axes]
    return sch.reindex_cache_read(block, load.buffer.name, "local", lambda *at: tuple(compress(at, used)))


def transposed_tiles(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A few vectors by a matrix whose rows run along the sum, where a packed copy would not pay."""
    require(patterns.contraction(stage) and stage.store.buffer.dtype is F32, "it is not a sum of float32 products")
    best = require(tilings(stage, target, options), "it has one output")[0]
    across, last, width = best.across, stage.reduce[-1], lanes(stage, target)
    turned = [load for load in stage.loads if load not in best.packed and price(stage, load, across, target) > width]
    require(turned and width >= TERMS and not suits_rows(stage, target, options), "it needs no transpose")
    whole = all(stage.stride(load, last) == 1 for load in turned)
    require(whole and len({load.buffer for load in stage.loads}) == 2, "it has no matrix with rows along the sum")
    require(count(last) >= TERMS * TILES and count(across) >= width, "it is too small")
    others = [loop for loop in stage.spatial if loop is not across]
    vectors = [loop for loop in others if count(loop) > 1 and not any(moving(load, [loop]) for load in turned)]
    vectors *= count(*vectors) <= MOST_VECTORS
    block = sch.get_block(stage.name)
    contract(sch, block, stage, target, options)
    finish = local_sums(sch, block, None)
    copies = [_copy(sch, block, stage, load) for load in turned]
    _, handles = current(sch, block)
    crowded = any((stage.stride(load, across) or 1) * load.dtype.bytes % PAGE == 0 for load in turned)
    waits = width <= 8 and not vectors and count(across) >= 2 * width  # on the latency of one chain of `fma`
    chains = options.knob("chains", [2 if waits and not crowded else 1, 1, 2, 4])
    panels, groups, lane = sch.split(handles[across.var], [None, chains, width])
    lines, tiles, term = sch.split(handles[last.var], [None, TILES, TERMS])
    outer = [*(handles[loop.var] for loop in others if loop not in vectors), panels]
    terms, inner = [*(handles[loop.var] for loop in stage.reduce[:-1]), lines], [handles[x.var] for x in vectors]
    sch.reorder(*outer, *terms, groups, tiles, term, *inner, lane)
    sch.reverse_compute_at(finish, panels)
    for copy in copies:
        sch.compute_at(copy, tiles)
        *rows, along = sch.get_loops(copy)[len(outer) + len(terms) + 2 :]
        for row in rows:
            sch.unroll(row)
        sch.vectorize(along)
    found, _ = current(sch, block)
    if found.stride(found.store, sch.get(lane)) != 1:
        axis = max(at for at, index in enumerate(found.store.indices) if sch.get(lane).var in variables(index))
        sch.transform_layout(block, ("write", 0), lambda *at: (*at[:axis], *at[axis + 1 :], at[axis]))
    for loop in (groups, tiles, term, *inner):
        sch.unroll(loop)
    sch.vectorize(lane)
    with suppress(ScheduleError):  # a sum that may be empty keeps its init where it is
        sch.decompose_reduction(block, terms[0])
    use_threads(sch, outer, count(*stage.loops) / TERMS)
    return f"{chains * width} rows at a time"
