"""Takes the steps of a trace's text. It is read as data, and never run as Python."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import TypeVar

from refcomp.schedule.trace import HEADER, VERSION, step_text
from refcomp.spec.expr import Expr
from refcomp.spec.limits import MAX_CHARACTERS, MAX_STEPS
from refcomp.spec.text.source import ParseError, fail, quoting, split, syntax
from refcomp.spec.text.spelling import python_operators
from refcomp.support.errors import ScheduleError

_OPERATORS = python_operators("add", "sub", "mul", "floordiv", "floormod")
MAX_ITEMS = 10_000
Methods = Mapping[str, Callable[..., object]]
Names = Mapping[str, object]
Number = TypeVar("Number", bound=int | float | Expr)


def _size(value: object) -> int:
    return 1 + sum(map(_size, value)) if isinstance(value, list | tuple) else 1


def _from_json(text: str) -> str:
    try:
        trace = json.loads(text)
        lines = [f"{HEADER}{trace['refcomp_trace']}"]
        lines += [step_text(x["name"], x["args"], x["named"], x["results"]) for x in trace["steps"]]
    except json.JSONDecodeError as error:
        raise ParseError(f"this is not JSON: {error.msg}", error.lineno, error.colno - 1) from None
    except KeyError as error:
        raise ParseError(f"this JSON is not a refcomp trace: it lacks the key {error}") from None
    except (TypeError, AttributeError, RecursionError, ValueError) as error:
        raise ParseError(f"this JSON is not a refcomp trace: {error!r}") from None
    return "\n".join(lines)


def run(text: str, methods: Methods) -> None:
    """Take each step of Python or JSON text. TVM's `def apply_trace(sch):` may stand around them."""
    lines = ["" if line.lstrip().startswith("```") else line for line in split(text)]
    with quoting(lines):
        if "".join(lines[:20]).lstrip().startswith("{") and len(text) <= MAX_CHARACTERS:
            lines[:] = split(_from_json("\n".join(lines)))
        for number, line in enumerate(lines, 1):
            if (header := re.match(rf"\s*{HEADER}(\S+)", line)) and header[1] != str(VERSION):
                raise ParseError(f"this is version {header[1]} of traces, but this refcomp reads {VERSION}", number)
        body = syntax(lines).body
        body = body[0].body if len(body) == 1 and isinstance(body[0], ast.FunctionDef) else body
        if len(body) > MAX_STEPS:
            raise fail(body[MAX_STEPS], f"a trace has at most {MAX_STEPS:,} statements")
        reader = _Reader(methods)
        for stmt in body:
            try:
                reader.statement(stmt)
            except RecursionError:
                raise fail(stmt, "lists are nested too deep") from None
            except ScheduleError as error:
                first, _, rest = str(error).partition("\n")
                raise ScheduleError(f"line {stmt.lineno}: {first}\n{rest}".rstrip(), error.rule) from None


class _Reader:
    """An interpreter for the little of Python that traces use. It calls nothing but `methods`."""

    def __init__(self, methods: Methods) -> None:
        self.methods = methods
        self.names: dict[str, object] = {}

    def statement(self, stmt: ast.stmt) -> None:
        match stmt:
            case ast.Expr(value):
                self.value(value, self.names)
            case ast.Assign([target], value):
                self.assign(target, self.value(value, self.names))
            case ast.Pass():
                pass
            case _:
                raise fail(stmt, "a trace holds only calls such as `a, b = sch.split(i, factors=[None, 4])`")

    def assign(self, target: ast.expr, value: object) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Tuple(items) | ast.List(items) if isinstance(value, list | tuple):
                star = next((at for at, item in enumerate(items) if isinstance(item, ast.Starred)), None)
                if star is not None and len(value) >= len(items) - 1:
                    end = len(value) - (len(items) - star - 1)
                    value = [*value[:star], list(value[star:end]), *value[end:]]
                if len(value) != len(items):
                    raise fail(target, f"the step gives {len(value)} results, not {len(items)}")
                for item, each in zip(items, value, strict=True):
                    self.assign(item.value if isinstance(item, ast.Starred) else item, each)
            case _:
                raise fail(target, "the result does not fit these names")

    def values(self, nodes: list[ast.expr], names: Names) -> list[object]:
        found: list[object] = []
        size = 0
        for node in nodes:
            more = self.sequence(node.value, names) if isinstance(node, ast.Starred) else [self.value(node, names)]
            # Nested items count too: `x = [x, x]` doubles the size with each line.
            if (size := size + _size(more)) > MAX_ITEMS:
                raise fail(node, f"a list has more than {MAX_ITEMS:,} items")
            found += more
        return found

    def sequence(self, node: ast.expr, names: Names) -> list[object]:
        if not isinstance(value := self.value(node, names), list | tuple):
            raise fail(node, "this is not a list")
        return list(value)

    def value(self, node: ast.expr, names: Names) -> object:
        match node:
            case ast.Constant(value) if value is None or isinstance(value, int | float | str):
                return value
            case ast.Name(name):
                if name not in names:
                    raise fail(node, f"no earlier step gives {name}")
                return names[name]
            case ast.List(items) | ast.Tuple(items):
                return (list if isinstance(node, ast.List) else tuple)(self.values(items, names))
            case ast.Subscript(whole, ast.Slice(low, high, step)):
                ends = [self.number(end, names, int) if end else None for end in (low, high, step)]
                return self.sequence(whole, names)[ends[0] : ends[1] : ends[2] or None]
            case ast.Subscript(whole, place):
                found, at = self.sequence(whole, names), self.number(place, names, int)
                if not -len(found) <= at < len(found):
                    raise fail(node, f"there are only {len(found)} items")
                return found[at]
            case ast.UnaryOp(ast.USub(), operand):
                return -self.number(operand, names, int, float, Expr)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return self.arithmetic(node, *(self.number(side, names, int, Expr) for side in (left, right)))
            case ast.Lambda():
                return self.function(node, names)
            case ast.Call(ast.Attribute(ast.Name("T"), "int32" | "int64" | "float32" | "float16"), [number], []):
                return self.number(number, names, int, float)
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as word)], []):
                return float(word)
            case ast.Call(ast.Attribute(ast.Name(), name), args, keywords) if names is self.names:  # not in a lambda
                if name not in self.methods or not all(keyword.arg for keyword in keywords):
                    raise fail(node, f"there is no step {name} that takes these arguments")
                named = {str(keyword.arg): self.value(keyword.value, names) for keyword in keywords}
                return self.methods[name](*self.values(args, names), **named)
        raise fail(node, f"a trace cannot hold {textwrap.shorten(ast.unparse(node), 60)}")

    def number(self, node: ast.expr, names: Names, *kinds: type[Number]) -> Number:
        if not isinstance(value := self.value(node, names), kinds):
            raise fail(node, "a number is needed here")
        return value

    def arithmetic(self, node: ast.BinOp, left: object, right: object) -> object:
        if any(isinstance(side, int) and abs(side) >= 2**63 for side in (left, right)):
            raise fail(node, "a number does not fit 64 bits")
        if isinstance(node.op, ast.FloorDiv | ast.Mod) and (right == 0 or isinstance(right, Expr)):
            raise fail(node, "a divisor must be a number other than 0")
        return _OPERATORS[type(node.op)](left, right)

    def function(self, node: ast.Lambda, names: Names) -> Callable[..., object]:
        params, rest = [arg.arg for arg in node.args.args], node.args.vararg
        if len(set(params)) < len(params):
            raise fail(node, "two parameters have one name")

        def call(*args: object) -> object:
            if len(args) < len(params) or (len(args) > len(params) and not rest):
                raise TypeError(f"it takes {len(params)}")
            bound = dict(zip(params, args, strict=False)) | ({rest.arg: args[len(params) :]} if rest else {})
            return self.value(node.body, {**names, **bound})

        call.__signature__ = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in params])  # type: ignore[attr-defined]
        return call
