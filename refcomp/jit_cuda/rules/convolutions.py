"""Steps that bring an awkward convolution into the form that the tile rules take."""

from __future__ import annotations

from math import ceil

from refcomp.jit_cuda.rules.gemm import piece_length
from refcomp.jit_cuda.rules.loops import access_width
from refcomp.jit_cuda.rules.tiles import worth_tiling
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule.library import Schedule, is_fixed, most, require, steps, volume
from refcomp.schedule.library.contractions import TERM, Contraction
from refcomp.schedule.library.patterns import private_producer, stage_named
from refcomp.spec.addresses import footprint
from refcomp.spec.instructions.mma import WIDTHS

OVERLAP = 1.5
"""Unless the windows together are so many times the size of the image, they are themselves the better copy."""


def suits_warps(found: Contraction) -> bool:
    """Whether a convolution is quicker by mma.sync than by wgmma, which would pad its groups or its pixels twofold."""
    if found.is_grouped:
        return volume(found.columns) <= WIDTHS[0] // 2
    return 0 < _piece(found, WIDEST // 2) * found.left.dtype.bytes < WIDEST


def _piece(found: Contraction, least_bytes: int) -> int:
    """How many channels to fetch at a time from a copy of the image. It is 0 where no such copy would pay."""
    stage, channel, image = found.stage, found.axes[TERM][-1], found.image
    if image is None or not is_fixed(channel) or stage.stride(image, channel) != 1:
        return 0
    fitting = max(1 << (most(channel) - 1).bit_length(), least_bytes // image.dtype.bytes)
    piece = min(access_width(image.dtype), fitting)
    windows = volume((*found.batch, *(found.rows if image == found.left else found.columns), *stage.reduce))
    copied = footprint(image.buffer) // image.dtype.bytes * ceil(most(channel) / piece) * piece / most(channel)
    return piece if windows >= OVERLAP * copied else 0


def with_wide_pixels(sch: Schedule, found: Contraction, least_bytes: int, enough_bytes: int = WIDEST) -> Contraction:
    """Copy an image whose pixels cannot be fetched in wide pieces, with zeros after the last channel if need be.

    A convolution fetches each pixel once for each tap, so one more pass over the image costs less than narrow fetches.
    A pixel that fits in a piece of under 16 bytes, but `least_bytes` or more, is padded to that: RGB gets 4 channels.
    One that is whole pieces of `enough_bytes` is not padded.
    """
    stage, channel, image = found.stage, found.axes[TERM][-1], found.image
    if image is None or not (piece := _piece(found, least_bytes)):
        return found
    if most(channel) % piece and most(channel) * image.dtype.bytes % enough_bytes and channel.var in image.indices:
        sch.pad_einsum(sch.get_block(stage.name), [piece if x.value == channel.var else 1 for x in stage.block.axes])
        found = worth_tiling(require(stage_named(sch.func, stage.name), "it is no plain nest once padded"))
    if found.image is not None and (copy := private_producer(sch.func, found.image.buffer)):
        steps.inline_copies(sch, copy.name)  # the borders join the copy, so that no fetch tests for them
        copy = require(stage_named(sch.func, copy.name), "its image is no plain nest")
        if found.stage != stage or piece_length(copy) < access_width(image.dtype, most(channel)):
            sch.annotate(sch.get_block(copy.name), steps.STORED, True)
    return found
