"""Turns what a caller passes into checked arrays and the values of size parameters."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from refcomp.runtime import dlpack
from refcomp.spec.addresses import extent_at
from refcomp.spec.affine import linear
from refcomp.spec.backend import Backend
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Var, const, variables
from refcomp.support.errors import Error
from refcomp.support.fenv import default_floats

Shape = Sequence[int]


def _library(array: Any) -> Any:
    """The module, such as NumPy or CuPy, that an array comes from."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def view(name: str, value: Any, dtype: DType, backend: Backend, output: bool = False) -> Any:
    """The argument `name` as a NumPy array or one of the back end's, over the same memory."""
    array = value if type(value) is np.ndarray else _as_array(name, value, dtype, backend, output)
    if array.dtype != dtype.numpy:
        raise Error(f"{name} must be {dtype}, but it is {array.dtype}")
    return array


def _as_array(name: str, value: Any, dtype: DType, backend: Backend, output: bool) -> Any:
    try:
        if type(value) in (bool, int, float):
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


def _foreign(value: Any, backend: Backend, output: bool) -> Any:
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


def folds(array: Any) -> bool:
    """Whether its strides may put two elements in one place, as a broadcast does."""
    span = array.itemsize
    for step, length in sorted((abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if step < span:
            return bool(array.size)
        span += step * (length - 1)
    return False


def adopt(backend: Backend, name: str, array: Any) -> Any:
    """The argument `name` as an array that executables take. A view may stand for more than memory holds."""
    try:
        return backend.adopt(array)
    except MemoryError:
        raise Error(f"cannot copy {name}: {array.dtype} of shape {array.shape} does not fit in memory") from None


def allocate(backend: Backend, name: str, shape: Sequence[int], dtype: DType) -> Any:
    """A new array for the buffer `name`."""
    try:
        return backend.empty(shape, dtype.numpy)
    except (MemoryError, ValueError, OverflowError):
        raise Error(f"cannot allocate {name}: {dtype} of shape {tuple(shape)} does not fit in memory") from None


def solve_sizes(
    buffers: Sequence[Buffer], shapes: Sequence[Shape], sizes: Sequence[Var], given: Mapping[str, Any] | None = None
) -> dict[str, int]:
    """The values of `sizes` at which `buffers` have these shapes. `given` holds those that the caller named."""
    values = dict(given or {})
    for name, value in values.items():
        if not isinstance(value, Integral) or abs(int(value)) >> 63:
            raise Error(f"the size {name} must be a 64-bit integer, not {value!r:.40}")
        values[name] = int(value)

    def mismatch(buffer: Buffer, shape: Sequence[int]) -> Error:
        wanted = ", ".join(map(str, buffer.shape)) + "," * (len(buffer.shape) == 1)
        known = sorted(var.name for var in variables(buffer.shape) if var.name in values)
        where = " with " * bool(known) + ", ".join(f"{name} = {values[name]}" for name in known)
        return Error(f"{buffer.name} must have shape ({wanted}){where}, but it has {tuple(shape)}")

    extents = []
    for buffer, shape in zip(buffers, shapes, strict=True):
        if len(shape) != len(buffer.shape):
            raise mismatch(buffer, shape)
        extents += [(extent, length, buffer, shape) for extent, length in zip(buffer.shape, shape, strict=True)]
    for _ in sizes:  # each round solves at least one, if any can be
        for extent, length, buffer, shape in extents:
            form = linear(extent, {var: (values[var.name],) * 2 for var in variables(extent) if var.name in values})
            match list(form.terms.items()):
                case [(Var(name), factor)]:
                    if (length - form.offset) % factor:
                        raise mismatch(buffer, shape)
                    values[name] = (length - form.offset) // factor
    for var in sizes:
        if var.name not in values:
            raise Error(f"the arguments' shapes do not decide the size {var.name}; pass {var.name}=...")
        if var.bound is not None and not var.least <= values[var.name] <= var.bound:
            raise Error(f"the size {var.name} is {values[var.name]}, outside its range of {var.least} to {var.bound}")
    for extent, length, buffer, shape in extents:
        if extent_at(extent, values) != length:
            raise mismatch(buffer, shape)
    return values
