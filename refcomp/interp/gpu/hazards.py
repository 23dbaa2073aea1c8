"""The checks that a load or store gets on a GPU: pending operands, the owners of fragments, and happens-before."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.interp.gpu.clocks import Event
from refcomp.interp.gpu.machine import GpuMachine, Issued
from refcomp.interp.gpu.threads import thread_level
from refcomp.interp.gpu.warps import Warps
from refcomp.interp.traps import element
from refcomp.interp.vectorized.accessors import Accessor
from refcomp.interp.vectorized.expressions import Scope
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import PENDING_WRITE, Memory, Site
from refcomp.interp.vectorized.values import Value, pick
from refcomp.spec.expr import Expr
from refcomp.spec.fragments import HOLDERS, group_of, holder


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
        if pending is not None and site.anywhere(
            early := site.take(pending, offset) >= (1 if writes else PENDING_WRITE)
        ):
            lane = machine.confirm(early)
            what = f"{'write' if writes else 'read'} of {memory.name(offset + pick(site.address, lane), lane)}"
            message = f"{what} before the wait for an asynchronous instruction's use of it"
            machine.trap("async", message, self.place, lane)
        if self.holder:
            self._check_holder(machine, self.holder(machine))
        event = self._order(machine, memory, site, offset, writes) if isinstance(machine, Warps) else None
        if machine.issuing is not None:
            machine.issuing.append(Issued(memory, site, offset, writes, event))

    def _check_holder(self, machine: Machine, holder: Value) -> None:
        threads = thread_level(machine)
        thread = (threads.index if threads else 0) % group_of(self.buffer)
        if machine.anywhere(foreign := thread != holder):
            lane = machine.confirm(foreign)
            name = element(self.buffer.name, [pick(machine.value_of(index), lane) for index in self.indices])
            message = f"thread {pick(thread, lane)} uses {name}, which is in the registers of thread"
            machine.trap("warp", f"{message} {pick(holder, lane)}", self.place, lane)

    def _order(self, warps: Warps, memory: Memory, site: Site, offset: int, writes: bool) -> Event | None:
        """Check an access of specialised warps against the earlier ones."""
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
