"""Matching on graphs. Patterns are Python's own, over the call that gave a tensor and all its arguments in order:

match site.producer(y):
    case Origin(ops.conv, [x, weight, strides, *_]): ...
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refcomp import ops
from refcomp.ops.base import Operator, axes_of, is_one
from refcomp.spec.dtypes import DType
from refcomp.spec.ir import Func
from refcomp.spec.scalar import Scalar
from refcomp.spec.tensor import Origin, Stage, Tensor, in_order

Operand = Tensor | Scalar | float
"""An argument of an elementwise operator."""


def producer(x: Operand) -> Origin | None:
    """The call that gave a tensor, as its graph has it. An input, a constant and a number have none."""
    return x.origins[-1] if isinstance(x, Tensor) and x.origins else None


def view_or_stage(tensor: Tensor) -> Origin | Stage | None:
    """What makes a tensor, as fusion sees it: a view or a func, which stay as they are, or else a stage."""
    first = tensor.origins[0] if tensor.origins else None
    return first if first and (first.callee is ops.reshape or isinstance(first.callee, Func)) else tensor.stage


def untransposed(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`x` as a transpose: of which tensor, and by which order. Any other tensor is its own transpose."""
    match producer(x):
        case Origin(ops.transpose, [source, axes]):
            return source, axes_of(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    return x, tuple(range(x.ndim))


def is_scalar(x: Operand) -> bool:
    """Whether it is a number, or a tensor of one element."""
    return not isinstance(x, Tensor) or all(map(is_one, x.shape))


def by_channel(x: Operand) -> bool:
    """Whether it varies along no axis but the last."""
    return not isinstance(x, Tensor) or all(map(is_one, x.shape[:-1]))


def at_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with the leading axes of extent 1 that broadcasting would give it."""
    return ops.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def as_tensor(x: Operand, dtype: DType) -> Tensor:
    """An operand as a tensor. A number, which may be a formula of sizes, takes `dtype`."""
    return x if isinstance(x, Tensor) else ops.full((), x, dtype) if isinstance(x, Scalar) else ops.constant(x, dtype)


class Scaling(NamedTuple):
    """`x` times one number, or over it if it `divides`."""

    x: Tensor
    number: Tensor
    divides: bool

    def factor(self, dtype: DType) -> Tensor:
        """The scalar that multiplies `x`."""
        number = ops.reshape(self.number, ()).astype(dtype)
        return 1 / number if self.divides else number


class Site:
    """What a rewrite may ask about the graph. `readers` has the calls that read a tensor, and None for the caller.

    Without `fast_math`, a rewrite may neither narrow the range nor let an output feel an input that it does not read.
    """

    def __init__(self, outputs: Sequence[Tensor], fast_math: bool) -> None:
        self.fast_math = fast_math
        self.by_layout = False
        """Set by a rewrite that only moves weights. A check then replays it once for each shape, on a few rows."""
        self.calls: list[Origin] = in_order(outputs, producer)
        self.readers: dict[Operand, list[Origin | None]] = defaultdict(list, {y: [None] for y in outputs})
        self.premises: dict[Tensor, list[Tensor]] = {}
        """Tensors of which a rewrite has proved something, each with the earlier ones at which that proof starts."""
        self.domain: Tensor | None = None
        """A condition outside which the last rewrite claims nothing, since the graph's own result is noise there."""
        self.shared: dict[Tensor, Tensor] = {}
        """What a rewrite has made for one tensor, and will use again for others."""
        self._known: set[Tensor] = set()
        for call in self.calls:
            for x in dict.fromkeys(call.inputs):
                self.readers[x].append(call)
            if self.known(*call.inputs):
                self._known.update(call.outputs)

    def known(self, *values: Operand) -> bool:
        """Whether each is a number, or a tensor that depends on no input."""
        return all(not isinstance(x, Tensor) or x.constant or x in self._known for x in values)

    def producer(self, y: Operand, alone: bool = False) -> Origin | None:
        """The call that gave `y`. With `alone`, only if one call reads `y`, so that a rewrite of that one frees it."""
        return None if alone and len(self.readers[y]) > 1 else producer(y)

    def before(self, y: Tensor, operator: Operator, alone: bool = False) -> Tensor:
        """An optional step of a pattern: the first argument of `operator` if that gave `y`, and otherwise `y`."""
        call = self.producer(y, alone)
        return call.arguments[0] if call and call.callee is operator else y

    def scalings(self, y: Tensor, alone: bool) -> Iterator[Scaling]:
        """Each way to read `y` as a tensor of its rank and one number."""
        match self.producer(y, alone):
            case Origin(ops.multiply | ops.divide as operator, [a, b]):
                for x, number in [(a, b)] if operator is ops.divide else [(a, b), (b, a)]:
                    if isinstance(x, Tensor) and x.ndim == y.ndim and is_scalar(number):
                        yield Scaling(x, as_tensor(number, y.dtype), operator is ops.divide)
