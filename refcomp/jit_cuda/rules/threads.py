"""Rules that need no tiles: a thread for each output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import gcd

from refcomp.analysis.dependence import carried_dependence
from refcomp.jit_cuda.launch import MAX_REPEATS
from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads, in_parts, terms_last
from refcomp.jit_cuda.target import MAX_THREADS, Gpu
from refcomp.schedule.library import Handle, Options, Schedule, Stage, is_fixed, most, require, steps, volume
from refcomp.schedule.library.contractions import fusable
from refcomp.schedule.library.patterns import epilogue, serial_nests, stage_named
from refcomp.spec.access import accesses, update_of
from refcomp.spec.dtypes import F64, HALVES
from refcomp.spec.expr import variables
from refcomp.spec.ir import WARP, Alloc, Body, For, Stmt, allocated, inner, statements_of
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
LAUNCH = 1 << 12
"""One block takes about as long over this many iterations as a launch does to start."""


def sums_in_halves(stage: Stage) -> bool:
    """Whether a reduction rounds to 16 bits. It keeps its order: every other term of 6e4, -6e4, 6e4, ... overflows."""
    return stage.rounds and stage.store.buffer.dtype in HALVES


def thread_per_sum(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread sums one output, or shares it if they are few or long, and applies the elementwise stage after it."""
    require(stage.reduce, "not a reduction")
    require(volume(stage.loops) and volume(stage.spatial) > 1, "it has nothing to share out")
    steps.inline_copies(sch, stage.name)
    regroups = update_of(stage.store) and not options.strict and not sums_in_halves(stage)
    names, parts = [stage.name], min(volume(stage.reduce) // SHARE**2, 2 * BUSY // SHARE // volume(stage.spatial))
    if regroups and parts > 2:  # too few sums to fill the card
        names.insert(0, in_parts(sch, stage, 1 << (volume(stage.reduce) // parts).bit_length() - 1, 0))
    parted = (require(stage_named(sch.func, name), "its parts are not plain nests") for name in names)
    return "; then ".join(_bind_sums(sch, each, bool(regroups), options) for each in parted)


def _bind_sums(sch: Schedule, stage: Stage, regroups: bool, options: Options) -> str:
    block, after = sch.get_block(stage.name), epilogue(sch.func, stage)
    last = sch.get_block(after.name) if after else sch.cache_write(block, 0, "local")
    terms = volume(stage.reduce)
    # Threads share a sum to fill the card, or to keep its chains short. Their number is a power of two, from 4 up.
    chains = terms // CHAIN if stage.rounds and stage.store.buffer.dtype is not F64 else 0
    per_sum = min(terms // SHARE, max(BUSY // volume(stage.spatial), chains), 2 * WARP)
    per_sum = 1 << per_sum.bit_length() - 1 if per_sum > 3 and regroups else 1
    threads = min(volume(stage.spatial), max(2 * BLOCK // per_sum, 16)) if per_sum > 1 else _threads(stage.spatial)
    threads = options.knob("threads", [threads, *(n for n in SIZES if n * per_sum <= MAX_THREADS)])
    grid, thread = _bind_outputs(sch, sch.get_loops(last), threads, stacks=per_sum == 1)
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
    # The loops fuse, so neighbours may lie in two rows: an access that is contiguous across those is still one.
    tail = fusable(stage.spatial)[-1]
    run = volume(loop for loop in tail if is_fixed(loop) or len(stage.loops) == 1)
    widths = [access_width(stage.store.buffer.dtype), *(2 * access_width(load.dtype) for load in stage.loads)]
    width = 1 if stage.reduce else gcd(run, *widths)  # one store, and up to two loads of each operand
    while width > 1 and volume(stage.loops) < BUSY * width:
        width //= 2
    threads = options.knob("threads", [_threads(stage.spatial), *SIZES])
    bind_blocks(sch, _bind_outputs(sch, spatial, threads, width)[0])
    return f"{threads} threads a block" + f", {width} elements each" * (width > 1)


def _bind_outputs(
    sch: Schedule, loops: Sequence[Handle], threads: int, width: int = 1, stacks: bool = True
) -> tuple[list[Handle], Handle]:
    """Give each thread `width` outputs. Returns the loops that are left for the grid, and the threads' loop.

    Rows whose length is a size do not fuse. If they are short, a block `stacks` several, and a warp goes along each.
    """
    *outer, row = loops = steps.collapse(sch, loops)
    if not (stacks and outer and threads > WARP and most(sch.get(row)) <= 2 * BLOCK * width):
        *grid, thread = bind_threads(sch, loops, {"threadIdx.x": threads}, width)[: len(loops) + 1]
        return grid, thread
    outer[-1], warp = sch.split(outer[-1], [None, threads // WARP])
    sch.bind(warp, "threadIdx.y")
    return outer, bind_threads(sch, [row], {"threadIdx.x": WARP}, width)[1]


def independent_loops(sch: Schedule) -> str:
    """Give threads to whatever is independent in the `serial_nests`."""
    names = [name for nest in serial_nests(sch.func) for name in _bind_independent(sch, nest, True)]
    require(names, "it found none, so one thread runs the serial loops")
    return f"{', '.join(dict.fromkeys(names))} on threads"


def _independent(sch: Schedule, nest: For) -> list[For]:
    """The outermost loops of a perfect nest that carry no dependence, once any that can have moved out to join them."""
    chain = [nest]
    while len(chain[-1].body) == 1 and isinstance(loop := chain[-1].body[0], For):
        chain.append(loop)
    free = [loop for loop in chain if not carried_dependence(sch.func, loop)]
    lead = [loop for loop, place in zip(free, chain, strict=False) if loop is place]
    if volume(free) > volume(lead):  # as a scan's columns are, or a scatter's
        with suppress(ScheduleError):
            for attempt in (sch.copy(), sch):
                order = [attempt.get_loop(x.var.name) for x in sorted(chain, key=lambda loop: loop not in free)]
                attempt.reorder(*order)
                moved = list(map(attempt.get, order[: len(free)]))
                require(not any(carried_dependence(attempt.func, loop) for loop in moved), "they carry it there")
            return moved
    return lead


def _bind_independent(sch: Schedule, nest: Stmt, alone: bool) -> Iterator[str]:
    """Give threads the outermost loops of a nest that carry no dependence, and blocks too if it is a launch `alone`.

    Loops around a shared array become the blocks, and threads go to the nests within. It yields each part's name.
    """
    loops = _independent(sch, nest) if isinstance(nest, For) else []
    handles, within = [sch.get_loop(loop.var.name) for loop in loops], loops[-1].body if loops else inner(nest)
    if alone and loops and any(buffer.scope == "shared" for buffer in allocated(loops[-1])):
        bind_blocks(sch, steps.collapse(sch, handles))
        yield from (name for part in within for name in _bind_independent(sch, part, False))
    elif volume(loops) > 1:
        with suppress(ScheduleError):
            threads = _threads(loops) if alone else min(volume(loops), BLOCK)
            *grid, thread = bind_threads(sch, handles, {"threadIdx.x": threads})
            _unroll_for_registers(sch, thread)
            if alone:
                bind_blocks(sch, grid)
            elif is_fixed(last := sch.get(grid[-1])) and most(last) <= SHARE:  # so that a thread's loads overlap
                sch.unroll(grid[-1])
            yield loops[0].var.name
    elif isinstance(nest, For | Alloc):
        # Only a block's barrier or a launch's end can part a serial loop's iterations.
        launches = isinstance(nest, For) and most(nest) <= MAX_REPEATS and _widest(within) >= LAUNCH
        once = isinstance(nest, For) and len(nest.body) == 1 and most(nest) == 1
        for part in inner(sch.get(handles[0]) if handles else nest):
            yield from _bind_independent(sch, part, alone and (once or launches))


def _widest(body: Body) -> int:
    """The most iterations that any nest among some statements has."""
    return max(((most(x) if isinstance(x, For) else 1) * _widest(inner(x)) for x in body), default=1)


def _unroll_for_registers(sch: Schedule, thread: Handle) -> None:
    """A thread's own array stays in registers only if its indices are constants."""
    own = allocated(loop := sch.get(thread))
    moved = variables(at for access in accesses(loop) if access.buffer in own for at in access.indices)
    short = [x for x in statements_of(loop.body, For) if x.var in moved and is_fixed(x) and most(x) <= SHARE]
    steps.unroll(sch, [sch.get_loop(x.var.name) for x in short])


def _threads(loops: Sequence[For]) -> int:
    """The size of a block. Small ones spread a few outputs over more multiprocessors."""
    outputs = volume(loops)
    return min(outputs, BLOCK if outputs >= BUSY else 2 * WARP)
