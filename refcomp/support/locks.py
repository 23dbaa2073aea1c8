"""What lets threads compile at once. No lock is held for the length of a build, and a call of a kernel takes none.

What threads share is immutable, or a memo that any of them would fill with the same value, or has a narrow lock
beside it. Here is the state that belongs to Python itself: imports, the cycle collector and `fork`.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # its fork hook and logging's must run after ours, so they register first
import gc
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, cached_property, lru_cache, wraps
from typing import ParamSpec, TypeVar

from refcomp.support.fenv import default_floats

P = ParamSpec("P")
T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Lock = TypeVar("Lock", bound=AbstractContextManager[object])

_PATIENCE_SECONDS = 5
"""The longest wait for a thread that may itself be waiting for this one, through a lock that we cannot see."""
_SELDOM = 1_000_000

_STATE = threading.Condition()
"""Guards the three below."""
_COMPILING: set[int] = set()
_FORKING: set[int] = set()
_GC_THRESHOLDS: list[tuple[int, ...]] = []
"""The thresholds that each build under way found. The first are the program's own."""

_IMPORTS = threading.RLock()
_FORK_LOCKS: list[AbstractContextManager[object]] = []
_HELD_FOR_FORK = ExitStack()


@contextmanager
def compiling() -> Iterator[None]:
    """Around work that reads, transforms or checks a program, or as its decorator. Many threads may be in it.

    It is the readers' side of a readers-writer lock whose writer is `fork`. So no child inherits a half-done import,
    or a lock that is only ever taken in here, such as NVRTC's own. What the work computes is kept, in memory and on
    disk, so it also runs in the default floating-point environment.
    """
    outermost = (thread := threading.get_ident()) not in _COMPILING
    try:
        if outermost:
            with _STATE:
                _STATE.wait_for(lambda: not _FORKING, _PATIENCE_SECONDS)  # or overlapping builds would starve a fork
                _COMPILING.add(thread)
        with default_floats():
            yield
    finally:
        if outermost:
            _COMPILING.discard(thread)  # first, so that a Ctrl-C while it waits for the lock cannot leave it there
            with _STATE:
                _STATE.notify_all()


@contextmanager
def lazy_import() -> Iterator[None]:
    """Around an import of one of refcomp's modules from within a function.

    Python locks a module before its package. So two threads that first import two parts of a package, whose
    `__init__` imports both, can each hold what the other needs: one gets a _DeadlockError or half a module.
    """
    with compiling():
        try:
            _IMPORTS.acquire(timeout=_PATIENCE_SECONDS)  # its holder may want a module that this thread is running
            yield
        finally:
            with suppress(RuntimeError):  # it gave up waiting, or was interrupted
                _IMPORTS.release()


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Collect cycles seldom until the last thread leaves: each full collection visits a build's millions of nodes."""
    with _STATE:
        _GC_THRESHOLDS.append(found := gc.get_threshold())
        gc.set_threshold(found[0] and max(found[0], _SELDOM))
    try:
        yield
    finally:
        with _STATE:
            first = _GC_THRESHOLDS.pop()
            if not _GC_THRESHOLDS:
                gc.set_threshold(*first)


def once(function: Callable[[Key], T]) -> Callable[[Key], T]:
    """`functools.cache`, for what must not be made twice by threads that come at the same time."""
    cached, lock = cache(function), threading.RLock()

    @wraps(function)
    def call(key: Key) -> T:
        with compiling(), lock:
            return cached(key)

    return call


def cache_per_thread(function: Callable[P, T]) -> Callable[P, T]:
    """`functools.lru_cache` of 16 entries, for results that change as they are used, which threads cannot share."""
    cached = lru_cache(maxsize=16)(lambda thread, *args, **named: function(*args, **named))
    return wraps(function)(lambda *args, **named: cached(threading.get_ident(), *args, **named))


def across_forks(lock: Lock) -> Lock:
    """Have every fork take a re-entrant lock that is used outside `compiling`, so that no child inherits it held."""
    _FORK_LOCKS.append(lock)
    return lock


def _before_fork() -> None:
    _STATE.acquire()
    try:
        _FORKING.add(threading.get_ident())
        _STATE.wait_for(lambda: _COMPILING <= _FORKING)  # a build may fork, and cannot wait for itself
    finally:
        _FORKING.discard(threading.get_ident())
    for lock in _FORK_LOCKS:
        _HELD_FOR_FORK.enter_context(lock)


def _after_fork() -> None:
    _HELD_FOR_FORK.close()
    _STATE.notify_all()
    _STATE.release()


def _start_child() -> None:
    _FORKING.clear()
    _COMPILING.intersection_update([threading.get_ident()])
    _after_fork()
    if sys.version_info < (3, 12):  # each cached property has a lock, which some thread may have held
        modules = [module for name, module in sys.modules.items() if name.startswith("refcomp.") and module]
        for kind in (kind for module in modules for kind in vars(module).values() if issubclass(type(kind), type)):
            for member in vars(kind).values():
                if type(member) is cached_property:
                    vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child)
