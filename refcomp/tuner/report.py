"""What tuning found: the winners, a table and a plot."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from refcomp.driver.records import Record
from refcomp.driver.tuned import restore
from refcomp.schedule import Schedule
from refcomp.support.errors import CompilerBug, Error, TargetError
from refcomp.support.extras import lacking
from refcomp.support.tables import duration, table
from refcomp.tuner.task import Task, as_schedule


@dataclass(frozen=True)
class Result:
    """One task's outcome. A cost is that of one call, and is None where no such kernel was right."""

    task: Task
    trials: Sequence[Record]
    default_cost: float | None
    winner: Record | None

    @property
    def cost(self) -> float | None:
        return self.winner.cost if self.winner else None

    @cached_property
    def best(self) -> Schedule:
        """The winner's steps."""
        task = self.task
        if self.winner is None:
            cause = next((trial.message for trial in self.trials if trial.message), "")
            kind = TargetError if cause.startswith("TargetError") else Error  # a record stores "Class: message"
            wrong = any(trial.status == "wrong" for trial in self.trials)
            raise (CompilerBug if wrong else kind)(f"no candidate of {task.name} passed; the first: {cause}")
        return as_schedule(restore(task.compiler, task.func, task.constants, self.winner), task.strict)


@dataclass(frozen=True, repr=False)
class Tuning:
    """A result for each task, and all the trials in order. `unit` is seconds or instructions. Print it for a table."""

    results: Sequence[Result]
    trials: Sequence[Record]
    hardware: str
    unit: str

    @property
    def best(self) -> Schedule:
        """The winner for a func."""
        if len(self.results) != 1:
            raise Error(f"there are {len(self.results)} tasks; read `results`, or give the same work_dir to build")
        return self.results[0].best

    def _row(self, trials: Sequence[Record], default: float | None, best: float | None) -> list[object]:
        text = duration if self.unit == "seconds" else "{:,.0f}".format
        faults = ", ".join(f"{n} {x}" for x, n in Counter(x.status for x in trials if x.status != "ok").items())
        costs = ["none" if cost is None else text(cost) for cost in (default, best)]
        return [len(trials), *costs, f"{default / best:.2f}x" if default and best else "", faults]

    def __repr__(self) -> str:
        results = sorted(self.results, key=lambda x: -x.task.calls * (x.default_cost or 0))
        rows = [[x.task.name, x.task.calls, *self._row(x.trials, x.default_cost, x.cost)] for x in results]
        both = [(x.task.calls * x.default_cost, x.task.calls * x.cost) for x in results if x.default_cost and x.cost]
        if len(both) > 1:
            rows.append(["all", "", *self._row(self.trials, sum(x for x, _ in both), sum(x for _, x in both))])
        text = table(("task", "calls", "trials", "default", "best", "gain", "rejected"), rows, width=120)
        return f"{text}Costs are {'times' if self.unit == 'seconds' else self.unit} on {self.hardware}."

    def history(self) -> list[float]:
        """After each trial, the least cost so far of all the tasks' calls. It is infinite until each has one."""
        calls = {x.task.program: x.task.calls for x in self.results if x.winner}
        faulty = {x.result for x in self.trials if x.status != "ok"}
        least, found = dict.fromkeys(calls, math.inf), []
        for trial in self.trials:
            if trial.result not in faulty and trial.program in least:
                least[trial.program] = min(least[trial.program], trial.cost)
            found.append(sum(calls[program] * cost for program, cost in least.items()))
        return found

    def plot(self, path: str | Path) -> None:
        """Draw `history` into a file, in the format that its name ends in."""
        try:
            from matplotlib.figure import Figure  # it is optional
        except ImportError:
            raise Error(lacking("a plot", "tune")) from None
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.step(range(1, len(self.trials) + 1), self.history(), where="post", label="best so far")
        if len(self.results) == 1:
            costs = [x.cost if x.status == "ok" else math.nan for x in self.trials]
            axes.plot(range(1, len(costs) + 1), costs, ".", color="grey", label="each trial")
        axes.set(xlabel="trial", ylabel=self.unit, title=self.hardware, yscale="log")
        axes.legend()
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise Error(f"cannot write the plot to {path}: {error}") from None
