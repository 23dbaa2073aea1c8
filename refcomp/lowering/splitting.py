"""Index-set splitting: a loop that branches on how far it has come becomes a loop for each side.

for i in range(64):                     for i in range(cut):            where cut is `n - start`, within 0 to 64
    if start + i < n: A(i)      =>          A(i)
    else: B(i)                          for i in range(64 - cut):
                                            B(cut + i)

The blocks of a long, ragged sum need it: with a branch in the loop, the partial sums stay in memory.
"""

from __future__ import annotations

from refcomp.lowering.simplify import simplify_body
from refcomp.lowering.tails import SHORT_LOOP
from refcomp.spec.access import is_limit, reads_memory
from refcomp.spec.affine import Simplifier, ranges_of, simplifier
from refcomp.spec.expr import Const, Expr, Load, Op, only_sizes, op, substitute, variables
from refcomp.spec.ir import Body, For, Func, If, LoopKind, Loops, Stmt, Store, map_inner, statements, statements_of
from refcomp.spec.names import unique_names


def _passing(loop: For, test: Expr, around: Loops) -> Expr | None:
    """How many iterations pass a test, if those are the first ones."""
    rules = Simplifier(ranges_of((*around, loop)), keep_units=True)
    if not is_limit(test) or not only_sizes(test, besides=rules.ranges):
        return None
    sides = [rules.linear(side) for side in test.args]
    step = (gap := sides[0].plus(sides[1], -1)).terms.get(loop.var, 0)
    rest = gap.plus(rules.linear(loop.var), -step)  # the test is `step * var + rest < 0`
    if step <= 0 or loop.var in variables(rest.terms) or not all(map(rules.fits, (*sides, gap, rest.plus(-step)))):
        return None
    return op("max", op("min", loop.extent, (step - 1 - rest.expr()) // step), 0)


def _only_adds_zero(loop: For) -> bool:
    """Whether all iterations add 0 to the same elements. The first may turn a -0 into +0, and the rest do nothing."""

    def is_idle(stmt: Stmt) -> bool:
        match stmt:
            case Store(buffer, indices, Op("add", (Load() as old, Const(0)))):
                return old == Load(buffer, indices) and not any(map(reads_memory, indices))
        return isinstance(stmt, For) and not reads_memory(stmt.extent)

    return loop.var not in variables(loop.body) and all(map(is_idle, statements(loop.body)))


def _split(loop: For, around: Loops) -> Body:
    match loop.body:
        case (If(test, first, rest),) if (cut := _passing(loop, test, around)) is not None:
            cut = simplifier(ranges_of(around)).simplify(cut)
            later = For(loop.var, loop.extent - cut, substitute(rest, {loop.var: cut + loop.var}))
            return loop.but(extent=cut, body=first), *(_split(later, around) if rest else ())
    return (loop.but(extent=op("min", loop.extent, 1)) if _only_adds_zero(loop) else loop,)


def split_loops(func: Func) -> Func:
    """Split each long serial loop that holds no other, where it holds only a branch on a limit."""

    def visit(stmt: Stmt, around: Loops) -> Stmt | Body:
        match stmt:
            case For(_, extent, (If(),), LoopKind.SERIAL) if not reads_memory(extent):
                innermost = all(x.kind in (LoopKind.VECTOR, LoopKind.UNROLLED) for x in statements_of(stmt.body, For))
                if innermost and not (isinstance(extent, Const) and extent.value <= SHORT_LOOP):
                    return stmt if (parts := _split(stmt, around)) == (stmt,) else simplify_body(parts, around)
        return map_inner(stmt, visit, around)

    return unique_names(map_inner(func, visit))
