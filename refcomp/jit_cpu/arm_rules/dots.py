"""The rule for 8-bit convolutions and matrix products: a product of two packed matrices, by SMLAD or SDOT.

The weights are reordered and padded once. The other operand is gathered, a few output pixels at a time, into a small
buffer from which all the output channels are then computed.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refcomp.jit_cpu.rules.costs import count
from refcomp.jit_cpu.rules.moves import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule, patterns
from refcomp.schedule.patterns import Contraction, Stage
from refcomp.schedule.rules import require
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import I32, DType
from refcomp.spec.expr import Const, Load, Op, substitute
from refcomp.spec.instructions.arm import SDOT, SMLAD, SMLAD_1X4, SMLAD_2X2, Dot
from refcomp.spec.ir import For
from refcomp.spec.node import find

SHAPES = {
    SMLAD: {(3, 2): 8.5, (2, 3): 8.5, (2, 2): 6, (1, 6): 9.5},
    SMLAD_2X2: {(4, 2): 13.8, (3, 2): 10.7, (2, 2): 8, (1, 8): 18.6},
    SMLAD_1X4: {(1, 6): 30},
    SDOT: {(4, 16): 20, (8, 8): 22, (8, 4): 14, (1, 32): 13},
}
"""The tiles of rows by columns that fit in the registers, and the instructions that one step along the terms takes."""
ROW_IN_REGISTERS = (SMLAD, 1, 2)
"""With up to FEW_STEPS steps, one row stays in registers while the columns go by."""
FEW_STEPS = 6
WIDENED_BYTES = 2048
"""How much flash a layer may spend to keep its weights in the form that SMLAD takes."""
UNROLLED_INSTRUCTIONS = 180
UNROLLED_COPIES = 32
TAIL = 1.03
"""A ragged tile is a second copy of the code, which must save this much."""


class Tile(NamedTuple):
    """`height` rows by `width` columns of sums, with `unroll` steps of `dot` in each pass of the innermost loop."""

    dot: Dot
    height: int
    width: int
    unroll: int


def _holds(wide: DType, narrow: DType) -> bool:
    return narrow.is_int and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


def _divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def _best_tile(found: Contraction, target: CpuTarget) -> Tile | None:
    rows, columns, terms = count(*found.rows), count(*found.columns), count(*found.stage.reduce)
    costs = {}
    for dot, shapes in SHAPES.items():
        fits = _holds(dot.left, found.left.dtype) and _holds(dot.right, found.right.dtype)
        widened = (dot.right.bytes - found.right.dtype.bytes) * columns * terms
        if dot.feature not in target.features or not fits or widened > WIDENED_BYTES or columns == 1 < dot.lanes:
            continue
        steps, padded = math.ceil(terms / dot.depth), columns + -columns % dot.lanes
        if dot is SMLAD and steps <= FEW_STEPS and columns > 1:
            return Tile(*ROW_IN_REGISTERS, steps)
        gathering = 0 if _in_place(found, dot) else 2 * rows * terms
        for (height, width), step in shapes.items():
            tiles = (rows / height + 0.3 * bool(rows % height)) * (padded / width + 0.3 * bool(padded % width))
            tiles *= TAIL ** (bool(rows % height) + bool(padded % width))
            for unroll in range(1, min(int(UNROLLED_INSTRUCTIONS / step), steps) + 1):
                if steps % unroll == 0 or (gathering and unroll * 8 <= steps):
                    cost = tiles * (math.ceil(steps / unroll) * (unroll * step + 4) + 15) + gathering
                    costs[Tile(dot, min(height, rows), min(width, padded), unroll)] = cost
    if t := os.environ.get("TILE"):
        name, *rest = t.split(",")
        return Tile(globals()[name], *map(int, rest))
    return min(costs, key=costs.__getitem__, default=None)


def _in_place(found: Contraction, dot: Dot) -> bool:
    """Whether the instruction can read the rows where they are."""
    stage, left = found.stage, found.left
    along = (stage.indexing(left) or [None])[-1]
    whole = along in stage.reduce and count(along) == count(*stage.reduce) and count(along) % dot.depth == 0
    return whole and left.dtype is dot.left


def _oriented(stage: Stage, options: Options) -> Contraction:
    """The stage as a product whose right factor is the weights: a constant, or else the one without a window."""
    found = patterns.contraction(stage)
    require(found and not found.batch, "it is not a matrix product, or a convolution in one group")
    assert found
    products = {node.dtype for node in find(stage.store.value, Op) if find(node, Load)}
    require(products == {I32} and found.left.buffer != found.right.buffer, "it is not an int32 sum over two arrays")
    require(all(isinstance(loop.extent, Const) and count(loop) for loop in stage.loops), "its sizes are not fixed")
    ranks = [(x.buffer.name in options.constants, stage.indexing(x) is not None) for x in (found.left, found.right)]
    return found.swapped() if ranks[0] > ranks[1] else found


def _renumber(sch: Schedule, block: Any, buffer: str) -> None:
    """Make a block's axes the indices at which it touches a buffer."""
    node = sch.get(block)
    access = next(x for x in (node.body[0], *find(node.body, Load)) if x.buffer.name == buffer)
    axes = [axis.var for axis in node.axes]
    sch.transform_block_layout(block, lambda *at: substitute(access.indices, dict(zip(axes, at, strict=True))))


def _result(sch: Schedule, block: Any) -> Any:
    return sch.get(block).body[0].buffer


def _as_matrices(sch: Schedule, found: Contraction, tile: Tile) -> list[Any]:
    """Make the block a padded matrix product. Returns the blocks that give its two operands, and that take its sums."""
    stage, after = found.stage, patterns.epilogue(sch.func, found.stage)
    pad = patterns.producer(sch.func, found.left.buffer)

    def flat(*groups: Sequence[For]) -> Callable[..., Any]:
        def indices(*at: Any) -> list[Any]:
            value = {axis.value: each for axis, each in zip(stage.block.axes, at, strict=True)}
            return [sum(value[x.var] * count(*group[n + 1 :]) for n, x in enumerate(group)) for group in groups]

        return indices

    block, terms = stage.name, [loop for loop in stage.reduce if count(loop) > 1]
    copies = [
        sch.reindex_cache_read(block, found.left.buffer.name, "local", flat(found.rows, terms)),
        sch.reindex_cache_read(block, found.right.buffer.name, "global", flat(terms, found.columns)),
        sch.reindex_cache_write(block, 0, "local", flat(found.rows, found.columns)),
    ]
    if pad and not pad.reduce and len(patterns.readers(sch.func, found.left.buffer)) == 1:
        sch.compute_inline(pad.name)
    if after:
        sch.compute_inline(copies[2])
        copies[2] = sch.get_block(after.name)
    sch.transform_block_layout(block, flat(found.rows, found.columns, terms))
    for copy, owner in zip(copies, [*copies[:2], block], strict=True):
        _renumber(sch, copy, _result(sch, owner).name)
    sch.pad_einsum(block, [1, tile.dot.lanes, tile.dot.depth * tile.unroll])
    neighbours = [*sch.get_producers(block), *sch.get_consumers(block)]
    for at, copy in enumerate(copies):
        if copy not in neighbours:  # a padded copy stands between them, and one copy is enough
            (between,) = (sch.get_consumers if at < 2 else sch.get_producers)(copy)[-1:]
            sch.compute_inline(copy if at < 2 else between)
            copies[at] = between if at < 2 else copy
    return copies


def _gather(sch: Schedule, gather: Any, found: Contraction, tile: Tile, target: CpuTarget) -> None:
    """Copy a tile's rows by the loops of the window, unrolled from the inside."""
    dot, extents = tile.dot, [count(loop) for loop in found.stage.reduce if count(loop) > 1]
    terms, last = math.prod(extents), extents.pop() if extents else 1
    run = _divisor(last, UNROLLED_COPIES)
    extents += [last // run, run] if run < last else [last]
    runs = [math.prod(extents[at:]) for at in range(len(extents))]
    first = next(at for at, run in enumerate(runs) if run <= UNROLLED_COPIES)
    if target.is_cortex_m and (first == 0 or runs[first] % dot.depth == 0):  # for loads of two rows at once
        height, depth = tile.height, dot.depth
        sch.transform_layout(gather, ("write", 0), lambda m, k: (m // height, k // depth, m % height, k % depth))
    along = sch.get_loops(gather)[-1]
    if count(sch.get(along)) > terms:
        along, _ = sch.loop_partition(along, [terms, None])
    loops = sch.split(along, extents) if len(extents) > 1 else [along]
    if target.is_cortex_m:
        for loop in loops[first:]:
            sch.unroll(loop)
    else:
        sch.vectorize(loops[-1])


def dot_product(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Convolutions in any layout, and matrix products, of small integers."""
    found = _oriented(stage, options)
    tile = _best_tile(found, target)
    require(tile, f"no instruction multiplies {found.left.dtype} by {found.right.dtype}")
    assert tile
    (dot, height, width, unroll), block = tile, sch.get_block(stage.name)
    in_place = _in_place(found, dot) and not patterns.producer(sch.func, found.left.buffer)
    gather, pack, finish = _as_matrices(sch, found, tile)
    for copy, dtype in ((gather, dot.left), (pack, dot.right)):
        if _result(sch, copy).dtype is not dtype:
            sch.widen(copy, 0, str(dtype))
    sch.transform_layout(
        pack,
        ("write", 0),
        lambda k, n: (n // width, k // dot.depth, n % width // dot.lanes, dot.place(n % dot.lanes, k % dot.depth)),
    )
    m, n, k = sch.get_loops(block)
    rows, row = sch.split(m, [None, height])
    columns, column, lane = sch.split(n, [None, width // dot.lanes, dot.lanes])
    passes, step, term = sch.split(k, [None, unroll, dot.depth])
    sch.reorder(rows, columns, passes, step, row, column, lane, term)
    sch.reverse_compute_at(finish, columns, preserve_unit_loops=True)
    if in_place:
        sch.compute_inline(gather)
    else:
        sch.compute_at(gather, rows, preserve_unit_loops=True)
        _gather(sch, gather, found, tile, target)
    down, across = sch.get_loops(finish)[-2:]
    if target.is_cortex_m:  # a channel's constants serve all its rows
        sch.reorder(across, down)
    sch.unroll(down)
    (sch.unroll if target.is_cortex_m else sch.vectorize)(across)
    for loop in (step, row, column):
        sch.unroll(loop)
    for loop in sch.get_loops(sch.decompose_reduction(block, passes))[2:]:
        sch.unroll(loop)
    sch.tensorize(lane, dot.name)
    if tile[:3] == ROW_IN_REGISTERS:
        sch.unroll(sch.split(columns, [None, _divisor(count(sch.get(columns)), 8)])[1])
    if not target.is_cortex_m:
        use_threads(sch, [rows], count(*stage.loops) / 16)
    return f"{dot.name} on tiles of {height} by {width}, unrolled {unroll} times"
