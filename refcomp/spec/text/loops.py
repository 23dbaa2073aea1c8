"""Reads TVMScript's loops."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.dtypes import I32, INDEX
from refcomp.spec.empty_reductions import empty_cases
from refcomp.spec.expr import ONE, ZERO, Buffer, Const, Expr, Var, cast, op, substitute
from refcomp.spec.limits import MAX_DEPTH
from refcomp.spec.text import jumps
from refcomp.spec.text.builder import Builder
from refcomp.spec.text.declarations import read_annotations, read_extents
from refcomp.spec.text.scope import Scope
from refcomp.spec.text.source import api, arguments, dotted, fail, items
from refcomp.spec.text.values import Value, convert, held, minus, plus, times, type_of, widened
from refcomp.support.errors import InvalidProgram

_KINDS = {kind.value: kind for kind in ir.LoopKind} | {"range": ir.LoopKind.SERIAL}
_RETURNS = ("return", "thread_return")


@dataclass(frozen=True)
class Range:
    """A loop as it is written. It `leaves` if a jump may end it early, and is the `target` of a `break` within it."""

    low: Value
    high: Value
    step: Expr = ONE
    kind: ir.LoopKind = ir.LoopKind.SERIAL
    thread: str = ""
    annotations: ir.Annotations = ()
    leaves: bool = False
    target: bool = True


def variable_names(target: ast.expr, count: int) -> list[str]:
    """What to call the variables of some loops or axes. In `for at in T.grid(4, 4)`, one name stands for them all."""
    names = [dotted(name) for name in items(target)]
    return names if len(names) == count and all(names) else [f"{dotted(target) or 'i'}_{at}" for at in range(count)]


def name_variables(target: ast.expr, values: list[Value], scope: Scope) -> None:
    """Define the names of `target` as the values of those variables."""
    scope.assign(target, values[0] if len(values) == 1 and isinstance(target, ast.Name) else tuple(values))


class Loops:
    """Opens the loops of one func."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.threads: dict[str, str] = {}
        """The axis of each `T.env_thread`."""
        self._returning: set[Var] = set()
        """The bound loops whose threads may return."""

    def open_for(self, node: ast.For, call: ast.Call, scope: Scope) -> None:
        """Open the loops of a `for`, and name their variables."""
        exits = jumps.written_in(node.body) - {"continue"}
        ranges = self._grid(call, scope) if api(call) == "grid" else [self._range(call, scope)]
        dtype = next((scope.dtype(word.value) for word in call.keywords if word.arg == "dtype"), None)
        names = variable_names(node.target, len(ranges))
        values = []
        for depth, (name, each) in enumerate(zip(names, ranges, strict=True), 1):
            leaves = bool(exits if depth == len(ranges) else exits - {"break"})
            value = self._open(name, replace(each, leaves=leaves), scope)
            values.append(cast(held(value), dtype) if dtype and (dtype, type_of(value)) != (I32, I32) else value)
        name_variables(node.target, values, scope)

    def launch(self, name: str | None, call: ast.Call, scope: Scope) -> None:
        """`T.launch_thread`. Where TVM has printed no axis for it, it is a serial loop, which means the same."""
        given = arguments(call, "thread extent")
        declared = dotted(given["thread"])
        if api(given["thread"]) == "iter_var":
            parts = arguments(given["thread"], "v dom iter_type thread_tag")
            declared, thread = dotted(parts["v"]), scope.constant(parts["thread_tag"], str)
        elif api(call) == "attr" and declared not in self.threads:
            raise fail(call, "a thread's extent belongs to a T.env_thread or a T.iter_var")
        else:
            thread = self.threads.get(declared, "") if declared else scope.constant(given["thread"], str)
        kind = ir.LoopKind.BOUND if thread else ir.LoopKind.SERIAL
        name = name or declared or "thread"
        each = Range(0, scope.integer(given["extent"]), ONE, kind, thread, target=False)
        scope.define(name, self._open(name, each, scope))

    def _grid(self, call: ast.Call, scope: Scope) -> list[Range]:
        arguments(ast.Call(call.func, [], call.keywords), "", ignored="dtype")
        extents = [n for arg in call.args for n in read_extents(arg.value if type(arg) is ast.Starred else arg, scope)]
        if not 0 < len(extents) <= MAX_DEPTH:
            raise fail(call, f"T.grid takes from 1 to {MAX_DEPTH} extents")
        return [Range(0, extent) for extent in extents]

    def _range(self, call: ast.Call, scope: Scope) -> Range:
        if (kind := _KINDS.get("range" if dotted(call) == "range" else api(call))) is None:
            raise fail(call, "a loop runs over range, T.grid or T." + ", T.".join(ir.LoopKind))
        thread = ""
        if kind is ir.LoopKind.BOUND:
            # Both `T.thread_binding(n, "threadIdx.x")` and `T.thread_binding(0, n, "threadIdx.x")` are TVM's.
            short = len(call.args) == 2 and not any(keyword.arg == "thread" for keyword in call.keywords)
            given = arguments(call, "start", "thread" if short else "stop thread", "annotations")
            thread = scope.constant(given.get("thread", call), str)
        else:
            given = arguments(call, "start", "stop step", "annotations dtype")
        ends = [scope.integer(given[name]) for name in ("start", "stop") if name in given]
        step = convert(scope.integer(given["step"]), INDEX) if "step" in given else ONE
        if step == ZERO:
            raise fail(given["step"], "a loop's step cannot be 0")
        if not isinstance(step, Const):
            self.builder.emit(ir.Assert(step > 0, "a step that is not a constant must be positive"))
            step = held(self.builder.let("step", op("max", step, 1), scope))
        annotations = read_annotations(given["annotations"], scope) if "annotations" in given else ()
        return Range(ends[0] if len(ends) > 1 else 0, ends[-1], step, kind, thread, annotations)

    def _open(self, name: str, each: Range, scope: Scope) -> Value:
        """A loop moved to start at 0 with a step of 1. One whose length depends on data becomes a `While`."""
        builder, step = self.builder, each.step
        start, stop = convert(each.low, INDEX), convert(each.high, INDEX)
        narrow = type_of(each.low) is not INDEX and type_of(each.high) is not INDEX
        extent, stride = (minus(start, stop), -step) if _falls(step) else (minus(stop, start), step)
        if stride != ONE:
            extent = plus(extent, stride - 1) // stride
        if isinstance(extent, Const) and extent.value < 0:
            extent = ZERO
        thread = "vthread.x" if each.thread == "vthread" else each.thread
        loop = ir.For(scope.variable(name), extent, (), each.kind, thread, each.annotations)
        if builder.reads_data(extent) or (each.leaves and not loop.concurrent):
            value: Expr = loop.var
            self._open_while(loop, each, scope)
        else:
            value, atomics = plus(times(loop.var, step), start), len(builder.atomics)
            builder.open(lambda body: self._counted(loop, each, body, builder.atomics[atomics:]))
        scope.ranges[value] = start, stop
        return widened(value, narrow)

    def _iteration(self, loop: ir.For, each: Range, body: ir.Body) -> ir.Body:
        body = self.builder.landing(body, "continue") if each.target else body
        if not loop.thread or not self.builder.jumps:
            return body
        last = _last_loops(body)
        if any(inner.var in self._returning and inner not in last for inner in ir.statements_of(body, ir.For)):
            raise InvalidProgram("a thread can return only from the last statement of its kernel; use an `if`")
        if jumps.has_jump(body, _RETURNS):
            if self.builder.results & ir.results(body):
                raise InvalidProgram("a GPU thread cannot return a value; store it in a buffer")
            self._returning.add(loop.var)
        return self.builder.landing(body, *_RETURNS)

    def _counted(self, loop: ir.For, each: Range, body: ir.Body, atomics: list[Buffer]) -> ir.Body:
        loop = loop.but(body=self._iteration(loop, each, body))
        # Every loop means what the serial one does, so that order is also the one in which atomics take effect.
        if loop.concurrent and any(_is_shared(buffer, loop) for buffer in set(atomics)):
            loop = loop.but(kind=ir.LoopKind.SERIAL, thread="")
        return self.builder.landing((loop,), "break") if each.target else (loop,)

    def _open_while(self, loop: ir.For, each: Range, scope: Scope) -> None:
        """let i_stop = stop; i_next = start; while i_next < i_stop: let i = i_next; i_next = i + step; body

        A `While` has no rule for an empty reduction, so that case is written out before it.
        """
        builder, var, step = self.builder, loop.var, each.step
        start, stop = convert(each.low, INDEX), convert(each.high, INDEX)
        limit = scope.variable(f"{var.name}_stop")
        counter = builder.declare(Buffer(f"{var.name}_next", (), INDEX, "local"), scope)
        builder.data.add(var)

        def opener(body: ir.Body) -> ir.Body:
            body = self._iteration(loop, each, body)
            iteration = ir.Let(var, counter[()], (ir.Store(counter, (), var + step), *body))
            repeated: ir.Body = (ir.While(counter[()] > limit if _falls(step) else counter[()] < limit, (iteration,)),)
            repeated = builder.landing(repeated, "break") if each.target else repeated
            counted = ir.For(var, loop.extent, substitute(body, {var: var * step + start}))
            ahead = [stmt for case in empty_cases((counted,)) if case.before is counted for stmt in case.body]
            return (ir.Let(limit, stop, (*ahead, ir.Alloc(counter, (ir.Store(counter, (), start), *repeated)))),)

        builder.open(opener)


def _is_shared(buffer: Buffer, loop: ir.For) -> bool:
    """Whether a loop's iterations may meet in a buffer: each has neither a buffer nor a row of its own."""
    if buffer in ir.allocated(loop):
        return False
    found = [access.indices for access in accesses(loop) if access.buffer == buffer]
    return not any(set(axis) == {loop.var} for axis in zip(*found, strict=True))


def _falls(step: Expr) -> bool:
    return isinstance(step, Const) and step.value < 0


def _last_loops(body: ir.Body) -> list[ir.Stmt]:
    """The bound loops after which a thread does nothing more in `body`."""
    match body[-1:]:
        case (ir.For() as loop,) if loop.thread:
            return [loop, *_last_loops(loop.body)]
        case (ir.If(_, yes, no),):
            return _last_loops(yes) + _last_loops(no)
        case (ir.Let(body=inner) | ir.Alloc(body=inner) | ir.Block(body=inner),):
            return _last_loops(inner)
    return []
