"""`te`'s and `tir`'s expressions, with TVM's types.

In `refcomp.te` a number takes the type of what it meets, and an index is an int64. In TVM a number is an int32 or a
float32, so `x - 128` on bytes does not wrap, and an index has the type of its extent. Those are TVMScript's rules,
which the scalars and tensors made here carry with them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

from refcomp import InvalidProgram, ops
from refcomp.compat.tvm.names import PAGE, fill, offer
from refcomp.ops import te
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import I32, INDEX, DType, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, Const, Expr, Load, Var, variables
from refcomp.spec.expr import const as literal
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.node import find
from refcomp.spec.scalar import DEFINING, ReduceAxis, Reduction, Scalar, as_dim, as_expr, defining
from refcomp.spec.text.expressions import Narrow, Value, convert, held, operate, type_of

_EMITTING = ContextVar("emitting", default=False)
"""Whether `emit_te` is running. Relax's extents are int64, so there a Python int cannot stand for one."""


def _value(operand: Any) -> Value:
    if isinstance(operand, Scalar):
        return Narrow(operand.expr) if operand.dtype is not operand.expr.dtype else operand.expr
    operand = operand.item() if isinstance(operand, np.generic) else operand
    return operand if isinstance(operand, int | float) else as_expr(operand)


def _operate(name: str, operands: Sequence[Any]) -> Typed:
    return Typed(operate(name, *map(_value, operands)))


def _divisible(operand: Any, other: Scalar) -> Any:
    if isinstance(operand, Scalar | int) and type_of(_value(operand)).is_signed and other.dtype.is_signed:
        raise InvalidProgram("`/` on integers is ambiguous; use `//` to round down, or te.div to truncate")
    return operand


class Typed(Scalar):
    """A scalar of TVM's. An index whose `dtype` is int32 is still held in an int64, so that it stays affine."""

    @staticmethod
    def dialect(name: str, operands: Sequence[Any]) -> Scalar:
        return _operate(name, operands)

    def __init__(self, value: Value) -> None:
        super().__init__(held(value))
        self.dtype = type_of(value)

    @property
    def value(self) -> Any:
        """The number that a constant is."""
        if variables(self.expr) or find(self.expr, Load):
            raise AttributeError(f"{self} is not a constant")
        return np.asarray(evaluate(self.expr, {})).item()

    def __float__(self) -> float:
        return float(self.value)

    def __truediv__(self, other: Any) -> Any:
        return super().__truediv__(_divisible(other, self))

    def __rtruediv__(self, other: Any) -> Any:
        return super().__rtruediv__(_divisible(other, self))

    def __hash__(self) -> int:
        return hash(getattr(self, "value", self.expr))

    def astype(self, dtype: Any) -> Typed:
        return self if as_dtype(dtype) is self.dtype else Typed(cast(dtype, self))


def cast(dtype: Any, value: Any) -> Expr:
    """A scalar or a number as an expression that really has `dtype`."""
    value, dtype = _value(value), as_dtype(dtype)
    return convert(value if dtype.is_float else held(value), dtype)


def _stored(value: Any) -> Any:
    """What a compute or a reduction is given, in the type that TVM would store."""
    if isinstance(value, tuple | list):
        return tuple(map(_stored, value))
    return value if isinstance(value, Reduction) else Typed(cast(type_of(_value(value)), value))


def _index(expr: Expr, dtype: DType) -> Typed:
    return Typed(expr if dtype is INDEX else Narrow(expr))


def _extent_type(extent: Any) -> DType:
    return INDEX if type_of(_value(extent)) is INDEX else I32


class TypedAxis(ReduceAxis, Typed):
    """A reduce axis, with the type of its range."""

    def __init__(self, axis: ReduceAxis, dtype: DType) -> None:
        vars(self).update(vars(axis), dtype=dtype, var=self)


def _tensor_operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    native = getattr(te.Tensor, f"__{'r' * swapped}{name}__")

    def method(self: Any, other: Any) -> Any:
        if DEFINING.get():
            return native(self, other)
        return promoting(_ARITHMETIC[name])(*((other, self) if swapped else (self, other)))

    return method


_ARITHMETIC = {"add": ops.add, "sub": ops.subtract, "mul": ops.multiply, "truediv": ops.divide}
_ARITHMETIC |= {"floordiv": ops.floor_divide, "mod": ops.fmod}
_ARITHMETIC |= {"lt": ops.less, "le": ops.less_equal, "gt": ops.greater, "ge": ops.greater_equal}


class TypedTensor(te.Tensor):
    """A tensor of TVM's. An operator's definition sees it as any other tensor."""

    extent_type = I32

    @property
    def shape(self) -> tuple[Any, ...]:
        shape, typed = vars(self)["shape"], Scalar | int if _EMITTING.get() and self.extent_type is INDEX else Scalar
        return shape if DEFINING.get() else mapped(shape, typed, lambda n: _index(as_expr(n), self.extent_type))

    @shape.setter
    def shape(self, shape: tuple[Any, ...]) -> None:
        self.__dict__["shape"] = shape

    def __getitem__(self, indices: Any) -> Scalar:
        element = super().__getitem__(indices)
        return element if DEFINING.get() else Typed(element.expr)

    __add__, __sub__, __mul__, __truediv__, __floordiv__, __mod__, __lt__, __le__, __gt__, __ge__ = map(
        _tensor_operator, _ARITHMETIC
    )
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_tensor_operator(name, True) for name in list(_ARITHMETIC)[:4])

    def __neg__(self) -> te.Tensor:
        return operator(ops.negative)(self)

    def astype(self, dtype: Any) -> te.Tensor:
        return operator(ops.astype)(self, dtype)


def _adopted(result: Any, given: Any) -> Any:
    """The new tensors in a result, made TVM's. They stay the same objects, as their buffers and origins name them."""
    inputs = leaves(given, te.Tensor)
    types = [getattr(x, "extent_type", I32) for x in inputs] + [n.dtype for n in leaves(given, Scalar)]
    for tensor in leaves(result, te.Tensor):
        if type(tensor) is te.Tensor and tensor not in inputs:
            tensor.__class__ = TypedTensor
            vars(tensor)["extent_type"] = INDEX if INDEX in types else I32
    return result


def _plain(value: Any) -> Any:
    """An argument, with each extent of a shape as operators take it: an int, or a scalar of refcomp's."""
    return mapped(value, Typed, as_dim) if isinstance(value, list | tuple) else value


def operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is written with refcomp's rules, for TVM's users to call. Its results are TVM's tensors."""

    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if DEFINING.get():
            return function(*args, **named)
        given = [*args, *named.values()]
        args, named = tuple(map(_plain, args)), {name: _plain(value) for name, value in named.items()}
        with defining():
            return _adopted(function(*args, **named), given)

    return call


def emit_te(func: Callable[..., Any], *args: Any, primfunc_name_hint: str = "", **named: Any) -> Any:
    """The result of a te function on Relax's tensors."""
    for tensor in leaves([*args, *named.values()], TypedTensor):
        tensor.extent_type = INDEX
    token = _EMITTING.set(True)
    try:
        result = func(*args, **named)
    finally:
        _EMITTING.reset(token)
    return result[0] if isinstance(result, Sequence) and len(result) == 1 else result


def promoting(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """A binary operator that first brings its operands, which may be numbers or scalars, to one type."""

    @operator
    def call(lhs: Any, rhs: Any) -> Any:
        types = [x.dtype if isinstance(x, te.Tensor) else type_of(_value(x)) for x in (lhs, rhs)]
        dtype = type_of(operate("select", True, *(literal(0, each) for each in types)))
        return function(*(_as_operand(x, dtype) for x in (lhs, rhs)))

    return call


def _as_operand(x: Any, dtype: DType) -> Any:
    if isinstance(x, Scalar):
        return te.compute((), lambda: Scalar(cast(dtype, x)))
    return x.astype(dtype) if isinstance(x, te.Tensor) else x


def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute", *args: Any, **named: Any) -> Any:
    """`te.compute`, whose indices have the types of their extents."""
    extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)

    @wraps(fcompute)
    def element(*at: Scalar) -> Any:
        return _stored(fcompute(*(_index(i.expr, _extent_type(n)) for i, n in zip(at, extents, strict=True))))

    return _adopted(te.compute(extents, element if callable(fcompute) else fcompute, name, *args, **named), extents)


def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> te.Tensor:
    """An input tensor."""
    return _adopted(te.placeholder(shape, dtype, name), shape)


def var(name: str = "tindex", dtype: Any = "int32", bound: int = DEFAULT_BOUND) -> Typed:
    """A size parameter."""
    if as_dtype(dtype) not in (I32, INDEX):
        raise InvalidProgram(f"the variable {name} must be a size, of int32 or int64; {PAGE}")
    return _index(te.var(name, dtype, bound).expr, as_dtype(dtype))


def reduce_axis(dom: Any, name: str = "rv") -> TypedAxis:
    """An index for a reduction, over the range `dom = (start, stop)`."""
    axis = te.reduce_axis(mapped(dom, Scalar, lambda end: Scalar(cast(INDEX, end))), name)
    return TypedAxis(axis, INDEX if INDEX in map(_extent_type, dom) else I32)


def const(value: Any, dtype: Any = None) -> Typed:
    """A constant, by default an int32 or a float32."""
    dtype = type_of(value := _value(value)) if dtype is None else as_dtype(dtype)
    return Typed(convert(value, dtype)) if dtype is not I32 else _index(convert(convert(value, I32), INDEX), I32)


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    """A reduction like `sum`, from `fcombine(total, term)` and `fidentity(dtype)`."""

    def combine(*sides: Any) -> Any:
        return fcombine(*mapped(sides, Scalar, lambda x: x if isinstance(x, Typed) else Typed(x.expr)))

    native = te.comm_reducer(combine, fidentity, name)

    def reducer(expr: Any = None, axis: Any = None, where: Any = None, init: Any = None, *more: Any) -> Any:
        if isinstance(axis, ReduceAxis | Sequence) and expr is not None and not more:
            return native(_stored(expr), axis, where=where, init=init)
        return native(expr, axis, *(value for value in (where, init, *more) if value is not None))

    return reducer


def _function(name: str) -> Callable[..., Typed]:
    return lambda *operands: _operate(name, operands)


def _typed(function: Callable[..., Scalar]) -> Callable[..., Typed]:
    """One of `refcomp.te`'s functions that has no rule for types of its own. Numbers alone become TVM's constants."""

    def call(*args: Any) -> Typed:
        bare = all(isinstance(arg, int | float | np.number) for arg in args)
        result = function(*(map(const, args) if bare else args))
        return result if isinstance(result, Typed) else Typed(result.expr)

    return call


def _reinterpret(dtype: Any, value: Any) -> Typed:
    return Typed(te.reinterpret(dtype, _stored(value)).expr)


class _Kind(type):
    """One of TVM's classes of expression. A call makes one, and `isinstance` tells one, also among a func's own."""

    make: Callable[..., Typed]
    test: Callable[[Expr], bool]

    def __call__(cls, *args: Any, **named: Any) -> Typed:
        return cls.make(*args, **named)

    def __instancecheck__(cls, value: Any) -> bool:
        if isinstance(value, int) or (hasattr(value, "value") and isinstance(value, Typed)):
            value = literal(getattr(value, "value", value), getattr(value, "dtype", INDEX))
        return isinstance(value, Scalar | Expr) and cls.test(as_expr(value))


def _kind(name: str, make: Callable[..., Typed], test: Callable[[Expr], bool]) -> None:
    offer(f"tir.{name}")(_Kind(name, (), {"make": make, "test": test}))


def _immediate(dtype: Any, value: Any) -> Typed:
    return const(value, dtype)


fill("te tir", **{name: getattr(te, name) for name in te.PUBLIC_NAMES})
_SAME = set(te.PUBLIC_NAMES) - {"Tensor", "stages", "create_prim_func", "dot"}
fill("te tir", **{name: _typed(getattr(te, name)) for name in _SAME})
fill("te tir", compute=compute, placeholder=placeholder, var=var, size_var=var, reduce_axis=reduce_axis)
fill("te tir", comm_reducer=comm_reducer, reinterpret=_reinterpret)
fill("te tir", sum=comm_reducer(_function("add"), lambda dtype: 0, "sum"))
fill("te tir", prod=comm_reducer(_function("mul"), lambda dtype: 1, "prod"))
fill("te tir", max=comm_reducer(_function("max"), te.min_value, "max"))
fill("te tir", min=comm_reducer(_function("min"), te.max_value, "min"))
fill("te", const=lambda value, dtype="int32": const(value, dtype))
fill("tir", const=const, Select=_function("select"), Cast=lambda dtype, value: Typed(cast(dtype, value)))
_kind("IntImm", _immediate, lambda x: isinstance(x, Const) and not x.dtype.is_float)
_kind("FloatImm", _immediate, lambda x: isinstance(x, Const) and x.dtype.is_float)
_kind("Var", var, lambda x: isinstance(x, Var))
_kind("SizeVar", var, lambda x: isinstance(x, Var) and x.is_size)
