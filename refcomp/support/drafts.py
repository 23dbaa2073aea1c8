"""Writes files whole or not at all: each is a draft until a rename puts it in its place."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from refcomp.support.errors import Error
from refcomp.support.locks import across_forks

_DRAFTS: set[Path] = set()
_NAMING = across_forks(threading.RLock())
"""Held while drafts are made or take their places, which an interrupt waits for."""


def abandon() -> None:
    """Delete every draft, for a process that is about to end. No file appears afterwards."""
    _NAMING.acquire()
    for draft in _DRAFTS:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(*paths: str | Path) -> Iterator[list[BinaryIO]]:
    """A stream for each path. The files appear together, once all are whole; until then the old ones stand."""
    streams: list[BinaryIO] = []
    places: dict[Path, Path] = {}
    try:
        for path in map(Path, paths):
            if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
                streams.append(path.open("wb"))
                continue
            # The draft lies beside the file that a link leads to, so that the rename is atomic and keeps the link.
            place = Path(os.path.realpath(path))
            draft = place.with_name(f".refcomp-{os.urandom(6).hex()}{path.suffix}")
            with _NAMING:
                streams.append(draft.open("xb"))
                _DRAFTS.add(draft)
            places[draft] = place
            if place.exists():
                place.open("ab").close()  # a read-only file is not replaced either
                draft.chmod(place.stat().st_mode)
        yield streams
        for stream in streams:
            stream.close()
        with _NAMING:
            for draft, place in places.items():
                draft.replace(place)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {', '.join(map(str, paths))}: {error.strerror or error}") from None
    finally:
        for stream in streams:
            with suppress(OSError):
                stream.close()
        with _NAMING:
            for draft in places:
                draft.unlink(missing_ok=True)
                _DRAFTS.remove(draft)
