"""The rules for stages that reduce nothing, or too little to matter."""

from __future__ import annotations

import math
from typing import Any

from refcomp.jit_cpu.rules.costs import count, lanes, operations, price
from refcomp.jit_cpu.rules.moves import THREADED_CYCLES, contiguous_tail, current, fused, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import Stage, most
from refcomp.schedule.library.rules import require
from refcomp.spec.backend import Options
from refcomp.spec.ir import For

LONG_ROW = 256
"""A vector loop of this many iterations spends little on its start and its tail."""
CHUNK = 4096
"""The elements that a thread takes from one long vector loop."""


def vectorize_map(sch: Schedule, block: Any, target: CpuTarget, depth: int = 0) -> tuple[list[Any], float]:
    """Make a vector loop of the cheapest of a block's loops past the first `depth`.

    Returns those loops as they are now, with the vector loop last, and the cycles that they take.
    """
    stage, handles = current(sch, block)
    own, width = stage.loops[depth:], lanes(stage, target)

    def cycles(tail: list[For]) -> float:
        inner = next((loop for loop in reversed(tail) if most(loop) != 1), tail[-1])
        step = (sum(price(stage, access, inner, target) for access in stage.accesses) + operations(stage)) / 2
        return count(*(loop for loop in stage.loops if loop not in tail)) * (math.ceil(count(*tail) / width) * step + 2)

    if count(*own) <= 1:
        return [], 0
    tail = min([contiguous_tail(stage, own, LONG_ROW), *([loop] for loop in reversed(own))], key=cycles)
    outer, vector = (
        [handles[loop.var] for loop in own if loop not in tail],
        fused(sch, [handles[loop.var] for loop in tail]),
    )
    turned = [load for load in stage.loads if len(tail) == 1 and price(stage, load, tail[0], target) > width]
    along = next((loop for loop in own for load in turned if stage.stride(load, loop) == 1), None)
    if along and not depth and count(*own) * turned[0].dtype.bytes > target.l1_bytes:  # use each line while it is in L1
        at = outer.index(handles[along.var])
        outer[at], rows = sch.split(handles[along.var], [None, min(16, most(along))])
        columns, vector = sch.split(vector, [None, width])
        outer += [columns, rows]
    elif not depth and count(*tail) >= 2 * CHUNK and cycles(tail) >= THREADED_CYCLES:
        chunks, vector = sch.split(vector, [None, CHUNK])
        outer.append(chunks)
    if [*outer, vector] != sch.get_loops(block)[depth:]:
        sch.reorder(*outer, vector)
    sch.vectorize(vector)
    return [*outer, vector], cycles(tail)


def elementwise(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Maps, pads, transposes and gathers."""
    require(not stage.reduce, "it is a reduction")
    loops, cycles = vectorize_map(sch, sch.get_block(stage.name), target)
    worth = cycles >= THREADED_CYCLES
    use_threads(sch, loops[:-1], THREADED_CYCLES * options.knob("threads", [worth, not worth]))
    return f"vectors along {sch.get(loops[-1]).var.name}" if loops else "one element"
