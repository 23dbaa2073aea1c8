"""Runs one side of a comparison on drawn inputs, and keeps the outcomes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from refcomp.gate import inputs
from refcomp.gate.inputs import FIELD, Draw, Limits
from refcomp.gate.sampling import Slice, Wanted
from refcomp.interp.program import IEEE, Program
from refcomp.interp.vectorized.values import Floats
from refcomp.spec.ir import Func
from refcomp.support.errors import Trap

STEP_WORK = 1000
"""One step of a loop that cannot run as lanes takes about as long as this many stores in lanes."""
TRIP_LIMIT = 1 << 12
Arrays = Sequence[np.ndarray]
Runner = Callable[[Arrays, Mapping[str, int]], object]
"""It runs a func in place, on an array for each parameter and at some sizes."""
Compile = Callable[[Func], Runner | None]
"""It gives a func as machine code, if that is possible."""


@dataclass(frozen=True)
class Outcome:
    """The parameters after a run, or its trap, and whether its floats were `shaky`."""

    arrays: Arrays
    trap: Trap | None = None
    shaky: bool = False


class Subject:
    """A func at fixed sizes, or a slice of it, with the outcomes of its runs."""

    def __init__(self, program: Program, wanted: Wanted | None, constants: Mapping[int, np.ndarray]) -> None:
        self.slice, self.constants = Slice(program, wanted), constants
        self.func, self.shapes = program.func, [program.plan.shape(param) for param in program.func.params]
        self.small = sum(map(prod, self.shapes)) < (1 << 18 if wanted is None else 1 << 23)
        """Whether outcomes are kept. Few samples are held at a time, so theirs may be larger."""
        self.outcomes: dict[tuple[type[Floats], Hashable], Outcome] = {}

    def draw(self, kind: str, limits: Limits, seed: int = 0) -> Draw:
        """Ordinary contents for the parameters."""

        def make() -> list[np.ndarray]:
            params = enumerate(zip(self.func.params, self.shapes, limits, strict=True))
            return [
                self.constants[at] if at in self.constants else inputs.draw(shape, x.dtype, kind, limit, at + seed)
                for at, (x, shape, limit) in params
            ]

        return Draw(kind, make, None if seed else (kind, limits))

    def run_together(self, draws: Sequence[Draw]) -> None:
        """Find the outcomes on floats in one run, if the func has few lanes to fill and nothing traps."""
        cost = self.slice.program.plan.cost
        draws = [draw for draw in draws if (Floats, draw.key) not in self.outcomes]
        if len(draws) > 1 and self.small and cost.work < 4 * cost.steps * STEP_WORK:
            stacked = [np.array(each) for each in zip(*(draw.make() for draw in draws), strict=True)]
            with suppress(Trap):
                results = self.slice.run(stacked, IEEE, TRIP_LIMIT, len(draws))
                for at, draw in enumerate(draws):
                    self.outcomes[Floats, draw.key] = Outcome([array[at, ...] for array in results])

    def outcome(self, system: type[Floats], draw: Draw) -> Outcome:
        """The result with floats that stand for what `system` says."""
        if (key := (system, draw.key)) in self.outcomes:
            return self.outcomes[key]
        arrays, floats = list(draw.make()), system()
        for at, param in enumerate(self.func.params):
            if param.dtype.is_float and (draw.kind != FIELD or at in self.constants):
                arrays[at] = floats.lift(arrays[at])
        try:
            outcome = Outcome(self.slice.run(arrays, floats, TRIP_LIMIT), None, floats.shaky)
        except Trap as trap:
            outcome = Outcome((), trap.with_traceback(None))
        if self.small and draw.key:
            self.outcomes[key] = outcome
        return outcome

    def run_whole(self, runner: Runner | None, draw: Draw) -> Outcome:
        """The result on floats from compiled code, or else from the interpreter."""
        if runner is None:
            return self.outcome(Floats, draw)
        given = zip(self.func.params, draw.make(), strict=True)
        arrays = [array.copy() if param in self.func.outputs else array for param, array in given]
        try:
            runner(arrays, {var.name: size for var, size in self.slice.program.sizes.items()})
        except Trap as trap:
            return Outcome((), trap.with_traceback(None))
        return Outcome(arrays)

    @property
    def work(self) -> int:
        """About how long a run takes, in stores."""
        cost = self.slice.program.plan.cost
        return cost.work + cost.steps * STEP_WORK or 1


@lru_cache(maxsize=16)
def whole(func: Func, sizes: tuple[tuple[str, int], ...]) -> Subject:
    """A func at some sizes. One step's `after` is the next one's `before`, so its outcomes are kept."""
    return Subject(Program(func, dict(sizes)), None, {})


@lru_cache(maxsize=2)
def sampled(subject: Subject, masks: tuple[tuple[int, bytes], ...]) -> Subject:
    """The slice of a subject that gives some elements. Each mask is an array of bools, as bytes."""
    wanted = {at: np.frombuffer(mask, bool).reshape(subject.shapes[at]) for at, mask in masks}
    return Subject(subject.slice.program, wanted, subject.constants)
