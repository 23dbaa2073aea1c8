"""Devices, and arrays on them: NumPy's on the host and CuPy's on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, export, export_all
from refcomp.jit_cuda.runtime import traps
from refcomp.jit_cuda.target import cupy, why_absent
from refcomp.runtime import dlpack
from refcomp.spec.dtypes import DTypeLike, as_dtype
from refcomp.support.errors import Error, TargetError


@export("runtime.Device")
@dataclass(frozen=True)
class Device(Incomplete):
    """The host, or a GPU. Code for an Arm core is emulated on the host."""

    type: str
    index: int = 0

    @property
    def exist(self) -> bool:
        return self.type == "cpu" or (not why_absent() and self.index < cupy().cuda.runtime.getDeviceCount())

    @property
    def compute_version(self) -> str | None:
        """Such as "9.0". The host has none."""
        return None if self.type == "cpu" else f"{int(cupy().cuda.Device(self.index).compute_capability) / 10:.1f}"

    def sync(self) -> None:
        """Wait for the kernels that were started."""
        if self.type == "cuda":
            with cupy().cuda.Device(self.index):
                traps.synchronize()


@export("device device_from_target runtime.device")
def device(dev_type: str, index: int = 0) -> Device:
    """The device that runs code for a target."""
    kind, _, number = str(dev_type).partition(" ")[0].partition(":")
    if not kind.startswith(("cuda", "nvidia/", "cpu", "llvm", "cortex-m", "aarch64", "interp")) and kind != "c":
        raise TargetError(f"there is no {kind!r} device, only cpu and cuda; {SEE_GUIDE}")
    return Device("cuda" if kind.startswith(("cuda", "nvidia/")) else "cpu", int(number or index))


@export("nd.NDArray runtime.NDArray runtime.Tensor")
class NDArray(Incomplete):
    """Holds an `array`, which kernels use in place. CuPy's has the same interface as NumPy's."""

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: str(self.array.dtype))
    __dlpack__ = property(lambda self: self.array.__dlpack__)
    __dlpack_device__ = property(lambda self: self.array.__dlpack_device__)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.device = Device("cpu") if isinstance(array, np.ndarray) else Device("cuda", array.device.id)

    def __repr__(self) -> str:
        return f"<NDArray on {self.device.type}>\n{self.array!r}"

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return self.array.copy() if isinstance(self.array, np.ndarray) else traps.download(self.array)

    asnumpy = numpy

    def copyfrom(self, source: Values) -> NDArray:
        """Take the contents of an array of this shape."""
        if (given := to_host(source)).shape != self.shape:
            raise Error(f"cannot copy an array of shape {given.shape} into one of shape {self.shape}")
        self.array[...] = array(given.astype(self.array.dtype), self.device).array
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        """Copy into another array, or to a new one on a device."""
        return array(self, target) if isinstance(target, Device) else target.copyfrom(self)


Values = NDArray | ArrayLike


def to_host(value: Values) -> np.ndarray:
    """An NDArray, or anything that NumPy takes, as a NumPy array."""
    return value.numpy() if isinstance(value, NDArray) else np.asarray(value)


@export("nd.array runtime.tensor")
def array(arr: Values, device: Device | None = None) -> NDArray:
    """A copy of an array on a device, by default the host."""
    if not isinstance(device := device or Device("cpu"), Device):
        raise Error(f"a device is tvm.cpu() or tvm.cuda(), not {device!r:.40}")
    if device.type == "cpu":
        return NDArray(np.array(to_host(arr), order="C"))
    with cupy().cuda.Device(device.index):
        return NDArray(cupy().array(to_host(arr), order="C"))


@export("nd.empty runtime.empty")
def empty(shape: Sequence[int], dtype: DTypeLike = "float32", device: Device | None = None) -> NDArray:
    """A new array, of zeros."""
    return array(np.zeros(shape, as_dtype(dtype).numpy), device)


@export("nd.from_dlpack runtime.from_dlpack")
def from_dlpack(source: np.ndarray | NDArray) -> NDArray:
    """An array over the memory of any library's array that has DLPack."""
    on_gpu = source.__dlpack_device__()[0] in dlpack.CUDA_DEVICES
    return NDArray(cupy().from_dlpack(source) if on_gpu else dlpack.on_host(source))


@export("testing.assert_allclose")
def assert_allclose(
    actual: np.ndarray, desired: np.ndarray, rtol: float = 1e-7, atol: float = 1e-7, verbose: bool = True
) -> None:
    """NumPy's, but shapes must be equal."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired), "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol, atol, verbose=verbose)


export_all(". nd runtime", cpu=partial(device, "cpu"), cuda=partial(device, "cuda"), gpu=partial(device, "cuda"))
export("contrib.nvcc.have_tensorcore")(lambda compute_version: float(compute_version) >= 7)
