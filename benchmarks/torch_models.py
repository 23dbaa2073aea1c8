"""Models as their libraries define them through `torch.compile`: refcomp against eager torch and Inductor.

Each model gets a new process with empty caches. refcomp may leave nothing to torch, and each result must be eager's.
Calls are interleaved, and their medians compared. A first call is that of the frozen model. refcomp's comes before
Inductor's, and so pays for the part of torch's warm-up that they share. It needs transformers.

python benchmarks/torch_models.py [minilm gpt2 ...] [--threads 1] [--batch 1] [--tokens 128] [--no-inductor] [--onnx]
python benchmarks/torch_models.py --device cuda --dtype float16 --seeded
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean, median

import torch
import torch._inductor.config
import transformers

import refcomp
from refcomp.support.timing import interleaved

Run = Callable[[], torch.Tensor]
IMAGE, TEXT = (3, 224, 224), None
BASIC = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
SMALL_BERT = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS = {
    "minilm": ("BertModel", TEXT, "sentence-transformers/all-MiniLM-L6-v2", SMALL_BERT),
    "gpt2": ("GPT2LMHeadModel", TEXT, "openai-community/gpt2", {}),
    "vit": ("ViTForImageClassification", IMAGE, "google/vit-base-patch16-224", {"num_labels": 1000}),
    "resnet18": ("ResNetForImageClassification", IMAGE, "microsoft/resnet-18", {**BASIC, "num_labels": 1000}),
    "t5": ("T5EncoderModel", TEXT, "google-t5/t5-small", {}),
    "mobilenet": ("MobileNetV2ForImageClassification", IMAGE, None, {"num_labels": 1000}),
    "whisper": ("WhisperModel", (80, 3000), "openai/whisper-tiny", {}),
}
"""The class, a sample's shape, where any real weights are, and what differs from the class's default configuration."""


class First(torch.nn.Module):
    """A model that returns only its first output."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def load(name: str, args: argparse.Namespace) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind, shape, repository, changes = MODELS[name]
    kind = getattr(transformers, kind)
    model = kind.from_pretrained(repository) if repository and not args.seeded else kind(kind.config_class(**changes))
    model.config.use_cache = False
    x = torch.randn(args.batch, *shape) if shape else torch.randint(30000, (args.batch, args.tokens))
    if norms := [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
        for layer in norms:  # the statistics of one batch keep a seeded model's activations in range
            layer.momentum = None
        model.train()(x)
    model = model.encoder if name == "whisper" else model
    dtype = getattr(torch, args.dtype)
    return First(model).eval().to(args.device, dtype), x.to(args.device, dtype if x.is_floating_point() else None)


def through_onnx(model: torch.nn.Module, x: torch.Tensor, args: argparse.Namespace, folder: str) -> Run:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), f"{folder}/model.onnx", verbose=False)
    kernel = refcomp.build(refcomp.load(f"{folder}/model.onnx"), args.device, args.threads)
    return lambda: torch.as_tensor(kernel(x))


def seconds(run: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        y = run()
    y[(0,) * y.ndim].item()  # which waits for a GPU
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def measure(name: str, args: argparse.Namespace, folder: str) -> tuple[dict[str, float], dict[str, float]]:
    """The seconds of a call of each, and of its first."""
    os.environ.update(REFCOMP_CACHE_DIR=f"{folder}/refcomp", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.allow_tf32 = False
    model, x = load(name, args)
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    runs: dict[str, Run] = {"eager": partial(model, x)}
    for label, freeze in (("frozen", True), ("in place", False)):
        runs[label] = partial(compiled(model, backend="refcomp", options={"fallback": False, "freeze": freeze}), x)
    if not args.no_inductor:
        runs["Inductor frozen"] = partial(compiled(copy.deepcopy(model), options={"freezing": True}), x)
        runs["Inductor"] = partial(compiled(model), x)
    firsts = {}
    for label, run in runs.items():
        with torch._inductor.config.patch(freezing=label == "Inductor frozen"):  # dynamo reads it as it traces
            firsts[label] = seconds(run)
    if args.onnx:
        runs["ONNX"] = through_onnx(model, x, args, folder)
    want = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x)
    errors = {label: float((run() - want).norm() / want.norm()) for label, run in runs.items()}
    if wrong := {label: error for label, error in errors.items() if not error <= max(1e-4, 2 * errors["eager"])}:
        raise SystemExit(f"{name}: eager is off by {errors['eager']:.1e}, and these by more: {wrong}")
    timers = [partial(seconds, run, 20 if args.device == "cuda" else 1) for run in runs.values()]
    return dict(zip(runs, map(median, interleaved(timers, args.seconds, 5, 100)), strict=True)), firsts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    for option, default in (("--threads", 1), ("--batch", 1), ("--tokens", 128), ("--seconds", 4)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--seeded", action="store_true", help="download no weights")
    parser.add_argument("--no-inductor", action="store_true", help="compare with eager alone, which is much quicker")
    parser.add_argument("--onnx", action="store_true", help="also time refcomp on the exported file; needs onnxscript")
    args, ratios = parser.parse_args(), []
    for name in args.names:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, pool:
            times, firsts = pool.submit(measure, name, args, folder).result()
        best = min(times["eager"], times.get("Inductor frozen", times["eager"]))
        ratios.append((best / times["frozen"], times.get("Inductor", times["eager"]) / times["in place"]))
        print(f"{name}: frozen {ratios[-1][0]:.2f} of the best peer, in place {ratios[-1][1]:.2f} of its own")
        print("    ms a call:", ", ".join(f"{label} {1000 * time:.2f}" for label, time in times.items()))
        print(
            "    s to start:", ", ".join(f"{x} {time:.1f}" for x, time in firsts.items() if "frozen" in x), flush=True
        )
    frozen, in_place = map(geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean: frozen {frozen:.2f}, in place {in_place:.2f}")


if __name__ == "__main__":
    main()
