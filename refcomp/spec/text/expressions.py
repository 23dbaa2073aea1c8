"""Reads TVMScript expressions, with the conversions that TVM's types imply."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TypeAlias, TypeVar

from refcomp.spec.arithmetic import SIGNATURES
from refcomp.spec.dtypes import BF16, BOOL, F32, I32, INDEX, DType, as_dtype
from refcomp.spec.expr import BITWISE, CHOICES, COMPARISONS, Buffer, Const, Expr, Load, Var, bitcast, cast, const, op
from refcomp.spec.identifiers import claim, identifier
from refcomp.spec.text.source import api, argument, arguments, dotted, fail, limited, placing
from refcomp.spec.text.spelling import SPELLINGS
from refcomp.support.errors import InvalidProgram

DTYPES = {dtype.value: dtype for dtype in DType}
_OPERATIONS = {name: name for name in SIGNATURES} | {call: name for name, x in SPELLINGS.items() for call in x.calls}
_OPERATORS = {x.operator: (name, x.fold) for name, x in SPELLINGS.items() if x.fold}
T = TypeVar("T")


@dataclass(frozen=True)
class Narrow:
    """An index expression, held in int64, whose type in TVM is int32. That matters where it meets data."""

    expr: Expr


class Named(int):
    """An integer that a func has given a name. It is known now, but it is an int32 whatever it meets."""


Value = Expr | Narrow | int | float
"""A Python number is a literal that has no type yet."""
Meaning: TypeAlias = "Value | str | tuple[Meaning, ...] | None"
"""Whatever a name or an expression may stand for."""


@dataclass(frozen=True)
class View:
    """A name for a buffer or for a part of one. `place` maps its indices to the buffer's."""

    buffer: Buffer
    shape: tuple[Expr, ...]
    place: Callable[[tuple[Expr, ...]], tuple[Expr, ...]] = tuple
    depth: int = 0
    written: tuple[Value, ...] | None = None
    """The shape as it was declared, which has TVM's types."""


def named(value: Meaning) -> Meaning:
    """What a name stands for after an assignment within a func, where TVM gives a number a type."""
    return const(value, F32) if type(value) is float else Named(value) if type(value) is int else value


def type_of(value: Value) -> DType:
    """The type that TVM gives a value."""
    if isinstance(value, Expr):
        return value.dtype
    if isinstance(value, bool | float):
        return BOOL if isinstance(value, bool) else F32
    return I32 if isinstance(value, Narrow) or I32.lowest <= value <= I32.highest else INDEX


def is_narrow(value: Value) -> bool:
    """Whether a value is an int32 only to TVM."""
    return not isinstance(value, Expr) and type_of(value) is I32


def held(value: Value) -> Expr:
    """A value as an expression, where nothing else decides its type."""
    if isinstance(value, Expr | Narrow):
        return value.expr if isinstance(value, Narrow) else value
    return const(value, INDEX if type(value) in (int, Named) else type_of(value))


def convert(value: Value, dtype: DType) -> Expr:
    """An implicit conversion. A literal that `dtype` can hold just takes that type."""
    if not isinstance(value, Expr | Narrow):
        return const(value, dtype)
    expr = held(value)
    if isinstance(expr, Const) and expr.dtype.is_int and dtype.lowest <= expr.value <= dtype.highest:
        return const(expr.value, dtype)
    return cast(expr, dtype)


def _promoted(left: DType, right: DType) -> DType:
    """A float before an integer before a bool, then the wider, then the unsigned; and float16 before bfloat16."""
    return max(left, right, key=lambda x: (x.is_float, x is not BOOL, x.bits, not x.is_signed, x is not BF16))


def operate(name: str, *values: Value) -> Value:
    """An operation, promoted as in TVM. On bits, a literal takes the other operand's type."""
    signature, first = SIGNATURES[name], int(name in CHOICES)
    if len(values) != signature.arity:
        raise InvalidProgram(f"{name} takes {signature.arity} operands, not {len(values)}")
    operands = values[first:]
    typed = [value for value in operands if isinstance(value, Expr | Narrow | Named)]
    dtype = reduce(_promoted, map(type_of, operands))
    if name in BITWISE and len(typed) == 1 and type_of(typed[0]).is_int and dtype.is_int:
        dtype = type_of(typed[0]) if isinstance(typed[0], Expr) else dtype
    if dtype.is_int and name in ("floor", "ceil", "trunc", "round"):
        return values[0]
    # What TVM computes in int32 from indices and literals alone stays int64 here, so that proofs can follow it.
    narrow = all(map(is_narrow, operands))
    if dtype not in signature.dtypes:
        raise InvalidProgram(f"{name} is not defined on {dtype}; cast the operands")
    conditions = [truth(value) for value in values[:first]]
    result = op(name, *conditions, *(convert(value, INDEX if narrow else dtype) for value in operands))
    return Narrow(result) if narrow and result.dtype is INDEX else result


def truth(value: Value) -> Expr:
    """A value as a condition."""
    return convert(value, BOOL) if type_of(value) is BOOL else held(operate("ne", value, 0))


def _ceildiv(left: Value, right: Value) -> Value:
    if isinstance(left, int) and isinstance(right, int) and right > 0:
        return -(-left // right)
    return operate("floordiv", operate("sub", operate("add", left, right), 1), right)


_FUNCTIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    **{call: (SIGNATURES[name].arity, partial(operate, name)) for call, name in _OPERATIONS.items()},
    "likely": (1, lambda x: x),
    "meta_var": (1, lambda x: x),
    "isnan": (1, lambda x: operate("ne", x, x)),
    "isinf": (1, lambda x: operate("eq", operate("abs", x), math.inf)),
    "isfinite": (1, lambda x: operate("lt", operate("abs", x), math.inf)),
    "ceildiv": (2, _ceildiv),
}
"""The `T.` functions of scalars: how many each takes, and what it makes of them."""


def _small(items: tuple[Meaning, ...]) -> tuple[Meaning, ...]:
    """Names let a few lines double a tuple again and again."""
    pending = [(items, 1)]
    for part, depth in pending:
        pending += [(item, depth + 1) for item in part if isinstance(item, tuple)]
        if len(pending) > 256 or depth > 8:
            raise InvalidProgram("a tuple holds at most 256 others, nested at most 8 deep")
    return items


def _fold(compute: Callable[..., float], *numbers: Value) -> Value:
    try:
        result = compute(*numbers)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InvalidProgram(f"this constant has no value: {error}") from None
    if isinstance(result, complex):
        raise InvalidProgram("this constant is not a real number")
    return result


@dataclass(frozen=True)
class Scope:
    """What names mean at one place. Scalars and buffers have separate names, as a subscript tells them apart."""

    scalars: dict[str, Meaning] = field(default_factory=dict)
    buffers: dict[str, View] = field(default_factory=dict)
    cells: dict[str, Buffer] = field(default_factory=dict)
    """The scalars that can be assigned, each held in a 0-d buffer."""
    ranges: dict[str, tuple[Expr, Expr]] = field(default_factory=dict)
    """Where each loop starts and stops."""
    live: set[str] = field(default_factory=set)
    """The names that the variables in scope have in the IR."""

    def nested(self) -> Scope:
        """A scope within this one."""
        return replace(self, **{name: table.copy() for name, table in vars(self).items()})

    def variable(self, name: str, dtype: DType = INDEX) -> Var:
        """A new variable, renamed if it would shadow another."""
        var = Var(claim(identifier(name), self.live), dtype)
        self.ranges.pop(name, None)
        self.cells.pop(name, None)
        return var

    def anything(self, node: ast.expr) -> Meaning:
        """A value, a string, None or a tuple of those."""
        with placing(node):
            found = self._read(node)
        if isinstance(found, Expr | Narrow):
            limited(node, held(found))
        if isinstance(found, int) and found.bit_length() > 128:
            raise fail(node, "this integer is too large for any dtype")
        return found

    def value(self, node: ast.expr) -> Value:
        """A scalar."""
        found = self.anything(node)
        if not isinstance(found, Value):
            raise fail(node, "expected a scalar")
        return found

    def constant(self, node: ast.expr, kind: type[T]) -> T:
        """A string, integer or bool that is known now."""
        found = self.anything(node)
        found = found.value if isinstance(found, Const) else int(found) if isinstance(found, Named) else found
        if type(found) is not kind:
            raise fail(node, f"expected a constant of type {kind.__name__}")
        return found

    def option(self, given: Mapping[str, ast.expr], name: str, default: T) -> T:
        """A constant among a call's arguments, or a default of the same type."""
        return self.constant(given[name], type(default)) if name in given else default

    def dtype(self, node: ast.expr) -> DType:
        """A type, written `"int32"` or `T.int32`."""
        if isinstance(node, ast.Attribute) and api(node) in DTYPES:
            return DTYPES[api(node)]
        with placing(node):
            return as_dtype(self.constant(node, str))

    def integer(self, node: ast.expr) -> Value:
        """A scalar that can be an index."""
        found = self.value(node)
        if not type_of(found).is_int:
            raise fail(node, f"expected an integer, but this is {type_of(found)}")
        return found

    def view(self, node: ast.expr) -> View:
        """The buffer that a name stands for."""
        if not isinstance(node, ast.Name) or node.id not in self.buffers:
            raise fail(node, f"`{node.id}` is not a buffer" if isinstance(node, ast.Name) else "expected a buffer")
        return self.buffers[node.id]

    def subscripts(self, node: ast.expr) -> tuple[View, list[ast.expr]]:
        """The parts of `A[i, j]`."""
        if not isinstance(node, ast.Subscript):
            raise fail(node, "expected an element of a buffer, such as A[i, j]")
        view = self.view(node.value)
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if len(parts) != len(view.shape):
            raise fail(node, f"`{dotted(node.value)}` has rank {len(view.shape)}, but {len(parts)} indices are given")
        return view, parts

    def element(self, node: ast.expr) -> Load:
        """An element of a buffer, with any view resolved."""
        view, parts = self.subscripts(node)
        return Load(view.buffer, view.place(tuple([convert(self.integer(part), INDEX) for part in parts])))

    def _read(self, node: ast.expr) -> Meaning:
        match node:
            case ast.Constant(int() | float() | str() | None as value):
                return value
            case ast.Name() | ast.Attribute() if dotted(node) in self.scalars:
                return self.scalars[dotted(node)]
            case ast.Name(name):
                raise fail(node, f"`{name}` needs indices" if name in self.buffers else f"`{name}` is not defined")
            case ast.Tuple(items) | ast.List(items):
                return _small(tuple([self.anything(item) for item in items]))
            case ast.Attribute(ast.Name() as base, "shape"):
                return self.view(base).written or self.view(base).shape
            case ast.Attribute(ast.Name() as base, "dtype"):
                return self.view(base).buffer.dtype.value
            case ast.Subscript(ast.Name(name)) if name in self.buffers or name not in self.scalars:
                return self.element(node)
            case ast.Subscript(base, at):
                known, place = self.anything(base), self.constant(at, int)
                if not isinstance(known, tuple) or not -len(known) <= place < len(known):
                    raise fail(node, "only a buffer, or a tuple that has this item, can be indexed")
                return known[place]
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand)
            case ast.UnaryOp(ast.Not(), operand):
                found = self.value(operand)
                return op("not", truth(found)) if isinstance(found, Expr | Narrow) else not found
            case ast.UnaryOp(symbol, operand):
                return self._operator(symbol, self.value(operand))
            case ast.BinOp(left, symbol, right):
                return self._operator(symbol, self.value(left), self.value(right))
            case ast.BoolOp(symbol, items):
                name, values = "and" if isinstance(symbol, ast.And) else "or", list(map(self.value, items))
                # On Python's own numbers they pick an operand, as in `n or 1`.
                if all(isinstance(x, int | float) for x in values) and not all(isinstance(x, bool) for x in values):
                    return reduce(lambda left, right: (left and right) if name == "and" else (left or right), values)
                return reduce(lambda left, right: op(name, left, right), map(truth, values))
            case ast.Compare(left, symbols, rest):
                values = [self.value(item) for item in (left, *rest)]
                return reduce(lambda a, b: operate("and", a, b), map(self._operator, symbols, values[:-1], values[1:]))
            case ast.IfExp(test, body, orelse):
                return operate("if_then_else", self.value(test), self.value(body), self.value(orelse))
            case ast.Call():
                return self._call(node)
            case ast.Slice():
                raise fail(node, "a slice is a vector access; write it as a loop over T.vectorized")
        raise fail(node, "TVMScript has no such expression")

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

    def _call(self, node: ast.Call) -> Value:
        name = dotted(node) if dotted(node) in ("min", "max", "abs") else api(node)
        if name in DTYPES:
            return self._literal(argument(node, "value"), DTYPES[name])
        if name in ("IntImm", "FloatImm", "const"):
            given = arguments(node, "value dtype" if name == "const" else "dtype value")
            return self._literal(given["value"], self.dtype(given["dtype"]))
        if name in ("min_value", "max_value", "infinity"):
            dtype = self.dtype(argument(node, "dtype"))
            least, most = dtype.finite_range
            return const({"min_value": least, "max_value": most, "infinity": math.inf}[name], dtype)
        if _OPERATIONS.get(name) in ("cast", "bitcast"):
            # TVM has `T.cast(value, dtype)`, `T.Cast(dtype, value)` and both orders of `T.reinterpret`.
            value_first = name == "cast" or (name == "reinterpret" and len(node.args) == 1)
            given = arguments(node, "value dtype" if value_first else "dtype value")
            value, dtype = self.value(given["value"]), self.dtype(given["dtype"])
            if _OPERATIONS[name] == "cast":
                return const(value, dtype) if type(value) is float and dtype.is_float else cast(held(value), dtype)
            return bitcast(convert(value, I32) if is_narrow(value) and dtype.bits == 32 else held(value), dtype)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "astype":
            return cast(held(self.value(node.func.value)), self.dtype(argument(node, "dtype")))
        if name not in _FUNCTIONS:
            raise fail(node, f"refcomp has no function `{dotted(node) or '...'}`")
        arity, build = _FUNCTIONS[name]
        given = arguments(node, " ".join("abc"[:arity]), ignored="dtype")
        return build(*[self.value(given[operand]) for operand in "abc"[:arity]])

    def _literal(self, node: ast.expr, dtype: DType) -> Expr:
        value = self.anything(node)
        if dtype.is_float and isinstance(value, str) and value in ("inf", "-inf", "nan", "-nan"):
            return const(float(value), dtype)
        if not isinstance(value, Value):
            raise fail(node, f"expected a {dtype}")
        return convert(value, dtype)
