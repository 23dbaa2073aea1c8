"""Warp specialisation: a producer warpgroup runs a pipeline's fetch, and the consumers its computation.

Each stage of the ring has two mbarriers. For iteration n, with s = n % stages and a lap of n // stages:
    producer: wait(empty[s], previous lap); fetch into stage s; arrive(full[s])
    consumer: wait(full[s], this lap); compute from stage s; arrive(empty[s])
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from refcomp.jit_cuda.lowering.async_proxy import read_asynchronously
from refcomp.jit_cuda.lowering.barriers import insert_barriers
from refcomp.jit_cuda.lowering.common import may_conflict, replicated, to_replica
from refcomp.jit_cuda.lowering.pipeline import copy_asynchronously
from refcomp.jit_cuda.lowering.threads import ThreadMapping
from refcomp.schedule.pipelining import wants_producer, with_producer
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.dtypes import U64
from refcomp.spec.expr import TRUE, ZERO, Buffer, Const, Expr, Var, op, substitute
from refcomp.spec.ir import WARP, WARPGROUP, Arrive, Await, Barrier, Body, For, If, Tile, Wait
from refcomp.spec.names import Namer
from refcomp.spec.node import rewrite
from refcomp.support.errors import TargetError


class WarpSpecialization:
    """One block's statements, parted. `consumer` lacks the fetch, and reads its tiles from rings in `shared`."""

    def __init__(self, body: Body, grid: Sequence[For], ids: Mapping[str, Var], namer: Namer) -> None:
        self.pipeline, around = with_producer(next(filter(wants_producer, ir.statements_of(body, For))), body)
        self.grid, self.loops, self.ids = grid, [*around, self.pipeline.loop], ids
        self.lane, self.group = ids["threadIdx.x"], ids["threadIdx.y"]
        self.count: Expr = reduce(lambda high, loop: high * loop.extent + loop.var, self.loops, ZERO)
        """The iteration's number. It runs on through the loops around the pipeline, so the ring never drains."""
        stages = (Const(self.pipeline.stages),)
        self.full, self.empty = (Buffer(namer.name(name), stages, U64, "shared") for name in ("full", "empty"))
        self.rings = {tile: replicated(tile, stages) for tile in self.pipeline.tiles}
        self.shared = [*self.rings.values(), self.full, self.empty]
        changed = self.pipeline.loop.but(body=self._in_rings(self.pipeline.compute))
        self.consumer = rewrite(body, lambda node: changed if node is self.pipeline.loop else None)
        self.wanted: Expr = TRUE
        """Whether an iteration uses its tiles. If not, they are not fetched, and it only passes the barriers."""
        match self.pipeline.compute:
            case (If(test, _, ()),) if ir.loaded(test).isdisjoint(ir.written(body)):
                self.wanted = test
        self.only_tma = all(
            isinstance(stmt, ir.Call) and stmt.instruction.queue == "mbarrier"
            for stmt in ir.statements(self.pipeline.fetch)
            if not ir.inner(stmt) or (isinstance(stmt, For) and stmt.thread)
        )
        """Whether TMA does all the fetching, and one thread asks it to."""

    def _in_rings(self, body: Body) -> Body:
        return to_replica(body, self.rings, self.count % self.pipeline.stages)

    def _at(self, barriers: Buffer, count: Expr) -> Tile:
        return Tile(barriers, (count % self.pipeline.stages,))

    def join(self, code: Body, header: Sequence[For], groups: int) -> Body:
        """The code of every thread, given that of the consumers, which are the first `groups` warpgroups."""
        common = ir.results(code)
        found = [access for access in accesses(code, header) if access.buffer in common]
        # Consumers that share nothing need barriers only within each warpgroup. The producer never joins one.
        apart = not may_conflict([x for x in found if x.writes], found, [loop.var for loop in self.grid], [self.group])
        code = insert_barriers(code, header, [self.lane] if apart else [self.lane, self.group], common)
        code = _among(code, WARPGROUP if apart else WARPGROUP * groups)
        path = ir.path_to(code, wants_producer)
        if not path or any(isinstance(outer, If) for outer in path):
            name = self.pipeline.loop.var.name
            raise TargetError(f"only one thread would use the tiles of {name}; bind a loop within it")
        code = rewrite(code, lambda node: self._consume(node) if wants_producer(node) else None)
        stage = For(Var(f"{self.full.name}_stage"), self.full.shape[0], ())
        counts = {self.full: 1 if self.only_tma else WARPGROUP, self.empty: groups * WARPGROUP // WARP}
        arm = ir.nest([stage], tuple(ir.InitBarrier(Tile(each, (stage.var,)), count) for each, count in counts.items()))
        return If(self.lane + self.group < 1, arm), Barrier(), If(self.group < groups, code, self._produce())

    def _consume(self, loop: For) -> Body:
        def release(count: Expr) -> Body:  # one arrival for each warp
            return Barrier(WARP), If(op("eq", self.lane % WARP, 0), (Arrive(self._at(self.empty, count)),))

        acquire: Body = (Await(self._at(self.full, self.count), self.count // self.pipeline.stages % 2),)
        if not self.only_tma and read_asynchronously(loop.body):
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
        mapping = ThreadMapping(self.pipeline.fetch, around, self.ids)
        if (asked := mapping.extents["threadIdx.x"]) > WARPGROUP:
            raise TargetError(f"a producer has {WARPGROUP} threads, but its fetch asks for {asked}")
        fetch = substitute(mapping.code, {var: ZERO for var in self.ids.values() if var != self.lane})
        header = (*around, For(self.lane, Const(WARPGROUP), ()))
        body: Body = (Await(self._at(self.empty, self.count), (self.count // self.pipeline.stages + 1) % 2),)
        if not self.only_tma:
            fetch = copy_asynchronously(fetch, header, self.pipeline.filled_once)
            fetch = _among(insert_barriers(fetch, header, [self.lane], self.rings), WARPGROUP)
        arrive = Arrive(self._at(self.full, self.count), ir.guarded(self.wanted, self._in_rings(fetch)))
        body += (Barrier(WARP), If(self.lane < 1, (arrive,))) if self.only_tma else (arrive,)
        body = ir.nest([loop.but(annotations=()) for loop in self.loops], body)
        return (If(self.lane < WARP, body),) if self.only_tma else body


def _among(code: Body, threads: int) -> Body:
    """`code`, with each barrier for a run of so many threads rather than the whole block."""
    return rewrite(code, lambda node: Barrier(threads) if isinstance(node, Barrier) else None)
