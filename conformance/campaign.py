"""Runs many independent jobs in several processes, so that one that crashes or hangs is an outcome like any other."""

import argparse
import faulthandler
import os
import queue
import sys
import tempfile
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

PATIENCE = 600
"""The seconds after which a job counts as hung."""


def arguments(description):
    """A parser with the options that every campaign has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--target", action="append", help="a target; repeat it for more")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="default: one for each core")
    return parser


def _attempt(function, job):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    try:
        return function(*job)
    except Exception:
        return "failed", traceback.format_exc(limit=-3)
    finally:
        faulthandler.cancel_dump_traceback_later()


def outcomes(function, jobs, processes):
    """`function(*job)` for each job, in order: a verdict and its detail. An exception or a dead process is "failed"."""

    def worker():
        return ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=250)

    def run(job):
        process = idle.get()
        try:
            return process.submit(_attempt, function, job).result()
        except BrokenExecutor:
            process = worker()
            return "failed", f"the process died, or did not answer in {PATIENCE} seconds"
        finally:
            idle.put(process)

    idle = queue.SimpleQueue()
    for _ in range(processes):
        idle.put(worker())
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(processes) as threads:
        os.environ["REFCOMP_CACHE_DIR"] = cache
        for done, outcome in enumerate(threads.map(run, jobs), 1):
            if done % 250 == 0:
                print(f"{done} of {len(jobs)}", file=sys.stderr, flush=True)
            yield outcome
        while not idle.empty():
            idle.get().shutdown()
