"""TVMScript in Python source: `from refcomp.script import ir as I, tir as T`.

A decorated function is read, never called. It may use numbers, strings, tuples and sizes from the code around it,
and the functions that it calls are read in the same way.
"""

from __future__ import annotations

import ast
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from numbers import Integral
from types import FrameType, FunctionType, SimpleNamespace
from typing import TypeVar

import numpy as np

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import DEFAULT_BOUND, Const, Var
from refcomp.spec.ir import Func
from refcomp.spec.scalar import Scalar
from refcomp.spec.text import as_program, printer
from refcomp.spec.text.expressions import Evaluator
from refcomp.spec.text.module import Members, read_constant, read_func
from refcomp.spec.text.scope import Callee, Helper, Meaning, Scope
from refcomp.spec.text.source import dotted, fail, quoting, split, syntax
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments

_SIZES = count()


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
        case Const():
            return f"T.{value.dtype}({_spell(value.value)})"
        case dict() if len(value) <= 256 and all(type(key) is str and _spell(x) for key, x in value.items()):
            return f"{{{', '.join(f'{_spell(key)}: {_spell(item)}' for key, item in value.items())}}}"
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
        return _DECORATORS.get(name) or _Spelled(f"{self}.{name}")

    def __call__(self, *args: object, **keywords: object) -> _Spelled | Scalar:
        if self._text == "T.int64" and not args and not keywords:  # a size, which a graph's shapes may use too
            return Scalar(Var(f"size{next(_SIZES)}", bound=DEFAULT_BOUND))
        parts = [*map(_spell, args), *(f"{key}={_spell(value)}" for key, value in keywords.items())]
        text = f"{self}({', '.join(map(str, parts))})"
        match args:
            case (int() as number,) if self._text.rpartition(".")[2] in ("int32", "int64"):
                return _Integer(text, number)
        return _Spelled(text)

    def _unread(self, _: object) -> _Spelled:
        return _Spelled("...")

    __getitem__ = __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = _unread
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rmod__ = _unread
    __iter__ = None


@Integral.register
class _Integer(_Spelled):
    """`T.int32(4)`, which a schedule takes as the number."""

    def __init__(self, text: str, number: int) -> None:
        self._text, self._number = text, number

    def __index__(self) -> int:
        return self._number


def surroundings(function: FunctionType, frame: FrameType | None = None) -> dict[str, object]:
    """The names that a definition can see. Those that only its signature uses are in no closure, only in the frame."""
    names = dict(function.__globals__)
    if frame and "__qualname__" in frame.f_locals and frame.f_back:  # the frame is a class's body
        names |= frame.f_back.f_locals
    names |= frame.f_locals if frame else {}
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            names[name] = cell.cell_contents
    return {name: value for name, value in names.items() if name not in code.co_varnames + code.co_cellvars}


class _Capture(ast.NodeTransformer):
    """Turns each outside name, dotted or not, into one that `scope` defines."""

    def __init__(self, names: Mapping[str, object]) -> None:
        self.names, self.scope = names, Evaluator()

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        first, *rest = (name := dotted(node)).split(".")
        value = self.names.get(first, self)
        for attribute in rest:
            value = self if isinstance(value, _Spelled) else getattr(value, attribute, self)
        if isinstance(value, _Spelled) and all(map(str.isidentifier, repr(value).split("."))):  # as `dtype = T.int8`
            return _placed(repr(value), node)
        if name in self.scope.scalars:
            pass
        elif callee := _callee(value):
            self.scope.scalars[name] = callee
        elif text := _spell(value):
            read_constant(name, _placed(text, node), self.scope)
        else:
            return self.generic_visit(node)
        return ast.copy_location(ast.Name(name), node)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("getattr"), [owner, ast.Name(key)]) if isinstance(name := self.names.get(key), str):
                return self.visit(ast.copy_location(ast.Attribute(owner, name), node))
        return self.generic_visit(node)


def _placed(text: str, node: ast.AST) -> ast.expr:
    (line,) = syntax([text]).body
    assert isinstance(line, ast.Expr)
    for part in ast.walk(line):
        ast.copy_location(part, node)
    return line.value


def _callee(value: object) -> Callee | None:
    """A func or a user's function, as something to call."""
    if isinstance(value, Func):
        return Callee(lambda: value)
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("refcomp."):
        return Callee(cache(partial(_helper, value)))
    return None


def _definition(lines: list[str], function: FunctionType) -> ast.FunctionDef:
    node = syntax(lines).body[0]
    if not isinstance(node, ast.FunctionDef):
        raise fail(node, f"{function.__name__} must be written with `def`")
    return node


def _as_def(function: FunctionType) -> list[str]:
    """A lambda, written with `def`. Of those on its line, it is the innermost whose body holds all its instructions."""
    code = function.__code__
    source_of(function)  # for its error
    spans = [(line, column, last, end) for line, last, column, end in code.co_positions() if end]
    found = [
        node
        for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno and spans
        if all((node.body.lineno, node.body.col_offset) <= span[:2] for span in spans)
        if all(span[2:] <= (node.body.end_lineno, node.body.end_col_offset) for span in spans)
    ]
    if not found:
        raise InvalidProgram("the source of this lambda cannot be found; write it with `def`")
    text = f"def lambda_({ast.unparse(found[-1].args)}): return {ast.unparse(found[-1].body)}"
    return [""] * (code.co_firstlineno - 1) + [text]


def _helper(function: FunctionType, members: Mapping[str, Meaning] | None = None) -> Helper:
    lines = _as_def(function) if function.__name__ == "<lambda>" else source_of(function)
    definition, names = _definition(lines, function), surroundings(function)
    # Python has already evaluated the defaults, and their names may since have changed.
    listed, defaults = definition.args, function.__defaults__ or ()
    given = {x.arg: value for x, value in zip([*listed.posonlyargs, *listed.args][::-1], defaults[::-1], strict=False)}
    names |= {f"{name} by default": value for name, value in (given | (function.__kwdefaults__ or {})).items()}
    listed.defaults = [ast.Name(f"{name} by default") for name in reversed(given)]
    pairs = zip(listed.kwonlyargs, listed.kw_defaults, strict=True)
    listed.kw_defaults = [default and ast.Name(f"{x.arg} by default") for x, default in pairs]
    return Helper(definition, _captured(ast.fix_missing_locations(definition), names, members or {}))


def _captured(definition: ast.FunctionDef, names: Mapping[str, object], members: Mapping[str, Meaning]) -> Scope:
    """The scope around a definition. `members` has the module that it is in, which hides an older one of that name."""
    capture = _Capture({name: value for name, value in names.items() if name not in members})
    capture.visit(definition)
    capture.scope.scalars.update(members)
    return capture.scope


def source_of(function: FunctionType) -> list[str]:
    """The lines of a definition, at their places in its file."""
    try:
        source, start = inspect.getsourcelines(function.__code__)
    except (OSError, TypeError, AttributeError):
        raise InvalidProgram("TVMScript needs a def whose source is in a file or a cell; use refcomp.parse") from None
    return [""] * (start - 1) + split("".join(source))


@default_floats()
def _read(function: FunctionType, names: Mapping[str, object], members: Mapping[str, Meaning]) -> Func:
    with quoting(lines := source_of(function), function.__code__.co_filename):
        definition = _definition(lines, function)
        return read_func(definition, _captured(definition, names, members))


@dataclass(frozen=True)
class _Caller:
    """A func that names the class it is in, and so waits for `ir_module`: what it calls may be defined later."""

    read: Callable[[Mapping[str, Meaning]], Func]


def _decorated(function: FunctionType, frame: FrameType) -> Func | _Caller:
    if not isinstance(function, FunctionType):
        raise InvalidProgram("T.prim_func takes a def")
    read, code = partial(_read, function, surroundings(function, frame)), function.__code__
    owner = frame.f_locals.get("__qualname__", "").rpartition(".")[2]
    return _Caller(read) if owner in code.co_names + code.co_freevars else read({})


def prim_func(function: FunctionType | None = None, **options: object) -> object:
    """The func that a `def` describes. Options, such as TVM's `private=True`, are read from the source too."""
    if function is None:
        return lambda function: _decorated(function, sys._getframe(1))
    return _decorated(function, sys._getframe(1))


def inline(function: FunctionType | None = None, hygienic: bool = True) -> object:
    """A macro. Its statements are read wherever a func calls it."""
    if not hygienic:
        raise InvalidProgram("a macro cannot see its caller's names; pass them as arguments")
    return function or inline


def _funcs(members: type) -> dict[str, Func]:
    module: dict[str, Meaning] = {}
    around, readers = {members.__name__: module}, dict[str, Callable[[], Func]]()
    funcs = Members(readers)
    for name, x in vars(members).items():
        if isinstance(x, Func | _Caller):
            readers[name] = partial(x.read, around) if isinstance(x, _Caller) else partial(lambda func: func, x)
            module[name] = funcs.callee(name)
        elif isinstance(x, FunctionType):
            module[name] = Callee(cache(partial(_helper, x, around)))
    return {name: funcs.func(name) for name in readers}


@check_arguments
def ir_module(members: type | None = None, **options: object) -> object:
    """The programs of a class, as `refcomp.parse` would return them."""
    if members is None:
        return ir_module
    funcs = _funcs(members)
    # `R.function` leaves a reader in a class, since a graph may call funcs that are defined after it.
    graphs = {name: x(members.__name__, funcs) for name, x in vars(members).items() if isinstance(x, partial)}
    if not funcs and not graphs:
        raise InvalidProgram(f"the class {members.__name__} has no function under @T.prim_func")
    return as_program(funcs | graphs)


_DECORATORS: dict[str, Callable[..., object]] = {"prim_func": prim_func, "inline": inline, "macro": inline}
tir = _Spelled("T")
ir = SimpleNamespace(ir_module=ir_module, module_attrs=tir.module_attrs)
