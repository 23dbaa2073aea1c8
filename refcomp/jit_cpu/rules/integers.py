"""The rule for x86's integer dot products: convolutions with channels last and matrix products, by VNNI or pmaddwd."""

from __future__ import annotations

import math
from itertools import product
from typing import Any

from refcomp.jit_cpu.annotations import PREFETCH
from refcomp.jit_cpu.rules.channels import read_out
from refcomp.jit_cpu.rules.costs import LATENCY, count
from refcomp.jit_cpu.rules.moves import local_sums, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library import patterns
from refcomp.schedule.library.patterns import Contraction, Stage
from refcomp.schedule.library.rules import require, require_int32_sum, result_of
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import I32
from refcomp.spec.expr import Const
from refcomp.spec.instructions import x86
from refcomp.spec.ir import For, Instruction

FEW_ROWS = 16
"""Fewer do not pay for packing an operand at each call."""
TILES = 6
"""How many register tiles the tuner may choose from."""


def _instruction(found: Contraction, terms: For, target: CpuTarget) -> Instruction:
    """The quickest that takes these operands."""

    def fits(record: Instruction) -> bool:
        a, b, _ = record.body.params
        holds = a.dtype.holds(found.left.dtype) and b.dtype.holds(found.right.dtype)
        return holds and record.feature in target.features and count(terms) % shape_at(b, {})[1] == 0

    records = list(filter(fits, x86.records()))
    require(records, f"no instruction sums {count(terms)} products of {found.left.dtype} by {found.right.dtype}")
    return records[0]


def _tiles(rows: int, vectors: int, registers: int) -> list[tuple[int, int]]:
    """The rows and vectors of each tile that fits, quickest first."""

    def cycles(tile: tuple[int, int]) -> float:
        sides = (
            [size] * (total // size) + [total % size] * bool(total % size)
            for total, size in zip((rows, vectors), tile, strict=True)
        )
        parts = list(product(*sides))
        return sum(max(LATENCY, high * wide / 2) + (high + wide) / 4 for high, wide in parts) * 1.04 ** len(set(parts))

    sizes = product(range(1, min(rows, 14) + 1), range(1, min(vectors, 8) + 1))
    return sorted(((high, wide) for high, wide in sizes if (high + 1) * wide <= registers), key=cycles)


def _whole_vectors(sch: Schedule, block: Any, column: For, lanes: int, pack: Any) -> Any:
    """Pad the columns with zeros. Returns the block that now copies the weights."""
    sch.pad_einsum(block, [lanes if axis.value == column.var else 1 for axis in sch.get(block).axes])
    padded = sch.get_consumers(pack)[0]
    sch.compute_inline(pack)
    sch.compute_inline(sch.get_consumers(block)[0])
    return padded


def _pack(sch: Schedule, pack: Any, term: int, column: int, depth: int, width: int) -> None:
    """Copy the weights in the order of use: a panel of columns at a time, with `depth` terms side by side."""
    loops = sch.get_loops(pack)
    others = [axis for axis in range(len(loops)) if axis not in (term, column)]
    (steps, step), (panels, lane) = sch.split(loops[term], [None, depth]), sch.split(loops[column], [None, width])
    sch.reorder(panels, *(loops[axis] for axis in others), steps, lane, step)
    sch.transform_layout(
        pack,
        ("write", 0),
        lambda *at: (
            at[column] // width,
            *(at[a] for a in others),
            at[term] // depth,
            at[column] % width,
            at[term] % depth,
        ),
    )


def _operands(stage: Stage, target: CpuTarget, options: Options) -> tuple[Contraction, For, int, int]:
    """The stage as a product; its last loop of terms; and the axes of the weights that this and the columns move."""
    found = patterns.contraction(stage)
    require(
        "sse2" in target.features and found and len(found.columns) == 1 and not found.batch,
        "it is no plain product on x86",
    )
    assert found
    require_int32_sum(found)
    (column,), terms, axes = found.columns, stage.reduce[-1], stage.indexing(found.right) or ()
    fixed = all(isinstance(loop.extent, Const) and count(loop) for loop in (column, *stage.reduce))
    require(fixed and count(*stage.spatial), "its weights have no fixed size")
    along = found.left.indices[-1] == terms.var and stage.store.indices[-1] == column.var
    require(along and terms in axes and column in axes, "its channels are not last")
    require(found.right.buffer.name in options.constants or count(*found.rows) >= FEW_ROWS, "it has too few rows")
    return found, terms, axes.index(terms), axes.index(column)


def integer_dots(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A register tile of instructions, which read the activations in place and the weights in panels."""
    found, terms, *axes = _operands(stage, target, options)
    record, block, after = (
        _instruction(found, terms, target),
        sch.get_block(stage.name),
        patterns.epilogue(sch.func, stage),
    )
    (left, right, _), (column,), down = record.body.params, found.columns, found.rows[-1:]
    lanes, depth = shape_at(right, {})
    vectors = math.ceil(count(column) / lanes)
    high, wide = options.knob("tile", _tiles(count(*down), vectors, target.registers - 1 - (depth == 2))[:TILES])
    finish = local_sums(sch, block, after)
    pack = sch.cache_read(block, found.right.buffer.name, "global")
    pack = _whole_vectors(sch, block, column, lanes, pack) if count(column) % lanes else pack
    if found.left.dtype is not left.dtype:
        pad = patterns.producer(sch.func, found.left.buffer)
        copy = pad.name if pad and not pad.reduce else sch.cache_read(block, found.left.buffer.name, "global")
        sch.widen(copy, 0, str(left.dtype))
    if found.right.dtype is not right.dtype:
        sch.widen(pack, 0, str(right.dtype))
    _pack(sch, pack, axes[0], axes[1], depth, wide * lanes)
    handles, tile = dict(zip((loop.var for loop in stage.loops), sch.get_loops(block), strict=True)), []
    for loop in down:
        handles[loop.var], row = sch.split(handles[loop.var], [None, high])
        tile.append(row)
    panels, vector, lane = sch.split(handles[column.var], [None, wide, lanes])
    handles[terms.var], term = sch.split(handles[terms.var], [None, depth])
    rows, steps = (
        [handles[loop.var] for loop in loops if loop is not column] for loops in (stage.spatial, stage.reduce)
    )
    panel = count(*stage.reduce) * wide * lanes * right.dtype.bytes
    fits = panel * vectors / wide <= target.l2_bytes / 8
    outer = [*rows, panels] if options.knob("rows first", [fits, not fits]) else [panels, *rows]
    sch.reorder(*outer, *steps, *tile, vector, lane, term)
    read_out(sch, finish, outer[-1], steps, block)
    for loop in (*tile, vector):
        sch.unroll(loop)
    sch.tensorize(lane, record.name)
    if outer[0] is panels and found.right.buffer.name in options.constants:
        step = math.ceil(wide * lanes * I32.bytes / count(*map(sch.get, rows)))
        sch.annotate(steps[-1], PREFETCH, (result_of(sch, pack).name, step, panel))
    use_threads(
        sch, outer[:1] if outer[0] is panels and vectors >= 4 * wide else outer, count(*stage.loops) / lanes / depth
    )
    return f"{record.name} on tiles of {high} by {wide * lanes}" + (f", with {after.name}" if after else "")
