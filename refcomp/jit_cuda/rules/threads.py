"""Rules that need no tiles: a thread for each output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from refcomp.analysis.dependence import carried_dependence
from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads, terms_last
from refcomp.jit_cuda.target import MAX_THREADS, Gpu
from refcomp.schedule.library import Options, Schedule, Stage, most, require, steps, volume
from refcomp.schedule.library.patterns import epilogue, serial_nests
from refcomp.spec.access import update_of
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
    steps.inline_copies(sch, stage.name)
    last = sch.get_block(after.name) if after else sch.cache_write(block, 0, "local")
    terms = volume(stage.reduce)
    # Threads share a sum to fill the card, or to keep its chains short. Their number is a power of two, from 4 up.
    per_sum = min(terms // SHARE, max(BUSY // volume(stage.spatial), terms // CHAIN), 2 * WARP)
    regroups = update_of(stage.store) and not options.strict and not sums_in_halves(stage)
    per_sum = 1 << per_sum.bit_length() - 1 if per_sum > 3 and regroups else 1
    threads = min(volume(stage.spatial), max(2 * BLOCK // per_sum, 16)) if per_sum > 1 else _threads(stage.spatial)
    threads = options.knob("threads", [threads, *(n for n in SIZES if n * per_sum <= MAX_THREADS)])
    *grid, thread = bind_threads(sch, sch.get_loops(last), {"threadIdx.x": threads})
    sch.compute_at(block, thread)
    if per_sum > 1:
        along = steps.collapse(sch, sch.get_loops(block)[-len(stage.reduce) :])[-1]
        sch.bind(sch.split(along, [None, per_sum])[1], "threadIdx.y")
    bind_blocks(sch, grid)
    return f"{threads} sums a block" + f", {per_sum} threads each" * (per_sum > 1)


def thread_per_output(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread computes one element, or a few neighbours where there are very many."""
    require(volume(stage.spatial) > 1, "it has nothing to share out")
    spatial, _ = terms_last(sch, stage)
    width = min(access_width(access.buffer.dtype) for access in stage.accesses)
    if stage.reduce or volume(stage.loops) < BUSY * width or most(stage.loops[-1]) % width:
        width = 1
    threads = options.knob("threads", [_threads(stage.spatial), *SIZES])
    loops = bind_threads(sch, spatial, {"threadIdx.x": threads}, width)
    bind_blocks(sch, loops[: -2 if width > 1 else -1])
    return f"{threads} threads a block" + f", {width} elements each" * (width > 1)


def independent_loops(sch: Schedule) -> str:
    """Give threads to whatever is independent in the `serial_nests`."""
    names = [name for nest in serial_nests(sch.func) for name in _bind_independent(sch, nest, True)]
    require(names, "it found none, so one thread runs the serial loops")
    return f"{', '.join(names)} on threads"


def _bind_independent(sch: Schedule, nest: Stmt, alone: bool) -> Iterator[str]:
    """Give threads the outermost loops of a nest that carry no dependence, and blocks too if it is a launch `alone`.

    It yields the first loop's name in each such part.
    """
    loops: list[For] = []
    body: Body = (nest,)
    while len(body) == 1 and isinstance(loop := body[0], For) and not carried_dependence(sch.func, loop):
        loops, body = [*loops, loop], loop.body
    if volume(loops) > 1:
        with suppress(ScheduleError):
            handles = [sch.get_loop(loop.var.name) for loop in loops]
            threads = _threads(loops) if alone else min(volume(loops), BLOCK)
            *grid, _ = bind_threads(sch, handles, {"threadIdx.x": threads})
            bind_blocks(sch, grid * alone)
            yield loops[0].var.name
    elif isinstance(nest, For):  # only a block's threads can meet at a barrier between this loop's iterations
        for part in nest.body:
            yield from _bind_independent(sch, part, alone and len(nest.body) == 1 and most(nest) == 1)


def _threads(loops: Sequence[For]) -> int:
    """The size of a block. Small ones spread a few outputs over more multiprocessors."""
    outputs = volume(loops)
    return min(outputs, BLOCK if outputs >= BUSY else 2 * WARP)
