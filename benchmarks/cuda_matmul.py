"""Matmul written in `te`, with the default rules, against the fastest way to it from torch. It needs a GPU.

The peers are eager torch, which calls cuBLAS, and `torch.compile`, which pads ragged shapes; for int8, cuBLAS itself
too. All are timed within CUDA graphs. Each result is held against float64, and with --match against the interpreter.

Usage: python benchmarks/cuda_matmul.py [MxNxK ...] [--types float16 ...] [--target cuda] [--gelu] [--match]
"""

from __future__ import annotations

import argparse
import ctypes
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from cuda_timing import Matcher, build_all, race, torch_peers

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


def build(shape: str, kind: str, gelu: bool, target: str) -> refcomp.Kernel:
    return refcomp.build((with_gelu if gelu else matmul)(shape, kind), target + " -tf32" * (kind == "tf32"))


def cublas_int8(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.T` by cublasGemmEx, which can beat `torch._int_mm`. cuBLAS reads columns, so it gets b @ a.T."""
    (rows, depth), columns = a.shape, len(b)
    c = torch.empty(rows, columns, dtype=torch.int32, device="cuda")
    int8, int32, in_int32, any_algorithm = 3, 10, 72, -1
    handle, *matrices = map(ctypes.c_void_p, (torch.cuda.current_blas_handle(), *(x.data_ptr() for x in (b, a, c))))
    one, zero = (ctypes.byref(ctypes.c_int(n)) for n in (1, 0))
    operands = matrices[0], int8, depth, matrices[1], int8, depth, zero, matrices[2], int32, columns
    gemm = ctypes.CDLL("libcublas.so.13").cublasGemmEx
    if status := gemm(handle, 1, 0, columns, rows, depth, one, *operands, in_int32, any_algorithm):
        raise SystemExit(f"cublasGemmEx failed with status {status}")
    return c


def compare(shape: str, kind: str, gelu: bool, target: str, matcher: Matcher) -> float:
    (rows, columns, depth), exact = map(int, shape.split("x")), kind == "int8"
    dtype, scale = getattr(torch, kind.replace("tf32", "float32")), 30 if exact else 1
    a = (scale * torch.randn(rows, depth, device="cuda")).to(dtype)
    b = (scale * torch.randn(*((columns, depth) if exact else (depth, columns)), device="cuda")).to(dtype)
    right, kernel = b.T if exact else b, build(shape, kind, gelu, target)
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    if gelu:
        b /= depth**0.5
        given = [a, b, bias := torch.randn(columns, device="cuda").to(dtype)]
        want = torch.nn.functional.gelu(a.double() @ b.double() + bias)
        peers = torch_peers(lambda a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b)), *given)
    else:
        got = torch.full((rows, columns), -1 if exact else np.nan, dtype=torch.int32 if exact else dtype, device="cuda")
        given, want = [a, b, got], a.double() @ right.double()
        peers = torch_peers(lambda a, b: (torch._int_mm if exact else torch.matmul)(a, b), a, right)
        peers |= {"cuBLAS": lambda: cublas_int8(a, b)} if exact else {}
    unit = 0 if exact else 2**-10 if kind == "tf32" else max(torch.finfo(dtype).eps, depth**0.5 * 2**-23)
    runs = {"refcomp": lambda: kernel(*given), **peers}
    times = race(runs, CALLS, lambda y: (y - want).abs().max() <= 2 * unit * want.abs().max())
    matcher.add(f"{shape} {kind}", kernel, given, kernel(*given))
    ours, best = times.pop("refcomp"), min(times, key=times.__getitem__)
    rate, ratios = 2e-9 * rows * columns * depth / ours, f"{times['eager'] / ours:8.2f} {times[best] / ours:8.2f}"
    print(f"{shape:>16} {kind:>9} {ours * 1000:9.1f} {rate:8.1f} {ratios} {best}", flush=True)
    return times[best] / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--types", nargs="+", default=TYPES[:2], choices=TYPES)
    parser.add_argument("--target", default="cuda", help="such as 'cuda -no-wgmma'")
    parser.add_argument("--gelu", action="store_true", help="add a bias and apply GELU")
    parser.add_argument("--match", action="store_true", help="match sampled outputs with the interpreter's bits")
    args = parser.parse_args()
    build_all(build, product(args.shapes, args.types, [args.gelu], [args.target]))
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name():<26}        us    TOP/s  / eager   / best")
    with Matcher(args.match) as matcher:
        for kind in args.types:
            ratios = [compare(shape, kind, args.gelu, args.target, matcher) for shape in args.shapes]
            print(f"{'geometric mean':>16} {kind:>9} {geometric_mean(ratios):36.2f}")


if __name__ == "__main__":
    main()
