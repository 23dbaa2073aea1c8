"""Recognises the shapes of computation that default rules are written for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from refcomp.spec.access import ranges_of, update_of
from refcomp.spec.addresses import address
from refcomp.spec.affine import Linear, Simplifier, greatest, simplify
from refcomp.spec.expr import ONE, TRUE, ZERO, Buffer, Const, Expr, Load, Op, Var, substitute, variables
from refcomp.spec.ir import Block, For, Func, LoopKind, Stmt, Store, loaded, written
from refcomp.spec.node import find, rewrite


def most(loop: For) -> int:
    """The most iterations that a loop has."""
    return greatest(loop.extent, {})


def volume(loops: Iterable[For]) -> int:
    """The most iterations that some loops have together."""
    return math.prod(map(most, loops))


@dataclass(frozen=True)
class Stage:
    """A top-level nest that no step has touched: serial loops, one for each axis of a block that is one store.

    `loops` are in the order of `Schedule.get_loops`. `store` is written in their variables. An index of a loop that
    runs once may be that loop's variable or 0.
    """

    block: Block
    loops: tuple[For, ...]
    store: Store

    @property
    def name(self) -> str:
        return self.block.name

    @cached_property
    def reduce(self) -> tuple[For, ...]:
        summed = variables([axis.value for axis in self.block.reduce_axes])
        return tuple(loop for loop in self.loops if loop.var in summed)

    @cached_property
    def spatial(self) -> tuple[For, ...]:
        return tuple(loop for loop in self.loops if loop not in self.reduce)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """What the store reads from other buffers."""
        return tuple(dict.fromkeys(load for load in find(self.store, Load) if load.buffer != self.store.buffer))

    @cached_property
    def computes_with(self) -> frozenset[Var]:
        """The variables that the stored value uses other than in an index, as a pad's condition does."""
        return variables(rewrite(self.store.value, lambda node: TRUE if isinstance(node, Load) else None))

    @property
    def rounds(self) -> bool:
        """Whether the order of a reduction's terms may change its bits."""
        update = update_of(self.store)
        return update is None or (self.store.buffer.dtype.is_float and update.op not in ("min", "max"))

    @property
    def accesses(self) -> tuple[Load | Store, ...]:
        return self.store, *self.loads

    @cached_property
    def _addresses(self) -> dict[Load | Store, Linear]:
        rules = Simplifier(ranges_of(self.loops))
        return {access: rules.linear(address(access.buffer, access.indices)) for access in self.accesses}

    def stride(self, access: Load | Store, loop: For) -> int | None:
        """How many elements one of its accesses moves in one iteration of `loop`, or None if that is not a constant."""
        form = self._addresses[access]
        tangled = any(loop.var in variables(term) and term != loop.var for term in form.terms)
        return None if tangled else form.terms.get(loop.var, 0)

    def movers(self, access: Load | Store) -> frozenset[Var]:
        """The variables that move one of its accesses. In `A[j // 8]`, a `j` that stays below 8 does not."""
        return variables(self._addresses[access].terms)

    def indexing(self, access: Load | Store) -> tuple[For | None, ...] | None:
        """The loop that is each index of an access, with None for an axis of size 1; or None if it is not so plain."""
        by_var: dict[Expr, For] = {loop.var: loop for loop in self.loops}
        found: list[For | None] = []
        units = {loop.var: (0, 0) for loop in self.loops if loop.extent == ONE}
        for index, size in zip(access.indices, access.buffer.shape, strict=True):
            loop = by_var.get(simplify(index, units))
            if size != ONE and (loop is None or loop in found or simplify(loop.extent - size, {}) != ZERO):
                return None
            found.append(None if size == ONE else loop)
        return tuple(found)


def as_stage(nest: Stmt) -> Stage | None:
    """`nest` as a stage, if it is one."""
    loops = []
    while isinstance(nest, For) and nest.kind is LoopKind.SERIAL and len(nest.body) == 1:
        loops.append(nest)
        nest = nest.body[0]
    if not isinstance(nest, Block) or nest.guard != TRUE or len(nest.body) != 1 or not isinstance(nest.body[0], Store):
        return None
    bound = [axis.value for axis in nest.axes if not isinstance(axis.value, Const)]
    own = {loop.var for loop in loops}
    if len(set(bound)) < len(bound) or set(bound) != own or own & variables([loop.extent for loop in loops]):
        return None
    return Stage(nest, tuple(loops), substitute(nest.body[0], nest.bindings))


def stages(func: Func) -> list[Stage]:
    """The stages of a func, in order."""
    return [stage for stage in map(as_stage, func.body) if stage]


def stage_named(func: Func, name: str) -> Stage | None:
    """The stage whose block is called `name`, if that block is still one."""
    return next((stage for stage in stages(func) if stage.name == name), None)


def readers(func: Func, buffer: Buffer) -> list[Stmt]:
    """The top-level nests that read a buffer and do not write it."""
    return [nest for nest in func.body if buffer in loaded(nest) and buffer not in written(nest)]


def producer(func: Func, buffer: Buffer) -> Stage | None:
    """The stage that writes a scratch buffer, if nothing else does."""
    writers = [nest for nest in func.body if buffer in written(nest)]
    return as_stage(writers[0]) if len(writers) == 1 and buffer in func.scratch else None


def epilogue(func: Func, stage: Stage) -> Stage | None:
    """The elementwise stage that alone reads a stage's scratch result: each element once, axes in any order."""
    buffer = stage.store.buffer
    nests = readers(func, buffer)
    after = as_stage(nests[0]) if len(nests) == 1 and buffer in func.scratch else None
    if after is None or after.reduce:
        return None
    loads = [load for load in after.loads if load.buffer == buffer]
    loops = after.indexing(loads[0]) if len(loads) == 1 else None
    return after if loops is not None and all(loop in loops or most(loop) == 1 for loop in after.loops) else None


@dataclass(frozen=True)
class Contraction:
    """A sum of `left * right`, where each factor is one load, perhaps cast: a matmul, a batched one or a convolution.

    `rows` move only `left`, `columns` only `right`, and `batch` both or neither. Loops that run once are left out.
    The factor that the output's last axis moves is `right`.
    """

    stage: Stage
    left: Load
    right: Load
    batch: tuple[For, ...]
    rows: tuple[For, ...]
    columns: tuple[For, ...]

    def swapped(self) -> Contraction:
        """The same contraction, with the roles of its factors exchanged."""
        return Contraction(self.stage, self.right, self.left, self.batch, self.columns, self.rows)


def contraction(stage: Stage) -> Contraction | None:
    """`stage` as a contraction, if it is one."""
    update = update_of(stage.store)
    term = _uncast(update.term) if update and update.op == "add" and stage.reduce else None
    if not isinstance(term, Op) or term.name != "mul":
        return None
    left, right = map(_uncast, term.args)
    if not isinstance(left, Load) or not isinstance(right, Load) or not {left, right} <= {*stage.loads}:
        return None
    loops = [loop for loop in stage.spatial if most(loop) != 1]

    def only(moved: Load, still: Load) -> tuple[For, ...]:
        movers = stage.movers(moved) - stage.movers(still)
        return tuple(loop for loop in loops if loop.var in movers)

    rows, columns = only(left, right), only(right, left)
    found = Contraction(stage, left, right, tuple(loop for loop in loops if loop not in rows + columns), rows, columns)
    last = next((index for index in reversed(stage.store.indices) if variables(index) & {x.var for x in loops}), TRUE)
    return found.swapped() if any(loop.var in variables(last) for loop in rows) else found


def _uncast(expr: Expr) -> Expr:
    return _uncast(expr.args[0]) if isinstance(expr, Op) and expr.name == "cast" else expr


def row_group(func: Func, first: Stage) -> tuple[list[Stage], int]:
    """Adjacent stages from `first` on that work row by row, as in softmax; and how many leading loops number the rows.

    Each reads the results of the earlier ones only within its own row, and only the last has a result that outlives
    the group.
    """
    depth = next((at for at, loop in enumerate(first.loops) if loop in first.reduce), len(first.loops) - 1)
    following = func.body[next(at for at, nest in enumerate(func.body) if first.block in find(nest, Block)) :]
    group: list[Stage] = []
    best = [first], max(depth, 0)
    for stage in map(as_stage, following):
        if stage is None:
            break
        made = {each.store.buffer for each in group}
        shared: list[Load | Store] = [stage.store, *(load for load in stage.loads if load.buffer in made)]
        depth = min(_leading(stage, access, first.loops[:depth]) for access in shared)
        if depth == 0 or (group and len(shared) == 1):
            break
        group.append(stage)
        nests = following[: len(group)]
        if all(buffer in func.scratch and all(nest in nests for nest in readers(func, buffer)) for buffer in made):
            best = list(group), depth
    return best


def _leading(stage: Stage, access: Load | Store, rows: tuple[For, ...]) -> int:
    """How many of an access's first indices are the stage's first loops, with the extents of `rows`."""
    count = 0
    for loop, row, index in zip(stage.loops, rows, access.indices, strict=False):
        if loop in stage.reduce or loop.extent != row.extent or (index != loop.var and most(loop) != 1):
            break
        count += 1
    return count
