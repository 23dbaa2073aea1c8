"""Turns the statements that only a GPU has into closures, with its warp-wide and asynchronous instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import cast

import numpy as np

from refcomp.interp.gpu.hazards import Hazards, commit, start_pending, wait
from refcomp.interp.gpu.threads import GpuMachine, drop_idle, keep_threads, run_threads, thread_level, unlike_leader
from refcomp.interp.gpu.warps import Scheduler, Warps
from refcomp.interp.reference import has_threads
from refcomp.interp.tensor_core import mma, transposed_operands
from refcomp.interp.vectorized.accessors import Accessor
from refcomp.interp.vectorized.expressions import Compute, Extension, Scope, Step
from refcomp.interp.vectorized.loops import along
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Value
from refcomp.interp.vectorized.statements import CallSite, compile_body, enter
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.expr import ZERO, Expr, Var, op, substitute, variables


class Gpu(Extension):
    """Gives the engine GPU threads. What it compiles must run on a `GpuMachine`."""

    def __init__(self, func: ir.Func) -> None:
        self.instruments = bool(ir.statements_of(func, ir.Wait)) or has_threads(func)

    def statement(self, stmt: ir.Stmt, scope: Scope) -> Step | None:
        return cast(Step | None, _statement(stmt, scope))

    def instrument(self, accessor: Accessor, indices: Sequence[Expr], scope: Scope) -> None:
        if not scope.peeks:
            accessor.before = Hazards(accessor, indices, scope).check


def _statement(stmt: ir.Stmt, scope: Scope) -> Callable[[Warps], None] | None:
    """A launch with an mbarrier, a fence or a barrier for part of its block always runs on `Warps`."""
    place = scope.place
    match stmt:
        case ir.For() if scope.frame.plan.func.lowered and stmt.thread in ir.THREAD_AXES:
            return _threads(stmt, scope)
        case ir.Call(instruction) if instruction.issuer != "thread" or instruction.queue or instruction.tensor_core:
            return GpuCallSite(stmt, scope).run
        case ir.Barrier(count):
            return lambda machine: machine.barrier(count, place)
        case ir.Commit(queue):
            return lambda machine: commit(machine, queue)
        case ir.Wait(pending, queue):
            return lambda machine: wait(machine, pending, queue, place)
        case ir.Fence(kind):
            return lambda machine: machine.fence(kind, place)
        case ir.Signal():
            return _mbarrier(stmt, scope)
    return None


def _mbarrier(stmt: ir.Signal, scope: Scope) -> Callable[[Warps], None]:
    buffer, indices = stmt.barrier.buffer, [scope.compute(index) for index in stmt.barrier.indices]
    if isinstance(stmt, ir.InitBarrier):
        return lambda warps: warps.init_mbarrier(buffer, indices, stmt.count, scope.place)
    if isinstance(stmt, ir.Await):
        parity = scope.compute(stmt.parity)
        return lambda warps: warps.wait(buffer, indices, parity(warps), scope.place)
    body = compile_body(ir.inner(stmt), scope)
    return lambda warps: warps.arrive(buffer, indices, body, scope.place)


def _threads(loop: ir.For, scope: Scope) -> Callable[[GpuMachine], None]:
    """A nest of threadIdx loops becomes one lane axis."""
    body: ir.Body = (loop,)
    extents = []
    while len(body) == 1 and isinstance(body[0], ir.For) and body[0].thread in ir.THREAD_AXES:
        extents.append(scope.compute(body[0].extent))
        scope, body = enter(body[0], scope), body[0].body
    loops, code = scope.place.loops[-len(extents) :], compile_body(body, scope)
    found = ir.statements(body)
    instructions = [stmt.instruction for stmt in found if isinstance(stmt, ir.Call)]
    # Lockstep cannot run threads that wait for each other anywhere but at a barrier of the whole block.
    specialized = any(isinstance(x, ir.Signal | ir.Fence) or (isinstance(x, ir.Barrier) and x.threads) for x in found)
    specialized |= any(each.queue not in ("", "copy") for each in instructions)
    size = max([ir.WARP, *(ir.GROUP_THREADS[each.issuer] for each in instructions)])
    barriers = sum(prod(scope.frame.plan.shape(x.barrier.buffer)) for x in found if isinstance(x, ir.InitBarrier))

    def as_coroutines(machine: GpuMachine) -> None:
        Scheduler(machine, size, [slot for _, slot in loops], barriers).run(code)

    run = as_coroutines if specialized else code
    return lambda machine: run_threads(machine, loops, [extent(machine) for extent in extents], run, specialized)


class GpuCallSite(CallSite):
    """A call of an instruction that a warp issues together, that is asynchronous, or that uses a tensor core."""

    def __init__(self, call: ir.Call, scope: Scope) -> None:
        super().__init__(call, scope)
        self.issuers, queue, plan = ir.GROUP_THREADS[self.instruction.issuer], self.instruction.queue, self.plan
        self.multiply = self._tensor_core(self.within) if self.instruction.tensor_core else None
        self.comparisons = [] if plan.func.lowered or self.issuers == 1 else list(self._against_lane_zero())
        self.asynchronous = queue and (plan.func.lowered or (plan.waits and queue == "copy"))

    def issue(self, machine: Machine) -> None:
        assert isinstance(machine, GpuMachine)
        # The body runs in fewer lanes, one for each group of threads, so all that has a lane axis is put back after.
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
            if (lane := machine.fault(machine.slots[slot] < 0)) is not None:
                tile = self._tile(machine, -1, lane)
                machine.trap("bounds", f"the copy engine cannot store a tile from {tile} on", self.scope.place, lane)
        machine.issuing = [] if self.asynchronous else None
        (self.multiply if self.multiply and machine.floats.rounds else self.body)(machine)
        if machine.issuing:
            start_pending(machine, self.instruction, chosen, self.scope.place)
        machine.issuing = None
        machine.slots[:], machine.mask, machine.level = saved

    def _agree(self, machine: Machine, differs: Value, at: int | None, how: str) -> None:
        if (lane := machine.fault(differs)) is not None:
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
                start = machine.slots[slot]
                self._agree(machine, unlike_leader(machine, start, threads, size), at, "differs among them")
            copy = machine.slots[self.scope.place.buffers[tile.buffer].copy]
            self._agree(machine, unlike_leader(machine, copy, threads, size), at, "is private to each of them")
        keep_threads(machine, threads, leaders := range(0, threads.size, size), threads.radix // 2)
        return leaders

    def _tensor_core(self, scope: Scope) -> Step:
        """A closure for `C += A @ B` with the hardware's rounding."""
        slots = [scope.frame.slot(), scope.frame.slot()]
        axes = [Var("#row"), Var("#column")]
        scope, operands = scope.declaring(dict(zip(axes, slots, strict=True))), []
        orders = [-1 if transposed else 1 for transposed in transposed_operands(self.instruction)]
        for (tile, param, _), order in zip(self.slotted.operands, orders, strict=True):
            moved = (first + axis for first, axis in zip(tile.indices[-2:], axes[::order], strict=True))
            accessor = scope.accessor(tile.buffer, (*tile.indices[:-2], *moved))
            operands.append((accessor, self.plan.shape(param)[::order]))
        arch = self.plan.func.annotation("arch", "sm_90")

        def run(machine: Machine) -> None:
            tiles = []
            for accessor, shape in operands:
                # A tile's rows and columns become two more lane axes, so that it is loaded and checked as one access.
                for axis in (0, 1):
                    machine.slots[slots[axis]] = along(machine, range(shape[axis]), machine.level.axes + 1 - axis)
                tiles.append(np.moveaxis(accessor.load(machine), (0, 1), (-2, -1)))
            result = mma(tiles[0], tiles[1], tiles[2], arch, self.instruction.tensor_core)
            operands[2][0].store(machine, np.moveaxis(result, (-2, -1), (0, 1)))

        return run
