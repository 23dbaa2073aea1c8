"""A plan as cubins, and its calls."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from refcomp.jit_cuda.codegen import nvrtc
from refcomp.jit_cuda.codegen.emitter import emit
from refcomp.jit_cuda.codegen.scalars import PRELUDE
from refcomp.jit_cuda.runtime import capture, traps
from refcomp.jit_cuda.runtime.fast_call import AddressCall, TorchCall
from refcomp.jit_cuda.runtime.launches import Code, Launches, record
from refcomp.jit_cuda.target import ARGUMENT_ALIGNMENT, Gpu, call_driver, cupy, gpu, present
from refcomp.spec.backend import Cache, Executable, FastCall, LateTraps, Operand, Plan, Sizes
from refcomp.support.cores import usable_cores
from refcomp.support.errors import Error, TargetError, Trap

if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray
    from cupy.cuda import Event, Stream

_MAX_DYNAMIC_SHARED, _SHARED_CARVEOUT = 8, 9  # the driver's numbers for these attributes of a kernel
_LARGE_TILES = 48 << 10
"""Past this, only two blocks get shared memory at once. The rest stays L1, which their copies go through."""
_KEPT = 16
"""How many sets of sizes keep their launches."""
_REPEATS = 8
"""How often a step runs when it is timed."""
_UPLOADED: dict[tuple[int, int], DeviceArray] = {}
_THREAD = threading.local()


@dataclass
class _Loaded:
    """A plan on one device. `last_use` has an event for each stream that has run it."""

    code: Code
    constants: list[DeviceArray]
    launches: Callable[..., Launches]
    """By the count of arguments, and the sizes as pairs."""
    poster: traps.Poster | None = None
    last_use: dict[int, Event] = field(default_factory=dict)

    def used(self, stream: Stream) -> None:
        if stream.ptr not in self.last_use:
            self.last_use[stream.ptr] = cupy().cuda.Event(disable_timing=True)
        self.last_use[stream.ptr].record(stream)

    def retire(self, loading: Stream) -> None:
        """The pool will give the constants' memory to the next upload, which must wait for calls that are queued."""
        for event in self.last_use.values():
            loading.wait_event(event)


class CudaExecutable(Executable):
    """A compiled plan. A call queues its launches on CuPy's current stream.

    If a kernel may trap, the call waits for it only where the host has another reason to wait.
    """

    def __init__(self, plan: Plan, constants: Sequence[np.ndarray], target: Gpu, cache: Cache) -> None:
        self._plan, self._constants, self._cache = plan, constants, cache
        modules = {func: emit(func, target) for func in dict.fromkeys(step.func for step in plan.calls)}
        self._modules = [modules[step.func] for step in plan.calls]
        self._traps = any(module.asserts for module in self._modules)
        self._arena_bytes = plan.arena_bytes + (4 * len(self._modules) + 4) * self._traps
        self._cubins = {target.arch: self._compile(target.arch)}
        self._loaded: dict[int, _Loaded] = {}
        self._late: LateTraps | None = None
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
        addresses = [constant.data.ptr for constant in constants]
        code = Code(self._plan, self._modules, functions, addresses, "sm_90" in card.features)
        return _Loaded(code, constants, lru_cache(_KEPT)(lambda count, *sizes: Launches(code, count, dict(sizes))))

    def allow_late_traps(self, late: LateTraps) -> None:
        self._late = late

    @cached_property
    def _spoiled(self) -> Sequence[int]:
        return self._late.spoiled() if self._late else self._plan.written

    def _trap(self, step: int, number: int, explain: Callable[[str], str] = str) -> Trap:
        trap = Trap.asserted(self._plan.calls[step].func.name, self._modules[step].asserts[number].message)
        return Trap(explain(str(trap)), trap.kind)

    def __call__(self, arguments: Sequence[DeviceArray], sizes: Sizes) -> None:
        cp = cupy()
        try:
            self._run(cp, arguments, sizes)
        except (MemoryError, cp.cuda.driver.CUDADriverError, cp.cuda.runtime.CUDARuntimeError) as error:
            raise TargetError(f"the GPU could not run the kernel: {error}") from None

    def _run(self, cp: ModuleType, arguments: Sequence[DeviceArray], sizes: Sizes) -> None:
        device = cp.cuda.runtime.getDevice()
        if elsewhere := [array.device.id for array in arguments if array.device.id != device]:
            raise Error(f"an argument is on GPU {elsewhere[0]}, but the current one is GPU {device}")
        aligned = [array.copy() if array.data.ptr % ARGUMENT_ALIGNMENT else array for array in arguments]
        arena, addresses = cp.cuda.alloc(self._arena_bytes), [array.data.ptr for array in aligned]
        if captured := capture.is_capturing(stream := cp.cuda.get_current_stream()):
            capture.hold(self)  # the graph will run this code, on these constants
        waits = self._traps and not captured and not (self._late and traps.DEFERRED.get())
        with self._lock:
            launches = (loaded := self._on_device(cp)).launches(len(arguments), *sizes.items())
        lengths = None if waits else [array.nbytes for array in aligned]
        self._queue(loaded, launches, lengths, captured, stream, addresses, arena.ptr)
        for place in self._plan.written:
            if aligned[place] is not (array := arguments[place]):
                array.data.copy_from_device_async(aligned[place].data, array.nbytes)
        if waits:
            status = cp.ndarray(len(self._modules), np.int32, arena + loaded.code.status).get()
            for step in np.flatnonzero(status)[:1]:
                raise self._trap(step, status[step] - 1)

    def call_by_address(self, lengths: Sequence[int], sizes: Sizes) -> AddressCall | None:
        if "torch" not in sys.modules or (self._traps and not self._late):
            return None

        @cache  # at the first call, since nothing may be loaded here under a capture
        def ready() -> tuple[_Loaded, Launches]:
            with self._lock:
                return (loaded := self._on_device(cupy())), loaded.launches(len(lengths), *sizes.items())

        return AddressCall(self._arena_bytes, lambda *call: self._queue(*ready(), lengths, False, *call))

    def fast_call(self, operands: Sequence[Operand], sizes: Sizes | None) -> FastCall | None:
        """There is one for torch's tensors."""
        assert sizes is not None
        placed = sorted((x for x in operands if x.place >= 0), key=lambda x: x.place)
        call = self.call_by_address([int(np.prod(x.shape)) * x.dtype.itemsize for x in placed], sizes)
        if not call or not all(hasattr(sys.modules["torch"], x.dtype.name) for x in operands):
            return None
        return cast(FastCall, TorchCall(operands, call))

    def _queue(
        self,
        loaded: _Loaded,
        launches: Launches,
        lengths: Sequence[int] | None,
        captured: bool,
        stream: Stream,
        addresses: Sequence[int],
        arena: int,
    ) -> None:
        """Queue a call. With the `lengths` of its arguments in bytes, it posts its trap; without, the caller looks."""
        if not hasattr(_THREAD, "bound"):  # the driver needs a context, which a thread gets when it first sets a device
            _THREAD.bound = cupy().cuda.runtime.setDevice(cupy().cuda.runtime.getDevice())
        with self._lock:
            if self._traps:
                status, count = arena + loaded.code.status, ctypes.c_size_t(len(self._modules))
                call_driver("cuMemsetD32Async", ctypes.c_void_p(status), 0, count, ctypes.c_void_p(stream.ptr))
            launches.queue(stream.ptr, addresses, arena, replay=not captured)
            if self._traps and lengths is not None:
                poster = loaded.poster = loaded.poster or self._poster()
                poster(stream.ptr, status, [(addresses[at], lengths[at]) for at in self._spoiled], captured)
            if self._constants and not captured:
                loaded.used(stream)

    def _poster(self) -> traps.Poster:
        explain, counts = self._late.explain if self._late else str, [len(x.asserts) for x in self._modules]
        return traps.Poster([[self._trap(step, at, explain) for at in range(n)] for step, n in enumerate(counts)])

    def step_seconds(self, arguments: Sequence[DeviceArray], sizes: Sizes) -> list[float]:
        """Run the plan, repeating each step in a CUDA graph of its own, and give the time that each took."""
        cp, times = cupy(), []
        arena, aligned = cp.cuda.alloc(self._arena_bytes), [array.copy() for array in arguments]
        launches = Launches(self._on_device(cp).code, len(arguments), sizes)
        launches.aim([array.data.ptr for array in aligned], arena.ptr)
        for step in launches.steps:
            graph, start, end = record(step * _REPEATS), cp.cuda.Event(), cp.cuda.Event()
            graph.launch()
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times.append(cp.cuda.get_elapsed_time(start, end) / 1000 / _REPEATS)
        return times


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
