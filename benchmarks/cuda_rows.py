"""Softmax, layer norm and sums of large inputs, against a device copy's bandwidth and against torch. It needs a GPU.

torch's time is the better of eager and `torch.compile`, each in a CUDA graph.
Each result is held against torch's in f32, and with --match against the interpreter, on sampled rows.

Usage: python benchmarks/cuda_rows.py [ROWSxLENGTH ...] [--types float16 ...] [--operators softmax ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from cuda_timing import build_all, race, torch_peers

import refcomp
from refcomp import Graph, ops, te

SHAPES = ["16384x4096", "65536x1024", "87000x768", "4096x16384"]
OPERATORS = ["softmax", "layer_norm", "sum"]
CALLS = 10


def weights(length: int, dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, length)).astype(dtype)


def build(name: str, shape: str, dtype: str, check: bool = False) -> Callable[..., Any]:
    rows, length = map(int, shape.split("x"))
    x, (scale, bias) = te.placeholder((rows, length), dtype, "x"), map(ops.constant, weights(length, dtype))
    results = {"softmax": ops.softmax(x), "layer_norm": ops.layer_norm(x, scale, bias), "sum": ops.reduce_sum(x, -1)}
    return refcomp.build(Graph.of(x, results[name]), "cuda", check=check)


def compare(name: str, shape: str, dtype: str, match: bool) -> None:
    rows, length = map(int, shape.split("x"))
    x = torch.randn(rows, length, device="cuda").to(getattr(torch, dtype))
    scale, bias = torch.from_numpy(weights(length, dtype)).cuda()
    peer = {
        "softmax": lambda x: torch.softmax(x, -1),
        "layer_norm": lambda x: torch.layer_norm(x, [length], scale.to(x.dtype), bias.to(x.dtype)),
        "sum": lambda x: x.sum(-1),
    }[name]
    got, want = build(name, shape, dtype, match)(x), peer(x.float())
    unit = max(torch.finfo(x.dtype).eps, np.sqrt(length) * torch.finfo(torch.float32).eps)
    kernel, copy = build(name, shape, dtype), torch.empty_like(x)
    runs = {"refcomp": lambda: kernel(x), **torch_peers(peer, x), "copy": lambda: copy.copy_(x)}
    times = race(runs, CALLS, lambda y: y is copy or (y.float() - want).norm() <= 2 * unit * want.norm())
    ours, peak = times.pop("refcomp"), 2 * x.nbytes / times.pop("copy") / 1e6
    rate, best = (x.nbytes + got.nbytes) / ours / 1e6, min(times, key=times.__getitem__)
    print(
        f"{name:>10} {shape:>12} {dtype:>8} {rate:6.0f} {rate / peak:9.2f} {times[best] / ours:14.2f} {best}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--types", nargs="+", default=["float32", "float16"])
    parser.add_argument("--operators", nargs="+", default=OPERATORS, choices=OPERATORS)
    parser.add_argument("--match", action="store_true")
    args = parser.parse_args()
    build_all(build, product(args.operators, args.shapes, args.types))
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name():<32}   GB/s  of a copy  speed / torch")
    for case in product(args.operators, args.shapes, args.types):
        compare(*case, args.match)


if __name__ == "__main__":
    main()
