"""What a reader knows about its call, and torch's rules for the types of operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.torch.records import Step
from refcomp.graph.matching import producer
from refcomp.graph.sizes import size_range
from refcomp.ops.base import Shape, axis_of, put, wide
from refcomp.spec.dtypes import BOOL, F32, HALVES, INDEX, DType, convert
from refcomp.spec.expr import ZERO, Buffer, Expr, Var, variables
from refcomp.spec.identifiers import Names
from refcomp.spec.scalar import Dim, Scalar, as_dim, as_expr, as_shape, greatest_of, product, surely
from refcomp.spec.tensor import DataSize, Tensor

Operand = Tensor | Scalar | float
"""A tensor, a size, or one of Python's numbers."""
Ints = Sequence[int]
Results = Tensor | Sequence[Tensor | None]
Reader = Callable[..., Results]
_R = TypeVar("_R", bound=Reader)


class Readers(dict[str, Reader]):
    """Readers by overload. As a decorator it enters one under some names, which spaces separate."""

    def __call__(self, overloads: str) -> Callable[[_R], _R]:
        def enter(reader: _R) -> _R:
            self.update(dict.fromkeys(overloads.split(), reader))
            return reader

        return enter


@dataclass
class Call:
    """A step that is being read. `dtype` and `shape` are those that torch gives its first result."""

    step: Step
    resolve: Callable[[Expr], Operand]
    known: Set[Var]
    fresh: Names
    checks: list[Tensor] = field(default_factory=list)

    @property
    def dtype(self) -> DType:
        assert self.step.results[0] is not None
        return self.step.results[0].dtype

    @property
    def promoted(self) -> DType:
        """The dtype in which the operands of a comparison meet."""
        assert self.step.promoted
        return self.step.promoted

    @property
    def shape(self) -> tuple[Dim, ...]:
        result = self.step.results[0]
        assert isinstance(result, Buffer)
        return as_shape(map(as_expr, map(self.resolve, result.shape)))

    def wants(self, *places: int) -> bool:
        """Whether anything reads one of these later results."""
        return any(self.step.results[at] is not None for at in places)

    def is_empty(self, place: int) -> bool:
        """Whether a result has no elements."""
        return isinstance(result := self.step.results[place], Buffer) and ZERO in result.shape

    def check(self, condition: Tensor, message: str) -> None:
        """Trap, where torch raises, unless every element is true."""
        holds = ops.reduce_min(condition.astype(BOOL))
        self.checks.append(ops.checked(holds, holds, message))

    def extent(self, axis: int) -> Dim | None:
        """An extent of the first result, unless the data decides it here."""
        result = self.step.results[0]
        assert isinstance(result, Buffer)
        return as_dim(self.resolve(n)) if variables(n := result.shape[axis]) <= self.known else None

    def count(self, mask: Tensor, expected: Dim | None) -> Dim:
        """How many elements of a bool tensor are true. Torch may have `expected` a number, such as another mask's."""
        total = ops.reduce_sum(mask.astype(INDEX))
        if expected is not None:
            self.check(ops.equal(total, expected), "shape mismatch: a mask does not select as many elements as it must")
            return expected
        # Memory is planned for the bound. Asking how large a symbolic mask is narrows its sizes to one range.
        # Nothing narrows a size from the data, so its own bound counts.
        size, bound = product(greatest_of(n) if _is_from_data(n) else n for n in mask.shape), 1
        while size > bound:
            bound = size if isinstance(size, int) else size_range(bound + 1)[1]
        return ops.data_size(total, bound, self.fresh("count"))


def _is_from_data(extent: Dim) -> bool:
    return any(isinstance(var, DataSize) for var in variables(as_expr(extent)))


def typed(x: Operand, dtype: DType) -> Tensor:
    """An operand as a tensor of a dtype. As in C, a float goes to a narrow integer through a wide one, and wraps."""
    if isinstance(x, Scalar):
        return ops.full((), x, dtype)
    narrow = dtype.is_int and dtype.bits < 32
    if isinstance(x, Tensor):
        return (x.astype(INDEX) if narrow and x.dtype.is_float else x).astype(dtype)
    with np.errstate(over="ignore"):
        return ops.constant(convert(convert(np.array(x), INDEX) if narrow else np.array(x), dtype))


def opmath(x: Operand, dtype: DType) -> Tensor:
    """An operand in the dtype that computes `dtype`. A number or a tensor of no axes is not rounded on its way."""
    if isinstance(x, Tensor) and x.ndim:
        return wide(typed(x, dtype))
    return typed(x, F32 if dtype in HALVES else dtype)


def operands(dtype: DType, *given: Operand) -> list[Tensor]:
    """The operands of one operation that rounds once. They stay 16-bit floats if that gives the same as `opmath`."""

    def is_exact(x: Operand) -> bool:
        if isinstance(x, Tensor):
            return x.ndim > 0 or x.dtype is dtype
        return not isinstance(x, Scalar) and typed(x, dtype).constant.array.item() == x

    return [(typed if dtype not in HALVES or all(map(is_exact, given)) else opmath)(x, dtype) for x in given]


def literal(x: Operand | None, what: str) -> float:
    """An argument that decides what is computed."""
    need(isinstance(x, int | float), f"{what} must be a constant")
    assert isinstance(x, int | float)
    return x


def equals(x: object, number: float) -> bool:
    """Whether an argument is that constant."""
    return isinstance(x, int | float) and x == number


def along(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """A tensor and one of its axes, counted from the front. To torch, a tensor of no axes has one."""
    return x if x.ndim else ops.reshape(x, [1]), axis_of(dim, max(x.ndim, 1))


def before(x: Tensor, operator: object) -> Tensor | None:
    """The first argument of an operator, if that gave `x`."""
    call = producer(x)
    return call.arguments[0] if call and call.callee is operator else None


def viewed(x: Tensor, shape: Shape) -> Tensor:
    """`reshape`, which goes back to a tensor that had the shape before, so that no view is left between two kernels."""
    source = y = ops.reshape(x, shape)
    while earlier := before(source, ops.reshape):
        source = earlier
        if source.ndim == y.ndim and all(surely(a == b) for a, b in zip(source.shape, y.shape, strict=True)):
            y = source
    return y


def flat(x: Tensor) -> Tensor:
    return viewed(x, [product(x.shape)])


def counting(extent: Dim, axis: int, rank: int) -> Tensor:
    """The indices along one axis, shaped to broadcast."""
    return ops.reshape(ops.arange(extent), put([1] * rank, axis % rank, extent))
