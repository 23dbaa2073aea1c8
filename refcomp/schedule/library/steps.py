"""Short sequences of primitives that rules on every target take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.schedule.library.contractions import as_contraction, fusable, groups
from refcomp.schedule.library.patterns import Stage, private_producer, stage_named, stages
from refcomp.spec.affine import Simplifier, ranges_of
from refcomp.spec.expr import ZERO, Buffer, Expr, Op, substitute
from refcomp.spec.ir import For, written
from refcomp.spec.nests import most
from refcomp.spec.node import map_children
from refcomp.support.errors import ScheduleError

STORED = "stored"
"""The annotation of a copy that a rule wants in memory, and so leaves for the later rules."""


class Cursor:
    """A block as it stood when the cursor was made, and a handle to each loop around it.

    Analyses speak of loops, which are values, and primitives take handles. `cursor[loop]` leads from one to the other.
    """

    def __init__(self, sch: Schedule, block: Handle) -> None:
        self.sch, self.block = sch, block
        handles = sch.get_loops(block)
        self._node, self._loops = sch.get(block), tuple(map(sch.get, handles))
        self._handles = {loop.var: handle for loop, handle in zip(self._loops, handles, strict=True)}

    @cached_property
    def stage(self) -> Stage:
        """The block as a stage of all the loops around it, whether or not they are its own."""
        store = substitute(self._node.body[0], self._node.bindings)
        return Stage(self._node, self._loops, map_children(store, Simplifier(ranges_of(self._loops)).simplify))

    def __getitem__(self, loop: For) -> Handle:
        return self._handles[loop.var]

    def handles(self, loops: Iterable[For]) -> list[Handle]:
        return [self[loop] for loop in loops]

    def split(self, loop: For, *sizes: int) -> list[Handle]:
        """Strip-mine a loop. Returns the inner loops, one of each size. From now on `loop` stands for the outer one."""
        self._handles[loop.var], *inner = self.sch.split(self[loop], [None, *sizes])
        return inner


def result_of(sch: Schedule, block: Handle) -> Buffer:
    """The one buffer that a block writes."""
    (buffer,) = written(sch.get(block))
    return buffer


def fuse(sch: Schedule, loops: Sequence[Handle]) -> Handle:
    """One loop in the place of some adjacent ones."""
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def collapse(sch: Schedule, loops: Sequence[Handle]) -> list[Handle]:
    """Fuse a nest into as few loops as its extents allow."""
    handles = {sch.get(loop): loop for loop in loops}
    return [fuse(sch, [handles[loop] for loop in group]) for group in fusable(list(handles))]


def position(loops: Sequence[For], at: Mapping[Expr, Expr]) -> Expr:
    """The number of an iteration of some loops, in row-major order. `at` has the value of each one's variable."""
    if len(loops) < 2:
        return at[loops[0].var] if loops else ZERO
    return position(loops[:-1], at) * loops[-1].extent + at[loops[-1].var]


def tile_2d(sch: Schedule, loops: Sequence[Handle], shape: tuple[int, int]) -> list[Handle]:
    """Two loops as the two that pick a tile of this shape, and the two within it."""
    (top, row), (left, column) = (sch.split(loop, [None, n]) for loop, n in zip(loops, shape, strict=True))
    sch.reorder(top, left, row, column)
    return [top, left, row, column]


def unroll(sch: Schedule, loops: Iterable[Handle]) -> None:
    for loop in loops:
        sch.unroll(loop)


def block_layout(sch: Schedule, block: Handle, order: Sequence[int], tiles: Mapping[int, int]) -> None:
    """Store a block's result with its axes in another order, and some of them cut into tiles, which go last.

    The order (1, 0) and the tiles {1: 8} make panels: `B[k, j]` moves to `B[j // 8, k, j % 8]`.
    """

    def place(*at: Expr) -> list[Expr]:
        outer = [at[axis] // tiles[axis] if axis in tiles else at[axis] for axis in order]
        return outer + [at[axis] % size for axis, size in tiles.items()]

    sch.transform_layout(block, ("write", 0), place)


def by_groups(sch: Schedule, stage: Stage) -> Stage:
    """A grouped convolution with a loop over its groups, which makes it a batch of matmuls. Others stay as they are."""
    sizes: dict[Expr, int] = {loop.var: each for loop, each in groups(stage).items() if 1 < each < most(loop)}
    if not sizes or not as_contraction(stage):
        return stage

    def split(*at: Expr) -> list[Expr]:
        places = zip(at, (sizes.get(axis.value) for axis in stage.block.axes), strict=True)
        return [part for index, each in places for part in ((index // each, index % each) if each else (index,))]

    sch.transform_block_layout(sch.get_block(stage.name), split)
    return stage_named(sch.func, stage.name) or stage


def use_fma(sch: Schedule, stage: Stage) -> None:
    """Accumulate a float sum of products with `fma`. That rounds once instead of twice, so a strict schedule cannot."""
    match stage.store.value:
        case Op("add", terms, dtype) if dtype.is_float and not sch.strict:
            if any(isinstance(term, Op) and term.name == "mul" for term in terms):
                sch.contract(sch.get_block(stage.name))


def hoist_init(sch: Schedule, block: Handle, loop: Handle) -> None:
    """Start a reduction's accumulators before `loop`, so that the loop only updates them."""
    with suppress(ScheduleError):  # a sum that may be empty keeps its init where it is
        sch.decompose_reduction(block, loop)


def inline_copies(sch: Schedule, name: str) -> None:
    """Inline the stages before a stage that only pad, cast or rearrange one of its operands."""
    tried = {stage.name for stage in stages(sch.func) if stage.block.annotation(STORED)}
    while stage := stage_named(sch.func, name):
        sources = (private_producer(sch.func, load.buffer) for load in stage.loads)
        if not (copy := next((x for x in sources if x and len(x.loads) == 1 and x.name not in tried), None)):
            return
        tried.add(copy.name)
        with suppress(ScheduleError):
            sch.compute_inline(sch.get_block(copy.name))
