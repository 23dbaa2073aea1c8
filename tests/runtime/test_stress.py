"""Threads, forks, shared and broken caches, awkward arrays and odd names. tests/stress.py has the long runs."""

import faulthandler
import gc
import os
import pickle
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp.runtime import kernel_cache
from tests import stress_support as stress
from tests.export_support import assert_same_bytes, export, link
from tests.stress_support import NAMES, as_func, as_graph, at_once, check_layer, in_child, layer, numbers, same

EXAMPLES = Path(__file__).parents[2] / "examples"
either_kind = pytest.mark.parametrize("kind", [as_func, as_graph])


def forked(work):
    """Starts `work` in a child of this process, and gives what waits for it to succeed."""
    if (child := os.fork()) == 0:
        try:
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
            signal.alarm(100)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return lambda: os.waitpid(child, 0)[1] == 0


def build_and_call(kind, width=16):
    check_layer(refcomp.build(layer(kind, width), threads=2), width, 20)


def first_uses(turn=0):
    """Every thread is the first to need some part of refcomp."""
    path, ones = EXAMPLES / "matmul.tvmscript", (np.ones((48, 40), "f"), np.ones((40, 64), "f"))

    def schedule():
        (sch := refcomp.Schedule(refcomp.load(path))).parallel("i")
        assert (refcomp.build(sch)(*ones) == 40).all()

    jobs = [
        lambda: build_and_call(as_func),
        lambda: build_and_call(as_graph),
        lambda: refcomp.onnx.InferenceSession(EXAMPLES / "stripes.onnxtxt", target="interp"),
        lambda: refcomp.verify(refcomp.load(path), refcomp.load(path)),
        lambda: refcomp.debug,
        lambda: refcomp.tvm,
        lambda: refcomp.tune,
        schedule,
    ]
    before = gc.get_threshold()
    at_once(lambda number: jobs[(number + turn) % len(jobs)]())
    assert gc.get_threshold() == before


def test_eight_threads_each_start_with_another_part():
    in_child(first_uses)


def test_eight_threads_build_and_call_at_once():
    stress.build_and_call_at_once("cpu", widths=1)


def test_eight_threads_share_a_session_with_varying_shapes():
    stress.share_a_session("cpu")


def test_reading_text_leaves_warnings_to_other_threads(monkeypatch):
    import ast

    def parse(*args, real=ast.parse):
        warnings.warn("from elsewhere", stacklevel=1)
        return real(*args)

    with pytest.warns(UserWarning, match="from elsewhere") as caught, monkeypatch.context() as patch:
        patch.setattr(ast, "parse", parse)
        refcomp.parse('@T.prim_func\ndef f(A: T.Buffer((1,), "int32")):\n    assert A[0] < 1, "\\d"')
    assert len(caught) == 1


@contextmanager
def held_build(monkeypatch):
    """Another thread's build stands still in a lowering pass until the block ends. Gives the event that frees it."""
    from refcomp.jit_cpu.backend import BACKEND  # other tests need a process that has imported little
    from refcomp.spec.backend import Pass

    inside, go_on, passes = threading.Event(), threading.Event(), type(BACKEND).passes

    def hold(func):
        if func.name == "held":
            inside.set()
            assert go_on.wait(120)
        return func

    monkeypatch.setattr(type(BACKEND), "passes", lambda *args: [Pass("hold", hold), *passes(*args)])
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(refcomp.build, layer(as_func, 9).but(name="held"))
        try:
            assert inside.wait(120)
            yield go_on
        finally:
            go_on.set()
        check_layer(build.result(), 9, 20)


def test_builds_checks_and_calls_finish_while_another_build_is_held(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    before = gc.get_threshold()
    with held_build(monkeypatch):
        for kind in (as_func, as_graph):
            check_layer(refcomp.build(refcomp.parse(str(layer(kind, 5)))), 5, 20)
        assert refcomp.verify(layer(as_func, 2), layer(as_func, 2))
        assert gc.get_threshold() > before
    assert gc.get_threshold() == before


def fork_during_a_build():
    """The child finds the build over. It is let go only once the fork has begun."""
    with pytest.MonkeyPatch.context() as patch, held_build(patch) as go_on:
        os.register_at_fork(before=go_on.set)
        assert forked(lambda: same(gc.get_threshold()[0] < 10_000, True))()


def test_a_fork_waits_for_the_builds_under_way(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    in_child(fork_during_a_build)


def fork_while_locks_are_held():
    import llvmlite.binding as llvm

    from refcomp.runtime.kernel import building
    from refcomp.spec.ir import Func

    def hold(lock, held):
        with lock:
            held.set()
            time.sleep(0.2)
            if build_too:
                ThreadPoolExecutor(1).submit(int).result()  # as a build for a GPU does

    build_and_call(as_func)
    for lock in (building(), llvm.ffi.lib._lock, getattr(Func.outputs, "lock", threading.Lock())):
        build_too, held = lock is not llvm.ffi.lib._lock, threading.Event()
        (thread := threading.Thread(target=hold, args=(lock, held))).start()
        held.wait()
        assert forked(lambda: build_and_call(as_func))()
        thread.join()


def test_a_fork_while_another_thread_holds_a_lock():
    in_child(fork_while_locks_are_held)


def use_a_cache(trouble):
    """Two processes fill a cache at once. It is "full" from the start, or made "corrupt" for two more."""

    def work():
        if trouble == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        for kind in (as_func, as_graph):
            build_and_call(kind)

    def twice():
        assert [wait() for wait in [forked(work), forked(work)]] == [True, True]

    twice()
    entries = sorted(kernel_cache.directory().iterdir())
    assert not [entry for entry in entries if entry.suffix]
    assert all(entry.stat().st_size <= 500 for entry in entries) if trouble == "full" else len(entries) > 3
    if trouble == "corrupt":
        for at, entry in enumerate(entries):
            data = entry.read_bytes()
            entry.unlink()
            damage = [b"", data[: len(data) // 2], data[:-9] + bytes(9 * [data[-1] ^ 1]), data + b"\0"]
            entry.mkdir() if at == 4 else entry.write_bytes(damage[at % 4])
        twice()


def test_two_processes_fill_a_cache_that_is_then_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    in_child(use_a_cache, "corrupt")


@either_kind
@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_awkward_arrays(target, kind):
    stress.awkward_arrays(target, np, kind)


@either_kind
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_odd_names_stay_text(target, kind):
    program = stress.oddly_named(kind)
    assert refcomp.parse(str(program)) == program
    kernel = refcomp.build(program, target)
    if target == "cpu":
        stress.check_oddly_named(kernel)
    assert kernel.source.isascii()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_odd_names_stay_text_in_exported_c(tmp_path, capsys):
    graph, arrays = stress.oddly_named(as_graph, ["run", *NAMES]), numbers(len(NAMES) + 1, 5, 4)
    (path := tmp_path / "in.tvmscript").write_text(str(graph), encoding="utf-8")
    assert export(path, tmp_path, capsys, "--size", "run=5")["function"] == "in_run"
    link(tmp_path, "cc", "-lm")
    assert_same_bytes(tmp_path, lambda files: ["./main", *files], graph, "cpu", [np.array([4, 0, 2]), *arrays])


def test_odd_names_stay_text_in_a_page():
    def tags(names):
        found, parser = [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes: found.append(tag)
        parser.feed(refcomp.debug.html(stress.oddly_named(as_func, names), "cpu").encode().decode())
        return found

    assert tags(NAMES[10::-1]) == tags(NAMES[21:30]) == tags(["a", "b"])


@either_kind
def test_a_kernel_can_be_pickled(kind):
    check_layer(kernel := refcomp.build(layer(kind, 16), threads=2), 16, 20)
    check_layer(copy := pickle.loads(pickle.dumps(kernel)), 16, 21)
    assert (copy.program, copy.report) == (kernel.program, kernel.report)


def test_a_pickled_session_holds_its_weights(tmp_path):
    import onnx

    w, nodes = numbers(3, 2), [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = stress.onnx_model(nodes, {"x": ["n", 3]}, {"y": None}, [onnx.numpy_helper.from_array(w, "w")])
    onnx.save(model, path := tmp_path / "m.onnx")
    stored = pickle.dumps(refcomp.onnx.InferenceSession(path, target="interp"))
    path.unlink()
    gc.collect()
    same(pickle.loads(stored).run(None, {"x": (x := numbers(4, 3, seed=1))})[0], x @ w)


def test_a_jit_goes_with_its_last_library():
    import weakref

    from refcomp.jit_cpu.codegen import native
    from refcomp.jit_cpu.target import host

    image = native.compile_object(f'target triple = "{host().triple}"\ndefine void @f() {{ ret void }}', host())
    libraries, jits = [], set()
    for _ in range(4 * native._LOADS_A_JIT):
        libraries.append(native.Library(image, ("f",), {}))
        jits.add(id(jit := native._jit(int(libraries[-1].symbols.name[7:]) // native._LOADS_A_JIT)))
        if len(jits) == 2:
            second = weakref.ref(jit)
    assert second() is not None and len(jits) >= 4
    libraries.clear()
    assert second() is None
