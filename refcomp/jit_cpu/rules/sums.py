"""The only steps that round by default. They follow a sum's structure, and never its extents or the vector width.

The rules after them take exact steps alone, so whichever of those is chosen, a sample's bits are the same.
"""

from __future__ import annotations

from contextlib import suppress

from refcomp.jit_cpu.target import CpuTarget
from refcomp.ops.summation import KEEP_ORDER, LANES
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import Stage, most, stages
from refcomp.spec.access import update_of
from refcomp.spec.dtypes import HALVES
from refcomp.spec.expr import Op, variables
from refcomp.support.errors import ScheduleError


def _runs_along_rows(stage: Stage) -> bool:
    """Whether it sums each row of some arrays, perhaps times a vector. A matrix product does not."""
    last, spatial = stage.reduce[-1].var, {loop.var for loop in stage.spatial}
    reads = [load.indices for load in stage.loads if last in variables(load.indices)]
    plain = all(indices[-1] == last and last not in variables(indices[:-1]) for indices in reads)
    return bool(reads) and plain and len({variables(indices) & spatial for indices in reads} - {frozenset()}) <= 1


def settle_sums(sch: Schedule, target: CpuTarget) -> None:
    """Give each of a user's sums of floats lanes if it runs along rows, and otherwise an `fma` for its products."""
    for stage in stages(sch.func):
        update, value = update_of(stage.store), stage.store.value
        adds = update and update.rounds and isinstance(value, Op) and value.name == "add"
        if not (update and adds and stage.reduce) or stage.block.annotation(KEEP_ORDER):
            continue
        block = sch.get_block(stage.name)
        if not _runs_along_rows(stage):
            if target.has_fma and isinstance(update.term, Op) and update.term.name == "mul":
                sch.contract(block)
        elif update.term.dtype in HALVES:
            continue  # a lane of terms of one sign may overflow where the whole sum does not
        elif len(stage.reduce) > 1 or most(stage.reduce[-1]) > LANES:  # or else each lane would hold one term
            loop = sch.get_loops(block)[stage.loops.index(stage.reduce[-1])]
            with suppress(ScheduleError):
                sch.rfactor(sch.split(loop, [None, LANES])[1], factor_axis=-1)
