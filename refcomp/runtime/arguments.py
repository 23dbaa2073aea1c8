"""Turns what a caller passes into checked arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from refcomp.runtime import dlpack
from refcomp.spec.backend import Array, Backend
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import const
from refcomp.support.errors import Error
from refcomp.support.fenv import default_floats


def _library(array: Array) -> ModuleType:
    """The module, such as NumPy or CuPy, that an array comes from."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def view(name: str, value: object, dtype: DType, output: bool, backend: Backend) -> Array:
    """The argument `name` as a NumPy array or one of the back end's, over the same memory."""
    array = value if type(value) is np.ndarray else _as_array(name, value, dtype, backend, output)
    if array.dtype != dtype.numpy:
        raise Error(f"{name} must be {dtype}, but it is {array.dtype}")
    return array


def _as_array(name: str, value: object, dtype: DType, backend: Backend, output: bool) -> Array:
    try:
        if isinstance(value, int | float) and type(value) in (bool, int, float):
            with default_floats():
                array = np.array(const(value, dtype).value, dtype.numpy)
        elif isinstance(value, np.generic):
            array = np.array(value)
        elif isinstance(value, np.ndarray):
            return np.asarray(value)
        else:
            return _foreign(value, backend, output)
    except (Error, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"cannot take the argument {name}: {error}") from None
    array.flags.writeable = False  # a result stored in a scalar would be lost
    return array


def _foreign(value: object, backend: Backend, output: bool) -> Array:
    if not hasattr(value, "__dlpack__") or not hasattr(value, "__dlpack_device__"):
        raise Error(f"expected a NumPy array or one with DLPack, got {type(value).__name__}")
    if (device := value.__dlpack_device__()[0]) in dlpack.HOST_DEVICES:
        return dlpack.on_host(value)
    if (module := _library(backend.empty((0,), np.dtype(np.uint8)))) is np:
        where = "a GPU" if device in dlpack.CUDA_DEVICES else f"DLPack's device type {int(device)}"
        raise Error(f"it is on {where}, and the target runs on the host")
    return value if isinstance(value, module.ndarray) else module.from_dlpack(dlpack.Output(value) if output else value)


def overlap(a: Any, b: Any) -> bool:
    """Whether two arrays from `view` or `adopt` have memory in common."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return np.shares_memory(a, b)
    if a.flags.c_contiguous and b.flags.c_contiguous:
        return max(a.data.ptr, b.data.ptr) < min(a.data.ptr + a.nbytes, b.data.ptr + b.nbytes)
    return _library(a).may_share_memory(a, b) and bool(_library(a).shares_memory(a, b))  # the second one waits


def _start(array: Array) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr


def same_memory(a: Array, b: object) -> bool:
    """Whether two arrays have all their elements in the same places."""
    if a is b or not isinstance(b, type(a)):
        return a is b
    return (a.dtype, a.shape, a.strides, _start(a)) == (b.dtype, b.shape, b.strides, _start(b))


def neighbours(arrays: Mapping[int, Array]) -> Iterator[tuple[int, int]]:
    """The keys of the pairs of arrays that may overlap: a sweep over their spans of addresses finds those."""
    spans = []
    for key, array in arrays.items():
        steps = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        low = _start(array) + sum(step for step in steps if step < 0)
        spans.append((low, low + sum(map(abs, steps)) + array.itemsize, key))
    live: list[tuple[int, int]] = []
    for low, high, key in sorted(spans):
        live = [(end, other) for end, other in live if end > low]
        yield from ((min(key, other), max(key, other)) for _, other in live)
        live.append((high, key))


def folds(array: Array) -> bool:
    """Whether its strides may put two elements in one place, as a broadcast does."""
    span = array.itemsize
    for step, length in sorted((abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if step < span:
            return bool(array.size)
        span += step * (length - 1)
    return False


def adopt(backend: Backend, name: str, array: Array) -> Array:
    """The argument `name` as an array that executables take. A view may stand for more than memory holds."""
    try:
        return backend.adopt(array)
    except MemoryError:
        raise Error(f"cannot copy {name}: {array.dtype} of shape {array.shape} does not fit in memory") from None


def allocate(backend: Backend, name: str, shape: Sequence[int], dtype: DType) -> Array:
    """A new array for the buffer `name`."""
    try:
        return backend.empty(shape, dtype.numpy)
    except (MemoryError, ValueError, OverflowError):
        raise Error(f"cannot allocate {name}: {dtype} of shape {tuple(shape)} does not fit in memory") from None
