"""Hopper's rule for FlashAttention: a warpgroup keeps each strip's scores and sums in its registers."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from refcomp.graph.expansions.flash_attention import PARTS
from refcomp.jit_cuda.codegen.vectors import WIDEST
from refcomp.jit_cuda.rules.hopper import bind_grid, by_holder, move_tile
from refcomp.jit_cuda.rules.loops import share_out
from refcomp.jit_cuda.target import Gpu
from refcomp.lowering.edit import loops_around, touched
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import most
from refcomp.schedule.library.rules import require
from refcomp.spec.addresses import footprint
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import F32, HALVES, DType
from refcomp.spec.expr import Load
from refcomp.spec.instructions.mma import DEPTH_BYTES, WIDTHS, wgmma_name
from refcomp.spec.ir import WARPGROUP, Block, Func, Store, loaded, statements_of, written
from refcomp.support.errors import ScheduleError


@dataclass(frozen=True)
class Attention:
    """The blocks of a tiled attention. `others` work on the scores, the sums and the online softmax's state.

    The first `depth` loops pick a band of queries, and the next one around `keys` and `values` picks their tile.
    """

    queries: Block
    keys: Block
    values: Block
    scores: Block
    sums: Block
    result: Block
    others: tuple[Block, ...]
    depth: int


def flash_attention(func: Func) -> Attention | None:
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
    depths = [len(loops_around(func, x)) - depth for x in (keys, values, scores, sums, result)]
    in_strips = all(len(loops_around(func, x)) - len(x.reduce_axes) >= depth + 3 for x in others)
    single = all(len(written(x)) == 1 for x in named)
    matches = depth > 0 and fed and depths == [3, 3, 5, 5, 3] and in_strips and single
    return Attention(queries, keys, values, scores, sums, result, others, depth) if matches else None


def strips(sch: Schedule, found: Attention, gpu: Gpu, options: Options) -> str:
    """A block takes a band of queries, and its producer streams the keys and values past them."""
    require("sm_90a" in gpu.features, "the card has no wgmma")
    require(not options.strict, "a tensor core rounds in its own way, which strict forbids")
    fetches, products = (found.queries, found.keys, found.values), {found.scores: "kk", found.sums: "rn"}
    handles = {block: sch.get_block(block.name) for block in (*fetches, *products, *found.others, found.result)}
    (queries,), (keys,), (values,) = map(written, fetches)
    dtype, depth = keys.dtype, found.depth
    *grid, turn, _, _ = sch.get_loops(handles[found.keys])
    places = (found.queries, depth), (found.scores, depth + 1), (found.result, depth)
    groups = [sch.get_loops(handles[block])[at] for block, at in places]
    require(most(sch.get(groups[0])) <= 2, "a band has more than two strips")
    room = (gpu.shared_bytes - 1024 - footprint(queries)) // max(footprint(keys) + footprint(values), 1)
    require(room >= 1, "its tiles do not fit in shared memory")
    stages = options.knob("stages", range(min(room, 3, max(most(sch.get(turn)), 1)), 0, -1))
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
    engines = [move_tile(sch, handles[block], "load", dtype) for block in (found.keys, found.values)]
    loops = sch.get_loops(handles[found.queries])[-2:]
    sch.unroll(share_out(sch, loops, {"threadIdx.x": WARPGROUP}, WIDEST // dtype.bytes)[0])
    for block in (block for block in (*found.others, found.result) if block not in swaps):
        loops = sch.get_loops(handles[block])
        for _ in block.reduce_axes:
            sch.unroll(loops.pop())
        by_holder(sch, loops[-2:], 1 if most(sch.get(loops[-1])) == PARTS else 2)
    for loop in groups:
        sch.bind(loop, "threadIdx.y")
    bind_grid(sch, grid)
    sch.pipeline(turn, stages, producer=True)
    return f"{queries.shape[0]}x{keys.shape[0]} tiles, {stages} stages by {' and '.join(dict.fromkeys(engines))}"


def _exchanges(block: Block) -> bool:
    """Whether a block copies each element from another column, and so from another thread's registers."""
    match block.body:
        case (Store(indices=(*_, column), value=Load(indices=(*_, source))),):
            return column != source
    return False


def _shuffle(sch: Schedule, rows: Handle) -> None:
    with suppress(ScheduleError):
        sch.tensorize(rows, f"shuffle_rows_1_{F32}")
        return
    sch.tensorize(rows, f"shuffle_rows_2_{F32}")


def _multiply(sch: Schedule, block: Handle, dtype: DType, orders: str) -> None:
    i, j, k = sch.get_loops(block)[-3:]
    require((width := most(sch.get(j))) in WIDTHS, f"no wgmma has {width} columns")
    term, k = sch.split(k, [None, DEPTH_BYTES // dtype.bytes])
    sch.reorder(term, i, j, k)
    sch.unroll(term)
    sch.tensorize(i, wgmma_name(width, dtype, orders))
