"""The thread pool, whole plans and the spellings of CPU targets."""

import ctypes.util
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.target import CpuTarget, host
from refcomp.spec.backend import Plan, Slot, Step
from refcomp.spec.dtypes import I64
from refcomp.spec.expr import Buffer, Var
from refcomp.spec.ir import For, Func, LoopKind, Store
from refcomp.support import cores

n, i = Var("n", bound=5000), Var("i")


def adder(*names):
    a, b, c = (Buffer(name, (n,), I64) for name in names)
    return Func("add", (a, b, c), (For(i, n, (Store(c, (i,), a[i] + b[i]),), LoopKind.PARALLEL),), lowered=True)


def chain(threads, cache=lambda _, make: make()):
    """out = (x + constant) + x, through the arena."""
    x, out, constant, middle = Slot("argument", 0), Slot("argument", 1), Slot("constant", 0), Slot("arena", 256)
    steps = Step(adder("a", "b", "c"), (x, constant, middle)), Step(adder("p", "q", "r"), (middle, x, out))
    return BACKEND.compile(Plan(steps, 256 + 8 * 5000), [np.arange(5000)], host(), threads, cache)


def is_right(executable, size):
    x, out = np.full(size, size), np.full(size, -1)
    executable([x, out], {"n": size})
    return np.array_equal(out, np.arange(size) + 2 * size)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_iteration_runs_once_while_callers_overlap(threads):
    executable = chain(threads)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda size: is_right(executable, size), [0, 1, 2, 3, 31, 113, 4999, 5000] * 100))


V1 = "4:memory:/other\n3:cpu,cpuacct:/pod/job\n0::/"


@pytest.mark.parametrize(
    ("memberships", "files", "count"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/a:b", {"pod/a:b/cpu.max": "125000 50000"}, 3),
        ("0::/pod/job", {"pod/job/cpu.max": "800000 100000", "pod/cpu.max": "400000 100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (V1, {"cpu/pod/job/cpu.cfs_quota_us": "50000", "cpu/pod/job/cpu.cfs_period_us": "10000"}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (V1, {"cpu/other/cpu.cfs_quota_us": "100000", "cpu/other/cpu.cfs_period_us": "100000"}, 16),
        (None, {}, 16),
    ],
)
def test_the_default_threads_keep_within_a_cpu_quota(memberships, files, count, tmp_path, monkeypatch):
    for name, text in (files | ({"own": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    assert chain(None).threads == count


def test_equal_funcs_compile_once_and_a_stored_object_is_used():
    stored = {}
    first = chain(1, lambda key, make: stored.setdefault(key, make()))
    assert first.source.count("define internal void @kernel") == 1
    assert is_right(chain(1, lambda key, _: stored[key]), 77)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads /proc")
def test_workers_sleep_when_idle_and_return_after_a_fork():
    script = f"""
        import os, sys, time
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from test_cpu_threads import chain, is_right

        def threads():
            return set(os.listdir("/proc/self/task"))

        def asleep(thread):
            return open(f"/proc/self/task/{{thread}}/stat").read().rpartition(")")[2].split()[0] == "S"

        executable, before = chain(3), threads()
        assert is_right(executable, 999)
        workers = threads() - before
        assert len(workers) == 2
        while not all(map(asleep, workers)):
            time.sleep(0.01)
        assert is_right(executable, 998)
        if os.fork() == 0:
            os._exit(0 if is_right(executable, 997) and len(threads()) == 3 else 1)
        assert os.wait()[1] == 0 and is_right(executable, 996)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=120)


@pytest.mark.skipif("sse2" not in host().features, reason="names x86 models")
@pytest.mark.parametrize(
    ("spelling", "vector_bytes", "registers", "fma"),
    [
        ("llvm -mcpu=x86-64", 16, 16, False),
        ("llvm  -keys=cpu -mcpu=core-avx2 -num-cores=4", 32, 16, True),
        ("llvm -mcpu=x86-64 -mattr=+avx2", 32, 16, True),
        ("llvm -mcpu=x86-64 -mattr=+avx2 -mattr=+sse2", 32, 16, True),
        ("llvm -mcpu=x86-64 -mattr=+cx8", 16, 16, False),
        ("c -march=nehalem", 16, 16, False),
        ("llvm -march=x86-64 -mcpu=sandybridge", 32, 16, False),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake", 64, 32, True),
    ],
)
def test_a_named_cpu(spelling, vector_bytes, registers, fma):
    target = BACKEND.target(spelling)
    assert (target.vector_bytes, target.registers, target.has_fma) == (vector_bytes, registers, fma)


@pytest.mark.parametrize(
    "option",
    [
        *("-mcpu=pentium9", "-mcpu=", "-mattr=+warp", "-mattr=-fma", "-fast", "-march=rv64gc"),
        *("-march=haswell -mcpu=nehalem", "-mtriple=riscv64-linux", "-mtriple=x86_64-pc-windows-msvc"),
        *("-mtriple=x86_64-w64-mingw32", "-mtriple=x86_64-linux-gnux32", "-mtriple=x86_64-linux-gnu -mcpu=cortex-m4"),
    ],
)
def test_an_unknown_option_is_refused(option):
    with pytest.raises(refcomp.TargetError, match=re.escape(option.split("=")[-1]) or "unknown CPU"):
        BACKEND.target(f"llvm {option}")


def test_code_for_another_cpu_compiles_but_does_not_run():
    other = CpuTarget("cpu", frozenset({"neon"}), "aarch64-unknown-none")
    plan = Plan((Step(adder("a", "b", "c"), tuple(Slot("argument", at) for at in range(3))),))
    executable = BACKEND.compile(plan, (), other, 1, lambda _, make: make())
    with pytest.raises(refcomp.TargetError, match="not aarch64-unknown-none"):
        executable([np.zeros(1, np.int64)] * 3, {"n": 1})


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts new pages")
def test_code_loads_when_the_only_small_gaps_in_the_address_space_are_far_apart():
    """Code reaches its constants by 32-bit offsets, so the loader must keep the two together."""
    script = """
        import ctypes, mmap
        import numpy as np, refcomp
        from refcomp import te
        from refcomp.jit_cpu.codegen import native

        def load(*args, load=native.Library.__init__):
            reserve = lambda size: libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            start = reserve(32 << 30)
            while reserve(mmap.PAGESIZE) > start:
                pass
            for gap in range(1, 8):
                libc.munmap(start + (gap << 32), mmap.PAGESIZE)
            load(*args)

        libc, word = ctypes.CDLL(None), ctypes.c_void_p
        libc.mmap.restype, libc.mmap.argtypes, libc.munmap.argtypes = word, [word] * 6, [word] * 2
        native.Library.__init__ = load
        a = te.placeholder((4,), name="A")
        kernel = refcomp.build(te.create_prim_func([a, te.compute((4,), lambda i: a[i] * 1.5 + 0.25, "B")]))
        for _ in range(2):
            assert kernel(np.float32([0, 1, 2, 3])).tolist() == [0.25, 1.75, 3.25, 4.75]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=120)


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")
def test_loops_can_run_on_the_threads_of_openmp():
    """They start no thread besides the team's. A forked child, where libgomp would hang, starts its own."""
    script = """if True:
        import ctypes, ctypes.util, os
        from tests.jit_cpu.test_cpu_threads import chain, is_right
        openmp, executable = ctypes.CDLL(ctypes.util.find_library("gomp")), chain(3)
        openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 3, 0)
        threads = set(os.listdir("/proc/self/task"))
        executable.share_threads(openmp)
        assert all(is_right(executable, size) for size in [0, 1, 2, 3, 31, 4999] * 5)
        assert set(os.listdir("/proc/self/task")) == threads
        if not os.fork():
            os._exit(not is_right(executable, 5000))
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=Path(__file__).parents[2])


def test_threads_share_a_vector_by_weights_that_overflow_one_cache():
    target = "llvm -mcpu=haswell"
    columns = BACKEND.target(target).l2_bytes * 3 // 2 // 1024
    x = refcomp.te.placeholder((1, 256), name="x")
    graph = refcomp.Graph.of(x, x @ refcomp.ops.constant(np.ones((256, columns), np.float32)))
    assert "T.parallel" in str(refcomp.lower(graph, target))
