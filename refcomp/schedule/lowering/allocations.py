"""Moves each scratch buffer into the innermost loop to which it is private, and shrinks it to what is used there."""

from __future__ import annotations

from collections.abc import Container, Sequence

from refcomp.analysis.coverage import written_first
from refcomp.analysis.faults import out_of_bounds
from refcomp.analysis.order import shared_loops
from refcomp.schedule.edit import loop_named, redirect, replace, without_alloc
from refcomp.spec.access import Access, accesses
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import Alloc, For, Func, statements
from refcomp.spec.windows import Window, window


def place_allocations(func: Func, only: Container[Buffer] | None = None) -> Func:
    """Allocate and shrink scratch, or `only` some of it.

    The func must have no blocks. A buffer that is never used is dropped. One that is allocated already moves only if
    the iterations of a concurrent loop would share it.
    """
    everything = accesses(func)
    for buffer in (each for each in (*func.scratch, *_allocated(func)) if only is None or each in only):
        found = [access for access in everything if access.buffer == buffer]
        loops = _private_loops(found) if found else []
        if buffer not in func.scratch and not any(x.concurrent and buffer not in _allocated(x) for x in loops):
            continue
        if loops or not found:
            func = without_alloc(func, buffer)
        if loops:
            moving = {loop.var for access in found for loop in access.loops[len(loops) :]}
            home = loop_named(func, loops[-1].var.name)
            box = window(found, moving) if not any(map(out_of_bounds, found)) else None
            func = replace(func, home, home.but(body=(_allocate(buffer, box, home),)))
    return func


def _allocated(tree: Func | For) -> list[Buffer]:
    return list(dict.fromkeys(stmt.buffer for stmt in statements(tree) if isinstance(stmt, Alloc)))


def _private_loops(found: Sequence[Access]) -> list[For]:
    """The loops around the deepest place at which the buffer can be allocated. No instruction's body is one."""
    loops = min((shared_loops(found[0], access) for access in found), key=len)
    while loops and (loops[-1].var.name.startswith(".") or not written_first(found, len(loops))):
        loops.pop()
    return loops


def _allocate(buffer: Buffer, box: Window | None, home: For) -> Alloc:
    """An access that may be out of bounds must still be caught, so without a `box` the buffer keeps its shape."""
    if box is None:
        return Alloc(buffer, home.body)
    small = buffer.but(shape=tuple(extent for _, extent in box))
    origins = [origin for origin, _ in box]
    return Alloc(
        small, redirect(home.body, buffer, small, lambda at: [x - y for x, y in zip(at, origins, strict=True)])
    )
