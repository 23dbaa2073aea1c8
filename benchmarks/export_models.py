"""Exports Hugging Face models with PyTorch's ONNX exporter, to where `models.py` looks for real weights.

It needs `pip install torch transformers onnx onnxscript`, and not refcomp, so it may run in another environment.

python benchmarks/export_models.py bert vit gpt2
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from models import CACHES, exported

REPOSITORIES = {
    "bert": ("google-bert/bert-base-uncased", transformers.AutoModel),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "gpt2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "distilbert": ("distilbert/distilbert-base-uncased", transformers.AutoModel),
    "dinov2": ("facebook/dinov2-small", transformers.AutoModel),
    "t5_encoder": ("google-t5/t5-small", transformers.T5EncoderModel),
    "wav2vec2": ("facebook/wav2vec2-base-960h", transformers.AutoModelForCTC),
    "whisper_encoder": ("openai/whisper-tiny", transformers.AutoModel),
}
LAYERS = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
"""These have seeded weights, two layers and both directions."""


def pretrained(name: str) -> torch.nn.Module:
    if name in LAYERS:
        torch.manual_seed(0)
        return LAYERS[name](128, 256, num_layers=2, bidirectional=True, batch_first=True)
    repository, kind = REPOSITORIES[name]
    model = kind.from_pretrained(repository)
    return model.encoder if name == "whisper_encoder" else model


class Flat(torch.nn.Module):
    """A model whose inputs and outputs are plain tensors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.model = name, pretrained(name)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        if self.name != "gpt2":
            return (self.model(*inputs)[0],)
        ids, mask, *past = inputs
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def ports(name: str) -> tuple[dict[str, tuple[Any, dict[int, str]]], list[str]]:
    """An example and the symbolic axes of each input, and the outputs' names."""
    if name in ("vit", "dinov2"):
        return {"image": (torch.ones(2, 3, 224, 224), {0: "batch"})}, ["logits" if name == "vit" else "features"]
    if name in LAYERS:
        return {"steps": (torch.ones(1, 5, 128), {0: "batch", 1: "time"})}, ["hidden"]
    if name == "wav2vec2":
        return {"audio": (torch.ones(2, 4000), {0: "batch", 1: "samples"})}, ["logits"]
    if name == "whisper_encoder":
        return {"mel": (torch.ones(2, 80, 3000), {0: "batch"})}, ["last_hidden_state"]
    ids = torch.ones(2, 5, dtype=torch.int64)
    if name != "gpt2":
        names = ("input_ids", "attention_mask", "token_type_ids")[: 3 if name == "bert" else 2]
        return {port: (ids.clone(), {0: "batch", 1: "tokens"}) for port in names}, ["last_hidden_state"]
    mask = torch.ones(2, 8, dtype=torch.int64)
    inputs = {"input_ids": (ids, {0: "batch", 1: "tokens"}), "attention_mask": (mask, {0: "batch", 1: "total"})}
    inputs |= {f"past_key_values.{part}": (torch.ones(2, 12, 3, 64), {0: "batch", 2: "past"}) for part in CACHES}
    return inputs, ["logits", *(f"present.{part}" for part in CACHES)]


def export(name: str, path: Path, torchscript: bool) -> None:
    inputs, outputs = ports(name)
    torchscript |= name in LAYERS  # the newer exporter fixes their length
    examples, axes = zip(*inputs.values(), strict=True)
    options = {"dynamic_axes": dict(zip(inputs, axes, strict=True))} if torchscript else {"dynamic_shapes": (axes,)}
    path.parent.mkdir(parents=True, exist_ok=True)
    model, names = Flat(name).eval(), {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(model, examples, path, opset_version=18, dynamo=not torchscript, **names, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*REPOSITORIES, *LAYERS])
    parser.add_argument("--torchscript", action="store_true", help="use the older exporter")
    arguments = parser.parse_args()
    for chosen in arguments.names:
        export(chosen, exported(chosen), arguments.torchscript)
