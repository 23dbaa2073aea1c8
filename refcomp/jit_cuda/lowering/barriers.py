"""Barrier insertion: one goes wherever two threads of a block could touch one element, one of them writing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from refcomp.analysis.order import primed
from refcomp.jit_cuda.lowering.common import may_conflict, writes_by
from refcomp.spec.access import Access, accesses
from refcomp.spec.affine import interval, ranges_of
from refcomp.spec.expr import TRUE, Buffer, Expr, Var
from refcomp.spec.ir import Alloc, Barrier, Body, For, Loops, Stmt, Wait, group_calls, statements_of


@dataclass(frozen=True)
class _Span:
    """Some statements, with their accesses that no barrier of their own precedes (`head`) or follows (`tail`)."""

    body: Body = ()
    head: tuple[Access, ...] = ()
    tail: tuple[Access, ...] = ()
    synced: bool = False

    def then(self, later: _Span) -> _Span:
        head = self.head if self.synced else self.head + later.head
        tail = later.tail if later.synced else self.tail + later.tail
        return _Span(self.body + later.body, head, tail, self.synced or later.synced)


_BARRIER = _Span((Barrier(),), synced=True)


def insert_barriers(code: Body, header: Sequence[For], threads: Collection[Var], shared: Collection[Buffer]) -> Body:
    """Mapped `code`, with barriers. It runs within the bound loops of `header`, and its `threads` share `shared`."""

    def hazard(before: Sequence[Access], after: Sequence[Access], loops: Sequence[For], order: Expr = TRUE) -> bool:
        same = [loop.var for loop in loops if loop.var not in threads]
        for access in before:
            # Any lane may make the accesses of a warp's instruction, so it is never the same thread as another.
            lanes = [other for other in after if group_calls(access.stmt) or group_calls(other.stmt)]
            if may_conflict([access], lanes, same, None, order) or may_conflict([access], after, same, threads, order):
                return True
        return False

    def sequence(body: Body, loops: Loops) -> _Span:
        done = _Span()
        for stmt in body:
            span = single(stmt, loops)
            done = (done.then(_BARRIER) if hazard(done.tail, span.head, loops) else done).then(span)
        return done

    def single(stmt: Stmt, loops: Loops) -> _Span:
        if isinstance(stmt, Barrier):
            return _BARRIER
        if not isinstance(stmt, For | Alloc):
            found = tuple(access for access in accesses(stmt, loops) if access.buffer in shared)
            if statements_of(stmt, Wait):
                return _Span((stmt,), found, found)
            # A wait that all threads make has a barrier after it, which orders these copies before later accesses.
            return _Span((stmt,), found, tuple(access for access in found if not writes_by(access, "copy")))
        span, least = sequence(stmt.body, (*loops, stmt) if isinstance(stmt, For) else loops), 1
        if isinstance(stmt, For):
            # The end of one iteration meets the start of a later one; and a loop that may be empty orders nothing.
            least, most = interval(stmt.extent, ranges_of(loops))
            if most > 1 and hazard(span.tail, span.head, loops, stmt.var < primed(stmt.var)):
                span = span.then(_BARRIER)
        return _Span((stmt.but(body=span.body),), span.head, span.tail, span.synced and least > 0)

    return sequence(code, tuple(header)).body
