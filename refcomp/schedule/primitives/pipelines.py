"""The primitive that lets a loop fetch its tiles ahead of their use."""

from __future__ import annotations

from refcomp.lowering import edit, erase_blocks, place_allocations
from refcomp.schedule.pipelining import PRODUCER, STAGES, as_pipeline, with_producer
from refcomp.schedule.primitive import Refusal, condition, primitive
from refcomp.spec.ir import BLOCK_AXES, For, Func


@condition(
    "a fetch that can run ahead", "Copy the operands with cache_read into shared scope, and compute_at this loop."
)
def early_fetch(func: Func, loop: For) -> str | None:
    """The loop is serial, and begins by filling shared tiles, private to an iteration, from what it does not write.

    A producer also runs ahead of the serial loops around it, so it reads nothing that its GPU block writes.
    """
    placed = place_allocations(erase_blocks(func), only=[each for each in func.scratch if each.scope == "shared"])
    loop = edit.loop_named(placed, loop.var.name)
    grid = [outer for outer in edit.loops_around(placed, loop) if outer.thread in BLOCK_AXES]
    try:
        if loop.annotation(PRODUCER):
            with_producer(loop, grid[-1].body if grid else (edit.path_to(placed, loop)[0],))
        else:
            as_pipeline(loop)
    except Refusal as refusal:
        return str(refusal.witness)
    return None


@primitive(needs=[early_fetch])
def pipeline(func: Func, loop: For, stages: int, producer: bool = False) -> Func:
    """Fetch a loop's shared tiles into a ring of `stages`, ahead of their use. A `producer` warpgroup may do that."""
    changed = loop.with_annotations({STAGES: stages, PRODUCER: producer or None})
    early_fetch(func := edit.replace(func, loop, changed), changed)
    return func
