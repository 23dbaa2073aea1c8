"""Times each kernel of a call where it runs, and measures what the machine can do at best."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from refcomp.driver.compiler import Compiler
from refcomp.driver.graphs import Runner
from refcomp.driver.kernel import Kernel
from refcomp.ops import te
from refcomp.runtime.arguments import allocate
from refcomp.spec.access import accesses, update_of
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import Ranges, interval
from refcomp.spec.backend import Report
from refcomp.spec.dtypes import F32
from refcomp.spec.expr import Load, Op
from refcomp.spec.ir import Func
from refcomp.spec.node import find
from refcomp.spec.text import parse_module
from refcomp.support.errors import TargetError

STREAM_BYTES = 256 << 20
_ROUNDS = 1 << 14


@dataclass
class Row:
    """All the calls of one kernel. `flops` counts two for each multiply-add of its sums, before any padding."""

    name: str
    shapes: str
    rule: str
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


def _flops(func: Func, sizes: Ranges) -> int:
    total = 0
    for access in accesses(func):
        update = access.writes and update_of(access.stmt)
        always = not find(access.conditions, Load)  # a branch on the data is taken to be rare
        if update and always and update.op == "add" and any(op.name == "mul" for op in find(update.term, Op)):
            total += 2 * math.prod(interval(loop.extent, sizes)[1] for loop in access.loops)
    return total


def _bytes(func: Func, source: Func, sizes: Ranges) -> int:
    """The size of the operands, less those that are only looked up in."""
    tables = {load.buffer.name for load in find(source, Load) if find(load.indices, Load)}
    return sum(footprint(param, sizes) for param in func.params if param.name not in tables)


def _step_timer(compiler: Compiler, executable: Any, arrays: Sequence[Any], sizes: Any) -> Callable[[], list[float]]:
    """Runs a plan, and gives each step's seconds."""
    if not hasattr(executable, "step_seconds"):
        raise TargetError(f"{compiler.target.name} has no clock; `refcomp run` counts an Arm core's instructions")
    return partial(executable.step_seconds, arrays, sizes)


class Profile:
    """The native calls that a kernel makes for some inputs. Each `sample` runs them again."""

    def __init__(self, kernel: Kernel | Runner, inputs: Mapping[str, Any]) -> None:
        self._timers: list[Callable[[], list[float]]] = []
        self._steps: list[tuple[Func, Func, Report, Mapping[str, int]]] = []
        self._samples: list[list[float]] = []
        if isinstance(kernel, Kernel):
            arrays, sizes = kernel.arguments(**inputs)
            self._timers.append(_step_timer(kernel.compiler, kernel.executable, kernel.padded(arrays, sizes), sizes))
            self._steps.append((kernel.program, kernel.original, kernel.outcomes, sizes))
            return
        calls: list[Any] = []
        kernel.run(inputs, calls)
        for variant, executable, arrays, sizes in calls:
            self._timers.append(_step_timer(variant.compiler, executable, arrays, sizes))
            funcs = [node.callee for node in variant.graph.nodes if isinstance(node.callee, Func)]
            self._steps += [(func, variant.sources.get(func.name, func), variant.outcomes, sizes) for func in funcs]

    def sample(self) -> None:
        self._samples.append([seconds for timer in self._timers for seconds in timer()])

    def rows(self) -> list[Row]:
        """Each kernel's median time in the samples so far, the slowest first."""
        rows: dict[Func, Row] = {}
        for (func, source, report, sizes), times in zip(self._steps, zip(*self._samples, strict=True), strict=False):
            ranges = {var: (sizes[var.name],) * 2 for var in (*func.sizes, *source.sizes) if var.name in sizes}
            if func not in rows:
                shapes = ["x".join(str(interval(n, ranges)[1]) for n in x.shape) or "1" for x in source.params]
                rule = "; ".join(str(outcome) for outcome in report.get(func.name, ()) if not outcome.declined)
                rows[func] = Row(func.name, " ".join(shapes), rule)
            row = rows[func]
            row.calls += 1
            row.seconds += median(times)
            row.flops += _flops(source, ranges)
            row.bytes += _bytes(func, source, ranges)
        return sorted(rows.values(), key=lambda row: -row.seconds)


def _chains(target: Any) -> tuple[Func, int]:
    """A func of independent chains of multiply-adds that stay in registers, and its flops."""
    on_cpu = hasattr(target, "vector_bytes")
    tasks, rows, lanes = (64, target.registers - 4, target.vector_bytes // 4) if on_cpu else (1 << 19, 8, 1)
    outer = "T.parallel(64)" if on_cpu else f'T.thread_binding({tasks >> 8}, "blockIdx.x")'
    lines = [
        "@T.prim_func",
        f'def chains(X: T.Buffer(({tasks}, {rows}, {lanes}), "float32")):',
        f" for outer in {outer}:",
        "  for inner in range(1):" if on_cpu else '  for inner in T.thread_binding(256, "threadIdx.x"):',
        f'   with T.alloc_buffer(({rows}, {lanes}), "float32", scope="local") as S:',
    ]
    x = f"X[outer * {1 if on_cpu else 256} + inner, row, lane]"
    step = "S[row, lane] = T.fma(S[row, lane], T.float32(0.5), T.float32(1))"
    for turns, store in ((1, f"S[row, lane] = {x}"), (_ROUNDS, step), (1, f"{x} = S[row, lane]")):
        lines += [f"    for turn in range({turns}):", f"     for row in T.unroll({rows}):"]
        lines += [f"      for lane in T.{'vectorized' if on_cpu else 'unroll'}({lanes}):", f"       {store}"]
    return parse_module("\n".join(lines))["chains"], 2 * tasks * rows * lanes * _ROUNDS


class Peak:
    """The best rates seen so far of float32 multiply-adds in registers, and of reading from memory."""

    def __init__(self, compiler: Compiler) -> None:
        self.flops = self.bytes = 0.0
        x, k = te.placeholder((STREAM_BYTES >> 16, 1 << 14), name="X"), te.reduce_axis((0, 1 << 14), "k")
        stream = te.create_prim_func([x, te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), "Y")])
        chains, self._work = _chains(compiler.target)
        self._timers = []
        for func in (chains, stream):
            arrays = [
                allocate(compiler.backend, p.name, [interval(n, {})[1] for n in p.shape], F32) for p in func.params
            ]
            for array in arrays:
                array.fill(1)
            self._timers.append(_step_timer(compiler, Kernel(compiler, compiler.lower(func)).executable, arrays, {}))

    def sample(self) -> None:
        chains, stream = (sum(timer()) for timer in self._timers)
        self.flops, self.bytes = max(self.flops, self._work / chains), max(self.bytes, STREAM_BYTES / stream)
