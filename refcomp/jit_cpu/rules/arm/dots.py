"""The rule for 8-bit convolutions and matrix products: a product of two packed matrices, by SMLAD or SDOT.

The weights are reordered and padded once. The other operand is gathered, a few output pixels at a time, into a small
buffer from which all the output channels are then computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refcomp.jit_cpu.rules.costs import count, operations
from refcomp.jit_cpu.rules.moves import use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library import patterns
from refcomp.schedule.library.patterns import Contraction, Stage
from refcomp.schedule.library.rules import require, require_int32_sum, result_of
from refcomp.spec.backend import Options
from refcomp.spec.expr import Const, Load, substitute
from refcomp.spec.instructions.arm import SDOT, SMLAD, SMLAD_1X4, SMLAD_2X2, Dot
from refcomp.spec.ir import For
from refcomp.spec.node import find

SHAPES: dict[Dot, dict[tuple[int, int], float]] = {
    SMLAD: {(3, 2): 8.7, (2, 2): 6.8, (1, 4): 7},
    SMLAD_2X2: {(3, 2): 10.7, (4, 2): 14.6, (2, 2): 8.6, (1, 8): 22},
    SMLAD_1X4: {(1, 4): 21},
    SDOT: {(4, 16): 22, (8, 8): 25, (8, 4): 17, (1, 32): 13},
}
"""The tiles of rows by columns that fit in the registers, and the instructions that one step along the terms takes."""
KILOBYTE = 0.08
"""The share of a layer's time that a microcontroller's flash is worth: for code, and for wider or padded weights."""
FEW_STEPS = 8
"""A row of so many words can stay in a Cortex-M's registers while the columns go by."""
UNROLLED_INSTRUCTIONS = 180
UNROLLED_COPIES = 32
SHORT_EPILOGUE = 4
UNROLLED_EPILOGUE = 80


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
    rows, columns, terms = count(*found.rows), count(*found.columns), count(*found.stage.reduce)
    dot, height, width, unroll = tile
    passes = math.ceil(terms / dot.depth / unroll)
    ragged = [bool(rows % height), bool(math.ceil(columns / dot.lanes) * dot.lanes % width)]
    tiles = (rows / height + 0.3 * ragged[0]) * (columns / width + 0.3 * ragged[1])
    time = tiles * (passes * (unroll * step + 6) + 15) + (0 if _in_place(found, tile) else 2 * rows * terms)
    if passes == 1 and finishing <= SHORT_EPILOGUE and not target.has_vectors:
        time *= 1.25  # LLVM then works on one sum after another, and spills the operands that they share
    packed = math.ceil(columns / width) * width * passes * unroll * dot.depth * dot.right.bytes
    code = (unroll * step + height * width * finishing / 2 + 40) * 2 * 1.6 ** sum(ragged)
    size = packed - columns * terms * found.right.dtype.bytes + code
    return time * (1 + size / 1024 * KILOBYTE / (1 if target.bare_metal else 64))


def _tiles(found: Contraction, finishing: int, target: CpuTarget) -> list[Tile]:
    """The tiles of each instruction whose operands hold the values, cheapest first. A sum ends in `finishing` steps."""
    rows, columns = count(*found.rows), count(*found.columns)
    costs: dict[Tile, float] = {}
    for dot, shapes in SHAPES.items():
        fits = dot.left.holds(found.left.dtype) and dot.right.holds(found.right.dtype)
        if dot.feature not in target.features or not fits or columns == 1 < dot.lanes:
            continue
        steps = math.ceil(count(*found.stage.reduce) / dot.depth)
        if dot is SMLAD and steps <= FEW_STEPS and finishing <= SHORT_EPILOGUE and 1 < columns <= 128:
            costs[Tile(dot, 1, 2, steps)] = 0
        for (height, width), step in shapes.items():
            for unroll in range(1, min(int(UNROLLED_INSTRUCTIONS / step), steps) + 1):
                tile = Tile(dot, min(height, rows), min(width, columns + -columns % dot.lanes), unroll)
                cost = _cost(found, tile, step, finishing, target)
                costs[tile] = min(cost, costs.get(tile, cost))
    return sorted(costs, key=costs.__getitem__)


def _in_place(found: Contraction, tile: Tile) -> bool:
    """Whether the instruction can read the rows where they are."""
    stage, left = found.stage, found.left
    along = (stage.indexing(left) or [None])[-1]
    whole = along is not None and along in stage.reduce and count(along) == count(*stage.reduce)
    return whole and count(*stage.reduce) % (tile.dot.depth * tile.unroll) == 0 and left.dtype is tile.dot.left


def _oriented(stage: Stage, options: Options) -> Contraction:
    """The stage as a product whose right factor is the weights: a constant, or else the one without a window."""
    found = patterns.contraction(stage)
    require(found and not found.batch, "it is not a matrix product, or a convolution in one group")
    assert found
    require_int32_sum(found)
    ranks = [(x.buffer.name in options.constants, stage.indexing(x) is not None) for x in (found.left, found.right)]
    found = found.swapped() if ranks[0] > ranks[1] else found
    fixed = all(isinstance(loop.extent, Const) for loop in stage.loops if loop not in found.rows[:1])
    require(fixed and count(*stage.loops) and count(*stage.reduce) > 1, "its rows have one term, or no fixed number")
    return found


def _renumber(sch: Schedule, block: Any, buffer: str) -> None:
    """Make a block's axes the indices at which it touches a buffer."""
    node = sch.get(block)
    access = next(x for x in (node.body[0], *find(node.body, Load)) if x.buffer.name == buffer)
    axes = [axis.var for axis in node.axes]
    sch.transform_block_layout(block, lambda *at: substitute(access.indices, dict(zip(axes, at, strict=True))))


def _as_matrices(sch: Schedule, found: Contraction, tile: Tile) -> list[Any]:
    """Make the block a padded matrix product. Returns the blocks that give its two operands, and that take its sums."""
    stage, after = found.stage, patterns.epilogue(sch.func, found.stage)
    pad = patterns.producer(sch.func, found.left.buffer)

    def flat(*groups: Sequence[For]) -> Callable[..., Any]:
        def indices(*at: Any) -> list[Any]:
            value = {axis.value: each for axis, each in zip(stage.block.axes, at, strict=True)}
            return [sum(value[x.var] * count(*group[n + 1 :]) for n, x in enumerate(group)) for group in groups]

        return indices

    block, terms = sch.get_block(stage.name), [loop for loop in stage.reduce if count(loop) > 1]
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
        _renumber(sch, copy, result_of(sch, owner).name)
    sch.pad_einsum(block, [1, tile.dot.lanes, tile.dot.depth * tile.unroll])
    for at, copy in enumerate(copies[:2]):  # where padding made a second copy, one is enough
        if (reader := sch.get_consumers(copy)[0]) is not block:
            sch.compute_inline(copy)
            copies[at] = reader
    if (reader := sch.get_consumers(block)[0]) is not copies[2]:
        sch.compute_inline(reader)
    return copies


def _gather(sch: Schedule, gather: Any, found: Contraction, tile: Tile, target: CpuTarget) -> None:
    """Copy a tile's rows by the loops of the window, unrolled from the inside."""
    dot, extents = tile.dot, [count(loop) for loop in found.stage.reduce if count(loop) > 1]
    terms, last = math.prod(extents), extents.pop()
    run = max(n for n in range(1, UNROLLED_COPIES + 1) if last % n == 0)
    extents += [last // run, run] if run < last else [last]
    runs = [math.prod(extents[at:]) for at in range(len(extents))]
    first = next(at for at, run in enumerate(runs) if run <= UNROLLED_COPIES)
    if not target.has_vectors and (first == 0 or runs[first] % dot.depth == 0):  # for loads of two rows at once
        height, depth = tile.height, dot.depth
        sch.transform_layout(gather, ("write", 0), lambda m, k: (m // height, k // depth, m % height, k % depth))
    along = sch.get_loops(gather)[-1]
    if count(sch.get(along)) > terms:
        along, _ = sch.loop_partition(along, [terms, None])
    loops = sch.split(along, extents) if len(extents) > 1 else [along]
    if not target.has_vectors or extents[-1] < 8:
        for loop in loops[first:]:
            sch.unroll(loop)
    else:
        sch.vectorize(loops[-1])


def dot_product(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Convolutions in any layout, and matrix products, of small integers."""
    found, after = _oriented(stage, options), patterns.epilogue(sch.func, stage)
    finishing = operations(after) if after else 0
    tiles = _tiles(found, finishing, target)
    require(tiles, f"no instruction multiplies {found.left.dtype} by {found.right.dtype}")
    tile = options.knob("tile", tiles)
    (dot, height, width, unroll), block = tile, sch.get_block(stage.name)
    in_place = _in_place(found, tile) and not patterns.producer(sch.func, found.left.buffer)
    gather, pack, finish = _as_matrices(sch, found, tile)
    for copy, dtype in ((gather, dot.left), (pack, dot.right)):
        if result_of(sch, copy).dtype is not dtype:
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
    last = sch.get_loops(finish)[-2:]
    if not target.has_vectors:  # a channel's constants serve all its rows
        sch.reorder(*last[::-1])
    else:
        sch.vectorize(last.pop())
    first = sch.get_loops(sch.decompose_reduction(block, passes))[2:]
    for loop in [*first, step, row, column, *(last if finishing <= UNROLLED_EPILOGUE else ())]:
        sch.unroll(loop)
    sch.tensorize(lane, dot.name)
    if not target.bare_metal:
        use_threads(sch, [rows], count(*stage.loops) / 16)
    elif (height, width) == (1, 2):
        sch.unroll(sch.split(columns, [math.ceil(count(sch.get(columns)) / 8), None])[1])
    return str(tile)
