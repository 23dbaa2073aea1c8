"""How long a step's proof takes, and whether that depends on the extents.

python benchmarks/proofs.py
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import refcomp
from refcomp import te
from refcomp.analysis import solver
from refcomp.spec.ir import Func

sys.path.insert(0, str(Path(__file__).parent.parent))
from conformance.runner import all_cases

MATMUL = """
sch.contract("C")
packed = sch.cache_read("C", 1, "global")
sch.transform_layout(packed, ("write", 0), lambda k, j: (j // 4, k, j % 4))
i, j, k = sch.get_loops("C")
io, ii = sch.split(i, factors=[None, 3])
jo, ji = sch.split(j, factors=[None, 4])
ko, ki = sch.split(k, factors=[None, 4])
sch.reorder(jo, io, ko, ki, ii, ji)
sch.compute_at(packed, jo)
sch.reverse_compute_at("D", io)
sch.vectorize(ji)
sch.unroll(ii)
sch.decompose_reduction("C", ko)
sch.parallel(jo)
"""
STENCIL = """
y, x = sch.get_loops("C")
yo, yi = sch.split(y, factors=[None, 4])
tile = sch.cache_write("C", 0, "local")
sch.reverse_compute_at(tile, yo)
sch.compute_at("B", yo)
f = sch.fuse(yi, x)
sch.bind(yo, "blockIdx.x")
fo, fi = sch.split(f, factors=[None, 8])
sch.bind(fi, "threadIdx.x")
"""
ROWS = """
sch.compute_inline("B")
i, k = sch.get_loops("C")
ko, ki = sch.split(k, factors=[None, 4])
partial = sch.rfactor(ki, factor_axis=1)
sch.compute_at(partial, i)
sch.parallel(i)
"""


def workloads(n: int) -> Iterator[tuple[Func, str]]:
    """A matmul, a stencil and a row sum whose every extent is `n`, each with its schedule."""
    a, w, k = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="W"), te.reduce_axis((0, n), name="k")
    c = te.compute((n, n), lambda i, j: te.sum(a[i, k] * w[k, j], axis=k), name="C")
    yield te.create_prim_func([a, w, te.compute((n, n), lambda i, j: te.max(c[i, j], 0.0), name="D")]), MATMUL
    b = te.compute((n, n), lambda i, j: a[i, j] * 2.0, name="B")
    yield te.create_prim_func([a, te.compute((n - 2, n), lambda y, x: b[y, x] + b[y + 2, x], name="C")]), STENCIL
    yield te.create_prim_func([a, te.compute((n,), lambda i: te.sum(b[i, k], axis=k), name="C")]), ROWS


class Timed(refcomp.Schedule):
    """A schedule that notes the time of each step, accepted or refused, with the solver's memory wiped first."""

    times: list[tuple[str, float]]

    def _take(self, primitive, /, *args, **named):
        solver.forget()
        start = time.perf_counter()
        try:
            return super()._take(primitive, *args, **named)
        finally:
            if not primitive.query:
                Timed.times.append((primitive.name, 1000 * (time.perf_counter() - start)))


def step_times(func: Func, steps: str, may_refuse: bool = False) -> list[tuple[str, float]]:
    Timed.times = []
    try:
        Timed(func, replay=False).run(steps)
    except refcomp.ScheduleError:
        if not may_refuse:
            raise
    return Timed.times


def summary(times: list[float]) -> str:
    tenth = statistics.quantiles(times, n=10)[-1] if len(times) > 1 else times[0]
    return f"{len(times):5} steps   median {statistics.median(times):5.1f} ms   90% under {tenth:5.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--by-primitive", action="store_true")
    options = parser.parse_args()
    step_times(*next(workloads(10)))  # loads isl
    by_name = defaultdict(list)
    for file, case in all_cases():
        if file == "schedule_cases":
            for name, taken in step_times(refcomp.parse(case["program"]), case["steps"], may_refuse=True):
                by_name[name].append(taken)
    for name in sorted(by_name) if options.by_primitive else ():
        print(f"{name:26}{summary(by_name[name])}")
    print(f"{'schedule_cases.jsonl':26}{summary([taken for times in by_name.values() for taken in times])}")
    # Each extent leaves the same remainders by the tile sizes, so that the same guards must be reasoned about.
    by_extent: dict[int, list[list[float]]] = {10: [], 1_000_006: []}
    for _ in range(options.rounds):
        for n, rounds in by_extent.items():
            rounds.append([taken for workload in workloads(n) for _, taken in step_times(*workload)])
    for n, rounds in by_extent.items():
        times = list(map(statistics.median, zip(*rounds, strict=True)))
        print(f"{f'extents of {n:,}':26}{summary(times)}   in all {sum(times):4.0f} ms")


if __name__ == "__main__":
    main()
