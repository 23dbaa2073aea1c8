"""The rule for reductions and normalisations: the threads of a block share a row, and keep it in their registers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import gcd

from refcomp.jit_cuda.codegen.vectors import WIDEST
from refcomp.jit_cuda.rules.loops import bind_blocks, fuse_runs, inline_copies, terms_last
from refcomp.jit_cuda.rules.threads import BLOCK, BUSY, SIZES, sums_in_halves
from refcomp.jit_cuda.target import MAX_THREADS, Gpu
from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Handle
from refcomp.schedule.library.patterns import Stage, most, row_group, stage_named, volume
from refcomp.schedule.library.rules import require
from refcomp.spec.access import update_of
from refcomp.spec.backend import Options
from refcomp.spec.expr import ZERO, Buffer, Const, Var, substitute
from refcomp.spec.ir import WARP
from refcomp.support.errors import ScheduleError

USUAL, KEPT = 32, 64
"""How many elements of a row one thread keeps in registers. It takes more where that keeps the block small."""
LONG = 1 << 16
"""A sum with more terms than this is shared by several blocks, if there are too few sums to fill a card."""


def block_per_row(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """The threads of a block share a row's sums. Stages that work on the same rows, as in softmax, join them."""
    group, depth = row_group(sch.func, stage)
    if any(each.reduce and volume(each.spatial) != volume(stage.loops[:depth]) for each in group):
        group = [stage]  # a row has several sums, as the parts of a very long one are
    sums = [each for each in group if each.reduce]
    require(sums, "not a reduction")
    require(all(update_of(each.store) for each in sums), "its terms cannot be taken in parts")
    require(not any(map(sums_in_halves, sums)), "a partial sum in 16 bits may overflow where the whole does not")
    require(not options.strict, "threads would change the order of its terms, which strict forbids")
    terms, outputs = max(volume(each.reduce) for each in sums), max(volume(each.spatial) for each in sums)
    require(terms >= WARP and outputs > 0, "its rows are short")
    contiguous = all(each.stride(load, each.reduce[-1]) in (0, 1) for each in sums for load in each.loads)
    require(contiguous or terms > 4 * outputs, "neighbouring threads would read far apart")
    if len(group) > 1:
        return _share_rows(sch, group, depth, terms, outputs, options)
    inline_copies(sch, stage.name)
    parts = min(terms // (LONG // 4), 2 * BUSY // BLOCK // outputs) if contiguous and terms > LONG else 1
    names = _in_parts(sch, stage, parts) if parts > 1 else [stage.name]
    return "; then ".join(_share_sum(sch, name, options) for name in names)


def _in_parts(sch: Schedule, stage: Stage, parts: int) -> list[str]:
    """Give each of several blocks a partial sum. Returns the names of the stages that now do the work."""
    if not all(isinstance(loop.extent, Const) for loop in stage.reduce):
        return [stage.name]
    (terms,) = fuse_runs(sch, terms_last(sch, stage)[1])
    each = -(-volume(stage.reduce) // parts // MAX_THREADS) * MAX_THREADS
    return [sch.get(sch.rfactor(sch.split(terms, [None, each])[0], -1)).name, stage.name]


def _share_sum(sch: Schedule, name: str, options: Options) -> str:
    stage = require(stage_named(sch.func, name), "its parts are not plain nests")
    terms_last(sch, stage)
    return _share_rows(sch, [stage], len(stage.spatial), volume(stage.reduce), volume(stage.spatial), options)


def _share_rows(sch: Schedule, group: Sequence[Stage], depth: int, terms: int, outputs: int, options: Options) -> str:
    width = _width(group, terms)
    wanted = max(-(-terms // KEPT), min(max(-(-terms // USUAL), min(terms // width, BUSY // outputs)), BLOCK))
    threads = min(max(WARP, 1 << (wanted - 1).bit_length()), MAX_THREADS)
    threads = options.knob(f"threads for {group[-1].name}", [threads, *SIZES])
    kept = terms <= KEPT * threads
    blocks = [sch.get_block(each.name) for each in group]
    rows = fuse_runs(sch, sch.get_loops(blocks[-1])[:depth]) or [sch.add_unit_loop(sch.get_loops(blocks[-1])[0])]
    if (stacked := BLOCK // 2 // threads) > 1 and outputs * threads >= BUSY:
        rows[-1:] = sch.split(rows[-1], [None, stacked])
    else:
        stacked = 1
    for block in blocks[-2::-1]:
        sch.compute_at(block, rows[-1])
    sums = [block for block, each in zip(blocks, group, strict=True) if each.reduce]
    if kept and len(group) > 1:
        blocks = [*_read_once(sch, group, depth, rows[-1]), *blocks]
    for block in blocks:
        if loops := sch.get_loops(block)[len(rows) :]:
            whole = volume(map(sch.get, loops)) >= terms
            _share(sch, loops, threads, width if whole else 1, block in sums)
            if kept and whole and block not in sums and block is not blocks[-1]:
                _keep(sch, block, threads, width)
    if stacked > 1:
        sch.bind(rows.pop(), "threadIdx.z")
    bind_blocks(sch, rows)
    return f"{threads} threads a row, for {', '.join(each.name for each in group)}"


def _width(group: Sequence[Stage], terms: int) -> int:
    """How many neighbours a thread takes at a time: one wide access of the narrowest operand, if rows stay aligned."""
    made = {each.store.buffer for each in group[:-1]}
    outside = [x.buffer for each in group for x in each.accesses if x.buffer not in made]
    last = next(each.reduce[-1] for each in group if each.reduce)
    length = most(last) if isinstance(last.extent, Const) else 1
    return gcd(WIDEST // min(buffer.dtype.bytes for buffer in outside), length, 1 << (terms // (2 * WARP)).bit_length())


def _read_once(sch: Schedule, group: Sequence[Stage], depth: int, row: Handle) -> list[Handle]:
    """Copy the row of each operand that a sum reads, so that all the stages find it in registers."""
    made, copies = {each.store.buffer for each in group}, []
    for stage in (each for each in group if each.reduce):
        for load in stage.loads:
            along = stage.indexing(load) and stage.stride(load, stage.reduce[-1]) == 1
            if load.buffer not in made and along and _one_row(group, depth, load.buffer):
                made.add(load.buffer)
                users = [sch.get_block(each.name) for each in group if load.buffer in [x.buffer for x in each.loads]]
                copies.append(sch.cache_read(users[0], load.buffer.name, "local", users))
                sch.compute_at(copies[-1], row)
    return copies


def _one_row(group: Sequence[Stage], depth: int, buffer: Buffer) -> bool:
    """Whether all reads of a buffer pick the same row. A copy for `x[i, k] * x[j, k]` would hold all of `x`."""
    picks = set()
    for stage in group:
        rows = {loop.var: Var(f"row {at}") for at, loop in enumerate(stage.loops[:depth]) if most(loop) != 1}
        within = {loop.var: ZERO for loop in stage.loops if loop.var not in rows}
        picks |= {substitute(load.indices, within | rows) for load in stage.loads if load.buffer == buffer}
    return len(picks) == 1


def _share(sch: Schedule, loops: Sequence[Handle], threads: int, width: int, sums: bool) -> None:
    """Deal out a row. Short loops are unrolled, since only constant indices leave a buffer in registers."""
    factors = [None, threads // WARP, WARP, *[width] * (width > 1)]
    turn, warp, thread, *lanes = sch.split(fuse_runs(sch, loops)[-1], factors)
    sch.reorder(warp, turn)  # so that a warp's lanes combine their sums once, by shuffles
    if threads > WARP:
        sch.bind(warp, "threadIdx.y")
    sch.bind(thread, "threadIdx.x")
    for lane in lanes:
        (sch.unroll if sums else sch.vectorize)(lane)
    if isinstance(count := sch.get(turn).extent, Const) and count.value * width <= KEPT:
        sch.unroll(turn)


def _keep(sch: Schedule, block: Handle, threads: int, width: int) -> None:
    """Lay a row out by thread, so that each thread's part is a small box."""
    with suppress(ScheduleError):
        sch.transform_layout(
            block,
            ("write", 0),
            lambda *at: (*at[:-1], at[-1] // width % threads, at[-1] // (width * threads), at[-1] % width),
        )
        sch.set_scope(block, 0, "local")
