"""Recognises the reductions whose terms may be regrouped, and finds how two partial results merge.

A block's outputs fall into groups that do not read one another. Each must be proved to be one of these:

- an update by an associative and commutative operation, such as a sum;
- a selection, such as argmax, which only compares its values and picks among them;
- an online softmax (Milakov and Gimelshein, 2018): a maximum, and sums that are rescaled as it grows;
- Welford's count, mean and sum of squared deviations, which merge by the formula of Chan, Golub and LeVeque (1979).
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import numpy as np

from refcomp.analysis.algebra import equal_over_the_reals
from refcomp.spec.access import Update, accesses, update_of
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL
from refcomp.spec.expr import (
    CHOICES,
    COMPARISONS,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    Var,
    all_equal,
    cast,
    const,
    op,
    substitute,
)
from refcomp.spec.ir import Block, Body, If, Let, Store, loaded, written
from refcomp.spec.limits import measure
from refcomp.spec.node import derived, find, map_children

Values = tuple[Expr, ...]
State = tuple[Load, ...]
_MOST_NODES = 20_000
_MOST_SELECTED = 4
"""The proof of a selection tries 27 ** n cases for n outputs."""


class _Unknown(Exception):
    """Some statements or expressions are not of the form that is looked for."""


def replaced(expr: Expr, changes: Mapping[Load, Expr] | Mapping[Expr, Expr]) -> Expr:
    """An expression with some parts replaced, all at once and the largest first."""
    done = dict[Expr, Expr](changes.items())

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = map_children(node, visit)
        return done[node]

    return visit(expr)


def assignments(body: Body) -> dict[Load, Expr] | None:
    """Some stores, named values and branches as one parallel assignment: each element's new value, from the old ones.

    None unless they touch just one element of each buffer that they write, at indices that those do not hold.
    """
    own, touched = written(body), set[Load]()

    def value_of(expr: Expr, known: Mapping[Expr, Expr]) -> Expr:
        if not isinstance(expr, Load):
            return known[expr] if expr in known else map_children(expr, partial(value_of, known=known))
        touched.add(load := map_children(expr, partial(value_of, known=known)))
        return known.get(load, load)

    def run(body: Body, known: dict[Expr, Expr]) -> dict[Expr, Expr]:
        for stmt in body:
            match stmt:
                case Store(buffer, indices, value):
                    touched.add(target := buffer[tuple(value_of(index, known) for index in indices)])
                    known = known | {target: value_of(value, known)}
                case Let(var, value, within):
                    known = run(within, known | {var: value_of(value, known)})
                    del known[var]
                case If(condition, yes, no):
                    test, one, other = value_of(condition, known), run(yes, known), run(no, known)
                    sides = {key: (one.get(key, key), other.get(key, key)) for key in one | other}
                    known = {key: a if a is b else op("if_then_else", test, a, b) for key, (a, b) in sides.items()}
                case _:
                    raise _Unknown
        return known

    try:
        values = {key: value for key, value in run(body, {}).items() if isinstance(key, Load)}
    except _Unknown:
        return None
    if any(measure(each)[0] > _MOST_NODES for each in (*values, *values.values())):
        return None
    plain = not own & loaded(index for target in values for index in target.indices)
    return values if plain and sum(load.buffer in own for load in touched) == len(own) else None


@dataclass(frozen=True)
class Reducer:
    """A group of outputs, with what it takes to reduce its terms in parts.

    A part begins at `start`, and takes a term by `update` where `test` holds. `merge` joins two parts.
    """

    state: State
    start: Values
    update: Values
    merge: Callable[[Values, Values], Values]
    rounds: bool
    test: Expr = TRUE
    plain: Update | None = None
    """The update, if it is by one operation."""
    tie: Expr | None = None
    """For a selection in which the order of the terms decides a tie: whether the update keeps the old state."""
    first_wins: bool = False

    def with_position(self, held: Load, now: Expr) -> Reducer:
        """The selection with one more output: which term it holds. Its parts then merge in any order."""
        assert self.tie is not None

        def merge(one: Values, other: Values) -> Values:
            early, late = (
                tuple(op("select", one[-1] <= other[-1], x, y) for x, y in zip(a, b, strict=True))
                for a, b in ((one, other), (other, one))
            )
            result = self.merge(early[:-1], late[:-1])
            winner, loser = (early, late) if self.first_wins else (late, early)
            return *result, op("select", all_equal(result, winner[:-1]), winner[-1], loser[-1])

        update = *self.update, op("select", self.tie, held, now)
        return Reducer((*self.state, held), (*self.start, const(-1)), update, merge, self.rounds, self.test)


def _reads(expr: Expr, state: Collection[Load]) -> bool:
    return any(load in state for load in find(expr, Load))


def _update(target: Load, value: Expr, state: State) -> Update | None:
    update = update_of(Store(target.buffer, target.indices, value))
    return update if update and not _reads(update.term, state) else None


def _one_operation(state: State, values: Values, init: Values) -> Reducer | None:
    if len(state) > 1 or not (update := _update(state[0], values[0], state)):
        return None
    name = update.op
    return Reducer(state, (update.identity,), values, lambda a, b: (op(name, a[0], b[0]),), update.rounds, plain=update)


def _picked(value: Expr, state: State) -> Iterator[Expr]:
    """What a value may turn out to be."""
    if isinstance(value, Op) and value.name in (*CHOICES, "min", "max") and _reads(value, state):
        for side in value.args[-2:]:
            yield from _picked(side, state)
    else:
        yield value


def _abstracted(value: Expr, names: Sequence[Mapping[Expr, Var]], at: int) -> Expr:
    """Output `at` of a selection, over its `names` for the state and the term. A test compares within one output."""

    def test(condition: Expr) -> Expr:
        if isinstance(condition, Op) and condition.name in ("and", "or", "not") and condition.dtype is BOOL:
            return map_children(condition, test)
        for other in range(len(names)) if isinstance(condition, Op) and condition.name in COMPARISONS else ():
            try:
                return map_children(condition, partial(_abstracted, names=names, at=other))
            except _Unknown:
                continue
        raise _Unknown

    match value:
        case _ if value in names[at]:
            return names[at][value]
        case Op(name, (condition, yes, no)) if name in CHOICES:
            return op("select", test(condition), _abstracted(yes, names, at), _abstracted(no, names, at))
        case Op("min" | "max"):
            return map_children(value, partial(_abstracted, names=names, at=at))
    raise _Unknown


def _selection(state: State, values: Values, init: Values) -> Reducer | None:
    """Only the order among three operands can matter to associativity, so three values for each output try it all."""
    others = [set(_picked(value, state)) - {own} for own, value in zip(state, values, strict=True)]
    terms = tuple(term for found in others for term in found)
    if len(state) > _MOST_SELECTED or any(len(found) != 1 for found in others) or any(_reads(x, state) for x in terms):
        return None
    # A load that only a winner makes would be made for other terms in another order.
    reads = accesses(Store(x.buffer, x.indices, value) for x, value in zip(state, values, strict=True))
    if not set(find(terms, Load)) <= {read.buffer[read.indices] for read in reads if not read.conditions}:
        return None
    left, right = ([Var(f".{side}{at}", own.dtype) for at, own in enumerate(state)] for side in "ab")
    names = [{own: a, term: b} for own, term, a, b in zip(state, terms, left, right, strict=True)]
    try:
        picks = tuple(_abstracted(value, names, at) for at, value in enumerate(values))
    except _Unknown:
        return None

    def pick(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        given = {var: row.astype(var.dtype.numpy) for var, row in zip([*left, *right], [*one, *other], strict=True)}
        return np.array([evaluate(each, given) for each in picks]).astype(np.int8)

    a, b, c = np.indices((3,) * 3 * len(state), np.int8).reshape(3, len(state), -1)
    forth, back = pick(a, b), pick(b, a)
    tied, kept, taken = (forth != back).any(0), (forth == a).all(0), (forth == b).all(0)
    first_wins = bool(kept[tied].all())
    # Positions settle ties only if one operand wins whole, and it is always the earlier or always the later.
    settled = (kept | taken).all() and (first_wins or taken[tied].all())
    if BOOL in (own.dtype for own in state) or (pick(forth, c) != pick(a, pick(b, c))).any():
        return None
    if tied.any() and not settled:
        return None

    def merge(one: Values, other: Values) -> Values:
        return substitute(picks, dict(zip([*left, *right], [*one, *other], strict=True)))

    tie = all_equal(values, state) if first_wins else op("not", all_equal(values, terms))
    # Picking twice changes nothing, so every part may begin with the init. The order decides among NaNs and zeros.
    rounds = any(own.dtype.is_float for own in state)
    return Reducer(state, init, values, merge, rounds, tie=tie if tied.any() else None, first_wins=first_wins)


def _is_term(expr: Expr, unknowns: Collection[Expr]) -> bool:
    """Whether an expression has the same real value whatever some parts of it are."""
    others = {each: Var(f".other{at}", each.dtype) for at, each in enumerate(unknowns)}
    return equal_over_the_reals(expr, replaced(expr, others))


def _softmax(state: State, values: Values, init: Values) -> Reducer | None:
    """Each sum times exp(peak) must grow by a term that does not depend on the state."""
    updates = [_update(own, value, state) for own, value in zip(state, values, strict=True)]
    at = next((at for at, update in enumerate(updates) if update and update.op == "max"), None)
    if at is None or not all(own.dtype.is_float for own in state):
        return None
    dtype, peak = state[at].dtype, Var(".peak", state[at].dtype)
    # A part may see only -inf, as a masked row does, where the whole did not. Scaling by a finite peak avoids a NaN.
    least = const(float(np.nextafter(dtype.numpy.type(-np.inf), dtype.numpy.type(0))), dtype)
    sums = [replaced(value, {values[at]: peak, op("max", values[at], least): peak}) for value in values]

    def scaled(total: Expr, power: Expr) -> Expr:
        return total * cast(op("exp", power), total.dtype)

    for own, total in zip(state, sums, strict=True):
        if own is not state[at] and not _is_term(scaled(total, peak) - scaled(own, state[at]), (*state, peak)):
            return None

    def merge(one: Values, other: Values) -> Values:
        finite = op("max", top := op("max", one[at], other[at]), least)
        found = [scaled(x, one[at] - finite) + scaled(y, other[at] - finite) for x, y in zip(one, other, strict=True)]
        return *found[:at], top, *found[at + 1 :]

    update = [substitute(total, {peak: op("max", values[at], least)}) for total in sums]
    start = tuple(const(dtype.lowest if own is state[at] else 0, own.dtype) for own in state)
    return Reducer(state, start, (*update[:at], values[at], *update[at + 1 :]), merge, True)


def _merged_moments(one: Values, other: Values) -> Values:
    """Counts come first, then means, and then perhaps sums of squared deviations. A part may be empty."""
    dtype, count = one[1].dtype, one[0] + (weight := op("abs", other[0]))
    gap = other[1] - one[1]
    step = gap * (cast(weight, dtype) / cast(op("select", op("eq", count, 0), 1, count), dtype))
    return count, one[1] + step, *(x + other[2] + step * (gap * cast(one[0], dtype)) for x in one[2:])


def _keeps_moments(state: State, values: Values) -> bool:
    """Whether the sum and the sum of squares that a state stands for grow by terms that do not depend on it."""
    terms = [load for load in dict.fromkeys(find(values, Load)) if load not in state]
    if len(terms) == len(state):  # it may be the merge that an earlier step made
        typed = (x for x in permutations(terms) if [each.dtype for each in x] == [own.dtype for own in state])
        if any(_merged_moments(state, each) == values for each in typed):
            return True
    dtype, count = state[1].dtype, _update(state[0], values[0], state)
    if not (count and count.op == "add" and isinstance(count.term, Const) and count.term.value > 0):
        return False
    old = Var(".count", dtype)
    new = old + count.term.value
    reals = [replaced(value, {cast(values[0], dtype): new, cast(state[0], dtype): old}) for value in values]
    growth = [new * reals[1] - old * state[1]]
    growth += [reals[2] + new * reals[1] * reals[1] - own - old * state[1] * state[1] for own in state[2:]]
    return all(_is_term(each, (*state, old)) for each in growth)


def _welford(state: State, values: Values, init: Values) -> Reducer | None:
    for order in permutations(range(len(state))) if len(state) in (2, 3) else ():
        count, mean, *rest = own = tuple(state[at] for at in order)
        begun, update = init[order[0]], tuple(values[at] for at in order)
        typed = mean.dtype.is_float and count.dtype.bits >= 32 and all(x.dtype is mean.dtype for x in rest)
        if typed and isinstance(begun, Const) and begun.value >= 0 and _keeps_moments(own, update):
            return Reducer(own, tuple(const(0, x.dtype) for x in own), update, _merged_moments, True)
    return None


def _reducer(state: State, values: Values, init: Values) -> Reducer | None:
    for kind in (_one_operation, _selection, _softmax, _welford):
        if found := kind(state, values, init):
            return found
    match values[0]:  # terms that a test skips
        case Op("if_then_else", (test, _, _)) if not _reads(test, state):
            taken = tuple(value.args[1] for value in values if isinstance(value, Op) and value.name == "if_then_else")
            if len(taken) == len(state) and values == tuple(map(partial(op, "if_then_else", test), taken, state)):
                found = _reducer(state, taken, init)
                return replace(found, test=test, plain=None) if found and found.test == TRUE else None
    return None


@derived
def reducers(block: Block) -> Sequence[Reducer]:
    """A reducer for each group of a block's outputs, or none if the block's terms are not known to regroup."""
    if len(block.body) == 1 and isinstance(store := block.body[0], Store):
        alone = _one_operation((store.buffer[store.indices],), (store.value,), ())
        return [alone] if alone and store.buffer not in loaded([block.guard, *block.axes]) else ()
    values, starts = assignments(block.body) or {}, assignments(block.init) or {}
    if not values or values.keys() != starts.keys() or len({target.indices for target in values}) > 1:
        return ()
    if written(block) & loaded([block.guard, *block.axes, *starts.values()]):
        return ()
    groups: list[set[Load]] = []
    for target, value in values.items():
        group = {target, *(load for load in find(value, Load) if load in values)}
        groups = [*(x for x in groups if not x & group), group.union(*(x for x in groups if x & group))]
    states = [tuple(target for target in values if target in group) for group in groups]
    found = [_reducer(x, tuple(values[own] for own in x), tuple(starts[own] for own in x)) for x in states]
    return [each for each in found if each] if all(found) else ()


def in_any_order(block: Block) -> bool:
    """Whether a block's terms give the same value over the reals in any order."""
    return bool(found := reducers(block)) and all(each.tie is None for each in found)
