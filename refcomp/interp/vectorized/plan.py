"""Guesses which loops can run as lanes and which scratch buffers are private. Running verifies every guess."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import log2, prod

import numpy as np

from refcomp.interp.reference import is_reduction
from refcomp.spec import ir
from refcomp.spec.access import Access, accesses, inner_vars, window
from refcomp.spec.addresses import shape_at
from refcomp.spec.affine import Interval, greatest
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.expr import ZERO, Buffer, Expr, Var, variables
from refcomp.spec.fragments import HOLDERS
from refcomp.support.pages import on_small_pages

LANES = 1 << 15
"""How many lanes to aim for: enough to hide Python's overhead, and few enough to stay in the cache."""
HELD = 1 << 25
"""The most scratch elements that all lanes together should hold."""
SMALL = 256
"""A private buffer of this many elements is not worth shrinking."""
Only = Mapping[str, Sequence[int]]
"""For some loops, by name, the only iterations to run, ascending."""


class Misspeculation(Exception):
    """A guess was wrong. `Feedback` now says so, and the program must start again."""


@dataclass
class Feedback:
    """What running has shown about the guesses. Loops go by name."""

    serial: set[str] = field(default_factory=set)
    """The loops that carry a dependence."""
    cuts: dict[str, set[int]] = field(default_factory=dict)
    """Iterations that must not run together with earlier ones, so that a trap in them is certain."""
    reductions: set[tuple[str, Buffer]] = field(default_factory=set)
    """Each thread loop, with a buffer in which its iterations accumulate into one element."""
    hoists: Counter[Buffer] = field(default_factory=Counter)
    """By how many loops a private buffer has moved outwards, since an iteration read what an earlier one wrote."""
    full_copies: set[Buffer] = field(default_factory=set)
    """Buffers of which every lane needs a whole copy."""
    exchanged: set[Buffer] = field(default_factory=set)
    """Global buffers that specialised warps hand to each other, so that only clocks can tell a race."""


@dataclass(frozen=True)
class Placement:
    """How a scratch buffer is held: afresh in each iteration of `loop`, or where it is declared if that is None.

    Only the box at `origins` is held. Iterations of the `invariant` loops fill it alike, so their lanes share one copy.
    `depth` counts the loops that have their own copy.
    """

    loop: str | None
    depth: int
    origins: tuple[Expr, ...]
    extents: tuple[int, ...]
    invariant: frozenset[str]


@dataclass
class Cost:
    """An estimate of what running some statements takes, if every loop that can runs as lanes."""

    work: int = 0
    """How many stores they make, in how many `steps` of Python."""
    steps: int = 0
    log_lanes: float = 0.0
    held: int = 0
    """How many elements of scratch they hold at once."""
    synchronises: bool = False

    @property
    def lanes(self) -> float:
        """The lanes of a typical step."""
        return 2 ** (self.log_lanes / self.steps) if self.steps else 1

    def add(self, other: Cost, serial: int = 1, lanes: float = 1) -> None:
        """Count `other` in, repeated and widened."""
        self.work += int(other.work * serial * lanes)
        self.steps += other.steps * serial
        self.log_lanes += (other.log_lanes + other.steps * log2(lanes or 1)) * serial
        self.held = max(self.held, int(other.held * lanes))
        self.synchronises |= other.synchronises


def loop_key(loop: ir.For, call: ir.Stmt | None) -> str:
    """A loop's name, which for a loop of an instruction's body includes the instruction's."""
    name = loop.var.name
    return call.instruction.name + name if loop.in_instruction and isinstance(call, ir.Call) else name


class Plan:
    """The guesses for one func at given sizes. With `stops`, they suit a debugger that stops the program."""

    def __init__(self, func: ir.Func, sizes: Mapping[Var, int], feedback: Feedback, only: Only, stops: bool) -> None:
        self.func, self.sizes, self.feedback, self.only, self.stops = func, sizes, feedback, only, stops
        self.placements: dict[Buffer, Placement] = {}
        self.serial = set(feedback.serial)
        self.reductions = set(feedback.reductions)
        self.written: dict[str, set[Buffer]] = defaultdict(set)
        """For each loop, the buffers that it writes and that its iterations share."""
        self.reducible: dict[str, set[Buffer]] = defaultdict(set)
        self.costs: dict[str, Cost] = {}
        self.waits = bool(ir.statements_of(func, ir.Wait))
        self._named = {var.name: size for var, size in sizes.items()}
        self._depths = dict.fromkeys(func.scratch, 0)
        self._survey(func.body, 0)
        uses: dict[Buffer, list[Access]] = defaultdict(list)
        by_stmt: dict[int, list[Access]] = defaultdict(list)
        for access in accesses(func):
            uses[access.buffer].append(access)
            by_stmt[id(access.stmt)].append(access)
        for buffer in self._depths:
            self.placements[buffer] = self._place(buffer, uses[buffer], by_stmt)
        for buffer, found in uses.items():
            self._guess_lanes(buffer, [access for access in found if access.writes])
        self.cost = self._cost(func.body, {var: (size, size) for var, size in sizes.items()}, None)

    def clocked(self, buffer: Buffer) -> bool:
        """Whether vector clocks order the accesses to a buffer, among specialised warps."""
        return buffer.scope == "shared" or buffer in self.feedback.exchanged

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        """A buffer's extents at these sizes."""
        return shape_at(buffer, self._named)

    def zeros(self, size: int, dtype: np.dtype[np.generic]) -> np.ndarray:
        """Memory for a buffer. A slice may touch one column of a large one, and should not pay for the rest."""
        array = np.zeros(size, dtype)
        if self.only:
            on_small_pages(array)
        return array

    def private_to(self, loop: ir.For) -> list[Buffer]:
        """The buffers that are guessed to be private to the iterations of `loop`."""
        return [buffer for buffer, placement in self.placements.items() if placement.loop == loop.var.name]

    def _survey(self, body: ir.Body, depth: int) -> None:
        for stmt in body:
            if isinstance(stmt, ir.Alloc):
                self._depths[stmt.buffer] = min(depth, self._depths.get(stmt.buffer, depth))  # it may have several
            self._survey(ir.inner(stmt), depth + isinstance(stmt, ir.For))

    def _place(self, buffer: Buffer, found: list[Access], by_stmt: Mapping[int, list[Access]]) -> Placement:
        declared = depth = self._depths[buffer]
        shape = self.shape(buffer)
        origins: list[Expr] = [ZERO] * len(shape)
        extents = list(shape)
        if not found or self.stops or (self.func.lowered and buffer.scope in HOLDERS):
            return Placement(None, depth, tuple(origins), shape, frozenset())
        # Privatisation: sink the allocation through every loop that holds all of its uses. Each copy starts unwritten,
        # so an iteration that depends on an earlier one reads an unwritten element, and the buffer is hoisted again.
        loops = found[0].loops
        for loop in loops[declared:]:
            around = all(len(access.loops) > depth and access.loops[depth].var == loop.var for access in found)
            if not around or loop.in_instruction or (self.func.lowered and loop.concurrent):
                break
            depth += 1
        if self.waits and any(isinstance(access.stmt, ir.Call) and access.stmt.instruction.queue for access in found):
            # A copy may still be under way in the next iteration of a serial loop, where a fresh buffer would hide it.
            while depth > declared and not loops[depth - 1].concurrent:
                depth -= 1
        depth = max(depth - self.feedback.hoists[buffer], declared)
        invariant: set[Var] = set()
        if buffer not in self.feedback.full_copies and prod(shape) > SMALL:
            if depth > declared:  # array contraction: keep only the box that one iteration touches
                for axis, (origin, extent) in enumerate(window(found, inner_vars(found, depth))):
                    if 0 < (count := evaluate(extent, self.sizes)) < shape[axis]:
                        origins[axis], extents[axis] = origin, count
            # A buffer filled from parameters, with no regard to some loop, needs no copy for each of that loop's lanes.
            filling = [other for access in found if access.writes for other in by_stmt[id(access.stmt)]]
            if all(other.writes or (other.buffer != buffer and other.buffer not in self._depths) for other in filling):
                parts = (part for other in filling for part in (*other.indices, *other.conditions))
                invariant = {loop.var for loop in loops[:depth]} - variables(parts)
        name = loops[depth - 1].var.name if depth > declared else None
        return Placement(name, depth, tuple(origins), tuple(extents), frozenset(var.name for var in invariant))

    def _guess_lanes(self, buffer: Buffer, stores: list[Access]) -> None:
        """A loop whose variable is missing from a store's indices writes one element again and again."""
        depth = self.placements[buffer].depth if buffer in self.placements else 0
        for store in stores:
            used = variables(store.indices)
            for loop in store.loops[depth:]:
                key = loop_key(loop, store.stmt)
                self.written[key].add(buffer)
                # An index that comes from data may differ in each lane, so that loop is tried as lanes.
                repeats = loop.var not in used and used.isdisjoint(store.data)
                if repeats and (self.stops or not loop.concurrent):
                    self.serial.add(key)
                if loop.thread in ir.THREAD_AXES and not self.func.lowered and is_reduction(stores, loop):
                    self.reducible[key].add(buffer)
                    if repeats:
                        self.reductions.add((key, buffer))

    def _cost(self, body: ir.Body, ranges: Mapping[Var, Interval], call: ir.Call | None) -> Cost:
        total = Cost()
        for stmt in body:
            if isinstance(stmt, ir.For):
                self._add_loop(total, stmt, ranges, call)
            elif isinstance(stmt, ir.Call):
                once = self._cost(stmt.instruction.body.body, {}, stmt)
                if stmt.instruction.tensor_core:
                    once = Cost(once.work, 1, log2(max(once.work / 4, 1)))
                total.add(once, lanes=1 / ir.GROUP_THREADS[stmt.instruction.issuer] if self.func.lowered else 1)
            elif ir.inner(stmt):
                within = self._cost(ir.inner(stmt), ranges, call)
                if isinstance(stmt, ir.Alloc) and not self.placements[stmt.buffer].loop:
                    within.held += prod(self.placements[stmt.buffer].extents)
                within.synchronises |= isinstance(stmt, ir.SYNCHRONISING)
                total.add(within)
            else:
                total.add(Cost(synchronises=True) if isinstance(stmt, ir.SYNCHRONISING) else Cost(1, 1))
        return total

    def _add_loop(self, total: Cost, loop: ir.For, ranges: Mapping[Var, Interval], call: ir.Call | None) -> None:
        key = f"{call.instruction.name}.{loop.var.name}" if call else loop.var.name
        count = greatest(loop.extent, ranges)
        once = self.costs[key] = self._cost(loop.body, {**ranges, loop.var: (0, max(count - 1, 0))}, call)
        once.held += sum(prod(self.placements[buffer].extents) for buffer in self.private_to(loop) if not call)
        # A sum across threads keeps its serial order, and a barrier must be met once in each iteration.
        if any(key == name for name, _ in self.reductions) or once.synchronises:
            self.serial.add(key)
        count = len(self.only[key]) if key in self.only else count
        if self.func.lowered and loop.thread in ir.THREAD_AXES:
            total.add(once, lanes=count)
            total.synchronises = False  # its barriers are among its own threads
        elif key in self.serial:
            total.add(once, serial=count)
        else:
            total.add(once, lanes=count)

    def invariant(self, key: str) -> Collection[str]:
        """The loops around the loop `key` along which nothing that it computes varies."""
        if not (written := self.written[key]) or written - self.placements.keys():
            return ()
        return frozenset.intersection(*(self.placements[buffer].invariant for buffer in written))
