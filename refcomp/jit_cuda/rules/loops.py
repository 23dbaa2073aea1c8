"""Binds loops to blocks and to threads, in the ways that the GPU rules share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd

from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule.library import Cursor, Handle, Schedule, Stage, steps, volume
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import substitute, variables
from refcomp.spec.ir import BLOCK_AXES


def access_width(dtype: DType, extent: int = 0) -> int:
    """The most elements that one load or store takes, such that they divide `extent`."""
    return gcd(WIDEST // dtype.bytes, extent)


def terms_last(sch: Schedule, stage: Stage) -> tuple[list[Handle], list[Handle]]:
    """Put a stage's reduce loops within its spatial ones. Returns the spatial loops, and the reduce loops."""
    spatial, reduce = map(Cursor(sch, sch.get_block(stage.name)).handles, (stage.spatial, stage.reduce))
    if reduce:
        sch.reorder(*spatial, *reduce)
    return spatial, reduce


def in_parts(sch: Schedule, stage: Stage, terms: int, axis: int) -> str:
    """Cut each sum in parts of about so many `terms`, which lie along an `axis` of a new stage. Returns its name."""
    first, *rest = steps.collapse(sch, terms_last(sch, stage)[1])
    part, _ = sch.split(first, [None, max(terms // volume(map(sch.get, rest)), 1)])
    return sch.get(sch.rfactor(part, axis)).name


def tile_loops(sch: Schedule, copy: Handle) -> list[Handle]:
    """The two innermost loops of a copy: first the one over the rows that it writes, then the one along them."""
    loops, block = sch.get_loops(copy)[-2:], sch.get(copy)
    last = substitute(block.body[0].indices[-1], block.bindings)
    return loops if sch.get(loops[1]).var in variables(last) else loops[::-1]


def bind_blocks(sch: Schedule, loops: Sequence[Handle]) -> None:
    """Make the three innermost of some loops the grid."""
    for loop, axis in zip(reversed(loops), BLOCK_AXES, strict=False):
        sch.bind(loop, axis)


def bind_threads(sch: Schedule, loops: Sequence[Handle], threads: Mapping[str, int], width: int = 1) -> list[Handle]:
    """Give neighbouring iterations to neighbouring threads, `width` to each, so that their accesses coalesce.

    Returns the loops, outermost first: those left over, one for each axis of `threads`, and any vector loop.
    """
    *outer, last = steps.collapse(sch, loops)
    parts = sch.split(last, [None, *threads.values(), *[width] * (width > 1)])
    for loop, axis in zip(parts[1:], threads, strict=False):
        sch.bind(loop, axis)
    if width > 1:
        sch.vectorize(parts[-1])
    return [*outer, *parts]
