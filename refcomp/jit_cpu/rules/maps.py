"""The rule for stages that reduce nothing."""

from __future__ import annotations

import math

from refcomp.jit_cpu.rules.costs import access_cost, aliases_in_l1, contiguous_tail, lanes, operations, trips
from refcomp.jit_cpu.rules.threads import THREADED_CYCLES, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Cursor, Handle, Options, Schedule, Stage, most, require, steps
from refcomp.spec.ir import For

CHUNK = 4096
"""The elements that a thread takes from one long vector loop."""
STRIP = 8
"""How many tiles of a transpose lie side by side in a strip."""


def _moving(tail: list[For]) -> For:
    """The loop that says how some fused loops move an access."""
    return next((loop for loop in reversed(tail) if most(loop) != 1), tail[-1])


def vectorize_map(sch: Schedule, block: Handle, target: CpuTarget, depth: int = 0) -> tuple[list[Handle], float]:
    """Make a vector loop of the cheapest of a block's loops past the first `depth`.

    Returns those loops as they are now, with the vector loop last, and the cycles that they take.
    """
    cursor = Cursor(sch, block)
    stage, own, width = cursor.stage, cursor.stage.loops[depth:], lanes(cursor.stage, target)

    def cycles(tail: list[For]) -> float:
        inner = _moving(tail)
        step = (sum(access_cost(stage, access, inner, target) for access in stage.accesses) + operations(stage)) / 2
        return trips(*(loop for loop in stage.loops if loop not in tail)) * (math.ceil(trips(*tail) / width) * step + 2)

    if trips(*own) <= 1:
        return [], 0
    tail = min([contiguous_tail(stage, own), *([loop] for loop in reversed(own))], key=cycles)
    inner = [steps.fuse(sch, cursor.handles(tail))]
    others = [loop for loop in own if loop not in tail]
    gathered = [load for load in stage.loads if access_cost(stage, load, _moving(tail), target) > width]
    along = next((loop for loop in others for load in gathered if stage.stride(load, loop) == 1), None)
    if along and not depth and trips(*own) * gathered[0].dtype.bytes > target.l1_bytes:
        # A large transpose goes in tiles, to use each line that a gather touches while it is still in L1.
        # A row of a tile fills a line of the result, and a strip of tiles reads few enough pages for the TLB.
        crowded = any(aliases_in_l1(stage, load, _moving(tail)) for load in gathered)
        rows, pair = cursor.split(along, min(16, most(along))), 1 if crowded else max(min(16, trips(*tail)) // width, 1)
        columns, *vectors = sch.split(inner[0], [None, pair, width])
        *strips, columns = sch.split(columns, [None, STRIP]) if trips(*tail) > STRIP * pair * width else [columns]
        others.remove(along)
        inner = [*strips, cursor[along], columns, *rows, *vectors]
    elif not depth and trips(*tail) >= 2 * CHUNK and cycles(tail) >= THREADED_CYCLES:
        inner = sch.split(inner[0], [None, CHUNK])
    loops = [*cursor.handles(others), *inner]
    if loops != sch.get_loops(block)[depth:]:
        sch.reorder(*loops)
    sch.vectorize(loops[-1])
    return loops, cycles(tail)


def elementwise(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Maps, pads, transposes and gathers."""
    require(not stage.reduce, "it is a reduction")
    loops, cycles = vectorize_map(sch, sch.get_block(stage.name), target)
    worth = cycles >= THREADED_CYCLES
    use_threads(sch, loops[:-1], THREADED_CYCLES * options.knob("threads", [worth, not worth]))
    return f"vectors along {sch.get(loops[-1]).var.name}" if loops else "one element"
