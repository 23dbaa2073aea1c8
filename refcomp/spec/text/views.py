"""Views and pointers: TVMScript's other names for a buffer's elements. Reading resolves them, so the IR has neither."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import INDEX, DType
from refcomp.spec.expr import ONE, ZERO, Buffer, Const, Expr, Load
from refcomp.spec.text.functions import known, ramp, reinterpret
from refcomp.spec.text.values import Value, at_lane, broadcast, convert, lane, lanes_of, minus, plus, times
from refcomp.support.errors import InvalidProgram

Indices = tuple[Expr, ...]


def compact(shape: Sequence[Expr]) -> Indices:
    """The strides of a row-major array."""
    return tuple(reduce(times, shape[axis + 1 :], ONE) for axis in range(len(shape)))


def flatten(indices: Indices, shape: Indices) -> Expr:
    """An element's position in row-major order."""
    return reduce(lambda flat, axis: plus(times(flat, shape[axis]), indices[axis]), range(len(shape)), ZERO)


def unflatten(flat: Expr, shape: Indices) -> Indices:
    """The element at a position in row-major order. One that is past either end is so in its first index."""
    if not shape and flat != ZERO:
        raise InvalidProgram("a buffer with no axes has only one element")
    digits: list[Expr] = []
    for extent in shape[:0:-1]:
        digits.append(flat % extent)
        flat //= extent
    return (flat, *digits[::-1]) if shape else ()


def same(left: Expr, right: Expr) -> bool:
    """Whether two indices are equal by algebra alone."""
    return left == right or simplify(left - right, {}) == ZERO


@dataclass(frozen=True)
class Pointer:
    """The address of an element."""

    element: Load

    @property
    def offset(self) -> Expr:
        """How many elements of its buffer come before it."""
        return flatten(self.element.indices, self.element.buffer.shape)

    def advanced(self, count: Expr) -> Pointer:
        """The address so many elements on."""
        buffer = self.element.buffer
        return self if count == ZERO else Pointer(Load(buffer, unflatten(plus(self.offset, count), buffer.shape)))


@dataclass(frozen=True)
class View:
    """A name for a buffer or for a part of one. `place` maps its indices to the buffer's.

    If its elements are vectors, their `lanes` are the last axis of `shape`, which the text does not index.
    """

    buffer: Buffer
    shape: Indices
    place: Callable[[Indices], Indices] = tuple
    depth: int = 0
    written: tuple[Value, ...] | None = None
    """The shape as it was declared, which has TVM's types."""
    lanes: int = 1
    pointer: Pointer | None = None
    """What it was declared over."""
    steps: Indices | None = None
    """Its strides, unless it is compact."""
    pun: DType | None = None
    """The type of its scalars, if that is not the buffer's. Each is then made of one or more of the `lanes`."""

    @property
    def ratio(self) -> int:
        """How many of the buffer's scalars make one of its own."""
        return self.pun.bits // self.buffer.dtype.bits if self.pun else 1

    @property
    def rank(self) -> int:
        """How many indices the text gives it."""
        return len(self.shape) - (self.lanes > 1)

    @property
    def strides(self) -> Indices:
        """How many scalars apart neighbours along each axis are."""
        return compact(self.shape) if self.steps is None else self.steps

    @property
    def data(self) -> Pointer:
        """TVM's `A.data`. A matched region has that of its source."""
        return self.pointer or Pointer(Load(self.buffer, (ZERO,) * len(self.buffer.shape)))

    @property
    def start(self) -> Pointer:
        """The address of its first element."""
        return Pointer(Load(self.buffer, self.place((ZERO,) * len(self.shape))))

    @property
    def elem_offset(self) -> Expr:
        """How many scalars its first element lies past `data`."""
        return minus(self.start.offset, self.data.offset)

    def load(self, parts: Sequence[Value | slice]) -> Load:
        """An element. It is a vector if the last index is a slice or a vector, or if the view holds vectors."""
        indices = tuple(map(_index, parts, self.shape))
        if lanes_of(indices[:-1]) > 1:
            raise InvalidProgram("only the last index can be a slice or a vector")
        if self.lanes > 1:
            each = lane((count := lanes_of(indices)) * self.lanes)
            indices = (*at_lane(indices, each // self.lanes), each % self.lanes if count > 1 else each)
        return Load(self.buffer, self.place(indices))

    def value_of(self, element: Load) -> Expr:
        """What the view sees in one of its `load`s."""
        return reinterpret(element, self.pun, lanes_of(element) // self.ratio) if self.pun else element

    def bits_for(self, element: Load, value: Value) -> Value:
        """What to store there so that it sees `value`."""
        if not self.pun:
            return value
        lanes, own = lanes_of(element), convert(value, self.pun)
        own = broadcast(own, lanes // self.ratio) if lanes_of(own) == 1 else own
        return reinterpret(own, element.dtype, lanes)


def _index(part: Value | slice, extent: Expr) -> Expr:
    if isinstance(part, slice):
        start = ZERO if part.start is None else convert(part.start, INDEX)
        stop = extent if part.stop is None else convert(part.stop, INDEX)
        step = 1 if part.step is None else known(part.step, "a slice's step")
        length = known(simplify(stop - start, {}), "the length of a slice")
        part = ramp(start, step, -(-length // step) if step else 0)
    return convert(part, INDEX)


def view_at(pointer: Pointer, shape: Indices, strides: Indices | None = None, offset: Expr = ZERO) -> View:
    """An array of another shape over the elements from `offset` past a pointer."""
    buffer, start = pointer.element.buffer, plus(pointer.offset, offset)

    def place(indices: Indices) -> Indices:
        if not buffer.shape and all(extent == Const(1) for extent in shape):
            return unflatten(start, ())
        flat = flatten(indices, shape) if strides is None else reduce(plus, map(times, indices, strides), ZERO)
        return unflatten(plus(start, flat), buffer.shape)

    whole = start == ZERO and shape == buffer.shape and strides in (None, compact(shape))
    return View(buffer, shape, tuple if whole else place, int(not whole), pointer=pointer, steps=strides)
