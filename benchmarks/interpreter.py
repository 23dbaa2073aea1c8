"""The interpreter, with all its checks on, on a float32 matmul at each stage; and one replay of a tiny program.

Usage: python benchmarks/interpreter.py [--size 256] [--rounds 3]
"""

from __future__ import annotations

import argparse
import time

import numpy as np

import refcomp
from refcomp import gate, te
from refcomp.spec.ir import Func


def matmul(size: int) -> Func:
    a, b = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    k = te.reduce_axis((0, size), "k")
    return te.create_prim_func([a, b, te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    func = matmul(options.size)
    a, b = np.random.default_rng(0).integers(-8, 9, (2, options.size, options.size)).astype(np.float32)
    stages = {"as written": func} | {f"lowered for {name}": refcomp.lower(func, name) for name in ("cpu", "cuda")}
    for name, program in stages.items():
        times = []
        for _ in range(options.rounds):
            start = time.perf_counter()
            c = refcomp.build(program, "interp")(a, b)
            times.append(time.perf_counter() - start)
            assert np.array_equal(c, a @ b)  # sums of small integers are exact
        print(f"{options.size} cubed, {name}: {np.median(times):.2f} s")
    funcs = [matmul(8).but(name=f"step{step}") for step in range(201)]  # distinct, so that each is really run
    start = time.perf_counter()
    assert all(gate.replay(funcs[step], funcs[step + 1], True, "a step") for step in range(200))
    print(f"replay of one step, 8 cubed: {(time.perf_counter() - start) / 200 * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
