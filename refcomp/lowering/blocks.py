"""Replaces blocks by plain statements."""

from __future__ import annotations

from refcomp.spec.access import reads_memory
from refcomp.spec.empty_reductions import empty_cases, spelled_out
from refcomp.spec.expr import Expr, Var, substitute
from refcomp.spec.ir import Block, Body, Func, Let, Stmt, guarded, inner
from refcomp.spec.node import Node, map_children


def _erase(node: Node) -> Node | Body:
    if not inner(node) and not isinstance(node, Block):
        return node
    node = map_children(node, _erase)
    if not isinstance(node, Block):
        return node
    body = guarded(node.starts, node.init) + node.body
    static: dict[Var, Expr] = {}
    for axis in reversed(node.axes):
        if reads_memory(axis.value):  # it must be read once, before the body can change it
            body = (Let(axis.var, axis.value, body),)
        else:
            static[axis.var] = axis.value
    return guarded(node.guard, substitute(body, static))


def without_blocks(body: Body) -> tuple[Stmt, ...]:
    """Statements with their blocks erased."""
    return map_children(body, _erase)


def erase_blocks(func: Func) -> Func:
    """Turn guards and inits into ifs, and put each axis's value in its place."""
    return func.but(body=without_blocks(spelled_out(func, empty_cases(func)).body))
