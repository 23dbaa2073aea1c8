"""Relax's script: `@R.function` in Python source. The function is read and never run.

This is TVM's language, with nested calls, Python's names and Relax's operators. `spec.graph_text` reads the one that
refcomp prints, which has the same decorator but one call of `refcomp.ops` a line.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType

from refcomp import frontend
from refcomp.compat import tvmscript
from refcomp.compat.tvm.graphs import function, tensor_type, var
from refcomp.compat.tvm.names import SEE_GUIDE, export, export_all
from refcomp.compat.tvm.operators import RELAX, const
from refcomp.ops import te
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.spec.text.source import ParseError, dotted, fail, quoting, syntax
from refcomp.spec.text.spelling import python_operators
from refcomp.support.errors import InvalidProgram

_CALLS: dict[str, Callable[..., object]] = {f"R.{name}": found for name, found in RELAX.items()}
_CALLS |= {"R.Tensor": tensor_type, "R.const": const, "R.shape": tuple, "R.call_dps_packed": RELAX["call_tir"]}
_CALLS |= dict.fromkeys(("T.int64", "T.int32", "T.float32", "R.prim_value"), lambda number: number)
_SIGNS = python_operators("add", "sub", "mul", "div", "floordiv", "neg")


def _value(node: ast.expr, names: Mapping[str, object], module: str) -> object:
    read = partial(_value, names=names, module=module)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Attribute(ast.Name(owner), name) if isinstance(names.get(name), Func):
            if owner not in ("cls", module):
                raise fail(node, f"only a func of this module can be called, not one of {owner}; {SEE_GUIDE}")
            return names[name]
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(read, items))
        case ast.Subscript(whole, index):
            if not (isinstance(parts := read(whole), Sequence) and isinstance(at := read(index), int)):
                raise fail(node, "only a tuple can be indexed, and only by a number")
            return parts[at]
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)](read(left), read(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)](read(operand))
        case ast.Call(args=args, keywords=words) if (name := dotted(node)) in _CALLS:
            values = list(map(read, args))
            if name.startswith("R.call_") and isinstance(values[0], str):  # a callee may be given by its name
                values[0] = names.get(values[0], values[0])
            return _CALLS[name](*values, **{str(word.arg): read(word.value) for word in words})
    raise fail(node, f"refcomp does not have `{dotted(node) or ast.unparse(node)}`; {SEE_GUIDE}")


def _graph(definition: ast.FunctionDef, names: dict[str, object], module: str) -> Graph:
    read, pending, inputs = partial(_value, names=names, module=module), list(definition.body), []
    node: ast.AST = definition  # what an error points to
    try:
        for node in definition.args.args:
            inputs.append(var(node.arg, node.annotation and read(node.annotation)))
        names |= {x.name: x for x in inputs}
        while pending:
            match node := pending.pop(0):
                case ast.With([item], body) if dotted(item.context_expr) == "R.dataflow":
                    pending[:0] = body
                case ast.Expr(hint) if isinstance(hint, ast.Constant) or dotted(hint) in ("R.output", "R.func_attr"):
                    pass
                case ast.Assign([ast.Name(name)], ast.Call(args=[]) as size) if dotted(size) == "T.int64":
                    names[name] = te.var(name)
                case ast.Assign([ast.Name("cls")], ast.Name(owner)) if owner == module:
                    pass
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    names[name] = read(value)
                case ast.Return(ast.expr() as value):
                    return function(inputs, read(value), definition.name)
                case _:
                    break
    except ParseError:
        raise
    except (InvalidProgram, LookupError, TypeError, ValueError) as error:
        raise fail(node, str(error)) from None
    raise fail(node, f"a Relax function may only assign names and then return; {SEE_GUIDE}")


def _read(python: FunctionType, names: Mapping[str, object], module: str, funcs: Mapping[str, Func]) -> Graph:
    with quoting(lines := tvmscript.source_of(python), python.__code__.co_filename):
        if not isinstance(definition := syntax(lines).body[0], ast.FunctionDef):
            raise fail(definition, "R.function takes a def")
        return _graph(definition, {**names, **funcs}, module)


@export("script.relax.function")
def relax_function(python: FunctionType | None = None, **options: object) -> Graph | Callable[..., object]:
    """The graph that a `def` describes. In a class it waits for `ir_module`, as it may call funcs defined later."""
    if python is None:
        return relax_function
    frame = sys._getframe(1)
    read = partial(_read, python, tvmscript.surroundings(python, frame))
    return read if "__qualname__" in frame.f_locals else read("", {})


export("script.ir_module script.ir.ir_module")(tvmscript.ir_module)
export_all("script", tir=tvmscript.tir, tirx=tvmscript.tir, from_source=frontend.parse)
export_all("script.relax", Tensor=tensor_type, Tuple=lambda *types: None)
