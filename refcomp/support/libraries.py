"""Gives back the memory of a shared library's code, which returns from its file when it is next used."""

from __future__ import annotations

import ctypes
import mmap
import re
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _clean_ranges(library: str) -> list[tuple[int, int]]:
    """Where Linux has the parts of a loaded library that cannot be written, and that relocation has not changed."""
    with suppress(OSError):
        mapping = rf"^(\w+)-(\w+) r-.p .*/{re.escape(library)}\n(?:[A-Z].*\n)*?Anonymous: +(\d+)"
        found = re.findall(mapping, Path("/proc/self/smaps").read_text(errors="replace"), re.M)
        return [(int(start, 16), int(end, 16)) for start, end, changed in found if changed == "0"]
    return []


def page_out(library: str) -> None:
    """Any thread may be running the library meanwhile. It must stay loaded for good."""
    for start, end in _clean_ranges(library):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
