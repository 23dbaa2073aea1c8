"""Reads a user's file, up to a limit, and turns its bytes into text."""

from __future__ import annotations

from pathlib import Path

from refcomp.spec.limits import MAX_CHARACTERS
from refcomp.support.errors import InvalidProgram

KERNEL_MARK = b"refcomp kernel "
"""How the file of a saved kernel starts."""


def refuse_kernel(start: bytes | memoryview, what: str) -> None:
    """Reading a program runs no code from its file, so no reader takes a saved kernel."""
    if start[: len(KERNEL_MARK)] == KERNEL_MARK:
        raise InvalidProgram(
            f"{what} is a saved kernel, which holds machine code; if you trust it, open it with refcomp.load_compiled"
        )


def read_bytes(file: Path, most: int) -> bytes:
    """The first bytes of a file, which may be a pipe that never ends."""
    try:
        with file.open("rb") as stream:
            return stream.read(most)
    except (OSError, ValueError) as error:
        raise InvalidProgram(f"cannot read {str(file)[:200]!r}: {getattr(error, 'strerror', error)}") from None


def decode(data: bytes) -> str:
    """Text as editors and shells save it: as its byte order mark says, or else UTF-8, or else Windows' code page."""
    # Slow to import. It tries encodings in order, where a statistical guesser misreads a short text with one accent.
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def read_text(file: Path) -> str:
    """The text of a file, however it was saved. Reading stops once it is known to be past the limit."""
    return decode(read_bytes(file, 4 * MAX_CHARACTERS + 8))
