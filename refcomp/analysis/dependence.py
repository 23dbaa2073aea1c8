"""Dependence testing: whether two accesses can touch one element, and whether a loop's iterations are independent."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from refcomp.analysis.coverage import is_private
from refcomp.analysis.order import primed, primed_loops, shared_loops
from refcomp.analysis.radix import agreeing
from refcomp.analysis.reducers import in_any_order, reducers
from refcomp.analysis.solver import Point, satisfy
from refcomp.spec.access import Access, accesses, under, update_of
from refcomp.spec.affine import ranges_of, simplifier
from refcomp.spec.expr import FALSE, TRUE, Expr, Var, all_of, op, substitute
from refcomp.spec.ir import THREAD_AXES, For, Func, Store


@dataclass(frozen=True)
class Conflict:
    """Two accesses at one element. In `point`, the second one's own loop variables are primed."""

    first: Access
    second: Access
    point: Point
    equal: frozenset[Var]

    def __str__(self) -> str:
        first, second, point = self.first, self.second, self.point
        if not point.certain:
            return f"It cannot be shown that {_act(first)} and {_act(second)} keep to different elements."
        element = point.element(first)
        here = [loop.var for loop in first.loops]
        there = [loop.var if loop.var in self.equal else primed(loop.var) for loop in second.loops]
        moved = {var for var in here if primed(var) in there and point.of(var) != point.of(primed(var))}
        if moved and first.block is second.block:
            who = [point.describe(var for var in here if var in moved)]
            who.append(point.describe(primed(var) for var in here if var in moved))
        else:
            who = [_who(first, point.describe(here)), _who(second, point.describe(there))]
            who[0] = who[0][0].upper() + who[0][1:]
        if first.writes and second.writes:
            return f"{who[0]} and {who[1]} both write {element}."
        verbs = ("writes", "reads") if first.writes else ("reads", "writes")
        return f"{who[0]} {verbs[0]} {element} and {who[1]} {verbs[1]} it."


def _act(access: Access) -> str:
    return f"the {'write' if access.writes else 'read'} of {access.buffer[access.indices]}"


def _who(access: Access, place: str) -> str:
    name = f'block "{access.block.name}"' if access.block else "the statement"
    return f"{name} at {place}" if place else name


def conflict(first: Access, second: Access, equal: Collection[Var] = (), relation: Expr = TRUE) -> Conflict | None:
    """Two runs of the accesses that touch one element, or None if there are provably none.

    The runs are at the same iteration of the `equal` loops, and `relation` holds, in which `primed(var)` is the second
    run's value of a loop variable.
    """
    if relation == FALSE:
        return None
    shared = {loop.var for loop in shared_loops(first, second)}
    # Loops that must be at one iteration for the indices to meet get no second variable. Often that makes `relation`
    # false outright: `A[4 * i + j]` with j < 4 meets itself only at the same i and j, so never with i < i'.
    same = agreeing(first, second, shared, shared.intersection(equal))
    own, renamed = primed_loops(second.loops, same)
    relation = substitute(relation, {primed(var): var for var in same})
    if simplifier(ranges_of([*first.loops, *own])).simplify(relation) == FALSE:
        return None
    conditions = [*first.static_conditions, *substitute(tuple(second.static_conditions), renamed)]
    # An index that comes from data adds no equation, since it may equal anything.
    for one, other in zip(first.indices, second.indices, strict=True):
        if first.is_static(one) and second.is_static(other):
            conditions.append(op("eq", one, substitute(other, renamed)))
    point = satisfy([*first.loops, *own], [relation, *conditions])
    if point is None:
        return None
    certain = point.certain and first.is_certain and second.is_certain
    return Conflict(first, second, Point(point.values, certain), frozenset(same))


def _plainness(access: Access) -> tuple[bool, bool]:
    return not access.writes, access.in_init


def pairs(firsts: Iterable[Access], seconds: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
    """The pairs of accesses to one buffer of which at least one writes. The plainest witnesses come first."""
    for first in sorted(firsts, key=_plainness):
        for second in sorted(seconds, key=_plainness):
            if (first.writes or second.writes) and first.buffer == second.buffer:
                yield first, second


def first_conflict(
    candidates: Iterable[tuple[Access, Access]], test: Callable[[Access, Access], Conflict | None]
) -> Conflict | None:
    """The first conflict that `test` finds. Pairs that no proof could tell apart are tested once."""
    asked = set()
    for first, second in candidates:
        question = first.buffer, *((access.indices, access.loops, access.conditions) for access in (first, second))
        if question not in asked:
            asked.add(question)
            if found := test(first, second):
                return found
    return None


def shared_pairs(func: Func, loop: For) -> Iterator[tuple[Access, Access]]:
    """The `pairs` of accesses within a loop, to the buffers that are not private to its iterations."""
    inside = under(accesses(func), loop)
    stored = {access.buffer for access in inside if access.writes}
    shared = {buffer for buffer in stored if not is_private(func, buffer, loop)}
    return (pair for pair in pairs(inside, inside) if pair[0].buffer in shared)


def outer_vars(access: Access, loop: For) -> list[Var]:
    """The variables of the loops around `loop`, which is one of the access's."""
    found = [outer.var for outer in access.loops]
    return found[: found.index(loop.var)]


def commute(first: Access, second: Access) -> bool:
    """Whether two accesses to one buffer are parts of accumulations that may happen in either order."""
    block = first.block
    joint = (
        block is not None and block is second.block and not (first.in_init or second.in_init) and in_any_order(block)
    )
    return joint or _one_operation(first, second)


def _one_operation(first: Access, second: Access) -> bool:
    stores = [x.stmt for x in (first, second) if isinstance(x.stmt, Store) and x.stmt.buffer == x.buffer]
    one, other = map(update_of, stores) if len(stores) == 2 else (None, None)
    return one is not None and other is not None and one.op == other.op


def rounds(access: Access) -> bool:
    """Whether the order of the accumulation that an access belongs to can change its bits."""
    update, groups = update_of(access.stmt), reducers(access.block) if access.block and not access.in_init else ()
    return (update is not None and update.rounds) or any(group.rounds for group in groups)


def across_threads(first: Access, second: Access) -> bool:
    """Whether two accesses belong to one accumulation or its init, which threads may share."""
    if first.stmt is second.stmt and _one_operation(first, second):
        return True
    init, update = (first, second) if first.in_init else (second, first)
    own_init = init.in_init and init.writes and not update.in_init and init.block is update.block
    return own_init and _one_operation(update, update) and init.indices == update.indices


def carried_dependence(
    func: Func, loop: For, excused: Callable[[Access, Access], bool] | None = None
) -> Conflict | None:
    """Two iterations of `loop` of which one writes an element that the other touches, private buffers aside."""

    def carried(first: Access, second: Access) -> Conflict | None:
        outer, later = outer_vars(first, loop), primed(loop.var)
        found = conflict(first, second, outer, loop.var < later)
        # Iterations 0 and 1 make the clearest witness, if they are one.
        plainer = found and conflict(first, second, outer, all_of([loop.var < later, later < 2]))
        return plainer or found

    return first_conflict((pair for pair in shared_pairs(func, loop) if not (excused and excused(*pair))), carried)


def race(func: Func, loop: For) -> Conflict | None:
    """What stops the iterations of a concurrent loop from running at once."""
    return carried_dependence(func, loop, across_threads if loop.thread in THREAD_AXES else None)
