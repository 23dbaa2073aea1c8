"""Reads TVMScript expressions: scalars and vectors, and the tuples, buffers, pointers and functions around them."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from functools import reduce

from refcomp.spec.dtypes import I32, INDEX, DType
from refcomp.spec.expr import COMPARISONS, ZERO, Const, Expr, cast, const, op
from refcomp.spec.limits import MAX_ITEMS
from refcomp.spec.text.functions import FUNCTIONS, OPERATIONS, known, reinterpret, shuffle
from refcomp.spec.text.scope import DTYPES, Callee, Helper, Meaning, Scope, checked, name_of, named, small, split_lanes
from refcomp.spec.text.source import api, argument, arguments, dotted, fail, limited
from refcomp.spec.text.spelling import SPELLINGS
from refcomp.spec.text.values import (
    Named,
    Narrow,
    Value,
    at_lane,
    broadcast,
    convert,
    held,
    is_narrow,
    lanes_of,
    operate,
    times,
    truth,
    type_of,
)
from refcomp.spec.text.views import Pointer, View
from refcomp.support.errors import InvalidProgram

_OPERATORS = {x.operator: (name, x.fold) for name, x in SPELLINGS.items() if x.fold}
_MATH = ("sqrt", "exp", "log", "log2", "ceil", "floor")
_ON_NUMBERS: dict[str, Callable[..., float]] = {f"math.{name}": getattr(math, name) for name in _MATH}
_ON_NUMBERS |= {"int": int, "float": float}


def _short(text: str) -> str:
    if len(text) > MAX_ITEMS:
        raise InvalidProgram(f"a string that is put together has at most {MAX_ITEMS:,} characters")
    return text


def _fold(compute: Callable[..., float], *numbers: Value) -> Value:
    try:
        result = compute(*numbers)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InvalidProgram(f"this constant has no value: {error}") from None
    if isinstance(result, complex):
        raise InvalidProgram("this constant is not a real number")
    return result


class Evaluator(Scope):
    """A scope, with the reading of each kind of expression."""

    def _read(self, node: ast.expr) -> Meaning:
        match node:
            case ast.Constant(int() | float() | str() | None as value):
                return value
            case ast.Name() | ast.Attribute() if dotted(node) in self.scalars:
                return self.scalars[dotted(node)]
            case ast.Name(name):
                if name not in self.buffers:
                    raise fail(node, f"`{name}` is not defined")
                return self.buffers[name]
            case ast.Subscript(ast.Name(name) as base, at) if name in self.buffers or name not in self.scalars:
                return self._item(self.view(base), base, at)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand)
            case ast.UnaryOp(ast.Not(), operand):
                found = self.condition(operand)
                return op("not", found) if isinstance(found, Expr) else not found
            case ast.UnaryOp(symbol, operand):
                return self._operator(symbol, self.value(operand))
            case ast.BinOp(left, symbol, right):
                one, other = self.anything(left), self.anything(right)
                if isinstance(one, tuple) and isinstance(other, tuple) and isinstance(symbol, ast.Add):
                    return small(one + other)
                if isinstance(one, str | tuple) and isinstance(other, int) and isinstance(symbol, ast.Mult):
                    count = min(max(other, 0), (MAX_ITEMS + len(one)) // max(len(one), 1))
                    return _short(one * count) if isinstance(one, str) else small(one * count)
                if isinstance(one, str) and isinstance(other, str) and isinstance(symbol, ast.Add):
                    return _short(one + other)
                return self._operator(symbol, self.as_value(one, left), self.as_value(other, right))
            case ast.BoolOp(symbol, operands):
                name, values = "and" if isinstance(symbol, ast.And) else "or", list(map(self.value, operands))
                # On Python's own numbers they pick an operand, as in `n or 1`.
                if all(isinstance(x, int | float) for x in values):
                    return reduce(lambda left, right: (left and right) if name == "and" else (left or right), values)
                return reduce(lambda left, right: op(name, left, right), map(truth, values))
            case ast.Compare(left, symbols, rest):
                sides = [self.anything(item) for item in (left, *rest)]
                tests = map(self._compare, symbols, sides[:-1], sides[1:])
                return reduce(lambda one, other: self._operator(ast.BitAnd(), one, other), tests)
            case ast.IfExp(test, body, orelse):
                if isinstance(condition := self.condition(test), bool):
                    return self.anything(body if condition else orelse)
                with self.without_effects(node):
                    return operate("if_then_else", condition, self.value(body), self.value(orelse))
            case ast.Call():
                return self._call(node)
        return self._structure(node)

    def _structure(self, node: ast.expr) -> Meaning:
        """What is not arithmetic: tuples, dicts, their parts, and functions."""
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                return self.each(parts)
            case ast.Dict(keys, values) if None not in keys:
                return {self.constant(key, str): self.anything(x) for key, x in zip(keys, values, strict=True) if key}
            case ast.JoinedStr(parts):
                return _short("".join(str(self._printable(part)) for part in parts))
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]):
                inner, found = self.lending(self), []
                for each in self.sequence(loop.iter):
                    self.effects.spend(item)
                    inner.assign(loop.target, each)
                    if all(inner.constant(test, bool) for test in loop.ifs):
                        found.append(inner.anything(item))
                return small(found)
            case ast.Lambda(signature, result):
                body: list[ast.stmt] = [ast.copy_location(ast.Return(result), result)]
                definition = ast.FunctionDef(name="lambda", args=signature, body=body, decorator_list=[])
                return Callee(lambda: Helper(definition, self))
            case ast.Attribute(ast.Name(name), attribute) if name in self.buffers:
                return _attribute(self.buffers[name], attribute)
            case ast.Attribute(base, attribute) if not api(node):
                return _attribute(self.anything(base), attribute)
            case ast.Subscript(base, at):
                return self._item(self.anything(base), base, at)
        raise fail(node, "TVMScript has no such expression")

    def _printable(self, node: ast.expr) -> int | str:
        plain = isinstance(node, ast.FormattedValue) and node.format_spec is None and node.conversion == -1
        found = self.anything(node.value if isinstance(node, ast.FormattedValue) and plain else node)
        if not isinstance(found, int | str):
            raise fail(node, "only a string or a constant integer can be part of a string")
        return found

    def _item(self, whole: Meaning, base: ast.expr, at: ast.expr) -> Meaning:
        match whole:
            case View():
                return whole.value_of(limited(base, whole.load(self.subscripts(base, at, whole)[1])))
            case dict() if (key := self.constant(at, str)) in whole:
                return whole[key]
            case tuple() if isinstance(at, ast.Slice) and at.step is None:
                start, stop = (self.constant(end, int) if end else None for end in (at.lower, at.upper))
                return whole[start:stop]
            case tuple() if -len(whole) <= (place := self.constant(at, int)) < len(whole):
                return whole[place]
            case Expr() if lanes_of(whole) > 1:
                return shuffle([whole], [self.integer(at)])
        raise fail(base, "only a buffer, or a tuple that has this item, can be indexed")

    def _compare(self, symbol: ast.cmpop, left: Meaning, right: Meaning) -> Value:
        if isinstance(left, Value) and isinstance(right, Value):
            return self._operator(symbol, left, right)
        match symbol, left, right:
            case (ast.Is() | ast.IsNot(), _, None) | (ast.Eq() | ast.NotEq(), str() | None, str() | None):
                return (left == right) == isinstance(symbol, ast.Is | ast.Eq)
            case ast.In() | ast.NotIn(), str(), tuple() as choices:
                return (left in choices) == isinstance(symbol, ast.In)
        raise InvalidProgram("only scalars, vectors and strings can be compared")

    def _operator(self, symbol: ast.AST, *values: Value) -> Value:
        if type(symbol) not in _OPERATORS:
            raise InvalidProgram("TVMScript has no such operator")
        name, compute = _OPERATORS[type(symbol)]
        if all(isinstance(value, int | float) for value in values):
            found = _fold(compute, *values)
            return Named(found) if type(found) is int and Named in map(type, values) else found
        if name == "div" and not any(type_of(value).is_float for value in values):
            raise InvalidProgram("`/` on integers is ambiguous; use `//` to round down, or T.Div to truncate")
        # TVM's parser gives a literal the other side's type in these comparisons, and promotes as usual in `x < 0.1`.
        matched = name in ("eq", "ne") or (name in COMPARISONS and isinstance(values[0], int | float))
        if matched and (floats := [x.dtype for x in values if isinstance(x, Expr) and x.dtype.is_float]):
            values = tuple(convert(x, floats[0]) if isinstance(x, int | float) else x for x in values)
        return operate(name, *values)

    def _call(self, node: ast.Call) -> Meaning:
        called = dotted(node)
        name = called if called in ("min", "max", "abs") and called not in self.scalars else api(node)
        if name in FUNCTIONS and OPERATIONS.get(name) not in ("cast", "bitcast"):
            operands, build = FUNCTIONS[name]
            given = arguments(node, operands, ignored="dtype")
            first, *rest = (given[operand] for operand in operands.split())
            if name != "if_then_else":
                return build(*map(self.value, (first, *rest)))
            condition = self.value(first)
            with self.without_effects(node):
                return build(condition, *map(self.value, rest))
        if name:
            return self._typed(name, node) if _is_typed(name) else self._intrinsic(name, node)
        if called == "I.meta_var":
            return self.anything(argument(node, "value"))
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("astype", "vload", "access_ptr"):
            return self._method(node.func, node)
        if called and called not in self.scalars and called.partition(".")[0] not in self.scalars:
            return self._builtin(called, node)
        method = isinstance(node.func, ast.Attribute) and called not in self.scalars and node.func.value
        callee = None if method and not isinstance(self.anything(method), dict) else self.anything(node.func)
        if not isinstance(callee, Callee):
            raise fail(node, f"`{called or '...'}` is not a function that refcomp can read")
        return self.effects.call(callee, node, self)

    def _builtin(self, name: str, node: ast.Call) -> Meaning:
        """Python's functions of numbers and tuples that are known now."""
        if name == "str":
            return str(self._printable(argument(node, "object")))
        if node.keywords or name not in (*_ON_NUMBERS, "range", "len", "tuple", "list", "sum", "math.prod"):
            return self.effects.call(None, node, self)
        match name, self.each(node.args):
            case "len", [tuple() as parts]:
                return len(parts)
            case "tuple" | "list", [tuple() as parts]:
                return parts
            case "sum" | "math.prod", [tuple() as parts]:
                symbol, total = (ast.Add(), 0) if name == "sum" else (ast.Mult(), 1)
                values = [self.as_value(part, node) for part in parts] or [total]
                return reduce(lambda one, other: checked(self._operator(symbol, one, other), node), values)
            case "range", given if 0 < len(given) < 4:
                ends = [known(self.as_value(end, node), "outside a macro or a func's `for`, a range") for end in given]
                if ends[2:] != [0]:
                    return small(range(*ends)[: MAX_ITEMS + 1])
            case _, [int() | float() | Const() as number] if name in _ON_NUMBERS:
                return _fold(_ON_NUMBERS[name], number.value if isinstance(number, Const) else number)
        raise fail(node, f"`{name}` cannot take these arguments; for values that are known only in a run, use T.")

    def _method(self, method: ast.Attribute, node: ast.Call) -> Meaning:
        if method.attr == "astype":
            return cast(held(self.value(method.value)), self.vector_type(argument(node, "dtype"))[0])
        if method.attr == "vload":
            given = arguments(node, "begin", ignored="predicate")
            view, parts = self.subscripts(method.value, given["begin"])
            found = view.value_of(view.load(parts))
            mask = truth(self.value(given["predicate"])) if "predicate" in given else None
            return found if mask is None else op("if_then_else", mask, found, const(0, found.dtype))
        view, given = self.view(method.value), arguments(node, "access_mask", "ptr_type content_lanes offset extent")
        offset = convert(self.integer(given["offset"]), INDEX) if "offset" in given else ZERO
        return view.start.advanced(times(offset, const(view.lanes)))

    def _intrinsic(self, name: str, node: ast.Call) -> Meaning:
        match name:
            case "meta_var":
                return self.anything(argument(node, "value"))
            case "address_of":
                target = argument(node, "buffer")
                if isinstance(target, ast.Subscript):
                    return Pointer(at_lane(self.element(target), ZERO))
                return self.view(target).start
            case "tvm_access_ptr":
                given = arguments(node, "ptype data offset extent rw_mask", ignored="dtype")
                data, offset = self.pointer(given["data"]), convert(self.integer(given["offset"]), INDEX)
                unit = given["ptype"]
                unit = argument(unit, "dtype") if api(unit) == "type_annotation" else unit
                if self.dtype(unit) is not data.element.dtype:
                    raise fail(unit, f"this is the address of a {data.element.dtype}")
                views = (x for x in reversed(self.buffers.values()) if x.data == data and x.elem_offset == offset)
                return next((view.start for view in views), data.advanced(offset))
            case "Let":
                given, inner = arguments(node, "expr where"), self.lending(self)
                if isinstance(where := given["where"], ast.Dict):
                    for key, value in zip(where.keys, where.values, strict=True):
                        inner.define(name_of(key or value), named(self.value(value)))
                return inner.value(given["expr"])
            case "call_tir" if node.args:
                return self.anything(ast.copy_location(ast.Call(node.args[0], node.args[1:], node.keywords), node))
            case "Shuffle":
                given = arguments(node, "vectors indices")
                vectors, picks = (self.sequence(given[key]) for key in ("vectors", "indices"))
                return shuffle([self.as_value(x, node) for x in vectors], [self.as_value(x, node) for x in picks])
        return self.effects.call(None, node, self)

    def _typed(self, name: str, node: ast.Call) -> Value:
        """A literal or a conversion."""
        if name in ("IntImm", "FloatImm", "const"):
            given = arguments(node, "value dtype" if name == "const" else "dtype value")
            return self._literal(given["value"], *self.vector_type(given["dtype"]))
        if name in ("min_value", "max_value", "infinity"):
            dtype = self.dtype(argument(node, "dtype"))
            least, most = dtype.finite_range
            return const({"min_value": least, "max_value": most, "infinity": math.inf}[name], dtype)
        if name not in OPERATIONS:
            return self._literal(argument(node, "value"), *self.vector_type(node.func))
        # TVM has `T.cast(value, dtype)`, `T.Cast(dtype, value)` and both orders of `T.reinterpret`.
        value_first = name == "cast" or (name == "reinterpret" and len(node.args) == 1)
        given = arguments(node, "value dtype" if value_first else "dtype value")
        value, (dtype, lanes) = self.value(given["value"]), self.vector_type(given["dtype"])
        if OPERATIONS[name] == "cast":
            result = const(value, dtype) if type(value) is float and dtype.is_float else cast(held(value), dtype)
            return result if lanes_of(result) == lanes else broadcast(result, lanes)
        is_int32 = is_narrow(value) and dtype.bits * lanes == 32 * lanes_of(held(value))
        return reinterpret(convert(value, I32) if is_int32 else held(value), dtype, lanes)

    def _literal(self, node: ast.expr, dtype: DType, lanes: int) -> Expr:
        value = self.anything(node)
        if dtype.is_float and isinstance(value, str) and value in ("inf", "-inf", "nan", "-nan"):
            value = float(value)
        if not isinstance(value, Value):
            raise fail(node, f"expected a {dtype}")
        return broadcast(convert(value, dtype), lanes)


def _is_typed(name: str) -> bool:
    return (
        name in ("IntImm", "FloatImm", "const", "min_value", "max_value", "infinity", *OPERATIONS)
        or split_lanes(name)[0] in DTYPES
    )


def _attribute(whole: Meaning, name: str) -> Meaning:
    match whole, name:
        case dict(), _ if name in whole:
            return whole[name]
        case View(), "shape":
            return whole.written or whole.shape[: whole.rank]
        case View(), "dtype":
            lanes = whole.lanes // whole.ratio
            return (whole.pun or whole.buffer.dtype).value + f"x{lanes}" * (lanes > 1)
        case View() | Expr() | Narrow(), "ty":
            return whole
        case View(), "data":
            return whole.data
        case View(lanes=1), "elem_offset":
            return Narrow(whole.elem_offset)
        case View(lanes=1), "strides":
            return tuple(map(Narrow, whole.strides))
        case Expr() | Narrow(), "dtype":
            return type_of(whole).value
    raise InvalidProgram(f"this has no attribute `{name}`")
