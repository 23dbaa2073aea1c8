"""What makes a start fast: worker processes, kernels that models share, and packed weights on disk."""

import gc
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.driver import packing
from refcomp.driver.compiler import Compiler
from refcomp.jit_cpu.codegen import native
from refcomp.runtime import kernel_cache, weight_cache
from refcomp.spec.tensor import constant
from refcomp.support import pages, workers


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("REFCOMP_WEIGHT_CACHE_MB", raising=False)


def layers(widths, seed=0, rows=20):
    """A graph of dense layers on small integers, an input, and the exact result."""
    draw = np.random.default_rng(seed).integers
    x = y = te.placeholder((rows, widths[0]), name="x")
    given = wanted = draw(-2, 3, (rows, widths[0])).astype("f")
    for width in widths[1:]:
        weight = draw(-2, 3, (wanted.shape[1], width)).astype("f")
        y, wanted = ops.maximum(y @ constant(weight), 0), np.maximum(wanted @ weight, 0)
    return Graph.of([x], y), given, wanted


def built(*args, **named):
    graph, given, wanted = layers(*args, **named)
    np.testing.assert_array_equal((kernel := refcomp.build(graph, threads=1))(given), wanted)
    return kernel


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: calls.append(args) or real(*args, **named))
    return calls


@pytest.fixture
def started(monkeypatch):
    """The workers that are started, of which a build may have one. None may be left."""
    processes, spawn = [], workers.spawn
    monkeypatch.setenv("REFCOMP_BUILD_JOBS", "2")
    monkeypatch.setattr(workers, "spawn", lambda *args, **env: processes.append(spawn(*args, **env)) or processes[-1])
    yield processes
    assert all(process.returncode is not None for process in processes)


def wait_for(marker):
    deadline = time.monotonic() + 60
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.01)


class Fatal:
    """A job that gives 7 here, and whose pickle ends the process that opens it."""

    def __init__(self, marker):
        self.marker = marker

    def __call__(self):
        return 7

    def __reduce__(self):
        self.marker.touch()
        return os._exit, (1,)


def in_a_worker(marker, job):
    """What `gather` gives for a job that a worker takes, since this process waits until one has."""
    with workers.allowed(int):
        workers.expect(100)
        return workers.gather("", [job, marker.touch, partial(wait_for, marker)], [3, 2, 1])[0]


def test_workers_give_the_code_of_a_serial_build(tmp_path, monkeypatch, started):
    serial = built([24, 40, 56, 8])
    assert not started, "a small build starts no process"
    gather, scheduled = workers.gather, counted(monkeypatch, Compiler, "lower_kernel")
    compiled, markers = counted(monkeypatch, native, "compile_object"), (tmp_path / str(n) for n in range(99))

    def all_elsewhere(task, jobs, costs):
        workers.expect(100)
        return gather(task, [*jobs, (marker := next(markers)).touch, partial(wait_for, marker)], [*costs, 1, 0])[:-2]

    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "other"))
    monkeypatch.setattr(workers, "gather", all_elsewhere)
    parallel = built([24, 40, 56, 8])
    assert len(started) == 1 and len(compiled) == 1, "only the entry was compiled here"
    assert all(func.name.endswith("_pack") for _, func, *_ in scheduled)
    assert (parallel.program, parallel.report) == (serial.program, serial.report)
    assert parallel.variant.executable.image == serial.variant.executable.image


def test_what_a_worker_fails_at_is_done_here(tmp_path, started):
    assert in_a_worker(tmp_path / "dead", Fatal(tmp_path / "dead")) == 7
    with pytest.raises(ZeroDivisionError):
        in_a_worker(tmp_path / "raises", partial(divmod, 1, 0))
    assert len(started) == 2


def test_a_default_timeout_does_not_reach_a_worker(tmp_path, started):
    socket.setdefaulttimeout(1e-4)
    try:
        assert in_a_worker(tmp_path / "taken", os.getpid) == started[0].pid
    finally:
        socket.setdefaulttimeout(None)


def test_ctrl_c_ends_a_busy_worker(started):
    with pytest.raises(KeyboardInterrupt), workers.allowed(partial(time.sleep, 600)):
        workers.expect(100)
        workers.gather("", [int, partial(signal.raise_signal, signal.SIGINT)], [2, 1])
    assert [process.returncode for process in started] == [-signal.SIGKILL]


def test_the_first_error_is_that_of_a_serial_build(started):
    def refuse(message):
        raise refcomp.Error(message)

    with pytest.raises(refcomp.Error, match="first"), workers.allowed(int):
        workers.gather("", [partial(refuse, "first"), partial(refuse, "second")], [2, 1])


@pytest.mark.parametrize("limit", ["cores", "memory", "embedded", "missing"])
def test_no_worker_starts_where_none_can(monkeypatch, started, limit):
    monkeypatch.delenv("REFCOMP_BUILD_JOBS")
    monkeypatch.setattr(workers, "usable_cores", lambda: 1 if limit == "cores" else 4)
    monkeypatch.setattr(workers, "memory_bytes", lambda: 1 << (29 if limit == "memory" else 34))
    monkeypatch.setattr(
        sys, "executable", {"embedded": "/bin/true", "missing": "/no/python"}.get(limit, sys.executable)
    )
    with workers.allowed(int):
        workers.expect(100)
        assert workers.gather("", [os.getpid] * 2, [1, 1]) == [os.getpid()] * 2
    assert not started


def test_a_worker_refuses_another_release():
    with pytest.raises(refcomp.Error, match="changed on disk"):
        Compiler.create("cpu")._prepare_worker(bytes(32))


def test_a_daemon_of_a_script_without_a_guard_has_workers(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import multiprocessing, os, pathlib, sys, time
from refcomp.support import workers
print("ran", flush=True)
def build(marker=pathlib.Path(sys.argv[1])):
    def wait():
        while not marker.exists():
            time.sleep(0.01)
    with workers.allowed(int):
        workers.expect(100)
        print(workers.gather("", [os.getppid, marker.touch, wait], [3, 2, 1])[0] == os.getpid(), flush=True)
(daemon := multiprocessing.get_context("fork").Process(target=build, daemon=True)).start()
daemon.join()
""")
    command, env = [sys.executable, script, tmp_path / "taken"], os.environ | {"REFCOMP_BUILD_JOBS": "2"}
    assert subprocess.check_output(command, env=env, text=True, timeout=120).split() == ["ran", "True"]


def test_another_model_reuses_the_kernels_that_it_shares(monkeypatch):
    built([24, 40, 56, 8])
    scheduled, compiled = counted(monkeypatch, Compiler, "rules"), counted(monkeypatch, native, "compile_object")
    built([40, 56, 8], seed=1)  # its kernels have other names there
    assert not scheduled and ["@refcomp_run" in text for text, _ in compiled] == [True]


WIDE = [1024, 512, 512]


@pytest.fixture
def packs(monkeypatch):
    """The calls that pack weights, in a process that has none yet, and keeps even a few MiB."""
    monkeypatch.setattr(pages, "WORTH_A_FILE", pages.HUGE_PAGE)
    monkeypatch.setattr(weight_cache, "_is_remote", lambda folder: False)
    gc.collect()
    return counted(monkeypatch, packing, "_compute")


def anew(*args, **named):
    """A build that finds nothing of an earlier one in memory."""
    gc.collect()
    return built(*args, **named)


def files():
    return sorted(weight_cache.directory().glob("*"))


def test_packed_weights_are_mapped_and_outlive_their_file(packs):
    anew(WIDE)
    (file,) = files()
    assert file.stat().st_mode & 0o777 == 0o400 and file.parent.stat().st_mode & 0o777 == 0o700
    kernel = anew(WIDE)
    assert len(packs) == 1
    file.unlink()
    _, given, wanted = layers(WIDE)
    np.testing.assert_array_equal(kernel(given), wanted)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(given), wanted)
    assert len(packs) == 1, "and a second variant shares them"


def test_other_weights_and_damaged_files_are_packed_again(packs):
    anew(WIDE)
    (file,) = files()
    whole = file.read_bytes()
    for count, damaged in enumerate([whole[:-64], whole[:5000] + b"\x7f" * 4 + whole[5004:], b""], 2):
        file.unlink()
        file.write_bytes(damaged)
        anew(WIDE)
        assert len(packs) == count and file.read_bytes() == whole
    anew(WIDE, seed=1)
    assert len(packs) == 5 and len(files()) == 2


def test_the_disk_that_weights_take_is_bounded(packs, monkeypatch):
    for megabytes, seed, count in ((0, 0, 0), (2, 0, 0), (7, 0, 1), (7, 1, 2), (7, 2, 2)):
        monkeypatch.setenv("REFCOMP_WEIGHT_CACHE_MB", str(megabytes))
        anew(WIDE, seed)
        assert len(files()) == count
    assert sum(entry.stat().st_size for entry in kernel_cache.directory().iterdir()) < 1 << 20


def test_no_weights_are_kept_on_a_network(tmp_path, monkeypatch):
    (mounts := tmp_path / "mounts").write_text("/dev/a / ext4 rw 0 0\nhost:/ /far\\040away nfs4 rw 0 0\n")
    monkeypatch.setattr(weight_cache, "_MOUNTS", mounts)
    for folder, kept in (("/far away/cache", False), ("/far/cache", True)):
        monkeypatch.setenv("REFCOMP_CACHE_DIR", folder)
        assert weight_cache._keeps(pages.WORTH_A_FILE) == kept


@pytest.mark.parametrize("name", ["REFCOMP_BUILD_JOBS", "REFCOMP_WEIGHT_CACHE_MB"])
def test_a_bad_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "many")
    with pytest.raises(refcomp.Error, match=name):
        anew(WIDE)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_concatenation_of_many_lengths(axis):
    shape = lambda length: (length, 9) if axis == 0 else (3, length)  # noqa: E731
    parts = [te.placeholder(shape(te.var(f"n{at}", bound=20)), name=f"x{at}") for at in range(14)]
    arrays = [np.random.default_rng(at).random(shape(2 + 5 * at % 19), "f") for at in range(14)]
    kernel = refcomp.build(Graph.of(parts, ops.concat(parts, axis)))
    np.testing.assert_array_equal(kernel(*arrays), np.concatenate(arrays, axis))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_built_model_holds_neither_llvm_nor_its_own_copy_of_packed_weights(packs):
    def resident(name):
        found = re.findall(rf"{name}.*\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
        return sum(map(int, found)) << 10

    kernel = anew(WIDE)
    assert resident("libllvmlite") < 8 << 20
    assert resident(re.escape(str(*files()))) >= 3 << 20, "a call has read the file"
    _, given, wanted = layers(WIDE)
    np.testing.assert_array_equal(kernel(given), wanted)
