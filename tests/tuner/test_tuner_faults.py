"""The tuner among faults: wrong, crashing and hanging kernels, kills, damaged records and lost Dask workers."""

import os
import random
import sqlite3
import subprocess
import sys
import time
import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import refcomp
from conformance.tuning import in_process
from refcomp import gate
from refcomp.driver.compiler import Compiler
from refcomp.driver.records import WINNERS, Records
from refcomp.tuner import trial
from tests import planted_backend
from tests.cuda_support import pretend_an_h100
from tests.support import func

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
ADD = func("A: f32[40, 30]; B: f32[40, 30]", "for i, j in T.grid(40, 30):\n    B[i, j] = A[i, j] + T.float32(1)")


@pytest.fixture(autouse=True)
def planted(tmp_path, monkeypatch):
    planted_backend.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def statuses(tuning):
    return {trial.decisions["kind"]: trial.status for trial in tuning.trials}


def winner(tuning):
    return dict(tuning.best.func.annotations)["kind"]


def test_a_crash_or_a_hang_costs_one_trial():
    tuning = refcomp.tune(ADD, "planted crash hang", timeout=3, workers=2)
    assert statuses(tuning) == {"honest": "ok", "crash": "crashed", "hang": "hung", "quicker": "ok"}
    assert winner(tuning) == "quicker" and "1 crashed" in str(tuning)


def test_no_faulty_kernel_wins(tmp_path):
    target = "planted wrong nothing once scribble misscheduled raise"
    with in_process(), pytest.warns(match="a finalist of main is wrong: the schedule or its lowering changed"):
        tuning = refcomp.tune(ADD, target, work_dir=tmp_path)
    assert statuses(tuning) == dict.fromkeys(target.split()[1:], "wrong") | {
        "honest": "ok",
        "raise": "failed",
        "quicker": "ok",
    }
    assert winner(tuning) == "quicker" and min(tuning.history()) == tuning.results[0].cost == 0.5
    kernel = refcomp.build(ADD, target, work_dir=tmp_path)
    assert "kind = quicker" in kernel.report and (kernel(np.ones((40, 30), np.float32)) == 2).all()


@pytest.mark.parametrize("value", ["T.float32(0)", "T.float32(0) / T.float32(0)", "T.uint8(91)", "T.uint8(211)"])
def test_no_result_passes_for_poison(value):
    fill = func(f"B: {'u8' if 'uint' in value else 'f32'}[4]", f"for i in range(4):\n    B[i] = {value}")
    with in_process():
        assert statuses(refcomp.tune(fill, "planted nothing"))["nothing"] == "wrong"


def test_one_wrong_element_is_found_outside_the_usual_sample(monkeypatch):
    monkeypatch.setattr(gate, "MATCH_BUDGET", 8)
    given = [np.ones((40, 30), np.float32), np.zeros((40, 30), np.float32)]
    kernel = refcomp.build(ADD, "planted only wrong")
    assert gate.match(kernel.program, given, [given[0], kernel(given[0])]), "the sample holds the fault by itself"
    with in_process():
        tuning = refcomp.tune(ADD, "planted wrong")
    assert "B[13, 10]" in next(trial.message for trial in tuning.trials if trial.status == "wrong")


def test_a_lucky_timing_loses_to_the_default():
    with in_process():
        tuning = refcomp.tune(ADD, "planted only honest lucky")
    assert [trial.cost for trial in tuning.trials] == [1.0, 0.1] and winner(tuning) == "honest"


@pytest.mark.parametrize(("times", "kind"), [([0.5] * 3, "quicker"), ([0.5, 0.5, 1], "honest"), ([0.995], "honest")])
def test_a_kernel_that_gets_few_turns_must_win_them_all(times, kind, monkeypatch):
    def sample(candidates, *limits, real=trial._sample):
        return [times, [1] * len(times)] if len(candidates) == 2 else real(candidates, *limits)

    monkeypatch.setattr(trial, "_sample", sample)
    with in_process():
        assert winner(refcomp.tune(ADD, "planted")) == kind


def test_a_winner_that_proves_wrong_is_withdrawn(tmp_path, monkeypatch):
    with in_process():
        refcomp.tune(ADD, "planted", work_dir=tmp_path)
        monkeypatch.setattr("planted_backend.Planted.__call__", lambda *args: None)
        with pytest.warns(match="is wrong"), pytest.raises(refcomp.CompilerBug):
            refcomp.tune(ADD, "planted", work_dir=tmp_path)
    assert refcomp.tuner.recorded(ADD, "planted", tmp_path) is None


def test_a_faulty_default_does_not_win_either():
    with in_process(), pytest.warns(match="the default schedule of main is wrong"):
        assert winner(refcomp.tune(ADD, "planted only wrong honest")) == "honest"
        with pytest.raises(refcomp.CompilerBug, match="no candidate of main passed"):
            refcomp.tune(ADD, "planted only wrong nothing")


TUNER = """
import sys, refcomp
from conformance.tuning import in_process
from refcomp.driver.records import Records

def add(self, *records, add=Records.add):
    add(self, *records)
    for record in records:
        print(record.result, flush=True)

Records.add = add
text, folder, seed = sys.argv[1:]
with in_process():
    refcomp.tune(refcomp.parse(text), "planted only many", 9999, folder, strategy="random", seed=int(seed))
"""


def test_two_tuners_that_are_killed_lose_no_finished_record(tmp_path):
    finished, rng = set(), random.Random(0)
    for turn in range(SCALE):
        command = [sys.executable, "-c", TUNER, str(ADD), tmp_path]
        tuners = [subprocess.Popen([*command, f"{turn}{n}"], stdout=subprocess.PIPE, text=True) for n in range(2)]
        try:
            finished |= {tuner.stdout.readline().strip() for tuner in tuners for _ in range(3)}
            for tuner in tuners:
                time.sleep(rng.uniform(0, 0.2))
                tuner.kill()
        finally:
            for tuner in tuners:
                tuner.kill()
                finished |= set(tuner.communicate()[0].split())
        assert [tuner.returncode for tuner in tuners] == [-9, -9]
    with in_process(), warnings.catch_warnings(action="error"):
        resumed = refcomp.tune(ADD, "planted only many", 0, tmp_path)
    assert len(finished) > 2 and finished <= {trial.result for trial in resumed.trials}


def test_tuning_resumes_where_it_was_interrupted(tmp_path, monkeypatch):
    def interrupt(self, *records, add=Records.add):
        add(self, *records)
        stored.extend(records)
        if len(stored) == 5 and records:
            raise KeyboardInterrupt

    stored = []
    monkeypatch.setattr(Records, "add", interrupt)
    with in_process():
        with pytest.raises(KeyboardInterrupt):
            refcomp.tune(ADD, "planted only many", 8, tmp_path, strategy="random")
        monkeypatch.setattr(Records, "add", lambda self, *records: stored.extend(records))
        resumed = refcomp.tune(ADD, "planted only many", 8, tmp_path, strategy="random")
    assert resumed.trials[:5] == stored[:5] and len({trial.result for trial in resumed.trials}) == 8
    assert [record.space == WINNERS for record in stored] == [False] * 8 + [True]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("body = x'ff00'", r"\(damaged\)"),
        ("body = replace(body, 'quicker', 'wrong')", r"\(damaged\)"),
        ("version = 2", r"\(version 2\)"),
        ({"result": "other"}, "stale record of main: its steps now give another program"),
        ({"trace": "sch.parallel('gone')"}, "stale record of main"),
    ],
)
def test_a_bad_record_is_skipped_and_spoils_no_other(tmp_path, change, words):
    other = func("A: f32[4]", "for i in range(4):\n    A[i] = A[i] + A[i]")
    with in_process():
        for program in (other, ADD):
            refcomp.tune(program, "planted", work_dir=tmp_path)
    records = Records(tmp_path)
    if isinstance(change, dict):
        records.add(replace(records.read(WINNERS)[-1], **change))
    else:
        with closing(sqlite3.connect(records.path)) as database, database:
            database.execute(f"UPDATE records SET {change} WHERE id = (SELECT max(id) FROM records)")
    with pytest.warns(match=words):
        kernels = [refcomp.build(program, "planted", work_dir=tmp_path) for program in (ADD, other)]
    assert [dict(kernel.program.annotations)["kind"] for kernel in kernels] == ["honest", "quicker"]
    with in_process(), warnings.catch_warnings(action="ignore"):
        assert winner(refcomp.tune(ADD, "planted", work_dir=tmp_path)) == "quicker"
        assert "quicker" in refcomp.build(ADD, "planted", work_dir=tmp_path).report


def test_records_are_for_their_own_hardware(tmp_path, monkeypatch):
    with in_process():
        refcomp.tune(ADD, "planted", work_dir=tmp_path)
    monkeypatch.setenv("PLANTED_HARDWARE", "another")
    with pytest.warns(match="no tuned kernel for another; it has some for a planted machine"):
        assert refcomp.tuner.recorded(ADD, "planted", tmp_path) is None
    with pytest.warns(match="mistyped holds no tuned kernel for another$"):
        refcomp.build(ADD, "planted", work_dir=tmp_path / "mistyped")


def test_records_for_a_gpu_are_for_the_options_of_their_target(monkeypatch):
    pretend_an_h100(monkeypatch)
    compilers = map(Compiler.create, ("cuda", "nvidia/nvidia-h100", "cuda -tf32", "cuda -no-wgmma"))
    plain, named, *others = (x.backend.hardware(x.target, None) for x in compilers)
    assert plain == named and len({plain, *others}) == 3


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "records.sqlite").write_text("my notes\n" * 100)
    with pytest.warns(match="no tuned kernel"), pytest.warns(match="not a database"):
        assert "tuned" not in refcomp.build(ADD, "planted", work_dir=tmp_path).report
    with pytest.raises(refcomp.Error, match="not a database; move it away"):
        refcomp.tune(ADD, "planted", work_dir=tmp_path)
    assert path.read_text() == "my notes\n" * 100


def test_a_scheduler_is_reached_by_its_address_with_no_client_of_the_users(tmp_path):
    from distributed import LocalCluster

    options = {"n_workers": 1, "processes": False, "host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with LocalCluster(**options, local_directory=tmp_path, silence_logs=50) as cluster:
        tuning = refcomp.tune(ADD, "planted", 2, workers=cluster.scheduler_address, strategy="random")
    assert tuning.results[0].winner.decisions == {"kind": "quicker"}


def test_a_dask_cluster_survives_the_loss_of_a_worker(tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    def lose_one(self, *records, add=Records.add):
        add(self, *records)
        stored.extend(records)
        if len(stored) == 4 and records:  # it dies with the next trial that it is given
            client.run(die_at_the_next_trial, workers=[lost])

    def die_at_the_next_trial():
        from refcomp.tuner.workers import Worker

        Worker.run = lambda *args: os._exit(1)

    stored = []
    monkeypatch.setattr(Records, "add", lose_one)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options, local_directory=tmp_path, silence_logs=50) as cluster, Client(cluster) as client:
        lost, kept = client.nthreads()
        with pytest.raises(
            refcomp.TargetError, match=r"no worker .* on 'H100': tcp://127.0.0.1:\d+: a planted machine"
        ):
            refcomp.tune(ADD, "planted", workers=client, hardware="H100")
        monkeypatch.setenv("PLANTED_HARDWARE", "the caller's own")
        tuning = refcomp.tune(
            ADD, "planted only many", 8, tmp_path, workers=cluster.scheduler_address, strategy="random"
        )
        assert kept in client.nthreads() and lost not in client.nthreads()
    assert [trial.status for trial in tuning.trials] == ["ok"] * 8
    assert {record.hardware for record in stored} == {"a planted machine"}


def test_an_undecided_replay_is_told(monkeypatch):
    monkeypatch.setattr(gate, "REPLAY", replace(gate.REPLAY, ceiling=8))
    with in_process(), pytest.warns(UserWarning, match="the replay of the winner of main is undecided"):
        assert winner(refcomp.tune(ADD, "planted")) == "quicker"
