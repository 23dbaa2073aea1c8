"""float32 matmul written in `te`, with the default rules, against NumPy at equal threads.

Usage: python benchmarks/cpu_matmul.py [SHAPE ...] [--threads 1 2] [--target cpu] [--rounds 15]

A shape is MxNxK, or BxMxNxK for a batch. With `:tn`, `:nt` or `:tt` after it, the left factor, the right one or both
are stored transposed.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean

for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # where a machine sets these, they slow NumPy
    os.environ.pop(setting, None)
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")  # or its idle workers spin through the next contestant's turn

import numpy as np  # noqa: E402
from threadpoolctl import threadpool_limits  # noqa: E402

import refcomp  # noqa: E402
from refcomp import te  # noqa: E402
from refcomp.spec.ir import Func  # noqa: E402

SHAPES = {
    "square": [f"{n}x{n}x{n}" for n in (64, 128, 256, 512, 1024, 2048)],
    "prime": ["127x131x137", "509x503x499", "1009x1013x1019"],
    "skinny": ["1x2048x2048", "2048x1x2048", "8x2048x1024", "2048x8x1024", "32x32x8192", "1024x1024x16"],
    "batched": ["64x64x64x64", "12x128x128x32:nt"],
    "transposed": ["512x512x512:tn", "512x512x512:nt", "512x512x512:tt"],
}


def matmul(left: Sequence[int], right: Sequence[int], turned: str) -> Func:
    """The product of factors that are stored in these shapes."""
    a, b = te.placeholder(left, name="A"), te.placeholder(right, name="B")
    first, second = (-1 if letter == "t" else 1 for letter in turned)
    (rows, depth), (_, columns) = left[-2:][::first], right[-2:][::second]
    k = te.reduce_axis((0, depth), "k")

    def element(*at: object) -> object:
        *batch, i, j = at
        return te.sum(a[(*batch, *(i, k)[::first])] * b[(*batch, *(k, j)[::second])], k)

    return te.create_prim_func([a, b, te.compute((*left[:-2], rows, columns), element, "C")])


def best_seconds(
    runs: Sequence[Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The least time of a call of each. They take turns, with as many calls in a turn as fill a few milliseconds."""
    best = [np.inf] * len(runs)
    for _ in range(rounds):
        for at, run in enumerate(runs):
            calls, start = 0, clock()
            while (spent := clock() - start) < 0.004 or not calls:
                run()
                calls += 1
            best[at] = min(best[at], spent / calls)
    return best


def compare(shape: str, threads: int, target: str, rounds: int) -> float:
    """Print a line, and return our speed as a multiple of NumPy's."""
    sizes, turned = f"{shape}:nn".split(":")[:2]
    *batch, rows, columns, depth = map(int, sizes.split("x"))
    rng, stored, factors = np.random.default_rng(0), [], []
    for extents, letter in zip([(rows, depth), (depth, columns)], turned, strict=True):
        stored.append(rng.standard_normal((*batch, *(extents[::-1] if letter == "t" else extents)), np.float32))
        factors.append(stored[-1].swapaxes(-1, -2) if letter == "t" else stored[-1])
    (a, b), c = factors, np.full((*batch, rows, columns), np.nan, np.float32)
    kernel = refcomp.build(matmul(stored[0].shape, stored[1].shape, turned), target, threads)
    if not (np.abs(kernel(*stored, c) - a.astype(np.float64) @ b) <= depth * 2.0**-23 * (np.abs(a) @ np.abs(b))).all():
        raise SystemExit(f"{shape} is wrong on {threads} threads")
    with threadpool_limits(threads):
        ours, numpys = best_seconds([partial(kernel, *stored, c), partial(np.matmul, a, b, c)], rounds)
    print(f"{shape:>18} {threads:7} {ours * 1e3:9.3f} {2e-9 * c.size * depth / ours:8.1f} {numpys / ours:14.2f}")
    return numpys / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=[shape for kind in SHAPES.values() for shape in kind])
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(f"{'shape':>18} threads        ms  GFLOP/s  speed / NumPy")
    for threads in args.threads:
        ratios = [compare(shape, threads, args.target, args.rounds) for shape in args.shapes]
        print(f"{threads} threads: geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}", flush=True)


if __name__ == "__main__":
    main()
