"""A plan as cubins, and its launches through CuPy."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from refcomp.jit_cuda import nvrtc
from refcomp.jit_cuda.emit import Kernel, Module, emit
from refcomp.jit_cuda.scalars import PRELUDE
from refcomp.jit_cuda.target import ARGUMENT_ALIGNMENT, Gpu, cupy, gpu, present
from refcomp.spec.backend import Cache, Plan, Step
from refcomp.spec.errors import TargetError, Trap

_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class CudaExecutable:
    """A compiled plan. A call queues its launches on CuPy's current stream, and waits only if a kernel may trap."""

    def __init__(self, plan: Plan, constants: Sequence[np.ndarray], target: Gpu, cache: Cache) -> None:
        self._plan, self._constants, self._cache = plan, constants, cache
        modules = {func: emit(func, target) for func in dict.fromkeys(step.func for step in plan.steps)}
        self._modules = [modules[step.func] for step in plan.steps]
        self._cubins = {target.arch: self._compile(target.arch)}
        self._loaded: dict[int, tuple[dict[tuple[str, str], Any], list[Any]]] = {}
        self._lock = threading.Lock()

    @property
    def source(self) -> str:
        """The CUDA C of every kernel."""
        return "\n".join([PRELUDE, *dict.fromkeys(module.source for module in self._modules)])

    def _compile(self, arch: str) -> dict[str, bytes]:
        def cubin(source: str) -> bytes:
            key = "\n".join([f"cubin 1 {nvrtc.version()} {arch}", *nvrtc.OPTIONS, PRELUDE, source])
            return self._cache(key, lambda: nvrtc.compile_source(PRELUDE + source, arch).cubin)

        sources = list(dict.fromkeys(module.source for module in self._modules if module.kernels))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return dict(zip(sources, pool.map(cubin, sources), strict=True))

    def _load(self, cp: Any) -> tuple[dict[tuple[str, str], Any], list[Any]]:
        """The kernels, by source and name, and the constants, on the current device."""
        device = cp.cuda.runtime.getDevice()
        with self._lock:
            if device not in self._loaded:
                arch, functions = gpu(present()).arch, {}
                if arch not in self._cubins:
                    self._cubins[arch] = self._compile(arch)
                for module in {module.source: module for module in self._modules if module.kernels}.values():
                    loaded = cp.cuda.Module()
                    loaded.load(self._cubins[arch][module.source])
                    for kernel in module.kernels:
                        function = functions[module.source, kernel.name] = loaded.get_function(kernel.name)
                        cp.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
                self._loaded[device] = functions, [upload(constant) for constant in self._constants]
                cp.cuda.get_current_stream().synchronize()  # other streams will read the constants
            return self._loaded[device]

    def __call__(self, arguments: Sequence[Any], sizes: Mapping[str, int]) -> None:
        cp = cupy()
        try:
            self._run(cp, arguments, sizes)
        except (MemoryError, cp.cuda.driver.CUDADriverError, cp.cuda.runtime.CUDARuntimeError) as error:
            raise TargetError(f"the GPU could not run the kernel: {error}") from None

    def _run(self, cp: Any, arguments: Sequence[Any], sizes: Mapping[str, int]) -> None:
        functions, constants = self._load(cp)
        aligned = [array.copy() if array.data.ptr % ARGUMENT_ALIGNMENT else array for array in arguments]
        arena = cp.cuda.alloc(self._plan.arena_bytes)
        status = cp.zeros(len(self._modules), np.int32) if any(module.asserts for module in self._modules) else None
        arrays = {"argument": aligned, "constant": constants}
        for place, (step, module) in enumerate(zip(self._plan.steps, self._modules, strict=True)):
            pointers = [
                arena.ptr + slot.at if slot.space == "arena" else arrays[slot.space][slot.at].data.ptr
                for slot in step.slots
            ]
            word = 0 if status is None else status.data.ptr + 4 * place
            for kernel in module.kernels:
                _launch(functions[module.source, kernel.name], kernel, pointers, sizes, word)
        for place, (array, used) in enumerate(zip(arguments, aligned, strict=True)):
            if used is not array and any(_writes(step, place) for step in self._plan.steps):
                cp.copyto(array.reshape(-1).view(np.uint8), used.reshape(-1).view(np.uint8))
        if status is not None:
            _raise_first(status.get(), self._modules)


def upload(array: np.ndarray) -> Any:
    """A contiguous copy on the GPU."""
    return cupy().asarray(np.asarray(array, order="C"))


def _launch(function: Any, kernel: Kernel, pointers: list[int], sizes: Mapping[str, int], status: int) -> None:
    grid = kernel.grid(sizes)
    if min(grid) > 0:
        values = [*(pointers[place] for place in kernel.buffers), *(sizes[var.name] for var in kernel.sizes), status]
        function(grid, kernel.threads, tuple(map(np.int64, values)), kernel.shared_bytes)


def _writes(step: Step, argument: int) -> bool:
    slots = zip(step.func.params, step.slots, strict=False)
    return any(slot.space == "argument" and slot.at == argument and param in step.func.outputs for param, slot in slots)


def _raise_first(status: np.ndarray, modules: Sequence[Module]) -> None:
    for word, module in zip(status, modules, strict=True):
        if word:
            raise Trap(module.asserts[word - 1].message)
