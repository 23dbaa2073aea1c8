"""The checks that a load or store gets on a GPU: pending operands, the owners of fragments, and happens-before.

For cp.async, TMA and wgmma, touching an operand between issue and wait is a trap. So an instruction's body can run at
once, when it is issued: no valid program can tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refcomp.interp.gpu.clocks import COLLECTIVE, Event
from refcomp.interp.gpu.threads import GpuMachine, PendingAccess, of_threads, thread_level
from refcomp.interp.gpu.warps import Warps
from refcomp.interp.traps import element
from refcomp.interp.vectorized.accessors import Accessor
from refcomp.interp.vectorized.expressions import Scope
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import PENDING_WRITE, Memory, Place, Site, Value, pick
from refcomp.spec.expr import Expr
from refcomp.spec.fragments import HOLDERS, group_of, holder
from refcomp.spec.ir import Instruction


class Hazards:
    """The checks of one load or store."""

    def __init__(self, accessor: Accessor, indices: Sequence[Expr], scope: Scope) -> None:
        self.buffer, self.indices, self.place = accessor.buffer, accessor.indices, accessor.place
        instruction = scope.call.instruction if scope.call else None
        self.collective = bool(instruction and instruction.issuer != "thread")
        self.async_proxy = bool(instruction and any(needs.swizzled for needs in instruction.needs))
        self.wgmma = bool(instruction and instruction.queue == "wgmma" and self.buffer.scope == "wgmma")
        in_registers = self.buffer.scope in HOLDERS and scope.frame.plan.func.lowered
        self.holder = scope.compute(holder(self.buffer, indices)) if in_registers and not instruction else None
        """For plain code's access to a fragment, the thread of its group that has the element."""

    def check(self, machine: Machine, memory: Memory, site: Site, offset: int, writes: bool) -> None:
        assert isinstance(machine, GpuMachine)
        # One wgmma may follow another on the same sums with no wait between.
        pending = None if self.wgmma and self.buffer.dtype.bytes == 4 else memory.pending
        # A write must wait for any pending access, and a read only for a pending write.
        early = pending is not None and site.take(pending, offset) >= (1 if writes else PENDING_WRITE)
        if early is not False and (lane := machine.fault(early)) is not None:
            what = f"{'write' if writes else 'read'} of {memory.name(offset + pick(site.address, lane), lane)}"
            message = f"{what} before the wait for an asynchronous instruction's use of it"
            machine.trap("async", message, self.place, lane)
        if self.holder:
            self._check_holder(machine, self.holder(machine))
        event = self._order(machine, memory, site, offset, writes) if isinstance(machine, Warps) else None
        if machine.issuing is not None:
            machine.issuing.append(PendingAccess(memory, site, offset, writes, self.place, machine.level, event))

    def _check_holder(self, machine: Machine, holder: Value) -> None:
        threads = thread_level(machine)
        thread = (threads.index if threads else 0) % group_of(self.buffer)
        if (lane := machine.fault(thread != holder)) is not None:
            name = element(self.buffer.name, [pick(machine.value_of(index), lane) for index in self.indices])
            message = f"thread {pick(thread, lane)} uses {name}, which is in the registers of thread"
            machine.trap("warp", f"{message} {pick(holder, lane)}", self.place, lane)

    def _order(self, warps: Warps, memory: Memory, site: Site, offset: int, writes: bool) -> Event | None:
        """Check an access of specialised warps against the earlier ones."""
        # wgmma reads registers asynchronously, so a fence must order it after plain code's use of them.
        if self.wgmma and memory in warps.unfenced:
            warps.fail("async", f"{self.buffer.name} was used by plain code, with no wgmma fence since", self.place)
        if self.buffer.scope == "wgmma" and not self.wgmma:
            warps.unfenced.add(memory)
        if not warps.plan.clocked(self.buffer) or warps.plan.stops:
            return None
        event = warps.access(site, offset, writes, self.place, self.collective, self.async_proxy)
        warps.clocks.check(warps, memory, event)
        if warps.issuing is None:  # an asynchronous access is entered at its wait
            warps.clocks.enter(memory, event)
        return event


def start_pending(machine: GpuMachine, instruction: Instruction, chosen: Sequence[int], place: Place) -> None:
    """Mark what an instruction's body has just touched as pending, or hand it to the mbarrier that it completes at."""
    everyone = np.broadcast_shapes(*(np.shape(level.index) for level in machine.level.chain))
    queue, plan = instruction.queue, machine.plan
    arriving = machine.arriving if isinstance(machine, Warps) and queue in ("copy", "mbarrier") else None
    if queue == "mbarrier" and not arriving:
        machine.trap("async", f"{instruction.name} must stand within an arrival at an mbarrier", place, ())
    for access in machine.issuing or ():
        if arriving:
            if access.event and machine.clocks:
                machine.clocks.enter(access.memory, replace(access.event, who=COLLECTIVE, agents=[arriving.agent]))
        elif access.memory.buffer in plan.placements or access.memory.buffer in plan.func.outputs:
            # Threads may wait at different times, so each gets an address of its own even where they are equal.
            access.site = Site(access.site.address + np.zeros(everyone, np.int64), access.site.mask)
            access.group, access.level, access.chosen = machine.committed.get(queue, 0), machine.level, chosen
            access.queue = "" if access.writes and queue == "store" else queue  # a wait frees only a store's source
            access.mark(access.site, 1)
            machine.in_flight.append(access)


def commit(machine: GpuMachine, queue: str) -> None:
    """Close a group in each active thread."""
    machine.committed[queue] = machine.committed.get(queue, 0) + (1 if machine.mask is None else machine.mask)


def wait(machine: GpuMachine, pending: int, queue: str, place: Place) -> None:
    """Complete the older groups of each active thread. Their accesses happen now, as far as other threads can tell."""
    threads, remaining = thread_level(machine), []
    for access in machine.in_flight:
        # `wait(n)` leaves the n newest committed groups under way.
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
