"""Applies a back end's default rules. A rule schedules a stage with the public primitives, or says why not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import Contraction, Stage, epilogue, producer, readers, stage_named, stages
from refcomp.spec.backend import Options, Outcome, Scheduled, Target
from refcomp.spec.dtypes import I32
from refcomp.spec.expr import Buffer, Load, Op
from refcomp.spec.ir import Func, loaded, written
from refcomp.spec.node import find
from refcomp.support.errors import ScheduleError

T = TypeVar("T", bound=Target)
Found = TypeVar("Found")
Rule = Callable[[Schedule, Stage, T, Options], str]
"""Schedules a stage, with any neighbours that it wants, and says what it did. The function's name is the rule's."""

AS_WRITTEN = "serial loops, as written"
INLINE_LIMIT = 64
"""The most operations that inlining gathers into one stage."""


def require(found: Found | None, reason: str) -> Found:
    """`found`, or decline if it is falsy. A refused step declines too, and the rule's earlier steps are undone."""
    if not found:
        raise ScheduleError(reason, "declined")
    return found


def declined(refusal: ScheduleError, stage: str, rule: str) -> Outcome:
    """What a report says of a rule that stepped aside."""
    return Outcome(str(refusal).splitlines()[0], stage, rule, declined=True)


def require_int32_sum(found: Contraction) -> None:
    """Decline unless a contraction is what a dot-product instruction computes."""
    products = {node.dtype for node in find(found.stage.store.value, Op) if find(node, Load)}
    require(products == {I32} and found.left.buffer != found.right.buffer, "it is not an int32 sum over two arrays")


def result_of(sch: Schedule, block: Handle) -> Buffer:
    """The one buffer that a block writes."""
    (buffer,) = written(sch.get(block))
    return buffer


def apply_rules(func: Func, rules: Sequence[Rule[T]], target: T, options: Options) -> Scheduled:
    """Offer each stage to the first rule, then those left to the second, and so on. What none takes stays as written.

    Stages that a rule adds, such as a copy, are offered to the later rules.
    """
    sch = Schedule(func, strict=options.strict, replay=options.check)
    inline_elementwise(sch)
    taken: set[str] = set()
    lines: dict[str, list[Outcome]] = {}
    for rule in rules:
        for name in [stage.name for stage in stages(sch.func)]:
            if name in taken or (stage := stage_named(sch.func, name)) is None:
                continue
            attempt = sch.copy()
            title = rule.__name__.replace("_", " ")
            try:
                outcome = Outcome(rule(attempt, stage, target, options.for_rule(name, rule.__name__)), name, title)
                options.trial(attempt.func)
            except ScheduleError as refusal:
                outcome = declined(refusal, name, title)
            else:
                sch = attempt
                taken.add(name)
            lines.setdefault(name, []).append(outcome)
    left = {stage.name for stage in stages(sch.func)} - taken
    report = [line for name in lines if name in taken | left for line in lines[name]]
    report += [Outcome(AS_WRITTEN, name) for name in sorted(left)]
    return Scheduled(sch.func, tuple(report or [Outcome(AS_WRITTEN)]), sch.trace)


def inline_elementwise(sch: Schedule) -> None:
    """Merge each chain of elementwise stages into one, where no element is then computed twice."""
    for name in [stage.name for stage in stages(sch.func)]:
        stage = stage_named(sch.func, name)
        if stage is None or stage.reduce or producer(sch.func, stage.store.buffer) is None:
            continue
        after = epilogue(sch.func, stage)
        is_view = isinstance(stage.store.value, Load) and len(readers(sch.func, stage.store.buffer)) == 1
        if after is None and is_view:
            after = next((each for each in stages(sch.func) if stage.store.buffer in loaded(each.loads)), None)
        if after and not after.reduce and len(find((stage.store, after.store), Op)) <= INLINE_LIMIT:
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(name))
