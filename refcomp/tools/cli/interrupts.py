"""Ctrl-C ends a command at once, even within native code, and leaves no file half written."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from refcomp.support import drafts, progress

STATUS = 128 + signal.SIGINT


def _watch(signals: socket.socket) -> None:
    while number := signals.recv(1):
        if number[0] == signal.SIGINT:
            try:
                drafts.abandon()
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
