"""Loop unswitching: a test that all iterations of a loop agree on is made once, outside the loop."""

from __future__ import annotations

from math import gcd

from refcomp.spec.access import reads_memory
from refcomp.spec.affine import Simplifier, ranges_of, simplifier
from refcomp.spec.expr import TRUE, ZERO, Const, Expr, Load, Op, all_of, cast, conjuncts, op, substitute, variables
from refcomp.spec.ir import For, Func, If, LoopKind, Loops, Stmt, Store, loaded, map_inner, written
from refcomp.spec.names import unique_names
from refcomp.spec.node import find


def unswitch_loops(func: Func) -> Func:
    """Turn each pad's choice into a branch, and move each of its tests out of as many loops as it can leave."""

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        stmt = _as_branch(stmt) if isinstance(stmt, Store) else map_inner(stmt, visit, around)
        return _unswitch(stmt, around, partly=True) if isinstance(stmt, For) else stmt

    return unique_names(map_inner(func, visit))


def unswitch_vectors(func: Func) -> Func:
    """Free a vector loop of its condition where all its lanes agree on it, so that its accesses can be wide."""

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        match stmt:
            case For(extent=Const(count), kind=LoopKind.VECTOR) if count > 1:
                return _unswitch(stmt, around, partly=False)
        return map_inner(stmt, visit, around)

    return unique_names(map_inner(func, visit))


def _as_branch(store: Store) -> If | Store:
    """A store of a value or else of a constant, as a choice between two stores."""
    match store.value:
        case Op("cast", (Op("if_then_else", (test, *sides)),), dtype):
            return _as_branch(store.but(value=op("if_then_else", test, *(cast(side, dtype) for side in sides))))
        case Op("if_then_else", (test, value, fill)) if not reads_memory(test) and not reads_memory(fill):
            return If(test, (_as_branch(store.but(value=value)),), (store.but(value=fill),))
    return store


def _unswitch(loop: For, around: Loops, partly: bool) -> If | For:
    """A loop that holds only a branch or a choice, as a branch between two loops. `partly` lets some tests stay."""
    match loop.body:
        case (If() as branch,):
            pass
        case (Store(value=Op("if_then_else", (test, first, second))) as store,):
            branch = If(test, (store.but(value=first),), (store.but(value=second),))
        case _:
            return loop
    rules, tests = simplifier(ranges_of((*around, loop))), conjuncts(branch.condition)
    outside = [test for test in tests if _is_invariant(test, loop, rules)]
    inside = all_of(test for test in tests if test not in outside)
    # A load may leave only a vector loop, which surely runs, and only if that loop cannot change what it reads.
    read = loaded(branch.condition)
    pinned = read and (partly or read & written(loop) or loop.var in variables(find(branch.condition, Load)))
    if not outside or pinned or (inside != TRUE and not partly):
        return loop
    sides = branch.body if inside == TRUE else (branch.but(condition=inside),), branch.orelse
    yes, no = ((_unswitch(loop.but(body=side), around, partly),) if side else () for side in sides)
    return If(rules.simplify(substitute(all_of(outside), {loop.var: ZERO})), yes, no)


def _is_invariant(test: Expr, loop: For, rules: Simplifier) -> bool:
    """A test may use the loop's variable and still not change: with i in range(4), `4 * j + i < 20` is `j < 5`."""
    if loop.var not in variables(test):
        return True
    match test, loop.extent:
        case Op("lt", (left, right)), Const(count) if left.dtype is loop.var.dtype and count > 0:
            gap = rules.linear(left - right)
            step, rest = gap.terms.get(loop.var, 0), {x: factor for x, factor in gap.terms.items() if x != loop.var}
            aligned = gcd(gap.offset + (step < 0), *rest.values()) % count == 0
            return aligned and abs(step) == 1 and loop.var not in variables(rest) and rules.fits(gap)
    return False
