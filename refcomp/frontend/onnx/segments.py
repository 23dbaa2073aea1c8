"""Traces a run of ONNX nodes into a graph, for inputs like the ones at hand.

A segment ends where a shape or a branch needs data. A dimension that the model names becomes a size parameter. When
an operator asks a question that its range does not settle, the range narrows around the size at hand until it does.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from refcomp.frontend.onnx.protos import names_read
from refcomp.frontend.onnx.scope import Context, Pause, Pin, Scope, Tracer
from refcomp.spec.affine import Linear, linear, simplify
from refcomp.spec.dtypes import INDEX, as_dtype
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Const, Expr, Op, Var, substitute, variables
from refcomp.spec.graph import Graph, constant, freeze, mapped, size_range
from refcomp.spec.ir import fresh, identifier
from refcomp.spec.tensor import Tensor, Undecided, decide

Feeds = Mapping[str, Any]
"""Values by name: an array, a list of values for an ONNX sequence, or None for an empty optional."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The nodes that remain. `fixed` has the values that need no input, and `labels` names the dimensions of feeds.

    The results of an `inner` segment, such as a loop's body, never reach a user, so they may be its feeds themselves.
    """

    context: Context
    nodes: Sequence[NodeProto]
    outputs: Sequence[str]
    fixed: Mapping[str, Any]
    labels: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    inner: bool = False


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph for feeds of one `outline`, whose arrays have the `extents` laid end to end, and the bytes of `pins`.

    An integer is a place among the feeds' arrays followed by the graph's outputs, and the graph `reads` some. With no
    `pause`, the results are the segment's outputs; with one, they are what it needs, and `rest` goes on from `live`.
    """

    outline: Any
    extents: Buffer
    pins: Mapping[int, bytes]
    graph: Graph
    reads: Sequence[int]
    results: Any
    live: Mapping[str, Any]
    pause: Pause | None
    rest: Segment | None


def each(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value with `change` applied to each of its arrays."""
    if type(value) in (list, tuple):
        return type(value)(each(part, change) for part in value)
    return None if value is None else change(value)


def arrays_of(feeds: Feeds) -> list[Any]:
    """Every array of some feeds, in order."""
    found: list[Any] = []
    each(list(feeds.values()), found.append)
    return found


def outline(feeds: Feeds) -> Any:
    """The names, structure, dtypes and ranks of some feeds."""
    return [(name, each(value, lambda array: (array.dtype, array.ndim))) for name, value in feeds.items()]


class _Sizes:
    """What each labelled dimension is, as an expression of size parameters whose values at hand are `actual`."""

    def __init__(self, ranges: Callable[[int], tuple[int, int]]) -> None:
        self.ranges = ranges
        self.extents: dict[tuple[str, int], Expr] = {}
        self.actual: dict[str, int] = {}

    def extent(self, label: str | None, size: int) -> Expr:
        if label is None or self.ranges(size) == (size, size):
            return Const(size)
        if (label, size) not in self.extents:
            name, (least, bound) = fresh(identifier(label), self.actual), self.ranges(size)
            self.extents[label, size], self.actual[name] = Var(name, INDEX, bound, least), size
        return self.extents[label, size]

    def shapes(self, labels: Sequence[Sequence[str | None]], arrays: Sequence[Any]) -> list[tuple[Expr, ...]]:
        return [tuple(map(self.extent, names, array.shape)) for names, array in zip(labels, arrays, strict=True)]

    def _solved(self, question: Expr) -> dict[Var, Expr] | None:
        """One size in terms of others, if the question is whether they are equal and those at hand are."""
        if not (isinstance(question, Op) and question.name in ("eq", "ne") and question.args[0].dtype is INDEX):
            return None
        gap = linear(question.args[0] - question.args[1], {})
        sizes = [term for term in gap.terms if isinstance(term, Var)]
        if len(sizes) < max(len(gap.terms), 2) or gap.offset + sum(gap.terms[v] * self.actual[v.name] for v in sizes):
            return None
        var = max(sizes, key=lambda var: (abs(gap.terms[var]) == 1, self.actual[var.name], var.name))
        return {var: Linear({var: 1}).plus(gap, -gap.terms[var]).expr()} if abs(gap.terms[var]) == 1 else None

    def _narrowed(self, question: Expr) -> dict[Var, Expr]:
        """The widest ranges found, around the sizes at hand, in which the question has one answer."""
        sizes = sorted(variables(question), key=lambda var: var.name)
        ranges = {var: (self.actual[var.name],) * 2 for var in sizes}

        def open_at(var: Var, low: int, high: int) -> bool:
            return not isinstance(decide(question, ranges | {var: (low, high)}), Const)

        for var in sizes:
            size = self.actual[var.name]
            above, below = range(size + 1, (var.bound or 0) + 1), range(size - 1, var.least - 1, -1)
            high = size + bisect_left(above, True, key=lambda n: open_at(var, size, n))
            ranges[var] = size - bisect_left(below, True, key=lambda n: open_at(var, n, high)), high
        if all(ranges[var] == (var.least, var.bound) for var in sizes):
            return {var: Const(self.actual[var.name]) for var in sizes}
        return {var: var.but(least=ranges[var][0], bound=ranges[var][1]) for var in sizes}

    def settle(self, question: Expr) -> None:
        """Restrict the sizes so that a question has the answer it has for those at hand."""
        if not variables(question):
            raise InvalidProgram(f"a shape depends on {question}, which cannot be worked out")
        changes = self._solved(question) or self._narrowed(question)
        self.extents = {key: substitute(extent, changes) for key, extent in self.extents.items()}


def _labels(segment: Segment, feeds: Feeds, seen: dict[Any, Any]) -> list[list[str | None]]:
    """For each array, a name for each dimension that the model leaves open, or that has changed since it was `seen`."""
    found = []
    for name, value in feeds.items():
        for part, array in enumerate(arrays_of({name: value})):
            first = zip(seen.get((name, part, array.ndim), array.shape), array.shape, strict=True)
            seen[name, part, array.ndim] = steady = [size if size == now else None for size, now in first]
            changed = [f"{name}_{axis}" if size is None else None for axis, size in enumerate(steady)]
            named = segment.labels.get(name, ())
            found.append([a or b for a, b in zip(named, changed, strict=True)] if len(named) == array.ndim else changed)
    return found


def _attempt(segment: Segment, feeds: Feeds, shapes: Sequence[Any], pins: Mapping[int, np.ndarray]) -> Traced:
    places: dict[Tensor, int] = {}

    def declare(name: str, array: Any) -> Tensor:
        at = len(places)
        tensor = constant(pins[at]) if at in pins else Tensor(tuple(shapes[at]), as_dtype(array.dtype), name)
        places[tensor] = at
        return tensor

    env = {**segment.fixed, **{name: each(value, partial(declare, name)) for name, value in feeds.items()}}
    tracer, pause, nodes = Tracer(env), None, segment.nodes
    scope = Scope(segment.context, tracer, env)
    try:
        for done, node in enumerate(nodes):
            tracer.prefix, tracer.asked = f"\0{len(nodes) - done} ", 0
            scope.run(node)
    except Pin as pin:
        raise Pin(map(places.__getitem__, pin.inputs)) from None
    except Pause as found:
        pause = found.with_traceback(None)
    outputs: list[Tensor] = []
    shares = pause is not None or segment.inner

    def place(tensor: Tensor) -> Any:
        if shares and (tensor.constant or tensor in places):
            return tensor.constant.array if tensor.constant else places[tensor]
        outputs.append(tensor)
        return len(places) + len(outputs) - 1

    results = mapped(pause.needs if pause else list(map(scope.lookup, segment.outputs)), Tensor, place)
    rest, live = _remainder(replace(segment, nodes=nodes[done:]), tracer) if pause else (None, {})
    live = {name: mapped(value, Tensor, place) for name, value in live.items()}
    read = frozenset().union(*map(tracer.sources, outputs)) if shares else places
    inputs = [x for x in places if not x.constant and (x in read or variables(x.buffer.shape))]
    plain = not pause and all(type(result) is int for result in results) and len(results) == len(outputs)
    names = [x.name for x in inputs], segment.outputs if plain else [y.name for y in outputs]
    extents = Buffer("extents", tuple(extent for x in places for extent in x.buffer.shape), INDEX)
    held, reads = {at: array.tobytes() for at, array in pins.items()}, [places[x] for x in inputs]
    return Traced(
        outline(feeds), extents, held, freeze("main", inputs, outputs, *names), reads, results, live, pause, rest
    )


def _remainder(rest: Segment, tracer: Tracer) -> tuple[Segment, dict[str, Any]]:
    """The segment that goes on after a pause, and the values that it must be fed."""
    needed = names_read(rest.nodes) | set(rest.outputs)
    kept = {name: value for name, value in tracer.env.items() if name in needed or name.startswith(tracer.prefix)}
    fixed = {name: value for name, value in kept.items() if tracer.is_fixed(value)}
    live = {name: value for name, value in kept.items() if name not in fixed}
    shapes = {name: value.shape for name, value in live.items() if isinstance(value, Tensor)}
    labels = {name: [None if type(n) is int else str(n) for n in shape] for name, shape in shapes.items()}
    return replace(rest, fixed=fixed, labels=labels), live


def trace_segment(segment: Segment, feeds: Feeds, host: Callable[[Any], np.ndarray], seen: dict[Any, Any]) -> Traced:
    """The graph of as many nodes as can be traced before some have run. `seen` keeps shapes from call to call."""
    sizes, arrays, labels = _Sizes(size_range), arrays_of(feeds), _labels(segment, feeds, seen)
    pins: dict[int, np.ndarray] = {}
    while True:
        try:
            return _attempt(segment, feeds, sizes.shapes(labels, arrays), pins)
        except Undecided as undecided:
            sizes.settle(undecided.question)
        except Pin as pin:
            pins.update((place, host(arrays[place]).copy()) for place in pin.inputs)
        except InvalidProgram:
            if not variables(sizes.extents.values()):
                raise
            sizes = _Sizes(lambda size: (size, size))  # what is left to fail then fails with plain numbers


def whole_graph(segment: Segment, example: Feeds) -> Graph | None:
    """The one graph of a segment for a wide range of every named dimension, if it has one."""
    sizes = _Sizes(lambda size: (1, DEFAULT_BOUND))
    while all(variables(simplify(extent, {})) for extent in sizes.extents.values()):
        try:
            traced = _attempt(segment, example, sizes.shapes(_labels(segment, example, {}), arrays_of(example)), {})
        except Undecided as undecided:
            sizes.settle(undecided.question)
        except Pin:
            break
        except InvalidProgram:
            if not sizes.extents:
                raise
            break  # the example's sizes may be at fault
        else:
            return traced.graph if not traced.pause and all(type(y) is int for y in traced.results) else None
    return None
