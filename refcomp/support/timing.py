"""Interleaved timing, for comparisons on a machine whose speed drifts."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence


def interleaved(
    timers: Sequence[Callable[[], float]], seconds: float, least: int, most: int, limit: float = float("inf")
) -> list[tuple[float, ...]]:
    """Each timer's results, from `least` to `most` rounds in about `seconds`. Past `limit` seconds, fewer will do."""
    rounds, start = list[list[float]](), time.perf_counter()
    while len(rounds) < most and time.perf_counter() - start < (limit if len(rounds) < least else seconds):
        step = 1 if len(rounds) % 2 else -1  # so that none always follows another
        rounds.append([timer() for timer in timers[::step]][::step])
    return list(zip(*rounds, strict=True))
