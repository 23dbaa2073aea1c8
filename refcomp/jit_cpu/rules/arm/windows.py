"""The rule for a Cortex-M's other reductions: depthwise and floating-point convolutions, pools and plain sums."""

from __future__ import annotations

from itertools import product

from refcomp.jit_cpu.rules.arm.dots import UNROLLED_EPILOGUE
from refcomp.jit_cpu.rules.costs import count, moving, operations
from refcomp.jit_cpu.rules.moves import contract, current
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library import patterns
from refcomp.schedule.library.patterns import Stage
from refcomp.schedule.library.rules import require
from refcomp.spec.backend import Options
from refcomp.spec.expr import Const
from refcomp.spec.ir import For

MOST_SUMS = 6
UNROLLED_TERMS = 10
LONGEST_TERM = 8


def _loads(stage: Stage, unrolled: dict[For, int]) -> int:
    """How many different elements some loops read in so many iterations each."""
    total = 0
    for load in stage.loads:
        places = {0}
        for loop in moving(load, unrolled):
            stride = stage.stride(load, loop) or 1 << 40
            places = {place + stride * at for place in places for at in range(unrolled[loop])}
        total += len(places)
    return total


def scalar_window(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Neighbouring outputs share their loads, and only the part of a padded input that they read is made."""
    require(not target.has_vectors and stage.reduce and stage.spatial, "it is no reduction on a scalar core")
    require(all(isinstance(loop.extent, Const) and count(loop) for loop in stage.loops), "its sizes are not fixed")
    require(operations(stage) <= LONGEST_TERM, "its terms are too long to write out")
    block, after = sch.get_block(stage.name), patterns.epilogue(sch.func, stage)
    pads = [pad for load in stage.loads if (pad := patterns.producer(sch.func, load.buffer)) and not pad.reduce]
    contract(sch, block, stage, target, options)
    unrolled = options.knob("unroll", [UNROLLED_TERMS, 1, 4, 32])
    inner = {loop: count(loop) for at, loop in enumerate(stage.reduce) if count(*stage.reduce[at:]) <= unrolled}

    def cost(tile: tuple[For, int]) -> float:
        down, height = tile
        pieces = [min(height, count(down) - start) for start in range(0, count(down), height)]
        return sum(_loads(stage, {**inner, down: n}) + 4 for n in pieces) / count(down) * 1.1 ** len(set(pieces))

    tiles = sorted(product(reversed(stage.spatial), range(1, MOST_SUMS + 1)), key=cost)
    named = {f"{min(height, count(down))} of {down.var.name}": (down, height) for down, height in tiles}
    down, height = named[options.knob("tile", named)]
    _, handles = current(sch, block)
    short = not after or operations(after) <= UNROLLED_EPILOGUE
    finish = sch.get_block(after.name) if after else sch.cache_write(block, 0, "local")
    handles[down.var], row = sch.split(handles[down.var], [None, min(height, count(down))])
    outer, terms = ([handles[loop.var] for loop in loops] for loops in (stage.spatial, stage.reduce))
    sch.reorder(*outer, *terms, row)
    sch.reverse_compute_at(finish, outer[-1])
    for pad in pads:
        sch.compute_at(pad.name, handles[down.var], preserve_unit_loops=True)
        sch.vectorize(sch.get_loops(pad.name)[-1])
    finishing = sch.get_loops(finish)[len(outer) :] if short else []
    for loop in [*(handles[loop.var] for loop in inner), row, *finishing]:
        sch.unroll(loop)
    sch.decompose_reduction(block, terms[0])
    return f"tiles of {height} of {down.var.name}"
