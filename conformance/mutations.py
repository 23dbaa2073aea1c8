"""The suite can fail: break each condition of each primitive, and each lowered program, and a case must notice.

The default run does not collect this file. Everything is planted from here: refcomp has no hook for it.
"""

import ast
import inspect
from collections import defaultdict
from contextlib import contextmanager
from functools import cache

import pytest

import refcomp
from conformance import test_cases
from conformance.planted_faults import FAULTS
from conformance.runner import Machine, all_cases
from refcomp.driver.compiler import Compiler
from refcomp.schedule import Schedule, pipelining
from refcomp.schedule.invariants import INVARIANTS
from refcomp.schedule.schedule import PRIMITIVES
from refcomp.spec.backend import Pass
from refcomp.spec.node import rewrite
from refcomp.spec.validity import validate

CASES = {f"{file}/{case['name']}": case for file, case in all_cases() if "program" in case}
CONDITIONS = {need.name: need for each in PRIMITIVES.values() for need in (*each.needs, *INVARIANTS)}
PAIRS = [(name, need.name) for name, each in PRIMITIVES.items() for need in each.needs]
PAIRS += [(None, invariant.name) for invariant in INVARIANTS]
"""A primitive and one of its conditions. The invariants belong to every step."""
HOPPER = "cuda -arch=sm_90a"
"""It is given only the cases that need its features, and the faults that apply on no other target."""
NOTICED = (refcomp.CompilerBug, refcomp.Trap, AssertionError, pytest.fail.Exception)
"""How a planted fault must fail: by a replay, a trap or a wrong answer, and not because a later pass trips over it."""


class Lowering(Machine):
    """It interprets the lowered program, so that a planted fault cannot kill this process."""

    def build(self, program, strict=False, check=True):
        return refcomp.build(refcomp.lower(program, self.spelling, strict=strict, check=check), "interp")


def failure(name, target):
    """What the runner raises on a case, if anything."""
    try:
        (test_cases.test_schedule if "steps" in CASES[name] else test_cases.test_func)(CASES[name], Lowering(target))
    except (Exception, pytest.fail.Exception) as error:
        return error
    except pytest.skip.Exception:
        pass
    return None


@cache
def passes(name, target):
    """Ask this with nothing planted: a case that fails anyway catches nothing."""
    return not failure(name, target)


@contextmanager
def replaced(names, test):
    """The conditions called `names` give `test(primitive, condition, witness)` in place of their witness."""
    take, current = Schedule._take, [None]

    def spy(sch, primitive, /, *args, **named):
        current[0] = primitive.name
        return take(sch, primitive, *args, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schedule, "_take", spy)
        patch.setattr(test_cases, "scheduled", test_cases.scheduled.__wrapped__)
        for name in names:
            real = CONDITIONS[name].test
            patch.setattr(CONDITIONS[name], "test", lambda *x, name=name, real=real: test(current[0], name, real(*x)))
        yield


@cache
def survey():
    """By (primitive, condition, whether it objected): the cases that ask it. Also the refusals that cases end in."""
    asked, refusals = defaultdict(dict), set()

    def note(primitive, name, witness):
        for owner in primitive, None:
            asked[owner, name, bool(witness)][title] = None
        last[0] = primitive
        return witness

    with replaced(CONDITIONS, note):
        for title in (title for title, case in CASES.items() if "steps" in case):
            last = [None]
            try:
                Schedule(refcomp.parse(CASES[title]["program"]), replay=False).run(CASES[title]["steps"])
            except refcomp.ScheduleError as refusal:
                refusals.add((last[0], refusal.rule))
    return asked, refusals


@pytest.mark.parametrize("answer", [None, "It is planted."], ids=["never_objects", "always_objects"])
@pytest.mark.parametrize(("primitive", "name"), PAIRS)
def test_a_broken_condition_is_caught(primitive, name, answer):
    """Only a case in which the real condition answers otherwise can tell."""
    for case in survey()[0][primitive, name, not answer]:
        with replaced([name], lambda step, _, witness: answer if primitive in (step, None) else witness):
            caught = failure(case, "interp")
        if caught and passes(case, "interp"):
            return
    pytest.fail("no case notices")


def pipeline_refusals():
    """The lines of each call that gives `early_fetch` a reason to object."""
    calls = [node for node in ast.walk(ast.parse(inspect.getsource(pipelining))) if isinstance(node, ast.Call)]
    return sorted(call.lineno for call in calls if getattr(call.func, "id", "") == "_refuse")


@pytest.mark.parametrize("line", pipeline_refusals())
def test_a_lost_reason_to_refuse_a_pipeline_is_caught(line):
    real = pipelining._refuse
    for case in survey()[0]["pipeline", "early_fetch", True]:
        with replaced([], None), pytest.MonkeyPatch.context() as patch:
            patch.setattr(pipelining, "_refuse", lambda *x: inspect.currentframe().f_back.f_lineno == line or real(*x))
            caught = failure(case, "interp")
        if caught and passes(case, "interp"):
            return
    pytest.fail("no case notices")


def test_a_primitive_lists_every_condition_that_refuses_it():
    listed = {(name, x.name) for name, one in PRIMITIVES.items() for each in (one, *one.made_of) for x in each.needs}
    unlisted = {pair for pair in survey()[1] - listed if pair[1] in CONDITIONS and (None, pair[1]) not in PAIRS}
    assert not unlisted


@cache
def stages(target):
    """For each case that a target lowers, the quickest first: its func before the first pass, and after each."""
    found = []
    for title, case in sorted(CASES.items(), key=lambda item: ("large" in item[0], len(str(item)))):
        if "refused" in case or "error" in case or "tvm" in case or Machine(target).lacks(case):
            continue
        if target == HOPPER and "features" not in case:
            continue
        compiler = Compiler.create(target, strict=case.get("strict", False))
        try:
            func = refcomp.parse(case["program"])
            if "steps" in case:
                (sch := Schedule(func, replay=False)).run(case["steps"])
            funcs = {"the rules": sch.func if "steps" in case else compiler.apply_rules(func).func}
        except refcomp.Error:
            continue
        for step in compiler.passes(func := funcs["the rules"]):
            funcs[step.name] = func = step.run(func)
        found.append((title, funcs))
    return found


def planted(fault, func):
    """The func with a fault wherever it applies, or as it was if that would not be valid."""
    try:
        validate(faulty := rewrite(func, fault))
    except refcomp.InvalidProgram:
        return func
    return faulty


@contextmanager
def after_pass(place, fault):
    real = Compiler.passes

    def with_fault(compiler, func):
        found = real(compiler, func)
        at = ["the rules", *(step.name for step in found)].index(place)
        return [*found[:at], Pass("planted", lambda func: planted(fault, func)), *found[at:]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Compiler, "passes", with_fault)
        yield


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    """On each target, after each pass that leaves something for the fault to apply to."""
    outcomes = {}
    for target in "cpu", "cuda", HOPPER:
        if target == HOPPER and outcomes:
            break
        for case, funcs in stages(target):
            if "while " in CASES[case]["program"] and "while" not in name:
                continue  # another kind of fault may keep it from ending
            for place, func in funcs.items():
                if not outcomes.get((target, place)) and planted(FAULTS[name], func) != func:
                    with after_pass(place, FAULTS[name]):
                        caught = isinstance(failure(case, target), NOTICED)
                    outcomes[target, place] = caught and passes(case, target)
                    if not caught:
                        break  # this case would hardly notice after a later pass either
    assert outcomes, "it applies nowhere"
    missed = [place for place, caught in outcomes.items() if not caught]
    assert not missed, f"no case notices it after {missed}"
