"""Runs a graph of lowered kernels as one native call, and with `check` holds that against the interpreter."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.driver.compiler import Compiler
from refcomp.driver.kernel import Kernel
from refcomp.driver.shortcut import Shortcut
from refcomp.graph.memory import plan_memory
from refcomp.runtime.arguments import adopt, allocate
from refcomp.spec.addresses import extent_at, footprint, shape_at
from refcomp.spec.backend import ARENA_ALIGNMENT, Executable, Report, Scheduled, report_text
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import CompilerBug, Trap
from refcomp.support.locks import lazy_import

ROOMY_ARENA = 1 << 30
"""A range of sizes whose arena would be larger than this is planned in parts, each close to the sizes at hand."""


def _rounded_up(size: int) -> int:
    """The next number with at most three significant bits."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Variant:
    """A lowered graph, compiled for the whole range of its sizes if that is roomy, and otherwise in parts."""

    def __init__(
        self, compiler: Compiler, graph: Graph, report: Report | None = None, sources: Mapping[str, Func] | None = None
    ) -> None:
        self.compiler, self.graph, self.outcomes, self.sources = compiler, graph, report or {}, sources or {}
        self.report = report_text(self.outcomes)
        self._part = lru_cache(maxsize=4)(self._compile_up_to)
        self._shapes = lru_cache(maxsize=256)(self._output_shapes)
        self._kernel = cache(lambda func: Kernel(compiler, Scheduled(func), self.sources.get(func.name)))
        self._alignment = getattr(compiler.target, "arena_alignment", ARENA_ALIGNMENT)
        plan, constants = plan_memory(graph, {}, self._alignment)
        self._last = self._whole = compiler.compile(plan, constants) if plan.arena_bytes <= ROOMY_ARENA else None

    def _compile_up_to(self, *sizes: int) -> Executable:
        ranges = {var: (var.least, min(n, var.bound or 0)) for var, n in zip(self.graph.sizes, sizes, strict=True)}
        plan, constants = plan_memory(self.graph, ranges, self._alignment)
        outputs = sum(footprint(output, ranges) for output in self.graph.outputs)
        self.compiler.require_memory(f"the working memory of {self.graph.name}", plan.arena_bytes + outputs)
        return self.compiler.compile(plan, constants)

    def _output_shapes(self, *sizes: tuple[str, int]) -> list[tuple[int, ...]]:
        values = {n: extent_at(n, dict(sizes)) for n in {n for output in self.graph.outputs for n in output.shape}}
        shapes = [tuple(map(values.__getitem__, output.shape)) for output in self.graph.outputs]
        total = sum(math.prod(shape) * y.dtype.bytes for shape, y in zip(shapes, self.graph.outputs, strict=True))
        self.compiler.require_memory(f"the result of {self.graph.name}", total)
        return shapes

    @property
    def executable(self) -> Executable:
        """The compiled plan that ran last, or before any call one for the least sizes."""
        return self._last or self._part(*(var.least for var in self.graph.sizes))

    def run(
        self, arrays: Sequence[Any], sizes: Mapping[str, int], into: Any = None, log: list[Any] | None = None
    ) -> tuple[list[Any], Any]:
        """The outputs, as NumPy arrays if all the inputs are; and with `check`, how each kernel was matched."""
        backend, shapes = self.compiler.backend, self._shapes(*sizes.items())
        self._last = executable = self._whole or self._part(*(_rounded_up(sizes[var.name]) for var in self.graph.sizes))
        inputs = [adopt(backend, x.name, array) for x, array in zip(self.graph.inputs, arrays, strict=True)]
        wanted = zip(self.graph.outputs, shapes, strict=True)
        outputs = into or [allocate(backend, y.name, shape, y.dtype) for y, shape in wanted]
        try:
            executable(inputs + outputs, sizes)
        except Trap as trap:
            trap.args = (self._in_own_names(str(trap), sizes), *trap.args[1:])
            raise
        if log is not None:
            log.append((self, executable, inputs + outputs, sizes))
        verdicts = self._check(inputs, outputs, sizes) if self.compiler.check else ()
        on_host = all(type(x) is np.ndarray for x in arrays)
        return list(map(backend.to_numpy, outputs)) if on_host else outputs, verdicts

    def teach(self, shortcut: Shortcut, given: Sequence[tuple[int, Any]], outputs: Sequence[Any], sizes: Any) -> None:
        """Tell a shortcut of a call that was this variant's alone. Each of `given` has its place among the inputs."""
        shortcut.learn(self._whole, sizes, given, list(enumerate(outputs, len(self.graph.inputs))))

    def _in_own_names(self, message: str, sizes: Mapping[str, int]) -> str:
        """A trap's message, with the tensor that a kernel's parameter stands for. Equal kernels may give several."""
        found = [
            f"{x.name} {shape_at(x, sizes)}"
            for node in self.graph.nodes
            if isinstance(func := node.callee, Func)
            for param, x in zip(func.params, (*node.inputs, *node.results), strict=True)
            if f"{func.name}: an index into {param.name} is" in message
        ]
        names = " or ".join(list(dict.fromkeys(found))[:4])
        return re.sub(r"(?<=an index into )\w+", lambda _: names, message) if found else message

    @progress.doing("checking")
    def _check(self, inputs: list[Any], outputs: list[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]:
        """Match each kernel on its real inputs, in memory of its own, and then the whole plan against those results."""
        with lazy_import():
            from refcomp.gate.differences import different_bits
        values: dict[Buffer, Any] = {buffer: data.array for buffer, data in self.graph.constants}
        values.update(zip(self.graph.inputs, map(self.compiler.backend.to_numpy, inputs), strict=True))
        verdicts: list[Any] = []
        for node in progress.counted("checking kernel", self.graph.nodes):
            arrays = [values[buffer] for buffer in node.inputs]
            shapes = [shape_at(y, sizes) for y in node.results]
            if not isinstance(func := node.callee, Func):
                values[node.results[0]] = arrays[0].reshape(shapes[0])
                continue
            results = [np.zeros(shape, y.dtype.numpy) for y, shape in zip(node.results, shapes, strict=True)]
            own = {var.name: sizes[var.name] for var in func.sizes}
            try:
                self._kernel(func)(*arrays, *results, **own)
            except CompilerBug as error:
                raise CompilerBug(
                    f"kernel {len(verdicts) + 1} of {self.graph.name}, {node.results[0].name} = {func.name}(...), is "
                    f"the first that differs: {str(error).splitlines()[0]}\n{self._reproducer(func, arrays, own)}"
                ) from None
            verdicts += self._kernel(func).verdicts
            values.update(zip(node.results, results, strict=True))
        for name, buffer, got in zip(self.graph.output_names, self.graph.outputs, outputs, strict=True):
            if different_bits(self.compiler.backend.to_numpy(got), values[buffer]).any():
                raise CompilerBug(f"each kernel matches the interpreter, but their memory plan gives another {name}")
        return tuple(verdicts)

    def _reproducer(self, func: Func, inputs: Sequence[np.ndarray], sizes: Mapping[str, int]) -> str:
        arrays: dict[str, Any] = {param.name: array for param, array in zip(func.params, inputs, strict=False)}
        try:
            folder = Path(tempfile.mkdtemp(prefix="refcomp-bug-"))
            (folder / "kernel.tvmscript").write_text(f"{func}\n", encoding="utf-8")
            np.savez(folder / "inputs.npz", **arrays)
        except OSError as error:
            return f"No reproducer could be saved: {error}"
        files = f"{folder / 'kernel.tvmscript'} --input {folder / 'inputs.npz'}"
        options = "".join(f" --size {name}={size}" for name, size in sizes.items())
        return f"To reproduce: refcomp run {files} --target {self.compiler.target.name} --check{options}"
