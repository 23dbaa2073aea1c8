"""Runs the threads of a GPU block in lockstep, on one lane axis, and picks some of them out.

Lockstep is one legal order among many. It stands for all of them because the accesses between two barriers are checked
not to conflict, so no order could give another result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from refcomp.interp.gpu.clocks import Clocks, Event
from refcomp.interp.vectorized.loops import along
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import PENDING_WRITE, Floats, Mask, Memory, Place, Site, Value, pick
from refcomp.interp.vectorized.plan import Misspeculation, Plan
from refcomp.interp.vectorized.races import AccessLog, Level
from refcomp.spec.ir import For
from refcomp.support.errors import Trap


@dataclass(eq=False)
class PendingAccess:
    """An access by an asynchronous instruction, in the lanes that have not yet waited for its `group`."""

    memory: Memory
    site: Site
    offset: int
    writes: bool
    place: Place
    level: Level
    event: Event | None
    """Its event, if clocks order it."""
    group: Value = 0
    queue: str = ""
    chosen: Sequence[int] = ()
    """The threads that its lanes stand for, if not all."""

    def mark(self, site: Site, sign: int) -> None:
        """Count the access in to the memory's pending ones, or out."""
        if self.memory.pending is None:
            self.memory.pending = np.zeros(self.memory.data.size, np.int64)
        np.add.at(self.memory.pending[self.offset :], site.active, sign * (PENDING_WRITE if self.writes else 1))


class GpuMachine(Machine):
    """A run in which all threads of a block are in lockstep."""

    def __init__(self, plan: Plan, slots: list[Value], floats: Floats, trip_limit: int | None) -> None:
        super().__init__(plan, slots, floats, trip_limit)
        self.block_mask: Mask = None
        """The mask when the block's threads started. Under any other, a barrier may be divergent."""
        self.committed: dict[str, Value] = {}
        """How many groups each thread has closed, by queue."""
        self.in_flight: list[PendingAccess] = []
        self.issuing: list[PendingAccess] | None = None
        """While an asynchronous instruction's body runs, its accesses so far."""
        self.clocks: Clocks | None = None

    def barrier(self, count: int, place: Place) -> None:
        """Check that all threads of a block have arrived and that none raced, and forget what they did."""
        if (threads := thread_level(self)) is None:
            return
        if self.mask is not self.block_mask:
            # A thread is absent if it is masked off while another of its own block is here.
            here = self.mask & (threads.index >= 0)
            absent = ~here & here.any(-threads.axes, keepdims=True)
            if not absent.any():  # whole blocks are absent, whose logs this barrier must not clear
                one_block_at_a_time(self)
            self.mask = None
            thread = pick(threads.index, lane := self.confirm(absent))
            self.trap("barrier", f"divergent barrier: thread {thread} does not reach it", place, lane)
        self.synchronize(self.logs[len(threads.chain) - 1])

    def fence(self, kind: str, place: Place) -> None:
        """Nothing: a launch that has a fence runs on `Warps`, and outside one there is no thread to order."""


def run_threads(
    machine: GpuMachine,
    loops: Sequence[tuple[For, int]],
    extents: Sequence[Value],
    body: Callable[[GpuMachine], None],
    specialized: bool,
) -> None:
    """Run the code of one thread for all threads of a block, on one lane axis. Clocks watch `specialized` warps."""
    # Blocks of different sizes cannot share a lane axis.
    if any(type(extent) is np.ndarray for extent in extents):
        one_block_at_a_time(machine)
    if min(extents) < 1:
        return
    parent, count, key = machine.level, prod(extents), loops[0][0].var.name
    numbers = along(machine, range(count), parent.axes)
    # threadIdx.x varies fastest, then y, then z, in whatever order the loops nest.
    for (loop, slot), extent in zip(loops, extents, strict=True):
        stride = prod(size for (other, _), size in zip(loops, extents, strict=True) if other.thread < loop.thread)
        machine.slots[slot] = numbers // stride % extent
    machine.level = Level(parent, key, [loop for loop, _ in loops], numbers, 2 * count, count, tuple(extents))
    machine.block_mask, machine.committed = machine.mask, {}
    written = {buffer for buffer in machine.plan.written[key] if not (specialized and machine.plan.clocked(buffer))}
    machine.logs.append(AccessLog(() if machine.plan.stops else written, specialized=specialized))
    body(machine)
    machine.verify(machine.logs[-1])
    machine.logs.pop()
    machine.level = parent
    for access in machine.in_flight:
        access.memory.pending = None
    machine.in_flight = []


def one_block_at_a_time(machine: Machine) -> None:
    """Start again, with no loop around the threads running as lanes."""
    if machine.trials.size > 1:
        raise Trap("the trials must run one at a time", "barrier")
    machine.plan.feedback.serial.update(level.key for level in machine.level.chain if not level.threads)
    raise Misspeculation


def thread_level(machine: Machine) -> Level | None:
    """The threads that are running, if any are."""
    return next((level for level in machine.level.chain if level.threads), None)


def _by_thread(value: Value, threads: Level) -> bool:
    return type(value) is np.ndarray and value.ndim >= threads.axes and value.shape[-threads.axes] == threads.size


def of_threads(machine: Machine, value: Value, threads: Level, chosen: Sequence[int]) -> Value:
    """`value` in some of the threads."""
    if not _by_thread(value, threads):
        return value
    found = machine.memo.get(key := ("of", id(value), threads.axes, chosen))
    return found[0] if found else machine.remember(key, value.take(chosen, -threads.axes), value, value.size)


def unlike_leader(machine: Machine, value: Value, threads: Level, size: int) -> Value:
    """The threads in which `value` is not what it is in the first of their group."""
    if not _by_thread(value, threads):
        return False
    if found := machine.memo.get(key := ("unlike", id(value), threads.axes, size)):
        return found[0]
    differs = value.take(np.arange(threads.size) // size * size, -threads.axes) != value
    return machine.remember(key, differs if differs.any() else False, value, value.size)


def drop_idle(machine: Machine, threads: Level) -> Sequence[int]:
    """Go on with the active threads alone, if they are the same in all lanes. It saves much, for a large tile."""
    if machine.mask is None or machine.mask.shape != threads.index.shape:
        return ()
    keep_threads(machine, threads, chosen := tuple(np.flatnonzero(machine.mask).tolist()), 0)
    return chosen


def keep_threads(machine: Machine, threads: Level, chosen: Sequence[int], renumber: int) -> None:
    """Go on with the lanes of some threads alone, whose numbers grow by `renumber`."""
    machine.slots[:] = [of_threads(machine, value, threads, chosen) for value in machine.slots]
    machine.mask = of_threads(machine, machine.mask, threads, chosen)
    if found := machine.memo.get(key := (machine.level, chosen)):
        machine.level = found[0]
        return
    level = replace(threads, index=threads.index[list(chosen)] + renumber, size=len(chosen))
    for below in machine.level.chain[len(threads.chain) :]:
        level = replace(below, parent=level)
    machine.level = machine.remember(key, level)
