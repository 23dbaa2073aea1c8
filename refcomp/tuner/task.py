"""Cuts a program into tasks: its distinct kernels, as the default rules get them."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from refcomp.analysis import check_func
from refcomp.driver import build
from refcomp.driver.compiler import Compiler, is_scheduled
from refcomp.driver.interface import Interface
from refcomp.driver.kernels import fixed_params
from refcomp.driver.pipeline import blocks, fused
from refcomp.driver.records import Record
from refcomp.driver.tuned import fingerprint, sums_otherwise
from refcomp.graph.folding import known_tensors
from refcomp.graph.sizes import around
from refcomp.graph.specialize import Continuation, Entry, History, Inputs
from refcomp.runtime.arguments import view
from refcomp.runtime.variant import Call
from refcomp.schedule import Schedule
from refcomp.spec.backend import Decisions, Options, Scheduled, Sizes
from refcomp.spec.graph import Graph, Program
from refcomp.spec.identifiers import identifier
from refcomp.spec.ir import Func
from refcomp.spec.text import Module
from refcomp.spec.validity import validate
from refcomp.support.errors import Error, ScheduleError
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments
from refcomp.tuner.templates import Template, apply_template

DEFAULT_SIZE = 32
REAL_BYTES = 1 << 16
"""A constant up to this size, which may hold shifts or indices, goes to the workers. A larger one is drawn there."""


@dataclass(frozen=True, eq=False)
class Task:
    """A func to tune at fixed `sizes`. A model calls it `calls` times, with weights for its `constants`."""

    name: str
    func: Func = field(repr=False)
    target: str
    strict: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)
    constants: frozenset[str] = frozenset()
    calls: int = 1
    template: Template | None = None
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    weight_bytes: int = 0
    """The size of all the model's weights, which pass through the caches between two of its calls."""
    fast_math: bool = False

    @cached_property
    def program(self) -> str:
        """What its records are filed under."""
        return fingerprint(self.func, self.constants, self.strict, self.fast_math)

    @property
    def compiler(self) -> Compiler:
        return Compiler.create(self.target, strict=self.strict, fast_math=self.fast_math)

    def decide(self, decisions: Decisions) -> Scheduled:
        """Apply the template, or else the default rules. Either records its knobs in `decisions`."""
        if self.template:
            sch = apply_template(self.template, self.func, self.strict, decisions)
            return Scheduled(sch.func, trace=sch.trace)
        compiler = self.compiler
        options = Options(self.strict, False, self.constants, decisions, fast_math=self.fast_math)
        return compiler.backend.schedule(self.func, compiler.target, options)

    def has_outgrown(self, winner: Record) -> bool:
        """Whether `build` would pass over an earlier winner, for the order of its sums."""
        try:
            return sums_otherwise(self.compiler, self.func, self.constants, winner)
        except ScheduleError:  # the finals report a winner whose steps are refused
            return False

    @check_arguments
    def schedule(self, decisions: Mapping[str, str] | None = None) -> Schedule:
        """The candidate with these choices, and the first for every other knob."""
        return as_schedule(self.decide(Decisions(decisions or {})), self.strict)

    @cached_property
    def space(self) -> dict[str, list[str]]:
        """The knobs of the first candidate, with their choices. Other choices may lead to other knobs."""
        decisions = Decisions()
        try:
            self.decide(decisions)
        except ScheduleError:
            if not self.template:
                raise
        return decisions.offered

    @property
    def size(self) -> int:
        """How many configurations `space` has."""
        return math.prod(map(len, self.space.values()))


def as_schedule(scheduled: Scheduled, strict: bool) -> Schedule:
    """A Schedule with the steps that were taken, if they are known."""
    sch = Schedule(scheduled.trace.start if scheduled.trace else scheduled.func, strict=strict, replay=False)
    sch.run(scheduled.trace or sch.trace)
    sch.replay = True
    return sch


def _sizes(x: Func | Program, sizes: Mapping[str, int], inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Each size of a func, graph or model: as given, from the inputs' shapes, or else the default."""
    interface = Interface.of(x)
    names = [var.name for var in interface.sizes]
    for what, given, known in (("size", sizes, names), ("input", inputs, interface.params)):
        if unknown := [name for name in given if name not in known]:
            raise Error(f"there is no {what} {unknown[0]}; this program's {what}s are: {', '.join(known) or 'none'}")
    if guessed := interface.guess(DEFAULT_SIZE, inputs, sizes):
        warnings.warn(f"tuning at {guessed}; pass sizes= for the ones that matter", stacklevel=3)
    return interface.solve(inputs, {**guessed, **sizes})


def _graphs(x: Program, sizes: Sizes, inputs: Mapping[str, np.ndarray]) -> Iterator[tuple[Graph, Sizes]]:
    """The graph of each native call that a model makes on these inputs, as `build` sees it, and its sizes."""
    source = getattr(x, "model", None) or x
    if isinstance(source, Graph):
        sizes = _sizes(source, sizes, inputs)
        yield around(source, sizes), sizes
        return
    assert isinstance(source, Entry)
    if not source.plain and set(source.input_names) - set(inputs):
        raise Error("this model does not declare the shapes of its inputs; pass inputs= for all of them")
    values = {**(source.zeros(_sizes(x, sizes, inputs)) or {}), **inputs} if source.plain else inputs
    feeds = Inputs(source.accept(values, partial(view, backend=Compiler.create("cpu").backend)))
    if not isinstance((first := source.specialize(feeds, History())).results, Continuation):
        assert isinstance(first.program, Graph)
        yield first.program, first.guard.sizes(feeds) or {}
        return
    kernel, calls = build(source), list[Call]()  # what follows a graph break depends on the data, so it runs here
    kernel.run(values, calls)
    graphs = {variant: graph for graph, variant in kernel.variants.items() if isinstance(graph, Graph)}
    yield from ((graphs[call.variant], call.sizes) for call in calls)


@check_arguments
@default_floats()
def tasks(
    x: Func | Program,
    target: str = "cpu",
    *,
    template: Template | None = None,
    strict: bool = False,
    fast_math: bool = False,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
) -> list[Task]:
    """The one task of a func, or the distinct kernels of a graph or model. This needs no device."""
    compiler = Compiler.create(target, strict=strict, fast_math=fast_math)
    new_task = partial(Task, target=target, strict=compiler.strict, fast_math=compiler.fast_math)
    sizes, inputs = sizes or {}, inputs or {}
    if not (template is None or callable(template)):
        raise Error(f"a template is a function of a schedule and a config, not {type(template).__name__}")
    if isinstance(x, Func):
        validate(x)
        check_func(x)
        if is_scheduled(x):
            raise Error(f"{x.name} is scheduled already; tune the func without parallel, vector or bound loops")
        given = {identifier(str(name)): np.asarray(array) for name, array in inputs.items()}
        sizes = _sizes(x, sizes, given)
        for param in x.params:
            if param.name in given and given[param.name].dtype != param.dtype.numpy:
                raise Error(f"{param.name} must be {param.dtype}, but it is {given[param.name].dtype}")
        return [new_task(x.name, x, sizes=sizes, template=template, inputs=given)]
    if not isinstance(x, Program) or template:
        got = f"a module; pick one of {', '.join(x)}" if isinstance(x, Module) else type(x).__name__
        raise Error(f"expected a func{', a graph or a model' if template is None else ' for the template'}, got {got}")
    found: dict[str, Task] = {}  # equal kernels share a task, so a layer that repeats is tuned once
    calls: Counter[str] = Counter()
    for block, at in [(part, at) for whole, at in _graphs(x, sizes, inputs) for part in blocks(whole, compiler)]:
        graph = fused(block, compiler)[0]
        known = known_tensors(graph)
        arrays = {buffer: data.array for buffer, data in graph.constants if data.array is not None}
        weights = sum(array.nbytes for array in arrays.values())
        for node in graph.nodes:
            if not isinstance(func := node.callee, Func) or node.results[0] in known or is_scheduled(func):
                continue
            # A size that data decides has no value before the model runs, so its kernels keep the default rules.
            if all(var.name in at for var in func.sizes):
                names = fixed_params(node, func, known)
                fixed = {p.name: x for p, x in zip(func.params, node.inputs, strict=False) if p.name in names}
                real = {name: arrays[w] for name, w in fixed.items() if w in arrays and arrays[w].nbytes <= REAL_BYTES}
                own = {var.name: at[var.name] for var in func.sizes}
                task = new_task(
                    func.name, func, sizes=own, constants=frozenset(fixed), inputs=real, weight_bytes=weights
                )
                calls[found.setdefault(task.program, task).program] += 1
    return [replace(task, calls=calls[program]) for program, task in found.items()]
