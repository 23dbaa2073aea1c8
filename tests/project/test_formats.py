"""What an earlier release stored still opens. Never rewrite a sample: a new version of a format adds new ones."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp.driver import records
from refcomp.runtime import kernel_cache
from refcomp.tools import cli
from refcomp.tvm import autotvm
from refcomp.tvm import meta_schedule as ms
from tests.project.test_docs import ROOT, section

SAMPLES = ROOT / "tests/data/formats"
A, B = np.float32(np.arange(40).reshape(5, 8) % 7), np.float32(np.arange(128).reshape(8, 16) % 5)
COMMANDS = [json.loads(line) for line in (SAMPLES / "commands_1.jsonl").read_text().splitlines()]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as for a record that is skipped


@pytest.fixture(autouse=True)
def among_copies(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))


@pytest.mark.parametrize("name", ["func", "graph", "module:scheduled", "module:for_cuda", "module:for_cpu"])
def test_text(name):
    file, _, member = name.partition(":")
    program = refcomp.load(f"{file}_1.tvmscript")
    assert np.array_equal(refcomp.build(program[member] if member else program, "interp")(A, B), A @ B)


@pytest.mark.parametrize("name", ["graph_2", "lowered_2"])
def test_text_with_regions_and_aliases(name):
    table, x = np.int64([9, 9, 9]), np.int64([3, -1, 2])
    new, counts = refcomp.build(refcomp.load(f"{name}.tvmscript"), "interp")(table, x)
    assert new is table and table.tolist() == [3, 4, 6] and counts.tolist() == [0, 1, 2, 3, 4, 5]


def test_text_that_calls_attention():
    q, k, v = np.random.default_rng(0).standard_normal((3, 11, 2, 8)).astype(np.float16)
    mask = np.float32([[0]] * 4 + [[-np.inf]] + [[0]] * 6)

    def attend(q, k, v, scale, seen):
        weights = np.exp(np.float64(q) @ k.swapaxes(1, 2) * scale) * seen
        return weights / weights.sum(-1, keepdims=True) @ v

    plain, causal = refcomp.build(refcomp.load("attention_1.tvmscript"), "interp")(q, k, v, mask)
    by_head = attend(*(x.swapaxes(0, 1) for x in (q, k, v)), 0.5, np.tri(11)) * (mask == 0)
    np.testing.assert_allclose(plain, attend(q, k, v, 8**-0.5, 1), atol=4e-3)
    np.testing.assert_allclose(causal, by_head.swapaxes(0, 1), atol=4e-3)


def test_text_that_calls_winograd_conv():
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((1, 5, 6, 2), (3, 3, 2, 3)))
    results = refcomp.build(refcomp.load("winograd_1.tvmscript"), "interp")(x, w)
    for got, image in zip(results, (x, np.pad(x, [(0, 0), (1, 1), (0, 2), (0, 0)])), strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(np.float64(image), (3, 3), (1, 2))
        np.testing.assert_allclose(got, np.einsum("nhwcrs,rsco->nhwo", windows, w), atol=5e-5)


def test_tuning_records():
    with closing(sqlite3.connect("records_1/records.sqlite")) as database:
        counts = dict(database.execute("SELECT space, count(*) FROM records GROUP BY space"))
    assert len(counts) == 2 and counts == {space: len(records.Records("records_1").read(space)) for space in counts}
    kernel = refcomp.build(refcomp.load("func_1.tvmscript"), "cortex-m7", work_dir="records_1")
    assert "tuned" in kernel.report and np.array_equal(kernel(A, B), A @ B)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", " \r\n")])
def test_an_autotvm_log(encoding, end):
    Path("autotvm_1.log").write_bytes(Path("autotvm_1.log").read_text().replace("\n", end).encode(encoding))
    func, history = refcomp.load("func_1.tvmscript"), autotvm.apply_history_best("autotvm_1.log")
    assert len(ms.tir_integration.compile_tir(history, func, "cortex-m7").trace) > 0


def assert_has_all_of(old, new, place):
    """Each field is still there, and of the same kind."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place} has lost {key}"
            assert_has_all_of({} if key == "decisions" else value, new[key], f"{place}.{key}")
    elif isinstance(old, list):
        assert isinstance(new, list) and bool(new) == bool(old), place
        for value in old[:1]:
            assert_has_all_of(value, new[0], place)
    else:
        assert type(old) is type(new) or {type(old), type(new)} == {int, float}, place


@pytest.mark.parametrize("sample", COMMANDS, ids=lambda sample: sample["command"].split()[0])
def test_the_json_of_a_command(sample, capsys):
    cli.main([*sample["command"].split(), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["version"] == sample["printed"]["version"]
    assert_has_all_of(sample["printed"], printed, sample["command"])


def test_a_saved_kernel_says_which_release_it_is_for():
    with pytest.raises(refcomp.TargetError, match=r"another release: refcomp 0\.1\.0 \(source 0+\) saved it"):
        refcomp.load_compiled("kernel_1.refcomp")


def test_an_export_has_what_earlier_callers_use(capsys):
    used = re.findall(r"^(?:#define \w+ \d+ /\*.*|#define \w+|int .*)", Path("export_1/matmul.h").read_text(), re.M)
    (command,) = (sample["command"] for sample in COMMANDS if sample["command"].startswith("build"))
    assert cli.main(command.split()) == 0 and "kept" not in capsys.readouterr().out
    assert len(used) == 5 and [line for line in used if line not in Path("export_1/matmul.h").read_text()] == []


def test_every_format_has_a_sample_of_the_version_that_is_written_now(capsys):
    schedule = refcomp.Schedule(refcomp.load("func_1.tvmscript"))
    cli.main(["build", "func_1.tvmscript", "--size", "n=1", "-t", "cortex-m7", "-o", "out", "--json"])
    autotvm.record.pick_best("autotvm_1.log", "new.log")
    written = [
        schedule.func,
        refcomp.load("graph_2.tvmscript"),
        schedule.trace,
        schedule.trace.to_json(),
        capsys.readouterr().out,
    ]
    written += [f"version = {records.VERSION}", Path("new.log").read_text(), Path("out/func_1.h").read_text()]
    rows = re.findall(r"^\|[^|]+\| `([^`]+)`[^|]*\| `([^`]+)`", section("Stored formats"), re.M)
    for (mark, sample), now in zip(rows, written, strict=True):
        assert mark in str(now) and Path(sample).exists() and re.findall(r"\d+", mark) == re.findall(r"\d+", sample)
    assert {sample["command"].split()[0] for sample in COMMANDS} == set(cli.COMMANDS) - {"show"}
    assert f"`{kernel_cache.MAGIC.decode().strip()}`" in section("Stored formats")
