"""Keeps packed weights on disk, so that a later process maps them, and all such processes share one copy in memory.

A file holds only the arrays, end to end. Their digests and checksums are an entry of the kernel cache. A file is never
written again, only replaced or deleted, and neither disturbs a process that has it mapped.
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from refcomp.runtime import kernel_cache
from refcomp.spec.tensor import Data, data_named
from refcomp.support import pages
from refcomp.support.errors import Error

DEFAULT_MEGABYTES = 4096
_MOUNTS = Path("/proc/self/mounts")
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "tmpfs"}


def directory() -> Path:
    """Where the files live."""
    return kernel_cache.directory().with_name("weights")


def _capacity() -> int:
    setting = os.environ.get("REFCOMP_WEIGHT_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not setting.isdecimal() or len(setting) > 12:
        raise Error(f"REFCOMP_WEIGHT_CACHE_MB must be a whole number, not {setting!r:.40}")
    return int(setting) << 20


def _is_remote(folder: Path) -> bool:
    """Over a network, another machine that deletes a file takes it from those who map it, and a read is a SIGBUS."""
    kind = None
    with suppress(OSError):
        place, mounts = Path(os.path.realpath(folder)), map(str.split, os.fsdecode(_MOUNTS.read_bytes()).splitlines())
        kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in mounts}
        kind = next((kinds[each] for each in (place, *place.parents) if each in kinds), None)
    return kind not in (None, *_LOCAL)


def _keeps(size: int) -> bool:
    return _capacity() >= size >= max(pages.WORTH_A_FILE, pages.HUGE_PAGE) and not _is_remote(directory())


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _mapped(key: str, kinds: Sequence[pages.Kind]) -> list[np.ndarray]:
    with kernel_cache.opened(kernel_cache.path_of(key, directory())) as file:
        return pages.mapped(file.fileno(), kinds)


def load(key: str, kinds: Sequence[pages.Kind]) -> list[Data] | None:
    """The weights stored under `key`, or None if there are none, or they are damaged or cannot be trusted."""
    if not _keeps(pages.starts(kinds)[-1]) or not (entry := kernel_cache.load(key)):
        return None
    try:
        arrays = _mapped(key, kinds)
    except (OSError, ValueError):  # which is for a file that is too short
        return None
    found = []
    for array, (digest, checksum) in zip(arrays, json.loads(entry), strict=True):
        if (data := data_named(digest)).array is None:
            if _checksum(array) != checksum:
                return None
            data = Data.shared(digest, array)
        found.append(data)
    pages.release(arrays, ())  # until the code is loaded too
    return found


def save(key: str, arrays: Sequence[np.ndarray], digests: Sequence[str]) -> Sequence[np.ndarray]:
    """Store all the arrays that one call of `pages.zeros` gave, unless they would take much of the free space.

    Returns them as mapped from the file if they were stored, which takes no memory until they are read.
    """
    size = pages.starts(kinds := [(array.shape, array.dtype) for array in arrays])[-1]
    with suppress(OSError, ValueError):
        if _keeps(size) and 4 * size < shutil.disk_usage(kernel_cache.directory()).free:
            kernel_cache.write(kernel_cache.path_of(key, directory()), [pages.joined(arrays)], 0o400)
            kernel_cache.save(key, json.dumps([*zip(digests, map(_checksum, arrays), strict=True)]).encode())
            kernel_cache.trim(directory(), _capacity())
            return _mapped(key, kinds)
    return arrays
