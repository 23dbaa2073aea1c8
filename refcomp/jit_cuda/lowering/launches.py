"""Cuts a func into launches, and gives each its grid, its threads and a home for every buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import sub

from refcomp.jit_cuda.codegen.emit import check_limits, shared_footprint
from refcomp.jit_cuda.lowering.barriers import insert_barriers
from refcomp.jit_cuda.lowering.common import carries, clash, pick_copy, with_copies
from refcomp.jit_cuda.lowering.pipeline import copy_asynchronously, expand_pipelines
from refcomp.jit_cuda.lowering.roles import Roles
from refcomp.jit_cuda.lowering.threads import Spreader
from refcomp.jit_cuda.lowering.units import order_units
from refcomp.jit_cuda.target import Gpu
from refcomp.lowering import simplify_func
from refcomp.lowering.edit import redirect, unallocated
from refcomp.schedule.pipelining import wants_producer
from refcomp.spec.access import accesses
from refcomp.spec.addresses import footprint
from refcomp.spec.expr import ONE, SCOPES, ZERO, Buffer, Const, Expr, Var, only_sizes, op, substitute, variables
from refcomp.spec.fragments import HOLDERS
from refcomp.spec.identifiers import fresh
from refcomp.spec.ir import (
    BLOCK_AXES,
    THREAD_AXES,
    WARPGROUP,
    Alloc,
    Body,
    Call,
    For,
    Func,
    If,
    Let,
    LoopKind,
    Loops,
    Stmt,
    allocating,
    inner,
    loaded,
    nest,
    results,
    statements,
    statements_of,
    written,
)
from refcomp.spec.names import names, unique_buffers, unique_names
from refcomp.spec.windows import window
from refcomp.support.errors import TargetError

_LOCAL_BYTES = 1 << 13
"""The largest buffer that a thread keeps. The driver reserves that much for every thread that the card can hold."""
_MAX_REPEATS = 64
"""A serial loop around a grid becomes a launch for each iteration, up to this many. Past it one block runs it all."""


def form_launches(func: Func, target: Gpu) -> Func:
    """The lowered form of a func that has no blocks."""
    scratch = list(func.scratch)
    body = tuple(launch for stmt in func.body for launch in _cut(stmt, scratch))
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
    taken = names(func)
    ids = {axis: Var(fresh(f"t{axis[-1]}", taken)) for axis in THREAD_AXES}
    launches = tuple(_Launch(stmt, ids, target, scratch, taken).build() for stmt in body)
    formed = func.but(body=launches, scratch=tuple(scratch), lowered=True).with_annotations({"arch": f"sm_{target.sm}"})
    formed = simplify_func(unique_names(formed))
    for launch in formed.body:
        check_limits(launch, target)
    return formed


def _grid_axis(stmt: Stmt) -> str | None:
    """The block axis that a loop asks for. A `parallel` loop asks for the first."""
    if isinstance(stmt, For) and (stmt.thread in BLOCK_AXES or stmt.kind is LoopKind.PARALLEL):
        return stmt.thread or BLOCK_AXES[0]
    return None


def _cut(stmt: Stmt, scratch: list[Buffer]) -> Body:
    """A statement as launches. Allocations that span them join `scratch`."""
    if _grid_axis(stmt) or not any(map(_grid_axis, statements(stmt))):
        return (stmt,)
    match stmt:
        case Alloc(buffer, parts):
            if buffer not in scratch:
                scratch.append(buffer)
        case Let(var, value, within) if loaded(value).isdisjoint(written(within)):
            parts = substitute(within, {var: value})
        case If(condition, yes, no) if loaded(condition).isdisjoint(written(stmt)):
            sides = (yes, condition), (no, op("not", condition))
            return tuple(If(test, (cut,)) for side, test in sides for part in side for cut in _cut(part, scratch))
        case For(var, Const(count), repeated) if not stmt.concurrent and count <= _MAX_REPEATS and not _grid(stmt)[0]:
            parts = tuple(part for step in range(count) for part in substitute(repeated, {var: Const(step)}))
        case _:
            return (stmt,)
    return tuple(cut for part in parts for cut in _cut(part, scratch))


def _grid(stmt: Stmt) -> tuple[list[For], Body]:
    """The block loops that are, or provably can be, outermost, and what each block runs."""
    grid: list[For] = []
    around: list[Stmt] = []

    def wrap(body: Body) -> Body:
        for outer in reversed(around):
            body = (outer.but(body=body),)
        return body

    body: Body = (stmt,)
    while len(body) == 1 and isinstance(node := body[0], For | If | Let | Alloc) and inner(node) == node.body:
        body, axis = node.body, _grid_axis(node)
        if axis and isinstance(node, For) and all(axis != loop.thread for loop in grid):
            loop = node.but(body=wrap(body), kind=LoopKind.BOUND, thread=axis)
            fixed = only_sizes(node.extent)
            if fixed and not (around and carries(loop, grid, results(node))):
                grid.append(loop)
                continue
        around.append(node)
    return grid, wrap(body)


class _Launch:
    def __init__(self, stmt: Stmt, ids: dict[str, Var], target: Gpu, scratch: list[Buffer], taken: set[str]) -> None:
        self.ids, self.target, self.scratch = ids, target, scratch
        self.grid, body = _grid(stmt)
        body, self.staged = expand_pipelines(body)
        self.roles = Roles(body, self.grid, ids, taken) if any(map(wants_producer, statements(body))) else None
        self.spread = Spreader(self.roles.consumer if self.roles else body, self.grid, ids)
        self.code = self.spread.code
        if self.roles:
            lanes, groups, others = self.spread.extents.values()
            if lanes > WARPGROUP or groups > 4 or others > 1:
                raise TargetError(
                    f"beside a producer, threadIdx.x runs to {WARPGROUP}, y to 4 warpgroups, and z is unused"
                )
            self.spread.extents["threadIdx.x"] = WARPGROUP
        self.threads = [
            For(ids[axis], Const(count), (), LoopKind.BOUND, axis)
            for axis, count in reversed(self.spread.extents.items())
        ]
        self.header = (*self.grid, *self.threads)
        self.shared = list(self.roles.shared if self.roles else ())

    def build(self) -> Stmt:
        homes = dict(_allocations(self.code, self.header))
        for buffer in sorted(homes, key=lambda buffer: buffer.scope != "shared"):
            self._place(buffer, homes[buffer])
        code = order_units(copy_asynchronously(self.code, self.header, self.staged), self.header)
        threads = [loop.var for loop in self.threads if loop.extent != ONE]
        if self.roles:
            groups = self.spread.extents["threadIdx.y"]
            code = self.roles.join(code, self.header, groups)
            self.threads[1] = self.threads[1].but(extent=Const(groups + 1))
        elif threads:
            code = insert_barriers(code, self.header, threads, results(code))
        unused = {loop.var: Const(0) for loop in self.threads[:-1] if loop.extent == ONE}
        body = nest([loop for loop in self.threads if loop.var not in unused], substitute(code, unused))
        return nest(self.grid, allocating(self.shared, body))[0]

    def _place(self, buffer: Buffer, loops: Sequence[For]) -> None:
        """Keep a buffer in the narrowest memory that all its users reach, that its instructions take, and that fits."""
        owners, scopes = self.spread.owners[buffer], _scopes(buffer, self.code)
        by_threads = buffer.scope in HOLDERS and "threadIdx.x" not in owners and buffer in self.spread.joint
        if by_threads or (buffer.scope not in ("global", "shared", "local") and "local" not in scopes):
            if not self._keep(buffer, buffer.scope, loops):
                raise TargetError(f"{buffer.name} is a {buffer.scope} fragment, but more than one warp uses an element")
            return
        wanted = buffer.scope == "local" or buffer not in self.spread.joint
        if wanted and "local" in scopes and self._keep(buffer, "local", loops):
            return
        copies: list[tuple[Var, Expr]] = [
            (self.ids[axis], Const(count)) for axis, count in reversed(sorted(owners.items()))
        ]
        wide = with_copies(buffer, [count for _, count in copies]).but(scope="shared")
        fits = sum(map(shared_footprint, [*self.shared, wide])) <= self.target.shared_bytes
        if "global" not in scopes or ("shared" in scopes and (fits or buffer.scope == "shared")):
            self.shared.append(wide)
        else:
            copies = [(loop.var, loop.extent) for loop in self.grid] + copies
            wide = with_copies(buffer, [count for _, count in copies]).but(scope="global")
            if wide not in self.scratch:
                self.scratch.append(wide)
        self.code = pick_copy(unallocated(self.code, buffer), buffer, wide, [var for var, _ in copies])

    def _keep(self, buffer: Buffer, scope: str, loops: Sequence[For]) -> bool:
        """Give each thread, or each warp for a fragment, its own part of a buffer, if no other uses that part."""
        own, origins = buffer.but(scope=scope), list[Expr]([ZERO] * len(buffer.shape))
        axes = [axis for axis in THREAD_AXES[0 if scope == "local" else 1 :] if axis not in self.spread.owners[buffer]]
        others = [self.ids[axis] for axis in axes if self.spread.extents[axis] > 1]
        found = [access for access in accesses(self.code, self.header) if access.buffer == buffer]
        if found and others and buffer in self.spread.joint:
            fixed = {loop.var for loop in loops} - ({self.ids[THREAD_AXES[0]]} if scope in HOLDERS else set())
            if clash([access for access in found if access.writes], found, fixed - set(others), others):
                return False
            box = window(found, variables(index for access in found for index in access.indices) - fixed)
            own, origins = own.but(shape=tuple(extent for _, extent in box)), [origin for origin, _ in box]
        if scope == "local" and footprint(own) > _LOCAL_BYTES:
            return False
        self.code = redirect(self.code, buffer, own, lambda at: tuple(map(sub, at, origins)))
        return True


def _scopes(buffer: Buffer, body: Body) -> set[str]:
    """The scopes that all instructions which use `buffer` take."""
    operands = (operand for call in statements_of(body, Call) for operand in call.operands)
    return set(SCOPES).intersection(*(needs.scopes for tile, _, needs in operands if tile.buffer == buffer))


def _allocations(body: Body, loops: Loops) -> Iterator[tuple[Buffer, Loops]]:
    for stmt in body:
        if isinstance(stmt, Alloc):
            yield stmt.buffer, loops
        yield from _allocations(inner(stmt), (*loops, stmt) if isinstance(stmt, For) else loops)
