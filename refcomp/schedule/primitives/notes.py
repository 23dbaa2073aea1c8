"""Primitives that annotate, and TVM's unsafe ones, which are refused."""

from __future__ import annotations

from typing import Any, NoReturn

from refcomp.lowering import edit
from refcomp.schedule.primitive import Refusal, primitive
from refcomp.spec.ir import Block, For, Func

Note = bool | int | float | str | tuple[Any, ...]
RESERVED = ("arch", "outputs", "reduce_across")


def _noted(func: Func, target: Block | For | Func, key: str, value: Note | None) -> Func:
    if isinstance(target, Func):
        return target.with_annotations({key: value})
    return edit.replace(func, target, target.with_annotations({key: value}))


@primitive()
def annotate(func: Func, block_or_loop: Block | For | Func, ann_key: str, ann_val: Note) -> Func:
    """Attach a note for a back end. No note changes what a program means, and one that no back end knows is ignored."""
    if ann_key in RESERVED:
        raise Refusal(f"The note {ann_key!r} is one that lowering writes.", "Choose another key.")
    return _noted(func, block_or_loop, ann_key, ann_val)


@primitive()
def unannotate(func: Func, block_or_loop: Block | For | Func, ann_key: str) -> Func:
    """Remove a note."""
    notes = dict(block_or_loop.annotations)
    if ann_key not in notes:
        raise Refusal(f"It has no note {ann_key!r}.", f"Its notes are: {', '.join(notes) or 'none'}.")
    return _noted(func, block_or_loop, ann_key, None)


def _unsafe(witness: str, remedy: str) -> NoReturn:
    raise Refusal(witness, remedy, "safe_step", "a proof, and has none")


@primitive()
def unsafe_set_dtype(func: Func, block: Block, buffer_index: Any = None, dtype: Any = None) -> Func:
    """Refused: another dtype gives other values. Write the casts in the program."""
    _unsafe(f"Storing the result as {dtype} changes its values.", "Write the casts in the program itself.")


@primitive()
def unsafe_hide_buffer_access(func: Func, block: Block, buf_type: Any = None, buf_index_array: Any = None) -> Func:
    """Refused: accesses are derived from the program, and none can be hidden."""
    _unsafe("A hidden access still happens.", "Leave this step out: blockize and tensorize do not need it.")


@primitive()
def annotate_buffer_access(
    func: Func, block: Block, buffer_index: Any = None, buf_type: Any = None, gen_new_ranges: Any = None
) -> Func:
    """Refused: regions are derived from the program, and a declared one is never trusted."""
    _unsafe("A declared region may miss an element.", "Leave this step out, or bound the index with T.min and T.max.")
