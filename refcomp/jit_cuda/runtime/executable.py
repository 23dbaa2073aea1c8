"""A plan as cubins, and its launches through CuPy, with the tensor maps that describe buffers to TMA."""

from __future__ import annotations

import ctypes
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from math import prod
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from refcomp.jit_cuda.codegen import nvrtc
from refcomp.jit_cuda.codegen.calls import TensorMap
from refcomp.jit_cuda.codegen.emitter import emit
from refcomp.jit_cuda.codegen.scalars import PRELUDE
from refcomp.jit_cuda.runtime import capture
from refcomp.jit_cuda.runtime.fast_call import TorchCall
from refcomp.jit_cuda.target import ARGUMENT_ALIGNMENT, Gpu, cupy, driver, gpu, present
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Cache, Executable, FastCall, Operand, Plan
from refcomp.support.cores import usable_cores
from refcomp.support.errors import Error, TargetError, Trap

_BYTES, _ALIGNMENT = 128, 64
_UNSIGNED = {1: 0, 2: 1, 4: 2}
"""The driver's numbers for the unsigned types. A copy needs to know only the size."""
_SWIZZLE_128, _FETCH_128 = 3, 2


def encode(described: TensorMap, pointer: int, sizes: Mapping[str, int]) -> np.ndarray:
    """A tensor map as a kernel's argument."""
    buffer, size = described.buffer, described.buffer.dtype.bytes
    *lead, rows, columns = shape_at(buffer, sizes)
    room = np.zeros(_BYTES + _ALIGNMENT, np.uint8)
    found = room[-room.ctypes.data % _ALIGNMENT :][:_BYTES]
    if not rows * columns * prod(lead):  # the driver describes no empty buffer, and tensorize lets no tile of one move
        return found.view([("bytes", np.uint8, _BYTES)])
    wide, narrow = ctypes.c_uint64 * 3, ctypes.c_uint32 * 3
    layout = wide(columns, rows, prod(lead)), wide(columns * size, rows * columns * size)
    box = narrow(*described.box[::-1], 1), narrow(1, 1, 1)
    address, start = ctypes.c_void_p(found.ctypes.data), ctypes.c_void_p(pointer)
    if driver().cuTensorMapEncodeTiled(
        address, _UNSIGNED[size], 3, start, *layout, *box, 0, _SWIZZLE_128, _FETCH_128, 0
    ):
        raise TargetError(f"the copy engine cannot describe {buffer.name}, of shape {(*lead, rows, columns)}")
    return found.view([("bytes", np.uint8, _BYTES)])


if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray
    from cupy.cuda import Event, Function, Graph, Stream

_MAX_DYNAMIC_SHARED, _SHARED_CARVEOUT = 8, 9  # the driver's numbers for these attributes of a kernel
_LARGE_TILES = 48 << 10
"""Past this, only two blocks get shared memory at once. The rest stays L1, which their copies go through."""
_KEPT = 16
"""How many sets of addresses and sizes keep their launches."""
_REPEATS = 8
"""How often a step runs when it is timed."""
_UPLOADED: dict[tuple[int, int], DeviceArray] = {}

Launch = Callable[[], None]


@dataclass
class _Loaded:
    """A plan on one device. Once it is `captured`, the replays of the caller's graphs record their traps in `replays`.

    `last_use` has an event for each stream that has run it.
    """

    functions: dict[tuple[str, str], Function]
    """By source and name."""
    constants: list[DeviceArray]
    replays: DeviceArray
    captured: bool = False
    last_use: dict[int, Event] = field(default_factory=dict)

    def used(self, cp: ModuleType, stream: Stream) -> None:
        if stream.ptr not in self.last_use:
            self.last_use[stream.ptr] = cp.cuda.Event(disable_timing=True)
        self.last_use[stream.ptr].record(stream)

    def retire(self, loading: Stream) -> None:
        """The pool will give the constants' memory to the next upload, which must wait for calls that are queued."""
        for event in self.last_use.values():
            loading.wait_event(event)


class CudaExecutable(Executable):
    """A compiled plan. A call queues its launches on CuPy's current stream, and waits only if a kernel may trap."""

    def __init__(self, plan: Plan, constants: Sequence[np.ndarray], target: Gpu, cache: Cache) -> None:
        self._plan, self._constants, self._cache = plan, constants, cache
        modules = {func: emit(func, target) for func in dict.fromkeys(step.func for step in plan.calls)}
        self._modules = [modules[step.func] for step in plan.calls]
        self._outputs = plan.written
        self._traps = any(module.asserts for module in self._modules)
        self._cubins = {target.arch: self._compile(target.arch)}
        self._loaded: dict[int, _Loaded] = {}
        self._calls: dict[Hashable, _Launches] = {}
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
        with ThreadPoolExecutor(usable_cores()) as pool:
            return dict(zip(sources, pool.map(cubin, sources), strict=True))

    def _on_device(self, cp: ModuleType) -> _Loaded:
        if (device := cp.cuda.runtime.getDevice()) not in self._loaded:
            # What is loaded outlives the call, so it must not come from the pool of a capture.
            with _loading_stream(device) as stream, cp.cuda.using_allocator(cp.get_default_memory_pool().malloc):
                loaded = self._load(cp)
                stream.synchronize()
            self._loaded[device] = loaded
            weakref.finalize(self, loaded.retire, stream).atexit = False
        return self._loaded[device]

    def _load(self, cp: ModuleType) -> _Loaded:
        card, functions = gpu(present()), {}
        if card.arch not in self._cubins:  # it was built where there was no card, or another
            self._cubins[card.arch] = self._compile(card.arch)
        for module in {module.source: module for module in self._modules if module.kernels}.values():
            loaded = cp.cuda.Module()
            loaded.load(self._cubins[card.arch][module.source])
            for kernel in module.kernels:
                function = functions[module.source, kernel.name] = loaded.get_function(kernel.name)
                cp.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
                if kernel.shared_bytes > _LARGE_TILES and not kernel.maps:
                    percent = min(200 * kernel.shared_bytes // card.shared_bytes, 100)
                    cp.cuda.driver.funcSetAttribute(function.ptr, _SHARED_CARVEOUT, percent)
        constants = [_constant(cp, constant) for constant in self._constants]
        return _Loaded(functions, constants, cp.zeros(len(self._modules), np.int32))

    def __call__(self, arguments: Sequence[DeviceArray], sizes: Mapping[str, int]) -> None:
        cp = cupy()
        try:
            self._run(cp, arguments, sizes)
        except _failures() as error:
            raise TargetError(f"the GPU could not run the kernel: {error}") from None

    def fast_call(self, operands: Sequence[Operand], sizes: Mapping[str, int]) -> FastCall | None:
        """There is one for torch's tensors, unless a kernel may trap: then the wait outweighs the rest of the call."""
        torch, cp = sys.modules.get("torch"), cupy()
        if self._traps or not torch or not all(hasattr(torch, x.dtype.name) for x in operands):
            return None
        device = cp.cuda.runtime.getDevice()

        def queue(stream: Stream, addresses: Sequence[int], arena: int) -> None:
            try:
                with stream, self._lock:
                    self._queue(cp, device, stream, addresses, arena, 0, sizes)
            except _failures() as error:
                raise TargetError(f"the GPU could not run the kernel: {error}") from None

        return cast(FastCall, TorchCall(operands, self._plan.arena_bytes, queue))

    def _queue(
        self,
        cp: ModuleType,
        device: int,
        stream: Stream,
        addresses: Sequence[int],
        arena: int,
        status: int,
        sizes: Mapping[str, int],
    ) -> None:
        """Queue the launches, from a least-recently-used cache: the dict keeps its keys in the order of their calls."""
        key = device, arena, status, *addresses, *sizes.items()
        launches = self._calls.pop(key, None) or _Launches(self._steps(cp, addresses, arena, status, sizes))
        self._calls[key] = launches
        if len(self._calls) > _KEPT:
            del self._calls[next(iter(self._calls))]
        launches.queue(cp)
        if self._constants:
            self._loaded[device].used(cp, stream)

    def _run(self, cp: ModuleType, arguments: Sequence[DeviceArray], sizes: Mapping[str, int]) -> None:
        device = cp.cuda.runtime.getDevice()
        if elsewhere := [array.device.id for array in arguments if array.device.id != device]:
            raise Error(f"an argument is on GPU {elsewhere[0]}, but the current one is GPU {device}")
        aligned = [array.copy() if array.data.ptr % ARGUMENT_ALIGNMENT else array for array in arguments]
        arena, addresses = cp.cuda.alloc(self._plan.arena_bytes), [array.data.ptr for array in aligned]
        captured = capture.is_capturing(stream := cp.cuda.get_current_stream())
        status = cp.zeros(len(self._modules), np.int32) if self._traps else None
        word = 0 if status is None else status.data.ptr
        with self._lock:
            loaded = self._on_device(cp)
            if captured:
                capture.hold(self)  # the graph will run this code, on these constants
                loaded.captured = True
                _Launches(self._steps(cp, addresses, arena.ptr, word, sizes)).queue(cp)
                for place in self._outputs if self._traps else ():
                    capture.poison_on_trap(aligned[place], status, loaded.replays)
            else:
                self._queue(cp, device, stream, addresses, arena.ptr, word, sizes)
        for place in self._outputs:
            if aligned[place] is not (array := arguments[place]):
                array.data.copy_from_device_async(aligned[place].data, array.nbytes)
        if status is not None and not captured:
            self._report(status, loaded)

    def _report(self, status: DeviceArray, loaded: _Loaded) -> None:
        """Wait for a call, and raise its trap. A replay of a captured call has nobody to tell, so this tells for it."""
        if loaded.captured and (earlier := self._first_trap(loaded.replays)):
            loaded.replays.fill(0)
            message = f"an earlier replay of a CUDA graph trapped, so its results were wrong: {earlier}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if trap := self._first_trap(status):
            raise trap

    def _first_trap(self, status: DeviceArray) -> Trap | None:
        for word, step, module in zip(status.get(), self._plan.calls, self._modules, strict=True):
            if word:
                return Trap.asserted(step.func.name, module.asserts[word - 1].message)
        return None

    def step_seconds(self, arguments: Sequence[DeviceArray], sizes: Mapping[str, int]) -> list[float]:
        """Run the plan, repeating each step in a CUDA graph of its own, and give the time that each took."""
        cp, times = cupy(), []
        arena, status = cp.cuda.alloc(self._plan.arena_bytes), cp.zeros(len(self._modules), np.int32)
        aligned = [array.copy() for array in arguments]
        for step in self._steps(cp, [array.data.ptr for array in aligned], arena.ptr, status.data.ptr, sizes):
            graph, start, end = _graph(cp, step * _REPEATS), cp.cuda.Event(), cp.cuda.Event()
            graph.launch()
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times.append(cp.cuda.get_elapsed_time(start, end) / 1000 / _REPEATS)
        return times

    def _steps(
        self, cp: ModuleType, addresses: Sequence[int], arena: int, status: int, sizes: Mapping[str, int]
    ) -> list[list[Launch]]:
        """The launches of each step, on the current device."""
        loaded = self._on_device(cp)
        homes = {"argument": addresses, "constant": [constant.data.ptr for constant in loaded.constants]}
        found: list[list[Launch]] = [[] for _ in self._modules]
        for place, (step, module) in enumerate(zip(self._plan.calls, self._modules, strict=True)):
            pointers = [arena + slot.at if slot.space == "arena" else homes[slot.space][slot.at] for slot in step.slots]
            for kernel in module.kernels:
                values = [*(pointers[at] for at in kernel.buffers), *(sizes[var.name] for var in kernel.sizes)]
                if min(grid := kernel.grid(sizes)) > 0:
                    maps = [encode(each, pointers[at], sizes) for at, each in kernel.maps]
                    passed = (*maps, *map(np.int64, [*values, status + 4 * place]))
                    function = loaded.functions[module.source, kernel.name]
                    found[place].append(partial(function, grid, kernel.threads, passed, kernel.shared_bytes))
        return found


class _Launches:
    """A plan's launches at fixed addresses and sizes. Queued a second time, they become one CUDA graph."""

    def __init__(self, steps: Iterable[Iterable[Launch]]) -> None:
        self._launches, self._seen = [launch for step in steps for launch in step], False
        self._graph: Graph | None = None

    def queue(self, cp: ModuleType) -> None:
        if self._seen and len(self._launches) > 2:
            self._graph = self._graph or _graph(cp, self._launches)
            self._graph.launch()
        else:
            for launch in self._launches:
                launch()
        self._seen = True


def _failures() -> tuple[type[Exception], ...]:
    return MemoryError, cupy().cuda.driver.CUDADriverError, cupy().cuda.runtime.CUDARuntimeError


def _graph(cp: ModuleType, launches: Iterable[Launch]) -> Graph:
    with cp.cuda.Stream(non_blocking=True) as recorder:
        recorder.begin_capture()
        try:
            for launch in launches:
                launch()
        finally:
            graph = recorder.end_capture()
    return graph


@cache
def _loading_stream(device: int) -> Stream:
    """The stream that uploads constants. The caller's may be captured, or busy for long."""
    return cupy().cuda.Stream(non_blocking=True)


def _constant(cp: ModuleType, array: np.ndarray) -> DeviceArray:
    """A constant on the current device. The variants of a model hold the same arrays, and so share one copy."""
    key = cp.cuda.runtime.getDevice(), id(array)
    if (found := _UPLOADED.get(key)) is None:
        found = _UPLOADED[key] = upload(array)
        weakref.finalize(array, _UPLOADED.pop, key, None)
    return found


def upload(array: np.ndarray) -> DeviceArray:
    """A contiguous copy on the GPU."""
    capture.refuse_under_capture("copy an argument from the host", "pass an array that is on the GPU")
    try:
        return cupy().asarray(np.asarray(array, order="C"))
    except MemoryError:
        raise TargetError(f"{array.dtype} of shape {array.shape} does not fit in the GPU's memory") from None
