"""Worker processes. A trial that crashes, hangs or goes wrong costs its process, and the next one gets a new one."""

from __future__ import annotations

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from refcomp.driver.compiler import Compiler
from refcomp.driver.records import Record
from refcomp.support.cores import usable_cores
from refcomp.support.errors import CompilerBug, Error
from refcomp.support.workers import spawn
from refcomp.tuner.trial import Job, Trial

START_SECONDS = 120
MOST_WORKERS = 8


class Failure(NamedTuple):
    """Why a stage gave no record, in the fields that its record gets."""

    status: str
    message: str


def attempt(trial: Trial, stage: str, *args: object) -> Record | Failure:
    """Run one stage in this process."""
    try:
        return getattr(trial, stage)(*args)
    except Exception as error:
        cause, kind = str(error).partition("\n")[0][:400], type(error).__name__
        return Failure("wrong", cause) if isinstance(error, CompilerBug) else Failure("failed", f"{kind}: {cause}")


def serve(descriptor: int) -> None:
    """A worker's life. It ends with the connection, even in the middle of a kernel."""
    connection, trial, requests = Connection(descriptor), Trial(), queue.SimpleQueue[tuple[str, tuple[Job, ...]]]()

    def listen() -> None:
        try:
            while True:
                requests.put(connection.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with suppress(BrokenPipeError):
        connection.send(Record("", "", "", "ready"))
        while True:
            stage, args = requests.get()
            connection.send(attempt(trial, stage, *args))


class Worker:
    """A process that is started when first needed. It is no fork, and does not import the user's script."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = spawn(__name__, theirs.fileno(), map(os.path.abspath, sys.path))
        if isinstance(self._answer(START_SECONDS), Failure):
            raise Error(f"a worker process could not start with {sys.executable}")

    def _answer(self, timeout: float, *request: object) -> Record | Failure:
        try:
            if request:
                self._connection.send(request)
            if self._connection.poll(timeout):
                return self._connection.recv()
            return Failure("hung", f"no answer within the timeout of {timeout:g} seconds")
        except (EOFError, OSError):
            status = self._process.wait() if self._process else 0
            return Failure("crashed", (status < 0 and signal.strsignal(-status)) or f"the process exited with {status}")

    def ask(self, timeout: float, stage: str, *args: Job) -> Record | Failure:
        """Run one stage of `Trial`."""
        if self._process is None:
            self._start()
        if isinstance(answer := self._answer(timeout, stage, args), Failure):
            self.close()  # its memory, or its GPU context, cannot be trusted now
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()

    def run(self, job: Job, stages: Sequence[str], timeout: float, record: Record | None = None) -> Record:
        """Go on from `record` through some stages, until one fails or the candidate proves to be a repeat."""
        record = record or replace(job.record, status="ok")
        for stage in stages:
            if record.status == "ok":
                answer = self.ask(timeout, stage, *[job] * (stage == "schedule"))
                record = answer if isinstance(answer, Record) else replace(record, **answer._asdict())
                record = replace(record, status="repeat") if record.result in job.seen else record
        return record


class Local:
    """Workers on this machine. They compile and match side by side, and then each takes its timings alone."""

    def __init__(self, compiler: Compiler, count: int, timeout: float) -> None:
        compiler.require_present()
        self.hardware, self.timeout = compiler.backend.hardware(compiler.target, compiler.threads), timeout
        self.workers = [Worker() for _ in range(count or min(usable_cores(), MOST_WORKERS))]
        self._threads = ThreadPoolExecutor(len(self.workers))

    def run(self, jobs: Sequence[Job], stages: Sequence[str]) -> Iterator[tuple[int, Record]]:
        """Each job's position and record, as it ends. The last stage has the machine to itself."""
        for start in range(0, len(jobs), len(self.workers)):
            pairs = list(zip(self.workers, jobs[start:], strict=False))
            ready = list(self._threads.map(lambda pair: pair[0].run(pair[1], stages[:-1], self.timeout), pairs))
            for at, (worker, job) in enumerate(pairs):
                yield start + at, worker.run(job, stages[-1:], self.timeout, ready[at])

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
