"""The rules for products whose weights stay packed, as 4-bit ones do. They are unpacked in registers, just before use.

    for each few vectors of columns:             # threads share these
        for each group of rows:
            for each step along the sum:
                unpack a few terms of a vector or two
                for each row of the group:       # any number of them
                    add those terms to the row's sums, which wait in L1
            epilogue

This is the weight-stationary order. One row reads the weights once as they stream from memory, many rows share each
unpacking, and the same code serves both. Only floats, where rows are sure to be many, are quicker in tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from refcomp.graph.folding import UNPACKS
from refcomp.graph.rewrites.panels import STREAMS
from refcomp.jit_cpu.rules.costs import Tiling, lanes, trips
from refcomp.jit_cpu.rules.sums import lane_loops
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.rules.tiles import BlockedGemm
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Cursor, Direct, Handle, Options, Schedule, Stage, is_fixed, most, require, steps
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import axis_of, block_dots, indexed_by, producer, readers
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import interval, quotient_or_remainder
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import I32, U32
from refcomp.spec.expr import Load, Op, op, variables
from refcomp.spec.instructions.packed_dots import DOTS, PackedDot, shift_of
from refcomp.spec.ir import Block, For, Func, statements_of
from refcomp.spec.node import find

GROUPS = (64, 32, 128)
"""The rows that share one unpacking."""
MANY_ROWS = 12
"""With floats, so many rows are quicker in register tiles."""
CODES_IN_A_WORD = 16
"""The most that a format has."""


class _Stationary(Direct):
    """The nest above, for a sum with one reduce loop and its columns last."""

    def __init__(self, sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> None:
        super().__init__(sch, stage, target.has_fma)
        *others, self.column = stage.spatial
        weights = [load for load in stage.loads if load.buffer not in sch.func.scratch]
        moved = {loop for load in weights if indexed_by(load, [self.column]) for loop in indexed_by(load, others)}
        self.row = next((loop for loop in reversed(others) if most(loop) > 1 and loop not in moved), None)
        self.others, self.options, self.lanes = others, options, target.lanes([stage.store.buffer.dtype])

    def build(self, vectors: int, outer_terms: Sequence[Handle], inner_terms: Sequence[Handle] = ()) -> None:
        """Each pass over the rows takes so many `vectors` of columns through the `inner_terms`."""
        sch, group = self.sch, self.options.knob("rows", GROUPS)
        passes, vector, lane = self.split(self.column, STREAMS // vectors, vectors, self.lanes)
        rows = self.split(self.row, min(group, most(self.row))) if self.row else []
        outer = self.handles([self.column, *self.others])
        self.arrange([passes, *rows, vector, *inner_terms, lane], outer, outer_terms)
        self.vectorize_epilogue(self.column)
        steps.unroll(sch, [passes, vector, *inner_terms])
        sch.vectorize(lane)
        steps.hoist_init(sch, self.block, outer_terms[0])


def _inline_weights(sch: Schedule, name: str) -> Stage:
    """A stage, once it does the work of the elementwise stages that give it a matrix with its own columns."""
    while True:
        stage = Cursor(sch, sch.get_block(name)).stage
        matrices = (load for load in stage.loads if indexed_by(load, stage.spatial[-1:]))
        if not (source := next(filter(None, (producer(sch.func, load.buffer) for load in matrices)), None)):
            return stage
        sch.compute_inline(sch.get_block(source.name))


def _periods(term: For, loads: Sequence[Load]) -> list[int]:
    """The numbers by which some loads divide a loop: how many codes share a word, and how many a scale."""
    found = filter(None, (quotient_or_remainder(node, "floordiv") for node in find(loads, Op)))
    return sorted({divisor for index, divisor in found if term.var in variables(index)})


def _instruction(dots: Stage, target: CpuTarget) -> PackedDot | None:
    """The quickest that finds a stage's codes where they lie in their words. `tensorize` checks the rest."""
    (term,), origin = dots.reduce, {loop.var: 0 for loop in dots.loops}
    shifts = [x.args[1] for x in find(dots.store, Op) if x.name == "shr" and x.dtype is U32]
    if len(shifts) != 1 or find(shifts, Load) or not variables(shifts) <= origin.keys():
        return None

    def fits(dot: PackedDot) -> bool:
        same = op("eq", shifts[0], shift_of(term.var, dot.bits))
        return most(term) % dot.depth == 0 and all(evaluate(same, origin | {term.var: at}) for at in range(dot.depth))

    own = (dot for dot in DOTS if dot.feature in target.features and dot.lanes == target.lanes([I32]))
    return next(filter(fits, own), None)


def packed_dots(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A float sum over blocks, each of which is an integer dot product that an earlier stage gives."""
    dots = require(block_dots(sch.func, stage), "it sums no integer dot products")
    require(len(stage.reduce) == len(dots.reduce) == 1 and stage.spatial, "it is no matrix product")
    require(most(stage.spatial[-1]) > 1, "it has one column")
    require(is_fixed(stage.spatial[-1], *stage.reduce, *dots.reduce), "its weights have no fixed size")
    dots, stage = _inline_weights(sch, dots.name), _inline_weights(sch, stage.name)
    dot, size = _instruction(dots, target), trips(*dots.reduce)
    depth, vectors = dot.depth if dot else size, options.knob("vectors", [1 + (target.registers > 16), 1, 2, 4])
    nest, block = _Stationary(sch, stage, target, options), sch.get_block(dots.name)
    # A block's dot products wait in L1 for a second pass over the rows. One pass would be a chain too long to overlap.
    nest.build(STREAMS, nest.handles(stage.reduce))
    use_threads(sch, nest.outer[:1], trips(*dots.loops) / 16)
    sch.set_scope(block, 0, "local")
    sch.compute_at(block, nest.steps[0], preserve_unit_loops=True)
    *own, column, term = sch.get_loops(block)[len(nest.outer) + 1 :]
    passes, *across, lane = sch.split(column, [None, *[vectors] * (vectors > 1), nest.lanes])
    *parts, term = sch.split(term, [None, depth]) if size > depth else [term]
    kernel = [lane, term] if dot else [term, lane]
    sch.reorder(passes, *parts, *own, *across, *kernel)
    steps.unroll(sch, [passes, *across])
    sch.vectorize(sch.get_loops(sch.decompose_reduction(block, [*parts, *kernel][0]))[-1])
    if dot:
        sch.tensorize(lane, dot.name)
    else:
        sch.vectorize(lane)
    return nest.describe(f"{dot.name if dot else 'vectors'} on {STREAMS * nest.lanes} columns at a time")


def _split_terms(cursor: Cursor, term: For, depth: int) -> list[Handle]:
    """The loop along the sum as four: over blocks that share a scale, their words, parts of a word, and `depth` codes.

    Unroll the last two, and each shift is a constant. No scale changes within the second, so LLVM hoists those.
    """
    periods = _periods(term, cursor.stage.loads)
    word = max([depth, *(n for n in periods[:1] if n <= CODES_IN_A_WORD and n % depth == 0)])
    block = next((n for n in periods if n > word and n % word == 0), word)
    inner = cursor.split(term, block // word, word // depth, depth)
    return [cursor[term], *inner]


class _UnpackingGemm(BlockedGemm):
    """The blocked GEMM whose packing of the shared operand is the stage that unpacks it."""

    def __init__(self, sch: Schedule, stage: Stage, target: CpuTarget, options: Options, source: Stage) -> None:
        self.source = source
        # Panels are as cheap as those of any weights, so the same tiles and blocks are best.
        super().__init__(sch, stage, target, replace(options, constants=options.constants | {source.store.buffer.name}))

    def tilings(self) -> list[Tiling]:
        weights = next(load for load in self.stage.loads if load.buffer == self.source.store.buffer)
        found = (x for x in super().tilings() if x.shared == weights and x.across.var in weights.indices)
        return require([replace(x, packed=(weights,)) for x in found], "no tile runs along the weights' columns")

    def block_for_caches(self) -> list[Handle]:
        super().block_for_caches()
        return self.outer[: len(self.batch) + 1]  # a thread unpacks its own blocks

    def pack(self, load: Load) -> None:
        sch, width, across = self.sch, self.panel_width, axis_of(load, self.tiling.across)
        sch.compute_at(block := sch.get_block(self.source.name), self.outer[len(self.batch)], preserve_unit_loops=True)
        copy = Cursor(sch, block)
        moving = [indexed_by(copy.stage.store.but(indices=(at,)), copy.stage.loops) for at in copy.stage.store.indices]
        term, column = moving[1 - across][-1], moving[across][-1]
        (lane,), terms = copy.split(column, width), _split_terms(copy, term, 1)
        sch.reorder(copy[column], *terms, lane)
        steps.block_layout(sch, block, [across, 1 - across], {across: width})
        steps.unroll(sch, terms[2:])
        sch.vectorize(lane)


def _in_register_tiles(sch: Schedule, stage: Stage, target: CpuTarget, options: Options, source: Stage) -> str:
    """Many rows repay a block of floats in L2, over which tiles of outputs run as they do over any weights."""
    buffer = source.store.buffer
    if len(parts := readers(sch.func, buffer)) > 1:  # a long sum is several products, and each unpacks its own part
        for block in [sch.get_block(statements_of(part, Block)[0].name) for part in parts]:
            sch.reindex_cache_read(block, buffer.name, "global", lambda *at: (at[-1], at[-2]))
        sch.compute_inline(sch.get_block(source.name))
        return packed_weights(sch, Cursor(sch, sch.get_block(stage.name)).stage, target, options)
    gemm = _UnpackingGemm(sch, stage, target, options, source)
    use_threads(sch, gemm.build(), gemm.tiling.cycles)
    return gemm.describe(f"{gemm.tiling} a block at a time")


def _widens(func: Func, source: Stage) -> bool:
    """Whether a stage makes a matrix of floats from integers, in more bytes than it reads. A lookup does not."""
    if not source.store.buffer.dtype.is_float or sum(most(x) > 1 for x in source.loops) < 2:
        return False
    read, looks_up = {x.buffer for x in source.loads}, any(find(load.indices, Load) for load in source.loads)
    grows = sum(map(footprint, read)) < footprint(source.store.buffer) and not looks_up
    return bool(grows or func.annotation(UNPACKS)) and any(x.dtype.is_int and len(x.shape) > 1 for x in read)


def packed_weights(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A product of floats with weights that its kernel unpacks: in a stage before it, or in its own terms."""
    found = as_contraction(stage)
    source = producer(sch.func, found.right.buffer) if found else None
    source = source if source and _widens(sch.func, source) else None
    require(source or (sch.func.annotation(UNPACKS) and not found), "its kernel unpacks nothing")
    require(len(stage.reduce) == 1 and stage.spatial and stage.rounds, "it is no matrix product")
    require(is_fixed(stage.spatial[-1], *stage.reduce) and trips(*stage.loops), "its weights have no fixed size")
    require(most(stage.spatial[-1]) >= lanes(stage, target) and not lane_loops(stage), "it has no vector of columns")
    if source and found and not found.batch and len(source.store.indices) == 2:
        fewest = math.prod(interval(loop.extent, {})[0] for loop in found.rows)
        if options.knob("tiles", [fewest >= MANY_ROWS, fewest < MANY_ROWS]):
            return _in_register_tiles(sch, stage, target, options, source)
    stage, (term,) = _inline_weights(sch, stage.name), stage.reduce
    matrices = [load for load in stage.loads if len(indexed_by(load, [stage.spatial[-1], term])) == 2]
    require(source or matrices, "it is no matrix product")
    nest = _Stationary(sch, stage, target, options)
    usual = (4, 4) if target.registers > 16 else (2, 4) if nest.row else (4, 2)
    vectors, depth = options.knob("weights", [usual, (2, 4), (4, 2), (1, 8)])
    *outer, terms = _split_terms(nest, term, depth)
    nest.build(vectors, outer, [terms])
    sch.unroll(outer[-1])
    use_threads(sch, nest.outer[:1], trips(*stage.loops) / 4)
    return nest.describe(f"{STREAMS * nest.lanes} columns at a time, unpacked in registers")
