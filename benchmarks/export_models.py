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
}


class Flat(torch.nn.Module):
    """A model whose inputs and outputs are plain tensors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        repository, kind = REPOSITORIES[name]
        self.name, self.model = name, kind.from_pretrained(repository)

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
    if name == "vit":
        return {"image": (torch.ones(2, 3, 224, 224), {0: "batch"})}, ["logits"]
    ids = torch.ones(2, 5, dtype=torch.int64)
    if name == "bert":
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {port: (ids.clone(), {0: "batch", 1: "tokens"}) for port in names}, ["last_hidden_state"]
    mask = torch.ones(2, 8, dtype=torch.int64)
    inputs = {"input_ids": (ids, {0: "batch", 1: "tokens"}), "attention_mask": (mask, {0: "batch", 1: "total"})}
    inputs |= {f"past_key_values.{part}": (torch.ones(2, 12, 3, 64), {0: "batch", 2: "past"}) for part in CACHES}
    return inputs, ["logits", *(f"present.{part}" for part in CACHES)]


def export(name: str, path: Path, torchscript: bool) -> None:
    inputs, outputs = ports(name)
    examples, axes = zip(*inputs.values(), strict=True)
    options = {"dynamic_axes": dict(zip(inputs, axes, strict=True))} if torchscript else {"dynamic_shapes": (axes,)}
    path.parent.mkdir(parents=True, exist_ok=True)
    model, names = Flat(name).eval(), {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(model, examples, path, opset_version=18, dynamo=not torchscript, **names, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=REPOSITORIES)
    parser.add_argument("--torchscript", action="store_true", help="use the older exporter")
    arguments = parser.parse_args()
    for chosen in arguments.names:
        export(chosen, exported(chosen), arguments.torchscript)
