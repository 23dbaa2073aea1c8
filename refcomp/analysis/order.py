"""Conditions that relate two runs of statements. The second run's loop variables are primed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from refcomp.spec.access import Access
from refcomp.spec.expr import FALSE, TRUE, Expr, Var, all_of, any_of, op, substitute
from refcomp.spec.ir import For
from refcomp.spec.node import Tree, derived


@derived
def primed(var: Var) -> Var:
    """The second run's copy of a variable."""
    return var.but(name=f"{var.name}'")


def later(tree: Tree, loops: Iterable[For]) -> Tree:
    """Expressions of some loops, in the second run."""
    return substitute(tree, {loop.var: primed(loop.var) for loop in loops})


def apart(variables: Iterable[Var]) -> Expr:
    """Whether the two runs differ in some of the variables."""
    return any_of(op("ne", var, primed(var)) for var in variables)


def primed_loops(loops: Sequence[For], same: Collection[Var] = ()) -> tuple[list[For], dict[Var, Expr]]:
    """The second run's copies of the loops that are not in `same`, and the renaming."""
    renamed = {loop.var: primed(loop.var) for loop in loops if loop.var not in same}
    own = [For(renamed[loop.var], substitute(loop.extent, renamed), ()) for loop in loops if loop.var in renamed]
    return own, dict(renamed)


def shared_loops(first: Access, second: Access) -> list[For]:
    """The loops around both accesses. Those of an instruction's body, whose names have a dot, are each call's own."""
    shared = []
    for one, other in zip(first.loops, second.loops, strict=False):
        if one.var != other.var or (one.in_instruction and first.stmt is not second.stmt):
            break
        shared.append(one)
    return shared


def ascending(pairs: Sequence[tuple[Expr, Expr]], tie: bool = False) -> Expr:
    """Whether the left items come before the right ones in dictionary order. Equal items give `tie`."""
    result: Expr = TRUE if tie else FALSE
    for left, right in reversed(pairs):
        result = any_of([left < right, all_of([op("eq", left, right), result])])
    return result


def runs_before(first: Access, second: Access) -> Expr:
    """Whether a run of `first` comes, or may come, before a run of `second`."""
    # The trips of a while loop have no variable, so either may come first.
    if first.in_while and second.in_while:
        return TRUE
    return ascending([(loop.var, primed(loop.var)) for loop in shared_loops(first, second)], first.order < second.order)
