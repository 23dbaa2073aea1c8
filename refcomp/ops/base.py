"""What an operator is, and the helpers that definitions share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import update_wrapper
from typing import Any

import numpy as np

from refcomp.ops import te
from refcomp.ops.memo import remembered
from refcomp.spec.dtypes import F32, F64, HALVES
from refcomp.spec.graph import leaves
from refcomp.spec.ir import Body, Store
from refcomp.spec.scalar import Dim, ReduceAxis, Scalar, as_dim, as_expr, defining, surely
from refcomp.spec.tensor import OPERATORS, Origin, Tensor, constant
from refcomp.support.errors import InvalidProgram

Shape = Sequence[Dim]
Axes = int | Sequence[int] | None


class Operator:
    """A function over tensors that a graph records by name. A `pointwise` one works element by element."""

    def __init__(self, define: Callable[..., Any], pointwise: bool = False) -> None:
        self.define, self.name, self.pointwise = define, define.__name__, pointwise
        self.signature = inspect.signature(define)
        update_wrapper(self, define)
        OPERATORS[self.name] = self

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __call__(self, *args: Any, **named: Any) -> Any:
        if named or len(args) != len(self.signature.parameters):
            try:
                bound = self.signature.bind(*args, **named)
            except TypeError as error:
                raise InvalidProgram(f"{self.name}: {error}") from None
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        arguments = tuple(map(_argument, args))
        for param, value in zip(self.signature.parameters.values(), arguments, strict=True):
            if param.annotation == "Tensor" and not isinstance(value, Tensor):
                raise InvalidProgram(f"{self.name}: {param.name} must be a tensor, not {value!r:.40}")
        try:
            with defining():
                result = remembered(self.define, arguments)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidProgram(f"{self.name}: an argument has the wrong type, length or value ({error})") from error
        origin = Origin(self, arguments, tuple(leaves(arguments, Tensor)), tuple(leaves(result, Tensor)))
        for output in origin.outputs:
            if output not in origin.inputs:
                output.name = self.name
                output.origins.append(origin)
        return result


def _argument(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return tuple(map(_argument, value))
    if isinstance(value, np.ndarray | np.generic):
        return constant(value) if isinstance(value, np.ndarray) else value.item()
    return as_dim(value) if isinstance(value, Scalar) else value


def operator(define: Callable[..., Any]) -> Operator:
    """Declare an operator. One with several results must not return an argument among them."""
    return Operator(define)


def pointwise(define: Callable[..., Any]) -> Operator:
    """Declare an operator whose tensors broadcast together, and which takes no axis."""
    return Operator(define, pointwise=True)


def require(condition: Any, rule: str, message: str) -> None:
    """One numbered check of an operator."""
    if not condition:
        raise InvalidProgram(f"{rule}: {message}")


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    require(isinstance(axis, int) and -rank <= axis < rank, "axis.1", f"{axis} is not an axis of a rank-{rank} tensor")
    return axis % rank


def axes_of(axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front. None means all."""
    listed = range(rank) if axes is None else axes if isinstance(axes, Sequence) else (axes,)
    found = tuple(axis_of(axis, rank) for axis in listed)
    require(len(set(found)) == len(found), "axis.2", f"the axes {axes} repeat")
    return found


def put(items: Iterable[Any], axis: int, *values: Any) -> tuple[Any, ...]:
    """A shape or some indices, with `values` in place of the one at `axis`."""
    items = tuple(items)
    return (*items[:axis], *values, *items[axis + 1 :])


def is_one(extent: Dim) -> bool:
    """Whether an extent is the constant 1."""
    return type(extent) is int and extent == 1


def clamped(at: Any, extent: Dim) -> Scalar:
    """The nearest index within an extent."""
    return te.max(te.min(at, extent - 1), 0)


def broadcast(shapes: Sequence[Shape]) -> tuple[Dim, ...]:
    """The shape that several broadcast to, by NumPy's rule."""
    result = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        first, *rest = [shape[-back] for shape in shapes if len(shape) >= back and not is_one(shape[-back])] or [1]
        for extent in rest:
            if not surely(extent == first):
                require(extent == first, "broadcast.1", f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(first)
    return tuple(result)


def spread(shape: Shape, indices: Sequence[Any]) -> tuple[Any, ...]:
    """The indices into `shape` of an element of what it is broadcast to."""
    return tuple(0 if is_one(n) else at for n, at in zip(shape, indices[len(indices) - len(shape) :], strict=True))


def elementwise(name: str, element: Callable[..., Any], *operands: Any, same: bool = True) -> Tensor:
    """`element` over tensors that broadcast together. A number among them takes their dtype, if it is the `same`."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    require(len(dtypes) == 1 or (dtypes and not same), "dtype.1", f"{name} needs tensors of one dtype, not {dtypes}")

    def read(operand: Any, indices: Sequence[Scalar]) -> Scalar:
        if isinstance(operand, Tensor):
            return operand[spread(operand.shape, indices)]
        return te.const(operand, dtypes[-1]).astype(dtypes[-1])

    shape = broadcast([tensor.shape for tensor in tensors])
    return te.compute(shape, lambda *at: element(*(read(operand, at) for operand in operands)), name)


def store_at(tensor: Tensor, place: Sequence[Any], value: Any) -> Body:
    """The statement `tensor[place] = value`, for an operator that is written as loops."""
    return (Store(tensor.buffer, tuple(map(as_expr, place)), as_expr(value, tensor.dtype)),)


def reduce_axes(extents: Iterable[Dim], stem: str = "k") -> list[ReduceAxis]:
    """One reduce axis for each extent."""
    return [te.reduce_axis((0, extent), f"{stem}{place}") for place, extent in enumerate(extents)]


def in_lanes(total: Tensor) -> Tensor:
    """A sum that may be long, marked to be added in the blocked order of `ops.summation`."""
    total.in_lanes = True
    return total


def wide(x: Any) -> Any:
    """A tensor or scalar in the dtype that accumulates it: f32 for the 16-bit floats."""
    return x.astype(F32) if x.dtype in HALVES else x


def as_float(x: Tensor) -> Tensor:
    """Any operand as floating point: widened, or f64 for an integer."""
    return wide(x) if x.dtype.is_float else x.astype(F64)


def floats(x: Tensor, name: str) -> Tensor:
    """A floating-point operand, widened."""
    require(x.dtype.is_float, "dtype.2", f"{name} needs floating point, not {x.dtype}")
    return wide(x)


def flat_index(indices: Sequence[Any], shape: Shape) -> Any:
    """The row-major position of an element."""
    position: Any = 0
    for at, extent in zip(indices, shape, strict=True):
        position = position * extent + at
    return position


def unflatten(position: Any, shape: Shape) -> list[Any]:
    """The indices of the element at a row-major position."""
    indices = []
    for extent in reversed(shape[1:]):
        extent = max(extent, 1) if type(extent) is int else extent
        indices.append(position % extent)
        position = position // extent
    return [position, *reversed(indices)][: len(shape)]
