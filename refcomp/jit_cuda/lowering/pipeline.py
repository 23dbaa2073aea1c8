"""Software pipelines: a loop fetches its shared tiles some iterations ahead, into a ring of stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NoReturn

from refcomp.jit_cuda.lowering.common import allocated, pick_copy, results, with_copies
from refcomp.jit_cuda.vectors import run_length
from refcomp.spec.access import accesses, ranges_of
from refcomp.spec.affine import Simplifier
from refcomp.spec.errors import ScheduleError
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, substitute
from refcomp.spec.instructions import INSTRUCTIONS, cp_async
from refcomp.spec.ir import Alloc, Body, Call, Commit, For, If, LoopKind, Stmt, Store, Tile, Wait, inner, statements
from refcomp.spec.node import Node, map_children, rewrite

STAGES = "pipeline_stages"
"""The loop annotation that asks for a pipeline."""
MAX_STAGES = 8


def expand_pipelines(body: Body) -> tuple[Body, set[str]]:
    """`body` with its annotated loops pipelined, and the names of the tiles whose copies may be asynchronous."""
    tiles: set[str] = set()

    def change(node: Node) -> Body | None:
        if not isinstance(node, For) or dict(node.notes).get(STAGES, 1) == 1:
            return None
        fetch, compute, staged = _prove(node)
        writers = Counter(buffer for stmt in fetch for buffer in results(stmt))
        tiles.update(buffer.name for buffer in staged if writers[buffer] == 1)
        return _expand(node, fetch, compute, staged)

    return rewrite(body, change), tiles


def _unwrap(body: Body, allocations: list[Buffer]) -> Body:
    flat: Body = ()
    for stmt in body:
        if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared":
            allocations.append(stmt.buffer)
            flat += _unwrap(stmt.body, allocations)
        else:
            flat += (stmt,)
    return flat


def _prove(loop: For) -> tuple[Body, Body, list[Buffer]]:
    """The statements that may run ahead, the rest, and the tiles between them.

    The former read nothing that the loop writes, and write only tiles that are private to an iteration.
    """

    def refuse(reason: str, remedy: str) -> NoReturn:
        raise ScheduleError(f"{STAGES} on the loop {loop.var.name} is refused: {reason}.\n  {remedy}", "pipeline")

    stages = dict(loop.notes)[STAGES]
    if type(stages) is not int or not 1 <= stages <= MAX_STAGES:
        refuse(f"{stages!r} is not a number of stages", f"Give a whole number from 1 to {MAX_STAGES}.")
    if loop.concurrent or any(isinstance(stmt, Wait) for stmt in statements(loop)):
        refuse("it is not serial, or holds another pipeline", "Annotate one serial loop of a nest.")
    tiles: list[Buffer] = []
    body = _unwrap(loop.body, tiles)
    changing = results(body)

    def fetches(stmt: Stmt) -> bool:
        reads = {access.buffer for access in accesses(stmt) if not access.writes} - allocated(stmt)
        return bool(results(stmt)) and results(stmt) <= set(tiles) and reads.isdisjoint(changing)

    count = next((place for place, stmt in enumerate(body) if not fetches(stmt)), len(body))
    fetch, compute = body[:count], body[count:]
    if not fetch:
        reason = "it does not begin by filling a shared tile from memory that it leaves alone"
        refuse(reason, "Try cache_read into shared scope, and compute_at this loop.")
    if again := sorted(buffer.name for buffer in results(fetch) & results(compute)):
        refuse(f"the tile {again[0]} is written again after its fetch", "Try cache_write for the second result.")
    for buffer in tiles:
        compute = compute if buffer in results(fetch) else (Alloc(buffer, compute),)
    return fetch, compute, [buffer for buffer in tiles if buffer in results(fetch)]


def _expand(loop: For, fetch: Body, compute: Body, tiles: list[Buffer]) -> Body:
    stages = dict(loop.notes)[STAGES]
    rings = [with_copies(buffer, [Const(stages)]) for buffer in tiles]

    def at(step: Expr, body: Body) -> Body:
        body = substitute(body, {loop.var: step})
        for buffer, ring in zip(tiles, rings, strict=True):
            body = pick_copy(body, buffer, ring, [step % stages])
        return body

    def ahead(step: Expr) -> Body:
        return If(step < loop.extent, at(step, fetch)), Commit()

    prologue = For(loop.var, Const(stages - 1), ahead(loop.var), LoopKind.UNROLLED)
    steady = Wait(stages - 2), *ahead(loop.var + (stages - 1)), *at(loop.var, compute)
    body: Body = prologue, loop.but(body=steady, notes=tuple(note for note in loop.notes if note[0] != STAGES))
    for ring in rings:
        body = (Alloc(ring, body),)
    return body


def copy_asynchronously(code: Body, loops: Sequence[For], tiles: Collection[str]) -> Body:
    """Turn the plain copies from global memory into `tiles` into cp.async, where they are wide enough and aligned."""

    def visit(stmt: Node) -> Node:
        within = (*loops, stmt) if isinstance(stmt, For) else loops
        match stmt:
            case Store(buffer, indices, Load(source) as load) if eligible(buffer, source) and buffer.dtype.bytes >= 4:
                return Call(
                    INSTRUCTIONS[cp_async.name(buffer.dtype, 1)], (Tile(source, load.indices), Tile(buffer, indices))
                )
            case For(var, Const(count), (Store(buffer, indices, Load(source) as load),), LoopKind.VECTOR) if eligible(
                buffer, source
            ):
                sides, rules = (Tile(source, load.indices), Tile(buffer, indices)), Simplifier(ranges_of(within))
                record = INSTRUCTIONS.get(cp_async.name(buffer.dtype, count))
                if record and all(
                    run_length(side.buffer, side.indices, var, count, rules) == count
                    and rules.linear(side.indices[-1]).terms.get(var) == 1
                    for side in sides
                ):
                    return Call(record, substitute(sides, {var: ZERO}))
        if not inner(stmt):
            return stmt
        return map_children(stmt, lambda child: copy_asynchronously((child,), within, tiles)[0])

    def eligible(tile: Buffer, source: Buffer) -> bool:
        return tile.name in tiles and tile.scope == "shared" and source.scope == "global" and bool(source.shape)

    return map_children(code, visit) if tiles else code
