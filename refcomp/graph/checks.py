"""Holds the changes that graph passes make against the gate."""

from __future__ import annotations

from functools import lru_cache

from refcomp.spec.ir import Func
from refcomp.support.locks import lazy_import


def replay_change(before: Func, after: Func, what: str) -> None:
    """Hold an exact change against the gate."""
    if before != after and not replay_once(before, after, what):
        replay_once.cache_clear()  # so that the next build, too, is warned that it is undecided


@lru_cache(maxsize=256)
def replay_once(before: Func, after: Func, what: str) -> bool:
    """Whether the replay was decided. A model repeats most changes in every layer."""
    with lazy_import():  # only a checked build pays for importing it
        from refcomp.gate import replay
    return bool(replay(before, after, True, what))
