"""Arguments through DLPack. The capsules are packed here, byte by byte, as dlpack.h lays them out."""

import ctypes
import gc
import struct
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

import refcomp
from refcomp import te
from refcomp.jit_cuda.target import cupy
from refcomp.runtime import dlpack
from tests.cuda_support import needs_gpu

CODES = {"int16": 0, "uint64": 1, "float16": 2, "float32": 2, "bfloat16": 4, "bool": 6}
READ_ONLY, COPIED = 1, 2
NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Producer:
    """With `version=None` it is from before 1.0. Its pointer is 64 bytes short, and `byte_offset` makes that up."""

    def __init__(self, array, version=(1, 1), flags=0, device=1, kind=None, strides=True):
        self.array, self.version, self.device = array, version, device
        self.lengths = np.int64([*array.shape, *(step // array.itemsize for step in array.strides)])
        address = array.data.ptr if device == 2 else array.ctypes.data
        shape = self.lengths.ctypes.data
        kind = kind or (CODES[array.dtype.name], 8 * array.itemsize, 1)
        place = (address - 64, device, 0, array.ndim) if array.size else (0, device, 0, array.ndim)
        tensor = struct.pack(
            "QiiiBBHQQQ", *place, *kind, shape, (shape + 8 * array.ndim) * strides, 64 * bool(array.size)
        )
        packed = struct.pack("IIQQQ", *version, 0, 0, flags) + tensor if version else tensor + bytes(16)
        self.managed = ctypes.create_string_buffer(packed)

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, stream=None, **newer):
        if newer and not self.version:
            raise TypeError("unexpected keyword argument")
        return new_capsule(ctypes.addressof(self.managed), NAMES[bool(self.version)], None)


def flip(dtype="float32", target="cpu"):
    x = te.placeholder((n := te.var("n", bound=8), 2), dtype, "X")
    return refcomp.build(te.create_prim_func([x, te.compute((n, 2), lambda i, j: x[i, 1 - j], "Y")]), target)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("version", [None, (1, 0), (1, 9)])
def test_each_kind_of_number_is_read_and_written_in_place(dtype, version):
    x = np.array([[0, 1, 0], [2, 0, 3]]).astype(getattr(ml_dtypes, dtype, dtype)).T[::-1]
    y = np.zeros(x.shape, x.dtype)
    flip(dtype, "interp")(Producer(x, version), Producer(y, version, strides=False))
    np.testing.assert_array_equal(y, x[:, ::-1])


@pytest.mark.parametrize("device", [1, 3, 11])
def test_pinned_memory_is_the_hosts_and_an_input_may_be_read_only(device):
    assert flip()(Producer(np.float32([[1, 2]]), flags=READ_ONLY, device=device)).tolist() == [[2, 1]]


def test_an_empty_tensor_has_no_pointer_and_a_scalar_no_shape():
    assert flip()(Producer(np.zeros((0, 2), "float32"))).shape == (0, 2)
    assert dlpack.on_host(Producer(np.array(7, "int16"), strides=False)).tolist() == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flags": READ_ONLY}, "Y is an output, but its array is read-only"),
        ({"flags": COPIED}, "Y is an output, but its array is read-only"),
        ({"version": (2, 0)}, "it uses DLPack 2.0, and refcomp reads 1.x"),
        ({"kind": (2, 32, 4)}, "no dtype for DLPack's code 2 with 4 x 32 bits"),
        ({"kind": (10, 8, 1)}, "no dtype for DLPack's code 10 with 1 x 8 bits"),
        ({"kind": (0, 32, 1)}, "Y must be float32, but it is int32"),
        ({"device": 13}, "it is on a GPU"),
        ({"device": 8}, "it is on DLPack's device type 8"),
    ],
)
def test_what_cannot_be_an_output_is_refused(options, message):
    y = np.zeros((1, 2), "float32")
    with pytest.raises(refcomp.Error, match=message):
        flip()(np.float32([[1, 2]]), Producer(y, **options))
    assert not y.any()


def test_a_producers_memory_lives_as_long_as_the_view_and_no_longer():
    array = np.arange(3.0)
    alive, seen = weakref.ref(array), dlpack.on_host(array)[1:]
    del array
    gc.collect()
    assert alive() is not None and seen.tolist() == [1, 2]
    del seen
    assert alive() is None


@needs_gpu
def test_a_third_librarys_arrays_are_finished_with_when_the_call_returns():
    cp, kernel = cupy(), flip(target="cuda")
    x, y = cp.asarray(np.float32([[1, 2]])), cp.zeros((1, 2), "float32")
    for flags in (READ_ONLY, COPIED):
        with pytest.raises(refcomp.Error, match="it is an output, but its array is read-only"):
            kernel(x, Producer(y, flags=flags, device=2))
    kernel(x)
    busy = cp.ones(1 << 28, "float32")
    with cp.cuda.Stream(non_blocking=True) as stream:
        for _ in range(50):
            busy += 1
        kernel(Producer(x, flags=READ_ONLY, device=2), Producer(y, None, device=2))
        assert stream.done
    assert y.tolist() == [[2, 1]]


@needs_gpu
def test_a_session_runs_on_torchs_stream():
    """Only what is queued on that stream is recorded, and so runs again."""
    torch = pytest.importorskip("torch")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { y = Neg(x) }'
    session = refcomp.onnx.InferenceSession(onnx.parser.parse_model(text), target="cuda")
    x, graph, stream = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        session.run(None, {"x": x})
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        (y,) = session.run(None, {"x": x})
    x.fill_(3)
    graph.replay()
    torch.cuda.synchronize()
    assert y.tolist() == [-3] * 4
