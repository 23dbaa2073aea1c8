"""Runs one side of a comparison on drawn inputs, and keeps the outcomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from refcomp.gate import inputs
from refcomp.gate.inputs import FIELD, Limits
from refcomp.gate.sampling import Slice, Wanted
from refcomp.interp.program import IEEE, Program
from refcomp.interp.values import Floats
from refcomp.spec.errors import Trap
from refcomp.spec.ir import Func

STEP_WORK = 1000
"""One step of a loop that cannot run as lanes takes about as long as this many stores in lanes."""
TRIP_LIMIT = 1 << 12
Arrays = Sequence[np.ndarray]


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
        self.outcomes: dict[tuple[type[Floats], str, Limits], Outcome] = {}

    def inputs(self, kind: str, limits: Limits) -> list[np.ndarray]:
        """The contents of the parameters before a run."""
        return [
            self.constants[at] if at in self.constants else inputs.draw(shape, param.dtype, kind, limit, at)
            for at, (param, shape, limit) in enumerate(zip(self.func.params, self.shapes, limits, strict=True))
        ]

    def run_together(self, kinds: Sequence[str], limits: Limits) -> None:
        """Find the outcomes on floats in one run, if the func has few lanes to fill and nothing traps."""
        cost = self.slice.program.plan.cost
        kinds = [kind for kind in kinds if (Floats, kind, limits) not in self.outcomes]
        if len(kinds) > 1 and self.small and cost.work < 4 * cost.steps * STEP_WORK:
            stacked = [np.array(each) for each in zip(*(self.inputs(kind, limits) for kind in kinds), strict=True)]
            with suppress(Trap):
                results = self.slice.run(stacked, IEEE, TRIP_LIMIT, len(kinds))
                for at, kind in enumerate(kinds):
                    self.outcomes[Floats, kind, limits] = Outcome([array[at, ...] for array in results])

    def outcome(self, system: type[Floats], kind: str, limits: Limits) -> Outcome:
        """The result with floats that stand for what `system` says."""
        if (key := (system, kind, limits)) not in self.outcomes:
            arrays, floats = self.inputs(kind, limits), system()
            for at, param in enumerate(self.func.params):
                if param.dtype.is_float and (kind != FIELD or at in self.constants):
                    arrays[at] = floats.lift(arrays[at])
            try:
                outcome = Outcome(self.slice.run(arrays, floats, TRIP_LIMIT), None, floats.shaky)
            except Trap as trap:
                outcome = Outcome((), trap.with_traceback(None))
            if not self.small:
                return outcome
            self.outcomes[key] = outcome
        return self.outcomes[key]


@lru_cache(maxsize=16)
def whole(func: Func, sizes: tuple[tuple[str, int], ...]) -> Subject:
    """A func at some sizes. One step's `after` is the next one's `before`, so its outcomes are kept."""
    return Subject(Program(func, dict(sizes)), None, {})


@lru_cache(maxsize=2)
def sampled(subject: Subject, masks: tuple[tuple[int, bytes], ...]) -> Subject:
    """The slice of a subject that gives some elements. Each mask is an array of bools, as bytes."""
    wanted = {at: np.frombuffer(mask, bool).reshape(subject.shapes[at]) for at, mask in masks}
    return Subject(subject.slice.program, wanted, {})
