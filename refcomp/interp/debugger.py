"""Looks inside a running program: every store to one element, or the buffers at one moment."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from math import prod
from operator import and_, eq
from typing import TypeVar, cast

import numpy as np

from refcomp.interp.program import Program
from refcomp.interp.traps import element
from refcomp.interp.vectorized.accessors import Accessor
from refcomp.interp.vectorized.expressions import Extension, Scope, Step
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Lane, Place, Value, pick
from refcomp.spec import ir
from refcomp.spec.addresses import shape_at
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.expr import Buffer, Expr, Load, Var, variables
from refcomp.spec.node import find
from refcomp.spec.text.expressions import Evaluator
from refcomp.spec.text.source import ParseError, quoting, split, syntax
from refcomp.spec.text.values import truth
from refcomp.spec.text.views import View
from refcomp.support.errors import Error, InvalidProgram, Trap

MAX_STORES = 100_000
T = TypeVar("T")
Scalar = np.generic | int


def _assignments(values: Mapping[str, Scalar]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


@dataclass(frozen=True)
class Moment:
    """Where a program is: its block, the values of the loops around it, and those of them that are GPU axes."""

    block: str | None
    loops: dict[str, int]
    thread: dict[str, int]

    @property
    def where(self) -> str:
        """The same on one line."""
        parts = [self.block and f"block {self.block}", _assignments(self.loops), _assignments(self.thread)]
        return ", ".join(filter(None, parts)) or "the top level"


@dataclass(frozen=True)
class Write(Moment):
    """One store, and each element or named value that was read for it."""

    value: Scalar
    reads: dict[str, Scalar]
    stmt: ir.Stmt | None = field(repr=False)

    def __str__(self) -> str:
        reads = ", ".join(f"{name} = {value!s}" for name, value in self.reads.items())
        source = self.stmt.instruction.name if isinstance(self.stmt, ir.Call) else reads
        return f"{self.value!s} from {source}  ({self.where})" if source else f"{self.value!s}  ({self.where})"


@dataclass(frozen=True)
class Watch:
    """The stores to an element in program order, and the trap that ended the run, if one did."""

    element: str
    stores: tuple[Write, ...]
    trap: Trap | None = None

    def __str__(self) -> str:
        lines = [f"{self.element} = {store}" for store in self.stores] or [f"{self.element} is never written"]
        return "\n".join([*lines, f"Trap: {self.trap}"] if self.trap else lines)


@dataclass(frozen=True)
class Stop(Moment):
    """A stopped program. `buffers` are as its thread sees them, with unwritten elements masked."""

    values: dict[str, Scalar]
    """The block axes and named values in scope."""
    buffers: dict[str, np.ma.MaskedArray]

    def __str__(self) -> str:
        values = f"\nwith {_assignments(self.values)}" if self.values else ""
        return "\n".join([f"stopped in {self.where}{values}", *map(_contents, self.buffers, self.buffers.values())])


def _contents(name: str, array: np.ma.MaskedArray) -> str:
    def cell(at: object) -> str:
        value = array.flat[cast(int, at)]
        return ("--" if value is np.ma.masked else str(value) if array.dtype.kind in "biu" else f"{value:.5g}").rjust(9)

    places = np.arange(array.size).reshape(array.shape)
    return f"{name} = " + np.array2string(places, 120, prefix=f"{name} = ", formatter={"all": cell}, threshold=200)


def _lanes(machine: Machine, chosen: Value) -> Iterator[Lane]:
    """The active lanes that are `chosen`, in the order of the serial loops."""
    chosen = np.asarray(chosen if machine.mask is None else chosen & machine.mask)
    if chosen.any():
        shape = np.broadcast_shapes(chosen.shape, *(np.shape(level.index) for level in machine.level.chain))
        yield from (tuple(backwards[::-1]) for backwards in np.argwhere(np.broadcast_to(chosen, shape).T))


def _moment(machine: Machine, place: Place, lane: Lane) -> tuple[str | None, dict[str, int], dict[str, int]]:
    values = [(loop, pick(machine.slots[slot], lane)) for loop, slot in place.loops if not loop.in_instruction]
    return place.block, {loop.var.name: n for loop, n in values}, {loop.thread: n for loop, n in values if loop.thread}


def _read(text: str, names: Mapping[str, Var], buffers: Sequence[Buffer], how: Callable[[Evaluator, ast.expr], T]) -> T:
    """Read an expression over some variables and buffers. It is never run as Python."""
    scope = Evaluator(dict(names), {buffer.name: View(buffer, buffer.shape) for buffer in buffers})
    with quoting(lines := split(str(text).strip())):
        match syntax(lines).body:
            case [ast.Expr(node)]:
                return how(scope, node)
        raise ParseError("expected one expression")


class _Watcher(Extension):
    instruments = True

    def __init__(self, func: ir.Func, buffer: Buffer, indices: tuple[int, ...]) -> None:
        self.buffer, self.indices = buffer, indices
        self.lets = {stmt.var for stmt in ir.statements_of(func, ir.Let)}

    def start(self) -> None:
        self.stores: list[Write] = []
        self.loads: list[tuple[str, list[Value], Value, Value]] = []

    def instrument(self, accessor: Accessor, indices: Sequence[Expr], scope: Scope) -> None:
        stmt = scope.place.stmt
        if stmt.buffer == self.buffer if isinstance(stmt, ir.Store) else isinstance(stmt, ir.Call):
            accessor.after = partial(self._seen, accessor, scope)

    def _seen(self, accessor: Accessor, scope: Scope, machine: Machine, value: Value, writes: bool) -> None:
        """A load or store of a statement that may write the watched element. Its loads come first."""
        indices = [machine.value_of(index) for index in accessor.indices]
        if writes:
            hit = reduce(and_, map(eq, indices, self.indices), accessor.buffer == self.buffer)
            for lane in _lanes(machine, hit):
                self._record(scope, machine, pick(value, lane), lane)
            self.loads = []
        elif not scope.call:
            self.loads.append((accessor.buffer.name, indices, value, machine.mask))

    def _record(self, scope: Scope, machine: Machine, value: Scalar, lane: Lane) -> None:
        if len(self.stores) == MAX_STORES:
            raise Error(f"the element is stored to more than {MAX_STORES:,} times; try smaller sizes")
        reads = {
            element(name, [pick(index, lane) for index in indices]): pick(read, lane)
            for name, indices, read, mask in self.loads
            if mask is None or pick(mask, lane)
        }
        for var in sorted(self.lets & variables(scope.place.stmt or ()), key=str):
            reads[var.name] = pick(scope.compute(var)(machine), lane)
        self.stores.append(Write(*_moment(machine, scope.place, lane), value, reads, scope.place.stmt))


def watch(func: ir.Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int], text: str) -> Watch:
    """Run `func` in place, and collect the stores to an element such as "C[3, 5]"."""
    inner = [stmt.buffer for stmt in ir.statements_of(func, ir.Alloc)]
    names = {size.name: size for size in func.sizes}
    load = _read(text, names, (*func.params, *func.scratch, *inner), Evaluator.element)
    if find(load.indices, Load):
        raise Error(f"the indices of {text} must be numbers")
    values = {size: sizes[size.name] for size in func.sizes}
    indices, shape = tuple(evaluate(index, values) for index in load.indices), shape_at(load.buffer, sizes)
    name = element(load.buffer.name, indices)
    if not all(0 <= index < extent for index, extent in zip(indices, shape, strict=True)):
        raise Error(f"{name} is outside {load.buffer.name}, whose shape is {shape}")
    watcher, trap = _Watcher(func, load.buffer, indices), None
    try:
        Program(func, sizes, observer=watcher).run(arrays)
    except Trap as error:
        trap = error
    # Iterations that each have a copy of the buffer have run side by side. So do a lowered func's threads, by right.
    loops = ir.statements_of(func, ir.For)
    serial = [loop.var.name for loop in loops if not (func.lowered and loop.thread in ir.THREAD_AXES)]
    around = [loop for loop in serial if all(loop in store.loops for store in watcher.stores)]
    return Watch(name, tuple(sorted(watcher.stores, key=lambda store: [store.loops[loop] for loop in around])), trap)


class _Stopped(Exception):
    """Carries a Stop out of the interpreter."""


class _Stopper(Extension):
    stops = True

    def __init__(self, block: str | None, when: str, hit: int) -> None:
        self.block, self.when, self.hit = block, when, hit
        self.readable = False
        """Whether the condition could be read at some place."""
        self.misread: InvalidProgram | None = None

    def start(self) -> None:
        if self.misread and not self.readable:
            raise self.misread
        self.left = self.hit

    def probe(self, scope: Scope, entering: bool) -> list[Step]:
        place = scope.place
        if (entering, place.block if entering else None) != (self.block is not None, self.block):
            return []
        names = {var.name: var for var in scope.values} | {loop.thread: loop.var for loop, _ in place.loops}
        try:
            condition = _read(self.when, names, list(place.buffers), lambda at, x: truth(at.value(x)))
        except InvalidProgram as error:  # its names may be in scope at another store
            self.misread = error
            return []
        self.readable, holds = True, scope._replace(peeks=True).compute(condition)

        def run(machine: Machine) -> None:
            for lane in _lanes(machine, found := holds(machine)):
                # Later iterations must not have begun, or the snapshot would show their stores.
                machine.confirm(found, alone=True)
                self.left -= 1
                if not self.left:
                    raise _Stopped(_snapshot(machine, scope, lane))

        return [run]


def _snapshot(machine: Machine, scope: Scope, lane: Lane) -> Stop:
    block, loops, thread = _moment(machine, scope.place, lane)
    values = {var.name: pick(scope.compute(var)(machine), lane) for var in scope.values if var.name not in loops}
    buffers = {}
    for buffer, storage in scope.place.buffers.items():
        memory, start = machine.slots[storage.memory], pick(machine.slots[storage.copy], lane) * storage.stride
        part = slice(start, start + prod(storage.shape))
        hidden = False if memory.written is None else ~memory.written[part]
        buffers[buffer.name] = np.ma.masked_array(memory.data[part], hidden, copy=True).reshape(storage.shape)
    return Stop(block, loops, thread, values, buffers)


def stop(
    func: ir.Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int], block: str | None, when: str | None, hit: int
) -> Stop | None:
    """Run `func` until the `hit`th time that `when` holds on entry to `block`, or after a store if that is None."""
    blocks = [stmt.name for stmt in ir.statements_of(func, ir.Block)]
    if block is not None and block not in blocks:
        known = f"the blocks are {', '.join(map(repr, blocks))}" if blocks else "this func has none"
        raise Error(f"there is no block {block!r}; {known}")
    if not isinstance(hit, int) or hit < 1:
        raise Error(f"hit counts from 1, so it cannot be {hit!r}")
    try:
        Program(func, sizes, observer=_Stopper(block, when or "True", hit)).run(arrays)
    except _Stopped as stopped:
        return stopped.args[0]
    return None
