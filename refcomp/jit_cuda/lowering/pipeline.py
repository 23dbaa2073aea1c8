"""Software pipelines: a loop fetches its shared tiles some iterations ahead, into a ring of stages."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from refcomp.jit_cuda.lowering.common import pick_copy, with_copies
from refcomp.jit_cuda.vectors import run_length
from refcomp.schedule.lowering.stages import PRODUCER, STAGES, as_pipeline
from refcomp.spec.access import ranges_of
from refcomp.spec.affine import Simplifier
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, substitute
from refcomp.spec.instructions import INSTRUCTIONS, cp_async
from refcomp.spec.ir import Alloc, Body, Call, Commit, For, If, LoopKind, Store, Tile, Wait, inner
from refcomp.spec.node import Node, map_children, rewrite


def expand_pipelines(body: Body) -> tuple[Body, set[str]]:
    """`body` with its annotated loops pipelined, and the names of the tiles whose copies may be asynchronous."""
    tiles: set[str] = set()

    def change(node: Node) -> Body | None:
        notes = dict(node.notes) if isinstance(node, For) else {}
        if not isinstance(node, For) or notes.get(STAGES, 1) == 1 or notes.get(PRODUCER):
            return None
        found = as_pipeline(node)
        tiles.update(found.filled_once)
        return _expand(node, found.fetch, found.compute, found.tiles)

    return rewrite(body, change), tiles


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
                # Into padded rows, a copy through L1 is the faster; beside wgmma's large rings there is hardly any L1.
                direct = buffer.layout.panel and INSTRUCTIONS.get(cp_async.name(buffer.dtype, count, cached=False))
                record = direct or INSTRUCTIONS.get(cp_async.name(buffer.dtype, count))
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
