"""Makes a func safe to compile: guards accesses not proved in bounds, and zeroes scratch not proved written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from refcomp.analysis.coverage import written_first
from refcomp.analysis.faults import out_of_bounds
from refcomp.analysis.solver import prove
from refcomp.lowering.allocations import place_allocations
from refcomp.spec import ir
from refcomp.spec.access import accesses, in_bounds, reads_memory, uses
from refcomp.spec.dtypes import BOOL
from refcomp.spec.expr import FALSE, TRUE, Buffer, Expr, Load, Op, Var, all_of, conjuncts, const, op
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, children, find, map_children

Check = tuple[Buffer, Expr, tuple[Expr, ...]]
"""A buffer, the condition that an access to it is in bounds, and the conditions under which the access happens."""


def _checks(node: Node, path: tuple[Expr, ...] = ()) -> Iterator[Check]:
    """The accesses that a statement makes itself, in an order in which each can be tested after those before it."""
    if isinstance(node, Op) and node.name == "if_then_else":
        condition, yes, no = node.args
        yield from _checks(condition, path)
        yield from _checks(yes, (*path, condition))
        yield from _checks(no, (*path, op("not", condition)))
        return
    for child in children(node):
        if not isinstance(child, ir.Stmt) and (not isinstance(child, Expr) or reads_memory(child)):
            yield from _checks(child, path)
    if isinstance(node, Load | ir.Store):
        yield node.buffer, in_bounds(node.buffer, node.indices), path
    elif isinstance(node, ir.Signal):
        yield node.barrier.buffer, in_bounds(node.barrier.buffer, node.barrier.indices), path
    elif isinstance(node, ir.Call):
        for tile, param, needs in node.operands:  # a tile is in bounds if its first and last corners are
            if needs.clipped:  # the hardware clips its last two axes
                yield tile.buffer, in_bounds(tile.buffer.but(shape=tile.buffer.shape[:-2]), tile.indices[:-2]), path
                continue
            reach = [0] * (len(tile.indices) - len(param.shape)) + [size - 1 for size in param.shape]
            last = [origin + step for origin, step in zip(tile.indices, reach, strict=True)]
            yield tile.buffer, all_of([in_bounds(tile.buffer, tile.indices), in_bounds(tile.buffer, last)]), path


class _Guard:
    """Walks a func with the `facts` that hold at each place, and tests what those do not prove."""

    def __init__(self, func: ir.Func) -> None:
        self.func = func
        self.written = ir.written(func)
        self.name = Namer(func).name
        self.unproved = {access.buffer for access in accesses(func) if out_of_bounds(access)}
        self.unproved |= {stmt.barrier.buffer for stmt in ir.statements_of(func, ir.Signal)}

    def zero(self, buffer: Buffer) -> ir.Body:
        """Statements that zero a buffer, unless it is written before it is read."""
        if self.func.lowered and buffer.scope not in ("local", "global"):
            return ()  # threads fill it for each other, which no proof here follows and no one thread can zero
        if written_first(uses(self.func, buffer)):
            return ()
        loops = [ir.For(Var(self.name(f"{buffer.name}_zero")), size, ()) for size in buffer.shape]
        return ir.nest(loops, (ir.Store(buffer, tuple(loop.var for loop in loops), const(0, buffer.dtype)),))

    def stmt(self, stmt: ir.Stmt, loops: ir.Loops, facts: tuple[Expr, ...]) -> ir.Stmt | ir.Body:
        result: ir.Stmt
        if isinstance(stmt, ir.If):
            yes = self.body(stmt.body, loops, facts + self.invariant(stmt.condition))
            no = self.body(stmt.orelse, loops, facts + self.invariant(op("not", stmt.condition)))
            result = ir.If(stmt.condition, yes, no)
        else:
            result = ir.map_inner(stmt, partial(self.stmt, facts=facts), loops)
        if isinstance(result, ir.Alloc):
            return result.but(body=self.zero(result.buffer) + result.body)
        tests = self.tests(stmt, loops, facts)
        if isinstance(result, ir.While):
            return self.while_loop(result, tests, result != stmt)
        return _protect(tests, result)

    def body(self, body: ir.Body, loops: ir.Loops, facts: tuple[Expr, ...]) -> ir.Body:
        return map_children(body, partial(self.stmt, loops=loops, facts=facts))

    def invariant(self, condition: Expr) -> tuple[Expr, ...]:
        """The parts of a condition that no store can make false."""
        return tuple(part for part in conjuncts(condition) if self.written.isdisjoint(ir.loaded(part)))

    def tests(self, stmt: ir.Stmt, loops: Sequence[ir.For], facts: tuple[Expr, ...]) -> list[tuple[Buffer, Expr]]:
        found: dict[tuple[Buffer, Expr], None] = {}
        for buffer, inside, path in _checks(stmt) if self.unproved else ():
            if buffer in self.unproved:
                test = all_of(part for part in conjuncts(inside) if not prove(part, loops, facts + path))
                if test != TRUE:  # an access that an `if_then_else` skips cannot fail, nor may its index be read
                    for condition in reversed(path):
                        test = op("if_then_else", condition, test, TRUE)
                    found[buffer, test] = None
        return list(found)

    def while_loop(self, loop: ir.While, tests: list[tuple[Buffer, Expr]], skips: bool) -> ir.Body:
        """A while loop stops at a condition that it cannot evaluate, and the fault is reported after it.

        It also stops once it `skips` a statement, which may be the one that would have ended it.
        """
        for _, test in reversed(tests):
            loop = loop.but(condition=op("if_then_else", test, loop.condition, FALSE))
        report = (_protect(tests, ir.Assert(TRUE, "")),) if tests else ()
        if not skips or find(loop, ir.Barrier):  # threads that meet at a barrier must all go on
            return (loop, *report)
        sound = Buffer(self.name("in_bounds"), (), BOOL, "local")

        def stop(node: Node) -> Node | ir.Body:
            if isinstance(node, ir.Assert) and node.condition == FALSE:
                return node, ir.Store(sound, (), FALSE)
            return map_children(node, stop) if ir.inner(node) and not getattr(node, "concurrent", False) else node

        loop = ir.While(all_of([sound[()], loop.condition]), map_children(loop.body, stop))
        return (ir.Alloc(sound, (ir.Store(sound, (), TRUE), loop)), *report)


def _protect(tests: list[tuple[Buffer, Expr]], stmt: ir.Stmt) -> ir.Stmt:
    for buffer, test in reversed(tests):
        stmt = ir.If(test, (stmt,), (ir.Assert(FALSE, f"an index into {buffer.name} is out of bounds"),))
    return stmt


def guard_accesses(func: ir.Func) -> ir.Func:
    """Skip, and report, a statement whose access is out of bounds. The func must have no blocks."""
    guard = _Guard(func)
    if guard.unproved and not func.lowered:  # a store that may be skipped no longer shows its buffer to be private
        guard = _Guard(func := place_allocations(func))
    zeroing = tuple(stmt for buffer in func.scratch for stmt in guard.zero(buffer))
    return func.but(body=zeroing + guard.body(func.body, (), ()))
