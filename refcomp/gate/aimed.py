"""Inputs that are aimed at a difference: ties, other magnitudes, the edges of decisions, and lone spikes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product, zip_longest
from math import prod

import ml_dtypes
import numpy as np

from refcomp.gate.inputs import PERIOD, Draw, Limits, repeated
from refcomp.gate.sampling import Wanted, elements_read
from refcomp.gate.subjects import Subject
from refcomp.spec.dtypes import DType
from refcomp.spec.ir import loaded

POWERS = (10, -20, 20, 3, -6, 60, -60, 6, 14, 30, 120)
"""Inputs are scaled by 2 to each of these."""
SCALED = ("small", "large")
MOST_EDGES, MOST_SPIKES, REPEATS = 12, 3, 4
Source = Callable[[np.random.Generator, int, DType], np.ndarray]
"""It gives some numbers for a parameter of a dtype."""


def fitted(values: Sequence[float] | np.ndarray, dtype: DType) -> np.ndarray:
    """The finite values of a dtype that are nearest to some numbers."""
    if dtype.is_float:
        most = float(ml_dtypes.finfo(dtype.numpy).max)
        return np.clip(np.asarray(values, np.float64), -most, most).astype(dtype.numpy)
    if isinstance(values, np.ndarray):
        most = np.nextafter(float(dtype.highest + 1), 0)
        return np.clip(np.rint(values), float(dtype.lowest), most).astype(dtype.numpy)
    return np.array([min(max(round(value), dtype.lowest), dtype.highest) for value in values], dtype.numpy)


def _among(values: Sequence[float], rng: np.random.Generator, count: int, dtype: DType) -> np.ndarray:
    return rng.choice(fitted(values, dtype), count)


def _beside(values: Sequence[float], rng: np.random.Generator, count: int, dtype: DType) -> np.ndarray:
    """The values, their neighbours in the dtype, and some well to each side."""
    pool = [fitted([x + step for x in values for step in (0, 0, -1, 1)] + [2 * x for x in values], dtype)]
    if dtype.is_float:
        at = fitted(values, dtype)
        pool += [np.nextafter(at, end) for end in fitted([-np.inf, np.inf], dtype)]
    return np.resize(rng.permutation(np.concatenate(pool)), count)[rng.permutation(count)]


def _scaled(power: int, sign: int, rng: np.random.Generator, count: int, dtype: DType) -> np.ndarray:
    values = rng.standard_normal(count)
    return fitted((sign * np.abs(values) if sign else values) * 2.0 ** (power if dtype.is_float else abs(power)), dtype)


@dataclass(frozen=True)
class Aim:
    """Makes draws for a subject's parameters. Integers with a limit index something, and stay as they are."""

    subject: Subject
    limits: Limits

    def _draw(self, kind: str, source: Source, seed: int = 0, unlimited: bool = False, only: int = -1) -> Draw:
        def make() -> list[np.ndarray]:
            arrays = self.subject.draw("signed", self.limits, seed << 8).make()
            for at, (param, shape) in enumerate(zip(self.subject.func.params, self.subject.shapes, strict=True)):
                if self._is_free(at, unlimited) and only in (at, -1):
                    rng = np.random.default_rng([seed, at, *kind.encode()])
                    arrays[at] = repeated(source(rng, min(prod(shape), PERIOD), param.dtype), shape)
            return arrays

        return Draw(kind, make)

    def _is_free(self, at: int, unlimited: bool = False) -> bool:
        return at not in self.subject.constants and (unlimited or self.limits[at] is None)

    def tied(self, seed: int = 0) -> Draw:
        """A few small whole numbers. Sums of them are exact in any order, and most maxima are ties."""
        return self._draw("tied", partial(_among, (-1, 0, 1, 2)), seed)

    def exact(self) -> list[Draw]:
        """Draws on which little or nothing rounds, so that rounding hides no small difference."""
        return [self.tied(), self._draw("zero", partial(_among, [0]))]

    def draws(self, edges: Sequence[float]) -> list[Draw]:
        """Draws of every sort, the likeliest to show something first. `edges` are values that decisions turn on."""
        near = partial(_beside, [*edges[: 4 * MOST_EDGES], 0])
        nearest = partial(_beside, edges[:2] or [0])
        ties = [*self.exact(), self._draw("dyadic", partial(_among, [n / 4 for n in range(-8, 9)]))]
        ties += [self._draw("sparse", partial(_among, [*edges[:2], 1, -1, *[0] * 8])), self.tied(1), self.tied(2)]
        borders = [self._draw("borderline", near if seed % 2 else nearest, seed) for seed in range(REPEATS)]
        if any(limit is not None for limit in self.limits):  # an index may be clamped, wrapped or asserted on
            borders += [self._draw("borderline", source, 0, True) for source in (near, nearest)]
        fills = [*edges[:MOST_EDGES], 1, -1, *(2 * x for x in edges[:2])]
        uniform = [self._draw("uniform", partial(_among, [x]), 0, True) for x in dict.fromkeys(fills)]
        scales = [(power, 0) for power in POWERS] + [(power, sign) for power in (20, 3, 60) for sign in (1, -1)]
        scaled = [self._draw(SCALED[x[0] > 0], partial(_scaled, *x), at) for at, x in enumerate(scales)]
        # One parameter at a time too, since large values in all would swamp what happens to any one.
        buffers = loaded(self.subject.func)
        read = [at for at, param in enumerate(self.subject.func.params) if param in buffers and self._is_free(at)]
        borders += [self._draw("borderline", nearest, at, only=at) for at in read[:MOST_EDGES] if len(read) > 1]
        again = [self.subject.draw("signed", self.limits, seed << 8) for seed in range(1, REPEATS)]
        return [draw for turn in zip_longest(ties, borders, scaled, uniform, again) for draw in turn if draw]

    def spikes(self, other: Subject, wanted: Wanted, edges: Sequence[float]) -> Iterator[Draw]:
        """Draws in which an element that only one func reads, on the way to the `wanted` ones, stands out.

        A long maximum hides nearly all its terms from random inputs, and so does a test that all of them pass.
        """
        ours, theirs = (elements_read(one.slice.program.plan, wanted) for one in (self.subject, other))
        shapes: list[tuple[Sequence[float], float]] = [((1, 2, 3), 100), ((1, 2, 3), -100), ((0,), 1), ((1,), 0)]
        shapes += [((-1,), 0), *(pair for x in edges[:1] for pair in (((x,), x + 1), ((x + 1,), x)))]
        for at in filter(self._is_free, ours):
            if len(places := np.flatnonzero(ours[at] != theirs[at])):
                chosen = np.unique(places[np.linspace(0, len(places) - 1, MOST_SPIKES).astype(int)])
                for (ground, height), place in product(shapes, chosen):
                    yield Draw("one-spike", partial(self._spike, at, place, ground, height))

    def _spike(self, at: int, place: int, ground: Sequence[float], height: float) -> list[np.ndarray]:
        arrays = self._draw("one-spike", partial(_among, ground)).make()
        arrays[at] = arrays[at].copy()
        arrays[at].flat[place] = fitted([height], self.subject.func.params[at].dtype)[0]
        return arrays

    def between(self, low: Draw, high: Draw, share: float) -> Draw:
        """A point on the line from one draw to another. Bisection along it finds the edge of a decision."""
        arrays = list(low.make())
        for at, (param, end) in enumerate(zip(self.subject.func.params, high.make(), strict=True)):
            if self._is_free(at):
                mixed = arrays[at].astype(np.float64) * (1 - share) + end.astype(np.float64) * share
                arrays[at] = np.asarray(fitted(np.asarray(mixed), param.dtype))
        return Draw("borderline", lambda: list(arrays))
