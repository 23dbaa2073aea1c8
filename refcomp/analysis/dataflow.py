"""Whether reads still get the same values when a definition runs somewhere else.

Each question is asked within one iteration of the `depth` outermost loops, and answered with a witness or None.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from refcomp.analysis.coverage import missed, unwritten_read
from refcomp.analysis.definitions import StoreBlock
from refcomp.analysis.dependence import Conflict, conflict, pairs
from refcomp.analysis.faults import describe, overrun
from refcomp.analysis.order import runs_before, shared_loops
from refcomp.analysis.solver import Domain, Point
from refcomp.spec.access import Access, uses
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import Func

Reads = tuple[Func, Sequence[Access]]
"""Some reads, and the func whose writes they see."""


def writes_to(func: Func, buffer: Buffer) -> list[Access]:
    """A func's writes to one buffer, in program order."""
    return [access for access in uses(func, buffer) if access.writes]


def common_depth(found: Sequence[Access]) -> int:
    """How many loops stand around all of some accesses."""
    return min((len(shared_loops(found[0], access)) for access in found), default=0)


def precedes(first: Access, second: Access, depth: int) -> Conflict | None:
    """A run of `first` and a later run of `second` at one element."""
    if len(shared := shared_loops(first, second)) < depth:
        return None
    return conflict(first, second, [loop.var for loop in shared[:depth]], runs_before(first, second))


def any_precedes(firsts: Sequence[Access], seconds: Sequence[Access], depth: int) -> Conflict | None:
    """A dependence from one of `firsts` to one of `seconds`."""
    return next(filter(None, (precedes(first, second, depth) for first, second in pairs(firsts, seconds))), None)


def unwritten(func: Func, reads: Iterable[Access], depth: int = 0) -> str | None:
    """A read of an element that has not been written yet."""
    for read in reads:
        if point := unwritten_read(read, writes_to(func, read.buffer), depth):
            return f"{describe(read, point)} before it is written."
    return None


def unfinished(producer: StoreBlock, reads: Iterable[Access]) -> str | None:
    """A read that stands inside the producer's reduction, and so sees partial results."""
    for read in reads:
        if len(shared_loops(producer.write, read)) > producer.depth:
            loop, name = producer.write.loops[producer.depth], producer.block.name
            element = read.buffer[read.indices]
            return f'At {loop.var.name}=0, {element} is read while block "{name}" has added only some of its terms.'
    return None


def changed_input(sides: Sequence[Reads], depth: int, seen: frozenset[Buffer] = frozenset()) -> str | None:
    """A write that comes before some reads of a buffer and after others, so that they may see different values.

    The sides' funcs have the same writes to those buffers. A write that only repeats a definition does not count.
    """
    for buffer in dict.fromkeys(read.buffer for _, reads in sides for read in reads):
        own = [(func, [read for read in reads if read.buffer == buffer]) for func, reads in sides]
        # Each write, as it stands in each side. It is harmless if it is before all the reads or after them all.
        for copies in zip(*(writes_to(func, buffer) for func, _ in own), strict=True):
            meetings = [(write, read) for write, (_, reads) in zip(copies, own, strict=True) for read in reads]
            if not (between := _between(meetings, depth)):
                continue
            # Otherwise it must only store again what was there, as a producer does that was computed at a loop.
            if buffer in seen or not all(_recomputed(func, buffer, reads, depth, seen) for func, reads in own):
                return between
            break
    return None


def _between(meetings: Sequence[tuple[Access, Access]], depth: int) -> str | None:
    """Whether some write precedes its read while another follows its own. The likelier "no" is asked first."""
    orders = [meetings, [pair[::-1] for pair in meetings]]
    found = []
    # Both must be found, so one that is not ends the search.
    for ordered in sorted(orders, key=lambda ordered: ordered[0][0].order < ordered[0][1].order):
        found.append(next(filter(None, (precedes(first, second, depth) for first, second in ordered)), None))
        if found[-1] is None:
            return None
    return f"{found[0]} That write would come before one read and after another."


def _recomputed(func: Func, buffer: Buffer, reads: Sequence[Access], depth: int, seen: frozenset[Buffer]) -> bool:
    """Whether every write gives an element the same value, and `reads` see that value."""
    block = writes_to(func, buffer)[0].block
    producer = block and StoreBlock.of(func, block)
    return bool(
        producer
        and not producer.impurity
        and not unfinished(producer, reads)
        and not unwritten(func, reads, depth)
        and not changed_input([(func, producer.inputs)], depth, seen | {buffer})
    )


def unmatched(access: Access, other: Access, depth: int) -> Point | None:
    """A run of `access` at an element that no run of `other` touches."""
    if not all(map(access.is_static, access.indices)) or not other.is_certain:
        return Point({}, certain=False)
    domain, source = (Domain(each.loops[depth:], each.static_conditions) for each in (access, other))
    return missed(access.indices, domain, other.indices, source, access.loops[:depth])


def faulty(func: Func, found: Sequence[Access]) -> str | None:
    """One of some accesses that may be out of bounds, or may read scratch that is unwritten."""
    reads = [access for access in found if not access.writes and access.buffer not in func.params]
    return next(filter(None, map(overrun, found)), None) or unwritten(func, reads)
