"""Finds the part of a loop that may run ahead of the rest. Scheduling proves a pipeline with it, and lowering again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from refcomp.schedule.primitive import Refusal
from refcomp.spec.access import accesses
from refcomp.spec.expr import Buffer, variables
from refcomp.spec.ir import Alloc, Body, For, Stmt, Wait, allocated, inner, statements, written

STAGES, PRODUCER = "pipeline_stages", "pipeline_producer"
"""The loop annotations that ask for a pipeline, and for a warpgroup of its own to fetch."""
MAX_STAGES = 8


@dataclass(frozen=True)
class Pipeline:
    """A loop as the statements that `fetch` some `tiles`, and the rest.

    The former read nothing that the loop writes, and write only tiles that are private to an iteration.
    """

    loop: For
    stages: int
    fetch: Body
    compute: Body
    tiles: list[Buffer]

    @property
    def filled_once(self) -> set[str]:
        """The names of the tiles that one statement fills, whose copies therefore need no order."""
        writers = Counter(buffer for stmt in self.fetch for buffer in _results(stmt))
        return {buffer.name for buffer in self.tiles if writers[buffer] == 1}


def _results(tree: Stmt | Body) -> set[Buffer]:
    return written(tree) - allocated(tree)


def _refuse(loop: For, reason: str, remedy: str) -> NoReturn:
    raise Refusal(
        f"The loop {loop.var.name} cannot be a pipeline: {reason}.", remedy, "pipeline", "a fetch to run ahead"
    )


def _unwrap(body: Body, allocations: list[Buffer]) -> Body:
    flat: Body = ()
    for stmt in body:
        if isinstance(stmt, Alloc) and stmt.buffer.scope == "shared":
            allocations.append(stmt.buffer)
            flat += _unwrap(stmt.body, allocations)
        else:
            flat += (stmt,)
    return flat


def as_pipeline(loop: For) -> Pipeline:
    """An annotated loop, with no blocks and with its allocations placed, as a pipeline."""
    stages = dict(loop.notes).get(STAGES)
    if type(stages) is not int or not 1 <= stages <= MAX_STAGES:
        _refuse(loop, f"{stages!r} is not a number of stages", f"Give a whole number from 1 to {MAX_STAGES}.")
    if loop.concurrent or any(isinstance(stmt, Wait) for stmt in statements(loop)):
        _refuse(loop, "it is not serial, or holds another pipeline", "Annotate one serial loop of a nest.")
    tiles: list[Buffer] = []
    body = _unwrap(loop.body, tiles)
    changing = _results(body)

    def fetches(stmt: Stmt) -> bool:
        reads = {access.buffer for access in accesses(stmt) if not access.writes} - allocated(stmt)
        return bool(_results(stmt)) and _results(stmt) <= set(tiles) and reads.isdisjoint(changing)

    count = next((place for place, stmt in enumerate(body) if not fetches(stmt)), len(body))
    fetch, compute = body[:count], body[count:]
    if not fetch:
        reason = "it does not begin by filling a shared tile from memory that it leaves alone"
        _refuse(loop, reason, "Try cache_read into shared scope, and compute_at this loop.")
    if again := sorted(buffer.name for buffer in _results(fetch) & _results(compute)):
        _refuse(loop, f"the tile {again[0]} is written again after its fetch", "Try cache_write for the second result.")
    for buffer in tiles:
        compute = compute if buffer in _results(fetch) else (Alloc(buffer, compute),)
    return Pipeline(loop, stages, fetch, compute, [buffer for buffer in tiles if buffer in _results(fetch)])


def with_producer(loop: For, block: Body) -> tuple[Pipeline, list[For]]:
    """A pipeline whose fetch can run apart from all else in a GPU block, and the block's loops around it."""
    found, path = as_pipeline(loop), _path(block, loop)
    loops = [*(outer for outer in path if isinstance(outer, For)), loop]
    if any(not isinstance(outer, Alloc | For) or getattr(outer, "concurrent", False) for outer in path):
        _refuse(loop, "within its GPU block, more than serial loops stand around it", "Move it outside thread loops.")
    if variables(each.extent for each in loops) & {each.var for each in loops}:
        _refuse(loop, "its length changes from one run to the next", "Give each run a GPU block of its own.")
    if sum(isinstance(x, For) and bool(dict(x.notes).get(PRODUCER)) for x in statements(block)) > 1:
        _refuse(loop, "its GPU block has a producer already", "Fetch both sets of tiles in one loop.")
    read = {access.buffer for access in accesses(found.fetch) if not access.writes}
    if own := sorted(buffer.name for buffer in read & written(block)):
        _refuse(loop, f"the producer would read {own[0]}, which its GPU block writes", "Fetch from an input.")
    if any(getattr(stmt, "thread", "") not in ("", "threadIdx.x") for stmt in statements(found.fetch)):
        _refuse(loop, "the producer is one warpgroup", "Bind the fetch to threadIdx.x alone.")
    return found, loops[:-1]


def _path(body: Sequence[Stmt], loop: For) -> list[Stmt]:
    """The statements around a loop, outermost first."""
    outer = next(stmt for stmt in body if any(each is loop for each in statements(stmt)))
    return [] if outer is loop else [outer, *_path(inner(outer), loop)]
