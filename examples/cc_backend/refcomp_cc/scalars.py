"""refcomp's scalar operations in C, with no undefined behaviour at their edges."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from refcomp.backend import ELEMENTARY, Const, DType, Expr, Op, Var, definition

HALVES = {DType.F16: 10, DType.BF16: 7}
"""These are held as their bits. Each has this many in its fraction."""
FLOATS = {DType.F32: "float", DType.F64: "double"}

ANY = {"eq": "a == b", "ne": "a != b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
INTEGER = ANY | {
    "add": "WIDE(a) + b",
    "sub": "WIDE(a) - b",
    "mul": "WIDE(a) * b",
    "neg": "-WIDE(a)",
    "abs": "a < 0 ? -WIDE(a) : a",
    "div": "b == 0 ? 0 : MINUS_ONE(b) ? -WIDE(a) : a / b",
    "mod": "b == 0 ? a : MINUS_ONE(b) ? 0 : a % b",
    "floordiv": "b == 0 ? 0 : MINUS_ONE(b) ? -WIDE(a) : a / b - ROUNDED_UP(a, b)",
    "floormod": "b == 0 ? a : MINUS_ONE(b) ? 0 : a % b + ROUNDED_UP(a, b) * b",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "shl": "WIDE(b) < 8 * sizeof a ? WIDE(a) << b : 0",
    "shr": "WIDE(b) < 8 * sizeof a ? a >> b : a < 0 ? -1 : 0",
}
BOOLEAN = INTEGER | {"not": "!a"}
FLOAT = ANY | {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-a",
    "abs": "fabs(a)",
    "mod": "fmod(a, b)",
    "floordiv": "floor(a / b)",
    "floormod": "a - floor(a / b) * b",
    "min": "a < b || a != a || (a == b && signbit(a)) ? a : b",
    "max": "a > b || a != a || (a == b && !signbit(a)) ? a : b",
    "fma": "fma(a, b, c)",
    "sqrt": "sqrt(a)",
    "floor": "floor(a)",
    "ceil": "ceil(a)",
    "trunc": "trunc(a)",
    "round": "rint(a)",
}


def c_type(dtype: DType) -> str:
    """The C type that holds a dtype."""
    return FLOATS.get(dtype) or ("uint16_t" if dtype in HALVES else "uint8_t" if dtype is DType.BOOL else f"{dtype}_t")


def literal(const: Const) -> str:
    """A constant, exactly."""
    value, dtype = const.value, const.dtype
    if dtype in HALVES:
        text = hex(np.array(value, dtype.numpy).view(np.uint16).item())
    elif dtype in FLOATS:
        text = "NAN" if math.isnan(value) else float(value).hex().replace("inf", "INFINITY")
    else:
        text = f"{int(value)}ull"
    return f"({c_type(dtype)}){text}"


def _cast(source: DType, result: DType) -> str:
    value = f"widen(a, {HALVES[source]})" if source in HALVES else "a"
    if result is DType.BOOL:
        return f"{value} != 0"
    if result in HALVES:
        return f"narrow({value}, {HALVES[result]})"
    if result.is_int and source.is_float:
        return f"saturate({value}, {result.lowest}.0L, {result.highest}.0L)"
    return value


class Scalars:
    """Writes each operation that is used as a small C function, after those that it calls."""

    def __init__(self) -> None:
        self.functions: dict[str, str] = {}

    def apply(self, op: Op, operands: Sequence[str]) -> str:
        """The C for an operation, given that of its operands."""
        if op.name in ("select", "if_then_else"):
            return "({} ? {} : {})".format(*operands)
        source = op.args[0].dtype
        name = f"{op.name}_{source}_{op.dtype}" if op.name in ("cast", "bitcast") else f"{op.name}_{source}"
        if name not in self.functions:
            params = [Var(letter, source) for letter in "abc"[: len(operands)]]
            head = f"static {c_type(op.dtype)} {name}({', '.join(f'{c_type(source)} {x.name}' for x in params)})"
            self.functions[name] = f"{head} {{ {self._body(op.name, params, op.dtype)} }}"
        return f"{name}({', '.join(operands)})"

    def _body(self, name: str, params: Sequence[Var], result: DType) -> str:
        source = params[0].dtype
        if name == "bitcast":
            return f"{c_type(result)} same; memcpy(&same, &a, sizeof a); return same;"
        if name == "cast":
            return f"return {_cast(source, result)};"
        if source in HALVES:
            operands = tuple(Op("cast", (param,), DType.F32) for param in params)
            wide = Op(name, operands, DType.F32 if result is source else result)
            return f"return {self._expr(Op('cast', (wide,), result))};"
        if name in ELEMENTARY:  # not the C library's, whose last bits differ
            code = definition(name, source)
            steps = [*zip(code.params, params, strict=True), *code.steps]
            lines = [f"{c_type(var.dtype)} {var.name} = {self._expr(value)};" for var, value in steps]
            return "\n    ".join([*lines, f"return {self._expr(code.result)};"])
        return f"return {(FLOAT if source.is_float else INTEGER if source.is_int else BOOLEAN)[name]};"

    def _expr(self, expr: Expr) -> str:
        """An expression of a definition, whose names are refcomp's own."""
        match expr:
            case Op():
                return self.apply(expr, [self._expr(arg) for arg in expr.args])
            case Const():
                return literal(expr)
            case Var(name):
                return name
        raise TypeError(f"{expr} is not in a definition")
