"""Reads TVMScript statements."""

from __future__ import annotations

import ast
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from refcomp.spec import ir
from refcomp.spec.access import reads_memory
from refcomp.spec.dtypes import INDEX, DType
from refcomp.spec.expr import TRUE, Buffer, Expr, Load, Var, const, op, substitute
from refcomp.spec.identifiers import identifier
from refcomp.spec.instructions import lookup
from refcomp.spec.text import declarations as declare
from refcomp.spec.text import jumps
from refcomp.spec.text.builder import Builder
from refcomp.spec.text.declarations import ALLOCATIONS
from refcomp.spec.text.intrinsics import WMMA, read_synchronisation, read_wmma
from refcomp.spec.text.loops import Loops, name_variables, variable_names
from refcomp.spec.text.scope import DTYPES, Callee, Helper, Meaning, Scope, name_of, named, unpacked
from refcomp.spec.text.source import api, argument, arguments, dotted, fail, items, limited, placing
from refcomp.spec.text.spelling import REMAP, SYNCHRONISATION
from refcomp.spec.text.values import (
    Narrow,
    Value,
    broadcast,
    convert,
    held,
    is_narrow,
    lane,
    lanes_of,
    minus,
    plus,
    truth,
    type_of,
    widened,
)
from refcomp.spec.text.views import Pointer, View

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


class Frame:
    """The func or the macro whose statements are being read."""

    def __init__(self, definition: ast.FunctionDef, memory: str = "local") -> None:
        self.definition, self.memory = definition, memory
        self.result: Load | None = None
        """Where it keeps the value that it returns, in `memory`."""
        self.assigned: dict[str, list[int]] = {}
        """The lines on which each name is assigned."""
        for node in ast.walk(definition):
            match node:
                case ast.Assign([target]) | ast.AugAssign(target):
                    for name in (each.id for each in items(target) if isinstance(each, ast.Name)):
                        self.assigned.setdefault(name, []).append(node.lineno)
        for lines in self.assigned.values():
            lines.sort()

    def assigns_again(self, name: ast.Name, end: int) -> bool:
        """Whether a name is assigned on a later line, up to `end`."""
        lines = self.assigned.get(name.id, [])
        later = bisect_right(lines, name.lineno)
        return later < len(lines) and lines[later] <= end


def one_at_a_time(node: ast.stmt) -> list[ast.stmt]:
    """A statement such as `m, n = T.int32(), T.int32()`, which declares several things, as one for each."""
    match node:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(calls)) if len(names) == len(calls) and any(
            map(_declares, calls)
        ):
            return [ast.copy_location(ast.Assign([x], y), node) for x, y in zip(names, calls, strict=True)]
    return [node]


def _declares(call: ast.expr) -> bool:
    bare = api(call) in DTYPES and not getattr(call, "args", True)
    return bare or api(call) in (*ALLOCATIONS, "match_buffer", "env_thread", "var", "Var")


def _launch(call: ast.Call) -> ast.Call | None:
    """A call of `T.launch_thread`, which may be written `T.attr(thread, "thread_extent", extent)`."""
    match api(call), call.args:
        case "attr", [thread, ast.Constant("thread_extent" | "virtual_thread"), extent]:
            return ast.copy_location(ast.Call(call.func, [thread, extent], []), call)
    return call if api(call) == "launch_thread" else None


def _check_attribute(call: ast.Call) -> None:
    """Most of `T.attr`'s keys are hints. These change what TVM runs."""
    for part in ast.walk(call):
        if isinstance(part, ast.Constant) and part.value in ("pragma_debug_skip_region", "buffer_bind_scope"):
            raise fail(call, f"refcomp cannot read the attribute {part.value}")


class Reader(Builder):
    """Reads the statements of one func."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        super().__init__(definition)
        self.frame, self.loops = Frame(definition, "global"), Loops(self)
        self.orders: dict[Buffer, str] = {}
        self.free: set[Var] = set()
        """The variables that are declared with no value, for a match to give them one."""

    def suite(self, nodes: list[ast.stmt], scope: Scope, header: Header | None = None) -> ir.Body:
        """Statements. A definition among them lasts until their end."""
        return self.gathered(partial(self.read, nodes, scope.nested(), header))

    def read(self, nodes: list[ast.stmt], scope: Scope, header: Header | None = None) -> None:
        """Add statements, and leave their definitions open."""
        outer = self.node
        for node in (single for whole in nodes for single in one_at_a_time(whole)):
            self.node = node if self.frame.memory == "global" else outer  # a macro's lines may be in another file
            with placing(node):
                self._statement(node, scope, header, nodes[-1].end_lineno or 0)
        self.node = outer

    def _statement(self, node: ast.stmt, scope: Scope, header: Header | None, end: int) -> None:
        match node:
            case ast.Expr(ast.Call() as call) if launch := _launch(call):
                self.loops.launch(None, launch, scope)
            case ast.Expr(ast.Call() as call) if api(call) in ("bind", "Bind"):
                given = arguments(call, "value", "type_annotation", "var")
                name = name_of(given.get("var", call))
                scope.define(name, self.let(name, scope.value(given["value"]), scope))
            case ast.FunctionDef(name):
                scope.define(name, Callee(lambda: Helper(node, scope)))
            case ast.Assign([target], value) if api(value).startswith("axis."):
                self._axes(target, value, scope, self._block_only(node, header))
            case ast.Assign([ast.Tuple() | ast.List() as target], value):
                self._unpack(target, value, scope, end)
            case ast.Assign([ast.Name(name) as target], value) if name not in scope.cells:
                self._assign(target, None, value, scope, header, end)
            case ast.AnnAssign(ast.Name() as target, annotation, value):
                self._assign(target, annotation, value, scope, header, end)
            case _:
                with self.closing():
                    self._action(node, scope, header)

    def _action(self, node: ast.stmt, scope: Scope, header: Header | None) -> None:
        """A statement that defines no name."""
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self._command(value, scope, header)
            case ast.Assign([target], value):
                self._store(target, scope.value(value), scope)
            case ast.AugAssign(target, symbol, value):
                with scope.without_effects(target):  # it is read twice
                    scope.anything(target)
                self._store(target, scope.value(ast.copy_location(ast.BinOp(target, symbol, value), node)), scope)
            case ast.For(_, ast.Call() as call, body, []):
                self.loops.open_for(node, call, inner := scope.nested())
                self.read(body, inner)
            case ast.If(test, body, orelse):
                if isinstance(condition := scope.value(test), bool):
                    self.read(body if condition else orelse, scope.nested())
                else:
                    self.emit(ir.If(truth(condition), self.suite(body, scope), self.suite(orelse, scope)))
            case ast.While(test, body, []):
                with scope.without_effects(test):
                    going = truth(scope.value(test))
                loop = ir.While(going, self.landing(self.suite(body, scope), "continue"))
                self.emit(*self.landing((loop,), "break"))
            case ast.Break() | ast.Continue():
                self.jump(type(node).__name__.lower())
            case ast.Return(value):
                self._return(value, scope)
            case ast.Assert(test, message):
                # TVM prints a message as ("RuntimeError", ["some", "parts"]).
                parts = [part.value for part in ast.walk(message or ast.Pass()) if isinstance(part, ast.Constant)]
                texts = [part for part in parts[isinstance(message, ast.Tuple) :] if isinstance(part, str)]
                self.emit(ir.Assert(truth(scope.value(test)), "".join(texts) if message else "assertion failed"))
            case ast.With([ast.withitem(ast.Call() as call, target), *others], body):
                body = [ast.copy_location(ast.With(others, body), node)] if others else body
                self._with(call, name_of(target) if target else None, body, scope.nested(), header)
            case _:
                raise fail(node, "TVMScript has no such statement")

    def _return(self, node: ast.expr | None, scope: Scope) -> None:
        frame, declared = self.frame, self.frame.definition.returns
        if node and (found := scope.anything(node)) is not None:
            value = scope.as_value(found, node)
            if frame.result is None:
                typed = declared and not isinstance(declared, ast.Constant)
                dtype = scope.dtype(declared) if declared and typed else type_of(value)
                frame.result = self.temporary("result", dtype, memory=frame.memory)
                self.results.add(frame.result.buffer)
            elif not declared and type_of(value) is not frame.result.dtype and isinstance(value, Expr | float):
                raise fail(node, f"an earlier return gives {frame.result.dtype}; declare a type, as in `-> T.float32`")
            self.store(frame.result, value, scope)
        self.jump("return")

    def _block_only(self, node: ast.AST, header: Header | None) -> Header:
        if header is None or header.root:
            raise fail(node, "this belongs directly within `with T.sblock(...)`")
        return header

    def _store(self, target: ast.expr, value: Value, scope: Scope) -> None:
        cell = scope.cells.get(dotted(target))
        if cell is not None and type_of(value).is_float and not cell.dtype.is_float:
            raise fail(target, f"`{dotted(target)}` is {cell.dtype}; declare it as a float, or cast the value")
        if cell is not None:
            return self.store(cell, value, scope)
        if not isinstance(target, ast.Subscript):
            raise fail(target, "expected an element of a buffer, such as A[i, j]")
        view, parts = scope.subscripts(target.value, target.slice)
        element = limited(target, view.load(parts))
        return self.store(element, view.bits_for(element, value), scope)

    def _command(self, call: ast.expr, scope: Scope, header: Header | None) -> None:
        """An expression that stands alone."""
        if not isinstance(call, ast.Call):
            scope.anything(call)
            return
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
                with scope.without_effects(call):
                    block.guards.append(block.outside(truth(scope.value(argument(call, "guard"))), call))
            case "evaluate":
                self._command(argument(call, "value"), scope, None)
            case "ret" | "Return":
                self._return(arguments(call, "", "value").get("value"), scope)
            case name if name in jumps.CALLS:
                self.jump(jumps.CALLS[name])
            case name if name in SYNCHRONISATION:
                self.emit(read_synchronisation(call, scope))
            case "call_instruction" if call.args and not call.keywords:
                instruction = lookup(scope.constant(call.args[0], str))
                tiles = [scope.element(operand) for operand in call.args[1:]]
                self.emit(ir.Call(instruction, tuple(ir.Tile(tile.buffer, tile.indices) for tile in tiles)))
            case name if name in WMMA:
                self.emit(read_wmma(call, scope, self.orders))
            case "" if isinstance(call.func, ast.Attribute) and call.func.attr == "vstore":
                given = arguments(call, "begin value", "predicate")
                view, parts = scope.subscripts(call.func.value, given["begin"])
                mask = truth(scope.value(given["predicate"])) if "predicate" in given else TRUE
                element = view.load(parts)
                self.store(element, view.bits_for(element, scope.value(given["value"])), scope, mask)
            case _:
                self.perform(call, scope, header)

    def perform(self, call: ast.Call, scope: Scope, header: Header | None) -> None:
        """A call whose result is not used."""
        scope.anything(call)

    def _declaration(self, name: str, call: ast.Call, scope: Scope, header: Header | None) -> bool:
        """`name = call`, if that declares a view, a buffer or a thread."""
        if view := declare.reshaped_view(call, scope):
            scope.define(name, view)
            return True
        match api(call):
            case "match_buffer":
                scope.define(name, declare.region_view(call, scope, self.free))
            case allocator if allocator in ALLOCATIONS:
                buffer = self._buffer(name, call, scope)
                (header.scratch.append if header and header.root else self.allocate)(buffer)
            case "launch_thread":
                self.loops.launch(name, call, scope)
            case "env_thread":
                self.loops.threads[name] = scope.constant(argument(call, "thread"), str)
            case dtype if dtype in DTYPES and not call.args:  # a thread, or a stride or offset of a matched buffer
                self.free.add(var := scope.variable(name))
                scope.define(name, var)
            case _:
                return False
        return True

    def _buffer(self, name: str, call: ast.Call, scope: Scope) -> Buffer:
        view = declare.read_buffer(name, declare.buffer_arguments(call), scope, ALLOCATIONS[api(call)])
        scope.define(name, view := replace(view, buffer=self.declare(view.buffer, scope)))
        return view.buffer

    def _assign(
        self,
        target: ast.Name,
        note: ast.expr | None,
        node: ast.expr | None,
        scope: Scope,
        header: Header | None,
        end: int,
    ) -> None:
        """A definition of a name, with a type in `note`, in a suite that lasts until the line `end`."""
        name, fixed = target.id, False
        if isinstance(node, ast.Call) and self._declaration(name, node, scope, header):
            return
        if node and api(node) in ("bind", "Bind"):
            given = arguments(node, "value", "type_annotation")
            node, note, fixed = given["value"], given.get("type_annotation"), True
        elif isinstance(note, ast.Subscript) and api(note.value) == "let":
            note, fixed = note.slice, True
        elif note and api(note) == "let":
            note, fixed = None, True
        found = scope.anything(node) if node else None
        if node and dotted(node).endswith(".meta_var"):
            self._check_new(target, scope)
            return scope.define(name, found)  # substituted at each use
        dtype, lanes = scope.vector_type(note) if note and not isinstance(found, Pointer) else (None, 1)
        if node is None:
            self._cell(target, dtype or type_of(0), lanes, scope)
        elif dtype or (fixed and not isinstance(found, Pointer)):
            value = scope.as_value(found, node)
            value = value if lanes in (1, lanes_of(held(value))) else broadcast(convert(value, dtype or INDEX), lanes)
            if not fixed and self.frame.assigns_again(target, end) and name not in scope.scalars:
                self._cell(target, dtype or type_of(value), lanes, scope, value)
            else:
                scope.define(name, self.let(name, value, scope, dtype))
        else:
            self._define(target, found, scope, end)

    def _check_new(self, target: ast.Name, scope: Scope) -> None:
        if target.id in scope.scalars:
            raise fail(target, f"`{target.id}` is already defined, and cannot change")

    def _define(self, target: ast.Name, found: Meaning, scope: Scope, end: int) -> None:
        """`name = found`."""
        if not isinstance(found, View):
            self._check_new(target, scope)
        # The IR's variables never change, so a name that is assigned again within its suite lives in a buffer.
        if isinstance(found, Value) and self.frame.assigns_again(target, end):
            self._cell(target, type_of(found), lanes_of(held(found)), scope, found)
        elif isinstance(found, Expr | Narrow):
            scope.define(target.id, self.let(target.id, found, scope))
        else:
            scope.define(target.id, named(self.settled(target.id, found, scope)))

    def settled(self, name: str, found: Meaning, scope: Scope) -> Meaning:
        """A value or an address as it is now, whatever is stored later."""
        if isinstance(found, tuple):
            return tuple(self.settled(name, part, scope) for part in found)
        if isinstance(found, Pointer):
            indices = (held(self.let(name, x, scope)) if reads_memory(x) else x for x in found.element.indices)
            return Pointer(found.element.but(indices=tuple(indices)))
        return self.let(name, found, scope) if isinstance(found, Expr | Narrow) and reads_memory(held(found)) else found

    def _cell(self, target: ast.Name, dtype: DType, lanes: int, scope: Scope, first: Value | None = None) -> None:
        shape = (const(lanes),) * (lanes > 1)
        self.allocate(buffer := self.declare(Buffer(identifier(target.id), shape, dtype, "local"), scope))
        scope.scalars[target.id] = scope.cells[target.id] = Load(buffer, (lane(lanes),) * len(shape))
        if first is not None:
            self._store(target, first, scope)

    def _unpack(self, targets: ast.expr, value: ast.expr, scope: Scope, end: int) -> None:
        """`a, b = b, a`: all of the values, and then each target."""
        if dotted(value).endswith(".meta_var"):
            return scope.assign(targets, scope.anything(value))
        pairs = unpacked(targets, scope.anything(value))
        stored = [not isinstance(target, ast.Name) or target.id in scope.cells for target, _ in pairs]
        if any(stored):
            pairs = [(target, self.settled("value", part, scope)) for target, part in pairs]
        for (target, part), stores in zip(pairs, stored, strict=True):
            if isinstance(target, ast.Name) and not stores:
                self._define(target, part, scope, end)
            else:
                self._store(target, scope.as_value(part, value), scope)

    def _with(
        self, call: ast.Call, name: str | None, body: list[ast.stmt], scope: Scope, header: Header | None
    ) -> None:
        match api(call):
            case "block":
                title, block = scope.option(arguments(call, "", "name no_realize"), "name", ""), Header()
                inside = self.suite(body, scope, block)
                guard = reduce(partial(op, "and"), block.guards or [TRUE])
                return self.emit(ir.Block(title, tuple(block.axes), inside, guard, block.init, block.annotations))
            case "init":
                self._block_only(call, header).init += self.suite(body, scope)
                return None
            case "mbarrier_arrive":
                return self.emit(read_synchronisation(call, scope).but(body=self.suite(body, scope)))
            case _ if launch := _launch(call):
                self.loops.launch(name, launch, scope)
            case "attr":
                _check_attribute(call)
            case "LetStmt" if name:
                scope.define(name, self.let(name, scope.value(argument(call, "value")), scope))
            case allocator if allocator in ALLOCATIONS and name:
                self._declaration(name, call, scope, None)
            case _:
                raise fail(call, f"refcomp cannot read `with {dotted(call) or '...'}`")
        return self.read(body, scope)

    def _axes(self, target: ast.expr, call: ast.expr, scope: Scope, block: Header) -> None:
        spelling = api(call).removeprefix("axis.")
        found: list[tuple[str, Value, Value, Value]] = []
        if spelling == "remap":
            given = arguments(call, "kinds loops", "dtype")
            kinds, loops = scope.constant(given["kinds"], str), scope.anything(given["loops"])
            loops = loops if isinstance(loops, tuple) else (loops,)
            if len(kinds) != len(loops) or not set(kinds) <= set(REMAP.values()):
                raise fail(call, "T.axis.remap takes one letter, S or R, for each loop")
            for letter, loop in zip(kinds, loops, strict=True):
                if not isinstance(loop, Expr | Narrow) or held(loop) not in scope.ranges:
                    raise fail(call, "T.axis.remap takes loop variables; use T.axis.spatial or T.axis.reduce")
                found.append((_AXES[letter], *scope.ranges[held(loop)], loop))
        elif spelling in _AXES:
            given = arguments(call, "dom binding", "dtype")
            domain = given["dom"]
            pair = getattr(domain, "args" if api(domain) == "Range" else "elts", None)
            ends = [ast.Constant(0), domain] if pair is None else pair
            if len(ends) != 2:
                raise fail(domain, "expected an extent, or (start, stop)")
            low, high, value = map(scope.integer, (*ends, given["binding"]))
            found.append((_AXES[spelling], low, high, value))
        else:
            raise fail(call, f"the kinds of axis are {', '.join(ir.AXIS_KINDS)}")
        values = []
        for name, (kind, low, high, value) in zip(variable_names(target, len(found)), found, strict=True):
            start, stop, at = (block.outside(convert(part, INDEX), target) for part in (low, high, value))
            axis = ir.Axis(scope.variable(name), kind, minus(stop, start), minus(at, start))
            values.append(widened(plus(axis.var, start), is_narrow(value if spelling == "remap" else high)))
            block.axes.append(axis)
            if self.reads_data(at):
                self.data.add(axis.var)
        name_variables(target, values, scope)
