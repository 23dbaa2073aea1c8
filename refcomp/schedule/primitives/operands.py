"""How a step names one of a block's buffers, and a memory scope."""

from __future__ import annotations

from refcomp.lowering import edit
from refcomp.schedule.primitive import Refusal, condition
from refcomp.spec.expr import SCOPES, Buffer
from refcomp.spec.ir import Block, Func

Which = int | str
"""A buffer's name, or its position among those that the block reads or writes."""
Operand = tuple[str, int] | str
"""A buffer's name, or "read" or "write" and a position."""


def pick(block: Block, which: Which, writes: bool) -> Buffer:
    """One of the buffers that a block writes, or reads."""
    buffers = edit.touched(block, writes)
    for at, buffer in enumerate(buffers):
        if which in (at, buffer.name):
            return buffer
    known = ", ".join(f"{at}: {buffer.name}" for at, buffer in enumerate(buffers)) or "nothing"
    verb = "writes" if writes else "reads"
    raise Refusal(f'Block "{block.name}" {verb} {known}, and so not {which!r}.', "Give one of those numbers or names.")


def operand(block: Block, buffer: Operand) -> tuple[Buffer, bool]:
    """A buffer of a block, and whether the block writes it."""
    if isinstance(buffer, str):
        writes = any(each.name == buffer for each in edit.touched(block, writes=True))
        return pick(block, buffer, writes), writes
    if buffer[0] not in ("read", "write"):
        raise Refusal(f"The buffer is given as {buffer!r}.", 'Give its name, ("read", n) or ("write", n).')
    return pick(block, buffer[1], buffer[0] == "write"), buffer[0] == "write"


def scope_named(name: str) -> str:
    """The scope that a name stands for."""
    if (scope := {"shared.dyn": "shared", "": "global"}.get(name, name)) not in SCOPES:
        raise Refusal(f"There is no scope {name!r}.", f"Use one of {', '.join(SCOPES)}.")
    return scope


@condition("a scratch buffer", "Copy it with cache_read or cache_write, and change the copy.")
def scratch_only(func: Func, buffer: Buffer) -> str | None:
    """The buffer is not a parameter, whose place and layout belong to the caller."""
    return f"{buffer.name} is a parameter of {func.name}." if buffer in func.params else None
