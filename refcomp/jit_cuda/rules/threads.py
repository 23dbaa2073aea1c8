"""Rules that need no tiles: a thread for each output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from refcomp.analysis.dependence import carried_dependence
from refcomp.jit_cuda.codegen.vectors import WIDEST
from refcomp.jit_cuda.rules.loops import bind_blocks, fuse_runs, inline_copies, share_out, terms_last
from refcomp.jit_cuda.target import MAX_THREADS, Gpu
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import Stage, epilogue, most, volume
from refcomp.schedule.library.rules import require
from refcomp.spec.access import update_of
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import HALVES
from refcomp.spec.ir import WARP, Body, For, Stmt
from refcomp.support.errors import ScheduleError

BLOCK = 256
"""The threads of an ordinary block."""
SIZES = (32, 64, 128, 256, 512)
"""The other sizes of a block that the tuner may try."""
SHARE = 16
"""The fewest terms that are worth a thread."""
CHAIN = 1 << 10
"""A thread that would add several times more terms than this shares them, since a long chain loses accuracy."""
BUSY = 1 << 16
"""About as many threads as keep a card busy."""


def sums_in_halves(stage: Stage) -> bool:
    """Whether a reduction rounds to 16 bits. It keeps its order: every other term of 6e4, -6e4, 6e4, ... overflows."""
    return stage.rounds and stage.store.buffer.dtype in HALVES


def thread_per_sum(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread sums one output, or shares it if they are few or long, and applies the elementwise stage after it."""
    require(stage.reduce, "not a reduction")
    require(volume(stage.loops) and volume(stage.spatial) > 1, "it has nothing to share out")
    block, after = sch.get_block(stage.name), epilogue(sch.func, stage)
    inline_copies(sch, stage.name)
    last = sch.get_block(after.name) if after else sch.cache_write(block, 0, "local")
    terms = volume(stage.reduce)
    helpers = min(terms // SHARE, max(BUSY // volume(stage.spatial), terms // CHAIN), 2 * WARP)
    regroups = update_of(stage.store) and not options.strict and not sums_in_halves(stage)
    helpers = 1 << helpers.bit_length() - 1 if helpers > 3 and regroups else 1
    threads = min(volume(stage.spatial), max(2 * BLOCK // helpers, 16)) if helpers > 1 else _threads(stage.spatial)
    threads = options.knob("threads", [threads, *(n for n in SIZES if n * helpers <= MAX_THREADS)])
    *grid, thread = share_out(sch, sch.get_loops(last), {"threadIdx.x": threads})
    sch.compute_at(block, thread)
    if helpers > 1:
        along = fuse_runs(sch, sch.get_loops(block)[-len(stage.reduce) :])[-1]
        sch.bind(sch.split(along, [None, helpers])[1], "threadIdx.y")
    bind_blocks(sch, grid)
    return f"{threads} sums a block" + f", {helpers} threads each" * (helpers > 1)


def thread_per_output(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread computes one element, or a few neighbours where there are very many."""
    require(volume(stage.spatial) > 1, "it has nothing to share out")
    spatial, _ = terms_last(sch, stage)
    width = WIDEST // max([stage.store.buffer.dtype.bytes, *(load.dtype.bytes for load in stage.loads)])
    if stage.reduce or volume(stage.loops) < BUSY * width or most(stage.loops[-1]) % width:
        width = 1
    threads = options.knob("threads", [_threads(stage.spatial), *SIZES])
    loops = share_out(sch, spatial, {"threadIdx.x": threads}, width)
    bind_blocks(sch, loops[: -2 if width > 1 else -1])
    return f"{threads} threads a block" + f", {width} elements each" * (width > 1)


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
