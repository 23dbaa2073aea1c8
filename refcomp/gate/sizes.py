"""The sizes that programs are compared at: a few small ones, and those at which their index arithmetic turns."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, pairwise, repeat

import numpy as np

from refcomp.analysis.solver import satisfy
from refcomp.gate.inputs import elements
from refcomp.gate.sites import Site, parts, sites
from refcomp.spec.access import accesses, reads_memory
from refcomp.spec.affine import LIMIT, Interval, greatest, simplifier
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import COMPARISONS, Buffer, Const, Expr, Load, Op, Var, all_of, cast, substitute, variables
from refcomp.spec.ir import For, Func, Loops, Store

MOST_AT_BOUND, MOST_AT_TURN, MOST_IN_MEMORY = 1 << 22, 1 << 25, 1 << 40
"""How many elements the parameters may hold: at a size's bound, where arithmetic turns, and on any machine."""
MOST_SOLVED = 8
Sizes = dict[Var, int]
Margin = tuple[Expr, tuple[tuple[Var, Expr], ...]]
"""An index whose sign steers the program, with the variables and extents of the loops around it."""


def _near(sizes: Sequence[Var], aims: Iterable[int]) -> Sizes:
    return {var: min(max(aim, var.least), var.bound or 0) for var, aim in zip(sizes, aims, strict=False)}


def usual_sizes(sizes: Sequence[Var], params: Sequence[Buffer], more: Sequence[int] = ()) -> list[Sizes]:
    """The least sizes and two odd ones that are unlike each other; then the bounds and `more`, if those are small."""
    choices = [_near(sizes, aims) for aims in (repeat(0), range(5, 1 << 16, 2), cycle(range(67, 18, -6)))]
    for larger in (_near(sizes, repeat(aim)) for aim in (1 << 63, *more)):
        if max(larger.values(), default=0) <= 4096 and elements(params, larger) <= MOST_AT_BOUND:
            choices.append(larger)
    return choices


def _signs(expr: Expr) -> Iterator[Expr]:
    """Indices at whose change of sign `expr` starts to act otherwise."""
    if isinstance(expr, Load):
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
    found = [margin for part in parts(map(site.resolved, site.exprs)) for margin in _signs(part)]
    found += [site.resolved(site.stmt.extent)] if isinstance(site.stmt, For) else []
    return _sized(found, site.loops)


def _sized(exprs: Iterable[Expr], around: Loops) -> Iterator[Margin]:
    """Those of some expressions that depend on a size and not on data, each with the loops that bear on it."""
    for expr in exprs:
        needed, loops = set(variables(expr)), list[tuple[Var, Expr]]()
        for loop in reversed(around):
            if loop.var in needed:
                loops.insert(0, (loop.var, loop.extent))
                needed |= variables(loop.extent)
        if any(var.is_size for var in needed) and not reads_memory(expr):
            yield expr, tuple(loops)


def _anonymous(margin: Margin) -> Hashable:
    names: dict[Var, Expr] = {var: Var(f"#{at}") for at, (var, _) in enumerate(margin[1])}
    return substitute((margin[0], *(extent for _, extent in margin[1])), names)


def _state(margin: Margin, sizes: Mapping[Var, int]) -> tuple[int, int] | None:
    """The signs of the least and the greatest value of a margin."""
    ranges: dict[Var, Interval] = {var: (size, size) for var, size in sizes.items()}
    for var, extent in margin[1]:
        ranges[var] = 0, max(greatest(extent, ranges) - 1, 0)
    if margin[0].dtype.is_float:  # it is taken to be monotonic
        ends = [float(evaluate(margin[0], {var: span[end] for var, span in ranges.items()})) for end in (0, 1)]
        return None if np.isnan(ends).any() else (int(np.sign(min(ends))), int(np.sign(max(ends))))
    low, high = simplifier(ranges).interval(margin[0])
    return None if low == -LIMIT else (int(np.sign(low)), int(np.sign(high)))


def _turns(margin: Margin, base: Sizes, growing: Sequence[Var], params: Sequence[Buffer]) -> dict[Hashable, Sizes]:
    """For each state that a margin comes to as some sizes grow, the first sizes that were found to give it."""

    def at(size: int) -> Sizes:
        return base | _near(growing, repeat(size))

    steps = [0, *(1 << power for power in range(max(var.bound or 0 for var in growing).bit_length() + 1))]
    found: dict[Hashable, Sizes] = {_state(margin, at(0)): at(0)}
    for low, high in pairwise(steps):
        if elements(params, at(high)) > MOST_IN_MEMORY:
            break
        while _state(margin, at(high)) not in found:
            low += bisect_left(range(low, high), True, key=lambda size: _state(margin, at(size)) not in found)
            found[_state(margin, at(low))] = at(low)
    found.pop(None, None)
    return found


def turning_sizes(funcs: Sequence[Func], sizes: Sequence[Var]) -> tuple[list[Sizes], list[Sizes]]:
    """Sizes at and past which a guard, a wrap or a tile of either func comes into play. And those too large to try.

    A turn is found by interval arithmetic, so `3 * i + j > 1000` counts as well as `n > 1000`. One that is too large
    is left out if both funcs have it, around the same arithmetic.
    """
    params, base = funcs[0].params, _near(sizes, range(5, 1 << 16, 2))
    found = [{(_anonymous(x), site.outline()): x for site in sites(func) for x in _margins(site)} for func in funcs]
    unshared = {key for key, _ in found[0].keys() ^ found[1].keys()}
    chosen, missed = list[Sizes](), list[Sizes]()
    for key, margin in {key: margin for own in found for (key, _), margin in own.items()}.items():
        ways: dict[Hashable, list[Sizes]] = {}
        for growing in dict.fromkeys([*((var,) for var in sizes), tuple(sizes)]):
            for state, choice in _turns(margin, base, growing, params).items():
                ways.setdefault(state, []).append(choice)
        for choices in ways.values():
            cheapest = min(choices, key=lambda choice: (elements(params, choice), sum(choice.values())))
            if elements(params, cheapest) <= MOST_AT_TURN:
                chosen.append(cheapest)
            elif key in unshared:
                missed.append(cheapest)
    # Past every turn at once, for guards that hold only together. And the constants themselves, as in n % 16 == 7.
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
        for site in sites(func):
            whole.append(_sized((x for x in parts(map(site.resolved, site.exprs)) if x.dtype is BOOL), site.loops))
        found.append({_anonymous(condition): condition for conditions in whole for condition in conditions})
    small = [var <= int(MOST_AT_BOUND ** (1 / len(base))) // 2 for var in base]
    for own, other in (found, found[::-1]):
        for condition, spans in [condition for key, condition in own.items() if key not in other][:MOST_SOLVED]:
            loops = [For(var, extent, ()) for var, extent in spans]
            for wanted in (condition, Op("not", (condition,), BOOL)):
                if (point := satisfy(loops, [wanted, *small])) and point.certain:
                    solved = {var.name: size for var, size in point.values.items()}
                    yield _near(list(base), (solved.get(var.name) or size for var, size in base.items()))


def _index_constants(site: Site) -> Iterator[int]:
    """The constants that meet loops or sizes in a comparison, a minimum or a maximum."""
    exprs = [site.stmt.value, *site.stmt.indices] if isinstance(site.stmt, Store) else site.exprs
    for part in parts(map(site.resolved, exprs)):
        if isinstance(part, Op) and part.name in (*COMPARISONS, "min", "max") and not reads_memory(part):
            yield from (int(abs(x.value)) for x in part.args if isinstance(x, Const) and abs(x.value) < MOST_AT_BOUND)
