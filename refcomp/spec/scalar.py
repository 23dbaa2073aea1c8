"""Expressions with Python's operators, from which `te` and operators describe elements and extents.

Extents are formulas of size parameters, so that one compiled kernel serves every size in a range. Python's `min`,
`max` and `if` must know which side holds, and raise `Undecided` if that differs from size to size. `smallest` and
`largest` keep both sides instead. Where the ranges settle the matter, they give what Python's would.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np

from refcomp.spec.access import reads_memory
from refcomp.spec.affine import Ranges, Simplifier, greatest, linear, simplify
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, F32, I32, INDEX, DType, DTypeLike, as_dtype
from refcomp.spec.expr import CHOICES, FALSE, TRUE, Const, Expr, Op, Var, cast, const, index, only_sizes, op, variables
from refcomp.spec.limits import excess
from refcomp.spec.node import find
from refcomp.support.errors import InvalidProgram

MAX_TRIALS = 1 << 18
"""The most combinations of sizes that `decide` tries."""
_WHOLE_BODY = "a reduction must be the whole body of its te.compute"
DEFINING = ContextVar("defining", default=False)
"""Whether an operator's definition is running. It follows the rules here, whichever dialect its tensors come from."""


@contextmanager
def defining() -> Iterator[None]:
    """Run an operator's definition."""
    token = DEFINING.set(True)
    try:
        yield
    finally:
        DEFINING.reset(token)


class Undecided(InvalidProgram):
    """A shape needs the value of an expression, which differs within the ranges of its size parameters."""

    def __init__(self, expr: Expr) -> None:
        super().__init__(f"a shape depends on {expr}, which the bounds of its size parameters do not settle")
        self.expr = expr

    @property
    def question(self) -> Expr:
        """What narrower ranges should settle first.

        No ranges but single sizes make `min(n, 100) == m`. Once `n <= 100` is settled it may be `n == m`, which can be
        solved. So a question about several sizes waits for the side of each clamp in it.
        """
        clamps = [node for node in find(self.expr, Op) if node.name in ("min", "max") and len(variables(self.expr)) > 1]
        sides = (decide(op("le", *clamp.args), {}) for clamp in clamps)
        return next((side for side in sides if not isinstance(side, Const)), self.expr)


def decide(expr: Expr, ranges: Ranges) -> Expr:
    """An expression of size parameters, simplified. An integer or bool that is the same at each size is a constant.

    Trying every size is exact. Where there are too many, only a comparison is decided, and only if it has a proof.
    """
    rules = Simplifier(ranges)
    expr = rules.simplify(expr)
    spans = {var: ranges.get(var, (var.least, var.bound or 0)) for var in variables(expr)}
    if not spans or expr.dtype.is_float:
        return expr
    if math.prod(high - low + 1 for low, high in spans.values()) > MAX_TRIALS:
        claims = {TRUE: expr, FALSE: op("not", expr)} if expr.dtype is BOOL else {}
        return next((answer for answer, claim in claims.items() if rules.proves(claim)), expr)
    grid = dict(zip(spans, np.ix_(*(np.arange(low, high + 1) for low, high in spans.values())), strict=True))
    found = np.asarray(evaluate(expr, grid))
    return const(found.flat[0].item(), expr.dtype) if found.min() == found.max() else expr


def _binary(name: str, swapped: bool = False) -> Callable[[Scalar, object], Scalar]:
    def method(self: Scalar, other: object) -> Scalar:
        if not isinstance(other, Scalar | Expr | int | float | np.number | np.bool_):
            return NotImplemented
        return scalar_op(name, other, self) if swapped else scalar_op(name, self, other)

    return method


class Scalar:
    """An expression with Python's operators. Only one that the bounds of size parameters settle has a truth value."""

    __array_ufunc__ = None

    def __init__(self, expr: Expr) -> None:
        if expr.children and (reason := excess(expr)):
            raise InvalidProgram(f"{reason}; reduce over an axis, or give a part a te.compute of its own")
        self.expr = expr
        self.dtype = expr.dtype

    @staticmethod
    def dialect(name: str, operands: Sequence[object]) -> Scalar | None:
        """An operation under a subclass's own rules for types, which hold wherever one of its scalars takes part."""
        return None

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("floormod"), _binary("floormod", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __eq__, __ne__, equal = _binary("eq"), _binary("ne"), _binary("eq")  # type: ignore[assignment]  # as in NumPy

    def __neg__(self) -> Scalar:
        return scalar_op("neg", self)

    def __abs__(self) -> Scalar:
        return scalar_op("abs", self)

    def __invert__(self) -> Scalar:
        return scalar_op("not", self)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __repr__(self) -> str:
        return str(self.expr)

    def _settled(self, expr: Expr) -> int:
        if reads_memory(expr) or not only_sizes(expr):
            raise InvalidProgram(
                f"{self} has no value until the program runs; "
                "write te.if_then_else, te.all, te.any, te.min or te.max for Python's if, and, or, min or max"
            )
        if isinstance(expr, Op) and expr.name in ("eq", "ne") and expr.args[0] == expr.args[1]:
            return expr.name == "eq"
        value = decide(expr, {})
        if not isinstance(value, Const):
            raise Undecided(value)
        return value.value

    def __bool__(self) -> bool:
        return bool(self._settled(self.expr if self.dtype is BOOL else op("ne", self.expr, 0)))

    def __index__(self) -> int:
        return int(self._settled(index(self.expr)))

    def astype(self, dtype: DTypeLike) -> Scalar:
        """This value converted to `dtype`."""
        return Scalar(cast(self.expr, as_dtype(dtype)))


Dim = int | Scalar
"""An extent: an int, or a formula of size parameters."""
Condition = bool | Scalar
"""A comparison of extents. Asking for its truth raises `Undecided` if that differs from size to size."""


def _wider(a: DType, b: DType) -> DType:
    """The type in which two operands meet, as in TVM: a float over an integer, then the wider, then the unsigned."""
    if a is not b and a.is_float and b.is_float and a.bits == b.bits:
        return F32
    return max(a, b, key=lambda dtype: (dtype.is_float, dtype is not BOOL, dtype.bits, not dtype.is_signed))


def as_expr(value: object, dtype: DType | None = None) -> Expr:
    """A Scalar's expression, or a number as a literal of `dtype`."""
    if isinstance(value, Scalar | Expr):
        return value.expr if isinstance(value, Scalar) else value
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, int | float):
        hint = f"; {_WHOLE_BODY}" if isinstance(value, Reduction) else ""
        raise InvalidProgram(f"expected a scalar expression, not a {type(value).__name__}{hint}")
    return const(number, dtype or (BOOL if isinstance(number, bool) else INDEX if isinstance(number, int) else F32))


def plain(value: object) -> Expr:
    """A value that nothing else gives a type. As in TVM, an integer is an int32 if it fits."""
    return as_expr(value, I32 if type(value) is int and I32.lowest <= value <= I32.highest else None)


def scalar_op(name: str, *operands: object) -> Scalar:
    """A scalar operation whose operands are first brought to one type."""
    for value in operands:
        if isinstance(value, Scalar) and (result := value.dialect(name, operands)) is not None:
            return result
    condition, values = (operands[:1], operands[1:]) if name in CHOICES else ((), operands)
    if not values:
        raise InvalidProgram(f"{name} is given no operand")
    typed = [value.dtype for value in values if isinstance(value, Scalar | Expr)]
    if not any(dtype.is_float for dtype in typed) and any(isinstance(value, float | np.floating) for value in values):
        typed.append(F32)
    literals = (plain(value) if name in CHOICES else as_expr(value) for value in values)
    dtype = reduce(_wider, typed or [literal.dtype for literal in literals])
    args = [cast(as_expr(value, dtype), dtype) for value in values]
    if dtype.is_int and name in ("add", "sub", "mul"):  # drop `+ 0` and `* 1`; for a float, -0 + 0 is not -0
        neutral = const(int(name == "mul"), dtype)
        if args[1] == neutral or (args[0] == neutral and name != "sub"):
            return Scalar(args[0] if args[1] == neutral else args[1])
    return Scalar(op(name, *(cast(as_expr(value), BOOL) for value in condition), *args))


def as_dim(value: object) -> Dim:
    """An extent in its simplest form: an int where it is constant."""
    if type(value) is int or (type(value) is float and value.is_integer()):  # TVM's users write `n / 32`
        return int(value)
    expr = simplify(index(as_expr(value)), {})
    return expr.value if isinstance(expr, Const) else Scalar(expr)


def as_shape(extents: Iterable[Dim | Expr]) -> tuple[Dim, ...]:
    """Some extents, each in its simplest form."""
    return tuple(map(as_dim, extents))


def surely(condition: Condition) -> bool:
    """Whether a condition on extents holds at every size."""
    try:
        return bool(condition)
    except InvalidProgram:
        return False


@dataclass(frozen=True, eq=False)
class Reduction:
    """What `te.sum` and its kin return: start at `init`, and apply `update` at each point of `axes` in order.

    One that carries several values has a tuple for `init`, and its `update` takes them all and returns a tuple.
    """

    axes: tuple[ReduceAxis, ...]
    init: Any
    update: Callable[..., Any]

    def _misused(self, *_: object) -> NoReturn:
        raise InvalidProgram(_WHOLE_BODY)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = astype = _misused


class Local(Var):
    """A variable that equals only itself, so that its name is free until a func is made."""


class IterVar(Scalar):
    """An index that runs over `length` values from `start`. `loop` identifies it."""

    length = property(lambda self: as_dim(self.extent))

    def __init__(self, loop: Expr, start: object, extent: Expr) -> None:
        self.loop, self.extent, self.var = loop, extent, self
        super().__init__(scalar_op("add", loop, start).expr)


class ReduceAxis(IterVar):
    """An index that a reduction runs over."""

    loop: Local


def _factors(extent: Expr) -> tuple[int, list[Expr]]:
    """An extent as a constant times some factors, in a form that does not depend on how it was multiplied out."""
    form = linear(extent, {})
    scale = math.gcd(form.offset, *form.terms.values())
    if not form.terms:
        return form.offset, []
    match rest := form.divide(scale)[0].expr():
        case Op("mul", (left, right)):
            (first, these), (second, those) = _factors(left), _factors(right)
            return scale * first * second, these + those
    return scale, [rest]


def _factorised(extents: Iterable[Dim]) -> tuple[int, Counter[Expr]]:
    parts = [(extent, []) if isinstance(extent, int) else _factors(extent.expr) for extent in as_shape(extents)]
    return math.prod(scale for scale, _ in parts), Counter(factor for _, factors in parts for factor in factors)


def _multiplied(factors: Counter[Expr], scale: int) -> Dim:
    return math.prod(map(Scalar, sorted(factors.elements(), key=str))) * scale


def product(extents: Iterable[Dim], over: Iterable[Dim] = ()) -> Dim:
    """The number of elements in a shape, divided by that in `over` and rounded down."""
    extents, over = tuple(extents), tuple(over)
    if not over and all(type(n) is int for n in extents):
        return math.prod(extents)
    (scale, above), (divisor, below) = _factorised(extents), _factorised(over)
    # Factors cancel before the division, so that (batch * 12 * n) / (batch * 4) is 3 * n even if batch may be 0.
    common = math.gcd(scale, divisor) or 1
    return as_dim(_multiplied(above - below, scale // common) // _multiplied(below - above, divisor // common))


_MAX_DENOMINATOR = 1 << 16
"""A float stands for the nearest fraction with no larger a denominator: 0.60000002 for 3/5."""


def _extreme(name: str, beats: Callable[[Dim, Dim], Condition], extents: Iterable[Dim]) -> Dim:
    kept: list[Dim] = []
    # The order makes equal sets of extents give equal formulas, and lets a constant win a tie.
    for extent in sorted(as_shape(extents), key=lambda n: "" if isinstance(n, int) else str(n)):
        if not any(surely(beats(other, extent)) for other in kept):
            kept = [extent, *(other for other in kept if not surely(beats(extent, other)))]
    return as_dim(reduce(partial(scalar_op, name), kept))


def smallest(*extents: Dim) -> Dim:
    """The minimum of some extents, without those that are never below another."""
    return _extreme("min", operator.le, extents)


def largest(*extents: Dim) -> Dim:
    """The maximum of some extents, without those that are never above another."""
    return _extreme("max", operator.ge, extents)


def greatest_of(extent: Dim) -> int:
    """The most that an extent can be."""
    return greatest(as_expr(extent), {})


def ceil_div(extent: Dim, divisor: int) -> Dim:
    """A quotient, rounded up."""
    return as_dim((extent - 1) // divisor + 1)


def _ratio(expr: Expr) -> tuple[Dim, Dim]:
    """A numerator and a denominator that an expression would equal if floats did not round."""
    match expr:
        case Const(value) if math.isfinite(value):
            return Fraction(value).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
        case Op("add" | "sub" | "mul" | "div" as name, (left, right), dtype) if dtype.is_float:
            (a, b), (c, d) = _ratio(left), _ratio(right)
            tops = {"add": a * d + c * b, "sub": a * d - c * b, "mul": a * c, "div": a * d}
            return tops[name], b * (c if name == "div" else d)
        case Op("cast", (value,), dtype) if dtype.is_float:
            return _ratio(value)
        case Op("cast" | "floor" | "ceil" as name, (value,)):
            top, bottom = _ratio(value)
            return (top + bottom - 1 if name == "ceil" else top) // bottom, 1
    return Scalar(cast(expr, INDEX)), 1


def without_floats(extent: Scalar) -> Dim:
    """An extent that is cast from floats, such as `int(float(n) * 0.6)`, as an integer formula: `3 * n // 5`.

    Nothing can be proved about a float. So the formula is a guess, which is compared with the extent at every size.
    """
    guess = as_dim(_ratio(extent.expr)[0])
    exact = not any(node.dtype.is_float for node in find(as_expr(guess), Expr)) and extent == guess
    return guess if exact else int(extent)
