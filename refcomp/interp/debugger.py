"""Looks inside a running program: every store to one element, or the buffers at one moment."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refcomp.interp.machine import Machine, Place
from refcomp.interp.observe import Event, Listener
from refcomp.interp.program import Program
from refcomp.interp.values import Value, element, evaluate, pick
from refcomp.spec import ir
from refcomp.spec.access import reads_memory
from refcomp.spec.arithmetic import apply
from refcomp.spec.errors import Error, Trap
from refcomp.spec.expr import Buffer, Expr, Load, Op, Var, substitute, variables
from refcomp.spec.node import find
from refcomp.spec.text.expressions import Scope, View, truth
from refcomp.spec.text.source import Misread, quoting, split, syntax

MAX_STORES = 100_000


def _assignments(values: Mapping[str, Any]) -> str:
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
        return ", ".join(filter(None, parts)) or "outside any loop"


@dataclass(frozen=True)
class Write(Moment):
    """One store, and each element that was read for it."""

    value: Any
    reads: tuple[tuple[str, Any], ...]
    stmt: ir.Stmt = field(repr=False)

    def __str__(self) -> str:
        reads = ", ".join(f"{name} = {value!s}" for name, value in self.reads)
        source = self.stmt.instruction.name if isinstance(self.stmt, ir.Call) else reads
        return f"{self.value!s}" + f" from {source}" * bool(source) + f"  ({self.where})"


@dataclass(frozen=True)
class Watch:
    """The stores to an element in program order, and the trap that ended the run, if one did."""

    element: str
    stores: tuple[Write, ...]
    trap: Trap | None = None

    def __str__(self) -> str:
        lines = [f"{self.element} = {store}" for store in self.stores] or [f"{self.element} is never written"]
        return "\n".join(lines + [f"Trap: {self.trap}"] * bool(self.trap))


@dataclass(frozen=True)
class Stop(Moment):
    """A stopped program. `buffers` are as its thread sees them, with unwritten elements masked."""

    axes: dict[str, int]
    buffers: dict[str, np.ma.MaskedArray]

    def __str__(self) -> str:
        axes = f"\nwith {_assignments(self.axes)}" * bool(self.axes)
        contents = "".join(f"\n{name} =\n{array}" for name, array in self.buffers.items())
        return f"stopped in {self.where}{axes}{contents}"


def _buffers(func: ir.Func) -> dict[str, Buffer]:
    inner = [stmt.buffer for stmt in ir.statements(func) if isinstance(stmt, ir.Alloc)]
    return {buffer.name: buffer for buffer in (*func.params, *func.scratch, *inner)}


def _position(func_loops: Mapping[str, str], values: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
    """The loops of the func among `values`, and the GPU axes that some are bound to."""
    loops = {name: int(value) for name, value in values.items() if name in func_loops}
    return loops, {func_loops[name]: value for name, value in loops.items() if func_loops[name]}


def _loops(func: ir.Func) -> dict[str, str]:
    return {stmt.var.name: stmt.thread for stmt in ir.statements(func) if isinstance(stmt, ir.For)}


def _read(text: str, func: ir.Func, names: Iterable[str], how: Callable[[Scope, ast.expr], Any]) -> Any:
    """Read an expression over a func's buffers and some variables. It is never run as Python."""
    views = {name: View(buffer, buffer.shape) for name, buffer in _buffers(func).items()}
    scope = Scope({name: Var(name) for name in names} | {size.name: size for size in func.sizes}, views)
    with quoting(lines := split(text.strip())):
        match syntax(lines).body:
            case [ast.Expr(node)]:
                return how(scope, node)
        raise Misread("expected one expression")


class _Watcher(Listener):
    def __init__(self, func: ir.Func, buffer: Buffer, indices: tuple[int, ...]) -> None:
        self.buffer, self.indices, self.loops = buffer, indices, _loops(func)
        self.lets = [stmt for stmt in ir.statements(func) if isinstance(stmt, ir.Let)]
        self.start()

    def start(self) -> None:
        self.stores: list[Write] = []
        self.loads: dict[Any, tuple[list[Value], list[tuple[Buffer, Sequence[Value], Value, Value]]]] = {}

    def _sources(self, stmt: ir.Stmt) -> list[Any]:
        """The keys in `loads` of a store and of the lets that it uses."""
        used = set(variables(stmt))
        for let in reversed(self.lets):
            used |= variables(let.value) if let.var in used else set()
        return [*dict.fromkeys(let.var for let in self.lets if let.var in used), id(stmt)]

    def hear(self, machine: Machine, place: Place, stores: bool, access: tuple[Buffer, Sequence[Value], Value]) -> None:
        (buffer, indices, value), stmt = access, place.stmt
        loops = [machine.slots[slot] for _, slot in place.loops]
        active = True if machine.mask is None else machine.mask
        if stores and buffer == self.buffer and stmt:
            for index, wanted in zip(indices, self.indices, strict=True):
                active = active & (index == wanted)
            if np.any(active):
                self._record(place, stmt, loops, active, value)
            self.loads.pop(id(stmt), None)
        elif not stores and (isinstance(stmt, ir.Let) or (isinstance(stmt, ir.Store) and stmt.buffer == self.buffer)):
            key = stmt.var if isinstance(stmt, ir.Let) else id(stmt)
            earlier, loads = self.loads.get(key, ([], []))
            if len(loads) >= len(find(stmt.value if key != id(stmt) else stmt, Load)) or not _within(loops, earlier):
                loads = []
            self.loads[key] = loops, [*loads, (buffer, indices, np.copy(value), active)]

    def _record(self, place: Place, stmt: ir.Stmt, loops: list[Value], active: Value, value: Value) -> None:
        found = [self.loads.get(key, ([], [])) for key in self._sources(stmt)]
        loads = [load for earlier, loads in found if _within(loops, earlier) for load in loads]
        everywhere = np.broadcast_to(active, np.broadcast_shapes(np.shape(active), *map(np.shape, loops)))
        for lane in (tuple(backwards[::-1]) for backwards in np.argwhere(everywhere.T)):
            if len(self.stores) == MAX_STORES:
                raise Error(f"the element is stored to more than {MAX_STORES:,} times; try smaller sizes")
            at = {loop.var.name: pick(count, lane) for (loop, _), count in zip(place.loops, loops, strict=True)}
            reads = {
                element(buffer.name, [pick(index, lane) for index in indices]): pick(read, lane)
                for buffer, indices, read, mask in loads
                if pick(mask, lane)
            }
            position = _position(self.loops, at)
            self.stores.append(Write(place.block, *position, pick(value, lane), tuple(reads.items()), stmt))


def _within(loops: Sequence[Value], earlier: Sequence[Value]) -> bool:
    """Whether the loops around an earlier access are still in the same iterations."""
    return all(np.array_equal(now, then) for now, then in zip(loops, earlier, strict=False))


def watch(func: ir.Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int], text: str) -> Watch:
    """Run `func` in place, and collect the stores to an element such as "C[3, 5]"."""
    load = _read(text, func, (), Scope.element)
    if find(load.indices, Load):
        raise Error(f"the indices of {text} must be numbers")
    values = {size: sizes[size.name] for size in func.sizes}
    indices, shape = (tuple(int(evaluate(n, values)) for n in part) for part in (load.indices, load.buffer.shape))
    name = element(load.buffer.name, indices)
    if not all(0 <= index < extent for index, extent in zip(indices, shape, strict=True)):
        raise Error(f"{name} is outside {load.buffer.name}, whose shape is {shape}")
    watcher, trap = _Watcher(func, load.buffer, indices), None
    try:
        Program(func, sizes, observer=watcher).run(arrays)
    except Trap as error:
        trap = error
    # Iterations that each have a copy of the buffer have run side by side. So do a lowered func's threads, by right.
    around = [
        loop
        for loop, thread in watcher.loops.items()
        if all(loop in store.loops for store in watcher.stores) and not (func.lowered and thread in ir.THREAD_AXES)
    ]
    return Watch(name, tuple(sorted(watcher.stores, key=lambda store: [store.loops[loop] for loop in around])), trap)


class _Stopped(Exception):
    """Carries a Stop out of the interpreter."""


def _axes(body: ir.Body, known: Mapping[Var, Expr], found: dict[str, dict[Var, Expr]]) -> dict[str, dict[Var, Expr]]:
    """For each block, the axes that it can see, in terms of loops. Those that depend on data are left out."""
    for stmt in body:
        new = stmt.bindings if isinstance(stmt, ir.Block) else {stmt.var: stmt.value} if type(stmt) is ir.Let else {}
        within = {**known, **{var: substitute(value, known) for var, value in new.items()}}
        if isinstance(stmt, ir.Block):
            found[stmt.name] = {var: value for var, value in within.items() if not reads_memory(value)}
        _axes(ir.inner(stmt), within, found)
    return found


def _value(expr: Expr, names: Mapping[str, Any], event: Event) -> Any:
    """The value of `expr` now. It raises a LookupError for a name out of scope, or an element that has no value."""
    match expr:
        case Var(name):
            return np.asarray(names[name], expr.dtype.numpy)
        case Load(buffer, indices):
            at = tuple(int(_value(index, names, event)) for index in indices)
            contents = _contents(event, [buffer.name])[buffer.name]
            if min(at, default=0) < 0 or contents[at] is np.ma.masked:
                raise IndexError(at)
            return np.asarray(contents.data[at])
        case Op("if_then_else", (condition, yes, no)):
            return _value(yes if _value(condition, names, event) else no, names, event)
        case Op("or", (left, _)) if expr.dtype.numpy.kind == "b" and _value(left, names, event):
            return np.asarray(True)
        case Op(name, args, dtype):
            return apply(name, [_value(arg, names, event) for arg in args], dtype)
    return np.asarray(evaluate(expr, {}), expr.dtype.numpy)


def _contents(event: Event, names: Iterable[str]) -> dict[str, np.ma.MaskedArray]:
    """Those of some buffers that are in scope."""
    found = {}
    for name in names:
        try:
            found[name] = event.contents(name)
        except Error:
            continue
    return found


def stop(
    func: ir.Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int], block: str | None, when: str | None, hit: int
) -> Stop | None:
    """Run `func` until the `hit`th time that `when` holds on entry to `block`, or after a store if there is no block."""
    loops, axes = _loops(func), _axes(func.body, {}, {})
    if block is not None and block not in axes:
        raise Error(f"there is no block {block!r}; the blocks are {', '.join(map(repr, axes)) or 'gone once lowered'}")
    if not isinstance(hit, int) or hit < 1:
        raise Error(f"hit counts from 1, so it cannot be {hit!r}")
    names = [*loops, *filter(None, loops.values()), *(var.name for seen in axes.values() for var in seen)]
    condition = _read(when or "True", func, names, lambda scope, node: truth(scope.value(node)))

    def observe(event: Event) -> None:
        nonlocal hit
        if event.kind != "store" if block is None else (event.kind, event.block) != ("block", block):
            return
        at, thread = _position(loops, event.loops)
        seen = {**sizes, **at, **thread}
        bound = {var.name: _value(value, seen, event).item() for var, value in axes.get(event.block, {}).items()}
        try:
            hit -= bool(_value(condition, seen | bound, event))
        except LookupError:
            return
        if hit == 0:
            raise _Stopped(Stop(event.block, at, thread, bound, _contents(event, _buffers(func))))

    try:
        Program(func, sizes, observer=observe).run(arrays)
    except _Stopped as stopped:
        return stopped.args[0]
    return None
