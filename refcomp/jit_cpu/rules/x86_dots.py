"""The rule for x86's integer dot products: convolutions with channels last and matrix products."""

from __future__ import annotations

import math
from itertools import product

from refcomp.jit_cpu.annotations import PREFETCH
from refcomp.jit_cpu.rules.costs import LATENCY, pieces, trips
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Direct, Handle, Options, Schedule, Stage, is_fixed, require, steps
from refcomp.schedule.library.contractions import Contraction, integer_product
from refcomp.schedule.library.patterns import axis_of, producer
from refcomp.spec.addresses import shape_at
from refcomp.spec.dtypes import I8, I32, U8
from refcomp.spec.expr import variables
from refcomp.spec.instructions import x86
from refcomp.spec.ir import Instruction

DOTS, SATURATING = tuple(x86.exact_dots()), tuple(x86.saturating_dots())
"""The instructions, quickest first. In each, B has a row of terms for each lane."""
FEW_ROWS = 16
"""Fewer do not pay for packing an operand at each call."""
TILES = 6
"""How many register tiles the tuner may choose from."""


def _channels_last(stage: Stage, options: Options) -> Contraction:
    """The stage as a product whose activations are contiguous along the terms, and whose result along the columns."""
    found = integer_product(stage, batched=True)
    require(all(loop.var in found.right.indices for loop in found.batch), "it is a convolution in groups")
    require(len(found.columns) == 1, "its columns are not one loop")
    (column,), term, axes = found.columns, stage.reduce[-1], stage.indexing(found.right) or ()
    require(is_fixed(column, *stage.reduce) and trips(*stage.loops), "its weights have no fixed size")
    along = found.left.indices[-1] == term.var and stage.store.indices[-1] == column.var
    require(along and term in axes and column in axes, "its channels are not last")
    require(found.right.buffer.name in options.constants or trips(*found.rows) >= FEW_ROWS, "it has too few rows")
    return found


def _in_pairs(stage: Stage, target: CpuTarget) -> tuple[Contraction, Instruction] | None:
    """A product whose every step takes two terms, with the instruction for it. `tensorize` checks the arithmetic."""
    if [load.dtype for load in stage.loads] != [U8, I8, U8, I8] or len(stage.reduce) != 1 or not stage.spatial:
        return None
    (*rows, column), (left, right, *_) = stage.spatial, stage.loads
    is_matrix = is_fixed(column, *stage.reduce) and len(right.indices) == 2 and right.indices[1] == column.var
    is_matrix = is_matrix and trips(*stage.loops) > 0 and stage.reduce[0].var in variables(right.indices[0])
    dot = next((dot for dot in SATURATING if dot.feature in target.features), None)
    found = Contraction(stage, left, right, (), tuple(loop for loop in rows if trips(loop) > 1), (column,))
    return (found, dot) if dot and is_matrix else None


def _instruction(found: Contraction, target: CpuTarget) -> Instruction:
    """The quickest that takes these operands. The activations are not padded, so it must divide their channels."""
    terms = trips(found.stage.reduce[-1])

    def fits(dot: Instruction) -> bool:
        a, b, _ = dot.body.params
        return dot.feature in target.features and found.fits(a.dtype, b.dtype) and terms % shape_at(b, {})[1] == 0

    reason = f"no instruction sums {terms} products of {found.left.dtype} by {found.right.dtype}"
    return require(next(filter(fits, DOTS), None), reason)


def _tiles(rows: int, vectors: int, registers: int) -> list[tuple[int, int]]:
    """The rows and vectors of each tile that fits, with a row of weights beside it, quickest first."""

    def cycles(tile: tuple[int, int]) -> float:
        parts = list(product(pieces(rows, tile[0]), pieces(vectors, tile[1])))
        time = sum(max(LATENCY, high * wide / 2) + (high + wide) / 4 for high, wide in parts)
        return time * 1.04 ** len(set(parts))  # each ragged tile is more code

    sizes = product(range(1, min(rows, 14) + 1), range(1, min(vectors, 8) + 1))
    return sorted(((high, wide) for high, wide in sizes if (high + 1) * wide <= registers), key=cycles)


def _pack(gemm: Direct, found: Contraction, dot: Instruction, width: int) -> Handle:
    """Copy the weights in the order of use: `width` columns at a time, with one instruction's terms side by side."""
    sch, (left, right, _), (column,) = gemm.sch, dot.body.params, found.columns
    lanes, depth = shape_at(right, {})
    pack = sch.cache_read(gemm.block, found.right.buffer.name, "global")
    if trips(column) % lanes and (padded := gemm.pad(column, lanes)):
        sch.compute_inline(pack)
        pack = padded
    if found.left.dtype is not left.dtype:  # the activations are widened once, by their padding if they have any
        pad = producer(sch.func, found.left.buffer)
        copy = sch.get_block(pad.name) if pad else sch.cache_read(gemm.block, found.left.buffer.name, "global")
        gemm.widen(copy, left.dtype)
    gemm.widen(pack, right.dtype)
    loops, k, n = sch.get_loops(pack), axis_of(found.right, found.stage.reduce[-1]), axis_of(found.right, column)
    batch = [axis_of(found.right, loop) for loop in found.batch]
    window = [axis for axis in range(len(loops)) if axis not in (k, n, *batch)]
    (step, term), (panel, lane) = sch.split(loops[k], [None, depth]), sch.split(loops[n], [None, width])
    sch.reorder(*(loops[axis] for axis in batch), panel, *(loops[axis] for axis in window), step, lane, term)
    steps.block_layout(sch, pack, [*batch, n, *window, k], {n: width, k: depth})
    return pack


def integer_dots(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A register tile of instructions, which read the activations in place and the weights in panels."""
    paired = _in_pairs(stage, target)
    found, dot = paired or (plain := _channels_last(stage, options), _instruction(plain, target))
    (column,), down, per_step = found.columns, found.rows[-1:], 2 if paired else 1
    lanes, depth = shape_at(weights := dot.body.params[1], {})
    vectors = math.ceil(trips(column) / lanes)
    free = target.registers - (4 if paired else 3 if depth == 2 else 1)  # less a broadcast, two products, and ones
    high, wide = options.knob("tile", _tiles(trips(*down), vectors, free)[:TILES])
    gemm = Direct(sch, stage)
    pack = _pack(gemm, found, dot, wide * lanes)
    tile = [row for loop in down for row in gemm.split(loop, high)]
    tile += [*gemm.split(column, wide, lanes), *gemm.split(stage.reduce[-1], depth // per_step)]
    batch, panels = gemm.handles(found.batch), gemm[column]
    rows = gemm.handles(loop for loop in stage.spatial if loop not in (column, *found.batch))
    # Weights that stay in L2 are read again for each row of tiles. Larger ones pass once, a panel at a time.
    panel_bytes = trips(*stage.reduce) * per_step * wide * lanes * weights.dtype.bytes
    fits = panel_bytes * vectors / wide <= target.l2_bytes / 8
    panels_first = not (options.knob("rows first", [fits, not fits]) and rows)
    gemm.arrange(tile, [*batch, panels, *rows] if panels_first else [*batch, *rows, panels])
    gemm.vectorize_epilogue(column)
    sch.vectorize(gemm.instruction_kernel(dot.name, 2)[-1])
    if panels_first and found.right.buffer.name in options.constants:
        share = math.ceil(wide * lanes * I32.bytes / trips(*map(sch.get, rows)))  # of the next panel, for each step
        sch.annotate(gemm.steps[-1], PREFETCH, (steps.result_of(sch, pack).name, share, panel_bytes))
    shared = [*batch, panels] if panels_first and vectors >= 4 * wide else gemm.outer
    use_threads(sch, shared, trips(*stage.loops) * per_step / lanes / depth)
    return gemm.describe(f"{dot.name} on tiles of {high} by {wide * lanes}")
