"""Fences, commits and waits for wgmma and the copy engine's stores, which run beside the threads."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.jit_cuda.lowering.common import clash
from refcomp.spec.access import accesses
from refcomp.spec.errors import TargetError
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import Alloc, Barrier, Body, Call, Commit, Fence, For, Stmt, Wait, inner, statements, written


def read_by_units(code: Stmt | Body, queue: str = "") -> set[Buffer]:
    """The shared buffers that they read, or that those of one `queue` do."""
    calls = [stmt for stmt in statements(code) if isinstance(stmt, Call) and queue in ("", stmt.instruction.queue)]
    operands = (pair for call in calls for pair in zip(call.tiles, call.instruction.needs, strict=True))
    return {tile.buffer for tile, needs in operands if needs.swizzled}


def order_units(code: Body, header: Sequence[For]) -> Body:
    """Threads' code, not yet with its barriers, in which each such instruction has completed before it matters."""
    read, stored = read_by_units(code), read_by_units(code, "store")
    if not read:
        return code

    def sequence(body: Body) -> Body:
        return tuple(new for stmt in body for new in single(stmt))

    def single(stmt: Stmt) -> Body:
        parts = statements(stmt)
        kinds = {getattr(part, "instruction", None) for part in parts if not inner(part)}
        queues = {kind.queue if kind else "" for kind in kinds}
        whole = not any(isinstance(part, Wait) or getattr(part, "notes", ()) for part in parts)
        if isinstance(stmt, Wait):
            return stmt, Fence("proxy")
        if whole and queues == {"wgmma"} and len(kinds) == 1:
            return Fence("wgmma"), stmt, Commit("wgmma"), Wait(0, "wgmma")
        if whole and queues == {"store"}:
            return stmt, Commit("store")
        if (whole or not isinstance(stmt, For | Alloc)) and queues.isdisjoint(("wgmma", "store")):
            free: Body = (Wait(0, "store"), Barrier()) if written(stmt) & stored else ()
            return *free, stmt, *(Fence("proxy"),) * bool(written(stmt) & read)
        if not isinstance(stmt, For | Alloc):
            raise TargetError(
                "a store by the copy engine needs a nest of its own, beside the threads that fill its tile"
            )
        return (stmt.but(body=sequence(stmt.body)),)

    found = accesses(code, header) if stored else []
    same = [loop.var for loop in header]
    for sent in (x for x in found if x.writes and isinstance(x.stmt, Call) and x.stmt.instruction.queue == "store"):
        if sum(x.buffer == sent.buffer for x in found) > 1 or clash(
            [sent], [sent], same, [x.var for x in sent.loops[len(header) :]]
        ):
            raise TargetError(
                f"the copy engine stores {sent.buffer.name}, so its block cannot use those elements again"
            )
    return sequence(code) + (Wait(0, "store"),) * bool(stored)
