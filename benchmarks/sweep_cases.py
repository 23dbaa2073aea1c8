"""The cases of `cpu_sweep.py`, by family. Each makes one operator, in a form and a range of sizes that models have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

import numpy as np
import onnx
from models import Net
from onnx import TensorProto, helper

Shape = Sequence[int]


class Layer(Net):
    """A model with its feeds. Its outputs are those of its last node."""

    def __init__(self, sizes: Random) -> None:
        super().__init__(21)
        self.sizes, self.drawn, self.feeds = sizes, set[int](), dict[str, np.ndarray]()

    def size(self, low: int, high: int) -> int:
        """A number that is as likely to be in one octave as in another."""
        self.drawn.add(size := round(math.exp(self.sizes.uniform(math.log(low), math.log(high)))))
        return size

    def feed(self, array: np.ndarray) -> str:
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def x(self, *shape: int, low: float = -1, high: float = 1) -> str:
        return self.feed(self.random.uniform(low, high, shape).astype(np.float32))

    def indices(self, limit: int, *shape: int) -> str:
        return self.feed(self.random.integers(0, limit, shape))

    def mask(self, *shape: int) -> str:
        return self.feed(self.random.random(shape) < 0.3)

    def shape(self, x: str) -> tuple[int, ...]:
        return self.feeds[x].shape

    def picture(self) -> str:
        return self.x(1, 3, self.size(224, 640), self.size(224, 640))

    def pixels(self) -> str:
        return self.feed(self.random.integers(0, 256, (self.size(224, 640), self.size(224, 640), 3), np.uint8))

    def features(self) -> str:
        return self.x(1, 16 * self.size(2, 12), self.size(20, 80), self.size(20, 80))

    def tokens(self) -> str:
        return self.x(self.size(1, 4), self.size(64, 256), 128 * self.size(3, 8))

    def logits(self) -> str:
        return self.x(self.size(1, 4), self.size(30_000, 150_000))

    def sound(self) -> str:
        return self.x(1, 16 * self.size(4, 16), self.size(1000, 4000))

    def like(self, x: str, axis: int) -> str:
        """Weights along an axis of an input."""
        return self.weight("", [self.shape(x)[axis]], centre=1)

    def outputs(self, count: int, first: str) -> None:
        self.nodes[-1].output.extend(f"{first}_{at}" for at in range(1, count))

    def finished(self, named: bool = False) -> bytes:
        """The model. If they are `named`, the extents that were drawn at random are left open, as exporters do."""
        shapes = {
            name: [f"n{n}" if named and n in self.drawn else n for n in x.shape] for name, x in self.feeds.items()
        }
        inputs = [(name, helper.np_dtype_to_tensor_dtype(x.dtype), shapes[name]) for name, x in self.feeds.items()]
        model = onnx.load_from_string(self.model(inputs, []))
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, self.nodes[-1].output))
        return onnx.shape_inference.infer_shapes(model).SerializeToString()


def unary(kind: str, low: float = -3, high: float = 3) -> Callable[[Layer], object]:
    return lambda n: getattr(n, kind)(n.x(n.size(64, 512), n.size(384, 1024), low=low, high=high))


def conv(n: Layer, space: Shape, side: int, stride: int = 1, groups: int = 1, back: bool = False) -> None:
    """No `groups` means one for each channel."""
    ins = 16 * n.size(2, 8)
    outs, groups = (16 * n.size(2, 8), groups) if groups else (ins, ins)
    weight = n.weight("", (*((ins, outs // groups) if back else (outs, ins // groups)), *[side] * len(space)))
    window = {"strides": [stride] * len(space), "pads": [(side - 1) // 2] * 2 * len(space), "group": groups}
    n.Relu((n.ConvTranspose if back else n.Conv)(n.x(1, ins, *space), weight, **window))


def recurrent(kind: str, gates: int, batch: int, n: Layer, **form: object) -> None:
    ins, hidden, ways = 32 * n.size(2, 8), 64 * n.size(2, 6), 1 + ("direction" in form)
    weights = [n.weight("", (ways, gates * hidden, width), 0.05) for width in (ins, hidden)]
    bias = n.weight("", (ways, 2 * gates * hidden))
    getattr(n, kind)(n.x(n.size(30, 100), batch, ins), *weights, bias, hidden_size=hidden, **form)


def pool(kind: str, side: int, stride: int, n: Layer, **form: int) -> str:
    window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [(side - 1) // 2] * 4}
    return getattr(n, kind)(n.features(), **window, **form)


def resize(n: Layer, x: str, scale: float, **form: object) -> None:
    n.Resize(x, "", np.float32([1, 1, *[scale] * (len(n.shape(x)) - 2)]), **form)


def top(n: Layer, x: str, count: int, **form: int) -> None:
    n.outputs(2, n.TopK(x, [count], **form))


def suppress(n: Layer, boxes: int, classes: int, least: float) -> None:
    corners = n.random.uniform(0, 600, (1, boxes, 2))
    corners = np.concatenate([corners, corners + n.random.uniform(20, 200, corners.shape)], -1).astype(np.float32)
    scores = n.random.permutation(classes * boxes).reshape(1, classes, boxes) / (classes * boxes)
    n.NonMaxSuppression(n.feed(corners), n.feed(scores.astype(np.float32)), [100], 0.5, least)


def roi_align(n: Layer, samples: int) -> None:
    x, count = n.features(), n.size(50, 200)
    corners = n.random.uniform(0, min(n.shape(x)[2:]) / 2, (count, 2))
    regions = n.feed(np.concatenate([corners, corners * 2 + 1], 1).astype(np.float32))
    n.RoiAlign(x, regions, n.indices(1, count), output_height=7, output_width=7, sampling_ratio=samples)


def scatter_rows(n: Layer, **form: str) -> None:
    rows, width, count = n.size(1000, 4000), n.size(64, 256), n.size(200, 1000)
    n.ScatterND(n.x(rows, width), n.feed(n.random.permutation(rows)[:count, None]), n.x(count, width), **form)


def scatter_elements(n: Layer, axis: int, **form: str) -> None:
    shape = n.size(100, 400), n.size(200, 800)
    n.ScatterElements(n.x(*shape), n.indices(shape[axis], *shape), n.x(*shape), axis=axis, **form)


def einsum(equation: str, n: Layer) -> None:
    sizes = {"b": n.size(1, 3), "h": n.size(6, 12), "d": 64} | {label: n.size(64, 256) for label in "ijk"}
    n.Einsum(*(n.x(*map(sizes.__getitem__, term)) for term in equation.split("->")[0].split(",")), equation=equation)


def stft(n: Layer, size: int) -> None:
    n.STFT(n.x(1, n.size(16_000, 48_000), 1), 160, np.hanning(size).astype(np.float32), size)


def between(middle: Callable[[Layer, str, int], str], n: Layer) -> None:
    """An operator between two cheap convolutions, where it meets the layout that those like."""
    channels = 32 * n.size(1, 4)
    x = n.Conv(n.x(1, 8, n.size(32, 96), n.size(32, 96)), n.weight("", (channels, 8, 1, 1)))
    n.Conv(middle(n, x, channels), n.weight("", (16, channels, 1, 1)))


def group_norm(n: Layer, x: str, channels: int) -> str:
    """As torch exports it before opset 18."""
    groups = n.InstanceNormalization(n.Reshape(x, [0, 32, -1]), np.ones(32, np.float32), np.zeros(32, np.float32))
    return n.Mul(n.Reshape(groups, n.Shape(x)), n.weight("", (channels, 1, 1)))


MIDDLES: dict[str, Callable[[Layer, str, int], str]] = {
    "InstanceNorm": lambda n, x, c: n.Relu(n.InstanceNormalization(x, n.weight("", [c]), n.weight("", [c]))),
    "GroupNorm": group_norm,
    "Pad": lambda n, x, c: n.Pad(x, [0, 0, 1, 1] * 2, mode="reflect"),
    "MaxPool": lambda n, x, c: n.MaxPool(x, kernel_shape=[5, 5], pads=[2] * 4),
    "AveragePool": lambda n, x, c: n.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "GlobalAveragePool": lambda n, x, c: n.Mul(x, n.GlobalAveragePool(x)),
    "Resize_nearest": lambda n, x, c: n.Resize(x, "", np.float32([1, 1, 2, 2])),
    "Resize_linear": lambda n, x, c: n.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear"),
}
FAMILIES: dict[str, dict[str, Callable[[Layer], object]]] = {
    "elementwise": {
        **{kind: unary(kind) for kind in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Sin", "Softplus", "Round")},
        **{kind: unary(kind, 0.1) for kind in ("Log", "Sqrt")},
        "Add_bias": lambda n: n.Add(x := n.tokens(), n.like(x, -1)),
        "Mul_channels": lambda n: n.Mul(x := n.features(), n.x(1, n.shape(x)[1], 1, 1)),
        "Pow": lambda n: n.Pow(n.x(n.size(64, 512), 768, low=0.1), 1.7),
        "Where": lambda n: n.Where(n.mask(*n.shape(x := n.tokens())), x, 0.0),
        "Less": lambda n: n.Less(n.tokens(), 0.5),
        "Cast": lambda n: n.Cast(n.tokens(), to=TensorProto.INT64),
        "Mod": lambda n: n.Mod(n.indices(10_000, n.size(64, 512), 512), 7),
        "Mod_floats": lambda n: n.Mod(n.x(n.size(64, 512), 512, high=100), 6.28, fmod=1),
    },
    "reduce": {
        "ReduceSum_rows": lambda n: n.ReduceSum(n.tokens(), [-1]),
        "ReduceSum_all": lambda n: n.ReduceSum(n.tokens()),
        "ReduceMean_tokens": lambda n: n.ReduceMean(n.tokens(), [1]),
        "ReduceMax_rows": lambda n: n.ReduceMax(n.tokens(), [-1]),
        "ReduceMax_channels": lambda n: n.ReduceMax(n.features(), [1]),
        "ReduceL2": lambda n: n.ReduceL2(n.tokens(), [-1]),
        "ReduceProd": lambda n: n.ReduceProd(n.x(n.size(2000, 20_000), 4), [-1]),
        "ReduceLogSumExp": lambda n: n.ReduceLogSumExp(n.logits(), [-1]),
        "ArgMax_vocabulary": lambda n: n.ArgMax(n.logits(), axis=-1),
        "ArgMax_classes": lambda n: n.ArgMax(n.x(1, n.size(2000, 8400), 80), axis=-1),
        "ArgMax_channels": lambda n: n.ArgMax(n.x(1, 21, n.size(128, 256), n.size(128, 256)), axis=1),
    },
    "norm": {
        "Softmax_rows": lambda n: n.Softmax(n.tokens()),
        "Softmax_channels": lambda n: n.Softmax(n.features(), axis=1),
        "LogSoftmax": lambda n: n.LogSoftmax(n.logits()),
        "LayerNorm": lambda n: n.LayerNormalization(x := n.tokens(), n.like(x, -1), n.like(x, -1)),
        "InstanceNorm": lambda n: n.InstanceNormalization(x := n.features(), n.like(x, 1), n.like(x, 1)),
        "InstanceNorm_1d": lambda n: n.InstanceNormalization(x := n.sound(), n.like(x, 1), n.like(x, 1)),
        "GroupNorm": lambda n: n.GroupNormalization(x := n.features(), n.like(x, 1), n.like(x, 1), num_groups=8),
        "BatchNorm": lambda n: n.BatchNormalization(x := n.features(), *(n.like(x, 1) for _ in range(4))),
        "LpNorm": lambda n: n.LpNormalization(n.tokens()),
        "LRN": lambda n: n.LRN(n.features(), size=5),
    },
    "pool": {
        "MaxPool_3x3": partial(pool, "MaxPool", 3, 2),
        "MaxPool_2x2": partial(pool, "MaxPool", 2, 2, ceil_mode=1),
        "MaxPool_5x5": partial(pool, "MaxPool", 5, 1),
        "MaxPool_indices": lambda n: n.outputs(2, pool("MaxPool", 2, 2, n)),
        "MaxPool_1d": lambda n: n.MaxPool(n.sound(), kernel_shape=[3], strides=[2]),
        "AveragePool_3x3": partial(pool, "AveragePool", 3, 1),
        "AveragePool_2x2": partial(pool, "AveragePool", 2, 2),
        "LpPool": partial(pool, "LpPool", 3, 2),
        "GlobalAveragePool": lambda n: n.GlobalAveragePool(n.features()),
        "GlobalMaxPool": lambda n: n.GlobalMaxPool(n.features()),
    },
    "movement": {
        "Transpose_matrix": lambda n: n.Transpose(n.tokens(), perm=[0, 2, 1]),
        "Transpose_heads": lambda n: n.Transpose(n.x(2, n.size(64, 512), 12, 64), perm=[0, 2, 1, 3]),
        "Transpose_to_pixels": lambda n: n.Transpose(n.picture(), perm=[0, 2, 3, 1]),
        "Transpose_to_planes": lambda n: n.Transpose(n.x(1, n.size(224, 640), n.size(224, 640), 3), perm=[0, 3, 1, 2]),
        "Concat_channels": lambda n: n.Concat(x := n.features(), n.x(*n.shape(x)), axis=1),
        "Concat_pairs": lambda n: n.Concat(x := n.x(n.size(2000, 20_000), 2), n.x(*n.shape(x)), axis=1),
        "Split": lambda n: n.outputs(4, n.Split(n.tokens(), axis=-1, num_outputs=4)),
        "Slice_strided": lambda n: n.Slice(n.picture(), [0, 1], [9999, 9999], [2, 3], [2, 2]),
        "Tile": lambda n: n.Tile(n.x(n.size(64, 256), n.size(64, 256)), [3, 4]),
        "Expand": lambda n: n.Expand(n.x(2, 1, n.size(64, 512), 64), [2, 8, 1, 1]),
        "DepthToSpace": lambda n: n.DepthToSpace(n.features(), blocksize=2, mode="CRD"),
        "SpaceToDepth": lambda n: n.SpaceToDepth(n.x(1, 32, 2 * n.size(20, 60), 2 * n.size(20, 60)), blocksize=2),
        "Trilu": lambda n: n.Trilu(n.tokens()),
        "OneHot": lambda n: n.OneHot(n.indices(100, n.size(500, 4000)), 100, np.float32([0, 1])),
    },
    "pad": {
        **{
            f"Pad_{mode}": partial(lambda mode, n: n.Pad(n.features(), [0, 0, 2, 2] * 2, mode=mode), mode)
            for mode in ("constant", "reflect", "edge", "wrap")
        },
        "Pad_pixels": lambda n: n.Pad(n.pixels(), [n.size(8, 80), 8, 0] * 2),
        "Pad_sound": lambda n: n.Pad(n.x(1, n.size(48_000, 480_000)), [0, 200] * 2, mode="reflect"),
    },
    "gather": {
        "Gather_rows": lambda n: n.Gather(n.weight("", (8000, 384)), n.indices(8000, 2, n.size(64, 512))),
        "Gather_columns": lambda n: n.Gather(n.tokens(), n.indices(384, n.size(64, 384)), axis=-1),
        "GatherElements": lambda n: n.GatherElements(x := n.tokens(), n.indices(384, *n.shape(x)), axis=-1),
        "GatherND": lambda n: n.GatherND(n.x(64, 64, 128), n.indices(64, n.size(500, 4000), 2)),
        "Compress": lambda n: n.Compress(x := n.x(n.size(2000, 20_000), 6), n.mask(n.shape(x)[0]), axis=0),
        "NonZero": lambda n: n.NonZero(n.mask(n.size(100, 400), n.size(200, 800))),
        "ReverseSequence": lambda n: n.ReverseSequence(n.x(100, 8, n.size(128, 512)), n.indices(100, 8)),
    },
    "scatter": {
        "ScatterND": scatter_rows,
        "ScatterND_add": partial(scatter_rows, reduction="add"),
        "ScatterElements": partial(scatter_elements, axis=1),
        "ScatterElements_add": partial(scatter_elements, axis=0, reduction="add"),
    },
    "scan": {
        "CumSum_rows": lambda n: n.CumSum(n.tokens(), -1),
        "CumSum_columns": lambda n: n.CumSum(n.tokens(), 1),
        "CumSum_long": lambda n: n.CumSum(n.x(1, n.size(30_000, 150_000), low=0), -1),
        "CumSum_integers": lambda n: n.CumSum(n.indices(2, n.size(8, 64), 512), -1),
    },
    "sort": {
        "TopK_vocabulary": lambda n: top(n, n.logits(), 50),
        "TopK_one": lambda n: top(n, n.logits(), 1),
        "TopK_boxes": lambda n: top(n, n.x(1, n.size(8000, 25_000)), 300),
        "TopK_experts": lambda n: top(n, n.x(n.size(128, 1024), 64), 4),
        "TopK_columns": lambda n: top(n, n.x(n.size(100, 400), n.size(100, 400)), 5, axis=0, largest=0),
        "TopK_all": lambda n: top(n, x := n.x(1, n.size(5000, 50_000)), n.shape(x)[1]),
        "Unique": lambda n: n.outputs(4, n.Unique(n.indices(2000, n.size(5000, 50_000)))),
        "NonMaxSuppression": lambda n: suppress(n, n.size(2000, 8400), 1, 0.25),
        "NonMaxSuppression_classes": lambda n: suppress(n, n.size(2000, 8400), 80, 0.99),
    },
    "resize": {
        "Resize_nearest": lambda n: resize(
            n, n.features(), 2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        ),
        "Resize_nearest_down": lambda n: resize(n, n.picture(), 0.75),
        "Resize_nearest_1d": lambda n: resize(n, n.sound(), 4),
        "Resize_linear": lambda n: resize(n, n.features(), 2, mode="linear"),
        "Resize_linear_down": lambda n: resize(n, n.picture(), 0.375, mode="linear"),
        "Resize_cubic": lambda n: resize(n, n.picture(), 1.5, mode="cubic"),
        "Resize_antialias": lambda n: resize(n, n.picture(), 0.25, mode="linear", antialias=1),
        "GridSample": lambda n: n.GridSample(x := n.features(), n.x(1, *n.shape(x)[2:], 2)),
        "GridSample_picture": lambda n: n.GridSample(x := n.picture(), n.x(1, *n.shape(x)[2:], 2), align_corners=1),
        "RoiAlign": partial(roi_align, samples=2),
        "RoiAlign_adaptive": partial(roi_align, samples=0),
    },
    "signal": {
        "DFT_complex": lambda n: n.DFT(n.x(n.size(16, 128), 1024, 2)),
        "DFT_real": lambda n: n.DFT(n.x(n.size(16, 128), 400, 1), onesided=1),
        "DFT_long": lambda n: n.DFT(n.x(1, 2 ** n.size(12, 15), 1)),
        "DFT_prime": lambda n: n.DFT(n.x(n.size(16, 64), 521, 2)),
        "STFT_512": partial(stft, size=512),
        "STFT_400": partial(stft, size=400),
    },
    "product": {
        "MatMul_weights": lambda n: n.Relu(n.dense(x := n.tokens(), n.shape(x)[-1], n.size(256, 1024))),
        "MatMul_vector": lambda n: n.dense(n.x(1, 768), 768, n.size(768, 3072)),
        "MatMul_batched": lambda n: n.MatMul(n.x(12, n.size(64, 256), 64), n.x(12, 64, n.size(64, 256))),
        "Einsum_scores": partial(einsum, "bihd,bjhd->bhij"),
        "Einsum_values": partial(einsum, "bhij,bjhd->bihd"),
        "Einsum_outer": partial(einsum, "hi,hj->hij"),
        "Einsum_dots": partial(einsum, "hid,hid->hi"),
        "Einsum_chain": partial(einsum, "ij,jk,kd->id"),
    },
    "conv": {
        "Conv_3x3": lambda n: conv(n, [n.size(14, 56)] * 2, 3),
        "Conv_1x1": lambda n: conv(n, [n.size(14, 56)] * 2, 1),
        "Conv_1x1_planes": lambda n: n.Conv(n.x(1, 512, 64, 16 * n.size(2, 4)), n.weight("", (128, 512, 1, 1))),
        "Conv_strided": lambda n: conv(n, [n.size(28, 80)] * 2, 3, 2),
        "Conv_depthwise": lambda n: conv(n, [n.size(28, 80)] * 2, 3, groups=0),
        "Conv_grouped": lambda n: conv(n, [n.size(14, 56)] * 2, 3, groups=8),
        "Conv_1d": lambda n: conv(n, [n.size(500, 4000)], 7),
        "Conv_1d_grouped": lambda n: conv(n, [n.size(200, 800)], 128, groups=4),
        "Conv_3d": lambda n: conv(n, [n.size(8, 14)] * 3, 3),
        "ConvTranspose": lambda n: conv(n, [n.size(14, 40)] * 2, 4, 2, back=True),
        "ConvTranspose_1d": lambda n: conv(n, [n.size(200, 800)], 16, 8, back=True),
    },
    "between": {f"{name}_between": partial(between, middle) for name, middle in MIDDLES.items()},
    "recurrent": {
        "LSTM": partial(recurrent, "LSTM", 4, 1),
        "LSTM_both_ways": partial(recurrent, "LSTM", 4, 8, direction="bidirectional"),
        "GRU": partial(recurrent, "GRU", 3, 1, linear_before_reset=1),
        "RNN": partial(recurrent, "RNN", 1, 4),
    },
}
