"""Whole models in f16, with seeded weights, against the faster of eager torch and `torch.compile`, in CUDA graphs.

The models are plain torch, with fused attention, channels-last images and cuDNN's own search. refcomp runs the default
exporter's ONNX file, and its time is the better of plain and captured calls. All are held against torch in f32. It
needs a GPU, torchvision and onnxscript.

Usage: python benchmarks/cuda_models.py [resnet50 bert ...] [--batches 1 32] [--tokens 128] [--kernels] [--match]
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import warnings
from itertools import product
from pathlib import Path

import torch
import torch._inductor.config
from cuda_timing import Matcher, Run, as_graph, build_all, interleaved, torch_peers
from torch import nn

import refcomp

NAMES = ["resnet50", "bert", "mobilenet_v3_large", "convnext_tiny"]
WIDTH, HEADS, LAYERS, WORDS = 768, 12, 12, 30522


class Encoder(nn.Module):
    """One layer of BERT-base."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dense = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = [layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        x = self.first(x + self.mix(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return self.second(x + self.dense(x))


class Bert(nn.Module):
    """BERT-base, to its last hidden state. transformers' own gets a mask under capture that unfuses its attention."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(512, WIDTH))
        self.layers = nn.Sequential(nn.LayerNorm(WIDTH), *(Encoder() for _ in range(LAYERS)))
        for vector in (weight for weight in self.parameters() if weight.ndim == 1):
            vector += 0.05 * torch.randn_like(vector)  # a norm starts as ones and zeros, which a compiler could drop

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.layers(self.words(ids) + self.places[: ids.shape[1]])


def vision(name: str) -> nn.Module:
    """Its batch norms get the statistics of one seeded batch, which keeps the activations within f16's range."""
    import torchvision

    model = torchvision.models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
        if isinstance(layer, torchvision.models.resnet.Bottleneck):
            nn.init.constant_(layer.bn3.weight, 0.2)
    model(torch.randn(4, 3, 224, 224))
    return model


@torch.no_grad()
def prepare(
    name: str, batch: int, tokens: int, folder: str
) -> tuple[refcomp.Kernel, torch.Tensor, dict[str, Run], torch.Tensor]:
    """refcomp's kernel, its input, torch's ways to the same result, and that result in f32."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch._inductor.config.autotune_local_cache = False  # what was timed while other cases were built is not kept
    model = (Bert() if name == "bert" else vision(name)).eval().half().cuda()
    x = (torch.randint(WORDS, (batch, tokens)) if name == "bert" else torch.randn(batch, 3, 224, 224).half()).cuda()
    if not (file := Path(folder, f"{name}_{batch}.onnx")).exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), file, verbose=False)
    want = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x)
    fed = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    peers = torch_peers(model.to(memory_format=torch.channels_last), fed)
    peers["compiled"]()
    return refcomp.build(refcomp.load(file), "cuda"), x, peers, want


def show_kernels(name: str, replay: Run) -> None:
    """Where the graph that is timed spends its time. A peer that misses its fused kernels is no baseline."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda each: -each.device_time_total)[:6]:
        print(f"{name:>24} {kernel.device_time_total:7.0f} us in {kernel.count:3} of {kernel.key[:80]}")


@torch.no_grad()
def compare(name: str, batch: int, tokens: int, folder: str, kernels: bool, matcher: Matcher) -> None:
    kernel, x, peers, want = prepare(name, batch, tokens, folder)
    runs = {"refcomp": lambda: kernel(x), **peers}
    errors = [float((run().float() - want).norm() / want.norm()) for run in runs.values()]
    if not all(error <= 2 * errors[1] for error in errors):
        raise SystemExit(f"{name} at batch {batch}: {', '.join(runs)} are off by {errors}")
    matcher.add_kernels(f"{name} at batch {batch}:", kernel)
    graphs = {each: as_graph(run) for each, run in runs.items()}
    times = interleaved(runs["refcomp"], *graphs.values(), calls=10)
    columns, ratio = " ".join(f"{time:8.3f}" for time in times), min(times[2:]) / min(times[:2])
    print(f"{name:>18} {batch:5} {columns} {ratio:6.2f} {errors[0]:8.1e} {errors[1]:8.1e}", flush=True)
    for each in peers if kernels else ():
        show_kernels(each, graphs[each])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help="bert, or a name of torchvision's")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--kernels", action="store_true", help="list the kernels that take most of torch's time")
    parser.add_argument("--match", action="store_true", help="also match every kernel with the interpreter")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Matcher(args.match) as matcher:
        build_all(prepare, cases := list(product(args.names, args.batches, [args.tokens], [folder])))
        print(f"{torch.cuda.get_device_name()}, in milliseconds")
        print("             model batch    plain captured    eager compiled / best    error  torch's")
        for case in cases:
            compare(*case, args.kernels, matcher)


if __name__ == "__main__":
    main()
