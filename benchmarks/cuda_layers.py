"""Depthwise convolutions and thin matmuls in f16, against torch. It needs a GPU.

torch's time is the better of eager and `torch.compile`, each in a CUDA graph, with channels last and cuDNN's search.
Each result is held against torch's in f32, and with --match against the interpreter, on sampled outputs.

Usage: python benchmarks/cuda_layers.py [--match]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from statistics import geometric_mean

import numpy as np
import torch
from cuda_timing import build_all, race, torch_peers

import refcomp
from refcomp import Graph, ops, te

DEPTHWISE = [(32, 56, 96, 7, 1), (32, 14, 384, 7, 1), (32, 7, 768, 7, 1), (32, 112, 64, 3, 2), (32, 28, 120, 5, 1)]
DEPTHWISE += [(32, 14, 672, 3, 1), (1, 56, 144, 3, 1), (8, 37, 200, 5, 2)]
"""The batch, the image's side, the channels, the window's side and the stride."""
MATMULS = [(rows, 4096, 14336) for rows in (1, 2, 3)] + [(2, 2048, 2048)]
CALLS = 10


def operands(case: tuple[int, ...]) -> tuple[tuple[int, ...], np.ndarray]:
    """The input's shape, and the weights."""
    if case in MATMULS:
        shape, weights = case[:2], case[1:]
    else:
        batch, side, channels, window, _ = case
        shape, weights = (batch, side, side, channels), (window, window, 1, channels)
    return shape, (np.random.default_rng(0).standard_normal(weights, np.float32) / 8).astype(np.float16)


def build(case: tuple[int, ...], check: bool = False) -> Callable[[torch.Tensor], torch.Tensor]:
    shape, weights = operands(case)
    x = te.placeholder(shape, "float16", "x")
    y = x @ weights if case in MATMULS else ops.conv(x, weights, case[4:] * 2, [[case[3] // 2] * 2] * 2, groups=case[2])
    return refcomp.build(Graph.of(x, ops.relu(y)), "cuda", check=check)


def compare(case: tuple[int, ...], match: bool) -> float:
    shape, weights = operands(case)
    x, w = torch.randn(shape, device="cuda").half(), torch.from_numpy(weights).cuda()
    w = w.T.contiguous() if case in MATMULS else w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def peer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        if case in MATMULS:
            return torch.nn.functional.linear(x, w).relu()
        return (
            torch.conv2d(x.permute(0, 3, 1, 2), w, None, case[4], case[3] // 2, 1, case[2]).relu().permute(0, 2, 3, 1)
        )

    want, kernel = peer(x.float(), w.float()), build(case)
    build(case, match)(x)
    runs = {"refcomp": lambda: kernel(x), **torch_peers(peer, x, w)}
    times = race(runs, CALLS, lambda y: (y.float() - want).norm() <= 2e-3 * want.norm())
    ours, best = times.pop("refcomp"), min(times, key=times.__getitem__)
    print(f"{' '.join(map(str, case)):>24} {ours * 1e3:8.1f} {times[best] / ours:14.2f} {best}", flush=True)
    return times[best] / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", action="store_true")
    args = parser.parse_args()
    build_all(build, [(case,) for case in DEPTHWISE + MATMULS])
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{torch.cuda.get_device_name():<24}       us  speed / torch")
    for name, cases in (("depthwise", DEPTHWISE), ("thin matmuls", MATMULS)):
        print(f"{name}: {geometric_mean([compare(case, args.match) for case in cases]):.2f} as a geometric mean")


if __name__ == "__main__":
    main()
