"""Tries a back end's default rules. A rule schedules a stage with the public primitives, or says why not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import TypeVar

from refcomp.analysis.dependence import carried_dependence
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import Stage, consumer, epilogue, producer, stage_named, stages
from refcomp.spec.backend import Options, Outcome, Scheduled, Target
from refcomp.spec.expr import Layout, Load, Op, substitute, variables
from refcomp.spec.ir import Block, For, Func, Stmt, loaded, results, statements_of, written
from refcomp.spec.names import unique_names
from refcomp.spec.nests import counter_as_size, most
from refcomp.spec.node import find
from refcomp.support.errors import ScheduleError
from refcomp.support.locks import lazy_import

T = TypeVar("T", bound=Target)
Found = TypeVar("Found")
Rule = Callable[[Schedule, Stage, T, Options], str]
"""Schedules a stage, with any neighbours that it wants, and says what it did.

The function's name is the rule's. Tuning records store it, as part of each knob's name.
"""

AS_WRITTEN = "serial loops, as written"
INLINE_LIMIT = 64
"""The most operations that inlining gathers into one stage."""


def require(found: Found | None, reason: str) -> Found:
    """`found`, or decline if it is falsy. A refused step declines too, and the rule's earlier steps are undone."""
    if not found:
        raise ScheduleError(reason, "declined")
    return found


class RuleRunner:
    """A func's schedule so far, and the outcome of each rule that was tried on it."""

    def __init__(self, func: Func, options: Options) -> None:
        self.sch, self.options = Schedule(func, strict=options.strict, replay=options.check), options
        self.sch.replay = False  # `result` replays the steps that were kept
        self._outcomes: dict[str, list[Outcome]] = {}
        self.sch.within_build = True
        if not statements_of(func, Block):
            with suppress(ScheduleError):
                self.sch.form_blocks()

    def forbid_rounding(self) -> None:
        """From now on, rules may take exact steps alone."""
        self.sch.strict, self.options = True, replace(self.options, strict=True)

    def attempt(self, stage: str, rule: str, apply: Callable[[Schedule], str]) -> bool:
        """Keep the steps of `apply`, unless it declines or its result is known not to build. Says which."""
        sch, outcomes = self.sch.copy(), self._outcomes.setdefault(stage, [])
        try:
            detail = apply(sch)
            self.options.trial(sch.func)
        except ScheduleError as refusal:
            outcomes.append(Outcome(str(refusal).splitlines()[0], stage, rule, declined=True))
            return False
        self.sch = sch
        outcomes.append(Outcome(detail, stage, rule))
        return True

    def offer(self, rules: Sequence[Rule[T]], target: T) -> None:
        """Offer each stage to the first rule, then those left to the second, and so on.

        Stages that a rule adds, such as a copy, are offered to the later rules. What none takes stays as written.
        """

        def apply(rule: Rule[T], stage: Stage, sch: Schedule) -> str:
            return rule(sch, stage, target, self.options.for_rule(stage.name, rule.__name__))

        _inline_elementwise(self.sch)
        taken, declined = set[str](), set[str]()
        for rule in rules:
            for name in [stage.name for stage in stages(self.sch.func)]:
                if name not in taken and (stage := stage_named(self.sch.func, name)):
                    took = self.attempt(name, rule.__name__.replace("_", " "), partial(apply, rule, stage))
                    (taken if took else declined).add(name)
        left = {stage.name for stage in stages(self.sch.func)} - taken
        for name in declined - taken - left:  # another stage's rule took it in, as it does an epilogue
            del self._outcomes[name]
        for name in sorted(left):
            self._outcomes.setdefault(name, []).append(Outcome(AS_WRITTEN, name))

    def result(self) -> Scheduled:
        if self.options.check:
            with lazy_import():  # slow to import, and only a check needs it
                from refcomp.gate import replay_steps
            replay_steps(self.sch.trace.start, ((str(step), step.func, step.exact) for step in self.sch.trace))
        report = tuple(outcome for outcomes in self._outcomes.values() for outcome in outcomes)
        return Scheduled(self.sch.func, report or (Outcome(AS_WRITTEN),), self.sch.trace)


def schedule_steps(func: Func, rules: Callable[[Func], Scheduled], longest: float = inf) -> Scheduled:
    """`rules` for a func, after they have had the body of each loop over time, such as a recurrent layer's.

    Such a loop holds a reduction among other nests. Its body is a func of its own, in which the counter is a size and
    every buffer a parameter. So the steps that are proved for it hold in each iteration.
    """
    body, scratch, report = list[Stmt](), func.scratch, tuple[Outcome | str, ...]()
    for loop in func.body:
        if not (isinstance(loop, For) and most(loop) <= longest and _is_over_time(func, loop)):
            body.append(loop)
            continue
        counter = counter_as_size(loop)
        done = rules(Func(func.name, (*func.params, *scratch), substitute(loop.body, {loop.var: counter})))
        nests = list(substitute(done.func.body, {counter: loop.var}))
        for nest in nests[:]:  # loop-invariant code motion, for the copies in which a rule packs weights
            others = [other for other in nests if other is not nest]
            alone = results(nest) <= set(done.func.scratch) - written(others) and not loaded(nest) & written(others)
            if alone and loop.var not in variables(nest):
                body.append(nest)
                nests = others
        body.append(loop.but(body=tuple(nests)))
        scratch, report = (*scratch, *done.func.scratch), (*report, *done.report)
    if not report:
        return rules(func)
    done = rules(unique_names(func.but(body=tuple(body), scratch=scratch)))
    return Scheduled(done.func, (*report, *done.report))  # no one trace leads to it


def _is_over_time(func: Func, loop: For) -> bool:
    sums = len(loop.body) > 1 and any(stage.reduce for stage in map(Stage.of, loop.body) if stage)
    plain = all(buffer.scope == "global" and buffer.layout == Layout() for buffer in func.scratch)
    return sums and plain and not loop.concurrent and bool(carried_dependence(func, loop))


def _inline_elementwise(sch: Schedule) -> None:
    """Merge each chain of elementwise stages into one, where no element is then computed twice."""
    for name in [stage.name for stage in stages(sch.func)]:
        stage = stage_named(sch.func, name)
        if stage is None or producer(sch.func, stage.store.buffer) is None:
            continue
        is_view = isinstance(stage.store.value, Load)  # it computes nothing, so a broadcast may read it many times
        after = consumer(sch.func, stage.store.buffer) if is_view else epilogue(sch.func, stage)
        if after and len(find((stage.store, after.store), Op)) <= INLINE_LIMIT:
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(name))
