"""Runs instructions: who issues them, what their operands must be, tensor cores, and late completion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refcomp.interp.clocks import JOINT, Record
from refcomp.interp.expressions import Compute, Scope, Step, after
from refcomp.interp.loops import along, thread_level
from refcomp.interp.machine import Machine, Place
from refcomp.interp.memory import FILLING, Memory, Site, Sum
from refcomp.interp.races import Level
from refcomp.interp.reference import Prelude
from refcomp.interp.tensor_core import mma
from refcomp.interp.values import Value, element, pick
from refcomp.spec.access import accesses, inline_call
from refcomp.spec.expr import ZERO, Load, Var, op, substitute, variables
from refcomp.spec.fragments import alignments
from refcomp.spec.ir import GROUP_THREADS, Body, Call, Store, Tile
from refcomp.spec.node import find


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


class Issue:
    """One call of an instruction. Its tiles' indices are evaluated once, into slots, and its body uses those."""

    def __init__(self, call: Call, scope: Scope, compile_body: Callable[[Body, Scope], Step]) -> None:
        self.call, self.scope, self.instruction = call, scope, call.instruction
        plan = self.plan = scope.frame.plan
        self.issuers = GROUP_THREADS[self.instruction.issuer]
        self.prelude: Prelude = []
        self.starts = [[self._slot(scope.compute(index)) for index in tile.indices] for tile in call.tiles]
        self.tiles = [
            Tile(tile.buffer, tuple(Var(f"#{slot}") for slot in slots))
            for tile, slots in zip(call.tiles, self.starts, strict=True)
        ]
        values = {Var(f"#{slot}"): Sum(((slot, 1),)) for slot, _ in self.prelude}
        within = scope._replace(values={**scope.values, **values}, call=call)
        self.body = compile_body(inline_call(call.but(tiles=tuple(self.tiles))), within)
        self.multiply = self._tensor_core(within) if self.instruction.tensor_core else None
        operands = zip(self.tiles, self.instruction.body.params, self.instruction.needs, strict=True)
        self.alignments = [
            (at, what, within.compute(value), multiple)
            for at, (tile, param, needs) in enumerate(operands)
            if plan.func.lowered or tile.buffer in plan.func.params  # scratch has no addresses until it is lowered
            for what, value, multiple in alignments(tile, param, needs)
        ]
        self.comparisons = [] if plan.func.lowered or self.issuers == 1 else list(self._against_lane_zero())
        self.late = self.instruction.queue and (plan.func.lowered or (plan.waits and self.instruction.queue == "copy"))
        self.run: Step = after(self.prelude, self._run)

    def _slot(self, compute: Callable[[Machine], Value]) -> int:
        self.prelude.append((slot := self.scope.frame.slot(), compute))
        return slot

    def _run(self, machine: Machine) -> None:
        saved = machine.slots[:], machine.mask, machine.level
        for at, name, differs in self.comparisons:
            self._agree(machine, differs(machine), at, f"varies along {name}, which is bound to threadIdx.x")
        chosen: Sequence[int] = ()
        if self.issuers > 1 and self.plan.func.lowered:
            chosen = self._act_as_groups(machine)
        elif self.instruction.queue in ("mbarrier", "store") and machine.team:
            chosen = _drop_idle(machine, machine.team.level)
        for at, what, value, multiple in self.alignments:
            if Site(0, machine.mask).anywhere(off := value(machine) % multiple != 0):
                lane = machine.confirm(off)
                found = f"{self._tile(machine, at, lane)} is misaligned: it {what} {pick(value(machine), lane)}"
                wanted = f"{self.instruction.name} needs a multiple of {multiple}"
                machine.trap("alignment", f"{found}, but {wanted}", self.scope.place, lane)
        for slot in self.starts[-1] if self.instruction.queue == "store" else ():
            if Site(0, machine.mask).anywhere(before := machine.slots[slot] < 0):
                tile = self._tile(machine, -1, lane := machine.confirm(before))
                machine.trap("bounds", f"the copy engine cannot store a tile from {tile} on", self.scope.place, lane)
        machine.issuing = [] if self.late else None
        (self.multiply if self.multiply and machine.floats.rounds else self.body)(machine)
        if machine.issuing:
            self._launch(machine, machine.issuing, chosen)
        machine.issuing = None
        machine.slots[:], machine.mask, machine.level = saved

    def _tile(self, machine: Machine, at: int, lane: tuple[int, ...]) -> str:
        return element(self.tiles[at].buffer.name, [pick(machine.slots[slot], lane) for slot in self.starts[at]])

    def _agree(self, machine: Machine, differs: Value, at: int | None, how: str) -> None:
        if Site(0, machine.mask).anywhere(differs):
            lane = machine.confirm(differs)
            message = f"the threads of a {self.instruction.issuer} issue {self.instruction.name} together, but "
            message += how if at is None else f"its operand {self._tile(machine, at, lane)} {how}"
            machine.trap("warp", message, self.scope.place, lane)

    def _against_lane_zero(self) -> Iterator[tuple[int, str, Compute]]:
        """Iterations bound to threadIdx.x will be the lanes of a warp, so each is compared with the first."""
        lanes = [loop.var for loop, _ in self.scope.place.loops if loop.thread == "threadIdx.x"]
        buffers = [tile.buffer for tile in self.tiles]
        for access in accesses(self.plan.func) if lanes else ():
            if access.stmt is self.call and access.buffer in buffers:
                corner = {loop.var: ZERO for loop in access.loops if loop.var.name[0] == "."}
                for index in substitute(access.indices, corner):
                    for var in (var for var in lanes if var in variables(index)):
                        differs = op("ne", index, substitute(index, {var: ZERO}))
                        yield buffers.index(access.buffer), var.name, self.scope.compute(differs)

    def _act_as_groups(self, machine: Machine) -> Sequence[int]:
        """Check that the threads of each group agree, and let the first of them stand for it."""
        threads, size = thread_level(machine), self.issuers
        if threads is None:
            self._agree(machine, True, None, "only one thread runs here")
            return ()
        if threads.size % size:
            self._agree(machine, threads.index >= threads.radix // 2 // size * size, None, f"it has fewer than {size}")
        if machine.mask is not None:
            uneven, mask = _unlike(machine, machine.mask, threads, size), machine.mask
            machine.mask = None
            self._agree(machine, uneven, None, "not all of them are active")
            machine.mask = mask
        for at, tile in enumerate(self.tiles):
            for slot in self.starts[at]:
                self._agree(machine, _unlike(machine, machine.slots[slot], threads, size), at, "differs among them")
            copy = machine.slots[self.scope.place.buffers[tile.buffer].copy]
            self._agree(machine, _unlike(machine, copy, threads, size), at, "is private to each of them")
        _keep(machine, threads, leaders := range(0, threads.size, size), threads.radix // 2)
        return leaders

    def _tensor_core(self, scope: Scope) -> Step:
        """A closure for `C += A @ B` with the hardware's rounding. The body says which way round A and B are stored."""
        body = self.instruction.body
        store = find(body, Store)[-1]
        indices = [next(load.indices for load in find(store, Load) if load.buffer == param) for param in body.params]
        row, (depth,) = store.indices[0], set(indices[0]) - set(store.indices)
        slots = [scope.frame.slot(), scope.frame.slot()]
        axes = [Var("#row"), Var("#column")]
        scope = scope._replace(values={**scope.values, **{v: Sum(((s, 1),)) for v, s in zip(axes, slots, strict=True)}})
        operands = []
        for tile, param, used, first in zip(self.tiles, body.params, indices, (row, depth, row), strict=True):
            order = 1 if used[0] == first else -1
            moved = (start + axis for start, axis in zip(tile.indices[-2:], axes[::order], strict=True))
            operands.append(
                (scope.reference(tile.buffer, (*tile.indices[:-2], *moved)), self.plan.shape(param)[::order])
            )
        arch = dict(self.plan.func.notes).get("arch", "sm_90")

        def run(machine: Machine) -> None:
            tiles = []
            for reference, shape in operands:
                for axis in (0, 1):
                    machine.slots[slots[axis]] = along(machine, range(shape[axis]), machine.level.axes + 1 - axis)
                tiles.append(np.moveaxis(reference.load(machine), (0, 1), (-2, -1)))
            result = mma(tiles[0], tiles[1], tiles[2], arch, self.instruction.tensor_core)
            operands[2][0].store(machine, np.moveaxis(result, (-2, -1), (0, 1)))

        return run

    def _launch(
        self, machine: Machine, issued: list[tuple[Memory, Site, int, bool, Record | None]], chosen: Sequence[int]
    ) -> None:
        """The body has run already, but what it touched is out of reach until a wait."""
        everyone = np.broadcast_shapes(*(np.shape(level.index) for level in machine.level.chain))
        queue, place, team = self.instruction.queue, self.scope.place, machine.team
        arriving = team.arriving if team and queue in ("copy", "mbarrier") else None
        if queue == "mbarrier" and not arriving:
            machine.trap("async", f"{self.instruction.name} must stand within an arrival at an mbarrier", place, ())
        for memory, site, offset, writes, record in issued:
            if arriving:
                if record:
                    team.clocks.enter(memory, replace(record, who=JOINT, agents=[arriving.agent]))
            elif memory.buffer in self.plan.homes or memory.buffer in self.plan.func.outputs:
                whole = Site(site.address + np.zeros(everyone, np.int64), site.mask)
                group = machine.committed.get(queue, 0)
                ends = "" if writes and queue == "store" else queue  # a wait frees a store's source, and no more
                flight = Flight(memory, whole, offset, writes, group, machine.level, chosen, ends, place, record)
                flight.mark(whole, 1)
                machine.flights.append(flight)


def _by_thread(value: Value, threads: Level) -> bool:
    return type(value) is np.ndarray and value.ndim >= threads.axes and value.shape[-threads.axes] == threads.size


def _of(machine: Machine, value: Value, threads: Level, chosen: Sequence[int]) -> Value:
    """`value` in some of the threads."""
    if not _by_thread(value, threads):
        return value
    found = machine.memo.get(key := ("of", id(value), threads.axes, chosen))
    return found[0] if found else machine.remember(key, value.take(chosen, -threads.axes), value, value.size)


def _unlike(machine: Machine, value: Value, threads: Level, size: int) -> Value:
    """The threads in which `value` is not what it is in the first of their group."""
    if not _by_thread(value, threads):
        return False
    if found := machine.memo.get(key := ("unlike", id(value), threads.axes, size)):
        return found[0]
    differs = value.take(np.arange(threads.size) // size * size, -threads.axes) != value
    return machine.remember(key, differs if differs.any() else False, value, value.size)


def _drop_idle(machine: Machine, threads: Level) -> Sequence[int]:
    """Go on with the active threads alone, if they are the same in all lanes. It saves much, for a large tile."""
    if machine.mask is None or machine.mask.shape != threads.index.shape:
        return ()
    _keep(machine, threads, chosen := tuple(np.flatnonzero(machine.mask).tolist()), 0)
    return chosen


def _keep(machine: Machine, threads: Level, chosen: Sequence[int], renumber: int) -> None:
    """Go on with the lanes of some threads alone, whose numbers grow by `renumber`."""
    machine.slots[:] = [_of(machine, value, threads, chosen) for value in machine.slots]
    machine.mask = _of(machine, machine.mask, threads, chosen)
    if found := machine.memo.get(key := (machine.level, chosen)):
        machine.level = found[0]
        return
    level = replace(threads, index=threads.index[list(chosen)] + renumber, size=len(chosen))
    for below in machine.level.chain[len(threads.chain) :]:
        level = replace(below, parent=level)
    machine.level = machine.remember(key, level)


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
            ready = _of(machine, ready, threads, flight.chosen)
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
