"""The rule for convolutions that are depthwise or in small groups: so few channels mix that no matmul tile helps."""

from __future__ import annotations

from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads
from refcomp.jit_cuda.rules.threads import BUSY, SIZES
from refcomp.jit_cuda.rules.tiles import MOST_TAPS, in_small_groups
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Direct, Options, Schedule, Stage, is_fixed, most, require, steps, volume
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import private_producer

MOST_UNROLLED = 640
"""How many multiply-adds a thread has in straight-line code."""


def depthwise(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread sums a few channels of some neighbouring pixels, in registers and in the order written.

    Neighbouring threads take neighbouring channels, so loads coalesce. The pixels' windows overlap, so a thread copies
    each row of them to registers once: 8 pixels of a 7-tap row need 14 loads, not 56.
    """
    found = require(as_contraction(stage := steps.by_groups(sch, stage)), "not a sum of products")
    channel, pixels = stage.spatial[-1:], found.rows or found.columns
    apart = channel and channel[0] in found.batch and pixels and not (found.rows and found.columns)
    require(apart or in_small_groups(found), "channels mix")
    taps = [loop for loop in stage.reduce if most(loop) > 1]
    require(taps and is_fixed(*taps) and volume(taps) <= MOST_TAPS, "it slides no small window")
    require(volume(stage.spatial) >= BUSY // 8, "it has too few outputs")
    widest = access_width(found.left.dtype, most(channel[0]) if is_fixed(*channel) else 1)
    lanes = options.knob("channels", [n for n in (4, 2, 1, 8) if n <= widest] if apart else [most(channel[0])])
    # The longest run that wastes no work at the end of a row, and leaves enough threads.
    runs = [n for n in (8, 7, 6, 5, 4, 3, 2) if most(pixels[-1]) % n == 0 or (n == 4 and most(pixels[-1]) > 16)]
    run = options.knob("pixels", [*(n for n in runs if volume(stage.spatial) >= BUSY // 2 * n * lanes), 1, *runs])
    image, sums = (found.left if found.rows else found.right).buffer, Direct(sch, stage, fma=True)
    padding = private_producer(sch.func, image)
    row = sch.get_block(padding.name) if padding else sch.cache_read(sums.block, image.name, "local")
    sch.set_scope(row, 0, "local")
    sums.arrange([*sums.split(pixels[-1], run), *sums.split(channel[0], lanes)])
    sums.outer = bind_threads(sch, sums.outer, {"threadIdx.x": options.knob("threads", [128, *SIZES])})
    across = 1 if apart or stage.stride(found.left, taps[-1]) != 1 else 2  # a row's taps, and the channels of each
    place = sums[taps[-1 - across]] if len(taps) > across else sums.outer[-1]
    sch.compute_at(row, place, preserve_unit_loops=True)
    depth = sch.get_loops(row).index(place) + 1
    for *outer, lane in (sch.get_loops(row)[depth:], sums.fuse_epilogue(), sums.tile):
        steps.unroll(sch, outer)
        sch.vectorize(lane)
    whole = volume(taps) * run * lanes <= MOST_UNROLLED
    steps.unroll(sch, sums.handles(taps if whole else taps[-across:]))
    steps.unroll(sch, sums.start_accumulators())
    bind_blocks(sch, sums.outer[:-1])
    return sums.describe(f"{run} pixels by {lanes} channels a thread")
