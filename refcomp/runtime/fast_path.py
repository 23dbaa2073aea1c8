"""An inline cache of one entry: a call that is like the one before skips the binding and the guards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from refcomp.runtime.variant import Variant
from refcomp.spec.backend import Array, Backend, FastCall, Operand, SizedCall, Sizes

_WORTH_ALIGNING = 128 << 10  # a smaller result comes from NumPy's own allocator, which is several times quicker


def _miss(arrays: tuple[object, ...]) -> None:
    return None


def _zeros(backend: Backend, shape: Sequence[int], dtype: np.dtype) -> Array:
    (array := backend.empty(shape, dtype)).fill(0)
    return array


def _cut_to_size(variant: Variant, call: SizedCall, arrays: tuple[object, ...]) -> tuple[Array, ...] | None:
    if (found := call(arrays)) is None:
        return None
    return tuple(variant.trimmed(at, y, found[1]) for at, y in zip(variant.results, found[0], strict=True))


class FastPath:
    """`call(arrays)` returns the results, or None if the call must take the slow path, which then records it."""

    def __init__(self) -> None:
        self.call: FastCall = _miss
        self._last: object = None
        self._tried = False

    def clear(self) -> None:
        """Record a call that can have no fast path."""
        self.call, self._last = _miss, ()

    def record(
        self, variant: Variant, sizes: Sizes, given: Sequence[tuple[int, Array | None]], results: Sequence[Array]
    ) -> None:
        """Record a call that has run. Each argument comes with its position among the variant's `params`, or -1,
        and is None if the caller passed something else than an array.

        Shapes that change at every call would waste the set-up, so all but the first must come twice in a row.
        """
        arrays = [(place, x) for place, x in given if x is not None]
        if len(arrays) < len(given) or not variant.repeatable:
            self.clear()
            return
        last, self._last = self._last, (variant, sizes, [(place, x.shape) for place, x in arrays])
        if last != self._last:
            self.call, self._tried = _miss, False
        if self._tried or last not in (None, self._last):
            return
        backend, numbers = variant.device.backend, {place: at for at, place in enumerate(variant.results)}
        operands = [Operand(place, x.shape, x.dtype, numbers.pop(place, None)) for place, x in arrays]
        for place, at in numbers.items():
            y, zeroed = results[at], variant.needs_zeros(place, results[at])
            shape = variant.room(place, sizes) if place in variant.from_data else y.shape
            make: Callable[..., Array] = np.zeros if zeroed else np.empty
            if math.prod(shape) * y.dtype.itemsize >= _WORTH_ALIGNING:
                make = partial(_zeros, backend) if zeroed else backend.empty
            operands.append(Operand(place, shape, y.dtype, at, partial(make, shape, y.dtype), zeroed))
        if not variant.from_data:
            self.call = variant.executable.fast_call(operands, sizes) or _miss
        elif sized := variant.executable.sized_call(operands, sizes):
            self.call = partial(_cut_to_size, variant, sized)
        self._tried = True
