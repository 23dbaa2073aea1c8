"""Rough cycle counts for a core that loads two vectors and does two operations a cycle; and the tile they favour."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library.patterns import Stage, contraction, most
from refcomp.spec import elementary
from refcomp.spec.backend import Options
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Const, Load, Op, variables
from refcomp.spec.ir import For, Store
from refcomp.spec.node import find

LATENCY = 4.5
"""The cycles until an accumulator can be updated again, and a little more, because no core keeps to the least."""
LONGEST_TILE = 80
"""A tile of more instructions than this takes long to compile, and hides no more latency."""
PAGE = 4096
"""Rows that lie a multiple of this apart compete for one set of L1, which has eight places."""
TYPICAL_SIZE = 1024
"""What a size parameter is taken to be, unless its bound is lower."""


def count(*loops: For) -> int:
    """How many iterations to plan for."""
    return math.prod(most(loop) if isinstance(loop.extent, Const) else min(most(loop), TYPICAL_SIZE) for loop in loops)


def moving(access: Load | Store, loops: Iterable[For]) -> list[For]:
    """Those of some loops on which an access's place depends."""
    used = variables(access.indices)
    return [loop for loop in loops if loop.var in used]


def lanes(stage: Stage, target: CpuTarget) -> int:
    """How many iterations of a stage fit in a vector."""
    return target.lanes(access.buffer.dtype for access in stage.accesses)


def price(stage: Stage, access: Load | Store, loop: For, target: CpuTarget) -> float:
    """How many plain vector loads or stores an access is worth, if `loop` is the vector loop."""
    stride = stage.stride(access, loop)
    if stride in (0, 1):
        return 1
    if isinstance(access, Load):
        return 1.5 * (abs(stride) if stride is not None and -1 <= stride <= 4 else lanes(stage, target))
    return 3 * lanes(stage, target)


def operations(stage: Stage) -> int:
    """About how many instructions a stage's arithmetic takes."""
    names = [node.name for node in find(stage.store.value, Op) if node.dtype is not INDEX]
    return sum(20 if name in elementary.NAMES else 1 for name in names)


def row_cycles(stage: Stage, row: Sequence[For], target: CpuTarget) -> float:
    """The time of a reduction whose last loops make the vector loop, with a partial result in each lane."""
    last, width = max(reversed(row), key=lambda loop: most(loop) > 1), lanes(stage, target)
    step = max(sum(price(stage, load, last, target) for load in stage.loads), operations(stage), 2) / 2
    vectors = count(*stage.reduce[: -len(row)]) * math.ceil(count(*row) / width)
    return count(*stage.spatial) * (vectors * step + 2 * width)


@dataclass(frozen=True)
class Tiling:
    """A register tile: `width` iterations of the vector loop `across`, for each of `height` iterations of `down`.

    `shared` is the operand, read in vectors, that most outputs use. Those in `packed` are first copied into panels.
    """

    cycles: float
    across: For
    width: int
    down: For | None
    height: int
    shared: Load | None
    packed: tuple[Load, ...]

    def __str__(self) -> str:
        rows = f"{self.height} of {self.down.var.name} by " if self.down else ""
        packed = "".join(f", {load.buffer.name} packed" for load in self.packed)
        return f"tiles of {rows}{self.width} of {self.across.var.name}{packed}"


def tilings(stage: Stage, target: CpuTarget, options: Options) -> list[Tiling]:
    """The register tiles for a reduction, quickest first; none if it has a single output. Later loops win ties."""
    loops = [loop for loop in reversed(stage.spatial) if most(loop) > 1]
    pairs = [(across, down) for across in loops for down in (None, *loops) if down is not across]
    found = (tiling for pair in pairs for tiling in _tilings(stage, *pair, target, options))
    return sorted(found, key=lambda tiling: tiling.cycles)


def _packing(stage: Stage, load: Load, loop: For, target: CpuTarget, options: Options) -> float | None:
    """The cycles in each call of packing an operand along a loop, or None where that is impossible or would not pay."""
    places = [index for index in load.indices if loop.var in variables(index)]
    if not target.has_caches or places != [loop.var] or len(variables(load)) > len(load.indices):
        return None
    elements, scattered = count(*moving(load, stage.loops)), stage.stride(load, loop) != 1
    ragged = not isinstance(loop.extent, Const)  # only a padded copy lets such a tile stay in registers
    if not (scattered or ragged) and elements * load.dtype.bytes <= target.l1_bytes:
        return None
    if load.buffer.name in options.constants:
        return 0
    cycles = elements / lanes(stage, target) * (price(stage, load, loop, target) / 2 + 1)
    return cycles if count(*stage.loops) > elements * (4 if scattered or ragged else 16) else None


def _pieces(loop: For | None, total: int, size: int) -> list[tuple[float, int]]:
    """How many tiles of each size cover `total`. Where a loop's extent varies, a ragged tile costs as a whole one."""
    if loop and not isinstance(loop.extent, Const):
        return [(math.ceil(total / size) + 0.25, size)]
    return [(times, part) for times, part in ((total // size, size), (1, total % size)) if times and part]


def _tilings(stage: Stage, across: For, down: For | None, target: CpuTarget, options: Options) -> Iterator[Tiling]:
    """Every tile along two loops that fits the registers."""
    vectors = [load for load in stage.loads if moving(load, [across])]
    tall = [load for load in stage.loads if down and moving(load, [down])]
    shared = min(vectors, key=lambda load: count(*moving(load, stage.spatial)), default=None)
    packings = {} if shared is None else {shared: _packing(stage, shared, across, target, options)}
    for load in tall:  # a transposed left operand would take a new cache line for each term
        if down and load not in vectors and stage.stride(load, down) == 1 and len(stage.loads) == 2:
            packings[load] = _packing(stage, load, down, target, options)
    packed = {load: cycles for load, cycles in packings.items() if cycles is not None}
    prices = {load: 1 if load in packed else price(stage, load, across, target) for load in stage.loads}
    work, finish = 1 if contraction(stage) else operations(stage) or 1, price(stage, stage.store, across, target)
    width, steps = lanes(stage, target), count(*stage.reduce)

    def cycles(high: int, wide: int) -> float:
        loads = sum(each * high ** (load in tall) * wide ** (load in vectors) for load, each in prices.items())
        crowding = (loads + held * wide * (width > 1) / 2) / 10  # a shared operand comes from L2, a vector at a time
        return steps * (max(LATENCY, high * wide * work / 2, loads / 2) + crowding) + high * wide * finish + 10

    rows, columns = count(down) if down else 1, math.ceil(count(across) / width)
    repeats = count(*(loop for loop in stage.spatial if loop is not across and loop is not down))
    held = sum(load not in tall for load in vectors) if down else 0
    fuses = not options.strict or (isinstance(stage.store.value, Op) and stage.store.value.name == "fma")
    free = target.registers - 1 - (not (fuses and target.has_fma))
    most_updates = max(LONGEST_TILE / (work + sum(each - 1 for each in prices.values())), 2)
    strides = [(stage.stride(load, down) or 1) * load.dtype.bytes for load in tall if down and load not in packed]
    tallest = 8 if any(stride % PAGE == 0 for stride in strides) else 12
    heights, widths = range(2, min(rows, tallest) + 1) if down else [1], range(1 + (width == 1), min(columns, 8) + 1)
    for high, wide in product(heights, widths):
        scalars = high if down and "neon" in target.features else 0  # NEON multiplies by a lane of a register
        if (high + held) * wide + scalars <= free and high * wide <= most_updates:
            tiles = list(product(_pieces(down, rows, high), _pieces(across, columns, wide)))
            total = sum(some * more * cycles(part, other) for (some, part), (more, other) in tiles) * repeats
            total = total * 1.01 ** len(tiles) + sum(packed.values())  # each ragged tile is more code
            yield Tiling(total, across, min(wide * width, most(across)), down, high, shared, tuple(packed))
