"""The rule for Arm's integer dot products: 8-bit convolutions and matrix products, by SMLAD or SDOT.

It is a partial im2col, as in CMSIS-NN (Lai, Suda and Chandra, 2018). The weights are reordered and padded once. The
windows of a few output pixels are gathered into a small buffer, from which all their channels are then computed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from refcomp.jit_cpu.rules.costs import operations, trips
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Im2col, Options, Schedule, Stage, is_fixed, require, steps
from refcomp.schedule.library.contractions import COLUMN, ROW, TERM, Contraction, integer_product
from refcomp.schedule.library.patterns import private_producer, producer, ready_epilogue
from refcomp.spec.expr import Load, substitute
from refcomp.spec.instructions.arm import SDOT, SMLAD, SMLAD_1X4, SMLAD_2X2, Dot
from refcomp.spec.node import find

SHAPES: dict[Dot, dict[tuple[int, int], float]] = {
    SMLAD: {(3, 2): 8.7, (2, 2): 6.8, (1, 4): 7},
    SMLAD_2X2: {(3, 2): 10.7, (4, 2): 16.1, (2, 2): 8.6, (1, 8): 22},
    SMLAD_1X4: {(1, 4): 21},
    SDOT: {(4, 16): 22, (8, 8): 25, (8, 4): 17, (1, 32): 13},
}
"""The tiles of rows by columns that fit in the registers, and the instructions that one step along the terms takes."""
KILOBYTE = 0.08
"""The share of a layer's time that a microcontroller's flash is worth: for code, and for wider or padded weights."""
FEW_STEPS = 8
"""A row of so many words can stay in the general registers while the columns go by."""
UNROLLED_INSTRUCTIONS, UNROLLED_COPIES, UNROLLED_EPILOGUE = 180, 32, 80
"""The most that is written out: of the micro-kernel, of the gather, and of the epilogue's operations."""
SHORT_EPILOGUE = 4


class Tile(NamedTuple):
    """`height` rows by `width` columns of sums, with `unroll` steps of `dot` in each pass of the innermost loop."""

    dot: Dot
    height: int
    width: int
    unroll: int

    def __str__(self) -> str:
        return f"{self.dot.name} on tiles of {self.height} by {self.width}, unrolled {self.unroll} times"


def _cost(found: Contraction, tile: Tile, step: float, finishing: int, target: CpuTarget) -> float:
    """About how many instructions a layer takes, with a surcharge for its size."""
    rows, columns, terms = trips(*found.rows), trips(*found.columns), trips(*found.stage.reduce)
    dot, height, width, unroll = tile
    passes = math.ceil(terms / dot.depth / unroll)
    ragged = [bool(rows % height), bool(math.ceil(columns / dot.lanes) * dot.lanes % width)]
    tiles = (rows / height + 0.3 * ragged[0]) * (columns / width + 0.3 * ragged[1])
    time = tiles * (passes * (unroll * step + 6) + 15) + (0 if _in_place(found, tile) else 2 * rows * terms)
    if passes == 1 and finishing <= SHORT_EPILOGUE and not target.has_vectors:
        time *= 1.25  # LLVM then works on one sum after another, and spills the operands that they share
    packed = math.ceil(columns / width) * width * passes * unroll * dot.depth * dot.right.bytes
    code = (unroll * step + height * width * finishing / 2 + 40) * 2 * 1.6 ** sum(ragged)  # a ragged edge is a copy
    size = packed - columns * terms * found.right.dtype.bytes + code
    return time * (1 + size / 1024 * KILOBYTE / (1 if target.bare_metal else 64))


def _tiles(found: Contraction, finishing: int, target: CpuTarget) -> list[Tile]:
    """The tiles of each instruction whose operands hold the values, cheapest first. A sum ends in `finishing` steps."""
    rows, columns = trips(*found.rows), trips(*found.columns)
    costs: dict[Tile, float] = {}
    for dot, shapes in SHAPES.items():
        if dot.feature not in target.features or not found.fits(dot.left, dot.right) or columns == 1 < dot.lanes:
            continue
        depth = math.ceil(trips(*found.stage.reduce) / dot.depth)
        if dot is SMLAD and depth <= FEW_STEPS and finishing <= SHORT_EPILOGUE and 1 < columns <= 128:
            costs[Tile(dot, 1, 2, depth)] = 0  # the whole window stays in registers, which nothing beats
        for (height, width), step in shapes.items():
            for unroll in range(1, min(int(UNROLLED_INSTRUCTIONS / step), depth) + 1):
                tile = Tile(dot, min(height, rows), min(width, columns + -columns % dot.lanes), unroll)
                cost = _cost(found, tile, step, finishing, target)
                costs[tile] = min(cost, costs.get(tile, cost))
    return sorted(costs, key=costs.__getitem__)


def _in_place(found: Contraction, tile: Tile) -> bool:
    """Whether the instruction can read the rows where they are."""
    stage, left = found.stage, found.left
    along = (stage.indexing(left) or [None])[-1]
    whole = along is not None and along in stage.reduce and trips(along) == trips(*stage.reduce)
    return whole and trips(*stage.reduce) % (tile.dot.depth * tile.unroll) == 0 and left.dtype is tile.dot.left


def _weights_right(stage: Stage, options: Options) -> Contraction:
    """The stage as a product whose right factor is the weights: a constant, or else the one without a window."""
    found = integer_product(stage)
    ranks = [(x.buffer.name in options.constants, stage.indexing(x) is not None) for x in (found.left, found.right)]
    found = found.swapped() if ranks[0] > ranks[1] else found
    fixed = is_fixed(*(loop for loop in stage.loops if loop not in found.rows[:1]))
    require(fixed and trips(*stage.loops) and trips(*stage.reduce) > 1, "its rows have one term, or no fixed number")
    return found


def _inline_neighbours(gemm: Im2col, after: Stage | None) -> None:
    """Store neither a padded image nor one of int32 sums, whatever else the stages before and after read."""
    sch = gemm.sch
    if pad := private_producer(sch.func, gemm.found.left.buffer):
        sch.compute_inline(pad.name)
    if after:  # it takes the place of the copy out, so its axes must become the matmul's rows and columns
        sch.compute_inline(gemm.finish)
        gemm.finish = sch.get_block(after.name)
        block = sch.get(gemm.finish)
        sums = next(load for load in find(block, Load) if load.buffer == steps.result_of(sch, gemm.block))
        axes = [axis.var for axis in block.axes]
        sch.transform_block_layout(gemm.finish, lambda *at: substitute(sums.indices, dict(zip(axes, at, strict=True))))


def _gather(gemm: Im2col, tile: Tile, target: CpuTarget) -> None:
    """Copy the windows of each row of tiles, by the loops of the window, unrolled from the inside."""
    sch, gather, extents = gemm.sch, gemm.operands[0], [trips(loop) for loop in gemm.found.axes[TERM]]
    sch.compute_at(gather, gemm.outer[0], preserve_unit_loops=True)
    terms, last = math.prod(extents), extents.pop()
    run = max(n for n in range(1, UNROLLED_COPIES + 1) if last % n == 0)
    extents += [last // run, run] if run < last else [last]
    first = next(at for at in range(len(extents)) if math.prod(extents[at:]) <= UNROLLED_COPIES)
    if not target.has_vectors and (first == 0 or math.prod(extents[first:]) % tile.dot.depth == 0):
        steps.block_layout(sch, gather, [0, 1], {0: tile.height, 1: tile.dot.depth})  # for loads of two rows at once
    along = sch.get_loops(gather)[-1]
    if trips(sch.get(along)) > terms:  # the zeros of the padding get a loop of their own
        along, _ = sch.loop_partition(along, [terms, None])
    loops = sch.split(along, extents) if len(extents) > 1 else [along]
    if target.has_vectors and extents[-1] >= 8:
        sch.vectorize(loops[-1])
    else:
        steps.unroll(sch, loops[first:])


def dot_product(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Convolutions in any layout, and matrix products, of small integers."""
    found, after = _weights_right(stage, options), ready_epilogue(sch.func, stage)
    finishing = operations(after)
    reason = f"no instruction multiplies {found.left.dtype} by {found.right.dtype}"
    dot, height, width, unroll = tile = options.knob("tile", require(_tiles(found, finishing, target), reason))
    in_place = _in_place(found, tile) and not producer(sch.func, found.left.buffer)
    gemm = Im2col(sch, found, [(ROW, TERM), (TERM, COLUMN)], [1, dot.lanes, dot.depth * unroll])
    gather, pack = gemm.operands
    _inline_neighbours(gemm, after)
    for block in (gather, gemm.block):
        sch.set_scope(block, 0, "local")
    gemm.widen(gather, dot.left)
    gemm.widen(pack, dot.right)
    sch.reorder(*sch.get_loops(pack)[::-1])  # weights usually lie with their columns last
    sch.transform_layout(  # panels, in which the last axis is one instruction's operand
        pack,
        ("write", 0),
        lambda k, n: (n // width, k // dot.depth, n % width // dot.lanes, dot.place(n % dot.lanes, k % dot.depth)),
    )
    row, column, lane, step, term = gemm.split_matmul([height], [width // dot.lanes, dot.lanes], [unroll, dot.depth])
    gemm.arrange([step, row, column, lane, term])
    (rows, columns), finish = gemm.outer, gemm.fuse_epilogue()
    if in_place:
        sch.compute_inline(gather)
    else:
        _gather(gemm, tile, target)
    if target.has_vectors:
        sch.vectorize(finish.pop())
    else:  # a channel's constants serve all its rows
        sch.reorder(*finish[::-1])
    steps.unroll(sch, finish if finishing <= UNROLLED_EPILOGUE else ())
    steps.unroll(sch, gemm.instruction_kernel(dot.name, 2))
    if not target.bare_metal:
        use_threads(sch, [rows], trips(*stage.loops) / 16)
    elif (height, width) == (1, 2):  # the loop over columns is the innermost that is left, so shorten it
        sch.unroll(sch.split(columns, [math.ceil(trips(sch.get(columns)) / 8), None])[1])
    return str(tile)
