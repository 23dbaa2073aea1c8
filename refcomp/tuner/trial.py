"""What a worker process does with a candidate: schedule it, match it against the interpreter, and time it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle
from statistics import median

import numpy as np

from refcomp import gate
from refcomp.driver import compile_func
from refcomp.driver.compiler import Compiler
from refcomp.driver.records import Record
from refcomp.driver.tuned import fingerprint, restore
from refcomp.driver.verify import on_host
from refcomp.gate.inputs import Limits, draw, limit_ladder
from refcomp.gate.verdict import different_bits, furthest_apart
from refcomp.graph.aliases import overwrites
from refcomp.graph.folding import hoist
from refcomp.spec import instructions
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Decisions
from refcomp.spec.ir import Func, Instruction
from refcomp.support.errors import CompilerBug, Error, Trap
from refcomp.support.timing import interleaved
from refcomp.tuner.task import Task

TRIAL_SECONDS, FINAL_SECONDS = 0.08, 0.6
"""About how long a candidate is timed for, and a finalist in turns with the default."""
COLD_BYTES = 64 << 20
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Job:
    """A candidate for a worker. The record gives its steps, or else the decisions for the rules."""

    task: Task
    record: Record
    threads: int | None = None
    rival: Record | None = None
    """For a finalist, the default."""
    seen: frozenset[str] = frozenset()
    """The digests of the candidates that need no second trial."""
    registered: Mapping[str, Instruction] = field(default_factory=lambda: dict(instructions.REGISTERED))


def _poison(shape: Sequence[int], dtype: np.dtype, second: bool) -> np.ndarray:
    """Not NaN, which would pass for any NaN. The two kinds differ in every element, so no result can equal both."""
    byte = int(second) if dtype.kind == "b" else 0xD3 if second else 0x5B
    return np.full((*shape, dtype.itemsize), byte, np.uint8).view(dtype)[..., 0]


class Candidate:
    """A scheduled func, compiled and matched. As in a model, its work on constants is done once and is not timed."""

    def __init__(self, compiler: Compiler, task: Task, scheduled: Func, given: Arrays) -> None:
        self.backend, self.task, self.given = compiler.backend, task, given
        pack, func = hoist(scheduled, task.constants) or (None, scheduled)
        values, self.weights = dict(given), set(task.constants)
        if pack:  # its results take the place of the weights that it read
            host = Compiler.create("cpu", strict=True)
            packed = [param for param in pack.params if param.name not in given]
            values |= {x.name: np.zeros(shape_at(x, {}), x.dtype.numpy) for x in packed}
            compile_func(host, host.lower(pack, scheduled=True))(*(values[param.name] for param in pack.params))
            self.weights |= {param.name for param in packed}
        lowered = compiler.lower(func, scheduled=True)
        self.lowered, self.kernel = lowered.func, compile_func(compiler, lowered)
        self.names = [param.name for param in func.params]
        self.sizes = {var.name: task.sizes[var.name] for var in func.sizes}
        outputs = {x.name: overwrites(task.func, at) for at, x in enumerate(task.func.params) if x in task.func.outputs}
        self.outputs = [at for at, name in enumerate(self.names) if name in outputs]
        self.poisoned = [at for at in self.outputs if outputs[self.names[at]]]
        self.before = [values[name] for name in self.names]
        self.after = self._run(False)
        self._copies: Iterator[dict[int, np.ndarray]] | None = None

    def _fresh(self, places: Iterable[int]) -> dict[int, np.ndarray]:
        copies = {at: self.backend.empty(self.before[at].shape, self.before[at].dtype) for at in places}
        for at, copy in copies.items():
            copy[...] = self.backend.adopt(self.before[at])
        return copies

    def _run(self, second: bool) -> list[np.ndarray]:
        """The parameters after a call on fresh memory, with poison in each output whose contents cannot matter."""
        for at in self.poisoned:
            self.before[at] = _poison(self.before[at].shape, self.before[at].dtype, second)
        self.arrays = self.kernel.variant.arguments([*self._fresh(range(len(self.before))).values()], self.sizes)
        self.kernel.variant.executable(self.arrays, self.sizes)
        return [np.array(self.backend.to_numpy(array)) for array in self.arrays[: len(self.names)]]

    def match(self, baseline: Callable[[], Arrays]) -> None:
        """Raise unless the interpreter agrees. A sample holds the elements that are furthest from `baseline()`."""

        def suspects() -> dict[int, int]:
            other = baseline()
            apart = {at: furthest_apart(self.after[at], other[self.names[at]]) for at in self.outputs if other}
            return {at: places[0] for at, places in apart.items() if places}

        if not (verdict := gate.match(self.lowered, self.before, self.after, self.sizes, suspects)):
            raise CompilerBug(f"it differs from the interpreter {verdict.witness}")

    def repeat(self) -> None:
        """Raise unless another call, on the other poison, gives the same bits."""
        for name, first, second in zip(self.names, self.after, self._run(True), strict=True):
            if different_bits(first, second).any():
                raise CompilerBug(f"a second call on the same inputs gave another {name}")

    def cost(self) -> float:
        """The seconds or instructions of one call. Weights come from rotating copies, as cold as a model's."""
        executable = self.kernel.variant.executable
        if self.kernel.instructions is not None:
            return self.kernel.instructions
        if self._copies is None:
            cold = [at for at, name in enumerate(self.names) if name in self.weights]
            count = min(self.task.weight_bytes, COLD_BYTES) // max(sum(self.before[at].nbytes for at in cold), 1)
            self._copies = cycle([self._fresh(cold) for _ in range(min(count, 64))] or [{}])
        # An output that the kernel also reads starts from its first contents on each call.
        fresh = self._fresh([at for at in self.outputs if at not in self.poisoned]) | next(self._copies)
        arrays = [fresh.get(at, array) for at, array in enumerate(self.arrays)]
        if (seconds := executable.step_seconds(arrays, self.sizes)) is not None:
            return sum(seconds)
        start = time.perf_counter()
        executable(arrays, self.sizes)
        self.backend.to_numpy(self.backend.empty((1,), np.dtype(np.uint8)))  # a device's copy waits for its kernels
        return time.perf_counter() - start


def _sample(candidates: Sequence[Candidate], seconds: float, least: int) -> list[tuple[float, ...]]:
    """Each candidate's costs, in turns with the others. Its bits are checked again after all those calls."""
    most = 40 * least if candidates[0].kernel.instructions is None else 1  # an emulator's count never varies
    costs = interleaved([candidate.cost for candidate in candidates], seconds, least, most, limit=15 * seconds)
    for candidate in candidates:
        candidate.repeat()
    return costs


class Trial:
    """The stages of a trial, which are asked for in order. Each returns the record so far, or raises."""

    def __init__(self) -> None:
        self._baseline: tuple[object, Arrays] = None, {}

    def schedule(self, job: Job) -> Record:
        """Take the steps, or make the decisions."""
        instructions.REGISTERED.update(job.registered)
        self.job, self.record, task = job, job.record, job.task
        self.compiler = Compiler.create(task.target, job.threads, task.strict)
        if job.record.result:
            self.func = restore(self.compiler, task.func, task.constants, job.record).func
            return job.record
        decisions = Decisions(job.record.decisions)
        made = task.decide(decisions)
        self.func, trace = made.func, str(made.trace or "")
        knobs = replace(job.record, decisions=decisions.taken, offered=decisions.offered)
        self.record = replace(knobs, trace=trace, result=fingerprint(made.func))
        return self.record

    def _inputs(self, kind: str, limits: Limits) -> Arrays:
        task, given = self.job.task, {}
        for at, x in enumerate(task.func.params):
            shape = shape_at(x, task.sizes)
            given[x.name] = task.inputs[x.name] if x.name in task.inputs else draw(shape, x.dtype, kind, limits[at], at)
        return given

    def _baseline_outputs(self, given: Arrays, key: object) -> Arrays:
        """The outputs of the func's strict build for the host. They decide nothing, but show where to look."""
        task = self.job.task
        if self._baseline[0] != key:
            self._baseline, host = (key, {}), Compiler.create("cpu", strict=True)
            with suppress(Error):
                arrays = {name: array.copy() for name, array in given.items()}
                compile_func(host, host.lower(task.func))(*arrays.values(), **task.sizes)
                self._baseline = key, arrays
        return self._baseline[1]

    def check(self) -> Record:
        """Compile and match. Integer inputs narrow until the kernel accepts them. A finalist gets other values."""
        task, kind = self.job.task, "random" if self.job.rival else "signed"
        ladder = list(limit_ladder(task.func, {var: task.sizes[var.name] for var in task.func.sizes}))
        for limits in ladder:
            try:
                self.candidate = Candidate(self.compiler, task, self.func, given := self._inputs(kind, limits))
                break
            except Trap:
                if limits is ladder[-1]:
                    raise
        self.candidate.match(lambda: self._baseline_outputs(given, (task.program, task.sizes, kind, limits)))
        return self.record

    def measure(self) -> Record:
        """The lower quartile of its times, since whatever else runs can only add to them."""
        (costs,) = _sample([self.candidate], TRIAL_SECONDS, 3)
        return replace(self.record, cost=sorted(costs)[len(costs) // 4])

    def compare(self) -> Record:
        """A finalist's cost as a share of the default's. It counts as 1 at least, unless it won clearly."""
        task, rival = self.job.task, self.job.rival
        assert rival
        if rival.status != "ok":
            return self.measure()
        if rival.result == self.record.result:
            self.candidate.repeat()
            return replace(self.record, cost=1)
        func = restore(self.compiler, task.func, task.constants, rival).func
        pair = self.candidate, Candidate(self.compiler, task, func, self.candidate.given)
        shares = [ours / max(theirs, 1e-12) for ours, theirs in zip(*_sample(pair, FINAL_SECONDS, 9), strict=True)]
        wins, turns = sum(share < 0.99 for share in shares), len(shares)
        needed = min(turns / 2 + math.sqrt(turns), turns)  # a sign test at two sigma, or all of very few
        clear = wins >= needed or self.candidate.kernel.instructions is not None
        return replace(self.record, cost=median(shares) if clear else max(median(shares), 1))

    def replay(self) -> Record:
        """Compare the lowered program with the func as written, which would show a faulty rule or pass.

        An undecided verdict goes back in the record's message, since nobody sees a worker's warnings.
        """
        task, lowered = self.job.task, self.compiler.lower(self.func, scheduled=True).func
        with warnings.catch_warnings(action="ignore"):
            verdict = gate.replay(task.func, lowered, task.strict, "the schedule or its lowering", cache(on_host))
        return replace(self.record, message="" if verdict else str(verdict))
