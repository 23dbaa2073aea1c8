"""The files and inputs of `published.py`. Each file is downloaded, exported, or made by onnxruntime's tools."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime
from onnx_models import AGREEMENT, QUANTIZED_AGREEMENT

Feeds = dict[str, np.ndarray]
HALF_AGREEMENT = 4e-3
"""Four roundings of a float16 output."""
SPEECH_AGREEMENT = 5e-4
"""A vocoder magnifies rounding: with and without its optimiser, onnxruntime differs from itself by nearly 1e-4."""
MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Published:
    """`file` gives its path, and makes it if it is not there. `agreement` bounds the difference from onnxruntime."""

    file: Callable[[], str]
    feeds: Callable[[], Feeds]
    agreement: float = AGREEMENT


def made(name: str, write: Callable[[str], object]) -> str:
    """A file in the folder of exported models. One that is cut short never gets its name."""
    if not (path := models.exported(name)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(str(partial_file := path.with_suffix(".partial.onnx")))
        partial_file.replace(path)
    return str(path)


def exported(name: str, *options: str) -> str:
    if not (path := models.exported(name)).exists():
        script = Path(__file__).with_name("export_models.py")
        subprocess.run([sys.executable, script, name, *options], check=True, stdout=sys.stderr)
    return str(path)


def built(name: str) -> str:
    """One of `models.py`."""
    return made(name, lambda path: Path(path).write_bytes(models.model(name)))


def minilm() -> str:
    return models.download(MINILM, "onnx/model.onnx")


def in_float16(path: str) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(minilm()), keep_io_types=True), path)


def in_four_bits(path: str) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(path)


def optimised(path: str) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(minilm(), "bert", num_heads=12, hidden_size=384).save_model_to_file(path)


def saved_by_a_session(path: str) -> None:
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = path
    onnxruntime.InferenceSession(minilm(), options, ["CPUExecutionProvider"])


def noise(name: str, *shape: int) -> Callable[[], Feeds]:
    return lambda: {name: np.random.default_rng(1).standard_normal(shape, np.float32)}


def text(*names: str) -> Callable[[], Feeds]:
    """128 tokens."""
    return lambda: {name: models.feeds("bert")[name] for name in ("input_ids", "attention_mask", *names)}


def phonemes() -> Feeds:
    """About a sentence. The two scales of noise are 0, since no two runtimes draw the same numbers."""
    ids = np.zeros((1, 101), np.int64)
    ids[0, 1::2] = np.random.default_rng(1).integers(14, 60, 50)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


SENTENCE, IMAGE, STEPS = text("token_type_ids"), noise("image", 1, 3, 224, 224), noise("steps", 1, 100, 128)
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MODELS = {
    "minilm": Published(minilm, SENTENCE),
    "minilm_int8": Published(
        partial(models.download, MINILM, "onnx/model_quantized.onnx"), SENTENCE, QUANTIZED_AGREEMENT
    ),
    "minilm_float16": Published(partial(made, "minilm_float16", in_float16), SENTENCE, HALF_AGREEMENT),
    "minilm_4bit": Published(partial(made, "minilm_4bit", in_four_bits), SENTENCE),
    "minilm_optimised": Published(partial(made, "minilm_optimised", optimised), SENTENCE),
    "minilm_saved": Published(partial(made, "minilm_saved", saved_by_a_session), SENTENCE),
    "lstm": Published(partial(exported, "lstm"), STEPS),
    "gru": Published(partial(exported, "gru"), STEPS),
    "wav2vec2": Published(partial(exported, "wav2vec2", "--torchscript"), noise("audio", 1, 48000)),
    "piper": Published(partial(models.download, *PIPER), phonemes, SPEECH_AGREEMENT),
    "whisper_encoder": Published(partial(exported, "whisper_encoder", "--torchscript"), noise("mel", 1, 80, 3000)),
    "resnet18": Published(partial(built, "resnet18"), IMAGE),
    "resnet50": Published(partial(built, "resnet50"), IMAGE),
    "mobilenet": Published(partial(built, "mobilenet"), IMAGE),
    "dinov2": Published(partial(exported, "dinov2", "--torchscript"), IMAGE),
    "distilbert": Published(partial(exported, "distilbert", "--torchscript"), text()),
    "t5_encoder": Published(partial(exported, "t5_encoder", "--torchscript"), text()),
    "gpt2": Published(partial(exported, "gpt2"), partial(models.feeds, "gpt2")),
}
