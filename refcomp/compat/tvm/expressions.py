"""`te`'s and `tir`'s expressions, with TVM's types.

In `refcomp.te` a number takes the type of what it meets, and an index is an int64. In TVM a number is an int32 or a
float32, so `x - 128` on bytes does not wrap, and an index has the type of its extent. Those are TVMScript's rules,
which the scalars and tensors made here carry with them: `spec.text.values.operate` applies them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import TypeVar

import numpy as np

from refcomp import ops
from refcomp.compat.tvm.names import SEE_GUIDE, export, export_all
from refcomp.ops import te
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import I32, INDEX, DType, DTypeLike, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, Const, Expr, Load, Var, bitcast, variables
from refcomp.spec.expr import const as literal
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.node import find
from refcomp.spec.scalar import DEFINING, Dim, ReduceAxis, Reduction, Scalar, as_dim, as_expr, defining
from refcomp.spec.tensor import Tensor
from refcomp.spec.text.values import Narrow, Value, convert, held, operate, type_of
from refcomp.support.errors import InvalidProgram

T = TypeVar("T")
_EMITTING = ContextVar("emitting", default=False)
"""Whether `emit_te` is running. Relax's extents are int64, so there a Python int cannot stand for one."""


def _value(operand: object) -> Value:
    """An operand as TVMScript's reader would hold it."""
    if isinstance(operand, Scalar):
        return Narrow(operand.expr) if operand.dtype is not operand.expr.dtype else operand.expr
    operand = operand.item() if isinstance(operand, np.generic) else operand
    return operand if isinstance(operand, int | float) else as_expr(operand)


def _divisible(operand: object, other: Scalar) -> object:
    if isinstance(operand, Scalar | int) and type_of(_value(operand)).is_signed and other.dtype.is_signed:
        raise InvalidProgram("`/` on integers is ambiguous; use `//` to round down, or te.div to truncate")
    return operand


class Typed(Scalar):
    """A scalar of TVM's. An index whose `dtype` is int32 is still held in an int64, so that it stays affine."""

    @staticmethod
    def dialect(name: str, operands: Sequence[object]) -> Typed:
        return Typed(operate(name, *map(_value, operands)))

    def __init__(self, value: Value) -> None:
        super().__init__(held(value))
        self.dtype = type_of(value)

    @property
    def value(self) -> float:
        """The number that a constant is."""
        if variables(self.expr) or find(self.expr, Load):
            raise AttributeError(f"{self} is not a constant")
        return np.asarray(evaluate(self.expr, {})).item()

    def __float__(self) -> float:
        return float(self.value)

    def __truediv__(self, other: object) -> Scalar:
        return super().__truediv__(_divisible(other, self))

    def __rtruediv__(self, other: object) -> Scalar:
        return super().__rtruediv__(_divisible(other, self))

    def __hash__(self) -> int:
        return hash(getattr(self, "value", self.expr))  # a constant extent is found in a set of ints

    def astype(self, dtype: DTypeLike) -> Typed:
        return self if as_dtype(dtype) is self.dtype else Typed(cast(dtype, self))


def cast(dtype: DTypeLike, value: object) -> Expr:
    """A scalar or a number as an expression that really has `dtype`."""
    operand, dtype = _value(value), as_dtype(dtype)
    return convert(operand if dtype.is_float else held(operand), dtype)


def _stored(value: object) -> Expr:
    """A value in the type that TVM would store. An int32 index, until now held in an int64, is narrowed here."""
    return cast(type_of(_value(value)), value)


def _each_stored(value: object) -> Typed | Reduction | Sequence[Typed | Reduction]:
    """What a compute or a reduction is given, which may be a tuple."""
    return mapped(value, Scalar | Expr | int | float | np.generic, lambda x: Typed(_stored(x)))


def _index(expr: Expr, dtype: DType) -> Typed:
    return Typed(expr if dtype is INDEX else Narrow(expr))


def _extent_type(extent: object) -> DType:
    return INDEX if type_of(_value(extent)) is INDEX else I32


class TypedAxis(ReduceAxis, Typed):
    """A reduce axis, with the type of its range."""

    def __init__(self, axis: ReduceAxis, dtype: DType) -> None:
        vars(self).update(vars(axis), dtype=dtype, var=self)


def _tensor_operator(name: str, swapped: bool = False) -> Callable[[Tensor, object], Tensor]:
    native = getattr(Tensor, f"__{'r' * swapped}{name}__")

    def method(self: Tensor, other: object) -> Tensor:
        if DEFINING.get():  # within an operator's definition, refcomp's rules hold
            return native(self, other)
        operator = recording(_ARITHMETIC[name].name.replace("fmod", "mod"), promoting(_ARITHMETIC[name]))
        return operator(*((other, self) if swapped else (self, other)))

    return method


# By the name of Python's method. The order is that of the assignment in `TypedTensor`.
_ARITHMETIC = {"add": ops.add, "sub": ops.subtract, "mul": ops.multiply, "truediv": ops.divide}
_ARITHMETIC |= {"floordiv": ops.floor_divide, "mod": ops.fmod}
_ARITHMETIC |= {"lt": ops.less, "le": ops.less_equal, "gt": ops.greater, "ge": ops.greater_equal}


class TypedTensor(Tensor):
    """A tensor of TVM's. An operator's definition sees it as any other tensor."""

    extent_type = I32

    @property
    def shape(self) -> tuple[Dim, ...]:
        # A constant extent stays a Python int, which counts as an int32, unless it has to be an int64.
        shape, typed = vars(self)["shape"], Scalar | int if _EMITTING.get() and self.extent_type is INDEX else Scalar
        return shape if DEFINING.get() else mapped(shape, typed, lambda n: _index(as_expr(n), self.extent_type))

    @shape.setter
    def shape(self, shape: tuple[Dim, ...]) -> None:
        self.__dict__["shape"] = shape

    def __getitem__(self, indices: object) -> Scalar:
        element = super().__getitem__(indices)
        return element if DEFINING.get() else Typed(element.expr)

    __add__, __sub__, __mul__, __truediv__, __floordiv__, __mod__, __lt__, __le__, __gt__, __ge__ = map(
        _tensor_operator, _ARITHMETIC
    )
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_tensor_operator(name, True) for name in list(_ARITHMETIC)[:4])

    def __neg__(self) -> Tensor:
        return recording("negative", for_tvm(ops.negative))(self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return recording("astype", for_tvm(ops.astype))(self, dtype=dtype)


def _adopted(result: T, given: object) -> T:
    """The new tensors in a result, made TVM's. They stay the same objects, as their buffers and origins name them."""
    inputs = leaves(given, Tensor)
    types = [getattr(x, "extent_type", I32) for x in inputs] + [n.dtype for n in leaves(given, Scalar)]
    for tensor in leaves(result, Tensor):
        if type(tensor) is Tensor and tensor not in inputs:
            tensor.__class__ = TypedTensor
            vars(tensor)["extent_type"] = INDEX if INDEX in types else I32
    return result


def _plain(value: object) -> object:
    """An argument, with each extent of a shape as operators take it: an int, or a scalar of refcomp's."""
    return (
        mapped(value, Typed, lambda x: x if x.dtype.is_float else as_dim(x))
        if isinstance(value, list | tuple)
        else value
    )


def for_tvm(function: Callable[..., T]) -> Callable[..., T]:
    """A function that is written with refcomp's rules, for TVM's users to call. Its results are TVM's tensors."""

    @wraps(function)
    def call(*args: object, **named: object) -> T:
        if DEFINING.get():
            return function(*args, **named)
        given = [*args, *named.values()]
        args, named = tuple(map(_plain, args)), {name: _plain(value) for name, value in named.items()}
        with defining():
            return _adopted(function(*args, **named), given)

    return call


@dataclass(frozen=True, eq=False)
class Written:
    """A call of one of Relax's operators as the user wrote it, which may have become several of refcomp's."""

    name: str
    operator: Callable[..., object]
    args: Sequence[object]
    named: Mapping[str, object]
    result: object
    inputs = property(lambda self: leaves([*self.args, *self.named.values()], Tensor))
    outputs = property(lambda self: leaves(self.result, Tensor))


def recording(name: str, operator: Callable[..., T]) -> Callable[..., T]:
    """An operator whose new results keep the call as `written`, for a user's pass to see."""

    def call(*args: object, **named: object) -> T:
        written = Written(name, call, args, named, result := operator(*args, **named))
        newest = max((x.serial for x in written.inputs), default=-1)
        for y in () if DEFINING.get() or _EMITTING.get() else written.outputs:
            if y.serial > newest:  # a call that changes nothing gives an old tensor
                vars(y)["written"] = written
        return result

    return call


def scalar_tensor(value: object, dtype: DTypeLike) -> Tensor:
    """A number, or a formula of sizes, as a tensor with no axes."""
    if isinstance(value, Scalar):
        return te.compute((), lambda: Scalar(cast(dtype, value)), "scalar")
    return value if isinstance(value, Tensor) else ops.constant(value, dtype)


def emit_te(func: Callable[..., object], *args: object, **named: object) -> object:
    """The result of a te function on Relax's tensors."""
    named = {key: value for key, value in named.items() if key not in ("primfunc_name_hint", "primfunc_attrs")}
    for tensor in leaves([*args, *named.values()], TypedTensor):
        tensor.extent_type = INDEX
    token = _EMITTING.set(True)
    try:
        result = func(*args, **named)
    finally:
        _EMITTING.reset(token)
    return result[0] if isinstance(result, Sequence) and len(result) == 1 else result


def promoting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A binary operator that first brings its operands, which may be numbers or scalars, to one type."""

    @for_tvm
    def call(lhs: object, rhs: object) -> Tensor:
        types = [x.dtype if isinstance(x, Tensor) else type_of(_value(x)) for x in (lhs, rhs)]
        dtype = type_of(operate("select", True, *(literal(0, each) for each in types)))  # where the two meet
        return function(*(_as_operand(x, dtype) for x in (lhs, rhs)))

    return call


def _as_operand(x: object, dtype: DType) -> object:
    if isinstance(x, Scalar):
        return scalar_tensor(x, dtype)
    return x.astype(dtype) if isinstance(x, Tensor) else x


def compute(shape: Sequence[Dim] | Dim, fcompute: Callable[..., object], *args: str, **named: str) -> object:
    """`te.compute`, whose indices have the types of their extents."""
    extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)

    @wraps(fcompute)  # the loops are named after its parameters
    def element(*at: Scalar) -> Typed | Reduction | Sequence[Typed | Reduction]:
        return _each_stored(fcompute(*(_index(i.expr, _extent_type(n)) for i, n in zip(at, extents, strict=True))))

    return _adopted(te.compute(extents, element if callable(fcompute) else fcompute, *args, **named), extents)


def placeholder(shape: Sequence[Dim] | Dim, dtype: DTypeLike | None = None, name: str = "placeholder") -> Tensor:
    """An input tensor."""
    return _adopted(te.placeholder(shape, dtype, name), shape)


def var(name: str = "tindex", dtype: DTypeLike = "int32", bound: int = DEFAULT_BOUND) -> Typed:
    """A size parameter."""
    if as_dtype(dtype) not in (I32, INDEX):
        raise InvalidProgram(f"the variable {name} must be a size, of int32 or int64; {SEE_GUIDE}")
    return _index(te.var(name, dtype, bound).expr, as_dtype(dtype))


def reduce_axis(dom: Sequence[Dim], name: str = "rv") -> TypedAxis:
    """An index for a reduction, over the range `dom = (start, stop)`."""
    axis = te.reduce_axis(mapped(dom, Scalar, lambda end: Scalar(cast(INDEX, end))), name)
    return TypedAxis(axis, INDEX if INDEX in map(_extent_type, dom) else I32)


def const(value: object, dtype: DTypeLike | None = None) -> Typed:
    """A constant, by default an int32 or a float32."""
    number = _value(value)
    dtype = type_of(number) if dtype is None else as_dtype(dtype)
    return Typed(convert(number, dtype)) if dtype is not I32 else _index(convert(convert(number, I32), INDEX), I32)


def comm_reducer(
    fcombine: Callable[..., Scalar], fidentity: Callable[..., Dim], name: str = "reduce"
) -> Callable[..., object]:
    """A reduction like `sum`, from `fcombine(total, term)` and `fidentity(dtype)`."""

    def combine(*sides: object) -> Scalar:
        return fcombine(*mapped(sides, Scalar, lambda x: x if isinstance(x, Typed) else Typed(x.expr)))

    native: Callable[..., object] = te.comm_reducer(combine, fidentity, name)

    def reducer(
        expr: object = None, axis: object = None, where: object = None, init: object = None, *more: object
    ) -> object:
        if isinstance(axis, ReduceAxis | Sequence) and expr is not None and not more:
            return native(_each_stored(expr), axis, where=where, init=init)
        return native(expr, axis, *(value for value in (where, init, *more) if value is not None))  # max(a, b, c)

    return reducer


def _function(name: str) -> Callable[..., Typed]:
    return lambda *operands: Typed.dialect(name, operands)


def _typed(function: Callable[..., Scalar]) -> Callable[..., Typed]:
    """One of `refcomp.te`'s functions that has no rule for types of its own. Numbers alone become TVM's constants."""

    def call(*args: object, **named: object) -> Typed:
        if named:
            args = inspect.signature(function).bind(*args, **named).args
        bare = all(isinstance(arg, int | float | np.number) for arg in args)
        result = function(*(map(const, args) if bare else args))
        return result if isinstance(result, Typed) else Typed(result.expr)

    return call


class _Kind(type):
    """One of TVM's classes of expression. A call makes one, and `isinstance` tells one, also among a func's own."""

    make: Callable[..., Typed]
    test: Callable[[Expr], bool]

    def __call__(cls, *args: object, **named: object) -> Typed:
        return cls.make(*args, **named)

    def __instancecheck__(cls, value: object) -> bool:
        if isinstance(value, int) or (hasattr(value, "value") and isinstance(value, Typed)):
            value = literal(value, INDEX) if isinstance(value, int) else literal(value.value, value.dtype)
        return isinstance(value, Scalar | Expr) and cls.test(as_expr(value))


def _kind(name: str, make: Callable[..., Typed], test: Callable[[Expr], bool]) -> None:
    export(f"tir.{name}")(_Kind(name, (), {"make": make, "test": test}))


# Each of refcomp's names is exported first, and those below then replace the ones that have TVM's rules.
export_all("te tir", **{name: _typed(getattr(te, name)) for name in te.PUBLIC_NAMES})
export_all("te tir", Tensor=Tensor, stages=te.stages, create_prim_func=te.create_prim_func, dot=te.dot)
export_all("te tir", compute=compute, placeholder=placeholder, var=var, size_var=var, reduce_axis=reduce_axis)
export_all("te tir", reinterpret=lambda dtype, value: Typed(bitcast(_stored(value), as_dtype(dtype))))
export_all("te tir", comm_reducer=comm_reducer, sum=comm_reducer(_function("add"), lambda dtype: 0, "sum"))
export_all("te tir", prod=comm_reducer(_function("mul"), lambda dtype: 1, "prod"))
export_all("te tir", max=comm_reducer(_function("max"), te.min_value, "max"))
export_all("te tir", min=comm_reducer(_function("min"), te.max_value, "min"))
export_all("te", const=lambda value, dtype="int32": const(value, dtype))
export_all("tir", const=const, Select=_function("select"), Cast=lambda dtype, value: Typed(cast(dtype, value)))
_kind("IntImm", lambda dtype, value: const(value, dtype), lambda x: isinstance(x, Const) and not x.dtype.is_float)
_kind("FloatImm", lambda dtype, value: const(value, dtype), lambda x: isinstance(x, Const) and x.dtype.is_float)
_kind("Var", var, lambda x: isinstance(x, Var))
_kind("SizeVar", var, lambda x: isinstance(x, Var) and x.is_size)
