"""The rule for a matrix by a vector whose terms keep their order: small tiles are transposed in registers.

Lanes along a row would regroup its sum, and a row's bits would then differ from those that it gets within a larger
matrix product. So each lane takes a row of its own, as in a register tile, but the rows are still read in vectors.
"""

from __future__ import annotations

from itertools import compress

from refcomp.jit_cpu.rules.costs import access_cost, aliases_in_l1, lanes, tilings, trips
from refcomp.jit_cpu.rules.rows import suits_rows
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Direct, Handle, Options, Schedule, Stage, require, steps
from refcomp.schedule.library.contractions import as_contraction, groups
from refcomp.schedule.library.patterns import indexed_by
from refcomp.spec.dtypes import F32
from refcomp.spec.expr import Load, variables

TERMS = 4
"""The terms of each row in a tile. A load with this stride is a few shuffles."""
TILES = 4
"""How many tiles are taken along the same rows in turn: a cache line of float32, so that none is fetched twice."""
MOST_VECTORS = 4


def _copy(tiled: Direct, load: Load) -> Handle:
    """A local copy of an operand with an axis for each loop that moves it, so that a tile of it is a small box."""
    used = [axis.value in variables(load) for axis in tiled.stage.block.axes]
    return tiled.sch.reindex_cache_read(tiled.block, load.buffer.name, "local", lambda *at: tuple(compress(at, used)))


def transposed_tiles(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A few vectors by a matrix whose rows run along the sum, where a packed copy would not pay."""
    require(as_contraction(stage) and stage.store.buffer.dtype is F32, "it is not a sum of float32 products")
    require(not groups(stage), "it is in groups")
    best = require(tilings(stage, target, options), "it has one output")[0]
    across, last, width = best.across, stage.reduce[-1], lanes(stage, target)
    # The operands that the best register tile would have to gather.
    matrices = [x for x in stage.loads if x not in best.packed and access_cost(stage, x, across, target) > width]
    require(matrices and width >= TERMS and not suits_rows(stage, target, options), "it needs no transpose")
    along_sum = all(stage.stride(load, last) == 1 for load in matrices)
    require(along_sum and len({x.buffer for x in stage.loads}) == 2, "it has no matrix with rows along the sum")
    require(trips(last) >= TERMS * TILES and trips(across) >= width, "it is too small")
    others = [loop for loop in stage.spatial if loop is not across]
    vectors = [loop for loop in others if trips(loop) > 1 and not any(indexed_by(load, [loop]) for load in matrices)]
    vectors *= trips(*vectors) <= MOST_VECTORS  # these loops join the tile, so that one transpose serves them all
    waits = width <= 8 and not vectors and trips(across) >= 2 * width  # on the latency of one chain of `fma`
    crowded = any(aliases_in_l1(stage, load, across) for load in matrices)
    chains = options.knob("chains", [2 if waits and not crowded else 1, 1, 2, 4])
    tiled = Direct(sch, stage, target.has_fma, with_epilogue=False)
    copies = [_copy(tiled, load) for load in matrices]
    (chain, lane), (tile, term) = tiled.split(across, chains, width), tiled.split(last, TILES, TERMS)
    outer = tiled.handles([*(loop for loop in others if loop not in vectors), across])
    tiled.arrange([chain, tile, term, *tiled.handles(vectors), lane], outer)
    tiled.fuse_epilogue()
    for copy in copies:
        sch.compute_at(copy, tile)
        loops = sch.get_loops(copy)
        steps.unroll(sch, loops[loops.index(tile) + 1 : -1])
        sch.vectorize(loops[-1])
    tiled.vector_kernel()
    use_threads(sch, outer, trips(*stage.loops) / TERMS)
    return f"{chains * width} rows at a time"
