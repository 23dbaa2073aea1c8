"""A happens-before race detector, with vector clocks, for the shared memory of specialised warps.

An agent is a warp, or an mbarrier, which stands for the copies that complete at it. A clock has, for each agent, the
time up to which its accesses come before what the clock's holder does next.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Memory, Place, Site, Value, first_lane, pick
from refcomp.spec.ir import WARP

GENERIC, ASYNC = 0, 1
"""A clock's two rows, one for each of PTX's memory proxies. Plain loads and stores use the generic proxy. wgmma and TMA
use the async proxy, which sees a plain write only after a `fence.proxy.async`."""
COLLECTIVE = 1 << 16
"""Stands in place of a thread's number for an access that some agents make together."""


@dataclass(eq=False)
class Event:
    """An access. `who` has each lane's thread, or is COLLECTIVE. wgmma and TMA use the `async_proxy`."""

    site: Site
    offset: int
    writes: bool
    who: Value
    agents: list[int]
    async_proxy: bool
    place: Place
    time: int = 0
    span: tuple[int, int] = (0, 0)
    """Its lowest and highest address, so that most pairs of accesses need no look at their elements."""

    def precedes(self, clock: list[int]) -> bool:
        """Whether all of it comes before a row of a clock."""
        return all(clock[agent] >= self.time for agent in self.agents)


@dataclass(eq=False)
class MBarrier:
    """An mbarrier. `gathered` is the clock of the arrivals so far, and `released` that of the phases that ended."""

    agent: int
    count: int
    gathered: np.ndarray
    released: np.ndarray
    initialized_by: tuple[int, int]
    """The warp that initialised it, and when."""
    arrived: int = 0
    ends: list[int] = field(default_factory=lambda: [0, 0])
    """When the last two phases ended."""
    phase: int = 0
    waiters: dict[int, int] = field(default_factory=dict)
    """When each warp last waited for it."""


class Clocks:
    """The order of events in one block."""

    def __init__(self, threads: int, barriers: int) -> None:
        self.warps, self.now = -(-threads // WARP), 0
        self.known = np.zeros((self.warps, 2, self.warps + barriers), np.int64)
        self.barriers: dict[str, MBarrier] = {}
        self.events: dict[Memory, dict[tuple[object, ...], Event]] = {}

    def tick(self) -> int:
        """A time after everything so far."""
        self.now += 1
        return self.now

    def release(self, warps: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """The clock that some warps hand on. Of one that is not `whole`, the other threads' accesses stay behind."""
        clock = self.known[warps].max(axis=0)
        clock[GENERIC, whole] = self.tick()
        return clock

    def meet(self, warps: np.ndarray) -> None:
        """Some warps meet at a barrier."""
        self.known[warps] = self.release(warps, warps)

    def fence(self, warps: np.ndarray) -> None:
        """Whole warps make a proxy fence."""
        self.known[warps, ASYNC] = self.known[warps, GENERIC]
        self.known[warps, ASYNC, warps] = self.tick()

    def check(self, machine: Machine, memory: Memory, new: Event) -> None:
        """Trap unless every access that shares an element with `new`, one of them writing, comes before it."""
        places = np.asarray(new.site.active + new.offset) % memory.storage.stride
        new.span = low, high = int(places.min()), int(places.max())
        # What all of the new access's agents have seen. Only an access that is not before that needs a closer look.
        known = self.known[new.agents].min(axis=0).tolist()
        # The threads of one store can collide with each other.
        if new.writes and type(new.who) is np.ndarray:
            self._compare(machine, memory, new, new, GENERIC)
        for old in self.events.get(memory, {}).values():
            if (old.writes or new.writes) and old.span[0] <= high and low <= old.span[1]:
                needs_fence = new.async_proxy and old.writes and not old.async_proxy
                for row in (GENERIC, ASYNC) if needs_fence else (GENERIC,):
                    if not old.precedes(known[row]):
                        self._compare(machine, memory, old, new, row)

    def enter(self, memory: Memory, event: Event) -> None:
        """An access has happened. It takes the place of an earlier one like it, which it comes after."""
        event.time = self.tick()
        key = event.site, event.offset, event.writes, id(event.who), *event.agents
        found = self.events.setdefault(memory, {})
        found[key] = event
        if event.time % 32 == 0:  # now and then, forget what every warp has seen
            seen = self.known.min(axis=0).tolist()
            for key in [key for key, old in found.items() if old.precedes(seen[old.writes and not old.async_proxy])]:
                del found[key]

    def _compare(self, machine: Machine, memory: Memory, old: Event, new: Event, row: int) -> None:
        """Look at each element. The threads of a write go in `owners`, where the other access finds them."""
        write, other = (new, old) if new.writes else (old, new)
        other.site.put(memory.owners, other.offset, -1)
        write.site.put(memory.owners, write.offset, write.who)
        found = np.asarray(other.site.take(memory.owners, other.offset))
        earlier, later = (other.who, found) if new.writes else (found, other.who)
        # One thread's own accesses are in program order, but only within one proxy.
        ordered = (earlier == later) & (found != COLLECTIVE) & (row == GENERIC)
        if old is not new:
            before = self.known[:, row] >= old.time  # by warp and agent, then with a last place for COLLECTIVE
            before = np.concatenate([before, before[:, old.agents].all(axis=1, keepdims=True)], axis=1)
            before = np.concatenate([before, before[new.agents].all(axis=0, keepdims=True)])
            agents = tuple(np.where(who == COLLECTIVE, -1, who // WARP % self.warps) for who in (later, earlier))
            ordered = ordered | before[agents]
        if other.site.anywhere(clash := np.asarray((found >= 0) & ~ordered)):
            lane = first_lane(clash, other.site.mask)
            name = memory.name(other.offset + pick(other.site.address, lane), lane)
            first, second = self._name(old, pick(earlier, lane)), self._name(new, pick(later, lane))
            verbs = ["writes" if event.writes else "reads" for event in (old, new)]
            kind, lacks = ("race", "barrier") if row == GENERIC else ("async", "proxy fence")
            if old.agents[0] >= self.warps:
                kind, lacks = "async", "wait at its mbarrier"
            message = f"{second} {verbs[1]} {name}, which {first} {verbs[0]} {old.place}, with no {lacks} in between"
            machine.trap(kind, message, new.place, ())

    def _name(self, event: Event, who: int) -> str:
        if event.agents[0] >= self.warps:
            return "a copy"
        return f"thread {who}" if who != COLLECTIVE else f"an instruction of warp {event.agents[0]}"
