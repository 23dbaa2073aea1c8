"""Keeps what an asynchronous instruction touches out of reach, from its issue until the wait for its group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refcomp.interp.gpu.clocks import JOINT, Record
from refcomp.interp.gpu.threads import of_threads, thread_level
from refcomp.interp.vectorized.machine import Machine, Place
from refcomp.interp.vectorized.memory import FILLING, Memory, Site
from refcomp.interp.vectorized.races import Level
from refcomp.interp.vectorized.values import Value
from refcomp.spec.ir import Instruction


@dataclass(eq=False)
class Flight:
    """An access by an asynchronous instruction, in the lanes that have not yet waited for its `group`."""

    memory: Memory
    site: Site
    offset: int
    writes: bool
    group: Value
    level: Level
    chosen: Sequence[int]
    """The threads that its lanes stand for, if not all."""
    queue: str
    place: Place
    record: Record | None

    def mark(self, site: Site, sign: int) -> None:
        """Count the access in to the memory's pending ones, or out."""
        if self.memory.busy is None:
            self.memory.busy = np.zeros(self.memory.data.size, np.int64)
        np.add.at(self.memory.busy[self.offset :], site.active, sign * (FILLING if self.writes else 1))


def launch(machine: Machine, instruction: Instruction, chosen: Sequence[int], place: Place) -> None:
    """An instruction's body has run already, but what it touched is out of reach until a wait."""
    everyone = np.broadcast_shapes(*(np.shape(level.index) for level in machine.level.chain))
    queue, team, plan = instruction.queue, machine.team, machine.plan
    arriving = team.arriving if team and queue in ("copy", "mbarrier") else None
    if queue == "mbarrier" and not arriving:
        machine.trap("async", f"{instruction.name} must stand within an arrival at an mbarrier", place, ())
    for memory, site, offset, writes, record in machine.issuing or ():
        if arriving:
            if record:
                team.clocks.enter(memory, replace(record, who=JOINT, agents=[arriving.agent]))
        elif memory.buffer in plan.placements or memory.buffer in plan.func.outputs:
            whole = Site(site.address + np.zeros(everyone, np.int64), site.mask)
            group = machine.committed.get(queue, 0)
            ends = "" if writes and queue == "store" else queue  # a wait frees a store's source, and no more
            flight = Flight(memory, whole, offset, writes, group, machine.level, chosen, ends, place, record)
            flight.mark(whole, 1)
            machine.flights.append(flight)


def commit(machine: Machine, queue: str) -> None:
    """Close a group in each active thread."""
    machine.committed[queue] = machine.committed.get(queue, 0) + (1 if machine.mask is None else machine.mask)


def wait(machine: Machine, pending: int, queue: str, place: Place) -> None:
    """Complete the older groups of each active thread. Their accesses happen now, as far as other threads can tell."""
    threads, remaining = thread_level(machine), []
    for flight in machine.flights:
        ready = np.asarray(flight.group < machine.committed.get(queue, 0) - pending) & (flight.queue == queue)
        ready = ready if machine.mask is None else ready & machine.mask
        if threads and flight.chosen:
            ready = of_threads(machine, ready, threads, flight.chosen)
        site = flight.site
        waiting = True if site.mask is None else site.mask
        if site.anywhere(ready):
            done = site if ready.all() else Site(site.address, np.asarray(waiting & ready))
            flight.mark(done, -1)
            if flight.record:
                record = flight.record if ready.all() else replace(flight.record, site=done)
                machine.team.clocks.enter(flight.memory, record)
            level = flight.level if threads else machine.level
            machine.log(flight.memory, (done, flight.offset, flight.writes), level, place, False)
        if site.anywhere(~ready):
            remaining.append(replace(flight, site=Site(site.address, waiting & ~ready)) if ready.any() else flight)
    machine.flights = remaining
