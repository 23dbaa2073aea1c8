"""Run-time dependence testing with a shadow array: whether lanes that ran together touched each other's elements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from refcomp.interp.vectorized.memory import Lane, Memory, Place, Site, Value, first_lane, pick
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import WARP, For


@dataclass(eq=False)
class Level:
    """The iterations of a loop that are running together, all the threads of a GPU block, or at the root the trials.

    `index` tells lanes apart and is below `radix`. It has `size` values, along the lane axis `-axes` if it has several.
    """

    parent: Level | None
    key: str
    loops: Sequence[For]
    index: Value
    radix: int
    size: int
    threads: tuple[int, ...] = ()
    """The extent of each thread loop. A group of threads that acts as one has an index past those of the threads."""

    def __post_init__(self) -> None:
        parent = self.parent
        self.chain: tuple[Level, ...] = (*parent.chain, self) if parent else ()
        self.axes: int = (parent.axes if parent else 0) + (type(self.index) is np.ndarray)
        self.lanes: int = (parent.lanes if parent else 1) * self.size


Entry = tuple[Site, int, bool, Level]
"""An access: its site and offset, whether it writes, and who made it."""


@dataclass(eq=False)
class AccessLog:
    """The accesses of one running loop to the buffers that it writes, each with its place in the program.

    Accumulations into the `reduced` buffers count as the work of one extra iteration, `everyone`.
    """

    written: Collection[Buffer]
    reduced: Collection[Buffer] = ()
    everyone: Level | None = None
    specialized: bool = False
    """Whether its threads also meet in ways that it does not see."""
    entries: dict[Memory, dict[Entry, Place]] = field(default_factory=lambda: defaultdict(dict))
    checked: dict[Memory, int] = field(default_factory=dict)
    """How many of a memory's entries are known not to conflict."""
    terms: dict[Memory, dict[Entry, Place]] = field(default_factory=lambda: defaultdict(dict))
    """The accumulations again, each under the iteration that made it."""

    def contested(self, memory: Memory) -> np.ndarray:
        """Which elements several iterations really share. One that an iteration sums alone is its own to read."""
        plain = {entry: place for entry, place in self.entries[memory].items() if entry[3] is not self.everyone}
        found = np.zeros(memory.data.size, bool)
        for (site, offset, _, _), foreign, _, _ in _foreign(memory, plain | self.terms[memory]):
            if np.ndim(lanes := foreign if site.mask is None else foreign & site.mask):
                Site(site.address, lanes).put(found, offset, True)
            else:
                site.put(found, offset, True)
        return found


def _foreign(memory: Memory, entries: dict[Entry, Place]) -> Iterator[tuple[Entry, Value, Value, Value]]:
    """Each access that touches another lane's element: in which lanes, and the numbers of the owner and of the lane.

    Each written element is given to one of its writers, and then no other lane may touch it. Which writer NumPy's
    scatter keeps does not matter: any other writer then finds a number that is not its own.
    """
    owners = memory.owners
    numbers = {level: _number(level.chain[memory.depth :]) for level in {entry[3] for entry in entries}}
    for site, offset, writes, level in entries:
        if not writes and (site, offset, True, level) not in entries:  # an update's write marks them anyway
            site.put(owners, offset, -1)
    for site, offset, writes, level in entries:
        if writes:
            site.put(owners, offset, numbers[level])
    for entry in entries:
        site, offset, _, level = entry
        found = site.take(owners, offset)
        foreign = found != numbers[level]
        if site.anywhere(foreign) and site.anywhere(foreign := foreign & (found >= 0)):
            yield entry, foreign, found, numbers[level]


class Conflict(NamedTuple):
    """The loop in which two lanes share a written element, and the lane and place of one of their accesses."""

    level: Level
    words: str
    lane: Lane
    place: Place


def find_conflict(memory: Memory, entries: dict[Entry, Place], among: np.ndarray | None = None) -> Conflict | None:
    """Two lanes that share a written element, which is one of `among` if that is given."""
    for entry, foreign, owners, numbers in _foreign(memory, entries):
        site, offset, writes, level = entry
        if among is not None and not site.anywhere(foreign := foreign & site.take(among, offset)):
            continue
        lane = first_lane(foreign, site.mask)
        theirs, ours = pick(owners, lane), pick(numbers, lane)
        # Strip digits from the innermost loop outwards. The last one that differs names the loop that carries it.
        for candidate in reversed(level.chain[memory.depth :]):
            (theirs, writer), (ours, other) = divmod(theirs, candidate.radix), divmod(ours, candidate.radix)
            if theirs == ours:
                name = memory.name(offset + pick(site.address, lane), lane)
                return Conflict(candidate, _describe(candidate, name, writer, other, writes), lane, entries[entry])
    return None


def _number(chain: Sequence[Level]) -> Value:
    """Each lane's iteration as one mixed-radix number, with the outermost loop as its first digit."""
    number = chain[0].index
    for level in chain[1:]:
        number = number * level.radix + level.index
    return number


def _describe(level: Level, name: str, writer: int, other: int, both_write: bool) -> str:
    clash = f"{_who(level, writer)} writes {name}, which {_who(level, other)} reads"
    if both_write:
        clash = " and ".join(_who(level, one) for one in sorted((writer, other))) + f" both write {name}"
    if level.threads:
        return f"race between threads: {clash}, with no barrier in between"
    loop = level.loops[0]
    return f"race in the {loop.thread or loop.kind} loop {level.key}: {clash}"


def _who(level: Level, index: int) -> str:
    if not level.threads:
        return f"{level.key}={index}" if index < level.radix - 1 else "the reduction"
    count = level.radix // 2
    return f"thread {index}" if index < count else f"warp {(index - count) // WARP}"
