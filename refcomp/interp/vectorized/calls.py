"""Runs instructions: who issues them, what their operands must be, and tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from refcomp.interp.gpu.asynchronous import launch
from refcomp.interp.gpu.threads import drop_idle, keep_threads, thread_level, unlike_leader
from refcomp.interp.tensor_core import mma
from refcomp.interp.traps import element
from refcomp.interp.vectorized.accessors import Prelude
from refcomp.interp.vectorized.expressions import Compute, Scope, Step, after
from refcomp.interp.vectorized.loops import along
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Sum
from refcomp.interp.vectorized.values import Value, pick
from refcomp.spec.access import accesses, inline_call
from refcomp.spec.expr import ZERO, Load, Var, op, substitute, variables
from refcomp.spec.fragments import alignments
from refcomp.spec.ir import GROUP_THREADS, Body, Call, Store, Tile
from refcomp.spec.node import find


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
        slotted = call.but(tiles=tuple(self.tiles))
        self.body = compile_body(inline_call(slotted), within)
        self.multiply = self._tensor_core(within) if self.instruction.tensor_core else None
        self.alignments = [
            (at, what, within.compute(value), multiple)
            for at, (tile, param, needs) in enumerate(slotted.operands)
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
            chosen = drop_idle(machine, machine.team.level)
        for at, what, value, multiple in self.alignments:
            if machine.anywhere(off := value(machine) % multiple != 0):
                lane = machine.confirm(off)
                found = f"{self._tile(machine, at, lane)} is misaligned: it {what} {pick(value(machine), lane)}"
                wanted = f"{self.instruction.name} needs a multiple of {multiple}"
                machine.trap("alignment", f"{found}, but {wanted}", self.scope.place, lane)
        for slot in self.starts[-1] if self.instruction.queue == "store" else ():
            if machine.anywhere(before := machine.slots[slot] < 0):
                tile = self._tile(machine, -1, lane := machine.confirm(before))
                machine.trap("bounds", f"the copy engine cannot store a tile from {tile} on", self.scope.place, lane)
        machine.issuing = [] if self.late else None
        (self.multiply if self.multiply and machine.floats.rounds else self.body)(machine)
        if machine.issuing:
            launch(machine, self.instruction, chosen, self.scope.place)
        machine.issuing = None
        machine.slots[:], machine.mask, machine.level = saved

    def _tile(self, machine: Machine, at: int, lane: tuple[int, ...]) -> str:
        return element(self.tiles[at].buffer.name, [pick(machine.slots[slot], lane) for slot in self.starts[at]])

    def _agree(self, machine: Machine, differs: Value, at: int | None, how: str) -> None:
        if machine.anywhere(differs):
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
                corner = {loop.var: ZERO for loop in access.loops if loop.in_instruction}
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
            uneven, mask = unlike_leader(machine, machine.mask, threads, size), machine.mask
            machine.mask = None
            self._agree(machine, uneven, None, "not all of them are active")
            machine.mask = mask
        for at, tile in enumerate(self.tiles):
            for slot in self.starts[at]:
                self._agree(
                    machine, unlike_leader(machine, machine.slots[slot], threads, size), at, "differs among them"
                )
            copy = machine.slots[self.scope.place.buffers[tile.buffer].copy]
            self._agree(machine, unlike_leader(machine, copy, threads, size), at, "is private to each of them")
        keep_threads(machine, threads, leaders := range(0, threads.size, size), threads.radix // 2)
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
            reference = scope.reference(tile.buffer, (*tile.indices[:-2], *moved))
            operands.append((reference, self.plan.shape(param)[::order]))
        arch = self.plan.func.note("arch", "sm_90")

        def run(machine: Machine) -> None:
            tiles = []
            for reference, shape in operands:
                for axis in (0, 1):
                    machine.slots[slots[axis]] = along(machine, range(shape[axis]), machine.level.axes + 1 - axis)
                tiles.append(np.moveaxis(reference.load(machine), (0, 1), (-2, -1)))
            result = mma(tiles[0], tiles[1], tiles[2], arch, self.instruction.tensor_core)
            operands[2][0].store(machine, np.moveaxis(result, (-2, -1), (0, 1)))

        return run
