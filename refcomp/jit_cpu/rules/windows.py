"""The rules for sliding windows, such as depthwise convolutions and pools. Neighbouring outputs share their loads."""

from __future__ import annotations

import math
from itertools import product

from refcomp.jit_cpu.rules.arm_dots import UNROLLED_EPILOGUE
from refcomp.jit_cpu.rules.costs import lanes, operations, pieces, trips
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Direct, Options, Schedule, Stage, is_fixed, require, steps
from refcomp.schedule.library.patterns import indexed_by, private_producer, producer
from refcomp.spec.expr import Const, Load, Op, variables
from refcomp.spec.ir import For

VECTOR_SUMS, SCALAR_SUMS = 8, 6
"""The most accumulators of a tile: enough vectors to hide an update's latency, or what general registers can hold."""
VECTOR_TERM, SCALAR_TERM = 4, 8
"""The most operations in a term that is to be written out for each of them."""
WIDEST_WINDOW = 7
UNROLLED_TERMS = 10


def _pads_whole_pixels(pad: Stage) -> bool:
    """Whether a stage only puts a constant around an image, so that its test is the same for all channels."""
    match pad.store.value:
        case Op("if_then_else", (test, Load() as source, Const())):
            return pad.stride(source, pad.loops[-1]) == 1 and pad.loops[-1].var not in variables(test)
    return False


def channelwise(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A vector of channels for each of a few pixels. Padding is tested for as it is read, and never stored."""
    window, width = [loop for loop in stage.reduce if trips(loop) > 1], lanes(stage, target)
    require(window and len(stage.spatial) > 2 and width > 1, "it is no window over an image")
    *_, across, channels = stage.spatial
    images = [load for load in stage.loads if {across.var, window[-1].var} <= variables(load.indices[-2:-1])]
    apart = all(stage.stride(access, channels) == 1 for access in stage.accesses)
    require(images and apart and trips(channels) >= min(width, 8), "it does not slide along vectors of channels")
    require(is_fixed(*stage.reduce) and trips(*stage.reduce), "its window varies")
    require(trips(window[-1]) <= WIDEST_WINDOW and operations(stage) <= VECTOR_TERM, "its terms are too long")
    if (pad := private_producer(sch.func, images[0].buffer)) and _pads_whole_pixels(pad):
        sch.compute_inline(pad.name)

    def cost(pixels: int) -> float:  # a tile loads a few pixels past its own, and a ragged one is more code
        return math.ceil(trips(across) / pixels) * (pixels + 4) * (1.2 if trips(across) % pixels else 1)

    pixels = options.knob("pixels", sorted(range(1, VECTOR_SUMS + 1), key=cost)[:4])
    tiled = Direct(sch, stage, target.has_fma)
    tiled.arrange([*tiled.split(across, pixels), *tiled.split(channels, min(width, trips(channels)))])
    tiled.vectorize_epilogue(channels)
    tiled.vector_kernel()
    sch.unroll(tiled[window[-1]])  # with both loops written out, LLVM finds the loads that pixels share
    use_threads(sch, tiled.outer[:-1], trips(*stage.loops) / width)
    return tiled.describe(f"{pixels} pixels at a time")


def _distinct_loads(stage: Stage, unrolled: dict[For, int]) -> int:
    """How many different elements some loops read in so many iterations each."""
    total = 0
    for load in stage.loads:
        places = {0}
        for loop in indexed_by(load, unrolled):
            stride = stage.stride(load, loop) or 1 << 40  # what is not known shares nothing
            places = {place + stride * at for place in places for at in range(unrolled[loop])}
        total += len(places)
    return total


def scalar_window(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Any reduction on a core without vectors. Only the part of a padded input that a tile reads is made."""
    require(stage.reduce and stage.spatial, "it is not a reduction with several outputs")
    require(is_fixed(*stage.loops) and trips(*stage.loops), "its sizes are not fixed")
    require(operations(stage) <= SCALAR_TERM, "its terms are too long to write out")
    pads = [pad for load in stage.loads if (pad := producer(sch.func, load.buffer))]
    unrolled = options.knob("unroll", [UNROLLED_TERMS, 1, 4, 32])
    inner = {loop: trips(loop) for at, loop in enumerate(stage.reduce) if trips(*stage.reduce[at:]) <= unrolled}

    def cost(tile: tuple[For, int]) -> float:  # loads and loop overhead for each output, with a surcharge for code
        down, sizes = tile[0], pieces(trips(tile[0]), tile[1])
        return sum(_distinct_loads(stage, {**inner, down: n}) + 4 for n in sizes) / trips(down) * 1.1 ** len(set(sizes))

    tiles = sorted(product(reversed(stage.spatial), range(1, SCALAR_SUMS + 1)), key=cost)
    named = {f"{min(height, trips(down))} of {down.var.name}": (down, height) for down, height in tiles}
    down, height = named[options.knob("tile", named)]
    tiled = Direct(sch, stage, target.has_fma)
    tiled.arrange(tiled.split(down, min(height, trips(down))))
    finish = tiled.fuse_epilogue()
    for pad in pads:
        sch.compute_at(pad.name, tiled[down], preserve_unit_loops=True)
        sch.vectorize(sch.get_loops(pad.name)[-1])
    is_short = operations(tiled.epilogue) <= UNROLLED_EPILOGUE
    steps.unroll(sch, [*tiled.handles(inner), *tiled.tile, *(finish if is_short else ())])
    tiled.start_accumulators()
    return f"tiles of {height} of {down.var.name}"
