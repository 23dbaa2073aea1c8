"""How a trap names an element and a place, so that the reference and the engine say it alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from refcomp.spec.ir import Stmt
from refcomp.support.errors import Trap


def element(name: str, indices: Sequence[int]) -> str:
    """An element as the text form writes it."""
    return f"{name}[{', '.join(map(str, indices)) or '()'}]"


def located(block: str | None, stmt: Stmt | None) -> str:
    """A place by the name of its block, or failing that by the first line of its statement."""
    if block is not None:
        return f"in block {block}"
    line = str(stmt).splitlines()[0]
    return f"in `{line if len(line) < 100 else line[:96] + ' ...'}`"


def trap_at(kind: str, message: str, place: str, iteration: Iterable[tuple[str, int]]) -> Trap:
    """A trap whose second line has the place and the values of the loops around it."""
    values = ", ".join(f"{name}={value}" for name, value in iteration)
    return Trap(f"{message}\n  {place}" + (f", at {values}" if values else ""), kind)
