"""The ONNX models that the benchmarks run, with real weights from Hugging Face or seeded ones that need no download.

python benchmarks/models.py resnet18 --seeded -o resnet18.onnx
"""

from __future__ import annotations

import argparse
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
CACHES = [f"{layer}.{part}" for layer in range(12) for part in ("key", "value")]


class Net:
    """Collects nodes and weights. `net.Relu(x)` adds a node; an array among its inputs becomes a constant."""

    def __init__(self, opset: int, weights: Mapping[str, np.ndarray] | None = None) -> None:
        self.opset, self.weights, self.random = opset, weights, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, out: str = "", **attributes: Any) -> str:
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            self.nodes.append(helper.make_node(operator, names, [out or f"t{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def constant(self, value: Any, name: str = "") -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, name: str, shape: Sequence[int], spread: float = 0.1, centre: float = 0.0) -> str:
        if self.weights is not None:
            return self.constant(self.weights[name], name)
        return self.constant((self.random.random(shape, np.float32) * 2 - 1) * np.float32(spread) + centre, name)

    def model(self, inputs: Sequence[tuple[Any, ...]], outputs: Sequence[tuple[Any, ...]]) -> bytes:
        ends = [[helper.make_tensor_value_info(*end) for end in side] for side in (inputs, outputs)]
        graph = helper.make_graph(self.nodes, "model", *ends, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8
        ).SerializeToString()

    def conv_norm(
        self, x: str, conv: str, norm: str, ins: int, outs: int, size: int, stride: int, groups: int = 1
    ) -> str:
        shape = (outs, ins // groups, size, size)
        weight = self.weight(f"{conv}.weight", shape, math.sqrt(3 / math.prod(shape[1:])))
        x = self.Conv(x, weight, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        parts = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        return self.BatchNormalization(x, *(self.weight(f"{norm}.{p}", [outs], centre=c) for p, c in parts.items()))

    def classify(self, x: str, name: str, channels: int) -> bytes:
        weight, bias = self.weight(f"{name}.weight", (1000, channels)), self.weight(f"{name}.bias", [1000])
        self.Gemm(self.Flatten(self.GlobalAveragePool(x)), weight, bias, transB=1, out="logits")
        return self.model([("image", FLOAT, ["batch", 3, 224, 224])], [("logits", FLOAT, ["batch", 1000])])

    def dense(self, x: str, ins: int, outs: int) -> str:
        return self.Add(self.weight("", [outs]), self.MatMul(x, self.weight("", (ins, outs), math.sqrt(3 / ins))))

    def layer_norm(self, x: str, width: int, out: str = "") -> str:
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        deviation = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), axes=[-1]), 1e-12))
        scaled = self.Mul(self.Div(centred, deviation), self.weight("", [width], centre=1.0))
        return self.Add(scaled, self.weight("", [width]), out=out)

    def extent(self, x: str, axis: int) -> str:
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), axes=[0])

    def regroup(self, x: str, *tail: int) -> str:
        return self.Reshape(x, self.Concat(self.extent(x, 0), self.extent(x, 1), list(tail), axis=0))

    def attention(self, x: str, width: int, heads: int, mask: str = "", cache: str = "") -> str:
        q, k, v = (
            self.Transpose(self.regroup(self.dense(x, width, width), heads, width // heads), perm=[0, 2, 1, 3])
            for _ in range(3)
        )
        if cache:
            k = self.Concat(f"past_key_values.{cache}.key", k, axis=2, out=f"present.{cache}.key")
            v = self.Concat(f"past_key_values.{cache}.value", v, axis=2, out=f"present.{cache}.value")
        scores = self.Div(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), math.sqrt(width // heads))
        mixed = self.MatMul(self.Softmax(self.Add(scores, mask) if mask else scores, axis=3), v)
        return self.dense(self.regroup(self.Transpose(mixed, perm=[0, 2, 1, 3]), width), width, width)

    def feed_forward(self, x: str, width: int) -> str:
        x = self.dense(x, width, 4 * width)
        return self.dense(
            self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, math.sqrt(2))), 1.0)), 0.5), 4 * width, width
        )

    def padding_mask(self) -> str:
        keep = self.Cast(self.Unsqueeze("attention_mask", axes=[1, 2]), to=FLOAT)
        return self.Mul(self.Sub(1.0, keep), float(np.finfo(np.float32).min))


def download(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file)
    return cached if isinstance(cached, str) else hf_hub_download(repository, file)


def exported(name: str) -> Path:
    """Where export_models.py puts a model."""
    return Path(os.environ.get("REFCOMP_MODELS", "~/.cache/refcomp/models")).expanduser() / f"{name}.onnx"


def timm_weights(name: str) -> Mapping[str, np.ndarray]:
    from safetensors.numpy import load_file

    return load_file(download(f"timm/{name}", "model.safetensors"))


def resnet(depth: int, seeded: bool) -> bytes:
    net = Net(17, None if seeded else timm_weights(f"resnet{depth}.a1_in1k"))
    x, channels = net.Relu(net.conv_norm("image", "conv1", "bn1", 3, 64, 7, 2)), 64
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer, blocks in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        for block in range(blocks):
            name, width, stride = f"layer{layer + 1}.{block}", 64 << layer, 2 if layer and not block else 1
            convs = [(width, 3, stride), (width, 3, 1)]
            if depth > 18:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y, ins = x, channels
            for step, (outs, size, skip) in enumerate(convs, 1):
                y = net.conv_norm(
                    y if step == 1 else net.Relu(y), f"{name}.conv{step}", f"{name}.bn{step}", ins, outs, size, skip
                )
                ins = outs
            if stride > 1 or ins != channels:
                x = net.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", channels, ins, 1, stride)
            x, channels = net.Relu(net.Add(y, x)), ins
    return net.classify(x, "fc", channels)


def mobilenet() -> bytes:
    """MobileNetV2's architecture."""
    net = Net(17)

    def layer(x: str, ins: int, outs: int, size: int, stride: int = 1, groups: int = 1, clip: bool = True) -> str:
        x = net.conv_norm(x, f"conv{len(net.nodes)}", f"bn{len(net.nodes)}", ins, outs, size, stride, groups)
        return net.Clip(x, 0.0, 6.0) if clip else x

    x, channels = layer("image", 3, 32, 3, 2), 32
    for outs, blocks, stride in ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for block in range(blocks):
            wide = channels if outs == 16 else 6 * channels
            y = layer(x, channels, wide, 1) if wide > channels else x
            y = layer(layer(y, wide, wide, 3, 1 if block else stride, wide), wide, outs, 1, clip=False)
            x, channels = net.Add(x, y) if block else y, outs
    return net.classify(layer(x, channels, 1280, 1), "classifier", 1280)


def bert(layers: int, width: int, heads: int = 12) -> bytes:
    """A BERT encoder, in the nodes that PyTorch exports at opset 11."""
    net, tokens = Net(11), ["batch_size", "sequence_length"]
    positions = net.Slice(np.arange(512)[None], [0], net.extent("input_ids", 1), [1])
    tables = (("input_ids", 30522), ("token_type_ids", 2), (positions, 512))
    word, kind, place = (net.Gather(net.weight("", (rows, width)), ids) for ids, rows in tables)
    x, mask = net.layer_norm(net.Add(net.Add(word, kind), place), width), net.padding_mask()
    for layer in range(layers):
        x = net.layer_norm(net.Add(net.attention(x, width, heads, mask), x), width)
        x = net.layer_norm(net.Add(net.feed_forward(x, width), x), width, "last_hidden_state" * (layer == layers - 1))
    inputs = [(name, INT64, tokens) for name in ("input_ids", "attention_mask", "token_type_ids")]
    return net.model(inputs, [("last_hidden_state", FLOAT, [*tokens, width])])


def vit(layers: int = 12, width: int = 384, heads: int = 6) -> bytes:
    """ViT-S/16's architecture."""
    net = Net(11)
    x = net.Conv("image", net.weight("", (width, 3, 16, 16), 0.05), net.weight("", [width]), strides=[16, 16])
    token = net.Expand(net.weight("", (1, 1, width)), net.Concat(net.extent(x, 0), [1, 1], axis=0))
    x = net.Concat(token, net.Transpose(net.Reshape(x, [0, width, -1]), perm=[0, 2, 1]), axis=1)
    x = net.Add(x, net.weight("", (1, 197, width)))
    for _ in range(layers):
        x = net.Add(x, net.attention(net.layer_norm(x, width), width, heads))
        x = net.Add(x, net.feed_forward(net.layer_norm(x, width), width))
    net.Identity(net.dense(net.Gather(net.layer_norm(x, width), 0, axis=1), width, 1000), out="logits")
    return net.model([("image", FLOAT, ["batch", 3, 224, 224])], [("logits", FLOAT, ["batch", 1000])])


def gpt2(layers: int = 12, width: int = 768, heads: int = 12, words: int = 50257) -> bytes:
    """A GPT-2 decoder step with its key-value cache."""
    net = Net(11)
    table, past = net.weight("", (words, width)), net.extent("past_key_values.0.key", 2)
    total = net.Add(past, net.extent("input_ids", 1))
    positions = net.Range(net.Squeeze(past), net.Squeeze(total), 1)
    x = net.Add(net.Gather(table, "input_ids"), net.Gather(net.weight("", (1024, width)), positions))
    future = net.Less(net.Unsqueeze(positions, axes=[1]), net.Range(0, net.Squeeze(total), 1))
    mask = net.Where(future, float(np.finfo(np.float32).min), net.padding_mask())
    for layer in range(layers):
        x = net.Add(x, net.attention(net.layer_norm(x, width), width, heads, mask, str(layer)))
        x = net.Add(x, net.feed_forward(net.layer_norm(x, width), width))
    net.MatMul(net.layer_norm(x, width), net.Transpose(table), out="logits")
    caches = CACHES[: 2 * layers]
    inputs = [("input_ids", INT64, ["batch", "tokens"]), ("attention_mask", INT64, ["batch", "total"])]
    inputs += [(f"past_key_values.{name}", FLOAT, ["batch", heads, "past", width // heads]) for name in caches]
    outputs = [(f"present.{name}", FLOAT, ["batch", heads, "total", width // heads]) for name in caches]
    return net.model(inputs, [("logits", FLOAT, ["batch", "tokens", words]), *outputs])


def quantized(source: bytes) -> bytes:
    """An image model in QDQ form, by onnxruntime's tools: uint8 activations, which suit it best, and int8 weights."""
    import onnxruntime
    from onnxruntime import quantization

    samples = iter([feeds("resnet18")])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        options = onnxruntime.SessionOptions()  # to fold the batch norms, or it could not use its integer kernels
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        assert all(node.op_type != "BatchNormalization" for node in onnx.load(path).graph.node)
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        quantization.quantize_static(
            path, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
        return path.read_bytes()


SEEDED = {
    "resnet18": lambda: resnet(18, True),
    "resnet18_int8": lambda: quantized(resnet(18, True)),
    "resnet50": lambda: resnet(50, True),
    "mobilenet": mobilenet,
    "minilm": lambda: bert(6, 384),
    "bert": lambda: bert(12, 768),
    "vit": vit,
    "gpt2": gpt2,
}
REAL = {
    "resnet18": lambda: resnet(18, False),
    "resnet18_int8": lambda: quantized(resnet(18, False)),
    "resnet50": lambda: resnet(50, False),
    "minilm": lambda: download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
}


def model(name: str, seeded: bool = False) -> bytes | str:
    """A model's bytes or path, with real weights unless it is `seeded`. MobileNet's are always seeded."""
    if seeded or name == "mobilenet":
        return SEEDED[name]()
    if name not in REAL and not exported(name).exists():
        raise SystemExit(f"{name} with real weights needs `python benchmarks/export_models.py {name}`; or use --seeded")
    return REAL[name]() if name in REAL else str(exported(name))


def feeds(name: str, tokens: int = 128, batch: int = 1) -> dict[str, np.ndarray]:
    """Seeded inputs. GPT-2 gets one new token after `tokens - 1` cached ones."""
    random = np.random.default_rng(1)
    ids = random.integers(1000, 30000, (batch, tokens))
    if name in ("minilm", "bert"):
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    if name == "gpt2":
        caches = [f"past_key_values.{part}" for part in CACHES]
        past = {cache: random.standard_normal((batch, 12, tokens - 1, 64), np.float32) for cache in caches}
        return {"input_ids": ids[:, :1].copy(), "attention_mask": np.ones_like(ids), **past}
    return {"image": random.standard_normal((batch, 3, 224, 224), np.float32)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SEEDED)
    parser.add_argument("--seeded", action="store_true")
    parser.add_argument("-o", "--output", required=True)
    options = parser.parse_args()
    source = model(options.name, options.seeded)
    onnx.save(onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source), options.output)
