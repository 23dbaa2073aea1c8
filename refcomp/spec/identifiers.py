"""Turns any text into a name that a program can use, and that is not taken."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Container, Iterable


def identifier(text: str) -> str:
    """The nearest name to `text` that the text form can use for a func, buffer or variable."""
    name = unicodedata.normalize("NFKC", text)
    if not name.isidentifier():
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if name.isidentifier() else f"v{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in ("T", "I", "R", "range", "__debug__") else name


def fresh(name: str, taken: Container[str]) -> str:
    """`name`, or the first of `name_1`, `name_2`, ... that is not taken."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def claim(name: str, taken: set[str]) -> str:
    """A fresh name, which is then taken."""
    taken.add(name := fresh(name, taken))
    return name


class Names:
    """Hands out distinct identifiers."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.uses = dict.fromkeys(taken, 0)

    def __call__(self, text: str) -> str:
        name = stem = identifier(text)
        while name in self.uses:
            self.uses[stem] += 1
            name = f"{stem}_{self.uses[stem]}"
        self.uses[name] = 0
        return name
