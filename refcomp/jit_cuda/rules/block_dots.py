"""The rule for a sum over blocks whose integer dot products are too many to store, as for a long prompt."""

from __future__ import annotations

from refcomp.jit_cuda.rules.loops import bind_blocks, bind_threads
from refcomp.jit_cuda.rules.threads import BLOCK
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Direct, Options, Schedule, Stage, require
from refcomp.schedule.library.patterns import block_dots
from refcomp.spec.addresses import footprint

STORED_BYTES = 256 << 20
"""Up to so many are a product of their own, which the quicker rules can take."""


def dots_in_registers(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread computes one output, and each of its dot products just before it adds that."""
    dots = require(block_dots(sch.func, stage), "it sums no integer dot products")
    require(footprint(dots.store.buffer) > STORED_BYTES, "its dot products can be stored")
    total = Direct(sch, stage)
    *grid, thread = bind_threads(sch, sch.get_loops(total.finish), {"threadIdx.x": BLOCK})
    sch.compute_at(total.block, thread)
    sch.set_scope(block := sch.get_block(dots.name), 0, "local")
    sch.compute_at(block, sch.get_loops(total.block)[-1])
    bind_blocks(sch, grid)
    return total.describe(f"{BLOCK} sums a block")
