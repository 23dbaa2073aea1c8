"""Cuts a func into launches, and gives each its grid, its threads and a home for every buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import mul, sub

from refcomp.jit_cuda.launch import MAX_REPEATS, Launch, launches_of, shared_footprint
from refcomp.jit_cuda.lowering.async_proxy import order_async_proxy
from refcomp.jit_cuda.lowering.barriers import insert_barriers
from refcomp.jit_cuda.lowering.branches import as_branches, as_loops
from refcomp.jit_cuda.lowering.common import carries, may_conflict, replicated, serial, to_replica
from refcomp.jit_cuda.lowering.pipeline import copy_asynchronously, expand_pipelines
from refcomp.jit_cuda.lowering.specialization import WarpSpecialization
from refcomp.jit_cuda.lowering.threads import ThreadMapping
from refcomp.jit_cuda.target import Gpu
from refcomp.lowering import simplify_func
from refcomp.lowering.edit import redirect, unallocated
from refcomp.schedule.pipelining import wants_producer
from refcomp.spec import ir
from refcomp.spec.access import accesses, window
from refcomp.spec.addresses import footprint
from refcomp.spec.expr import ONE, SCOPES, ZERO, Buffer, Const, Expr, Var, only_sizes, op, substitute, variables
from refcomp.spec.fragments import HOLDERS
from refcomp.spec.ir import BLOCK_AXES, THREAD_AXES, Alloc, Body, Call, For, Func, If, Let, LoopKind, Loops, Stmt
from refcomp.spec.names import Namer, unique_buffers, unique_names
from refcomp.spec.nests import counter_as_size, most
from refcomp.support.errors import TargetError

_LOCAL_BYTES = 1 << 13
"""The largest buffer that a thread keeps. The driver reserves that much for every thread that the card can hold."""
_ZEROING_THREADS = 256
_ON_HOST = "on_host"


def form_launches(func: Func, target: Gpu) -> Func:
    """The lowered form of a func that has no blocks."""
    scratch = list(func.scratch)
    body = tuple(launch for stmt in func.body for launch in _cut(_spread_zeroing(stmt, scratch), scratch))
    func = unique_buffers(func.but(body=body, scratch=tuple(scratch)))
    body = func.body
    for place, buffer in enumerate(scratch):  # what outlives a launch can only be in global memory
        if "global" not in _scopes(buffer, body):
            raise TargetError(
                f"an instruction needs {buffer.name} in {buffer.scope}, but more than one block or launch uses it; "
                "compute_at its producer under the blockIdx loops of its reader"
            )
        scratch[place] = buffer.but(scope="global")
        body = redirect(body, buffer, scratch[place]) if buffer.scope != "global" else body
    namer = Namer(func)
    ids = {axis: namer.var(f"t{axis[-1]}") for axis in THREAD_AXES}

    def built(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.annotation(_ON_HOST):  # within a launch, the counter is as a size is
            size = counter_as_size(stmt)
            within = tuple(map(built, substitute(stmt.body, {stmt.var: size})))
            return stmt.but(body=substitute(within, {size: stmt.var}), annotations=())
        return _LaunchBuilder(stmt, ids, target, scratch, namer).build()

    launches = tuple(map(built, body))
    formed = func.but(body=launches, scratch=tuple(scratch), lowered=True).with_annotations({"arch": f"sm_{target.sm}"})
    formed = simplify_func(unique_names(formed))
    for launch, _ in launches_of(formed.body):
        Launch.of(launch).check_limits(target)
    return formed


def _spread_zeroing(stmt: Stmt, scratch: Sequence[Buffer]) -> Stmt:
    """Give threads to the nest that zeroes scratch. It is made after the rules, where a proof of coverage runs out."""
    *loops, last = ir.statements(stmt)
    nested = all(isinstance(loop, For) and not loop.concurrent and len(loop.body) == 1 for loop in loops)
    if not (
        loops and nested and isinstance(last, ir.Store) and last.buffer in scratch and isinstance(last.value, Const)
    ):
        return stmt
    axes = ir.statements_of(stmt, For)
    plain = {loop.var for loop in axes} <= set(last.indices) and not ir.loaded(stmt)
    if not (plain and all(only_sizes(loop.extent) for loop in axes)):
        return stmt
    sizes, block, thread = [op("max", x.extent, 0) for x in axes], axes[0].var, Var(f"{axes[0].var.name}_thread")
    count, position = reduce(mul, sizes), block * _ZEROING_THREADS + thread
    place = {x.var: position // reduce(mul, sizes[n + 1 :], ONE) % sizes[n] for n, x in enumerate(axes)}
    body = (If(position < count, (substitute(last, place),)),)
    threads = For(thread, Const(_ZEROING_THREADS), body, LoopKind.BOUND, "threadIdx.x")
    return For(block, (count + _ZEROING_THREADS - 1) // _ZEROING_THREADS, (threads,), LoopKind.BOUND, "blockIdx.x")


def _grid_axis(stmt: Stmt) -> str | None:
    """The block axis that a loop asks for. A `parallel` loop asks for the first."""
    if isinstance(stmt, For) and (stmt.thread in BLOCK_AXES or stmt.kind is LoopKind.PARALLEL):
        return stmt.thread or BLOCK_AXES[0]
    return None


def _cut(stmt: Stmt, scratch: list[Buffer], repeats: int = 1) -> Body:
    """A statement as launches, since only a launch's end orders blocks. Allocations that span them join `scratch`.

    The host already `repeats` the statement so many times.
    """
    if _grid_axis(stmt) or not any(map(_grid_axis, ir.statements(stmt))):
        return (stmt,)
    match stmt:
        case Alloc(buffer, parts):
            if buffer not in scratch:
                scratch.append(buffer)
        case Let(var, value, within) if ir.loaded(value).isdisjoint(ir.written(within)):
            parts = substitute(within, {var: value})
        case If(condition, yes, no) if ir.loaded(condition).isdisjoint(ir.written(stmt)):
            sides = (yes, condition), (no, op("not", condition))
            return tuple(
                _only_if(test, cut) for side, test in sides for part in side for cut in _cut(part, scratch, repeats)
            )
        case For(_, extent, repeated) if not stmt.concurrent and only_sizes(extent) and _orders_blocks(stmt):
            if (repeats := repeats * most(stmt)) > MAX_REPEATS:
                return (stmt,)
            launches = tuple(cut for part in repeated for cut in _cut(part, scratch, repeats))
            return (serial(stmt).but(body=launches, annotations=((_ON_HOST, True),)),)
        case _:
            return (stmt,)
    return tuple(cut for part in parts for cut in _cut(part, scratch, repeats))


def _orders_blocks(loop: For) -> bool:
    """Whether some of the block loops within a serial loop cannot move out of it."""
    return any(map(_grid_axis, ir.statements(_grid(loop)[1])))


def _only_if(test: Expr, cut: Stmt) -> Stmt:
    """A launch, or each of those in a loop of the host's, under a condition."""
    if isinstance(cut, For) and cut.annotation(_ON_HOST):
        return cut.but(body=tuple(_only_if(test, launch) for launch in cut.body))
    return If(test, (cut,))


def _grid(stmt: Stmt) -> tuple[list[For], Body]:
    """The block loops that are, or provably can be, outermost, and what each block runs."""
    grid: list[For] = []
    around: list[Stmt] = []

    def wrap(body: Body) -> Body:
        for outer in reversed(around):
            body = (outer.but(body=body),)
        return body

    body: Body = (stmt,)
    while len(body) == 1 and isinstance(node := body[0], For | If | Let | Alloc) and ir.inner(node) == node.body:
        body, axis = node.body, _grid_axis(node)
        if axis and isinstance(node, For) and all(axis != loop.thread for loop in grid):
            loop = node.but(body=wrap(body), kind=LoopKind.BOUND, thread=axis)
            fixed = only_sizes(node.extent)
            if fixed and not (around and carries(loop, grid, ir.results(node))):  # interchange with what is around it
                grid.append(loop)
                continue
        around.append(node)
    return grid, wrap(body)


class _LaunchBuilder:
    """Takes one top-level statement through pipelining, thread mapping, memory placement and synchronisation."""

    def __init__(self, stmt: Stmt, ids: dict[str, Var], target: Gpu, scratch: list[Buffer], namer: Namer) -> None:
        self.ids, self.target, self.scratch = ids, target, scratch
        self.grid, body = _grid(stmt)
        body, self.staged = expand_pipelines(body, "sm_80" in target.features, namer)
        specialized = any(map(wants_producer, ir.statements(body)))
        self.producer = WarpSpecialization(body, self.grid, ids, namer) if specialized else None
        body, self.tests = as_loops(self.producer.consumer if self.producer else body, namer)
        self.mapping = ThreadMapping(body, self.grid, ids)
        self.code = self.mapping.code
        if self.producer:
            lanes, groups, others = self.mapping.extents.values()
            if lanes > ir.WARPGROUP or groups > 4 or others > 1:
                raise TargetError("beside a producer, threadIdx.x runs to 128, y to 4 warpgroups, and z is unused")
            self.mapping.extents["threadIdx.x"] = ir.WARPGROUP
        extents = reversed(self.mapping.extents.items())
        self.threads = [For(ids[axis], Const(count), (), LoopKind.BOUND, axis) for axis, count in extents]
        self.header = (*self.grid, *self.threads)
        self.shared = list(self.producer.shared if self.producer else ())

    def build(self) -> Stmt:
        homes = dict(_allocations(self.code, self.header))
        for buffer in sorted(homes, key=lambda buffer: buffer.scope != "shared"):  # what asks for shared memory gets it
            self._place(buffer, homes[buffer])
        code = order_async_proxy(copy_asynchronously(self.code, self.header, self.staged), self.header, self.staged)
        threads = [loop.var for loop in self.threads if loop.extent != ONE]
        if self.producer:
            groups = self.mapping.extents["threadIdx.y"]
            code = self.producer.join(code, self.header, groups)
            self.threads[1] = self.threads[1].but(extent=Const(groups + 1))
        elif threads:
            code = insert_barriers(code, self.header, threads, ir.results(code))
        code = as_branches(code, self.tests)
        # An axis of one thread needs no loop, but threadIdx.x stays: it marks the code as a thread's.
        unused = {loop.var: Const(0) for loop in self.threads[:-1] if loop.extent == ONE}
        body = ir.nest([loop for loop in self.threads if loop.var not in unused], substitute(code, unused))
        return ir.nest(self.grid, ir.allocating(self.shared, body))[0]

    def _place(self, buffer: Buffer, loops: Sequence[For]) -> None:
        """Keep a buffer in the narrowest memory that all its users reach, that its instructions take, and that fits."""
        owners, scopes = self.mapping.owners[buffer], _scopes(buffer, self.code)
        # A fragment has nowhere else to go: it stays in the registers of its warp, or the launch is refused.
        by_threads = buffer.scope in HOLDERS and "threadIdx.x" not in owners and buffer in self.mapping.cross_thread
        if by_threads or (buffer.scope not in ("global", "shared", "local") and "local" not in scopes):
            if not self._keep(buffer, buffer.scope, loops):
                raise TargetError(f"{buffer.name} is a {buffer.scope} fragment, but more than one warp uses an element")
            return
        wanted = buffer.scope == "local" or buffer not in self.mapping.cross_thread
        if wanted and "local" in scopes and self._keep(buffer, "local", loops):
            return
        # Registers will not do. Shared memory needs a replica for each owning thread; global, for each block too.
        copies: dict[Var, Expr] = {self.ids[axis]: Const(owners[axis]) for axis in sorted(owners, reverse=True)}
        wide = replicated(buffer, [*copies.values()]).but(scope="shared")
        fits = sum(map(shared_footprint, [*self.shared, wide])) <= self.target.shared_bytes
        if "global" not in scopes or ("shared" in scopes and (fits or buffer.scope == "shared")):
            self.shared.append(wide)
        else:
            copies = {loop.var: loop.extent for loop in self.grid} | copies
            wide = replicated(buffer, [*copies.values()]).but(scope="global")
            if wide not in self.scratch:
                self.scratch.append(wide)
        self.code = to_replica(unallocated(self.code, buffer), {buffer: wide}, *copies)

    def _keep(self, buffer: Buffer, scope: str, loops: Sequence[For]) -> bool:
        """Give each thread, or each warp for a fragment, its own part of a buffer, if no other uses that part."""
        own, origins = buffer.but(scope=scope), list[Expr]([ZERO] * len(buffer.shape))
        axes = [axis for axis in THREAD_AXES[0 if scope == "local" else 1 :] if axis not in self.mapping.owners[buffer]]
        others = [self.ids[axis] for axis in axes if self.mapping.extents[axis] > 1]
        found = [access for access in accesses(self.code, self.header) if access.buffer == buffer]
        # Threads that use disjoint parts of one buffer each get an array of just their own part.
        if found and others and buffer in self.mapping.cross_thread:
            fixed = {loop.var for loop in loops} - ({self.ids[THREAD_AXES[0]]} if scope in HOLDERS else set())
            if may_conflict([access for access in found if access.writes], found, fixed - set(others), others):
                return False
            box = window(found, variables(index for access in found for index in access.indices) - fixed)
            own, origins = own.but(shape=tuple(extent for _, extent in box)), [origin for origin, _ in box]
        if scope == "local" and footprint(own) > _LOCAL_BYTES:
            return False
        self.code = redirect(self.code, buffer, own, lambda at: tuple(map(sub, at, origins)))
        return True


def _scopes(buffer: Buffer, body: Body) -> set[str]:
    """The scopes that all instructions which use `buffer` take."""
    operands = (operand for call in ir.statements_of(body, Call) for operand in call.operands)
    return set(SCOPES).intersection(*(needs.scopes for tile, _, needs in operands if tile.buffer == buffer))


def _allocations(body: Body, loops: Loops) -> Iterator[tuple[Buffer, Loops]]:
    for stmt in body:
        if isinstance(stmt, Alloc):
            yield stmt.buffer, loops
        yield from _allocations(ir.inner(stmt), (*loops, stmt) if isinstance(stmt, For) else loops)
