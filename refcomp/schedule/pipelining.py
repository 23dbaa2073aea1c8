"""Software pipelining: finds the copies into shared memory that may run some iterations ahead of the rest of a loop.

Scheduling proves a pipeline with this, and lowering asks again before it builds one.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NoReturn, TypeGuard

from refcomp.schedule.primitive import Refusal
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.expr import Buffer, variables

STAGES, PRODUCER = "pipeline_stages", "pipeline_producer"
"""The loop annotations that ask for a pipeline, and for a warpgroup of its own to fetch."""
MAX_STAGES = 8


@dataclass(frozen=True)
class Pipeline:
    """A loop as the statements that `fetch` some `tiles`, and the rest.

    The former read nothing that the loop writes, and write only tiles that are private to an iteration.
    """

    loop: ir.For
    stages: int
    fetch: ir.Body
    compute: ir.Body
    tiles: list[Buffer]

    @property
    def filled_once(self) -> set[str]:
        """The names of the tiles that one statement fills, whose copies therefore need no order."""
        writers = Counter(buffer for stmt in self.fetch for buffer in ir.results(stmt))
        return {buffer.name for buffer in self.tiles if writers[buffer] == 1}


def _refuse(loop: ir.For, reason: str, remedy: str) -> NoReturn:
    witness = f"The loop {loop.var.name} cannot be a pipeline: {reason}."
    raise Refusal(witness, remedy, "pipeline", "a fetch to run ahead")


def _unwrap(body: ir.Body, allocations: list[Buffer]) -> ir.Body:
    """A body without the allocations of its shared tiles, which are added to `allocations`."""
    flat: ir.Body = ()
    for stmt in body:
        if isinstance(stmt, ir.Alloc) and stmt.buffer.scope == "shared":
            allocations.append(stmt.buffer)
            flat += _unwrap(stmt.body, allocations)
        else:
            flat += (stmt,)
    return flat


def as_pipeline(loop: ir.For) -> Pipeline:
    """An annotated loop, with no blocks and with its allocations placed, as a pipeline."""
    stages = loop.annotation(STAGES)
    if type(stages) is not int or not 1 <= stages <= MAX_STAGES:
        _refuse(loop, f"{stages!r} is not a number of stages", f"Give a whole number from 1 to {MAX_STAGES}.")
    if loop.concurrent or ir.statements_of(loop, ir.Wait):
        _refuse(loop, "it is not serial, or holds another pipeline", "Annotate one serial loop of a nest.")
    tiles: list[Buffer] = []
    body = _unwrap(loop.body, tiles)
    changing = ir.results(body)

    def fetches(stmt: ir.Stmt) -> bool:
        reads = {access.buffer for access in accesses(stmt) if not access.writes} - ir.allocated(stmt)
        return bool(ir.results(stmt)) and ir.results(stmt) <= set(tiles) and reads.isdisjoint(changing)

    # The fetch is the longest prefix of statements that depend on nothing that an iteration computes.
    count = next((place for place, stmt in enumerate(body) if not fetches(stmt)), len(body))
    fetch, compute = body[:count], body[count:]
    if not fetch:
        reason = "it does not begin by filling a shared tile from memory that it leaves alone"
        _refuse(loop, reason, "Try cache_read into shared scope, and compute_at this loop.")
    if again := sorted(buffer.name for buffer in ir.results(fetch) & ir.results(compute)):
        _refuse(loop, f"the tile {again[0]} is written again after its fetch", "Try cache_write for the second result.")
    filled = [buffer for buffer in tiles if buffer in ir.results(fetch)]
    compute = ir.allocating((buffer for buffer in reversed(tiles) if buffer not in filled), compute)
    return Pipeline(loop, stages, fetch, compute, filled)


def wants_producer(node: object) -> TypeGuard[ir.For]:
    """Whether a statement is a loop that asks for a producer."""
    return isinstance(node, ir.For) and bool(node.annotation(PRODUCER))


def with_producer(loop: ir.For, block: ir.Body) -> tuple[Pipeline, list[ir.For]]:
    """A pipeline whose fetch can run apart from all else in a GPU block, and the block's loops around it.

    This is warp specialisation. The producer runs its own copy of those loops, and meets the rest only at the tiles.
    """
    found, path = as_pipeline(loop), ir.path_to(block, lambda stmt: stmt is loop)[:-1]
    loops = [*(outer for outer in path if isinstance(outer, ir.For)), loop]
    if any(not isinstance(outer, ir.Alloc | ir.For) or getattr(outer, "concurrent", False) for outer in path):
        _refuse(loop, "within its GPU block, more than serial loops stand around it", "Move it outside thread loops.")
    if variables(each.extent for each in loops) & {each.var for each in loops}:
        _refuse(loop, "its length changes from one run to the next", "Give each run a GPU block of its own.")
    if sum(map(wants_producer, ir.statements(block))) > 1:
        _refuse(loop, "its GPU block has a producer already", "Fetch both sets of tiles in one loop.")
    read = {access.buffer for access in accesses(found.fetch) if not access.writes}
    if own := sorted(buffer.name for buffer in read & ir.written(block)):
        _refuse(loop, f"the producer would read {own[0]}, which its GPU block writes", "Fetch from an input.")
    if any(each.thread not in ("", "threadIdx.x") for each in ir.statements_of(found.fetch, ir.For)):
        _refuse(loop, "the producer is one warpgroup", "Bind the fetch to threadIdx.x alone.")
    return found, loops[:-1]
