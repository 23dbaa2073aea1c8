"""Traces a run of ONNX nodes into a graph, for inputs like the ones at hand.

A segment ends where a shape or a branch needs data. A dimension that the model names becomes a size parameter. When
an operator asks a question that its range does not settle, the range narrows around the size at hand until it does.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from onnx import NodeProto

from refcomp.frontend.onnx.protos import names_read
from refcomp.frontend.onnx.scope import Context, Pause, Pin, Scope, Tracer
from refcomp.spec.affine import Linear, linear, simplify
from refcomp.spec.dtypes import INDEX, as_dtype
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.expr import DEFAULT_BOUND, Const, Expr, Op, Var, substitute, variables
from refcomp.spec.graph import Graph, constant, freeze, leaves, mapped, size_range
from refcomp.spec.ir import fresh, identifier
from refcomp.spec.tensor import Tensor, Undecided, in_order

Feeds = Mapping[str, Any]
"""Values by name: an array, a list of values for an ONNX sequence, or None for an empty optional."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The nodes that remain. `fixed` has the values that need no input, and `labels` names the dimensions of feeds."""

    context: Context
    nodes: Sequence[NodeProto]
    outputs: Sequence[str]
    fixed: Mapping[str, Any]
    labels: Mapping[str, Sequence[str | None]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph for feeds of one `outline`, whose inputs are the arrays of those that are not in `pins`.

    In `results` and `live`, an integer is a place among the feeds' arrays followed by the graph's outputs. With no
    `pause`, the results are the segment's outputs; with one, they are what it needs, and `rest` goes on from `live`.
    """

    outline: Any
    pins: Mapping[int, tuple[tuple[int, ...], bytes]]
    graph: Graph
    results: Any
    live: Mapping[str, Any]
    pause: Pause | None
    rest: Segment


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(part, change) for part in value)
    return None if value is None else change(value)


def arrays_of(feeds: Feeds) -> list[Any]:
    """Every array of some feeds, in order."""
    found: list[Any] = []
    _each(list(feeds.values()), found.append)
    return found


def outline(feeds: Feeds) -> Any:
    """The names, structure and dtypes of some feeds."""
    return [(name, _each(value, lambda array: array.dtype)) for name, value in feeds.items()]


class _Sizes:
    """What each labelled dimension is, as an expression of size parameters whose values at hand are `actual`."""

    def __init__(self, ranges: Callable[[int], tuple[int, int]]) -> None:
        self.ranges = ranges
        self.extents: dict[tuple[str, int], Expr] = {}
        self.actual: dict[str, int] = {}

    def extent(self, label: str | None, size: int) -> Expr:
        if label is None:
            return Const(size)
        if (label, size) not in self.extents:
            name, (least, bound) = fresh(identifier(label), self.actual), self.ranges(size)
            self.extents[label, size], self.actual[name] = Var(name, INDEX, bound, least), size
        return self.extents[label, size]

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
            return not isinstance(simplify(question, ranges | {var: (low, high)}), Const)  # type: ignore[operator]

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


def _attempt(segment: Segment, feeds: Feeds, sizes: _Sizes, pins: Mapping[int, np.ndarray]) -> Traced:
    places, tensors = count(), []

    def declare(name: str, array: Any) -> Tensor:
        place, labels = next(places), segment.labels.get(name, ())
        shape = tuple(map(sizes.extent, labels, array.shape)) if len(labels) == array.ndim else array.shape
        tensors.append(constant(pins[place]) if place in pins else Tensor(shape, as_dtype(array.dtype), name))
        return tensors[-1]

    env = {**segment.fixed, **{name: _each(value, lambda x: declare(name, x)) for name, value in feeds.items()}}  # noqa: B023
    tracer, pause, rest = Tracer(env), None, segment
    scope = Scope(segment.context, tracer, env)
    try:
        for done, node in enumerate(segment.nodes):
            tracer.prefix, tracer.asked = f"\0{len(segment.nodes) - done} ", 0
            scope.run(node)
    except Pin as pin:
        raise Pin(map(tensors.index, pin.inputs)) from None  # type: ignore[arg-type]
    except Pause as found:
        pause, rest = found.with_traceback(None), replace(segment, nodes=segment.nodes[done:])
    outputs: list[Tensor] = []

    def place(tensor: Tensor) -> int:
        if pause and tensor in tensors:
            return tensors.index(tensor)
        outputs.append(tensor)
        return len(tensors) + len(outputs) - 1

    results = mapped(pause.needs if pause else list(map(scope.lookup, segment.outputs)), Tensor, place)
    live = {}
    if pause:
        needed = names_read(rest.nodes) | set(segment.outputs)
        kept = {name: value for name, value in env.items() if name in needed or name.startswith(tracer.prefix)}
        fixed = {name: value for name, value in kept.items() if all(_fixed(x, tracer) for x in leaves(value, Tensor))}
        live = {name: mapped(value, Tensor, place) for name, value in kept.items() if name not in fixed}
        shapes = {name: kept[name].shape for name in live if isinstance(kept[name], Tensor)}
        labels = {name: [None if type(n) is int else str(n) for n in shape] for name, shape in shapes.items()}
        rest = replace(rest, fixed=fixed, labels=labels)
    inputs = [tensor for tensor in tensors if not tensor.constant]
    graph = freeze("main", inputs, outputs, [x.name for x in inputs], [y.name for y in outputs])
    held = {at: (array.shape, array.tobytes()) for at, array in pins.items()}
    return Traced(outline(feeds), held, graph, results, live, pause, rest)


def _fixed(tensor: Tensor, tracer: Tracer) -> bool:
    """Whether a tensor is the same for every input that this graph covers."""
    stages = () if tracer.sources(tensor) else in_order([tensor], lambda x: x.stage)
    sized = any(var.bound is not None for stage in stages for var in variables(stage.body))
    return not tracer.sources(tensor) and not sized


def trace_segment(segment: Segment, feeds: Feeds, to_host: Callable[[Any], np.ndarray]) -> Traced:
    """The graph of as many nodes as can be traced before some have run."""
    sizes, arrays = _Sizes(size_range), arrays_of(feeds)
    pins: dict[int, np.ndarray] = {}
    while True:
        try:
            return _attempt(segment, feeds, sizes, pins)
        except Undecided as undecided:
            sizes.settle(undecided.question)
        except Pin as pin:
            pins.update((place, to_host(arrays[place])) for place in pin.inputs)  # type: ignore


def whole_graph(segment: Segment, example: Feeds) -> Graph | None:
    """The one graph of a segment for a wide range of every named dimension, if it has one."""
    sizes = _Sizes(lambda size: (1, DEFAULT_BOUND))
    while all(variables(simplify(extent, {})) for extent in sizes.extents.values()):
        try:
            traced = _attempt(segment, example, sizes, {})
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
