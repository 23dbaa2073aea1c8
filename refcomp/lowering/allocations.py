"""Privatises scratch: moves each buffer into the innermost loop to which it is private, and shrinks it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from operator import sub

from refcomp.analysis.coverage import written_first
from refcomp.analysis.faults import out_of_bounds
from refcomp.analysis.order import shared_loops
from refcomp.lowering.edit import loop_named, redirect, replace, without_alloc
from refcomp.spec.access import Access, Window, accesses, inner_vars, window
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import greatest
from refcomp.spec.expr import Buffer, Const
from refcomp.spec.ir import Alloc, For, Func, allocated, statements_of

SMALL_BYTES = 64 << 10
"""A local buffer that cannot outgrow this takes its greatest shape: a tile needs constant strides to be registers."""


def place_allocations(func: Func, only: Container[Buffer] | None = None) -> Func:
    """Allocate and shrink scratch, or `only` some of it.

    The func must have no blocks. A buffer that is never used is dropped. One that is allocated already moves only if
    the iterations of a concurrent loop would share it.
    """
    everything = accesses(func)
    buffers = dict.fromkeys([*func.scratch, *(stmt.buffer for stmt in statements_of(func, Alloc))])
    for buffer in (each for each in buffers if only is None or each in only):
        found = [access for access in everything if access.buffer == buffer]
        loops = _private_loops(found) if found else []
        shared = (loop.concurrent and buffer not in allocated(loop) for loop in loops)
        if buffer not in func.scratch and not any(shared):
            continue
        if loops or not found:
            func = without_alloc(func, buffer)
        if loops:
            moving = inner_vars(found, len(loops))
            home = loop_named(func, loops[-1].var.name)
            box = window(found, moving) if not any(map(out_of_bounds, found)) else None
            func = replace(func, home, home.but(body=(_allocate(buffer, box, home),)))
    return func


def _private_loops(found: Sequence[Access]) -> list[For]:
    """The loops around the deepest place at which the buffer can be allocated. No instruction's body is one."""
    loops = min((shared_loops(found[0], access) for access in found), key=len)
    # A buffer is private to an iteration that writes each element before it reads it: no value flows in from another.
    while loops and (loops[-1].in_instruction or not written_first(found, len(loops))):
        loops.pop()
    return loops


def _allocate(buffer: Buffer, box: Window | None, home: For) -> Alloc:
    """An access that may be out of bounds must still be caught, so without a `box` the buffer keeps its shape."""
    if box is None:
        return Alloc(buffer, home.body)
    small = buffer.but(shape=tuple(extent for _, extent in box))  # each index is then counted from the box's origin
    if small.scope == "local" and footprint(small) <= SMALL_BYTES:
        small = small.but(shape=tuple(Const(greatest(extent, {})) for extent in small.shape))
    origins = [origin for origin, _ in box]
    return Alloc(small, redirect(home.body, buffer, small, lambda at: tuple(map(sub, at, origins))))
