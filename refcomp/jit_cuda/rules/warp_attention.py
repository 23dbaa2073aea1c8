"""The rule for a tiled attention on a card with no wgmma, in the shape of FlashAttention-2 (Dao, 2023).

Each warp keeps the scores and sums of its queries in mma fragments, so warps meet only at the tiles of keys and values.
"""

from __future__ import annotations

from math import gcd

from refcomp.jit_cuda.rules.attention import Attention, bind_softmax, block_order, fetch_by, keep_in_fragments
from refcomp.jit_cuda.rules.loops import bind_blocks
from refcomp.jit_cuda.rules.tiles import ROUNDS
from refcomp.jit_cuda.rules.warps import multiply
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Options, Schedule, most, require, steps
from refcomp.schedule.pipelining import STAGES
from refcomp.spec.addresses import footprint
from refcomp.spec.expr import SWIZZLES
from refcomp.spec.ir import WARP

FETCHERS = 4
"""The fewest warps that fetch keys and values, though a few queries leave only one to multiply."""


def warp_attention(found: Attention, gpu: Gpu, options: Options, sch: Schedule) -> str:
    """A block takes a tile of queries, and all its threads fetch the keys and values ahead of their use."""
    require(not options.strict, ROUNDS)
    fetches = [sch.get_block(block.name) for block in (found.queries, found.keys, found.values)]
    queries, keys, values = tiles = [steps.result_of(sch, fetch) for fetch in fetches]
    *grid, step, _, _ = sch.get_loops(fetches[1])
    size, length = footprint(keys) + footprint(values), max(most(sch.get(step)), 1)
    room = (gpu.shared_bytes - footprint(queries)) // max(size, 1)
    require(room >= 1, "its tiles do not fit in shared memory")
    for fetch, tile in zip(fetches, tiles, strict=True):
        sch.set_scope(fetch, 0, "shared")
        sch.swizzle(fetch, 0, gcd(most(sch.get(sch.get_loops(fetch)[-1])) * tile.dtype.bytes, SWIZZLES[0]))
    keep_in_fragments(sch, found, "mma")
    multiply(sch, sch.get_block(found.scores.name), {queries.name: False, keys.name: False}, keys.dtype, gpu)
    multiply(sch, sch.get_block(found.sums.name), {values.name: True}, keys.dtype, gpu)
    bind_softmax(sch, found, "mma")
    places = (found.queries, 0), (found.scores, 1), (found.result, 0)
    warps = [sch.get_loops(sch.get_block(block.name))[found.depth + at] for block, at in places]
    count = most(sch.get(warps[0]))
    fetch_by(sch, fetches[0], {"threadIdx.x": WARP})
    for fetch in fetches[1:]:
        fetch_by(sch, fetch, {"threadIdx.y": max(count, FETCHERS), "threadIdx.x": WARP})
    for loop in warps:
        sch.bind(loop, "threadIdx.y")
    most_stages = min(room, length, 2 if "sm_80" in gpu.features else 1)
    if (stages := options.knob("stages", range(most_stages, 0, -1))) > 1:
        sch.annotate(step, STAGES, stages)
    bind_blocks(sch, steps.collapse(sch, block_order(sch, grid, step, size * length, 0, options)))
    return f"{queries.shape[0]}x{keys.shape[0]} tiles, {count} warps, {stages} stages"
