"""Hazard checks for cp.async, TMA and wgmma: touching an operand between issue and wait is a trap.

An instruction's body runs at once, when it is issued. No valid program can tell, since it may not look until the wait.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refcomp.interp.gpu.clocks import COLLECTIVE
from refcomp.interp.gpu.machine import GpuMachine, PendingAccess
from refcomp.interp.gpu.threads import of_threads, thread_level
from refcomp.interp.gpu.warps import Warps
from refcomp.interp.vectorized.memory import Site
from refcomp.interp.vectorized.slots import Place
from refcomp.spec.ir import Instruction


def start(machine: GpuMachine, instruction: Instruction, chosen: Sequence[int], place: Place) -> None:
    """Mark what an instruction's body has just touched as pending, or hand it to the mbarrier that it completes at."""
    everyone = np.broadcast_shapes(*(np.shape(level.index) for level in machine.level.chain))
    queue, plan = instruction.queue, machine.plan
    arriving = machine.arriving if isinstance(machine, Warps) and queue in ("copy", "mbarrier") else None
    if queue == "mbarrier" and not arriving:
        machine.trap("async", f"{instruction.name} must stand within an arrival at an mbarrier", place, ())
    for memory, site, offset, writes, event in machine.issuing or ():
        if arriving:
            if event and machine.clocks:
                machine.clocks.enter(memory, replace(event, who=COLLECTIVE, agents=[arriving.agent]))
        elif memory.buffer in plan.placements or memory.buffer in plan.func.outputs:
            whole = Site(site.address + np.zeros(everyone, np.int64), site.mask)
            group = machine.committed.get(queue, 0)
            ends = "" if writes and queue == "store" else queue  # a wait frees a store's source, and no more
            access = PendingAccess(memory, whole, offset, writes, group, machine.level, chosen, ends, place, event)
            access.mark(whole, 1)
            machine.in_flight.append(access)


def commit(machine: GpuMachine, queue: str) -> None:
    """Close a group in each active thread."""
    machine.committed[queue] = machine.committed.get(queue, 0) + (1 if machine.mask is None else machine.mask)


def wait(machine: GpuMachine, pending: int, queue: str, place: Place) -> None:
    """Complete the older groups of each active thread. Their accesses happen now, as far as other threads can tell."""
    threads, remaining = thread_level(machine), []
    for access in machine.in_flight:
        ready = np.asarray(access.group < machine.committed.get(queue, 0) - pending) & (access.queue == queue)
        ready = ready if machine.mask is None else ready & machine.mask
        if threads and access.chosen:
            ready = of_threads(machine, ready, threads, access.chosen)
        site = access.site
        waiting = True if site.mask is None else site.mask
        if site.anywhere(ready):
            done = site if ready.all() else Site(site.address, np.asarray(waiting & ready))
            access.mark(done, -1)
            if access.event and machine.clocks:
                event = access.event if ready.all() else replace(access.event, site=done)
                machine.clocks.enter(access.memory, event)
            level = access.level if threads else machine.level
            machine.record(access.memory, (done, access.offset, access.writes), level, place, False)
        if site.anywhere(~ready):
            remaining.append(replace(access, site=Site(site.address, waiting & ~ready)) if ready.any() else access)
    machine.in_flight = remaining
