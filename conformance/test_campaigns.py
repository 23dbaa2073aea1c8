"""Seeded samples of the long campaigns, and the campaigns' own verdicts."""

import copy
import os
import random
from dataclasses import replace

import numpy as np
import pytest

from conformance import campaign, faults, layers, node_tests, shapes
from conformance.awkward_models import generate
from tests.support import func


@pytest.mark.parametrize("seed", range(16))
def test_generated_model(machine, seed):
    shapes.judge(seed, machine.spelling)


@pytest.mark.filterwarnings("ignore:the target cuda")
@pytest.mark.parametrize("target", layers.TARGETS)
@pytest.mark.parametrize("seed", [1, 6, 7])
def test_generated_layer(seed, target):
    assert layers.judge(seed, target)[0].startswith("built")


def test_sample_of_node_tests(machine):
    if machine.absent:
        pytest.skip(machine.absent)
    cases = random.Random(0).sample([case for _, case in sorted(node_tests.node_tests().items())], 40)
    outcomes = {case.name: node_tests.judge(case, machine.spelling) for case in cases}
    assert {name: detail for name, (verdict, detail) in outcomes.items() if verdict == "failed"} == {}
    assert [verdict for verdict, _ in outcomes.values()].count("passed") >= 30


def test_a_wrong_answer_fails_unless_the_reference_evaluator_is_wrong_too(monkeypatch):
    case = copy.deepcopy(node_tests.node_tests()["test_add"])
    (x, y), _ = case.data_sets[0]
    monkeypatch.setattr(node_tests.InferenceSession, "run", lambda *_: [x - y])
    assert node_tests.judge(case, "interp")[0] == "failed"
    case.data_sets = [([x, y], [x * y])]
    assert node_tests.judge(case, "interp")[0] == "excused"


def test_a_generated_answer_that_is_slightly_off_fails():
    cases = [case for case in map(generate, range(40)) if case.want.size and case.want.dtype == np.float32]
    assert {case.exact for case in cases} == {True, False}
    for case in (case for case in cases if np.isfinite(case.want).all() and case.want.any()):
        with pytest.raises(AssertionError):
            shapes.assert_answers(case.want * np.float32(1.0001), case)


def test_generated_answers_are_onnxruntimes():
    runtime = pytest.importorskip("onnxruntime")
    compared = 0
    for case in map(generate, range(200)):
        arrays = [*case.feeds.values(), case.want]
        if case.want.dtype == np.float32 and all(x.size for x in arrays) and np.isfinite(case.want).all():
            if any(0 in weight.dims for weight in case.model.graph.initializer):
                continue
            shapes.assert_answers(
                runtime.InferenceSession(case.model.SerializeToString()).run(None, case.feeds)[0], case
            )
            compared += 1
    assert compared > 80


def test_sample_of_planted_faults():
    outcomes = [faults.judge(seed) for seed in range(128, 140)]
    assert [detail for verdict, detail in outcomes if verdict in ("failed", "undecided")] == []


@pytest.mark.parametrize("status", ["tested", "different"])
def test_a_wrong_verdict_on_a_planted_fault_fails(status, monkeypatch):
    def verify(right, wrong, real=faults.refcomp.verify):
        verdict = real(right, wrong)
        zeros = {name: np.zeros_like(array) for name, array in verdict.witness.inputs.items()}
        return replace(
            verdict, status=status, witness=replace(verdict.witness, inputs=zeros) if status != "tested" else None
        )

    right = func("A: f32[4]; C: f32[4]", "for i in range(4): C[i] = T.min(A[i], 700.0)")
    monkeypatch.setattr(
        faults, "planted", lambda _: (right, faults.refcomp.parse(str(right).replace("700", "701")), "", 0)
    )
    monkeypatch.setattr(faults.refcomp, "verify", verify)
    assert faults.judge(0)[0] == "failed"


def _job(kind):
    return os._exit(1) if kind == "die" else ("passed", str(1 / kind))


def test_a_job_that_raises_or_dies_fails_alone(monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", "restored afterwards")
    outcomes = list(campaign.outcomes(_job, [(1,), (0,), ("die",), (2,)], 1))
    assert [verdict for verdict, _ in outcomes] == ["passed", "failed", "failed", "passed"]
    assert "ZeroDivisionError" in outcomes[1][1] and "died" in outcomes[2][1]
