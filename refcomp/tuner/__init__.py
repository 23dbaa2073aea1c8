"""The tuner: it searches the rules' knobs or a template's, and only a kernel that matches the interpreter can win."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import closing
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path

import numpy as np

from refcomp.driver.compiler import Compiler
from refcomp.driver.records import Records
from refcomp.driver.tuned import tuned
from refcomp.schedule import Schedule
from refcomp.spec.graph import Program
from refcomp.spec.ir import Func
from refcomp.support.errors import Error
from refcomp.support.extras import lacking
from refcomp.support.progress import doing
from refcomp.support.signatures import check_arguments
from refcomp.tuner.cluster import Cluster
from refcomp.tuner.report import Result, Tuning
from refcomp.tuner.search import Search
from refcomp.tuner.session import Session
from refcomp.tuner.task import Task, as_schedule, tasks
from refcomp.tuner.templates import Config, Template
from refcomp.tuner.workers import Local

__all__ = ["Config", "recorded", "tasks"]


@check_arguments
def tune(
    x: Func | Program | Task | list[Task] | tuple[Task, ...],
    target: str = "cpu",
    trials: int = 64,
    work_dir: str | Path | None = None,
    *,
    template: Template | None = None,
    strategy: str = "evolution",
    threads: int | None = None,
    strict: bool = False,
    fast_math: bool = False,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
    timeout: float = 60,
    workers: object = None,
    hardware: str | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Tuning:
    """Search for faster schedules of a func, a graph, a model or some tasks, until there have been `trials` in all.

    Records go to `work_dir`, where a later call resumes and `build` finds the winners. `workers` is a number of local
    processes, a Dask client or a scheduler's address.
    """
    _check_ranges(trials, strategy, timeout, workers, hardware)
    if not isinstance(chosen := [x] if isinstance(x, Task) else x, list | tuple):
        chosen = tasks(
            chosen, target, template=template, strict=strict, fast_math=fast_math, sizes=sizes, inputs=inputs
        )
    elif not all(isinstance(task, Task) for task in chosen):
        raise Error(f"expected a func, a graph or a model, or tasks, got a {type(x).__name__} of others")
    elif template or strict or fast_math or sizes or inputs:
        raise Error("tasks carry their template, strict, fast_math, sizes and inputs; give `tasks` those")
    elif len(targets := {x.target for x in chosen} | {target} - {"cpu"}) > 1:
        raise Error(f"tasks must share a target, and these have {', '.join(sorted(targets))}")
    else:
        target = targets.pop() if targets else target
    compiler, records = Compiler.create(target, threads), None if work_dir is None else Records(work_dir)
    if records:
        records.add()  # a folder that cannot be written is refused before the work
    evolves, learns = strategy == "evolution", bool(find_spec("sklearn"))
    if evolves and not learns:
        warnings.warn(lacking("evolution goes on without its cost model, which", "tune"), stacklevel=3)
    pool: Local | Cluster
    if isinstance(workers, Integral | None):
        pool = Local(compiler, int(workers or 0), timeout)
    else:
        pool = Cluster(workers, target, compiler.threads, hardware or "", timeout)
    with closing(pool), doing("tuning the defaults", progress):
        session = Session(pool, records, compiler.threads, trials)
        session.start(chosen, lambda task: Search(evolves, learns, (seed, task.program)))
        session.search()
        session.finish()
    results = [Result(x.task, x.search.trials, x.default.cost or None, x.winner) for x in session.states]
    if len(results) == 1 and not results[0].winner:
        _ = results[0].best  # which raises, with the cause
    unit = "instructions" if getattr(compiler.target, "emulated", False) else "seconds"
    return Tuning(results, session.trials, pool.hardware, unit)


def _check_ranges(trials: int, strategy: str, timeout: float, workers: object, hardware: str | None) -> None:
    if trials < 0:
        raise Error(f"trials must be a whole number, not {trials!r}")
    if strategy not in ("evolution", "random"):
        raise Error(f'strategy must be "evolution" or "random", not {strategy!r}')
    if not 0 < timeout <= 86400:
        raise Error(f"timeout must be a number of seconds, up to 86400, not {timeout!r}")
    if isinstance(workers, Integral) and not 1 <= int(workers) <= 256:
        raise Error(f"workers must be from 1 to 256, not {workers}")
    if hardware is not None and isinstance(workers, Integral | None):
        raise Error("hardware is a text that chooses among a cluster's workers; pass workers= a Dask client or address")


@check_arguments
def recorded(
    x: Func | Task,
    target: str,
    work_dir: str | Path,
    threads: int | None = None,
    strict: bool = False,
    fast_math: bool = False,
) -> Schedule | None:
    """The winner that a folder holds for a func or a task on this machine, if any."""
    func, constants = x, frozenset[str]()
    if isinstance(x, Task):
        if (strict and not x.strict) or (fast_math and not x.fast_math):
            raise Error("a task carries its strict and fast_math; give `tasks` those")
        func, constants, strict, fast_math = x.func, x.constants, x.strict, x.fast_math
    if not isinstance(func, Func):
        raise Error(f"expected a func or a task, got {type(x).__name__}; a model's winners are for build")
    compiler = Compiler.create(target, threads, strict, work_dir=work_dir, fast_math=fast_math)
    found = tuned(compiler, compiler.winners, func, constants)
    return as_schedule(found, strict) if found else None
