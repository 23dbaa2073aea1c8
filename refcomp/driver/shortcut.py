"""Lets a call that is like the one before it skip the checks in Python, where the back end can make them itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from refcomp.driver.compiler import Compiler
from refcomp.spec.backend import Backend, Operand

_WORTH_ALIGNING = 128 << 10  # a smaller result comes from NumPy's own allocator, which is several times quicker


def _miss(arrays: tuple[Any, ...]) -> None:
    return None


def _zeros(backend: Backend, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    (array := backend.empty(shape, dtype)).fill(0)
    return array


class Shortcut:
    """`call(arrays)` returns the results, or None if the call must take the long way, which should then `learn`."""

    def __init__(self, compiler: Compiler) -> None:
        self.call: Callable[[tuple[Any, ...]], tuple[Any, ...] | None] = _miss
        self._compiler = compiler
        self._seen: Any = None
        self._tried = False

    def forget(self) -> None:
        """Note a call that has no shortcut."""
        self.call, self._seen = _miss, ()

    def learn(
        self,
        executable: Any,
        sizes: Mapping[str, int],
        given: Sequence[tuple[int, Any]],
        results: Sequence[tuple[int, Any]],
        zeroed: Callable[[int, Any], bool] = lambda place, array: False,
    ) -> None:
        """Note a call that has run: what the caller gave and got, each with its place among the plan's arguments.

        Shapes that change at every call would waste a shortcut, so all but the first must come twice in a row.
        """
        usable = hasattr(executable, "shortcut") and not self._compiler.check
        if not usable or any(type(array) is not np.ndarray for _, array in given):
            self.forget()
            return
        seen, self._seen = self._seen, (executable, sizes, [(place, array.shape) for place, array in given])
        if seen != self._seen:
            self.call, self._tried = _miss, False
        if self._tried or seen not in (None, self._seen):
            return
        backend = self._compiler.backend
        numbers = {place: number for number, (place, _) in enumerate(results)}
        operands = [Operand(place, x.shape, x.dtype, numbers.pop(place, None)) for place, x in given]
        for place, y in results:
            if place in numbers:
                maker: Any = np.zeros if zeroed(place, y) else np.empty
                if y.nbytes >= _WORTH_ALIGNING:
                    maker = partial(_zeros, backend) if zeroed(place, y) else backend.empty
                operands.append(Operand(place, y.shape, y.dtype, numbers[place], partial(maker, y.shape, y.dtype)))
        self.call, self._tried = executable.shortcut(operands, sizes) or _miss, True
