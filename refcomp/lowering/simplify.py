"""Simplifies indices and conditions, and drops code that cannot run."""

from __future__ import annotations

from refcomp.analysis.solver import prove
from refcomp.spec.access import reads_memory
from refcomp.spec.affine import ranges_of, simplifier
from refcomp.spec.dtypes import BOOL
from refcomp.spec.expr import CHOICES, FALSE, TRUE, ZERO, Const, Expr, Op, all_of, conjuncts, op, substitute, variables
from refcomp.spec.ir import Alloc, Assert, Body, For, Func, If, LoopKind, Loops, Stmt
from refcomp.spec.node import Node, map_children


class _Context:
    """What is known at one place: the loops around it and the conditions that hold."""

    def __init__(self, loops: Loops = (), facts: tuple[Expr, ...] = ()) -> None:
        self.loops, self.facts = loops, facts
        self.rules = simplifier(ranges_of(loops))

    def given(self, condition: Expr) -> _Context:
        facts = [part for part in conjuncts(self.rules.simplify(condition)) if not reads_memory(part)]
        return _Context(self.loops, (*self.facts, *facts)) if facts else self

    def condition(self, condition: Expr) -> Expr:
        """`condition` without the parts that must hold here. The solver is asked only where intervals fall short."""
        open_parts = []
        # Intervals already know all there is about a variable that no fact and no extent mentions.
        related = variables([*self.facts, *(loop.extent for loop in self.loops)])
        for part in conjuncts(self.expr(condition)):
            worth_asking = not reads_memory(part) and not related.isdisjoint(variables(part))
            if part not in self.facts and not (worth_asking and prove(part, self.loops, self.facts)):
                open_parts.append(part)
        return all_of(open_parts)

    def expr(self, expr: Expr) -> Expr:
        return self.rules.simplify(self._choices(expr))

    def _choices(self, expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.name in CHOICES and expr.args[0].dtype is BOOL:
            return expr.but(args=(self.condition(expr.args[0]), *map(self._choices, expr.args[1:])))
        return map_children(expr, self._choices) if expr.children else expr

    def body(self, body: Body) -> Body:
        return map_children(body, self.node)

    def node(self, node: Node) -> Node | Body:
        match node:
            case Expr():
                return self.expr(node)
            case For():
                return self.loop(node)
            case If():
                return self.branch(node)
            case Assert(condition) if self.condition(condition) == TRUE:
                return ()
        node = map_children(node, self.node)
        return () if isinstance(node, Alloc) and not node.body else node

    def loop(self, loop: For) -> Stmt | Body:
        extent = self.expr(loop.extent)
        if self.rules.interval(extent)[1] <= 0:
            return ()
        if extent == Const(1) and loop.kind is not LoopKind.BOUND and not loop.annotations:
            return self.body(substitute(loop.body, {loop.var: ZERO}))
        loop = loop.but(extent=extent)
        body = _Context((*self.loops, loop), self.facts).body(loop.body)
        return loop.but(body=body) if body else ()

    def branch(self, branch: If) -> Stmt | Body:
        condition = self.condition(branch.condition)
        if isinstance(condition, Const):
            return self.body(branch.orelse if condition == FALSE else branch.body)
        yes = self.given(condition).body(branch.body)
        no = self.given(op("not", condition)).body(branch.orelse) if branch.orelse else ()
        if yes:
            return If(condition, yes, no)
        return If(self.expr(op("not", condition)), no) if no else ()


def simplify_body(body: Body, loops: Loops = (), facts: tuple[Expr, ...] = ()) -> Body:
    """Simplify statements that stand within `loops`, where `facts` hold."""
    return _Context(loops).given(all_of(facts)).body(body)


def simplify_func(func: Func) -> Func:
    """Put indices in normal form, decide what conditions can be decided, and remove loops of one iteration."""
    result = func.but(body=simplify_body(func.body))
    if result.outputs == func.outputs:
        return result
    names = tuple(param.name for param in func.outputs)  # one whose stores never run is an output all the same
    return result.with_annotations({"outputs": names})
