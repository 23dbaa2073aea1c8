"""Builds generated float16 layers with real networks' channel counts for GPUs. It runs none, and needs no card."""

import os
import random
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx.parser

import refcomp
from conformance import campaign
from refcomp.frontend.onnx import read

TARGETS = [f"cuda -arch=sm_{sm}" for sm in (75, 86, 90)]
CHANNELS = {
    "ResNet": (64, 128, 256, 512, 1024, 2048),
    "MobileNetV2": (16, 24, 32, 64, 96, 144, 160, 192, 320, 384, 576, 960, 1280),
    "MobileNetV3": (16, 24, 40, 48, 72, 80, 88, 112, 120, 160, 184, 200, 240, 288, 480, 672, 960),
    "EfficientNet": (24, 40, 56, 88, 136, 208, 232, 272, 336, 352, 528, 816, 1152, 1392),
    "ShuffleNetV2": (24, 58, 116, 122, 176, 232, 244, 464, 488),
    "DenseNet": (32, 96, 128, 160, 224, 352, 416, 608, 736, 992),
    "Inception": (32, 48, 80, 96, 112, 144, 192, 208, 288, 448, 528, 768, 832),
    "RegNet": (48, 56, 104, 152, 168, 208, 368, 408, 440, 784, 912),
    "HRNet": (18, 30, 36, 60, 72, 144, 270),
    "ConvNeXt": (96, 192, 384, 768, 1536),
    "YOLO": (32, 64, 80, 85, 128, 255, 320, 640),
}
FEATURES = (10, 128, 192, 312, 384, 512, 576, 768, 896, 1000, 1001, 1024, 1200, 1280, 1536, 2304, 3072)
SIDES = (1, 7, 13, 14, 17, 19, 20, 28, 35, 38, 40, 56, 75, 112)
TOKENS = (1, 16, 49, 50, 77, 128, 196, 197, 257, 384, 512, 1500)
BATCHES = (1, 1, 2, 8, 32)
MOST_WEIGHTS, MOST_ACTIVATIONS = 1 << 21, 1 << 26
ENDINGS = (
    "y = Identity(z)",
    "y = Relu(z)",
    "y = HardSwish(z)",
    "gate = Sigmoid(z) y = Mul(z, gate)",
    "y = Gelu(z)",
    "joined = Add(z, skip) y = Relu(joined)",
)


@dataclass(frozen=True)
class Layer:
    """An operator from `x` to `z`, with the shapes of those and of its weights."""

    body: str
    x: tuple
    z: tuple
    weights: dict
    least_side: int
    """The least of its rows, columns and terms as a matmul, or as one for each group."""


def _convolution(rng):
    family = CHANNELS[rng.choice(list(CHANNELS))]
    batch, side, before, after = rng.choice(BATCHES), rng.choice(SIDES), rng.choice(family), rng.choice(family)
    groups, window, stride = 1, (1, 1), rng.choice((1, 1, 1, 2))
    match rng.choice(["pointwise"] * 5 + ["spatial"] * 2 + ["depthwise"] * 2 + ["grouped", "stem"]):
        case "spatial":
            window = rng.choice([(3, 3), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1)])
        case "depthwise":
            groups, after, window = before, before, (rng.choice((3, 3, 5, 7)),) * 2
        case "grouped":
            groups, after, window = (
                before // rng.choice([n for n in (2, 4, 8, 16, 24, 32, 56) if before % n == 0] or [1]),
                before,
                (3, 3),
            )
        case "stem":
            before, after, side, stride = 3, rng.choice(family[:3]), rng.choice((224, 299, 640)), 2
            window = (rng.choice((3, 7)),) * 2
    pads, out = [n // 2 for n in window] * 2, (side - 1) // stride + 1
    weight = after, before // groups, *window
    return Layer(
        f"z = Conv<group = {groups}, strides = {[stride] * 2}, pads = {pads}>(x, w, b)",
        (batch, before, side, side),
        (batch, after, out, out),
        {"w": weight, "b": (after,)},
        min(batch * out * out, after // groups, int(np.prod(weight[1:]))),
    )


def _dense(rng):
    lead, before, after = (rng.choice(BATCHES), rng.choice(TOKENS)), rng.choice(FEATURES), rng.choice(FEATURES)
    weights, side = {"w": (before, after), "b": (after,)}, min(lead[0] * lead[1], before, after)
    return Layer("sums = MatMul(x, w) z = Add(sums, b)", (*lead, before), (*lead, after), weights, side)


def _gram(rng):
    batch, rows, terms = rng.choice(BATCHES), rng.choice(TOKENS), rng.choice(FEATURES)
    body = "turned = Transpose<perm = [0, 2, 1]>(x) z = MatMul(x, turned)"
    return Layer(body, (batch, rows, terms), (batch, rows, rows), {}, min(rows, terms))


def generate(seed):
    """A seed's layer, and its text as an ONNX model with an activation after it."""
    rng = random.Random(seed)
    while True:
        layer = rng.choice([_convolution] * 15 + [_dense] * 4 + [_gram])(rng)
        weights = max(map(np.prod, layer.weights.values()), default=0)
        if weights <= MOST_WEIGHTS and max(np.prod(layer.x), np.prod(layer.z)) <= MOST_ACTIVATIONS:
            break
    ending = rng.choice(ENDINGS)
    inputs = f"float16{list(layer.x)} x" + f", float16{list(layer.z)} skip" * ("skip" in ending)
    return layer, f"layer ({inputs}) => (float16{list(layer.z)} y) {{ {layer.body} {ending} }}"


def judge(seed, target):
    """Raises unless a seed's layer builds with every stage on threads, and on tensor cores if it fills their tiles."""
    layer, text = generate(seed)
    model, rng = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'),
        np.random.default_rng(seed),
    )
    for name, shape in layer.weights.items():
        weight = (rng.random(shape, np.float32) - 0.5).astype(np.float16)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    kernel = refcomp.build(read(model), target)
    assert "__global__" in kernel.source
    assert "serial loops" not in kernel.report or np.prod(layer.z) == 1, kernel.report
    assert "_zero" not in kernel.source, "no proof shows that its scratch is written"
    if layer.least_side >= 16 and np.prod(layer.z) >= 1 << 11:
        assert "mma_async" in kernel.source or "mma.sync" in kernel.source, kernel.report
    late = [line for line in kernel.report.splitlines() if "does not build" in line]
    return ("built after a rule stepped aside", late[0]) if late else ("built", "")


def main(argv=None):
    parser = campaign.arguments(__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many layers (default: 2000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    options = parser.parse_args(argv)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a card would take the place of each target
    seeds, targets = range(options.first, options.first + options.count), options.target or TARGETS
    jobs, counts = [(seed, target) for seed in seeds for target in targets], {target: Counter() for target in targets}
    results = campaign.outcomes(judge, jobs, options.processes)
    for (seed, target), (verdict, detail) in zip(jobs, results, strict=True):
        counts[target][verdict] += 1
        if detail:
            layer, text = generate(seed)
            print(
                f"{verdict}: --target '{target}' --first {seed} --count 1\n{text} {layer.weights}\n{detail}", flush=True
            )
    for target, found in counts.items():
        totals = "; ".join(f"{count} {verdict}" for verdict, count in found.most_common())
        print(f"{target}: of {len(seeds)} layers from seed {options.first}, {totals}")
    return int(any("failed" in found for found in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
