"""Values across lanes, and what floats stand for.

Iterations that run together are lanes, with one NumPy axis for each loop and the innermost loop's axis first. A value
is an array that broadcasts over those axes, or a scalar if all lanes agree. Such arrays are never changed in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.spec.arithmetic import apply, settled
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Op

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
