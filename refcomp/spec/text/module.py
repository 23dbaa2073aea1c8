"""Reads TVMScript's modules and the signatures of their funcs."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from refcomp.spec import ir
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Expr, Var, cast, op, sizes_in, variables
from refcomp.spec.identifiers import identifier
from refcomp.spec.limits import bounded
from refcomp.spec.names import unique_names
from refcomp.spec.text import declarations as declare
from refcomp.spec.text.calls import Inliner
from refcomp.spec.text.expressions import Evaluator
from refcomp.spec.text.scope import Callee, Helper, Meaning, Scope, named
from refcomp.spec.text.source import ParseError, api, argument, arguments, dotted, fail, limited, placing
from refcomp.spec.text.statements import Header, Reader, one_at_a_time
from refcomp.spec.text.values import Narrow, held
from refcomp.spec.validity import RuleViolation, validate
from refcomp.support.errors import InvalidProgram

G = TypeVar("G")
GraphReader = Callable[[ast.FunctionDef], G]
"""`graph_text.read`, which a caller passes in: a graph's text holds funcs, so that module is built on this one."""


_ARITHMETIC = ast.Name | ast.Constant | ast.BinOp | ast.Tuple | ast.List | ast.operator | ast.expr_context


class Members:
    """The funcs of a module. Each is read when it is first wanted, since it may be called before it is defined."""

    def __init__(self, readers: Mapping[str, Callable[[], ir.Func]]) -> None:
        self._readers, self._read = readers, dict[str, ir.Func | None]()

    def func(self, name: str) -> ir.Func:
        """One of them."""
        if name not in self._read:
            self._read[name] = None
            self._read[name] = self._readers[name]()
        if (func := self._read[name]) is None:
            raise InvalidProgram(f"`{name}` calls itself, but a func cannot be recursive; write a loop")
        return func

    def callee(self, name: str) -> Callee:
        """One of them, to call."""
        return Callee(partial(self.func, name))


def read_constant(name: str, value: ast.expr, scope: Scope) -> None:
    """`name = value`, outside any func."""
    if not _declare_size(name, value, scope):
        scope.scalars[name] = scope.anything(value)


def read_module(nodes: list[ast.stmt], read_graph: GraphReader[G] | None = None) -> dict[str, ir.Func | G]:
    """The programs among some top-level statements, by name."""
    scope, readers = Evaluator(), dict[str, Callable[[], ir.Func]]()
    funcs, members, programs = Members(readers), dict[str, Meaning](), dict[str, Callable[[], ir.Func | G]]()
    scope.scalars.update({node.name: members for node in nodes if isinstance(node, ast.ClassDef)})
    listed = [member for node in nodes for member in (node.body if isinstance(node, ast.ClassDef) else [node])]
    for node in (single for whole in listed for single in one_at_a_time(whole)):
        match node:
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(call) if dotted(call) in ("I.module_attrs", "I.module_global_infos"):
                pass
            case ast.Assign([ast.Name(name)], value):
                read_constant(name, value, scope)
            case ast.FunctionDef(name) if identifier(name) in programs:
                raise fail(node, f"`{name}` is defined twice")
            case ast.FunctionDef(name) if read_graph and "R.function" in map(dotted, node.decorator_list):
                programs[identifier(name)] = partial(read_graph, node)
            case ast.FunctionDef(name) if all(api(mark) in ("inline", "macro") for mark in node.decorator_list):
                scope.scalars[name] = members[name] = Callee(partial(Helper, node, scope))
            case ast.FunctionDef(name):
                readers[name] = partial(read_func, node, scope.nested(), members)
                programs[identifier(name)], members[name] = partial(funcs.func, name), funcs.callee(name)
            case _:
                raise fail(node, "expected a function under @T.prim_func, or a class under @I.ir_module")
    if not programs:
        raise ParseError("there is no function under @T.prim_func in this text")
    return {name: read() for name, read in programs.items()}


def _size(name: str, scope: Scope, narrow: bool, bound: int = DEFAULT_BOUND, least: int = 0) -> Var:
    size = scope.variable(name).but(bound=bound, least=least)
    scope.scalars[name] = Narrow(size) if narrow else size
    return size


def _declare_size(name: str, call: ast.expr, scope: Scope) -> bool:
    """Declare a size parameter, if `call` is `T.int32()`, `T.int64(bound=..., least=...)` or `T.var("int32")`."""
    if dotted(call) in ("TypeVar", "typing.TypeVar"):
        _size(name, scope, narrow=False)
        return True
    if api(call) == "Var":
        given = arguments(call, "name", "ty", "dtype")
        call = ast.copy_location(
            ast.Call(ast.Name("T.var"), [*given.values()][1:] or [ast.Constant("int32")], []), call
        )
    declares = api(call) == "var" or (api(call) in ("int32", "int64") and not getattr(call, "args", ()))
    if not declares or not isinstance(call, ast.Call):
        return False
    given = arguments(call, "", "dtype", "bound least is_size_var")
    dtype = scope.dtype(given.get("dtype", call.func))
    if not dtype.is_int:
        raise fail(call, "a size is an integer")
    _size(name, scope, dtype is not INDEX, scope.option(given, "bound", DEFAULT_BOUND), scope.option(given, "least", 0))
    return True


class _Signature:
    """The parameters of a func, and the statements of its body that only complete them."""

    def __init__(self, definition: ast.FunctionDef, scope: Scope, reader: Reader) -> None:
        self.scope, self.reader = scope, reader
        self.types: dict[str, ast.expr] = {}
        for arg in definition.args.args:
            if arg.annotation is None or arg.arg in self.types:
                raise fail(arg, f'`{arg.arg}` needs a name of its own and a type, such as T.Buffer((4,), "float32")')
            self.types[arg.arg] = arg.annotation
        self.matches: dict[str, tuple[str, dict[str, ast.expr]]] = {}
        self.checks: list[ir.Stmt] = []
        listed = definition.args
        if listed.vararg or listed.kwarg or listed.kwonlyargs or listed.posonlyargs or listed.defaults:
            raise fail(definition, "a func has only plain parameters, without defaults")
        self.rest = [node for whole in definition.body for node in one_at_a_time(whole) if not self._takes(node)]
        for name, annotation in self.types.items():
            if api(annotation.value if isinstance(annotation, ast.Subscript) else annotation) in declare.BUFFER_TYPES:
                self.matches[name] = name, declare.buffer_arguments(annotation)
        self.addresses: set[str] = set()
        """The parameters that are pointers. The first buffer that is declared over one gives it a shape."""
        shapes = [shape for node in _allocations(definition) for shape in self._shape_of(node)]
        keys = "shape", "strides", "elem_offset"
        shapes = [given[key] for _, given in self.matches.values() for key in keys if key in given] + shapes
        formulas = self._formulas(shapes)
        self._declare_sizes([*shapes, *formulas.values()])
        for name, formula in formulas.items():
            found = scope.anything(formula)
            scope.define(name, found if api(formula) == "meta_var" else named(found))

    def _shape_of(self, node: ast.Assign) -> list[ast.expr]:
        """The shape of a scratch buffer. That of the first buffer over a pointer goes among the matches."""
        given = declare.buffer_arguments(node.value)
        handle = dotted(given.pop("data", node))
        if api(self.types.get(handle, node)) == "handle" and handle not in self.matches:
            self.matches[handle] = dotted(node.targets[0]), given
            self.addresses.add(handle)
        return [] if handle else [given["shape"]]

    def _formulas(self, shapes: list[ast.expr]) -> dict[str, ast.expr]:
        """Take from the body the definitions, such as `half = n // 2`, that the shapes need."""
        known, found = {*self.scope.scalars, *self.types.keys() - self.matches.keys()}, dict[str, ast.Assign]()
        for node in self.rest:
            match node:
                case ast.Assign([ast.Name(name)], value) if name not in known:
                    value = argument(value, "value") if api(value) == "meta_var" else value
                    plain = all(isinstance(part, _ARITHMETIC) for part in ast.walk(value))
                    if plain and _names(value) <= known and len(self.reader.frame.assigned[name]) == 1:
                        known.add(name)
                        found[name] = node
        needed = {name for shape in shapes for name in _names(shape)}
        for name in reversed(found):
            needed |= _names(found[name].value) if name in needed else set()
        taken = {node: name for name, node in found.items() if name in needed}
        self.rest = [node for node in self.rest if node not in taken]
        return {name: node.value for node, name in taken.items()}

    def _takes(self, node: ast.stmt) -> bool:
        """Read a statement now if a shape may need it: a parameter's match, a named constant, or a size."""
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(args=[ast.Name(handle), *_]) as call) if (
                api(call) == "match_buffer" and api(self.types.get(handle, call)) == "handle"
            ):
                if handle in self.matches:
                    raise fail(node, f"`{handle}` is matched twice")
                self.matches[handle] = name, declare.buffer_arguments(call, "source")
                return True
            case ast.Assign([ast.Name(name)], ast.Constant(int() | str() as value)) if (
                len(self.reader.frame.assigned[name]) == 1 and name not in self.types and name not in self.scope.scalars
            ):
                self.scope.scalars[name] = named(value)
                return True
            case ast.Assign([ast.Name(name)], call):
                return _declare_size(name, call, self.scope)
        return False

    def _declare_sizes(self, shapes: list[ast.expr]) -> None:
        """A name that a shape quotes is a size, and so is an integer parameter that a shape uses."""
        self.sizes: dict[str, Var] = {}
        for part in (part for shape in shapes for part in ast.walk(shape)):
            text = part.value if isinstance(part, ast.Constant) and isinstance(part.value, str) else None
            quoted = declare.quoted_extent(part, text) if text else None
            for name in [dotted(node) for node in (ast.walk(quoted) if quoted else [part]) if type(node) is ast.Name]:
                if name in self.types and name not in self.matches and name not in self.sizes:
                    narrow = self.scope.dtype(self.types[name]) is not INDEX
                    self.sizes[name] = _size(name, self.scope, narrow)
                elif quoted and name not in self.scope.scalars and name != "T":
                    _size(name, self.scope, narrow=True)

    def parameter(self, name: str) -> Buffer:
        """A buffer. A scalar is passed as a 0-d buffer; one that is also a size must agree with the shapes."""
        scope, annotation = self.scope, self.types[name]
        if name in self.matches:
            local, given = self.matches[name]
            view = declare.read_buffer(local, given, scope)
            declare.check_compact(view, given, scope, bound=name not in self.addresses)
            view = replace(view, buffer=self.reader.declare(view.buffer, scope))
            scope.define(*((name, view.data) if name in self.addresses else (local, view)))
            return view.buffer
        if api(annotation) == "handle":
            raise fail(annotation, f"no T.match_buffer gives `{name}` a shape")
        buffer = self.reader.declare(Buffer(identifier(name), (), scope.dtype(annotation)), scope)
        if name not in self.sizes:
            scope.define(name, buffer[()])
        else:
            agrees: Expr = op("eq", cast(buffer[()], INDEX), self.sizes[name])
            self.checks.append(ir.Assert(agrees, f"{name} disagrees with the shapes of the arguments"))
        return buffer

    def bind_layouts(self, params: tuple[Buffer, ...]) -> None:
        """A size that neither a shape nor an argument decides is free to stand for a stride or an offset."""
        scope = self.scope
        declared = sizes_in(held(x) for x in scope.scalars.values() if isinstance(x, Var | Narrow))
        self.reader.free |= {*declared} - {*self.sizes.values()} - variables(n for x in params for n in x.shape)
        for local, given in self.matches.values():
            if local in scope.buffers:
                declare.bind_layout(scope.buffers[local], given, scope, self.reader.free)


def _names(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _allocations(definition: ast.FunctionDef) -> list[ast.Assign]:
    """The statements that declare a buffer, in the order of the text."""
    nodes = (x for node in ast.walk(definition) if isinstance(node, ast.Assign) for x in one_at_a_time(node))
    calls = (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
    found = [node for node in calls if api(node.value) in (*declare.ALLOCATIONS, *declare.BUFFER_TYPES)]
    return sorted(found, key=lambda node: node.lineno)


def _without_root(nodes: list[ast.stmt]) -> list[ast.stmt]:
    """A func's statements, with those of a last `with T.sblock("root")` in its place."""
    match nodes:
        case [*before, ast.With([ast.withitem(ast.Call(args=[ast.Constant("root")]) as call)], body)] if (
            api(call) == "block"
            and all(_is_declaration(node) for node in before)
            and not any(_is_block_header(node) for node in body)
        ):
            return [*before, *body]
    return nodes


def _is_declaration(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        return not isinstance(node.targets[0], ast.Subscript)
    return isinstance(node, ast.Expr) and (isinstance(node.value, ast.Constant) or api(node.value) == "func_attr")


def _is_block_header(node: ast.stmt) -> bool:
    call = node.items[0].context_expr if isinstance(node, ast.With) else getattr(node, "value", None)
    return call is not None and (api(call) in ("where", "init") or api(call).startswith("axis."))


def _is_lowered(definition: ast.FunctionDef, scope: Scope) -> bool:
    marks = definition.decorator_list
    if len(marks) != 1 or api(marks[0]) != "prim_func":
        raise fail(definition, f"`{definition.name}` must be under @T.prim_func, and no other decorator")
    return scope.option({word.arg: word.value for word in getattr(marks[0], "keywords", [])}, "lowered", False)


@bounded()
def read_func(
    definition: ast.FunctionDef, outer: Scope | None = None, members: Mapping[str, Meaning] | None = None
) -> ir.Func:
    """A valid func, with unique names for its loops and blocks. It may call the `members` of its module."""
    reader, root = Inliner(definition), Header(root=True)
    scope = replace((outer or Evaluator()).nested(), effects=reader)
    own = {arg.arg for arg in definition.args.args} | reader.frame.assigned.keys()
    scope.scalars.update({name: x for name, x in (members or {}).items() if name not in own})
    for name in own:  # it is free to use the name of a function or a module for something else
        if isinstance(scope.scalars.get(name), Callee | dict):
            del scope.scalars[name]
    with placing(definition):
        lowered = _is_lowered(definition, scope)
        with scope.without_effects(definition):
            signature = _Signature(definition, scope, reader)
            params = tuple(map(signature.parameter, signature.types))
        signature.bind_layouts(params)
        body = (*signature.checks, *reader.whole(_without_root(signature.rest), scope, root))
        if lowered and reader.atomics:
            raise InvalidProgram("a lowered func cannot have atomics, as its threads have no order")
    read = ir.Func(identifier(definition.name), params, body, tuple(root.scratch), lowered, root.annotations)
    if (result := reader.frame.result) is not None:
        read = read.but(params=(*params, result.buffer)).with_annotations({ir.RETURNS: result.buffer.name})
    func = unique_names(limited(definition, read))
    try:
        validate(func)
    except RuleViolation as error:
        # Renaming copied the statements but kept their order, which leads back to the text.
        pairs = zip(ir.statements(func), ir.statements(read), strict=True)
        culprit = next((id(before) for after, before in pairs if after is error.stmt), 0)
        raise fail(reader.origins.get(culprit, (None, definition))[1], error.reason) from None
    return func
