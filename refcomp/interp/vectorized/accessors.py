"""Loads and stores, with their checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NoReturn

import numpy as np

from refcomp.interp.gpu.clocks import Issued, Record
from refcomp.interp.traps import element
from refcomp.interp.vectorized.machine import Machine, Place
from refcomp.interp.vectorized.memory import FILLING, Memory, Site, Storage, Sum, Terms
from refcomp.interp.vectorized.plan import Retry
from refcomp.interp.vectorized.values import Value, pick
from refcomp.spec.expr import Buffer
from refcomp.spec.fragments import group_of
from refcomp.spec.ir import Call

Prelude = list[tuple[int, Callable[[Machine], Value]]]
"""Slots to fill before some sums can be taken, each with how."""


@dataclass(eq=False)
class Reference:
    """One load or store. It `reduces` if it is part of an accumulation or of its init. A debugger's `peeks`."""

    buffer: Buffer
    storage: Storage
    indices: Sequence[Sum]
    prelude: Prelude
    place: Place
    reduces: bool = False
    peeks: bool = False
    call: Call | None = None
    holder: Callable[[Machine], Value] | None = None
    """For plain code's access to a fragment, the thread of its group that has the element."""

    def __post_init__(self) -> None:
        storage, record = self.storage, self.call and self.call.instruction
        self.joint = bool(record and record.issuer != "thread")
        self.beside = bool(record and any(needs.swizzled for needs in record.needs))
        self.wgmma = bool(record and record.queue == "wgmma" and self.buffer.scope == "wgmma")
        self.ranges = list(zip(self.indices, storage.shape, strict=True))
        self.address = Sum(((storage.copy, storage.stride),))
        for axis, index in enumerate(self.indices):
            if storage.extents[axis] < storage.shape[axis]:
                index = index.plus(storage.origins[axis], -1)
                self.ranges.append((index, storage.extents[axis]))
            self.address = self.address.plus(index, prod(storage.extents[axis + 1 :]))
        self.inputs = list({slot: None for part in (self.address, *self.indices) for slot, _ in part.terms})
        self.key = repr((storage.memory, *map(tuple, self.indices)))

    def locate(self, machine: Machine, verb: str) -> tuple[Site, int]:
        """The addresses, which are in bounds. Only the terms that are the same in all lanes are added up each time."""
        slots = machine.slots
        for slot, compute in self.prelude:
            slots[slot] = compute(machine)
        key = (self.key, id(machine.mask), *[type(slots[at]) is np.ndarray and id(slots[at]) for at in self.inputs])
        found = machine.memo.get(key)
        site, offset, terms, limits = found[0] if found else self._survey(machine, key)
        for uniform, low, high in limits:
            total = 0
            for slot, factor in uniform:
                total += slots[slot] * factor
            if not low <= total < high:
                self._out_of_bounds(machine, verb)
        for slot, factor in terms:
            offset += slots[slot] * factor
        return site, offset

    def _survey(self, machine: Machine, key: Hashable) -> tuple[Site, int, Terms, list[tuple[Terms, int, int]]]:
        mask, limits = machine.mask, []
        for index, extent in self.ranges:
            varying, uniform = index.split(machine.slots)
            least = most = 0
            if type(varying) is np.ndarray:
                varying = varying if mask is None else Site(varying, mask).active
                least, most = int(varying.min()), int(varying.max())
            low, high = -least - index.offset, extent - most - index.offset
            if uniform or not low <= 0 < high:
                limits.append((uniform, low, high))
        address, terms = self.address.split(machine.slots)
        start = 0
        if type(address) is np.ndarray and (start := int(Site(address, mask).active.min())):
            address = address - start
        result = Site(address, mask), self.address.offset + start, terms, limits
        return machine.remember(key, result, [machine.slots[slot] for slot in self.inputs], 2 * np.size(address))

    def _out_of_bounds(self, machine: Machine, verb: str) -> NoReturn:
        indices = [index.value(machine) for index in self.indices]
        outside: Value = False
        for index, extent in zip(indices, self.storage.shape, strict=True):
            outside = outside | (index < 0) | (index >= extent)
        if len(self.ranges) > len(indices) and not machine.anywhere(outside):
            machine.plan.feedback.plain.add(self.buffer)
            raise Retry
        lane = machine.confirm(outside)
        name = element(self.buffer.name, [pick(index, lane) for index in indices])
        machine.trap("bounds", f"out-of-bounds {verb} of {name}, whose shape is {self.storage.shape}", self.place, lane)

    def _begin(self, machine: Machine, writes: bool) -> tuple[Memory, Site, int]:
        site, offset = self.locate(machine, "write" if writes else "read")
        memory: Memory = machine.slots[self.storage.memory]
        if len(machine.ledgers) > memory.depth:
            machine.log(memory, (site, offset, writes), machine.level, self.place, self.reduces)
        # One wgmma may follow another on the same sums with no wait between.
        busy = None if self.peeks or (self.wgmma and self.buffer.dtype.bytes == 4) else memory.busy
        if busy is not None and site.anywhere(early := site.take(busy, offset) >= (1 if writes else FILLING)):
            lane = machine.confirm(early)
            what = f"{'write' if writes else 'read'} of {memory.name(offset + pick(site.address, lane), lane)}"
            message = f"{what} before the wait for an asynchronous instruction's use of it"
            machine.trap("async", message, self.place, lane)
        if self.holder:
            self._check_holder(machine, self.holder(machine))
        record = self._order(machine, memory, site, offset, writes) if machine.team and not self.peeks else None
        if machine.issuing is not None:
            machine.issuing.append(Issued(memory, site, offset, writes, record))
        return memory, site, offset

    def _check_holder(self, machine: Machine, holder: Value) -> None:
        thread = next((level.index for level in machine.level.chain if level.threads), 0) % group_of(self.buffer)
        if machine.anywhere(foreign := thread != holder):
            lane = machine.confirm(foreign)
            name = element(self.buffer.name, [pick(index.value(machine), lane) for index in self.indices])
            message = f"thread {pick(thread, lane)} uses {name}, which is in the registers of thread"
            machine.trap("warp", f"{message} {pick(holder, lane)}", self.place, lane)

    def _order(self, machine: Machine, memory: Memory, site: Site, offset: int, writes: bool) -> Record | None:
        """Check an access of warps that run apart against the earlier ones."""
        team = machine.team
        if self.wgmma and memory in team.unfenced:
            team.fail("async", f"{self.buffer.name} was used by plain code, with no wgmma fence since", self.place)
        if self.buffer.scope == "wgmma" and not self.wgmma:
            team.unfenced.add(memory)
        if not machine.plan.clocked(self.buffer) or machine.plan.stops:
            return None
        record = team.record(site, offset, writes, self.place, self.joint, self.beside)
        team.clocks.check(machine, memory, record)
        if machine.issuing is None:
            team.clocks.enter(memory, record)
        return record

    def load(self, machine: Machine) -> Value:
        """The element in each active lane."""
        memory, site, offset = self._begin(machine, writes=False)
        if memory.written is not None and (site, offset) not in memory.known and not self.peeks:
            if site.anywhere(unwritten := np.logical_not(site.take(memory.written, offset))):
                lane = machine.confirm(unwritten)
                if (placement := machine.plan.placements.get(self.buffer)) and placement.loop:
                    machine.plan.feedback.hoists[self.buffer] += 1
                    raise Retry
                name = memory.name(offset + pick(site.address, lane), lane)
                machine.trap("unwritten", f"read of {name}, which has not been written", self.place, lane)
            _note_written(memory, site, offset)
        return site.take(memory.data, offset)

    def store(self, machine: Machine, value: Value) -> None:
        """Write the element in each active lane."""
        memory, site, offset = self._begin(machine, writes=True)
        for axis in memory.shared_axes:
            if any(_varies(part, axis) for part in (value, site.address, site.mask)):
                machine.plan.feedback.plain.add(self.buffer)
                raise Retry
        site.put(memory.data, offset, value)
        if memory.written is not None and (site, offset) not in memory.known:
            site.put(memory.written, offset, True)
            _note_written(memory, site, offset)


def _varies(value: Value, axis: int) -> bool:
    return type(value) is np.ndarray and value.ndim >= -axis and value.shape[axis] > 1


def _note_written(memory: Memory, site: Site, offset: int) -> None:
    if len(memory.known) > 256:
        memory.known.clear()
    memory.known.add((site, offset))
