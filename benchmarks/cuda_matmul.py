"""Matmul written in `te`, with the default rules, against cuBLAS through torch. It needs a GPU.

Usage: python benchmarks/cuda_matmul.py [MxNxK ...] [--types float16:float32 ...] [--rounds 7]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from statistics import median

import numpy as np
import torch

import refcomp
from refcomp import te
from refcomp.spec.ir import Func

TYPES = ["float16:float16", "float16:float32", "bfloat16:float32", "int8:int32", "float32:float32"]
CALLS = 20


def matmul(rows: int, columns: int, depth: int, operand: str, total: str) -> Func:
    """With int8, B is transposed, as cuBLAS needs for its best speed."""
    turned, k = operand == "int8", te.reduce_axis((0, depth), "k")
    a = te.placeholder((rows, depth), operand, "A")
    b = te.placeholder((columns, depth) if turned else (depth, columns), operand, "B")

    def element(i, j):
        return te.sum(a[i, k].astype(total) * (b[j, k] if turned else b[k, j]).astype(total), k)

    return te.create_prim_func([a, b, te.compute((rows, columns), element, "C")])


def milliseconds(run: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    start.record()
    for _ in range(CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def compare(shape: str, types: str, rounds: int) -> None:
    (rows, columns, depth), (operand, total) = map(int, shape.split("x")), types.split(":")
    exact = operand == "int8"
    scale = 30 if exact else 1
    a = (scale * torch.randn(rows, depth, device="cuda")).to(getattr(torch, operand))
    b = (scale * torch.randn(*((columns, depth) if exact else (depth, columns)), device="cuda")).to(a.dtype)
    c = torch.full((rows, columns), -1 if exact else np.nan, dtype=getattr(torch, total), device="cuda")
    right, kernel = b.T if exact else b, refcomp.build(matmul(rows, columns, depth, operand, total), "cuda")
    kernel(a, b, c)
    unit = 0 if exact else torch.finfo(c.dtype).eps
    limit = np.sqrt(depth) * unit * (a.double().abs() @ right.double().abs())
    if not ((c.double() - a.double() @ right.double()).abs() <= limit).all():
        raise SystemExit(f"{shape} {types} is wrong")
    peer = torch._int_mm if exact else torch.matmul
    times = [(milliseconds(lambda: kernel(a, b, c)), milliseconds(lambda: peer(a, right))) for _ in range(rounds)]
    ours, theirs = map(median, zip(*times, strict=True))
    rate = 2e-9 * rows * columns * depth / ours
    print(f"{shape:>16} {types:>17} {ours:8.3f} {rate:8.1f} {theirs / ours:15.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["4096x4096x4096"])
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    print(f"{'shape':>16} {'operands:sums':>17}       ms    TOP/s  speed / cuBLAS")
    for shape in args.shapes:
        for types in args.types:
            compare(shape, types, args.rounds)


if __name__ == "__main__":
    main()
