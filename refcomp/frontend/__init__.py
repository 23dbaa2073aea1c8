"""Readers: programs from text and from files. Each format's reader is imported when a program first needs it."""

from __future__ import annotations

import os
import re
from pathlib import Path

import refcomp.ops  # noqa: F401  # the operators that a graph's text calls
from refcomp.frontend.files import KERNEL_MARK, decode, read_bytes, refuse_kernel
from refcomp.spec import graph_text
from refcomp.spec.graph import Graph, Program
from refcomp.spec.ir import Func
from refcomp.spec.limits import MAX_CHARACTERS, bounded
from refcomp.spec.text import Module, as_program, parse_module
from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import compiling, lazy_import

Outputs = list[str | int] | tuple[str | int, ...] | str | int | None
"""Tensors of a Relay or TFLite model, by name or number, to give in place of its own results."""

MAX_TFLITE_BYTES = 2**31
MAX_MODEL_BYTES = 2**28
"""Relay text holds its weights. This is also the limit of a pipe, whose size only reading can tell."""
# A line that starts with `#[version =`, `def @` or `fn (%`, after any blanks and terminal colours.
_RELAY = re.compile(r"(?:^|\r)(?:[ \t\xa0\ufeff]|\x1b\[[\d;]*m)*+(#\[version\s*=|def\s+@|fn\s*\(%)", re.MULTILINE)
_NO_OUTPUTS = "only a TFLite or Relay model has tensors that can be chosen as outputs"


@compiling()
@bounded()
def parse(text: str | bytes, outputs: Outputs = None) -> Func | Graph | Module[Func | Graph]:
    """The func or graph in TVMScript, Relay text or a TFLite file's bytes; a `Module` if there are several.

    The text is never executed. `outputs` names tensors of a Relay or TFLite model to give in place of its own results.
    """
    if not isinstance(text, str | bytes):
        raise InvalidProgram(f"parse takes text, not {type(text).__name__}; load takes a path")
    return _read(text, "", outputs)


@compiling()
@bounded()
def load(path: str | os.PathLike[str], outputs: Outputs = None) -> Func | Program | Module[Func | Graph]:
    """The program in a file: an ONNX model if its name ends in .onnx or .onnxtxt, and otherwise as for `parse`."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidProgram(f"load takes a path, not {type(path).__name__}")
    if os.path.isfile(file := Path(path)):  # a pipe can be read only once
        refuse_kernel(read_bytes(file, len(KERNEL_MARK)), str(file))
    if file.suffix.lower() in (".onnx", ".onnxtxt"):
        if outputs is not None:
            raise InvalidProgram(_NO_OUTPUTS)
        with lazy_import():
            from refcomp.frontend import onnx
        return onnx.read(file)
    size = os.path.getsize(file) if os.path.isfile(file) else 0
    most = MAX_TFLITE_BYTES if size and _is_tflite(read_bytes(file, 8), str(file)) else MAX_MODEL_BYTES
    if size > most or len(data := read_bytes(file, (size or most) + 1)) > most:
        raise InvalidProgram(f"{file} has more than {most:,} bytes")
    return _read(data, str(file), outputs)


def _is_tflite(start: bytes, origin: str) -> bool:
    return origin.lower().endswith(".tflite") or start[4:8] == b"TFL3"  # a FlatBuffer's file identifier


def _read(source: str | bytes, origin: str, outputs: Outputs) -> Func | Graph | Module[Func | Graph]:
    """The program in some text or bytes. Their format shows in them, or in the name of the file `origin`."""
    listed = outputs if outputs is None or isinstance(outputs, list | tuple) else [outputs]
    if isinstance(source, bytes):
        refuse_kernel(source, origin or "this")
    if isinstance(source, bytes) and _is_tflite(source, origin):
        with lazy_import():
            from refcomp.frontend import tflite
        return tflite.read(source, origin or "the model", listed)
    text = source if isinstance(source, str) else decode(source)
    if origin.lower().endswith(".relay") or _RELAY.search(text, 0, MAX_CHARACTERS):
        with lazy_import():
            from refcomp.frontend import relay
        return relay.read(text, origin, listed)
    if outputs is not None:
        raise InvalidProgram(_NO_OUTPUTS)
    return as_program(parse_module(text, origin, graph_text.read))
