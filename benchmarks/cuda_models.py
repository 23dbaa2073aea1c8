"""ResNet-50 and BERT in f16, with seeded weights, against torch in eager mode and with CUDA graphs.

The models are torchvision's and transformers', and refcomp runs torch's ONNX export of them. torch gets channels-last
images and cuDNN's own search. Both are held against torch in f32. It needs a GPU, torchvision and transformers.

Usage: python benchmarks/cuda_models.py [resnet50 bert] [--batches 1 32] [--tokens 128] [--match]
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import warnings
from itertools import product
from pathlib import Path

import torch
from cuda_timing import Matcher, as_graph, interleaved

import refcomp


class Bert(torch.nn.Module):
    """BERT-base, whose output is its last hidden state."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        for vector in (weight for weight in self.parameters() if weight.ndim == 1):
            vector += 0.05 * torch.randn_like(vector)  # biases start as zeros, which a compiler could drop

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids)[0]


def resnet50() -> torch.nn.Module:
    """Its batch norms get the statistics of one seeded batch, which keeps the activations within f16's range."""
    import torchvision

    model = torchvision.models.resnet50()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
        if isinstance(layer, torchvision.models.resnet.Bottleneck):
            torch.nn.init.constant_(layer.bn3.weight, 0.2)
    model(torch.randn(4, 3, 224, 224))
    return model


@torch.no_grad()
def prepare(name: str, batch: int, tokens: int, file: Path) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model in f16, which is also exported to `file`, and its input."""
    torch.manual_seed(0)
    model = (Bert() if name == "bert" else resnet50()).eval().half()
    x = torch.randint(30000, (batch, tokens)) if name == "bert" else torch.randn(batch, 3, 224, 224).half()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = model.to(device), x.to(device)
    with warnings.catch_warnings(action="ignore"):
        exported = copy.deepcopy(model)
        if name == "bert":  # the exporter turns the fused attention's half-precision mask, and all after it, into f32
            exported.model.set_attn_implementation("eager")
        torch.onnx.export(exported, (x,), file, opset_version=20, dynamo=False, input_names=["x"])
    return model, x


@torch.no_grad()
def compare(name: str, batch: int, tokens: int, matcher: Matcher) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, x = prepare(name, batch, tokens, file := Path(folder, "model.onnx"))
        program = refcomp.load(file)
    kernel = refcomp.build(program, "cuda")
    want = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x)
    fed = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    model = model.to(memory_format=torch.channels_last)
    errors = [float((y.float() - want).norm() / want.norm()) for y in (torch.from_dlpack(kernel(x)), model(fed))]
    if not errors[0] <= 2 * errors[1]:
        raise SystemExit(f"{name} at batch {batch} is off by {errors[0]:.1e}, and torch in f16 by {errors[1]:.1e}")
    matcher.add_kernels(f"{name} at batch {batch}:", kernel)
    ours, eager, graphed = interleaved(lambda: kernel(x), lambda: model(fed), as_graph(lambda: model(fed)), calls=10)
    ratios = f"{ours / eager:12.2f} {ours / graphed:12.2f}"
    print(f"{name:>9} {batch:5} {ours:8.3f} {eager:8.3f} {graphed:8.3f} {ratios} {errors[0]:8.1e} {errors[1]:8.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet50", "bert"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--match", action="store_true", help="also match every kernel with the interpreter")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(torch.cuda.get_device_name())
    print("    model batch       ms    eager    graph time / eager time / graph    error  torch's")
    with Matcher(args.match) as matcher:
        for name, batch in product(args.names, args.batches):
            compare(name, batch, args.tokens, matcher)


if __name__ == "__main__":
    main()
