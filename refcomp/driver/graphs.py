"""A compiled graph, as the callable that `build` returns. It has one variant for each range of its sizes."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from refcomp.driver.compiler import Compiler, building
from refcomp.driver.passes import build_variant, lower
from refcomp.driver.plans import Variant
from refcomp.driver.shortcut import Shortcut
from refcomp.runtime.arguments import solve_sizes, view
from refcomp.spec.expr import Var
from refcomp.spec.graph import Graph, Program, size_range, trace
from refcomp.spec.ir import Func
from refcomp.support.errors import Error
from refcomp.support.locks import lazy_import


class Runner:
    """Call it with the inputs, by position or name. It returns the outputs: an array, or a tuple of them.

    The properties, which mean what a `Kernel`'s do, are those of the variant that ran last. `compiled` counts variants.
    """

    program = property(lambda self: _tidy(self.current().graph))
    source = property(lambda self: self.current().executable.source)
    report = property(lambda self: self.current().report)
    instructions = property(lambda self: getattr(self.current().executable, "instructions", None))

    def __init__(self, compiler: Compiler, program: Program) -> None:
        self.input_names, self.output_names = program.input_names, program.output_names
        self.compiled = 0
        self.verdicts: tuple[Any, ...] = ()
        self.compiler = compiler
        self._shortcut = Shortcut(compiler)
        self._require_device = cache(compiler.require_device)
        self._adding_variant = threading.RLock()

    def current(self) -> Variant:
        """The variant that ran last, or before any call one for small sizes."""
        raise NotImplementedError

    def run(self, inputs: Mapping[str, Any], log: list[Any] | None = None) -> list[Any]:
        """The outputs for inputs by name. Each native call adds its variant, executable, arrays and sizes to `log`."""
        whole = log is None and len(inputs) == len(self.input_names)
        if whole and (outputs := self._shortcut.call(tuple(map(inputs.get, self.input_names)))) is not None:
            return list(outputs)
        self._require_device()
        with self.compiler.backend.calling(inputs.values()):
            return [self._result(output, inputs) for output in self._checked(inputs, log)]

    def _result(self, output: Any, inputs: Mapping[str, Any]) -> Any:
        """An output as the caller gets it. A model's may be a sequence, or absent."""
        if isinstance(output, list):
            return [self._result(part, inputs) for part in output]
        on_device = hasattr(output, "__dlpack__") and not isinstance(output, np.ndarray)
        return self.compiler.backend.result(output, inputs.values()) if on_device else output

    def _checked(self, inputs: Mapping[str, Any], log: list[Any] | None) -> list[Any]:
        """`run`, the long way."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<kernel ({', '.join(self.input_names)}) for {self.compiler.target.name}>"

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if not named and (results := self._shortcut.call(args)) is not None:
            return results[0] if len(results) == 1 else results
        names = self.input_names
        if len(args) > len(names) or set(named) != set(names[len(args) :]):
            got = [f"{len(args)} by position"] * bool(args) + list(named)
            raise Error(f"the inputs are ({', '.join(names)}), but the call gives {', '.join(got) or 'none'}")
        outputs = self.run(dict(zip(names, args, strict=False)) | named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _tidy(graph: Graph) -> Graph:
    """The graph in the order and with the names that reading its text gives."""
    return graph.like(*trace(graph))


def _narrowed(var: Var, size: int) -> Var:
    low, high = size_range(size)
    return var.but(least=max(low, var.least), bound=min(high, var.bound or 0))


def around(graph: Graph, sizes: Sequence[int]) -> Graph:
    """The graph for the range of sizes that shares compiled code with these."""
    narrowed = dict(zip(graph.sizes, map(_narrowed, graph.sizes, sizes), strict=True))
    return graph if tuple(narrowed.values()) == graph.sizes else graph.like(*trace(graph, sizes=narrowed))


class GraphKernel(Runner):
    """A graph that is compiled at once if one range holds all its sizes, and otherwise as calls need."""

    def __init__(self, compiler: Compiler, graph: Graph) -> None:
        super().__init__(compiler, graph)
        self._graph = graph
        self._inputs = [buffer.but(name=name) for buffer, name in zip(graph.inputs, self.input_names, strict=True)]
        self._lowered = any(isinstance(node.callee, Func) and node.callee.lowered for node in graph.nodes)
        self._variants: dict[tuple[Var, ...], Variant] = {}
        self._last: Variant | None = None
        self._select = lru_cache(maxsize=256)(self._variant_for)
        if self._lowered or all(size_range(var.least)[1] >= (var.bound or 0) for var in graph.sizes):
            self.current()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphKernel, (self.compiler, self._graph)

    def _variant(self, sizes: Sequence[int]) -> Variant:
        graph = self._graph
        narrowed = graph.sizes if self._lowered else tuple(map(_narrowed, graph.sizes, sizes))
        if found := self._variants.get(narrowed):
            return found
        with building(), self._adding_variant:
            if narrowed not in self._variants:
                graph = graph if self._lowered else around(graph, sizes)
                self._variants[narrowed] = build_variant(graph, self.compiler)
                self.compiled += 1
            return self._variants[narrowed]

    def _variant_for(self, *shapes: tuple[int, ...]) -> tuple[Variant, Mapping[str, int]]:
        sizes = solve_sizes(self._inputs, shapes, self._graph.sizes)
        return self._variant([sizes[var.name] for var in self._graph.sizes]), sizes

    def current(self) -> Variant:
        self._last = self._last or self._variant([max(var.least, min(2, var.bound or 0)) for var in self._graph.sizes])
        return self._last

    def _checked(self, inputs: Mapping[str, Any], log: list[Any] | None) -> list[Any]:
        arrays = [view(x.name, inputs[x.name], x.dtype, self.compiler.backend) for x in self._inputs]
        variant, sizes = self._select(*[array.shape for array in arrays])
        self._last = variant
        outputs, self.verdicts = variant.run(arrays, sizes, log=log)
        variant.teach(self._shortcut, list(enumerate(map(inputs.get, self.input_names))), outputs, sizes)
        return outputs


def build_graph(x: Any, compiler: Compiler) -> Runner:
    """The callable of a graph or a model."""
    if isinstance(source := getattr(x, "model", None) or x, Graph):
        return GraphKernel(compiler, source)
    with lazy_import():
        from refcomp.driver.models import ModelKernel
    return ModelKernel(compiler, source)


def lower_graph(x: Any, compiler: Compiler) -> Graph:
    """The graph of lowered kernels, for the whole range of its sizes."""
    if not isinstance(x, Graph):
        raise Error("this model's graph depends on its inputs; build it, call it, and read the kernel's `program`")
    return _tidy(lower(x, compiler)[0])
