"""The `T.` functions of scalars and vectors. Those that the IR lacks are written with the operations that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from refcomp.spec.arithmetic import SIGNATURES
from refcomp.spec.dtypes import BOOL, I32, INDEX, DType, as_dtype
from refcomp.spec.expr import Const, Expr, bitcast, cast, const, op
from refcomp.spec.limits import MAX_DEPTH, MAX_LANES
from refcomp.spec.text.spelling import SPELLINGS
from refcomp.spec.text.values import (
    Narrow,
    Value,
    at_lane,
    broadcast,
    convert,
    held,
    is_narrow,
    lane,
    lanes_of,
    operate,
    truth,
    type_of,
)
from refcomp.support.errors import InvalidProgram

OPERATIONS = {name: name for name in SIGNATURES} | {call: name for name, x in SPELLINGS.items() for call in x.calls}


def typed(value: Value) -> Expr:
    """A value in the type that TVM gives it."""
    return convert(value, type_of(value))


def known(value: Value, what: str) -> int:
    """An integer that must be a constant."""
    number = value.value if isinstance(value, Const) else value
    if not isinstance(number, int):
        raise InvalidProgram(f"{what} must be a constant integer")
    return int(number)


def _ceildiv(left: Value, right: Value) -> Value:
    if isinstance(left, int) and isinstance(right, int) and right > 0:
        return -(-left // right)
    return operate("floordiv", operate("sub", operate("add", left, right), 1), right)


def _requantize(x: Value, y: Value, left: Value, right: Value, q: Value, shifts_left: Value, *_: Value) -> Value:
    """`(x << left) * y` over `2 ** (q + right)`, in int64, with halves rounded up."""
    if not all(type_of(value).is_int for value in (x, y, left, right, q)):
        raise InvalidProgram("q_multiply_shift takes integers")
    wide, factor, up, down = (convert(value, INDEX) for value in (x, y, left, right))
    down += convert(q, INDEX)
    product = op("shl", wide, up if shifts_left is True else op("select", truth(shifts_left), up, 0)) * factor
    return cast(op("shr", product + op("shl", 1, down - 1), down), I32)


def _q_multiply_shift(x: Value, y: Value, q: Value, shift: Value) -> Value:
    if isinstance(shift, int):
        return _requantize(x, y, max(shift, 0), max(-shift, 0), q, True)
    return _requantize(x, y, operate("max", shift, 0), operate("max", operate("neg", shift), 0), q, True)


def _bits(value: Value) -> Expr:
    if not (dtype := type_of(value)).is_int:
        raise InvalidProgram(f"only an integer's bits can be counted, but this is {dtype}")
    return cast(typed(value), as_dtype(f"uint{dtype.bits}"))


def _popcount(value: Value) -> Value:
    """Sums of neighbouring bits, pairs and nibbles. The product then adds all the bytes into the top one."""
    x = _bits(value)
    ones = int(x.dtype.highest)
    x -= op("and", op("shr", x, 1), ones // 3)
    x = op("and", x, ones // 5) + op("and", op("shr", x, 2), ones // 5)
    x = op("and", x + op("shr", x, 4), ones // 17)
    return cast(op("shr", x * (ones // 255), x.dtype.bits - 8), type_of(value))


def _clz(value: Value) -> Value:
    """There is a leading zero for each power of two above the value."""
    x = _bits(value)
    terms = [cast(x < 1 << bit, I32) for bit in range(x.dtype.bits)]
    while len(terms) > 1:
        terms = [one + other for one, other in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


def _floats(left: Value, right: Value) -> tuple[Expr, Expr]:
    if not (dtype := type_of(operate("add", left, right))).is_float:
        raise InvalidProgram(f"this function is not defined on {dtype}; cast the operands")
    return convert(left, dtype), convert(right, dtype)


def _has_sign(x: Expr) -> Expr:
    return bitcast(x, as_dtype(f"int{x.dtype.bits}")) < 0


def _copysign(magnitude: Value, sign: Value) -> Expr:
    x, y = _floats(magnitude, sign)
    return op("select", _has_sign(y), -op("abs", x), op("abs", x))


def _atan2(rise: Value, run: Value) -> Value:
    """The angle in the first octant, reflected. Two zeros or two infinities have no quotient, so ties go apart."""
    y, x = _floats(rise, run)
    high, wide = op("abs", y), op("abs", x)
    ratio = op("select", op("eq", high, wide), cast(high > 0, x.dtype), op("min", high, wide) / op("max", high, wide))
    angle = op("atan", ratio)
    angle = op("select", high > wide, math.pi / 2 - angle, angle)
    return _copysign(op("select", _has_sign(x), math.pi - angle, angle), y)


def _scalars(*values: Value) -> None:
    if lanes_of(map(held, values)) > 1:
        raise InvalidProgram("a vector is made of scalars, not of vectors")


def ramp(base: Value, stride: Value, count: Value) -> Value:
    """`base`, `base + stride`, and so on."""
    _scalars(base, stride)
    each = Narrow(lane(known(count, "the number of lanes")))
    return operate("add", base, each if stride == 1 else operate("mul", each, stride))


def _broadcast(value: Value, count: Value) -> Value:
    _scalars(value)
    lanes = known(count, "the number of lanes")
    return Narrow(broadcast(held(value), lanes)) if is_narrow(value) else broadcast(typed(value), lanes)


def reinterpret(value: Expr, dtype: DType, lanes: int) -> Expr:
    """The same bits as a vector of another length, or as a scalar. The first lane is the lowest."""
    wide, narrow, each = value.dtype.bits, dtype.bits, lane(lanes)
    if wide == narrow or wide * lanes_of(value) != narrow * lanes or BOOL in (dtype, value.dtype):
        return bitcast(value, dtype)
    bits, unsigned = bitcast(value, as_dtype(f"uint{wide}")), as_dtype(f"uint{narrow}")
    if ratio := wide // narrow:
        part = op("shr", at_lane(bits, each // ratio), cast(each % ratio * narrow, bits.dtype))
        return bitcast(cast(part, unsigned), dtype)
    parts = [cast(at_lane(bits, each * (narrow // wide) + at), unsigned) for at in range(narrow // wide)]
    return bitcast(reduce(lambda high, low: op("or", op("shl", high, wide), low), parts[::-1]), dtype)


def shuffle(vectors: Sequence[Value], picks: Sequence[Value]) -> Expr:
    """Some of the lanes of vectors that are put end to end."""
    if sum(lanes_of(held(vector)) for vector in vectors) > MAX_LANES or len(picks) > MAX_DEPTH:
        raise InvalidProgram(f"a shuffle picks at most {MAX_DEPTH} of {MAX_LANES:,} lanes")
    lanes = [(vector, at) for vector in map(typed, vectors) for at in range(lanes_of(vector))]
    places = [known(pick, "a shuffle's index") for pick in picks]
    if not places or not all(0 <= place < len(lanes) for place in places):
        raise InvalidProgram(f"a shuffle picks from the {len(lanes)} lanes that it is given")
    *chosen, last = [at_lane(lanes[place][0], const(lanes[place][1])) for place in places]
    each = lane(len(places))
    return reduce(lambda rest, at: op("select", op("eq", each, at), chosen[at], rest), range(len(chosen)), last)


FUNCTIONS: dict[str, tuple[str, Callable[..., Value]]] = {
    **{call: ("a b c"[: 2 * SIGNATURES[name].arity], partial(operate, name)) for call, name in OPERATIONS.items()},
    "likely": ("a", lambda x: x),
    "isnan": ("a", lambda x: operate("ne", x, x)),
    "isinf": ("a", lambda x: operate("eq", operate("abs", x), math.inf)),
    "isfinite": ("a", lambda x: operate("lt", operate("abs", x), math.inf)),
    "ceildiv": ("a b", _ceildiv),
    "popcount": ("x", _popcount),
    "clz": ("x", _clz),
    "copysign": ("x1 x2", _copysign),
    "atan2": ("x1 x2", _atan2),
    "q_multiply_shift": ("x y q s", _q_multiply_shift),
    "q_multiply_shift_per_axis": ("x y ls rs q is_lshift_required is_rshift_required", _requantize),
    **dict.fromkeys(("Ramp", "ramp"), ("base stride lanes", ramp)),
    **dict.fromkeys(("Broadcast", "broadcast"), ("value lanes", _broadcast)),
}
"""The names of each one's operands, and what it makes of them."""
