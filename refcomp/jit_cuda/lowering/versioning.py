"""Loop versioning: a tile that lies wholly within its buffers runs without its guards.

Each guard in an unrolled loop is a branch, and no load moves out of one. So a guarded tile would wait for memory once
for each of its loads, where a whole one has them all in flight together.
"""

from __future__ import annotations

from itertools import product

from refcomp.spec.access import reads_memory
from refcomp.spec.affine import ranges_of, simplifier
from refcomp.spec.expr import TRUE, Const, Expr, all_of, conjuncts, substitute, variables
from refcomp.spec.ir import Body, For, Func, If, Loops, Stmt, map_inner, nest
from refcomp.spec.names import unique_names
from refcomp.spec.nests import most, volume

VERSIONED = "version_whole_tiles"
"""The annotation that asks for this, on the outermost of some short loops around a guard."""
_MOST_TESTS = 128


def version_tiles(func: Func) -> Func:
    """Give each annotated loop a copy without the tests that all its iterations pass."""

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        if isinstance(stmt, For) and stmt.annotation(VERSIONED):
            return _versioned(stmt.with_annotations({VERSIONED: None}), around)
        return map_inner(stmt, visit, around)

    return unique_names(map_inner(func, visit))


def _versioned(loop: For, around: Loops) -> Stmt:
    loops: list[For] = []
    body: Body = (loop,)
    tests: list[Expr] = []
    while len(body) == 1:
        match body[0]:
            case For(extent=Const(), thread="") as inner:
                loops, body = [*loops, inner], inner.body
            case If(condition, within, ()) if not reads_memory(condition):
                tests, body = [*tests, *conjuncts(condition)], within
            case _:
                break
    own, rules, whole, kept = {x.var for x in loops}, simplifier(ranges_of(around)), [], []
    for test in tests:
        used = [x for x in loops if x.var in variables(test)]
        if variables(test) <= own or volume(used) > _MOST_TESTS:  # unrolling settles the former
            kept.append(test)
            continue
        for at in product(*(range(most(x)) for x in used)):
            whole.append(rules.simplify(substitute(test, {x.var: Const(n) for x, n in zip(used, at, strict=True)})))
    if (condition := all_of(dict.fromkeys(whole))) == TRUE:
        return loop
    return If(condition, nest(loops, (If(all_of(kept), body),) if kept else body), (loop,))
