"""Sets of a buffer's elements, whose cost follows the rows and columns in use and not the buffer's size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_

import numpy as np

from refcomp.interp.vectorized.memory import Value

Points = Mapping[int, np.ndarray]
"""Some points over some of a buffer's axes: for each of those axes, the points' indices."""


@dataclass
class Marks:
    """Coordinate compression: three columns of a 576 x 49,152 matrix take 576 x 3 `cells`.

    For each axis, `slots` gives each index its place in `cells`, or -1 if no marked element has that index.
    """

    slots: list[np.ndarray]
    cells: np.ndarray

    @staticmethod
    def empty(shape: Sequence[int]) -> Marks:
        slots = [np.full(extent, -1, np.min_scalar_type(-1 - extent)) for extent in shape]
        return Marks(slots, np.zeros([0] * len(shape), bool))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.slots))

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.cells))

    def add(self, factors: Sequence[Points]) -> None:
        """Mark the Cartesian product of some sets of points. An axis that none of them has is marked whole."""
        given = {axis: indices for points in factors for axis, indices in points.items()}
        extents = []
        for axis, (slots, used) in enumerate(zip(self.slots, self.cells.shape, strict=True)):
            new = np.zeros(len(slots), bool)
            new[given.get(axis, slice(None))] = True
            fresh = np.flatnonzero(new & (slots < 0))
            slots[fresh] = np.arange(used, used + len(fresh))
            extents.append(used + len(fresh))
        if tuple(extents) != self.cells.shape:
            old, self.cells = self.cells, np.zeros(extents, bool)
            self.cells[tuple(map(slice, old.shape))] = old
        shadows = []
        for points in factors:
            shadows.append(shadow := np.zeros([n if axis in points else 1 for axis, n in enumerate(extents)], bool))
            shadow[tuple(own[points[axis]] if axis in points else 0 for axis, own in enumerate(self.slots))] = True
        self.cells |= reduce(and_, shadows, np.array(True))

    def add_flat(self, places: np.ndarray | slice) -> None:
        """Mark elements by their flat indices."""
        if len(flat := np.arange(prod(self.shape))[places] if isinstance(places, slice) else places):
            self.add([dict(enumerate(np.unravel_index(flat, self.shape)))] if self.shape else [])

    def projected(self, axes: Sequence[int]) -> Marks:
        """The points over some axes, in ascending order, at which any element is marked."""
        return Marks([self.slots[axis] for axis in axes], project(self.cells, axes))

    def holds(self, *places: Value) -> Value:
        """Whether some elements are marked. An index outside counts as the nearest edge, so a stray write is kept."""
        if not self.cells.size:
            return False
        found = [slots.take(place, mode="clip") for slots, place in zip(self.slots, places, strict=True)]
        return reduce(and_, (slot >= 0 for slot in found), self.cells[tuple(found)])

    def dense(self) -> np.ndarray:
        """A flag for each element of the buffer."""
        flags, used = np.zeros(self.shape, bool), [np.flatnonzero(slots >= 0) for slots in self.slots]
        flags[np.ix_(*used)] = self.cells[np.ix_(*(x[at] for x, at in zip(self.slots, used, strict=True)))]
        return flags


def project(flags: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`any` over all the other axes."""
    for axis in sorted(set(range(flags.ndim)) - set(axes)):  # NumPy is far quicker with the outermost axes first
        flags = np.any(flags, axis, keepdims=True)
    return flags.reshape([flags.shape[axis] for axis in axes])
