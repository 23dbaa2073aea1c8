"""The record of a schedule's steps, as Python and as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from refcomp.spec.ir import Func
from refcomp.spec.node import Printable
from refcomp.support.errors import ScheduleError

VERSION = 1
HEADER = "# refcomp trace "


class Steps(Protocol):
    """What a trace needs of a Schedule."""

    def run(self, text: str) -> None: ...


def step_text(name: str, args: Sequence[str], named: Mapping[str, str], results: str) -> str:
    """One step as a line of Python."""
    given = ", ".join([*args, *(f"{key}={value}" for key, value in named.items())])
    return f"{results} = sch.{name}({given})" if results else f"sch.{name}({given})"


@dataclass(frozen=True)
class Step:
    """One call. Arguments are Python text, and `results` is the text left of its `=`, if it has one."""

    name: str
    args: tuple[str, ...]
    named: Mapping[str, str]
    results: str
    func: Func
    """The program after the step."""
    exact: bool = True
    query: bool = False
    replayed: bool = False
    """Whether the interpreter compared the programs before and after."""

    def __str__(self) -> str:
        return step_text(self.name, self.args, self.named, self.results)


@dataclass(frozen=True)
class Trace(Printable):
    """The steps that lead from `start` to a schedule's program. Iterating gives those that are not queries."""

    start: Func
    steps: tuple[Step, ...] = ()

    def __iter__(self) -> Iterator[Step]:
        return (step for step in self.steps if not step.query)

    def __len__(self) -> int:
        return sum(not step.query for step in self.steps)

    def __str__(self) -> str:
        return "\n".join([f"{HEADER}{VERSION}", *map(str, self.steps)])

    def to_json(self) -> str:
        """The steps as JSON text, which `Schedule.run` reads."""
        fields = ("name", "args", "named", "results")
        steps = [{field: getattr(step, field) for field in fields} for step in self.steps]
        return json.dumps({"refcomp_trace": VERSION, "steps": steps})

    def apply_to_schedule(self, sch: Steps, remove_postproc: bool = False) -> None:
        """Take the same steps in another schedule."""
        if not hasattr(sch, "trace"):
            raise ScheduleError(f"a trace applies to a Schedule, not {type(sch).__name__}")
        sch.run(str(self))

    def as_python(self, remove_postproc: bool = False) -> list[str]:
        """A line for each step."""
        return list(map(str, self.steps))
