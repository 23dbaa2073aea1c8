"""Fences, commits and waits for wgmma and TMA stores.

Both read shared memory through PTX's async proxy. They run beside the threads, and see the threads' writes only after a
proxy fence.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from refcomp.jit_cuda.lowering.common import may_conflict, writes_by
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.expr import Buffer
from refcomp.support.errors import TargetError


def read_asynchronously(code: ir.Stmt | ir.Body, queue: str = "") -> set[Buffer]:
    """The shared buffers that the async proxy reads, or that the instructions of one `queue` do."""
    calls = [call for call in ir.statements_of(code, ir.Call) if queue in ("", call.instruction.queue)]
    return {tile.buffer for call in calls for tile, _, needs in call.operands if needs.swizzled}


def order_async_proxy(code: ir.Body, header: Sequence[ir.For], staged: Collection[str]) -> ir.Body:
    """Threads' code, not yet with its barriers, in which each such instruction has completed before it matters.

    The `staged` tiles are those of a pipeline, which waits between their fetch and their use.
    """
    read, stored = read_asynchronously(code), read_asynchronously(code, "store")
    if not read:
        return code

    def sequence(body: ir.Body) -> ir.Body:
        return tuple(new for stmt in body for new in single(stmt))

    def single(stmt: ir.Stmt) -> ir.Body:
        parts = ir.statements(stmt)
        kinds = {part.instruction if isinstance(part, ir.Call) else None for part in parts if not ir.inner(part)}
        queues = {kind.queue if kind else "" for kind in kinds}
        # A nest is ordered as one, from outside, unless it is or holds a pipeline.
        whole = not any(isinstance(part, ir.Wait) or (isinstance(part, ir.For) and part.annotations) for part in parts)
        if isinstance(stmt, ir.Wait):  # what cp.async has written
            return stmt, ir.Fence("proxy")
        if whole and queues == {"wgmma"} and len(kinds) == 1:
            return ir.Fence("wgmma"), stmt, ir.Commit("wgmma"), ir.Wait(0, "wgmma")
        if whole and queues == {"store"}:
            return stmt, ir.Commit("store")
        if (whole or not isinstance(stmt, ir.For | ir.Alloc)) and queues.isdisjoint(("wgmma", "store")):
            # Plain code: wait until TMA has read a tile before overwriting it, and publish what is written.
            free: ir.Body = (ir.Wait(0, "store"), ir.Barrier()) if ir.written(stmt) & stored else ()
            shown: ir.Body = (ir.Fence("proxy"),) if any(x.name not in staged for x in ir.written(stmt) & read) else ()
            return *free, stmt, *shown
        if not isinstance(stmt, ir.For | ir.Alloc):
            raise TargetError("a store by the copy engine needs its own nest, beside the threads that fill its tile")
        return (stmt.but(body=sequence(stmt.body)),)

    if not stored:
        return sequence(code)
    _check_stored_once(code, header)
    return *sequence(code), ir.Wait(0, "store")


def _check_stored_once(code: ir.Body, header: Sequence[ir.For]) -> None:
    """The waits only say that TMA has read its source, and not that its write to global memory can be seen."""
    found, same = accesses(code, header), [loop.var for loop in header]
    for sent in (access for access in found if writes_by(access, "store")):
        others = [access for access in found if access.buffer == sent.buffer and access is not sent]
        if others or may_conflict([sent], [sent], same, [loop.var for loop in sent.loops[len(header) :]]):
            name = sent.buffer.name
            raise TargetError(f"the copy engine stores {name}, so its block cannot use those elements again")
