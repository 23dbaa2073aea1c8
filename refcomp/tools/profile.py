"""Times each kernel of a call where it runs, and measures what the machine can do at best."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from refcomp.driver import compile_func
from refcomp.driver.compiler import Compiler
from refcomp.jit_cpu.target import CpuTarget
from refcomp.ops import te
from refcomp.runtime.arguments import allocate
from refcomp.runtime.kernel import Kernel
from refcomp.runtime.variant import Call
from refcomp.spec.access import accesses, update_of
from refcomp.spec.addresses import footprint, shape_at
from refcomp.spec.affine import Ranges, interval
from refcomp.spec.backend import Report, Target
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


def _step_seconds(call: Call) -> list[float]:
    """Make a native call again, and give each step's seconds."""
    if (seconds := call.executable.step_seconds(call.arrays, call.sizes)) is None:
        name = call.variant.device.target.name
        raise TargetError(f"{name} has no clock; `refcomp run` counts an Arm core's instructions")
    return seconds


class Profile:
    """The native calls that a kernel makes for some inputs. Each `sample` runs them again.

    A kernel within a loop is one call, whose time is that of all its trips.
    """

    def __init__(self, kernel: Kernel, inputs: Mapping[str, object]) -> None:
        self._calls: list[Call] = []
        self._steps: list[tuple[Func, Func, Report, Mapping[str, int]]] = []
        self._samples: list[list[float]] = []
        kernel.run(kernel.bind(**inputs), self._calls)
        for call in self._calls:
            _step_seconds(call)  # which refuses a target without a clock
            program, lowered = call.variant.program, call.variant.lowered
            callees = [program] if isinstance(program, Func) else [node.callee for node in program.walk()]
            funcs = [func for func in callees if isinstance(func, Func)]
            self._steps += [(func, lowered.sources.get(func.name, func), lowered.report, call.sizes) for func in funcs]

    def sample(self) -> None:
        self._samples.append([seconds for call in self._calls for seconds in _step_seconds(call)])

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


def _fma_chains(target: Target) -> Func:
    """Independent chains of multiply-adds, as many as stay in registers, so that latency does not limit them."""
    if isinstance(target, CpuTarget):
        blocks, threads, rows, lanes, across = 64, 1, target.registers - 4, target.vector_bytes // 4, "T.vectorized"
        outer, inner = "T.parallel(64)", "range(1)"
    else:
        blocks, threads, rows, lanes, across = 2048, 256, 8, 1, "T.unroll"
        outer, inner = 'T.thread_binding(2048, "blockIdx.x")', 'T.thread_binding(256, "threadIdx.x")'
    lines = [
        "@T.prim_func",
        f'def chains(X: T.Buffer(({blocks * threads}, {rows}, {lanes}), "float32")):',
        f" for outer in {outer}:",
        f"  for inner in {inner}:",
        f'   with T.alloc_buffer(({rows}, {lanes}), "float32", scope="local") as S:',
    ]
    x, fma = f"X[outer * {threads} + inner, row, lane]", "T.fma(S[row, lane], T.float32(0.5), T.float32(1))"
    for count, store in ((1, f"S[row, lane] = {x}"), (_ROUNDS, f"S[row, lane] = {fma}"), (1, f"{x} = S[row, lane]")):
        lines += [f"    for step in range({count}):", f"     for row in T.unroll({rows}):"]
        lines += [f"      for lane in {across}({lanes}):", f"       {store}"]
    return parse_module("\n".join(lines))["chains"]


@dataclass(frozen=True)
class Peak:
    """The two roofs of the roofline model: float32 multiply-adds in registers, and reading from memory, per second."""

    flops: float
    bytes: float

    def share(self, row: Row) -> float:
        """How near a kernel comes to the roof that bounds it."""
        return max(row.flops / self.flops, row.bytes / self.bytes) / max(row.seconds, 1e-9)


def measure_peak(compiler: Compiler) -> Peak:
    """The best of three runs each of a kernel that only computes, and of one that only reads."""

    def seconds(func: Func) -> float:
        arrays = [allocate(compiler.backend, x.name, shape_at(x, {}), x.dtype) for x in func.params]
        for array in arrays:
            array.fill(1)
        variant = compile_func(compiler, compiler.lower(func)).variant
        return min(sum(_step_seconds(Call(variant, variant.executable, arrays, {}))) for _ in range(3))

    x, k = te.placeholder((STREAM_BYTES >> 16, 1 << 14), name="X"), te.reduce_axis((0, 1 << 14), "k")
    stream = te.create_prim_func([x, te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), "Y")])
    chains = _fma_chains(compiler.target)
    flops = 2 * math.prod(shape_at(chains.params[0], {})) * _ROUNDS
    return Peak(flops / seconds(chains), STREAM_BYTES / seconds(stream))
