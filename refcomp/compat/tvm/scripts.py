"""TVMScript with Relax's functions. Like a func, such a function is read and never run."""

from __future__ import annotations

import ast
import operator
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import refcomp
from refcomp import Graph, InvalidProgram
from refcomp.compat import tvmscript as script
from refcomp.compat.tvm.expressions import operator as operator_of
from refcomp.compat.tvm.graphs import function, tensor_type, var
from refcomp.compat.tvm.names import PAGE, fill, offer
from refcomp.compat.tvm.operators import RELAX, const
from refcomp.ops import te
from refcomp.spec.ir import Func
from refcomp.spec.text import as_program
from refcomp.spec.text.source import Misread, dotted, fail, quoting, syntax

_CALLS: dict[str, Any] = {f"R.{name}": found for name, found in RELAX.items()}
_CALLS |= {
    "R.Tensor": tensor_type,
    "R.const": operator_of(const),
    "R.shape": tuple,
    "R.call_dps_packed": RELAX["call_tir"],
}
_CALLS |= dict.fromkeys(("T.int64", "T.int32", "T.float32", "R.prim_value"), lambda number: number)
_SIGNS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"}


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    read = partial(_value, names=names)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Attribute(ast.Name(module), name) if isinstance(names.get(name), Func):
            if module != "cls" and module != names.get("#module"):
                raise fail(node, f"only a func of this module can be called, not one of {module}; {PAGE}")
            return names[name]
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(read, items))
        case ast.Subscript(whole, index):
            return tuple(read(whole))[read(index)]
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return getattr(operator, _SIGNS[type(sign)])(read(left), read(right))
        case ast.UnaryOp(ast.USub(), operand):
            return -read(operand)
        case ast.Call(args=args, keywords=words) if (name := dotted(node)) in _CALLS:
            values = list(map(read, args))
            if name.startswith("R.call_") and isinstance(values[0], str):
                values[0] = names.get(values[0], values[0])
            return _CALLS[name](*values, **{str(word.arg): read(word.value) for word in words})
    raise fail(node, f"refcomp does not have `{dotted(node) or ast.unparse(node)}`; {PAGE}")


def _graph(definition: Any, names: dict[str, Any]) -> Graph:
    node, pending, inputs = definition, list(definition.body), []
    try:
        for node in definition.args.args:
            inputs.append(var(node.arg, node.annotation and _value(node.annotation, names)))
        names |= {x.name: x for x in inputs}
        while pending:
            match node := pending.pop(0):
                case ast.With([item], body) if dotted(item.context_expr) == "R.dataflow":
                    pending[:0] = body
                case ast.Expr(note) if isinstance(note, ast.Constant) or dotted(note) in ("R.output", "R.func_attr"):
                    pass
                case ast.Assign([ast.Name(name)], ast.Call(args=[]) as size) if dotted(size) == "T.int64":
                    names[name] = te.var(name)
                case ast.Assign([ast.Name("cls")], ast.Name(module)) if module == names.get("#module"):
                    pass
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    names[name] = _value(value, names)
                case ast.Return(ast.expr() as value):
                    return function(inputs, _value(value, names), definition.name)
                case _:
                    break
    except Misread:
        raise
    except (InvalidProgram, LookupError, TypeError, ValueError) as error:
        raise fail(node, str(error)) from None
    raise fail(node, f"a Relax function may only assign names and then return; {PAGE}")


def _read(python: Any, names: dict[str, Any], funcs: Mapping[str, Any]) -> Graph:
    with quoting(lines := script.source_of(python), python.__code__.co_filename):
        return _graph(syntax(lines).body[0], names | dict(funcs))


@offer("script.relax.function")
def relax_function(python: Any = None, **options: Any) -> Any:
    """The graph that a `def` describes. In a class it waits for `ir_module`, as it may call funcs defined later."""
    if python is None:
        return relax_function
    frame = sys._getframe(1)
    read = partial(_read, python, script.surroundings(python, frame))
    return read if "__qualname__" in frame.f_locals else read({})


@offer("script.ir_module script.ir.ir_module")
def ir_module(members: type | None = None, **options: Any) -> Any:
    """The funcs and graphs of a class."""
    if members is None:
        return ir_module
    funcs = {name: x for name, x in vars(members).items() if isinstance(x, Func)}
    return as_program(
        funcs
        | {
            name: x(funcs | {"#module": members.__name__})
            for name, x in vars(members).items()
            if isinstance(x, partial)
        }
    )


fill("script", tir=script.tir, tirx=script.tir, from_source=refcomp.parse)
fill("script.relax", Tensor=tensor_type, Tuple=lambda *types: None)
