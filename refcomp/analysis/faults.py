"""Finds the faults that can be proved before a func runs."""

from __future__ import annotations

from refcomp.analysis.coverage import written_first
from refcomp.analysis.dependence import race
from refcomp.analysis.solver import Point, counterexample
from refcomp.spec.access import Access, accesses, in_bounds, uses
from refcomp.spec.expr import Buffer, sizes_in
from refcomp.spec.ir import THREAD_AXES, For, Func, allocated, statements_of
from refcomp.support.errors import InvalidProgram


def out_of_bounds(access: Access) -> Point | None:
    """A run of an access that falls outside its buffer, or None if there is provably none."""
    rules = access.simplifier
    spans = zip(map(rules.interval, access.indices), access.buffer.shape, strict=True)
    if all(low >= 0 and high < rules.interval(size)[0] for (low, high), size in spans):
        return None
    given = access.static_conditions
    point = counterexample(in_bounds(access.buffer, access.indices), access.loops, given)
    return point and Point(point.values, point.certain and len(given) == len(access.conditions))


def describe(access: Access, point: Point) -> str:
    """One run of an access, as "At i=4, block "B" reads A[4]"."""
    who = f'block "{access.block.name}"' if access.block else "the func"
    verb = "write" if access.writes else "read"
    if not point.certain:
        return f"For all that can be shown, {who} may {verb} {access.buffer[access.indices]}"
    place = point.describe([*sizes_in(point.values), *(loop.var for loop in access.loops)]) or "the start"
    return f"At {place}, {who} {verb}s {point.element(access)}"


def overrun(access: Access) -> str | None:
    """A run of an access that may be out of bounds, in words."""
    point = out_of_bounds(access)
    return f"{describe(access, point)}, which is out of bounds." if point else None


def check_func(func: Func) -> None:
    """Raise InvalidProgram if an access is out of bounds at any size, or a concurrent loop may have a race."""
    for access in accesses(func):
        point = out_of_bounds(access)
        # A fault that needs certain sizes, or certain data, is left to be a trap when it happens.
        if point and point.certain and not sizes_in(point.values):
            shape = ", ".join(map(str, access.buffer.shape)) + ("," if len(access.indices) == 1 else "")
            raise InvalidProgram(f"out of bounds: {describe(access, point)}, but its shape is ({shape})")
    check_races(func)


def check_races(func: Func) -> None:
    """Raise InvalidProgram if a concurrent loop may have a race."""
    for loop in statements_of(func, For):
        # In a lowered func, threads may share memory between barriers. The interpreter checks those.
        per_thread = func.lowered and loop.thread in THREAD_AXES
        if loop.concurrent and not per_thread and (found := race(func, loop)):
            kind = loop.thread or loop.kind
            raise InvalidProgram(f"the {kind} loop {loop.var.name} needs independent iterations\n  {found}")


def unwritten_scratch(func: Func) -> list[Buffer]:
    """The scratch buffers that may be read before they are written. Compiled code zeroes those, and does not trap."""
    own = [x for x in (*func.scratch, *allocated(func)) if not func.lowered or x.scope in ("local", "global")]
    return [buffer for buffer in own if not written_first(uses(func, buffer))]
