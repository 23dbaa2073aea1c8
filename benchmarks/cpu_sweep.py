"""Single layers of random, awkward shapes against onnxruntime, slowest first: a search for shapes that the rules miss.

Usage: python benchmarks/cpu_sweep.py [KIND ...] [--count 12] [--seed 0] [--threads 1]
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import geometric_mean

import numpy as np
from cpu_matmul import best_seconds
from models import FLOAT, Net

from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import difference, peer_session

Layer = tuple[list[int], str]
"""The shape of a layer's input `x`, and what else describes it. Its output is `y`."""
Size = Callable[[int, int], int]


def dense(net: Net, size: Size) -> Layer:
    rows, ins, outs = size(1, 600), size(8, 2000), size(8, 2000)
    net.Relu(net.dense("x", ins, outs), out="y")
    return [rows, ins], f"to {outs}"


def conv(net: Net, size: Size, depthwise: bool = False) -> Layer:
    ins, side, stride = size(3, 200), 2 * size(1 + depthwise, 4) - 1, size(1, 3)
    outs, groups = (ins, ins) if depthwise else (size(3, 200), 1)
    weight = net.weight("", (outs, ins // groups, side, side))
    net.Relu(net.Conv("x", weight, strides=[stride] * 2, pads=[side // 2] * 4, group=groups), out="y")
    return [1, ins, size(7, 100), size(7, 100)], f"to {outs}, {side}x{side}, stride {stride}"


def pool(net: Net, size: Size) -> Layer:
    side, stride, kind = size(2, 5), size(1, 3), ("MaxPool", "AveragePool")[size(1, 4) > 1]
    getattr(net, kind)("x", kernel_shape=[side] * 2, strides=[stride] * 2, out="y")
    return [1, size(3, 200), size(7, 100), size(7, 100)], f"{kind} {side}x{side}, stride {stride}"


def along_an_axis(net: Net, size: Size, kind: str) -> Layer:
    axis = size(1, 5) % 3
    getattr(net, kind)("x", out="y", **({"axis": axis} if kind == "Softmax" else {"axes": [axis]}))
    return [size(2, 100), size(3, 300), size(3, 300)], f"axis {axis}"


KINDS = {"dense": dense, "conv": conv, "depthwise": partial(conv, depthwise=True), "pool": pool}
KINDS |= {"softmax": partial(along_an_axis, kind="Softmax"), "mean": partial(along_an_axis, kind="ReduceMean")}


def compare(kind: str, random: Random, threads: int) -> tuple[float, str]:
    """Our speed as a multiple of onnxruntime's, and a line that describes the layer."""
    net = Net(17)
    shape, words = KINDS[kind](net, lambda low, high: int(math.exp(random.uniform(math.log(low), math.log(high)))))
    model, feeds = net.model([("x", FLOAT, shape)], [("y", FLOAT, None)]), {"x": net.random.random(shape, np.float32)}
    sessions = InferenceSession(model, threads=threads), peer_session(model, threads)
    ours, peer = (partial(session.run, None, feeds) for session in sessions)
    title = f"{kind} of {'x'.join(map(str, shape))}, {words}"
    if not difference(ours(), peer()) <= 1e-4:
        raise SystemExit(f"{title} is wrong")
    mine, peers = best_seconds([ours, peer], 5)
    return peers / mine, f"{mine * 1e6:9.1f} us  {title}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), metavar="KIND", help=" ".join(KINDS))
    parser.add_argument("--count", type=int, default=12, help="how many layers of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    for kind in args.kinds:
        found = sorted(compare(kind, Random(f"{kind} {args.seed} {at}"), args.threads) for at in range(args.count))
        print(*(f"{ratio:6.2f} {line}" for ratio, line in found), sep="\n")
        print(f"{geometric_mean(ratio for ratio, _ in found):6.2f} is the geometric mean for {kind}\n", flush=True)


if __name__ == "__main__":
    main()
