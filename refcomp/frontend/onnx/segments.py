"""Traces ONNX nodes into a graph for inputs like those at hand. It ends where a shape or a branch needs data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from refcomp import ops
from refcomp.frontend.onnx.context import Context
from refcomp.frontend.onnx.protos import names_read
from refcomp.frontend.onnx.scope import PINNED_ELEMENTS, Pause, Pin, Scope, Tracer
from refcomp.frontend.onnx.sizes import Sizes
from refcomp.spec.affine import simplify
from refcomp.spec.data import constant
from refcomp.spec.dtypes import F16, F32, INDEX, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Expr, variables
from refcomp.spec.graph import Graph, freeze, mapped, size_range
from refcomp.spec.scalar import Undecided, as_dim, as_shape
from refcomp.spec.tensor import Tensor, in_order
from refcomp.support.errors import InvalidProgram

Feeds = Mapping[str, Any]
"""Values by name: an array, a list of values for an ONNX sequence, or None for an empty optional."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The nodes that remain. `fixed` has the values that need no input, and `labels` names the dimensions of feeds.

    The results of an `inner` segment, such as a loop's body, never reach a user, so they may be its feeds themselves.
    The feeds in `halves` are float16 values that come as float32, so that a CPU need not round them between segments.
    """

    context: Context
    nodes: Sequence[NodeProto]
    outputs: Sequence[str]
    fixed: Mapping[str, Any]
    labels: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    inner: bool = False
    halves: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph for feeds of one `outline`, in which some arrays have the bytes of `pins`.

    `extents` has, end to end, the shapes of all the arrays and then the elements of those that are `counted`.
    An integer is a place among the feeds' arrays followed by the graph's outputs, and the graph `reads` some. With no
    `pause`, the results are the segment's outputs; with one, they are what it needs, and `rest` goes on from `live`.
    """

    outline: Any
    extents: Buffer
    counted: Sequence[int]
    pins: Mapping[int, bytes]
    graph: Graph
    reads: Sequence[int]
    results: Any
    live: Mapping[str, Any]
    pause: Pause | None
    rest: Segment | None

    @property
    def by_shapes(self) -> bool:
        """Whether it is the whole segment, and no value of the feeds went into it."""
        return not (self.pause or self.pins or self.counted)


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


class _Inputs:
    """Makes a tensor for each array of some feeds. The integers of a small pinned one are followed like a shape."""

    def __init__(self, segment: Segment, sizes: Sizes, pins: Mapping[int, np.ndarray]) -> None:
        self.labels, self.sizes, self.pins = segment.labels, sizes, pins
        self.places: dict[Tensor, int] = {}
        self.counted: dict[int, tuple[Expr, ...]] = {}
        self.parts: Counter[str] = Counter()

    def declare(self, name: str, array: Any) -> Tensor:
        at, key, dtype = len(self.places), f"{name}{self.parts[name] or ''}", as_dtype(array.dtype)
        self.parts[name] += 1
        if at not in self.pins:
            tensor = Tensor(as_shape(self.sizes.follow(key, array.shape, self.labels.get(name, ()))), dtype, name)
        elif array.dtype.kind == "i" and array.size <= PINNED_ELEMENTS:
            self.counted[at] = numbers = self.sizes.follow(f"{key}_value", self.pins[at].ravel().tolist())
            symbolic = variables(numbers) and ops.reshape(ops.extents(list(map(as_dim, numbers))), array.shape)
            tensor = symbolic.astype(dtype) if symbolic else constant(self.pins[at])
        else:
            tensor = constant(self.pins[at])
        self.places[tensor] = at
        return tensor

    def extents(self) -> Buffer:
        shapes = [*(x.buffer.shape for x in self.places), *self.counted.values()]
        return Buffer("extents", tuple(extent for shape in shapes for extent in shape), INDEX)


def _attempt(segment: Segment, feeds: Feeds, sizes: Sizes, pins: Mapping[int, np.ndarray]) -> Traced:
    given = _Inputs(segment, sizes, pins)
    places = given.places
    env = {**segment.fixed, **{name: each(value, partial(given.declare, name)) for name, value in feeds.items()}}
    env |= {name: ops.astype(env[name], F16, storage=True) for name in segment.halves}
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
    # A call takes its operands even if no element of them matters, as in a product over an empty axis.
    calls = in_order(outputs, lambda x: x.origins[-1] if x.origins else x.stage)
    read = {*outputs, *(x for call in calls for x in call.inputs)} if shares else places
    inputs = [x for x in places if places[x] not in pins and (x in read or variables(x.buffer.shape))]
    plain = not pause and all(type(result) is int for result in results) and len(results) == len(outputs)
    names = [x.name for x in inputs], segment.outputs if plain else [y.name for y in outputs]
    held = {at: array.tobytes() for at, array in pins.items() if at not in given.counted}
    graph, reads = freeze("main", inputs, outputs, *names), [places[x] for x in inputs]
    return Traced(outline(feeds), given.extents(), list(given.counted), held, graph, reads, results, live, pause, rest)


def _remainder(rest: Segment, tracer: Tracer) -> tuple[Segment, dict[str, Any]]:
    """The segment that goes on after a pause, and the values that it must be fed."""
    needed = names_read(rest.nodes) | set(rest.outputs)
    kept = {name: value for name, value in tracer.env.items() if name in needed or name.startswith(tracer.prefix)}
    fixed = {name: value for name, value in kept.items() if tracer.is_fixed(value)}
    live = {name: value for name, value in kept.items() if name not in fixed}
    shapes = {name: value.shape for name, value in live.items() if isinstance(value, Tensor)}
    labels = {name: [None if type(n) is int else str(n) for n in shape] for name, shape in shapes.items()}
    halves = [name for name in shapes if live[name].dtype is F16 and live[name].stage]
    live |= {name: live[name].astype(F32) for name in halves}
    return replace(rest, fixed=fixed, labels=labels, halves=halves), live


def trace_segment(segment: Segment, feeds: Feeds, host: Callable[[Any], np.ndarray], seen: dict[Any, Any]) -> Traced:
    """The graph of as many nodes as can be traced before some have run. `seen` keeps sizes from call to call."""
    sizes, arrays = Sizes(size_range, seen), arrays_of(feeds)
    pins: dict[int, np.ndarray] = {}
    while True:
        try:
            return _attempt(segment, feeds, sizes, pins)
        except Undecided as undecided:
            sizes.settle(undecided.question)
        except Pin as pin:
            pins.update((place, host(arrays[place]).copy()) for place in pin.inputs)
        except InvalidProgram:
            if not variables(sizes.extents.values()):
                raise
            sizes = Sizes(lambda size: (size, size), seen)  # what is left to fail then fails with plain numbers


def whole_graph(segment: Segment, example: Feeds) -> Graph | None:
    """The one graph of a segment for a wide range of every named dimension, if it has one."""
    sizes = Sizes(lambda size: (1, DEFAULT_BOUND), {})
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
