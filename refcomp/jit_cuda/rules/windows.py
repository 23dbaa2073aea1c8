"""The rule for very many short reductions over neighbouring elements: a pool, or a transposed convolution's patches."""

from __future__ import annotations

from refcomp.jit_cuda.rules.gemm import piece_length
from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads
from refcomp.jit_cuda.rules.threads import BLOCK, BUSY, SIZES
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Direct, Options, Schedule, Stage, is_fixed, most, require, steps, volume
from refcomp.schedule.library.patterns import private_producer

MOST_TAPS = 32


def small_windows(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread takes 16 bytes of channels, which share the work of finding each tap. It keeps the order written."""
    require(stage.reduce and is_fixed(*stage.reduce) and 0 < volume(stage.reduce) <= MOST_TAPS, "no short reduction")
    channel = require(stage.spatial, "it has one output")[-1]
    in_a_row = is_fixed(channel) and all(stage.stride(access, channel) == 1 for access in stage.accesses)
    require(in_a_row and len(stage.loads) == 1, "it does not run along one operand's channels")
    lanes = access_width(stage.loads[0].dtype, most(channel))
    require(lanes > 1 and volume(stage.spatial) >= BUSY * lanes, "it has too few outputs")
    source, sums = stage.loads[0].buffer, Direct(sch, stage)
    # Each tap is first copied to registers, by the pad if there is one. No test then stands between the lanes' loads.
    pad = private_producer(sch.func, source)
    pad = pad if pad and piece_length(pad) else None  # one that computes would do so again for each window
    tap = sch.get_block(pad.name) if pad else sch.cache_read(sums.block, source.name, "local", [sums.block])
    sch.set_scope(tap, 0, "local")
    sums.arrange(sums.split(channel, lanes))
    sums.outer = bind_threads(sch, sums.outer, {"threadIdx.x": options.knob("threads", [BLOCK, *SIZES])})
    sch.compute_at(tap, sums.steps[-1], preserve_unit_loops=True)
    sch.vectorize(sch.get_loops(tap)[-1])
    sums.vectorize_epilogue(channel)
    sums.vector_kernel()
    steps.unroll(sch, sums.steps)
    bind_blocks(sch, sums.outer[:-1])
    return sums.describe(f"{lanes} channels a thread")
