"""The cases in cases/, on every back end. docs/internals/conformance.md gives their format."""

import re
from functools import cache

import pytest

import refcomp
from conformance.runner import array, arrays, assert_right, cases, subjects


def run_and_compare(kernel, func, case):
    """Outputs must become what the case wants, and every other argument must stay as it was."""
    args = arrays(case.get("args", {}), func)
    want = arrays(case.get("args", {}), func) | arrays(case.get("want", {}), func)
    results = kernel(**args, **case.get("sizes", {}))
    names = [param.name for param in func.outputs]
    got = args | dict(zip(names, [results] if len(names) == 1 else results or (), strict=True))
    for name in want:
        assert_right(name, got[name], want[name], case)


def run_func(case, machine, check=True):
    func = refcomp.parse(case["program"])
    run_and_compare(machine.build(func, case.get("strict", False), check), func, case)


@cases("func")
def test_func(case, machine):
    if reason := machine.lacks(case):
        pytest.skip(reason)
    fault = "trap" if machine.interprets else case.get("compiled", "trap")
    if "error" in case:
        with pytest.raises(getattr(refcomp, case["error"]), match=re.escape(case["message"])):
            run_func(case, machine)
    elif case.get("trap") == "unwritten" and fault == "runs" and not machine.absent:  # a checked call still traps
        run_func(case, machine, check=False)
        with pytest.raises(refcomp.Trap, match="not been written"):
            run_func(case, machine)
    elif "trap" not in case or fault == "runs":
        assert "want" in case
        run_func(case, machine)
    elif fault == "refused":
        with pytest.raises(refcomp.InvalidProgram):
            machine.build(refcomp.parse(case["program"]))
    else:
        with pytest.raises(refcomp.Trap) as caught:
            run_func(case, machine)
        assert caught.value.kind == case["trap"] or not machine.interprets


@cache
def scheduled(program, steps):
    """The schedule, or the refusal. Its steps are proved and replayed once for all targets."""
    schedule = refcomp.Schedule(refcomp.parse(program))
    try:
        schedule.run(steps)
    except refcomp.ScheduleError as refusal:
        return refusal
    return schedule


@cases("schedule")
def test_schedule(case, machine):
    outcome = scheduled(case["program"], case["steps"])
    if "refused" in case:
        assert getattr(outcome, "rule", "accepted") == case["refused"], outcome
        assert case.get("message", "") in str(outcome)
        if outcome.rule == "safe_step":  # such a primitive is always refused, so it reaches no target
            machine.unfit.add(("primitives", re.search(r"(\w+)\(", str(outcome))[1]))
    elif isinstance(outcome, refcomp.ScheduleError):
        assert not case.get("must_accept", True), f"refused: {outcome}"
    elif reason := machine.lacks(case):
        machine.skip(subjects(outcome), reason)
    else:
        run_and_compare(machine.build(outcome), outcome.func, case)


@cases("pair")
def test_pair(case):
    verdict = refcomp.verify(refcomp.parse(case["before"]), refcomp.parse(case["after"]))
    assert bool(verdict) == case["equal"], f"{case['why']}\n{verdict}"


@cases("onnx")
def test_onnx(case, machine, tmp_path):
    path = tmp_path / "model.onnxtxt"
    path.write_text(case["model"], "utf-8")
    inputs = {name: array(value) for name, value in case.get("inputs", {}).items()}
    if "error" in case:
        with pytest.raises(getattr(refcomp, case["error"]), match=re.escape(case["message"])):
            machine.build(refcomp.load(path))(**inputs)
        return
    model = refcomp.load(path)
    if machine.absent and not isinstance(model, refcomp.Graph):  # no call can tell it the shapes to lower for
        sides = (pair for x in model.inputs for pair in zip(x.shape, inputs[x.name].shape, strict=True))
        model = model.at({extent.name: length for extent, length in sides if hasattr(extent, "bound")}) or model
    results = machine.build(model)(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    for at, (got, want) in enumerate(zip(results, case["outputs"], strict=True)):
        assert_right(f"output {at}", got, array(want), case)
