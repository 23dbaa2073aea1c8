"""Turns the statements that only a GPU has into closures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import cast

from refcomp.interp.gpu import asynchronous
from refcomp.interp.gpu.calls import GpuCallSite
from refcomp.interp.gpu.hazards import Hazards
from refcomp.interp.gpu.machine import GpuMachine
from refcomp.interp.gpu.threads import barrier, run_threads
from refcomp.interp.gpu.warps import Scheduler, Warps
from refcomp.interp.reference import has_threads
from refcomp.interp.vectorized.accessors import Accessor
from refcomp.interp.vectorized.expressions import Scope, Step
from refcomp.interp.vectorized.plan import Plan
from refcomp.interp.vectorized.statements import compile_body, enter, probe, sequence
from refcomp.spec import ir
from refcomp.spec.expr import Expr
from refcomp.spec.ir import THREAD_AXES, Body, For

GpuStep = Callable[[GpuMachine], None]


class Gpu:
    """The engine's `Extension`. What it compiles must run on a `GpuMachine`."""

    def __init__(self, plan: Plan) -> None:
        self.has_hazards = plan.waits or has_threads(plan.func)

    def statement(self, stmt: ir.Stmt, scope: Scope) -> Step | None:
        return cast(Step | None, _statement(stmt, scope))

    def guard(self, accessor: Accessor, indices: Sequence[Expr], scope: Scope) -> None:
        if self.has_hazards and not scope.peeks:
            accessor.check = Hazards(accessor, indices, scope).check


def _statement(stmt: ir.Stmt, scope: Scope) -> Callable[[Warps], None] | None:
    """A launch with an mbarrier, a fence or a barrier for part of its block always runs on `Warps`."""
    place = scope.place
    match stmt:
        case For() if scope.frame.plan.func.lowered and stmt.thread in THREAD_AXES:
            return _threads(stmt, scope)
        case ir.Call(instruction) if instruction.issuer != "thread" or instruction.queue or instruction.tensor_core:
            return sequence([GpuCallSite(stmt, scope).run, *probe(scope, entering=False)])
        case ir.Barrier(count):
            return lambda machine: (
                machine.barrier(count, place) if isinstance(machine, Warps) else barrier(machine, place)
            )
        case ir.Commit(queue):
            return lambda machine: asynchronous.commit(machine, queue)
        case ir.Wait(pending, queue):
            return lambda machine: asynchronous.wait(machine, pending, queue, place)
        case ir.Fence(kind):
            return lambda machine: machine.fence(kind, place) if isinstance(machine, Warps) else None
        case ir.Signal():
            return _mbarrier(stmt, scope)
    return None


def _mbarrier(stmt: ir.Signal, scope: Scope) -> Callable[[Warps], None]:
    buffer, indices = stmt.barrier.buffer, [scope.compute(index) for index in stmt.barrier.indices]
    if isinstance(stmt, ir.Arm):
        return lambda warps: warps.init_mbarrier(buffer, indices, stmt.count, scope.place)
    if isinstance(stmt, ir.Await):
        parity = scope.compute(stmt.parity)
        return lambda warps: warps.wait(buffer, indices, parity(warps), scope.place)
    body = compile_body(ir.inner(stmt), scope)
    return lambda warps: warps.arrive(buffer, indices, body, scope.place)


def _threads(loop: For, scope: Scope) -> GpuStep:
    """A nest of threadIdx loops becomes one lane axis."""
    body: Body = (loop,)
    extents = []
    while len(body) == 1 and isinstance(body[0], For) and body[0].thread in THREAD_AXES:
        extents.append(scope.compute(body[0].extent))
        scope, body = enter(body[0], scope), body[0].body
    loops, code = scope.place.loops[-len(extents) :], compile_body(body, scope)
    found = ir.statements(body)
    instructions = [stmt.instruction for stmt in found if isinstance(stmt, ir.Call)]
    specialized = any(isinstance(x, ir.Signal | ir.Fence) or (isinstance(x, ir.Barrier) and x.threads) for x in found)
    specialized |= any(each.queue not in ("", "copy") for each in instructions)
    size = max([ir.WARP, *(ir.GROUP_THREADS[each.issuer] for each in instructions)])
    barriers = sum(prod(scope.frame.plan.shape(x.barrier.buffer)) for x in found if isinstance(x, ir.Arm))

    def in_turns(machine: GpuMachine) -> None:
        Scheduler(machine, size, [slot for _, slot in loops], barriers).run(code)

    run = in_turns if specialized else code
    return lambda machine: run_threads(machine, loops, [extent(machine) for extent in extents], run, specialized)
