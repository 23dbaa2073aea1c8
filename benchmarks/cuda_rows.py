"""Softmax, layer norm and sums of large inputs, as a share of a device copy's bandwidth. It needs a GPU.

Each result is matched with the interpreter, on sampled rows, and held against torch's in f32.

Usage: python benchmarks/cuda_rows.py [ROWSxLENGTH ...] [--types float16 ...] [--operators softmax ...]
"""

from __future__ import annotations

import argparse
from itertools import product

import numpy as np
import torch
from cuda_timing import interleaved

import refcomp
from refcomp import Graph, ops, te

SHAPES = ["16384x4096", "65536x1024", "87000x768", "4096x16384"]
OPERATORS = ["softmax", "layer_norm", "sum"]


def compare(name: str, shape: str, dtype: str) -> None:
    rows, length = map(int, shape.split("x"))
    x = torch.randn(rows, length, device="cuda").to(getattr(torch, dtype))
    scale, bias = torch.randn(2, length, device="cuda").to(x.dtype)
    source = te.placeholder((rows, length), dtype, "x")
    weights = [ops.constant(each.float().cpu().numpy(), dtype) for each in (scale, bias)]
    result, peer = {
        "softmax": (ops.softmax(source), lambda x: torch.softmax(x, -1)),
        "layer_norm": (
            ops.layer_norm(source, *weights),
            lambda x: torch.layer_norm(x, [length], scale.to(x.dtype), bias.to(x.dtype)),
        ),
        "sum": (ops.reduce_sum(source, -1), lambda x: x.sum(-1)),
    }[name]
    graph = Graph.of(source, result)
    got, want = torch.from_dlpack(refcomp.build(graph, "cuda", check=True)(x)), peer(x.float())
    unit = max(torch.finfo(x.dtype).eps, np.sqrt(length) * torch.finfo(torch.float32).eps)
    if not (got.float() - want).norm() <= 2 * unit * want.norm():
        raise SystemExit(f"{name} {shape} {dtype} is wrong")
    kernel, copy = refcomp.build(graph, "cuda"), torch.empty_like(x)
    ours, theirs, copied = interleaved(lambda: kernel(x), lambda: peer(x), lambda: copy.copy_(x))
    rate, peak = (x.nbytes + got.nbytes) / ours / 1e6, 2 * x.nbytes / copied / 1e6
    print(f"{name:>10} {shape:>12} {dtype:>8} {rate:6.0f} {rate / peak:9.2f} {theirs / ours:14.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--types", nargs="+", default=["float32", "float16"])
    parser.add_argument("--operators", nargs="+", default=OPERATORS, choices=OPERATORS)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name():<32}   GB/s  of a copy  speed / torch")
    for case in product(args.operators, args.shapes, args.types):
        compare(*case)


if __name__ == "__main__":
    main()
