"""Vectorised memory access. A GPU thread computes on scalars, but can load or store up to 16 aligned bytes at once."""

from __future__ import annotations

from refcomp.jit_cuda.vectors import run_length
from refcomp.spec.affine import Simplifier, ranges_of, simplifier
from refcomp.spec.expr import Buffer, Const, Expr, Load, Op, substitute
from refcomp.spec.ir import LANES, Body, For, Func, LoopKind, Loops, Stmt, Store, allocating, map_inner
from refcomp.spec.names import Namer, unique_names
from refcomp.spec.node import rewrite

_MOST_ITERATIONS = 64
_MEMORY = ("global", "shared")


def widen_accesses(func: Func) -> Func:
    """Pass what a vector loop reads or writes contiguously through registers, by copies that are one access each.

    In float32, `for i in vectorized(4): B[i] = A[i] + C[2 * i]` becomes:
        for i in vectorized(4, lanes=4): a[i] = A[i]
        for i in vectorized(4): b[i] = a[i] + C[2 * i]
        for i in vectorized(4, lanes=4): B[i] = b[i]
    Afterwards only such copies have `lanes`.
    """
    namer = Namer(func)

    def visit(stmt: Stmt, around: Loops) -> Stmt | Body:
        if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTOR:
            return map_inner(stmt, visit, around)
        rules = simplifier(ranges_of((*around, stmt)))
        if _is_wide_copy(stmt, rules):
            return stmt
        loop, stores = stmt.with_annotations({LANES: None}), [x for x in stmt.body if isinstance(x, Store)]
        count = loop.extent.value if isinstance(loop.extent, Const) else 0
        if len(stores) < len(loop.body) or not 1 < count <= _MOST_ITERATIONS:
            return map_inner(loop, visit, around)
        # The iterations are independent, so each store can have a loop of its own.
        return tuple(new for store in stores for new in _staged(loop, store, count, rules, namer))

    return unique_names(map_inner(func, visit))


def _is_wide_copy(loop: For, rules: Simplifier) -> bool:
    """Whether a loop already has `lanes`, and rightly: the text of a lowered func may claim anything."""
    match loop:
        case For(var, Const(count), (Store(buffer, indices, Load() as source),)) if count == loop.lanes > 1:
            return all(
                side.buffer.scope in (*_MEMORY, "local")
                and run_length(side.buffer, side.indices, var, count, rules) == count
                for side in (buffer[indices], source)
            )
    return False


def _unconditional_loads(expr: Expr) -> list[Load]:
    """The loads that evaluating `expr` always makes, but not those within indices."""
    if isinstance(expr, Op):
        args = expr.args[:1] if expr.name == "if_then_else" else expr.args
        return [load for arg in args for load in _unconditional_loads(arg)]
    return [expr] if isinstance(expr, Load) else []


def _staged(loop: For, store: Store, count: int, rules: Simplifier, namer: Namer) -> Body:
    """One store of a vector loop, between the copies that fill its operands' registers and empty its result's."""
    var, registers = loop.var, list[Buffer]()

    def stage(element: Load, stores: bool) -> tuple[Load, Body]:
        """What stands for an element in the loop, and the copies between the two."""
        width = run_length(element.buffer, element.indices, var, count, rules)
        if width == 1 or element.buffer.scope not in _MEMORY:
            return element, ()
        registers.append(Buffer(namer.name(f"{element.buffer.name}_wide"), (Const(count),), element.dtype, "local"))
        held, piece = registers[-1][var], namer.var(var.name)
        to, source = (element, held) if stores else (held, element)
        body: Body = (Store(to.buffer, to.indices, source),)
        body = body if width == count else substitute(body, {var: piece * width + var})
        copy = For(var, Const(width), body, LoopKind.VECTOR, annotations=((LANES, width),))
        return held, (copy if width == count else For(piece, Const(count // width), (copy,), LoopKind.UNROLLED),)

    loads = {load: stage(load, stores=False) for load in dict.fromkeys(_unconditional_loads(store.value))}
    result, write = stage(store.buffer[store.indices], stores=True)
    value = rewrite(store.value, lambda node: loads[node][0] if isinstance(node, Load) and node in loads else None)
    reads = (copy for _, copies in loads.values() for copy in copies)
    return allocating(registers, (*reads, loop.but(body=(Store(result.buffer, result.indices, value),)), *write))
