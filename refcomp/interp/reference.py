"""The definition of what a func means: a tree walk over scalars, one statement and one iteration at a time.

Where the vectorized engine or a back end disagrees with this file, they are wrong. Four things are defined elsewhere:

- each scalar operation, in `spec.arithmetic`;
- the rounding of a tensor core's sum, in `interp.tensor_core`;
- where the init of a reduction with no terms runs, in `spec.empty_reductions`;
- the threads of a lowered GPU func, with their barriers and fences, in `interp.gpu`. `run` refuses such a func.

Memory is addressed by indices, so a buffer's scope and layout cannot change a result. They matter only to the
alignment of an instruction's operands.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from refcomp.interp.tensor_core import mma, transposed_operands
from refcomp.interp.traps import element, located, trap_at
from refcomp.spec import ir
from refcomp.spec.access import Access, under, update_of, uses
from refcomp.spec.addresses import shape_at
from refcomp.spec.arithmetic import apply
from refcomp.spec.empty_reductions import empty_cases, spelled_out
from refcomp.spec.expr import Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.fragments import alignments, group_of
from refcomp.support.errors import Error
from refcomp.support.fenv import default_floats

Index = tuple[int, ...]


@dataclass(eq=False)
class Memory:
    """The contents of one parameter, or of one allocation of scratch."""

    buffer: Buffer
    data: np.ndarray
    written: np.ndarray


Cell = tuple[Memory, Index]


@dataclass(frozen=True)
class View:
    """What a buffer's name stands for: a whole memory, or in an instruction's body the tile that starts at `origin`."""

    memory: Memory
    origin: Index
    clipped: bool = False

    def cell(self, index: Index) -> Cell:
        """A tile lies in the last axes of its buffer."""
        padded = (0,) * (len(self.origin) - len(index)) + index
        return self.memory, tuple(start + step for start, step in zip(self.origin, padded, strict=True))

    def clips(self, index: Index) -> bool:
        """Whether the element is in the part of a clipped tile that sticks out of the buffer."""
        lead = len(self.origin) - len(index)
        return self.clipped and not _within(self.cell(index)[1][lead:], self.memory.data.shape[lead:])


@dataclass
class Usage:
    """Which iterations of a concurrent loop have used one element."""

    users: set[int] = field(default_factory=set)
    writers: set[int] = field(default_factory=set)
    only_accumulated: bool = True


@dataclass(frozen=True)
class Iteration:
    """One iteration of a running loop. All iterations of that run share `usage` and `issued`."""

    loop: ir.For
    number: int
    usage: defaultdict[Cell, Usage]
    issued: defaultdict[tuple[ir.Call, int], list[list[Index]]]
    """For a call and an iteration, where its tiles started each time."""


@dataclass(frozen=True)
class Scope:
    """What the names mean at one point of a run, and where that point is."""

    values: Mapping[Var, np.generic]
    buffers: Mapping[Buffer, View]
    loops: tuple[Iteration, ...] = ()
    block: str | None = None
    stmt: ir.Stmt | None = None
    in_init: bool = False
    caller: Scope | None = None
    """In an instruction's body, the scope of the call."""

    def bind(self, values: Mapping[Var, np.generic]) -> Scope:
        return replace(self, values={**self.values, **values})

    def trap(self, kind: str, message: str) -> NoReturn:
        """A fault in an instruction's body is reported at the call."""
        at = self.caller or self
        raise trap_at(kind, message, located(at.block, at.stmt), [(x.loop.var.name, x.number) for x in at.loops])


@default_floats()
def run(func: ir.Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int]) -> None:
    """Run a valid func in place, on one array for each parameter, or raise the `Trap` of its first fault."""
    if has_threads(func):
        raise Error(f"{func.name} is lowered to GPU threads, which the reference interpreter does not define")
    walker = Walker(spelled_out(func, empty_cases(func)), sizes)
    buffers = {buffer: walker.allocate(buffer) for buffer in walker.func.scratch}
    for param, array in zip(func.params, arrays, strict=True):
        buffers[param] = View(Memory(param, array, np.ones(array.shape, bool)), (0,) * array.ndim)
    walker.execute(walker.func.body, Scope({size: np.int64(sizes[size.name]) for size in func.sizes}, buffers))


def has_threads(func: ir.Func) -> bool:
    """Whether a func is lowered, and has threads, or statements or fragments that only GPU threads can have."""
    return func.lowered and (
        any(group_of(buffer) > 1 for buffer in (*func.scratch, *ir.allocated(func)))
        or any(
            isinstance(stmt, ir.SYNCHRONISING)
            or (isinstance(stmt, ir.For) and stmt.thread in ir.THREAD_AXES)
            or (isinstance(stmt, ir.Call) and (stmt.instruction.issuer != "thread" or stmt.instruction.queue))
            for stmt in ir.statements(func)
        )
    )


class Walker:
    """One run of a func."""

    def __init__(self, func: ir.Func, sizes: Mapping[str, int]) -> None:
        self.func, self.sizes = func, sizes
        self.clashes: dict[tuple[Var, Buffer], str] = {}
        """For a concurrent loop and a buffer, the first element that two iterations shared, in words."""
        self.exposed: set[tuple[Var, Buffer]] = set()
        """Each concurrent loop and buffer where an iteration read an element that it had not written itself."""
        self.waits = bool(ir.statements_of(func, ir.Wait))
        self.groups: list[dict[Cell, bool]] = [{}]
        """What unfinished asynchronous copies touch, and whether they write it. The last group is not committed."""
        self.touched: dict[Cell, bool] = {}
        """The same for the instruction that is running."""

    # Expressions

    def evaluate(self, expr: Expr, scope: Scope) -> np.generic:
        match expr:
            case Const(value, dtype):
                return dtype.numpy.type(value)
            case Var():
                return scope.values[expr]
            case Load(buffer, indices):
                return self.load(scope.buffers[buffer], self.index(indices, scope), scope)
            case Op("if_then_else", (condition, yes, no)):  # the only operation that leaves an operand out
                return self.evaluate(yes if self.evaluate(condition, scope) else no, scope)
            case Op(name, args, dtype):
                return apply(name, [np.asarray(self.evaluate(arg, scope)) for arg in args], dtype).flat[0]
        raise Error(f"{type(expr).__name__} is not an expression")

    def index(self, exprs: Sequence[Expr], scope: Scope) -> Index:
        return tuple(self.evaluate(expr, scope).item() for expr in exprs)

    # Statements

    def execute(self, body: ir.Body, scope: Scope) -> None:
        for stmt in body:
            self.step(stmt, replace(scope, stmt=stmt))

    def step(self, stmt: ir.Stmt, scope: Scope) -> None:
        match stmt:
            case ir.Store(buffer, indices, value):
                view = scope.buffers[buffer]
                if not (view.clipped and view.clips(self.index(indices, scope))):
                    result = self.evaluate(value, scope)
                    self.store(view, self.index(indices, scope), result, scope)
            case ir.For(var, extent, body):
                # Every kind of loop runs in order. What a concurrent one promises is checked at each access.
                first = Iteration(stmt, 0, defaultdict(Usage), defaultdict(list))
                for number in range(self.evaluate(extent, scope).item()):
                    within = replace(scope, loops=(*scope.loops, replace(first, number=number)))
                    self.execute(body, within.bind({var: np.int64(number)}))
            case ir.Block(name, axes, body, guard, init):
                scope = replace(scope, block=name)
                if self.evaluate(guard, scope):
                    scope = scope.bind({axis.var: self.evaluate(axis.value, scope) for axis in axes})
                    if all(scope.values[axis.var] == 0 for axis in axes if axis.kind == "reduce"):
                        self.execute(init, replace(scope, in_init=True))
                    self.execute(body, scope)
            case ir.If(condition, yes, no):
                self.execute(yes if self.evaluate(condition, scope) else no, scope)
            case ir.While(condition, body):
                while self.evaluate(condition, scope):
                    self.execute(body, scope)
            case ir.Let(var, value, body):
                self.execute(body, scope.bind({var: self.evaluate(value, scope)}))
            case ir.Alloc(buffer, body):
                self.execute(body, replace(scope, buffers={**scope.buffers, buffer: self.allocate(buffer)}))
            case ir.Assert(condition, message):
                if not self.evaluate(condition, scope):
                    scope.trap("assert", f"assertion failed: {message}")
            case ir.Call():
                self.call(stmt, scope)
            case ir.Commit("copy"):
                self.groups.append({})
            case ir.Wait(pending, "copy"):
                del self.groups[: -1 - pending]
            case ir.Commit() | ir.Wait():
                pass  # until a func is lowered, the instructions of the other queues complete at once
            case _:
                raise Error(f"{type(stmt).__name__} is not a statement of one thread")

    # Memory

    def allocate(self, buffer: Buffer) -> View:
        shape = shape_at(buffer, self.sizes)
        return View(Memory(buffer, np.zeros(shape, buffer.dtype.numpy), np.zeros(shape, bool)), (0,) * len(shape))

    def load(self, view: View, index: Index, scope: Scope) -> np.generic:
        if view.clips(index):
            return view.memory.data.dtype.type(0)
        memory, at = cell = view.cell(index)
        self.check_access(cell, False, scope)
        return memory.data[at]

    def store(self, view: View, index: Index, value: np.generic, scope: Scope) -> None:
        memory, at = cell = view.cell(index)
        self.check_access(cell, True, scope)
        memory.data[at], memory.written[at] = value, True

    def check_access(self, cell: Cell, writes: bool, scope: Scope) -> None:
        """Every way in which a load or a store can trap."""
        memory, at = cell
        access = f"{'write' if writes else 'read'} of {element(memory.buffer.name, at)}"
        if not _within(at, memory.data.shape):
            scope.trap("bounds", f"out-of-bounds {access}, whose shape is {memory.data.shape}")
        if any(cell in group and (writes or group[cell]) for group in self.groups):
            scope.trap("async", f"{access} before the wait for an asynchronous instruction's use of it")
        if not writes and not memory.written[at]:
            scope.trap("unwritten", f"{access}, which has not been written")
        for iteration in scope.loops:
            if iteration.loop.concurrent:
                self.check_independence(iteration, cell, writes, scope)
        if scope.caller:
            self.touched[cell] = writes or self.touched.get(cell, False)

    # Concurrent loops

    def check_independence(self, iteration: Iteration, cell: Cell, writes: bool, scope: Scope) -> None:
        """Bernstein's conditions: no iteration may write an element that another reads or writes."""
        loop, usage, buffer = iteration.loop, iteration.usage[cell], cell[0].buffer
        key = loop.var, buffer
        usage.users.add(iteration.number)
        if writes:
            usage.writers.add(iteration.number)
        elif iteration.number not in usage.writers:
            self.exposed.add(key)
        usage.only_accumulated &= _accumulates(scope, buffer)
        if usage.writers and len(usage.users) > 1 and not (usage.only_accumulated and self.reduces(loop, buffer)):
            writer = min(usage.writers)
            other, name = min(usage.users - {writer}), loop.var.name
            clash = f"{name}={writer} writes {element(buffer.name, cell[1])}, which {name}={other} uses"
            self.clashes.setdefault(key, clash)
        # A clash in private scratch is harmless, but it becomes a race if a later read shows that it is not private.
        if key in self.clashes and not self.is_private(loop, buffer):
            scope.trap("race", f"race in the {loop.thread or loop.kind} loop {loop.var.name}: {self.clashes[key]}")

    def is_private(self, loop: ir.For, buffer: Buffer) -> bool:
        """Scratch is private if it is used only inside the loop, and each iteration reads only what it wrote."""
        if self.func.lowered or buffer in self.func.params or (loop.var, buffer) in self.exposed:
            return False
        found = uses(self.func, buffer)
        return under(found, loop) == found

    def reduces(self, loop: ir.For, buffer: Buffer) -> bool:
        """A loop bound to threadIdx may carry one sum, product, extremum or bitwise reduction into a buffer."""
        return loop.thread in ir.THREAD_AXES and is_reduction(uses(self.func, buffer), loop)

    # Instructions

    def call(self, call: ir.Call, scope: Scope) -> None:
        """An instruction means its body, with each parameter standing for a tile."""
        instruction, origins = call.instruction, [self.index(tile.indices, scope) for tile in call.tiles]
        self.check_operands(call, origins, scope)
        tiles = {
            param: View(scope.buffers[tile.buffer].memory, origin, needs.clipped)
            for (tile, param, needs), origin in zip(call.operands, origins, strict=True)
        }
        within, self.touched = Scope({}, tiles, scope.loops, caller=scope), {}
        if instruction.tensor_core:
            self.multiply(instruction, within)
        else:
            self.execute(instruction.body.body, within)
        # A copy's effect is already in memory. That cannot be seen early, since touching it before the wait traps.
        if instruction.queue == "copy" and self.waits:
            self.groups[-1] |= self.touched

    def check_operands(self, call: ir.Call, origins: list[Index], scope: Scope) -> None:
        instruction = call.instruction
        for lane in scope.loops:
            if lane.loop.thread == "threadIdx.x" and instruction.issuer != "thread":
                own, first = lane.issued[call, lane.number], lane.issued[call, 0]
                own.append(origins)
                if len(own) <= len(first) and origins != first[len(own) - 1]:
                    together = f"the threads of a {instruction.issuer} issue {instruction.name} together"
                    scope.trap("warp", f"{together}, but its operands vary along {lane.loop.var.name}")
        for (tile, param, needs), origin in zip(call.operands, origins, strict=True):
            if not self.func.lowered and tile.buffer not in self.func.params:
                continue  # scratch has no addresses until it is lowered
            for what, value, multiple in alignments(ir.Tile(tile.buffer, tuple(map(Const, origin))), param, needs):
                if (found := self.evaluate(value, scope).item()) % multiple:
                    fault = f"{element(tile.buffer.name, origin)} is misaligned: it {what} {found}"
                    scope.trap("alignment", f"{fault}, but {instruction.name} needs a multiple of {multiple}")
        if instruction.queue == "store" and min(origins[-1]) < 0:
            start = element(call.tiles[-1].buffer.name, origins[-1])
            scope.trap("bounds", f"the copy engine cannot store a tile from {start} on")

    def multiply(self, instruction: ir.Instruction, scope: Scope) -> None:
        """`C += A @ B` on a tensor core. The body gives the value over the reals, and `mma` gives the bits."""
        params, matrices = instruction.body.params, []
        for param, transposed in zip(params, transposed_operands(instruction), strict=True):
            shape = shape_at(param, {})
            matrix = np.reshape([self.load(scope.buffers[param], at, scope) for at in np.ndindex(shape)], shape)
            matrices.append(matrix.T if transposed else matrix)
        a, b, c = matrices
        for at, value in np.ndenumerate(mma(a, b, c, self.func.annotation("arch", "sm_90"), instruction.tensor_core)):
            self.store(scope.buffers[params[2]], at, value, scope)


def is_reduction(accesses: Sequence[Access], loop: ir.For) -> bool:
    """Whether, within `loop` and apart from inits, every store is `x = op(x, term)` with one and the same `op`."""
    updates = [update_of(access.stmt) for access in under(accesses, loop) if access.writes and not access.in_init]
    ops = {update.op if update else None for update in updates}
    return len(ops) == 1 and None not in ops


def _within(index: Index, shape: Index) -> bool:
    """Each axis counts alone: `A[0, n]` is out of bounds even where `A[1, 0]` has its address."""
    return all(0 <= at < extent for at, extent in zip(index, shape, strict=True))


def _accumulates(scope: Scope, buffer: Buffer) -> bool:
    """Whether the running statement starts or continues a reduction into `buffer`."""
    stmt = scope.stmt
    return isinstance(stmt, ir.Store) and stmt.buffer == buffer and (scope.in_init or update_of(stmt) is not None)
