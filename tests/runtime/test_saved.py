"""Kernels that are saved, and loaded with no compiler, no pickle and no cache."""

import json
import mmap
import pickle
import subprocess
import sys
import zlib
from contextlib import contextmanager
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import refcomp
import refcomp.onnx as ort
from refcomp import Error, Graph, InvalidProgram, TargetError, Trap, ops, te
from refcomp.driver.compiler import Compiler
from refcomp.jit_cpu import target as cpu
from refcomp.jit_cpu.codegen import native
from refcomp.jit_cuda import backend as cuda
from refcomp.jit_cuda.codegen import nvrtc
from refcomp.runtime import kernel_cache, variant
from refcomp.tools import cli
from tests.compat.test_onnx_binding import FOUND
from tests.compat.test_onnx_options import LOOP
from tests.compat.test_onnx_session import DENSE, HEADER, W, X, model
from tests.support import func

HAS_GPU = ort.get_device() == "GPU"
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))
WEIGHTS = np.float32(np.arange(64 * 48).reshape(64, 48) % 7)
GROWING = """f (int64 trips, float[1] x) => (float[n] y) {
  y = Loop(trips, "", x) <body = body (int64 i, bool go, float[a] old) => (bool go, float[b] new) {
    new = Concat<axis = 0>(old, x)
  }>
}"""


@contextmanager
def without_a_compiler():
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((native, "compile_object"), (nvrtc, "compile_source"), (kernel_cache, "load")):
            patch.setattr(owner, name, None)
        patch.setattr(Compiler, "create", None)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.refcomp"


def rows(count, width=3):
    return np.float32(np.arange(count * width).reshape(count, width) % 5)


def dense(bound=None):
    x = te.placeholder((te.var("n", bound=bound) if bound else te.var("n"), 64), name="x")
    return Graph.of(x, ops.softmax(x @ ops.constant(WEIGHTS) * 0, -1) * 48 + x @ ops.constant(WEIGHTS))


@cache
def doubling(target="cpu"):
    return refcomp.build(func("A: f32[4]; B: f32[4]", "for i in range(4):\n    B[i] = A[i] * 2"), target)


@pytest.mark.parametrize("target", ["cpu", "interp", "cortex-m7", ON_A_GPU])
def test_a_func(path, target):
    if target == "cortex-m7":
        pytest.importorskip("unicorn")
    doubling(target).save(path)
    loaded, out = refcomp.load_compiled(path), np.zeros(4, "f4")
    assert loaded(np.float32([1, 2, 3, 4]), B=out) is out and out.tolist() == [2, 4, 6, 8]
    assert (loaded.program, loaded.compiled) == (doubling(target).program, 0)


@pytest.mark.parametrize("target", ["cpu", ON_A_GPU])
def test_a_graph_with_bounded_sizes_runs_at_all_of_them_on_weights_in_the_file(path, target):
    (kernel := refcomp.build(dense(200), target, threads=1))(rows(3, 64))
    kernel.save(path)
    with without_a_compiler():
        for threads in (1, 2):
            loaded = refcomp.load_compiled(path, threads)
            for count in (0, 1, 3, 200, 200):
                np.testing.assert_allclose(loaded(rows(count, 64)), rows(count, 64) @ WEIGHTS + 1, rtol=1e-6)
        with pytest.raises(Error, match="outside its range of 0 to 200"):
            loaded(rows(201, 64))
        loaded.save(path)  # over the file that it has mapped
        assert np.array_equal(pickle.loads(pickle.dumps(loaded))(rows(2, 64)), loaded(rows(2, 64)))
    if target == "cpu":
        arrays = loaded.variant.executable.constants
        assert arrays and all(isinstance(array.base.base.obj, mmap.mmap) for array in arrays)


def test_a_range_that_is_planned_in_parts_runs_up_to_the_largest_that_was_saved(path, monkeypatch):
    monkeypatch.setattr(variant, "ROOMY_ARENA", 0)
    refcomp.build(dense()).save(path, {"n": range(2, 11)})
    with without_a_compiler():
        loaded = refcomp.load_compiled(path)
        np.testing.assert_allclose(loaded(rows(7, 64)), rows(7, 64) @ WEIGHTS + 1, rtol=1e-6)
        with pytest.raises(Error, match="sizes as large as"):
            loaded(rows(11, 64))


def test_a_model_has_the_sizes_that_it_met_or_was_given_and_says_so_at_others(path):
    kernel = ort.InferenceSession(model(DENSE)).kernel
    kernel(rows(40))
    kernel.save(path, {"batch": 1})
    with without_a_compiler():
        made = ort.InferenceSession(refcomp.load_compiled(path), providers=["CPUExecutionProvider"])
        assert (made.get_inputs()[0].shape, made.get_modelmeta().graph_name) == (["batch", 3], "dense")
        with pytest.raises(Error, match=r"(?s)no code was saved .*\(2, 3\).*x \(1, 3\).*batch from 33 to 128"):
            made.run(None, {"x": X})
        with pytest.raises(Error, match="x must be float32"):
            made.run(None, {"x": np.zeros((1, 3))})
        for count in (1, 33, 128):
            assert np.array_equal(made.run(["z"], {"x": rows(count)})[0], -rows(count) @ W)
    with pytest.raises(Error, match="already built"):
        ort.InferenceSession(made.kernel, strict=True)
    for sizes, message in (({"n": 1}, "no size n; the sizes are batch"), ({"batch": [-1]}, "whole numbers from 0")):
        with pytest.raises(Error, match=message):
            kernel.save(path, sizes)


@pytest.mark.parametrize("target", ["cpu", ON_A_GPU])
@pytest.mark.parametrize(
    ("text", "first", "then", "want"),
    [
        (LOOP, [np.array(2), X[0, :1]], [np.array(7), X[1, :1]], [-2]),
        (FOUND, [np.zeros(4, "f4")], [np.float32([0, 5, 0, 7])], [[1, 3]]),
        (GROWING, [np.array(5), X[0, :1]], [np.array(8), X[1, :1]], [2] * 9),
    ],
    ids=["loop", "count", "break"],
)
def test_control_flow(path, target, text, first, then, want):
    (kernel := ort.InferenceSession(model(text), target=target).kernel)(*first)
    if text is GROWING:  # a size that the model does not name gets a range once it has changed
        kernel(np.array(6), X[0, :1])
    kernel.save(path)
    with without_a_compiler():
        loaded = refcomp.load_compiled(path)
        assert loaded.run(loaded.bind(*then))[0].tolist() == want
        if text is GROWING:
            with pytest.raises(Error, match="no code was saved for the path"):
                loaded(np.array(40), X[0, :1])


def test_a_model_that_needs_values_is_called_before_it_is_saved(path):
    with pytest.raises(Error, match="call it first"):
        ort.InferenceSession(model(GROWING), target="interp").kernel.save(path)
    assert not list(path.parent.iterdir())


def test_traps_random_numbers_and_storage_formats_are_kept(path):
    text = """f (float8e4m3fn[2] x, int64[1] at) => (float[1] y, float[4] noise) {
      wide = Cast<to = 1>(x)
      y = Gather(wide, at)
      noise = RandomUniform<shape = [4], seed = 1.0>()
    }"""
    (proto := model(text)).opset_import[0].version = 21
    kernel, x = ort.InferenceSession(proto).kernel, np.array([1.5, -2], ml_dtypes.float8_e4m3fn)
    noise = kernel(x, np.array([0]))[1]
    kernel.save(path)
    y, again = (loaded := refcomp.load_compiled(path))(x, np.array([1]))
    assert y == -2 and np.array_equal(again, noise) and not np.array_equal(loaded(x, np.array([1]))[1], noise)
    with pytest.raises(Trap):
        loaded(x, np.array([2]))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_gpus_code_is_saved_with_no_card_and_loaded_only_on_its_own(path, monkeypatch):
    doubling("cuda").save(path)
    with pytest.raises(TargetError, match="for another processor"):
        refcomp.load_compiled(path)
    monkeypatch.setattr(cuda, "why_absent", lambda: None)
    monkeypatch.setattr(cuda, "present", lambda: 90)
    with pytest.raises(TargetError, match="its code is for sm_80, and the GPU here is sm_90"):
        refcomp.load_compiled(path)
    monkeypatch.setattr(cuda, "present", lambda: 80)
    with without_a_compiler():
        assert refcomp.load_compiled(path).source == doubling("cuda").source


def test_the_command_writes_a_file_that_a_bare_process_runs(path, monkeypatch):
    (source := path.with_name("m.onnxtxt")).write_text(HEADER + DENSE)
    assert cli.main(["build", str(source), "-o", str(path), "--size", "batch=1:40"]) == 0
    script = f"""
import sys, numpy as np, refcomp
sys.addaudithook(lambda event, args: event == "pickle.find_class" and sys.exit(event))
from refcomp.jit_cpu.codegen import native
native.compile_object = None
kernel = refcomp.load_compiled({str(path)!r})
print([float(kernel(np.ones((n, 3), "f4"))[0].sum()) for n in (1, 2, 40, 40)], "onnx" in sys.modules)
"""
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(path.with_name("cache")))
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[21.0, 42.0, 840.0, 840.0] False\n"
    assert not path.with_name("cache").exists()


def test_the_header_is_as_the_manual_says(path):
    doubling().save(path)
    mark, line, rest = (data := path.read_bytes()).split(b"\n", 2)
    header = json.loads(line)
    assert (mark, header["release"], header["target"]) == (b"refcomp kernel 1", refcomp.__version__, "cpu")
    assert len(rest) == header["blob_bytes"] + header["row_bytes"] + 4 and (len(data) - len(rest)) % 64 == 0
    assert zlib.crc32(data[:-4]) == int.from_bytes(data[-4:], "big")


def test_a_file_that_is_damaged_or_cut_short_says_so(path):
    doubling().save(path)
    data = path.read_bytes()
    for at in (*range(16, 200, 7), len(data) // 2, len(data) - 1):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        with pytest.raises(InvalidProgram, match="damaged"):
            refcomp.load_compiled(path)
        path.write_bytes(data[: at - 10])
        with pytest.raises(InvalidProgram, match="cut short"):
            refcomp.load_compiled(path)
    for contents in (b"", str(doubling().program).encode()):
        path.write_bytes(contents)
        with pytest.raises(InvalidProgram, match="not a saved kernel"):
            refcomp.load_compiled(path)


def test_a_file_for_another_release_or_processor_says_so(path, monkeypatch):
    doubling().save(path)
    lesser = cpu.CpuTarget("cpu", frozenset(), cpu.host().triple)
    for owner, name, value, message in (
        (refcomp, "__version__", "9.0", f"another release: refcomp {refcomp.__version__} .* this is refcomp 9.0"),
        (native, "VERSION", (99, 0, 0), "another release of LLVM"),
        (cpu, "host", lambda: lesser, "another processor: this CPU lacks"),
    ):
        with monkeypatch.context() as patch, pytest.raises(TargetError, match=message):
            patch.setattr(owner, name, value)
            refcomp.load_compiled(path)
    path.write_bytes(b"refcomp kernel 2\nwhatever follows\n")
    with pytest.raises(TargetError, match="its format, 2, is newer"):
        refcomp.load_compiled(path)


@pytest.mark.parametrize("name", ["model.refcomp", "model.onnx", "model.tflite"])
def test_no_reader_of_programs_opens_one(tmp_path, name):
    doubling().save(path := tmp_path / name)
    for read in (refcomp.load, ort.InferenceSession, lambda path: refcomp.parse(path.read_bytes())):
        with pytest.raises(InvalidProgram, match=r"holds machine code.*load_compiled"):
            read(path)


def test_a_save_that_fails_leaves_the_old_file(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr("refcomp.runtime.kernel_file.zlib.crc32", full)
    with pytest.raises(Error, match="No space left"):
        doubling().save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
