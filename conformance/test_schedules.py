"""A seeded sample of the generated schedules, and that the generator finds and shrinks what is wrong."""

import random
import tomllib

import numpy as np
import pytest

import refcomp
from conformance import schedules, test_cases
from conformance.random_programs import Program, random_program
from conformance.random_steps import ARGUMENTS
from conformance.runner import Machine
from refcomp.schedule.primitives import loops
from refcomp.schedule.schedule import PRIMITIVES

SCAN = {"A": [0, 0, 0, 3, 3], "B": [0], "C": [12], "D": [1]}
"""The recipe of an elementwise stage, a scan along rows, and a transpose."""


@pytest.mark.parametrize("batch", range(10))
def test_generated_schedules(machine, batch):
    """Each back end has its own 150 schedules, and compiles one in five."""
    if machine.interprets:
        pytest.skip("every other target's schedules run in the interpreter too")
    first = random.Random(machine.target.name).randrange(10**6) + 15 * batch
    for seed in range(first, first + 15):
        verdict, detail = schedules.judge(seed, machine.spelling, thorough=seed % 5 == 0)
        assert verdict != "failed", detail


def test_every_primitive_is_drawn():
    assert ARGUMENTS.keys() == PRIMITIVES.keys(), "give it a row in random_steps.ARGUMENTS"


def test_a_recipe_makes_its_program_again():
    for seed in range(50):
        program = random_program(random.Random(seed))
        assert str(Program(program.recipe)) == str(program)


def test_the_expected_values_are_numpys():
    args, want, error = Program(SCAN).example()
    assert error == 0
    np.testing.assert_array_equal(want["D"], np.cumsum(args["A"] + 1, axis=1).T)


def trial(*lines):
    return schedules.Trial(Program(SCAN), "cpu").run(lambda _: lines, thorough=False)


def test_an_unsound_step_is_shrunk_to_a_case(monkeypatch):
    lines = "sch.split('b_i', [None, 2])", "sch.split('c_j', [None, 2])", "sch.reorder('c_j_1', 'c_j_0')"
    assert not trial(*lines).fault
    with monkeypatch.context() as patch:
        patch.setattr(loops.ordered_dependences, "test", lambda *_: None)
        found = trial(*lines, "sch.unroll('d_i')")
        assert "CompilerBug" in found.fault
        small = schedules.shrink(found, lambda other: other.fault == found.fault)
        assert small.lines == list(lines[1:]) and [nest.name for nest in small.program.nests] == ["C"]
        (case,) = tomllib.loads(small.case("shrunk"))["case"]
        with pytest.raises(refcomp.CompilerBug):
            test_cases.test_schedule(case, Machine("cpu"))
    test_cases.test_schedule(case | {"steps": lines[1], "must_accept": True}, Machine("cpu"))


def test_a_wrong_result_fails_even_if_the_gate_misses_it(monkeypatch):
    for name in ("replay", "replay_steps"):
        monkeypatch.setattr(f"refcomp.gate.{name}", lambda *_: None)
    assert not trial().fault
    monkeypatch.setattr("refcomp.lowering.simplify_func", lambda func: func.but(body=()))
    assert "D is wrong" in trial().detail


@pytest.mark.parametrize(("field", "value"), [("remedy", ""), ("remedy", "Long.\n  " * 9), ("name", "unlisted")])
def test_a_poor_refusal_fails(monkeypatch, field, value):
    assert not trial("sch.fuse('b_i', 'c_j')").fault
    poor = type(loops.perfect_nest)(**vars(loops.perfect_nest) | {field: value})
    monkeypatch.setattr(loops, "perfect_nest", poor)
    assert trial("sch.fuse('b_i', 'c_j')").fault == "AssertionError in _take"


def test_a_trace_that_loads_as_another_func_fails(monkeypatch):
    monkeypatch.setattr("refcomp.schedule.trace.Trace.to_json", lambda _: '{"refcomp_trace": 1, "steps": []}')
    found = schedules.Trial(Program(SCAN), "cpu").run(lambda _: ["sch.unroll('b_i')"])
    assert found.fault == "AssertionError in _load_trace"


def test_a_cpu_declines_a_warp_instruction_before_its_passes_are_replayed():
    lines = "sch.cache_read('A2', 0, 'wmma.matrix_a')", "sch.tensorize('ax0', 'wmma_load_16x16x16_s8_a_global')"
    found = schedules.Trial(Program({"A": [59]}), "cpu").run(lambda _: lines)
    assert found.verdict.startswith("declined"), found.detail


@pytest.mark.skipif(not Machine("cuda").absent, reason="a card takes the place of the target")
def test_a_gpu_without_mbarriers_declines_a_producer():
    lines = "sch.read_at('b_i', 'B', 0, 'shared')", "sch.bind('b_j', 'threadIdx.x')", "sch.pipeline('b_i', 2, True)"
    found = schedules.Trial(Program({"A": SCAN["A"], "B": [0]}), "cuda -arch=sm_80").run(lambda _: lines)
    assert found.verdict.startswith("declined"), found.detail
