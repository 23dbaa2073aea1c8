"""Stages, the loop nests that rules are offered: how their accesses move, and how they feed one another."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from refcomp.spec.access import update_of
from refcomp.spec.addresses import address
from refcomp.spec.affine import Linear, Simplifier, ranges_of
from refcomp.spec.expr import TRUE, Buffer, Const, Load, Var, variables
from refcomp.spec.ir import Block, For, Func, Stmt, Store, loaded, statements_of, written
from refcomp.spec.nests import Nest, most
from refcomp.spec.node import rewrite


class Stage(Nest):
    """A perfect nest around a block that is one store. Its `loops` are in the order of `Schedule.get_loops`."""

    @cached_property
    def value_vars(self) -> frozenset[Var]:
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
        nonlinear = any(loop.var in variables(term) and term != loop.var for term in form.terms)
        return None if nonlinear else form.terms.get(loop.var, 0)

    def address_vars(self, access: Load | Store) -> frozenset[Var]:
        """The variables that move one of its accesses. In `A[j // 8]`, a `j` that stays below 8 does not."""
        return variables(self._addresses[access].terms)


def is_fixed(*loops: For) -> bool:
    """Whether the extents of some loops are constants, and so depend on no size parameter."""
    return all(isinstance(loop.extent, Const) for loop in loops)


def indexed_by(access: Load | Store, loops: Iterable[For]) -> list[For]:
    """Those of some loops whose variables are in an access's indices."""
    used = variables(access.indices)
    return [loop for loop in loops if loop.var in used]


def axis_of(access: Load | Store, loop: For) -> int:
    """The last axis of an access that a loop moves."""
    return max(axis for axis, index in enumerate(access.indices) if loop.var in variables(index))


def stages(func: Func) -> list[Stage]:
    """The top-level nests of a func that are stages, in order. One that a rule has scheduled is a stage no more."""
    return [stage for stage in map(Stage.of, func.body) if stage]


def serial_nests(func: Func) -> list[Stmt]:
    """The top-level nests that are no stages and have no vectors or threads yet, such as sorts and scans."""
    return [x for x in func.body if not Stage.of(x) and not any(loop.concurrent for loop in statements_of(x, For))]


def stage_named(func: Func, name: str) -> Stage | None:
    """A stage as it is after some steps, if it is still one. Its block's name is all that the steps leave alone."""
    return next((stage for stage in stages(func) if stage.name == name), None)


def nests_from(func: Func, stage: Stage) -> tuple[Stmt, ...]:
    """A stage's nest, and the top-level nests after it."""
    at = next(at for at, nest in enumerate(func.body) if stage.name in {x.name for x in statements_of(nest, Block)})
    return func.body[at:]


def readers(func: Func, buffer: Buffer) -> list[Stmt]:
    """The top-level nests that read a buffer and do not write it."""
    return [nest for nest in func.body if buffer in loaded(nest) and buffer not in written(nest)]


def producer(func: Func, buffer: Buffer) -> Stage | None:
    """The elementwise stage, such as a pad, that alone writes a scratch buffer."""
    writers = [nest for nest in func.body if buffer in written(nest)]
    stage = Stage.of(writers[0]) if len(writers) == 1 and buffer in func.scratch else None
    return stage if stage and not stage.reduce else None


def consumer(func: Func, buffer: Buffer) -> Stage | None:
    """The elementwise stage that alone reads a scratch buffer."""
    nests = readers(func, buffer)
    stage = Stage.of(nests[0]) if len(nests) == 1 and buffer in func.scratch else None
    return stage if stage and not stage.reduce else None


def block_dots(func: Func, stage: Stage) -> Stage | None:
    """The stage that gives a sum, and nothing else, an integer dot product for each of its terms."""
    terms = {load.buffer for load in stage.loads if stage.indexing(load) and len(load.indices) == len(stage.loops)}
    found = (x for x in stages(func) if x.store.buffer in terms and x.store.buffer.dtype.is_int and x.reduce)
    return next((x for x in found if stage.reduce and len(readers(func, x.store.buffer)) == 1), None)


def private_producer(func: Func, buffer: Buffer) -> Stage | None:
    """The `producer` of a buffer that has one reader, into which it can therefore be inlined."""
    return producer(func, buffer) if len(readers(func, buffer)) == 1 else None


def epilogue(func: Func, stage: Stage) -> Stage | None:
    """The `consumer` of a stage's result, if it reads each element once. Its axes may be in any order."""
    if (after := consumer(func, stage.store.buffer)) is None:
        return None
    loads = [load for load in after.loads if load.buffer == stage.store.buffer]
    loops = after.indexing(loads[0]) if len(loads) == 1 else None
    return after if loops is not None and all(loop in loops or most(loop) == 1 for loop in after.loops) else None


def ready_epilogue(func: Func, stage: Stage) -> Stage | None:
    """The `epilogue`, if it can run as soon as the stage has. That of `(x @ a) * (x @ b)` must wait for `x @ b`."""
    after = epilogue(func, stage)
    return None if after and written(nests_from(func, stage)[1:]) & loaded(after.loads) else after
