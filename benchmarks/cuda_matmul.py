"""Matmul written in `te`, with the default rules, against cuBLAS through torch. It needs a GPU.

Both sides are timed within CUDA graphs. Each result is held against float64, and with --match against the interpreter.

Usage: python benchmarks/cuda_matmul.py [MxNxK ...] [--types float16 ...] [--gelu] [--match]
"""

from __future__ import annotations

import argparse
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from cuda_timing import Matcher, as_graph, build_all, interleaved

import refcomp
from refcomp import Graph, ops, te
from refcomp.spec.ir import Func

SHAPES = [
    *(f"{n}x{n}x{n}" for n in (256, 512, 1024, 2048, 4096, 8192)),
    *("16x4096x4096", "4096x64x4096", "256x256x16384", "4096x3072x768"),  # skinny, deep, and a transformer's
    *("1000x1000x1000", "3001x2999x1531"),  # ragged
]
TYPES = ["float16", "bfloat16", "int8", "float32", "tf32"]
CALLS = 10


def matmul(shape: str, kind: str) -> Func:
    """Halves are summed in float32 and rounded once, as cuBLAS does. For its best speed, int8 has B transposed."""
    (rows, columns, depth), operand = map(int, shape.split("x")), kind.replace("tf32", "float32")
    turned, k = kind == "int8", te.reduce_axis((0, depth), "k")
    a = te.placeholder((rows, depth), operand, "A")
    b = te.placeholder((columns, depth) if turned else (depth, columns), operand, "B")
    total = "int32" if turned else "float32"

    def element(i, j):
        return te.sum(a[i, k].astype(total) * (b[j, k] if turned else b[k, j]).astype(total), k)

    sums = te.compute((rows, columns), element, "C")
    rounded = te.compute((rows, columns), lambda i, j: sums[i, j].astype(operand), "D")
    return te.create_prim_func([a, b, rounded if "16" in kind else sums])


def with_gelu(shape: str, kind: str) -> Graph:
    rows, columns, depth = map(int, shape.split("x"))
    a, b = te.placeholder((rows, depth), kind, "a"), te.placeholder((depth, columns), kind, "b")
    bias = te.placeholder((columns,), kind, "bias")
    return Graph.of([a, b, bias], ops.gelu(ops.matmul(a, b) + bias))


def build(shape: str, kind: str, gelu: bool) -> refcomp.Kernel:
    return refcomp.build((with_gelu if gelu else matmul)(shape, kind), "cuda" + " -tf32" * (kind == "tf32"))


def compare(shape: str, kind: str, gelu: bool, matcher: Matcher) -> float:
    (rows, columns, depth), exact = map(int, shape.split("x")), kind == "int8"
    dtype, scale = getattr(torch, kind.replace("tf32", "float32")), 30 if exact else 1
    a = (scale * torch.randn(rows, depth, device="cuda")).to(dtype)
    b = (scale * torch.randn(*((columns, depth) if exact else (depth, columns)), device="cuda")).to(dtype)
    right, kernel = b.T if exact else b, build(shape, kind, gelu)
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    if gelu:
        b /= depth**0.5
        given, linear = [a, b, torch.randn(columns, device="cuda").to(dtype)], torch.addmm
        got, want = torch.from_dlpack(kernel(*given)), torch.nn.functional.gelu(a.double() @ b.double() + given[2])
        peer = lambda: torch.nn.functional.gelu(linear(given[2], a, b))  # noqa: E731
    else:
        got = torch.full((rows, columns), -1 if exact else np.nan, dtype=torch.int32 if exact else dtype, device="cuda")
        kernel(*(given := [a, b, got]))
        want = a.double() @ right.double()
        peer = lambda: (torch._int_mm if exact else torch.matmul)(a, right)  # noqa: E731
    unit = 0 if exact else 2**-10 if kind == "tf32" else max(torch.finfo(dtype).eps, depth**0.5 * 2**-23)
    if not (got - want).abs().max() <= 2 * unit * want.abs().max():
        raise SystemExit(f"{shape} {kind} is wrong")
    matcher.add(f"{shape} {kind}", kernel, given, got)
    ours, theirs = interleaved(as_graph(lambda: kernel(*given), CALLS), as_graph(peer, CALLS), calls=2)
    rate = 2e-9 * rows * columns * depth * CALLS / ours
    print(f"{shape:>16} {kind:>9} {ours / CALLS * 1000:9.1f} {rate:8.1f} {theirs / ours:14.2f}", flush=True)
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--types", nargs="+", default=TYPES[:2], choices=TYPES)
    parser.add_argument("--gelu", action="store_true", help="add a bias and apply GELU, against torch's two kernels")
    parser.add_argument("--match", action="store_true", help="match sampled outputs with the interpreter's bits")
    args = parser.parse_args()
    build_all(build, product(args.shapes, args.types, [args.gelu]))
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name():<26}        us    TOP/s  speed / torch")
    with Matcher(args.match) as matcher:
        for kind in args.types:
            ratios = [compare(shape, kind, args.gelu, matcher) for shape in args.shapes]
            print(f"{'geometric mean':>16} {kind:>9} {geometric_mean(ratios):33.2f}")


if __name__ == "__main__":
    main()
