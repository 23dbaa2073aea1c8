"""Runs loops, as lanes where the plan says so."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod

import numpy as np

from refcomp.interp.vectorized.expressions import Compute, Step
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Memory
from refcomp.interp.vectorized.plan import HELD, LANES, Misspeculation, Plan
from refcomp.interp.vectorized.races import AccessLog, Level
from refcomp.spec.dtypes import BOOL
from refcomp.spec.ir import For
from refcomp.support.errors import Trap

LONG = 1 << 12
"""Check the guesses before a loop this long: after a wrong one the data is garbage, and the loop might never end."""


class Loop:
    """A loop that is not one of a lowered func's thread loops."""

    def __init__(self, plan: Plan, loop: For, key: str, slot: int, extent: Compute, body: Step) -> None:
        self.loop, self.key, self.slot, self.extent, self.body = loop, key, slot, extent, body
        self.serial, self.cost, self.invariant = key in plan.serial, plan.costs[key], plan.invariant(key)
        self.concurrent = loop.concurrent and not plan.stops
        self.only, self.cuts = plan.only.get(key), sorted(plan.feedback.cuts.get(key, ()))
        self.written = plan.written[key]
        self.reduced = {buffer for name, buffer in plan.reductions if name == key}

    def run(self, machine: Machine) -> None:
        """Run every iteration, as many at a time as fit."""
        extent = most = self.extent(machine)
        mask, slots, parent = machine.mask, machine.slots, machine.level
        if ragged := type(extent) is np.ndarray:
            most = int((extent if mask is None else np.where(mask, extent, 0)).max())
        if most > LONG:
            machine.verify_all()
        values = range(most) if self.only is None else self.only[: bisect_left(self.only, most)]
        together = 1 if self.serial or len(values) < 2 else self._together(parent)
        # A concurrent loop is logged even when it runs one iteration at a time, so that a race is still found.
        if together < 2 and not (self.concurrent and len(values) > 1):
            for slots[self.slot] in values:
                if not ragged or machine.narrow(extent > slots[self.slot]):
                    self.body(machine)
                    machine.mask = mask
            return
        log = None
        for chunk in self._chunks(values, together):
            if log is None:
                everyone = Level(parent, self.key, (self.loop,), most, most + 1, 1) if self.reduced else None
                earlier = _open(machine, log := AccessLog(self.written, self.reduced, everyone))
            machine.level = self._level(machine, parent, chunk, most)
            slots[self.slot] = machine.level.index
            if not ragged or machine.narrow(machine.index_op("lt", BOOL, (machine.level.index, extent))):
                self.body(machine)
                machine.mask = mask
            # Chunks run in order, so a serial loop may have dependences between them. A concurrent one may not.
            if not self.concurrent or chunk[-1] == values[-1]:
                _close(machine, earlier)
                log = None
        machine.level = parent

    def _together(self, parent: Level) -> int:
        """How many iterations to run at once (strip mining), given the lanes that outer and inner loops take."""
        lanes = parent.lanes
        if self.invariant:  # nothing here has an axis for those loops, so their lanes cost nothing
            lanes = prod(one.size for one in parent.chain if one.key not in self.invariant)
        return max(min(int(LANES / (lanes * self.cost.lanes)), HELD // (lanes * self.cost.held + 1)), 1)

    def _chunks(self, values: Sequence[int], together: int) -> Iterator[Sequence[int]]:
        # Even out the chunks, so that the last is no sliver. Then split them where a trap has asked for it.
        together = -(-len(values) // max(round(len(values) / together), 1))
        edges = [0, *(bisect_left(values, cut) for cut in self.cuts), len(values)]
        for start, stop in pairwise(edges):
            for first in range(start, stop, together):
                yield values[first : min(first + together, stop)]

    def _level(self, machine: Machine, parent: Level, chunk: Sequence[int], most: int) -> Level:
        key = (parent, self, chunk[0], len(chunk), most)
        if found := machine.memo.get(key):
            return found[0]
        index = chunk[0] if len(chunk) == 1 else along(machine, chunk, parent.axes)
        return machine.remember(key, Level(parent, self.key, (self.loop,), index, most + 1, len(chunk)))


class IntegerSum(Loop):
    """A loop that only adds integers to one element. Any order gives the same bits, so its terms can be lanes too.

    `term` gives what an iteration adds, and `add` adds a total.
    """

    term: Compute
    add: Callable[[Machine, np.ndarray], None]

    def run(self, machine: Machine) -> None:
        count, parent = self.extent(machine), machine.level
        together = 2 * LANES // parent.lanes
        if type(count) is np.ndarray or min(count, together) < 4 or self.only is not None or self.cuts:
            return super().run(machine)
        if count > LONG:
            machine.verify_all()
        machine.slots[self.slot] = 0
        self.body(machine)  # with the init, if there is one
        for chunk in self._chunks(range(1, count), together):
            earlier = _open(machine, AccessLog(set(), set(), None))
            machine.level = self._level(machine, parent, chunk, count)
            machine.slots[self.slot] = index = machine.level.index
            try:
                terms = np.broadcast_arrays(self.term(machine), index)[0]
            except Trap:  # the plain loop says where, and leaves the sum as it then stood
                machine.plan.feedback.cuts.setdefault(self.key, set()).add(chunk[0])
                raise Misspeculation from None
            _close(machine, earlier)
            machine.level = parent
            self.add(machine, terms.sum(0) if len(chunk) > 1 else terms)
        return None


def along(machine: Machine, values: Sequence[int], axes: int) -> np.ndarray:
    """`values` on a new lane axis, after `axes` others."""
    key = ("along", values if isinstance(values, range) else tuple(values), axes)
    if found := machine.memo.get(key):
        return found[0]
    array = np.arange(values.start, values.stop) if isinstance(values, range) else np.array(values)
    return machine.remember(key, array.reshape((-1,) + (1,) * axes), None, len(values))


def _open(machine: Machine, log: AccessLog) -> set[Memory]:
    """Start a log. Returns the memories that the one around it has already seen."""
    earlier: set[Memory] = set(machine.logs[-1].entries) if machine.logs else set()
    machine.logs.append(log)
    return earlier


def _close(machine: Machine, earlier: set[Memory]) -> None:
    """Verify the innermost log. That tells outer lanes apart too, so the next one need not repeat it."""
    machine.verify(log := machine.logs[-1])
    machine.logs.pop()
    if machine.logs:
        outer = machine.logs[-1]
        for memory in (log.entries.keys() & outer.entries.keys()) - earlier:
            outer.checked[memory] = len(outer.entries[memory])
