"""Software pipelining: a loop fetches its shared tiles some iterations ahead, into a ring of stages."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from refcomp.jit_cuda.lowering.common import replicated, to_replica
from refcomp.jit_cuda.vectors import run_length
from refcomp.schedule.pipelining import PRODUCER, STAGES, Pipeline, as_pipeline
from refcomp.spec.access import reads_memory
from refcomp.spec.affine import Simplifier, greatest, ranges_of, simplify
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, all_of, const, substitute
from refcomp.spec.instructions import INSTRUCTIONS, cp_async
from refcomp.spec.ir import (
    LANES,
    Body,
    Call,
    Commit,
    For,
    If,
    LoopKind,
    Loops,
    Stmt,
    Store,
    Tile,
    Wait,
    allocating,
    map_inner,
    statements_of,
)
from refcomp.spec.names import Namer
from refcomp.spec.nests import most
from refcomp.spec.node import Node, rewrite


def expand_pipelines(body: Body, has_cp_async: bool, namer: Namer) -> tuple[Body, set[str]]:
    """`body` with its annotated loops pipelined, and the names of the tiles whose copies may be asynchronous."""
    tiles: set[str] = set()
    in_threads = {x.var for outer in statements_of(body, For) if outer.thread for x in statements_of(outer, For)}

    def change(node: Node) -> Body | None:
        if not isinstance(node, For) or node.annotation(STAGES, 1) == 1 or node.annotation(PRODUCER):
            return None
        found = as_pipeline(node)
        tiles.update(found.filled_once if has_cp_async else ())
        # Within a thread's own loop, a cooperative fetch could not keep registers from one statement to the next.
        return _expand(
            found, _Fetch(found.fetch) if has_cp_async or node.var in in_threads else _buffered(found, namer)
        )

    return rewrite(body, change), tiles


class _Fetch(NamedTuple):
    """What starts before an iteration's computation, what ends after it, and the registers that lie between."""

    start: Body
    end: Body = ()
    registers: tuple[Buffer, ...] = ()


def _buffered(pipeline: Pipeline, namer: Namer) -> _Fetch:
    """With no cp.async, a store would wait for its load. So the loads go to registers, and are stored a step later."""
    names, registers = pipeline.filled_once, list[Buffer]()

    def parted(body: Body, loops: Loops) -> tuple[Body, Body]:
        """The loads of some statements, and their stores."""
        loads, stores = Body(), Body()
        for stmt in body:
            match stmt:
                case Store(tile, _, value) if _is_fetch(stmt, names):
                    shape, place = tuple(loop.extent for loop in loops), tuple(loop.var for loop in loops)
                    registers.append(held := Buffer(namer.name(f"{tile.name}_held"), shape, tile.dtype, "local"))
                    loads, stores = (*loads, Store(held, place, value)), (*stores, stmt.but(value=held[place]))
                case For(extent=Const()):
                    early, late = parted(stmt.body, (*loops, stmt))
                    if early and stmt.kind is LoopKind.VECTOR:  # whole pieces: taking one apart would wait for its load
                        stmt = stmt.with_annotations({LANES: most(stmt)})
                    loads, stores = loads + (stmt.but(body=early),) * bool(early), (*stores, stmt.but(body=late))
                case If(test, yes, ()) | If(test, yes, (For(),)) if not reads_memory(test):
                    early, late = parted(yes, loops)
                    loads, stores = loads + (If(test, early),) * bool(early), (*stores, stmt.but(body=late))
                case _:
                    stores += (stmt,)
        return loads, stores

    return _Fetch(*parted(pipeline.fetch, ()), tuple(registers))


def _expand(pipeline: Pipeline, fetch: _Fetch) -> Body:
    """With 3 stages, and a commit after each fetch, even one that is skipped, so that the groups can be counted:

    fetch(0); fetch(1)
    for k in range(n): wait(pending=1); fetch(k + 2); compute(k)
    """
    loop, stages = pipeline.loop, pipeline.stages
    copies = Const(max(min(stages, greatest(loop.extent, {})), 1))  # a short loop never goes round its ring
    rings = {tile: replicated(tile, [copies]) for tile in pipeline.tiles}

    def at(step: Expr, body: Body) -> Body:
        return to_replica(substitute(body, {loop.var: step}), rings, step % copies)

    def ahead(step: Expr, meanwhile: Body = ()) -> Body:
        start, end = ((If(step < loop.extent, at(step, part)),) if part else () for part in (fetch.start, fetch.end))
        return *start, Commit(), *meanwhile, *end

    prologue = For(loop.var, Const(stages - 1), ahead(loop.var), LoopKind.UNROLLED)
    steady = Wait(stages - 2), *ahead(loop.var + (stages - 1), at(loop.var, pipeline.compute))
    return allocating(
        (*fetch.registers, *reversed(rings.values())),
        (prologue, loop.but(body=steady).with_annotations({STAGES: None})),
    )


def copy_asynchronously(code: Body, loops: Sequence[For], tiles: Collection[str]) -> Body:
    """Turn the plain copies from global memory into `tiles` into cp.async, where they are wide enough and aligned."""

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        match stmt:
            case Store(buffer, indices, Load(source, place)) if _is_fetch(stmt, tiles) and buffer.dtype.bytes >= 4:
                return Call(INSTRUCTIONS[cp_async.name(buffer.dtype, 1)], (Tile(source, place), Tile(buffer, indices)))
            case For(_, _, (x,), LoopKind.VECTOR) if _is_fetch(x, tiles) and (call := _vector_copy(stmt, around)):
                return call
            case If(_, _, (For(_, _, (Store(tile, [_, *_], Const()),), LoopKind.VECTOR),)) if tile.name in tiles:
                return _with_async_zeros(map_inner(stmt, visit, around))
        return map_inner(stmt, visit, around)

    return map_inner(code, visit, tuple(loops)) if tiles else code


def _with_async_zeros(choice: If) -> If:
    """A choice between a cp.async and zeros in its place, as one between two cp.async, which needs no branch."""
    match choice:
        case If(test, (only,), (For(var, Const(count), (Store(buffer, indices, fill),)),)) if fill == const(
            0, fill.dtype
        ):
            start, record = substitute(indices, {var: ZERO}), INSTRUCTIONS.get(cp_async.zeros_name(buffer.dtype, count))
            in_a_row = indices[:-1] == start[:-1] and simplify(indices[-1] - start[-1], {}) == var
            zeros, body = (Call(record, (Tile(buffer, start),)),) if record and in_a_row else (), choice.body
            if isinstance(only, If) and only.orelse == zeros and not reads_memory(only.condition):
                test, body = all_of([test, only.condition]), only.body
            if cp_async.is_choice(merged := If(test, body, zeros)):
                return merged
    return choice


def _is_fetch(stmt: Stmt, tiles: Collection[str]) -> bool:
    match stmt:
        case Store(tile, _, Load(source)):
            return tile.name in tiles and tile.scope == "shared" and source.scope == "global" and bool(source.shape)
    return False


def _vector_copy(loop: For, around: Loops) -> Call | None:
    """The one cp.async that does the work of a vector loop, if there is one."""
    match loop:
        case For(var, Const(count), (Store(buffer, indices, Load(source, place)),)):
            sides, rules = (Tile(source, place), Tile(buffer, indices)), Simplifier(ranges_of((*around, loop)))
            # Into padded rows, a copy through L1 is the faster; beside wgmma's large rings there is hardly any L1.
            direct = buffer.layout.panel and INSTRUCTIONS.get(cp_async.name(buffer.dtype, count, cached=False))
            record = direct or INSTRUCTIONS.get(cp_async.name(buffer.dtype, count))
            if record and all(
                run_length(side.buffer, side.indices, var, count, rules) == count
                and rules.linear(side.indices[-1]).terms.get(var) == 1
                for side in sides
            ):
                return Call(record, substitute(sides, {var: ZERO}))
    return None
