"""Which convolutions gain from Winograd's algorithm, and the rule for its transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from refcomp.jit_cpu.rules.costs import count, lanes
from refcomp.jit_cpu.rules.moves import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.patterns import Stage
from refcomp.schedule.rules import require
from refcomp.spec.affine import interval
from refcomp.spec.backend import Options
from refcomp.spec.tensor import Tensor

COLD_BYTES = 5
"""How many bytes of weights arrive from memory in a cycle."""
TRANSFORM_CYCLES = 12
"""What it takes to bring one vector to or from Winograd's domain, while that stays in the caches."""
CACHED_BYTES = 8 << 20
"""What a core can count on in the last cache. More than this is fetched, written back and fetched again."""


def tile_for(target: CpuTarget, y: Tensor, channels: int) -> int | None:
    """The quickest tile for a 3x3 convolution with the result `y`, or None if that is the direct sum."""
    batch, (height, width, outputs), lanes = interval(y.buffer.shape[0], {})[0], y.shape[1:], target.lanes([y.dtype])

    def cycles(tile: int) -> float:
        tiles = max(batch, 1) * math.ceil(height / tile) * math.ceil(width / tile)
        ins, outs = math.ceil(channels / lanes), math.ceil(outputs / lanes)
        arithmetic, fetching = tiles * channels * outs / 2, channels * outputs * y.dtype.bytes / COLD_BYTES
        vectors = tiles * (ins + outs) * (tile > 1)
        spills = (tile + 2) ** 2 * vectors * target.vector_bytes > CACHED_BYTES
        transforms = vectors * (TRANSFORM_CYCLES + spills * 3 * target.vector_bytes / COLD_BYTES)
        return (tile + 2) ** 2 * (max(arithmetic, fetching) + transforms)

    best = min((1, 2, 4), key=cycles)
    return best if best > 1 else None


def _one_pass(sch: Schedule, loops: Sequence[Any], width: int, shares: bool = True) -> None:
    """Vectors along the last of some loops. If the first `shares` its loads, it is written out within them."""
    first, *others, channels = loops
    vectors, lane = sch.split(channels, [None, width])
    if shares:
        sch.reorder(*others, vectors, lane, first)
        sch.unroll(first)
    sch.vectorize(lane)


def winograd(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Both passes of a transform, for one tile and a block of channels at a time, so that they meet in L1."""
    inward = stage.name == "to_winograd"
    require((inward or stage.name == "from_winograd") and stage.store.buffer in sch.func.scratch, "it is no transform")
    first, channels = sch.get_block(stage.name), count(stage.loops[-1])
    *loops, c = sch.get_loops(sch.get_consumers(first)[0])
    require(len(loops) == (5 if inward else 3), "it is no transform")
    width = min(lanes(stage, target), channels)
    parts = math.ceil(channels / options.knob("channels", (128, 64, 256, 512)))
    blocks, c = sch.split(c, [None, math.ceil(channels / parts / width) * width])
    if inward:
        a, b, *outer = loops
    else:
        (down, a), (across, b) = (sch.split(loop, [None, count(stage.loops[0])]) for loop in loops[1:])
        outer = [loops[0], down, across]
    sch.reorder(*outer, blocks, a, b, c)
    sch.compute_at(first, blocks, preserve_unit_loops=True)
    _one_pass(sch, sch.get_loops(first)[len(outer) + 1 :], width)
    _one_pass(sch, [b, c], width, inward)
    use_threads(sch, [*outer, blocks], count(*stage.loops))
    return "a tile at a time"
