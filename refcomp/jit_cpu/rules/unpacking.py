"""The rules for products whose weights stay packed, as 4-bit ones do. They are unpacked in registers, and stay there.

    for each few vectors of columns:             # threads share these
        for each group of rows:
            for each step along the sum:
                unpack a few terms of a vector or two
                for each row of the group:       # any number of them
                    add those terms to the row's sums, which wait in L1
            epilogue

This is the weight-stationary order. A register tile of outputs would need a fixed number of rows. Here one row reads
the weights once as they stream from memory, many rows share each unpacking, and the same code serves both.
"""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.graph.folding import UNPACKS
from refcomp.graph.rewrites.panels import STREAMS
from refcomp.jit_cpu.rules.costs import trips
from refcomp.jit_cpu.rules.rows import rows
from refcomp.jit_cpu.rules.sums import lane_loops
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Cursor, Direct, Handle, Options, Schedule, Stage, is_fixed, most, require, steps
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import indexed_by, producer, readers, stages
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import quotient_or_remainder
from refcomp.spec.dtypes import I32, U32
from refcomp.spec.expr import Load, Op, variables
from refcomp.spec.instructions.packed_dots import DOTS, PackedDot
from refcomp.spec.ir import For
from refcomp.spec.node import find

GROUPS = (64, 32, 128)
"""The rows that share one unpacking."""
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
        self.passes, *columns = self.split(self.column, STREAMS // vectors, vectors, self.lanes)
        self.rows = self.split(self.row, min(group, most(self.row))) if self.row else []
        outer = self.handles([self.column, *self.others])
        self.arrange([self.passes, *self.rows, *inner_terms, *columns], outer, outer_terms)
        self.vectorize_epilogue(self.column)
        steps.unroll(sch, [self.passes, *inner_terms, columns[0]])
        sch.vectorize(columns[1])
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
    """The quickest that reads the panels of a stage's codes. `tensorize` checks the arithmetic."""
    words = [load for load in dots.loads if load.dtype is U32]
    each, size, lanes = (
        _periods(dots.reduce[0], words) or [trips(*dots.reduce)],
        trips(*dots.reduce),
        target.lanes([I32]),
    )
    fitting = (dot for dot in DOTS if words and [32 // dot.bits] == each and size % dot.depth == 0)
    return next((dot for dot in fitting if dot.feature in target.features and dot.lanes == lanes), None)


def packed_dots(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A float sum over blocks, each of which is an integer dot product that an earlier stage gives."""
    loaded = {load.buffer for load in stage.loads if stage.indexing(load) and len(load.indices) == len(stage.loops)}
    sources = (x for x in stages(sch.func) if x.store.buffer in loaded and x.store.buffer.dtype is I32 and x.reduce)
    dots = require(next(sources, None), "it sums no integer dot products")
    require(len(readers(sch.func, dots.store.buffer)) == 1, "something else reads its dot products")
    require(len(stage.reduce) == len(dots.reduce) == 1 and stage.spatial, "it is no matrix product")
    require(is_fixed(stage.spatial[-1], *stage.reduce, *dots.reduce), "its weights have no fixed size")
    dots, stage = _inline_weights(sch, dots.name), _inline_weights(sch, stage.name)
    dot, size = _instruction(dots, target), trips(*dots.reduce)
    depth, vectors = dot.depth if dot else size, options.knob("vectors", [1 + (target.registers > 16), 1, 2, 4])
    nest, block = _Stationary(sch, stage, target, options), sch.get_block(dots.name)
    nest.build(vectors, nest.handles(stage.reduce))
    # The registers hold one instruction's weights. If a block has more, its integer sums wait in L1 too.
    home = nest.rows[0] if nest.rows and size == depth else nest.passes
    sch.set_scope(block, 0, "local")
    sch.compute_at(block, home, preserve_unit_loops=True)
    *own, column, term = sch.get_loops(block)[
        len(sch.get_loops(nest.block)) - 2 - (home is nest.passes) * len(nest.rows) :
    ]
    (vector, lane), (step, term) = sch.split(column, [None, nest.lanes]), sch.split(term, [None, depth])
    sch.reorder(step, *own, vector, *((lane, term) if dot else (term, lane)))
    sch.vectorize(sch.get_loops(sch.decompose_reduction(block, step))[-1])
    sch.unroll(vector)
    if dot:
        sch.tensorize(lane, dot.name)
    else:
        sch.vectorize(lane)
    use_threads(sch, nest.outer[:1], trips(*dots.loops) / 16)
    return nest.describe(f"{dot.name if dot else 'vectors'} on {STREAMS * nest.lanes} columns at a time")


def _widens(source: Stage | None) -> bool:
    """Whether a stage makes floats of integers, from fewer bytes than it gives."""
    if source is None or not source.store.buffer.dtype.is_float:
        return False
    read = {load.buffer for load in source.loads}
    return any(x.dtype.is_int for x in read) and sum(map(footprint, read)) < footprint(source.store.buffer)


def packed_weights(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A product of floats with weights that its kernel unpacks: in a stage before it, or in its own terms."""
    found = as_contraction(stage)
    sources = [
        producer(sch.func, x.buffer) for x in stage.loads if not lane_loops(stage) or indexed_by(x, stage.reduce)
    ]
    source = next(filter(_widens, sources), None)
    require(source or (sch.func.annotation(UNPACKS) and not found), "its kernel unpacks nothing")
    require(len(stage.reduce) == 1 and stage.spatial and stage.rounds, "it is no matrix product")
    if source and lane_loops(stage):  # a user's matrix by a vector, which is summed along its rows
        require(trips(*stage.loops) <= 2 * trips(*source.loops), "it reads each weight many times")
        sch.compute_inline(sch.get_block(source.name))
        return rows(sch, Cursor(sch, sch.get_block(stage.name)).stage, target, options) + ", unpacked in registers"
    require(is_fixed(stage.spatial[-1], *stage.reduce) and trips(*stage.loops), "its weights have no fixed size")
    require(not source or (found and found.right.buffer == source.store.buffer), "it unpacks no weights")
    stage, (term,) = _inline_weights(sch, stage.name), stage.reduce
    weights = [load for load in stage.loads if indexed_by(load, stage.spatial[-1:]) and indexed_by(load, [term])]
    periods = _periods(term, require(weights, "it is no matrix product"))
    vectors, depth = options.knob("tile", [(2, 4), (4, 2), (1, 8)] if target.registers <= 16 else [(4, 4), (2, 8)])
    # With a word's codes unrolled, each shift is a constant. LLVM hoists the scales out of the loop over words.
    word = max([depth, *(n for n in periods[:1] if n <= CODES_IN_A_WORD and n % depth == 0)])
    block = next((n for n in periods if n > word and n % word == 0), word)
    nest = _Stationary(sch, stage, target, options)
    words, parts, terms = nest.split(term, block // word, word // depth, depth)
    nest.build(vectors, [nest[term], words, parts], [terms])
    sch.unroll(parts)
    use_threads(sch, nest.outer[:1], trips(*stage.loops) / 4)
    return nest.describe(f"{STREAMS * nest.lanes} columns at a time, unpacked in registers")
