"""The moves that the GPU rules share: handing loops to blocks and to threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import Stage, producer, readers, stage_named
from refcomp.spec.expr import Const, Expr
from refcomp.spec.ir import BLOCK_AXES
from refcomp.support.errors import ScheduleError

T = TypeVar("T")


def runs(items: Sequence[T], extents: Sequence[Expr]) -> list[list[T]]:
    """Adjacent loops in groups that can be fused: only a group's first may have an extent that is not a constant."""
    found: list[list[T]] = []
    for item, extent in zip(items, extents, strict=True):
        if found and isinstance(extent, Const):
            found[-1].append(item)
        else:
            found.append([item])
    return found


def fuse_runs(sch: Schedule, loops: Sequence[Handle]) -> list[Handle]:
    """Fuse a nest into as few loops as its extents allow."""
    return [sch.fuse(*run) if run[1:] else run[0] for run in runs(loops, [sch.get(loop).extent for loop in loops])]


def terms_last(sch: Schedule, stage: Stage) -> tuple[list[Handle], list[Handle]]:
    """Put a stage's reduce loops within its spatial ones. Returns the spatial loops, and the reduce loops."""
    named = dict(zip(stage.loops, sch.get_loops(sch.get_block(stage.name)), strict=True))
    spatial, reduce = ([named[loop] for loop in loops] for loops in (stage.spatial, stage.reduce))
    if reduce:
        sch.reorder(*spatial, *reduce)
    return spatial, reduce


def bind_blocks(sch: Schedule, loops: Sequence[Handle]) -> None:
    """Make the three innermost of some loops the grid."""
    for loop, axis in zip(reversed(loops), BLOCK_AXES, strict=False):
        sch.bind(loop, axis)


def share_out(sch: Schedule, loops: Sequence[Handle], threads: Mapping[str, int], width: int = 1) -> list[Handle]:
    """Deal a nest's iterations to `threads` in turn, `width` at a time. Returns the loops, outermost first."""
    *outer, last = fuse_runs(sch, loops)
    parts = sch.split(last, [None, *threads.values(), *[width] * (width > 1)])
    for loop, axis in zip(parts[1:], threads, strict=False):
        sch.bind(loop, axis)
    if width > 1:
        sch.vectorize(parts[-1])
    return [*outer, *parts]


def inline_copies(sch: Schedule, name: str) -> None:
    """Inline the stages before a stage that only pad or rearrange one of its operands."""
    tried: set[str] = set()
    while stage := stage_named(sch.func, name):
        sources = [producer(sch.func, x.buffer) for x in stage.loads if len(readers(sch.func, x.buffer)) == 1]
        copy = next((x for x in sources if x and not x.reduce and len(x.loads) == 1 and x.name not in tried), None)
        if copy is None:
            return
        tried.add(copy.name)
        with suppress(ScheduleError):
            sch.compute_inline(sch.get_block(copy.name))
