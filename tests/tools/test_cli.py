"""The command line: results, files, JSON and exit statuses. The manual's own commands run in test_docs.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refcomp.tools import cli
from tests import stripes_model

EXAMPLES = Path(__file__).parents[2] / "examples"
MATMUL, TRACE, MODEL = (str(EXAMPLES / name) for name in ("matmul.tvmscript", "matmul.trace", "stripes.onnxtxt"))
GATHER = """
@T.prim_func
def gather(X: T.Buffer(("n",), "bfloat16"), J: T.Buffer((3,), "int32"), Y: T.Buffer((3,), "bfloat16")):
    for i in range(3):
        Y[i] = X[J[i]]
"""


@pytest.fixture
def refcomp(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    Path("gather.tvmscript").write_text(GATHER)

    def run(*arguments, status=0):
        assert cli.main(arguments) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.mark.parametrize("options", [(), ("--trace", TRACE), ("-t", "interp"), ("--threads", "2", "--strict")])
def test_run_reads_and_writes_arrays(refcomp, options):
    a, b = (np.random.default_rng(0).integers(-5, 5, shape).astype(np.float32) for shape in ((48, 40), (40, 64)))
    np.save("a.npy", a.astype(">f4"))
    np.savez("b.npz", B=np.asfortranarray(b))
    result = refcomp("run", MATMUL, "-i", "a.npy", "-i", "b.npz", "-o", "c.npy", "--check", "--json", *options)
    assert np.array_equal(np.load("c.npy"), a @ b)
    assert (result["version"], result["drawn"], result["outputs"][0]["max"]) == (1, [], (a @ b).max())
    assert result["matched"] == ("interp" not in options)


def test_the_example_model_tells_stripes_apart(refcomp):
    vertical = np.tile(np.float32([0, 0, 1, 1]), (1, 1, 16, 4))
    for image, answer in ((vertical, 0), (vertical.swapaxes(2, 3), 1)):
        np.save("image.npy", image)
        assert "gave the interpreter's bits" in refcomp("run", MODEL, "-i", "image.npy", "-o", "out.npz", "--check")
        assert np.load("out.npz")["probabilities"][0, answer] > 0.9


def test_sizes_and_seeds(refcomp):
    first, again, other = (refcomp("run", "gather.tvmscript", "--size", "n=5", "--seed", x, "--json") for x in "112")
    assert first["sizes"] == {"n": 5} and first["outputs"] == again["outputs"] != other["outputs"]


def test_a_trap_fails(refcomp):
    np.save("j.npy", np.int32([0, 8, 1]))
    assert refcomp("run", "gather.tvmscript", "-i", "J=j.npy", "--json", status=1)["error"] == "Trap"
    assert "read of X[8]" in refcomp("run", "gather.tvmscript", "-i", "J=j.npy", "--watch", "Y[0]", status=1)


def test_verify_saves_an_input_that_run_takes(refcomp):
    Path("other.tvmscript").write_text(Path(MATMUL).read_text().replace("T.grid(48, 64, 40)", "T.grid(48, 64, 39)"))
    witness = refcomp("verify", MATMUL, "other.tvmscript", "-o", "shows.npz", "--json", status=1)["witness"]
    for program, value in zip((MATMUL, "other.tvmscript"), witness["values"], strict=True):
        refcomp("run", program, "-t", "interp", "-i", "shows.npz", "-o", "c.npy")
        assert np.load("c.npy")[tuple(witness["index"])] == np.float32(value)


def test_verify_gives_its_status_and_exits_by_it(refcomp):
    for name, index in (("right", "J[i]"), ("wrong", "J[0]"), ("trapping", "n")):
        Path(f"{name}.tvmscript").write_text(
            GATHER.replace("J[i]", index).replace('("n",)', "(8,)").replace("[n]", "[8]")
        )
    assert refcomp("verify", "right.tvmscript", "right.tvmscript").startswith("equal: proved")
    assert refcomp("verify", "right.tvmscript", "wrong.tvmscript", "--json", status=1)["status"] == "different"
    assert refcomp("verify", "trapping.tvmscript", "trapping.tvmscript", "--json", status=3)["status"] == "undecided"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_each_stage_that_show_prints_verifies(refcomp, target):
    for stage in ("read", "scheduled", "lowered"):
        Path("stage.tvmscript").write_text(refcomp("show", MATMUL, "-s", stage, "-t", target))
        assert refcomp("verify", MATMUL, "stage.tvmscript").startswith("equal")
    refcomp("verify", MATMUL, "stage.tvmscript", "--exact", status=1)
    assert ("__global__" if target == "cuda" else "define") in refcomp("show", MODEL, "-s", "source", "-t", target)


def test_show_writes_a_page(refcomp):
    refcomp("show", "gather.tvmscript", "--html", "page.html", "--size", "n=5")
    assert '"sizes":{"n":5}' in Path("page.html").read_text("utf-8")


def test_doctor(refcomp):
    found = refcomp("doctor", "--json")
    assert found["targets"]["cpu"]["status"] == "ok" and found["packages"]["numpy"] == np.__version__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "absent.onnx"), "absent.onnx"),
        (("run", "cut.onnx"), "cut.onnx"),
        (("run", "."), "cannot read"),
        (("run", TRACE), "line 1"),
        (("run", MATMUL, "-t", "tpu"), "unknown target 'tpu'"),
        (("run", MATMUL, "-i", "small.npy"), "A must have shape (48, 40), but it has (3,)"),
        (("run", "gather.tvmscript", "-i", "J=small.npy"), "J must be int32, but it is float32"),
        (("run", MODEL, "-i", "small.npy"), "image"),
        (("run", MATMUL, "-i", "Z=small.npy"), "there is no input Z"),
        (("run", MATMUL, "-i", "cut.onnx"), "not an .npy or .npz"),
        (("run", MATMUL, "-o", "nowhere/c.npy"), "nowhere"),
        (("run", MATMUL, "--trace", ""), "the argument trace is empty"),
        (("build", MATMUL, "-o", ""), "the argument output is empty"),
        (("build", MATMUL, "-o", "small.npy"), "cannot use small.npy: File exists"),
        (("run", MATMUL, "-i", "absent.bin"), "cannot use absent.bin: No such file"),
        (("run", MATMUL, "--hit", "2"), "--hit needs --stop"),
        (("run", MATMUL, "--lowered"), "--lowered needs"),
        (("run", MATMUL, "--watch", "C[0, 0]", "-t", "cuda"), "add --lowered"),
        (("run", MATMUL, "--stop", "C", "--work-dir", "records"), "add --lowered"),
        (("run", MATMUL, "--bisect", "--threads", "2"), "--threads only"),
        (("run", MATMUL, "--bisect", "--check"), "no --check"),
        (("run", MATMUL, "--trace", TRACE, "--work-dir", "records"), "give one of them"),
        (("show", MATMUL, "-t", "tpu"), "unknown target 'tpu'"),
        (("show", "gather.tvmscript", "--size", "n=1"), "only with --html"),
        (("tune", MATMUL, "--work-dir", "records", "--plot", "plot.txt"), "ends in .svg"),
        (("run", MATMUL, "--size", "n=1"), "sizes are none"),
        (("run", MATMUL, "--threads", "0"), "threads must be"),
        (("run", MATMUL, "--trace", MATMUL), "line"),
        (("run", MATMUL, "--trace", os.devnull), "is empty"),
        (("run", MATMUL, "--function", "other"), "--function: matmul"),
        (("run", MODEL, "--watch", "x[0]"), "a func or a Schedule"),
        (("show", MODEL, "--trace", TRACE), "applies to a func"),
        (("verify", MATMUL, "gather.tvmscript"), "not alike"),
    ],
)
def test_bad_input_gets_a_short_message(refcomp, arguments, message):
    import onnx.parser

    np.save("small.npy", np.zeros(3, np.float32))
    Path("cut.onnx").write_bytes(onnx.parser.parse_model(Path(MODEL).read_text()).SerializeToString()[:150])
    printed = refcomp(*arguments, status=2)
    assert message in printed and len(printed.splitlines()) <= 4


def test_python_m_and_a_closed_pipe():
    command = [sys.executable, "-m", "refcomp", "show", MATMUL, "--html"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_raw_bytes_in_and_out(refcomp):
    a, b = np.arange(48 * 40, dtype="f4").reshape(48, 40) % 7, np.arange(40 * 64, dtype="f4").reshape(40, 64) % 5
    a.tofile("a.bin"), b.tofile("b.bin")
    refcomp("run", MATMUL, "-t", "interp", "-i", "B=b.bin", "-i", "a.bin", "-o", "c.bin")
    assert Path("c.bin").read_bytes() == (a @ b).tobytes()
    assert "must have 7,680 bytes, as A is float32 of shape (48, 40)" in refcomp("run", MATMUL, "-i", "b.bin", status=2)
    assert "must have 10,240 bytes" in refcomp("run", MATMUL, "-i", "B=a.bin", status=2)


def test_the_header_gives_a_tflite_models_scales_and_zero_points(refcomp):
    assert stripes_model.FILE.read_bytes() == stripes_model.model()
    refcomp("build", str(stripes_model.FILE), "--tensor", "edges", "-t", "cortex-m4", "-o", "out")
    defined = dict(re.findall(r"#define STRIPES_(\w+) (\S+)", Path("out/stripes.h").read_text()))
    assert defined["IN_IMAGE_ZERO_POINT"] == defined["OUT_EDGES_ZERO_POINT"] == "(-128)"
    scales = [np.float32(defined[f"{name}_SCALE"].removesuffix("f")) for name in ("IN_IMAGE", "OUT_EDGES")]
    assert scales == [np.float32(1 / 255), np.float32(4 / 255)]
