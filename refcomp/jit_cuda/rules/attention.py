"""Hopper's rule for FlashAttention (Dao et al., 2022), whose tiles and online softmax the graph has written out.

Each warpgroup keeps the scores and sums of 64 queries in its registers.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from math import ceil

from refcomp.graph.expansions.flash_attention import PARTS
from refcomp.jit_cuda.rules.gemm import bind_fragment
from refcomp.jit_cuda.rules.hopper import RESERVED_BYTES, bind_grid, copy_tile, pipeline
from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads
from refcomp.jit_cuda.rules.tiles import ROUNDS
from refcomp.jit_cuda.target import MAX_EXTENTS, Gpu
from refcomp.lowering.edit import loops_around, touched
from refcomp.schedule.library import Handle, Options, Schedule, is_fixed, most, require, steps, volume
from refcomp.spec.addresses import footprint
from refcomp.spec.dtypes import HALVES, DType
from refcomp.spec.expr import Load, variables
from refcomp.spec.fragments import HOLDERS
from refcomp.spec.instructions.mma import DEPTH_BYTES, WIDTHS, wgmma_name
from refcomp.spec.instructions.shuffle import rows_name
from refcomp.spec.ir import WARPGROUP, Block, Func, If, Store, loaded, statements_of, written
from refcomp.support.errors import ScheduleError

MOST_GROUPS, SMALL_BYTES = 3, 16 << 10
L2_BYTES = 32 << 20
"""How much of L2 the keys and values of the running blocks may take."""


@dataclass(frozen=True)
class Attention:
    """The blocks of a tiled attention. `others` work on the scores, the sums and the online softmax's state.

    The first `depth` loops pick a tile of queries, and the next one around `keys` and `values` picks their tile.
    """

    queries: Block
    keys: Block
    values: Block
    scores: Block
    sums: Block
    result: Block
    others: tuple[Block, ...]
    depth: int


def tiled_attention(func: Func) -> Attention | None:
    """A func as a tiled attention, if it is one nest with two products of 16-bit tiles, of which three are fetched."""
    blocks, params = statements_of(func, Block), set(func.params)
    if len(func.body) != 1:
        return None
    fetches = [x for x in blocks if loaded(x) <= params and _is_half(x)]
    results = [x for x in blocks if written(x) & params][-1:]  # any before it store the online softmax's state
    products = [x for x in blocks if x.reduce_axes and sum(y.dtype in HALVES for y in loaded(x)) == 2]
    named = *fetches, *products, *results
    if (len(fetches), len(products), len(results), len(set(named))) != (3, 2, 1, 6):
        return None
    queries, keys, values, scores, sums, result = named
    others = tuple(block for block in blocks if block not in named)
    depth = len(loops_around(func, queries)) - 3
    fed = written(queries) | written(keys) <= loaded(scores) and written(values) <= loaded(sums)
    # Past the tile of queries: a fetch has the step along the keys and two loops of its own. A product has the step,
    # the warpgroup and three. The result has the warpgroup and two.
    depths = [len(loops_around(func, x)) - depth for x in (keys, values, scores, sums, result)]
    by_warpgroup = all(len(loops_around(func, x)) - len(x.reduce_axes) >= depth + 3 for x in others)
    single = all(len(written(x)) == 1 for x in named)
    matches = depth > 0 and fed and depths == [3, 3, 5, 5, 3] and by_warpgroup and single
    return Attention(queries, keys, values, scores, sums, result, others, depth) if matches else None


def flash_attention(found: Attention, gpu: Gpu, options: Options, sch: Schedule) -> str:
    """A block takes a tile of queries, and the keys and values stream past them."""
    require(not options.strict, ROUNDS)
    fetches = [sch.get_block(block.name) for block in (found.queries, found.keys, found.values)]
    queries, keys, values = (steps.result_of(sch, fetch) for fetch in fetches)
    *grid, step, _, _ = sch.get_loops(fetches[1])
    places = (found.queries, 0), (found.scores, 1), (found.result, 0)
    groups = [sch.get_loops(sch.get_block(block.name))[found.depth + at] for block, at in places]
    require((count := most(sch.get(groups[0]))) <= MOST_GROUPS, "a tile of queries needs too many warpgroups")
    size, length = max(footprint(keys) + footprint(values), 1), max(most(sch.get(step)), 1)
    require((room := gpu.shared_bytes - RESERVED_BYTES - footprint(queries)) >= size, "its tiles do not fit")
    # A result that is only copied out goes by way of shared memory, so that whole rows are stored.
    staged = [sch.get_block(x.name) for x in found.others if written(x) == loaded(found.result) and _is_half(x)]
    spare = room - count * sum(footprint(steps.result_of(sch, block)) for block in staged)
    staged *= spare >= min(length, 2) * size and options.knob("staged", [True, False])
    for block in (*fetches, *staged):
        sch.set_scope(block, 0, "shared")
        sch.swizzle(block, 0)
    keep_in_fragments(sch, found, "wgmma")
    # wgmma's operand orders: Q and K run along their terms (k), the weights are in registers (r), V along columns (n).
    for product, orders in ((found.scores, "kk"), (found.sums, "rn")):
        _multiply(sch, sch.get_block(product.name), keys.dtype, orders)
    bind_softmax(sch, found, "wgmma")
    if staged:
        copy_tile(sch, sch.get_block(found.result.name), "store")
    fetch_by(sch, fetches[0], {"threadIdx.x": WARPGROUP})  # they are fetched once, so each warpgroup fetches its own
    for loop in groups:
        sch.bind(loop, "threadIdx.y")
    most_stages = min((spare if staged else room) // size, length)
    how = _stream(sch, fetches[1:], [*grid, step], count, most_stages, gpu, options)
    return f"{queries.shape[0]}x{keys.shape[0]} tiles, {how}"


def _stream(
    sch: Schedule, fetches: list[Handle], loops: list[Handle], groups: int, room: int, gpu: Gpu, options: Options
) -> str:
    """Pipeline the last of some loops, with `room` for so many stages, and give the others to blocks."""
    (*grid, step), size = loops, sum(footprint(steps.result_of(sch, fetch)) for fetch in fetches)
    outer, head_bytes = [sch.get(loop) for loop in grid], size * max(most(sch.get(step)), 1)
    fits = is_fixed(*outer) or volume(outer[:-1]) <= MAX_EXTENTS["blockIdx.y"]  # a block with mbarriers cannot stride
    # Small tiles leave room for several blocks on a multiprocessor, which hide each other's waits with no producer.
    producer = options.knob("producer", [large := fits and size > SMALL_BYTES, not large])
    stages = options.knob("stages", range(min(room, 3 if producer and groups == 1 else 2), 0, -1))
    if producer:
        engines = [copy_tile(sch, fetch, "load") for fetch in fetches]
        bind_grid(sch, block_order(sch, grid, step, head_bytes, gpu.processors, options))
        return pipeline(sch, step, stages, engines)
    for fetch in fetches:
        fetch_by(sch, fetch, {"threadIdx.y": groups, "threadIdx.x": WARPGROUP})
    if stages > 1:
        sch.pipeline(step, stages)
    bind_blocks(sch, steps.collapse(sch, block_order(sch, grid, step, head_bytes, 0, options)))
    return f"{stages} stages"


def keep_in_fragments(sch: Schedule, found: Attention, scope: str) -> None:
    """Put the scores, the sums and the online softmax's state in registers."""
    for handle in (sch.get_block(block.name) for block in (found.scores, found.sums, *found.others)):
        for at, buffer in enumerate(touched(sch.get(handle), writes=True)):
            if buffer.scope == "global" and buffer not in sch.func.params:
                sch.set_scope(handle, at, scope)


def bind_softmax(sch: Schedule, found: Attention, scope: str) -> None:
    """Give all work but the products and the fetches to the threads that hold its elements."""
    staged = any(buffer.scope == "shared" for buffer in loaded(sch.get(sch.get_block(found.result.name))))
    for block in (*found.others, *[found.result] * (not staged)):
        loops = sch.get_loops(sch.get_block(block.name))
        if _exchanges(block):
            _shuffle(sch, loops[-2], scope)
            continue
        for _ in block.reduce_axes:
            sch.unroll(loops.pop())
        bind_fragment(sch, loops[-2:], 1 if most(sch.get(loops[-1])) == PARTS else 2, scope)


def fetch_by(sch: Schedule, fetch: Handle, threads: Mapping[str, int]) -> None:
    width = access_width(steps.result_of(sch, fetch).dtype)
    sch.unroll(bind_threads(sch, sch.get_loops(fetch)[-2:], threads, width)[0])


def block_order(
    sch: Schedule, grid: list[Handle], step: Handle, head_bytes: int, processors: int, options: Options
) -> list[Handle]:
    """The loops that give the tiles of queries to blocks, which are persistent if the `processors` are given.

    One head's keys and values take `head_bytes`.
    """
    loops, extent = [sch.get(loop) for loop in grid], sch.get(step).extent
    skips = [stmt.condition for stmt in sch.get(step).body if isinstance(stmt, If)]
    varying = [at for at, loop in enumerate(loops) if loop.var in variables([extent, *skips])]
    if processors and not varying and is_fixed(*loops):
        # Persistent blocks: the producer fetches the next tile's keys while the consumers store the last one's result.
        least = ceil((tiles := volume(loops)) / processors)
        turns = options.knob("turns", [*(n for n in range(least, least + least // 16 + 1) if n and tiles % n == 0), 1])
        if turns > 1:
            turn, blocks = sch.split(sch.fuse(*grid), [turns, None])
            sch.reorder(blocks, turn)
            grid = [blocks]
    elif varying[-1:] == [len(grid) - 1] and (fixed := len(list(takewhile(is_fixed, loops[-2::-1])))):
        # A head's longest tile comes first. So do those of as many heads as fit in L2, and short ones come last.
        heads, fit = volume(loops[-1 - fixed : -1]), options.knob("section", [L2_BYTES, L2_BYTES // 2, 0]) // head_bytes
        if section := max((n for n in range(2, fit + 1) if heads % n == 0), default=0):
            outer, inner = sch.split(sch.fuse(*grid[-1 - fixed : -1]), [None, section])
            sch.reorder(grid[-1], inner)
            grid = [*grid[: -1 - fixed], outer, grid[-1], inner]
    return grid


def _is_half(block: Block) -> bool:
    return all(buffer.dtype in HALVES for buffer in written(block))


def _exchanges(block: Block) -> bool:
    """Whether a block copies each element from another column, and so from another thread's registers."""
    match block.body:
        case (Store(indices=(*_, column), value=Load(indices=(*_, source))),):
            return column != source
    return False


def _shuffle(sch: Schedule, rows: Handle, scope: str) -> None:
    """Exchange values among the four threads that hold a row, which are one or two lanes apart."""
    if most(sch.get(rows)) > (height := HOLDERS[scope] // 2):
        fragment, rows = sch.split(rows, [None, height])
        sch.unroll(fragment)
    with suppress(ScheduleError):
        sch.tensorize(rows, rows_name(1, scope))
        return
    sch.tensorize(rows, rows_name(2, scope))


def _multiply(sch: Schedule, block: Handle, dtype: DType, orders: str) -> None:
    """Compute a product by wgmma. `orders` has a letter for how each operand is held."""
    i, j, k = sch.get_loops(block)[-3:]
    columns = most(sch.get(j))
    width = require(max((n for n in WIDTHS if columns % n == 0), default=0), f"no wgmma has {columns} columns")
    left, j = sch.split(j, [None, width])
    term, k = sch.split(k, [None, DEPTH_BYTES // dtype.bytes])
    sch.reorder(term, left, i, j, k)
    steps.unroll(sch, [term, left])
    sch.tensorize(i, wgmma_name(width, dtype, orders))
