"""Cuts a func down to the iterations that some output elements need, so that a large one can be checked."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from math import prod
from operator import and_

import numpy as np

from refcomp.interp.program import Program
from refcomp.interp.vectorized.plan import Plan
from refcomp.interp.vectorized.values import Floats, Value
from refcomp.spec.access import Access, accesses
from refcomp.spec.affine import greatest
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.expr import Expr, Var, op, variables
from refcomp.spec.ir import THREAD_AXES, For
from refcomp.support.errors import Trap

MOST_POINTS = 1 << 25
"""An access with more iterations than this is not enumerated, and counts as touching everything."""
Wanted = Mapping[int, np.ndarray]
"""For some parameters, by position, which of their elements matter."""
Values = dict[Var, np.ndarray]


class Demand:
    """Works back from wanted elements: an iteration that writes one is kept, and what it reads is wanted too.

    Each loop keeps one set of iterations, whatever the loops around it do. Loops at `depth` and below stay whole.
    """

    def __init__(self, plan: Plan, wanted: Wanted, depth: int | None = None) -> None:
        self.plan, self.found = plan, accesses(plan.func)
        self.wanted = {
            access.buffer: np.zeros(plan.shape(access.buffer), bool) for access in self.found if access.writes
        }
        for at, mask in wanted.items():
            if plan.func.params[at] in self.wanted:
                self.wanted[plan.func.params[at]] |= mask
        self.counts: dict[tuple[int, Var], int] = {}
        self.kept: dict[Var, np.ndarray] = {}
        for access in self.found:
            ranges = {var: (size, size) for var, size in plan.sizes.items()}
            for at, loop in enumerate(access.loops):
                count = self.counts[access.order, loop.var] = greatest(loop.extent, ranges)
                ranges[loop.var] = 0, max(count - 1, 0)
                if (depth is None or at < depth) and count <= MOST_POINTS and self._divisible(loop):
                    self.kept.setdefault(loop.var, np.zeros(count, bool))
        seen: dict[int, object] = {}
        while [access for access in self.found[::-1] if access.buffer in self.wanted and self._visit(access, seen)]:
            pass

    def _divisible(self, loop: For) -> bool:
        threads = self.plan.func.lowered and loop.thread in THREAD_AXES
        return not loop.in_instruction and not threads and not self.plan.costs[loop.var.name].synchronises

    @property
    def only(self) -> dict[str, list[int]]:
        """The iterations to run, for each loop that need not run all."""
        return {var.name: np.flatnonzero(kept).tolist() for var, kept in self.kept.items() if not kept.all()}

    @property
    def work(self) -> int:
        """How many stores the kept iterations make."""
        return sum(prod(map(len, self.iterations(access).values())) for access in self.found if access.writes)

    def iterations(self, access: Access, free_from: int | None = None) -> Values:
        """The kept values of each loop around an access, but all values of the loops from `free_from` in."""
        return {
            loop.var: np.flatnonzero(self.kept[loop.var])
            if loop.var in self.kept and (free_from is None or at < free_from)
            else np.arange(min(self.counts[access.order, loop.var], MOST_POINTS + 1))
            for at, loop in enumerate(access.loops)
        }

    def _visit(self, access: Access, seen: dict[int, object]) -> bool:
        """Apply one access, unless nothing that bears on it has changed since the last time."""
        placement = self.plan.placements.get(access.buffer)
        values = self.iterations(access, (placement.depth if placement else 0) if access.writes else None)
        state = [*map(len, values.values()), access.writes and np.count_nonzero(self.wanted[access.buffer])]
        if seen.get(access.order) == state:
            return False
        seen[access.order] = state
        if not access.writes:
            self.mark(access, values, self.wanted[access.buffer])
        elif state[-1]:
            for var, hits in self._writers(access, values).items():
                if var in self.kept:
                    self.kept[var][hits] = True
        return True

    def _writers(self, access: Access, values: Values) -> Values:
        """The values that each loop has in the iterations that write a wanted element."""
        wanted = self.wanted[access.buffer]
        for axis, index in enumerate(access.indices):
            if access.is_static(index):
                line = wanted.any(tuple(other for other in range(wanted.ndim) if other != axis))
                self._filter(values, [index], partial(_lookup, line))
        conditions = self._conditions(access, values)
        if all(map(access.is_static, access.indices)):
            rank = len(access.indices)
            exprs = [*access.indices, *conditions]
            self._filter(values, exprs, lambda *at: _all(_lookup(wanted, *at[:rank]), *at[rank:]))
        return values if all(map(len, values.values())) else {}

    def mark(self, access: Access, values: Values, marks: np.ndarray) -> None:
        """Set `marks` at every element that an access touches in some iterations."""
        conditions = self._conditions(access, values)
        if not all(map(len, values.values())):
            return
        static = [index for index in access.indices if access.is_static(index)]
        if (grid := self._grid(values, [*static, *conditions])) is None:
            marks[...] = True
            return
        places = {axis: evaluate(index, grid) for axis, index in enumerate(access.indices) if access.is_static(index)}
        inside = [(place >= 0) & (place < marks.shape[axis]) for axis, place in places.items()]
        chosen, *spots = np.broadcast_arrays(_all(*inside, *(evaluate(x, grid) for x in conditions)), *places.values())
        if chosen.any():
            np.moveaxis(marks, list(places), range(len(places)))[tuple(spot[chosen] for spot in spots)] = True

    def _conditions(self, access: Access, values: Values) -> list[Expr]:
        """Narrow `values` by each condition alone. Returns those over the variables of the indices."""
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
            values[Var("#never")] = np.arange(0)
        elif not holds.all():
            for var, hits in zip(used, np.nonzero(holds), strict=True):
                values[var] = values[var][np.unique(hits)]


def _all(*conditions: Value) -> Value:
    return reduce(and_, conditions, True)


def _lookup(marks: Value, *places: Value) -> Value:
    """`marks` at some places, each moved to the nearest edge if it is outside, so that a stray write is kept too."""
    return marks[tuple(np.clip(place, 0, extent - 1) for place, extent in zip(places, marks.shape, strict=True))]


def choose_sample(plan: Plan, budget: int, suspects: Mapping[int, int] | None = None) -> Wanted:
    """What the iterations write that hold each output's first and last element, and its suspect or a random one.

    Those are iterations of the outermost loops that fit the budget, whole.
    """
    func, rng = plan.func, np.random.default_rng(0)
    outputs = {at: plan.shape(param) for at, param in enumerate(func.params) if param in func.outputs}
    inner = {at: int(rng.integers(max(prod(shape), 1))) for at, shape in outputs.items()}
    deepest = max((len(access.loops) for access in accesses(func)), default=0)
    for points in (3, 2):
        seeds = {at: np.zeros(shape, bool) for at, shape in outputs.items()}
        for at, seed in seeds.items():
            places = [suspects[at], -1, 0] if suspects and at in suspects else [0, -1, inner[at]]
            seed.flat[places[: points if seed.size else 0]] = True
        tried = {deepest: Demand(plan, seeds)}
        if tried[deepest].work <= budget:
            break

    def fits(depth: int) -> bool:
        tried[depth] = Demand(plan, seeds, depth)
        return tried[depth].work <= max(budget, tried[deepest].work)

    demand = tried[bisect_left(range(deepest), True, min(1, deepest), key=fits)]
    for access in demand.found:
        if access.writes and access.buffer in func.params:
            demand.mark(access, demand.iterations(access), seeds[func.params.index(access.buffer)])
    return seeds


def extent_of(wanted: Wanted) -> str:
    """How much a sample holds, in words."""
    taken, total = sum(int(mask.sum()) for mask in wanted.values()), sum(mask.size for mask in wanted.values())
    return f"sampled: {taken} of {total} output elements"


def elements_read(plan: Plan, wanted: Wanted) -> dict[int, np.ndarray]:
    """For each parameter, the elements that are read on the way to the `wanted` ones, or a few more."""
    demand, params = Demand(plan, wanted), plan.func.params
    marks = {at: np.zeros(plan.shape(param), bool) for at, param in enumerate(params)}
    for access in demand.found:
        if not access.writes and access.buffer in params:
            demand.mark(access, demand.iterations(access), marks[params.index(access.buffer)])
    return marks


class Slice:
    """A program that computes at least the `wanted` elements, or everything if that is None."""

    def __init__(self, program: Program, wanted: Wanted | None) -> None:
        self.program, self.wanted = program, wanted
        if wanted is not None:
            sizes = {var.name: size for var, size in program.sizes.items()}
            self.program = Program(program.func, sizes, program.observer)
            self.program.restrict(Demand(program.plan, wanted).only)

    def run(
        self, inputs: Sequence[np.ndarray], floats: Floats, trip_limit: int | None, trials: int = 1
    ) -> list[np.ndarray]:
        """The parameters after a run. A cut that took a buffer for private, wrongly, is made again."""
        func = self.program.func
        while True:
            arrays = [
                array.copy() if param in func.outputs else array
                for param, array in zip(func.params, inputs, strict=True)
            ]
            hoists = self.program.feedback.hoists.total()
            try:
                self.program.run(arrays, floats, trip_limit, trials)
            except Trap:
                if self.wanted is None or self.program.feedback.hoists.total() == hoists:
                    raise
            if self.wanted is None or self.program.feedback.hoists.total() == hoists:
                return arrays
            self.program.restrict(Demand(self.program.plan, self.wanted).only)
