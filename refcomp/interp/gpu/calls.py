"""Runs the instructions that warps issue together, that are asynchronous, or that use tensor cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from refcomp.interp.gpu.asynchronous import start
from refcomp.interp.gpu.machine import GpuMachine
from refcomp.interp.gpu.threads import drop_idle, keep_threads, thread_level, unlike_leader
from refcomp.interp.gpu.warps import Warps
from refcomp.interp.tensor_core import mma, transposed_operands
from refcomp.interp.vectorized.calls import CallSite
from refcomp.interp.vectorized.expressions import Compute, Scope, Step
from refcomp.interp.vectorized.loops import along
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.slots import Affine
from refcomp.interp.vectorized.statements import compile_body
from refcomp.interp.vectorized.values import Value
from refcomp.spec.access import accesses
from refcomp.spec.expr import ZERO, Var, op, substitute, variables
from refcomp.spec.ir import GROUP_THREADS, Call


class GpuCallSite(CallSite):
    """One call of such an instruction."""

    def __init__(self, call: Call, scope: Scope) -> None:
        super().__init__(call, scope, compile_body)
        plan = self.plan = scope.frame.plan
        self.issuers, queue = GROUP_THREADS[self.instruction.issuer], self.instruction.queue
        self.multiply = self._tensor_core(self.within) if self.instruction.tensor_core else None
        self.comparisons = [] if plan.func.lowered or self.issuers == 1 else list(self._against_lane_zero())
        self.asynchronous = queue and (plan.func.lowered or (plan.waits and queue == "copy"))

    def issue(self, machine: Machine) -> None:
        assert isinstance(machine, GpuMachine)
        saved = machine.slots[:], machine.mask, machine.level
        for at, name, differs in self.comparisons:
            self._agree(machine, differs(machine), at, f"varies along {name}, which is bound to threadIdx.x")
        chosen: Sequence[int] = ()
        if self.issuers > 1 and self.plan.func.lowered:
            chosen = self._act_as_groups(machine)
        elif self.instruction.queue in ("mbarrier", "store") and isinstance(machine, Warps):
            chosen = drop_idle(machine, machine.threads)
        self.check_alignment(machine)
        for slot in self.starts[-1] if self.instruction.queue == "store" else ():
            if machine.anywhere(before := machine.slots[slot] < 0):
                tile = self._tile(machine, -1, lane := machine.confirm(before))
                machine.trap("bounds", f"the copy engine cannot store a tile from {tile} on", self.scope.place, lane)
        machine.issuing = [] if self.asynchronous else None
        (self.multiply if self.multiply and machine.floats.rounds else self.body)(machine)
        if machine.issuing:
            start(machine, self.instruction, chosen, self.scope.place)
        machine.issuing = None
        machine.slots[:], machine.mask, machine.level = saved

    def _agree(self, machine: Machine, differs: Value, at: int | None, how: str) -> None:
        if machine.anywhere(differs):
            lane = machine.confirm(differs)
            message = f"the threads of a {self.instruction.issuer} issue {self.instruction.name} together, but "
            message += how if at is None else f"its operand {self._tile(machine, at, lane)} {how}"
            machine.trap("warp", message, self.scope.place, lane)

    def _against_lane_zero(self) -> Iterator[tuple[int, str, Compute]]:
        """Iterations bound to threadIdx.x will be the lanes of a warp, so each is compared with the first."""
        lanes = [loop.var for loop, _ in self.scope.place.loops if loop.thread == "threadIdx.x"]
        buffers = [tile.buffer for tile in self.call.tiles]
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
        for at, tile in enumerate(self.call.tiles):
            for slot in self.starts[at]:
                self._agree(
                    machine, unlike_leader(machine, machine.slots[slot], threads, size), at, "differs among them"
                )
            copy = machine.slots[self.scope.place.buffers[tile.buffer].copy]
            self._agree(machine, unlike_leader(machine, copy, threads, size), at, "is private to each of them")
        keep_threads(machine, threads, leaders := range(0, threads.size, size), threads.radix // 2)
        return leaders

    def _tensor_core(self, scope: Scope) -> Step:
        """A closure for `C += A @ B` with the hardware's rounding."""
        slots = [scope.frame.slot(), scope.frame.slot()]
        axes = [Var("#row"), Var("#column")]
        scope = scope._replace(
            values={**scope.values, **{v: Affine(((s, 1),)) for v, s in zip(axes, slots, strict=True)}}
        )
        operands = []
        for (tile, param, _), transposed in zip(
            self.slotted.operands, transposed_operands(self.instruction), strict=True
        ):
            order = -1 if transposed else 1
            moved = (first + axis for first, axis in zip(tile.indices[-2:], axes[::order], strict=True))
            accessor = scope.accessor(tile.buffer, (*tile.indices[:-2], *moved))
            operands.append((accessor, self.plan.shape(param)[::order]))
        arch = self.plan.func.annotation("arch", "sm_90")

        def run(machine: Machine) -> None:
            tiles = []
            for accessor, shape in operands:
                for axis in (0, 1):
                    machine.slots[slots[axis]] = along(machine, range(shape[axis]), machine.level.axes + 1 - axis)
                tiles.append(np.moveaxis(accessor.load(machine), (0, 1), (-2, -1)))
            result = mma(tiles[0], tiles[1], tiles[2], arch, self.instruction.tensor_core)
            operands[2][0].store(machine, np.moveaxis(result, (-2, -1), (0, 1)))

        return run
