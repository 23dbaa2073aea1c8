"""A program and the steps taken on it, each of them proved and replayed."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from random import Random
from typing import Any

import refcomp
from refcomp.analysis import check_func
from refcomp.analysis.faults import check_races
from refcomp.schedule import arguments, reader
from refcomp.schedule.arguments import Handle, Sample
from refcomp.schedule.handles import Handles, key_of
from refcomp.schedule.invariants import INVARIANTS
from refcomp.schedule.primitive import Edit, Primitive, Refusal
from refcomp.schedule.primitives import (
    caches,
    inlining,
    layouts,
    loops,
    notes,
    padding,
    pipelines,
    placement,
    queries,
    reductions,
    reuse,
    tensors,
)
from refcomp.schedule.primitives.placement import Location
from refcomp.schedule.refusals import explain
from refcomp.schedule.trace import Step, Trace
from refcomp.spec.identifiers import identifier
from refcomp.spec.ir import For, Func
from refcomp.spec.limits import bounded
from refcomp.spec.text import as_program
from refcomp.spec.validity import validate
from refcomp.support.errors import InvalidProgram, ScheduleError
from refcomp.support.locks import compiling, lazy_import
from refcomp.support.signatures import check_arguments

FAMILIES = (loops, placement, inlining, caches, reductions, layouts, padding, reuse, tensors, pipelines, notes, queries)
PRIMITIVES: Mapping[str, Primitive] = {
    found.name: found
    for family in FAMILIES
    for found in vars(family).values()
    if isinstance(found, Primitive) and found.edit.__module__ == family.__name__
}
ALIASES = {"get_block": "get_sblock"}


class Schedule:
    """A func under transformation, with TVM's methods. A step that is refused leaves it as it was.

    With `replay`, the interpreter checks each step after its proof. With `strict`, a step that rounds is refused.
    `seed` is for the sampling steps. TVM's other options are accepted and ignored: no check can be turned off.
    """

    @check_arguments
    def __init__(
        self,
        mod: Func | Mapping[str, Any],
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
        self._parked: dict[str, Trace] = {}
        self._handles = Handles()
        funcs = [name for name, found in self._module.items() if isinstance(found, Func)] or list(self._module)
        self._open("main" if "main" in funcs else funcs[0])

    def _open(self, name: str) -> None:
        found = self._module[name]
        if not isinstance(found, Func) or found.lowered:
            what = "a lowered one" if isinstance(found, Func) else f"a {type(found).__name__}"
            raise ScheduleError(f"a Schedule takes a func, or a module of funcs, not {what}")
        validate(found := found if name == "main" else found.but(name=identifier(name)))
        (check_func if self.replay else check_races)(found)  # lowering guards any access that is not proved in bounds
        self._name, self.trace = name, self._parked.get(name, Trace(found))
        self._handles.forget_places()

    @check_arguments
    def work_on(self, func_name: str) -> None:
        """Turn to another func of the module. Each func has its own trace, and handles do not outlast the turn."""
        if func_name in self._module and func_name != self._name:
            self._parked[self._name], self._module[self._name] = self.trace, self.func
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
        return refcomp.debug.notebook(self)  # a notebook calls this, so it cannot live in the layer that draws the page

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

    def get(self, handle: Any) -> Any:
        """The loop, block or number that a handle stands for now."""
        try:
            if isinstance(handle, Handle | str):
                return self._resolve(handle, arguments.PLACES)
            return handle and int(handle)
        except (Refusal, TypeError, ValueError) as refusal:
            raise ScheduleError(f"get({handle!r}): {refusal}") from None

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
        attempt = self.copy()
        names = [*PRIMITIVES, *ALIASES, "enter_postproc"]
        try:
            reader.run(str(text), {name: getattr(attempt, name) for name in names})
        except InvalidProgram as error:
            raise ScheduleError(str(error)) from None
        vars(self).update(vars(attempt))

    def _resolve(self, given: Handle | str, kinds: tuple[type, ...]) -> Any:
        return self._handles.resolve(self.func, given, kinds)

    @compiling()
    @bounded()
    def _take(self, primitive: Primitive, /, *args: Any, **named: Any) -> Any:
        before = self.func
        values: dict[str, Any] = {}
        try:
            hidden = (before, self._random) if "random" in primitive.signature.parameters else (before,)
            given, values = self._read(primitive, hidden, args, named)
            bound = primitive.signature.bind_partial()
            bound.arguments.update(values)
            result = primitive(*bound.args, **bound.kwargs)
            if result.func != before:
                self._prove(before, result)
        except (Refusal, InvalidProgram) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(f"The {error}.", "Give a value that fits.")
            raise ScheduleError(explain(primitive, [*args, *named.values()], values, refusal), refusal.rule) from None
        if self.replay and result.func != before:
            with lazy_import():  # default rules do not pay for importing it
                from refcomp.gate import replay
            replay(before, result.func, not result.rounds, f"{primitive.name}({', '.join(map(repr, args))})")
        return self._record(primitive, given, values, result)

    def _read(
        self, primitive: Primitive, hidden: tuple[Any, ...], args: Any, named: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The user's arguments by parameter, as given and as read."""
        params = list(primitive.signature.parameters.values())
        usage = f"Call {primitive.name}({', '.join(param.name for param in params[len(hidden) :])})."
        try:
            given = dict(primitive.signature.bind(*hidden, *args, **named).arguments)
        except TypeError as error:
            raise Refusal(f"The call has the wrong arguments: {error}.", usage) from None
        values = {param.name: given.pop(param.name) for param in params[: len(hidden)]}
        for name, value in given.items():
            hint = primitive.types[name]
            if primitive.signature.parameters[name].kind is params[0].VAR_POSITIONAL:
                hint = tuple[hint, ...]  # type: ignore[valid-type]
            try:
                values[name] = arguments.read(value, hint, self._resolve)
            except (arguments.Unfit, RecursionError):
                raise Refusal(f"{name} is {reprlib.repr(value)}.", f"Give {arguments.wording(hint)}.") from None
        return given, values

    def _prove(self, before: Func, result: Edit) -> None:
        for invariant in INVARIANTS:
            invariant(before, result.func)
        if result.rounds and self.strict:
            raise Refusal(
                "This step changes how results are rounded.",
                "Leave it out, or drop strict=True.",
                "strict",
                "to keep the bits",
            )

    def _record(self, primitive: Primitive, given: dict[str, Any], values: dict[str, Any], result: Edit) -> Any:
        """Add a step to the trace, and return handles for what it made."""
        if primitive in (queries.get_sblock, queries.get_loop):
            texts = {"name": repr(key_of(result.made)[1] or "root")}
        else:
            texts = {name: arguments.text(given[name], values[name], self._label) for name in given}
        if result.decision is not None:
            texts["decision"] = repr(result.decision)
        if result.func is not self.func:
            self._handles.follow(result)
        if isinstance(result.made, list):
            made = list(map(self._handles.handle, result.made))
            labels = ", ".join(getattr(each, "label", "_") for each in made) + ("," if len(made) == 1 else "")
        else:
            made = self._handles.handle(result.made)
            labels = getattr(made, "label", "")
        args, named = _as_call(primitive, texts)
        step = Step(primitive.name, args, named, labels, result.func, not result.rounds, primitive.query)
        self.trace = Trace(self.trace.start, (*self.trace.steps, step))
        return made

    def _label(self, found: Any) -> str:
        """What the trace calls an argument. One that was given by name is looked up in a step of its own."""
        if not isinstance(found, Sample | Location) and found not in self._handles:
            query = queries.get_loop if isinstance(found, For) else queries.get_sblock
            self._record(query, {}, {}, Edit(self.func, found))
        return self._handles.label(found)


def _as_call(primitive: Primitive, texts: Mapping[str, str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Arguments by position and by name, the way that TVM's traces write them."""
    args = []
    named: dict[str, str] = {}
    for name, param in primitive.signature.parameters.items():
        if param.kind is param.VAR_POSITIONAL and name in texts:
            args.append(texts[name].strip("(,)"))
        elif name in texts and not named and param.default is param.empty and name != "factors":
            args.append(texts[name])
        elif name in texts:
            named[name] = texts[name]
    return tuple(args), named
