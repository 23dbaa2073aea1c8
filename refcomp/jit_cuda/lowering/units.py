"""Fences, commits and waits for wgmma and the copy engine's stores, which run beside the threads."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.jit_cuda.lowering.common import clash, writes_by
from refcomp.spec.access import accesses
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import (
    Alloc,
    Barrier,
    Body,
    Call,
    Commit,
    Fence,
    For,
    Stmt,
    Wait,
    inner,
    statements,
    statements_of,
    written,
)
from refcomp.support.errors import TargetError


def read_by_units(code: Stmt | Body, queue: str = "") -> set[Buffer]:
    """The shared buffers that they read, or that those of one `queue` do."""
    calls = [call for call in statements_of(code, Call) if queue in ("", call.instruction.queue)]
    return {tile.buffer for call in calls for tile, _, needs in call.operands if needs.swizzled}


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
        whole = not any(isinstance(part, Wait) or getattr(part, "annotations", ()) for part in parts)
        if isinstance(stmt, Wait):
            return stmt, Fence("proxy")
        if whole and queues == {"wgmma"} and len(kinds) == 1:
            return Fence("wgmma"), stmt, Commit("wgmma"), Wait(0, "wgmma")
        if whole and queues == {"store"}:
            return stmt, Commit("store")
        if (whole or not isinstance(stmt, For | Alloc)) and queues.isdisjoint(("wgmma", "store")):
            free: Body = (Wait(0, "store"), Barrier()) if written(stmt) & stored else ()
            shown: Body = (Fence("proxy"),) if written(stmt) & read else ()
            return *free, stmt, *shown
        if not isinstance(stmt, For | Alloc):
            raise TargetError(
                "a store by the copy engine needs a nest of its own, beside the threads that fill its tile"
            )
        return (stmt.but(body=sequence(stmt.body)),)

    if not stored:
        return sequence(code)
    _check_stored_once(code, header)
    return *sequence(code), Wait(0, "store")


def _check_stored_once(code: Body, header: Sequence[For]) -> None:
    found, same = accesses(code, header), [loop.var for loop in header]
    for sent in (access for access in found if writes_by(access, "store")):
        others = [access for access in found if access.buffer == sent.buffer and access is not sent]
        if others or clash([sent], [sent], same, [loop.var for loop in sent.loops[len(header) :]]):
            name = sent.buffer.name
            raise TargetError(f"the copy engine stores {name}, so its block cannot use those elements again")
