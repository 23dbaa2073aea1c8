"""Another library's array, taken through DLPack 1.1 or an earlier version.

NumPy's own reader will not do: it knows no bfloat16, and lets nothing from before version 1.0 be written.
CuPy's ignores the flags.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from refcomp.spec.dtypes import BF16, BOOL, DType
from refcomp.support.errors import Error

HOST_DEVICES = (1, 3, 11)
"""Ordinary memory, and memory that CUDA or ROCm has pinned."""
CUDA_DEVICES = (2, 13)
"""A card's memory and managed memory, which only a stream can wait for."""
_VERSION = (1, 1)
_READ_ONLY, _COPIED = 1, 2
_CODES = {BOOL: 6, BF16: 4}
_DTYPES = {(_CODES.get(x, 2 if x.is_float else 0 if x.is_signed else 1), 8 * x.bytes, 1): x.numpy for x in DType}
"""By code, bits and lanes."""

_holds = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _opened(capsule: Any) -> tuple[_Tensor, bool]:
    """A capsule's tensor, and whether what is written there reaches the producer's array."""
    if _holds(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    if not _holds(capsule, b"dltensor_versioned"):
        raise Error("its __dlpack__ gave no unused DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.version[0] != _VERSION[0]:
        raise Error(f"it uses DLPack {managed.version[0]}.{managed.version[1]}, and refcomp reads {_VERSION[0]}.x")
    return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)


class _Borrowed:
    """Shows NumPy a capsule's memory. The capsule stays unconsumed, so it frees that memory after the last array."""

    def __init__(self, capsule: Any, interface: dict[str, Any]) -> None:
        self.capsule, self.__array_interface__ = capsule, interface


def on_host(value: Any) -> np.ndarray:
    """A NumPy array over the memory of an array on one of the `HOST_DEVICES`."""
    try:
        capsule = value.__dlpack__(max_version=_VERSION)
    except TypeError:  # a producer from before version 1.0
        capsule = value.__dlpack__()
    tensor, writable = _opened(capsule)
    if tensor.device[0] not in HOST_DEVICES:
        raise Error(f"its capsule is for DLPack's device type {tensor.device[0]}, which is not the host")
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise Error(f"refcomp has no dtype for DLPack's code {tensor.code} with {tensor.lanes} x {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:  # its pointer may be null
        return np.empty(shape, dtype)
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    data = tensor.data + tensor.byte_offset, not writable
    interface = {"version": 3, "shape": shape, "strides": strides, "typestr": f"=u{dtype.itemsize}", "data": data}
    return np.asarray(_Borrowed(capsule, interface)).view(dtype)


def exported(array: np.ndarray, **options: Any) -> object:
    """A capsule for a NumPy array. NumPy exports no bfloat16, so that goes as uint16 and is then relabelled."""
    if array.dtype != BF16.numpy:
        return array.__dlpack__(**options)
    _opened(capsule := array.view(np.uint16).__dlpack__(**options))[0].code = _CODES[BF16]
    return capsule


class Capsule:
    """Gives a bare capsule the two methods of a producer."""

    def __init__(self, capsule: object) -> None:
        self._capsule, self._device = capsule, tuple(_opened(capsule)[0].device)

    def __dlpack__(self, **options: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, ...]:
        return self._device


class Output:
    """Stands between a producer and another reader, and passes on only memory that may be written."""

    def __init__(self, value: Any) -> None:
        self._export, self.__dlpack_device__ = value.__dlpack__, value.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._export(**options)
        if not _opened(capsule)[1]:
            raise Error("it is an output, but its array is read-only")
        return capsule
