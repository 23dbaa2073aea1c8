"""An inline cache of one entry: a call that is like the one before skips the binding and the guards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import cast

import numpy as np

from refcomp.runtime.arguments import same_memory
from refcomp.runtime.variant import Variant
from refcomp.spec.addresses import extent_at
from refcomp.spec.backend import ANY_EXTENT, Array, Backend, FastCall, Operand, Sizes
from refcomp.spec.expr import Const, Expr, Var
from refcomp.spec.graph import Graph
from refcomp.support.errors import Trap

_WORTH_ALIGNING = 128 << 10  # a smaller result comes from NumPy's own allocator, which is several times quicker
_STEADY = 8
"""After so many calls at the same sizes, one that is made for just those is worth its set-up."""

_Shape = tuple[int, ...]
_Given = Sequence[tuple[int, Array]]


def _miss(arrays: tuple[object, ...]) -> None:
    return None


def _zeros(backend: Backend, shape: Sequence[int], dtype: np.dtype) -> Array:
    (array := backend.empty(shape, dtype)).fill(0)
    return array


def _maker(backend: Backend, shape: _Shape, dtype: np.dtype, zeroed: bool = False) -> Callable[[], Array]:
    make: Callable[..., Array] = np.zeros if zeroed else np.empty
    if math.prod(shape) * dtype.itemsize >= _WORTH_ALIGNING:
        make = partial(_zeros, backend) if zeroed else backend.empty
    return partial(make, shape, dtype)


def _at_one_size(variant: Variant, sizes: Sizes, given: _Given, results: Sequence[Array]) -> FastCall | None:
    """A call that the back end makes all by itself, on arrays of these shapes."""
    if variant.from_data or len({place for place, _ in given if place >= 0}) < sum(place >= 0 for place, _ in given):
        return None
    numbers = {place: at for at, place in enumerate(variant.results)}
    operands = [Operand(place, x.shape, x.dtype, numbers.pop(place, None)) for place, x in given]
    for place, at in numbers.items():
        y, zeroed = results[at], variant.needs_zeros(place, results[at])
        make = _maker(variant.device.backend, y.shape, y.dtype, zeroed)
        operands.append(Operand(place, y.shape, y.dtype, at, make, zeroed))
    return variant.executable.fast_call(operands, sizes)


class _AtAnySize:
    """A graph's call at whichever of its sizes the arrays have, as a decoder's steps need, whose context grows.

    This reads the sizes, checks the shapes and makes the results. The back end checks the rest.
    """

    def __init__(self, variant: Variant, sizes: Sizes, given: _Given, may_settle: bool) -> None:
        """If it `may_settle`, it misses once the sizes have stopped changing."""
        self.variant, params, places = variant, variant.params, [place for place, _ in given]
        last = {place: at for at, place in enumerate(places)}
        # A cache comes twice, as a past and as the array for its present. The native call gets the second.
        self._twins = [(at, last[place]) for at, place in enumerate(places) if place >= 0 and last[place] != at]
        self._passed = [at for at, place in enumerate(places) if place < 0 or last[place] == at]
        self._new = [place for place in variant.results if place not in last]
        self._updates = len(self._new) < len(variant.results)
        formulas = [params[place].shape if place >= 0 else tuple(map(Const, x.shape)) for place, x in given]
        where = {n: (at, axis) for at, shape in reversed(list(enumerate(formulas))) for axis, n in enumerate(shape)}
        self._vars = [var for var in variant.program.sizes if var in where]
        self._where = [where[var] for var in self._vars]
        self._fixed = {var.name: sizes[var.name] for var in variant.program.sizes if var not in where}
        """The sizes that no extent is by itself. They keep the values that they have now."""
        self._formulas = list(dict.fromkeys(formulas))
        self._kinds = list(map(self._formulas.index, formulas))
        self._plan = lru_cache(maxsize=64)(self._new_plan)
        self._last: _Shape | None = None
        self._repeats, self._steady = 0, _STEADY if may_settle else math.inf
        numbers = {place: at for at, place in enumerate(variant.results)}
        types = [(places[at], given[at][1].ndim, given[at][1].dtype) for at in self._passed]
        types += [(place, len(params[place].shape), params[place].dtype.numpy) for place in self._new]
        operands = [Operand(place, (ANY_EXTENT,) * rank, dtype, numbers.get(place)) for place, rank, dtype in types]
        self._native = variant.executable.fast_call(operands, None) or _miss
        alike = {params[place].but(name=""): place for place in self._new}
        self._like = [alike[params[place].but(name="")] for place in self._new]

    def has_settled(self, variant: Variant) -> bool:
        return variant is self.variant and self._repeats >= self._steady

    def _new_plan(self, *values: int) -> tuple[Sizes, list[_Shape], list[Callable[[], Array]]] | None:
        """The sizes by name, the shapes that the arguments must have, and what makes each new result."""
        variant, pairs = self.variant, list(zip(self._vars, values, strict=True))
        if not all(var.least <= n <= (var.bound or 0) for var, n in pairs):
            return None
        sizes = self._fixed | {var.name: n for var, n in pairs}

        def length(extent: Expr) -> int:
            return sizes[extent.name] if isinstance(extent, Var) else extent_at(extent, sizes)

        shapes = [tuple(map(length, formula)) for formula in self._formulas]
        rooms = {at: (variant.room(at, sizes), variant.params[at].dtype.numpy) for at in set(self._like)}
        needed = {at: math.prod(shape) * dtype.itemsize for at, (shape, dtype) in rooms.items()}
        variant.device.require_memory(f"a call of {variant.program.name}", sum(map(needed.__getitem__, self._like)))
        makers = {at: _maker(variant.device.backend, *room) for at, room in rooms.items()}
        return sizes, [shapes[kind] for kind in self._kinds], [makers[at] for at in self._like]

    def __call__(self, arguments: tuple[object, ...]) -> tuple[Array, ...] | None:
        arrays, variant = cast(tuple[Array, ...], arguments), self.variant
        try:
            shapes = [x.shape for x in arrays]
            values = tuple([shapes[at][axis] for at, axis in self._where])
        except (AttributeError, IndexError):
            return None
        self._last, self._repeats = values, self._repeats + 1 if values == self._last else 0
        if self._repeats >= self._steady or {*map(type, arrays)} - {np.ndarray}:
            return None
        if (plan := self._plan(*values)) is None or shapes != plan[1]:
            return None
        if not all(arrays[a] is arrays[b] or same_memory(arrays[a], arrays[b]) for a, b in self._twins):
            return None
        sizes = dict(plan[0])
        try:
            results = self._native((*[arrays[at] for at in self._passed], *[make() for make in plan[2]], sizes))
        except Trap as trap:
            if not self._updates:
                return None  # the slow path knows what to do about a guess that was too small
            variant.explain(trap, sizes)
            raise
        if results is None or not variant.from_data:
            return results
        return tuple(variant.trimmed(at, y, sizes) for at, y in zip(variant.results, results, strict=True))


class FastPath:
    """`call(arrays)` returns the results, or None if the call must take the slow path, which then records it."""

    def __init__(self) -> None:
        self.call: FastCall = _miss
        self._last: tuple[object, ...] | None = None
        self._tried = False

    def clear(self) -> None:
        """Record a call that can have no fast path."""
        self.call, self._last = _miss, ()

    def record(
        self, variant: Variant, sizes: Sizes, given: Sequence[tuple[int, Array | None]], results: Sequence[Array]
    ) -> None:
        """Record a call that has run. Each argument comes with its position among the variant's `params`, or -1,
        and is None if the caller passed something else than an array.

        Variants that change at every call would waste the set-up, so all but the first must come twice in a row. If
        the shapes do too, the call is made for those alone, which is quickest.
        """
        arrays = [(place, x) for place, x in given if x is not None]
        if len(arrays) < len(given) or not variant.repeatable:
            self.clear()
            return
        last, self._last = self._last, (variant, [at for at, _ in arrays], sizes, [x.shape for _, x in arrays])
        settles = isinstance(self.call, _AtAnySize) and self.call.has_settled(variant)
        if last != self._last or settles:
            self.call, self._tried = _miss, False
        if self._tried or (last is not None and last[:2] != self._last[:2]):
            return
        self._tried = is_steady = settles or last in (None, self._last)
        if is_steady and (call := _at_one_size(variant, sizes, arrays, results)):
            self.call = call
        elif isinstance(variant.program, Graph) and variant.executable.takes_sizes:
            self.call = _AtAnySize(variant, sizes, arrays, may_settle=not is_steady)
