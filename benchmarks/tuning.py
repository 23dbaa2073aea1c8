"""The tuner on float32 matmuls: its own speed, its gain over the default rules, and evolution against random replay.

Usage: python benchmarks/tuning.py speed|gains|searches [MxNxK ...] [--target cpu] [--trials 64] [--threads N]

speed     how long the trials take from a cold cache, and how near they come with the default withheld
gains     the winner's speed over the default's, on awkward shapes
searches  the same for each strategy with the default withheld, over several seeds
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import numpy as np

import refcomp
from refcomp import te
from refcomp.tuner.search import Search

AWKWARD = "127x127x127 1000x999x1001 7x4099x513 1x1000x2048 4097x17x255 3136x24x144 49x2048x515 197x577x65"
AWKWARD += " 33x35x8191 2049x2049x9"


def matmul(shape: str) -> Any:
    rows, columns, depth = map(int, shape.split("x"))
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    return te.create_prim_func([a, b, te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")])


def speedup(shape: str, schedule: Any, options: argparse.Namespace) -> float:
    """A schedule's speed over the default's, timed afresh in turns, after both are held against NumPy."""
    rows, columns, depth = map(int, shape.split("x"))
    a, b = (np.random.default_rng(0).integers(-3, 4, size).astype("f") for size in ((rows, depth), (depth, columns)))
    kernels = [refcomp.build(x, options.target, options.threads) for x in (matmul(shape), schedule)]
    if not all((kernel(a, b) == a @ b).all() for kernel in kernels):
        raise SystemExit(f"{shape} is wrong")
    if kernels[0].instructions:
        return kernels[0].instructions / kernels[1].instructions
    backend, arrays = kernels[0].device.backend, []
    for array in (a, b, a @ b):
        arrays.append(backend.empty(array.shape, array.dtype))
        arrays[-1][...] = backend.adopt(array)
    ratios, end = [], time.perf_counter() + 1
    while len(ratios) < 20 or time.perf_counter() < end:
        step = 1 if len(ratios) % 2 else -1
        default, ours = [sum(kernel.variant.executable.step_seconds(arrays, {})) for kernel in kernels[::step]][::step]
        ratios.append(default / ours)
    return median(ratios)


def tune(shape: str, options: argparse.Namespace, **more: Any) -> Any:
    return refcomp.tune(matmul(shape), options.target, options.trials, threads=options.threads, **more)


def withheld(shape: str, options: argparse.Namespace, **more: Any) -> float:
    """The speed of the best other trial, from a search that neither breeds from the default nor learns its time."""

    def ranked(search: Search, all_of: Any = Search.ranked) -> list[Any]:
        return [trial for trial in all_of(search) if trial is not search.trials[0]]

    with mock.patch.object(Search, "ranked", ranked), mock.patch("refcomp.tuner.session.FINALISTS", 0):
        (result,) = tune(shape, options, **more).results
    best = min((trial for trial in result.trials[1:] if trial.status == "ok"), key=lambda trial: trial.cost)
    return speedup(shape, result.task.schedule(best.decisions), options)


def speed(options: argparse.Namespace) -> None:
    for shape in options.shapes or ["1024x1024x1024"]:
        start = time.perf_counter()
        tuning = tune(shape, options)
        print(f"{shape}: {len(tuning.trials)} trials in {time.perf_counter() - start:.0f} s\n{tuning}", flush=True)
        print(f"speed over the default: {speedup(shape, tuning.best, options):.2f}", flush=True)
        print(f"with the default withheld: {withheld(shape, options, seed=1):.2f}")


def gains(options: argparse.Namespace) -> None:
    found = []
    for shape in options.shapes or AWKWARD.split():
        (result,) = tune(shape, options).results
        found.append(speedup(shape, result.best, options))
        print(f"{shape:>16} {found[-1]:5.2f}  {'; '.join(result.winner.decisions.values())}", flush=True)
    print(f"{'geometric mean':>16} {geometric_mean(found):5.2f}")


def searches(options: argparse.Namespace) -> None:
    found: dict[str, list[float]] = {"evolution": [], "random": []}
    for shape in options.shapes or ["512x512x512", "49x2048x515", "3136x24x144"]:
        for strategy, speeds in found.items():
            speeds += (own := [withheld(shape, options, strategy=strategy, seed=n) for n in range(options.seeds)])
            print(f"{shape:>16} {strategy:>10} {' '.join(f'{x:.2f}' for x in own)}", flush=True)
    print("; ".join(f"{strategy}: {geometric_mean(speeds):.2f}" for strategy, speeds in found.items()))


def main() -> None:
    parts = {part.__name__: part for part in (speed, gains, searches)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["REFCOMP_CACHE_DIR"] = cache
        parts[options.part](options)


if __name__ == "__main__":
    main()
