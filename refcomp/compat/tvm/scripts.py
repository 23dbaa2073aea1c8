"""Relax's script: `@R.function` in Python source or in a text. The function is read and never run."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import TypeVar

from refcomp import ops
from refcomp.compat import tvmscript
from refcomp.compat.tvm import expressions
from refcomp.compat.tvm.calls import call_function, flattened, nested
from refcomp.compat.tvm.graphs import Shapeless, declare, function, match_cast, prim_type, shape_type, tensor_type
from refcomp.compat.tvm.modules import IRModule, Mod
from refcomp.compat.tvm.names import SEE_GUIDE, export, export_all, namespace
from refcomp.compat.tvm.operators import RELAX, const
from refcomp.spec import graph_text
from refcomp.spec.expr import Expr, Var, substitute, variables
from refcomp.spec.graph import Graph, leaves, mapped
from refcomp.spec.ir import Func
from refcomp.spec.limits import bounded
from refcomp.spec.scalar import Scalar, as_dim, as_expr, as_shape
from refcomp.spec.tensor import Tensor
from refcomp.spec.text.module import read_module
from refcomp.spec.text.source import api, arguments, dotted, fail, items, quoting, split, syntax
from refcomp.spec.text.spelling import python_operators
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.locks import compiling


def _emit_te(func: Callable[..., object], *args: object, **named: object) -> object:
    """A text can name any of refcomp's functions, so of those it may call only TOPI's."""
    topis = [*vars(namespace("topi")).values(), *vars(namespace("topi.nn")).values()]
    if not isinstance(func, FunctionType) or (func.__module__.startswith("refcomp.") and func not in topis):
        raise InvalidProgram("emit_te takes a function of topi, or a te function of your own")
    return expressions.emit_te(func, *args, **named)


_NAMES: dict[str, Callable[..., object]] = {**RELAX, "const": const, "shape": shape_type, "Tensor": tensor_type}
_NAMES.update(emit_te=_emit_te, Shape=shape_type, Prim=prim_type, prim_value=lambda value: value)
_NAMES |= {
    "tuple": lambda *fields: fields,
    "Tuple": lambda *fields: tuple(fields[0]) if fields and type(fields[0]) is list else fields,
}
_MODULES = {"R": namespace("script.relax"), "relax": namespace("relax"), "topi": namespace("topi")}
_SIGNS = python_operators("add", "sub", "mul", "div", "floordiv", "floormod", "neg", "lt", "le", "gt", "ge", "eq", "ne")


class _Members:
    """The programs of a module. A function is read when it is first wanted, as it may be called before its `def`."""

    def __init__(self, name: str, members: Mapping[str, Func | Callable[[_Members], Graph]]) -> None:
        self.name, self.members, self._read = name, members, dict[str, Graph | None]()

    def __getitem__(self, name: str) -> Func | Graph:
        if name not in self.members:
            raise InvalidProgram(f"the module has no {name!r}; it has {', '.join(self.members)}")
        if isinstance(member := self.members[name], Func):
            return member.but(name=name)
        if name not in self._read:
            self._read[name] = None
            self._read[name] = member(self)
        if (graph := self._read[name]) is None:
            raise InvalidProgram(f"{name} calls itself, but a function cannot be recursive; {SEE_GUIDE}")
        return graph


class _Relax(graph_text.Reader):
    """The reader of graphs with TVM's operators, nested calls, tuples, `if`, and the `outer` names around a `def`."""

    def __init__(self, outer: Mapping[str, object], module: _Members) -> None:
        super().__init__()
        self.outer, self.module = {**_MODULES, **outer, module.name: module}, module
        self.asserted: list[tuple[Tensor, str]] = []
        self.matched: dict[Var, Expr] = {}
        """The sizes that `match_cast` has named, as formulas of those that the parameters give."""

    def size(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign([target], value) if all(map(_is_size, items(value))):
                for name in map(dotted, items(target)):
                    self.names[name] = expressions.var(name, "int64")
                return True
        return False

    def declared(self, name: str, annotation: ast.expr | None, place: ast.AST) -> object:
        for part in ast.walk(annotation or ast.Pass()):  # a name in a quoted extent is a size in the body too
            text = part.value if isinstance(part, ast.Constant) else None
            if isinstance(text, str) and text.isidentifier() and text not in self.outer:
                self.outer[text] = expressions.var(text, "int64")
        kind = annotation and self.value(annotation)
        if isinstance(kind, Shapeless) and kind.ndim < 0:  # a `match_cast` that every call reaches may say
            kind = replace(kind, ndim=next(_matched_ranks(self.definition.body, name), -1))
        return declare(name, kind)

    def value(self, node: ast.expr) -> object:
        return mapped(self._value(node), Scalar, self._resolved)

    def _resolved(self, size: Scalar) -> Scalar:
        return (
            expressions.Typed(substitute(size.expr, self.matched)) if variables(size.expr) & {*self.matched} else size
        )

    def _value(self, node: ast.expr) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name not in self.names and name in self.outer:
                found = self.outer[name]
                return mapped(found, TypeVar, lambda size: expressions.var(size.__name__, "int64"))
            case ast.Name(name) if name not in self.names and name in self.module.members:
                return self.module[name]
            case ast.Name(name) if name not in self.names:
                raise fail(node, f"`{name}` is not defined")
            case ast.Attribute(owner, name):
                return self._attribute(node, owner, name)
            case ast.Subscript(whole, index):
                if not (
                    isinstance(parts := self.value(whole), tuple | list) and isinstance(at := self.value(index), int)
                ):
                    raise fail(node, "only a tuple can be indexed, and only by a number")
                return parts[at]
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _SIGNS:
                operands = self.value(left), self.value(right)
                if not all(isinstance(x, Tensor | Scalar | int | float) for x in operands):
                    raise fail(node, "arithmetic takes tensors, sizes and numbers")
                if isinstance(sign, ast.Eq | ast.NotEq) and leaves(operands, Tensor):
                    raise fail(node, "tensors are compared by R.equal and R.not_equal")
                return _SIGNS[type(sign)](*operands)
            case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
                return _SIGNS[type(sign)](self.value(operand))
            case ast.Call():
                return self._call(node)
            case ast.Name() | ast.Tuple() | ast.List():
                return super().value(node)
        raise fail(node, f"refcomp does not have `{ast.unparse(node)}`; {SEE_GUIDE}")

    def _attribute(self, node: ast.expr, owner: ast.expr, name: str) -> object:
        if isinstance(owner, ast.Name) and owner.id not in {*self.names, *self.outer}:
            raise fail(node, f"only a func of this module can be called, not one of {owner.id}; {SEE_GUIDE}")
        if isinstance(found := self.value(owner), _Members):
            return found[name]
        hidden = name.startswith("_") or (
            isinstance(found, Tensor) and name not in ("shape", "dtype", "ndim", "ty", "struct_info")
        )
        if hidden or isinstance(found, Func | Graph | Scalar) or not hasattr(found, name):
            raise fail(node, f"refcomp does not have `{ast.unparse(node)}`; {SEE_GUIDE}")
        return getattr(found, name)

    def _call(self, node: ast.Call) -> object:
        args, named = list(map(self.value, node.args)), {str(x.arg): self.value(x.value) for x in node.keywords}
        if name := api(node):
            return _scalar(name, args, node)
        if dotted(node) == "R.match_cast" and len(given := [*args, *named.values()]) == 2:
            return match_cast(given[0], given[1], self.matched, self._known())
        match node.func:
            case ast.Attribute(owner, "astype") if isinstance(x := self.value(owner), Tensor):
                return RELAX["astype"](x, *args, **named)
        if isinstance(callee := self.value(node.func), Graph) and not named:
            return call_function(callee, *args)
        if not callable(callee) or callee not in _NAMES.values():  # nothing else is ever run
            raise fail(node, f"refcomp does not have `{ast.unparse(node.func)}`; {SEE_GUIDE}")
        if args and isinstance(args[0], str) and args[0] in self.module.members:  # a callee may be given by its name
            args[0] = self.module[args[0]]
        # TVM prints a dtype that is not stated as "void".
        found = callee(*args, **{key: None if isinstance(x, str) and x == "void" else x for key, x in named.items()})
        if callee is tensor_type and isinstance(found, Tensor):  # a quoted size may have been matched
            return tensor_type(as_shape(substitute(found.buffer.shape, self.matched)), found.dtype)
        return found

    def _known(self) -> set[Var]:
        """The sizes that have values: those of the parameters, and any that the data has decided."""
        values = [x for name, x in self.names.items() if not isinstance(x, Scalar)]
        tensors = [x for x in leaves(values, Tensor) if x in self.named or x.origins or x.stage]
        sizes = [x.expr for x in leaves([self.names[x.arg] for x in self.definition.args.args], Scalar)]
        return {*variables([*sizes, *(n for x in tensors for n in x.buffer.shape)])}

    def statement(self, node: ast.stmt) -> None:
        match node:
            case _ if self.size(node):
                pass
            case ast.With([item], body) if dotted(item.context_expr) == "R.dataflow":
                self.suite(body)
            case ast.Expr(hint) if isinstance(hint, ast.Constant) or dotted(hint) in ("R.output", "R.func_attr"):
                pass
            case ast.Expr(cast) if dotted(cast) == "R.match_cast":
                self.value(cast)
            case ast.Expr(ast.Call() as check) | ast.Assign(_, ast.Call() as check) if dotted(check) == "R.assert_op":
                given = arguments(check, "condition", "format_args format")
                message = str(self.value(given["format"])) if "format" in given else "an assertion failed"
                self.asserted.append((expressions.scalar_tensor(self.value(given["condition"]), "bool"), message))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.If(condition, then, otherwise):
                self._branch(node, self.value(condition), then, otherwise)
            case _:
                raise fail(node, f"a Relax function may only assign names, branch, and then return; {SEE_GUIDE}")

    def _assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, tuple) and len(value) == len(target.elts):
            for pair in zip(target.elts, value, strict=True):
                self._assign(*pair)
        else:
            raise fail(target, f"cannot assign {value!r:.80} to this")

    def _branch(self, node: ast.If, condition: object, *sides: list[ast.stmt]) -> None:
        """As in TVM, an `if` gives one value: that of the name which both sides assign last."""
        name, results = _last_name(node), list[dict[str, object]]()

        def read(body: list[ast.stmt]) -> list[object]:
            inner = copy(self)
            inner.names, inner.matched, inner.asserted = dict(self.names), dict(self.matched), []
            inner.suite(body)
            results.append(flattened(inner._checked(inner.names[name])))
            return [*results[-1].values()]

        flag = expressions.scalar_tensor(condition, "bool").astype("bool")
        values = ops.cond(flag, *(partial(read, side) for side in sides))
        if list(results[0]) != list(results[1]):
            raise fail(node, "the two sides give tuples of different forms")
        self.names[name] = expressions.for_tvm(lambda: nested(list(results[0]), values))()

    def _checked(self, value: object) -> object:
        """A result that depends on the assertions, since a graph keeps only what its results need."""
        if self.asserted and not leaves([value], Tensor):
            raise InvalidProgram("a function or a branch that asserts must give a tensor")
        for condition, message in self.asserted:
            value = mapped(
                value, Tensor, partial(expressions.for_tvm(ops.checked), condition=condition, message=message)
            )
        return value

    def graph(self, definition: ast.FunctionDef, inputs: list[object], returned: object) -> Graph:
        if returned is None:
            raise InvalidProgram(f"a Relax function may only assign names, branch, and then return; {SEE_GUIDE}")
        return function(inputs, self._checked(returned), definition.name)

    def read(self, definition: ast.FunctionDef) -> Graph:
        self.definition = definition
        return super().read(definition)


def _is_size(node: ast.expr) -> bool:
    return dotted(node) in ("TypeVar", "typing.TypeVar") or (api(node) == "int64" and not getattr(node, "args", ()))


def _matched_ranks(body: list[ast.stmt], name: str) -> Iterator[int]:
    for node in body:
        match getattr(node, "value", node):
            case ast.With(_, inner):
                yield from _matched_ranks(inner, name)
            case ast.Call(args=[ast.Name(x), ast.Call(args=[ast.Tuple(shape) | ast.List(shape), *_])]) as cast:
                yield from [len(shape)] * (x == name and dotted(cast) == "R.match_cast")


def _last_name(node: ast.stmt) -> str:
    match node:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
        case ast.If(_, [*_, then], [*_, otherwise]) if (name := _last_name(then)) == _last_name(otherwise):
            return name
    raise fail(node, "an `if` needs an `else`, and both sides must end by assigning the same name")


def _scalar(name: str, args: list[object], node: ast.Call) -> object:
    """One of TIR's functions on sizes and numbers."""
    if name.startswith(("int", "uint", "float", "bool")) and len(args) == 1 and isinstance(args[0], int | float):
        return expressions.const(args[0], name) if name not in ("int64", "bool") else args[0]
    if name not in ("min", "max", "floordiv", "floormod", "ceildiv", "Cast", "if_then_else", "Select") or node.keywords:
        raise fail(node, f"refcomp does not have `{dotted(node)}` in Relax; {SEE_GUIDE}")
    found = getattr(namespace("tir"), name)(*args)
    return found if found.dtype.is_float or variables(found.expr) else as_dim(as_expr(found))


def _read(python: FunctionType, outer: Mapping[str, object], module: _Members) -> Graph:
    with quoting(lines := tvmscript.source_of(python), python.__code__.co_filename):
        if not isinstance(definition := syntax(lines).body[0], ast.FunctionDef):
            raise fail(definition, "R.function takes a def")
        return _Relax(outer, module).read(definition)


def _in_class(
    body: Mapping[str, object], own: Callable[[_Members], Graph], name: str, funcs: Mapping[str, Func]
) -> Func | Graph:
    """What `ir_module` asks of a function, once the class has all its members."""
    graphs = {key: x.args[1] for key, x in body.items() if isinstance(x, partial) and x.func is _in_class}
    return _Members(name, {**funcs, **graphs})[next(key for key, read in graphs.items() if read is own)]


@export("script.relax.function")
def relax_function(python: FunctionType | None = None, **options: object) -> Graph | Callable[..., object]:
    """The graph that a `def` describes. In a class it waits for `ir_module`, as it may call members defined later."""
    if python is None:
        return relax_function
    frame = sys._getframe(1)
    outer = tvmscript.surroundings(python, frame)
    if "__qualname__" not in frame.f_locals:
        return _read(python, outer, _Members("", {}))
    outer = {name: x for name, x in outer.items() if not (name in frame.f_locals and callable(x))}
    return partial(_in_class, frame.f_locals, partial(_read, python, outer))


def _is_printed(definition: ast.FunctionDef) -> bool:
    """Whether refcomp printed a function, which then starts by naming its inputs and outputs."""
    match definition.body[0]:
        case ast.Expr(ast.Call(args=[ast.Dict([ast.Constant("inputs"), *_])]) as notes):
            return dotted(notes) == "R.func_attr"
    return False


@export("script.from_source")
@compiling()
@bounded()
@default_floats()
def from_source(program: str, extra_vars: Mapping[str, object] | None = None, **options: object) -> Mod:
    """The programs in a text as TVM or refcomp prints them."""
    if not isinstance(program, str):
        raise InvalidProgram(f"from_source takes text, not {type(program).__name__}")
    with quoting(lines := split(program)):
        nodes = syntax(lines).body
        found = read_module(nodes, lambda node: partial(_from_text, node, nodes, extra_vars or {}))
        module = _Members(next((node.name for node in nodes if isinstance(node, ast.ClassDef)), ""), found)
        programs = IRModule({name: module[name] for name in found})
    return programs if len(programs) > 1 else programs["main"]


def _from_text(
    definition: ast.FunctionDef, nodes: list[ast.stmt], outer: Mapping[str, object], module: _Members
) -> Graph:
    if _is_printed(definition):
        return graph_text.read(definition)
    reader = _Relax(outer, module)
    reader.suite([node for node in nodes if isinstance(node, ast.Assign)])
    return reader.read(definition)


export("script.ir_module script.ir.ir_module")(tvmscript.ir_module)
export_all("script", tir=tvmscript.tir, tirx=tvmscript.tir)
export_all("script.ir", module_attrs=lambda attrs: None)
export_all("script.relax", **_NAMES)
