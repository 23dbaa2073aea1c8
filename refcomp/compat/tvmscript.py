"""TVMScript in Python source: `from refcomp.script import ir as I, tir as T`.

A decorated function is read, never called. It may use numbers, strings, tuples and sizes from the code around it.
"""

from __future__ import annotations

import ast
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType, FunctionType, SimpleNamespace
from typing import TypeVar

import numpy as np

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Var
from refcomp.spec.ir import Func
from refcomp.spec.scalar import Scalar
from refcomp.spec.text import as_program, printer
from refcomp.spec.text.module import read_module
from refcomp.spec.text.source import dotted, quoting, split, syntax
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments


def _spell(value: object) -> str | None:
    """A Python value as TVMScript, if it has a spelling."""
    match value := value.expr if isinstance(value, Scalar) else value:
        case np.generic():
            return _spell(value.item())
        case np.dtype() | DType():
            return repr(str(value))
        case float() if math.isinf(value):
            return "1e999" if value > 0 else "-1e999"
        case float() if math.isnan(value):
            return "1e999 - 1e999"
        case bool() | float() | str() | _Spelled() | None:
            return repr(value)
        case int():
            return hex(value)  # Python limits the digits of a decimal
        case TypeVar():
            return "T.int64()"
        case Var() if value.is_size:
            return printer.size_line(value).partition(" = ")[2]
        case tuple() | list() if len(value) <= 256 and None not in (items := [_spell(item) for item in value]):
            return f"({''.join(f'{item}, ' for item in items)})"
    return None


class _Spelled:
    """What `T.anything` is to Python, which evaluates a signature: only a record of how it was written."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_"):
            raise AttributeError(name)
        return prim_func if name == "prim_func" else _Spelled(f"{self}.{name}")

    def __call__(self, *args: object, **keywords: object) -> _Spelled:
        parts = [*map(_spell, args), *(f"{key}={_spell(value)}" for key, value in keywords.items())]
        return _Spelled(f"{self}({', '.join(map(str, parts))})")

    def _unread(self, _: object) -> _Spelled:
        return _Spelled("...")

    __getitem__ = __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = _unread
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rmod__ = _unread
    __iter__ = None


def surroundings(function: FunctionType, frame: FrameType) -> dict[str, object]:
    """The names that a definition can see. Those that only its signature uses are in no closure, only in the frame."""
    names = dict(function.__globals__)
    if "__qualname__" in frame.f_locals and frame.f_back:  # the frame is a class's body
        names |= frame.f_back.f_locals
    names |= frame.f_locals
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            names[name] = cell.cell_contents
    return {name: value for name, value in names.items() if name not in code.co_varnames + code.co_cellvars}


class _Capture(ast.NodeTransformer):
    """Turns each outside name, dotted or not, into one that an assignment in `captured` defines."""

    def __init__(self, names: Mapping[str, object]) -> None:
        self.names = names
        self.captured: dict[str, ast.stmt] = {}

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        first, *rest = dotted(node).split(".")
        value = self.names.get(first, self)
        for attribute in rest:
            value = self if isinstance(value, _Spelled) else getattr(value, attribute, self)
        if value is tir:
            return ast.copy_location(ast.Name("T"), node)
        if (text := _spell(value)) is None:
            return self.generic_visit(node)
        name = ast.copy_location(ast.Name(dotted(node)), node)
        self.captured[name.id] = assignment = ast.Assign([name], syntax([text]).body[0].value)  # type: ignore[attr-defined]
        for part in ast.walk(assignment):
            ast.copy_location(part, node)
        return name

    visit_Attribute = visit_Name


def source_of(function: FunctionType) -> list[str]:
    """The lines of a definition, at their places in its file."""
    try:
        source, start = inspect.getsourcelines(function.__code__)
    except (OSError, TypeError, AttributeError):
        raise InvalidProgram("TVMScript needs a def whose source is in a file or a cell; use refcomp.parse") from None
    return [""] * (start - 1) + split("".join(source))


@default_floats()
def _read(function: FunctionType, frame: FrameType) -> Func:
    with quoting(lines := source_of(function), function.__code__.co_filename):
        capture = _Capture(surroundings(function, frame))
        definitions = capture.visit(syntax(lines)).body
        (func,) = read_module([*capture.captured.values(), *definitions]).values()
    return func


def prim_func(function: FunctionType | None = None, **options: object) -> Func | Callable[[FunctionType], Func]:
    """The func that a `def` describes. Options, such as TVM's `private=True`, are read from the source too."""
    if function is None:
        return lambda function: _read(function, sys._getframe(1))
    return _read(function, sys._getframe(1))


@check_arguments
def ir_module(members: type | None = None, **options: object) -> object:
    """The programs of a class, as `refcomp.parse` would return them."""
    if members is None:
        return ir_module
    funcs = {name: x for name, x in vars(members).items() if isinstance(x, Func)}
    # `R.function` leaves a reader in a class, since a graph may call funcs that are defined after it.
    graphs = {name: x(members.__name__, funcs) for name, x in vars(members).items() if isinstance(x, partial)}
    if not funcs and not graphs:
        raise InvalidProgram(f"the class {members.__name__} has no function under @T.prim_func")
    return as_program(funcs | graphs)


tir = _Spelled("T")
ir = SimpleNamespace(ir_module=ir_module, module_attrs=tir.module_attrs)
