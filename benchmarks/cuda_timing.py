"""What the benchmarks that compare with torch on a GPU share: building, peers, interleaved timing, matching bits."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from statistics import median
from typing import Any

import cupy
import numpy as np
import torch

import refcomp
from refcomp import gate

Run = Callable[[], object]


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))


def _build(build: Callable[..., object], case: Sequence[Any]) -> None:
    build(*case)


def build_all(build: Callable[..., object], cases: Iterable[Sequence[Any]]) -> None:
    """Fill the kernel cache on all cores."""
    with _pool() as pool:
        for job in [pool.submit(_build, build, case) for case in cases]:
            job.result()


def _match(func: Any, before: list[np.ndarray], after: list[np.ndarray]) -> tuple[bool, str]:
    verdict = gate.match(func, before, after)
    return bool(verdict), str(verdict)


class Matcher:
    """Gathers calls of kernels, and on exit matches them with the interpreter on all cores."""

    def __init__(self, wanted: bool) -> None:
        self.wanted, self.calls = wanted, []

    def __enter__(self) -> Matcher:
        return self

    def add(self, name: str, kernel: Any, given: Sequence[torch.Tensor], got: torch.Tensor) -> None:
        if not self.wanted:
            return
        arrays = [cupy.from_dlpack(x).get() for x in (*(x for x in given if x is not got), got)]
        program = kernel.program
        if nodes := getattr(program, "nodes", None):
            (node,) = nodes
            known = dict(zip(program.inputs, arrays, strict=False)) | {x: data.array for x, data in program.constants}
            program, arrays = node.callee, [*(known[x] for x in node.arguments), arrays[-1]]
        self.calls.append((name, program, [*arrays[:-1], np.zeros_like(arrays[-1])], arrays))

    def add_kernels(self, name: str, kernel: Any) -> None:
        """Call each distinct kernel of a model on seeded operands."""
        nodes, random = kernel.program.nodes if self.wanted else (), np.random.default_rng(0)
        for func in dict.fromkeys(node.callee for node in nodes if not isinstance(node.callee, str)):
            before = []
            for param in func.params:
                shape = [extent.value for extent in param.shape]
                drawn = (
                    random.standard_normal(shape, np.float32) / 4
                    if param.dtype.is_float
                    else random.integers(2, size=shape)
                )
                before.append(np.asarray(drawn).astype(param.dtype.numpy))
            refcomp.build(func, "cuda")(*(after := [array.copy() for array in before]))
            self.calls.append((f"{name} {func.name}", func, before, after))

    def __exit__(self, failed: object, *_: object) -> None:
        with _pool() as pool:
            jobs = {pool.submit(_match, *call): name for name, *call in self.calls if not failed}
            for job in as_completed(jobs):
                name, (same, verdict) = jobs[job], job.result()
                print(f"{name}: {verdict}", flush=True)
                if not same:
                    raise SystemExit(f"{name} differs from the interpreter")


def milliseconds(run: Run, calls: int) -> float:
    """The time of one of several calls that are queued back to back."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def interleaved(*runs: Run, rounds: int = 7, calls: int = 20) -> list[float]:
    """The median milliseconds of each, taken in turns, since a card's clock drifts."""
    times = [[milliseconds(run, calls) for run in runs] for _ in range(rounds)]
    return list(map(median, zip(*times, strict=True)))


def as_graph(run: Run, calls: int = 1) -> Run:
    """Some calls as one CUDA graph, whose replay leaves out the host's time."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            run()
    return graph.replay


def torch_peers(function: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> dict[str, Run]:
    """A call of a torch function, eager and through `torch.compile`."""
    torch.compiler.reset()  # past a few shapes of one function, torch would silently stop compiling it
    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    return {"eager": lambda: function(*arguments), "compiled": lambda: compiled(*arguments)}


def race(runs: Mapping[str, Run], calls: int, right: Callable[[torch.Tensor], object]) -> dict[str, float]:
    """The milliseconds of a call of each, in interleaved CUDA graphs of `calls`. Each result must be `right`."""
    for name, run in runs.items():
        if not right(run()):
            raise SystemExit(f"the result of {name} is wrong")
    times = interleaved(*(as_graph(run, calls) for run in runs.values()), calls=2)
    return {name: time / calls for name, time in zip(runs, times, strict=True)}
