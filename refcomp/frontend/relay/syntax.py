"""Relay's text form as tokens, and the constants in its metadata."""

from __future__ import annotations

import base64
import json
import math
import re
import struct
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from refcomp import ops
from refcomp.frontend.layers import MISFITS, need
from refcomp.spec.dtypes import as_dtype
from refcomp.spec.limits import MAX_CHARACTERS, MAX_RANK
from refcomp.spec.tensor import Tensor
from refcomp.spec.text.source import ParseError
from refcomp.support.errors import InvalidProgram

T = TypeVar("T")
_SKIPPED = r"[\s\ufeff]+|//.*|```.*|/\*(?s:.*?)\*/"
_NAME = r"[%@](?:\w|[.-](?=\w)|/(?![*/])|::|:(?=\d))+|(?:-(?=inf))?[A-Za-z_][\w.]*"
_NUMBER = r"-?\d[\d.]*(?:[eE][-+]?\d+)?\w*"
_TOKEN = re.compile(rf'(?:{_SKIPPED})*+(#\[metadata\]|"[^"\n]*"|{_NUMBER}|{_NAME}|->|/\*|.|\Z)')
_ARRAY = struct.Struct("<Q16xiBBH")
"""The header of an array that TVM saved: its magic number, then its rank, and its dtype's kind, bits and lanes."""
_ARRAY_MAGIC, _KINDS = 0xDD5E40F096B4A13F, {0: "int", 1: "uint", 2: "float", 4: "bfloat"}


class Tokens:
    """A cursor in a text. `next` is the token at `start`, and is empty at the end."""

    def __init__(self, text: str) -> None:
        self.text, self.next, self.start, self.end = text, "", 0, 0
        self.take()

    def _scan(self) -> re.Match[str]:
        return next(_TOKEN.finditer(self.text, self.end))  # it matches anywhere, even at the end

    def fail(self, reason: str, at: int | None = None) -> ParseError:
        """The error to raise for a fault at an offset, or at the next token."""
        before = self.text[: self.start if at is None else at]
        return ParseError(reason, before.count("\n") + 1, len(before.rpartition("\n")[2].encode(errors="replace")))

    def take(self, pattern: str = ".*", what: str = "") -> str:
        """The next token, which must match a pattern."""
        if not re.fullmatch(pattern, taken := self.next):
            raise self.fail(f"expected {what}, but {f'found {taken[:40]!r}' if taken else 'the text ends'}")
        found = self._scan()
        self.next, self.start, self.end = found[1], found.start(1), found.end()
        if self.next == "/*":
            raise self.fail("this comment never ends")
        return taken

    def precedes(self, token: str) -> bool:
        """Whether this token comes after the next one."""
        return self._scan()[1] == token

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            self.take(re.escape(token), repr(token))

    def skip(self, token: str) -> bool:
        """Take the next token if it is this one."""
        return self.next == token and bool(self.take())

    def until(self, closer: str, item: Callable[[], T]) -> list[T]:
        """Items with commas between them, and the bracket that ends them."""
        items = []
        while not self.skip(closer):
            items.append(item())
            if self.next != closer:
                self.take(",", f"',' or {closer!r}")
        return items


def _array(encoded: str) -> Tensor:
    raw = base64.b64decode(encoded)
    magic, rank, kind, bits, lanes = _ARRAY.unpack_from(raw)
    need(magic == _ARRAY_MAGIC and 0 <= rank <= MAX_RANK and lanes == 1, "an array has a damaged header")
    *shape, size = struct.unpack_from(f"<{rank + 1}q", raw, _ARRAY.size)
    dtype, data = as_dtype("bool" if bits == 1 else f"{_KINDS[kind]}{bits}"), raw[_ARRAY.size + 8 * rank + 8 :]
    fits = size == len(data) == math.prod(shape) * dtype.bytes and min(shape, default=0) >= 0
    need(fits, f"an array of {dtype}{shape} has {len(data)} bytes")
    return ops.constant(np.frombuffer(data, dtype.numpy).reshape(shape))


def constants(tokens: Tokens) -> list[Tensor]:
    """The tensors that `meta[relay.Constant]` indexes."""
    found = re.search(r"#\[metadata\]\s*(?=\{|\Z)", tokens.text)
    if (found.start() if found else len(tokens.text)) > MAX_CHARACTERS:
        raise tokens.fail(f"the text has more than {MAX_CHARACTERS:,} characters before its metadata", MAX_CHARACTERS)
    if not found:
        return []
    try:
        table, end = json.JSONDecoder(strict=False).raw_decode(tokens.text.replace("\xa0", " "), found.end())
        need(re.fullmatch(rf"(?:{_SKIPPED})*+", tokens.text[end:]), "more text follows it")
        nodes, root = table["nodes"], table["nodes"][table["root"]]
        place = dict(zip(root.get("keys", ()), root.get("data", ()), strict=True)).get("relay.Constant")
        arrays = list(map(_array, table["b64ndarrays"]))
        return [arrays[int(nodes[at]["attrs"]["data"])] for at in ([] if place is None else nodes[place]["data"])]
    except json.JSONDecodeError as error:
        raise tokens.fail(f"the metadata is truncated or corrupt: {error.msg}", error.pos) from None
    except (InvalidProgram, RecursionError, *MISFITS) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise tokens.fail(f"the metadata is corrupt: {reason}", found.start()) from None
