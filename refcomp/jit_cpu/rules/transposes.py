"""The rule for a matrix by a vector whose terms keep their order: small tiles are transposed in registers.

Lanes along a row would regroup its sum, and a row's bits would then differ from those that it gets within a larger
matrix product. So each lane takes a row of its own, as in a register tile, but the rows are still read in vectors.
"""

from __future__ import annotations

from itertools import compress

from refcomp.jit_cpu.annotations import PREFETCH
from refcomp.jit_cpu.rules.costs import access_cost, aliases_in_l1, lanes, tilings, trips
from refcomp.jit_cpu.rules.rows import suits_rows
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Direct, Handle, Options, Schedule, Stage, is_fixed, require, steps
from refcomp.schedule.library.contractions import as_contraction, groups
from refcomp.schedule.library.patterns import indexed_by
from refcomp.spec.addresses import footprint
from refcomp.spec.dtypes import F32, HALVES
from refcomp.spec.expr import Load, variables

TERMS = 4
"""The float32 terms of each row in a tile, or pairs of 16-bit ones. A load with this stride is a few shuffles."""
TILES = 4
"""How many tiles are taken along the same rows in turn: a cache line, so that none is fetched twice."""
MOST_VECTORS = 4


def _copy(tiled: Direct, load: Load) -> Handle:
    """A local copy of an operand with an axis for each loop that moves it, so that a tile of it is a small box."""
    used = [axis.value in variables(load) for axis in tiled.stage.block.axes]
    return tiled.sch.reindex_cache_read(tiled.block, load.buffer.name, "local", lambda *at: tuple(compress(at, used)))


def transposed_tiles(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A few vectors by a matrix whose rows run along the sum, where a packed copy would not pay."""
    require(as_contraction(stage) and stage.store.buffer.dtype is F32, "it is not a sum of float32 products")
    require(not groups(stage), "it is in groups")
    found, width = require(tilings(stage, target, options), "it has one output"), lanes(stage, target)
    # A tile along a few vectors would leave most lanes idle.
    few = trips(*stage.spatial) <= MOST_VECTORS * max(map(trips, stage.spatial))
    best = next((tiling for tiling in found if not few or trips(tiling.across) >= width), found[0])
    across, last = best.across, stage.reduce[-1]
    # The operands that the best register tile would have to gather.
    matrices = [x for x in stage.loads if x not in best.packed and access_cost(stage, x, across, target) > width]
    require(matrices and width >= TERMS and not suits_rows(stage, target, options), "it needs no transpose")
    along_sum = all(stage.stride(load, last) == 1 for load in matrices)
    require(along_sum and len({x.buffer for x in stage.loads}) == 2, "it has no matrix with rows along the sum")
    terms = 2 * TERMS if all(load.dtype in HALVES for load in matrices) else TERMS
    require(trips(last) >= terms * TILES and trips(across) >= width, "it is too small")
    others = [loop for loop in stage.spatial if loop is not across]
    vectors = [loop for loop in others if trips(loop) > 1 and not any(indexed_by(load, [loop]) for load in matrices)]
    vectors *= trips(*vectors) <= MOST_VECTORS  # these loops join the tile, so that one transpose serves them all
    waits = width <= 8 and not vectors and trips(across) >= 2 * width  # on the latency of one chain of `fma`
    crowded = any(aliases_in_l1(stage, load, across) for load in matrices)
    chains = options.knob("chains", [2 if waits and not crowded else 1, 1, 2, 4])
    tiled = Direct(sch, stage, target.has_fma, with_epilogue=False)
    copies = [_copy(tiled, load) for load in matrices]
    (chain, lane), (tile, term) = tiled.split(across, chains, width), tiled.split(last, TILES, terms)
    outer = tiled.handles([*(loop for loop in others if loop not in vectors), across])
    tiled.arrange([chain, tile, term, *tiled.handles(vectors), lane], outer)
    tiled.fuse_epilogue()
    for copy in copies:
        sch.compute_at(copy, tile)
        loops = sch.get_loops(copy)
        steps.unroll(sch, loops[loops.index(tile) + 1 : -1])
        sch.vectorize(loops[-1])
    tiled.vector_kernel()
    matrix, size = matrices[0].buffer, chains * width * matrices[0].dtype.bytes
    in_order = is_fixed(last) and stage.stride(matrices[0], across) == trips(last)
    # Float32 by one vector goes as fast as memory does. With more work for each byte, the next rows can come meanwhile.
    pays = (terms > TERMS or bool(vectors)) and footprint(matrix) > target.l2_bytes // 4 > size * trips(last) // 2
    if in_order and options.knob("prefetch", [pays, not pays]):
        sch.annotate(tiled.steps[-1], PREFETCH, (matrix.name, size * TILES * terms, size * trips(last)))
    use_threads(sch, outer, trips(*stage.loops) / TERMS)
    return f"{chains * width} rows at a time"
