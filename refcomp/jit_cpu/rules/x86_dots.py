"""The rule for x86's integer dot products: convolutions with channels last and matrix products, by VNNI or pmaddwd."""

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
from refcomp.spec.dtypes import I32
from refcomp.spec.instructions import x86
from refcomp.spec.ir import Instruction

DOTS = tuple(x86.records())
"""The instructions, quickest first. In each, B has a row of terms for each lane."""
FEW_ROWS = 16
"""Fewer do not pay for packing an operand at each call."""
TILES = 6
"""How many register tiles the tuner may choose from."""


def _channels_last(stage: Stage, options: Options) -> Contraction:
    """The stage as a product whose activations are contiguous along the terms, and whose result along the columns."""
    found = integer_product(stage)
    require(len(found.columns) == 1, "its columns are not one loop")
    (column,), term, axes = found.columns, stage.reduce[-1], stage.indexing(found.right) or ()
    require(is_fixed(column, *stage.reduce) and trips(*stage.loops), "its weights have no fixed size")
    along = found.left.indices[-1] == term.var and stage.store.indices[-1] == column.var
    require(along and term in axes and column in axes, "its channels are not last")
    require(found.right.buffer.name in options.constants or trips(*found.rows) >= FEW_ROWS, "it has too few rows")
    return found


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
    if padded := gemm.pad(column, lanes):
        sch.compute_inline(pack)
        pack = padded
    if found.left.dtype is not left.dtype:  # the activations are widened once, by their padding if they have any
        pad = producer(sch.func, found.left.buffer)
        copy = sch.get_block(pad.name) if pad else sch.cache_read(gemm.block, found.left.buffer.name, "global")
        gemm.widen(copy, left.dtype)
    gemm.widen(pack, right.dtype)
    loops, k, n = sch.get_loops(pack), axis_of(found.right, found.stage.reduce[-1]), axis_of(found.right, column)
    window = [axis for axis in range(len(loops)) if axis not in (k, n)]
    (step, term), (panel, lane) = sch.split(loops[k], [None, depth]), sch.split(loops[n], [None, width])
    sch.reorder(panel, *(loops[axis] for axis in window), step, lane, term)
    steps.block_layout(sch, pack, [n, *window, k], {n: width, k: depth})
    return pack


def integer_dots(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A register tile of instructions, which read the activations in place and the weights in panels."""
    found = _channels_last(stage, options)
    dot, (column,), down = _instruction(found, target), found.columns, found.rows[-1:]
    lanes, depth = shape_at(weights := dot.body.params[1], {})
    vectors = math.ceil(trips(column) / lanes)
    free = target.registers - 1 - (depth == 2)  # less a broadcast, and pmaddwd's products
    high, wide = options.knob("tile", _tiles(trips(*down), vectors, free)[:TILES])
    gemm = Direct(sch, stage)
    pack = _pack(gemm, found, dot, wide * lanes)
    tile = [row for loop in down for row in gemm.split(loop, high)]
    tile += [*gemm.split(column, wide, lanes), *gemm.split(stage.reduce[-1], depth)]
    rows, panels = gemm.handles(loop for loop in stage.spatial if loop is not column), gemm[column]
    # Weights that stay in L2 are read again for each row of tiles. Larger ones pass once, a panel at a time.
    panel_bytes = trips(*stage.reduce) * wide * lanes * weights.dtype.bytes
    fits = panel_bytes * vectors / wide <= target.l2_bytes / 8
    rows_first = options.knob("rows first", [fits, not fits])
    gemm.arrange(tile, [*rows, panels] if rows_first else [panels, *rows])
    gemm.vectorize_epilogue(column)
    sch.vectorize(gemm.instruction_kernel(dot.name, 2)[-1])
    if gemm.outer[0] is panels and found.right.buffer.name in options.constants:
        share = math.ceil(wide * lanes * I32.bytes / trips(*map(sch.get, rows)))  # of the next panel, for each step
        sch.annotate(gemm.steps[-1], PREFETCH, (steps.result_of(sch, pack).name, share, panel_bytes))
    enough_panels = gemm.outer[0] is panels and vectors >= 4 * wide
    use_threads(sch, [panels] if enough_panels else gemm.outer, trips(*stage.loops) / lanes / depth)
    return gemm.describe(f"{dot.name} on tiles of {high} by {wide * lanes}")
