"""Attention, written as two matmuls and a softmax, against torch's fused back ends. It needs a Hopper GPU.

Each result is held against torch's in f32, and with --match against the interpreter's bits, on sampled outputs.

Usage: python benchmarks/cuda_attention.py [BATCHxHEADSxTOKENSxFEATURES ...] [--types float16 ...] [--match]
"""

from __future__ import annotations

import argparse
import math
from functools import partial
from itertools import product
from typing import Any

import torch
from cuda_timing import Matcher, build_all, race
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import refcomp
from refcomp import Graph, ops, te

SHAPES = ["4x16x4096x128", "16x16x1024x128", "1x16x16384x128", "8x16x2000x128", "4x32x4096x64", "32x12x128x64"]
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def build(shape: str, dtype: str, causal: bool) -> Any:
    *_, tokens, features = extents = tuple(map(int, shape.split("x")))
    q, k, v = (te.placeholder(extents, dtype, name) for name in "qkv")
    scores = q @ ops.transpose(k, (0, 1, 3, 2)) * features**-0.5
    if causal:
        place = ops.arange(tokens)
        scores = ops.where(ops.less(ops.expand_dims(place, 1), place), -math.inf, scores)
    return refcomp.build(Graph.of([q, k, v], ops.softmax(scores) @ v), "cuda")


def compare(shape: str, dtype: str, causal: bool, matcher: Matcher) -> None:
    extents = tuple(map(int, shape.split("x")))
    q, k, v = (torch.randn(extents, device="cuda").to(getattr(torch, dtype)) for _ in "qkv")
    kernel, name = build(shape, dtype, causal), f"{shape} {dtype}{' causal' * causal}"
    want = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)

    def peer(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, is_causal=causal)

    runs = {"refcomp": lambda: kernel(q, k, v)} | {name: partial(peer, backend) for name, backend in PEERS.items()}
    times = race(runs, 5, lambda y: (y.float() - want).norm() <= 2 * torch.finfo(q.dtype).eps * want.norm())
    matcher.add(name, kernel, [q, k, v], kernel(q, k, v))
    work = (2 if causal else 4) * math.prod(extents) * extents[-2] / 1e9
    rates = "".join(f"{work / time:8.0f}" for time in times.values())
    print(f"{name:>32}{rates} {min(map(times.get, PEERS)) / times['refcomp']:6.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--types", nargs="+", default=["float16", "bfloat16"])
    parser.add_argument("--match", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    build_all(build, cases := list(product(args.shapes, args.types, (False, True))))
    print(f"{torch.cuda.get_device_name():<32} TFLOP/s   flash   cuDNN / best")
    with Matcher(args.match) as matcher:
        for case in cases:
            compare(*case, matcher)


if __name__ == "__main__":
    main()
