"""Backward slicing: which iterations some output elements depend on, so that a large func can run in part."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from math import prod
from operator import and_
from typing import NamedTuple

import numpy as np

from refcomp.gate.marks import Marks, project
from refcomp.interp.vectorized.memory import Value
from refcomp.interp.vectorized.plan import Plan
from refcomp.spec.access import Access, accesses
from refcomp.spec.affine import greatest
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.expr import Expr, Var, op, variables
from refcomp.spec.ir import THREAD_AXES, For

MOST_POINTS = 1 << 25
"""An access with more iterations than this is not enumerated, and counts as touching everything."""
MOST_PASSES = 8
Elements = Mapping[int, np.ndarray | slice]
"""For some parameters, by position, some of their elements, by flat index. A slice starts at 0."""
Sample = dict[int, np.ndarray]
"""The same, with the indices listed in ascending order."""
Values = dict[Var, np.ndarray]


class Slice:
    """Works back from wanted elements: an iteration that writes one is kept, and what it reads is wanted too.

    Each loop keeps one set of iterations, whatever the loops around it do. Loops at `depth` and below stay whole.
    """

    def __init__(self, plan: Plan, wanted: Elements, depth: int | None = None) -> None:
        self.plan, self.found = plan, accesses(plan.func)
        self.wanted = {x.buffer: Marks.empty(plan.shape(x.buffer)) for x in self.found if x.writes}
        for at, places in wanted.items():
            if plan.func.params[at] in self.wanted:
                self.wanted[plan.func.params[at]].add_flat(places)
        self.counts: dict[tuple[int, Var], int] = {}
        self.kept: dict[Var, np.ndarray] = {}
        for access in self.found:
            ranges = {var: (size, size) for var, size in plan.sizes.items()}
            for at, loop in enumerate(access.loops):
                count = self.counts[access.order, loop.var] = greatest(loop.extent, ranges)
                ranges[loop.var] = 0, max(count - 1, 0)
                if (depth is None or at < depth) and count <= MOST_POINTS and self._divisible(loop):
                    self.kept.setdefault(loop.var, np.zeros(count, bool))
        # Both sets only grow, so this reaches a fixed point. Going backwards, one pass usually does it.
        seen: dict[int, object] = {}
        passes = 0
        while [access for access in self.found[::-1] if access.buffer in self.wanted and self._visit(access, seen)]:
            # Widening. A recurrence would take a pass for each of its iterations.
            for marks in self.wanted.values() if (passes := passes + 1) == MOST_PASSES else ():
                marks.add([])

    def _divisible(self, loop: For) -> bool:
        """Whether a loop still means the same with iterations left out. One whose threads meet does not."""
        threads = self.plan.func.lowered and loop.thread in THREAD_AXES
        cost = self.plan.costs.get(loop.var.name)  # the loops that start an empty reduction are no part of the plan
        return not loop.in_instruction and not threads and cost is not None and not cost.synchronises

    @property
    def only(self) -> dict[str, list[int]]:
        """The iterations to run, for each loop that need not run all."""
        return {var.name: np.flatnonzero(kept).tolist() for var, kept in self.kept.items() if not kept.all()}

    @property
    def work(self) -> int:
        """How many stores the kept iterations make."""
        return sum(prod(map(len, self._iterations(access).values())) for access in self.found if access.writes)

    def footprint(self, writes: bool) -> dict[int, np.ndarray]:
        """For each parameter, the elements that the kept iterations write, or read, or a few more."""
        marks = {param: Marks.empty(self.plan.shape(param)) for param in self.plan.func.params}
        for access in self.found:
            if access.writes == writes and access.buffer in marks:
                self._mark(access, self._iterations(access), marks[access.buffer])
        return {at: each.dense() for at, each in enumerate(marks.values())}

    def _iterations(self, access: Access, free_from: int | None = None) -> Values:
        """The kept values of each loop around an access, but all values of the loops from `free_from` in."""
        return {
            loop.var: np.flatnonzero(self.kept[loop.var])
            if loop.var in self.kept and (free_from is None or at < free_from)
            else np.arange(min(self.counts[access.order, loop.var], MOST_POINTS + 1))
            for at, loop in enumerate(access.loops)
        }

    def _visit(self, access: Access, seen: dict[int, object]) -> bool:
        """Apply one access, unless nothing that bears on it has changed since the last time."""
        # A private buffer has a copy for each outer iteration, so only writes in the kept ones can matter.
        placement = self.plan.placements.get(access.buffer)
        values = self._iterations(access, (placement.depth if placement else 0) if access.writes else None)
        # The sets only grow, so equal counts mean that nothing has changed.
        state = [*map(len, values.values()), access.writes and self.wanted[access.buffer].count]
        if seen.get(access.order) == state:
            return False
        seen[access.order] = state
        if not access.writes:
            self._mark(access, values, self.wanted[access.buffer])
        elif state[-1]:
            for var, hits in self._writers(access, values).items():
                if var in self.kept:
                    self.kept[var][hits] = True
        return True

    def _writers(self, access: Access, values: Values) -> Values:
        """The values that each loop has in the iterations that write a wanted element."""
        wanted, conditions = self.wanted[access.buffer], self._conditions(access, values)
        combinations = 1
        # One axis at a time first, and then one factor. That is cheap, and leaves few points for the grid over all.
        for factor in _factors(access, conditions, values):
            shadow = wanted.projected(factor.axes)
            for at, index in enumerate(factor.indices):
                self._filter(values, [index], shadow.projected([at]).holds)
            if len(factor.exprs) > 1:
                self._filter(values, factor.exprs, partial(_hits, shadow))
            combinations *= shadow.count
        if all(map(access.is_static, access.indices)) and wanted.count < combinations:
            self._filter(values, [*access.indices, *conditions], partial(_hits, wanted))
        return values if all(map(len, values.values())) else {}

    def _mark(self, access: Access, values: Values, marks: Marks) -> None:
        """Set `marks` at every element that an access touches in some iterations."""
        conditions = self._conditions(access, values)
        if not all(map(len, values.values())):
            return
        found = []
        for factor in _factors(access, conditions, values):
            if (grid := self._grid(values, factor.exprs)) is not None:
                places = [evaluate(index, grid) for index in factor.indices]
                inside = [(at >= 0) & (at < marks.shape[axis]) for axis, at in zip(factor.axes, places, strict=True)]
                chosen, *spots = np.broadcast_arrays(
                    _all(*inside, *(evaluate(x, grid) for x in factor.conditions)), *places
                )
                if not chosen.any():
                    return
                found.append({axis: spot[chosen] for axis, spot in zip(factor.axes, spots, strict=True)})
        marks.add(found)

    def _conditions(self, access: Access, values: Values) -> list[Expr]:
        """Narrow `values` by each condition alone. Returns those over the variables of the indices."""
        # A loop whose extent depends on an outer one is taken at its longest, with a condition.
        ragged = [op("lt", loop.var, loop.extent) for loop in access.loops if variables(loop.extent) & values.keys()]
        conditions = [condition for condition in (*access.conditions, *ragged) if access.is_static(condition)]
        for condition in conditions:
            self._filter(values, [condition], _all)
        known = variables(index for index in access.indices if access.is_static(index)) | self.plan.sizes.keys()
        return [condition for condition in conditions if variables(condition) <= known]

    def _grid(self, values: Values, exprs: Sequence[Expr]) -> dict[Var, Value] | None:
        """The sizes, and each loop variable of `exprs` on an axis of its own. None if that makes too many points."""
        used = [var for var in values if var in variables(exprs)]
        if prod(len(values[var]) for var in used) > MOST_POINTS or len(used) > 32:
            return None
        return {**self.plan.sizes, **dict(zip(used, np.ix_(*(values[var] for var in used)), strict=True))}

    def _filter(self, values: Values, exprs: Sequence[Expr], test: Callable[..., Value]) -> None:
        """Drop from `values` those with which `test` holds for no values of the other variables."""
        if not all(map(len, values.values())) or (grid := self._grid(values, exprs)) is None:
            return
        used = [var for var in grid if var in values]
        holds = np.asarray(test(*(evaluate(expr, grid) for expr in exprs)))
        if not holds.any():
            values[Var("#never")] = np.arange(0)  # an empty loop, even if `exprs` use none
        elif not holds.all():
            for axis, var in enumerate(used):
                values[var] = values[var][project(holds, [axis])]


class _Factor(NamedTuple):
    """Some axes of an access, with their indices and conditions, which share no loop with the other axes."""

    axes: list[int]
    indices: list[Expr]
    conditions: list[Expr]

    @property
    def exprs(self) -> list[Expr]:
        return self.indices + self.conditions


def _factors(access: Access, conditions: Sequence[Expr], values: Values) -> list[_Factor]:
    """The elements that an access touches are the Cartesian product of these, so each can be enumerated alone.

    For `A[i // 8, k, i % 8]` that takes a point for each `i` and one for each `k`, and not one for each pair.
    """
    exprs, rank = [*access.indices, *conditions], len(access.indices)
    groups: list[tuple[set[Var], list[int]]] = []
    for at, expr in enumerate(exprs):
        if access.is_static(expr):
            loops, members = values.keys() & variables(expr), [at]
            for other in [group for group in groups if group[0] & loops]:
                groups.remove(other)
                loops, members = loops | other[0], members + other[1]
            groups.append((loops, sorted(members)))
    split = (([at for at in members if at < rank], members) for _, members in groups)
    return [_Factor(axes, [exprs[at] for at in axes], [exprs[at] for at in own[len(axes) :]]) for axes, own in split]


def _hits(marks: Marks, *values: Value) -> Value:
    """Where an index for each axis of `marks` finds a mark, and the conditions after those hold."""
    return _all(marks.holds(*values[: len(marks.shape)]), *values[len(marks.shape) :])


def _all(*conditions: Value) -> Value:
    return reduce(and_, conditions, True)


def choose_sample(plan: Plan, budget: int, suspects: Mapping[int, int] | None = None) -> Sample:
    """Each output's first and last element and its suspect or a random one, with all that their iterations write.

    Those are iterations of the outermost loops that fit the budget, so a tile is checked whole where it can be.
    """
    func, rng, seeds = plan.func, np.random.default_rng(0), {}
    for at, param in enumerate(func.params):
        if param in func.outputs:
            count = prod(plan.shape(param))
            anywhere = rng.integers(max(count, 1))
            places = [suspects[at], count - 1, 0] if suspects and at in suspects else [0, count - 1, anywhere]
            seeds[at] = np.array(places if count else [], np.intp)
    deepest = max((len(access.loops) for access in accesses(func)), default=0)
    # Three elements, or two if even those take too much work. Then the shallowest cut that still fits.
    if (thinnest := Slice(plan, seeds)).work > budget:
        seeds = {at: places[:2] for at, places in seeds.items()}
        thinnest = Slice(plan, seeds)
    cut = cache(lambda depth: thinnest if depth == deepest else Slice(plan, seeds, depth))
    depth = bisect_left(range(deepest), True, min(1, deepest), key=lambda n: cut(n).work <= max(budget, thinnest.work))
    written = cut(depth).footprint(writes=True)
    for at, own in seeds.items():
        written[at].reshape(-1)[own] = True
    return {at: np.flatnonzero(written[at]) for at in seeds}
