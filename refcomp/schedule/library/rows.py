"""Recognises stages that work row by row, as softmax and layer norm do, and fuses them into one loop over the rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.schedule.library.patterns import Stage, nests_from, readers
from refcomp.spec.expr import Load
from refcomp.spec.ir import For, Func, Store
from refcomp.spec.nests import most


@dataclass(frozen=True)
class RowGroup:
    """Adjacent stages whose first `depth` loops number the same rows.

    Each reads the results of the earlier ones only within its own row, and only the last one's outlives the group.
    """

    stages: tuple[Stage, ...]
    depth: int

    @property
    def reductions(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.reduce]

    def __str__(self) -> str:
        return ", ".join(stage.name for stage in self.stages)


def row_group(func: Func, first: Stage) -> RowGroup:
    """The longest group that starts with `first`, which may be that stage alone."""
    depth = next((at for at, loop in enumerate(first.loops) if loop in first.reduce), len(first.loops) - 1)
    following, best = nests_from(func, first), RowGroup((first,), max(depth, 0))
    group: list[Stage] = []
    for stage in map(Stage.of, following):
        if stage is None:
            break
        made = {each.store.buffer for each in group}
        shared: list[Load | Store] = [stage.store, *(load for load in stage.loads if load.buffer in made)]
        depth = min(_row_indices(stage, access, first.loops[:depth]) for access in shared)
        if depth == 0 or (group and len(shared) == 1):  # it has other rows, or reads nothing that the group made
            break
        group.append(stage)
        # A prefix may not be a group where a longer one is: softmax's last stage still reads the exponentials.
        nests = following[: len(group)]
        if all(buffer in func.scratch and all(nest in nests for nest in readers(func, buffer)) for buffer in made):
            best = RowGroup(tuple(group), depth)
    return best


def _row_indices(stage: Stage, access: Load | Store, rows: tuple[For, ...]) -> int:
    """How many of an access's first indices are the stage's first loops, with the extents of `rows`."""
    count = 0
    for loop, row, index in zip(stage.loops, rows, access.indices, strict=False):
        if loop in stage.reduce or loop.extent != row.extent or (index != loop.var and most(loop) != 1):
            break
        count += 1
    return count


def fuse_rows(sch: Schedule, blocks: Sequence[Handle], rows: Sequence[Handle]) -> None:
    """Move a group's other blocks into its last block's loops over rows, so that each keeps only the rows at hand."""
    for block in reversed(blocks[:-1]):  # a block can move only once all its readers are there
        sch.compute_at(block, rows[-1])
