"""Attention, written as torch exports it, against the best back end of `scaled_dot_product_attention`.

A shape is BATCHxHEADSxTOKENSxFEATURES. HEADS may be 32/8 for grouped heads, and TOKENS 1/4096 for queries over keys.
A shape with as many queries as keys is timed with and without a causal mask.
Each result is held against torch's in f32, and with --match against the interpreter's bits, on sampled outputs.

Usage: python benchmarks/cuda_attention.py [SHAPE ...] [--types float16 ...] [--target cuda] [--match]
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import geometric_mean

import ml_dtypes
import torch
from cuda_timing import Matcher, Run, build_all, race
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import refcomp
from refcomp import Graph, ops, te
from refcomp.runtime.kernel import Kernel

SHAPES = ["4x16x4096x128", "16x16x1024x128", "4x32x4096x64", "16x32x1024x64"]
SHAPES += ["1x8x1/32768x128", "8x32x1/2048x64", "4x32/8x1/4096x128"]
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def extents(shape: str) -> list[tuple[int, ...]]:
    """The shapes of the queries, the keys and the values."""
    parts = [part.split("/") for part in shape.split("x")]
    return [tuple(int(part[side]) for part in parts) for side in (0, -1, -1)]


def build(shape: str, dtype: str, causal: bool, target: str) -> Kernel:
    q, *stored = inputs = [te.placeholder(each, dtype, name) for each, name in zip(extents(shape), "qkv", strict=True)]
    k, v = (ops.upsample(x, 1, q.shape[1] // x.shape[1]) for x in stored)
    scores = q @ ops.transpose(k, (0, 1, 3, 2)) * q.shape[-1] ** -0.5
    if causal:
        later = ops.equal(ops.triangle(ops.full(scores.shape[-2:], 1), upper=False), 0)
        scores += ops.where(later, ops.constant(ml_dtypes.finfo(dtype).min, dtype), 0)
    return refcomp.build(Graph.of(inputs, ops.softmax(scores) @ v), target)


def peers(operands: list[torch.Tensor], causal: bool) -> Iterator[tuple[str, Run]]:
    """The back ends that take these operands."""

    def run(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True)

    for name, backend in PEERS.items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            run(backend)
            yield name, partial(run, backend)


def compare(shape: str, dtype: str, causal: bool, target: str, matcher: Matcher) -> float:
    q, k, v = (torch.randn(each, device="cuda").to(getattr(torch, dtype)) for each in extents(shape))
    kernel, name = build(shape, dtype, causal, target), f"{shape} {dtype}{' causal' * causal}"
    wide = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    want = scaled_dot_product_attention(*wide, is_causal=causal)
    runs = {"refcomp": lambda: kernel(q, k, v), **dict(peers([q, k, v], causal))}
    times = race(runs, 5, lambda y: (y.float() - want).norm() <= 2 * torch.finfo(q.dtype).eps * want.norm())
    matcher.add_kernels(name, kernel)
    ratio = min(times[peer] for peer in PEERS if peer in times) / times["refcomp"]
    columns = "".join(f"{1000 * times[run]:10.1f}" if run in times else " " * 10 for run in ("refcomp", *PEERS))
    print(f"{name:>36}{columns}{ratio:8.2f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--types", nargs="+", default=["float16", "bfloat16"])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--match", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    masks = [(shape, causal) for shape in args.shapes for causal in (False, True)[: 2 - ("/" in shape.split("x")[2])]]
    build_all(build, [(shape, dtype, causal, args.target) for dtype in args.types for shape, causal in masks])
    print(f"{torch.cuda.get_device_name() + ', us':>36}", *(f"{name:>9}" for name in ("refcomp", *PEERS)), "  speed")
    with Matcher(args.match) as matcher:
        for dtype in args.types:
            ratios = [compare(shape, dtype, causal, args.target, matcher) for shape, causal in masks]
            print(f"{dtype}: {geometric_mean(ratios):.2f} of the best back end, as a geometric mean", flush=True)


if __name__ == "__main__":
    main()
