"""One run of the tuner: the defaults, then trials where the time is, then the finals."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from refcomp.driver.records import WINNERS, Record, Records, digest
from refcomp.driver.tuned import fingerprint
from refcomp.spec.backend import Decisions
from refcomp.support import progress
from refcomp.support.errors import ScheduleError
from refcomp.tuner.cluster import Cluster
from refcomp.tuner.search import Search
from refcomp.tuner.task import Task
from refcomp.tuner.trial import Job
from refcomp.tuner.workers import Local

TRIAL, FINAL, REPLAY = ("schedule", "check", "measure"), ("schedule", "check", "compare"), ("schedule", "replay")
"""The methods of `Trial` that a worker goes through for a candidate, a finalist and a winner."""
FINALISTS = 3
PATIENCE = 100
"""After so many repeats and refusals in a row, a space counts as used up."""


@dataclass(eq=False)
class State:
    """A task, and how far its search has come."""

    task: Task
    search: Search
    default: Record
    winner: Record | None = None
    misses: int = 0
    refusal: str = ""

    def ranked(self) -> list[Record]:
        """The candidates that have been right every time, cheapest first."""
        faulty = {trial.result for trial in self.search.trials if trial.status != "ok"}
        return sorted((trial for trial in self.search.trials if trial.result not in faulty), key=lambda x: x.cost)


class Session:
    """Tunes some tasks with a `Local` or a `Cluster`. Each trial is stored as soon as it ends."""

    def __init__(self, pool: Local | Cluster, records: Records | None, threads: int | None, budget: int) -> None:
        self.pool, self.records, self.threads, self.budget = pool, records, threads, budget
        self.states: list[State] = []
        self.trials: list[Record] = []

    def _report(self, task: str) -> None:
        progress.rename(f"tuning, trial {len(self.trials)}/{max(self.budget, len(self.states))} of {task}")

    def _job(self, state: State, record: Record, rival: Record | None = None, seen: Iterable[str] = ()) -> Job:
        return Job(replace(state.task, template=None), record, self.threads, rival, frozenset(seen) - {""})

    def _keep(self, state: State, record: Record, stored: bool = False) -> None:
        if self.records and not stored:
            self.records.add(record)
        state.search.trials.append(record)
        self.trials.append(record)
        self._report(state.task.name)

    def start(self, tasks: Sequence[Task], search: Callable[[Task], Search]) -> None:
        """Try each default, and take up the stored trials of its space. Other rules or templates have other spaces."""
        self.states = [State(task, search(task), Record(task.program, self.pool.hardware, "")) for task in tasks]
        for at, default in self.pool.run([self._job(state, state.default) for state in self.states], TRIAL):
            state, task = self.states[at], tasks[at]
            first = self._candidate(state, {}) if task.template else default
            identity = getattr(task.template, "__qualname__", ""), first.result, first.offered, default.result
            state.default = replace(default, space=digest(task.program, default.hardware, dict(task.sizes), *identity))
            if task.template:
                state.default = replace(state.default, decisions={}, offered={})
                state.search.offer(first.offered)
            else:
                state.search.observe(default)
            known = self.records.read(state.default.space) if self.records else []
            # One that was stored twice, as by two tuners, counts once.
            for record in {(x.result or str(x.decisions), x.status): x for x in known}.values():
                if record.result != default.result:
                    state.search.observe(record)
                self._keep(state, record, stored=True)
            if all((record.result, record.status) != (default.result, default.status) for record in known):
                self._keep(state, state.default)
            if default.status != "ok":
                warnings.warn(f"the default schedule of {task.name} {_fate(default)}", stacklevel=3)

    def _candidate(self, state: State, wanted: dict[str, str]) -> Record:
        """What to send to a worker. A template runs here, since it may be a closure, and a worker gets its steps."""
        record = Record(state.task.program, self.pool.hardware, state.default.space, decisions=wanted)
        if not state.task.template:
            return record
        decisions = Decisions(wanted)
        try:
            made = state.task.decide(decisions)
            record = replace(record, trace=str(made.trace), result=fingerprint(made.func))
        except ScheduleError as error:
            record, state.refusal = replace(record, status="refused"), state.refusal or str(error)
        return replace(record, decisions=decisions.taken, offered=decisions.offered)

    def search(self) -> None:
        """Give each next trial to the task with the most time for each trial that it has had."""
        while len(self.trials) < self.budget and (live := [x for x in self.states if x.misses < PATIENCE]):
            time = {x: x.task.calls * (x.ranked() or [x.default])[0].cost or 1e-9 for x in live}
            # Each worker's trial goes where it could save the most, if returns diminish with a task's trials.
            shares: Counter[State] = Counter()
            for _ in range(min(self.budget - len(self.trials), max(len(self.pool.workers), 1))):
                shares[max(live, key=lambda x: time[x] / (len(x.search.trials) + shares[x]))] += 1
            batch = []
            for state, count in shares.items():
                proposed = state.search.propose(count)
                state.misses += PATIENCE * (not proposed)
                for record in (self._candidate(state, wanted) for wanted in proposed):
                    if record.status == "ok":
                        batch.append((state, record))
                    else:
                        self._observe(state, record)
            jobs = [self._job(x, record, seen=(trial.result for trial in x.search.trials)) for x, record in batch]
            for at, record in self.pool.run(jobs, TRIAL):
                self._observe(batch[at][0], record)
        for state in self.states:
            if state.refusal and len(state.search.trials) == 1 < self.budget:
                warnings.warn(f"every candidate of the template was refused, first by: {state.refusal}", stacklevel=3)

    def _observe(self, state: State, record: Record) -> None:
        state.search.observe(record)
        if record.status in ("repeat", "refused") or record.result in {x.result or None for x in state.search.trials}:
            state.misses += 1
        else:
            state.misses = 0
            self._keep(state, record)

    def finish(self) -> None:
        """Time the best, and an earlier winner, against the default. Store the first that passes its replay."""
        stored = self.records.read(WINNERS) if self.records else []
        for state in self.states:
            self._report(f"{state.task.name}: finals")
            default, tried = state.default, set[str]()
            standing = [x for x in stored if (x.program, x.hardware) == (default.program, default.hardware)][-1:]
            standing = [x for x in standing if not state.task.has_outgrown(x)]
            standing = [x for x in (*standing, default) if x.status == "ok"]
            while not state.winner:  # finalists that fail make room for the next best
                fresh = [x for x in state.ranked() if x.result not in tried][:FINALISTS]
                hopeful = [x for x in fresh if tried or x.cost < default.cost * 1.1 or default.status != "ok"]
                if not (entrants := {x.result: x for x in (*standing, *hopeful) if x.result not in tried}):
                    break
                tried |= entrants.keys()
                state.winner = self._final(state, list(entrants.values()))
            wrong = {x.result for x in state.search.trials if x.status == "wrong"}
            withdrawn = [replace(x, status="wrong") for x in standing if x.space == WINNERS and x.result in wrong]
            if self.records:
                self.records.add(*[state.winner] if state.winner else withdrawn)

    def _final(self, state: State, entrants: Sequence[Record]) -> Record | None:
        default = state.default
        done = [record for _, record in self.pool.run([self._job(state, x, rival=default) for x in entrants], FINAL)]
        # Failures come first, so that all are recorded before a winner ends the loop. The default wins a tie.
        for record in sorted(done, key=lambda x: (x.status == "ok", x.cost, x.result != default.result)):
            if record.status == "ok":
                ((_, record),) = self.pool.run([self._job(state, record)], REPLAY)
            if record.status == "ok":
                if record.message:
                    warnings.warn(f"the replay of the winner of {state.task.name} is {record.message}", stacklevel=4)
                return replace(record, space=WINNERS, cost=record.cost * (default.cost or 1))
            warnings.warn(f"a finalist of {state.task.name} {_fate(record)}", stacklevel=4)
            self._keep(state, replace(record, space=default.space, cost=0))
        return None


def _fate(record: Record) -> str:
    return f"{'is wrong' if record.status == 'wrong' else record.status}: {record.message}"
