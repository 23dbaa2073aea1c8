"""Loads and stores, with their checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from refcomp.interp.traps import element
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Affine, Memory, Place, Site, Storage, Terms, Value, pick
from refcomp.interp.vectorized.plan import Misspeculation
from refcomp.spec.expr import Buffer

Prelude = list[tuple[int, Callable[[Machine], Value]]]
"""Slots to fill before some sums can be taken, each with how."""


@dataclass(eq=False)
class Accessor:
    """One load or store. It `reduces` if it is part of an accumulation or of its init.

    One that `peeks` is a debugger's, and may read what is unwritten.
    """

    buffer: Buffer
    storage: Storage
    indices: Sequence[Affine]
    prelude: Prelude
    place: Place
    reduces: bool = False
    peeks: bool = False
    before: Callable[[Machine, Memory, Site, int, bool], None] | None = None
    """An extension's hook, which is given the site, its offset and whether it writes."""
    after: Callable[[Machine, Value, bool], None] | None = None
    """Another, which is given the value and whether it was written."""

    def __post_init__(self) -> None:
        storage = self.storage
        self.ranges = list(zip(self.indices, storage.shape, strict=True))
        self.address = Affine(((storage.copy, storage.stride),))
        for axis, index in enumerate(self.indices):
            # Only a box of the buffer is held. That the index stays within it is a guess, and so is checked too.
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
        # Lane arrays are never changed in place, so their identities stand for their contents.
        key = (self.key, id(machine.mask), *[type(slots[at]) is np.ndarray and id(slots[at]) for at in self.inputs])
        found = machine.memo.get(key)
        site, offset, terms, limits = found[0] if found else self._split(machine, key)
        for uniform, low, high in limits:
            total = 0
            for slot, factor in uniform:
                total += slots[slot] * factor
            if not low <= total < high:
                return self._locate_slowly(machine, verb)
        for slot, factor in terms:
            offset += slots[slot] * factor
        return site, offset

    def _split(self, machine: Machine, key: Hashable) -> tuple[Site, int, Terms, list[tuple[Terms, int, int]]]:
        """Split each index into a part that varies across lanes and one that does not.

        The extremes of the first turn the bounds check of every lane into one scalar comparison of the second.
        """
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
        # Move the least address into the offset, so that no active lane's is negative.
        if type(address) is np.ndarray and (start := int(Site(address, mask).active.min())):
            address = address - start
        result = Site(address, mask), self.address.offset + start, terms, limits
        return machine.remember(key, result, [machine.slots[slot] for slot in self.inputs], 2 * np.size(address))

    def _locate_slowly(self, machine: Machine, verb: str) -> tuple[Site, int]:
        """The quick test failed: an index is out of bounds, or outside the box that was kept, or has wrapped around."""
        indices = [machine.value_of(index) for index in self.indices]
        outside: Value = False
        for index, extent in zip(indices, self.storage.shape, strict=True):
            outside = outside | (index < 0) | (index >= extent)
        if (lane := machine.fault(outside)) is not None:
            name, shape = element(self.buffer.name, [pick(index, lane) for index in indices]), self.storage.shape
            machine.trap("bounds", f"out-of-bounds {verb} of {name}, whose shape is {shape}", self.place, lane)
        # In bounds, so it must have left the box that was guessed.
        if len(self.ranges) > len(indices):
            machine.plan.feedback.full_copies.add(self.buffer)
            raise Misspeculation
        return Site(machine.value_of(self.address), machine.mask), 0

    def _begin(self, machine: Machine, writes: bool) -> tuple[Memory, Site, int]:
        site, offset = self.locate(machine, "write" if writes else "read")
        memory: Memory = machine.slots[self.storage.memory]
        if len(machine.logs) > memory.depth:
            machine.record(memory, (site, offset, writes), machine.level, self.place, self.reduces)
        if self.before:
            self.before(machine, memory, site, offset, writes)
        return memory, site, offset

    def load(self, machine: Machine) -> Value:
        """The element in each active lane."""
        memory, site, offset = self._begin(machine, writes=False)
        if memory.written is not None and (site, offset) not in memory.initialized and not self.peeks:
            if (lane := machine.fault(np.logical_not(site.take(memory.written, offset)))) is not None:
                # The buffer was guessed to be private, and an earlier iteration may have written this.
                if (placement := machine.plan.placements.get(self.buffer)) and placement.loop:
                    machine.plan.feedback.hoists[self.buffer] += 1
                    raise Misspeculation
                name = memory.name(offset + pick(site.address, lane), lane)
                machine.trap("unwritten", f"read of {name}, which has not been written", self.place, lane)
            _mark_initialized(memory, site, offset)
        value = site.take(memory.data, offset)
        if self.after:
            self.after(machine, value, False)
        return value

    def store(self, machine: Machine, value: Value) -> None:
        """Write the element in each active lane."""
        memory, site, offset = self._begin(machine, writes=True)
        for axis in memory.shared_axes:  # lanes that share a copy must all write the same
            if any(_varies(part, axis) for part in (value, site.address, site.mask)):
                machine.plan.feedback.full_copies.add(self.buffer)
                raise Misspeculation
        site.put(memory.data, offset, value)
        if memory.written is not None and (site, offset) not in memory.initialized:
            site.put(memory.written, offset, True)
            _mark_initialized(memory, site, offset)
        if self.after:
            self.after(machine, value, True)


def _varies(value: Value, axis: int) -> bool:
    return type(value) is np.ndarray and value.ndim >= -axis and value.shape[axis] > 1


def _mark_initialized(memory: Memory, site: Site, offset: int) -> None:
    if len(memory.initialized) > 256:
        memory.initialized.clear()
    memory.initialized.add((site, offset))
