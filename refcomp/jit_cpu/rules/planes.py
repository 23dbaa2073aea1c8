"""The rule for a short convolution whose kernel takes and gives an image with its channels first.

Its stages have their channels last, so as written both ends would transpose. Their buffers' layouts are free, though.
"""

from __future__ import annotations

from refcomp.jit_cpu.rules import tiles
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Cursor, Options, Schedule, Stage, require, steps
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import axis_of, private_producer, ready_epilogue, stage_named
from refcomp.spec.expr import Load, variables
from refcomp.spec.ir import Store


def _order(near: Load | Store, far: Load | Store) -> list[int]:
    """The axes of one access in the order that another has them in. Those that no loop moves go first."""

    def place(axis: int) -> int:
        own = variables(near.indices[axis])
        return max((at for at, index in enumerate(far.indices) if variables(index) & own), default=-1)

    return sorted(range(len(near.indices)), key=place)


def planes(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Lay out the padded input and the sums as the kernel's own operand and result are, and then tile as usual."""
    slides = any(len(variables(index)) > 1 for load in stage.loads for index in load.indices)
    require(slides and as_contraction(stage), "it is not a convolution")
    finish = require(ready_epilogue(sch.func, stage), "it has no epilogue")
    sums = next(load for load in finish.loads if load.buffer == stage.store.buffer)
    order = _order(sums, finish.store)
    require(order[-1] != _order(sums, sums)[-1], "its epilogue keeps the last axis")
    for load in stage.loads:
        if (pad := private_producer(sch.func, load.buffer)) and len(pad.loads) == 1:
            steps.block_layout(sch, sch.get_block(pad.name), _order(pad.store, pad.loads[0]), {})
            _walk_in_order(Cursor(sch, sch.get_block(pad.name)))
    steps.block_layout(sch, sch.get_block(stage.name), order, {})
    _walk_in_order(Cursor(sch, sch.get_block(stage.name)))
    return tiles.window(sch, require(stage_named(sch.func, stage.name), "it is no stage"), target, options)


def _walk_in_order(cursor: Cursor) -> None:
    """Order a stage's output loops as the axes of its result are."""
    stage, moving = cursor.stage, variables(cursor.stage.store.indices)
    loops = sorted(stage.spatial, key=lambda loop: axis_of(stage.store, loop) if loop.var in moving else -1)
    cursor.sch.reorder(*cursor.handles(loops))
