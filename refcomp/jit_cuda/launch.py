"""The parts of a lowered launch, and the card's limits on them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from refcomp.jit_cuda.target import MAX_EXTENTS, MAX_THREADS, Gpu
from refcomp.spec.addresses import footprint
from refcomp.spec.expr import ONE, Buffer, Const, Expr
from refcomp.spec.ir import THREAD_AXES, Alloc, Body, For, Loops, Stmt, inner
from refcomp.spec.validity import launch_form, repeats_launches
from refcomp.support.errors import TargetError

SHARED_ALIGNMENT, SWIZZLE_ALIGNMENT = 128, 1024
MAX_REPEATS = 1 << 16
"""The host runs a serial loop around a grid, if it has up to this many iterations. Past it one block runs it all."""


def shared_footprint(buffer: Buffer) -> int:
    """The shared memory that a buffer takes."""
    unit = SWIZZLE_ALIGNMENT if buffer.layout.panel else SHARED_ALIGNMENT
    return -(-footprint(buffer) // unit) * unit


def launches_of(body: Body, around: Loops = ()) -> Iterator[tuple[Stmt, Loops]]:
    """Each launch in a lowered func's body, with the loops that the host runs around it."""
    for stmt in body:
        yield from launches_of(stmt.body, (*around, stmt)) if repeats_launches(stmt) else [(stmt, around)]


class Launch(NamedTuple):
    """A launch of a lowered func: its bound loops by axis, its shared buffers, and one thread's code."""

    loops: dict[str, For]
    shared: list[Buffer]
    body: Body

    @staticmethod
    def of(stmt: Stmt) -> Launch:
        opening = launch_form(stmt)
        loops = {each.thread: each for each in opening if isinstance(each, For)}
        shared = [each.buffer for each in opening if isinstance(each, Alloc)]
        return Launch(loops, shared, inner(opening[-1]) if opening else (stmt,))

    def extent(self, axis: str) -> Expr:
        return self.loops[axis].extent if axis in self.loops else ONE

    def check_limits(self, target: Gpu) -> None:
        """Raise a TargetError if a block has more threads or shared memory than the card allows."""
        threads = 1
        for axis in THREAD_AXES:
            if not isinstance(extent := self.extent(axis), Const):
                raise TargetError(f"in a lowered func, a loop bound to {axis} needs a constant extent, not {extent}")
            if extent.value > MAX_EXTENTS[axis]:
                raise TargetError(f"{axis} runs to {extent}, but a GPU allows {MAX_EXTENTS[axis]}; split the loop")
            threads *= extent.value
        if threads > MAX_THREADS:
            raise TargetError(f"a block has {threads} threads, but a GPU allows {MAX_THREADS}; bind shorter loops")
        if (size := sum(map(shared_footprint, self.shared))) > (room := target.shared_bytes):
            raise TargetError(f"a block needs {size} bytes of shared memory, but {target.arch} has {room}")
