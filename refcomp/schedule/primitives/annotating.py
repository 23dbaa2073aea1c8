"""Primitives that leave a request for lowering or a back end, and TVM's unsafe ones, which are refused."""

from __future__ import annotations

from typing import NoReturn

from refcomp.lowering import edit, erase_blocks, place_allocations
from refcomp.schedule.pipelining import PRODUCER, STAGES, as_pipeline, with_producer
from refcomp.schedule.primitive import Refusal, condition, primitive
from refcomp.spec.ir import BLOCK_AXES, Block, For, Func

Annotation = bool | int | float | str | tuple[object, ...]
RESERVED = ("arch", "outputs", "reduce_across")


@condition(
    "a fetch that can run ahead", "Copy the operands with cache_read into shared scope, and compute_at this loop."
)
def early_fetch(func: Func, loop: For) -> str | None:
    """The loop is serial, and begins by filling shared tiles, private to an iteration, from what it does not write.

    A producer also runs ahead of the serial loops around it, so it reads nothing that its GPU block writes.
    """
    # Which tiles are private to an iteration shows only once their allocations are placed, as lowering will.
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
    early_fetch(func := _annotated(func, loop, {STAGES: stages, PRODUCER: producer or None}), loop)
    return func


def _annotated(func: Func, target: Block | For | Func, changes: dict[str, Annotation | None]) -> Func:
    new = target.with_annotations(changes)
    return new if isinstance(new, Func) else edit.replace(func, new, new)  # the old one has its name


@primitive()
def annotate(func: Func, block_or_loop: Block | For | Func, ann_key: str, ann_val: Annotation) -> Func:
    """Attach an annotation for a back end. None changes what a program means, and an unknown one is ignored."""
    if ann_key in RESERVED:
        raise Refusal(f"The annotation {ann_key!r} is one that lowering writes.", "Choose another key.")
    return _annotated(func, block_or_loop, {ann_key: ann_val})


@primitive()
def unannotate(func: Func, block_or_loop: Block | For | Func, ann_key: str) -> Func:
    """Remove an annotation."""
    if ann_key not in (keys := dict(block_or_loop.annotations)):
        raise Refusal(f"It has no annotation {ann_key!r}.", f"Its annotations are: {', '.join(keys) or 'none'}.")
    return _annotated(func, block_or_loop, {ann_key: None})


def _unsafe(witness: str, remedy: str) -> NoReturn:
    raise Refusal(witness, remedy, "safe_step", "a proof, and has none")


@primitive()
def unsafe_set_dtype(func: Func, block: Block, buffer_index: object = None, dtype: object = None) -> Func:
    """Refused: another dtype gives other values. Write the casts in the program."""
    _unsafe(f"Storing the result as {dtype} changes its values.", "Write the casts in the program itself.")


@primitive()
def unsafe_hide_buffer_access(
    func: Func, block: Block, buf_type: object = None, buf_index_array: object = None
) -> Func:
    """Refused: accesses are derived from the program, and none can be hidden."""
    _unsafe("A hidden access still happens.", "Leave this step out: blockize and tensorize do not need it.")


@primitive()
def annotate_buffer_access(
    func: Func, block: Block, buffer_index: object = None, buf_type: object = None, gen_new_ranges: object = None
) -> Func:
    """Nothing: regions are derived from the program, and a declared one is never trusted."""
    return func
