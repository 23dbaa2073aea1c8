"""The rule for reductions along contiguous rows, and the stages around them: softmax, layer norm, matrix by vector."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from refcomp.jit_cpu.rules.costs import count, lanes, operations, row_cycles, tilings
from refcomp.jit_cpu.rules.maps import LONG_ROW, vectorize_map
from refcomp.jit_cpu.rules.moves import contiguous_tail, contract, current, fused, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.patterns import Stage, row_group
from refcomp.schedule.rules import require
from refcomp.spec.backend import Options
from refcomp.spec.errors import ScheduleError


def suits_rows(stage: Stage, target: CpuTarget, options: Options) -> bool:
    """Whether a reduction may be split among lanes, and is then quicker than in a register tile."""
    if stage.rounds and options.strict:
        return False
    tiles = tilings(stage, target, options)
    row = contiguous_tail(stage, stage.reduce, LONG_ROW)
    return count(*row) >= max(lanes(stage, target), 2) and (
        not tiles or row_cycles(stage, row, target) < tiles[0].cycles
    )


def _sum_in_lanes(sch: Schedule, block: Any, target: CpuTarget, options: Options) -> None:
    """Keep a partial result in each lane of a few registers, and combine those at the end."""
    stage, handles = current(sch, block)
    contract(sch, block, stage, target, options)
    row, width = contiguous_tail(stage, stage.reduce, LONG_ROW), lanes(stage, target)
    registers = 4 if count(*row) >= 64 * width else 2 if count(*row) >= 16 * width else 1
    loop = fused(sch, [handles[each.var] for each in row])
    for partials in dict.fromkeys([registers * width, width]):
        partial = sch.rfactor(sch.split(loop, [None, partials])[1], factor_axis=-1)
        loops = sch.get_loops(partial)
        sch.vectorize(loops[-1])
        found, handles = current(sch, partial)
        with suppress(ScheduleError):  # a row that may be empty keeps its init where it is
            sch.decompose_reduction(partial, handles[found.reduce[0].var])
        loop = sch.get_loops(block)[-1]


def rows(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """One row at a time through all its stages, while it is in L1."""
    group, depth = row_group(sch.func, stage)
    reductions = [each for each in group if each.reduce]
    require(reductions, "it is no part of a reduction along rows")
    require(all(suits_rows(each, target, options) for each in reductions), "a register tile suits it better")
    blocks = [sch.get_block(each.name) for each in group]
    outer = sch.get_loops(blocks[-1])[:depth]
    for block in reversed(blocks[:-1]):
        sch.compute_at(block, outer[-1])
    for each, block in zip(group, blocks, strict=True):
        if each.reduce:
            _sum_in_lanes(sch, block, target, options)
        else:
            vectorize_map(sch, block, target, depth)
    work = sum(count(*each.loops) * (operations(each) + 1) / 2 / lanes(each, target) for each in group)
    use_threads(sch, outer, work)
    return f"{', '.join(each.name for each in group)}, a row at a time"
