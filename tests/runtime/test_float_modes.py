"""A thread that flushes subnormals or rounds upward changes no build, nothing in the cache, and no result."""

import ctypes
import platform
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import refcomp
import refcomp.onnx as ort
from refcomp import te
from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.modes import run_in_default_modes
from refcomp.jit_cpu.target import host
from refcomp.script import tir as T
from tests.stress_support import in_child
from tests.support import func

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="sets MXCSR")
LIBM = ctypes.CDLL(None)
FLUSH, UPWARD = 0x8040, 0x4000
TINY = np.float32(1e-40)
MODEL = """<ir_version: 10, opset_import: ["" : 21]>
net (float[2] x) => (float[2] y) <float[2] a = {2e-20, 1}, float[2] b = {5e-21, 0.7}> { c = Mul(a, b) y = Max(x, c) }"""


def environment():
    LIBM.fegetenv(words := (ctypes.c_uint32 * 8)())
    return words


@contextmanager
def mode(bits):
    saved, changed = environment(), environment()
    changed[7] |= bits
    LIBM.fesetenv(changed)
    try:
        yield
        assert environment()[7] & bits == bits
    finally:
        LIBM.fesetenv(saved)


@pytest.mark.parametrize("bits", [FLUSH, UPWARD])
@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_model_folds_its_constants_as_ever(target, bits, tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    (path := tmp_path / "net.onnxtxt").write_text(MODEL)
    with mode(bits):
        sessions = [ort.InferenceSession(path, target=target).kernel, refcomp.build(refcomp.load(path), target)]
    sessions.append(ort.InferenceSession(onnx.parser.parse_model(MODEL), target=target).kernel)
    wanted = np.float32([2e-20, 1]) * np.float32([5e-21, 0.7])
    assert wanted[0] > 0 and [kernel(np.zeros(2, "f4")).tolist() for kernel in sessions] == [wanted.tolist()] * 3


@pytest.mark.parametrize(("bits", "value"), [(FLUSH, 1e-40), (UPWARD, 0.7)])
def test_a_literal_is_rounded_as_ever(bits, value, tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    text = f"for i in range(1):\n    B[i] = A[i] + T.float32({value})"
    with mode(bits):
        a = te.placeholder((1,), name="A")
        programs = (
            func("A: f32[1]; B: f32[1]", text),
            te.create_prim_func([a, te.compute((1,), lambda i: a[i] + value)]),
        )
        kernels = list(map(refcomp.build, programs))
    assert [kernel(np.zeros(1, "f4"))[0] for kernel in kernels] == [np.float32(value)] * 2


@pytest.mark.parametrize("bits", [FLUSH, UPWARD])
def test_a_program_prints_and_reads_as_ever(bits):
    a = te.placeholder((1,), "float64", name="A")
    with mode(bits):
        program = te.create_prim_func([a, te.compute((1,), lambda i: (a[i] + 0.0) * 0.7 + 1e-310)])

        @T.prim_func
        def written(A: T.Buffer((1,), "float64")):
            A[0] = (A[0] + T.float64(0.0)) * T.float64(0.7) + T.float64(1e-310)

        texts = str(program), str(refcomp.parse(str(program))), str(written)
    assert all("+ T.float64(0.0)) * T.float64(0.7) + T.float64(1e-310)" in text for text in texts)


@pytest.mark.parametrize("bits", [FLUSH, UPWARD])
@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_call_computes_as_ever(target, bits):
    """The later calls take the shortcut."""
    program = func("A: f32[2]; B: f32[2]; C: f32[2]", "for i in range(2):\n    C[i] = A[i] + B[i]")
    kernel, a, b = refcomp.build(program, target), np.float32([TINY, 1]), np.float32([TINY, 1e-10])
    with mode(bits):
        results = [kernel(a, b) for _ in range(3)]
        stopped = refcomp.debug.stop(program, a, b, when="i == 1")
    assert [y.tobytes() for y in (*results, stopped.buffers["C"].data)] == [(a + b).tobytes()] * 4


@pytest.mark.parametrize(("bits", "value"), [(FLUSH, 1e-40), (UPWARD, 0.7)])
def test_an_argument_of_python_numbers_is_rounded_as_ever(bits, value):
    session = ort.InferenceSession(onnx.parser.parse_model(MODEL.replace("Max(x, c)", "Neg(x)")), target="interp")
    a = te.placeholder((), name="A")
    kernel = refcomp.build(te.create_prim_func([a, te.compute((), lambda: -a[()])]), "interp")
    with mode(bits):
        results = session.run(None, {"x": [value, value]})[0][:1], kernel(value)
    assert [y.tobytes() for y in results] == [np.float32(-value).tobytes()] * 2


def call_in_two_modes():
    """The pool's threads start under a caller that flushes. The work is long enough for them to get a share."""
    body = "for i in T.parallel(64):\n    for j in range(4096):\n        B[i, j] = A[i, j] + A[i, j]"
    kernel = refcomp.build(func("A: f32[64, 4096]; B: f32[64, 4096]", body), threads=4)
    x = np.full((64, 4096), TINY)
    for _ in range(10):
        with mode(FLUSH):
            flushed = kernel(x)
        assert (flushed == TINY + TINY).all() and (kernel(x) == TINY + TINY).all()


def test_a_result_does_not_depend_on_the_thread_that_ran_an_iteration():
    in_child(call_in_two_modes)


def test_the_modes_of_an_aarch64_thread_are_in_fpcr():
    target = replace(host(), triple="aarch64-unknown-linux-gnu", features=frozenset())
    source = "define i32 @f(ptr %x) {\n  %y = call i32 @run_in_default_modes(ptr %x, ptr %x)\n  ret i32 %y\n}"
    source = f'target triple = "{target.triple}"\n{source}{run_in_default_modes(target)}'
    assembly = native.compile_object(source, target, assembly=True).lower()
    assert b"mrs\t" in assembly and b"msr\tfpcr" in assembly
