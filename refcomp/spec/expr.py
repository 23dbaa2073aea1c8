"""Scalar expressions and the buffers they read."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

from refcomp.spec.dtypes import BOOL, INDEX, DType, round_float
from refcomp.spec.node import Node, Tree, Unique, children, known, map_children, text_of
from refcomp.support.errors import InvalidProgram

ARITHMETIC = ("add", "sub", "mul", "div", "mod", "floordiv", "floormod", "min", "max")
BITWISE = ("and", "or", "xor", "shl", "shr")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
CHOICES = ("select", "if_then_else")
SCOPES = ("global", "shared", "local", "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator", "lanes", "mma", "wgmma")
SWIZZLES = (128, 64, 32)
"""The bytes in a row of a swizzled panel."""
DEFAULT_BOUND = 2**31 - 1


def _operator(name: str, fold: Callable[[int, int], int], swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    """One of Python's operators. Constant indices give a constant, so that a loop's extent works as a number."""

    def method(self: Expr, other: Operand) -> Expr:
        built = op(name, other, self) if swapped else op(name, self, other)
        if type(self) is Const and self.dtype is INDEX and isinstance(built, Op):
            left, right = built.args
            if type(left) is Const and type(right) is Const and (right.value or "floor" not in name):
                value = fold(left.value, right.value)
                return const(value, built.dtype) if value.bit_length() < 64 else built
        return built

    return method


class Expr(Unique):
    """A scalar. `==` compares structure; `op("eq", a, b)` builds a comparison."""

    dtype: DType

    __str__ = text_of
    __add__, __radd__ = _operator("add", operator.add), _operator("add", operator.add, True)
    __sub__, __rsub__ = _operator("sub", operator.sub), _operator("sub", operator.sub, True)
    __mul__, __rmul__ = _operator("mul", operator.mul), _operator("mul", operator.mul, True)
    __floordiv__ = _operator("floordiv", operator.floordiv)
    __rfloordiv__ = _operator("floordiv", operator.floordiv, True)
    __mod__, __rmod__ = _operator("floormod", operator.mod), _operator("floormod", operator.mod, True)
    __lt__, __le__ = _operator("lt", operator.lt), _operator("le", operator.le)
    __gt__, __ge__ = _operator("gt", operator.gt), _operator("ge", operator.ge)

    def __truediv__(self, other: Operand) -> Expr:
        return op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return op("div", other, self)

    def __neg__(self) -> Expr:
        return 0 - self if type(self) is Const and self.dtype is INDEX else op("neg", self)

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no truth value; compare it with TRUE, or test `is None`")


Operand = Expr | int | float


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Const(Expr):
    """A literal, which `dtype` holds exactly. Build one with `const`. It also stands for its value in Python."""

    value: Any
    """A bool, an int or a float, as `dtype` says."""
    dtype: DType = INDEX

    def __new__(cls, value: object, dtype: DType = INDEX) -> Self:
        # A float goes by its bits, which tell -0.0 from 0.0, and a subnormal from 0.0 in a thread that flushes them.
        by_bits = type(value) is float and value == value
        key = cls, value if type(value) is int else struct.pack("d", value) if by_bits else repr(value), dtype
        return cls._make(key, {"value": value, "dtype": dtype}) if (node := known(key)) is None else node

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, Node) and bool(self.value == other))

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(int(self.value) if self.dtype is BOOL else self.value)

    def __float__(self) -> float:
        return float(self.value)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Var(Expr):
    """A loop variable, block axis or `Let` name. With a `bound`, it is a size parameter in [least, bound]."""

    name: str
    dtype: DType = INDEX
    bound: int | None = None
    least: int = 0

    def __new__(cls, name: str, dtype: DType = INDEX, bound: int | None = None, least: int = 0) -> Self:
        # An instance of a subclass equals only itself, whatever its name.
        key = (cls, name, dtype, bound, least) if cls is Var else None
        node = known(key) if key else None
        return cls._make(key, {"name": name, "dtype": dtype, "bound": bound, "least": least}) if node is None else node

    @property
    def is_size(self) -> bool:
        """Whether it is a size parameter."""
        return self.bound is not None


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Op(Expr):
    """An operation on scalars, whose meaning is in `spec.arithmetic`. Build one with `op`, `cast` or `bitcast`."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType
    children = ("args",)

    def __new__(cls, name: str, args: tuple[Expr, ...], dtype: DType) -> Self:
        key = (name, dtype, id(args[0]), id(args[1])) if len(args) == 2 else (name, dtype, *map(id, args))
        return cls._make(key, {"name": name, "args": args, "dtype": dtype}) if (node := known(key)) is None else node

    def _with_children(self, changes: dict[str, Any]) -> Self:
        return type(self)(self.name, changes["args"], self.dtype)


@dataclass(frozen=True)
class Layout:
    """How a scratch buffer's elements map onto addresses. It never changes what a program computes.

    Each `(axis, factor, offset)` in `aligns` pads the stride of `axis` until it is `offset` modulo `factor`.
    A `swizzle` of `(bits, low, high)` XORs `bits` bits of the element offset, from bit `high`, into those from `low`.
    With a `panel`, each matrix in the last two axes is stored as strips of that many columns, one after another.
    """

    aligns: tuple[tuple[int, int, int], ...] = ()
    swizzle: tuple[int, int, int] | None = None
    panel: int = 0

    @staticmethod
    def swizzled(dtype: DType, row_bytes: int = 128) -> Layout:
        """Rows of one of `SWIZZLES`, each with its 16-byte pieces in another order, so that 8 rows of a column span all
        the banks."""
        low = (16 // dtype.bytes).bit_length() - 1
        return Layout((), ((row_bytes // 16).bit_length() - 1, low, low + 3), row_bytes // dtype.bytes)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Buffer(Unique):
    """A row-major array. Its extents are constants or expressions of size parameters."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: str = "global"
    layout: Layout = Layout()

    def __new__(
        cls, name: str, shape: tuple[Expr, ...], dtype: DType, scope: str = "global", layout: Layout = layout
    ) -> Self:
        key = (cls, name, dtype, scope, layout, *map(id, shape)) if cls is Buffer else None
        fields = {"name": name, "shape": shape, "dtype": dtype, "scope": scope, "layout": layout}
        return (known(key) if key else None) or cls._make(key, fields)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Load:
        return Load(self, tuple(map(index, indices if isinstance(indices, tuple) else (indices,))))


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Load(Expr):
    """One element of a buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    children = ("indices",)

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...]) -> Self:
        node = known(key := (id(buffer), *map(id, indices)))
        return cls._make(key, {"buffer": buffer, "indices": indices, "dtype": buffer.dtype}) if node is None else node

    def _with_children(self, changes: dict[str, Any]) -> Self:
        return type(self)(self.buffer, changes["indices"])


TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO: Expr = Const(0)
ONE: Expr = Const(1)


def const(value: float, dtype: DType = INDEX) -> Const:
    """A literal. A float is rounded to `dtype`; an integer must fit it."""
    if dtype is INDEX and type(value) is int and value.bit_length() < 64:
        return Const(value)
    if dtype.is_float:
        return Const(round_float(value, dtype), dtype)
    if not dtype.lowest <= value <= dtype.highest or value != int(value):
        raise InvalidProgram(f"the constant {value} does not fit {dtype}")
    return Const(bool(value) if dtype is BOOL else int(value), dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    """`value` converted to `dtype`."""
    return value if value.dtype is dtype else Op("cast", (value,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The bits of `value`, read as `dtype`."""
    return value if value.dtype is dtype else Op("bitcast", (value,), dtype)


def index(value: Operand) -> Expr:
    """An integer or integer expression as an index."""
    if not isinstance(value, Expr):
        return const(value)
    if not value.dtype.is_int:
        raise InvalidProgram(f"an index must be an integer, but {value} is {value.dtype}")
    return cast(value, INDEX)


def op(name: str, *operands: Operand) -> Expr:
    """An operation, unsimplified. Python numbers take the type of the other operands, which must agree."""
    if len(operands) == 2 and isinstance(left := operands[0], Expr):  # nearly every call
        right = operands[1] if isinstance(operands[1], Expr) else const(operands[1], left.dtype)
        if right.dtype is left.dtype:
            return Op(name, (left, right), BOOL if name in COMPARISONS else left.dtype)
    first = 1 if name in CHOICES else 0
    dtype = next((arg.dtype for arg in operands[first:] if isinstance(arg, Expr)), INDEX)
    args = tuple(
        arg if isinstance(arg, Expr) else const(arg, dtype if place >= first else BOOL)
        for place, arg in enumerate(operands)
    )
    for arg in args[first:]:
        if arg.dtype is not dtype:
            raise InvalidProgram(f"{name} mixes {dtype} and {arg.dtype}; cast one operand")
    return Op(name, args, BOOL if name in COMPARISONS else dtype)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction of some conditions, without repeats."""
    parts = list(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    return reduce(lambda left, right: Op("and", (left, right), BOOL), parts) if parts else TRUE


def any_of(conditions: Iterable[Expr]) -> Expr:
    """The disjunction of some conditions."""
    parts = [condition for condition in conditions if condition != FALSE]
    return reduce(lambda left, right: Op("or", (left, right), BOOL), parts) if parts else FALSE


def all_zero(values: Iterable[Expr]) -> Expr:
    """The condition that every value is 0."""
    return all_of(op("eq", value, 0) for value in values)


def all_equal(left: Iterable[Expr], right: Iterable[Expr]) -> Expr:
    """The condition that two tuples of values are equal."""
    return all_of(op("eq", one, other) for one, other in zip(left, right, strict=True))


def in_range(value: Expr, extent: Expr) -> Expr:
    """The condition that `0 <= value < extent`."""
    return all_of([value >= 0, value < extent])


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that must all hold for `condition` to hold."""
    if isinstance(condition, Op) and condition.name == "and":
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return [] if condition is TRUE else [condition]


def variables(tree: Node | Iterable[Node]) -> frozenset[Var]:
    """The variables that occur in a tree. Those that occur only in a buffer's shape do not count."""
    if not isinstance(tree, Node):
        return _joined(tree)
    return _variables_of(tree) if (found := tree._variables) is None else found


_NO_VARIABLES: frozenset[Var] = frozenset()


def _variables_of(node: Node) -> frozenset[Var]:
    below = node.args if type(node) is Op else children(node)
    found = node.__dict__["_variables"] = frozenset((node,)) if isinstance(node, Var) else _joined(below)
    return found


def _joined(trees: Iterable[Node]) -> frozenset[Var]:
    """Most nodes have just the variables of one child, and share its set."""
    found, rest = _NO_VARIABLES, []
    for tree in trees:
        if (more := getattr(tree, "_variables", None)) is None:
            more = variables(tree)
        if found <= more:
            found = more
        elif not more <= found:
            rest.append(more)
    return found.union(*rest) if rest else found


def sizes_in(tree: Node | Iterable[Node]) -> tuple[Var, ...]:
    """The size parameters that occur in a tree, by name."""
    return tuple(sorted((var for var in variables(tree) if var.is_size), key=lambda var: var.name))


def only_sizes(tree: Node | Iterable[Node], besides: Container[Expr] = ()) -> bool:
    """Whether every variable in a tree is a size parameter, or among `besides`."""
    return all(var.is_size or var in besides for var in variables(tree))


def substitute(tree: Tree, values: Mapping[Var, Expr]) -> Tree:
    """Replace uses of variables, all at once. Definitions are left alone."""
    if not values:
        return tree
    # Equal operations are one object, so a tree is really a DAG. `done` keeps the time linear in its distinct nodes.
    visit = partial(_substituted, frozenset(values), dict[Node, Node](values.items()))
    return map_children(tree, visit) if isinstance(tree, tuple) else visit(tree)


def _substituted(wanted: frozenset[Var], done: dict[Node, Node], node: Any) -> Any:
    if not node.children:
        return done.get(node, node) if isinstance(node, Var) else node
    if (node._variables or variables(node)).isdisjoint(wanted):
        return node
    if type(node) is not Op:
        return map_children(node, partial(_substituted, wanted, done))
    if (new := done.get(node)) is None:
        args = []
        for arg in node.args:
            args.append(_substituted(wanted, done, arg))
        new = done[node] = Op(node.name, tuple(args), node.dtype)
    return new
