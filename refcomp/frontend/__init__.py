"""Readers: programs from text and from files."""

from __future__ import annotations

import codecs
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from refcomp.spec.errors import InvalidProgram
from refcomp.spec.limits import MAX_CHARACTERS
from refcomp.spec.text import as_program, parse_module

_READERS = {".onnx": "refcomp.frontend.onnx", ".onnxtxt": "refcomp.frontend.onnx"}


def _decode(data: bytes) -> str:
    """Text as editors and shells save it. Bytes that are not UTF-8 can do harm only outside comments."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def parse(text: str | bytes) -> Any:
    """The func or graph in some TVMScript, or a `Module` if it has several. The text is never executed."""
    if not isinstance(text, str | bytes):
        raise InvalidProgram(f"parse takes text, not {type(text).__name__}; load takes a path")
    return as_program(parse_module(text if isinstance(text, str) else _decode(text)))


def load(path: str | os.PathLike[str]) -> Any:
    """The program in a file: an ONNX model if its name ends in .onnx or .onnxtxt, and otherwise TVMScript."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidProgram(f"load takes a path, not {type(path).__name__}")
    file = Path(path)
    if reader := _READERS.get(file.suffix.lower()):
        return import_module(reader).read(file)
    return as_program(parse_module(read_text(file), str(file)))


def read_text(file: Path) -> str:
    """The text of a file, however it was saved. Reading stops once it is known to be past the limit."""
    try:
        with file.open("rb") as stream:
            return _decode(stream.read(4 * MAX_CHARACTERS + 8))
    except (OSError, ValueError) as error:
        raise InvalidProgram(f"cannot read {str(file)[:200]!r}: {getattr(error, 'strerror', error)}") from None
