"""Takes one func through the proofs, default rules and lowering passes of one target."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, partial
from typing import TypeVar

from refcomp.driver.backends import find_target
from refcomp.driver.records import Record
from refcomp.driver.settings import Settings, thread_count
from refcomp.driver.tuned import tuned, winners
from refcomp.graph.checks import replay_steps
from refcomp.runtime import kernel_cache
from refcomp.runtime.device import Device
from refcomp.runtime.kernel import building
from refcomp.spec.addresses import footprint
from refcomp.spec.backend import Outcome, Pass, Plan, Scheduled, Slot, Step
from refcomp.spec.instructions import foreign
from refcomp.spec.ir import For, Func, statements_of
from refcomp.spec.text import parse_module
from refcomp.spec.validity import validate
from refcomp.support import progress, workers
from refcomp.support.errors import CompilerBug, Error, InvalidProgram, ScheduleError, TargetError
from refcomp.support.locks import lazy_import

_AS_IT_STANDS = ("compiled as it stands: already scheduled",)
_SMALL_SCRATCH, _MOST_GROWTH = 64 << 20, 32
"""A rule may ask for this many bytes of scratch, or for this many times the memory of the func as written."""

T = TypeVar("T")
U = TypeVar("U")


class Trials(Enum):
    """How far each rule's result is taken before the rule is accepted.

    Some faults show only in lowering or in the code generator, such as too much shared memory or too many registers.
    They are rare and trials are slow, so a build makes none at first, and starts again with them if it fails.
    """

    NONE, LOWERING, CODE = range(3)


@dataclass(frozen=True)
class Compiler(Settings):
    """The settings of one build, with what it has learned of the tuner's records and of rules that fail late."""

    winners: Mapping[str, Record] = field(default_factory=dict, compare=False)
    """The tuning records that take the place of the default rules, by program."""
    trials: Trials = Trials.NONE

    @staticmethod
    def create(
        spelling: str,
        threads: int | None = None,
        strict: bool = False,
        check: bool = False,
        work_dir: str | os.PathLike[str] | None = None,
        fast_math: bool = False,
    ) -> Compiler:
        """A compiler for the arguments of `build`."""
        for name, flag in (("strict", strict), ("check", check), ("fast_math", fast_math)):
            if isinstance(flag, str):  # as from a setting, where "false" would count as true
                raise Error(f"{name} must be True or False, not {flag!r:.60}")
        if strict and fast_math:
            raise Error("strict=True keeps the bits and fast_math=True gives them up; choose one")
        compiler = Compiler(*find_target(spelling), thread_count(threads), bool(strict), bool(check), bool(fast_math))
        if work_dir is None:
            return compiler
        return replace(
            compiler, winners=winners(work_dir, compiler.backend.hardware(compiler.target, compiler.threads))
        )

    @property
    def key(self) -> str:
        """Everything but the program that decides what `lower` returns. It is the same in every process."""
        fields = [sorted(value) if isinstance(value, frozenset) else value for value in vars(self.target).values()]
        tuned = [(x.program, x.result, x.trace, x.decisions) for x in self.winners.values()]
        return repr(
            (type(self.backend).__module__, fields, self.strict, self.check, self.fast_math, tuned, self.trials)
        )

    def caches(self, funcs: Iterable[Func]) -> bool:
        """The cache cannot tell when a user's instruction or back end has changed."""
        own = type(self.backend).__module__.startswith("refcomp.") and not self.backend.interprets
        return own and not any(map(foreign, funcs))

    def with_workers(self, funcs: Iterable[Func]) -> AbstractContextManager[None]:
        """Around a graph's build. Another process may make what the cache may hold, unless a record's steps apply,
        since those can name an instruction that only this one has."""
        shared = self.caches(funcs) and not self.winners
        return workers.allowed(partial(self._prepare_worker, kernel_cache.source_digest()) if shared else None)

    def _prepare_worker(self, source: bytes) -> None:
        if source != kernel_cache.source_digest():
            raise Error("refcomp has changed on disk since the build's process imported it")
        self.rules(Func("nothing", (), ()), frozenset())  # these calls are for their imports
        self.backend.passes(self.target)
        self.anticipate([])

    def schedule(self, func: Func, constants: frozenset[str] = frozenset()) -> Scheduled:
        """Prove `func` free of faults, and give it the default rules unless it already has concurrent loops."""
        return self._cached(f"scheduled {sorted(constants)}", func, lambda: self._prove_and_schedule(func, constants))

    def lower(self, func: Func, constants: frozenset[str] = frozenset(), scheduled: bool = False) -> Scheduled:
        """`schedule`, then the lowering passes. A `scheduled` func has been proved, and gets only the passes."""

        def make(compiler: Compiler) -> Scheduled:
            start = Scheduled(func, _AS_IT_STANDS) if scheduled else compiler._prove_and_schedule(func, constants)
            return Scheduled(compiler._run_passes(start.func, func), (*start.report, *self._vet(start.func)))

        return self._cached(f"lowered {sorted(constants)} {scheduled}", func, partial(self.until_lowered, make))

    def lower_kernel(self, func: Func, written: Func | None = None) -> Func:
        """`lower` for a kernel of a graph, which the rules made from `written`. The cache keeps the graph whole."""
        validate(func)
        if self.backend.interprets:
            return func
        list(self._vet(func))
        return self._run_passes(func, written or func)

    def until_lowered(self, make: Callable[[Compiler], T]) -> T:
        """What `make` gives, which applies rules and lowers the result. A rule that fails in lowering steps aside."""
        if self.trials is Trials.NONE:
            with suppress(*self._late_faults):
                return make(self)
            return make(replace(self, trials=Trials.LOWERING))
        return make(self)

    def until_built(self, lower: Callable[[Compiler], U], generate: Callable[[U], T]) -> T:
        """`generate(lower(self))`. A rule whose result the code generator refuses steps aside."""
        lowered = lower(self)
        with suppress(*self._late_faults):
            return generate(lowered)
        return generate(lower(replace(self, trials=Trials.CODE)))

    @property
    def _late_faults(self) -> tuple[type[Error], ...]:
        """What another rule may avoid. Code that its generator rejects is a bug too, and a check reports those."""
        return TargetError, ScheduleError, InvalidProgram, *(() if self.check else (CompilerBug,))

    @building()
    @progress.doing("scheduling and lowering")
    def _cached(self, stage: str, func: Func, make: Callable[[], Scheduled]) -> Scheduled:
        validate(func)
        if self.backend.interprets:  # it traps where compiled targets prove
            return Scheduled(func, ("interpreted as it stands",))
        if self.check or not self.caches([func]):  # these entries have no room for a check's findings
            return make()
        key = f"{stage} {self.key}\n{func}"
        result = _decode(kernel_cache.load(key))
        if result is None:
            result = make()
            entry = json.dumps({"func": str(result.func), "report": result.report}, default=vars).encode()
            if _decode(entry) == result:
                kernel_cache.save(key, entry)
        return result

    def apply_rules(self, func: Func, constants: frozenset[str] = frozenset()) -> Scheduled:
        """The schedule that `lower` starts from, past the cache, so that it has its trace."""

        def make(compiler: Compiler) -> Scheduled:
            scheduled = compiler._prove_and_schedule(func, constants)
            if compiler.trials is Trials.NONE and scheduled.func != func:
                compiler._run_passes(scheduled.func, func)
            return scheduled

        return self.until_lowered(make)

    def _prove_and_schedule(self, func: Func, constants: frozenset[str]) -> Scheduled:
        with lazy_import():  # slow, and a warm cache needs no proof
            from refcomp.analysis import check_func
        check_func(func)
        return Scheduled(func, _AS_IT_STANDS) if is_scheduled(func) else self.rules(func, constants)

    def rules(self, func: Func, constants: frozenset[str]) -> Scheduled:
        """The tuner's winner for an unscheduled func, or else the default rules. It proves nothing about `func`."""
        if self.winners and (found := tuned(self, self.winners, func, constants)):
            return found
        options = self.options(constants)
        if self.trials is Trials.NONE:
            return self.backend.schedule(func, self.target, options)
        trial = cache(partial(self._trial, func))
        scheduled = self.backend.schedule(func, self.target, replace(options, trial=trial))
        try:
            trial(scheduled.func)  # a back end need not have tried its rules one by one
        except ScheduleError as refusal:
            declined = Outcome(str(refusal), rule="the default rules", declined=True)
            return Scheduled(func, (declined, "serial loops, as written"))
        return scheduled

    def _trial(self, written: Func, scheduled: Func) -> None:
        """Raise a ScheduleError if what rules made of a func does not build, and the func itself does."""

        def build(func: Func) -> None:
            func = replace(self, check=False, trials=Trials.NONE).lower_kernel(func, written)
            if self.trials is Trials.CODE:
                slots = tuple(Slot("argument", at) for at in range(len(func.params) + len(func.scratch)))
                self.compile(Plan((Step(func, slots),)))

        try:
            build(scheduled)
        except self._late_faults as fault:
            build(written)  # what fails here is no rule's fault
            reason = " ".join(line.strip() for line in str(fault).splitlines()[:2])
            raise ScheduleError(f"its result does not build: {reason}", "declined") from None

    def _vet(self, func: Func) -> Iterator[str]:
        for instruction in foreign(func):
            with lazy_import():  # it needs the gate, which is slow
                from refcomp.driver.instructions import vet
            yield vet(instruction, Device(self.backend, self.target))

    def passes(self, func: Func) -> list[Pass]:
        """The passes that lower `func`. One that is lowered may be written by hand, so it is still guarded."""
        with lazy_import():  # slow, and a warm cache needs no pass
            from refcomp.lowering import guard_accesses
        passes = self.backend.passes(self.target)
        if func.lowered:
            passes = [Pass("guard_accesses", guard_accesses), *(step for step in passes if step.on_lowered)]
        return [step for step in passes if step.exact or not self.strict]

    def _run_passes(self, func: Func, written: Func) -> Func:
        """Lower a func that the rules made from `written`, or that is `written` itself."""
        untried = func != written and self.trials is Trials.NONE and not is_scheduled(written)
        start, done = func, list[tuple[str, Func, bool]]()
        try:
            for step in self.passes(func):
                done.append((f"the pass {step.name}", func := step.run(func), step.exact))
        except Exception:
            if self.check:  # it may have tripped over an earlier pass's fault
                replay_steps(start, done)
            raise
        if self.check:
            replay_steps(start, done)
        if untried:
            _require_modest_scratch(func, written)
        return func


def is_scheduled(func: Func) -> bool:
    """Whether the default rules, and the tuner, leave it as it stands."""
    return func.lowered or any(stmt.concurrent for stmt in statements_of(func, For))


def _require_modest_scratch(lowered: Func, written: Func) -> None:
    """Lowering moves to global memory what fits nowhere else, with a copy for each thread or block that needs one."""
    asked, own = sum(map(footprint, lowered.scratch)), sum(map(footprint, (*written.params, *written.scratch)))
    if asked > max(_SMALL_SCRATCH, _MOST_GROWTH * own):
        raise TargetError(f"it needs {asked:,} bytes of scratch, for a func whose buffers take {own:,}")


def _decode(entry: bytes | None) -> Scheduled | None:
    if entry is None:
        return None
    fields = json.loads(entry)
    try:
        (func,) = parse_module(fields["func"]).values()
    except InvalidProgram:  # past the reader's limits, or it calls an instruction that this process lacks
        return None
    report = tuple(line if isinstance(line, str) else Outcome(**line) for line in fields["report"])
    return Scheduled(func, report) if isinstance(func, Func) else None
