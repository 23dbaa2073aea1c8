"""Turns torch's symbolic numbers, which are sympy expressions, into formulas of size parameters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges

from refcomp.spec.dtypes import BOOL, F64, INDEX
from refcomp.spec.expr import DEFAULT_BOUND, Const, Expr, Var, const
from refcomp.spec.identifiers import Names
from refcomp.spec.scalar import Scalar, as_dim, as_expr, product, scalar_op
from refcomp.support.errors import InvalidProgram

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
Number: TypeAlias = Symbolic | int | float


def _folding(name: str) -> Callable[..., Scalar]:
    return lambda *terms: reduce(partial(scalar_op, name), terms)


def _times(*factors: Scalar) -> Scalar:
    """A product of sizes takes the form that `reshape` compares them in."""
    whole = all(factor.dtype is INDEX for factor in factors)
    return Scalar(as_expr(product(map(as_dim, factors)))) if whole else reduce(operator.mul, factors)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.dtype is INDEX and isinstance(exponent.expr, Const) and exponent.expr.value in range(1, 9):
        return _times(*[base] * int(exponent.expr.value))
    return (base.astype(F64) ** exponent.astype(F64)).astype(F64 if F64 in (base.dtype, exponent.dtype) else INDEX)


def _whole(rounding: str) -> Callable[[Scalar], Scalar]:
    return lambda x: scalar_op(rounding, x.astype(F64)).astype(INDEX)


_FOLDED = {"Add": "add", "Max": "max", "Min": "min", "And": "and", "Or": "or", "Equality": "eq", "Unequality": "ne"}
_FOLDED |= {"LessThan": "le", "StrictLessThan": "lt", "GreaterThan": "ge", "StrictGreaterThan": "gt"}
_FOLDED |= {"FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "floormod", "PythonMod": "floormod"}
_UNARY = ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
_FUNCTIONS: Mapping[str, Callable[..., Scalar]] = {
    **{name: _folding(scalar) for name, scalar in _FOLDED.items()},
    **{f"OpaqueUnaryFn_{name}": partial(lambda name, x: scalar_op(name, x.astype(F64)), name) for name in _UNARY},
    **{f"{name}ToInt": _whole(name.lower()) for name in ("Floor", "Ceil", "Trunc", "Round")},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a.astype(F64) / b.astype(F64)),
    "Mul": _times,
    "Abs": abs,
    "Not": operator.invert,
    "Identity": lambda x: x,
    "ToFloat": lambda x: x.astype(F64),
}


def guard_signs(numbers: Iterable[object]) -> bool:
    """Have dynamo guard the sign of each int argument in some numbers. Returns whether that made any a size."""
    sized = False
    for number in (number for number in numbers if isinstance(number, torch.SymInt)):
        known, expr = number.node.shape_env, sympy.sympify(number.node.expr)
        for symbol in expr.free_symbols - set(free_unbacked_symbols(expr)):
            if symbol.is_integer and known.bound_sympy(symbol).lower < 0:
                sized |= bool(known.evaluate_expr(symbol >= 0)) and bool(known.bound_sympy(symbol).lower >= 0)
    return sized


class Symbols:
    """The variable of each symbol. `example` has the sizes that torch traced with, and `unbacked` those from the data.

    `ranges` takes the place of what torch knows about some symbols.
    """

    def __init__(self, ranges: Mapping[sympy.Expr, ValueRanges] | None = None) -> None:
        self.ranges, self.fresh = ranges or {}, Names(())
        self.known: dict[sympy.Basic, Expr] = {}
        self.wholes: dict[sympy.Expr, sympy.Symbol] = {}
        self.example: dict[str, int] = {}
        self.unbacked: set[Var] = set()

    def _variable(self, symbol: sympy.Expr, owner: Symbolic, name: str, extent: bool = False) -> Var:
        span = self.ranges.get(symbol) or owner.node.shape_env.bound_sympy(symbol)
        if not symbol.is_integer or (span.lower < 0 and not extent):
            var = Var(self.fresh(name), INDEX if symbol.is_integer else F64)
        else:  # torch reasons as if an exported size were at least 2, and then accepts less
            least = 0 if span.lower < 0 else 1 if span.lower == 2 and symbol in self.ranges else int(span.lower)
            var = Var(self.fresh(name), INDEX, int(min(span.upper, DEFAULT_BOUND)), least)
        if free_unbacked_symbols(symbol):
            self.unbacked.add(var)
        return var

    def _unknown(self, number: Symbolic) -> list[sympy.Symbol]:
        return [symbol for symbol in self._expr(number).free_symbols if symbol not in self.known]

    def _expr(self, number: Symbolic) -> sympy.Basic:
        expr = sympy.sympify(number.node.expr)
        return expr.subs(self.wholes) if self.wholes else expr

    def give(self, numbers: Iterable[tuple[str, Number]], extents: bool, wholes: bool) -> list[str]:
        """Make variables of what some inputs decide, and return the names of those that decide anything.

        An extent such as `2 * n + 1` decides `n`. With `wholes`, one such as `n * m` is itself a variable.
        """
        deciding = []
        for name, number in numbers:
            if not isinstance(number, SYMBOLIC) or not (unknown := self._unknown(number)):
                continue
            expr, hint = self._expr(number), number.node.hint
            line = expr.as_poly(*unknown) if extents and len(expr.free_symbols) == 1 else None
            if expr.is_Symbol or (line and line.degree() == 1):
                self.known[unknown[0]] = var = self._variable(unknown[0], number, name, extents)
                hint = hint if expr.is_Symbol or not line or hint is None else (hint - line.nth(0)) // line.nth(1)
            elif wholes and expr.is_integer:
                var = self._variable(number.node.expr, number, name, extents)
                self.known[self.wholes.setdefault(expr, sympy.Dummy(integer=True))] = var
            else:
                continue
            if var.bound is not None:
                self.example[var.name] = int(min(max(2 if hint is None else hint, var.least), var.bound))
            deciding.append(name)
        return deciding

    def __call__(self, number: Number) -> Expr:
        """A number as a formula."""
        if isinstance(number, SYMBOLIC):
            return self._converted(self._expr(number), number)
        return const(number, BOOL if isinstance(number, bool) else F64 if isinstance(number, float) else INDEX)

    def _converted(self, expr: sympy.Basic, owner: Symbolic) -> Expr:
        if expr not in self.known:
            if expr.is_Symbol:
                self.known[expr] = self._variable(expr, owner, expr.name)
            elif expr.is_Number or expr in (sympy.true, sympy.false):
                return self(int(expr) if expr.is_Integer else float(expr) if expr.is_Number else bool(expr))
            elif function := _FUNCTIONS.get(type(expr).__name__):
                result = function(*(Scalar(self._converted(part, owner)) for part in expr.args))
                self.known[expr] = as_expr(as_dim(result)) if result.dtype is INDEX else result.expr
            else:
                raise InvalidProgram(f"the symbolic function {type(expr).__name__} is not supported")
        return self.known[expr]
