"""Chooses the loop that threads share."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.jit_cpu.rules.costs import trips
from refcomp.schedule.library import Handle, Schedule, is_fixed, steps

THREADED_CYCLES = 20_000
"""Less work than this is done sooner by one thread."""
TASKS = 24
"""A parallel loop with this many iterations is shared out evenly enough."""


def use_threads(sch: Schedule, loops: Sequence[Handle], cycles: float) -> None:
    """Share out among threads the outermost of some nested, independent loops, or as few of them as are enough."""
    chosen: list[Handle] = []
    for loop in loops if cycles >= THREADED_CYCLES else ():
        # A loop whose extent varies cannot be fused into those around it. It takes their place if they are very short.
        tasks, fusable = trips(*map(sch.get, chosen)), is_fixed(sch.get(loop))
        if tasks >= (TASKS if fusable else 4):
            break
        chosen = [*chosen, loop] if fusable and tasks > 1 else [loop]
    if trips(*map(sch.get, chosen)) > 1:
        sch.parallel(steps.fuse(sch, chosen))
