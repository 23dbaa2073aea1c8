"""The schedule that every tiled reduction has, on every target. It is that of a GEMM (Goto and van de Geijn, 2008):

    pack the operands
    for each tile of outputs:            # `outer`
        start the accumulators
        for each step along the sum:     # `steps`
            for each worker:             # `workers`: on a GPU, the warps or threads that share a tile
                micro-kernel             # `tile`: unrolled, around a vector loop or an instruction
        epilogue                         # `finish`: from the accumulators to the result

A rule picks the sizes by its cost model, and the instruction. It starts from `Direct`, which tiles the loops as they
are written, or from `Im2col`, which first makes them a matmul's.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.schedule.library.contractions import ROW, Contraction
from refcomp.schedule.library.patterns import Stage, axis_of, epilogue, ready_epilogue, stage_named
from refcomp.schedule.library.rules import require
from refcomp.schedule.library.steps import (
    Cursor,
    block_layout,
    hoist_init,
    inline_copies,
    position,
    result_of,
    unroll,
    use_fma,
)
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Expr, Load, variables
from refcomp.spec.ir import For
from refcomp.support.errors import ScheduleError

Loops = Sequence[Handle]


class Skeleton(Cursor):
    """A reduction whose accumulators are a buffer of their own, which the block `finish` reads out."""

    finish: Handle

    def widen(self, copy: Handle, dtype: DType) -> None:
        """Pack: make the block that copies an operand store the dtype that an instruction takes."""
        if result_of(self.sch, copy).dtype is not dtype:
            self.sch.widen(copy, 0, str(dtype))

    def arrange(self, tile: Loops, outer: Loops = (), steps: Loops = (), workers: Loops = ()) -> None:
        """Tile: order the loops. By default, what `split` left of the spatial and reduce loops keeps its order."""
        self.outer = list(outer or self.handles(self.stage.spatial))
        self.steps = list(steps or self.handles(self.stage.reduce))
        self.workers, self.tile = list(workers), list(tile)
        self.sch.reorder(*self.outer, *self.steps, *self.workers, *self.tile)

    def fuse_epilogue(self, block: Handle | None = None) -> list[Handle]:
        """Epilogue: run `finish`, or another reader of the accumulators, after each tile. Returns its own loops."""
        self.sch.reverse_compute_at(block or self.finish, self.outer[-1], preserve_unit_loops=True)
        return self.sch.get_loops(block or self.finish)[len(self.outer) :]

    def vectorize_epilogue(self, along: For) -> None:
        """Epilogue: fuse it, and read the accumulators out in vectors along the loop that they were summed along."""
        loops, finish = self.fuse_epilogue(), Cursor(self.sch, self.finish).stage
        sums = next(load for load in finish.loads if load.buffer == result_of(self.sch, self.block))
        index = variables(sums.indices[axis_of(self.stage.store, along)])
        lane = require([x for x in loops if self.sch.get(x).var in index], "its epilogue does not follow the tile")[-1]
        if lane is not loops[-1]:  # it transposes
            self.sch.reorder(*(loop for loop in loops if loop is not lane), lane)
        self.sch.vectorize(lane)

    def start_accumulators(self) -> list[Handle]:
        """Micro-kernel: start the sums in a block of their own, before the steps. Returns that block's own loops."""
        return self.sch.get_loops(self.sch.decompose_reduction(self.block, self.steps[0]))[len(self.outer) :]

    def vector_kernel(self) -> None:
        """Micro-kernel: the tile's last loop is a vector. The others are unrolled, so each vector is a register."""
        sums, lane = Cursor(self.sch, self.block).stage, self.sch.get(self.tile[-1])
        if sums.stride(sums.store, lane) != 1:  # the accumulators' layout is free, and the result's is not
            last, rank = axis_of(sums.store, lane), len(sums.store.indices)
            block_layout(self.sch, self.block, [*range(last), *range(last + 1, rank), last], {})
        unroll(self.sch, self.tile[:-1])
        self.sch.vectorize(self.tile[-1])
        hoist_init(self.sch, self.block, self.steps[0])

    def instruction_kernel(self, instruction: str, loops: int) -> list[Handle]:
        """Micro-kernel: the tile's last `loops` are an instruction, and the others are unrolled.

        An instruction only adds, so the accumulators start apart from it. Returns the loops that start them.
        """
        init = self.start_accumulators()
        unroll(self.sch, self.tile[:-loops])
        self.sch.tensorize(self.tile[-loops], instruction)
        return init


class Direct(Skeleton):
    """Any reduction, with its loops as written. It reads its operands in place, unless a rule packs them."""

    def __init__(self, sch: Schedule, stage: Stage, fma: bool = False, with_epilogue: bool = True) -> None:
        self.epilogue = ready_epilogue(sch.func, stage) if with_epilogue else None
        if fma:
            use_fma(sch, stage)
        super().__init__(sch, sch.get_block(stage.name))
        if self.epilogue:
            sch.set_scope(self.block, 0, "local")
        self.finish = sch.get_block(self.epilogue.name) if self.epilogue else sch.cache_write(self.block, 0, "local")

    def pad(self, along: For, multiple: int) -> Handle | None:
        """Pack: round up a spatial loop that moves one operand. Returns that operand's padded copy, if it needs one."""
        sch, before = self.sch, self.sch.get_producers(self.block)
        sch.pad_einsum(self.block, [multiple if axis.value == along.var else 1 for axis in self.stage.block.axes])
        if copy := next((block for block in sch.get_producers(self.block) if block not in before), None):
            sch.compute_inline(*sch.get_consumers(self.block))  # `finish` can skip the padding by itself
            self.stage = Cursor(sch, self.block).stage
        return copy

    def describe(self, tile: object) -> str:
        """What the report says."""
        return f"{tile}, with {self.epilogue.name}" if self.epilogue else str(tile)


class Im2col(Skeleton):
    """A contraction as `C[..., i, j] += A[..., i, k] * B[..., k, j]`, where the blocks `operands` fill A and B.

    For a convolution, A is the matrix of its windows. A rule that moves that copy into the tile loops never stores it
    whole, which makes an implicit GEMM. `finish` copies C out.
    """

    def __init__(
        self, sch: Schedule, found: Contraction, layouts: Sequence[tuple[int, int]], padding: Sequence[int]
    ) -> None:
        """`layouts` has the last two axes of A and of B. Zeros fill i, j and k up to multiples of `padding`."""
        self.found, self.layouts, block = found, layouts, sch.get_block(found.stage.name)
        sch.transform_block_layout(block, self._matmul_axes)
        copies = [self._copy(sch, block, *side) for side in zip((found.left, found.right), layouts, strict=True)]
        out = sch.reindex_cache_write(block, 0, "global", lambda *at: at[:-1])
        sch.pad_einsum(block, [*[1] * len(found.axes[:ROW]), *padding])
        # Padding makes a second copy of each array that it grows, and one is enough.
        self.operands: list[Handle] = []
        for copy in copies:
            (reader,) = sch.get_consumers(copy)
            if reader is not block:
                sch.compute_inline(copy)
            self.operands.append(copy if reader is block else reader)
        (self.finish,) = sch.get_consumers(block)
        if self.finish is not out:
            sch.reverse_compute_inline(out)
        super().__init__(sch, block)

    def inline_neighbours(self) -> None:
        """Let the copies do the work of the stages that pad the operands, and of the elementwise ones that follow."""
        sch = self.sch
        for copy in self.operands:
            inline_copies(sch, sch.get(copy).name)
        with suppress(ScheduleError):  # a stage that cannot join, as when it reads another result too, stays apart
            while (out := stage_named(sch.func, sch.get(self.finish).name)) and (after := epilogue(sch.func, out)):
                sch.reverse_compute_inline(sch.get_block(after.name))

    def _matmul_axes(self, *at: Expr) -> list[Expr]:
        """The block's new axes, given its old ones. Each numbers its loops in row-major order."""
        place = {axis.value: index for axis, index in zip(self.found.stage.block.axes, at, strict=True)}
        return [position(loops, place) for loops in self.found.axes]

    def _copy(self, sch: Schedule, block: Handle, load: Load, layout: tuple[int, int]) -> Handle:
        """Copy an operand into a matrix for each point of the batch axes that move it."""
        moved = self.found.stage.address_vars(load)
        batch = [at for at, loops in enumerate(self.found.axes[:ROW]) if any(loop.var in moved for loop in loops)]
        return sch.reindex_cache_read(block, load.buffer.name, "global", lambda *at: [at[a] for a in (*batch, *layout)])

    def split_matmul(self, rows: Sequence[int], columns: Sequence[int], terms: Sequence[int]) -> list[Handle]:
        """Tile: returns a loop of each size. Together they run over one tile's rows and columns, and a step's terms."""
        i, j, k = self.stage.loops[ROW:]
        return [*self.split(i, *rows), *self.split(j, *columns), *self.split(k, *terms)]
