"""Readers: programs from text and from files."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import refcomp.ops  # noqa: F401  # the operators that a graph's text calls
from refcomp.spec.limits import MAX_CHARACTERS, bounded
from refcomp.spec.text import as_program, parse_module
from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import compiling, lazy_import

MAX_TFLITE_BYTES = 2**31
MAX_MODEL_BYTES = 2**28
"""Relay text holds its weights. This is also the limit of a pipe, whose size only reading can tell."""
_RELAY = re.compile(r"(?:^|\r)(?:[ \t\xa0\ufeff]|\x1b\[[\d;]*m)*+(#\[version\s*=|def\s+@|fn\s*\(%)", re.MULTILINE)
_NO_OUTPUTS = "only a TFLite or Relay model has tensors that can be chosen as outputs"


def _decode(data: bytes) -> str:
    """Text as editors and shells save it. Bytes that are not UTF-8 can do harm only outside comments."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _from_text(text: str, origin: str, outputs: Sequence[str | int] | None) -> Any:
    if origin.lower().endswith(".relay") or _RELAY.search(text, 0, MAX_CHARACTERS):
        with lazy_import():
            from refcomp.frontend import relay
        return relay.read(text, origin, outputs)
    if outputs is not None:
        raise InvalidProgram(_NO_OUTPUTS)
    return as_program(parse_module(text, origin))


def _listed(outputs: Any) -> Any:
    return outputs if outputs is None or isinstance(outputs, list | tuple) else [outputs]


@compiling()
@bounded()
def parse(text: str | bytes, outputs: Sequence[str | int] | None = None) -> Any:
    """The program in TVMScript, Relay text or a TFLite file's bytes; a `Module` if there are several.

    The text is never executed. `outputs` names tensors of a Relay or TFLite model to give in place of its own results.
    """
    if not isinstance(text, str | bytes):
        raise InvalidProgram(f"parse takes text, not {type(text).__name__}; load takes a path")
    if isinstance(text, bytes) and text[4:8] == b"TFL3":
        with lazy_import():
            from refcomp.frontend import tflite
        return tflite.read(text, "the model", _listed(outputs))
    return _from_text(text if isinstance(text, str) else _decode(text), "", _listed(outputs))


@compiling()
@bounded()
def load(path: str | os.PathLike[str], outputs: Sequence[str | int] | None = None) -> Any:
    """The program in a file: an ONNX model if its name ends in .onnx or .onnxtxt, and otherwise as for `parse`."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidProgram(f"load takes a path, not {type(path).__name__}")
    file = Path(path)
    if file.suffix.lower() in (".onnx", ".onnxtxt"):
        if outputs is not None:
            raise InvalidProgram(_NO_OUTPUTS)
        with lazy_import():
            from refcomp.frontend import onnx
        return onnx.read(file)
    size = os.path.getsize(file) if os.path.isfile(file) else 0
    most = MAX_TFLITE_BYTES if size and _is_tflite(file, _read(file, 8)) else MAX_MODEL_BYTES
    if size > most or len(data := _read(file, (size or most) + 1)) > most:
        raise InvalidProgram(f"{file} has more than {most:,} bytes")
    if _is_tflite(file, data):
        with lazy_import():
            from refcomp.frontend import tflite
        return tflite.read(data, str(file), _listed(outputs))
    return _from_text(_decode(data), str(file), _listed(outputs))


def _is_tflite(file: Path, start: bytes) -> bool:
    return file.suffix.lower() == ".tflite" or start[4:8] == b"TFL3"


def _read(file: Path, most: int) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(most)
    except (OSError, ValueError) as error:
        raise InvalidProgram(f"cannot read {str(file)[:200]!r}: {getattr(error, 'strerror', error)}") from None


def read_text(file: Path) -> str:
    """The text of a file, however it was saved. Reading stops once it is known to be past the limit."""
    return _decode(_read(file, 4 * MAX_CHARACTERS + 8))
