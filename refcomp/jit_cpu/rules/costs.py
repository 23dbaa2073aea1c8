"""Rough cycle counts for a core that loads two vectors and does two operations a cycle; and the tile they favour."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from refcomp.jit_cpu.target import CACHE_LINE, CpuTarget
from refcomp.schedule.library import Options, Stage, is_fixed, most
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import axis_of, indexed_by
from refcomp.spec import elementary
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import TRUE, Const, Load, Op, variables
from refcomp.spec.ir import For, Store
from refcomp.spec.node import Node, find, rewrite

LATENCY = 4.5
"""The cycles until an accumulator can be updated again, and a little more, because no core keeps to the least."""
LONGEST_TILE = 80
"""A tile of more instructions than this takes long to compile, and hides no more latency."""
PAGE = 4096
"""Rows that lie a multiple of this apart compete for one set of L1, which has eight ways."""
TYPICAL_SIZE = 1024
"""What a size parameter is taken to be, unless its bound is lower."""
SHORT_ROW = 8
"""A vector loop of fewer iterations leaves lanes idle."""
LONG_ROW = 256
"""A vector loop of this many iterations spends little on its start and its tail."""


def trips(*loops: For) -> int:
    """How many iterations to plan for."""
    return math.prod(most(loop) if is_fixed(loop) else min(most(loop), TYPICAL_SIZE) for loop in loops)


def lanes(stage: Stage, target: CpuTarget) -> int:
    """How many iterations of a stage fit in a vector."""
    return target.lanes(access.buffer.dtype for access in stage.accesses)


def access_cost(stage: Stage, access: Load | Store, loop: For, target: CpuTarget) -> float:
    """How many plain vector loads or stores an access is worth, if `loop` is the vector loop."""
    stride = stage.stride(access, loop)
    if stride in (0, 1):
        return 1
    if isinstance(access, Load):  # a short stride is a few loads and a shuffle, and a long one is a gather
        return 1.5 * (abs(stride) if stride is not None and -1 <= stride <= 4 else lanes(stage, target))
    return 3 * lanes(stage, target)


def operations(stage: Stage | None) -> int:
    """About how many instructions a stage's arithmetic takes."""
    names = [node.name for node in find(stage.store.value if stage else (), Op) if node.dtype is not INDEX]
    return sum(20 if name in elementary.NAMES else 1 for name in names)


def aliases_in_l1(stage: Stage, load: Load, loop: For) -> bool:
    """Whether the elements that a load reads along a loop all fall in one set of L1."""
    return (stage.stride(load, loop) or 1) * load.dtype.bytes % PAGE == 0


def in_groups(stage: Stage, load: Load, loop: For) -> bool:
    """Whether a loop shares a whole axis of a load with the loop over groups, as in `W[c, group * each + loop]`."""
    axis, others = axis_of(load, loop), [other for other in stage.spatial if other.var != loop.var]
    index, extent = simplify(load.indices[axis], {}), load.buffer.shape[axis]
    whole = (other for other in others if is_fixed(loop, other) and extent == Const(most(other) * most(loop)))
    return any(index == simplify(other.var * most(loop) + loop.var, {}) for other in whole)


def _is_only_limited(stage: Stage, loop: For) -> bool:
    """Whether a stage's value uses a loop's variable only to index, and to compare it with limits."""

    def without(node: Node) -> Node | None:
        is_limit = isinstance(node, Op) and node.name in ("lt", "le", "gt", "ge") and loop.var in node.args
        return TRUE if is_limit or isinstance(node, Load) else None

    return loop.var not in variables(rewrite(stage.store.value, without))


def contiguous_tail(stage: Stage, loops: Sequence[For]) -> list[For]:
    """The last of some adjacent loops that every access walks as it would one loop, until they make a long row."""
    tail = list(loops[-1:])
    for loop in reversed(loops[:-1]):
        if trips(*tail) >= LONG_ROW or not is_fixed(*tail):
            break
        inner = next((each for each in reversed(tail) if most(each) != 1), None)
        if inner and most(loop) != 1:
            strides = [(stage.stride(at, loop), stage.stride(at, inner)) for at in stage.accesses]
            # A value that uses a variable would need a division in each lane to get it back. A limit on the outer
            # one, as around an image of three channels, needs none.
            free = loop.var not in stage.value_vars or (trips(*tail) < SHORT_ROW and _is_only_limited(stage, loop))
            used = not free or any(each.var in stage.value_vars for each in tail if most(each) != 1)
            if used or any(b is None or a != b * trips(*tail) for a, b in strides):
                break
        tail.insert(0, loop)
    return tail


def row_cycles(stage: Stage, row: Sequence[For], target: CpuTarget) -> float:
    """The time of a reduction whose last loops make the vector loop, with a partial result in each lane."""
    last, width = max(reversed(row), key=lambda loop: most(loop) > 1), lanes(stage, target)
    step = max(sum(access_cost(stage, load, last, target) for load in stage.loads), operations(stage), 2) / 2
    vectors = trips(*stage.reduce[: -len(row)]) * math.ceil(trips(*row) / width)
    return trips(*stage.spatial) * (vectors * step + 2 * width)  # the lanes of each output are added one by one


def pieces(total: int, size: int) -> list[int]:
    """The sizes of the tiles that cover `total`. The last may be ragged."""
    return [min(size, total - start) for start in range(0, total, size)]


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
    grouped = len(places) == 1 and in_groups(stage, load, loop)
    plain = (grouped or places == [loop.var]) and len(variables(load)) <= len(load.indices) + grouped
    if not target.has_caches or not plain:
        return None  # a window, as in X[i + r], has no panels
    elements, scattered = trips(*indexed_by(load, stage.loops)), stage.stride(load, loop) != 1
    ragged = not is_fixed(loop)  # only a padded copy lets such a tile stay in registers
    if not (scattered or ragged) and elements * load.dtype.bytes <= target.l1_bytes:
        return None
    if load.buffer.name in options.constants:  # it is packed once, at build time
        return 0
    cycles = elements / lanes(stage, target) * (access_cost(stage, load, loop, target) / 2 + 1)
    return cycles if trips(*stage.loops) > elements * (4 if scattered or ragged else 16) else None  # enough reuse


def _takes_a_line_each(stage: Stage, load: Load, down: For | None) -> bool:
    """Whether no two rows or terms of a tile find their elements in one cache line, as with channels first."""

    def is_far(loop: For) -> bool:
        if (stride := stage.stride(load, loop)) is None:  # as it is across rows whose length is a size parameter
            return loop.var not in variables(load.indices[-1])
        return abs(stride) * load.dtype.bytes >= CACHE_LINE

    return all(is_far(loop) for loop in (down, *stage.reduce) if loop and most(loop) > 1)


def _cover(loop: For | None, total: int, size: int) -> list[tuple[float, int]]:
    """How many tiles of each size cover `total`. Where a loop's extent varies, a ragged tile costs as a whole one."""
    if loop and not is_fixed(loop):
        return [(math.ceil(total / size) + 0.25, size)]
    return [(times, part) for times, part in ((total // size, size), (1, total % size)) if times and part]


def _tilings(stage: Stage, across: For, down: For | None, target: CpuTarget, options: Options) -> Iterator[Tiling]:
    """Every tile along two loops that fits the registers. Below, a tile is `high` rows of `wide` vectors."""
    vectors = [load for load in stage.loads if indexed_by(load, [across])]
    tall = [load for load in stage.loads if down and indexed_by(load, [down])]
    shared = min(vectors, key=lambda load: trips(*indexed_by(load, stage.spatial)), default=None)
    packings = {} if shared is None else {shared: _packing(stage, shared, across, target, options)}
    for load in tall:  # a transposed left operand would take a new cache line for each term
        if down and load not in vectors and stage.stride(load, down) == 1 and len(stage.loads) == 2:
            packings[load] = _packing(stage, load, down, target, options)
    packed = {load: cycles for load, cycles in packings.items() if cycles is not None}
    costs = {load: 1 if load in packed else access_cost(stage, load, across, target) for load in stage.loads}
    for load in tall if target.has_caches else ():
        if load not in packed and load not in vectors and _takes_a_line_each(stage, load, down):
            costs[load] *= 3
    work = 1 if as_contraction(stage) else operations(stage) or 1
    finish = access_cost(stage, stage.store, across, target)
    width, steps = lanes(stage, target), trips(*stage.reduce)
    held = sum(load not in tall for load in vectors) if down else 0  # operands that stay in registers down the rows

    def cycles(high: int, wide: int) -> float:
        # A step waits for the slowest of the accumulators' latency, the arithmetic units and the load ports.
        loads = sum(cost * high ** (load in tall) * wide ** (load in vectors) for load, cost in costs.items())
        stalls = (loads + held * wide * (width > 1) / 2) / 10  # a shared operand comes from L2, a vector at a time
        return steps * (max(LATENCY, high * wide * work / 2, loads / 2) + stalls) + high * wide * finish + 10

    rows, columns = trips(down) if down else 1, math.ceil(trips(across) / width)
    repeats = trips(*(loop for loop in stage.spatial if loop is not across and loop is not down))
    fuses = not options.strict or (isinstance(stage.store.value, Op) and stage.store.value.name == "fma")
    free = target.registers - 1 - (not (fuses and target.has_fma))  # less a broadcast, and a product if there is no fma
    most_updates = max(LONGEST_TILE / (work + sum(cost - 1 for cost in costs.values())), 2)
    tallest = 8 if down and any(aliases_in_l1(stage, load, down) for load in tall if load not in packed) else 12
    heights, widths = range(2, min(rows, tallest) + 1) if down else [1], range(1 + (width == 1), min(columns, 8) + 1)
    for high, wide in product(heights, widths):
        scalars = high if down and "neon" in target.features else 0  # NEON multiplies by a lane of a register
        spare = most(across) % width > 0 and wide == columns > 1  # LLVM spills a tile whose last vector is short
        if (high + held) * wide + scalars + spare <= free and high * wide <= most_updates:
            tiles = list(product(_cover(down, rows, high), _cover(across, columns, wide)))
            total = sum(some * more * cycles(part, other) for (some, part), (more, other) in tiles) * repeats
            total = total * 1.01 ** len(tiles) + sum(packed.values())  # each ragged tile is more code
            yield Tiling(total, across, min(wide * width, most(across)), down, high, shared, tuple(packed))
