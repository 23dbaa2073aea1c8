"""Steps that bring an awkward convolution into the form that the tile rules take."""

from __future__ import annotations

from math import ceil

from refcomp.jit_cuda.rules.gemm import piece_length
from refcomp.jit_cuda.rules.loops import access_width
from refcomp.jit_cuda.rules.threads import thread_per_output
from refcomp.jit_cuda.rules.tiles import worth_tiling
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Options, Schedule, is_fixed, most, require, steps, volume
from refcomp.schedule.library.contractions import TERM, Contraction
from refcomp.schedule.library.patterns import private_producer, stage_named
from refcomp.spec.addresses import footprint

OVERLAP = 1.5
"""Unless the windows together are so many times the size of the image, they are themselves the better copy."""


def with_wide_pixels(sch: Schedule, found: Contraction, least_bytes: int, gpu: Gpu, options: Options) -> Contraction:
    """Copy an image whose pixels cannot be fetched in wide pieces, with zeros after the last channel if need be.

    A convolution fetches each pixel once for each tap, so one more pass over the image costs less than narrow fetches.
    A pixel that fits in a piece of under 16 bytes, but `least_bytes` or more, is padded to that: RGB gets 4 channels.
    """
    stage, channel, image = found.stage, found.axes[TERM][-1], found.image
    if image is None or not is_fixed(channel) or stage.stride(image, channel) != 1:
        return found
    fitting = max(1 << (most(channel) - 1).bit_length(), least_bytes // image.dtype.bytes)
    piece = min(access_width(image.dtype), fitting)
    windows = volume((*found.batch, *(found.rows if image == found.left else found.columns), *stage.reduce))
    copied = footprint(image.buffer) // image.dtype.bytes * ceil(most(channel) / piece) * piece / most(channel)
    if windows < OVERLAP * copied:
        return found
    if most(channel) % piece and channel.var in image.indices:
        sch.pad_einsum(sch.get_block(stage.name), [piece if x.value == channel.var else 1 for x in stage.block.axes])
        found = worth_tiling(require(stage_named(sch.func, stage.name), "it is no plain nest once padded"))
    if found.image is not None and (copy := private_producer(sch.func, found.image.buffer)):
        steps.inline_copies(sch, copy.name)  # the borders join the copy, so that no fetch tests for them
        copy = require(stage_named(sch.func, copy.name), "its image is no plain nest")
        if found.stage != stage or piece_length(copy) < access_width(image.dtype, most(channel)):
            thread_per_output(sch, copy, gpu, options)
    return found
