"""Finds the tuner's winner for a func, and takes its steps again."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

from refcomp.driver.records import WINNERS, Record, Records, digest
from refcomp.driver.settings import Settings
from refcomp.spec.backend import Decisions, Options, Scheduled
from refcomp.spec.ir import Func
from refcomp.support.errors import ScheduleError
from refcomp.support.locks import lazy_import


def fingerprint(
    func: Func, constants: frozenset[str] = frozenset(), strict: bool = False, fast_math: bool = False
) -> str:
    """What records call a program at one level of arithmetic. Its own name plays no part."""
    return digest(str(func.but(name="main")), sorted(constants), "fast_math" if fast_math else strict)


def winners(work_dir: str | os.PathLike[str], hardware: str) -> dict[str, Record]:
    """The standing winner of each program on some hardware."""
    records = Records(work_dir)
    found = records.read(WINNERS) if os.path.exists(records.path) else []
    own = {record.program: record for record in found if record.hardware == hardware}
    if not own:
        others = "".join(sorted({f"; it has some for {record.hardware}" for record in found}))
        warnings.warn(f"{work_dir} holds no tuned kernel for {hardware}{others}", stacklevel=2)
    return {program: record for program, record in own.items() if record.status == "ok"}


def restore(settings: Settings, func: Func, constants: frozenset[str], record: Record) -> Scheduled:
    """The func after a record's steps, each proved again. A record without any gets the rules, with its decisions."""
    with lazy_import():  # slow, and a warm cache needs no steps
        from refcomp.schedule import Schedule
    if record.trace:
        sch = Schedule(func, strict=settings.strict, replay=settings.check)
        sch.within_build = True
        sch.run(record.trace)
        found = Scheduled(sch.func, trace=sch.trace)
    else:
        found = settings.backend.schedule(
            func, settings.target, settings.options(constants, Decisions(record.decisions))
        )
    if fingerprint(found.func) != record.result:
        raise ScheduleError("its steps now give another program than the one that was measured", "stale")
    choices = "; ".join(f"{name} = {choice}" for name, choice in record.decisions.items())
    return Scheduled(found.func, (f"tuned: {choices or 'no knobs'}",), found.trace)


def sums_otherwise(settings: Settings, func: Func, constants: frozenset[str], record: Record) -> bool:
    """Whether a winner of other rules than today's may round its sums in another way than an untuned kernel does.

    Records serve one range of sizes, one processor and one thread count. So with such a winner, the bits that a CPU
    gives by default would depend on all three. A template's knobs have no rule's scope, and its steps are the user's.
    """
    if settings.strict or settings.fast_math or not settings.backend.invariant_sums:
        return False
    if not Decisions(record.decisions).are_for_rules:
        return False
    options = Options(constants=constants, decisions=Decisions(record.decisions))
    today = settings.backend.schedule(func, settings.target, options)
    if fingerprint(today.func) == record.result:
        return False
    winner = restore(settings, func, constants, record)
    ours, theirs = ([step.name for step in found.trace or () if not step.exact] for found in (today, winner))
    return ours != theirs or not {"contract"}.issuperset(ours)  # fusing a multiply-add leaves the order alone


def tuned(settings: Settings, known: Mapping[str, Record], func: Func, constants: frozenset[str]) -> Scheduled | None:
    """The winner among some records, unless there is none or it is stale."""
    if record := known.get(fingerprint(func, constants, settings.strict, settings.fast_math)):
        try:
            if sums_otherwise(settings, func, constants, record):
                raise ScheduleError("it orders a sum otherwise than the rules now do; tune it again", "stale")
            return restore(settings, func, constants, record)
        except ScheduleError as error:
            warnings.warn(f"skipped a stale record of {func.name}: {str(error).splitlines()[0]}", stacklevel=2)
    return None
