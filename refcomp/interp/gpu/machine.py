"""The state that GPU threads add to a run: their committed groups, and the accesses that are still under way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refcomp.interp.gpu.clocks import Clocks, Event
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import PENDING_WRITE, Memory, Site
from refcomp.interp.vectorized.plan import Plan
from refcomp.interp.vectorized.races import Level
from refcomp.interp.vectorized.slots import Place
from refcomp.interp.vectorized.values import Floats, Mask, Value


class Issued(NamedTuple):
    """An access of the asynchronous instruction that is being issued. It has a `event` if clocks order it."""

    memory: Memory
    site: Site
    offset: int
    writes: bool
    event: Event | None


@dataclass(eq=False)
class PendingAccess:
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
    event: Event | None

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
        self.issuing: list[Issued] | None = None
        self.clocks: Clocks | None = None
