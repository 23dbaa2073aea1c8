"""A program and the steps taken on it, each of them proved and replayed."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from random import Random
from typing import Any, get_args

from refcomp.analysis import check_func
from refcomp.analysis.faults import check_races
from refcomp.schedule import reader
from refcomp.schedule.arguments import Invocation
from refcomp.schedule.handles import Handle, Handles, Sample, key_of
from refcomp.schedule.invariants import INVARIANTS
from refcomp.schedule.primitive import Edit, Location, Made, Place, Primitive, Refusal
from refcomp.schedule.primitives import (
    annotating,
    blocking,
    caches,
    inlining,
    layouts,
    loops,
    padding,
    placement,
    queries,
    reductions,
    reuse,
    tensors,
)
from refcomp.schedule.primitives.operands import scratch_only
from refcomp.schedule.trace import Step, Trace
from refcomp.spec.identifiers import identifier
from refcomp.spec.ir import For, Func
from refcomp.spec.limits import bounded
from refcomp.spec.text import as_program
from refcomp.spec.validity import validate
from refcomp.support import display
from refcomp.support.errors import InvalidProgram, ScheduleError
from refcomp.support.locks import compiling, lazy_import
from refcomp.support.signatures import check_arguments

FAMILIES = (
    loops,
    placement,
    inlining,
    caches,
    reductions,
    layouts,
    padding,
    reuse,
    tensors,
    blocking,
    annotating,
    queries,
)
PRIMITIVES: Mapping[str, Primitive] = {
    found.name: found
    for family in FAMILIES
    for found in vars(family).values()
    if isinstance(found, Primitive) and found.edit.__module__ == family.__name__
}
ALIASES = {"get_block": "get_sblock"}


class Schedule:
    """A func under transformation, with TVM's methods. A step that is refused leaves it as it was.

    With `replay`, the interpreter checks each step after its proof, if that is quick. With `strict`, a step that rounds
    is refused. `seed` is for the sampling steps. TVM's other options are accepted and ignored.
    """

    within_build = False
    """Whether a rule or the tuner takes the steps. Those keep the parameters, and a replay may take any time."""

    @check_arguments
    def __init__(
        self,
        mod: Func | Mapping[str, object],
        *,
        replay: bool = True,
        strict: bool = False,
        seed: int | None = None,
        debug_mask: object = None,
        error_render_level: object = None,
        enable_check: object = None,
    ) -> None:
        self.replay, self.strict = replay, strict
        self.seed(seed)
        self._module = dict(mod) if isinstance(mod, Mapping) and mod else {"main": mod}
        self._traces: dict[str, Trace] = {}
        """Those of the funcs that were worked on before."""
        self._handles = Handles()
        funcs = [name for name, found in self._module.items() if isinstance(found, Func)] or list(self._module)
        self._open("main" if "main" in funcs else funcs[0])

    def _open(self, name: str) -> None:
        found = self._module[name]
        if not isinstance(found, Func) or found.lowered:
            what = "a lowered one" if isinstance(found, Func) else f"a {type(found).__name__}"
            raise ScheduleError(f"a Schedule takes a func, or a module of funcs, not {what}")
        validate(found := found if name == "main" else found.but(name=identifier(name)))
        # Default rules skip the proof of bounds, since lowering guards any access that is not proved in bounds.
        (check_func if self.replay else check_races)(found)
        self._name, self.trace = name, self._traces.get(name, Trace(found))
        self._handles.forget_places()

    @check_arguments
    def work_on(self, func_name: str) -> None:
        """Turn to another func of the module. Each func has its own trace, and earlier handles end here."""
        if func_name in self._module and func_name != self._name:
            self._traces[self._name], self._module[self._name] = self.trace, self.func
            self._open(func_name)
        elif func_name not in (self._name, self.func.name):
            raise ScheduleError(f"work_on: the module has no {func_name!r}; it has {', '.join(self._module)}")

    @property
    def func(self) -> Func:
        """The program now."""
        return self.trace.steps[-1].func if self.trace.steps else self.trace.start

    @property
    def mod(self) -> Any:
        """The module now. A func stands for the module that holds it alone."""
        return as_program(self._module | {self._name: self.func})

    @property
    def exact(self) -> bool:
        """Whether every step so far has kept the bits."""
        return all(step.exact for step in self.trace)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Each primitive is a method."""
        if (found := PRIMITIVES.get(ALIASES.get(name, name))) is None:
            raise AttributeError(f"a Schedule has no step {name!r}")
        method = partial(self._take, found)
        method.__doc__ = found.edit.__doc__
        return method

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *PRIMITIVES, *ALIASES]

    def __str__(self) -> str:
        return str(self.func)

    def _repr_html_(self) -> str:
        return display.HTML["Schedule"](self)

    def show(self) -> None:
        """Print the program and the steps."""
        print(self.func, self.trace, sep="\n\n")

    def copy(self) -> Schedule:
        """A schedule that goes on from here by itself. Handles made so far serve both."""
        other = object.__new__(type(self))
        vars(other).update({name: value if name == "trace" else copy.copy(value) for name, value in vars(self).items()})
        return other

    def seed(self, seed: int | None) -> None:
        """Restart the sampling steps' random numbers."""
        if not isinstance(seed, Integral | None):
            raise ScheduleError(f"a seed is an integer, not {reprlib.repr(seed)}")
        self._random = Random(None if seed is None else int(seed))

    def fork_seed(self) -> int:
        """A seed drawn from this schedule's random numbers."""
        return self._random.randrange(1, 2**31 - 1)

    def enter_postproc(self) -> None:
        """Nothing: TVM's traces mark with this where their search ends."""

    def get(self, handle: Handle | str | int | None) -> Any:
        """The loop, block or number that a handle stands for now."""
        try:
            if isinstance(handle, Handle | str):
                return self._handles.resolve(self.func, handle, get_args(Place))
            return handle and int(handle)
        except (Refusal, TypeError, ValueError) as refusal:
            raise ScheduleError(f"get({handle!r}): {refusal}") from None

    def remove_rv(self, handle: Handle) -> None:
        """End a handle."""
        self._handles.forget(handle)

    def can_decompose_padding(self, block: Handle | str, loop: Handle | str) -> bool:
        """Whether `decompose_padding` would be accepted."""
        try:
            return bool(self.copy().decompose_padding(block, loop))
        except ScheduleError:
            return False

    def run(self, text: str | Trace) -> None:
        """Take the steps of a trace, or of its Python or JSON text. If one fails, none is taken."""
        if not isinstance(text, str | Trace):
            raise ScheduleError(f"run takes a trace or its text, not a {type(text).__name__}")
        # The steps are taken in a copy, whose state becomes this one's only if all are accepted.
        attempt = self.copy()
        names = [*PRIMITIVES, *ALIASES, "enter_postproc"]
        try:
            reader.run(str(text), {name: getattr(attempt, name) for name in names})
        except InvalidProgram as error:
            raise ScheduleError(str(error)) from None
        vars(self).update(vars(attempt))

    @compiling()
    @bounded()
    def _take(self, primitive: Primitive, /, *args: object, **named: object) -> object:
        """Every step goes through here: edit, prove, replay, and only then record."""
        call = Invocation(primitive, before := self.func, args, named)
        try:
            if (result := call.apply(self._handles, self._random)).func != before:
                self._prove(before, result)
        except (Refusal, InvalidProgram) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(f"The {error}.", "Give a value that fits.")
            raise ScheduleError(call.explain(refusal), refusal.rule) from None
        what = f"{primitive.name}({', '.join(map(repr, args))})"
        replayed = self.replay and result.func != before and self._replay(before, result, what)
        if primitive in (queries.get_sblock, queries.get_loop) and isinstance(result.made, Place):
            return self._look_up(result.made)
        texts, keywords = call.written(self._label)
        if result.decision is not None:  # so that the trace gives the same program again
            keywords["decision"] = repr(result.decision)
        return self._record(primitive, texts, keywords, result, replayed)

    def _replay(self, before: Func, result: Edit, what: str) -> bool:
        with lazy_import():  # default rules do not pay for importing it
            from refcomp import gate
        replay = gate.replay if self.within_build else gate.replay_if_quick
        return bool(replay(before, result.replayed or result.func, not result.rounds, what))

    def _prove(self, before: Func, result: Edit) -> None:
        for invariant in INVARIANTS:
            invariant(before, result.func)
        if self.within_build:
            for param in set(before.params) - set(result.func.params):
                scratch_only(before, param)
        if result.rounds and self.strict:
            remedy = "Leave it out, or drop strict=True."
            raise Refusal("This step changes how results are rounded.", remedy, "strict", "to keep the bits")

    def _record(
        self, primitive: Primitive, args: tuple[str, ...], named: dict[str, str], result: Edit, replayed: bool = False
    ) -> object:
        """Add a step to the trace, and return handles for what it made."""
        if result.func is not self.func:
            self._handles.follow(result)
        made: object
        if isinstance(result.made, Made):
            labels = getattr(made := self._handles.handle(result.made), "label", "")
        else:
            made = handles = list(map(self._handles.handle, result.made))
            labels = ", ".join(getattr(each, "label", "_") for each in handles) + "," * (len(handles) == 1)
        step = Step(primitive.name, args, named, labels, result.func, not result.rounds, primitive.query, replayed)
        self.trace = Trace(self.trace.start, (*self.trace.steps, step))
        return made

    def _look_up(self, place: Place) -> object:
        """Record the step that finds a place by the name that it has now."""
        query = queries.get_loop if isinstance(place, For) else queries.get_sblock
        return self._record(query, (repr(key_of(place)[1] or "root"),), {}, Edit(self.func, place))

    def _label(self, found: Place | Sample) -> str:
        """What the trace calls an argument. One that was given by name is looked up in a step of its own."""
        if not isinstance(found, Sample | Location) and found not in self._handles:
            self._look_up(found)
        return self._handles.label(found)
