"""What the GPU passes share: dependence tests between threads, and buffers with a replica for each stage or thread."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from refcomp.analysis.dependence import conflict, pairs
from refcomp.analysis.order import apart
from refcomp.lowering.edit import redirect
from refcomp.spec.access import Access, accesses
from refcomp.spec.expr import FALSE, TRUE, Buffer, Expr, Var, all_of
from refcomp.spec.ir import Call, For, LoopKind
from refcomp.spec.node import Tree


def may_conflict(
    first: Iterable[Access],
    second: Sequence[Access],
    same: Collection[Var],
    differ: Collection[Var] | None,
    given: Expr = TRUE,
) -> bool:
    """Whether two accesses, one a write, may meet with `same` equal and, if given, some of `differ` unequal."""
    relation = TRUE if differ is None else apart(differ)
    return relation != FALSE and any(conflict(a, b, same, all_of([relation, given])) for a, b in pairs(first, second))


def carries(loop: For, outer: Sequence[For], buffers: Collection[Buffer]) -> bool:
    """Whether different iterations of `loop` may conflict in one of `buffers`: a loop-carried dependence."""
    found = [access for access in accesses(loop, outer) if access.buffer in buffers]
    return may_conflict([access for access in found if access.writes], found, [each.var for each in outer], [loop.var])


def writes_by(access: Access, queue: str) -> bool:
    """Whether an access is the write of an asynchronous instruction of one queue."""
    return access.writes and isinstance(access.stmt, Call) and access.stmt.instruction.queue == queue


def serial(loop: For) -> For:
    """`loop`, run in order by one thread."""
    return loop.but(kind=LoopKind.SERIAL, thread="")


def replicated(buffer: Buffer, counts: Sequence[Expr]) -> Buffer:
    """`buffer` with new leading axes."""
    aligns = tuple((axis + len(counts), factor, offset) for axis, factor, offset in buffer.layout.aligns)
    return buffer.but(shape=(*counts, *buffer.shape), layout=replace(buffer.layout, aligns=aligns))


def to_replica(tree: Tree, buffers: Mapping[Buffer, Buffer], *which: Expr) -> Tree:
    """Send every access to a key of `buffers` to one replica in its value."""
    for old, new in buffers.items():
        tree = redirect(tree, old, new, lambda indices: (*which, *indices))
    return tree
