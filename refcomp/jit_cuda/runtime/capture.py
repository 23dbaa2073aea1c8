"""What a call needs while its stream is captured into a CUDA graph: nothing runs then, and every address is kept."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from refcomp.jit_cuda.target import call_driver, cupy
from refcomp.support.errors import Error

if TYPE_CHECKING:
    from cupy.cuda import Stream

_RELAXED, _NO_DESTRUCTOR_SYNC, _MOVE = 2, 1, 1  # the driver's numbers
_SEMAPHORE_BYTES = 64  # more than a sem_t takes
_HELD: dict[int, tuple[ctypes.c_void_p, list[object]]] = {}
"""By the number of a capture: a semaphore that is posted when its graph is gone, and what the graph uses till then."""
_LOCK = threading.Lock()


def is_capturing(stream: Stream) -> bool:
    """The default stream is never captured, and to ask it while another is would be an error."""
    return bool(stream.ptr) and stream.is_capturing()


def refuse_under_capture(what: str, advice: str) -> None:
    """Raise before anything is queued that would spoil the caller's capture, or be left out of it."""
    if is_capturing(cupy().cuda.get_current_stream()):
        raise Error(f"cannot {what} while the stream is captured into a CUDA graph; {advice}")


@contextmanager
def relaxed_mode() -> Iterator[None]:
    """Let this thread allocate memory and load code, which a capture's default mode forbids to every thread."""
    mode = ctypes.c_int(_RELAXED)
    call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.malloc.restype = ctypes.c_void_p
    return library


def hold(item: object) -> None:
    """Keep something alive for as long as the graph that the current stream is captured into, or a copy of it.

    The graph owns a CUDA user object. Its destructor runs on a thread of the driver's, perhaps after Python has shut
    down, so it is C's `sem_post`, on memory that Python does not own.
    """
    stream = ctypes.c_void_p(cupy().cuda.get_current_stream().ptr)
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    call_driver("cuStreamGetCaptureInfo_v2", stream, *map(ctypes.byref, (status, number, graph)), None, None)
    with _LOCK:
        if number.value not in _HELD:
            semaphore, owner = ctypes.c_void_p(_libc().malloc(_SEMAPHORE_BYTES)), ctypes.c_void_p()
            _libc().sem_init(semaphore, 0, 0)
            call_driver("cuUserObjectCreate", ctypes.byref(owner), semaphore, _libc().sem_post, 1, _NO_DESTRUCTOR_SYNC)
            call_driver("cuGraphRetainUserObject", graph, owner, 1, _MOVE)
            _HELD[number.value] = semaphore, []
        _HELD[number.value][1].append(item)


def release() -> None:
    """Let go of what was held for graphs that are gone."""
    if not _HELD:
        return
    with _LOCK:
        gone = [_HELD.pop(number) for number, (posted, _) in list(_HELD.items()) if not _libc().sem_trywait(posted)]
    for semaphore, _ in gone:
        _libc().free(semaphore)
