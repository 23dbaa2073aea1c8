"""Loop versioning: whole tiles get code without guards, and a ragged tile constant sizes if it can have only one.

for i in range(3):                      for i in range(3):
    for j in vectorized(8):                 if i < 2:
        if i * 8 + j < 20:          =>          for j in vectorized(8): ...
            ...                             else:
                                                for j in vectorized(4): ...
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import gcd

from refcomp.lowering.simplify import simplify_body
from refcomp.spec.access import is_limit, reads_memory
from refcomp.spec.affine import Interval, Linear, Simplifier, ranges_of, simplifier
from refcomp.spec.expr import (
    CHOICES,
    FALSE,
    TRUE,
    Const,
    Expr,
    Op,
    all_of,
    conjuncts,
    only_sizes,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import Alloc, Body, For, Func, If, LoopKind, Loops, Stmt, guarded, map_inner
from refcomp.spec.names import unique_names
from refcomp.spec.node import Node, children, rewrite

MOST_VERSIONS = 3
"""How many times the code within a nest may be doubled."""
SHORT_LOOP = 12
"""A serial loop that is no longer keeps its constant extent in whole tiles, so that it can be unrolled; unless
an annotation has it unrolled at any extent."""

Limits = dict[Expr, tuple[Linear, Interval]]
"""Tests of the form `origin + rest < 0` with one origin: the rest of each, and its range within a tile."""


def _tests(node: Node, loops: Loops) -> Iterator[tuple[Op, Loops]]:
    """The limits on indices that are tested within a node, each with the loops around it."""
    for child in children(node):
        if child.children:
            yield from _tests(child, (*loops, node) if isinstance(node, For) else loops)
    if (isinstance(node, If) and not node.orelse) or (isinstance(node, Op) and node.name in CHOICES):
        limits = list(filter(is_limit, conjuncts(node.condition if isinstance(node, If) else node.args[0])))
        from_below = any(isinstance(part.args[0], Const) for part in limits)  # the choice would stay in a whole tile
        if isinstance(node, If) or not from_below:
            yield from ((part, loops) for part in limits)


def _limits(body: Body, outer: Loops) -> dict[Expr, Limits]:
    """By origin, the upper limits in `body` on the tiles that the last of `outer` steps through.

    A tile is the innermost loop that a test uses, and the vector and unrolled ones just outside that.
    """
    found: dict[Expr, Limits] = defaultdict(dict)
    for test, loops in (each for stmt in body for each in _tests(stmt, outer)):
        used = variables(test)
        around = [loop for loop in loops if loop.var in used]
        homes = [loop for loop in around[:-1] if loop.kind not in (LoopKind.VECTOR, LoopKind.UNROLLED)]
        if not homes or homes[-1].var != outer[-1].var or len(around) < sum(not var.is_size for var in used):
            continue
        rules, within = simplifier(ranges_of(loops)), {loop.var for loop in loops[len(outer) :]}
        sides = [rules.linear(side) for side in test.args]
        gap = sides[0].plus(sides[1], -1)
        origin = Linear({atom: factor for atom, factor in gap.terms.items() if within.isdisjoint(variables(atom))})
        rises = any(factor > 0 and outer[-1].var in variables(atom) for atom, factor in origin.terms.items())
        if rises and all(map(rules.fits, (*sides, gap, origin))):
            rest = gap.plus(origin, -1)
            found[origin.expr()][test] = rest, rules.span(rest)
    return found


def _versions(body: Body, loops: Loops, left: int, done: frozenset[Expr] = frozenset()) -> Body:
    """The body of the last of `loops`, branching on whether each kind of tile is whole, ragged or empty."""
    found = {origin: limits for origin, limits in _limits(body, loops).items() if origin not in done} if left else {}
    if not found:
        return map_inner(body, partial(_visit, left=left), loops)
    origin, limits = max(found.items(), key=lambda item: len(item[1]))

    def version(decide: Callable[[Linear], Expr] | None, low: int = 0, high: Expr = loops[-1].extent) -> Body:
        """The body with the tests decided, where the loop's variable is at least `low` and less than `high`."""
        around = (*loops[:-1], loops[-1].but(extent=high))
        code = body
        if decide:
            code = rewrite(
                code, lambda part: decide(limits[part][0]) if isinstance(part, Expr) and part in limits else None
            )
        if high == Const(low + 1):
            code = substitute(code, {loops[-1].var: Const(low)})
        if decide:
            code = _tighten(simplify_body(code, around), around)
        return _versions(code, around, left - 1, done | {origin})

    rules = simplifier(ranges_of(loops))
    # The origin moves in multiples of `step`. Below `first_ragged` every test passes, and from `first_empty` on none.
    step = gcd(*rules.linear(origin).terms.values())
    first_ragged = -(max(high for _, (_, high) in limits.values()) // step) * step
    first_empty = -min(low for _, (low, _) in limits.values())
    whole = rules.simplify(origin < first_ragged)
    count = _count(whole, loops[-1])
    if first_ragged + step < first_empty:  # ragged tiles come in several sizes, so they keep their tests
        rest = version(None)
    else:
        rest = version(lambda _: FALSE) if rules.interval(origin)[1] >= max(first_empty, first_ragged) else ()
        if first_ragged < first_empty:
            ragged = version(lambda form: form.plus(first_ragged).expr() < 0, count)
            rest = _branch(rules.simplify(op("le", origin, first_ragged)), ragged, rest)
    return _branch(whole, version(lambda _: TRUE, 0, Const(count) if count else loops[-1].extent), rest)


def _count(test: Expr, loop: For) -> int:
    """How many first iterations of a loop of constant extent pass a test, or 0 if that is not plain to see."""
    match test:
        case Op("lt", (var, Const(count))) if var == loop.var and isinstance(loop.extent, Const):
            return count
    return 0


def _branch(condition: Expr, yes: Body, no: Body) -> Body:
    return (yes if condition.value else no) if isinstance(condition, Const) else (If(condition, yes, no),)


def _visit(stmt: Stmt, outer: Loops, left: int) -> Stmt:
    if isinstance(stmt, For):
        return stmt.but(body=_versions(stmt.body, (*outer, stmt), left))
    return map_inner(stmt, partial(_visit, left=left), outer)


def _new_extent(loop: For, test: Expr, outer: Loops) -> Expr | None:
    """The extent that does the work of a test: a constant, or any upper limit for a loop that is no tile."""
    rules = Simplifier(ranges_of((*outer, loop)), keep_units=True)
    if not is_limit(test) or not only_sizes(test, besides=rules.ranges):
        return None
    sides = [rules.linear(side) for side in test.args]
    limit = sides[1].plus(sides[0], -1).plus(rules.linear(loop.var))
    short = rules.interval(loop.extent)[1] <= SHORT_LOOP and loop.annotation("unroll_by") is None
    ragged = loop.kind is LoopKind.VECTOR and not isinstance(loop.extent, Const)
    long = ragged or (loop.kind is LoopKind.SERIAL and not short)
    if loop.var in variables(limit.terms) or not all(map(rules.fits, (*sides, limit))) or (limit.terms and not long):
        return None
    return rules.simplify(op("min", loop.extent, limit.expr()))


def _one_test(body: Body) -> Body:
    """Statements that all stand under one test of indices, perhaps within allocations, as one `if`."""
    match body:
        case (Alloc() as alloc,):
            match _one_test(alloc.body):
                case (If(test, inner, ()),) if not reads_memory(test):
                    return (If(test, (alloc.but(body=inner),)),)
        case (If(test, _, ()), _, *_) if not reads_memory(test):
            parts = [x.body for x in body if isinstance(x, If) and x.condition == test and not x.orelse]
            return (If(test, sum(parts, ())),) if len(parts) == len(body) else body
    return body


def _tighten(body: Body, outer: Loops) -> Body:
    """Where a loop holds only an `if`, test outside it what does not vary, and make a limit its extent."""

    def change(stmt: Stmt, outer: Loops) -> Stmt | Body:
        loop = map_inner(stmt, change, outer)
        match loop := loop.but(body=_one_test(loop.body)) if isinstance(loop, For) else loop:
            case For(var, before, (If(condition, guarded_body, ()),), kind) if kind is not LoopKind.BOUND:
                outside: list[Expr] = []
                inside: list[Expr] = []
                for part in conjuncts(condition):
                    if (extent := _new_extent(loop, part, outer)) is not None:
                        loop = loop.but(extent=extent)
                    else:
                        (inside if var in variables(part) or reads_memory(condition) else outside).append(part)
                kept = guarded(all_of(inside), guarded_body)
                if loop.extent == Const(1) != before:  # the tests within may now be limits too
                    kept = _tighten(simplify_body(substitute(kept, {var: Const(0)}), (*outer, loop)), (*outer, loop))
                return guarded(all_of(outside), (loop.but(body=kept),))
        return loop

    return map_inner(body, change, outer)


def peel_tails(func: Func) -> Func:
    """Branch once for each tile on whether it is whole. Allocations must have been placed, and the func simplified."""
    body = map_inner(_tighten(func.body, ()), partial(_visit, left=MOST_VERSIONS))
    return unique_names(func.but(body=body))
