"""`refcomp bench` counts each kernel's work, and its times add up. No test here depends on how long anything takes."""

import json
import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from refcomp.tools import cli, profile
from refcomp.tools.cli.bench import difference

MATMUL = str(Path(__file__).parents[2] / "examples/matmul.tvmscript")
TWICE = """<ir_version: 8, opset_import: ["": 17]>
twice (float[n, 16] x, float[16, 16] w) => (float[n, 16] y) { t = MatMul(x, w)  y = MatMul(t, w) }"""


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.setattr(profile, "STREAM_BYTES", 1 << 20)

    def run(*arguments, status=0):
        assert cli.main(["bench", "--seconds", "0", "--json", *arguments]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_a_func_is_one_kernel(bench):
    figures = bench(MATMUL)
    (row,) = figures["kernels"]
    assert (row["calls"], row["flops"], row["bytes"]) == (1, 2 * 48 * 64 * 40, 4 * (48 * 40 + 40 * 64 + 48 * 64))
    assert row["seconds"] > 0 and row["of_peak"] > 0 and "contraction" in row["rule"] and figures["peer"] is None


def test_a_model_is_counted_at_its_real_sizes_and_held_against_the_peer(bench, tmp_path):
    pytest.importorskip("onnxruntime")
    onnx.save(onnx.parser.parse_model(TWICE), path := str(tmp_path / "twice.onnx"))
    figures = bench(path, "--size", "n=5")
    assert sum(row["calls"] for row in figures["kernels"]) == 2
    assert sum(row["flops"] for row in figures["kernels"]) == 2 * 2 * 5 * 16 * 16
    assert figures["peer"]["difference"] < 1e-5
    assert figures["peer"]["ratio"] == figures["peer"]["seconds"] / figures["seconds"]


@pytest.mark.parametrize(("options", "cause"), [(("-t", "interp"), "has no clock"), (("--seconds", "nan"), "from 0")])
def test_bad_input(bench, options, cause):
    assert cause in bench(MATMUL, *options, status=2)["message"]


def test_differences():
    assert difference([np.ones(2), np.ones(3)], [[np.ones(2), np.full(3, 2)]]) == 0.5  # an output that is a sequence
    assert difference([], [[]]) == 0
    assert difference([np.float32([1, 4]), np.zeros(0)], [np.float32([2, 4]), np.zeros(0)]) == 0.25
    assert math.isnan(difference([np.zeros(2)], [np.zeros(3)]))
    assert math.isnan(difference([np.zeros(1), np.float32([np.nan])], [np.zeros(1), np.ones(1)]))
