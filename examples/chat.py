"""Chat with a language model in ONNX, from a folder or the Hugging Face hub. See docs/guides/language_models.md."""

from __future__ import annotations

import argparse
import json
import math
import mmap
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import numpy as np

try:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream
except ImportError as missing:
    sys.exit(f"chat.py needs {missing.name}: pip install tokenizers jinja2 huggingface_hub")

FILES = ("model.onnx", "onnx/model_q4.onnx", "onnx/model_q4f16.onnx", "onnx/model.onnx", "decoder_model_merged.onnx")
"""Where a model may be, best first, unless a genai_config.json says."""
CONTEXT = 4096
COMPILED = hasattr(Tokenizer, "compile")
"""Whether this is tokenizers 1, which pip installs, or an earlier one, which transformers asks for."""
PIECE = 256
"""A prompt goes in pieces of so many tokens, which bounds the memory of its logits and changes none of their bits."""
DTYPES = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(int64)": "i8", "tensor(int32)": "i4"}


class ChatError(Exception):
    """A fault in the model's files or in the request."""


def choose(names: Sequence[str], wanted: str | None, place: str) -> str:
    """The model among some files. The builder's variants lie in folders of their own, and the CPU's goes first."""
    models = sorted((name for name in names if name.endswith(".onnx")), key=lambda name: ("cpu" not in name, name))
    built = [name for name in models if Path(name).with_name("genai_config.json").as_posix() in names]
    if not models:
        builder = f"python -m onnxruntime_genai.models.builder -m {place} -o FOLDER -p int4 -e cpu"
        raise ChatError(f"{place} has no .onnx file. The package onnxruntime-genai can make one:\n  {builder}")
    if found := [name for name in ([wanted] if wanted else [*built, *FILES]) if name in models]:
        return found[0]
    raise ChatError(f"choose one of the models in {place} with --file: {', '.join(models)}")


def locate(source: str, file: str | None = None) -> Path:
    """The model's file: itself, one in a folder, or one that is downloaded with its weights and its tokenizer."""
    if (path := Path(source)).is_file():
        return path
    if path.is_dir():
        return path / choose([x.relative_to(path).as_posix() for x in path.rglob("*")], file, source)
    try:
        import huggingface_hub as hub

        name = choose(hub.list_repo_files(source), file, source)
        return Path(hub.snapshot_download(source, allow_patterns=[f"{name}*", "*.json", "*.jinja"]), name)
    except ChatError:
        raise
    except Exception as error:  # the hub's client has no one class for its own errors and the network's
        with suppress(Exception):  # a model that was downloaded before needs no network
            return locate(hub.snapshot_download(source, allow_patterns="*.json", local_files_only=True), file)
        raise ChatError(f"{source} is no file or folder, and the hub did not give it: {error}") from None


@dataclass
class Files:
    """A model, and what lies beside it or in the folder above."""

    model: Path

    def text(self, name: str) -> str | None:
        found = [folder / name for folder in self.model.absolute().parents[:2] if (folder / name).is_file()]
        return found[0].read_text("utf-8") if found else None

    def setting(self, *keys: str) -> object:
        """The value of the first of these keys that one of the configurations has."""
        tables = []
        for name in ("genai_config.json", "generation_config.json", "config.json", "tokenizer_config.json"):
            try:
                table = json.loads(self.text(name) or "{}")
            except ValueError as error:
                raise ChatError(f"{name} is not valid JSON: {error}") from None
            inner = table.get("model", {})
            tables += [table, table.get("text_config", {}), inner, inner.get("decoder", {})]
        return next((table[key] for key in keys for table in tables if table.get(key) is not None), None)

    def tokenizer(self) -> Tokenizer:
        if (text := self.text("tokenizer.json")) is None:
            raise ChatError(f"there is no tokenizer.json beside {self.model}")
        try:
            loaded = Tokenizer.from_str(text)
            return loaded.compile() if COMPILED else loaded
        except Exception as error:  # which is the class that it raises
            raise ChatError(f"tokenizer.json cannot be read: {error}") from None

    def shares_cache(self) -> bool:
        """Whether a past and its present may be one buffer, as GroupQueryAttention's may."""
        with self.model.open("rb") as file:
            return b"GroupQueryAttention" in file.read(4 << 20)  # a file has its nodes before its weights

    def special(self, name: str) -> str:
        """A special token's text, which older configurations wrap in a table."""
        token = self.setting(name) or ""
        return token["content"] if isinstance(token, dict) else str(token)

    def prompt(self, messages: list[dict[str, str]]) -> str | None:
        """The conversation as the model's chat template spells it, if it has one."""
        template = self.text("chat_template.jinja") or self.setting("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        if not isinstance(template, str):
            return None
        # transformers has a tag of its own around the replies, for training. Its body is always rendered.
        template = re.sub(r"(?<={%)([-+\s]*)(end)?generation\b", lambda m: f"{m[1]}{m[2] or ''}with", template)

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        names = {name: self.special(name) for name in ("bos_token", "eos_token")}
        names |= {"raise_exception": refuse, "strftime_now": time.strftime, "add_generation_prompt": True}
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return jinja.from_string(template).render(messages=messages, **names)
        except TemplateError as error:
            raise ChatError(f"the chat template failed: {error}") from None


class Decoder:
    """A session with its cache. `library` is `refcomp.onnx`, or `onnxruntime`, whose names are the same."""

    def __init__(self, library: ModuleType, session, files: Files, context: int) -> None:
        self.session, self.context, self.shared, self.tokens = session, context, files.shares_cache(), list[int]()
        self.binding, self.caches = session.io_binding(), dict[str, np.ndarray]()
        ports, outputs = session.get_inputs(), [port.name for port in session.get_outputs()]
        pasts = [port for port in ports if port.name.startswith("past_key_values")]
        self.presents = {port.name: port.name.replace("past_key_values", "present") for port in pasts}
        self.inputs = {port.name: port for port in ports if port.name not in self.presents}
        if unknown := self.inputs.keys() - self._feeds([0]).keys():
            raise ChatError(f"the model has inputs that this program cannot fill: {', '.join(sorted(unknown))}")
        if not pasts or not {"logits", *self.presents.values()} <= set(outputs):
            raise ChatError("the model is no decoder with inputs past_key_values.* and outputs logits and present.*")
        device = "cuda" if "CUDAExecutionProvider" in session.get_providers() else "cpu"
        window = files.setting("sliding_window")  # a cache that evicts needs room for it, however short the context
        places = max(context, window.get("window_size", 0) if isinstance(window, dict) else 0)
        for port in pasts:
            size = port.shape[3] if isinstance(port.shape[3], int) else files.setting("head_size", "head_dim")
            if not isinstance(size, int) or not isinstance(port.shape[1], int) or port.type not in DTYPES:
                raise ChatError(f"{port.name} is {port.type} {port.shape}, and no configuration gives its head_size")
            shape, dtype = (1, port.shape[1], places * self.shared, size), np.dtype(DTYPES[port.type])
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize + 1)  # which take no memory until they are written
            self.caches[port.name] = cache = np.ndarray(shape, dtype, pages)
            if self.shared:
                value = library.OrtValue.ortvalue_from_numpy(cache, device)
                self.binding.bind_ortvalue_input(port.name, value)
                self.binding.bind_ortvalue_output(self.presents[port.name], value)

    def _feeds(self, new: Sequence[int]) -> dict[str, np.ndarray]:
        start, total = len(self.tokens), len(self.tokens) + len(new)
        known = {"input_ids": [new], "attention_mask": np.ones((1, total), "i8"), "num_logits_to_keep": len(new)}
        known |= {"position_ids": np.arange(start, total)[None], "use_cache_branch": [start > 0]}
        return {name: np.asarray(known[name], DTYPES.get(x.type)) for name, x in self.inputs.items() if name in known}

    def _require_room(self, total: int) -> None:
        if total > self.context:
            raise ChatError(f"the conversation needs more than its context of {self.context} tokens; see --context")

    def __call__(self, new: Sequence[int]) -> np.ndarray:
        """Add tokens to the context, and give their logits."""
        self._require_room(len(self.tokens) + len(new))
        if self.shared:
            for name, array in self._feeds(new).items():
                self.binding.bind_cpu_input(name, array)
            self.binding.bind_output("logits")
            self.session.run_with_iobinding(self.binding)
            logits = self.binding.get_outputs()[-1].numpy()
        else:
            pasts = {name: cache[:, :, : len(self.tokens)] for name, cache in self.caches.items()}
            logits, *presents = self.session.run(["logits", *self.presents.values()], self._feeds(new) | pasts)
            self.caches = dict(zip(self.caches, presents, strict=True))
        self.tokens += new
        return logits[0]

    def continue_with(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after these tokens. What they share with the context so far stays in the cache."""
        self._require_room(len(tokens))
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        kept = next((at for at, (old, new) in enumerate(pairs) if old != new), min(len(self.tokens), len(tokens) - 1))
        del self.tokens[kept:]
        for start in range(kept, len(tokens), PIECE):
            logits = self(tokens[start : start + PIECE])[-1].copy()
        return logits


def generate(decoder: Decoder, logits: np.ndarray, stops: set[int], options: argparse.Namespace) -> Iterator[int]:
    random = np.random.default_rng(options.seed)
    for left in reversed(range(min(options.max_tokens, decoder.context - len(decoder.tokens) + 1))):
        if options.temperature:  # the Gumbel-max trick draws from the softmax
            logits = logits.astype("f4") / options.temperature + random.gumbel(size=len(logits))
        if (token := int(logits.argmax())) in stops:
            return
        yield token
        if left:
            logits = decoder([token])[-1]


def questions(given: Sequence[str]) -> Iterator[str]:
    yield from given
    with suppress(EOFError):
        while not given:
            if (line := input("> ")).strip():
                yield line


def speller(tokenizer: Tokenizer) -> Callable[[int], str | None]:
    """Gives the text that each token of a reply completes."""
    if COMPILED:
        return DecodeStream(tokenizer, skip_special_tokens=True).step
    return partial(DecodeStream(skip_special_tokens=True).step, tokenizer)


def encoded(files: Files, tokenizer: Tokenizer, messages: list[dict[str, str]], room: int) -> list[int]:
    """The conversation's tokens. Its oldest turns are dropped from `messages` while there are more than `room`."""
    first = int(messages[0]["role"] == "system")
    while True:
        spelled = files.prompt(messages)  # with the special tokens that the tokenizer would add to plain text
        text = "".join(message["content"] for message in messages) if spelled is None else spelled
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)  # bytes of the terminal's that were not UTF-8
        if not (tokens := tokenizer.encode(text, add_special_tokens=spelled is None).ids):
            raise ChatError("the prompt has no tokens")
        if len(tokens) <= room or len(messages) < first + 3:
            return tokens
        del messages[first : first + 2]
        print("[the context is full, so the oldest turn is forgotten]", file=sys.stderr)


def chat(library: ModuleType, options: argparse.Namespace) -> None:
    files = Files(locate(options.model, options.file))
    tokenizer, limit = files.tokenizer(), files.setting("context_length", "max_position_embeddings", "n_positions")
    session = library.InferenceSession(files.model, target=options.target, threads=options.threads)
    decoder = Decoder(library, session, files, options.context or min(CONTEXT, limit or CONTEXT))
    ends, room = files.setting("eos_token_id"), decoder.context - min(options.max_tokens, decoder.context // 4)
    stops = {*(ends if isinstance(ends, list) else [ends]), tokenizer.token_to_id(files.special("eos_token"))}
    messages = [{"role": "system", "content": options.system}] if options.system else []
    decoder.continue_with([0, 0])  # the first call builds, which should not count as the prompt's time
    for question in questions(options.prompt):
        messages.append({"role": "user", "content": question})
        tokens = encoded(files, tokenizer, messages, room)
        began, spell, reply = time.perf_counter(), speller(tokenizer), list[int]()
        logits = decoder.continue_with(tokens)
        first = time.perf_counter()
        with suppress(*[] if options.prompt else [KeyboardInterrupt]):  # at the terminal, Ctrl-C ends only the reply
            for token in generate(decoder, logits, stops, options):
                print(spell(token) or "", end="", flush=True)
                reply.append(token)
        rate = (len(decoder.tokens) - len(tokens)) / (time.perf_counter() - first)
        print(flush=True)
        summary = f"{len(tokens)} tokens of prompt in {first - began:.2f} s, then {len(reply)} at {rate:.0f} a second"
        print(f"[{summary}]", file=sys.stderr)
        messages.append({"role": "assistant", "content": tokenizer.decode(reply)})


def main(arguments: Sequence[str] | None = None) -> None:
    import refcomp.onnx

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, an .onnx file, or a name on the hub")
    parser.add_argument("prompt", nargs="*", help="what to say, one turn each; without any it asks")
    parser.add_argument("--file", help="which model of the folder, such as onnx/model_q4f16.onnx")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-tokens", type=int, default=512, help="the longest reply")
    parser.add_argument("--context", type=int, help=f"the most tokens in all; by default up to {CONTEXT}")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int, help="of the sampling")
    parser.add_argument("--target", default="cpu", help="or cuda")
    parser.add_argument("--threads", type=int)
    options = parser.parse_intermixed_args(arguments)
    if min(options.max_tokens, options.temperature, options.seed or 0) < 0 or (options.context or 2) < 2:
        parser.error("--max-tokens, --temperature and --seed cannot be negative, and --context must be 2 or more")
    try:
        chat(refcomp.onnx, options)
    except (ChatError, refcomp.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
