"""Shares a build's independent jobs with other processes, since in one process Python and LLVM each use one core.

A worker is a fresh interpreter. A fork would inherit other threads' locks and a CUDA context, and `multiprocessing`
would import the user's script again, and refuses in a daemon. Workers only save time: the build takes jobs itself,
never waits for one to start, and does again whatever one failed at. So errors are those of a serial build.
"""

from __future__ import annotations

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from refcomp.support import progress
from refcomp.support.cores import usable_cores
from refcomp.support.errors import Error
from refcomp.support.locks import seldom_collecting
from refcomp.support.pages import memory_bytes

T = TypeVar("T")
Job = Callable[[], T]
"""A function of nothing, whose result is the same in every process. Both it and the result can be pickled."""

MOST_PROCESSES = 8
_START_SECONDS = 0.4
_MEMORY_FOR_EACH = 1 << 30  # a worker takes a tenth of this


def spawn(
    module: str, descriptor: int, path: Iterable[str], stderr: int | None = None, **settings: str
) -> subprocess.Popen[bytes]:
    """An interpreter that runs a module's `serve(descriptor)`, in a session of its own so that it gets no Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {module} import serve; serve({descriptor})"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)} | settings,
        pass_fds=[descriptor],
        start_new_session=True,
    )


def serve(descriptor: int) -> None:
    """A worker's life, which ends with the connection. It answers a job with its pickled result, or with None."""
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as jobs, seldom_collecting():
        while True:
            job, answer = pickle.load(jobs), None
            with suppress(Exception):
                answer = pickle.dumps(job())
            channel.sendall(pickle.dumps(answer))


def _most_workers() -> int:
    """How many processes a build may start."""
    setting = os.environ.get("REFCOMP_BUILD_JOBS", "").strip()
    if setting and not (setting.isdecimal() and len(setting) < 4 and int(setting)):
        raise Error(f"REFCOMP_BUILD_JOBS must be a whole number from 1 to 999, not {setting!r:.40}")
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0  # Python is embedded, and the executable is the application itself
    return int(setting or min(usable_cores(), MOST_PROCESSES, memory_bytes() // _MEMORY_FOR_EACH)) - 1


class _Team:
    """The workers of one build. Each has a thread here that feeds it from one queue."""

    def __init__(self, prepare: Job[object]) -> None:
        self._prepare, self._room = prepare, _most_workers()
        self._queue = queue.SimpleQueue[tuple[Job[object], Future[bytes | None]] | None]()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._feeders: list[threading.Thread] = []
        self.early: dict[Job[object], Future[bytes | None]] = {}

    def grow(self, count: int) -> None:
        try:
            while len(self._processes) < min(count, self._room) and _AT_WORK.setdefault("team", self) is self:
                self._start()
        except (OSError, RuntimeError):  # the system allows no more processes, files or threads
            self._room = 0

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever the program's default timeout is
            # A relative entry may lead elsewhere by now, to files that this process has never imported.
            path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
            root = str(Path(__file__).parents[2])
            path = path if root in path else [root, *path]
            self._processes.append(spawn(__name__, theirs.fileno(), path, subprocess.DEVNULL, OPENBLAS_NUM_THREADS="1"))
            feeder = threading.Thread(target=self._feed, args=[ours.dup()], name="refcomp worker", daemon=True)
        feeder.start()
        self._feeders.append(feeder)

    def _feed(self, channel: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # a program may have made that fatal again
        # With so large a buffer an answer takes one read, and each read means a wait for the interpreter's lock.
        with channel, channel.makefile("rb", 1 << 20) as answers, suppress(Exception):

            def ask(job: Job[object]) -> bytes | None:
                channel.sendall(pickle.dumps(job))
                return pickle.load(answers)

            for job, future in iter(self._queue.get, None) if ask(self._prepare) else ():
                if future.set_running_or_notify_cancel():
                    answer = None
                    try:
                        answer = ask(job)
                    finally:
                        future.set_result(answer)

    def offer(self, job: Job[object]) -> Future[bytes | None]:
        self._queue.put((job, future := Future[bytes | None]()))
        return future

    def dismiss(self) -> None:
        for process in self._processes:
            process.kill()
            self._queue.put(None)
        if _AT_WORK.get("team") is self:
            del _AT_WORK["team"]
        for process in self._processes:
            process.wait()
        for feeder in self._feeders:
            feeder.join()


_TEAM: ContextVar[_Team | None] = ContextVar("team", default=None)
_AT_WORK: dict[str, _Team] = {}
"""One team can use every core, so while several threads build, only the first to ask has workers."""


@contextmanager
def allowed(prepare: Job[object] | None) -> Iterator[None]:
    """Around a build, which has workers only if it can `prepare` them. One in which that fails is given no job."""
    if prepare and _TEAM.get():  # a build that packs its weights makes a checked call
        yield
        return
    token = _TEAM.set(team := _Team(prepare) if prepare else None)
    try:
        yield
    finally:
        _TEAM.reset(token)
        if team:
            team.dismiss()


def expect(seconds: float) -> None:
    """Start as many workers as jobs that take so long in all would repay."""
    if team := _TEAM.get():
        team.grow(int(seconds / (2 * _START_SECONDS)))


def _by_cost(costs: Sequence[int]) -> list[int]:
    return sorted(range(len(costs)), key=costs.__getitem__, reverse=True)


def ahead(jobs: Sequence[Job[object]], costs: Sequence[int]) -> None:
    """Let workers begin on jobs, while this thread does other work. A later `gather` takes over the equal ones."""
    if team := _TEAM.get():
        team.early.update({jobs[at]: team.offer(jobs[at]) for at in _by_cost(costs) if jobs[at] not in team.early})


def gather(task: str, jobs: Sequence[Job[T]], costs: Sequence[int]) -> list[T]:
    """The jobs' results. Workers begin with the costliest and this thread with the cheapest, which need no pickles."""
    if (team := _TEAM.get()) is None or len(jobs) < 2:
        return [job() for job in progress.counted(task, jobs)]
    order = _by_cost(costs)
    futures = {at: team.early.pop(jobs[at]) if jobs[at] in team.early else team.offer(jobs[at]) for at in order}
    results, start, left = dict[int, T](), time.thread_time(), sum(costs)
    for at, future in progress.counted(task, list(futures.items())[::-1]):
        if future.cancel():
            with suppress(Error):  # it is raised below, unless an earlier job fails too
                results[at] = jobs[at]()
            left -= costs[at]
            if (spent := time.thread_time() - start) > _START_SECONDS:
                expect(spent * left / max(sum(costs) - left, 1))
    for at, future in futures.items():
        if not future.cancelled() and (answer := future.result()):
            results[at] = pickle.loads(answer)
    return [results[at] if at in results else job() for at, job in enumerate(jobs)]
