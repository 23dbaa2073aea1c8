"""onnxruntime's `OrtValue`: a NumPy array, a CuPy array, a sequence of them, or nothing."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import onnx
from numpy.typing import DTypeLike

from refcomp.frontend.onnx.protos import DTYPES, STORAGE
from refcomp.jit_cuda.runtime import traps
from refcomp.jit_cuda.target import cupy
from refcomp.runtime import dlpack
from refcomp.support.errors import Error, TargetError
from refcomp.support.pages import aligned_empty
from refcomp.support.signatures import check_arguments

Output = np.ndarray | list[np.ndarray] | None
"""A tensor, a sequence, or an optional that is empty."""

_NUMPY = {code: kind.numpy for code, kind in (DTYPES | STORAGE).items()}
_CODES = {dtype: code for code, dtype in _NUMPY.items()}
_NVIDIA = 0x10DE


@dataclass(frozen=True)
class OrtDevice:
    """The host, or the GPU."""

    on_gpu: bool

    @staticmethod
    @check_arguments
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if (name := ort_device_name.lower()) != "cpu":
            if (name, vendor_id) not in (("cuda", -1), ("cuda", _NVIDIA), ("gpu", -1), ("gpu", _NVIDIA)):
                raise TargetError(f"the devices are cpu and cuda, not {ort_device_name[:60]!r}")
            if device_id:
                raise TargetError("device_id must be 0; choose the card with CUDA_VISIBLE_DEVICES")
            cupy()  # which says why there is none
        return OrtDevice(name != "cpu")

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return int(self.on_gpu)

    def device_vendor_id(self) -> int:
        return _NVIDIA * self.on_gpu

    def holding(self, array: np.ndarray) -> np.ndarray:
        """An array on this device: itself, if it is there."""
        if isinstance(array, np.ndarray) != self.on_gpu:
            return array
        if self.on_gpu and _CODES[array.dtype] in STORAGE:
            raise TargetError(f"a tensor of {array.dtype} must stay on the cpu")
        return cupy().asarray(array) if self.on_gpu else traps.download(array)


HOST = OrtDevice(False)


def _dtype(element_type: DTypeLike | int | None) -> np.dtype:
    """The dtype for one of NumPy's types, or for ONNX's number of one."""
    try:
        found = _NUMPY.get(element_type) if isinstance(element_type, int | None) else np.dtype(element_type)  # type: ignore[arg-type]  # None is no key
    except (TypeError, ValueError):
        found = None
    if found is None or found not in _CODES:
        raise Error(f"the element type {element_type!r:.60} is not supported")
    return found


def _dtype_in_memory(element_type: DTypeLike | int | None) -> np.dtype:
    """The same for a caller's bytes, in which onnxruntime would find several narrow elements in each."""
    dtype = _dtype(element_type)
    if (format := STORAGE.get(_CODES[dtype])) and format.bits < 8:
        raise Error(f"packed {dtype} is not supported; pass a NumPy array of ml_dtypes.{dtype}")
    return dtype


def _shape(shape: Sequence[int] | None) -> tuple[int, ...]:
    found = shape.tolist() if isinstance(shape, np.ndarray) else shape
    if not isinstance(found, list | tuple) or not all(isinstance(n, Integral) and int(n) >= 0 for n in found):
        raise Error(f"a shape must be a list of whole numbers from 0 up, not {shape!r:.60}")
    return tuple(map(int, found))


class OrtValue:
    """A value that stays on its device between calls. One on the host shares its memory with the NumPy array."""

    def __init__(self, contents: Output) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A value over the array's memory, or a copy if it is for the GPU or the array is not contiguous."""
        if not isinstance(numpy_obj, np.ndarray | np.generic):
            raise Error(f"an OrtValue is made from a NumPy array, not {type(numpy_obj).__name__}")
        array = np.asarray(numpy_obj, _dtype(numpy_obj.dtype), order="C")
        return cls(OrtDevice.make(device_type, device_id, vendor_id).holding(array))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """A value over the array's memory, read as another type of the same size."""
        array, dtype = cls.ortvalue_from_numpy(data).tensor, _dtype_in_memory(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise Error(f"an array of {array.dtype} cannot be read as {dtype}, which has another size")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A new tensor. It starts as zeros, so that no call can show what its memory held before."""
        (array := aligned_empty(_shape(shape), _dtype(element_type))).reshape(-1).view(np.uint8).fill(0)
        return cls(OrtDevice.make(device_type, device_id, vendor_id).holding(array))

    @classmethod
    def from_dlpack(cls, data: object, /) -> OrtValue:
        """A value over the memory of another library's contiguous array, or of a capsule."""
        try:
            source = data if hasattr(data, "__dlpack_device__") else dlpack.Capsule(data)
            on_host = source.__dlpack_device__()[0] in dlpack.HOST_DEVICES
            array = dlpack.on_host(source) if on_host else cupy().from_dlpack(source)
        except (Error, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"cannot take {type(data).__name__} through DLPack: {error}") from None
        if not array.flags.c_contiguous:
            raise Error("an OrtValue can share the memory of a contiguous array only")
        return cls(array)

    @classmethod
    def at_address(
        cls, device: OrtDevice, element_type: DTypeLike | int | None, shape: Sequence[int] | None, address: int
    ) -> OrtValue:
        """A value over memory that the caller owns, and must keep alive."""
        dtype, extents = _dtype_in_memory(element_type), _shape(shape)
        if not (size := math.prod(extents) * dtype.itemsize):  # torch gives an empty tensor a null pointer
            return cls(device.holding(np.empty(extents, dtype)))
        if not isinstance(address, Integral) or not 0 < (start := int(address)) < 2**63 - size:
            raise Error(f"buffer_ptr must be the address of {size:,} bytes, not {address!r:.60}")
        if not device.on_gpu:
            return cls(np.ndarray(extents, dtype, memoryview((ctypes.c_char * size).from_address(start))))
        cuda = cupy().cuda
        return cls(cupy().ndarray(extents, dtype, cuda.MemoryPointer(cuda.UnownedMemory(start, size, None, 0), 0)))

    @property
    def tensor(self) -> np.ndarray:
        """The array, on its device."""
        if self.contents is None or isinstance(self.contents, list):
            raise Error(f"this OrtValue holds {'a sequence' if self.has_value() else 'nothing'}, not a tensor")
        return self.contents

    def on(self, device: OrtDevice) -> Output:
        """The contents, copied if they are on the other device."""
        return self.mapped(device.holding)

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> Output:
        if isinstance(self.contents, list):
            return list(map(change, self.contents))
        return None if self.contents is None else change(self.contents)

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return "cpu" if isinstance(self.tensor, np.ndarray) else "cuda"

    def data_ptr(self) -> int:
        return self.tensor.ctypes.data if self.device_name() == "cpu" else self.tensor.data.ptr  # type: ignore[attr-defined]  # CuPy's

    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    def element_type(self) -> int:
        return _CODES[self.tensor.dtype]

    def data_type(self) -> str:
        if isinstance(self.contents, list) and self.contents:
            return f"seq({OrtValue(self.contents[0]).data_type()})"
        return f"tensor({onnx.TensorProto.DataType.Name(self.element_type()).lower()})"

    def tensor_size_in_bytes(self) -> int:
        return self.tensor.nbytes

    def numpy(self) -> np.ndarray:
        """The array itself, or a copy of one on the GPU."""
        return HOST.holding(self.tensor)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Copy as many elements of the same dtype into the memory that this value has."""
        source, target = (data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)).tensor, self.tensor
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise Error(f"{target.dtype} of shape {target.shape} cannot take {source.dtype} of shape {source.shape}")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise Error("this OrtValue's array is read-only")
        target[...] = OrtDevice(self.device_name() == "cuda").holding(source).reshape(target.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: object) -> object:
        if isinstance(self.tensor, np.ndarray):
            return dlpack.exported(self.tensor, **options)
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()


def require_value(what: str, value: object) -> OrtValue:
    """An argument that must be an OrtValue."""
    if not isinstance(value, OrtValue):
        raise Error(f"{what} must be an OrtValue of refcomp.onnx, not {type(value).__name__}")
    return value


@check_arguments
def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copy each source into its destination."""
    if len(src) != len(dst):
        raise Error(f"there are {len(src)} sources and {len(dst)} destinations")
    for source, target in zip(src, dst, strict=True):
        require_value("a destination", target).update_inplace(source)
