"""Removes `break`, `continue` and `return`, which the IR lacks: a jump sets a flag, and what it skips tests that flag.

Most need no flag. `if c: continue` puts the rest of the loop's body under `if not c`.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from refcomp.spec import ir
from refcomp.spec.expr import FALSE, TRUE, Buffer, op
from refcomp.spec.node import Node, Replacement, rewrite
from refcomp.spec.text.source import api
from refcomp.support.errors import InvalidProgram

CALLS = {
    **{"break_loop": "break", "Break": "break", "continue_loop": "continue", "Continue": "continue"},
    **{"ret": "return", "Return": "return", "thread_return": "thread_return"},
}
"""The `T.` functions that jump."""


@dataclass(frozen=True, eq=False)
class Jump(ir.Stmt):
    """Stands where a jump does, until the loop or the func that it leaves has been read."""

    kind: str


def written_in(nodes: Iterable[ast.stmt]) -> set[str]:
    """The kinds of jump that may leave some statements of the text."""
    found = set()
    for node in nodes:
        match node:
            case ast.Break() | ast.Continue() | ast.Return():
                found.add(type(node).__name__.lower())
            case ast.Expr(ast.Call(args=[ast.Call() as call]) as outer) if api(outer) == "evaluate":
                found.add(CALLS.get(api(call), ""))
            case ast.Expr(ast.Call() as call):
                found.add(CALLS.get(api(call), ""))
            case ast.For(iter=loop) if api(loop) == "thread_binding":
                pass
            case ast.For() | ast.While():
                found |= written_in(node.body) - {"break", "continue"}
            case ast.If() | ast.With():
                found |= written_in([*node.body, *getattr(node, "orelse", ())])
    return found - {""}


def has_jump(tree: ir.Stmt | ir.Body, kinds: Collection[str]) -> bool:
    """Whether some statements hold a jump of one of these kinds."""
    return any(jump.kind in kinds for jump in ir.statements_of(tree, Jump))


def landing(body: ir.Body, kinds: Collection[str], flag: Buffer) -> ir.Body:
    """Statements in which each jump of these kinds goes to their end. `flag` is an unused 0-d bool."""
    body = _flagged(body, kinds, flag)
    if flag in ir.loaded(body):
        return (ir.Alloc(flag, (ir.Store(flag, (), FALSE), *body)),)

    def tidy(node: Node) -> Replacement | None:
        match node:
            case ir.Store(buffer) if buffer == flag:
                return ()
            case ir.If(condition, (), (_, *_) as orelse):
                return ir.If(op("not", condition), tuple(orelse))
        return None

    return rewrite(body, tidy)


def _flagged(body: ir.Body, kinds: Collection[str], flag: Buffer) -> ir.Body:
    at = next((at for at, stmt in enumerate(body) if has_jump(stmt, kinds)), None)
    if at is None:
        return body

    def within(part: ir.Body) -> ir.Body:
        return _flagged(part, kinds, flag)

    def only(side: ir.Body, other: ir.Body) -> bool:
        return any(isinstance(last, Jump) and last.kind in kinds for last in side[-1:]) and not has_jump(other, kinds)

    stmt, rest, going = body[at], body[at + 1 :], op("not", flag[()])
    match stmt:
        case Jump():
            stmt, rest = ir.Store(flag, (), TRUE), ()
        case ir.If(condition, yes, no) if only(yes, no):
            stmt, rest = ir.If(condition, within(yes), within(no + rest)), ()
        case ir.If(condition, yes, no) if only(no, yes):
            stmt, rest = ir.If(condition, within(yes + rest), within(no)), ()
        case ir.If(condition, yes, no):
            stmt = ir.If(condition, within(yes), within(no))
        case ir.While(condition, repeated):
            stmt = ir.While(op("if_then_else", going, condition, FALSE), within(repeated))
        case ir.For(var, _, repeated):
            if stmt.concurrent:
                raise InvalidProgram(f"nothing can jump out of the {stmt.kind} loop {var.name}; make it serial")
            stmt = stmt.but(body=ir.guarded(going, within(repeated)))
        case ir.Block(init=init) if has_jump(init, kinds):
            raise InvalidProgram("nothing can jump out of a block's init")
        case ir.Block() | ir.Let() | ir.Alloc() | ir.Arrive():
            stmt = stmt.but(body=within(stmt.body))
    return (*body[:at], stmt, *ir.guarded(going, within(rest)))
