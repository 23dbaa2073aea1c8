"""The CUDA back end, behind the protocol in `spec.backend`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np

from refcomp.jit_cuda.runtime import traps
from refcomp.jit_cuda.runtime.capture import refuse_under_capture
from refcomp.jit_cuda.runtime.executable import CudaExecutable, upload
from refcomp.jit_cuda.runtime.streams import callers_stream, for_caller
from refcomp.jit_cuda.target import THIN_ROWS, Gpu, cupy, parse, present, why_absent
from refcomp.spec.backend import Backend, Cache, Chains, Executable, Options, Pass, Plan, Scheduled, Target
from refcomp.spec.dtypes import F16, HALVES
from refcomp.spec.ir import Func
from refcomp.support.locks import lazy_import

if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray


def _gpu(machine: Target) -> Gpu:
    assert isinstance(machine, Gpu)
    return machine


class CudaBackend(Backend):
    """NVIDIA GPUs. Building needs NVRTC; running needs CuPy and a card. A warm cache needs no scheduler."""

    gpu_threads = True

    def target(self, spelling: str) -> Target | None:
        return parse(spelling)

    def rewrites(self, target: Target) -> dict[str, dict[str, object]]:
        gpu = _gpu(target)
        attention: dict[str, object] = {"processors": gpu.processors}
        wanted = dict[str, dict[str, object]](batch_norm={}, caches={}, packed={}, halves={"rows": THIN_ROWS})
        wanted["projections"] = {}
        wanted["phases"] = {"deepest": 1024}  # beside tensor cores, patches in memory cost more than their products
        if "sm_90a" not in gpu.features:  # two blocks share a multiprocessor, and Turing multiplies no bfloat16
            dtypes = HALVES if "sm_80" in gpu.features else (F16,)
            attention = {"processors": 2 * gpu.processors, "warps": gpu.shared_bytes // 2, "dtypes": dtypes}
        return wanted | {"attention": attention}

    def chains(self, target: Target) -> Chains:
        # A block's threads share a row, as long as a vocabulary, in a tree of their own. Tensor cores take a chain.
        return Chains(sum=1 << 18, dot=1 << 16)

    def schedule(self, func: Func, target: Target, options: Options) -> Scheduled:
        with lazy_import():
            from refcomp.jit_cuda import rules
        return rules.schedule(func, _gpu(target), options)

    def passes(self, target: Target) -> Sequence[Pass]:
        with lazy_import():
            from refcomp.jit_cuda import lowering
        return lowering.passes(_gpu(target))

    def compile(
        self, plan: Plan, constants: Sequence[np.ndarray], target: Target, threads: int | None, cache: Cache
    ) -> Executable:
        return CudaExecutable(plan, constants, _gpu(target), cache)

    def unavailable(self, target: Target) -> str | None:
        return why_absent()

    def incompatible(self, target: Target) -> str | None:
        if (reason := why_absent()) or present() == _gpu(target).sm:
            return reason
        return f"its code is for sm_{_gpu(target).sm}, and the GPU here is sm_{present()}"

    def hardware(self, target: Target, threads: int | None) -> str:
        if why_absent():
            return "no GPU"
        card = cupy().cuda.runtime.getDeviceProperties(cupy().cuda.runtime.getDevice())
        options = " -tf32" * (gpu := _gpu(target)).tf32 + " -no-wgmma" * (gpu.sm == 90 and "sm_90a" not in gpu.features)
        return f"{card['name'].decode()}, {card['multiProcessorCount']} multiprocessors{options}"

    def calling(self, values: Iterable[object]) -> AbstractContextManager[None]:
        return callers_stream(values)

    def adopt(self, array: np.ndarray | DeviceArray) -> DeviceArray:
        if isinstance(array, np.ndarray):
            return upload(array)
        return array if array.flags.c_contiguous else array.copy(order="C")

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> DeviceArray:
        return cupy().empty(tuple(shape), dtype)

    def borrow(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        cp, size = cupy(), math.prod(shape) * dtype.itemsize
        memory = cp.cuda.UnownedMemory(address, size, None, cp.cuda.runtime.getDevice())
        return cp.ndarray(shape, dtype, cp.cuda.MemoryPointer(memory, 0))

    def to_numpy(self, array: DeviceArray) -> np.ndarray:
        refuse_under_capture(
            "copy a value to the host",
            "a call with check=True, or of a model whose shapes or branches depend on its data, cannot be captured",
        )
        traps.DEFERRED.set(False)  # the rest of this call waits for the copy anyway
        return traps.download(array)

    def synchronize(self) -> None:
        traps.synchronize()

    def result(self, array: DeviceArray, values: Iterable[object]) -> object:
        return for_caller(array, values)


BACKEND = CudaBackend()
