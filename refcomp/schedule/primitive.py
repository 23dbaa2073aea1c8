"""What a primitive is: named conditions, then an edit."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Generic, ParamSpec, TypeVar, get_type_hints

from refcomp.spec.ir import Block, For, Func
from refcomp.support.errors import ScheduleError

P = ParamSpec("P")
T = TypeVar("T")


class Location(StrEnum):
    """What `sample_compute_location` may choose besides a loop."""

    ROOT = "root"
    INLINE = "inline"


Place = For | Block | Func | Location
"""What a user can hold a handle to. The func stands for TVM's root block."""
Made = Place | int | None


class Refusal(ScheduleError):
    """A step cannot be taken. The Schedule adds the step and its place, to make the message that a user sees."""

    def __init__(self, witness: object, remedy: str, rule: str = "argument", wants: str = "valid arguments") -> None:
        super().__init__(f"{witness} {remedy}", rule)
        self.witness, self.remedy, self.wants = witness, remedy, wants


@dataclass
class Condition(Generic[P]):
    """Something that a step needs. `test` gives a witness against it, or None; its docstring says what it means."""

    test: Callable[P, object]
    name: str
    meaning: str
    wants: str
    remedy: str

    def __call__(self, *args: P.args, **named: P.kwargs) -> None:
        """Refuse the step unless the condition holds."""
        if witness := self.test(*args, **named):
            raise Refusal(witness, self.remedy, self.name, self.wants)


def condition(wants: str, remedy: str) -> Callable[[Callable[P, object]], Condition[P]]:
    """Declare a condition. `wants` ends the sentence "this step needs ..."."""
    return lambda test: Condition(test, test.__name__, inspect.getdoc(test) or "", wants, remedy)


@dataclass(frozen=True)
class Edit:
    """What a step did: the func after it, the loops, blocks or numbers that it returns, and blocks' new names."""

    func: Func
    made: Made | Sequence[Made] = None
    rounds: bool = False
    renamed: Mapping[str, str] = field(default_factory=dict)
    decision: int | list[int | None] | None = None
    """What a sampling step chose, for its trace to give again."""
    replayed: Func | None = None
    """If the step changed the parameters: `func` behind the old ones, which can be compared with the func before."""


@dataclass(frozen=True)
class Primitive:
    """A pure function from a func and arguments to an edit. A query changes nothing; `exact` ones never round."""

    edit: Callable[..., Func | Edit]
    needs: Sequence[Condition]
    exact: bool
    query: bool
    made_of: Sequence[Primitive] = ()

    @property
    def name(self) -> str:
        return self.edit.__name__

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.edit)

    @cached_property
    def types(self) -> dict[str, object]:
        """The type of each parameter, which says how a user's argument is read."""
        return get_type_hints(self.edit)

    def __call__(self, *args: object, **named: object) -> Edit:
        result = self.edit(*args, **named)
        return result if isinstance(result, Edit) else Edit(result)


def primitive(
    needs: Iterable[Condition] = (), exact: bool = True, query: bool = False, made_of: Sequence[Primitive] = ()
) -> Callable[[Callable[..., Func | Edit]], Primitive]:
    """Declare a primitive, with every condition that can refuse it but those of the steps that it is `made_of`."""
    return lambda edit: Primitive(edit, tuple({need.name: need for need in needs}.values()), exact, query, made_of)


def first_accepted(attempts: Iterable[Callable[[], T]]) -> T:
    """The result of the first attempt that is not refused. If all are, the first refusal stands.

    A step that must build loops guesses them, the plainest first. Each guess is proved, so a wrong one does no harm.
    """
    refusals = []
    for attempt in attempts:
        try:
            return attempt()
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]
