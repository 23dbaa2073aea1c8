"""The protocol that every back end implements, found through the `refcomp.backends` entry point."""

from __future__ import annotations

import ctypes
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from refcomp.spec.expr import Var
from refcomp.spec.ir import Func

ARENA_ALIGNMENT = 256
Choice = TypeVar("Choice")
Array = np.ndarray
"""NumPy's array, or a back end's own with the same interface."""
Sizes = Mapping[str, int]
"""The values of size parameters, by name."""


@dataclass(frozen=True)
class Target:
    """A machine to compile for. A back end subclasses it with what its rules read; its fields key the cache."""

    name: str
    features: frozenset[str] = frozenset()

    @property
    def arena_alignment(self) -> int:
        """In bytes, of each tensor in a plan's arena."""
        return ARENA_ALIGNMENT


@dataclass
class Decisions:
    """A tuner's choice for some knobs, each by its text. It notes every knob that it is asked about."""

    wanted: Mapping[str, str] = field(default_factory=dict)
    offered: dict[str, list[str]] = field(default_factory=dict, repr=False)
    taken: dict[str, str] = field(default_factory=dict, repr=False)

    def __hash__(self) -> int:
        return hash(frozenset(self.wanted.items()))

    @property
    def are_for_rules(self) -> bool:
        """Whether the knobs are those of default rules, as `Options.for_rule` names them, and not a template's."""
        return any(re.match(r"\w+\.\w+\.\w", name) for name in self.wanted)

    def take(self, name: str, choices: Iterable[Choice]) -> Choice:
        """The choice that is wanted, or the first if that is not among them."""
        by_text: dict[str, Choice] = {}
        for choice in choices:
            by_text.setdefault(str(choice), choice)
        self.offered[name] = list(by_text)
        self.taken[name] = self.wanted[name] if self.wanted.get(name) in by_text else self.offered[name][0]
        return by_text[self.taken[name]]


@dataclass(frozen=True)
class Chains:
    """The most terms of a plain sum, and of a dot product, that a back end takes as one chain, to order as it likes."""

    sum: int = 0
    dot: int = 0


@dataclass(frozen=True)
class Options:
    """What default rules may assume. `constants` names the parameters whose contents are known at build time."""

    strict: bool = False
    check: bool = False
    constants: frozenset[str] = frozenset()
    decisions: Decisions | None = None
    scope: str = ""
    """What the names of knobs start with: the stage and the rule at hand."""
    fast_math: bool = False
    """Whether a rule may mix unrelated values, narrow the range, or let the order of a sum follow the shapes."""
    trial: Callable[[Func], None] = field(default=lambda func: None, compare=False, repr=False)
    """Call it on what a rule made. It raises a ScheduleError if that is known not to build, and the rule must go."""

    def for_rule(self, stage: str, rule: str) -> Options:
        """The options for one rule on one stage. Tuning records store its knobs as `stage.rule.knob`."""
        return replace(self, scope=f"{stage}.{rule}.")

    def knob(self, name: str, choices: Iterable[Choice]) -> Choice:
        """A decision that the tuner may make. Outside tuning it is the first choice, and the rest are not read.

        A choice is known by its `str`, which must be the same in every process. The tuner learns from its numbers.
        """
        return self.decisions.take(self.scope + name, choices) if self.decisions else next(iter(choices))


@dataclass(frozen=True)
class Outcome:
    """What a rule did to a stage, or why it declined. A remark on the whole func has neither a stage nor a rule."""

    detail: str
    stage: str = ""
    rule: str = ""
    declined: bool = False

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.stage, self.rule, "declined" * self.declined, self.detail)))


Report = Mapping[str, Sequence[Outcome]]
"""The outcomes of each kernel, by its name."""


def report_text(report: Report) -> str:
    """What a user reads in `kernel.report`."""
    return "\n".join(f"{name}: {outcome}" for name, outcomes in report.items() for outcome in outcomes)


@dataclass(frozen=True)
class Scheduled:
    """A func after the default rules, and the outcome of each rule that was tried. A plain line is a remark."""

    func: Func
    report: tuple[Outcome | str, ...] = ()
    trace: Any = field(default=None, compare=False, repr=False)
    """The steps that the rules took, where they were taken in this process."""

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        """The report, with each plain line as an outcome."""
        return tuple(line if isinstance(line, Outcome) else Outcome(line) for line in self.report)


@dataclass(frozen=True)
class Pass:
    """One lowering pass. An `exact` one keeps the bits; any other keeps the value over the reals.

    One that prepares a func for the emitter is `on_lowered`: it also runs on a func that arrives lowered, which may
    have been written by hand, or lowered for another machine or by another release.
    """

    name: str
    run: Callable[[Func], Func]
    exact: bool = True
    on_lowered: bool = False


@dataclass(frozen=True)
class Slot:
    """Where a buffer lives: `at` is an argument's position, a constant's position, or a byte offset in the arena."""

    space: Literal["argument", "constant", "arena"]
    at: int


@dataclass(frozen=True)
class Step:
    """A call of a lowered func, with a slot for each of its parameters and then for each of its scratch buffers."""

    func: Func
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Branch:
    """Runs `then` if the bool in a slot is true, and else `otherwise`."""

    slot: Slot
    then: Steps
    otherwise: Steps


@dataclass(frozen=True)
class Loop:
    """Runs `body` for as long as the bool in a slot is true."""

    slot: Slot
    body: Steps


@dataclass(frozen=True)
class BindSize:
    """Gives a size parameter the int64 in a slot. Memory is planned for its bound, so a value out of range traps."""

    slot: Slot
    size: Var


Steps = tuple[Step | Branch | Loop | BindSize, ...]


def flattened(steps: Steps) -> Iterator[Step | Branch | Loop | BindSize]:
    """Some steps and all those within them, parents first."""
    for step in steps:
        yield step
        if isinstance(step, Branch | Loop):
            yield from flattened(step.body if isinstance(step, Loop) else step.then + step.otherwise)


@dataclass(frozen=True)
class Plan:
    """Steps that run in order as one native call. Steps share size parameters by name. A func is a one-step plan.

    Only a back end that has `control_flow` is given anything but a `Step`.
    """

    steps: Steps
    arena_bytes: int = 0
    sparse: bool = False
    """Whether it has room for such a range of sizes that most calls touch only the start of each tensor's span."""

    @cached_property
    def calls(self) -> tuple[Step, ...]:
        """Every call of a func, in the order of the text."""
        return tuple(step for step in flattened(self.steps) if isinstance(step, Step))

    @cached_property
    def written(self) -> list[int]:
        """The positions of the arguments that it writes."""
        slots = (step.slots[step.func.params.index(y)] for step in self.calls for y in step.func.outputs)
        return sorted({slot.at for slot in slots if slot.space == "argument"})


@dataclass(frozen=True)
class Operand:
    """An array of a call that is to be repeated: a caller's, or else one that `make` gives. A caller's come first.

    One that has a `result` is written, and has that position among what the call returns.
    """

    place: int
    """Its position among the plan's arguments, or -1."""
    shape: tuple[int, ...]
    dtype: np.dtype
    result: int | None = None
    make: Callable[[], Array] | None = None
    zeroed: bool = False
    """Whether what `make` gives must start as zeros."""


FastCall = Callable[[tuple[object, ...]], tuple[Array, ...] | None]
"""Repeats a call on other arrays and returns its results. It changes nothing and returns None unless they are
arrays like the operands, contiguous, with results that can be written and share no memory."""
ANY_EXTENT = -1
"""In an operand's shape, an extent that the caller has checked against the sizes."""


@dataclass(frozen=True)
class LateTraps:
    """What a back end needs to report a trap after its call has returned."""

    spoiled: Callable[[], Sequence[int]]
    """The positions of the arguments that hold nothing but the call's results, which it may then mark as wrong."""
    explain: Callable[[str], str]
    """A trap's message in the program's own names."""


class Executable(ABC):
    """A compiled plan. Several threads may call it at once."""

    instructions: int | None = None
    """In an emulator, how many instructions the last call executed."""
    takes_sizes = False
    """Whether `fast_call` may be given no sizes. That call has one more argument, a dict of them, to which it adds
    those that the plan binds. It raises a trap, since it may have changed arrays by then."""

    @property
    @abstractmethod
    def source(self) -> str:
        """The generated code."""

    @abstractmethod
    def __call__(self, arguments: Sequence[Array], sizes: Sizes) -> Sizes | None:
        """Run on arrays from the back end's `adopt` or `empty`, whose shapes and dtypes the caller has checked.

        It returns the values of the sizes that the plan binds, if there are any.
        """

    def step_seconds(self, arguments: Sequence[Array], sizes: Sizes) -> list[float] | None:
        """Run, and say how long each of the plan's `calls` took in all; or None if there is no clock."""
        return None

    def timed(self, arguments: Sequence[Array], sizes: Sizes) -> tuple[Sizes | None, list[float] | None]:
        """A call's result, and its `step_seconds`. Those may repeat a step, so by default they are taken on copies."""
        seconds = self.step_seconds([array.copy() for array in arguments], sizes)
        return self(arguments, sizes), seconds

    def allow_late_traps(self, late: LateTraps) -> None:
        """Say that the results go to the user, so that a call on a device need not wait to learn if it trapped."""
        return None

    def prefetch(self) -> None:
        """Ask the cache for any more code that a call may need, on this machine or another, so that it can be saved."""
        return None

    def free_scratch(self) -> None:
        """Give back any memory that is kept for the next call."""
        return None

    def share_threads(self, openmp: ctypes.CDLL) -> None:
        """From now on, run any work for the host's threads on those of a library's OpenMP runtime."""
        return None

    def call_by_address(self, lengths: Sequence[int], sizes: Sizes) -> Callable[[Sequence[int]], bool] | None:
        """A way to run on the addresses of torch's tensors, of these `lengths` in bytes, with no array for each.

        That call returns False, having done nothing, if it needs the arrays after all.
        """
        return None

    def fast_call(self, operands: Sequence[Operand], sizes: Sizes | None) -> FastCall | None:
        """A way to repeat a call that checks the arrays at little cost, if there is one."""
        return None


Cache = Callable[[str, Callable[[], bytes]], bytes]
"""Returns the bytes stored under a key, calling the function to make them if there are none."""


class Backend(ABC):
    """A kind of machine. The defaults suit one that is always there, works on NumPy arrays and has no rules."""

    aliases: tuple[str, ...] = ()
    """The targets that it knows by a name of their own, besides its own name. Messages list them."""
    interprets = False
    """Whether it runs any valid func as it stands, and traps where the others need a proof."""
    control_flow = False
    """Whether its plans may branch, loop and bind sizes. If not, the host does that between straight-line plans."""
    gpu_threads = False
    """Whether its lowered funcs are grids of thread blocks, over memory of their own."""
    invariant_sums = False
    """Whether it promises that, by default, a sum's bits do not depend on the shapes or the threads."""

    @abstractmethod
    def target(self, spelling: str) -> Target | None:
        """The target that `spelling` names, or None if it is not one of this back end's."""

    @abstractmethod
    def passes(self, target: Target) -> Sequence[Pass]:
        """The passes that turn a scheduled func into a lowered one."""

    @abstractmethod
    def compile(
        self, plan: Plan, constants: Sequence[np.ndarray], target: Target, threads: int | None, cache: Cache
    ) -> Executable:
        """Generate code. This needs no device; the call does."""

    def rewrites(self, target: Target) -> Mapping[str, Mapping[str, Any]]:
        """The algebraic rewrites that a graph should get, by name, each with its options."""
        return {}

    def keeps_float32(self, target: Target) -> bool:
        """Whether a float16 graph should keep float32 between its operators, unless the build is strict."""
        return False

    def largest_scores(self, target: Target) -> int | None:
        """The most bytes of attention's scores to store, or None for any. Past that, its stages are one kernel."""
        return None

    def convolves_planes(self, target: Target) -> bool:
        """Whether a short convolution between two transposes should be one kernel, with its channels first."""
        return False

    def chains(self, target: Target) -> Chains | None:
        """The sums of operators that the rules would rather get as one chain, unless the build is strict."""
        return None

    def schedule(self, func: Func, target: Target, options: Options) -> Scheduled:
        """Apply the default rules, which fit every valid func."""
        return Scheduled(func)

    def anticipate(self, funcs: Sequence[Func], target: Target, threads: int | None, cache: Cache) -> None:
        """A hint that a plan of these lowered funcs will be compiled, once the weights have been packed."""
        return

    def unavailable(self, target: Target) -> str | None:
        """Why code for `target` cannot run on this machine, or None if it can."""
        return None

    def incompatible(self, target: Target) -> str | None:
        """Why code that has been compiled for `target` cannot run on this machine as it is, or None if it can."""
        return self.unavailable(target)

    def hardware(self, target: Target, threads: int | None) -> str:
        """What would run the code here. Timings are compared only where this text is the same."""
        return target.name

    def calling(self, values: Iterable[object]) -> AbstractContextManager[object]:
        """What a call on these arguments runs within, such as their stream."""
        return nullcontext()

    def adopt(self, array: Array) -> Array:
        """`array` as a contiguous array that executables take: the same memory where that is possible, else a copy."""
        return np.asarray(array, order="C")

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        """A new array that executables take."""
        return np.empty(shape, dtype)

    def borrow(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """An array that executables take, over contiguous memory of the kind that `empty` gives. It does not own it."""
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.ndarray(shape, dtype, memoryview(memory)) if address else np.empty(shape, dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        """The contents of an array from `adopt` or `empty`."""
        return array

    def synchronize(self) -> None:
        """Wait for the calls that are queued, and raise a trap that one of this thread's has met."""
        return None

    def result(self, array: Array, values: Iterable[object]) -> object:
        """What the caller gets for a result that stays on the device. It is asked within `calling(values)`."""
        return array
