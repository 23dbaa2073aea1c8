"""Awkward convolutions in f16 against cuDNN: in groups, with odd channels, transposed, dilated, in one or three axes.

It needs a GPU. Both sides are timed in CUDA graphs, with channels last and cuDNN's search, and held against f32.

Usage: python benchmarks/cuda_convolutions.py [NAME ...] [--target cuda] [--match]
"""

from __future__ import annotations

import argparse
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from cuda_timing import Matcher, build_all, race

import refcomp
from refcomp import Graph, ops, te


class Case(NamedTuple):
    image: tuple[int, ...]
    outputs: int
    window: int = 3
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False

    @property
    def border(self) -> int:
        return (self.window - self.stride + 1) // 2 if self.transposed else self.window // 2 * self.dilation

    @property
    def weights(self) -> np.ndarray:
        first, second = (self.image[-1], self.outputs)[:: -1 if self.transposed else 1]
        shape = (*[self.window] * (len(self.image) - 2), first // self.groups, second)
        return (np.random.default_rng(0).standard_normal(shape, np.float32) / 8).astype(np.float16)


CASES = {
    **{f"groups_of_{n}": Case((32, 224 // n, 224 // n, 32 * n), 32 * n, groups=32) for n in (4, 8, 16, 32)},
    "groups_of_24": Case((32, 28, 28, 120), 120, groups=5),
    "groups_of_56": Case((32, 14, 14, 448), 448, groups=8),
    "18_channels": Case((32, 56, 56, 18), 18),
    "58_channels": Case((32, 28, 28, 58), 58),
    "58_channels_1x1": Case((32, 28, 28, 58), 58, 1),
    "from_rgb_3x3": Case((32, 224, 224, 3), 32, 3, 2),
    "from_rgb_7x7": Case((32, 224, 224, 3), 64, 7, 2),
    "to_rgb": Case((8, 128, 128, 64), 3),
    "one_axis": Case((8, 3000, 384), 384, stride=2),
    "three_axes": Case((4, 16, 28, 28, 64), 64),
    "dilated": Case((8, 64, 64, 256), 256, dilation=6),
    **{f"transposed_{n}x{n}": Case((8, 64, 64, 128), 64, n, 2, transposed=True) for n in (2, 3, 4)},
    "transposed_one_axis": Case((4, 2000, 256), 128, 16, 8, transposed=True),
}
CALLS = 20


def build(name: str, target: str) -> refcomp.Kernel:
    case = CASES[name]
    x, rank = te.placeholder(case.image, "float16", "x"), len(case.image) - 2
    steps = [case.stride] * rank, [[case.border] * 2] * rank, [case.dilation] * rank
    y = (ops.conv_transpose if case.transposed else ops.conv)(x, case.weights, *steps, case.groups)
    return refcomp.build(Graph.of(x, y), target)


def compare(name: str, target: str, matcher: Matcher) -> None:
    case, kernel = CASES[name], build(name, target)
    x, w = torch.randn(case.image, device="cuda").half(), torch.from_numpy(case.weights).cuda()
    w = w.movedim(-1, 0).contiguous().movedim(-1, 1)
    function = getattr(torch.nn.functional, f"conv{'_transpose' * case.transposed}{x.ndim - 2}d")
    steps = {"stride": case.stride, "padding": case.border, "dilation": case.dilation, "groups": case.groups}
    planes = x.movedim(-1, 1).contiguous() if x.ndim == 3 else x.movedim(-1, 1)  # one axis has no channels-last form
    w = w.contiguous() if x.ndim == 3 else w
    want = function(planes.float(), w.float(), **steps).movedim(1, -1)
    runs = {"refcomp": lambda: kernel(x), "cuDNN": lambda: function(planes, w, **steps).movedim(1, -1)}
    times = race(runs, CALLS, lambda y: (y.float() - want).norm() <= 2e-3 * want.norm())
    matcher.add_kernels(name, kernel)
    print(f"{name:>24} {times['refcomp'] * 1e3:8.1f} {times['cuDNN'] / times['refcomp']:14.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--target", default="cuda", help="such as 'cuda -no-wgmma'")
    parser.add_argument("--match", action="store_true", help="match sampled outputs with the interpreter's bits")
    args = parser.parse_args()
    build_all(build, product(args.names, [args.target]))
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{torch.cuda.get_device_name():<24}       us  speed / cuDNN")
    with Matcher(args.match) as matcher:
        for name in args.names:
            compare(name, args.target, matcher)


if __name__ == "__main__":
    main()
