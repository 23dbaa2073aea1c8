"""Instructions for each multiply-add on a Cortex-M, against CMSIS-NN's, and the memory of whole models.

Usage: python benchmarks/cortex_m.py [layers] [variants] [models] [MODEL_FILE ...] [--target cortex-m7]

The figures are instructions counted in an emulator, not cycles. Each result is checked against the interpreter's.
The exit status is 1 if a figure is past its limit.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import refcomp
from refcomp import Graph, ops, te
from refcomp.jit_cpu.export import Array, export
from refcomp.spec.addresses import footprint
from refcomp.spec.tensor import Tensor

ZERO = -128
RANDOM = np.random.default_rng(0)


def image(*shape: int) -> Tensor:
    return te.placeholder((1, *shape), "int8", "x")


def weights(*shape: int) -> Tensor:
    return ops.constant(RANDOM.integers(-127, 128, shape), "int8")


def requantized(sums: Tensor, terms: int, per_channel: bool = True) -> Tensor:
    """With a bias and a ReLU, as TFLite has them, and scales that spread the results over int8."""
    channels = int(sums.shape[-1])
    scales = RANDOM.uniform(0.5, 2, channels if per_channel else 1) / (80 * math.sqrt(terms))
    bias = RANDOM.integers(-5000, 5000, channels)
    return ops.requantize(sums, scales.tolist(), ZERO, bias=bias.tolist(), rounding="twice" if per_channel else "float")


def conv(
    x: Tensor, outputs: int, kernel: int, pad: tuple[int, int] = (0, 0), stride: int = 1, groups: int = 1
) -> Tensor:
    weight = weights(kernel, kernel, int(x.shape[-1]) // groups, outputs)
    x = ops.pad(x, [(0, 0), pad, pad, (0, 0)], value=ZERO)
    return requantized(ops.conv(x, weight, (stride, stride), groups=groups, dtype="int32"), math.prod(weight.shape[:3]))


def dense(x: Tensor, outputs: int) -> Tensor:
    return requantized(ops.matmul(x, weights(int(x.shape[-1]), outputs), "int32"), int(x.shape[-1]), False)


def mobilenet(x: Tensor) -> Tensor:
    """MobileNet v1 at a quarter of its width, as in MLPerf Tiny's visual wake words."""
    x = conv(x, 8, 3, (0, 1), 2)
    for outputs, stride in [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5, (256, 2), (256, 1)]:
        channels = int(x.shape[-1])
        x = conv(conv(x, channels, 3, (2 - stride, 1), stride, channels), outputs, 1)
    return ops.quantized_softmax(dense(ops.reshape(ops.integer_pool(x, (3, 3)), (1, 256)), 2), 0.02)


def autoencoder(x: Tensor) -> Tensor:
    """As in MLPerf Tiny's anomaly detection."""
    for outputs in (*[128] * 4, 8, *[128] * 4, 640):
        x = dense(x, outputs)
    return x


LAYERS = {
    "conv 32x32x1 to 12, 3x3": (11.37, (32, 32, 1), lambda x: conv(x, 12, 3)),
    "conv 32x32x3 to 16, 3x3, padded": (4.66, (32, 32, 3), lambda x: conv(x, 16, 3, (1, 1))),
    "conv 16x16x32 to 32, 3x3, padded": (1.91, (16, 16, 32), lambda x: conv(x, 32, 3, (1, 1))),
    "conv 25x5x64 to 64, 1x1": (2.05, (25, 5, 64), lambda x: conv(x, 64, 1)),
    "depthwise 25x5x64, 3x3, padded": (8.25, (25, 5, 64), lambda x: conv(x, 64, 3, (1, 1), groups=64)),
    "dense 640 to 128": (1.96, (640,), lambda x: dense(x, 128)),
}
"""CMSIS-NN's figure (commit 99f736a6, gcc 12.2 -O3, Cortex-M7, the better of its plain and `restrict` builds)."""
MODELS = {"mobilenet": ((96, 96, 3), mobilenet), "autoencoder": ((640,), autoencoder)}


def products(graph: Graph) -> Iterator[tuple[int, int, int]]:
    """For each convolution and matrix product: its outputs, its channels, and its weights."""
    for node in graph.nodes:
        if node.callee in ("conv", "matmul"):
            result = node.results[0]
            yield footprint(result) // result.dtype.bytes, result.shape[-1].value, footprint(node.inputs[1])


def peak_activations(graph: Graph) -> int:
    """The most bytes of 8-bit tensors that are live while one of them is made. Pads and views are not tensors."""
    held = {x: {x} for x in graph.inputs}
    lives = {x: [0, 0] for x in graph.inputs}
    for at, node in enumerate(graph.nodes):
        sources = set().union(*(held.get(x, ()) for x in node.inputs))
        for source in sources:
            lives[source][1] = at
        for y in node.results if sources else ():
            is_tensor = y.dtype.bytes == 1 and node.callee not in ("pad", "reshape")
            held[y] = {y} if is_tensor else sources
            lives.update({y: [at, at]} if is_tensor else {})
    steps = range(len(graph.nodes))
    return max(sum(footprint(x) for x, (first, last) in lives.items() if first <= at <= last) for at in steps)


def measure(graph: Graph, target: str) -> tuple[float, refcomp.Kernel]:
    """The instructions for each multiply-add, once the result has proved right."""
    inputs = [RANDOM.integers(-128, 128, [n.value for n in x.shape]).astype(x.dtype.numpy) for x in graph.inputs]
    kernel = refcomp.build(graph, target)
    np.testing.assert_array_equal(kernel(*inputs), refcomp.build(graph, "interp")(*inputs))
    return kernel.instructions / sum(outputs * size // channels for outputs, channels, size in products(graph)), kernel


def layers(target: str) -> bool:
    print(f"{'layer, with requantisation':34} refcomp  CMSIS-NN  ratio")
    ratios = []
    for name, (peer, shape, layer) in LAYERS.items():
        ours, _ = measure(Graph.of(x := image(*shape), layer(x)), target)
        ratios.append(peer / ours)
        print(f"{name:34} {ours:7.2f} {peer:9.2f} {ratios[-1]:6.2f}", flush=True)
    print(f"{'geometric mean':52} {statistics.geometric_mean(ratios):6.2f}")
    return min(ratios) > 1 and statistics.geometric_mean(ratios) >= 1.8


def variants(target: str) -> bool:
    print("conv 32x32xC to 12, HWOI weights, int32 results\n   C   1x1   2x2   3x3   4x4   5x5")
    figures = {}
    for channels in range(1, 10):
        for size in range(1, 6):
            x, weight = image(32, 32, channels), ops.transpose(weights(size, size, 12, channels), (0, 1, 3, 2))
            figures[channels, size], _ = measure(Graph.of(x, ops.conv(x, weight, dtype="int32")), target)
        print(f"{channels:4}", *(f"{figures[channels, size]:5.2f}" for size in range(1, 6)), flush=True)
    worst = max(figure for (channels, size), figure in figures.items() if channels * size * size >= 9)
    print(f"the most with nine terms or more: {worst:.2f}")
    return figures[1, 3] <= 1.2 and worst <= 2


def model(name: str, graph: Graph, target: str) -> bool:
    figure, kernel = measure(graph, target)
    ends = [(x, x in graph.outputs) for x in graph.inputs + graph.outputs]
    arrays = [Array(x.name, x.dtype, [n.value for n in x.shape], output) for x, output in ends]
    built = export(kernel.variant.executable, "model", arrays, {})
    arena, peak, flash = built.ram["arena"], peak_activations(graph), sum(built.flash.values())
    given = sum(size + 4 * channels for _, channels, size in products(graph))
    print(
        f"{name}: {figure:.2f} for each multiply-add; arena {arena:,} = {arena / peak:.2f} x {peak:,} live,"
        f" stack {built.ram.get('stack', 0):,}; flash {flash:,} = {given:,} of weights and biases + {flash - given:,}",
        flush=True,
    )
    return figure <= 2 and arena <= 1.25 * peak and flash <= given + (64 << 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="*", default=["layers", "variants", "models"])
    parser.add_argument("--target", default="cortex-m7")
    options, met = parser.parse_args(), []
    for what in options.what:
        if what in ("layers", "variants"):
            met.append((layers if what == "layers" else variants)(options.target))
        elif what == "models":
            for name, (shape, network) in MODELS.items():
                met.append(model(name, Graph.of(x := image(*shape), network(x)), options.target))
        else:
            met.append(model(Path(what).name, refcomp.load(what), options.target))
    raise SystemExit(0 if all(met) else "a figure is past its limit")


if __name__ == "__main__":
    main()
