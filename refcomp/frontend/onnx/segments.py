"""Reads ONNX nodes into a graph for inputs like those at hand, up to the first graph break. Nothing runs here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from refcomp import ops
from refcomp.frontend.onnx.context import Context
from refcomp.frontend.onnx.protos import names_read
from refcomp.frontend.onnx.scope import OWN, GraphBreak, Scope, Step, Tracer, Trips, Value, is_fixed
from refcomp.graph.sizes import Extents, size_range
from refcomp.graph.specialize import (
    FEW_INTEGERS,
    Continuation,
    Feeds,
    Generic,
    History,
    HostLoop,
    Inputs,
    Places,
    Specialization,
    TracedGuard,
    each,
)
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import simplify
from refcomp.spec.backend import Array
from refcomp.spec.dtypes import F16, F32, INDEX, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Expr, variables
from refcomp.spec.graph import Graph, freeze, needs, outermost
from refcomp.spec.identifiers import Names
from refcomp.spec.scalar import Undecided, as_dim, as_shape
from refcomp.spec.tensor import Tensor, constant, in_order
from refcomp.support.errors import InvalidProgram

MOST_ROOM = 64 << 20
"""Memory is planned for the bound of a size from the data. If that makes a tensor larger than this, the graph breaks
there instead, and the rest is planned for the size that the data gives."""


@dataclass(frozen=True, eq=False)
class Segment(Generic):
    """The steps that remain. `fixed` has the values that need no input, and `labels` names the dimensions of feeds.

    The results of an `inner` segment, such as a loop's body, never reach a user, so they may be its feeds themselves.
    The feeds in `halves` are float16 values that come as float32, so that a CPU need not round them between segments.
    `ranges` has the sizes that share code, for the labels that need wider ranges than others.
    """

    context: Context
    steps: Sequence[Step]
    outputs: Sequence[str]
    fixed: Mapping[str, Value]
    labels: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    inner: bool = False
    halves: Sequence[str] = ()
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        extents = Extents(size_range, history.seen, self.ranges)
        search = _Search(self, inputs, extents, history.headroom, breaks_at_floats=True)
        while True:
            try:
                if found := search.attempt():
                    return found
            except InvalidProgram:
                if not variables(search.extents.extents.values()):
                    raise
                # What is left to fail then fails with plain numbers, which make the better message.
                search.extents = Extents(lambda size: (size, size), history.seen)

    def whole(self, example: Feeds) -> Specialization | None:
        """The one graph for any values, and for a wide range of every named dimension, if there is one."""
        search = _Search(self, Inputs(example), extents := Extents(lambda size: (1, DEFAULT_BOUND), {}), 1)
        while not search.values and all(variables(simplify(extent, {})) for extent in extents.extents.values()):
            try:
                found = search.attempt()
            except InvalidProgram:
                if not extents.extents:
                    raise
                return None  # the example's sizes may be at fault
            if found:
                return found if isinstance(found.results, list) and all(type(y) is int for y in found.results) else None
        return None


@dataclass
class _Search:
    """Attempts to read a segment. Each that fails narrows the sizes, fixes inputs' `values`, or declines a size."""

    segment: Segment
    inputs: Inputs
    extents: Extents
    headroom: int
    breaks_at_floats: bool = False
    values: dict[int, np.ndarray] = field(default_factory=dict)
    declined: set[str] = field(default_factory=set)

    def attempt(self) -> Specialization | None:
        reading = _Reading(self)
        sizes = reading.tracer.data_sizes
        try:
            found = reading.run()
        except Undecided as undecided:
            if from_data := variables(undecided.question) & sizes.keys():
                self.declined.update(map(sizes.__getitem__, from_data))
            else:
                self.extents.settle(undecided.question)
            return None
        except GraphBreak as stop:
            places = map(reading.places.__getitem__, stop.inputs)
            self.values.update((at, self.inputs.host(self.inputs.arrays[at]).copy()) for at in places)
            return None
        assert isinstance(found.program, Graph)
        large = (y for node in found.program.walk() for y in node.results if sizes and footprint(y) > MOST_ROOM)
        names = {var.name for y in large for var in variables(y.shape)}
        wasteful = {key for var, key in sizes.items() if var.name in names and var not in reading.tracer.guesses}
        self.declined |= wasteful
        return None if wasteful else found


class _Reading:
    """One attempt. `places` has the position of each feed's tensor, and `outputs` what the graph must give."""

    def __init__(self, search: _Search) -> None:
        self.search, self.segment = search, search.segment
        self.places: dict[Tensor, int] = {}
        self.counted: dict[int, tuple[Expr, ...]] = {}
        self.outputs: list[Tensor] = []
        feeds = {name: each(value, partial(self._declare, name)) for name, value in search.inputs.feeds.items()}
        env: dict[str, Value] = {**self.segment.fixed, **feeds}
        env |= {name: ops.astype(env[name], F16, storage=True) for name in self.segment.halves}
        self.tracer = Tracer(env, self.places.keys(), Names(search.extents.actual), search.declined, search.headroom)
        self.tracer.breaks_at_floats, self.tracer.shared = search.breaks_at_floats, search.inputs.shared

    def _declare(self, name: str, array: Array) -> Tensor:
        """A feed's tensor. The integers of a small one whose values matter are followed like a shape."""
        # The tensors of a sequence share its sizes, so a body that reads the last gives one graph at every length.
        at, dtype = len(self.places), as_dtype(array.dtype)
        follow, values = self.search.extents.follow, self.search.values.get(at)
        if values is None:
            tensor = Tensor(as_shape(follow(name, array.shape, self.segment.labels.get(name, ()))), dtype, name)
        elif array.dtype.kind == "i" and array.size <= FEW_INTEGERS:
            labels = self.segment.labels.get(f"{name}_value", ())
            self.counted[at] = numbers = follow(f"{name}_value", values.ravel().tolist(), labels)
            symbolic = variables(numbers) and ops.reshape(ops.extents(list(map(as_dim, numbers))), array.shape)
            tensor = symbolic.astype(dtype) if symbolic else constant(values)
        else:
            tensor = constant(values)
        self.places[tensor] = at
        return tensor

    def _place(self, value: Value, shares: bool = True) -> Places:
        """Where a value will be after the graph has run. If it `shares`, that may be a feed or a constant."""

        def place(tensor: Tensor) -> int | np.ndarray:
            if shares and (tensor.constant or tensor in self.places):
                return tensor.constant.array if tensor.constant else self.places[tensor]
            self.outputs.append(tensor)
            return len(self.places) + len(self.outputs) - 1

        return each(value, place)

    def run(self) -> Specialization:
        segment = self.segment
        scope = Scope(segment.context, self.tracer, self.tracer.env)
        for done, step in enumerate(segment.steps):
            path = f"\0{len(segment.steps) - done}."  # counted from the end, so it is the same in the rest
            try:
                scope.run(step, path)
            except GraphBreak as stop:
                if stop.inputs:
                    raise
                return self._finish(self._continuation(replace(segment, steps=segment.steps[done:]), path, stop))
        return self._finish([self._place(scope.lookup(name), segment.inner) for name in segment.outputs])

    def _continuation(self, rest: Segment, path: str, stop: GraphBreak) -> Continuation:
        """The rest reads the node that broke again from its start, and finds the answer under the break's key."""
        needed = names_read([step for step in rest.steps if not callable(step)]) | set(rest.outputs)
        kept = {name: x for name, x in self.tracer.env.items() if name in needed or name.startswith((path, OWN))}
        fixed = {name: value for name, value in kept.items() if is_fixed(value)}
        live = {name: value for name, value in kept.items() if name not in fixed}
        tensors = {name: value for name, value in live.items() if isinstance(value, Tensor)}
        labels = {name: [None if type(n) is int else str(n) for n in x.shape] for name, x in tensors.items()}
        halves = {name: x.astype(F32) for name, x in tensors.items() if x.dtype is F16 and x.stage}
        answer = {stop.key: stop.needs} if isinstance(stop.needs, Tensor) else {}
        # A number that the data gave is likely to change, so it is a size parameter from the first call on.
        labels |= {f"{key}_value": [f"{key}_value"] for key in answer}
        places = {name: self._place(value) for name, value in {**live, **halves, **answer}.items()}
        loop = self._host_loop(stop.needs, stop.key) if isinstance(stop.needs, Trips) else None
        return Continuation(replace(rest, fixed=fixed, labels=labels, halves=list(halves)), places, loop)

    def _host_loop(self, trips: Trips, key: str) -> HostLoop:
        body = Segment(trips.context, trips.steps, trips.outputs, trips.fixed, inner=True)
        feeds = {name: self._place(value) for name, value in trips.feeds.items()}
        return HostLoop(body, feeds, len(trips.outputs) - len(trips.rows), trips.rows, key)

    def _finish(self, results: list[Places] | Continuation) -> Specialization:
        places, outputs, values = self.places, self.outputs, self.search.values
        # A call takes its operands even if no element of them matters, as in a product over an empty axis.
        read = {*outputs, *(x for call in in_order(outputs, outermost, needs) for x in call.inputs)}
        shares = isinstance(results, Continuation) or self.segment.inner
        givers = {var: x for x in places for var in variables(x.buffer.shape)}  # one input for each size is enough
        read.update(givers.values())
        inputs = [x for x, at in places.items() if at not in values and (x in read or not shares)]
        plain = not shares and results == [*range(len(places), len(places) + len(outputs))]
        names = [x.name for x in inputs], self.segment.outputs if plain else [y.name for y in outputs]
        shapes = [*(x.buffer.shape for x in places), *self.counted.values()]
        extents = Buffer("extents", tuple(extent for shape in shapes for extent in shape), INDEX)
        exact = {at: array.tobytes() for at, array in values.items() if at not in self.counted}
        guard = TracedGuard(extents, self.search.inputs.outline, list(self.counted), exact)
        graph = freeze("main", inputs, outputs, *names)
        guessed = {var.name for var in self.tracer.guesses} & {var.name for var in graph.data_sizes}
        if plain and not guessed:  # a guess may have to run again, on the inputs as they were
            sides = zip(names, (inputs, outputs), strict=True)
            given, made = ({name: repr(x) for name, x in zip(*side, strict=True)} for side in sides)
            graph = graph.but(aliases=tuple((y, x) for y, x in self.search.inputs.shared if made[y] == given.get(x)))
        return Specialization(guard, graph, [places[x] for x in inputs], results, bool(guessed))
