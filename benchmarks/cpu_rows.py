"""Softmax, layer norm and a chain of five elementwise operators, against NumPy and onnxruntime at equal threads.

Usage: python benchmarks/cpu_rows.py [softmax layer_norm chain] [--shapes 128x384 ...] [--threads 1 2] [--rounds 15]

Each contestant allocates its result. NumPy works in place where it can, and always on one thread.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from cpu_matmul import best_seconds
from models import FLOAT, Net

from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import difference, peer_session

SHAPES = ("128x384", "1536x128", "2364x197", "1024x1024", "32x50257")
AGREEMENT = 1e-5
Workload = tuple[list[str], Callable[..., np.ndarray]]
"""The names of a model's inputs, and the same computation in NumPy."""


def softmax(net: Net, columns: int) -> Workload:
    def in_numpy(x: np.ndarray) -> np.ndarray:
        y = x - x.max(-1, keepdims=True)
        np.exp(y, out=y)
        return np.divide(y, y.sum(-1, keepdims=True), out=y)

    net.Softmax("x", axis=-1, out="y")
    return ["x"], in_numpy


def layer_norm(net: Net, columns: int) -> Workload:
    scale, bias = net.random.standard_normal((2, columns), np.float32)

    def in_numpy(x: np.ndarray) -> np.ndarray:
        y = x - x.mean(-1, keepdims=True)
        y *= 1 / np.sqrt(np.vecdot(y, y)[:, None] / columns + 1e-5)
        y *= scale
        return np.add(y, bias, out=y)

    net.LayerNormalization("x", scale, bias, epsilon=1e-5, out="y")
    return ["x"], in_numpy


def chain(net: Net, columns: int) -> Workload:
    def in_numpy(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        y = a * b
        y += 0.5
        np.maximum(y, 0, out=y)
        y *= a
        return np.subtract(y, b, out=y)

    net.Sub(net.Mul(net.Relu(net.Add(net.Mul("a", "b"), 0.5)), "a"), "b", out="y")
    return ["a", "b"], in_numpy


WORKLOADS = {workload.__name__: workload for workload in (softmax, layer_norm, chain)}


def compare(name: str, shape: str, threads: int, rounds: int) -> tuple[float, float]:
    """Print a line, and return our speed as a multiple of NumPy's and of onnxruntime's."""
    net, extents = Net(17), [int(extent) for extent in shape.split("x")]
    inputs, in_numpy = WORKLOADS[name](net, extents[-1])
    model = net.model([(x, FLOAT, extents) for x in inputs], [("y", FLOAT, extents)])
    feeds = {x: net.random.standard_normal(extents, np.float32) for x in inputs}
    ours, peer = (
        partial(session.run, None, feeds)
        for session in (InferenceSession(model, threads=threads), peer_session(model, threads))
    )
    want = [in_numpy(*(x.astype(np.float64) for x in feeds.values()))]
    if not all(difference(run(), want) <= AGREEMENT for run in (ours, peer)):
        raise SystemExit(f"{name} of {shape} is wrong on {threads} threads")
    mine, numpys, peers = best_seconds([ours, partial(in_numpy, *feeds.values()), peer], rounds)
    print(
        f"{name:>10} {shape:>10} {threads:7} {mine * 1e6:9.1f} {numpys / mine:14.2f} {peers / mine:20.2f}", flush=True
    )
    return numpys / mine, peers / mine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(f"{'':10} {'shape':>10} threads        us  speed / NumPy  speed / onnxruntime")
    for threads in args.threads:
        for name in args.names:
            ratios = np.log([compare(name, shape, threads, args.rounds) for shape in args.shapes])
            print(f"{name:>10} geometric mean {'':14}{{:14.2f}} {{:20.2f}}".format(*np.exp(ratios.mean(0))))


if __name__ == "__main__":
    main()
