"""Turns the `threadIdx` loops of one block, wherever they stand, into the code that every thread runs.

Each statement ends up under guards that name the threads which run it. The loops around such statements are the same
for all threads, so a barrier may go between any two. A thread loop for which that cannot be arranged runs serially.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from refcomp.jit_cuda.lowering.common import carries, serial
from refcomp.spec import ir
from refcomp.spec.access import Access, accesses, reads_memory, update_of
from refcomp.spec.affine import greatest, interval, ranges_of
from refcomp.spec.expr import Buffer, Const, Expr, Var, all_of, op, substitute, variables
from refcomp.spec.ir import THREAD_AXES, Alloc, Barrier, Body, Commit, For, If, Let, LoopKind, Loops, Stmt, Store, Wait
from refcomp.spec.node import Node, rewrite
from refcomp.support.errors import InvalidProgram, TargetError


@dataclass(frozen=True)
class _ThreadLoop:
    """A thread loop that the walk is inside, and the buffers that all its iterations fill with the same values."""

    extent: Expr
    uniform: frozenset[Buffer]


@dataclass(frozen=True)
class _Place:
    """Where the walk is: its loops, the thread loops among them by axis, and the conditions pushed down so far."""

    loops: Loops
    bound: Mapping[str, _ThreadLoop] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()


def _thread_loops(tree: Stmt | Body) -> list[For]:
    return [loop for loop in ir.statements_of(tree, For) if loop.thread in THREAD_AXES]


def _unbind(node: Node) -> For | None:
    """A loop as one thread runs it. A vector loop stays one unless it allocates: its lanes may end up sharing that."""
    if not isinstance(node, For) or not node.concurrent or (node.kind is LoopKind.VECTOR and not ir.allocated(node)):
        return None
    return node.but(kind=LoopKind.UNROLLED, thread="") if node.thread.startswith("vthread") else serial(node)


class ThreadMapping:
    """Maps one block's statements to threads.

    Afterwards `extents` is the block's shape, and `owners` gives the axes along which each allocation needs a copy
    per thread. Allocations in `cross_thread` are reached from more than one thread's statements.
    """

    def __init__(self, body: Body, grid: Sequence[For], ids: Mapping[str, Var]) -> None:
        self.ids = ids
        self.extents = dict.fromkeys(THREAD_AXES, 1)
        self.owners: dict[Buffer, dict[str, int]] = {}
        self.cross_thread: set[Buffer] = set()
        self._stored = ir.written(body)
        self.code = self._body(body, _Place(tuple(grid)))
        if calls := ir.group_calls(body):  # they need whole warps, or warpgroups
            group = max(ir.GROUP_THREADS[call.instruction.issuer] for call in calls)
            self.extents["threadIdx.x"] += -self.extents["threadIdx.x"] % group

    def _body(self, body: Body, at: _Place) -> Body:
        return tuple(new for stmt in body for new in self._statement(stmt, at))

    def _statement(self, stmt: Stmt, at: _Place) -> Body:
        if isinstance(stmt, Commit | Wait):
            return (stmt, Barrier()) if isinstance(stmt, Wait) else (stmt,)
        stored = ir.written(stmt)
        # What is the same in every iteration of a loop is done once, which frees its axis for a cooperative fetch.
        bound = {
            axis: loop
            for axis, loop in at.bound.items()
            if not (stored and stored <= loop.uniform and self.ids[axis] not in variables(stmt))
        }
        at = replace(at, bound=bound)
        if not (_thread_loops(stmt) or ir.group_calls(stmt) or any(stored & loop.uniform for loop in bound.values())):
            return self._leaf(stmt, at)
        match stmt:
            case For() if stmt.thread in THREAD_AXES and stmt.thread not in bound and self._independent(stmt, at):
                return self._enter(stmt, at)
            case For() if variables(stmt.extent).isdisjoint(self.ids.values()):
                loop = stmt if stmt.kind is LoopKind.UNROLLED else _unbind(stmt) or serial(stmt)
                return (loop.but(body=self._body(stmt.body, replace(at, loops=(*at.loops, stmt)))),)
            case If(condition, yes, no) if self._invariant(condition):
                # The test sinks to the leaves, so that a barrier between them is outside it.
                sides = (yes, condition), (no, op("not", condition))
                return sum((self._body(side, replace(at, guards=(*at.guards, test))) for side, test in sides), ())
            case Let(var, value, within) if self._invariant(value):
                return self._body(substitute(within, {var: value}), at)
            case Alloc(buffer, within):
                self._own(buffer, at)
                self.cross_thread.add(buffer)
                return (stmt.but(body=self._body(within, at)),)
        return self._leaf(stmt, at)

    def _invariant(self, expr: Expr) -> bool:
        """Whether `expr` has the same value whenever in the launch it is evaluated."""
        return ir.loaded(expr).isdisjoint(self._stored)

    def _independent(self, loop: For, at: _Place) -> bool:
        """Whether `loop` can go to threads: it carries no reduction, and no instruction needs their lanes."""
        if loop.thread == "threadIdx.x" and (calls := ir.group_calls(loop)):
            for record in (call.instruction for call in calls if loop.var in variables(call)):
                raise InvalidProgram(
                    f"a whole {record.issuer} issues {record.name} together, but its operands vary along "
                    f"{loop.var.name}, which is bound to threadIdx.x; bind that loop to threadIdx.y"
                )
            return False
        summed = {store.buffer for store in ir.statements_of(loop, Store) if update_of(store)} - ir.allocated(loop)
        return not carries(loop, at.loops, summed)

    def _enter(self, loop: For, at: _Place) -> Body:
        least, most = interval(loop.extent, ranges_of(at.loops))
        self.extents[loop.thread] = max(self.extents[loop.thread], most)
        thread = self.ids[loop.thread]
        loop = loop.but(var=thread, body=substitute(loop.body, {loop.var: thread}))
        steady = least > 0 and variables(loop.extent).isdisjoint(self.ids.values())
        bound = _ThreadLoop(loop.extent, self._uniform_buffers(loop) if steady else frozenset())
        # An axis that was freed for a cooperative fetch is bound anew.
        loops = (*(outer for outer in at.loops if outer.var != thread), loop)
        return self._body(loop.body, _Place(loops, {**at.bound, loop.thread: bound}, at.guards))

    def _uniform_buffers(self, loop: For) -> frozenset[Buffer]:
        """The shared buffers, and the fetches' own temporaries, that hold the same values in every iteration."""
        fetches = tuple(inner for inner in _thread_loops(loop.body) if inner.thread == loop.thread)
        uniform = {buffer for buffer in ir.allocated(loop) if buffer.scope == "shared"} | ir.allocated(fetches)
        threads = {*self.ids.values(), *(inner.var for inner in _thread_loops(loop))}
        varying = {loop.var, *(stmt.var for stmt in ir.statements_of(loop, Let))}
        writes = [access for access in accesses(loop.body) if access.writes] if uniform else []

        def is_uniform(write: Access) -> bool:
            extents = [inner.extent for inner in write.loops]
            return (
                not (write.in_while or write.data or ir.group_calls(write.stmt))
                and variables((write.stmt, *write.conditions, *extents)).isdisjoint(varying)
                and variables(extents).isdisjoint(threads)
                and all(map(self._invariant, write.conditions))
                and all(read.buffer in uniform or read.buffer not in stored for read in accesses(write.stmt))
            )

        stored = ir.written(loop)
        # A fixed point: what is computed from a buffer that is not uniform is not uniform either.
        while varied := {write.buffer for write in writes if write.buffer in uniform and not is_uniform(write)}:
            uniform -= varied
        return frozenset(uniform)

    def _own(self, buffer: Buffer, at: _Place) -> None:
        ranges = ranges_of(at.loops)
        apart = {axis: loop.extent for axis, loop in at.bound.items() if buffer not in loop.uniform}
        self.owners[buffer] = {axis: max(greatest(extent, ranges), 1) for axis, extent in apart.items()}

    def _leaf(self, stmt: Stmt, at: _Place) -> Body:
        """A statement that each of some threads, or warps, runs whole."""
        lanes = 1
        if calls := ir.group_calls(stmt):
            lanes = ir.GROUP_THREADS[calls[0].instruction.issuer]
            if stmt is not calls[0]:
                raise TargetError(f"{calls[0].instruction.name} stands in control flow that differs between threads")
        for buffer in ir.allocated(stmt):
            self._own(buffer, at)
        limits: dict[str, Expr] = {axis: Const(lanes if axis == "threadIdx.x" else 1) for axis in THREAD_AXES}
        limits |= {axis: loop.extent for axis, loop in at.bound.items()}
        body: Body = (rewrite(stmt, _unbind),)
        # A test that reads memory goes innermost, since an idle thread's address may be out of bounds.
        for guard in reversed([guard for guard in at.guards if reads_memory(guard)]):
            body = (If(guard, body),)
        plain = [self.ids[axis] < limit for axis, limit in limits.items()]
        plain += [guard for guard in at.guards if not reads_memory(guard)]
        return (If(all_of(plain), body),)
