"""Rules that need no tiles: a block for each row of a reduction, and a thread for each output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from refcomp.analysis.dependence import carried_dependence
from refcomp.jit_cuda.rules.loops import bind_blocks, fuse_runs, inline_copies, share_out
from refcomp.jit_cuda.target import MAX_THREADS, WARP, Gpu
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.schedule import Schedule
from refcomp.schedule.patterns import Stage, epilogue, most, row_group, volume
from refcomp.schedule.rules import require
from refcomp.spec.access import update_of
from refcomp.spec.backend import Options
from refcomp.spec.errors import ScheduleError
from refcomp.spec.ir import Body, For, Stmt

BLOCK = 256
"""The threads of an ordinary block."""
BUSY = 1 << 16
"""About as many threads as keep a card busy."""


def block_per_row(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """The threads of a block share a row's sums. Stages that work on the same rows, as in softmax, join them."""
    group, depth = row_group(sch.func, stage)
    sums = [each for each in group if each.reduce]
    require(sums, "not a reduction")
    require(all(update_of(each.store) for each in sums), "its terms cannot be taken in parts")
    require(not options.strict, "threads would change the order of its terms, which strict forbids")
    terms, outputs = max(volume(each.reduce) for each in sums), max(volume(each.spatial) for each in sums)
    require(terms >= WARP and outputs > 0, "its rows are short")
    contiguous = all(each.stride(load, each.reduce[-1]) in (0, 1) for each in sums for load in each.loads)
    require(contiguous or terms > 4 * outputs, "neighbouring threads would read far apart")
    alone = len(group) == 1
    require(alone or outputs == volume(stage.loops[:depth]), "a row has several sums")
    blocks = [sch.get_block(each.name) for each in group]
    if alone:
        inline_copies(sch, stage.name)
        named = dict(zip(stage.loops, sch.get_loops(blocks[0]), strict=True))
        sch.reorder(*(named[loop] for loop in (*stage.spatial, *stage.reduce)))
        depth = len(stage.spatial)
    rows = fuse_runs(sch, sch.get_loops(blocks[-1])[:depth]) or [sch.add_unit_loop(sch.get_loops(blocks[-1])[0])]
    for block in blocks[-2::-1]:
        sch.compute_at(block, rows[-1])
    wanted = min(terms // 4, max(BLOCK, BUSY // outputs), MAX_THREADS)
    threads = max(WARP, 1 << wanted.bit_length() - 1)
    for block in blocks:
        if loops := sch.get_loops(block)[len(rows) :]:
            share_out(sch, loops, {"threadIdx.x": threads})
    bind_blocks(sch, rows)
    return f"{threads} threads a row, for {', '.join(each.name for each in group)}"


def thread_per_sum(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread sums one output in a register, in the order written, and applies the elementwise stage after it."""
    require(stage.reduce, "not a reduction")
    require(volume(stage.loops) and volume(stage.spatial) > 1, "it has nothing to share out")
    block, after = sch.get_block(stage.name), epilogue(sch.func, stage)
    inline_copies(sch, stage.name)
    last = sch.get_block(after.name) if after else sch.cache_write(block, 0, "local")
    *grid, thread = share_out(sch, sch.get_loops(last), {"threadIdx.x": _threads(stage.spatial)})
    sch.compute_at(block, thread)
    bind_blocks(sch, grid)
    return f"{_threads(stage.spatial)} threads a block"


def thread_per_output(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread computes one element, or a few neighbours where there are very many."""
    require(volume(stage.spatial) > 1, "it has nothing to share out")
    named = dict(zip(stage.loops, sch.get_loops(sch.get_block(stage.name)), strict=True))
    if stage.reduce:
        sch.reorder(*(named[loop] for loop in (*stage.spatial, *stage.reduce)))
    width = WIDEST // max([stage.store.buffer.dtype.bytes, *(load.dtype.bytes for load in stage.loads)])
    if stage.reduce or volume(stage.loops) < BUSY * width or most(stage.loops[-1]) % width:
        width = 1
    loops = share_out(sch, [named[loop] for loop in stage.spatial], {"threadIdx.x": _threads(stage.spatial)}, width)
    bind_blocks(sch, loops[: -2 if width > 1 else -1])
    return f"{_threads(stage.spatial)} threads a block" + f", {width} elements each" * (width > 1)


def independent_loops(sch: Schedule, nest: Stmt, alone: bool) -> Iterator[str]:
    """Give threads the outermost loops of any nest that carry no dependence, and blocks too if it is a launch `alone`.

    It yields the first loop's name in each such part.
    """
    loops: list[For] = []
    body: Body = (nest,)
    while len(body) == 1 and isinstance(loop := body[0], For) and not carried_dependence(sch.func, loop):
        loops, body = [*loops, loop], loop.body
    if volume(loops) > 1:
        with suppress(ScheduleError):
            handles = [sch.get_loop(loop.var.name) for loop in loops]
            *grid, _ = share_out(sch, handles, {"threadIdx.x": _threads(loops) if alone else min(volume(loops), BLOCK)})
            bind_blocks(sch, grid * alone)
            yield loops[0].var.name
    elif isinstance(nest, For):
        for part in nest.body:
            yield from independent_loops(sch, part, alone and len(nest.body) == 1 and most(nest) == 1)


def _threads(loops: Sequence[For]) -> int:
    outputs = volume(loops)
    return min(outputs, BLOCK if outputs >= BUSY else 2 * WARP)
