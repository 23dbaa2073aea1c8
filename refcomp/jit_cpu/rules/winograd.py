"""Which convolutions gain from Winograd's algorithm, and the rule for its transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from refcomp.jit_cpu.rules.costs import lanes, trips
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Handle, Options, Schedule, Stage, require
from refcomp.schedule.library.patterns import consumer, producer
from refcomp.spec.affine import interval
from refcomp.spec.expr import Const, variables
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Tensor

COLD_BYTES = 5
"""How many bytes of weights arrive from memory in a cycle."""
TRANSFORM_CYCLES = 12
"""What it takes to bring one vector to or from Winograd's domain, while that stays in the caches."""
CACHED_BYTES = 8 << 20
"""What a core can count on in the last cache. More than this is fetched, written back and fetched again."""
LEAST_PRODUCTS = 24
"""How many products each transformed value must take part in, for tiles of 2 to pay whatever the image."""


def tile_for(target: CpuTarget, y: Tensor, channels: int, fast_math: bool) -> int | None:
    """The quickest tile for a 3x3 convolution with the result `y`, or None if that is the direct sum.

    The choice changes the bits, so by default it follows the channels alone: not the batch, the image or the target.
    """
    if not fast_math:
        return 2 if channels * y.shape[-1] >= LEAST_PRODUCTS * (channels + y.shape[-1]) else None
    batch, height, width, outputs = (interval(extent, {})[0] for extent in y.buffer.shape)  # the least that they can be
    lanes = target.lanes([y.dtype])

    def cycles(tile: int) -> float:
        # F(m x m, 3 x 3) (Lavin and Gray, 2016) takes (m + 2)^2 matmuls over the tiles. With m = 1 that is the 9
        # of the direct sum, which has no transforms.
        tiles = max(batch, 1) * math.ceil(height / tile) * math.ceil(width / tile)
        ins, outs = math.ceil(channels / lanes), math.ceil(outputs / lanes)
        arithmetic, fetching = tiles * channels * outs / 2, channels * outputs * y.dtype.bytes / COLD_BYTES
        vectors = tiles * (ins + outs) * (tile > 1)
        spills = (tile + 2) ** 2 * vectors * target.vector_bytes > CACHED_BYTES
        transforms = vectors * (TRANSFORM_CYCLES + spills * 3 * target.vector_bytes / COLD_BYTES)
        return (tile + 2) ** 2 * (max(arithmetic, fetching) + transforms)

    best = min((1, 2, 4), key=cycles)
    return best if best > 1 else None


def _one_pass(sch: Schedule, loops: Sequence[Handle], width: int) -> None:
    """Vectors along the last of some loops. The first picks a row of the matrix, and is written out within them."""
    first, *others, channels = loops
    vectors, lane = sch.split(channels, [None, width])
    sch.reorder(*others, vectors, lane, first)
    sch.unroll(first)
    sch.vectorize(lane)


def _second_pass(func: Func, first: Stage) -> Stage | None:
    """The stage that finishes a transform, if `first` starts one: its first loop picks a way to combine the same loads.

    Pixels become tiles through nests of 5 and 6 loops, and tiles become pixels through 6 and 4.
    """
    second = consumer(func, first.store.buffer) if producer(func, first.store.buffer) else None
    if not second or (len(first.loops), len(second.loops)) not in ((5, 6), (6, 4)):
        return None
    row = first.loops[0]
    picks = row.var in first.value_vars - variables(first.loads) and row.extent in (Const(2), Const(4), Const(6))
    return second if picks and trips(*first.loops) else None


def winograd(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Both passes of a transform, for one tile and a block of channels at a time, so that they meet in L1."""
    second = require(_second_pass(sch.func, stage), "it is no transform")
    first, channels, inward = sch.get_block(stage.name), trips(stage.loops[-1]), len(second.loops) > len(stage.loops)
    *loops, c = sch.get_loops(second.name)
    width = min(lanes(stage, target), channels)
    parts = math.ceil(channels / options.knob("channels", (128, 64, 256, 512)))
    blocks, c = sch.split(c, [None, math.ceil(channels / parts / width) * width])
    if inward:  # a and b are the place within a tile, which the input's transform has as its first loops
        a, b, *outer = loops
    else:  # the output's transform runs over pixels
        (down, a), (across, b) = (sch.split(loop, [None, trips(stage.loops[0])]) for loop in loops[1:])
        outer = [loops[0], down, across]
    sch.reorder(*outer, blocks, a, b, c)
    sch.compute_at(first, blocks, preserve_unit_loops=True)
    _one_pass(sch, sch.get_loops(first)[len(outer) + 1 :], width)
    _one_pass(sch, [b, c], width)
    use_threads(sch, [*outer, blocks], trips(*stage.loops))
    return "a tile at a time"
