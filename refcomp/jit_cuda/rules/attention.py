"""Hopper's rule for the `attention` operator: a warpgroup keeps each strip's scores and sums in its registers."""

from __future__ import annotations

from refcomp.jit_cuda.rules.hopper import bind_grid, by_holder, move_tile
from refcomp.jit_cuda.rules.loops import share_out
from refcomp.jit_cuda.target import Gpu
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.patterns import most
from refcomp.schedule.rules import require
from refcomp.spec.addresses import footprint
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import F32, DType
from refcomp.spec.instructions.mma import DEPTH_BYTES, WIDTHS, wgmma_name
from refcomp.spec.ir import WARPGROUP, Block, Func, statements, statements_of
from refcomp.spec.ops.blocked import PARTS

_TILES = ("queries", "keys", "values")
_PRODUCTS = {"scores": "kk", "sums": "rn"}
_SUMS = ("peak", "total")


def is_attention(func: Func) -> bool:
    """Whether a func has the blocks of the operator."""
    return {*_TILES, *_PRODUCTS, *_SUMS} <= {stmt.name for stmt in statements_of(func, Block)}


def strips(sch: Schedule, gpu: Gpu, options: Options) -> str:
    """A block takes a band of queries, and its producer streams the keys and values past them."""
    require("sm_90a" in gpu.features, "the card has no wgmma")
    require(not options.strict, "a tensor core rounds in its own way, which strict forbids")
    blocks = {stmt.name: sch.get_block(stmt.name) for stmt in statements(sch.func) if isinstance(stmt, Block)}
    queries, keys, values = (sch.get(blocks[name]).body[0].buffer for name in _TILES)
    dtype = keys.dtype
    *grid, turn, _, _ = sch.get_loops(blocks["keys"])
    groups = [sch.get_loops(blocks[name])[len(grid) + (name == "scores")] for name in ("queries", "scores", "result")]
    require(most(sch.get(groups[0])) <= 2, "a band has more than two strips")
    room = (gpu.shared_bytes - 1024 - footprint(queries)) // (footprint(keys) + footprint(values))
    require(room >= 1, "its tiles do not fit in shared memory")
    stages = options.knob("stages", range(min(room, 3, max(most(sch.get(turn)), 1)), 0, -1))
    for name in _TILES:
        sch.set_scope(blocks[name], 0, "shared")
        sch.swizzle(blocks[name], 0)
    for name, block in blocks.items():
        for at, store in enumerate(sch.get(block).body if name not in (*_TILES, "result") else ()):
            if store.buffer.scope != "wgmma":
                sch.set_scope(block, at, "wgmma")
    for name, orders in _PRODUCTS.items():
        _multiply(sch, blocks.pop(name), dtype, orders)
    for name in [name for name in blocks if name.startswith("swap_")]:
        sch.tensorize(sch.get_loops(blocks.pop(name))[-2], f"shuffle_rows_{name[-1]}_{F32}")
    engines = [move_tile(sch, blocks.pop(name), "load", dtype) for name in ("keys", "values")]
    loops = sch.get_loops(blocks.pop("queries"))[-2:]
    sch.unroll(share_out(sch, loops, {"threadIdx.x": WARPGROUP}, WIDEST // dtype.bytes)[0])
    for name, block in blocks.items():
        loops = sch.get_loops(block)
        if name in _SUMS:
            sch.unroll(loops.pop())
        by_holder(sch, loops[-2:], 1 if most(sch.get(loops[-1])) == PARTS else 2)
    for loop in groups:
        sch.bind(loop, "threadIdx.y")
    bind_grid(sch, grid)
    sch.pipeline(turn, stages, producer=True)
    return f"{queries.shape[0]}x{keys.shape[0]} tiles, {stages} stages by {' and '.join(dict.fromkeys(engines))}"


def _multiply(sch: Schedule, block: Handle, dtype: DType, orders: str) -> None:
    i, j, k = sch.get_loops(block)[-3:]
    require((width := most(sch.get(j))) in WIDTHS, f"no wgmma has {width} columns")
    term, k = sch.split(k, [None, DEPTH_BYTES // dtype.bytes])
    sch.reorder(term, i, j, k)
    sch.unroll(term)
    sch.tensorize(i, wgmma_name(width, dtype, orders))
