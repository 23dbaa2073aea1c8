"""Runs an ONNX model: each segment is traced for the inputs that it meets, and compiled as a graph."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from refcomp.driver.arguments import solve_sizes, view
from refcomp.driver.compiler import Compiler
from refcomp.driver.graphs import GraphKernel, bind
from refcomp.frontend.onnx.model import Model
from refcomp.frontend.onnx.segments import Feeds, Segment, Traced, arrays_of, outline, trace_segment
from refcomp.spec.errors import Error
from refcomp.spec.graph import Graph, mapped

MAX_VARIANTS = 64
"""How many graphs each segment keeps. The oldest goes first."""


@lru_cache(maxsize=1024)
def _covers(inputs: tuple[Any, ...], sizes: tuple[Any, ...], shapes: tuple[tuple[int, ...], ...]) -> bool:
    try:
        solve_sizes(inputs, shapes, sizes)
    except Error:
        return False
    return True


class ModelKernel:
    """Call it with a model's inputs, by position or name. It returns the outputs: an array, or a tuple of them.

    `program`, `source` and `report` are those of the graph that ran last, and `compiled` counts the graphs.
    """

    def __init__(self, compiler: Compiler, model: Model) -> None:
        self.input_names, self.output_names = model.input_names, model.output_names
        self.compiled = 0
        self._compiler, self._model = compiler, model
        self._lock = threading.Lock()
        self._variants: dict[Segment, deque[tuple[Traced, GraphKernel]]] = {}
        self._last: GraphKernel | None = None

    def _current(self) -> GraphKernel:
        if self._last is None:
            feeds = self._model.example(1)
            self._last = self._variant(self._model.entry, feeds, arrays_of(feeds))[1]
        return self._last

    @property
    def program(self) -> Graph:
        """The graph of lowered kernels."""
        return self._current().program

    @property
    def source(self) -> str:
        """The generated code."""
        return self._current().source

    @property
    def report(self) -> str:
        """The rule that each kernel took, and why not others."""
        return self._current().report

    def _host(self, array: Any) -> np.ndarray:
        return array if type(array) is np.ndarray else self._compiler.backend.to_numpy(array)

    def _variant(self, segment: Segment, feeds: Feeds, arrays: list[Any]) -> tuple[Traced, GraphKernel]:
        def find() -> tuple[Traced, GraphKernel] | None:
            for traced, kernel in tuple(self._variants.get(segment, ())):
                if traced.outline == form and all(
                    (arrays[at].shape, self._host(arrays[at]).tobytes()) == pin for at, pin in traced.pins.items()
                ):
                    shapes = tuple(array.shape for at, array in enumerate(arrays) if at not in traced.pins)
                    if _covers(traced.graph.inputs, traced.graph.sizes, shapes):
                        return traced, kernel
            return None

        form = outline(feeds)
        if found := find():
            return found
        with self._lock:
            if not (found := find()):
                traced = trace_segment(segment, feeds, self._host)
                found = traced, GraphKernel(self._compiler, traced.graph)
                self._variants.setdefault(segment, deque(maxlen=MAX_VARIANTS)).appendleft(found)
                self.compiled += bool(traced.graph.outputs)
            return found

    def _run(self, segment: Segment, feeds: Feeds) -> list[Any]:
        while True:
            arrays = arrays_of(feeds)
            traced, kernel = self._variant(segment, feeds, arrays)
            if traced.graph.outputs:
                self._last = kernel
                arrays += kernel.run([array for at, array in enumerate(arrays) if at not in traced.pins])
            results = mapped(traced.results, int, arrays.__getitem__)
            if traced.pause is None:
                return results
            feeds = {name: mapped(places, int, arrays.__getitem__) for name, places in traced.live.items()}
            feeds[traced.pause.name] = traced.pause.resume(mapped(results, type(arrays[-1]), self._host), self._run)
            segment = traced.rest

    def run(self, values: Mapping[str, Any]) -> list[Any]:
        """The outputs for inputs by name."""
        backend = self._compiler.backend
        feeds = self._model.accept(values, lambda name, value, dtype: view(name, value, dtype, backend))
        return self._run(self._model.entry, feeds)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        outputs = self.run(bind(self._model, args, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
