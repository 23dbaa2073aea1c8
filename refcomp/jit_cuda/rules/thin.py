"""The rule for a few rows by a matrix (GEMV), whose time is that of reading the matrix once.

    for each strip of columns, and group of rows:                  # blocks
        for each share of the terms, and few of the columns:       # threads
            for each step: copy a few terms of the operands to registers in wide loads, and add their products
        add up the shares, from shared memory, and apply the epilogue

The matrix is read as it is stored, so a model's variants for many rows and for few keep one copy of it.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass
from math import ceil, gcd

from refcomp.jit_cuda.rules.loops import access_width, bind_blocks, bind_threads
from refcomp.jit_cuda.rules.threads import BLOCK, sums_in_halves
from refcomp.jit_cuda.target import THIN_ROWS, Gpu
from refcomp.schedule.library import Cursor, Direct, Handle, Options, Schedule, Stage, is_fixed, most, require, steps
from refcomp.schedule.library.contractions import as_contraction, groups
from refcomp.schedule.library.patterns import axis_of, private_producer, stage_named
from refcomp.spec.access import reads_memory, update_of
from refcomp.spec.dtypes import HALVES, DType
from refcomp.spec.expr import Load
from refcomp.spec.ir import WARP, For
from refcomp.spec.nests import volume

HALF_ROWS = 8
"""Tensor cores take over past so many rows, where they can read the matrix."""
LEAST_TERMS, LEAST_WEIGHTS = 64, 1 << 13
TERMS_A_ROW, MOST_SUMS = 16, 1 << 21
"""Adding up the shares takes the longer the more rows there are, and threads share a sum only to fill the card."""
ROWS, SUMS = 8, 64
"""The most rows, and the most sums, that a thread has."""
SHARES, THREADS = 128, 512
"""The most threads that share a sum, and the most in a block."""
SECTOR, LINE = 32, 128
"""The fewest bytes that memory gives, and the most that a load of a warp's gets at a time."""
WAVES = 1.8
"""A wider strip than a sector must leave so many blocks for each multiprocessor."""
RUN = 8
"""How many rows of the matrix a thread has in flight."""


@dataclass(frozen=True)
class _Product:
    """A sum along `term`, in which the `rows` leave the matrix where it is and `column` moves it alone.

    The matrix is stored in `dtype`, `along_terms` or else along the columns. Packed ones come from a `source` stage,
    if they are not unpacked in the sum itself.
    """

    term: For
    column: For
    rows: list[For]
    dtype: DType
    along_terms: bool
    source: Stage | None


@dataclass(frozen=True)
class Strip:
    """A block has `across` by `shares` threads. Each has `rows` by `columns` sums, and a `run` of terms a step."""

    across: int
    shares: int
    rows: int
    columns: int
    run: int

    def __str__(self) -> str:
        return "{}x{} threads, each with {}x{} sums and {} terms a step".format(*astuple(self))


def _product(sch: Schedule, stage: Stage) -> _Product:
    update, terms = update_of(stage.store), [loop for loop in stage.reduce if most(loop) > 1]
    require(update and update.op == "add" and len(terms) == 1, "not a sum along one axis")
    require(not any(reads_memory(at) for load in stage.loads for at in load.indices), "it looks its terms up")
    require(not (groups(stage) and as_contraction(stage)), "it is a convolution in groups")
    (term,), spatial = terms, [loop for loop in stage.spatial if most(loop) > 1]

    def moving(load: Load) -> list[For]:
        return [loop for loop in spatial if loop.var in stage.address_vars(load)]

    streams = [load for load in stage.loads if term.var in stage.address_vars(load)]
    require(len({load.buffer for load in streams}) == len(streams) > 1, "not a product of several arrays")
    # Of codes and their scales, the codes are the narrower.
    matrix = max(streams, key=lambda load: (volume(moving(load)), -load.dtype.bytes))
    vector = min(streams, key=lambda load: volume(moving(load)))
    column = require([loop for loop in moving(matrix) if loop not in moving(vector)], "no operand is reused")[-1]
    require(most(term) >= LEAST_TERMS and most(term) * volume(moving(matrix)) >= LEAST_WEIGHTS, "its matrix is small")
    along_terms, source = stage.stride(matrix, column) != 1, private_producer(sch.func, matrix.buffer)
    require(not along_terms or stage.stride(matrix, term) == 1, "its matrix is not stored along its rows or columns")
    dtype = min((x.dtype for x in (matrix, *(source.loads if source else ()))), key=lambda dtype: dtype.bytes)
    return _Product(term, column, [loop for loop in spatial if loop not in moving(matrix)], dtype, along_terms, source)


def _strip(found: _Product, outputs: int, gpu: Gpu) -> Strip:
    """The widest strip that leaves enough blocks, with as many shares as then fill one."""
    terms, rows = most(found.term), most(found.rows[-1]) if found.rows else 1
    rows = ceil(rows / ceil(rows / ROWS))
    fixed = [most(loop) if is_fixed(loop) else 1 for loop in (found.term, found.column)]
    if found.along_terms:
        columns, run = min(4, most(found.column)), access_width(found.dtype, fixed[0])
        widths = [BLOCK // WARP >> n for n in range(4)]
    else:
        columns, run = (
            min(access_width(found.dtype, fixed[1]), SUMS // ROWS),
            gcd(RUN * (1 + (found.dtype.bytes == 1)), fixed[0] * 8),
        )
        widths = [max(size // (columns * found.dtype.bytes), 1) for size in (LINE, LINE // 2, SECTOR, SECTOR // 2)]
    blocks = {n: outputs // (rows * columns * n) for n in widths}
    enough = [n for n in widths[:2] if blocks[n] >= WAVES * gpu.processors]
    across = next(iter(enough or [n for n in widths if blocks[n] >= gpu.processors // 2]), widths[-1])
    threads = THREADS if rows * columns <= SUMS // 4 and blocks[across] < 4 * gpu.processors else BLOCK
    limit = min(SHARES, threads // across, terms // (2 * rows))  # or adding up the shares would take the longer
    while not found.along_terms and run > 2 and terms < limit * run:
        run //= 2
    runs = ceil(terms / run)
    shares = next((n for n in range(limit, limit // 2, -1) if runs % n == 0), min(limit, runs))
    return Strip(across, shares, rows, columns, run)


def thin_product(sch: Schedule, stage: Stage, gpu: Gpu, options: Options) -> str:
    """The threads of a block share the sums of a strip of columns. Packed weights are unpacked in their registers."""
    found = _product(sch, stage)
    require(not (stage.rounds and options.strict), "threads would change the order of its terms, which strict forbids")
    require(not sums_in_halves(stage), "a partial sum in 16 bits may overflow where the whole does not")
    factors = {load.dtype for load in stage.loads}
    for_tensor_cores = (found.dtype in HALVES and len(factors) == 1) or not stage.store.buffer.dtype.is_float
    require(volume(found.rows) <= (HALF_ROWS if for_tensor_cores else THIN_ROWS), "it has rows enough for tiles")
    require(most(found.term) >= TERMS_A_ROW * volume(found.rows), "its sums are too short to share")
    require(volume(found.rows) < HALF_ROWS // 2 or volume(stage.spatial) <= MOST_SUMS, "it has sums enough for tiles")
    strip = options.knob("strip", [_strip(found, volume(stage.spatial), gpu)])
    require(
        volume(stage.spatial) >= strip.rows * strip.columns * 8 or most(found.term) <= 1 << 14,
        "its sums are few and long",
    )
    steps.use_fma(sch, stage)
    _, share, _ = sch.split(Cursor(sch, sch.get_block(stage.name))[found.term], [None, strip.shares, strip.run])
    partial = sch.rfactor(share, axis_of(stage.store, found.column))
    sch.set_scope(partial, 0, "shared")
    total = Direct(sch, require(stage_named(sch.func, stage.name), "its shares are not a plain nest"))
    tile = [
        *(total.split(found.rows[-1], strip.rows) if found.rows else ()),
        *total.split(found.column, strip.across * strip.columns),
    ]
    # Blocks that read the same strip are neighbours, so all but the first find it in the cache.
    grid = total.handles(sorted(total.stage.spatial, key=lambda loop: loop.var in {x.var for x in found.rows}))
    sch.reorder(*grid, *tile, *total.handles(total.stage.reduce))
    grid = steps.collapse(sch, grid)
    sch.compute_at(partial, grid[-1], preserve_unit_loops=True)
    _add_shares(sch, partial, len(grid), found, stage, strip)
    *_, thread = bind_threads(sch, tile, {"threadIdx.x": min(strip.across * strip.shares, volume(map(sch.get, tile)))})
    sch.reverse_compute_at(total.finish, thread)
    sch.unroll(total[total.stage.reduce[0]])
    bind_blocks(sch, grid)
    return total.describe(strip)


def _add_shares(sch: Schedule, block: Handle, depth: int, found: _Product, stage: Stage, strip: Strip) -> None:
    """Give threads the partial sums, which stand within `depth` loops of the grid."""
    share, *loops = sch.get_loops(block)[depth:]
    spatial, terms = loops[: len(stage.spatial)], loops[len(stage.spatial) :]
    across, lane = sch.split(column := spatial[stage.spatial.index(found.column)], [None, strip.columns])
    rows = [loop for loop in spatial if loop is not column]
    step, *run = terms[stage.reduce.index(found.term) :]
    units = terms[: stage.reduce.index(found.term)]
    threads = [across, share] if found.along_terms else [share, across]
    sch.reorder(*threads, *units, step, *run, *rows, lane)
    thread, out = sch.fuse(*threads), sch.cache_write(block, 0, "local")
    sch.reverse_compute_at(out, thread)
    _in_registers(sch, out, thread)
    _fetch(sch, block, step, found.source)
    steps.unroll(sch, [*run, *rows, lane])
    steps.hoist_init(sch, block, [*units, step][0])
    sch.bind(thread, "threadIdx.x")


def _fetch(sch: Schedule, block: Handle, step: Handle, source: Stage | None) -> None:
    """Copy what a step of a block reads to registers. A `source` stage is computed there, from such copies."""
    for buffer in dict.fromkeys(load.buffer for load in Cursor(sch, block).stage.loads if load.indices):
        made = source is not None and buffer == source.store.buffer
        copy = sch.get_block(source.name) if source and made else sch.cache_read(block, buffer.name, "local", [block])
        sch.set_scope(copy, 0, "local")
        sch.compute_at(copy, step)
        if made:
            _fetch(sch, copy, step, None)
        _in_registers(sch, copy, step)


def _in_registers(sch: Schedule, copy: Handle, home: Handle) -> None:
    loops = sch.get_loops(copy)
    if own := loops[loops.index(home) + 1 :]:
        steps.unroll(sch, own[:-1])
        sch.vectorize(own[-1])
