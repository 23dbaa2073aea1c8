"""Input generation: random inputs for every comparison, and directed ones for a search.

All are seeded, so a verdict can be repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product, zip_longest
from math import prod

import ml_dtypes
import numpy as np

from refcomp.gate.numbers import HALF
from refcomp.spec.access import accesses
from refcomp.spec.addresses import shape_at
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, DType
from refcomp.spec.expr import Buffer, Load, Op, Var
from refcomp.spec.ir import Func, While, loaded, statements_of
from refcomp.spec.node import find

KINDS = ("signed", "random", "special")
ORDERED_KINDS = ("rising", "falling", "one-spike")
"""For programs that pick among values: negative with each row's last the largest, the opposite, and one large value."""
FIELD = "finite-field"
PERIOD = 65521
"""Larger inputs repeat after this many elements. It is prime, so that no two rows are alike."""
POWERS = (10, -20, 20, 3, -6, 60, -60, 6, 14, 30, 120)
"""The `SCALED` kinds of input are multiplied by 2 to each of these."""
SCALED = ("small", "large")
TIED = (-1, 0, 1, 2)
"""With so few values, most maxima are ties."""
MOST_BOUNDARIES, MOST_SPIKES, REPEATS = 12, 3, 4

Source = Callable[[np.random.Generator, int, DType], np.ndarray]
"""It gives some numbers for a parameter of a dtype."""
Limit = int | tuple[float, ...] | None
Limits = tuple[Limit, ...]
"""For each parameter, a number that its integers stay below and not under 0, or the values to draw from, or None."""


@dataclass(frozen=True, eq=False)
class Draw:
    """Contents for every parameter, made on demand."""

    kind: str
    make: Callable[[], list[np.ndarray]]
    limits: Limits | None = None
    """Those of an ordinary draw, which its kind and limits determine. A directed one has none."""

    @property
    def ordinary(self) -> bool:
        return self.limits is not None


def elements(buffers: Sequence[Buffer], sizes: Mapping[Var, int]) -> int:
    """How many elements some buffers hold."""
    named = {var.name: size for var, size in sizes.items()}
    return sum(prod(shape_at(buffer, named)) for buffer in buffers)


@lru_cache(maxsize=64)
def picks_by_order(func: Func) -> bool:
    """Whether the func takes a minimum or maximum of data, or compares it."""
    stores = [access.stmt for access in accesses(func) if access.writes]
    choosing = [node for node in find(stores, Op) if node.name in ("min", "max", "lt", "le", "gt", "ge")]
    conditions = [condition for access in accesses(func) for condition in access.conditions]
    return bool(find([*choosing, *conditions], Load))


def limit_ladder(func: Func, sizes: Mapping[Var, int]) -> Iterator[Limits]:
    """Ever narrower ranges for the integer inputs, for a func that uses them as indices or to end a loop."""
    steering: dict[Buffer, int] = {}  # for each buffer of indices, the least extent that it indexes
    smallest = 8
    for access in accesses(func):
        for index, extent in zip(access.indices, access.buffer.shape, strict=True):
            if not access.is_static(index):
                size = max(evaluate(extent, sizes), 1)
                smallest = min(smallest, size)
                for load in find(index, Load):
                    steering[load.buffer] = min(steering.get(load.buffer, size), size)
    # An index that is computed from data may leave its buffer even so, and a loop may end only on small numbers.
    integers = [param.dtype.is_int for param in func.params]
    endless = any(integers) and has_while(func)
    if not endless:
        yield tuple(steering.get(param) for param in func.params)
    never_zero: Limits = ((1, 2, 3, 5, 6),) if endless else ()
    for limit in (smallest, *never_zero, min(smallest, 2), 1) if any(integers) else ():
        yield tuple(limit if integer else None for integer in integers)


def draw(shape: tuple[int, ...], dtype: DType, kind: str, limit: Limit, seed: int) -> np.ndarray:
    """A read-only input."""
    count = prod(shape)
    if dtype.is_float and kind in ("rising", "falling"):
        flat = (np.linspace(-2, -0.5, count) * (1 if kind == "rising" else -1)).astype(dtype.numpy)
    else:
        flat = _pattern(min(count, PERIOD), dtype, kind, limit, seed)
    return _repeated(flat, shape)


def _repeated(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A read-only input that holds `flat` as often as it fits."""
    array = (flat if len(flat) == prod(shape) else np.tile(flat, -(-prod(shape) // len(flat)))[: prod(shape)]).reshape(
        shape
    )
    array.flags.writeable = False
    return array


@lru_cache(maxsize=256)
def _pattern(count: int, dtype: DType, kind: str, limit: Limit, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, *kind.encode()])
    if dtype is BOOL:
        # Nearly all false, or nearly all true, so that `any` and `all` over a row can go either way.
        return rng.random(count) < {"rising": 0.02, "falling": 0.98}.get(kind, 0.5)
    if dtype.is_float and kind == FIELD:
        return rng.integers(-HALF, HALF + 1, count)
    if isinstance(limit, tuple):
        held = np.array([value for value in limit if dtype.lowest <= value <= dtype.highest], object)
        return rng.choice(held, count).astype(dtype.numpy)
    if dtype.is_int and limit is not None:
        distinct = kind != "random" and limit < 1 << 20  # a scatter may need its indices to differ
        flat = rng.permutation(max(count, limit))[:count] if distinct else rng.integers(0, limit, count)
        return (flat % min(limit, int(dtype.highest) + 1, 1 << 62)).astype(dtype.numpy)
    if dtype.is_float:
        flat = (rng.uniform(0.25, 1.75, count) if kind == "random" else rng.standard_normal(count)).astype(dtype.numpy)
    else:
        flat = _integers(rng, count, dtype, kind).astype(dtype.numpy)
    if kind == "special":
        chosen = rng.random(count) < min(0.3, 2 / (count + 1) ** 0.5)  # sparse, so that not every sum is NaN
        flat[chosen] = rng.choice(specials(dtype), int(chosen.sum()))
    if kind == "one-spike" and count:
        flat[rng.integers(count)] = 100
    return flat


def _integers(rng: np.random.Generator, count: int, dtype: DType, kind: str) -> np.ndarray:
    if kind in ("random", FIELD):
        return rng.integers(int(dtype.lowest), int(dtype.highest), count, dtype.numpy, endpoint=True)
    if kind in ("rising", "falling"):
        ramp = np.arange(count, 0, -1) * min(int(dtype.highest), count) // max(count, 1)
        return -ramp - (ramp == 0) if kind == "rising" else ramp + (ramp == 0)
    return rng.integers(-9 if dtype.is_signed else 0, 10, count)


def specials(dtype: DType) -> np.ndarray:
    """The values at the edges of a dtype."""
    if not dtype.is_float:
        return np.array([0, 1, dtype.lowest, dtype.highest, -dtype.is_signed, dtype.bits], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    ends = [0.0, 1.0, 0.5, np.inf, float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    return np.array([np.nan, *ends, *(-end for end in ends)], dtype.numpy)


@lru_cache(maxsize=64)
def has_floats(func: Func) -> bool:
    """Whether anything in the func can round."""
    return any(buffer.dtype.is_float for buffer in func.params) or any(op.dtype.is_float for op in find(func, Op))


def has_while(func: Func) -> bool:
    """Whether the func might never end."""
    return bool(statements_of(func, While))


def _fitted(values: Sequence[float] | np.ndarray, dtype: DType) -> np.ndarray:
    """The finite values of a dtype that are nearest to some numbers."""
    if dtype.is_float:
        return np.clip(np.asarray(values, np.float64), *dtype.finite_range).astype(dtype.numpy)
    if isinstance(values, np.ndarray):
        most = np.nextafter(float(dtype.highest + 1), 0)
        return np.clip(np.rint(values), float(dtype.lowest), most).astype(dtype.numpy)
    # Python integers keep all 64 bits, which a float would lose.
    return np.array([min(max(round(value), dtype.lowest), dtype.highest) for value in values], dtype.numpy)


def _beside(values: Sequence[float], rng: np.random.Generator, count: int, dtype: DType) -> np.ndarray:
    """The values, their neighbours in the dtype, and some well to each side."""
    pool = [_fitted([x + step for x in values for step in (0, 0, -1, 1)] + [2 * x for x in values], dtype)]
    if dtype.is_float:
        at = _fitted(values, dtype)
        pool += [np.nextafter(at, end) for end in _fitted([-np.inf, np.inf], dtype)]
    return np.resize(rng.permutation(np.concatenate(pool)), count)[rng.permutation(count)]


def _scaled(power: int, sign: int, rng: np.random.Generator, count: int, dtype: DType) -> np.ndarray:
    values = rng.standard_normal(count) * 2.0 ** (power if dtype.is_float else abs(power))
    return _fitted(sign * np.abs(values) if sign else values, dtype)


@dataclass(frozen=True)
class Generator:
    """Makes draws for a func's parameters. Constants keep their values, and so do integers that index something."""

    func: Func
    shapes: Sequence[tuple[int, ...]]
    constants: Mapping[int, np.ndarray]
    limits: Limits

    def random(self, kind: str, seed: int = 0) -> Draw:
        """Random contents of one kind. With the first seed, it is an ordinary draw."""

        def one(at: int, param: Buffer) -> np.ndarray:
            known = self.constants.get(at)
            return draw(self.shapes[at], param.dtype, kind, self.limits[at], at + seed) if known is None else known

        return Draw(kind, lambda: [one(*each) for each in enumerate(self.func.params)], None if seed else self.limits)

    def _is_free(self, at: int, unlimited: bool = False) -> bool:
        return at not in self.constants and (unlimited or self.limits[at] is None)

    def _from(self, source: Source, kind: str, seed: int = 0, unlimited: bool = False, only: int = -1) -> Draw:
        """A signed draw in which the free parameters, or `only` one, come from a source."""

        def make() -> list[np.ndarray]:
            arrays = self.random("signed", seed << 8).make()
            for at, (param, shape) in enumerate(zip(self.func.params, self.shapes, strict=True)):
                if self._is_free(at, unlimited) and only in (at, -1):
                    rng = np.random.default_rng([seed, at, *kind.encode()])
                    arrays[at] = _repeated(source(rng, min(prod(shape), PERIOD), param.dtype), shape)
            return arrays

        return Draw(kind, make)

    def _among(self, values: Sequence[float], kind: str, seed: int = 0, unlimited: bool = False) -> Draw:
        return self._from(lambda rng, count, dtype: rng.choice(_fitted(values, dtype), count), kind, seed, unlimited)

    def exact(self) -> list[Draw]:
        """Small whole numbers, whose sums are exact in any order, so that rounding hides no small difference."""
        return [self._among(TIED, "tied"), self._among([0], "zero")]

    def directed(self, boundaries: Sequence[float]) -> list[Draw]:
        """Boundary-value tests, ties and other magnitudes. Each family takes its turn, its likeliest draw first."""
        near = partial(_beside, [*boundaries[: 4 * MOST_BOUNDARIES], 0])
        nearest = partial(_beside, boundaries[:2] or [0])
        ties = [*self.exact(), self._among([n / 4 for n in range(-8, 9)], "dyadic")]
        ties += [self._among([*boundaries[:2], 1, -1, *[0] * 8], "sparse")]
        ties += [self._among(TIED, "tied", seed) for seed in (1, 2)]
        borders = [self._from(near if seed % 2 else nearest, "borderline", seed) for seed in range(REPEATS)]
        if any(limit is not None for limit in self.limits):  # an index may be clamped, wrapped or asserted on
            borders += [self._from(source, "borderline", unlimited=True) for source in (near, nearest)]
        # One parameter at a time too, since large values in all would swamp what happens to any one.
        buffers = loaded(self.func)
        read = [at for at, param in enumerate(self.func.params) if param in buffers and self._is_free(at)]
        borders += [self._from(nearest, "borderline", at, only=at) for at in read[:MOST_BOUNDARIES] if len(read) > 1]
        fills = [*boundaries[:MOST_BOUNDARIES], 1, -1, *(2 * x for x in boundaries[:2])]
        uniform = [self._among([x], "uniform", unlimited=True) for x in dict.fromkeys(fills)]
        scales = [*product(POWERS, [0]), *product((20, 3, 60), (1, -1))]
        scaled = [self._from(partial(_scaled, *x), SCALED[x[0] > 0], seed) for seed, x in enumerate(scales)]
        again = [self.random("signed", seed << 8) for seed in range(1, REPEATS)]
        return [each for rank in zip_longest(ties, borders, scaled, uniform, again) for each in rank if each]

    def spikes(self, candidates: Mapping[int, np.ndarray], boundaries: Sequence[float]) -> Iterator[Draw]:
        """Draws in which one of some elements, such as those that only one func reads, stands out from the rest.

        A long maximum hides nearly all its terms from random inputs, and so does a test that all of them pass.
        """
        shapes: list[tuple[Sequence[float], float]] = [((1, 2, 3), 100), ((1, 2, 3), -100), ((0,), 1), ((1,), 0)]
        shapes += [((-1,), 0), *(pair for x in boundaries[:1] for pair in (((x,), x + 1), ((x + 1,), x)))]
        for at, places in candidates.items():
            if self._is_free(at) and len(places):
                chosen = np.unique(places[np.linspace(0, len(places) - 1, MOST_SPIKES).astype(int)])
                for (ground, height), place in product(shapes, chosen):
                    yield Draw("one-spike", partial(self._spike, at, place, ground, height))

    def _spike(self, at: int, place: int, ground: Sequence[float], height: float) -> list[np.ndarray]:
        arrays = self._among(ground, "one-spike").make()
        arrays[at] = arrays[at].copy()
        arrays[at].flat[place] = _fitted([height], self.func.params[at].dtype)[0]
        return arrays

    def between(self, low: Draw, high: Draw, share: float) -> Draw:
        """A point on the line from one draw to another. Bisection along it finds the boundary of a decision."""
        arrays = low.make()
        for at, (param, end) in enumerate(zip(self.func.params, high.make(), strict=True)):
            if self._is_free(at):
                mixed = arrays[at].astype(np.float64) * (1 - share) + end.astype(np.float64) * share
                arrays[at] = np.asarray(_fitted(np.asarray(mixed), param.dtype))
        return Draw("borderline", arrays.copy)
