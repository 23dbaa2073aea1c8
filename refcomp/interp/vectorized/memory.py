"""Values and buffers across lanes: indices as sums of slots, storage with its shadow state, and the addresses in use.

Iterations that run together are lanes, with one NumPy axis for each loop and the innermost loop's axis first. A value
is an array that broadcasts over those axes, or a scalar if all lanes agree. Such arrays are never changed in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refcomp.interp.traps import element, located
from refcomp.spec.affine import wrap
from refcomp.spec.arithmetic import apply, settled
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Op
from refcomp.spec.ir import For, Stmt
from refcomp.support.pages import on_small_pages

Value = Any
"""An array or a scalar. Hot paths test `type(x) is np.ndarray`, which does not narrow a union for mypy."""
Mask = np.ndarray | None
"""The lanes that are active. None stands for all."""
Lane = tuple[int, ...]


class Floats:
    """Floats as IEEE numbers. The gate runs programs over other number systems by overriding these methods."""

    rounds = True
    """If false, a tensor-core instruction runs its body."""
    inconclusive = False
    """Set once an operation has run that makes the result less than sure."""

    def storage(self, dtype: DType) -> np.dtype[np.generic]:
        """The type of an array that holds floats of `dtype`."""
        return dtype.numpy

    def apply(self, op: Op, args: Sequence[np.ndarray]) -> np.ndarray:
        """An operation, other than a choice, with a float operand or result."""
        return apply(op.name, args, op.dtype)

    def lift(self, array: np.ndarray) -> np.ndarray:
        """IEEE numbers as these floats."""
        return array


def first_lane(chosen: Value, mask: Mask = None) -> Lane:
    """Of the active lanes in which `chosen` holds, the one that the serial loops would reach first."""
    # The outermost loop has the last axis, so the transpose in row-major order is the order of the serial loops.
    flipped = np.asarray(chosen if mask is None else chosen & mask).T
    return tuple(int(place) for place in np.unravel_index(flipped.argmax(), flipped.shape))[::-1]


def pick(value: Value, lane: Lane) -> Value:
    """What `value` is in one lane."""
    if type(value) is not np.ndarray:
        return value
    lane = (0,) * value.ndim + lane
    places = zip(lane[len(lane) - value.ndim :], value.shape, strict=True)
    return settled(np.asarray(value[tuple(place if extent > 1 else 0 for place, extent in places)]))


Terms = tuple[tuple[int, int], ...]


class Affine(NamedTuple):
    """An index: `offset` plus some slots, each times a factor."""

    terms: Terms = ()
    offset: int = 0

    def plus(self, other: Affine, factor: int = 1) -> Affine:
        """`self + other * factor`."""
        terms = dict(self.terms)
        for slot, own in other.terms:
            terms[slot] = wrap(terms.get(slot, 0) + own * factor)
        return Affine(tuple(term for term in terms.items() if term[1]), wrap(self.offset + other.offset * factor))

    def split(self, slots: Sequence[Value]) -> tuple[Value, Terms]:
        """The sum of the terms that vary across lanes, and the other terms."""
        varying: Value = 0
        for slot, factor in self.terms:
            if type(slots[slot]) is np.ndarray:
                term = slots[slot] if factor == 1 else slots[slot] * factor
                varying = term if type(varying) is int else varying + term
        return varying, tuple(term for term in self.terms if type(slots[term[0]]) is not np.ndarray)


class Storage(NamedTuple):
    """How a buffer is held: the slots of its memory and of each lane's copy number, and the box that is kept."""

    memory: int
    copy: int
    shape: tuple[int, ...]
    extents: tuple[int, ...]
    stride: int
    """How far apart the copies lie."""
    origins: tuple[Affine, ...] = ()


class Place(NamedTuple):
    """A statement, its block, and the slots of the loops and buffers around it."""

    buffers: dict[Buffer, Storage]
    stmt: Stmt | None = None
    block: str | None = None
    loops: tuple[tuple[For, int], ...] = ()

    def __str__(self) -> str:
        return located(self.block, self.stmt)


PENDING_WRITE = 1 << 32
"""What `Memory.pending` counts for a write. A read counts 1, so one comparison tells if either is under way."""


@dataclass(eq=False)
class Memory:
    """A box of one buffer, with a copy for each lane of the `depth` loops that ran as lanes when it was made."""

    buffer: Buffer
    data: np.ndarray
    storage: Storage
    origins: Sequence[Value] = ()
    depth: int = 0
    shared_axes: tuple[int, ...] = ()
    """The lane axes along which one copy serves."""
    written: np.ndarray | None = None
    """Which elements have been written. None if all have."""
    initialized: set[tuple[Site, int]] = field(default_factory=set)
    """Some sites and offsets whose elements have all been written, so that a load there need not look at `written`."""
    pending: np.ndarray | None = None
    """For each element, the asynchronous accesses that are under way."""

    @cached_property
    def owners(self) -> np.ndarray:
        """The shadow array of the race check, with a lane for each element. Each check clears just what it looks at."""
        on_small_pages(owners := np.empty(self.data.size, np.int64))
        return owners

    def name(self, address: int, lane: Lane) -> str:
        """The element that a lane finds at `address`."""
        indices = [int(place) for place in np.unravel_index(address % self.storage.stride, self.storage.extents)]
        for axis, origin in enumerate(self.origins):
            indices[axis] += pick(origin, lane)
        return element(self.buffer.name, indices)


@dataclass(eq=False)
class Site:
    """An address for each active lane, from an offset that is given with each use. Other lanes hold any number."""

    address: Value
    mask: Mask

    @cached_property
    def _packed(self) -> tuple[Value, Mask]:
        if self.mask is None:
            return self.address, None
        address, mask = np.broadcast_arrays(self.address, self.mask)
        return address[mask], np.ascontiguousarray(mask)

    @property
    def active(self) -> Value:
        """The addresses of the active lanes."""
        return self._packed[0]

    def take(self, data: np.ndarray, offset: int) -> Value:
        """What each lane finds."""
        if type(self.address) is int:
            return settled(data[offset + self.address, ...])
        # "clip" lets inactive lanes hold any address. Those of the active lanes have been checked.
        return data[offset:].take(self.address, mode="clip")

    def put(self, data: np.ndarray, offset: int, value: Value) -> None:
        """Write each active lane's value. Where lanes collide, any of them wins."""
        address, mask = self._packed
        if type(value) is np.ndarray:
            shape = np.shape(address if mask is None else mask)
            # The value varies along a lane axis that the address does not, so those lanes collide.
            if value.shape != shape and (whole := np.broadcast_shapes(shape, value.shape)) != shape:
                return Site(np.broadcast_to(self.address, whole), self.mask).put(data, offset, value)
            if mask is not None:
                value = np.broadcast_to(value, shape)[mask]
        data[offset:][address] = value

    def anywhere(self, found: Value) -> bool:
        """Whether `found` holds in some active lane."""
        if type(found) is not np.ndarray:
            return bool(found)
        return bool((found if self.mask is None else found & self.mask).any())
