"""The sizes to compare programs at: a few small ones, and the critical ones at which index arithmetic changes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, pairwise, repeat
from typing import NamedTuple

import numpy as np

from refcomp.analysis.solver import satisfy
from refcomp.gate.inputs import elements
from refcomp.gate.sites import Site, parts, sites
from refcomp.spec.access import accesses, reads_memory
from refcomp.spec.affine import LIMIT, ranges_of, simplifier
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import COMPARISONS, Buffer, Const, Expr, Load, Op, Var, all_of, cast, substitute, variables
from refcomp.spec.ir import For, Func, Loops

MOST_AT_BOUND, MOST_AT_CRITICAL, MOST_IN_MEMORY = 1 << 22, 1 << 25, 1 << 40
"""How many elements the parameters may hold: at a size's bound, at a critical size, and on any machine."""
MOST_SOLVED = 8
Sizes = dict[Var, int]


class Margin(NamedTuple):
    """An expression of sizes and loops whose sign steers the program, as `i - n` does for `i < n`, and those loops."""

    expr: Expr
    loops: Loops

    @property
    def anonymous(self) -> Hashable:
        """What stays the same when loops are renamed."""
        names = {loop.var: Var(f"#{at}") for at, loop in enumerate(self.loops)}
        return substitute((self.expr, *(loop.extent for loop in self.loops)), names)

    def signs(self, sizes: Mapping[Var, int]) -> tuple[int, int] | None:
        """The signs of its least and its greatest value, by interval arithmetic."""
        ranges = ranges_of(self.loops, {var: (size, size) for var, size in sizes.items()})
        if self.expr.dtype.is_float:  # it is taken to be monotonic
            ends = [float(evaluate(self.expr, {var: span[end] for var, span in ranges.items()})) for end in (0, 1)]
            return None if np.isnan(ends).any() else (int(np.sign(min(ends))), int(np.sign(max(ends))))
        low, high = simplifier(ranges).interval(self.expr)
        return None if low == -LIMIT else (int(np.sign(low)), int(np.sign(high)))


def _near(sizes: Sequence[Var], wishes: Iterable[int]) -> Sizes:
    return {var: min(max(wish, var.least), var.bound or 0) for var, wish in zip(sizes, wishes, strict=False)}


def usual_sizes(sizes: Sequence[Var], params: Sequence[Buffer], more: Sequence[int] = ()) -> list[Sizes]:
    """The least sizes and two odd ones that are unlike each other; then the bounds and `more`, if those are small."""
    # Odd sizes leave a partial tile, and unequal ones show a transposed index.
    choices = [_near(sizes, wishes) for wishes in (repeat(0), range(5, 1 << 16, 2), cycle(range(67, 18, -6)))]
    for larger in (_near(sizes, repeat(wish)) for wish in (1 << 63, *more)):
        if max(larger.values(), default=0) <= 4096 and elements(params, larger) <= MOST_AT_BOUND:
            choices.append(larger)
    return choices


def _steering(expr: Expr) -> Iterator[Expr]:
    """Indices at whose change of sign `expr` starts to act otherwise."""
    if isinstance(expr, Load):
        # Where the index leaves its buffer, at either end.
        for index, extent in zip(expr.indices, expr.buffer.shape, strict=True):
            yield from (index - extent + 1, index)
    elif isinstance(expr, Op) and expr.name in (*COMPARISONS, "min", "max") and expr.args[0].dtype.is_float:
        yield expr.args[0] - expr.args[1]
    elif isinstance(expr, Op) and all(arg.dtype.is_int for arg in expr.args):
        first, last = cast(expr.args[0], INDEX), cast(expr.args[-1], INDEX)
        if expr.name in (*COMPARISONS, "min", "max", "floordiv", "floormod", "div", "mod", "and", "or", "xor"):
            yield first - last
        elif expr.name == "shr" and isinstance(shift := expr.args[1], Const) and 0 <= shift.value < 62:
            yield first - (1 << shift.value)
        elif expr.name == "abs":
            yield first
        elif expr.dtype.is_int and expr.dtype.bits < 64 and expr.name in ("cast", "add", "mul"):  # where it wraps
            wide = first if expr.name == "cast" else Op(expr.name, (first, last), INDEX)
            yield wide - int(expr.dtype.highest)


def _margins(site: Site) -> Iterator[Margin]:
    found = [margin for part in parts(site.resolved) for margin in _steering(part)]
    return _sized([*found, *site.resolved] if isinstance(site.stmt, For) else found, site.loops)


def _sized(exprs: Iterable[Expr], around: Loops) -> Iterator[Margin]:
    """Those of some expressions that depend on a size and not on data, each with the loops that bear on it."""
    for expr in exprs:
        needed, loops = set(variables(expr)), list[For]()
        for loop in reversed(around):
            if loop.var in needed:
                loops.insert(0, loop)
                needed |= variables(loop.extent)
        if any(var.is_size for var in needed) and not reads_memory(expr):
            yield Margin(expr, tuple(loops))


def _thresholds(margin: Margin, base: Sizes, growing: Sequence[Var], params: Sequence[Buffer]) -> dict[Hashable, Sizes]:
    """For each pair of signs that a margin takes as some sizes grow, the least sizes that were found to give it."""

    def at(size: int) -> Sizes:
        return base | _near(growing, repeat(size))

    # Exponential search: double the size, and bisect wherever the signs have changed.
    steps = [0, *(1 << power for power in range(max(var.bound or 0 for var in growing).bit_length() + 1))]
    found: dict[Hashable, Sizes] = {margin.signs(at(0)): at(0)}
    for low, high in pairwise(steps):
        if elements(params, at(high)) > MOST_IN_MEMORY:
            break
        while margin.signs(at(high)) not in found:
            low += bisect_left(range(low, high), True, key=lambda size: margin.signs(at(size)) not in found)
            found[margin.signs(at(low))] = at(low)
    found.pop(None, None)
    return found


def critical_sizes(funcs: Sequence[Func], sizes: Sequence[Var]) -> tuple[list[Sizes], list[Sizes]]:
    """Sizes at and past which a guard, a wrap or a tile of either func comes into play. And those too large to try.

    They are found by interval arithmetic, so `3 * i + j > 1000` counts as well as `n > 1000`. One that is too large
    is left out if both funcs have it, around the same arithmetic.
    """
    params, base = funcs[0].params, _near(sizes, range(5, 1 << 16, 2))
    # A margin counts as shared only if the statement that it steers is the same in both.
    found = [{(x.anonymous, site.outline): x for site in sites(func) for x in _margins(site)} for func in funcs]
    unshared = {key for key, _ in found[0].keys() ^ found[1].keys()}
    chosen, missed = list[Sizes](), list[Sizes]()
    for key, margin in {key: margin for own in found for (key, _), margin in own.items()}.items():
        ways: dict[Hashable, list[Sizes]] = {}
        # Grow each size alone, and then all together. The way with the fewest elements wins.
        for growing in dict.fromkeys([*((var,) for var in sizes), tuple(sizes)]):
            for state, choice in _thresholds(margin, base, growing, params).items():
                ways.setdefault(state, []).append(choice)
        for choices in ways.values():
            cheapest = min(choices, key=lambda choice: (elements(params, choice), sum(choice.values())))
            if elements(params, cheapest) <= MOST_AT_CRITICAL:
                chosen.append(cheapest)
            elif key in unshared:
                missed.append(cheapest)
    # Past every threshold at once, for guards that hold only together. And the constants themselves, as in n % 16 == 7.
    furthest = [max((choice[var] for choice in chosen), default=0) for var in sizes]
    more = [_near(sizes, furthest), *([_near(sizes, (2 * n + 1 for n in furthest))] if max(furthest) > 32 else [])]
    ours, theirs = ({n for site in sites(func) for n in _index_constants(site)} for func in funcs)
    more += [_near(sizes, repeat(n + step)) for n in sorted(ours ^ theirs)[-8:] for step in (0, 1)]
    chosen += [choice for choice in (*more, *_solved(funcs, base)) if elements(params, choice) <= MOST_AT_BOUND]
    return sorted(chosen, key=lambda choice: sum(choice.values())), missed


def _solved(funcs: Sequence[Func], base: Sizes) -> Iterator[Sizes]:
    """Sizes at which a condition that only one func has holds, and at which it fails, as the solver finds them."""
    found: list[dict[Hashable, Margin]] = []
    for func in funcs:
        whole = [_sized([all_of(x.static_conditions)], x.loops) for x in accesses(func) if x.writes]
        whole += [_sized([x for x in parts(site.resolved) if x.dtype is BOOL], site.loops) for site in sites(func)]
        found.append({condition.anonymous: condition for conditions in whole for condition in conditions})
    # Keep the solver to sizes that can be run.
    small = [var <= int(MOST_AT_BOUND ** (1 / len(base))) // 2 for var in base]
    for own, other in (found, found[::-1]):
        for condition, loops in [condition for key, condition in own.items() if key not in other][:MOST_SOLVED]:
            for wanted in (condition, Op("not", (condition,), BOOL)):
                if (point := satisfy(loops, [wanted, *small])) and point.certain:
                    solved = {var.name: size for var, size in point.values.items()}
                    yield _near(list(base), (solved.get(var.name) or size for var, size in base.items()))


def _index_constants(site: Site) -> Iterator[int]:
    """The constants that meet loops or sizes in a comparison, a minimum or a maximum."""
    for part in parts(site.resolved):
        if isinstance(part, Op) and part.name in (*COMPARISONS, "min", "max") and not reads_memory(part):
            yield from (int(abs(x.value)) for x in part.args if isinstance(x, Const) and abs(x.value) < MOST_AT_BOUND)
