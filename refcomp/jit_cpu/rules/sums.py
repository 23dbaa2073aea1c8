"""Sums in lanes: term `k` of a row goes to partial result `k % n`, and the partial results are combined at the end.

That changes the bits. So by default `fix_order` does it before any rule, from a sum's structure and never from its
extents or the vector width, and the rules then take exact steps alone: whichever is chosen, a sample's bits are the
same. An operator's sum has its lanes from its definition. With `fast_math`, the rows rule picks the lanes itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from refcomp.jit_cpu.rules.costs import contiguous_tail, trips
from refcomp.jit_cpu.target import CpuTarget
from refcomp.ops.summation import KEEP_ORDER, LANES
from refcomp.schedule.library import Cursor, Handle, Schedule, Stage, most, stages, steps
from refcomp.spec.access import update_of
from refcomp.spec.dtypes import HALVES
from refcomp.spec.expr import Op, variables
from refcomp.spec.ir import For
from refcomp.support.errors import ScheduleError


def fix_order(sch: Schedule, target: CpuTarget) -> None:
    """Give each of a user's sums of floats lanes if it runs along rows, and otherwise an `fma` for its products."""
    for stage in stages(sch.func):
        update, value = update_of(stage.store), stage.store.value
        adds = update and update.rounds and isinstance(value, Op) and value.name == "add"
        if not (update and adds and stage.reduce) or stage.block.annotation(KEEP_ORDER):
            continue
        if not _runs_along_rows(stage):
            if target.has_fma:
                steps.use_fma(sch, stage)
        elif update.term.dtype in HALVES:
            continue  # a lane of terms of one sign may overflow where the whole sum does not
        elif len(stage.reduce) > 1 or most(stage.reduce[-1]) > LANES:  # or else each lane would hold one term
            with suppress(ScheduleError):
                make_lanes(sch, Cursor(sch, sch.get_block(stage.name))[stage.reduce[-1]], LANES)


def _runs_along_rows(stage: Stage) -> bool:
    """Whether it sums each row of some arrays, perhaps times a vector. A matrix product does not."""
    last, spatial = stage.reduce[-1].var, {loop.var for loop in stage.spatial}
    reads = [load.indices for load in stage.loads if last in variables(load.indices)]
    plain = all(indices[-1] == last and last not in variables(indices[:-1]) for indices in reads)
    return bool(reads) and plain and len({variables(indices) & spatial for indices in reads} - {frozenset()}) <= 1


def make_lanes(sch: Schedule, loop: Handle, lanes: int) -> Handle:
    """Returns a new block with a partial result in each lane. The loop's own block is left to combine them."""
    return sch.rfactor(sch.split(loop, [None, lanes])[1], factor_axis=-1)


def lane_loops(stage: Stage) -> list[For]:
    """The loops within a reduction's last reduce loop, if its partial results lie side by side along the row."""
    inner = stage.loops[stage.loops.index(stage.reduce[-1]) + 1 :] if stage.reduce else ()
    runs = inner and all(stage.stride(access, inner[-1]) in (0, 1) for access in stage.accesses)
    return contiguous_tail(stage, inner) if runs and stage.rounds and trips(*inner) > 1 else []


def combines_lanes(stage: Stage, group: Sequence[Stage]) -> bool:
    """Whether a reduction only adds up the few partial results that an earlier stage of a row has left."""
    partials = {each.store.buffer for each in group if lane_loops(each)}
    return stage.rounds and trips(*stage.reduce) <= LANES and {load.buffer for load in stage.loads} <= partials


def vectorize_lanes(partial: Cursor, lanes: Sequence[For], rows: int) -> Handle:
    """Keep the partial results in vectors, for some `rows` side by side. Returns the loop along the row."""
    sch, terms = partial.sch, partial.handles(partial.stage.reduce)
    others = [loop for loop in partial.stage.spatial if loop not in lanes and most(loop) > 1]
    jammed = partial.handles(loop for loop in others[-1:] if most(loop) == rows)  # unroll-and-jam
    sch.reorder(*terms, *jammed, *partial.handles(lanes))
    steps.unroll(sch, jammed)
    sch.vectorize(steps.fuse(sch, partial.handles(lanes)))
    steps.hoist_init(sch, partial.block, terms[0])
    return terms[-1]
