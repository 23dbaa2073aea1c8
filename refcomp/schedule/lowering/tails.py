"""Gives full tiles code without guards, by peeling off or branching around the ragged ones."""

from __future__ import annotations

from collections import Counter

from refcomp.analysis.solver import prove
from refcomp.schedule.lowering.simplify import simplify_body
from refcomp.spec.access import ranges_of, reads_memory
from refcomp.spec.affine import Linear, Simplifier
from refcomp.spec.expr import CHOICES, TRUE, Const, Expr, Op, conjuncts, op, substitute, variables
from refcomp.spec.ir import Body, For, Func, If, LoopKind, inner, unique_names
from refcomp.spec.node import Node, children, map_children, rewrite

MOST_VERSIONS = 3
"""How many times the code within a nest may be doubled."""

Loops = tuple[For, ...]


def _tests(node: Node, loops: Loops) -> list[tuple[Expr, Loops]]:
    """The conditions tested within a node, each with the loops around it."""
    within = (*loops, node) if isinstance(node, For) else loops
    found = [test for child in children(node) for test in _tests(child, within)]
    if isinstance(node, If) or (isinstance(node, Op) and node.name in CHOICES):
        condition = node.condition if isinstance(node, If) else node.args[0]
        found += [(part, loops) for part in conjuncts(condition) if not reads_memory(part)]
    return found


def _whole_tile(test: Expr, loops: Loops, depth: int) -> Expr | None:
    """A condition on the `depth` outer loops under which the upper limit `test` holds throughout the others."""
    known = {loop.var for loop in loops}
    if (
        not isinstance(test, Op)
        or test.name != "lt"
        or any(v not in known and v.bound is None for v in variables(test))
    ):
        return None
    rules = Simplifier(ranges_of(loops))
    gap = rules.linear(test.args[0]).plus(rules.linear(test.args[1]), -1)
    deeper = {loop.var for loop in loops[depth:]}
    moving = Linear({atom: factor for atom, factor in gap.terms.items() if not deeper.isdisjoint(variables(atom))})
    fixed, reach = gap.plus(moving, -1), rules.span(moving)[1]
    step = max((factor for atom, factor in fixed.terms.items() if loops[depth - 1].var in variables(atom)), default=0)
    if not moving.terms or step <= 0 or not all(rules.fits(rules.linear(side)) for side in test.args):
        return None
    whole = rules.simplify(fixed.plus(reach).expr() < 0)
    return None if isinstance(whole, Const) else whole


def _versions(body: Body, loops: Loops, left: int, done: frozenset[Expr] = frozenset()) -> Body:
    """The body of the last of `loops`, branching on whether each kind of tile is whole."""
    wholes: dict[Expr, set[Expr | None]] = {}
    if left and loops[-1].kind not in (LoopKind.VECTOR, LoopKind.UNROLLED):
        for test, around in (found for stmt in body for found in _tests(stmt, loops)):
            wholes.setdefault(test, set()).add(_whole_tile(test, around, len(loops)))
    votes = Counter(whole for found in wholes.values() for whole in found if whole is not None and whole not in done)
    if not votes:
        return map_children(body, lambda stmt: _visit(stmt, loops, left))
    whole = votes.most_common(1)[0][0]
    decided = {test for test, found in wholes.items() if found == {whole}}
    full = simplify_body(rewrite(body, lambda part: TRUE if part in decided else None), loops)
    loop, last = loops[-1], Simplifier({}).simplify(loops[-1].extent - 1)
    if isinstance(last, Const) and prove(op("eq", loop.var, last), loops, [op("not", whole)]):
        body = simplify_body(substitute(body, {loop.var: last}), loops)
    done |= {whole}
    return (If(whole, _versions(full, loops, left - 1, done), _versions(body, loops, left - 1, done)),)


def _visit(node: Node, outer: Loops, left: int) -> Node:
    if isinstance(node, For):
        return node.but(body=_versions(node.body, (*outer, node), left))
    return map_children(node, lambda child: _visit(child, outer, left)) if inner(node) else node


def peel_tails(func: Func) -> Func:
    """Branch once per tile on whether it is whole. Where only the last can be ragged, its sizes become constants.

    Allocations must have been placed, and the func simplified.
    """
    return unique_names(map_children(func, lambda stmt: _visit(stmt, (), MOST_VERSIONS)))
