"""Compiles a graph to one plan for each range of its sizes, and runs it as one native call."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.driver.arguments import allocate, evaluate, solve_sizes, view
from refcomp.driver.compiler import Compiler
from refcomp.driver.kernel import Kernel
from refcomp.graph.folding import fold, hoist
from refcomp.graph.fusion import fuse
from refcomp.graph.layout import carry_layouts
from refcomp.graph.memory import most_bytes, own_outputs, plan_memory
from refcomp.spec.affine import Interval
from refcomp.spec.backend import Executable, Scheduled
from refcomp.spec.errors import CompilerBug, Error, InvalidProgram
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Apply, Graph, Program, size_range, trace
from refcomp.spec.ir import Func, fresh

ROOMY_ARENA = 1 << 30
"""A range of sizes whose arena would be larger than this gets a plan for each exact size instead."""
INTERPRETED_BYTES = 1 << 16
"""Constants smaller than this are folded by the interpreter, which starts sooner than a compiler."""


@dataclass(frozen=True)
class Lowered:
    """A graph of lowered kernels and views, and the rules' report."""

    graph: Graph
    report: str


def _schedule(graph: Graph, compiler: Compiler, reports: dict[str, tuple[str, ...]]) -> Graph:
    """Give each distinct kernel its rules, and make the packing of its weights a call of its own."""
    constants = {buffer for buffer, _ in graph.constants}
    taken = {buffer.name for buffer in (*graph.inputs, *constants, *(y for node in graph.nodes for y in node.results))}
    func_names = {node.callee.name for node in graph.nodes if isinstance(node.callee, Func)}
    done: dict[tuple[Func, frozenset[str]], tuple[Func | None, Func]] = {}
    nodes: list[Apply] = []
    for node in graph.nodes:
        if not isinstance(func := node.callee, Func):
            nodes.append(node)
            continue
        given = {param.name: buffer for param, buffer in zip(func.params, node.arguments, strict=False)}
        fixed = frozenset(name for name, buffer in given.items() if buffer in constants)
        if (func, fixed) not in done:
            scheduled = compiler.schedule(func, fixed)
            func_names.add(name := fresh(func.name, func_names) if func.name in reports else func.name)
            reports[name], kernel = scheduled.report, scheduled.func.but(name=name)
            done[func, fixed] = (not kernel.lowered and hoist(kernel, fixed, compiler.check)) or (None, kernel)
        pack, kernel = done[func, fixed]
        if pack:
            sources = tuple(given[param.name] for param in pack.params if param.name in fixed)
            for param in pack.params[len(sources) :]:
                given[param.name] = param.but(name=fresh(f"{node.results[0].name}_{param.name}", taken))
                taken.add(given[param.name].name)
            nodes.append(Apply(pack, sources, tuple(given[param.name] for param in pack.params[len(sources) :])))
        nodes.append(Apply(kernel, tuple(given[p.name] for p in kernel.params[: -len(node.results)]), node.results))
    return graph.but(nodes=tuple(nodes))


def _lower_kernels(graph: Graph, compiler: Compiler, reports: Mapping[str, tuple[str, ...]]) -> Lowered:
    """Lower each distinct kernel. Those in `reports` have had their rules."""
    graph = own_outputs(graph)
    funcs = dict.fromkeys(node.callee for node in graph.nodes if isinstance(node.callee, Func))
    lowered: dict[Any, Scheduled] = {func: compiler.lower(func, scheduled=func.name in reports) for func in funcs}
    nodes = tuple(node.but(callee=lowered[node.callee].func) if node.callee in funcs else node for node in graph.nodes)
    lines = [f"{func.name}: {line}" for func in funcs for line in reports.get(func.name, lowered[func].report)]
    return Lowered(graph.but(nodes=nodes), "\n".join(lines))


def _require_memory(what: str, size: int) -> None:
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise Error(f"{what} needs {size / 2**30:,.0f} GiB, which does not fit in memory")


def _lower(graph: Graph, compiler: Compiler) -> Lowered:
    def on_host(constants: Graph) -> Sequence[np.ndarray]:
        small = sum(most_bytes(y) for node in constants.nodes for y in node.results) < INTERPRETED_BYTES
        name = "interp" if small or compiler.target.name == "interp" else "cpu"
        host = Compiler.create(name, compiler.threads, strict=True, check=compiler.check)
        return _Variant(host, _lower_kernels(constants, host, {})).run([], {})

    for buffer, data in graph.constants:
        if data.array is None:
            raise InvalidProgram(
                f"the text names the constant {buffer.name} by its digest; load the model that holds it"
            )
    graph = fuse(carry_layouts(graph, compiler.check), compiler.check)
    for result in (result for node in graph.nodes for result in node.results):
        _require_memory(result.name, most_bytes(result, {var: (var.least, var.least) for var in graph.sizes}))
    reports: dict[str, tuple[str, ...]] = {}
    graph = _schedule(fold(graph, on_host), compiler, reports)
    lowered = _lower_kernels(fold(graph, on_host), compiler, reports)
    return replace(lowered, graph=lowered.graph.like(*trace(lowered.graph)))


class _Variant:
    """A lowered graph, compiled for sizes within `ranges`."""

    def __init__(self, compiler: Compiler, lowered: Lowered, ranges: Sequence[Interval] = ()) -> None:
        self.compiler, self.lowered, self.graph = compiler, lowered, lowered.graph
        self._compile = lru_cache(maxsize=4)(self._compile_for)
        self._shapes = lru_cache(maxsize=256)(self._output_shapes)
        self._kernels: dict[Func, Kernel] = {}
        bounds = ranges or [(var.least, var.bound or 0) for var in self.graph.sizes]
        plan, constants = plan_memory(self.graph, dict(zip(self.graph.sizes, bounds, strict=True)))
        self.executable = compiler.compile(plan, constants) if plan.arena_bytes <= ROOMY_ARENA else None

    def _compile_for(self, *sizes: int) -> Executable:
        plan, constants = plan_memory(self.graph, {var: (n, n) for var, n in zip(self.graph.sizes, sizes, strict=True)})
        _require_memory(f"the working memory of {self.graph.name}", plan.arena_bytes)
        return self.compiler.compile(plan, constants)

    def _output_shapes(self, *sizes: tuple[str, int]) -> list[list[int]]:
        return [[evaluate(extent, dict(sizes)) for extent in output.shape] for output in self.graph.outputs]

    @property
    def source(self) -> str:
        return (self.executable or self._compile(*(var.least for var in self.graph.sizes))).source

    def run(self, arrays: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        backend, shapes = self.compiler.backend, self._shapes(*sizes.items())
        executable = self.executable or self._compile(*(sizes[var.name] for var in self.graph.sizes))
        inputs = [backend.adopt(array) for array in arrays]
        outputs = [
            allocate(backend, y.name, shape, y.dtype) for y, shape in zip(self.graph.outputs, shapes, strict=True)
        ]
        executable(inputs + outputs, sizes)
        if self.compiler.check and self.compiler.target.name != "interp":
            self._check(list(map(backend.to_numpy, inputs)), list(map(backend.to_numpy, outputs)), sizes)
        return list(map(backend.to_numpy, outputs)) if all(type(x) is np.ndarray for x in arrays) else outputs

    def _check(self, inputs: list[np.ndarray], outputs: list[np.ndarray], sizes: Mapping[str, int]) -> None:
        """Match each kernel on its real inputs, in memory of its own, and then the whole plan against those results."""
        values: dict[Buffer, Any] = {buffer: data.array for buffer, data in self.graph.constants}
        values.update(zip(self.graph.inputs, inputs, strict=True))
        for place, node in enumerate(self.graph.nodes):
            arrays = [values[buffer] for buffer in node.inputs]
            shapes = [[evaluate(extent, sizes) for extent in y.shape] for y in node.results]
            if not isinstance(func := node.callee, Func):
                values[node.results[0]] = arrays[0].reshape(shapes[0])
                continue
            arrays += [np.zeros(shape, y.dtype.numpy) for y, shape in zip(node.results, shapes, strict=True)]
            if func not in self._kernels:
                self._kernels[func] = Kernel(self.compiler, Scheduled(func))
            own = {var.name: sizes[var.name] for var in func.sizes}
            try:
                self._kernels[func](*arrays, **own)
            except CompilerBug as error:
                folder = _save_reproducer(func, arrays[: len(node.inputs)])
                raise CompilerBug(
                    f"call {place + 1} of {self.graph.name}, {node.results[0].name} = {func.name}(...), is the first "
                    f"that differs: {str(error).splitlines()[0]}\nThe kernel and its inputs are in {folder}"
                ) from None
            values.update(zip(node.results, arrays[len(node.inputs) :], strict=True))
        for name, buffer, got in zip(self.graph.output_names, self.graph.outputs, outputs, strict=True):
            if not ((got == values[buffer]) | ((got != got) & (values[buffer] != values[buffer]))).all():
                raise CompilerBug(f"every kernel matches the interpreter, but their plan gives another {name}")


def _save_reproducer(func: Func, inputs: Sequence[np.ndarray]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="refcomp-"))
    (folder / "kernel.tvmscript").write_text(f"{func}\n", encoding="utf-8")
    arrays: dict[str, Any] = {param.name: array for param, array in zip(func.params, inputs, strict=False)}
    np.savez(folder / "inputs.npz", **arrays)
    return folder


def bind(program: Program, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name."""
    names = program.input_names
    if len(args) > len(names) or set(named) != set(names[len(args) :]):
        got = [f"{len(args)} by position"] * bool(args) + list(named)
        raise Error(f"the inputs are ({', '.join(names)}), but the call gives {', '.join(got) or 'none'}")
    return dict(zip(names, args, strict=False)) | dict(named)


class GraphKernel:
    """Call it with a graph's inputs, by position or name. It returns the outputs: an array, or a tuple of them.

    With size parameters, `program`, `source` and `report` are those of the range that ran last.
    """

    def __init__(self, compiler: Compiler, graph: Graph) -> None:
        self.input_names, self.output_names = graph.input_names, graph.output_names
        self.variants: dict[tuple[Interval, ...], _Variant] = {}
        self._compiler, self._graph = compiler, graph
        self._lock = threading.Lock()
        self._last: _Variant | None = None
        self._select = lru_cache(maxsize=256)(self._variant_for)
        self._device_found = False
        if all(size_range(var.least)[1] >= (var.bound or 0) for var in graph.sizes):
            self._current()

    def _variant(self, sizes: Sequence[int]) -> _Variant:
        graph = self._graph
        ranges = tuple(
            (max(low, var.least), min(high, var.bound or 0))
            for var, (low, high) in zip(graph.sizes, map(size_range, sizes), strict=True)
        )
        with self._lock:
            if ranges not in self.variants:
                narrowed = {var: var.but(least=a, bound=b) for var, (a, b) in zip(graph.sizes, ranges, strict=True)}
                lowered = any(isinstance(node.callee, Func) and node.callee.lowered for node in graph.nodes)
                if not lowered and tuple(narrowed.values()) != graph.sizes:
                    graph = graph.like(*trace(graph, sizes=narrowed))
                self.variants[ranges] = _Variant(self._compiler, _lower(graph, self._compiler), ranges * lowered)
            return self.variants[ranges]

    def _variant_for(self, *shapes: tuple[int, ...]) -> tuple[_Variant, dict[str, int]]:
        named = [buffer.but(name=name) for buffer, name in zip(self._graph.inputs, self.input_names, strict=True)]
        sizes = solve_sizes(named, shapes, self._graph.sizes)
        return self._variant([sizes[var.name] for var in self._graph.sizes]), sizes

    def _current(self) -> _Variant:
        self._last = self._last or self._variant([max(var.least, min(2, var.bound or 0)) for var in self._graph.sizes])
        return self._last

    @property
    def program(self) -> Graph:
        """The graph of lowered kernels."""
        return self._current().graph

    @property
    def source(self) -> str:
        """The generated code."""
        return self._current().source

    @property
    def report(self) -> str:
        """The rule that each kernel took, and why not others."""
        return self._current().lowered.report

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The outputs for inputs in order."""
        if not self._device_found:
            self._compiler.require_device()
            self._device_found = True
        given = zip(self.input_names, values, self._graph.inputs, strict=True)
        arrays = [view(name, value, buffer.dtype, self._compiler.backend) for name, value, buffer in given]
        variant, sizes = self._select(*[array.shape for array in arrays])
        self._last = variant
        return variant.run(arrays, sizes)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        given = bind(self._graph, args, named)
        outputs = self.run([given[name] for name in self.input_names])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def build_graph(x: Any, compiler: Compiler) -> Any:
    """The callable of a graph or a model."""
    if isinstance(x, Graph) and x.model is None:
        return GraphKernel(compiler, x)
    from refcomp.driver.models import ModelKernel

    return ModelKernel(compiler, x.model if isinstance(x, Graph) else x)


def lower_graph(x: Any, compiler: Compiler) -> Graph:
    """The graph of lowered kernels, for the whole range of its sizes."""
    if not isinstance(x, Graph):
        raise Error("this model's graph depends on its inputs; build it, call it, and read the kernel's `program`")
    return _lower(x, compiler).graph
