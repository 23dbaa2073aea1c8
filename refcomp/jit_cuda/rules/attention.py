"""Hopper's rule for FlashAttention (Dao et al., 2022), whose tiles and online softmax the graph has written out.

Each warpgroup keeps the scores and sums of 64 queries in its registers.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from refcomp.graph.expansions.flash_attention import PARTS
from refcomp.jit_cuda.rules.hopper import RESERVED_BYTES, bind_fragment, bind_grid, copy_tile, pipeline
from refcomp.jit_cuda.rules.loops import access_width, bind_threads
from refcomp.jit_cuda.rules.tiles import ROUNDS
from refcomp.jit_cuda.target import Gpu
from refcomp.lowering.edit import loops_around, touched
from refcomp.schedule.library import Handle, Options, Schedule, most, require
from refcomp.spec.addresses import footprint
from refcomp.spec.dtypes import F32, HALVES, DType
from refcomp.spec.expr import Load
from refcomp.spec.instructions.mma import DEPTH_BYTES, WIDTHS, wgmma_name
from refcomp.spec.ir import WARPGROUP, Block, Func, Store, loaded, statements_of, written
from refcomp.support.errors import ScheduleError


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
    fetches = [x for x in blocks if loaded(x) <= params and all(y.dtype in HALVES for y in written(x))]
    results = [x for x in blocks if written(x) & params]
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
    """A block takes a tile of queries, and its producer streams the keys and values past them."""
    require("sm_90a" in gpu.features, "the card has no wgmma")
    require(not options.strict, ROUNDS)
    # wgmma's operand orders: Q and K run along their terms (k), the weights are in registers (r), V along columns (n).
    fetches, products = (found.queries, found.keys, found.values), {found.scores: "kk", found.sums: "rn"}
    handles = {block: sch.get_block(block.name) for block in (*fetches, *products, *found.others, found.result)}
    (queries,), (keys,), (values,) = map(written, fetches)
    dtype, depth = keys.dtype, found.depth
    *grid, step, _, _ = sch.get_loops(handles[found.keys])
    places = (found.queries, depth), (found.scores, depth + 1), (found.result, depth)
    groups = [sch.get_loops(handles[block])[at] for block, at in places]
    require(most(sch.get(groups[0])) <= 2, "a tile of queries needs more than two warpgroups")
    room = (gpu.shared_bytes - RESERVED_BYTES - footprint(queries)) // max(footprint(keys) + footprint(values), 1)
    require(room >= 1, "its tiles do not fit in shared memory")
    stages = options.knob("stages", range(min(room, 3, max(most(sch.get(step)), 1)), 0, -1))
    for block in fetches:
        sch.set_scope(handles[block], 0, "shared")
        sch.swizzle(handles[block], 0)
    for handle in (handles[block] for block in (*products, *found.others)):
        for at, buffer in enumerate(touched(sch.get(handle), writes=True)):
            if buffer.scope != "wgmma":
                sch.set_scope(handle, at, "wgmma")
    for block, orders in products.items():
        _multiply(sch, handles[block], dtype, orders)
    swaps = [block for block in found.others if _exchanges(block)]
    for block in swaps:
        _shuffle(sch, sch.get_loops(handles[block])[-2])
    engines = [copy_tile(sch, handles[block], "load") for block in (found.keys, found.values)]
    loops = sch.get_loops(handles[found.queries])[-2:]  # they are fetched once, so each warpgroup fetches its own
    sch.unroll(bind_threads(sch, loops, {"threadIdx.x": WARPGROUP}, access_width(dtype))[0])
    for block in (block for block in (*found.others, found.result) if block not in swaps):
        loops = sch.get_loops(handles[block])
        for _ in block.reduce_axes:
            sch.unroll(loops.pop())
        bind_fragment(sch, loops[-2:], 1 if most(sch.get(loops[-1])) == PARTS else 2)
    for loop in groups:
        sch.bind(loop, "threadIdx.y")
    bind_grid(sch, grid)
    return f"{queries.shape[0]}x{keys.shape[0]} tiles, {pipeline(sch, step, stages, engines)}"


def _exchanges(block: Block) -> bool:
    """Whether a block copies each element from another column, and so from another thread's registers."""
    match block.body:
        case (Store(indices=(*_, column), value=Load(indices=(*_, source))),):
            return column != source
    return False


def _shuffle(sch: Schedule, rows: Handle) -> None:
    """Exchange values among the four threads that hold a row, which are one or two lanes apart."""
    with suppress(ScheduleError):
        sch.tensorize(rows, f"shuffle_rows_1_{F32}")
        return
    sch.tensorize(rows, f"shuffle_rows_2_{F32}")


def _multiply(sch: Schedule, block: Handle, dtype: DType, orders: str) -> None:
    """Compute a product by wgmma. `orders` has a letter for how each operand is held."""
    i, j, k = sch.get_loops(block)[-3:]
    require((width := most(sch.get(j))) in WIDTHS, f"no wgmma has {width} columns")
    term, k = sch.split(k, [None, DEPTH_BYTES // dtype.bytes])
    sch.reorder(term, i, j, k)
    sch.unroll(term)
    sch.tensorize(i, wgmma_name(width, dtype, orders))
