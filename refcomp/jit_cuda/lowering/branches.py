"""Keeps whole a branch that all threads of a block take together.

Thread mapping sinks a test to each statement under it, which would part an instruction from its fences and waits. But a
barrier may stand in such a branch as it may in a loop. So it goes through those passes as a loop of one trip or none.
"""

from __future__ import annotations

from refcomp.spec import ir
from refcomp.spec.access import reads_memory
from refcomp.spec.expr import Expr, Var
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, rewrite


def as_loops(body: ir.Body, namer: Namer) -> tuple[ir.Body, dict[Var, Expr]]:
    """A block's statements with loops for its branches on inputs around instructions, and each such loop's test."""
    tests, stored = dict[Var, Expr](), ir.written(body)

    def visit(stmt: ir.Stmt, around: ir.Loops) -> ir.Stmt:
        match stmt:
            case ir.If(test, within, ()) if reads_memory(test) and ir.loaded(test).isdisjoint(stored):
                if ir.group_calls(within):
                    tests[var := namer.var("once")] = test
                    return ir.For(var, Var(namer.name("taken"), bound=1), within)
            case ir.Alloc() | ir.For(concurrent=False):
                return ir.map_inner(stmt, visit, around)
        return stmt

    return ir.map_inner(body, visit), tests


def as_branches(code: ir.Body, tests: dict[Var, Expr]) -> ir.Body:
    """The inverse of `as_loops`."""

    def change(node: Node) -> ir.If | None:
        return ir.If(tests[node.var], node.body) if isinstance(node, ir.For) and node.var in tests else None

    return rewrite(code, change) if tests else code
