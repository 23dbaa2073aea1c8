"""Gives a pipeline's fetch to a warpgroup of its own. For each stage, one mbarrier says full, and another empty."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from refcomp.jit_cuda.lowering.barriers import insert_barriers
from refcomp.jit_cuda.lowering.common import clash, pick_copy, with_copies
from refcomp.jit_cuda.lowering.pipeline import copy_asynchronously
from refcomp.jit_cuda.lowering.threads import Spreader
from refcomp.jit_cuda.lowering.units import read_by_units
from refcomp.schedule.pipelining import wants_producer, with_producer
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.dtypes import U64
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Var, op, substitute
from refcomp.spec.identifiers import fresh
from refcomp.spec.ir import (
    WARP,
    WARPGROUP,
    Arrive,
    Await,
    Barrier,
    Body,
    For,
    If,
    Tile,
    Wait,
    results,
    statements,
    statements_of,
)
from refcomp.spec.node import rewrite
from refcomp.support.errors import TargetError


class Roles:
    """One block's statements, parted. `consumer` lacks the fetch, and reads its tiles from rings in `shared`."""

    def __init__(self, body: Body, grid: Sequence[For], ids: Mapping[str, Var], taken: set[str]) -> None:
        self.pipeline, around = with_producer(next(filter(wants_producer, statements_of(body, For))), body)
        self.grid, self.loops, self.ids = grid, [*around, self.pipeline.loop], ids
        self.lane, self.group = ids["threadIdx.x"], ids["threadIdx.y"]
        self.count: Expr = reduce(lambda high, loop: high * loop.extent + loop.var, self.loops, ZERO)
        stages = (Const(self.pipeline.stages),)
        self.full, self.empty = (Buffer(fresh(name, taken), stages, U64, "shared") for name in ("full", "empty"))
        taken |= {self.full.name, self.empty.name}
        self.rings = {tile: with_copies(tile, stages) for tile in self.pipeline.tiles}
        self.shared = [*self.rings.values(), self.full, self.empty]
        changed = self.pipeline.loop.but(body=self._in_rings(self.pipeline.compute))
        self.consumer = rewrite(body, lambda node: changed if node is self.pipeline.loop else None)
        self.alone = all(
            isinstance(stmt, ir.Call) and stmt.instruction.queue == "mbarrier"
            for stmt in statements(self.pipeline.fetch)
            if not ir.inner(stmt) or (isinstance(stmt, For) and stmt.thread)
        )
        """Whether the copy engine does all the fetching, and one thread asks it to."""

    def _in_rings(self, body: Body) -> Body:
        for tile, ring in self.rings.items():
            body = pick_copy(body, tile, ring, [self.count % self.pipeline.stages])
        return body

    def _at(self, barriers: Buffer, count: Expr) -> Tile:
        return Tile(barriers, (count % self.pipeline.stages,))

    def join(self, code: Body, header: Sequence[For], groups: int) -> Body:
        """The code of every thread, given that of the consumers, which are the first `groups` warpgroups."""
        common = results(code)
        found = [access for access in accesses(code, header) if access.buffer in common]
        apart = not clash([x for x in found if x.writes], found, [loop.var for loop in self.grid], [self.group])
        code = insert_barriers(code, header, [self.lane] if apart else [self.lane, self.group], common)
        code = _among(code, WARPGROUP if apart else WARPGROUP * groups)
        path = ir.path_to(code, wants_producer)
        if not path or any(isinstance(outer, If) for outer in path):
            raise TargetError(
                f"only one thread would use the tiles of {self.loops[-1].var.name}; bind a loop within it"
            )
        code = rewrite(code, lambda node: self._consume(node) if wants_producer(node) else None)
        stage = For(Var(f"{self.full.name}_stage"), self.full.shape[0], ())
        counts = {self.full: 1 if self.alone else WARPGROUP, self.empty: groups * WARPGROUP // WARP}
        arm = ir.nest([stage], tuple(ir.Arm(Tile(each, (stage.var,)), count) for each, count in counts.items()))
        return If(self.lane + self.group < 1, arm), Barrier(), If(self.group < groups, code, self._produce())

    def _consume(self, loop: For) -> Body:
        def release(count: Expr) -> Body:
            return Barrier(WARP), If(op("eq", self.lane % WARP, 0), (Arrive(self._at(self.empty, count)),))

        acquire: Body = (Await(self._at(self.full, self.count), self.count // self.pipeline.stages % 2),)
        if not self.alone and read_by_units(loop.body):
            acquire += (ir.Fence("proxy"),)
        loop = loop.but(annotations=())
        if len(loop.body) != 4 or loop.body[-1] != Wait(0, "wgmma") or self.pipeline.stages < 2:
            return (loop.but(body=acquire + loop.body + release(self.count)),)
        # All it does is one group of wgmma, which is left running while the next is issued.
        body = *acquire, *loop.body[:-1], Wait(1, "wgmma"), If(loop.var > 0, release(self.count - 1))
        last = substitute(self.count, {loop.var: loop.extent - 1})
        return loop.but(body=body), loop.body[-1], If(loop.extent > 0, release(last))

    def _produce(self) -> Body:
        around = (*self.grid, *self.loops)
        spread = Spreader(self.pipeline.fetch, around, self.ids)
        if spread.extents["threadIdx.x"] > WARPGROUP:
            raise TargetError(
                f"a producer has {WARPGROUP} threads, but its fetch asks for {spread.extents['threadIdx.x']}"
            )
        fetch = substitute(spread.code, {var: ZERO for var in self.ids.values() if var != self.lane})
        header = (*around, For(self.lane, Const(WARPGROUP), ()))
        body: Body = (Await(self._at(self.empty, self.count), (self.count // self.pipeline.stages + 1) % 2),)
        if not self.alone:
            fetch = copy_asynchronously(fetch, header, self.pipeline.filled_once)
            fetch = _among(insert_barriers(fetch, header, [self.lane], self.rings), WARPGROUP)
        arrive = Arrive(self._at(self.full, self.count), self._in_rings(fetch))
        body += (Barrier(WARP), If(self.lane < 1, (arrive,))) if self.alone else (arrive,)
        body = ir.nest([loop.but(annotations=()) for loop in self.loops], body)
        return (If(self.lane < WARP, body),) if self.alone else body


def _among(code: Body, threads: int) -> Body:
    return rewrite(code, lambda node: Barrier(threads) if isinstance(node, Barrier) else None)
