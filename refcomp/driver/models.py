"""Runs an ONNX model: each segment is traced for the inputs that it meets, and compiled as a graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from refcomp.driver.arguments import view
from refcomp.driver.compiler import Compiler
from refcomp.driver.graphs import GraphKernel, Runner, sizes_at
from refcomp.driver.plans import Variant
from refcomp.frontend.onnx.model import Model
from refcomp.frontend.onnx.segments import Feeds, Segment, Traced, arrays_of, each, outline, trace_segment
from refcomp.spec.errors import Error
from refcomp.spec.expr import variables
from refcomp.spec.graph import Graph, mapped

MAX_VARIANTS = 64
"""How many graphs each segment keeps. The oldest goes first."""


class _NeedsValues(Error):
    def __init__(self) -> None:
        super().__init__("this model's graph depends on the values of its inputs, so call it first")


def _no_values(array: Any) -> np.ndarray:
    raise _NeedsValues


class _Compiled:
    """A traced graph and its kernel, of which there is none if the graph has nothing to compute."""

    def __init__(self, traced: Traced, kernel: GraphKernel | None) -> None:
        self.traced, self.kernel = traced, kernel
        self.sizes_at = lru_cache(maxsize=256)(partial(sizes_at, traced.extents))


@dataclass
class _History:
    """A segment's graphs, newest first, and the shapes that it has met."""

    variants: deque[_Compiled] = field(default_factory=lambda: deque(maxlen=MAX_VARIANTS))
    shapes: dict[Any, Any] = field(default_factory=dict)


class ModelKernel(Runner):
    """A model that is compiled at once if its shapes are fixed, and otherwise as calls need."""

    def __init__(self, compiler: Compiler, model: Model) -> None:
        super().__init__(compiler, model)
        self._model = model
        self._segments: WeakKeyDictionary[Segment, _History] = WeakKeyDictionary()
        self._kernels: WeakValueDictionary[Graph, GraphKernel] = WeakValueDictionary()
        self._last: GraphKernel | None = None
        self._verdicts: tuple[Any, ...] = ()
        if model.plain and not variables([extent for x in model.inputs for extent in x.shape]):
            with suppress(_NeedsValues):
                self._last = self._variant(model.entry, model.example(1), _no_values).kernel

    def current(self) -> Variant:
        kernel = self._last or self._variant(self._model.entry, self._model.example(2), _no_values).kernel
        if kernel is None:
            raise _NeedsValues
        return kernel.current()

    @property
    def verdicts(self) -> tuple[Any, ...]:
        return self._verdicts

    def _host(self, array: Any) -> np.ndarray:
        return array if type(array) is np.ndarray else self._compiler.backend.to_numpy(array)

    def _variant(self, segment: Segment, feeds: Feeds, host: Callable[[Any], np.ndarray]) -> _Compiled:
        form, arrays = outline(feeds), arrays_of(feeds)
        lengths = tuple([length for array in arrays for length in array.shape])

        def find() -> _Compiled | None:
            history = self._segments.get(segment)
            for variant in tuple(history.variants if history else ()):
                fits = variant.traced.outline == form and variant.sizes_at(lengths) is not None
                if fits and all(host(arrays[at]).tobytes() == pin for at, pin in variant.traced.pins.items()):
                    return variant
            return None

        if found := find():
            return found
        with self._lock:
            if found := find():
                return found
            history = self._segments.setdefault(segment, _History())
            traced = trace_segment(segment, feeds, host, history.shapes)
            if not (kernel := self._kernels.get(traced.graph)) and traced.graph.outputs:
                kernel = self._kernels[traced.graph] = GraphKernel(self._compiler, traced.graph)
                self.compiled += 1
            history.variants.appendleft(found := _Compiled(traced, kernel))
            return found

    def _run(self, segment: Segment, feeds: Feeds, verdicts: list[Any]) -> list[Any]:
        def run_body(body: Segment, feeds: Feeds) -> list[Any]:
            return self._run(body, feeds, verdicts)

        while True:
            variant, arrays = self._variant(segment, feeds, self._host), arrays_of(feeds)
            traced = variant.traced
            if kernel := variant.kernel:
                self._last = kernel
                arrays += kernel.launch([arrays[at] for at in traced.reads])
                verdicts += kernel.verdicts
            results = mapped(traced.results, int, arrays.__getitem__)
            if traced.pause is None or traced.rest is None:
                return results
            feeds = {name: mapped(places, int, arrays.__getitem__) for name, places in traced.live.items()}
            feeds[traced.pause.name] = traced.pause.resume(each(results, self._host), run_body)
            segment = traced.rest

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        backend, verdicts = self._compiler.backend, list[Any]()
        feeds = self._model.accept(inputs, lambda name, value, dtype: view(name, value, dtype, backend))
        outputs = self._run(self._model.entry, feeds, verdicts)
        self._verdicts = tuple(verdicts)
        return outputs
