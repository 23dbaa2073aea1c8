"""What every scalar operation means, on NumPy arrays. Each is defined for all operands, and none warns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np

from refcomp.spec import elementary
from refcomp.spec.dtypes import F32, F64, NUMPY_HALVES, Array, DType, bits_of, convert, nearest_double, to_odd, two_sum
from refcomp.spec.expr import CHOICES, COMPARISONS, Const, Expr, Op, Var

Function = Callable[..., Array]
ANY = frozenset(DType)
INTS = frozenset(dtype for dtype in DType if dtype.is_int)
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
NUMBERS, BITS = INTS | FLOATS, INTS | {DType.BOOL}
_PIECE = 8192
"""An elementary function takes so many elements at a time, so that its temporaries stay in the cache."""


@dataclass(frozen=True)
class Signature:
    """How many operands an operation takes, the types that they may share, and what it computes.

    A choice's first operand is a bool. On floats it is `on_floats`, if that is given.
    """

    arity: int
    dtypes: frozenset[DType]
    compute: Function
    on_floats: Function | None = None


def _apply(name: str, args: Sequence[Array], dtype: DType) -> Array:
    """The operation `name` on arrays that broadcast together. The result, of `dtype`, may be a view of an operand."""
    entry = SIGNATURES[name]
    if name in ("cast", "bitcast"):
        return np.asarray(entry.compute(args[0], dtype))
    if args[0].dtype in NUMPY_HALVES:  # computed in float32, and then rounded
        wide = (entry.on_floats or entry.compute)(*[arg.astype(np.float32) for arg in args])
        return np.asarray(wide).astype(dtype.numpy, copy=False)
    return np.asarray((entry.on_floats if entry.on_floats and args[0].dtype.kind == "f" else entry.compute)(*args))


apply = np.errstate(all="ignore")(_apply)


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
    product = a.astype(np.float64) * b.astype(np.float64)  # exact: 48 bits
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
    # With a zero or an infinity nothing rounds, but a finite product that overflows must not cancel an infinite c.
    result = np.where(ordinary, exact, np.where(finite & ~np.isfinite(c), c, product + c))
    for at in np.flatnonzero(ordinary & ~(np.isfinite(exact) & (np.abs(product) > 2.0**-900))):
        result.flat[at] = nearest_double(Fraction(a.flat[at]) * Fraction(b.flat[at]) + Fraction(c.flat[at]))
    return result


def _split(x: Array) -> tuple[Array, Array]:
    """Veltkamp's splitting: two halves of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _extremum(pick: np.ufunc, merge_signs: np.ufunc) -> Function:
    """IEEE 754's minimum or maximum. NumPy takes either of two zeros, so a tie merges the bits: -0.0 is the lower."""

    def run(a: Array, b: Array) -> Array:
        result, ties = pick(a, b), a == b
        return np.where(ties, merge_signs(bits_of(a), bits_of(b)).view(a.dtype), result) if ties.any() else result

    return run


def _or_dividend(remainder: np.ufunc) -> Function:
    """x % 0 is x, so that x == x // y * y + x % y holds for every y."""
    return lambda a, b: remainder(a, b) if b.all() else np.where(b == 0, a, remainder(a, b))


@cache
def _literal(constant: Const) -> Array:
    return np.array(constant.value, constant.dtype.numpy)


def _elementary(name: str, *args: Array) -> Array:
    """Runs the straight-line code that `elementary` defines, which is also what the back ends compile."""
    definition = elementary.definition(name, F32 if args[0].dtype == np.float32 else F64)
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    flat = [np.broadcast_to(arg, shape).reshape(-1) for arg in args]
    result = np.empty(flat[0].size, args[0].dtype)
    for start in range(0, result.size, _PIECE):
        values: dict[Expr, Array] = {x: arg[start:][:_PIECE] for x, arg in zip(definition.params, flat, strict=True)}
        for var, step in definition.steps:
            operands = [_literal(arg) if type(arg) is Const else values[arg] for arg in step.args]
            values[var] = _apply(step.name, operands, step.dtype)
        result[start:][:_PIECE] = values[definition.result]
    return result.reshape(shape)


_RELATIONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
# NumPy gives 0 for x // 0, wraps MIN // -1, and reads a shift count as unsigned, all as refcomp does.
SIGNATURES: dict[str, Signature] = {
    "add": Signature(2, NUMBERS, np.add),
    "sub": Signature(2, NUMBERS, np.subtract),
    "mul": Signature(2, NUMBERS, np.multiply),
    "div": Signature(2, NUMBERS, lambda a, b: np.floor_divide(a - np.fmod(a, b), b), np.divide),
    "mod": Signature(2, NUMBERS, _or_dividend(np.fmod), np.fmod),
    "floordiv": Signature(2, NUMBERS, np.floor_divide, lambda a, b: np.floor(a / b)),
    "floormod": Signature(2, NUMBERS, _or_dividend(np.remainder), lambda a, b: a - np.floor(a / b) * b),
    "neg": Signature(1, NUMBERS, np.negative),
    "abs": Signature(1, NUMBERS, np.absolute),
    "min": Signature(2, ANY, np.minimum, _extremum(np.minimum, np.bitwise_or)),
    "max": Signature(2, ANY, np.maximum, _extremum(np.maximum, np.bitwise_and)),
    **{name: Signature(2, ANY, relation) for name, relation in zip(COMPARISONS, _RELATIONS, strict=True)},
    "and": Signature(2, BITS, np.bitwise_and),
    "or": Signature(2, BITS, np.bitwise_or),
    "xor": Signature(2, BITS, np.bitwise_xor),
    "not": Signature(1, BITS, np.invert),
    "shl": Signature(2, INTS, np.left_shift),
    "shr": Signature(2, INTS, np.right_shift),
    **dict.fromkeys(CHOICES, Signature(3, ANY, np.where)),
    "cast": Signature(1, ANY, convert),
    "bitcast": Signature(1, NUMBERS, lambda x, dtype: np.asarray(x).view(dtype.numpy)),
    "fma": Signature(3, FLOATS, _fma),
    "sqrt": Signature(1, FLOATS, np.sqrt),
    **{name: Signature(1, FLOATS, rounding) for name, rounding in _ROUNDINGS.items()},
    **{name: Signature(1, FLOATS, partial(_elementary, name)) for name in elementary.NAMES if name != "pow"},
    "pow": Signature(2, FLOATS, partial(_elementary, "pow")),
}
