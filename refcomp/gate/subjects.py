"""One side of a comparison: a func at fixed sizes, run whole or sliced, and interpreted or compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod

import numpy as np

from refcomp.gate.inputs import Draw
from refcomp.gate.slicing import Sample, Slice
from refcomp.gate.verdict import Outcome
from refcomp.interp.program import IEEE, Program
from refcomp.interp.vectorized.memory import Floats
from refcomp.spec.ir import Func
from refcomp.support.errors import Trap
from refcomp.support.locks import cache_per_thread

STEP_WORK = 1000
"""One step of a loop that cannot run as lanes takes about as long as this many stores in lanes."""
TRIP_LIMIT = 1 << 12
Arrays = Sequence[np.ndarray]
Runner = Callable[[Arrays, Mapping[str, int]], object]
"""It runs a func in place, on an array for each parameter and at some sizes."""
Compile = Callable[[Func], Runner | None]
"""It gives a func as machine code, if that is possible."""


class Subject:
    """A program under test. With a `sample` it is cut down to what that needs; with a `kernel`, that runs instead."""

    def __init__(self, program: Program, sample: Sample | None = None, kernel: Runner | None = None) -> None:
        self.program, self.sample, self.kernel, self.func = program, sample, kernel, program.func
        self.sizes = {var.name: size for var, size in program.sizes.items()}
        self.shapes = [program.plan.shape(param) for param in self.func.params]
        # Few sliced subjects are cached at a time, so theirs may be larger. An observer must see every run.
        self._keeps = sum(map(prod, self.shapes)) < (1 << 18 if sample is None else 1 << 23) and not program.observer
        self._outcomes: dict[object, Outcome] = {}
        if sample is not None:
            program.restrict(Slice(program.plan, sample).only)

    @property
    def work(self) -> int:
        """About how long an interpreted run takes, in stores."""
        return self.program.plan.cost.work + self.program.plan.cost.steps * STEP_WORK or 1

    @property
    def extent(self) -> list[str]:
        """How much the sample holds, in words, if there is one."""
        if self.sample is None:
            return []
        taken, total = sum(map(len, self.sample.values())), sum(prod(self.shapes[at]) for at in self.sample)
        return [f"sampled: {taken} of {total} output elements"]

    def run(self, given: Arrays, floats: Floats = IEEE, trip_limit: int | None = None, trials: int = 1) -> Arrays:
        """The parameters after a run. The arrays that are `given` stay as they are."""
        program, outputs = self.program, self.func.outputs
        arrays = [x.copy() if param in outputs else x for param, x in zip(self.func.params, given, strict=True)]
        if self.kernel:
            self.kernel(arrays, self.sizes)
            return arrays
        hoists, trap = program.feedback.hoists.total(), None
        try:
            program.run(arrays, floats, trip_limit, trials)
        except Trap as error:
            trap = error
        if self.sample is not None and program.feedback.hoists.total() != hoists:
            # The slice took a buffer for private to an iteration, and so left out the earlier ones that fill it.
            program.restrict(Slice(program.plan, self.sample).only)
            return self.run(given, floats, trip_limit, trials)
        if trap:
            raise trap
        return arrays

    def outcome(self, draw: Draw, system: type[Floats] = Floats) -> Outcome:
        """The result on a draw, with floats in some number system. Those on ordinary draws are kept."""
        if (key := (system, draw.kind, draw.limits)) in self._outcomes:
            return self._outcomes[key]
        arrays, floats = list(draw.make()), system()
        for at, param in enumerate(self.func.params):
            if param.dtype.is_float and arrays[at].dtype.kind != "i":  # the finite field's draws are residues already
                arrays[at] = floats.lift(arrays[at])
        try:
            outcome = Outcome(self.run(arrays, floats, TRIP_LIMIT), None, floats.inconclusive)
        except Trap as trap:
            outcome = Outcome(trap=trap.with_traceback(None))
        if self._keeps and draw.ordinary:
            self._outcomes[key] = outcome
        return outcome

    def prefetch(self, draws: Sequence[Draw]) -> None:
        """Find several outcomes in one run, if the func has too few lanes to hide Python's overhead."""
        cost = self.program.plan.cost
        draws = [draw for draw in draws if (Floats, draw.kind, draw.limits) not in self._outcomes]
        if len(draws) > 1 and self._keeps and cost.work < 4 * cost.steps * STEP_WORK:
            stacked = [np.array(each) for each in zip(*(draw.make() for draw in draws), strict=True)]
            with suppress(Trap):  # `outcome` will find which draw it was
                results = self.run(stacked, IEEE, TRIP_LIMIT, len(draws))
                for at, draw in enumerate(draws):
                    self._outcomes[Floats, draw.kind, draw.limits] = Outcome([array[at, ...] for array in results])


@cache_per_thread
def whole(func: Func, *sizes: tuple[str, int]) -> Subject:
    """A func at some sizes. One step's `after` is the next one's `before`, so it is kept, with its outcomes."""
    return Subject(Program(func, dict(sizes)))


@lru_cache(maxsize=2)
def sliced(subject: Subject, *sample: tuple[int, bytes]) -> Subject:
    """A whole subject cut down to a sample, whose indices are given as bytes so that it can be kept too."""
    return Subject(Program(subject.func, subject.sizes), {at: np.frombuffer(places, np.intp) for at, places in sample})
