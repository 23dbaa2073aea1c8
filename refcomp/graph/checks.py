"""Holds the changes that graph passes make against the gate."""

from __future__ import annotations

from functools import lru_cache

from refcomp.spec.ir import Func


@lru_cache(maxsize=256)
def replay_once(before: Func, after: Func, what: str) -> None:
    """Hold an exact change against the gate. A model repeats most of them in every layer."""
    if before != after:
        from refcomp.gate import replay  # only a checked build pays for importing it

        replay(before, after, True, what)
