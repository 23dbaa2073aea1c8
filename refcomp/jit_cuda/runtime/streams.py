"""Orders a call with the libraries that its arguments come from, and gives it their stream and their memory.

A call on torch tensors behaves as one of torch's own operators. It is queued on torch's current stream, and its results
and working memory come from torch's allocator, which knows that stream and gives each capture a private pool.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from refcomp.jit_cuda.runtime import capture, traps
from refcomp.jit_cuda.target import cupy
from refcomp.support.errors import Error

if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray
    from cupy.cuda import MemoryPointer


def _arrays(values: Iterable[object]) -> list[object]:
    return [array for value in values for array in (value if isinstance(value, list | tuple) else (value,))]


def _has_tensors(arrays: Iterable[object]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(isinstance(array, torch.Tensor) and array.is_cuda for array in arrays)


@contextmanager
def callers_stream(values: Iterable[object]) -> Iterator[None]:
    """Makes torch's current stream CuPy's too, if an argument is torch's.

    DLPack does not tell the stream of any other library, which may read or free its array as soon as the call returns,
    so then the call waits for its kernels.
    """
    cp, torch, arrays = cupy(), sys.modules.get("torch"), _arrays(values)
    cupys = torchs = cp.cuda.get_current_stream()
    if torch and torch.cuda.is_initialized():
        torchs = cp.cuda.Stream.from_external(torch.cuda.current_stream())
    on_torch = _has_tensors(arrays)
    stream, other = (torchs, cupys) if on_torch else (cupys, torchs)
    if other != stream and capture.is_capturing(other):
        own, capturer = ("torch", "CuPy") if on_torch else ("CuPy", "torch")
        raise Error(
            f"{capturer} is capturing a CUDA graph, but a call with these arguments runs on {own}'s stream and would "
            f"be left out of it; pass {capturer}'s arrays on the GPU"
        )
    known = (np.ndarray, cp.ndarray, *([torch.Tensor] if torch else []))
    foreign = any(hasattr(array, "__dlpack__") and not isinstance(array, known) for array in arrays)
    with ExitStack() as stack:
        on_host = not arrays or any(isinstance(x, np.ndarray) or getattr(x, "is_cpu", False) for x in arrays)
        stack.callback(traps.DEFERRED.reset, traps.DEFERRED.set(not on_host and not foreign))
        if on_torch:
            stack.enter_context(stream)
            stack.enter_context(cp.cuda.using_allocator(_from_torch))
        if foreign:
            capture.refuse_under_capture("wait for a third library's array", "pass torch's or CuPy's")
            stack.callback(stream.synchronize)
        if capture.is_capturing(stream):
            stack.enter_context(capture.relaxed_mode())
            if not on_torch:  # CuPy's pool would hand the graph's memory to the next call
                stack.enter_context(cp.cuda.using_allocator(partial(_held, cp.cuda.get_allocator())))
        else:
            capture.release()
            traps.deliver()
            if on_torch and other != stream and any(isinstance(array, cp.ndarray) for array in arrays):
                stream.wait_event(other.record())  # CuPy's arrays are made, and will be used, on the other stream
                stack.callback(lambda: other.wait_event(stream.record()))
        yield


def _held(allocate: Callable[[int], MemoryPointer], size: int) -> MemoryPointer:
    capture.hold(memory := allocate(size))
    return memory


def _from_torch(size: int) -> MemoryPointer:
    cp, torch = cupy(), sys.modules["torch"]
    try:
        owner = torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error).partition(". GPU")[0]) from None
    return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(owner.data_ptr(), size, owner, owner.device.index), 0)


def for_caller(array: DeviceArray, values: Iterable[object]) -> object:
    """A result as a torch tensor, if an argument is one. A CuPy array would be read on CuPy's stream, too early."""
    if not _has_tensors(_arrays(values)):
        return array
    torch, owner = sys.modules["torch"], getattr(array.data.mem, "_owner", None)
    if isinstance(owner, torch.Tensor) and owner.nbytes == array.nbytes > 0 and array.flags.c_contiguous:
        # Through DLPack, torch would not know the memory for its own, and `record_stream` would do nothing.
        return owner.view(getattr(torch, array.dtype.name)).view(array.shape)
    return torch.from_dlpack(array)
