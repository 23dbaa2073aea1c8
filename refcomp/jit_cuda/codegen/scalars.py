"""Scalar expressions as CUDA C, with the bits that `spec.arithmetic` defines."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from refcomp.spec import elementary
from refcomp.spec.addresses import address
from refcomp.spec.affine import Simplifier
from refcomp.spec.dtypes import BOOL, F32, F64, HALVES, I32, I64, INDEX, DType
from refcomp.spec.expr import CHOICES, Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.fragments import HOLDERS, registers
from refcomp.spec.identifiers import fresh

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()
_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_DIVISIONS = {"div": "/", "floordiv": "/", "mod": "%", "floormod": "%"}
_FLOAT_CALLS = {"mod": "fmod", "abs": "fabs", "round": "rint", "min": "minimum", "max": "maximum"}


class Scalars:
    """Prints the expressions of one source file. `rules` knows the ranges of the variables in scope."""

    def __init__(self) -> None:
        self.rules = Simplifier({})
        self.functions: dict[str, str] = {}
        self._names: dict[Var | Buffer, str] = {}

    def name(self, item: Var | Buffer) -> str:
        """A C name. It ends in an underscore, as no keyword or helper does, and starts with a letter, as no macro."""
        if item not in self._names:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", item.name).strip("_")[:40]
            self._names[item] = fresh(stem if stem[:1].isalpha() else f"v{stem}", self._names.values())
        return self._names[item] + "_"

    def declare(self, var: Var, bounds: tuple[int, int] | None = None) -> str:
        """The declaration of a variable. An index within `bounds` gets 32 bits if they are enough."""
        if var.dtype is INDEX:
            self.rules = Simplifier({**self.rules.ranges, var: bounds or (int(I64.lowest), int(I64.highest))})
        return f"{self._held(var)} {self.name(var)}"

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        """An element, as a place."""
        if buffer.scope in HOLDERS:
            buffer, indices = registers(buffer, indices)
        return f"{self.name(buffer)}[{self.index(self.rules.simplify(address(buffer, indices)))[0]}]"

    def text(self, expr: Expr) -> str:
        """An expression of the C type that has its dtype's name."""
        if expr.dtype is INDEX:
            code, held = self.index(expr)
            return code if held is I64 else f"(int64){code}"
        return self._general(expr)

    def index(self, expr: Expr) -> tuple[str, DType]:
        """An int64 expression, and the type it is computed in: int32 where it and all its parts provably fit."""
        # Signed overflow is undefined in C, so its own operators are used only where intervals rule that out.
        match expr:
            case Const(value) if abs(value) <= I32.highest:
                return f"({value})" if value < 0 else str(value), I32
            case Var():
                return self.name(expr), self._held(expr)
            case Op("add" | "sub" | "mul" | "min" | "max" | "xor" | "and" as name, (a, b)) if self._fits(expr, 62):
                (left, right), held = self._operands(a, b, narrow=self._fits(expr, 31))
                return f"({left} {_INFIX[name]} {right})" if name in _INFIX else f"{name}({left}, {right})", held
            case Op(name, (a, b)) if name in _DIVISIONS and self._least(a) >= 0 and self._least(b) > 0:
                (left, right), held = self._operands(a, b, narrow=True)
                return f"({held})((u{held}){left} {_DIVISIONS[name]} (u{held}){right})", held
        return self._general(expr), I64

    def _operands(self, a: Expr, b: Expr, narrow: bool) -> tuple[list[str], DType]:
        parts = [self.index(a), self.index(b)]
        held = I32 if narrow and all(own is I32 for _, own in parts) else I64
        return [code if own is held else f"(int64){code}" for code, own in parts], held

    def _held(self, var: Var) -> DType:
        """The C type of a variable. A loop's runs to one past its range."""
        return I32 if var.dtype is INDEX and self._fits(var + 1, 31) and self._fits(var, 31) else var.dtype

    def _least(self, expr: Expr) -> float:
        return self.rules.interval(expr)[0]

    def _fits(self, expr: Expr, bits: int) -> bool:
        low, high = self.rules.interval(expr)
        return -(1 << bits) <= low and high < 1 << bits

    def _general(self, expr: Expr) -> str:
        match expr:
            case Const(value, dtype):
                return _literal(value, dtype)
            case Var():
                return self.name(expr)
            case Load(buffer, indices):
                return self.element(buffer, indices)
            case Op(name, (a, b)) if name in _COMPARE and a.dtype is INDEX:
                return f"({self.index(a)[0]} {_COMPARE[name]} {self.index(b)[0]})"
        assert isinstance(expr, Op)
        args, source = [self.text(arg) for arg in expr.args], expr.args[-1].dtype
        if expr.name in CHOICES:
            return "({} ? {} : {})".format(*args)
        if expr.name == "bitcast":
            return f"bitcast<{expr.dtype}>({args[0]})"
        if source in HALVES:  # they are held as their bits, computed in float32, and rounded again
            args, source = [f"from_{source}({arg})" for arg in args], F32
        if expr.name == "cast":
            return _cast(args[0], source, expr.dtype)
        if expr.name in _COMPARE:
            return f"({args[0]} {_COMPARE[expr.name]} {args[1]})"
        if not source.is_float:
            return _integer(expr.name, args, source)
        code = self._float(expr.name, args, source)
        return f"to_{expr.dtype}({code})" if expr.dtype in HALVES else code

    def _float(self, name: str, args: list[str], dtype: DType) -> str:
        if name == "neg":
            return f"(-{args[0]})"
        if name in _INFIX:
            return f"({args[0]} {_INFIX[name]} {args[1]})"
        if (name, dtype) == ("exp2_approx", F32):  # its definition is a model of this instruction
            return f"ex2_approx({args[0]})"
        callee = self._elementary(name, dtype) if name in elementary.NAMES else _FLOAT_CALLS.get(name, name)
        return f"{callee}({', '.join(args)})"

    def _elementary(self, name: str, dtype: DType) -> str:
        callee = f"{name}_{dtype}"
        if callee not in self.functions:
            definition, own = elementary.definition(name, dtype), Scalars()
            head = f"static __device__ {dtype} {callee}({', '.join(map(own.declare, definition.params))}) {{"
            steps = [f"  {own.declare(var)} = {own.text(value)};" for var, value in definition.steps]
            self.functions[callee] = "\n".join([head, *steps, f"  return {own.text(definition.result)};", "}"])
        return callee


def _literal(value: float, dtype: DType) -> str:
    if dtype in (F32, F64) and math.isfinite(value):
        return f"({float(value)!r}{'f' * (dtype is F32)})"
    bits = int(np.array(value, dtype.numpy).view(f"u{dtype.bytes}"))
    if dtype in (F32, F64):
        return f"bitcast<{dtype}>((uint{dtype.bits}){bits:#x})"
    return f"({dtype}){value}" if dtype.is_int and abs(value) <= I32.highest else f"({dtype}){bits:#x}"


def _integer(name: str, args: list[str], dtype: DType) -> str:
    if name == "not":
        return f"!{args[0]}" if dtype is BOOL else f"({dtype})~{args[0]}"
    if name in ("and", "or", "xor"):
        return f"({dtype})({args[0]} {_INFIX[name]} {args[1]})"
    return f"int_{name}<{dtype}>({', '.join(args)})"


def _cast(code: str, source: DType, dtype: DType) -> str:
    if dtype is BOOL:
        return f"({code} != 0)"
    if dtype in HALVES:
        # Rounding to nearest twice can be wrong, so a wider source goes to float32 by rounding to odd.
        exact = source is F32 or source.bits <= 16
        return f"to_{dtype}({code})" if exact else f"to_{dtype}(to_odd(({source if source.bits == 64 else I64}){code}))"
    if source.is_float and dtype.is_int:
        limits = _literal(dtype.lowest, dtype), _literal(dtype.highest, dtype), _literal(dtype.highest + 1, source)
        return f"saturate({code}, {', '.join(limits)})"
    return f"({dtype}){code}"
