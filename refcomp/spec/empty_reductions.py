"""What a reduction with no terms does: its init still runs, just before its outermost reduce loop.

The text of a func does not spell this out, so a reduction stays one nest that steps and rules can match. The
interpreter, the access analysis and lowering all take it from here. For `n` that may be 0:

    for i in range(3):                        for i in range(3):
        for k in range(n):                        if n <= 0: P[i] = 1
            init: P[i] = 1          means         for k in range(n):
            P[i] = P[i] * A[i, k]                     if k == 0: P[i] = 1
                                                      P[i] = P[i] * A[i, k]
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from refcomp.spec import expr, ir
from refcomp.spec.affine import Ranges, interval, ranges_of, simplify
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import FALSE, ZERO, Expr, Load, Op, Var, conjuncts, op, substitute, variables
from refcomp.spec.identifiers import Names
from refcomp.spec.names import names, unique_names
from refcomp.spec.node import derived, find

Path = tuple[ir.Stmt, ...]


@dataclass(frozen=True)
class EmptyCase:
    """Just before the loop `before`, a block's init runs at each point of `loops` where `empty` and `guard` hold.

    `blocks` lead from that loop down to the block. `values` put the names that are bound on the way in terms of
    `loops`, which are copies of those that pick an element. `summed` are the loops that only add terms.
    """

    before: ir.For
    blocks: tuple[ir.Block, ...]
    summed: frozenset[Var]
    loops: ir.Loops
    values: Mapping[Var, Expr]
    empty: Expr
    guard: Expr

    @property
    def block(self) -> ir.Block:
        return self.blocks[-1]

    @property
    def body(self) -> ir.Body:
        """The case as statements. Where it can, one test skips all of its loops."""
        init = substitute(self.block.init, self.values)
        if variables(self.empty).isdisjoint(loop.var for loop in self.loops):
            return ir.guarded(self.empty, ir.nest(self.loops, ir.guarded(self.guard, init)))
        return ir.nest(self.loops, ir.guarded(self.empty, ir.guarded(self.guard, init)))


def ends_terms(condition: Expr, summed: Collection[Var], ranges: Ranges) -> bool:
    """Whether a condition is an upper limit on some loops, as a split's is: if it fails at 0, it fails throughout."""
    match condition:
        case Op("lt" | "le", (low, high)) | Op("gt" | "ge", (high, low)) if low.dtype is INDEX:
            if not variables(condition).isdisjoint(summed) and not find(condition, Load):
                growth = low - high - substitute(low - high, dict.fromkeys(summed, ZERO))
                # The loops' own extents are left out: in a loop that runs once, a lower limit would pass too.
                return interval(growth, {**ranges, **dict.fromkeys(summed, (0, expr.DEFAULT_BOUND))})[0] >= 0
    return False


def _reductions(body: Iterable[ir.Stmt], above: Path = ()) -> Iterator[tuple[Path, ir.Block]]:
    """Each block that has an init, and the statements that lead down to it, inclusive."""
    for stmt in body:
        if isinstance(stmt, ir.Block) and stmt.init and stmt.reduce_axes:
            yield (*above, stmt), stmt
        yield from _reductions(ir.inner(stmt), (*above, stmt))


def _bound(path: Path) -> tuple[dict[Var, Expr], list[ir.For], list[Expr]]:
    """The names, the loops and the conditions along a path, in terms of its loops and of what stands outside it."""
    values: dict[Var, Expr] = {}
    loops, conditions = [], []
    for stmt, below in zip(path, (*path[1:], None), strict=True):
        match stmt:
            case ir.For(extent=extent):
                loops.append(stmt.but(extent=substitute(extent, values), body=(), annotations=()))
            case ir.If(condition, body):
                taken = any(each is below for each in body)
                conditions += conjuncts(substitute(condition if taken else op("not", condition), values))
            case ir.Let(var, value):
                values[var] = substitute(value, values)
            case ir.Block(guard=guard):
                conditions += conjuncts(substitute(guard, values))
                values |= {axis.var: substitute(axis.value, values) for axis in stmt.axes}
    return values, loops, conditions


def _case(path: Path, block: ir.Block, tree: ir.Func | ir.Body) -> EmptyCase | None:
    values, loops, _ = _bound(path)
    places = [values[axis.var] for axis in block.reduce_axes]
    # A loop that also picks the element, as after fusing a spatial loop with a reduce one, does not only add terms.
    picking = variables([values[axis.var] for axis in block.other_axes]) | variables(block.init)
    summed = variables(places) & {loop.var for loop in loops} - picking
    if not summed or find([simplify(place, {}) for place in places], Load):
        return None
    ranges = ranges_of(loops)
    before = next(stmt for stmt in path if isinstance(stmt, ir.For) and stmt.var in summed)
    path = path[[stmt is before for stmt in path].index(True) :]
    values, loops, conditions = _bound(path)
    # There is no term if a summed loop has no iterations, or a limit on those loops fails at their first.
    first: dict[Var, Expr] = dict.fromkeys(summed, ZERO)
    limits = [part for part in conditions if ends_terms(part, summed, ranges)]
    tests = [loop.extent <= 0 for loop in loops if loop.var in summed] + [op("not", part) for part in limits]
    if (empty := expr.any_of(dict.fromkeys(simplify(substitute(test, first), ranges) for test in tests))) == FALSE:
        return None
    # A condition on a term's data says nothing when there is no term.
    rest = [part for part in conditions if part not in limits and variables(find(part, Load)).isdisjoint(summed)]
    guard = simplify(substitute(expr.all_of([*rest, substitute(block.starts, values)]), first), ranges)
    # An init that uses a buffer allocated within the loop, or that stands in a `while`, has no meaning before it.
    local = (ir.allocated(before) - ir.allocated(block.init)) & (ir.loaded(block.init) | ir.written(block.init))
    if guard == FALSE or local or any(isinstance(stmt, ir.While) for stmt in path):
        return None
    fresh = Names(names(tree) if isinstance(tree, ir.Func) else {var.name for var in variables(tree)})
    copies = {loop.var: Var(fresh(f"{loop.var.name}_empty")) for loop in loops if loop.var not in summed}
    moved = first | copies
    return EmptyCase(
        before,
        tuple(stmt for stmt in path if isinstance(stmt, ir.Block)),
        summed,
        tuple(x.but(var=copies[x.var], extent=substitute(x.extent, moved)) for x in loops if x.var in copies),
        moved | {var: substitute(value, moved) for var, value in values.items()},
        substitute(empty, moved),
        substitute(guard, moved),
    )


def empty_cases(tree: ir.Func | ir.Body) -> Sequence[EmptyCase]:
    """The case of each reduction in a tree that may have no terms, in program order."""
    return _cases_of_func(tree) if isinstance(tree, ir.Func) else _cases(tree)


def _cases(tree: ir.Func | ir.Body) -> Sequence[EmptyCase]:
    reductions = _reductions(tree.body if isinstance(tree, ir.Func) else tree)
    return tuple(filter(None, (_case(path, block, tree) for path, block in reductions)))


_cases_of_func: Callable[[ir.Func], Sequence[EmptyCase]] = derived(_cases)


def spelled_out(func: ir.Func, cases: Sequence[EmptyCase]) -> ir.Func:
    """A func with the statements of some of its cases. They would run twice, unless its inits then become plain ifs."""

    def visit(stmt: ir.Stmt, around: ir.Loops) -> ir.Body:
        ahead = [each for case in cases if case.before is stmt for each in case.body]
        return *ahead, ir.map_inner(stmt, visit)

    return unique_names(ir.map_inner(func, visit)) if cases else func
