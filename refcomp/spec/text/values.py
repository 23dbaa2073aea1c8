"""TVMScript's scalars and vectors, with the conversions that TVM's types imply.

The IR has no vectors. While text is read, a vector is a scalar expression of a variable that stands for the lane:
`T.Ramp(i, 2, 4)` is `i + lane(4) * 2`. So every scalar operation works on vectors, and a store becomes a loop.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from refcomp.spec.arithmetic import SIGNATURES
from refcomp.spec.dtypes import BF16, BOOL, F32, I32, INDEX, DType
from refcomp.spec.expr import BITWISE, CHOICES, ONE, ZERO, Const, Expr, Op, Var, cast, const, op, variables
from refcomp.spec.limits import MAX_LANES
from refcomp.spec.node import Node, Tree, rewrite
from refcomp.support.errors import InvalidProgram

_LANE = "#lane"


@dataclass(frozen=True)
class Narrow:
    """An index expression, held in int64, whose type in TVM is int32. That matters where it meets data."""

    expr: Expr


class Named(int):
    """An integer that a func has given a name. It is known now, but it is an int32 whatever it meets."""


Value = Expr | Narrow | int | float
"""A Python number is a literal that has no type yet."""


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


def widened(index: Expr, narrow: bool) -> Value:
    """An int64 of the IR, which to TVM is an int32 if it is `narrow`."""
    return Narrow(index) if narrow else index


def plus(left: Expr, right: Expr) -> Expr:
    """A sum of indices, with constants folded."""
    if isinstance(left, Const) and isinstance(right, Const):
        return const(left.value + right.value)
    return right if left == ZERO else left if right == ZERO else left + right


def minus(left: Expr, right: Expr) -> Expr:
    """A difference of indices, with constants folded."""
    if isinstance(left, Const) and isinstance(right, Const):
        return const(left.value - right.value)
    return left if right == ZERO else left - right


def times(left: Expr, right: Expr) -> Expr:
    """A product of indices, with constants folded."""
    return right if left == ONE else left if right == ONE or left == ZERO else left * right


def lane(count: int) -> Expr:
    """Which lane of a vector of `count` is meant."""
    if not 0 < count <= MAX_LANES:
        raise InvalidProgram(f"a vector has from 1 to {MAX_LANES:,} lanes, not {count}")
    return Var(f"{_LANE}{count}") if count > 1 else ZERO


def lanes_of(tree: Node | Iterable[Node]) -> int:
    """How many lanes the vectors in a tree have, or 1 if there are none."""
    counts = sorted(int(var.name.removeprefix(_LANE)) for var in variables(tree) if var.name.startswith(_LANE))
    if len(counts) > 1:
        raise InvalidProgram(f"this mixes vectors of {counts[0]} and {counts[1]} lanes")
    return counts[0] if counts else 1


def broadcast(value: Expr, count: int) -> Expr:
    """The same value in each lane. The operation only records how many there are, until `at_lane` drops it."""
    return Op("broadcast", (value, lane(count)), value.dtype) if count > 1 else value


def at_lane(tree: Tree, which: Expr) -> Tree:
    """One lane of the vectors in a tree."""
    each = lane(lanes_of(tree))

    def change(node: Node) -> Node | None:
        return node.args[0] if isinstance(node, Op) and node.name == "broadcast" else which if node is each else None

    return tree if each is ZERO else rewrite(tree, change)
