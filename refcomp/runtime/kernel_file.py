"""The file of a saved kernel. docs/reference/api.md has its layout.

Only the release that wrote one can run it. Every release reads its first two lines, and so can say whose it is.
"""

from __future__ import annotations

import json
import mmap
import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import refcomp
from refcomp.frontend.files import KERNEL_MARK, read_bytes
from refcomp.runtime import kernel_cache, rows
from refcomp.support.drafts import writing
from refcomp.support.errors import InvalidProgram, TargetError

VERSION = 1
_MOST_HEADER = 1 << 16
_CHECKSUM = 4  # bytes


@dataclass(frozen=True)
class Header:
    """The second line. `source` tells apart builds of refcomp that have one version, as checkouts do."""

    release: str
    source: str
    target: str
    blob_bytes: int
    row_bytes: int


def _this_build() -> tuple[str, str]:
    return refcomp.__version__, kernel_cache.source_digest().hex()[:16]


def write(path: str | os.PathLike[str], target: str, contents: object) -> None:
    """Write the file, whole or not at all. A process that has the old one mapped keeps that."""
    (writer := rows.Writer()).item(contents)
    table = zlib.compress(json.dumps(writer.rows, separators=(",", ":")).encode())
    header = Header(*_this_build(), target, writer.blob_bytes, len(table))
    lines = b"%s%d\n%s" % (KERNEL_MARK, VERSION, json.dumps(asdict(header)).encode())
    lines += b" " * (-(len(lines) + 1) % rows.ALIGNMENT) + b"\n"
    with writing(os.fspath(path)) as (stream,):
        checksum = 0
        for part in [memoryview(lines), *writer.blobs, memoryview(table)]:
            stream.write(part)
            checksum = zlib.crc32(part, checksum)
        stream.write(checksum.to_bytes(_CHECKSUM))


class KernelFile:
    """A file that is whole, and of this release. Its arrays stay mapped for as long as anything holds one."""

    def __init__(self, path: Path) -> None:
        self._name = name = repr(str(path)[:200])
        if path.exists() and not path.is_file():  # a pipe cannot be mapped, and reading it might wait for good
            raise InvalidProgram(f"{name} is not a saved kernel, which is a regular file")
        if not KERNEL_MARK.startswith(read_bytes(path, len(KERNEL_MARK)) or b"?"):
            raise InvalidProgram(f"{name} is not a saved kernel; refcomp.load reads programs and models")
        try:
            with path.open("rb") as file:
                self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError) as error:
            raise InvalidProgram(f"cannot map {name}: {error}") from None
        self.header, self._start = self._read_header()
        size, wanted = len(self._data), self._start + self.header.blob_bytes + self.header.row_bytes + _CHECKSUM
        if size < wanted:
            raise InvalidProgram(f"{name} is cut short: it has {size:,} of its {wanted:,} bytes")
        if size > wanted or zlib.crc32(self._data[:-_CHECKSUM]).to_bytes(_CHECKSUM) != self._data[-_CHECKSUM:]:
            raise InvalidProgram(f"{name} is damaged: its checksum is wrong")
        if (theirs := (self.header.release, self.header.source)) != _this_build():
            releases = ("refcomp {} (source {})".format(*each) for each in (theirs, _this_build()))
            raise TargetError(
                "{} is for another release: {} saved it, and this is {}; save it again".format(name, *releases)
            )

    def _read_header(self) -> tuple[Header, int]:
        lines = bytes(self._data[:_MOST_HEADER]).split(b"\n", 2)
        if len(lines) < 3 and len(self._data) < _MOST_HEADER:
            raise InvalidProgram(f"{self._name} is cut short: it ends within its header")
        try:
            if (version := int(lines[0].removeprefix(KERNEL_MARK))) > VERSION:
                raise TargetError(f"{self._name} is for another release: its format, {version}, is newer than this one")
            header = Header(**json.loads(lines[1]))
            if type(header.blob_bytes) is type(header.row_bytes) is int:
                return header, len(lines[0]) + len(lines[1]) + 2
        except (ValueError, TypeError, IndexError, RecursionError):
            pass
        raise InvalidProgram(f"{self._name} is damaged: its header cannot be read")

    def contents(self) -> object:
        """What `write` was given."""
        end = self._start + self.header.blob_bytes
        return rows.read(json.loads(zlib.decompress(self._data[end:-_CHECKSUM])), self._data[self._start : end])
