"""Devices, and arrays on them: NumPy's on the host and CuPy's on a GPU."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from refcomp import Error, TargetError
from refcomp.compat.tvm.names import PAGE, Partial, fill, offer
from refcomp.jit_cuda.target import cupy, why_absent
from refcomp.runtime import dlpack
from refcomp.spec.dtypes import as_dtype


@offer("runtime.Device")
@dataclass(frozen=True)
class Device(Partial):
    """The host, or a GPU. Code for an Arm core is emulated on the host."""

    type: str
    index: int = 0
    exist = property(lambda self: self.type == "cpu" or (not why_absent() and self.index < self._count()))
    _count = staticmethod(lambda: cupy().cuda.runtime.getDeviceCount())
    compute_version = property(lambda self: f"{int(self._current().compute_capability) / 10:.1f}")

    def _current(self) -> Any:
        return nullcontext() if self.type == "cpu" else cupy().cuda.Device(self.index)

    def sync(self) -> None:
        """Wait for the kernels that were started."""
        if self.type == "cuda":
            self._current().synchronize()


@offer("device device_from_target runtime.device")
def device(dev_type: Any, index: int = 0) -> Device:
    """The device that runs code for a target."""
    kind, _, number = str(dev_type).partition(" ")[0].partition(":")
    if not kind.startswith(("cuda", "nvidia/", "cpu", "llvm", "cortex-m", "aarch64", "interp")) and kind != "c":
        raise TargetError(f"there is no {kind!r} device, only cpu and cuda; {PAGE}")
    return Device("cuda" if kind.startswith(("cuda", "nvidia/")) else "cpu", int(number or index))


@offer("nd.NDArray runtime.NDArray runtime.Tensor")
class NDArray(Partial):
    """Holds an `array`, which kernels use in place."""

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: str(self.array.dtype))
    __dlpack__ = property(lambda self: self.array.__dlpack__)
    __dlpack_device__ = property(lambda self: self.array.__dlpack_device__)

    def __init__(self, array: Any) -> None:
        self.array = array
        self.device = Device("cpu") if isinstance(array, np.ndarray) else Device("cuda", array.device.id)

    def __repr__(self) -> str:
        return f"<NDArray on {self.device.type}>\n{self.array!r}"

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return self.array.copy() if self.device.type == "cpu" else self.array.get()

    asnumpy = numpy

    def copyfrom(self, source: Any) -> NDArray:
        """Take the contents of an array of this shape."""
        if (given := to_host(source)).shape != self.shape:
            raise Error(f"cannot copy an array of shape {given.shape} into one of shape {self.shape}")
        self.array[...] = array(given.astype(self.array.dtype), self.device).array
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        """Copy into another array, or to a new one on a device."""
        return array(self, target) if isinstance(target, Device) else target.copyfrom(self)


def to_host(value: Any) -> np.ndarray:
    """An NDArray, or anything that NumPy takes, as a NumPy array."""
    return value.numpy() if isinstance(value, NDArray) else np.asarray(value)


@offer("nd.array runtime.tensor")
def array(arr: Any, device: Device | None = None) -> NDArray:
    """A copy of an array on a device, by default the host."""
    if not isinstance(device := device or Device("cpu"), Device):
        raise Error(f"a device is tvm.cpu() or tvm.cuda(), not {device!r:.40}")
    with device._current():
        return NDArray((np if device.type == "cpu" else cupy()).array(to_host(arr), order="C"))


@offer("nd.empty runtime.empty")
def empty(shape: Any, dtype: Any = "float32", device: Device | None = None) -> NDArray:
    """A new array, of zeros."""
    return array(np.zeros(shape, as_dtype(dtype).numpy), device)


@offer("nd.from_dlpack runtime.from_dlpack")
def from_dlpack(source: Any) -> NDArray:
    """An array over another library's memory."""
    on_card = source.__dlpack_device__()[0] in dlpack.CUDA_DEVICES
    return NDArray(cupy().from_dlpack(source) if on_card else dlpack.on_host(source))


@offer("testing.assert_allclose")
def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7, verbose: bool = True) -> None:
    """NumPy's, but shapes must be equal."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired), "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol, atol, verbose=verbose)


fill(". nd runtime", cpu=partial(device, "cpu"), cuda=partial(device, "cuda"), gpu=partial(device, "cuda"))
offer("contrib.nvcc.have_tensorcore")(lambda compute_version: float(compute_version) >= 7)
