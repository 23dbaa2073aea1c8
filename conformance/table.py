"""Which operators, primitives and instructions the cases ran on each target. A whole run fails if one had no case."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest

from conformance.runner import case_ids
from refcomp.ops import OPERATORS
from refcomp.schedule.schedule import PRIMITIVES
from refcomp.spec.instructions import INSTRUCTIONS

SUBJECTS = {"operators": OPERATORS, "primitives": PRIMITIVES, "instructions": INSTRUCTIONS}
FAILED, PASSED, INTERPRETED, UNFIT, NOT_RUN, NO_CASE = "FAILED", "passed", "interpreted", "n/a", "not run", "NO CASE"
ORDER = FAILED, PASSED, INTERPRETED, UNFIT, NOT_RUN, NO_CASE
"""Of the marks that a subject's cases earn, it shows the first."""


def observation(machine, case_id):
    """What one test did on its machine, in the plain types that a report carries between processes."""
    seen = {state: sorted(getattr(machine, state)) for state in ("built", "ran", "unfit")}
    return {"target": machine.spelling, "absent": machine.absent, "case": case_id, **seen}


def markdown(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
    return [header, f"|{'|'.join('-' * (width + 2) for width in widths)}|", *lines]


def tally(marks):
    counts = Counter(marks)
    return ", ".join(f"{counts[mark]} {mark}" for mark in ORDER if counts[mark])


class Column:
    """One target's results."""

    def __init__(self):
        self.absent, self.tests, self.cases, self.marks = None, [], set(), defaultdict(set)

    def add(self, outcome, seen):
        self.absent = seen["absent"]
        mark = {"failed": FAILED, "skipped": UNFIT, "passed": INTERPRETED if self.absent else PASSED}[outcome]
        self.tests.append(mark)
        self.cases.add(seen["case"])
        for subject in seen["built" if mark == FAILED else "ran"]:
            self.marks[tuple(subject)].add(mark)
        for subject in seen["unfit"]:
            self.marks[tuple(subject)].add(UNFIT)

    def by_name(self, kind):
        """Only a run of every case can tell that something has none."""
        lacking = NO_CASE if self.cases >= case_ids() | INSTRUCTIONS.keys() else NOT_RUN
        return {name: min(self.marks[kind, name], key=ORDER.index, default=lacking) for name in sorted(SUBJECTS[kind])}


class Table:
    """A pytest plug-in. It reads only the tests' reports, so it sees the same with any number of processes."""

    def __init__(self, path):
        self.path, self.columns = path, defaultdict(Column)

    def pytest_runtest_logreport(self, report):
        if seen := getattr(report, "conformance", None):
            self.columns[seen["target"]].add(report.outcome, seen)

    def marked(self, mark):
        """A line for each target and kind of subject that has some with this mark."""
        for target, column in sorted(self.columns.items()):
            for kind in SUBJECTS:
                if names := [name for name, found in column.by_name(kind).items() if found == mark]:
                    yield f"{mark} on {target}, among the {kind}: {', '.join(names)}"

    def summary(self):
        rows = [
            [target, tally(column.tests), *(tally(column.by_name(kind).values()) for kind in SUBJECTS)]
            for target, column in sorted(self.columns.items())
        ]
        caveats = [
            f"{target}: NONE ON HARDWARE. They were compiled, and their lowered programs interpreted ({column.absent})"
            for target, column in sorted(self.columns.items())
            if column.absent
        ]
        return [*markdown([["target", "tests", *SUBJECTS], *rows]), *[""] * bool(caveats), *caveats]

    def in_full(self):
        lines, targets = [], sorted(self.columns)
        for kind, names in SUBJECTS.items():
            marks = [self.columns[target].by_name(kind) for target in targets]
            lines += [*markdown([[kind, *targets], *([x, *(each[x] for each in marks)] for x in sorted(names))]), ""]
        return lines

    def pytest_sessionfinish(self, session):
        if self.path not in (None, "-"):
            Path(self.path).write_text("\n".join([*self.in_full(), *self.summary(), ""]), "utf-8")
        if any(self.marked(NO_CASE)) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.columns:
            terminalreporter.section("conformance")
            for line in self.in_full() * (self.path == "-") + self.summary():
                terminalreporter.line(line)
            for line in *self.marked(FAILED), *self.marked(NO_CASE):
                terminalreporter.line(line, red=True, bold=True)
            if any(self.marked(NO_CASE)):
                terminalreporter.line("THE RUN FAILS for want of those cases: see CONTRIBUTING.md", red=True, bold=True)
