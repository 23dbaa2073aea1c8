"""Every way in hands `fast_math` to the rules, and tuning keeps the levels of arithmetic apart."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import refcomp
import refcomp.onnx as ort
from conformance.tuning import in_process
from refcomp.jit_cpu.backend import CpuBackend
from refcomp.tools import cli
from tests.support import func

MODEL = '<ir_version: 8, opset_import: ["" : 18]> net (float[4] x) => (float[4] y) { y = Neg(x) }'
DOUBLE = func("A: f32[4]; B: f32[4]", "for i in range(4):\n    B[i] = A[i] + A[i]")
X = np.float32([1, 2, 3, 4])


def command(line):
    return lambda fast_math: cli.main([*line.split(), *["--fast-math"] * fast_math])


WAYS = {
    "session": lambda **level: ort.InferenceSession("net.onnxtxt", **level),
    "backend": lambda **level: ort.Backend.prepare(onnx.parser.parse_model(MODEL), **level),
    "tasks": lambda **level: refcomp.tuner.tasks(refcomp.load("net.onnxtxt"), **level)[0].space,
    "diffs": lambda **level: refcomp.debug.diffs(DOUBLE, "cpu", **level),
    "notebook": lambda **level: refcomp.debug.notebook(DOUBLE, "cpu", **level),
    "bisect": lambda **level: refcomp.debug.bisect(DOUBLE, X, **level),
    "run": command("run net.onnxtxt"),
    "run --bisect": command("run double.py --bisect"),
    "run --lowered": command("run double.py --lowered --watch B[0]"),
    "build": command("build double.py -o out"),
    **{view: command(f"show double.py {view}") for view in ("-s scheduled", "-s lowered", "-s source", "--steps")},
}


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_the_rules_get_the_level_that_was_asked_for(way, fast_math, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    Path("net.onnxtxt").write_text(MODEL), Path("double.py").write_text(str(DOUBLE))
    levels, schedule = set(), CpuBackend.schedule

    def watched(self, func, target, options):
        levels.add(options.fast_math)
        return schedule(self, func, target, options)

    monkeypatch.setattr(CpuBackend, "schedule", watched)
    WAYS[way](fast_math=fast_math)
    assert levels == {fast_math}


@pytest.mark.parametrize("fast_math", [False, True])
def test_a_winner_serves_only_its_own_level(fast_math, tmp_path):
    with in_process():
        assert command(f"tune {write(tmp_path)} --trials 1 --work-dir {tmp_path}")(fast_math) == 0
    for level in (False, True):
        assert ("tuned" in refcomp.build(DOUBLE, work_dir=tmp_path, fast_math=level).report) == (level == fast_math)
        assert bool(refcomp.tuner.recorded(DOUBLE, "cpu", tmp_path, fast_math=level)) == (level == fast_math)


def write(folder):
    (path := folder / "double.py").write_text(str(DOUBLE))
    return path


def test_a_level_that_cannot_be_honoured_is_refused(tmp_path):
    (task,) = refcomp.tuner.tasks(DOUBLE)
    with pytest.raises(refcomp.Error, match="give `tasks` those"):
        refcomp.tune(task, fast_math=True)
    with pytest.raises(refcomp.Error, match="give `tasks` those"):
        refcomp.tuner.recorded(task, "cpu", tmp_path, fast_math=True)
    with pytest.raises(refcomp.Error, match="choose one"):
        refcomp.tune(DOUBLE, strict=True, fast_math=True)
