"""Tensors that remember how they are computed, the funcs that compute them, and constants, known by their digests."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from refcomp.spec.dtypes import DType, as_dtype
from refcomp.spec.expr import ZERO, Buffer, Expr, Load, Var, const, index, sizes_in
from refcomp.spec.identifiers import claim, identifier
from refcomp.spec.ir import Alloc, Axis, Block, Body, For, Func, nest
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.names import rebind, unique_names
from refcomp.spec.node import Node, find
from refcomp.spec.scalar import Dim, IterVar, Local, Scalar, as_dim, as_expr, as_shape
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.pages import Copier, in_memory, require_memory

OPERATORS: dict[str, Any] = {}
"""The operators by name. Each enters itself as `refcomp.ops`, where every tensor comes from, is imported."""
_SERIALS = count()


class Handle(Buffer):
    """A tensor's buffer. It equals only itself, and leads back to the tensor."""

    tensor: Tensor


class DataSize(Var):
    """A size parameter whose value is in a tensor. It equals only itself, and leads back to that `source`."""

    source: Tensor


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

    @property
    def original(self) -> Stage:
        """The first stage with the same statements. Its inputs and outputs stand for this one's, in order."""
        return vars(self).get("copied", self)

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
        return OPERATORS[name](*(operands[::-1] if swapped else operands))

    return method


@dataclass(eq=False, repr=False)
class Tensor:
    """An input, a `constant`, or the result of a `stage`. `origins` has the calls that gave it, innermost first."""

    shape: tuple[Dim, ...]
    dtype: DType
    name: str
    stage: Stage | None = None
    constant: Any = None
    origins: list[Origin] = field(default_factory=list)
    in_lanes: bool = False
    """Whether it is a plain sum, whose terms a graph adds in the blocked order of `ops.summation`."""
    serial: int = field(default_factory=_SERIALS.__next__)
    """Rises with each new tensor, so a region can tell those that it made from those that it captures."""
    __array_ufunc__ = None
    op = property(lambda self: self.stage or Stage((), (self,), ()))
    struct_info = ty = property(lambda self: self)  # where Relax keeps the shape and the dtype

    def __post_init__(self) -> None:
        self.shape = tuple(map(as_dim, self.shape))
        if len(self.shape) > MAX_RANK:
            raise InvalidProgram(f"{self.name} has {len(self.shape):,} axes, and the limit is {MAX_RANK}")
        if any(type(extent) is int and extent < 0 for extent in self.shape):
            raise InvalidProgram(f"{self.name} has a negative extent in its shape {self.shape}")
        self.ndim = len(self.shape)
        self.varies = self.constant is None  # until a stage says that it reads constants alone
        self.buffer = Handle(self.name, tuple(map(as_expr, self.shape)), self.dtype)
        self.buffer.__dict__["tensor"] = self

    def __copy__(self) -> Tensor:
        """A new tensor with the same type, stage and origins, and a buffer of its own."""
        other, buffer = object.__new__(type(self)), Handle(self.buffer.name, self.buffer.shape, self.dtype)
        vars(other).update(vars(self), origins=self.origins[:], serial=next(_SERIALS), buffer=buffer)
        vars(buffer)["tensor"] = other
        return other

    @property
    def is_number(self) -> bool:
        """Whether it is a constant of one element, which an expression holds as a literal."""
        return bool(self.constant) and all(extent == 1 for extent in self.shape)

    @staticmethod
    def like(buffer: Buffer, name: str | None = None) -> Tensor:
        """A new tensor with a buffer's shape and dtype."""
        return Tensor(as_shape(buffer.shape), buffer.dtype, name or buffer.name)

    def __getitem__(self, indices: Any) -> Scalar:
        indices = indices if isinstance(indices, tuple | list) else (indices,)
        if len(indices) != self.ndim:
            raise InvalidProgram(f"{self.name} has {self.ndim} axes, but is given {len(indices)} indices")
        place = tuple(index(as_expr(at)) for at in indices)
        array = self.constant.array if self.is_number else None
        if array is not None and all(at == ZERO for at in place):
            return Scalar(const(array.item(), self.dtype))
        return Scalar(Load(self.buffer, place))

    def __call__(self, *indices: Any) -> Scalar:
        return self[indices]

    def __iter__(self) -> Any:
        raise InvalidProgram(f"{self.name} is one tensor, where a list of them is needed")

    def __repr__(self) -> str:
        return type_text(self.dtype, self.shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __and__, __or__, __invert__ = map(_operator, ("bitwise_and", "bitwise_or", "bitwise_not"))
    __neg__, __matmul__, astype = map(_operator, ("negative", "matmul", "astype"))


def type_text(dtype: DType, shape: Sequence[Dim]) -> str:
    """A tensor's type, as in `float32[n, 4]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def deferred(
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    build: Callable[[], Sequence[Node]],
    like: Stage | None = None,
) -> Stage:
    """A stage whose statements `build` gives, when they are first read. They may be `like` those of another."""
    stage = object.__new__(_Deferred)  # `__init__` would ask for the body
    vars(stage).update(inputs=inputs, outputs=outputs, build=build, **({"copied": like.original} if like else {}))
    return stage


def define(outputs: Sequence[Tensor], body: Sequence[Node], build: Callable[[], Body] | None = None) -> None:
    """Make `body` the stage that computes `outputs`. The other tensors that it reads are its inputs.

    With `build`, which gives the statements, `body` need only have their loads, in order.
    """
    read = dict.fromkeys(load.buffer.tensor for load in find(body, Load) if isinstance(load.buffer, Handle))
    inputs = tuple(tensor for tensor in read if tensor not in outputs)
    stage = deferred(inputs, tuple(outputs), build or partial(tuple, body))
    for tensor in outputs:
        tensor.stage, tensor.varies = stage, any(x.varies for x in inputs)


Producer = TypeVar("Producer", bound=Stage | Origin)


def in_order(
    outputs: Iterable[Tensor],
    maker: Callable[[Tensor], Producer | None],
    needs: Callable[[Producer], Sequence[Tensor]] = attrgetter("inputs"),
) -> list[Producer]:
    """The stages or origins that `outputs` need, producers first. `maker` gives a tensor's, or None for a leaf."""
    order: list[Producer] = []
    seen = set()
    pending = [(maker(tensor), False) for tensor in reversed(list(outputs))]
    while pending:
        step, ready = pending.pop()
        if step is not None and ready:
            order.append(step)
        elif step is not None and step not in seen:
            seen.add(step)
            pending.append((step, True))
            pending += [(maker(tensor), False) for tensor in reversed(needs(step))]
    return order


def block_nest(name: str, ranges: Sequence[tuple[Var, str, Expr]], body: Body, init: Body = ()) -> Body:
    """Loops around one block. Each range is a variable that `body` uses, the kind of its axis, and its extent."""
    inside = {var: Local(f"v_{var.name}") for var, _, _ in ranges}
    axes = tuple(Axis(inside[var], kind, extent, var) for var, kind, extent in ranges)
    block = Block(name, axes, rebind(body, inside), init=rebind(init, inside))
    return nest([For(var, extent, ()) for var, _, extent in ranges], (block,))


def make_func(name: str, params: Sequence[Tensor], stages: Sequence[Stage], labels: Sequence[str] = ()) -> Func:
    """The func that runs `stages`. Results that are not among `params` are scratch; `labels` renames the parameters."""
    tensors = list(dict.fromkeys([*params, *(tensor for stage in stages for tensor in stage.outputs)]))
    extents = [extent for tensor in tensors for extent in tensor.buffer.shape]
    taken = {size.name for size in sizes_in([*extents, *(stmt for stage in stages for stmt in stage.body)])}
    buffers: dict[Any, Any] = {}
    for place, tensor in enumerate(tensors):
        label = claim(identifier(labels[place] if place < len(labels) else tensor.name), taken)
        buffers[tensor.buffer] = Buffer(label, tensor.buffer.shape, tensor.dtype)
    body: Body = ()
    for stage in stages:
        names, local = dict(buffers), set(taken)
        for var in dict.fromkeys(node.__dict__.get("var") for node in find(stage.body, Node)):
            if isinstance(var, Local):
                names[var] = Var(claim(identifier(var.name), local), var.dtype)
        for old in (alloc.buffer for alloc in find(stage.body, Alloc)):
            names[old] = Buffer(claim(identifier(old.name), local), old.shape, old.dtype, old.scope)
            taken.add(names[old].name)
        body += rebind(stage.body, names)
    found = tuple(buffers.values())
    return unique_names(Func(identifier(name), found[: len(params)], body, found[len(params) :]))


@dataclass(frozen=True, eq=False)
class Data(Node):
    """A constant's contents, which only `digest` identifies. `array` is None if a text named data that is not here."""

    digest: str
    array: np.ndarray | None = field(repr=False)

    def _key(self) -> tuple[Any, ...]:
        return (self.digest,)

    @staticmethod
    def of(array: np.ndarray, copy: Copier | None = None) -> Data:
        """The data equal to a contiguous array. Without a way to `copy` the array, it makes that read-only."""
        # The copy comes first, so that the digest is right even if the array is a file that changes meanwhile.
        array = copy(array) if copy else array
        return Data.shared(Data.digest_of(array), array)

    @staticmethod
    def digest_of(array: np.ndarray) -> str:
        """What identifies a contiguous array."""
        digest = hashlib.sha256(f"{as_dtype(array.dtype)}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()[:32]

    @staticmethod
    def shared(digest: str, array: np.ndarray) -> Data:
        """The one data that has this digest, which is known to be the array's."""
        array.flags.writeable = False
        return _LIVE.setdefault(digest, Data(digest, array))


_LIVE: WeakValueDictionary[str, Data] = WeakValueDictionary()
"""Data by digest, for as long as something else holds it. Equal constants share memory, and texts find theirs."""


def data_named(digest: str) -> Data:
    """The data with this digest."""
    return _LIVE.get(digest) or Data(digest, None)


def constant(value: Any, dtype: Any = None, name: str = "constant") -> Tensor:
    """A tensor that holds a copy of an array."""
    return copied_constant(value, dtype, name, in_memory)


@default_floats()
def copied_constant(value: Any, dtype: Any, name: str, copy: Copier) -> Tensor:
    """A `constant` whose copy is made by `copy`, which may map it from a file."""
    require_memory(name, getattr(value, "nbytes", 0))  # a view may stand for far more than it holds
    try:
        array = np.asarray(value, None if dtype is None else as_dtype(dtype).numpy, order="C")
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidProgram(f"a constant needs a rectangular array of numbers that fit its dtype: {error}") from None
    kind = as_dtype(array.dtype)
    return Tensor(array.shape, kind, name, constant=Data.of(array.astype(kind.numpy, copy=False), copy))
