"""The rule for a product whose weights stay packed, as 4-bit ones do. Their floats never leave the nearest caches.

With many rows, a stage before the product unpacks the weights, and it is moved to unpack one block of panels at a time.
With a row or two, fusion has put the unpacking in the product's terms, so it happens in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from refcomp.graph.folding import UNPACKS
from refcomp.jit_cpu.rules.costs import Tiling, lanes, trips
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.rules.tiles import BlockedGemm
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Cursor, Direct, Handle, Options, Schedule, Stage, is_fixed, most, require, steps
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import indexed_by, producer, readers
from refcomp.spec.affine import quotient_or_remainder
from refcomp.spec.expr import Load, Op, variables
from refcomp.spec.ir import Block, For, statements_of
from refcomp.spec.node import find

CODES_IN_A_BYTE = 4
"""The most that a format has."""


def _loop_along(stage: Stage, axis: int) -> For:
    """The innermost loop that moves an axis of a stage's result."""
    return next(loop for loop in reversed(stage.loops) if loop.var in variables(stage.store.indices[axis]))


def _panels_of_constants(sch: Schedule, stage: Stage, column: For, width: int, options: Options) -> None:
    """Lay out the codes, scales and zero points that a stage reads in the order of use. A graph does so only once."""
    for load in stage.loads:
        buffer, is_matrix = load.buffer, len(load.indices) == 2 and load.indices[1] == column.var
        if is_matrix and buffer.name in options.constants and len(readers(sch.func, buffer)) == 1:
            copy = sch.cache_read(sch.get_block(stage.name), buffer.name, "global")
            sch.vectorize(sch.split(sch.get_loops(copy)[-1], [None, width])[1])
            steps.block_layout(sch, copy, [1, 0], {1: width})


def _split_terms(cursor: Cursor, term: For, loads: Sequence[Load]) -> list[Handle]:
    """The loop along the sum as three: over blocks that share a scale, over their bytes, and over a byte's codes.

    Unroll the last, and each shift is a constant. The scales do not change within the second, so LLVM hoists them.
    """
    found = filter(None, (quotient_or_remainder(node, "floordiv") for node in find(loads, Op)))
    divisors = sorted({divisor for index, divisor in found if term.var in variables(index)})
    codes = next((n for n in divisors if n <= CODES_IN_A_BYTE), 1)
    block = next((n for n in divisors if n > CODES_IN_A_BYTE and n % codes == 0), codes)
    inner = cursor.split(term, block // codes, codes)
    return [cursor[term], *inner]


class _UnpackingGemm(BlockedGemm):
    """The blocked GEMM whose packing of the shared operand is the stage that unpacks it."""

    def __init__(self, sch: Schedule, stage: Stage, target: CpuTarget, options: Options, source: Stage) -> None:
        self.source = source
        # Panels are as cheap as those of any weights, so the same tiles and blocks are best.
        super().__init__(sch, stage, target, replace(options, constants=options.constants | {source.store.buffer.name}))

    def tilings(self) -> list[Tiling]:
        weights = next(load for load in self.stage.loads if load.buffer == self.source.store.buffer)
        found = (x for x in super().tilings() if x.shared == weights and weights.indices[-1] == x.across.var)
        along = [replace(x, packed=(weights,)) for x in found]
        return require(along, "no tile runs along the weights' columns")

    def block_for_caches(self) -> list[Handle]:
        super().block_for_caches()
        return self.outer[: len(self.batch) + 1]  # a thread unpacks its own blocks

    def pack(self, load: Load) -> None:
        sch, width, home = self.sch, self.panel_width, self.outer[: len(self.batch) + 1]
        _panels_of_constants(sch, self.source, _loop_along(self.source, 1), width, self.options)
        sch.compute_at(block := sch.get_block(self.source.name), home[-1], preserve_unit_loops=True)
        copy = Cursor(sch, block)
        term, column = (_loop_along(copy.stage, axis) for axis in (0, 1))
        (lane,), terms = copy.split(column, width), _split_terms(copy, term, copy.stage.loads)
        sch.reorder(copy[column], *terms, lane)
        steps.block_layout(sch, block, [1, 0], {1: width})
        sch.unroll(terms[-1])
        sch.vectorize(lane)


def _in_registers(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A few vectors of columns for every row, from panels that are read as one stream."""
    *rows, column = stage.spatial
    width = min(options.knob("vectors", [4, 2, 8]) * lanes(stage, target), most(column))
    _panels_of_constants(sch, stage, column, width, options)
    tiled = Direct(sch, stage, target.has_fma)
    (lane,), terms = tiled.split(column, width), _split_terms(tiled, stage.reduce[0], stage.loads)
    tiled.arrange([*tiled.handles(rows), lane], [tiled[column]], terms)
    tiled.vectorize_epilogue(column)
    tiled.vector_kernel()
    sch.unroll(terms[-1])
    use_threads(sch, tiled.outer, trips(*stage.loops) / 4)
    return tiled.describe(f"{width} columns at a time, unpacked in registers")


def packed_weights(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A matrix product with weights that its kernel unpacks."""
    require(sch.func.annotation(UNPACKS), "its kernel unpacks nothing")
    require(len(stage.reduce) == 1 and stage.spatial, "it is no matrix product")
    *rows, column = stage.spatial
    require(is_fixed(column, *stage.reduce) and trips(*stage.loops), "its weights have no fixed size")
    if (found := as_contraction(stage)) is None:
        is_short = is_fixed(*rows) and trips(*rows) <= 2 and stage.loops[-1] in stage.reduce
        weights = [load for load in stage.loads if indexed_by(load, [column]) and indexed_by(load, stage.reduce)]
        along = weights and all(stage.stride(load, column) == 1 for load in weights)
        require(is_short and along, "it is not a row or two, by weights that are stored along their columns")
        return _in_registers(sch, stage, target, options)
    buffer = found.right.buffer
    source = require(producer(sch.func, buffer), "no stage unpacks its weights")
    require(len(buffer.shape) == 2 and not found.batch, "its weights are not one matrix")
    require(all(most(loop) > 1 for loop in source.loops), "its weights are a vector")
    if len(parts := readers(sch.func, buffer)) > 1:  # a long sum is several products, and each unpacks its own part
        for block in [sch.get_block(statements_of(part, Block)[0].name) for part in parts]:
            sch.reindex_cache_read(block, buffer.name, "global", lambda *at: (at[-1], at[-2]))
        sch.compute_inline(sch.get_block(source.name))
        return packed_weights(sch, Cursor(sch, sch.get_block(stage.name)).stage, target, options)
    gemm = _UnpackingGemm(sch, stage, target, options, source)
    use_threads(sch, gemm.build(), gemm.tiling.cycles)
    return gemm.describe(f"{gemm.tiling} a block at a time")
