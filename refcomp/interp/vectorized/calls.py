"""Runs an instruction by its body, once its operands are known to be aligned."""

from __future__ import annotations

from collections.abc import Callable

from refcomp.interp.traps import element
from refcomp.interp.vectorized.accessors import Prelude
from refcomp.interp.vectorized.expressions import Scope, Step, after
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.slots import Affine
from refcomp.interp.vectorized.values import Lane, Value, pick
from refcomp.spec.access import inline_call
from refcomp.spec.expr import Var
from refcomp.spec.fragments import alignments
from refcomp.spec.ir import Body, Call, Tile


class CallSite:
    """One call of an instruction. Its tiles' indices are evaluated once, into slots, and its body uses those."""

    def __init__(self, call: Call, scope: Scope, compile_body: Callable[[Body, Scope], Step]) -> None:
        self.call, self.scope, self.instruction = call, scope, call.instruction
        func = scope.frame.plan.func
        self.prelude: Prelude = []
        self.starts = [[self._slot(scope.compute(index)) for index in tile.indices] for tile in call.tiles]
        tiles = [
            Tile(tile.buffer, tuple(Var(f"#{slot}") for slot in slots))
            for tile, slots in zip(call.tiles, self.starts, strict=True)
        ]
        values = {Var(f"#{slot}"): Affine(((slot, 1),)) for slot, _ in self.prelude}
        within = self.within = scope._replace(values={**scope.values, **values}, call=call)
        slotted = self.slotted = call.but(tiles=tuple(tiles))
        self.body = compile_body(inline_call(slotted), within)
        self.alignments = [
            (at, what, within.compute(value), multiple)
            for at, (tile, param, needs) in enumerate(slotted.operands)
            if func.lowered or tile.buffer in func.params  # scratch has no addresses until it is lowered
            for what, value, multiple in alignments(tile, param, needs)
        ]
        self.run: Step = after(self.prelude, self.issue)

    def _slot(self, compute: Callable[[Machine], Value]) -> int:
        self.prelude.append((slot := self.scope.frame.slot(), compute))
        return slot

    def issue(self, machine: Machine) -> None:
        self.check_alignment(machine)
        self.body(machine)

    def check_alignment(self, machine: Machine) -> None:
        for at, what, value, multiple in self.alignments:
            if machine.anywhere(off := value(machine) % multiple != 0):
                lane = machine.confirm(off)
                found = f"{self._tile(machine, at, lane)} is misaligned: it {what} {pick(value(machine), lane)}"
                wanted = f"{self.instruction.name} needs a multiple of {multiple}"
                machine.trap("alignment", f"{found}, but {wanted}", self.scope.place, lane)

    def _tile(self, machine: Machine, at: int, lane: Lane) -> str:
        return element(self.call.tiles[at].buffer.name, [pick(machine.slots[slot], lane) for slot in self.starts[at]])
