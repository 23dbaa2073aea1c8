"""Runs an ONNX model: each segment is traced for the inputs that it meets, and compiled as a graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from refcomp.driver.compiler import Compiler, building
from refcomp.driver.graphs import Runner
from refcomp.driver.passes import build_variant, remembered
from refcomp.driver.plans import Variant
from refcomp.frontend.onnx.model import Model
from refcomp.frontend.onnx.scope import PINNED_ELEMENTS
from refcomp.frontend.onnx.segments import Feeds, Segment, Traced, arrays_of, each, outline, trace_segment
from refcomp.runtime.arguments import solve_sizes, view
from refcomp.spec.expr import Buffer, variables
from refcomp.spec.graph import Graph, mapped
from refcomp.support.errors import Error
from refcomp.support.fenv import default_floats

MAX_VARIANTS = 64
"""How many graphs each segment keeps. The oldest goes first."""
BETWEEN_CALLS: ContextVar[Callable[[], None]] = ContextVar("between_calls", default=lambda: None)
"""Called whenever a running model is back on the host, as on each trip of a loop. It may raise to end the run."""
_WORTH_CACHING = 32  # nodes


class _NeedsValues(Error):
    def __init__(self) -> None:
        super().__init__("this model's graph depends on the values of its inputs, so call it first")


def _no_values(array: Any) -> np.ndarray:
    raise _NeedsValues


def _sizes_at(extents: Buffer, lengths: tuple[int, ...]) -> Mapping[str, int] | None:
    """The sizes at which some extents, of which most are repeats, have these lengths; or None if there are none."""
    pairs = dict.fromkeys(zip(extents.shape, lengths, strict=True))
    distinct = extents.but(shape=tuple(extent for extent, _ in pairs))
    try:
        return solve_sizes([distinct], [[length for _, length in pairs]], tuple(variables(distinct.shape)))
    except Error:
        return None


class _Compiled:
    """A traced graph and its kernel, of which there is none if the graph has nothing to compute."""

    def __init__(self, traced: Traced, kernel: Variant | None) -> None:
        self.traced, self.kernel = traced, kernel
        self._sizes_at = lru_cache(maxsize=256)(partial(_sizes_at, traced.extents))

    def sizes(self, arrays: Sequence[Any], host: Callable[[Any], np.ndarray]) -> Mapping[str, int] | None:
        """The values of its size parameters for arrays of its outline, or None if it does not cover those."""
        numbers = [length for array in arrays for length in array.shape]
        for at in self.traced.counted:
            numbers += host(arrays[at]).ravel()[:PINNED_ELEMENTS].tolist()
        same = all(host(arrays[at]).tobytes() == pin for at, pin in self.traced.pins.items())
        return self._sizes_at(tuple(numbers)) if same and len(numbers) == len(self.traced.extents.shape) else None


@dataclass
class _History:
    """A segment's graphs, newest first, and the sizes that it has met."""

    variants: deque[_Compiled] = field(default_factory=lambda: deque(maxlen=MAX_VARIANTS))
    seen: dict[Any, Any] = field(default_factory=dict)


class ModelKernel(Runner):
    """A model that is compiled at once if its shapes are fixed, and otherwise as calls need."""

    def __init__(self, compiler: Compiler, model: Model) -> None:
        super().__init__(compiler, model)
        self._model = model
        self._segments: WeakKeyDictionary[Segment, _History] = WeakKeyDictionary()
        self._kernels: WeakValueDictionary[Graph, Variant] = WeakValueDictionary()
        self._last: Variant | None = None
        if model.plain and not variables([extent for x in model.inputs for extent in x.shape]):
            with suppress(_NeedsValues):
                self._last = self._variant(model.entry, model.example(1), _no_values)[0].kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelKernel, (self.compiler, self._model)

    def current(self) -> Variant:
        kernel = self._last or self._variant(self._model.entry, self._model.example(2), _no_values)[0].kernel
        if kernel is None:
            raise _NeedsValues
        return kernel

    def _host(self, array: Any) -> np.ndarray:
        return array if type(array) is np.ndarray else self.compiler.backend.to_numpy(array)

    def _trace(self, segment: Segment, feeds: Feeds, host: Callable[[Any], np.ndarray], history: _History) -> Traced:
        """A large model's first trace is cached, if shapes alone decide it."""
        first = segment is self._model.entry and not history.seen and len(segment.nodes) >= _WORTH_CACHING
        if not first or (digest := self._model.digest) is None:
            return trace_segment(segment, feeds, host, history.seen)
        traced, history.seen = remembered(
            f"trace {digest} {outline(feeds)} {[array.shape for array in arrays_of(feeds)]}",
            (weight.constant for weight in self._model.weights.values()),
            lambda: (trace_segment(segment, feeds, host, history.seen), history.seen),
            lambda made: made[0].by_shapes,
        )
        return traced

    def _variant(self, segment: Segment, feeds: Feeds, host: Callable[[Any], np.ndarray]) -> tuple[_Compiled, Any]:
        form, arrays = outline(feeds), arrays_of(feeds)

        def find() -> tuple[_Compiled, Any] | None:
            history = self._segments.get(segment)
            for variant in tuple(history.variants if history else ()):
                if variant.traced.outline == form and (sizes := variant.sizes(arrays, host)) is not None:
                    return variant, sizes
            return None

        if found := find():
            return found
        with building(), self._adding_variant:
            if found := find():
                return found
            history = self._segments.setdefault(segment, _History())
            traced = self._trace(segment, feeds, host, history)
            if not (kernel := self._kernels.get(traced.graph)) and traced.graph.outputs:
                kernel = self._kernels[traced.graph] = build_variant(traced.graph, self.compiler)
                self.compiled += 1
            history.variants.appendleft(variant := _Compiled(traced, kernel))
            return variant, variant.sizes(arrays, host)

    def _run(
        self, segment: Segment, feeds: Feeds, verdicts: list[Any], log: list[Any] | None, found: Any = None
    ) -> list[Any]:
        while True:
            BETWEEN_CALLS.get()()
            (variant, sizes), arrays = found or self._variant(segment, feeds, self._host), arrays_of(feeds)
            traced = variant.traced
            if kernel := variant.kernel:
                self._last = kernel
                outputs, matched = kernel.run([arrays[at] for at in traced.reads], sizes, log=log)
                arrays += outputs
                verdicts += matched
            results = mapped(traced.results, int, arrays.__getitem__)
            if traced.pause is None or traced.rest is None:
                return results
            feeds = {name: mapped(places, int, arrays.__getitem__) for name, places in traced.live.items()}
            feeds[traced.pause.name] = traced.pause.resume(
                each(results, self._host), partial(self._run, verdicts=verdicts, log=log)
            )
            segment, found = traced.rest, None

    @default_floats()  # the host converts lists, and reads values between native calls
    def _checked(self, inputs: Mapping[str, Any], log: list[Any] | None) -> list[Any]:
        backend, verdicts = self.compiler.backend, list[Any]()
        feeds = self._model.accept(inputs, lambda name, value, dtype: view(name, value, dtype, backend))
        variant, sizes = found = self._variant(self._model.entry, feeds, self._host)
        outputs = self._run(self._model.entry, feeds, verdicts, log, found)
        self.verdicts = tuple(verdicts)
        traced, count = variant.traced, len(feeds)
        by_shapes = traced.by_shapes and tuple(feeds) == self.input_names and not self._model.coded
        if variant.kernel and by_shapes and traced.results == list(range(count, count + len(outputs))):
            places = {at: place for place, at in enumerate(traced.reads)}
            given = [(places.get(at, -1), inputs.get(name)) for at, name in enumerate(feeds)]
            variant.kernel.teach(self._shortcut, given, outputs, sizes)
        else:
            self._shortcut.forget()
        coded = map(self._model.coded.get, self._model.output_names)
        return [y if dtype is None else self._host(y).view(dtype) for y, dtype in zip(outputs, coded, strict=True)]


def graphs_run(model: Model, inputs: Mapping[str, Any]) -> list[tuple[Graph, Mapping[str, int]]]:
    """The graph and the sizes of each native call for some inputs. A model with several is run on the host."""
    host = Compiler.create("cpu")
    feeds = model.accept(inputs, lambda name, value, dtype: view(name, value, dtype, host.backend))
    if (traced := trace_segment(model.entry, feeds, np.asarray, {})).pause is None:
        return [(traced.graph, _Compiled(traced, None).sizes(arrays_of(feeds), np.asarray) or {})]
    kernel, calls = ModelKernel(host, model), list[Any]()
    kernel.run(inputs, calls)
    graphs = {variant: graph for graph, variant in kernel._kernels.items()}
    return [(graphs[variant], sizes) for variant, _, _, sizes in calls]
