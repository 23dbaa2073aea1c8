"""Reads TVMScript statements, with the wmma calls that TVM's `tensorize` leaves, and synchronisation."""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

from refcomp.spec import ir
from refcomp.spec.access import reads_memory
from refcomp.spec.dtypes import INDEX, DType
from refcomp.spec.empty_reductions import empty_cases
from refcomp.spec.expr import TRUE, ZERO, Buffer, Const, Expr, Load, Var, const, op, substitute, variables
from refcomp.spec.identifiers import fresh, identifier
from refcomp.spec.instructions import lookup
from refcomp.spec.instructions.wmma import SIDE, SPELLING
from refcomp.spec.limits import MAX_DEPTH
from refcomp.spec.text import declarations as declare
from refcomp.spec.text.declarations import ALLOCATIONS, minus, plus
from refcomp.spec.text.expressions import Narrow, Scope, Value, View, convert, held, is_narrow, named, truth, type_of
from refcomp.spec.text.source import api, argument, arguments, dotted, fail, items, limited, placing
from refcomp.spec.text.spelling import REMAP, SYNCHRONISATION

# Arguments are matched as text, since TVM spells out the same address arithmetic each time. V is a matched buffer.
_STRIDE = r"(?:(?P=V)\.strides\[0\]|[A-Za-z_]\w*)"
_INDEX = rf"(?P=V)\.elem_offset // {_STRIDE} // 16 \* \({_STRIDE} // 16\) \+ (?P=V)\.elem_offset % {_STRIDE} // 16"
_FRAGMENT = rf"(?P<V>\w+)\.data, (?:16, 16, 16, )?{_INDEX}"
_MEMORY = rf"T\.tvm_access_ptr\(.*, (?P<V>\w+)\.data, (?P=V)\.elem_offset, [^,]*, \d\), {_STRIDE}"
_A, _B, _C, _D = (_FRAGMENT.replace("V", name) for name in "ABCD")
FORMS = {
    "tvm_fill_fragment": rf"{_C}, (?:T\.\w+\()?0(?:\.0)?\)?",
    "tvm_load_matrix_sync": rf"{_C}, {_MEMORY.replace('V', 'A')}, '(?P<order>row|col)_major'",
    "tvm_store_matrix_sync": rf"{_A}, {_MEMORY.replace('V', 'C')}, 'row_major'",
    "tvm_mma_sync": rf"{_D}, {_A}, {_B}, {_C}",
}


def read_call(call: ast.Call, scope: Scope, orders: dict[Buffer, str]) -> ir.Call:
    """One of FORMS. `orders` remembers whether each fragment was loaded by "row" or by "col"."""
    # `T.int64(16)` and `16` are the same here. The limit on length bounds the time that backtracking can take.
    text = re.sub(r"T\.int(?:32|64)\((\d+)\)", r"\1", ", ".join(map(ast.unparse, call.args)))
    found = re.fullmatch(FORMS[api(call)], text) if len(text) < 2000 else None
    names = found.groupdict() if found else {}
    views = [scope.buffers.get(names[operand]) for operand in "ABC" if operand in names]
    tiles = tuple(ir.Tile(x.buffer, x.place((ZERO, ZERO))) for x in views if x and x.shape == (Const(SIDE),) * 2)
    if not found or len(tiles) < len(views) or names.get("D", names["C"]) != names["C"]:
        raise fail(call, "refcomp reads this only as TVM's 16x16x16 wmma intrinsics write it")
    first, last = tiles[0].buffer, tiles[-1].buffer
    types = [SPELLING.get(tile.buffer.dtype, "") for tile in tiles]
    if "order" in names:  # a load
        if orders.setdefault(last, names["order"]) != names["order"]:
            raise fail(call, f"{last.name} is loaded both by rows and by columns")
        name = f"load_16x16x16_{types[0]}_{last.scope[-1]}{'_trans' * (names['order'] == 'col')}_{first.scope}"
    elif "B" in names:  # a product, which TVM does not tell how B was loaded
        name = f"sync_16x16x16_{''.join(types)}{'_trans' * (orders.get(tiles[1].buffer) == 'col')}"
    else:
        name = f"store_16x16x16_{types[0]}_{last.scope}" if "A" in names else f"fill_16x16x16_{types[0]}"
    return ir.Call(lookup(f"wmma_{name}"), tiles)


def read_synchronisation(call: ast.Call, scope: Scope) -> ir.Stmt:
    """A barrier, a fence, or a statement that completes asynchronous instructions."""
    kind, required, optional = SYNCHRONISATION[api(call)]

    def field(name: str, node: ast.expr) -> object:
        if name == "barrier":
            found = scope.element(node)
            return ir.Tile(found.buffer, found.indices)
        if name == "parity":
            return convert(scope.value(node), INDEX)
        return scope.constant(node, str) if name in ("queue", "kind") else scope.constant(node, int)

    given = arguments(call, required, optional) if required or optional else {}
    return kind(**{name: field(name, node) for name, node in given.items()})


Opener = Callable[[ir.Body], ir.Body]
"""Wraps a definition around the statements that can see it."""

_LOOPS = {kind.value: kind for kind in ir.LoopKind} | {"range": ir.LoopKind.SERIAL}
_AXES = {kind: kind for kind in ir.AXIS_KINDS} | {letter: kind for kind, letter in REMAP.items()}
_IGNORED = ("reads", "writes", "assume", "preflattened_buffer")


@dataclass
class Header:
    """The parts of a block that its own statements declare. A func is the root block."""

    root: bool = False
    axes: list[ir.Axis] = field(default_factory=list)
    guards: list[Expr] = field(default_factory=list)
    init: ir.Body = ()
    annotations: ir.Annotations = ()
    scratch: list[Buffer] = field(default_factory=list)

    def outside(self, value: Expr, node: ast.expr) -> Expr:
        """`value` without the axes so far, since a block binds all of its axes at once."""
        return limited(node, substitute(value, {axis.var: axis.value for axis in self.axes}))


def targets(node: ast.expr, count: int) -> list[str]:
    """The `count` names that a statement defines."""
    if len(names := items(node)) != count or not all(isinstance(name, ast.Name) for name in names):
        raise fail(node, f"expected {count} name{'s' * (count != 1)}")
    return list(map(dotted, names))


def _check_attribute(call: ast.Call) -> None:
    """Most of `T.attr`'s keys are hints. These change what TVM runs."""
    for part in ast.walk(call):
        if isinstance(part, ast.Constant) and part.value in ("pragma_debug_skip_region", "buffer_bind_scope"):
            raise fail(call, f"refcomp cannot read the attribute {part.value}")


def _widened(var: Expr, narrow: bool) -> Value:
    return Narrow(var) if narrow else var


class Reader:
    """Reads the statements of one func."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.origins: dict[int, tuple[ir.Stmt, ast.AST]] = {}
        """The text of each statement, by its `id`, for placing a broken rule. The entry keeps that `id` taken."""
        self.buffers: dict[str, Buffer] = {}
        self.data: set[Var] = set()
        """The variables whose values come from memory."""
        self.orders: dict[Buffer, str] = {}
        self.threads: dict[str, str] = {}
        self.assigned: dict[str, list[int]] = {}
        """The lines on which each name is assigned."""
        for node in ast.walk(definition):
            match node:
                case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
                    self.assigned.setdefault(name, []).append(node.lineno)
        for lines in self.assigned.values():
            lines.sort()

    def declare(self, name: str, buffer: Buffer, scope: Scope, shape: ast.expr | None = None) -> Buffer:
        """Bring a buffer into scope, renamed if its name stands for another. `shape` is the text of its shape."""
        written = declare.read_extents(shape, scope) if shape else None
        visible = any(view.buffer.name == buffer.name for view in scope.buffers.values())
        if visible or self.buffers.get(buffer.name, buffer) != buffer:
            buffer = buffer.but(name=fresh(buffer.name, self.buffers))
        self.buffers[buffer.name] = buffer
        # No text can spell the first key, so the buffer counts as visible even once another takes `name`.
        scope.buffers[f"#{buffer.name}"] = scope.buffers[name] = View(buffer, buffer.shape, written=written)
        return buffer

    def cell(self, name: str, dtype: DType, scope: Scope, memory: str = "local") -> Buffer:
        """Bring into scope a scalar that lives in a 0-d buffer."""
        buffer = self.declare(f"#{name}", Buffer(identifier(name), (), dtype, memory), scope)
        scope.scalars[name], scope.cells[name] = Load(buffer, ()), buffer
        return buffer

    def suite(self, nodes: list[ast.stmt], scope: Scope, header: Header | None = None) -> ir.Body:
        """Statements. A definition among them lasts until their end."""
        scope = scope.nested()
        # The text is flat and the IR nests: `a; x = v; b` is (a, Let(x, v, (b,))). So each definition starts a group,
        # and the groups are wrapped from the last to the first.
        groups: list[tuple[ast.stmt, Opener | None, list[ir.Stmt]]] = [(ast.Pass(), None, [])]
        for node in nodes:
            with placing(node):
                found = self._statement(node, scope, header, nodes[-1].end_lineno or 0)
            if isinstance(found, tuple):
                groups[-1][2].extend(self._placed(found, node))
            elif len(groups) > MAX_DEPTH:
                raise fail(node, f"definitions nest more than {MAX_DEPTH} deep")
            else:
                groups.append((node, found, []))
        body: ir.Body = ()
        for node, opener, group in reversed(groups):
            body = (*group, *body)
            body = self._placed(opener(body), node) if opener else body
        return body

    def _placed(self, body: ir.Body, node: ast.stmt) -> ir.Body:
        for stmt in body:
            self.origins[id(stmt)] = limited(node, stmt), node
        return body

    def _statement(self, node: ast.stmt, scope: Scope, header: Header | None, end: int) -> ir.Body | Opener:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                return ()
            case ast.Expr(ast.Call() as call):
                return self._command(call, scope, header)
            case ast.Assign([target], value) if isinstance(target, ast.Subscript) or dotted(target) in scope.cells:
                return self._store(target, scope.value(value), scope)
            case ast.AugAssign(target, symbol, value):
                updated = ast.copy_location(ast.BinOp(target, symbol, value), node)
                return self._store(target, scope.value(updated), scope)
            case ast.Assign([target], value) if api(value).startswith("axis."):
                return self._axes(target, value, scope, self._block_only(node, header))
            case ast.Assign([target]) | ast.AnnAssign(target):
                return self._assign(node, target, scope, header, end)
            case ast.For(target, ast.Call() as call, body, []):
                inner = scope.nested()
                openers = self._loops(target, call, scope, inner)
                return reduce(lambda within, opener: opener(within), reversed(openers), self.suite(body, inner))
            case ast.If(test, body, orelse):
                if isinstance(condition := scope.value(test), bool):
                    return self.suite(body if condition else orelse, scope)
                return (ir.If(truth(condition), self.suite(body, scope), self.suite(orelse, scope)),)
            case ast.While(test, body, []):
                return (ir.While(truth(scope.value(test)), self.suite(body, scope)),)
            case ast.Assert(test, message):
                # TVM prints a message as ("RuntimeError", ["some", "parts"]).
                parts = [part.value for part in ast.walk(message or ast.Pass()) if isinstance(part, ast.Constant)]
                texts = [part for part in parts[isinstance(message, ast.Tuple) :] if isinstance(part, str)]
                return (ir.Assert(truth(scope.value(test)), "".join(texts) if message else "assertion failed"),)
            case ast.With([ast.withitem(ast.Call() as call, target)], body):
                return self._with(call, target, body, scope.nested(), header)
        raise fail(node, "TVMScript has no such statement")

    def _block_only(self, node: ast.AST, header: Header | None) -> Header:
        if header is None or header.root:
            raise fail(node, "this belongs directly within `with T.sblock(...)`")
        return header

    def _store(self, target: ast.expr, value: Value, scope: Scope) -> ir.Body:
        cell = scope.cells.get(dotted(target))
        if cell and type_of(value).is_float and not cell.dtype.is_float:
            raise fail(target, f"`{dotted(target)}` is {cell.dtype}; declare it as a float, or cast the value")
        element = Load(cell, ()) if cell else scope.element(target)
        return (ir.Store(element.buffer, element.indices, convert(value, element.dtype)),)

    def _command(self, call: ast.Call, scope: Scope, header: Header | None) -> ir.Body | Opener:
        match api(call):
            case "attr":
                _check_attribute(call)
            case name if name in _IGNORED:
                pass
            case "func_attr" | "block_attr" if header:
                annotations = declare.read_annotations(argument(call, "notes"), scope)
                header.annotations = tuple(sorted(dict(header.annotations + annotations).items()))
            case "where":
                block = self._block_only(call, header)
                block.guards.append(block.outside(truth(scope.value(argument(call, "guard"))), call))
            case "evaluate":
                value = argument(call, "value")
                if isinstance(value, ast.Call) and api(value) not in list(DType):
                    return self._command(value, scope, None)
                scope.value(value)
            case name if name in SYNCHRONISATION:
                return (read_synchronisation(call, scope),)
            case "call_instruction" if call.args and not call.keywords:
                instruction = lookup(scope.constant(call.args[0], str))
                tiles = [scope.element(operand) for operand in call.args[1:]]
                return (ir.Call(instruction, tuple(ir.Tile(tile.buffer, tile.indices) for tile in tiles)),)
            case name if name in FORMS:
                return (read_call(call, scope, self.orders),)
            case "launch_thread":
                return self._launch(None, call, scope)
            case _:
                raise fail(call, f"`{dotted(call) or '...'}` is not a statement that refcomp can read here")
        return ()

    def _declaration(self, name: str, call: ast.Call, scope: Scope, header: Header | None) -> ir.Body | Opener | None:
        """`name = call`, if that declares a view, a buffer or a thread."""
        if view := declare.reshaped_view(call, scope):
            scope.buffers[name] = view
            return ()
        match api(call):
            case "match_buffer":
                scope.buffers[name] = declare.region_view(call, scope)
            case allocator if allocator in ALLOCATIONS:
                buffer = self._allocate(name, call, scope)
                if header is None or not header.root:
                    return lambda body: (ir.Alloc(buffer, body),)
                header.scratch.append(buffer)
            case "launch_thread":
                return self._launch(name, call, scope)
            case "env_thread":
                self.threads[name] = scope.constant(argument(call, "thread"), str)
            case "int32" | "int64" if not call.args:  # a thread, or a stride or offset of a matched buffer
                scope.scalars[name] = scope.variable(name)
            case _:
                return None
        return ()

    def _assign(
        self, node: ast.Assign | ast.AnnAssign, target: ast.expr, scope: Scope, header: Header | None, end: int
    ) -> ir.Body | Opener:
        """A definition of a name, in a suite that lasts until the line `end`."""
        (name,), annotation, value = targets(target, 1), getattr(node, "annotation", None), node.value
        if isinstance(value, ast.Call) and (declared := self._declaration(name, value, scope, header)) is not None:
            return declared
        if isinstance(annotation, ast.Subscript) and value and api(annotation.value) == "let":
            return self._let(name, scope.value(value), scope.dtype(annotation.slice), scope)
        dtype = scope.dtype(annotation) if annotation and api(annotation) != "let" else None
        # The IR's variables never change, so a name that is assigned again within its suite lives in a 0-d buffer.
        lines = self.assigned.get(name, [])
        later = bisect_right(lines, target.lineno)
        if value is None or (later < len(lines) and lines[later] <= end and name not in scope.scalars):
            first = None if value is None else scope.value(value)
            cell = self.cell(name, dtype or type_of(0 if first is None else first), scope)
            start = () if first is None else self._store(target, first, scope)
            return lambda body: (ir.Alloc(cell, start + body),)
        if annotation is None and name in scope.scalars:
            raise fail(target, f"`{name}` is already defined, and cannot change")
        found = scope.anything(value)
        if annotation is None and (api(value) == "meta_var" or not isinstance(found, Expr | Narrow)):
            scope.scalars[name] = found if api(value) == "meta_var" else named(found)  # substituted at each use
            return ()
        return self._let(name, scope.value(value), dtype, scope)

    def _allocate(self, name: str, call: ast.Call, scope: Scope) -> Buffer:
        given = declare.buffer_arguments(call)
        buffer = declare.read_buffer(name, given, scope, ALLOCATIONS[api(call)])
        return self.declare(name, buffer, scope, given["shape"])

    def _let(self, name: str, value: Value, dtype: DType | None, scope: Scope) -> Opener:
        narrow = is_narrow(value) and dtype in (None, type_of(value))
        expr = held(value) if narrow or dtype is None else convert(value, dtype)
        var = scope.variable(name, expr.dtype)
        scope.scalars[name] = _widened(var, narrow)
        if self._reads_data(expr):
            self.data.add(var)
        return lambda body: (ir.Let(var, expr, body),)

    def _reads_data(self, value: Expr) -> bool:
        return reads_memory(value) or not self.data.isdisjoint(variables(value))

    def _with(
        self, call: ast.Call, target: ast.expr | None, body: list[ast.stmt], scope: Scope, header: Header | None
    ) -> ir.Body:
        name = targets(target, 1)[0] if target else None
        match api(call):
            case "block":
                title, block = scope.option(arguments(call, "", "name no_realize"), "name", ""), Header()
                inside = self.suite(body, scope, block)
                guard = reduce(partial(op, "and"), block.guards or [TRUE])
                return (ir.Block(title, tuple(block.axes), inside, guard, block.init, block.annotations),)
            case "init":
                self._block_only(call, header).init += self.suite(body, scope)
                return ()
            case "mbarrier_arrive":
                return (read_synchronisation(call, scope).but(body=self.suite(body, scope)),)
            case "attr":
                _check_attribute(call)
                return self.suite(body, scope)
            case "launch_thread":
                opener = self._launch(name, call, scope)
            case "LetStmt" if name:
                opener = self._let(name, scope.value(argument(call, "value")), None, scope)
            case allocator if allocator in ALLOCATIONS and name:
                opener = partial(ir.allocating, [self._allocate(name, call, scope)])
            case _:
                raise fail(call, f"refcomp cannot read `with {dotted(call) or '...'}`")
        return opener(self.suite(body, scope))

    def _axes(self, target: ast.expr, call: ast.expr, scope: Scope, block: Header) -> ir.Body:
        spelling = api(call).removeprefix("axis.")
        found: list[tuple[str, Value, Value, ast.expr]] = []
        if spelling == "remap":
            given = arguments(call, "kinds loops", "dtype")
            kinds, loops = scope.constant(given["kinds"], str), items(given["loops"])
            if len(kinds) != len(loops) or not set(kinds) <= set(REMAP.values()):
                raise fail(call, "T.axis.remap takes one letter, S or R, for each loop")
            for letter, loop in zip(kinds, loops, strict=True):
                if dotted(loop) not in scope.ranges:
                    raise fail(loop, "T.axis.remap takes loop variables; use T.axis.spatial or T.axis.reduce")
                found.append((_AXES[letter], *scope.ranges[dotted(loop)], loop))
        elif spelling in _AXES:
            given = arguments(call, "dom binding", "dtype")
            domain = given["dom"]
            pair = getattr(domain, "args" if api(domain) == "Range" else "elts", None)
            ends = [ast.Constant(0), domain] if pair is None else pair
            if len(ends) != 2:
                raise fail(domain, "expected an extent, or (start, stop)")
            found.append((_AXES[spelling], scope.integer(ends[0]), scope.integer(ends[1]), given["binding"]))
        else:
            raise fail(call, f"the kinds of axis are {', '.join(ir.AXIS_KINDS)}")
        values = [scope.integer(binding) for *_, binding in found]
        for name, (kind, low, high, _), value in zip(targets(target, len(found)), found, values, strict=True):
            start, stop, at = (block.outside(convert(part, INDEX), target) for part in (low, high, value))
            axis = ir.Axis(scope.variable(name), kind, minus(stop, start), minus(at, start))
            scope.scalars[name] = _widened(plus(axis.var, start), is_narrow(value if spelling == "remap" else high))
            block.axes.append(axis)
            if self._reads_data(at):
                self.data.add(axis.var)
        return ()

    def _loops(self, target: ast.expr, call: ast.Call, outer: Scope, inner: Scope) -> list[Opener]:
        spelling = "range" if dotted(call) == "range" else api(call)
        if spelling == "grid" and not call.keywords:
            starred = [arg.value if isinstance(arg, ast.Starred) else arg for arg in call.args]
            extents = [n for arg in starred for n in self._extents(arg, outer)]
            if not 0 < len(extents) <= MAX_DEPTH:
                raise fail(call, f"T.grid takes from 1 to {MAX_DEPTH} extents")
            names = targets(target, len(extents))
            return [self._loop(name, 0, extent, 1, inner) for name, extent in zip(names, extents, strict=True)]
        if spelling not in _LOOPS:
            raise fail(call, "a loop runs over range, T.grid or T." + ", T.".join(ir.LoopKind))
        kind, thread = _LOOPS[spelling], ""
        if kind is ir.LoopKind.BOUND:
            # Both `T.thread_binding(n, "threadIdx.x")` and `T.thread_binding(0, n, "threadIdx.x")` are TVM's.
            short = len(call.args) == 2 and not any(keyword.arg == "thread" for keyword in call.keywords)
            given = arguments(call, "start", "thread" if short else "stop thread", "annotations")
            thread = outer.constant(given.get("thread", call), str)
        else:
            given = arguments(call, "start", "stop step", "annotations")
        ends = [outer.integer(given[name]) for name in ("start", "stop") if name in given]
        step = outer.option(given, "step", 1)
        if step == 0:
            raise fail(given["step"], "a loop's step cannot be 0")
        annotations = declare.read_annotations(given["annotations"], outer) if "annotations" in given else ()
        (name,) = targets(target, 1)
        low = ends[0] if len(ends) > 1 else 0
        return [self._loop(name, low, ends[-1], step, inner, kind=kind, thread=thread, annotations=annotations)]

    def _extents(self, node: ast.expr, scope: Scope) -> list[Value]:
        several = isinstance(scope.anything(node), tuple)
        return [*declare.read_extents(node, scope)] if several else [scope.integer(node)]

    def _launch(self, name: str | None, call: ast.Call, scope: Scope) -> Opener:
        """`T.launch_thread`. Where TVM has printed no axis for it, it is a serial loop, which means the same."""
        given = arguments(call, "thread extent")
        declared = dotted(given["thread"])
        thread = self.threads.get(declared, "") if declared else scope.constant(given["thread"], str)
        kind = ir.LoopKind.BOUND if thread else ir.LoopKind.SERIAL
        name = name or declared or "thread"
        return self._loop(name, 0, scope.integer(given["extent"]), 1, scope, kind=kind, thread=thread)

    def _loop(self, name: str, low: Value, high: Value, step: int, scope: Scope, **fields: object) -> Opener:
        """A loop moved to start at 0 with a step of 1. One whose length depends on data becomes a `While`.

        A `While` has no rule for an empty reduction, so that case is written out before it.
        """
        start, stop = convert(low, INDEX), convert(high, INDEX)
        extent = minus(stop, start) if step > 0 else minus(start, stop)
        if abs(step) > 1:
            extent = plus(extent, const(abs(step) - 1))
            extent = const(extent.value // abs(step)) if isinstance(extent, Const) else extent // abs(step)
        if isinstance(extent, Const) and extent.value < 0:
            extent = ZERO
        var = scope.variable(name)
        narrow = type_of(low) is not INDEX and type_of(high) is not INDEX
        if not self._reads_data(extent):
            scope.scalars[name] = _widened(plus(var if step == 1 else var * step, start), narrow)
            scope.ranges[name] = start, stop
            fields |= {"thread": "vthread.x"} if fields.get("thread") == "vthread" else {}
            return lambda body: (ir.For(var, extent, body).but(**fields),)
        # let i_stop = stop; i_next = start; while i_next < i_stop: let i = i_next; i_next = i + step; body
        limit = scope.variable(f"{name}_stop")
        counter = self.declare(f"#{name}", Buffer(f"{var.name}_next", (), INDEX, "local"), scope)
        scope.scalars[name], scope.ranges[name] = _widened(var, narrow), (start, stop)
        self.data.add(var)

        def opener(body: ir.Body) -> ir.Body:
            iteration = ir.Let(var, counter[()], (ir.Store(counter, (), var + step), *body))
            loop = ir.While(counter[()] < limit if step > 0 else counter[()] > limit, (iteration,))
            counted = ir.For(var, extent, substitute(body, {var: var * step + start}))
            ahead = [stmt for case in empty_cases((counted,)) if case.before is counted for stmt in case.body]
            return (ir.Let(limit, stop, (*ahead, ir.Alloc(counter, (ir.Store(counter, (), start), loop)))),)

        return opener
