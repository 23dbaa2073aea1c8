"""Recognises the shapes of computation that default rules are written for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from refcomp.spec.access import ranges_of, update_of
from refcomp.spec.addresses import address
from refcomp.spec.affine import Linear, Simplifier
from refcomp.spec.expr import TRUE, Buffer, Expr, Load, Op, Var, variables
from refcomp.spec.ir import Block, For, Func, Stmt, Store, loaded, written
from refcomp.spec.nests import Nest, most
from refcomp.spec.nests import volume as volume
from refcomp.spec.node import find, rewrite


class Stage(Nest):
    """A top-level nest that no step has touched. Its `loops` are in the order of `Schedule.get_loops`."""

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


as_stage = Stage.of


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
