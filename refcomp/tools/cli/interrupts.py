"""Ctrl-C ends a command at once, even within native code, and leaves no file half written."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from refcomp.support import progress
from refcomp.support.errors import Error

STATUS = 128 + signal.SIGINT
_DRAFTS: set[Path] = set()
_NAMING = threading.Lock()
"""Held while drafts are made or take their places, which an interrupt waits for."""


def _watch(signals: socket.socket) -> None:
    while number := signals.recv(1):
        if number[0] == signal.SIGINT:
            _NAMING.acquire()
            try:
                for draft in _DRAFTS:
                    draft.unlink(missing_ok=True)
                progress.erase()
                os.write(2, b"Interrupted.\n")
            finally:
                os._exit(STATUS)  # a tuner's workers end with their connections


@contextmanager
def ending_at_once() -> Iterator[None]:
    """A thread answers the signal, since Python runs a handler only when the main thread is back from native code."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        yield
        return
    ours, theirs = socket.socketpair()  # Python's C handler writes each signal's number to `theirs` at once
    theirs.setblocking(False)
    (watcher := threading.Thread(target=_watch, args=(ours,), daemon=True)).start()
    wakeup, handler = signal.set_wakeup_fd(theirs.fileno()), signal.signal(signal.SIGINT, lambda *_: None)
    with ours, theirs:
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            signal.set_wakeup_fd(wakeup)
            theirs.shutdown(socket.SHUT_WR)
            watcher.join()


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
