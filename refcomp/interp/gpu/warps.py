"""Warp specialisation: runs each warpgroup of a block until it must wait, so that some can produce what others consume.

Lockstep cannot do that, since a consumer waits in the middle of one branch for a producer in another. So each gets a
Python thread, as a coroutine. Only one runs at a time, in a fixed order, and `clocks` traps whatever another order
could have changed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from refcomp.interp.gpu.clocks import COLLECTIVE, GENERIC, Clocks, Event, MBarrier
from refcomp.interp.gpu.threads import GpuMachine, one_block_at_a_time
from refcomp.interp.traps import element
from refcomp.interp.vectorized.expressions import Compute, Step
from refcomp.interp.vectorized.memory import Memory, Place, Site, Value
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import WARP
from refcomp.support.errors import Trap


class _Abandoned(BaseException):
    """Other warps have failed."""


class Warps(GpuMachine):
    """Some warps that run in lockstep: a fork of the block's machine, with `size` of its threads from `first` on."""

    clocks: Clocks

    def __init__(self, block: Scheduler, machine: GpuMachine, first: int, size: int, slots: Sequence[int]) -> None:
        vars(self).update(vars(machine))  # the memories, the memo and the logs stay shared
        self.block, self.clocks, self.first = block, block.clocks, first
        self.slots, self.logs, self.in_flight, self.committed = machine.slots[:], machine.logs[:], [], {}
        for slot in slots:
            self.slots[slot] = self.slots[slot][first : first + size]
        index = machine.level.index[first : first + size]
        self.level = self.threads = replace(machine.level, index=index, size=len(index))
        self.warps = np.unique(index // WARP)
        self.wakeup, self.done = threading.Semaphore(0), False
        self.awaits: tuple[Callable[[], bool], str] = (lambda: True), ""
        self.arriving: MBarrier | None = None
        self.unfenced: set[Memory] = set()
        """The fragments that plain code has used since the last wgmma fence."""

    def until(self, ready: Callable[[], bool], what: str) -> None:
        """Let the others run until `ready` holds."""
        if not ready():
            self.awaits = ready, what
            self.block.wakeup.release()
            self.wakeup.acquire()
            if self.block.error:
                raise _Abandoned

    def uniform(self, value: Value) -> np.ndarray:
        """`value` in each thread. It must be the same in all other lanes."""
        threads = self.threads.index
        spread = np.moveaxis(np.asarray(value) + 0 * threads, -threads.ndim, 0).reshape(len(threads), -1)
        if (spread != spread[:, :1]).any():
            one_block_at_a_time(self)
        return spread[:, 0]

    def active(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of the threads are active, the warps that have such a thread, and those that have no other."""
        if (mask := self.mask) is None:
            return np.ones(self.threads.size, bool), self.warps, self.warps
        on, warp = self.uniform(mask).astype(bool), self.threads.index.ravel() // WARP
        return on, np.unique(warp[on]), np.setdiff1d(warp[on], warp[~on])

    def whole_warps(self, place: Place) -> np.ndarray:
        """The active warps. None of them may be so in part."""
        _, warps, whole = self.active()
        if len(warps) > len(whole):
            self.fail("barrier", f"divergent barrier: only part of warp {np.setdiff1d(warps, whole)[0]} is here", place)
        return warps

    def fail(self, kind: str, message: str, place: Place) -> NoReturn:
        self.trap(kind, message, place, self.confirm(True))

    def access(self, site: Site, offset: int, writes: bool, place: Place, collective: bool, async_proxy: bool) -> Event:
        """An access by the active threads, or with `collective` by their warps."""
        level, mask = self.level.chain[len(self.threads.chain) - 1], self.mask
        threads = (self.threads if collective else level).index.ravel()
        if mask is not None:
            on = np.moveaxis(mask & (level.index >= 0), -level.index.ndim, 0).reshape(level.size, -1).any(axis=1)
            threads = threads[np.repeat(on, len(threads) // level.size)]
        warps = sorted(set((threads // WARP).tolist()))
        return Event(site, offset, writes, COLLECTIVE if collective else level.index, warps, async_proxy, place)

    def barrier(self, count: int, place: Place) -> None:
        """Wait for the other warps of the block, or of a run of `count` threads."""
        block, size = self.block, count // WARP or self.clocks.warps
        here = self.whole_warps(place)
        # A named barrier joins each aligned run of `size` warps by itself.
        for start in np.unique(here // size) * size:
            key = int(start), count
            block.waiting[key] = gathered = block.waiting.get(key, set()) | {*here[here // size == start // size]}
            if len(gathered) == size:
                del block.waiting[key]
                self.clocks.meet(np.array(sorted(gathered)))
                if size == self.clocks.warps:
                    self.synchronize(block.log)
        mine = set(here)
        self.until(lambda: all(map(mine.isdisjoint, block.waiting.values())), f"at the barrier {place}")

    def fence(self, kind: str, place: Place) -> None:
        """A fence counts for the warps in which every thread makes it."""
        if kind == "proxy":
            self.clocks.fence(self.active()[2])
        elif len(self.whole_warps(place)) == len(self.warps):
            self.unfenced.clear()

    def _one(self, value: Value, place: Place) -> int:
        values = self.uniform(value)[self.active()[0]]
        if (values != values[0]).any():
            self.fail("barrier", "threads that run together must name one mbarrier, and one parity", place)
        return int(values[0])

    def _key(self, buffer: Buffer, indices: Sequence[Compute], place: Place) -> str:
        at = [self._one(index(self), place) for index in indices]
        if not all(0 <= x < n for x, n in zip(at, place.buffers[buffer].shape, strict=True)):
            self.fail("bounds", f"the mbarrier {element(buffer.name, at)} is out of bounds", place)
        return element(buffer.name, at)

    def _find(self, key: str, place: Place) -> MBarrier:
        found, warps = self.clocks.barriers.get(key), self.active()[1]
        if found is None or self.clocks.known[warps, GENERIC, found.initialized_by[0]].min() < found.initialized_by[1]:
            self.fail("barrier", f"the mbarrier {key} needs an init, and a barrier after that", place)
        return found

    def init_mbarrier(self, buffer: Buffer, indices: Sequence[Compute], count: int, place: Place) -> None:
        """Start phase 0."""
        key, clocks = self._key(buffer, indices, place), self.clocks
        on, warps, _ = self.active()
        if on.sum() > 1 or key in clocks.barriers:
            self.fail("barrier", f"the mbarrier {key} is initialised more than once", place)
        clock, agent = np.zeros_like(clocks.known[0]), clocks.warps + len(clocks.barriers)
        clocks.barriers[key] = MBarrier(agent, count, clock, clock.copy(), (int(warps[0]), clocks.tick()))

    def arrive(self, buffer: Buffer, indices: Sequence[Compute], body: Step, place: Place) -> None:
        """Run some statements, whose copies complete at an mbarrier, and arrive there."""
        found = self._find(key := self._key(buffer, indices, place), place)
        outer, self.arriving = self.arriving, found
        body(self)
        self.arriving = outer
        on, warps, whole = self.active()
        # An arrival is a release: what these warps have done comes before the end of the phase.
        np.maximum(found.gathered, self.clocks.release(warps, whole), out=found.gathered)
        found.arrived += int(on.sum())
        if found.arrived > found.count:
            self.fail("barrier", f"{found.arrived} threads arrive at {key}, which counts {found.count}", place)
        if found.arrived == found.count:
            # A waiter that this phase does not come after could sleep through it, and then wait for ever.
            for warp, time in found.waiters.items():
                if found.gathered[GENERIC, warp] < time:
                    self.fail("barrier", f"this ends a phase of {key} before warp {warp} has seen the last", place)
            found.gathered[GENERIC, found.agent] = end = self.clocks.tick()
            found.released, found.arrived, found.phase = found.gathered.copy(), 0, found.phase + 1
            found.ends, found.waiters = [found.ends[1], end], {}

    def wait(self, buffer: Buffer, indices: Sequence[Compute], parity: Value, place: Place) -> None:
        """Wait for a phase of an mbarrier to end."""
        found = self._find(key := self._key(buffer, indices, place), place)
        warps, wanted, known = self.whole_warps(place), self._one(parity, place) & 1, self.clocks.known
        # A parity names every other phase, so the waiter must already be ordered after the one two before.
        if known[warps, GENERIC, found.agent].min() < found.ends[found.phase % 2 == wanted]:
            self.fail("barrier", f"this may take an earlier phase of {key} for the one that it waits for", place)
        self.until(lambda: found.phase % 2 != wanted, f"for phase {found.phase} of {key} {place}")
        # The wait is the matching acquire.
        known[warps] = np.maximum(known[warps], found.released)
        found.waiters |= dict.fromkeys(warps.tolist(), self.clocks.tick())


class Scheduler:
    """Runs the warps of one block as coroutines, always the first that can go on."""

    def __init__(self, machine: GpuMachine, size: int, slots: Sequence[int], barriers: int) -> None:
        self.clocks, self.wakeup = Clocks(machine.level.size, barriers), threading.Semaphore(0)
        self.error: BaseException | None = None
        self.waiting: dict[tuple[int, int], set[int]] = {}
        self.log, self.in_flight = machine.logs[-1], machine.in_flight
        self.groups = [Warps(self, machine, first, size, slots) for first in range(0, machine.level.size, size)]

    def run(self, body: Step) -> None:
        """Run the code of one thread in all warps."""
        workers = [threading.Thread(target=self._work, args=(group, body), daemon=True) for group in self.groups]
        try:
            for worker in workers:
                worker.start()
            while (left := [group for group in self.groups if not group.done]) and not self.error:
                if (group := next((group for group in left if group.awaits[0]()), None)) is None:
                    waits = "".join(f"\n  thread {group.first} waits {group.awaits[1]}" for group in left)
                    raise Trap(f"deadlock: no thread can go on{waits}", "deadlock")
                group.wakeup.release()
                self.wakeup.acquire()
            if self.error:
                raise self.error
        finally:
            # Wake every coroutine that still waits, so that its Python thread unwinds and ends.
            self.error = self.error or _Abandoned()
            for group in self.groups:
                group.wakeup.release()

    def _work(self, group: Warps, body: Step) -> None:
        group.wakeup.acquire()
        try:
            if not self.error:
                with np.errstate(all="ignore"):
                    body(group)
                for access in (access for access in group.in_flight if access.queue in ("store", "wgmma")):
                    raise Trap(f"thread {group.first} ends before the wait for the instruction {access.place}", "async")
                self.in_flight += group.in_flight
        except BaseException as error:
            self.error = self.error or error
        group.done = True
        self.wakeup.release()
