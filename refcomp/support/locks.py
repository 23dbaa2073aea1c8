"""Threads take turns to compile, and a fork waits for its turn too. Calls of compiled code take no lock."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # its fork hook and logging's must run after ours, so they register first
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

from refcomp.support.fenv import default_floats

Lock = TypeVar("Lock", bound=AbstractContextManager[Any])

_TURN = threading.RLock()
_LOCKS: list[AbstractContextManager[Any]] = [_TURN]
_FORKING = ExitStack()


@contextmanager
def exclusive(patience: float = -1) -> Iterator[None]:
    """Around work that imports modules, calls LLVM or fills a table, or as its decorator.

    Python can deadlock when two threads first import parts of one package, and LLVM's options belong to the process.
    What the work computes is kept, in memory and on disk, so it runs in the default floating-point environment.
    With a `patience`, it goes ahead anyway after so many seconds.
    """
    try:
        _TURN.acquire(timeout=patience)
        with default_floats():
            yield
    finally:
        with suppress(RuntimeError):  # it gave up waiting, or was interrupted
            _TURN.release()


def across_forks(lock: Lock) -> Lock:
    """Have every fork take a re-entrant lock, so that no child inherits it from a thread that the child lacks."""
    _LOCKS.append(lock)
    return lock


def _take_all() -> None:
    for lock in _LOCKS:
        _FORKING.enter_context(lock)


def _release_all() -> None:
    _FORKING.pop_all().close()


def _start_child() -> None:
    _release_all()
    if sys.version_info < (3, 12):  # each cached property has a lock, which some thread may have held
        modules = [module for name, module in sys.modules.items() if name.startswith("refcomp.") and module]
        for kind in (kind for module in modules for kind in vars(module).values() if issubclass(type(kind), type)):
            for member in vars(kind).values():
                if type(member) is cached_property:
                    vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_start_child)
