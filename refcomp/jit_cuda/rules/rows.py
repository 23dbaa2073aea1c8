"""The rule for reductions and normalisations: the threads of a block share a row, and keep it in their registers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import ceil, gcd

from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads, in_parts, terms_last
from refcomp.jit_cuda.rules.threads import BLOCK, BUSY, SIZES, sums_in_halves
from refcomp.jit_cuda.target import MAX_THREADS, Gpu
from refcomp.schedule.library import Handle, Options, Schedule, Stage, is_fixed, most, require, steps, volume
from refcomp.schedule.library.contractions import fusable
from refcomp.schedule.library.patterns import stage_named
from refcomp.schedule.library.rows import RowGroup, fuse_rows, row_group
from refcomp.spec.access import update_of
from refcomp.spec.expr import ZERO, Buffer, Expr, Var, substitute
from refcomp.spec.ir import WARP, loaded
from refcomp.support.errors import ScheduleError

USUAL, KEPT = 32, 64
"""How many elements of a row one thread keeps in registers. It takes more where that keeps the block small."""
LONG = 1 << 16
"""A sum with more terms than this is shared by several blocks, if there are too few sums to fill a card."""
PART = 1 << 12
"""The fewest terms that are worth a block. Where most multiprocessors would be idle, a sum of four such is shared."""


def block_per_row(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """The threads of a block share a row's sums. Stages that work on the same rows, as in softmax, join them."""
    group = row_group(sch.func, stage)
    rows = volume(stage.loops[: group.depth])
    idle = rows < gpu.processors // 2 and any(volume(x.reduce) > 4 * PART for x in group.reductions)
    if idle or any(volume(each.spatial) != rows for each in group.reductions):
        group = RowGroup((stage,), group.depth)  # a row has several sums, as the parts of a very long one are
    sums = require(group.reductions, "not a reduction")
    require(all(update_of(each.store) for each in sums), "its terms cannot be taken in parts")
    require(not any(map(sums_in_halves, sums)), "a partial sum in 16 bits may overflow where the whole does not")
    require(not options.strict, "threads would change the order of its terms, which strict forbids")
    terms, outputs = _sizes(group)
    require(terms >= WARP and outputs > 0, "its rows are short")
    contiguous = all(each.stride(load, each.reduce[-1]) in (0, 1) for each in sums for load in each.loads)
    columns = [loop for loop in sums[0].spatial if most(loop) > 1][-1:]
    in_columns = volume(columns) >= WARP // 2
    require(contiguous or (terms > 4 * outputs and not in_columns), "neighbouring threads would read far apart")
    if len(group.stages) > 1:
        return _share_rows(sch, group, options)
    steps.inline_copies(sch, stage.name)
    names, parts = [stage.name], min(terms // (PART if idle else LONG // 4), 2 * BUSY // BLOCK // outputs)
    if contiguous and (idle or terms > LONG) and parts > 1:
        # Each of several blocks takes a partial sum, and a second launch adds those.
        names.insert(0, in_parts(sch, stage, ceil(terms / parts / MAX_THREADS) * MAX_THREADS, -1))
    return "; then ".join(_share_sum(sch, name, options) for name in names)


def thread_per_row(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """A thread takes a short row through all the stages that work on it, in its registers."""
    group = row_group(sch.func, stage)
    require(group.reductions and len(group.stages) > 2, "it starts no work on rows")
    within = [each.loops[group.depth :] for each in group.stages]
    require(all(is_fixed(*loops) and volume(loops) < WARP for loops in within), "its rows are long")
    require(volume(stage.loops[: group.depth]) > 1, "it has nothing to share out")
    blocks = [sch.get_block(each.name) for each in group.stages]
    threads = options.knob("threads", [BLOCK // 2, *SIZES])
    rows = bind_threads(sch, sch.get_loops(blocks[-1])[: group.depth], {"threadIdx.x": threads})
    fuse_rows(sch, blocks, rows)
    for block, each in zip(blocks, group.stages, strict=True):
        if loops := sch.get_loops(block)[len(rows) :]:
            steps.unroll(sch, loops[:-1])
            (sch.unroll if each.reduce else sch.vectorize)(loops[-1])
    bind_blocks(sch, rows[:-1])
    return f"{threads} rows a block, for {group}"


def _sizes(group: RowGroup) -> tuple[int, int]:
    """The most terms, and the most outputs, that any of a group's sums has."""
    return max(volume(x.reduce) for x in group.reductions), max(volume(x.spatial) for x in group.reductions)


def _share_sum(sch: Schedule, name: str, options: Options) -> str:
    stage = require(stage_named(sch.func, name), "its parts are not plain nests")
    terms_last(sch, stage)
    return _share_rows(sch, RowGroup((stage,), len(stage.spatial)), options)


def _share_rows(sch: Schedule, group: RowGroup, options: Options) -> str:
    terms, outputs = _sizes(group)
    width = _width(group, terms)
    # Enough threads to keep the row in registers; and more, up to an ordinary block, while the card is not full.
    wanted = max(ceil(terms / KEPT), min(max(ceil(terms / USUAL), min(terms // width, BUSY // outputs)), BLOCK))
    threads = min(max(WARP, 1 << (wanted - 1).bit_length()), MAX_THREADS)
    threads = options.knob(f"threads for {group.stages[-1].name}", [threads, *SIZES])
    kept = terms <= KEPT * threads
    blocks = [sch.get_block(each.name) for each in group.stages]
    loops = sch.get_loops(blocks[-1])
    rows = steps.collapse(sch, loops[: group.depth]) or [sch.add_unit_loop(loops[0])]
    stacked = BLOCK // 2 // threads if outputs * threads >= BUSY else 1  # a block takes several rows if they are short
    if stacked > 1:
        rows[-1:] = sch.split(rows[-1], [None, stacked])
    fuse_rows(sch, blocks, rows)
    sums = [block for block, each in zip(blocks, group.stages, strict=True) if each.reduce]
    if kept and len(blocks) > 1:
        blocks = [*_read_once(sch, group, rows[-1]), *blocks]
    for block in blocks:
        if loops := sch.get_loops(block)[len(rows) :]:
            whole = volume(map(sch.get, loops)) >= terms
            _bind_row(sch, loops, threads, width if whole else 1, block in sums)
            if kept and whole and block not in sums and block is not blocks[-1]:
                _keep_in_registers(sch, block, len(fusable(group.reductions[0].reduce)[-1]), threads, width)
    if stacked > 1:
        sch.bind(rows.pop(), "threadIdx.z")
    bind_blocks(sch, rows)
    return f"{threads} threads a row, for {group}"


def _width(group: RowGroup, terms: int) -> int:
    """How many neighbours a thread takes at a time: one wide access of the narrowest operand, if rows stay aligned."""
    made, run = {each.store.buffer for each in group.stages[:-1]}, fusable(group.reductions[0].reduce)[-1]
    widest = max(access_width(x.buffer.dtype) for each in group.stages for x in each.accesses if x.buffer not in made)
    return gcd(widest, volume(loop for loop in run if is_fixed(loop)), 1 << (terms // (2 * WARP)).bit_length())


def _read_once(sch: Schedule, group: RowGroup, row: Handle) -> list[Handle]:
    """Copy the row of each operand that a sum reads, so that all the stages find it in registers."""
    made, copies = {each.store.buffer for each in group.stages}, []
    for stage in group.reductions:
        for load in stage.loads:
            along = stage.indexing(load) and stage.stride(load, stage.reduce[-1]) == 1
            if load.buffer not in made and along and _one_row(group, load.buffer):
                made.add(load.buffer)
                users = [sch.get_block(each.name) for each in group.stages if load.buffer in loaded(each.loads)]
                copies.append(sch.cache_read(users[0], load.buffer.name, "local", users))
                sch.compute_at(copies[-1], row)
    return copies


def _one_row(group: RowGroup, buffer: Buffer) -> bool:
    """Whether all reads of a buffer pick the same row. A copy for `x[i, k] * x[j, k]` would hold all of `x`."""
    picks = set()
    for stage in group.stages:
        rows = {loop.var: Var(f"row {at}") for at, loop in enumerate(stage.loops[: group.depth]) if most(loop) != 1}
        within = {loop.var: ZERO for loop in stage.loops if loop.var not in rows}
        picks |= {substitute(load.indices, within | rows) for load in stage.loads if load.buffer == buffer}
    return len(picks) == 1


def _bind_row(sch: Schedule, loops: Sequence[Handle], threads: int, width: int, sums: bool) -> None:
    """Give a row to the threads. Short loops are unrolled, since only constant indices leave a buffer in registers."""
    factors = [None, threads // WARP, WARP, *[width] * (width > 1)]
    step, warp, thread, *lanes = sch.split(steps.collapse(sch, loops)[-1], factors)
    sch.reorder(warp, step)  # so that a warp's lanes combine their sums once, by shuffles
    if threads > WARP:
        sch.bind(warp, "threadIdx.y")
    sch.bind(thread, "threadIdx.x")
    for lane in lanes:
        (sch.unroll if sums else sch.vectorize)(lane)
    if is_fixed(sch.get(step)) and most(sch.get(step)) * width <= KEPT:
        sch.unroll(step)


def _keep_in_registers(sch: Schedule, block: Handle, axes: int, threads: int, width: int) -> None:
    """Lay a row out by thread, so that each thread's part is a small box. It has up to so many of the last `axes`."""
    extents = steps.result_of(sch, block).shape[-axes:]

    def place(*at: Expr) -> tuple[Expr, ...]:
        term = at[-len(extents)]
        for index, extent in zip(at[len(at) - len(extents) + 1 :], extents[1:], strict=True):
            term = term * extent + index
        return *at[: -len(extents)], term // width % threads, term // (width * threads), term % width

    with suppress(ScheduleError):
        sch.transform_layout(block, ("write", 0), place)
        sch.set_scope(block, 0, "local")
