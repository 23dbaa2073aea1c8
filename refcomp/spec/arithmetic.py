"""What every scalar operation means, on NumPy arrays. Each is defined for all operands, and none warns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from refcomp.spec import elementary
from refcomp.spec.dtypes import BOOL, F32, F64, DType
from refcomp.spec.expr import CHOICES, COMPARISONS, Const, Expr, Op, Var
from refcomp.spec.rounding import NUMPY_HALVES, Array, bits_of, convert, nearest_double, to_odd, two_sum


@dataclass(frozen=True)
class Signature:
    """How many operands an operation takes, and the types they may share. A choice's first operand is a bool."""

    arity: int
    dtypes: frozenset[DType]


ANY = frozenset(DType)
INTS = frozenset(dtype for dtype in DType if dtype.is_int)
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
SIGNATURES: dict[str, Signature] = {
    name: Signature(arity, dtypes)
    for names, arity, dtypes in (
        (("add", "sub", "mul", "div", "mod", "floordiv", "floormod"), 2, INTS | FLOATS),
        (("neg", "abs"), 1, INTS | FLOATS),
        (("min", "max", *COMPARISONS), 2, ANY),
        (("and", "or", "xor"), 2, INTS | {BOOL}),
        (("not",), 1, INTS | {BOOL}),
        (("shl", "shr"), 2, INTS),
        (CHOICES, 3, ANY),
        (("cast",), 1, ANY),
        (("bitcast",), 1, INTS | FLOATS),
        (("fma",), 3, FLOATS),
        (("sqrt", "floor", "ceil", "trunc", "round"), 1, FLOATS),
        ([name for name in elementary.NAMES if name != "pow"], 1, FLOATS),
        (("pow",), 2, FLOATS),
    )
    for name in names
}


@np.errstate(all="ignore")
def apply(name: str, args: Sequence[Array], dtype: DType) -> Array:
    """The operation `name` on arrays that broadcast together. The result, of `dtype`, may be a view of an operand."""
    if name == "cast":
        return np.asarray(convert(args[0], dtype))
    if name == "bitcast":
        return np.asarray(args[0]).view(dtype.numpy)
    if name in CHOICES:
        return np.where(*args)
    if args[0].dtype in NUMPY_HALVES:
        wide = _FLOAT[name](*[arg.astype(np.float32) for arg in args])
        return np.asarray(wide).astype(dtype.numpy, copy=False)
    return np.asarray((_FLOAT if args[0].dtype.kind == "f" else _INTEGER)[name](*args))


def settled(array: Array) -> Any:
    """`array`, or a scalar if it has no axes: and a Python one if it is an index or a bool."""
    if array.ndim:
        return array
    return array.item() if array.dtype.char in "?lq" else array[()]


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of an expression that has no loads. Variables may stand for arrays that broadcast together."""
    if isinstance(expr, Const):
        return expr.value if expr.dtype.numpy.char in "?lq" else expr.dtype.numpy.type(expr.value)
    if isinstance(expr, Var):
        return values[expr]
    assert isinstance(expr, Op)
    return settled(apply(expr.name, [np.asarray(evaluate(arg, values)) for arg in expr.args], expr.dtype))


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return _fma_double(a, b, c)
    product = a.astype(np.float64) * b.astype(np.float64)
    total = np.asarray(product + c)
    # Rounding twice differs from rounding once only if the first lands halfway between two floats. Among normal
    # numbers the low 29 bits show that, and among subnormal ones the second rounding underflows.
    try:
        result = _narrow_unless_tiny(total)
        low = total.view(np.int64)
        if np.left_shift(low, 35, out=low).min(initial=0) != -(1 << 63):
            return result
    except FloatingPointError:
        pass
    return to_odd(*two_sum(product, c.astype(np.float64))).astype(np.float32)


@np.errstate(under="raise")
def _narrow_unless_tiny(x: Array) -> Array:
    return x.astype(np.float32)


def _fma_double(a: Array, b: Array, c: Array) -> Array:
    """Dekker's exact product, then a three-term sum through round-to-odd. Fractions take what is out of their range."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    residue = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    high, low = two_sum(c, product)
    exact = high + to_odd(*two_sum(low, residue))
    finite = np.isfinite(a) & np.isfinite(b)
    ordinary = finite & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(ordinary, exact, np.where(finite & ~np.isfinite(c), c, product + c))
    for at in np.flatnonzero(ordinary & ~(np.isfinite(exact) & (np.abs(product) > 2.0**-900))):
        result.flat[at] = nearest_double(Fraction(a.flat[at]) * Fraction(b.flat[at]) + Fraction(c.flat[at]))
    return result


def _split(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _extremum(pick: np.ufunc, merge_signs: np.ufunc) -> Callable[[Array, Array], Array]:
    def run(a: Array, b: Array) -> Array:
        result, ties = pick(a, b), a == b
        return np.where(ties, merge_signs(bits_of(a), bits_of(b)).view(a.dtype), result) if ties.any() else result

    return run


def _or_dividend(remainder: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda a, b: remainder(a, b) if b.all() else np.where(b == 0, a, remainder(a, b))


@cache
def _program(name: str, dtype: DType) -> tuple[list[Any], list[tuple[int, str, list[int], DType]], int]:
    """An elementary function as registers that hold its constants, operations on them, and the result's register."""
    definition = elementary.definition(name, dtype)
    places: dict[Expr, int] = {param: at for at, param in enumerate(definition.params)}
    registers: list[Any] = [None] * len(places)
    operations = []

    def place(expr: Expr) -> int:
        if expr not in places:
            operands = [place(arg) for arg in expr.args] if isinstance(expr, Op) else []
            places[expr] = len(registers)
            registers.append(np.array(expr.value, expr.dtype.numpy) if isinstance(expr, Const) else None)
            if isinstance(expr, Op):
                operations.append((places[expr], expr.name, operands, expr.dtype))
        return places[expr]

    for var, value in definition.steps:
        places[var] = place(value)
    return registers, operations, place(definition.result)


def _elementary(name: str) -> Callable[..., Array]:
    def run(*args: Array) -> Array:
        constants, operations, last = _program(name, F32 if args[0].dtype == np.float32 else F64)
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        flat = [np.broadcast_to(arg, shape).reshape(-1) for arg in args]
        result = np.empty(flat[0].size, args[0].dtype)
        for start in range(0, result.size, 8192):  # in pieces, so that the temporaries stay in the cache
            registers = [arg[start : start + 8192] for arg in flat] + constants[len(args) :]
            for target, operation, operands, dtype in operations:
                registers[target] = apply(operation, [registers[at] for at in operands], dtype)
            result[start : start + 8192] = registers[last]
        return result.reshape(shape)

    return run


_SHARED: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.absolute,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# NumPy gives 0 for x // 0, wraps MIN // -1, and reads a shift count as unsigned, all as refcomp does.
_INTEGER: dict[str, Callable[..., Array]] = _SHARED | {
    "div": lambda a, b: np.floor_divide(a - np.fmod(a, b), b),
    "mod": _or_dividend(np.fmod),
    "floordiv": np.floor_divide,
    "floormod": _or_dividend(np.remainder),
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
_FLOAT: dict[str, Callable[..., Array]] = _SHARED | {
    "div": np.divide,
    "mod": np.fmod,
    "floordiv": lambda a, b: np.floor(a / b),
    "floormod": lambda a, b: a - np.floor(a / b) * b,
    "min": _extremum(np.minimum, np.bitwise_or),
    "max": _extremum(np.maximum, np.bitwise_and),
    "fma": _fma,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    **{name: _elementary(name) for name in elementary.NAMES},
}
