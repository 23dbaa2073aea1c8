"""Scalar expressions as CUDA C, with the bits that `spec.arithmetic` defines."""

from __future__ import annotations

import math
import re

import numpy as np

from refcomp.spec import elementary
from refcomp.spec.access import address
from refcomp.spec.affine import Simplifier
from refcomp.spec.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, INDEX, DType
from refcomp.spec.expr import CHOICES, Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.ir import fresh

PRELUDE = r"""typedef signed char int8; typedef short int16; typedef int int32; typedef long long int64;
typedef unsigned char uint8; typedef unsigned short uint16; typedef unsigned uint32; typedef unsigned long long uint64;
typedef uint16 float16; typedef uint16 bfloat16; typedef float float32; typedef double float64;
#define FN static __device__ __forceinline__
#define ANY template <class T> FN
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <class To, class T> FN To bitcast(T x) { To y; memcpy(&y, &x, sizeof y); return y; }
ANY T int_add(T a, T b) { return (uint64)a + (uint64)b; }
ANY T int_sub(T a, T b) { return (uint64)a - (uint64)b; }
ANY T int_mul(T a, T b) { return (uint64)a * (uint64)b; }
ANY T int_neg(T a) { return -(uint64)a; }
ANY T int_abs(T a) { return a < 0 ? int_neg(a) : a; }
ANY T int_div(T a, T b) { return b == 0 ? 0 : b < 0 && b == (T)-1 ? int_neg(a) : a / b; }
ANY T int_mod(T a, T b) { return b == 0 ? a : b < 0 && b == (T)-1 ? 0 : a % b; }
ANY bool inexact(T a, T b) { return b != 0 && int_mod(a, b) != 0 && (a < 0) != (b < 0); }
ANY T int_floordiv(T a, T b) { return int_div(a, b) - inexact(a, b); }
ANY T int_floormod(T a, T b) { return int_mod(a, b) + (inexact(a, b) ? b : 0); }
ANY T int_min(T a, T b) { return a < b ? a : b; }
ANY T int_max(T a, T b) { return a < b ? b : a; }
ANY T int_shl(T a, T b) { return (uint64)b < 8 * sizeof(T) ? (uint64)a << b : 0; }
ANY T int_shr(T a, T b) { return (uint64)b < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0; }
ANY T floordiv(T a, T b) { return floor(a / b); }
ANY T floormod(T a, T b) { return a - floor(a / b) * b; }
FN float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FN float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FN double minimum(double a, double b) { return a != a || a < b || (a == b && bitcast<int64>(a) < 0) ? a : b; }
FN double maximum(double a, double b) { return a != a || a > b || (a == b && bitcast<int64>(b) < 0) ? a : b; }
template <class To, class T> FN To saturate(T x, To low, To high, T past) {
  return x != x ? 0 : x <= (T)low ? low : x >= past ? high : (To)x;
}
FN float from_float16(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FN float from_bfloat16(bfloat16 x) { return __uint_as_float((uint32)x << 16); }
FN float16 to_float16(float x) { float16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
FN bfloat16 to_bfloat16(float x) { bfloat16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
// Rounding to odd and then to a half type rounds once.
ANY float sticky(float cut, T x) { return __uint_as_float(__float_as_uint(cut) | ((T)cut != x)); }
FN float to_odd(double x) { return sticky(__double2float_rz(x), x); }
FN float to_odd(int64 x) { return sticky(__ll2float_rz(x), x); }
FN float to_odd(uint64 x) { return sticky(__ull2float_rz(x), x); }
"""
_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_DIVISIONS = {"div": "/", "floordiv": "/", "mod": "%", "floormod": "%"}
_FLOAT_CALLS = {"mod": "fmod", "abs": "fabs", "round": "rint", "min": "minimum", "max": "maximum"}
_HALVES = (F16, BF16)


class Scalars:
    """Prints the expressions of one source file. `rules` knows the ranges of the variables in scope."""

    def __init__(self) -> None:
        self.rules = Simplifier({})
        self.functions: dict[str, str] = {}
        self.preloaded: dict[Load, str] = {}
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
        return f"{self.name(buffer)}[{self.index(self.rules.simplify(address(buffer, indices)))[0]}]"

    def text(self, expr: Expr) -> str:
        """An expression of the C type that has its dtype's name."""
        if expr.dtype is INDEX:
            code, held = self.index(expr)
            return code if held is I64 else f"(int64){code}"
        return self._general(expr)

    def index(self, expr: Expr) -> tuple[str, DType]:
        """An int64 expression, and the type it is computed in: int32 where it and all its parts provably fit."""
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
                return self.preloaded.get(expr) or self.element(buffer, indices)
            case Op(name, (a, b)) if name in _COMPARE and a.dtype is INDEX:
                return f"({self.index(a)[0]} {_COMPARE[name]} {self.index(b)[0]})"
        assert isinstance(expr, Op)
        args, source = [self.text(arg) for arg in expr.args], expr.args[-1].dtype
        if expr.name in CHOICES:
            return "({} ? {} : {})".format(*args)
        if expr.name == "bitcast":
            return f"bitcast<{expr.dtype}>({args[0]})"
        if source in _HALVES:
            args, source = [f"from_{source}({arg})" for arg in args], F32
        if expr.name == "cast":
            return _cast(args[0], source, expr.dtype)
        if expr.name in _COMPARE:
            return f"({args[0]} {_COMPARE[expr.name]} {args[1]})"
        if not source.is_float:
            return _integer(expr.name, args, source)
        code = self._float(expr.name, args, source)
        return f"to_{expr.dtype}({code})" if expr.dtype in _HALVES else code

    def _float(self, name: str, args: list[str], dtype: DType) -> str:
        if name == "neg":
            return f"(-{args[0]})"
        if name in _INFIX:
            return f"({args[0]} {_INFIX[name]} {args[1]})"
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
    if dtype in _HALVES:
        exact = source is F32 or source.bits <= 16
        return f"to_{dtype}({code})" if exact else f"to_{dtype}(to_odd(({source if source.bits == 64 else I64}){code}))"
    if source.is_float and dtype.is_int:
        limits = _literal(dtype.lowest, dtype), _literal(dtype.highest, dtype), _literal(dtype.highest + 1, source)
        return f"saturate({code}, {', '.join(limits)})"
    return f"({dtype}){code}"
