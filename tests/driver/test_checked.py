"""A checked build shares its work and keeps its verdicts, and still says no more than it knows."""

import re
from dataclasses import replace

import numpy as np
import pytest

import refcomp
from refcomp import CompilerBug, Graph, gate, ops, te
from refcomp.driver import packing, pipeline
from refcomp.graph import rewrites
from refcomp.graph.checks import replay_once
from refcomp.jit_cpu.backend import CpuBackend
from refcomp.spec.expr import Op
from refcomp.spec.node import rewrite
from refcomp.spec.tensor import constant
from refcomp.support import findings
from refcomp.tools.cli import main

X = np.arange(32 * 300, dtype=np.float32).reshape(32, 300)
SUM = """
@T.prim_func
def main(A: T.Buffer((64,), "float32"), S: T.Buffer((1,), "float32")):
    S[0] = 0.0
    for k in range(64):
        S[0] = S[0] + A[k]
"""


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    packing._PACKED.clear()
    replay_once.cache_clear()
    yield
    replay_once.cache_clear()


@pytest.fixture
def asked(monkeypatch):
    """The names of the gate's functions, as they are called."""
    names = []
    for name in "match", "_compare":
        real = getattr(gate, name)
        monkeypatch.setattr(gate, name, lambda *args, name=name, real=real: names.append(name) or real(*args))
    return names


def model():
    x = te.placeholder(X.shape, name="x")
    return Graph.of(x, x @ np.linspace(-1, 1, 300 * 70, dtype=np.float32).reshape(300, 70) + 3)


def test_only_a_checked_build_and_the_same_inputs_spare_the_interpreter(asked, monkeypatch):
    monkeypatch.setattr(pipeline, "SMALL_GRAPH", 0)  # so that compiled code packs the weights
    refcomp.build(model())(X)
    (cold := refcomp.build(model(), check=True))(X)
    assert asked.count("match") == 2 and "_compare" in asked, "the packing and the product"
    asked.clear()
    replay_once.cache_clear()
    (warm := refcomp.build(model(), check=True))(X)
    assert not asked and warm.verdicts == cold.verdicts
    assert [(verdict.extent, verdict.replayed) for verdict in warm.verdicts] == [("whole", "sampled")]
    warm(X + 1)
    assert asked == ["match"]


def test_a_kept_verdict_does_not_vouch_for_other_code(monkeypatch, tmp_path):
    def miscompile(self, plan, *rest):
        def subtract(node):
            return node.but(name="sub") if isinstance(node, Op) and node.name == "add" and node.dtype.is_float else None

        return real(
            self, replace(plan, steps=tuple(replace(x, func=rewrite(x.func, subtract)) for x in plan.steps)), *rest
        )

    refcomp.build(model(), check=True)(X)
    real = CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", miscompile)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for _ in range(2):
        with pytest.raises(CompilerBug, match="is the first that differs"):
            refcomp.build(model(), check=True)(X)


def test_a_warm_build_warns_again_of_what_was_undecided(monkeypatch):
    monkeypatch.setattr(gate, "REPLAY", replace(gate.REPLAY, ceiling=8))
    for _ in range(2):
        with pytest.warns(UserWarning, match="the replay of .* is undecided"):
            (kernel := refcomp.build(model(), check=True))(X)
        assert [verdict.replayed for verdict in kernel.verdicts] == ["undecided"]


def test_a_run_of_steps_names_the_one_at_fault_and_a_rounding_step_excuses_no_exact_one(asked, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    start, renamed, again = (refcomp.parse(SUM.replace("k", name)) for name in "kij")
    backwards, rotated = (refcomp.parse(SUM.replace("A[k]", f"A[{at}]")) for at in ("63 - k", "(k + 1) % 64"))
    gate.replay_steps(start, [("one", renamed, True), ("two", again, True), ("three", backwards, False)])
    assert asked == ["_compare"] * 2
    with pytest.raises(CompilerBug, match=r"^two changed the bits"):
        gate.replay_steps(start, [("one", renamed, True), ("two", backwards, True), ("three", rotated, False)])


def test_a_change_of_layout_is_replayed_once_for_each_shape_whatever_the_weights_are_called(monkeypatch):
    y, replayed = (x := te.placeholder((1, 32), name="x")), []
    for at, columns in enumerate((32, 32, 32, 64)):
        codes = np.random.default_rng(at).integers(0, 256, (16, columns), np.uint8)
        y = y @ ops.unpack(constant(codes, name=f"layer{at}"), "int4", (32, columns), 0).astype("float32")
    monkeypatch.setattr(rewrites, "replay", lambda *args, **named: replayed.append(args))
    assert rewrites.apply_rewrites(Graph.of(x, y), {"panels": {"lanes": 8}}, check=True)[1] == {"panels": 4}
    assert len(replayed) == 2


def test_a_check_that_is_waiting_names_the_fault_that_later_work_trips_over():
    def check():
        raise CompilerBug("the first pass")

    def work():
        findings.submit(check)
        raise KeyError

    with pytest.raises(CompilerBug, match="the first pass"):
        findings.collect(work, shared=True)


def test_the_command_line_ends_with_a_row_for_each_kernel(tmp_path, capsys):
    (path := tmp_path / "sum.tvmscript").write_text(SUM)
    assert main(["run", str(path), "--check"]) == 0
    assert re.search(r"(?s)rules and passes +code.*main +1 +tested whole +tested whole", capsys.readouterr().out)
