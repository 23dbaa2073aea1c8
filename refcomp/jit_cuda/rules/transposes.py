"""The rule for elementwise stages that read along one axis and write along another, as a change of layout does."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.jit_cuda.rules.loops import bind_blocks, bind_threads, tile_loops
from refcomp.jit_cuda.rules.threads import BLOCK, BUSY
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Options, Schedule, Stage, is_fixed, most, require, steps, volume
from refcomp.spec.expr import Expr, Load
from refcomp.spec.ir import For

SIDES = (64, 32, 16)
BANK_BYTES = 4


def _contiguous(stage: Stage, load: Load) -> list[For]:
    """The loops that run along a load's memory, outermost first. Only the first may vary, so that they can fuse."""
    run: list[For] = []
    loops = [loop for loop in stage.loops if most(loop) > 1][:-1]
    while is_fixed(*run) and (more := [loop for loop in loops if stage.stride(load, loop) == volume(run)]):
        run.insert(0, more[0])
    return run


def transposed_tiles(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A block reads a tile along the operand's rows into shared memory, and writes it out along the result's."""
    require(not stage.reduce and volume(stage.loops) >= BUSY, "not a large elementwise stage")
    loops = [loop for loop in stage.loops if most(loop) > 1]
    turned = [x for x in stage.loads if stage.indexing(x) and stage.stride(x, loops[-1]) not in (0, 1)]
    load = require(turned, "it transposes nothing")[0]
    down = require(_contiguous(stage, load), "its operand has no contiguous axis")
    across = loops[max(map(loops.index, down)) + 1 :]
    across = across[max(at for at, loop in enumerate(across) if at == 0 or not is_fixed(loop)) :]
    require(min(volume(down), volume(across)) >= SIDES[-1], "one side is so short that a few streams do as well")
    groups = [*([loop] for loop in stage.loops if loop not in down + across), down, across]

    def axes(*at: Expr) -> list[Expr]:
        place = {axis.value: index for axis, index in zip(stage.block.axes, at, strict=True)}
        return [steps.position(group, place) for group in groups]

    sch.transform_block_layout(block := sch.get_block(stage.name), axes)
    fetch = sch.reindex_cache_read(block, load.buffer.name, "shared", lambda *at: (*at[:-2], at[-1], at[-2]))
    *batch, rows, columns = sch.get_loops(block)
    *grid, row, column = steps.tile_2d(sch, (rows, columns), shape := (_side(down), _side(across)))
    sch.compute_at(fetch, grid[-1], preserve_unit_loops=True)
    word = max(BANK_BYTES // load.dtype.bytes, 1)  # rows an odd number of words apart, so a column is in many banks
    sch.storage_align(fetch, 0, -2, 2 * word, word)
    sch.reorder(*(reading := tile_loops(sch, fetch)))
    for tile in (reading, [row, column]):
        sch.unroll(bind_threads(sch, tile, {"threadIdx.x": BLOCK})[0])
    bind_blocks(sch, steps.collapse(sch, [*batch, *grid]))
    return "{}x{} tiles".format(*shape)


def _side(loops: Sequence[For]) -> int:
    """The longest side of a tile that leaves under a third of the threads idle."""
    return next((side for side in SIDES if 2 * (-volume(loops) % side) < volume(loops)), SIDES[-1])
