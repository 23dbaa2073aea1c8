"""Memory for arrays. A model's own weights are spilled to a file, and those packed for its kernels share huge pages."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import resource
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from refcomp.support.errors import Error

WORTH_A_FILE = 16 << 20
HUGE_PAGE = 2 << 20
_LINE = 64
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
Copier = Callable[[np.ndarray], np.ndarray]
Kind = tuple[tuple[int, ...], np.dtype[np.generic]]
"""An array's shape and dtype."""


class FileView(mmap.mmap):
    """A view of a file, whose pages can be dropped at any time and come back when they are read."""


class _Block(mmap.mmap):
    """Memory of this process, whose pages come back as zeros once they are dropped."""


@cache
def memory_bytes() -> int:
    """The least of what the machine has, what its container may use, and what this process may map."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # the file is absent, or says "max"
            found.append(int(Path(path).read_text()))
    return min(limit for limit in found if limit > 0)


def require_memory(what: str, size: int) -> None:
    """Refuse at once what would otherwise end with the process killed."""
    if size > memory_bytes():
        raise Error(f"{what} needs {size / 2**30:,.1f} GiB, which does not fit in memory")


def aligned_empty(shape: Sequence[int], dtype: np.dtype[np.generic], alignment: int = _LINE) -> np.ndarray:
    """A new array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    try:
        raw = np.empty(size + alignment, np.uint8).data
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate {size:,} bytes of memory") from None
    return np.ndarray(tuple(shape), dtype, raw, -_address(raw) % alignment)


def on_small_pages(array: np.ndarray) -> None:
    """Keep a new array off huge pages, which NumPy asks for. To touch one byte of such a page takes all of it."""
    if array.nbytes > HUGE_PAGE and (advice := getattr(mmap, "MADV_NOHUGEPAGE", None)):
        start = array.ctypes.data + -array.ctypes.data % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(array.nbytes - mmap.PAGESIZE), advice)


def in_memory(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, so that no back end has to copy it again."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def page_out(array: np.ndarray) -> None:
    """Give back the memory of a contiguous array, if it lies in a `FileView`. It stays valid."""
    view: object = array
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    if isinstance(view, FileView) and array.nbytes:
        start = array.ctypes.data - np.frombuffer(view, np.uint8).ctypes.data
        with suppress(OSError):
            view.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)


@contextmanager
def spilling(sizes: Sequence[int]) -> Iterator[Copier]:
    """Gives what copies contiguous arrays of these sizes into a file without a name, or failing that into memory.

    Most weights are read once, to be packed, and again only if another range of sizes is compiled. The file is the
    process's own, so the model's may change meanwhile. /tmp is passed over because it is often memory itself.
    """
    total, used, view, lock = sum(size + _LINE for size in sizes), 0, None, threading.Lock()

    def copy(array: np.ndarray) -> np.ndarray:
        nonlocal used
        with lock:
            start, end = used, (used := used + array.nbytes + -array.nbytes % _LINE)
        with suppress(OSError):
            flat = array.reshape(-1).view(np.uint8).data
            # A write reports a full disk, where a store through the mapping would be a SIGBUS.
            if view and end <= total and len(flat) >= mmap.PAGESIZE and os.pwrite(number, flat, start) == len(flat):
                page_out(array)
                return np.ndarray(array.shape, array.dtype, view, start)
        return in_memory(array)

    with ExitStack() as files:
        if total >= WORTH_A_FILE and hasattr(mmap, "MADV_DONTNEED"):
            with suppress(OSError, OverflowError, ValueError):
                folder = os.environ.get("TMPDIR") or "/var/tmp"
                number = files.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()
                os.ftruncate(number, total)
                view = FileView(number, total, access=mmap.ACCESS_READ)
        yield copy


def starts(kinds: Sequence[Kind]) -> list[int]:
    """Where each of some arrays starts if they lie end to end, and last where another would."""
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
    return list(accumulate((size + -size % _LINE for size in sizes), initial=0))


def _on_huge_pages(memory: mmap.mmap, first: int, kinds: Sequence[Kind]) -> list[np.ndarray]:
    with suppress(AttributeError, OSError):  # the system may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return [np.ndarray(*kind, memory, first + start) for kind, start in zip(kinds, starts(kinds), strict=False)]


def zeros(kinds: Sequence[Kind]) -> list[np.ndarray]:
    """New arrays, end to end on huge pages: kernels stream them, and prefetch across them."""
    if (size := starts(kinds)[-1]) < HUGE_PAGE:
        return [in_memory(np.zeros(*kind)) for kind in kinds]
    block = _Block(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    return _on_huge_pages(block, -_address(block) % HUGE_PAGE, kinds)


def joined(arrays: Sequence[np.ndarray]) -> memoryview:
    """The bytes of all the arrays that `zeros` put on huge pages. A file gets huge pages if they are written as one."""
    block = arrays[0].base
    assert isinstance(block, _Block)
    return memoryview(block)[-_address(block) % HUGE_PAGE :][: len(block) - 2 * HUGE_PAGE]


def mapped(descriptor: int, kinds: Sequence[Kind]) -> list[np.ndarray]:
    """The arrays in a file that holds what `joined` gave. They cannot be written."""
    return _on_huge_pages(FileView(descriptor, starts(kinds)[-1], access=mmap.ACCESS_READ), 0, kinds)


def _address(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # several times quicker than an array's `ctypes.data`


def release(idle: Iterable[np.ndarray | None], unwanted: Iterable[np.ndarray]) -> None:
    """Give memory back: that of `idle` arrays in a `FileView`, which stay valid, and of `unwanted` `zeros`."""
    views = {base for x in idle if isinstance(base := getattr(x, "base", None), FileView)}
    with suppress(OSError):
        for pages in views:
            pages.madvise(mmap.MADV_DONTNEED)
        for array in unwanted:
            if isinstance(array.base, _Block):
                start = array.ctypes.data - _address(array.base)
                # Only whole pages: those at the ends are shared with its neighbours.
                low, high = start + -start % mmap.PAGESIZE, (start + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
                array.base.madvise(mmap.MADV_DONTNEED, low, max(high - low, 0))
    if views:
        trim_heap()


def trim_heap() -> None:
    """glibc keeps what reading a model or compiling it has freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
