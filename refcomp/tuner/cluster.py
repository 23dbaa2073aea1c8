"""Trials on a Dask cluster. Each of its workers keeps a worker process of its own, which takes the crashes."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from refcomp import __version__
from refcomp.driver.compiler import Compiler
from refcomp.driver.records import Record
from refcomp.support.errors import Error, TargetError
from refcomp.support.extras import lacking
from refcomp.tuner.trial import Job
from refcomp.tuner.workers import Worker

if TYPE_CHECKING:
    from distributed import Client, Future


def _hardware(target: str, threads: int | None, version: str) -> str:
    compiler = Compiler.create(target, threads)
    compiler.require_present()
    if version != __version__:
        raise TargetError(f"it has refcomp {__version__}, not {version}")
    return compiler.backend.hardware(compiler.target, compiler.threads)


def _own(dask_worker: object) -> tuple[threading.Lock, Worker]:
    return vars(dask_worker).setdefault("_refcomp", (threading.Lock(), Worker()))


def _trial(job: Job, stages: Sequence[str], timeout: float) -> Record:
    from distributed import get_worker  # it is optional

    lock, worker = _own(get_worker())
    with lock:
        return worker.run(job, stages, timeout)


def _release(dask_worker: object) -> None:
    lock, worker = _own(dask_worker)
    if lock.acquire(blocking=False):  # another tuner may be using it
        worker.close()
        lock.release()


class Cluster:
    """The workers of one kind of hardware: the most common of those that can run the target and contain `wish`."""

    def __init__(self, client: object, target: str, threads: int | None, wish: str, timeout: float) -> None:
        try:
            import distributed  # it is optional
        except ImportError:
            raise Error(lacking("tuning on a cluster", "cluster")) from None
        if not (":" in client if isinstance(client, str) else isinstance(client, distributed.Client)):
            raise Error(f"workers must be a number, a Dask client or a scheduler's HOST:PORT, not {client!r:.60}")
        try:
            self._owned = isinstance(client, str)
            self.client: Client = distributed.Client(client, set_as_default=False) if self._owned else client
        except (OSError, ValueError) as error:
            raise Error(f"cannot reach a Dask scheduler at {client}: {error}") from None
        self._question, self.timeout, self.hardware = (target, threads, __version__), timeout, ""
        self._kinds: dict[str, str | Exception] = {}
        """By address, each worker's hardware, or why it cannot run the target."""
        self._survey()
        fitting = Counter(x for x in self._kinds.values() if isinstance(x, str) and wish.lower() in x.lower())
        if not fitting:
            self.close()
            offers = "; ".join(f"{address}: {kind}" for address, kind in self._kinds.items()) or "it has no workers"
            raise TargetError(f"no worker of the cluster can run {target}{f' on {wish!r}' * bool(wish)}: {offers}")
        self.hardware = fitting.most_common(1)[0][0]
        self._survey()

    def _survey(self) -> None:
        """Find the workers that fit now. Some may have joined or left."""
        alive = list(self.client.nthreads())
        if new := [address for address in alive if address not in self._kinds]:
            self._kinds |= self.client.run(_hardware, *self._question, workers=new, on_error="return")
        self.workers = [address for address in alive if self._kinds.get(address) == self.hardware]

    def run(self, jobs: Sequence[Job], stages: Sequence[str]) -> Iterator[tuple[int, Record]]:
        """Each job's position and record, as it ends. One whose worker is lost goes to another."""
        ended = threading.Event()  # `distributed.wait` would need a default client, and ours may not be that
        waiting, running = list(range(len(jobs))), dict[str, tuple[int, "Future"]]()
        while waiting or running:
            self._survey()
            if not self.workers:
                raise TargetError(f"the cluster has lost every worker with {self.hardware}; tune again to resume")
            for address in [address for address in self.workers if address not in running][: len(waiting)]:
                call = partial(_trial, jobs[waiting[0]], stages, self.timeout)  # Dask would take an argument apart
                running[address] = waiting.pop(0), self.client.submit(call, workers=[address], pure=False)
                running[address][1].add_done_callback(lambda _: ended.set())
            ended.wait(1)
            ended.clear()
            for address, (at, future) in list(running.items()):
                if future.done() or address not in self.workers:
                    del running[address]
                    record = None
                    with suppress(Exception) if address not in self.client.nthreads() else suppress(TimeoutError):
                        record = future.result(5 * (address in self.workers))
                    if record:
                        yield at, record
                    else:
                        future.cancel()
                        waiting.append(at)

    def close(self) -> None:
        with suppress(OSError):
            self.client.run(_release, on_error="ignore")
        if self._owned:
            self.client.close()
