"""The rule for reductions along contiguous rows, and the stages around them: softmax, layer norm, matrix by vector."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY
from refcomp.jit_cpu.lowering import interleaving
from refcomp.jit_cpu.rules.costs import PAGE, count, lanes, operations, row_cycles, tilings
from refcomp.jit_cpu.rules.maps import LONG_ROW, vectorize_map
from refcomp.jit_cpu.rules.moves import contiguous_tail, contract, current, fused, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.ops.summation import LANES
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import Stage, most, row_group
from refcomp.schedule.library.rules import require
from refcomp.spec.addresses import footprint
from refcomp.spec.backend import Options
from refcomp.spec.expr import Const, variables
from refcomp.spec.ir import For
from refcomp.support.errors import ScheduleError

FEW_ROWS = 8
"""Fewer rows than this do not keep the threads busy."""


def _own_lanes(stage: Stage) -> list[For]:
    """The loops within a reduction's last reduce loop, if its partial results lie side by side along the row."""
    inner = stage.loops[stage.loops.index(stage.reduce[-1]) + 1 :] if stage.reduce else ()
    runs = inner and all(stage.stride(access, inner[-1]) in (0, 1) for access in stage.accesses)
    return contiguous_tail(stage, inner, LONG_ROW) if runs and stage.rounds and count(*inner) > 1 else []


def _joins_lanes(stage: Stage, group: list[Stage]) -> bool:
    """Whether a reduction only adds up the few partial results that an earlier stage of a row has left."""
    partials = {each.store.buffer for each in group if _own_lanes(each)}
    return stage.rounds and count(*stage.reduce) <= LANES and {load.buffer for load in stage.loads} <= partials


def suits_rows(stage: Stage, target: CpuTarget, options: Options) -> bool:
    """Whether a reduction has lanes; or may be split among lanes, and is then quicker than in a register tile."""
    if _own_lanes(stage):
        return True
    if stage.rounds and options.strict:
        return False
    tiles = tilings(stage, target, options)
    row = contiguous_tail(stage, stage.reduce, LONG_ROW)
    return count(*row) >= max(lanes(stage, target), 2) and (
        not tiles or row_cycles(stage, row, target) < tiles[0].cycles
    )


def _keep_lanes(sch: Schedule, block: Any, written: Stage, rows: int) -> tuple[Any, int]:
    """Make vectors of a sum's own lanes, for some `rows` side by side. Returns what `_sum_in_lanes` does."""
    stage, handles = current(sch, block)
    moved = {old.value: new.value for old, new in zip(written.block.axes, stage.block.axes, strict=True)}
    own = _own_lanes(written)
    lane = [handles[var] for loop in own for var in variables(moved[loop.var]) if var in handles]
    terms = [handles[loop.var] for loop in stage.reduce]
    others = [loop for loop in stage.spatial if handles[loop.var] not in lane and most(loop) > 1]
    together = [handles[others[-1].var]] if rows > 1 and others and most(others[-1]) == rows else []
    sch.reorder(*terms, *together, *lane)
    for row in together:
        sch.unroll(row)
    sch.vectorize(fused(sch, lane))
    with suppress(ScheduleError):  # a row that may be empty keeps its init where it is
        sch.decompose_reduction(block, terms[0])
    return terms[-1], count(*own)


def _sum_in_lanes(sch: Schedule, block: Any, rows: int, target: CpuTarget, options: Options) -> tuple[Any, int]:
    """Keep a partial result in each lane of a few registers, for each of some `rows`, and combine those at the end.

    Returns the loop along the row, and how many terms an iteration takes.
    """
    stage, handles = current(sch, block)
    contract(sch, block, stage, target, options)
    row, width = contiguous_tail(stage, stage.reduce, LONG_ROW), lanes(stage, target)
    usual = 4 if count(*row) >= 16 * width and rows == 1 else 1
    others = (n for n in (1, 2, 4, 8) if 2 * n * width <= count(*row))
    registers = options.knob("partials", [usual, *others])
    loop, along = fused(sch, [handles[each.var] for each in row]), None
    tree = [4] * (width > 4 and count(*row) <= 64 * width)  # a short row would wait on the chain through its lanes
    for partials in dict.fromkeys([registers * width, width, *tree]):
        partial = sch.rfactor(sch.split(loop, [None, partials])[1], factor_axis=-1)
        found, handles = current(sch, partial)
        *outer, steps, vector = handles.values()
        if rows > 1:
            sch.reorder(steps, outer[-1])
            sch.unroll(outer[-1])
        sch.vectorize(vector)
        with suppress(ScheduleError):  # a row that may be empty keeps its init where it is
            sch.decompose_reduction(partial, handles[found.reduce[0].var])
        loop, along = sch.get_loops(block)[-1], along or steps
    return along, registers * width


def _one_result(stage: Stage, depth: int) -> bool:
    """Whether a stage gives one value for each row, or one in each lane."""
    return count(*stage.spatial[depth:]) == min(count(*_own_lanes(stage)), LANES)


def _streams(group: list[Stage], depth: int, target: CpuTarget, options: Options) -> int:
    """How many long rows of a large matrix to read side by side, if they only go into one sum: memory is quicker so."""
    first, *rest = group
    alone = len(first.reduce) == 1 and _one_result(first, depth) and all(_one_result(each, depth) for each in rest)
    others = [each for each in rest if each.reduce and not _joins_lanes(each, group)]
    if others or not (alone and depth and count(first.loops[depth - 1]) >= 32):
        return 1
    length = count(*first.loops[depth:]) * first.store.buffer.dtype.bytes
    large = length > PAGE // 2 and length * count(*first.loops[:depth]) > target.l2_bytes and operations(first) <= 2
    return options.knob("rows", [6 if large else 1, 1, 2, 4, 6])


def _overlapped(group: list[Stage], depth: int, target: CpuTarget, options: Options) -> int:
    """How many short rows to take through each stage together. Alone, a row's reductions wait on one another."""
    reductions = [each for each in group if each.reduce]
    plain = all(len(each.reduce) == 1 and _one_result(each, depth) for each in reductions)
    if len(reductions) < 2 or not (plain and depth and isinstance(rows := group[0].loops[depth - 1].extent, Const)):
        return 1
    short = count(*reductions[0].loops[depth:]) <= 32 * lanes(reductions[0], target) and rows.value >= 64
    return options.knob("rows", [4 if short else 1, 1, 2, 4])


def _fetch_next_row(
    sch: Schedule, loop: Any, step: int, rows: int, group: list[Stage], target: CpuTarget, options: Options
) -> None:
    """The passes that read and write a row wait for memory, unless a loop between them has fetched it."""
    ends = [*(load.buffer for load in group[0].loads[:1]), group[-1].store.buffer]
    step *= ends[-1].dtype.bytes
    row = step * count(sch.get(loop))
    pays = footprint(ends[-1]) > target.l2_bytes // 4 and (
        row < target.l2_bytes // 8 or interleaving(sch.get(loop)) > 1
    )
    if options.knob("prefetch", [pays, not pays]):
        sch.annotate(loop, PREFETCH, (*(end.name for end in ends), step, rows * row))


def rows(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """One row at a time through all its stages, while it is in L1."""
    group, depth = row_group(sch.func, stage)
    if _own_lanes(stage) and count(*stage.loops[:depth]) < FEW_ROWS <= count(*stage.spatial[depth:]) // LANES:
        group, depth = [stage], stage.loops.index(stage.reduce[0])  # threads share the blocks of a few long rows
    reductions = [each for each in group if each.reduce]
    require(reductions, "it is no part of a reduction along rows")
    suited = (_joins_lanes(each, group) or suits_rows(each, target, options) for each in reductions)
    require(all(suited), "a register tile suits it better")
    blocks = [sch.get_block(each.name) for each in group]
    while depth > 1 and most(stage.loops[depth - 1]) == 1:
        depth -= 1
    if group[-1].reduce and depth:  # so that its partial results, too, stay within the loops over rows
        blocks.append(sch.cache_write(blocks[-1], 0, "local"))
    outer = sch.get_loops(blocks[-1])[:depth]
    together = max(_streams(group, depth, target, options), _overlapped(group, depth, target, options))
    if together > 1:
        outer[-1] = sch.split(outer[-1], [None, together])[0]
    for block in reversed(blocks[:-1]):
        sch.compute_at(block, outer[-1])
    passes = {}
    for each, block in zip(group, blocks, strict=False):
        if _own_lanes(each):
            passes[each] = _keep_lanes(sch, block, each, together)
        elif _joins_lanes(each, group):
            sch.unroll(sch.get_loops(block)[-1])
        elif each.reduce:
            passes[each] = _sum_in_lanes(sch, block, together, target, options)
        elif (loops := vectorize_map(sch, block, target, depth)[0]) and interleaving(sch.get(loops[-1])) > 1:
            passes[each] = loops[-1], 1
        elif loops and operations(each) <= 4 and count(sch.get(loops[-1])) >= 16 * lanes(each, target):
            sch.annotate(loops[-1], UNROLL_BY, 4)
    if len(passes) > 1 and depth:
        _fetch_next_row(sch, *passes[max(reversed(passes), key=operations)], together, group, target, options)
    work = sum(count(*each.loops) * (operations(each) + 1) / 2 / lanes(each, target) for each in group)
    use_threads(sch, outer, work)
    return f"{', '.join(each.name for each in group)}, {f'{together} rows' if together > 1 else 'a row'} at a time"
