"""What a saved kernel holds: its guards, its lowered programs with their packed weights, and their machine code.

The code is the kernel cache's entries for those programs. So a back end needs nothing of its own to be saved: loading
compiles each plan as a warm start does, and the file answers in place of the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, product
from numbers import Integral

from refcomp.graph.specialize import Continuation, Generic, History, Inputs, Specialization
from refcomp.runtime.device import Device
from refcomp.runtime.variant import Lowered, Variant
from refcomp.spec.backend import Cache, Sizes, Target
from refcomp.spec.expr import Var
from refcomp.spec.graph import Graph
from refcomp.support.errors import Error

Ranges = Mapping[str, int | Iterable[int]]
"""The values that each size may take, by name."""
Cases = Callable[[Generic], Iterable[tuple[Specialization, Variant | None]]]

MOST_COMBINATIONS = 1 << 16
_SMALL = (1, 2, 32)  # the ends of the first two ranges of sizes


@dataclass(eq=False)
class Code:
    """A cache that keeps all that passes through it."""

    source: Cache
    entries: dict[str, bytes] = field(default_factory=dict)

    def __call__(self, key: str, make: Callable[[], bytes]) -> bytes:
        return self.entries.get(key) or self.entries.setdefault(key, self.source(key, make))


@dataclass(frozen=True)
class WithCode(Device):
    """A device whose cache is a saved kernel's."""

    code: Code = field(kw_only=True)
    cache = property(lambda self: self.code)


@dataclass(frozen=True, eq=False)
class SavedVariant:
    """A lowered program, and the sizes of the `Variant.parts` that it has code for."""

    lowered: Lowered
    parts: Sequence[tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Part(Generic):
    """All that is left of a generic program: the cases that had been made of it."""

    cases: Sequence[tuple[Specialization, SavedVariant | None]]

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        raise NotImplementedError


@dataclass(frozen=True)
class Saved:
    """A whole kernel. `interface` is what `Entry.interface` gave."""

    target: Target
    interface: object
    start: Part
    code: dict[str, bytes]


def combinations(params: Sequence[Var], ranges: Ranges) -> Iterator[Sizes]:
    """Every choice of the sizes. One that `ranges` leaves out gets small values."""
    names = [var.name for var in params]
    if unknown := [str(name) for name in ranges if name not in names]:
        raise Error(f"there is no size {', '.join(unknown)}; the sizes are {', '.join(names) or 'none'}")

    def values(var: Var) -> list[int]:
        given = ranges.get(var.name, sorted({min(max(n, var.least), var.bound or 0) for n in _SMALL}))
        found = list(islice(given, MOST_COMBINATIONS + 1)) if isinstance(given, Iterable) else [given]
        if not found or not all(isinstance(n, Integral) and var.least <= n <= (var.bound or 0) for n in found):
            raise Error(f"the size {var.name} needs some whole numbers from {var.least} to {var.bound}")
        return list(map(int, found))

    choices = list(map(values, params))
    if math.prod(map(len, choices)) > MOST_COMBINATIONS:
        raise Error(f"the sizes have over {MOST_COMBINATIONS:,} combinations; give the ends of their ranges instead")
    return (dict(zip(names, choice, strict=True)) for choice in product(*choices))


def gather(device: Device, interface: object, start: Generic, cases: Cases) -> Saved:
    """A kernel's cases with their code. One that leads to a graph break, and never ran past it, is left out."""
    # Making one entry may ask for others, such as a kernel's object file. Loading asks only for the first, which are
    # those that a second pass over the same programs takes from the first pass.
    everything = Code(device.cache)
    needed = Code(everything)

    @cache
    def saved(variant: Variant) -> SavedVariant:
        lowered, parts = variant.lowered, sorted(variant.parts)
        for threads, code in product((1, 2), (everything, needed)):  # code for one thread is not that for several
            again = Variant(WithCode(device.backend, device.target, threads, code=code), lowered)
            for executable in [again.whole] if again.whole else (again.part(*sizes) for sizes in parts):
                executable.prefetch()
        return SavedVariant(replace(lowered, sources={}) if isinstance(lowered.program, Graph) else lowered, parts)

    def part(generic: Generic) -> Part:
        found = []
        for made, variant in cases(generic):
            if isinstance(following := made.results, Continuation):
                if not (rest := part(following.rest)).cases:
                    continue
                loop = following.loop and replace(following.loop, body=part(following.loop.body))
                made = replace(made, results=replace(following, rest=rest, loop=loop))
            # The program as it was traced has the weights before packing, which no call needs.
            found.append((replace(made, program=variant.program), saved(variant)) if variant else (made, None))
        return Part(found)

    return Saved(device.target, interface, part(start), needed.entries)
