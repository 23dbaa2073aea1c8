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
from statistics import geometric_mean

import torch
import torch._inductor.config
from cuda_networks import network
from cuda_timing import Matcher, Run, as_graph, build_all, interleaved, torch_peers

import refcomp

NAMES = ["resnet50", "bert", "vit_b_16", "convnext_tiny", "mobilenet_v3_large", "llama_prefill", "llama_decode"]
Tensors = tuple[torch.Tensor, ...]


def flat(results: torch.Tensor | Tensors) -> Tensors:
    return results if isinstance(results, tuple) else (results,)


@torch.no_grad()
def export(name: str, batch: int, tokens: int, folder: str) -> refcomp.Kernel:
    """refcomp's kernel for the default exporter's file."""
    if not (file := Path(folder, f"{name}_{batch}_{tokens}.onnx")).exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(*network(name, batch, tokens), file, verbose=False)
    return refcomp.build(refcomp.load(file), "cuda")


@torch.no_grad()
def baseline(name: str, batch: int, tokens: int) -> tuple[Tensors, dict[str, Run], Tensors]:
    """The inputs, torch's ways to the results, and those results in f32."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch._inductor.config.autotune_local_cache = False  # what was timed while other cases were built is not kept
    model, inputs = network(name, batch, tokens)
    want = copy.deepcopy(model).float()(*(x.float() if x.is_floating_point() else x for x in inputs))
    fed = [inputs[0].contiguous(memory_format=torch.channels_last)] if inputs[0].ndim == 4 else inputs
    peers = torch_peers(model.to(memory_format=torch.channels_last), *fed)
    peers["compiled"]()
    return inputs, peers, flat(want)


def prepare(ours: bool, name: str, batch: int, tokens: int, folder: str) -> object:
    return export(name, batch, tokens, folder) if ours else baseline(name, batch, tokens)


def show_kernels(name: str, replay: Run) -> None:
    """Where the graph that is timed spends its time. A peer that misses its fused kernels is no baseline."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda each: -each.device_time_total)[:6]:
        print(f"{name:>24} {kernel.device_time_total:7.0f} us in {kernel.count:3} of {kernel.key[:80]}")


@torch.no_grad()
def compare(name: str, batch: int, tokens: int, folder: str, kernels: bool, matcher: Matcher) -> float:
    kernel, (inputs, peers, want) = export(name, batch, tokens, folder), baseline(name, batch, tokens)
    runs = {"refcomp": lambda: kernel(*inputs), **peers}
    errors = [
        float(torch.stack([(y.float() - z).norm() / z.norm() for y, z in zip(flat(run()), want, strict=True)]).max())
        for run in runs.values()
    ]
    if not all(error <= 2 * errors[1] for error in errors):
        raise SystemExit(f"{name} at batch {batch}: {', '.join(runs)} are off by {errors}")
    matcher.add_kernels(f"{name} at batch {batch}:", kernel)
    graphs = {each: as_graph(run) for each, run in runs.items()}
    times = interleaved(runs["refcomp"], *graphs.values(), calls=10)
    columns, ratio = " ".join(f"{time:8.3f}" for time in times), min(times[2:]) / min(times[:2])
    print(f"{name:>18} {batch:5} {columns} {ratio:6.2f} {errors[0]:8.1e} {errors[1]:8.1e}", flush=True)
    for each in peers if kernels else ():
        show_kernels(each, graphs[each])
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help="bert, llama_prefill, llama_decode or torchvision's")
    parser.add_argument("--batches", nargs="+", type=int, default=[32], help="Llama always gets 1")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--kernels", action="store_true", help="list the kernels that take most of torch's time")
    parser.add_argument("--match", action="store_true", help="also match every kernel with the interpreter")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Matcher(args.match) as matcher:
        pairs = dict.fromkeys((x, 1 if x.startswith("llama") else n) for x, n in product(args.names, args.batches))
        cases = [(*pair, args.tokens, folder) for pair in pairs]
        build_all(prepare, [(ours, *case) for ours in (False, True) for case in cases])
        print(f"{torch.cuda.get_device_name()}, in milliseconds")
        print("             model batch    plain captured    eager compiled / best    error  torch's")
        print(f"geometric mean {geometric_mean([compare(*case, args.kernels, matcher) for case in cases]):.2f}")


if __name__ == "__main__":
    main()
