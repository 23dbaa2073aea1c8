"""The kernel cache: bytes on disk under a key. A missing, damaged or unwritable cache only costs time.

An entry is MAGIC, then the SHA-256 of its file name and its data, then the data. The checksum finds damage, not
forgery. Entries are pickles and machine code, so none is read from a place that another user could write.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path

from platformdirs import user_cache_dir

from refcomp.support.fenv import ROUNDING_AT_IMPORT
from refcomp.support.trust import exposed, is_protected

MAGIC = b"refcomp cache 1\n"
CAPACITY = 2 << 30
"""Past this many bytes, the entries that were used longest ago are deleted."""
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")


def directory() -> Path:
    """Where the entries live."""
    return Path(os.path.expanduser(os.environ.get("REFCOMP_CACHE_DIR") or user_cache_dir("refcomp")), "kernels")


def distrust(folder: Path) -> str | None:
    """Why the entries in a folder may be another user's work, or None."""
    place = exposed(folder)
    return f"another user could change {place}" if place else None


def _is_trusted(folder: Path) -> bool:
    if reason := distrust(folder):
        warnings.warn(
            f"the kernel cache is off, since {reason}; set REFCOMP_CACHE_DIR to your own folder", stacklevel=1
        )
    return not reason


@contextmanager
def opened(path: Path) -> Iterator[FileIO]:
    """A file of the cache, which then counts as just used. It raises an OSError unless it can be trusted."""
    if not _is_trusted(path.parent):
        raise PermissionError(path)
    with open(path, "rb", buffering=0, opener=_open_in_place) as file:
        if not (stat.S_ISREG((status := os.fstat(file.fileno())).st_mode) and is_protected(status)):
            raise PermissionError(path)
        with suppress(OSError):
            os.utime(file.fileno())  # which `trim` goes by, since many file systems keep no time of access
        yield file


def write(path: Path, parts: Iterable[bytes | memoryview], mode: int = 0o600) -> None:
    """Put a file in the cache, or raise an OSError. Another process sees all of it or none."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)  # `parents=True` would leave their modes to the umask
    if not _is_trusted(path.parent):
        raise PermissionError(path)
    descriptor, partial = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.writelines(parts)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def load(key: str) -> bytes | None:
    """The bytes stored under `key`, or None if there are none, or they are damaged or cannot be trusted."""
    try:
        with opened(path := path_of(key, directory())) as file:
            header, data = file.read(len(MAGIC) + 32), file.readall()
    except OSError:
        return None
    return data if header == _header(path, data) else None


def save(key: str, data: bytes) -> None:
    """Store `data` under `key`, if the disk allows."""
    with suppress(OSError):
        write(path := path_of(key, directory()), [_header(path, data), data])
        # Trimming reads the whole directory, so only large entries and one small one in 256 pay for it.
        if len(data) > CAPACITY >> 8 or path.name.startswith("00"):
            trim(path.parent, CAPACITY)


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, made and stored if there are none."""
    data = load(key)
    if data is None:
        data = make()
        save(key, data)
    return data


def _open_in_place(path: str, flags: int) -> int:
    """It follows no link out of the folder, and does not wait on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def path_of(key: str, folder: Path) -> Path:
    """The file of a folder that is for `key`."""
    return folder / hashlib.sha256(source_digest() + key.encode(errors="surrogatepass")).hexdigest()


def _header(path: Path, data: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(data)
    return MAGIC + checksum.digest()


@cache
def source_digest() -> bytes:
    """A digest of refcomp's own source as it was read, so that no other version's entries are ever used."""
    digest = hashlib.sha256(str(ROUNDING_AT_IMPORT).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def trim(folder: Path, capacity: int) -> None:
    """Delete the files that were used longest ago, until the rest fit in so many bytes."""
    entries, kept = [], 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process has just renamed or deleted it
            entries += [(entry.stat(), entry.path)] if _OURS.fullmatch(entry.name) else []
    for status, path in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        kept += status.st_size
        if kept > capacity:
            Path(path).unlink(missing_ok=True)
