"""Turns statements into closures over a machine."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from refcomp.interp.vectorized.accessors import Prelude
from refcomp.interp.vectorized.calls import CallSite
from refcomp.interp.vectorized.expressions import Scope, Step, after, either
from refcomp.interp.vectorized.loops import LONG, Loop
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Memory
from refcomp.interp.vectorized.plan import loop_key
from refcomp.interp.vectorized.slots import Affine, Storage
from refcomp.interp.vectorized.values import Value
from refcomp.spec import ir
from refcomp.spec.access import update_of
from refcomp.spec.expr import Buffer, Expr, conjuncts
from refcomp.spec.fragments import group_of
from refcomp.spec.ir import Body, For
from refcomp.support.errors import InvalidProgram


def compile_body(body: Body, scope: Scope) -> Step:
    """A closure that runs some statements in the active lanes."""
    return sequence(
        [_statement(stmt, scope if scope.call else scope.at(scope.place._replace(stmt=stmt))) for stmt in body]
    )


def sequence(steps: Sequence[Step]) -> Step:
    """One closure after another."""

    def run(machine: Machine) -> None:
        for step in steps:
            step(machine)

    return steps[0] if len(steps) == 1 else run


def _statement(stmt: ir.Stmt, scope: Scope) -> Step:
    if step := scope.frame.extension.statement(stmt, scope):
        return step
    match stmt:
        case ir.Store():
            if scope.frame.plan.reductions and (scope.in_init or update_of(stmt)):
                scope = scope._replace(accumulating=stmt.buffer)
            value, store = scope.compute(stmt.value), scope.accessor(stmt.buffer, stmt.indices).store
            return sequence([lambda machine: store(machine, value(machine)), *probe(scope, entering=False)])
        case For():
            return _loop(stmt, scope)
        case ir.Block():
            return _block(stmt, scope if scope.call else scope.at(scope.place._replace(block=stmt.name)))
        case ir.If(condition, yes, ()):
            return _when(condition, scope, compile_body(yes, scope))
        case ir.If(condition, yes, no):
            return either(scope.compute(condition), compile_body(yes, scope), compile_body(no, scope))
        case ir.While():
            return _while(stmt, scope)
        case ir.Assert():
            return _assert(stmt, scope)
        case ir.Let(var, bound, body):
            prelude: Prelude = []
            return after(prelude, compile_body(body, scope.binding({var: bound}, prelude)))
        case ir.Alloc(buffer, body):
            return with_buffers([buffer], None, body, scope)
        case ir.Call():
            return sequence([CallSite(stmt, scope, compile_body).run, *probe(scope, entering=False)])
    raise InvalidProgram(f"{type(stmt).__name__} is not a statement")


def probe(scope: Scope, entering: bool) -> list[Step]:
    """What an observer wants to run here."""
    return scope.frame.observer.probe(scope, entering) if scope.frame.observer and not scope.call else []


def enter(loop: For, scope: Scope) -> Scope:
    """The scope within a loop, whose variable gets a slot."""
    slot = scope.frame.slot()
    scope = scope.at(scope.place._replace(loops=(*scope.place.loops, (loop, slot))))
    return scope._replace(values={**scope.values, loop.var: Affine(((slot, 1),))})


def _loop(loop: For, scope: Scope) -> Step:
    plan, within = scope.frame.plan, enter(loop, scope)
    body = with_buffers(plan.private_to(loop), loop.var.name, loop.body, within)
    return Loop(plan, loop, loop_key(loop, scope.call), within.place.loops[-1][1], scope.compute(loop.extent), body).run


def _block(block: ir.Block, scope: Scope) -> Step:
    prelude: Prelude = []
    within = scope.binding(block.bindings, prelude)
    steps = [compile_body(block.body, within)]
    if block.init:
        steps.insert(0, _when(block.starts, within, compile_body(block.init, within._replace(in_init=True))))
    return _when(block.guard, scope, after(prelude, sequence([*probe(within, entering=True), *steps])))


def _when(condition: Expr, scope: Scope, body: Step) -> Step:
    tests = [scope.compute(part) for part in conjuncts(condition)]

    def run(machine: Machine) -> None:
        mask = machine.mask
        if all(map(machine.narrow, [test(machine) for test in tests])):
            body(machine)
        machine.mask = mask

    return run if tests else body


def _while(loop: ir.While, scope: Scope) -> Step:
    condition, body = scope.compute(loop.condition), compile_body(loop.body, scope)

    def run(machine: Machine) -> None:
        mask, trips = machine.mask, 0
        while machine.narrow(condition(machine)):
            trips += 1
            if trips % LONG == 0:  # it may be waiting for an earlier iteration that is only a lane beside it
                lane = machine.confirm(True)
                if machine.trip_limit is not None and trips >= machine.trip_limit:
                    machine.trap("limit", f"the loop has not ended after {trips} iterations", scope.place, lane)
            body(machine)
        machine.mask = mask

    return run


def _assert(stmt: ir.Assert, scope: Scope) -> Step:
    condition = scope.compute(stmt.condition)

    def run(machine: Machine) -> None:
        if machine.anywhere(failed := np.logical_not(condition(machine))):
            machine.trap("assert", f"assertion failed: {stmt.message}", scope.place, machine.confirm(failed))

    return run


def with_buffers(buffers: Sequence[Buffer], loop: str | None, body: Body, scope: Scope) -> Step:
    """`body`, after making those of `buffers` whose placement is `loop`."""
    steps = []
    for buffer in buffers:
        if scope.frame.plan.placements[buffer].loop == loop:
            storage, make = _allocate(buffer, scope)
            scope = scope.at(scope.place._replace(buffers={**scope.place.buffers, buffer: storage}))
            steps.append(make)
    return sequence([*steps, compile_body(body, scope)])


def _allocate(buffer: Buffer, scope: Scope) -> tuple[Storage, Step]:
    frame = scope.frame
    placement, shape = frame.plan.placements[buffer], frame.plan.shape(buffer)
    prelude: Prelude = []
    origins = tuple(scope.sum(origin, prelude) for origin in placement.origins)
    stride = prod(placement.extents) | 1  # an odd distance spreads the lanes' copies over the cache
    storage = Storage(frame.slot(), frame.slot(), shape, placement.extents, stride, origins)
    group = group_of(buffer) if frame.plan.func.lowered else 1

    def run(machine: Machine) -> None:
        level, dtype = machine.level, buffer.dtype
        machine.slots[storage.copy], copies, shared = _copies(machine, placement.invariant, group)
        size = copies * stride
        data = np.zeros(size, machine.floats.storage(dtype) if dtype.is_float else dtype.numpy)
        starts = [machine.value_of(origin) for origin in origins]
        memory = Memory(buffer, data, storage, starts, len(level.chain), shared, np.zeros(size, bool))
        machine.slots[storage.memory] = memory

    return storage, after(prelude, run)


def _copies(machine: Machine, invariant: frozenset[str], group: int) -> tuple[Value, int, tuple[int, ...]]:
    """Each lane's copy number, how many copies there are, and the lane axes along which a copy is shared."""
    if found := machine.memo.get(key := (machine.level, invariant, group)):
        return found[0]
    number, copies, shared = machine.trials.index, machine.trials.size, []
    for level in machine.level.chain:
        if level.size > 1 and level.key in invariant and not level.threads:
            shared.append(-level.axes)
        elif level.size > 1:
            own = np.arange(level.size).reshape(level.index.shape) // (group if level.threads else 1)
            number, copies = number + own * copies, copies * (int(own.max()) + 1)
    return machine.remember(key, (number, copies, tuple(shared)), None, np.size(number))
