"""Turns statements into closures over a machine."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from refcomp.interp.traps import element
from refcomp.interp.vectorized.accessors import Prelude
from refcomp.interp.vectorized.expressions import Scope, Step, after, either
from refcomp.interp.vectorized.loops import LONG, IntegerSum, Loop
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Lane, Memory, Storage, Value, pick
from refcomp.interp.vectorized.plan import loop_key
from refcomp.spec.access import inline_call, reads_memory, update_of
from refcomp.spec.affine import greatest, ranges_of, simplifier
from refcomp.spec.arithmetic import settled
from refcomp.spec.dtypes import BOOL
from refcomp.spec.expr import Buffer, Expr, Var, conjuncts, substitute, variables
from refcomp.spec.fragments import alignments, group_of
from refcomp.spec.ir import Alloc, Assert, Block, Body, Call, For, If, Let, Stmt, Store, Tile, While
from refcomp.support.errors import InvalidProgram


def compile_body(body: Body, scope: Scope) -> Step:
    """A closure that runs some statements in the active lanes."""
    # A trap in an instruction's body is reported at the call.
    return sequence([_statement(x, scope if scope.call else scope.at(scope.place._replace(stmt=x))) for x in body])


def sequence(steps: Sequence[Step]) -> Step:
    """One closure after another."""

    def run(machine: Machine) -> None:
        for step in steps:
            step(machine)

    return steps[0] if len(steps) == 1 else run


def _statement(stmt: Stmt, scope: Scope) -> Step:
    for extension in scope.frame.extensions:
        if step := extension.statement(stmt, scope):
            return step
    match stmt:
        case Store():
            if scope.frame.plan.reductions and (scope.in_init or update_of(stmt)):
                scope = scope._replace(accumulating=stmt.buffer)
            value, store = scope.compute(stmt.value), scope.accessor(stmt.buffer, stmt.indices).store
            return sequence([lambda machine: store(machine, value(machine)), *probe(scope, entering=False)])
        case For():
            return _loop(stmt, scope)
        case Block():
            return _block(stmt, scope if scope.call else scope.at(scope.place._replace(block=stmt.name)))
        case If(condition, yes, ()):
            return _when(condition, scope, compile_body(yes, scope))
        case If(condition, yes, no):
            return either(scope.compute(condition), compile_body(yes, scope), compile_body(no, scope))
        case While():
            return _while(stmt, scope)
        case Assert():
            return _assert(stmt, scope)
        case Let(var, bound, body):
            prelude: Prelude = []
            return after(prelude, compile_body(body, scope.binding({var: bound}, prelude)))
        case Alloc(buffer, body):
            return with_buffers([buffer], None, body, scope)
        case Call():
            return CallSite(stmt, scope).run
    raise InvalidProgram(f"{type(stmt).__name__} is not a statement")


def probe(scope: Scope, entering: bool) -> list[Step]:
    """What the extensions want to run here."""
    return [] if scope.call else [step for each in scope.frame.extensions for step in each.probe(scope, entering)]


def enter(loop: For, scope: Scope) -> Scope:
    """The scope within a loop, whose variable gets a slot."""
    slot = scope.frame.slot()
    return scope.declaring({loop.var: slot}).at(scope.place._replace(loops=(*scope.place.loops, (loop, slot))))


def _loop(loop: For, scope: Scope) -> Step:
    plan, within = scope.frame.plan, enter(loop, scope)
    body = with_buffers(plan.private_to(loop), loop.var.name, loop.body, within)
    parts = plan, loop, loop_key(loop, scope.call), within.place.loops[-1][1], scope.compute(loop.extent), body
    if not (found := _integer_update(loop, within)):
        return Loop(*parts).run
    (store, term), total = found, IntegerSum(*parts)
    within = within if scope.call else within.at(within.place._replace(stmt=store))
    element, dtype = within.accessor(store.buffer, store.indices), store.buffer.dtype.numpy

    def add(machine: Machine, terms: np.ndarray) -> None:
        element.store(machine, settled(np.add(element.load(machine), terms, dtype=dtype, casting="unsafe")))

    total.term, total.add = within.compute(term), add
    return _when(block.guard, scope, total.run) if isinstance(block := loop.body[0], Block) else total.run


def _integer_update(loop: For, scope: Scope) -> tuple[Store, Expr] | None:
    """The store and its term, if each iteration after the first adds an integer to one element and does no more."""
    plan, around = scope.frame.plan, [each for each, _ in scope.place.loops]
    hooks = any(each.instruments for each in scope.frame.extensions)
    watched = hooks or plan.stops or probe(scope, entering=False) or any(each.thread for each in around)
    if watched or loop.concurrent or plan.private_to(loop) or len(loop.body) != 1:
        return None
    match store := loop.body[0]:
        case Block(body=(inner,)) as block if loop.var not in variables(block.guard) and not reads_memory(block.guard):
            later = simplifier({**ranges_of(around), loop.var: (1, greatest(loop.extent, ranges_of(around)))})
            if block.init and not any(later.interval(axis.value)[0] > 0 for axis in block.reduce_axes):
                return None
            store = substitute(inner, block.bindings)
    if not (isinstance(store, Store) and store.buffer.dtype.is_int and (update := update_of(store))):
        return None
    moves = loop.var in variables(store.indices) or any(map(reads_memory, store.indices))
    return None if moves or update.op != "add" else (store, update.term)


def _block(block: Block, scope: Scope) -> Step:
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
        # Every part is evaluated before any narrows the mask, since `and` does not short-circuit in the IR.
        if all(map(machine.narrow, [test(machine) for test in tests])):
            body(machine)
        machine.mask = mask

    return run if tests else body


def _while(loop: While, scope: Scope) -> Step:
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


def _assert(stmt: Assert, scope: Scope) -> Step:
    condition = scope.compute(stmt.condition)

    def run(machine: Machine) -> None:
        if (lane := machine.fault(np.logical_not(condition(machine)))) is not None:
            machine.trap("assert", f"assertion failed: {stmt.message}", scope.place, lane)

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
        data = frame.plan.zeros(size, machine.floats.storage(dtype) if dtype.is_float else dtype.numpy)
        starts = [machine.value_of(origin) for origin in origins]
        memory = Memory(buffer, data, storage, starts, len(level.chain), shared, frame.plan.zeros(size, BOOL.numpy))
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
            # The threads of a warp or warpgroup share one copy of a fragment.
            own = np.arange(level.size).reshape(level.index.shape) // (group if level.threads else 1)
            number, copies = number + own * copies, copies * (int(own.max()) + 1)
    return machine.remember(key, (number, copies, tuple(shared)), None, np.size(number))


class CallSite:
    """One call of an instruction. Its tiles' indices are evaluated once, into slots, and its body uses those."""

    def __init__(self, call: Call, scope: Scope) -> None:
        self.call, self.scope, self.instruction, self.plan = call, scope, call.instruction, scope.frame.plan
        self.starts = [[scope.frame.slot() for _ in tile.indices] for tile in call.tiles]
        pairs = list(zip(call.tiles, self.starts, strict=True))
        prelude = [(slot, scope.compute(tile.indices[at])) for tile, slots in pairs for at, slot in enumerate(slots)]
        self.within = scope.declaring({Var(f"#{slot}"): slot for slot, _ in prelude})._replace(call=call)
        tiles = (Tile(tile.buffer, tuple(Var(f"#{slot}") for slot in slots)) for tile, slots in pairs)
        self.slotted = call.but(tiles=tuple(tiles))
        self.body = compile_body(inline_call(self.slotted), self.within)
        self.alignments = [
            (at, what, self.within.compute(value), multiple)
            for at, (tile, param, needs) in enumerate(self.slotted.operands)
            if self.plan.func.lowered or tile.buffer in self.plan.func.params  # scratch has no addresses until then
            for what, value, multiple in alignments(tile, param, needs)
        ]
        self.run = sequence([after(prelude, self.issue), *probe(scope, entering=False)])

    def issue(self, machine: Machine) -> None:
        self.check_alignment(machine)
        self.body(machine)

    def check_alignment(self, machine: Machine) -> None:
        for at, what, value, multiple in self.alignments:
            if (lane := machine.fault(value(machine) % multiple != 0)) is not None:
                found = f"{self._tile(machine, at, lane)} is misaligned: it {what} {pick(value(machine), lane)}"
                wanted = f"{self.instruction.name} needs a multiple of {multiple}"
                machine.trap("alignment", f"{found}, but {wanted}", self.scope.place, lane)

    def _tile(self, machine: Machine, at: int, lane: Lane) -> str:
        return element(self.call.tiles[at].buffer.name, [pick(machine.slots[slot], lane) for slot in self.starts[at]])
