"""Reports the traps of calls that did not wait for the card.

Such a call ends with one more launch. If an assert has failed, that spoils the call's results and posts the assert's
number to a mailbox in pinned host memory. Reading the mailbox costs no wait, so the thread's every later call does.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from refcomp.jit_cuda.codegen import nvrtc
from refcomp.jit_cuda.runtime.launches import Launch
from refcomp.jit_cuda.target import call_driver, cupy, gpu, present
from refcomp.support.errors import Trap

if TYPE_CHECKING:
    import numpy as np
    from cupy import ndarray as DeviceArray
    from cupy.cuda import Function

DEFERRED = ContextVar("deferred", default=False)
"""Whether the call in progress has given the host no reason to wait for the card."""

_PORTABLE_AND_MAPPED = 3
_RESULTS = 32
"""How many results one launch spoils."""
_SOURCE = f"""
struct Job {{ const int* status; long long steps, first; volatile long long* mailbox; long long count;
              struct {{ unsigned char* at; long long bytes; }} results[{_RESULTS}]; }};
extern "C" __global__ void post(Job job) {{
  int trapped = 0;
  for (int at = threadIdx.x; at < job.steps; at += blockDim.x) trapped |= job.status[at];
  if (!__syncthreads_or(trapped)) return;
  long long first = blockIdx.x * blockDim.x + threadIdx.x;
  for (int n = 0; n < job.count; ++n)
    for (long long at = first; at < job.results[n].bytes; at += gridDim.x * blockDim.x) job.results[n].at[at] = 255;
  if (first || *job.mailbox) return;
  long long step = 0;
  while (!job.status[step]) ++step;
  *job.mailbox = (job.first + step) << 20 | job.status[step];
}}"""

_STEPS: list[tuple[tuple[str, str], ...]] = []
"""The message and kind of each assert, for every step that may post. They outlive their kernels, as a post may."""
_MAILBOXES: dict[int, ctypes.Array[ctypes.c_int64]] = {}
"""By thread: the first trap of its calls that it has not been told, and the same for the graphs that it captured."""
_LOCK = threading.Lock()


@cache
def _enrol(steps: tuple[tuple[tuple[str, str], ...], ...]) -> int:
    with _LOCK:
        _STEPS.extend(steps)
        return len(_STEPS) - len(steps)


@cache
def _function(device: int) -> Function:
    atexit.register(_at_exit, device, os.getpid())
    module = cupy().cuda.Module()
    module.load(nvrtc.compile_source(_SOURCE, gpu(present()).arch).cubin)
    return module.get_function("post")


def _mailbox() -> int:
    if (thread := threading.get_ident()) not in _MAILBOXES:
        call_driver("cuMemHostAlloc", ctypes.byref(at := ctypes.c_void_p()), ctypes.c_size_t(16), _PORTABLE_AND_MAPPED)
        (box := (ctypes.c_int64 * 2).from_address(at.value or 0))[:] = [0, 0]
        _MAILBOXES[thread] = box
    return ctypes.addressof(_MAILBOXES[thread])


class Poster:
    """Queues the launch that ends a call on the current device. `traps` has those of each step's asserts."""

    def __init__(self, traps: Sequence[Sequence[Trap]]) -> None:
        self._steps = len(traps), _enrol(tuple(tuple((str(x), x.kind) for x in step) for step in traps))
        self._job = (ctypes.c_int64 * (5 + 2 * _RESULTS))()
        function = _function(cupy().cuda.runtime.getDevice())
        self._launch = Launch(function, (32, 1, 1, 256, 1, 1, 0), [ctypes.addressof(self._job)])

    def __call__(self, stream: int, status: int, results: Sequence[tuple[int, int]], captured: bool) -> None:
        """A trap sets every bit of the `results`, each an address and a count of bytes, so that floats read NaN.

        The stores that it skipped would otherwise show whatever the memory held.
        """
        for start in range(0, len(results) or 1, _RESULTS):
            some = results[start : start + _RESULTS]
            words = [status, *self._steps, _mailbox() + 8 * captured, len(some), *(n for each in some for n in each)]
            self._job[: len(words)] = [*words]
            self._launch(stream)


def _take(box: ctypes.Array[ctypes.c_int64], captured: bool) -> Trap | None:
    if not (word := box[captured]):
        return None
    box[captured] = 0
    message, kind = _STEPS[word >> 20][(word & 0xFFFFF) - 1]
    what = "replay of a CUDA graph" if captured else "call on the GPU"
    return Trap(f"an earlier {what} trapped, so its results were wrong: {message}", kind)


def deliver() -> None:
    """Raise a trap that this thread's calls have met so far. A replay was no call of ours, so it gets a warning."""
    if (box := _MAILBOXES.get(threading.get_ident())) is None:
        return
    if box[1]:
        warnings.warn(str(_take(box, True)), RuntimeWarning, stacklevel=1)
    if trap := _take(box, False):
        raise trap


def synchronize() -> None:
    """Wait for all that any library has queued on the current card, and raise a trap among this thread's calls."""
    cupy().cuda.Device().synchronize()
    deliver()


def download(array: DeviceArray) -> np.ndarray:
    """A copy on the host, unless a call before it has trapped."""
    copy = array.get()
    deliver()
    return copy


def _at_exit(device: int, process: int) -> None:
    """Tell the traps that no later call was there to raise."""
    if process != os.getpid():  # a forked child has no card
        return
    cupy().cuda.Device(device).synchronize()
    for trap in filter(None, [_take(box, captured) for box in _MAILBOXES.values() for captured in (False, True)]):
        sys.excepthook(Trap, trap, None)
