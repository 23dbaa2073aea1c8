"""OrtValue, IOBinding, run_async and profiles, as scripts for onnxruntime use them."""

import gc
import json
import queue
import subprocess
import sys
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import refcomp.onnx as ort
from refcomp import Error, TargetError
from refcomp.runtime.kernel import Kernel
from tests.compat.test_onnx_session import DENSE, W, X, model

CACHE = """step (float[n, 2] past, float[1, 2] new) => (float[m, 2] present, float[n, 2] flipped)
<int64[1] last = {-1}, int64[1] end = {-1000}, int64[1] rows = {0}> {
  present = Concat<axis = 0>(new, past)
  flipped = Slice(past, last, end, rows, last)
}"""
FOUND = "f (float[4] x) => (int64[1, n] at, float[4] y) { at = NonZero(x)\n y = Neg(x) }"
value = ort.OrtValue.ortvalue_from_numpy
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(ort.get_device() == "CPU", reason="needs a GPU"))]
devices = pytest.mark.parametrize("device", DEVICES)


@cache
def session(text, target="cpu"):
    return ort.InferenceSession(model(text), target=target)


def test_a_script_sees_what_it_sees_in_onnxruntime():
    def script(module):
        made, x, z = module.InferenceSession(model(DENSE).SerializeToString()), X.copy(), np.zeros((2, 2), "f4")
        given, binding = module.OrtValue.ortvalue_from_numpy(x), made.io_binding()
        yield given.shape(), given.data_type(), given.element_type(), given.device_name(), given.tensor_size_in_bytes()
        yield (
            given.data_ptr() == x.ctypes.data,
            given.is_tensor(),
            given.is_tensor_sequence(),
            given.__dlpack_device__(),
        )
        yield [y.numpy().tolist() for y in made.run_with_ort_values(["z", "y"], {"x": given})]
        binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
        binding.bind_output("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
        binding.bind_output("y")
        yield [y.has_value() for y in binding.get_outputs()]
        made.run_with_iobinding(binding)
        copies, (_, held) = binding.copy_outputs_to_cpu(), binding.get_outputs()
        given.update_inplace(3 * X)
        made.run_with_iobinding(binding)
        yield z.tolist(), held.numpy().tolist(), [y.tolist() for y in copies], made.end_profiling()
        yield np.asarray(module.OrtValue.from_dlpack(x.__dlpack__())).tolist()

    assert list(script(ort)) == list(script(pytest.importorskip("onnxruntime")))


def test_the_native_call_writes_bound_outputs_and_is_repeated_without_python(monkeypatch):
    binding, y = (made := session(DENSE)).io_binding(), np.zeros((2, 2), "f4")
    binding.bind_cpu_input("x", x := X.copy())
    binding.bind_ortvalue_output("y", value(y))
    monkeypatch.delattr(ort.OrtValue, "update_inplace")
    made.run_with_iobinding(binding)
    assert np.array_equal(y, X @ W)
    x *= 2
    with monkeypatch.context() as patch:
        patch.delattr(Kernel, "_call")
        made.run_with_iobinding(binding)
    assert np.array_equal(made.run(["y"], {"x": X})[0], X @ W) and np.array_equal(y, 2 * X @ W)


@devices
def test_past_and_present_share_one_buffer(device):
    binding, want = (made := session(CACHE, device)).io_binding(), np.zeros((2, 2), "f4")
    room = ort.OrtValue.ortvalue_from_shape_and_type([8, 2], np.float32, device)
    for length in range(2, 6):
        new = np.float32([[length, -length]])
        binding.bind_input("past", device, 0, np.float32, [length, 2], room.data_ptr())
        binding.bind_cpu_input("new", new)
        binding.bind_output("present", device, 0, np.float32, [length + 1, 2], room.data_ptr())
        binding.bind_output("flipped", device)
        made.run_with_iobinding(binding)
        assert np.array_equal(binding.copy_outputs_to_cpu()[1], want[::-1])
        want = np.concatenate([new, want])
        assert np.array_equal(room.numpy()[: length + 1], want)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("past", state := value(want.copy(), device))
    binding.bind_ortvalue_output("flipped", state)
    for step in (-1, 1, -1):
        made.run_with_iobinding(binding)
        assert np.array_equal(state.numpy(), want[::step])


@devices
def test_an_output_whose_shape_the_data_decides(device):
    binding, x = (made := session(FOUND, device)).io_binding(), value(np.float32([0, 5, 0, 7]), device)
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("at", device)
    for numbers, want in (([0, 5, 0, 7], [1, 3]), ([1, 0, 0, 0], [0])):
        x.update_inplace(np.float32(numbers))
        made.run_with_iobinding(binding)
        assert (binding.get_outputs()[0].device_name(), binding.copy_outputs_to_cpu()[0].tolist()) == (device, [want])
    binding.bind_ortvalue_output("at", value(at := np.full((1, 1), 9)))
    made.run_with_iobinding(binding)
    assert at.tolist() == [[0]] and type(made.run(["y"], {"x": x})[0]) is np.ndarray


@devices
def test_values_go_through_dlpack_and_are_copied(device):
    given = value(array := np.array([1.5, -2], ml_dtypes.bfloat16), device)
    shared, other = ort.OrtValue.from_dlpack(given), ort.OrtValue.ortvalue_from_shape_and_type([2], 16)
    assert (shared.data_ptr(), shared.data_type()) == (given.data_ptr(), "tensor(bfloat16)")
    ort.copy_tensors([shared], [other])
    assert other.numpy().tolist() == array.tolist()
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3FC0]), onnx.TensorProto.BFLOAT16)
    assert bits.numpy().tolist() == [1.5]


def run_bound(**outputs):
    (binding := session(DENSE).io_binding()).bind_cpu_input("x", X)
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, value(array))
    session(DENSE).run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (run_bound, "no output is bound"),
        (lambda: run_bound(w=W), "no output w; its outputs are y, z"),
        (lambda: run_bound(y=np.zeros(4, "f4")), r"y is float32 of shape \(2, 2\), but it is bound to .*\(4,\)"),
        (lambda: run_bound(y=np.zeros((2, 2))), "bound to float64"),
        (lambda: run_bound(y=np.frombuffer(bytes(16), "f4").reshape(2, 2)), "read-only"),
        (lambda: run_bound(y=(both := np.zeros((2, 2), "f4")), z=both), "share memory"),
        (lambda: session(DENSE).io_binding().bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "address of 24 bytes"),
        (lambda: session(DENSE).io_binding().bind_input("x", "cpu", 0, 22, [2, 3], 64), "packed int4"),
        (lambda: session(DENSE).io_binding().bind_output("y", buffer_ptr=64), "needs its element_type"),
        (lambda: session(DENSE).run_with_iobinding(session(FOUND).io_binding()), "from this session"),
        (lambda: session(DENSE).run_with_ort_values(None, {"x": X}), "x must be an OrtValue"),
        (lambda: value(X.copy()).update_inplace(X[0]), "cannot take"),
        (lambda: value(np.array(["text"])), "not supported"),
        (lambda: value(X, "dml"), "cpu and cuda"),
        (lambda: ort.OrtValue.ortvalue_from_shape_and_type([-1], np.float32), "from 0 up"),
        (lambda: ort.OrtValue.from_dlpack(X.T), "contiguous"),
        (lambda: ort.OrtValue.from_dlpack("junk"), "DLPack"),
    ],
)
def test_a_wrong_binding_is_refused(use, message):
    with pytest.raises(Error, match=message):
        use()


@pytest.mark.skipif(ort.get_device() == "GPU", reason="needs a machine with no GPU")
def test_no_value_is_on_a_missing_gpu():
    with pytest.raises(TargetError):
        value(X, "cuda")


def test_run_async_tells_its_callback_the_outputs_or_the_error():
    answers = queue.Queue()
    for feeds, options in (({"x": X}, None), ({"x": X.T}, None), ({"x": X}, ort.RunOptions(terminate=True))):
        session(DENSE).run_async(["y"], feeds, lambda *told: answers.put(told), feeds, options)
        outputs, data, error = answers.get(timeout=60)
        assert data is feeds and ("must have shape" in error, "terminate" in error) == (
            feeds["x"] is not X,
            bool(options),
        )
        assert [y.tolist() for y in outputs] == ([] if error else [(X @ W).tolist()])


@devices
def test_a_profile_has_each_call_with_its_kernels_inside(tmp_path, device):
    options = ort.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    made = ort.InferenceSession(model(FOUND), options, target=device)
    for _ in range(2):
        assert made.run(None, {"x": np.float32([0, 5, 0, 7])})[0].tolist() == [[1, 3]]
    events = json.loads(Path(made.end_profiling()).read_text())
    spans, nodes = ([event for event in events if event["cat"] == kind] for kind in ("Session", "Node"))
    assert [x["name"] for x in spans] == ["model_loading_array", "session_initialization", "model_run", "model_run"]
    assert all(any(x["ts"] <= node["ts"] <= x["ts"] + x["dur"] for x in spans[2:]) for node in nodes)
    assert [node["args"]["output_type_shape"] for node in nodes].count([{"float": [4]}]) == 2
    assert made.end_profiling() == "" and len(list(tmp_path.iterdir())) == 1
    ort.InferenceSession(model(FOUND), options, target=device)
    gc.collect()
    assert len(list(tmp_path.iterdir())) == 2


def test_the_module_stands_in_for_onnxruntime():
    pytest.importorskip("onnxruntime")
    script = """
import sys, refcomp.onnx
sys.modules["onnxruntime"] = refcomp.onnx
from onnxruntime import InferenceSession, __version__
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
from onnxruntime.transformers.float16 import convert_float_to_float16
try:
    InferenceSession("absent.onnx")
except NoSuchFile as error:
    print(__version__ >= "1.23", type(error).__module__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True refcomp.support.errors\n"
