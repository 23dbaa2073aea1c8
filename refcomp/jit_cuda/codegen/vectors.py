"""Which accesses of a vector loop can be one wide access, and a pass that frees such loops of their conditions."""

from __future__ import annotations

from math import gcd

from refcomp.spec.access import ranges_of, reads_memory
from refcomp.spec.addresses import address
from refcomp.spec.affine import Linear, Simplifier
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Op, Var, conjuncts, substitute, variables
from refcomp.spec.ir import Body, For, Func, If, LoopKind, Loops, Stmt, Store, map_inner
from refcomp.spec.names import unique_names

WIDEST = 16
"""The bytes in the widest access."""


def run_length(buffer: Buffer, indices: tuple[Expr, ...], var: Var, count: int, rules: Simplifier) -> int:
    """How many elements one aligned access can move as `var` runs up to `count`. It divides `count`."""
    swizzle = buffer.layout.swizzle
    form = rules.linear(address(buffer, indices, swizzled=False))
    rest = {atom: factor for atom, factor in form.terms.items() if atom != var}
    if form.terms.get(var) != 1 or var in variables(rest) or any(map(reads_memory, rest)):
        return 1
    unswizzled = 1 << min(swizzle[1:]) if swizzle else 0
    return gcd(WIDEST // buffer.dtype.bytes, count, unswizzled, rules.alignment(Linear(rest, form.offset)))


def _same_in_all_lanes(condition: Expr, var: Var, count: int, rules: Simplifier) -> bool:
    for part in conjuncts(condition):
        if var not in variables(part):
            continue
        if not (isinstance(part, Op) and part.name == "lt" and part.args[0].dtype is var.dtype):
            return False
        gap = rules.linear(part.args[0] - part.args[1])
        step = gap.terms.get(var, 0)
        rest = {atom: factor for atom, factor in gap.terms.items() if atom != var}
        if abs(step) != 1 or var in variables(rest) or not rules.fits(gap):
            return False
        if gcd(gap.offset + (step < 0), *rest.values()) % count:
            return False
    return not reads_memory(condition)


def _unswitch(loop: For, count: int, rules: Simplifier) -> Stmt:
    yes: Body
    no: Body
    match loop.body:
        case (If(condition, yes, no),):
            pass
        case (Store(value=Op("if_then_else", (condition, first, second))) as store,):
            yes, no = (store.but(value=first),), (store.but(value=second),)
        case _:
            return loop
    condition = rules.simplify(condition)
    if not _same_in_all_lanes(condition, loop.var, count, rules):
        return loop
    yes, no = ((_unswitch(loop.but(body=body), count, rules),) if body else () for body in (yes, no))
    return If(rules.simplify(substitute(condition, {loop.var: ZERO})), yes, no)


def unswitch_vectors(func: Func) -> Func:
    """Test a condition once, outside a vector loop, where all its lanes agree on it."""

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        match stmt:
            case For(extent=Const(count), kind=LoopKind.VECTOR) if count > 1:
                return _unswitch(stmt, count, Simplifier(ranges_of((*around, stmt))))
        return map_inner(stmt, visit, around)

    return unique_names(map_inner(func, visit))
