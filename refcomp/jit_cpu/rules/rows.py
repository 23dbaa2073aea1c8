"""The rule for reductions along contiguous rows, and the stages around them: softmax, layer norm, matrix by vector."""

from __future__ import annotations

from typing import NamedTuple

from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY
from refcomp.jit_cpu.lowering import interleaving
from refcomp.jit_cpu.rules.costs import PAGE, contiguous_tail, lanes, operations, row_cycles, tilings, trips
from refcomp.jit_cpu.rules.maps import vectorize_map
from refcomp.jit_cpu.rules.sums import combines_lanes, lane_loops, make_lanes, vectorize_lanes
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.ops.summation import LANES
from refcomp.schedule.library import Cursor, Handle, Options, Schedule, Stage, is_fixed, most, require, steps
from refcomp.schedule.library.rows import RowGroup, fuse_rows, row_group
from refcomp.spec.addresses import footprint
from refcomp.spec.expr import variables

FEW_ROWS = 8
"""Fewer rows than this do not keep the threads busy."""


class _Sweep(NamedTuple):
    """A long loop along a row, and how many elements an iteration takes."""

    loop: Handle
    step: int


def suits_rows(stage: Stage, target: CpuTarget, options: Options) -> bool:
    """Whether a reduction has lanes; or may be split among lanes, and is then quicker than in a register tile."""
    if lane_loops(stage):
        return True
    row = contiguous_tail(stage, stage.reduce)
    if (stage.rounds and options.strict) or trips(*row) < max(lanes(stage, target), 2):
        return False
    return all(row_cycles(stage, row, target) < best.cycles for best in tilings(stage, target, options)[:1])


def _given_lanes(cursor: Cursor, written: Stage, rows: int) -> _Sweep:
    """Vectorize a sum that has its lanes already. Its loops may have been rebuilt, but its axes are as `written`."""
    own = lane_loops(written)
    now = {old.value: new.value for old, new in zip(written.block.axes, cursor.stage.block.axes, strict=True)}
    loops = [loop for lane in own for loop in cursor.stage.loops if loop.var in variables(now[lane.var])]
    return _Sweep(vectorize_lanes(cursor, loops, rows), trips(*own))


def _chosen_lanes(cursor: Cursor, rows: int, target: CpuTarget, options: Options) -> _Sweep:
    """Give a reduction the lanes of a few registers. Those are combined into one register, and then within it."""
    sch, stage = cursor.sch, cursor.stage
    if target.has_fma:
        steps.use_fma(sch, stage)
    row, width = contiguous_tail(stage, stage.reduce), lanes(stage, target)
    usual = 4 if trips(*row) >= 16 * width and rows == 1 else 1  # several chains hide the latency, as several rows do
    registers = options.knob("partials", [usual, *(n for n in (1, 2, 4, 8) if 2 * n * width <= trips(*row))])
    tree = [4] * (width > 4 and trips(*row) <= 64 * width)  # a short row would wait on the chain through its lanes
    loop, sweeps = steps.fuse(sch, cursor.handles(row)), []
    for count in dict.fromkeys([registers * width, width, *tree]):
        partial = Cursor(sch, make_lanes(sch, loop, count))
        sweeps.append(_Sweep(vectorize_lanes(partial, partial.stage.loops[-1:], rows), count))
        loop = sch.get_loops(cursor.block)[-1]
    return sweeps[0]


def _rows_together(group: RowGroup, target: CpuTarget, options: Options) -> int:
    """How many rows to take through each stage side by side."""
    (first, *rest), depth, reductions = group.stages, group.depth, group.reductions

    def gives_one_value(stage: Stage) -> bool:  # for each row, or in each of its lanes
        return trips(*stage.spatial[depth:]) == min(trips(*lane_loops(stage)), LANES)

    if not depth:
        return 1
    rows, streams, overlapped = first.loops[depth - 1], 1, 1
    one_sum = len(first.reduce) == 1 and all(combines_lanes(each, group.stages) for each in rest if each.reduce)
    if one_sum and all(map(gives_one_value, group.stages)) and trips(rows) >= 32:
        # A large matrix that goes into one sum is bound by memory, which is quicker read in several streams.
        length = trips(*first.loops[depth:]) * first.store.buffer.dtype.bytes
        large = length > PAGE // 2 and length * trips(*first.loops[:depth]) > target.l2_bytes and operations(first) <= 2
        streams = options.knob("rows", [6 if large else 1, 1, 2, 4, 6])
    if len(reductions) > 1 and is_fixed(rows) and all(len(x.reduce) == 1 and gives_one_value(x) for x in reductions):
        # A short row's reductions wait on one another, and other rows can fill those waits.
        short = trips(*reductions[0].loops[depth:]) <= 32 * lanes(reductions[0], target) and trips(rows) >= 64
        overlapped = options.knob("rows", [4 if short else 1, 1, 2, 4])
    return max(streams, overlapped)


def _prefetch(sch: Schedule, sweep: _Sweep, rows: int, group: RowGroup, target: CpuTarget, options: Options) -> None:
    """The sweeps that read and write a row wait for memory, unless one between them has fetched the next rows."""
    ends = [*(load.buffer for load in group.stages[0].loads[:1]), group.stages[-1].store.buffer]
    step, loop = sweep.step * ends[-1].dtype.bytes, sch.get(sweep.loop)
    row = step * trips(loop)
    pays = footprint(ends[-1]) > target.l2_bytes // 4 and (row < target.l2_bytes // 8 or interleaving(loop) > 1)
    if options.knob("prefetch", [pays, not pays]):
        sch.annotate(sweep.loop, PREFETCH, (*(end.name for end in ends), step, rows * row))


def rows(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """One row at a time through all its stages, while it is in L1."""
    group = row_group(sch.func, stage)
    few_rows = trips(*stage.loops[: group.depth]) < FEW_ROWS <= trips(*stage.spatial[group.depth :]) // LANES
    if lane_loops(stage) and few_rows:  # threads share the blocks of those rows instead
        group = RowGroup((stage,), stage.loops.index(stage.reduce[0]))
    require(group.reductions, "it is no part of a reduction along rows")
    suited = (combines_lanes(each, group.stages) or suits_rows(each, target, options) for each in group.reductions)
    partials = max(trips(*lane_loops(each)) * each.store.buffer.dtype.bytes for each in group.reductions)
    require(partials <= target.l1_bytes, "its partial results do not fit L1")
    require(all(suited), "a register tile suits it better")
    while group.depth > 1 and most(stage.loops[group.depth - 1]) == 1:
        group = RowGroup(group.stages, group.depth - 1)
    together = _rows_together(group, target, options)
    outer = schedule_rows(sch, group, together, target, options)
    work = sum(trips(*each.loops) * (operations(each) + 1) / 2 / lanes(each, target) for each in group.stages)
    use_threads(sch, outer, work)
    return f"{group}, {f'{together} rows' if together > 1 else 'a row'} at a time"


def schedule_rows(sch: Schedule, group: RowGroup, together: int, target: CpuTarget, options: Options) -> list[Handle]:
    """Take some rows `together` through a group's stages, in vectors. Returns the loops over those sets of rows."""
    blocks = [sch.get_block(each.name) for each in group.stages]
    if group.stages[-1].reduce and group.depth:  # so that its partial results, too, stay within the loops over rows
        blocks.append(sch.cache_write(blocks[-1], 0, "local"))
    outer = sch.get_loops(blocks[-1])[: group.depth]
    if together > 1:
        outer[-1] = sch.split(outer[-1], [None, together])[0]
    fuse_rows(sch, blocks, outer)
    sweeps = {}
    for each, block in zip(group.stages, blocks, strict=False):
        if lane_loops(each):
            sweeps[each] = _given_lanes(Cursor(sch, block), each, together)
        elif combines_lanes(each, group.stages):
            sch.unroll(sch.get_loops(block)[-1])
        elif each.reduce:
            sweeps[each] = _chosen_lanes(Cursor(sch, block), together, target, options)
        elif (loops := vectorize_map(sch, block, target, group.depth)[0]) and interleaving(sch.get(loops[-1])) > 1:
            sweeps[each] = _Sweep(loops[-1], 1)
        elif loops and operations(each) <= 4 and trips(sch.get(loops[-1])) >= 16 * lanes(each, target):
            sch.annotate(loops[-1], UNROLL_BY, 4)
    if len(blocks) > len(group.stages) and trips(*group.stages[-1].spatial[group.depth :]) >= LANES:
        vectorize_map(sch, blocks[-1], target, group.depth + (together > 1))
    if len(sweeps) > 1 and group.depth:  # the sweep with the most arithmetic has the most time to spare
        _prefetch(sch, sweeps[max(reversed(sweeps), key=operations)], together, group, target, options)
    return outer
