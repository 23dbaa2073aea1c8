"""float32 matmul written in `te`, with the default rules, against NumPy at equal threads.

Usage: python benchmarks/cpu_matmul.py [MxNxK ...] [--threads 1 2] [--target cpu] [--rounds 15]
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable

for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # where a machine sets these, they slow NumPy
    os.environ.pop(setting, None)
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")  # or its idle workers spin through the next contestant's turn

import numpy as np  # noqa: E402
from threadpoolctl import threadpool_limits  # noqa: E402

import refcomp  # noqa: E402
from refcomp import te  # noqa: E402
from refcomp.spec.ir import Func  # noqa: E402


def matmul(rows: int, columns: int, depth: int) -> Func:
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    return te.create_prim_func([a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")])


def seconds(run: Callable[..., object], *arrays: np.ndarray) -> float:
    """The time of one call, from as many calls as fill a few milliseconds."""
    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < 0.004 or not calls:
        run(*arrays)
        calls += 1
    return spent / calls


def compare(shape: str, thread_counts: list[int], target: str, rounds: int) -> None:
    rows, columns, depth = map(int, shape.split("x"))
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((rows, depth), np.float32), rng.standard_normal((depth, columns), np.float32)
    c = np.empty((rows, columns), np.float32)
    exact, limit = a.astype(np.float64) @ b, depth * 2.0**-23 * (np.abs(a) @ np.abs(b))
    kernels = {threads: refcomp.build(matmul(rows, columns, depth), target, threads) for threads in thread_counts}
    ours, numpys = dict.fromkeys(kernels, np.inf), dict.fromkeys(kernels, np.inf)
    for threads, kernel in kernels.items():
        c.fill(np.nan)
        if not (np.abs(kernel(a, b, c) - exact) <= limit).all():
            raise SystemExit(f"{shape} is wrong on {threads} threads")
    for _ in range(rounds):
        for threads, kernel in kernels.items():
            ours[threads] = min(ours[threads], seconds(kernel, a, b, c))
            with threadpool_limits(threads):
                numpys[threads] = min(numpys[threads], seconds(np.matmul, a, b, c))
    for threads, spent in ours.items():
        rate, speed = 2e-9 * rows * columns * depth / spent, numpys[threads] / spent
        scaling = ours[thread_counts[0]] / spent
        print(f"{shape:>16} {threads:7} {spent * 1e3:9.3f} {rate:8.1f} {speed:14.2f} {scaling:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["1024x1024x1024", "1000x999x1001"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(f"{'shape':>16} threads        ms  GFLOP/s  speed / NumPy  scaling")
    for shape in args.shapes:
        compare(shape, args.threads, args.target, args.rounds)


if __name__ == "__main__":
    main()
