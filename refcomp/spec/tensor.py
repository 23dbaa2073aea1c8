"""Tensors that remember how they are computed, and the scalars that describe them. `te` and operators build these."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from refcomp.spec.affine import Ranges, linear, simplify
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BOOL, F32, I32, INDEX, DType, as_dtype
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.expr import CHOICES, ZERO, Buffer, Const, Expr, Load, Op, Var, cast, const, index, op, variables
from refcomp.spec.ir import Axis, Block, Body, For, Func, fresh, identifier, unique_names
from refcomp.spec.node import Node, find, rewrite

Dim = Any
"""An extent: an int, or a Scalar of size parameters."""
MAX_TRIALS = 1 << 18
"""The most combinations of sizes that `decide` tries."""
_WHOLE_BODY = "a reduction must be the whole body of its te.compute"


class Undecided(InvalidProgram):
    """A shape needs the value of `question`, which differs within the ranges of its size parameters."""

    def __init__(self, question: Expr) -> None:
        super().__init__(f"a shape depends on {question}, which the bounds of its size parameters do not settle")
        self.question = question


def decide(expr: Expr, ranges: Ranges) -> Expr:
    """An expression of size parameters, simplified. An integer or bool is a constant if trying each size shows that."""
    expr = simplify(expr, ranges)
    spans = {var: ranges.get(var, (var.least, var.bound or 0)) for var in variables(expr)}
    if not spans or expr.dtype.is_float or math.prod(high - low + 1 for low, high in spans.values()) > MAX_TRIALS:
        return expr
    grid = dict(zip(spans, np.ix_(*(np.arange(low, high + 1) for low, high in spans.values())), strict=True))

    def values(node: Any) -> np.ndarray:
        if isinstance(node, Op):
            return apply(node.name, list(map(values, node.args)), node.dtype)
        return grid[node] if isinstance(node, Var) else np.array(node.value, node.dtype.numpy)

    found = values(expr)
    return const(found.flat[0].item(), expr.dtype) if found.min() == found.max() else expr


def _binary(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Scalar | Expr | int | float | np.number | np.bool_):
            return NotImplemented
        return scalar_op(name, other, self) if swapped else scalar_op(name, self, other)

    return method


class Scalar:
    """An expression with Python's operators. Only one that the bounds of size parameters settle has a truth value."""

    __array_ufunc__ = None

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.dtype = expr.dtype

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
    __eq__, __ne__, equal = _binary("eq"), _binary("ne"), _binary("eq")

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

    def _settled(self, expr: Expr) -> Any:
        if find(expr, Load) or any(var.bound is None for var in variables(expr)):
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

    def astype(self, dtype: Any) -> Scalar:
        """This value converted to `dtype`."""
        return Scalar(cast(self.expr, as_dtype(dtype)))


def _wider(a: DType, b: DType) -> DType:
    """The type in which two operands meet, as in TVM: a float over an integer, then the wider, then the unsigned."""
    if a is not b and a.is_float and b.is_float and a.bits == b.bits:
        return F32
    return max(a, b, key=lambda dtype: (dtype.is_float, dtype is not BOOL, dtype.bits, not dtype.is_signed))


def as_expr(value: Any, dtype: DType | None = None) -> Expr:
    """A Scalar's expression, or a number as a literal of `dtype`."""
    if isinstance(value, Scalar | Expr):
        return value.expr if isinstance(value, Scalar) else value
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, int | float):
        hint = f"; {_WHOLE_BODY}" if isinstance(value, Reduction) else ""
        raise InvalidProgram(f"expected a scalar expression, not a {type(value).__name__}{hint}")
    return const(number, dtype or (BOOL if isinstance(number, bool) else INDEX if isinstance(number, int) else F32))


def plain(value: Any) -> Expr:
    """A value that nothing else gives a type. As in TVM, an integer is an int32 if it fits."""
    return as_expr(value, I32 if type(value) is int and I32.lowest <= value <= I32.highest else None)


def scalar_op(name: str, *operands: Any) -> Scalar:
    """A scalar operation whose operands are first brought to one type."""
    condition, values = (operands[:1], operands[1:]) if name in CHOICES else ((), operands)
    typed = [value.dtype for value in values if isinstance(value, Scalar | Expr)]
    if not any(dtype.is_float for dtype in typed) and any(isinstance(value, float | np.floating) for value in values):
        typed.append(F32)
    literals = (plain(value) if name in CHOICES else as_expr(value) for value in values)
    if not values:
        raise InvalidProgram(f"{name} is given no operand")
    dtype = reduce(_wider, typed or [literal.dtype for literal in literals])
    args = [cast(as_expr(value, dtype), dtype) for value in values]
    if dtype.is_int and name in ("add", "sub", "mul"):
        neutral = const(int(name == "mul"), dtype)
        if args[1] == neutral or (args[0] == neutral and name != "sub"):
            return Scalar(args[0] if args[1] == neutral else args[1])
    return Scalar(op(name, *(cast(as_expr(value), BOOL) for value in condition), *args))


def as_dim(value: Any) -> Dim:
    """An extent in its simplest form: an int where it is constant."""
    if type(value) is int or (type(value) is float and value.is_integer()):  # TVM's users write `n / 32`
        return int(value)
    expr = simplify(index(as_expr(value)), {})
    return expr.value if isinstance(expr, Const) else Scalar(expr)


def surely(condition: Any) -> bool:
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

    def _misused(self, *_: Any) -> Any:
        raise InvalidProgram(_WHOLE_BODY)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = astype = _misused


class Local(Var):
    """A variable that equals only itself, so that its name is free until a func is made."""


class IterVar(Scalar):
    """An index that runs over `length` values from `start`. `loop` identifies it."""

    length = property(lambda self: as_dim(self.extent))

    def __init__(self, loop: Expr, start: Any, extent: Expr) -> None:
        self.loop, self.extent, self.var = loop, extent, self
        super().__init__(scalar_op("add", loop, start).expr)


class ReduceAxis(IterVar):
    """An index that a reduction runs over."""

    loop: Local


class Handle(Buffer):
    """A tensor's buffer. It equals only itself, and leads back to the tensor."""

    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Stage:
    """Statements that compute `outputs` from `inputs`. The properties are those of an operation in TVM."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    body: Body
    name = property(lambda self: self.outputs[0].name)
    input_tensors = property(lambda self: list(self.inputs))
    axis = property(lambda self: self._indices("spatial"))
    reduce_axis = property(lambda self: self._indices("reduce"))

    def _indices(self, kind: str) -> list[IterVar]:
        axes = [axis for block in find(self.body, Block)[-1:] for axis in block.axes]
        return [IterVar(axis.value, 0, axis.extent) for axis in axes if axis.kind == kind]


class _Deferred(Stage):
    """A stage whose loops are built when first read. A graph pass traces many, and reads few."""

    body = cached_property(lambda self: self.build())


@dataclass(frozen=True, eq=False)
class Origin:
    """The call of an operator or a func that returned `outputs`."""

    callee: Any
    arguments: tuple[Any, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def _operator(name: str, swapped: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        from refcomp.spec.ops import OPERATORS

        return OPERATORS[name](*(operands[::-1] if swapped else operands))

    return method


@dataclass(eq=False, repr=False)
class Tensor:
    """An input, a `constant`, or the result of a `stage`. `origins` has the calls that gave it, innermost first.

    An `internal` one is a step within an operator, and is computed in the kernel that reads it.
    """

    shape: tuple[Dim, ...]
    dtype: DType
    name: str
    stage: Stage | None = None
    constant: Any = None
    origins: list[Origin] = field(default_factory=list)
    internal: bool = False
    __array_ufunc__ = None
    op = property(lambda self: self.stage or Stage((), (self,), ()))
    struct_info = ty = property(lambda self: self)  # where Relax keeps the shape and the dtype

    def __post_init__(self) -> None:
        self.shape = tuple(map(as_dim, self.shape))
        if any(type(extent) is int and extent < 0 for extent in self.shape):
            raise InvalidProgram(f"{self.name} has a negative extent in its shape {self.shape}")
        self.ndim = len(self.shape)
        self.buffer = Handle(self.name, tuple(map(as_expr, self.shape)), self.dtype)
        self.buffer.__dict__["tensor"] = self

    def __getitem__(self, indices: Any) -> Scalar:
        indices = indices if isinstance(indices, tuple | list) else (indices,)
        if len(indices) != self.ndim:
            raise InvalidProgram(f"{self.name} has {self.ndim} axes, but is given {len(indices)} indices")
        place = tuple(index(as_expr(at)) for at in indices)
        array = self.constant and self.constant.array
        if array is not None and array.size == 1 and all(at == ZERO for at in place):
            return Scalar(const(array.item(), self.dtype))
        return Scalar(Load(self.buffer, place))

    def __call__(self, *indices: Any) -> Scalar:
        return self[indices]

    def __iter__(self) -> Any:
        raise InvalidProgram(f"{self.name} is one tensor, where a list of them is needed")

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __and__, __or__, __invert__ = map(_operator, ("bitwise_and", "bitwise_or", "bitwise_not"))
    __neg__, __matmul__, astype = map(_operator, ("negative", "matmul", "astype"))


def define(outputs: Sequence[Tensor], body: Sequence[Node], build: Callable[[], Body] | None = None) -> None:
    """Make `body` the stage that computes `outputs`. The other tensors that it reads are its inputs.

    With `build`, which gives the statements, `body` need only have their loads, in order.
    """
    read = dict.fromkeys(load.buffer.tensor for load in find(body, Load) if isinstance(load.buffer, Handle))
    stage = object.__new__(_Deferred)
    inputs = tuple(tensor for tensor in read if tensor not in outputs)
    vars(stage).update(inputs=inputs, outputs=tuple(outputs), **{"build": build} if build else {"body": body})
    for tensor in outputs:
        tensor.stage = stage


def in_order(outputs: Iterable[Tensor], maker: Callable[[Tensor], Any]) -> list[Any]:
    """The stages or origins that `outputs` need, producers first. `maker` gives a tensor's, or None for a leaf."""
    order: list[Any] = []
    seen = set()
    pending = [(maker(tensor), False) for tensor in reversed(list(outputs))]
    while pending:
        step, ready = pending.pop()
        if ready:
            order.append(step)
        elif step is not None and step not in seen:
            seen.add(step)
            pending += [(step, True), *((maker(tensor), False) for tensor in reversed(step.inputs))]
    return order


def rebind(body: Body, names: Mapping[Any, Any]) -> Body:
    """Replace buffers and variables wherever they are used or defined."""

    def change(node: Node) -> Node | None:
        if isinstance(node, Var):
            return names.get(node)
        for name in ("buffer", "var"):
            if name in node.__dict__ and node.__dict__[name] in names:
                return node.but(**{name: names[node.__dict__[name]]})
        return None

    return rewrite(body, change)


def block_nest(name: str, ranges: Sequence[tuple[Local, str, Expr]], body: Body, init: Body = ()) -> Body:
    """Loops around one block. Each range is a variable that `body` uses, the kind of its axis, and its extent."""
    inside = {var: Local(f"v_{var.name}") for var, _, _ in ranges}
    axes = tuple(Axis(inside[var], kind, extent, var) for var, kind, extent in ranges)
    body = (Block(name, axes, rebind(body, inside), init=rebind(init, inside)),)
    for var, _, extent in reversed(ranges):
        body = (For(var, extent, body),)
    return body


def make_func(name: str, params: Sequence[Tensor], stages: Sequence[Stage], labels: Sequence[str] = ()) -> Func:
    """The func that runs `stages`. Results that are not among `params` are scratch; `labels` renames the parameters."""
    tensors = list(dict.fromkeys([*params, *(tensor for stage in stages for tensor in stage.outputs)]))
    used = variables([*(extent for t in tensors for extent in t.buffer.shape), *(s for g in stages for s in g.body)])
    taken = {var.name for var in used if var.bound is not None}
    buffers: dict[Any, Any] = {}
    for place, tensor in enumerate(tensors):
        label = fresh(identifier(labels[place] if place < len(labels) else tensor.name), taken)
        taken.add(label)
        buffers[tensor.buffer] = Buffer(label, tensor.buffer.shape, tensor.dtype)
    body: Body = ()
    for stage in stages:
        names, local = dict(buffers), set(taken)
        for var in dict.fromkeys(node.__dict__.get("var") for node in find(stage.body, Node)):
            if isinstance(var, Local):
                names[var] = Var(fresh(identifier(var.name), local), var.dtype)
                local.add(names[var].name)
        body += rebind(stage.body, names)
    found = tuple(buffers.values())
    return unique_names(Func(identifier(name), found[: len(params)], body, found[len(params) :]))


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


def product(extents: Iterable[Dim], over: Iterable[Dim] = ()) -> Dim:
    """The number of elements in a shape, divided by that in `over` and rounded down."""
    extents, over = tuple(extents), tuple(over)
    if not over and all(type(n) is int for n in extents):
        return math.prod(extents)
    top, bottom = ([(n, []) if type(n) is int else _factors(n.expr) for n in map(as_dim, s)] for s in (extents, over))
    above, below = (Counter(factor for _, factors in side for factor in factors) for side in (top, bottom))
    scale, divisor = (math.prod(scale for scale, _ in side) for side in (top, bottom))
    common = math.gcd(scale, divisor) or 1
    total, parts = (
        math.prod(map(Scalar, sorted(factors.elements(), key=str))) * (number // common)
        for factors, number in ((above - below, scale), (below - above, divisor))
    )
    return as_dim(total // parts)
