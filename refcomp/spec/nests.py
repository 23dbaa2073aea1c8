"""Perfect loop nests around one store: the form that `te.compute` makes, and that fusion and the rules read."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from refcomp.spec.affine import greatest, simplify
from refcomp.spec.expr import ONE, TRUE, ZERO, Const, Expr, Load, Var, substitute, variables
from refcomp.spec.ir import Block, For, LoopKind, Stmt, Store
from refcomp.spec.node import derived, find


def most(loop: For) -> int:
    """The most iterations that a loop has."""
    return greatest(loop.extent, {})


def volume(loops: Iterable[For]) -> int:
    """The most iterations that some loops have together."""
    return math.prod(map(most, loops))


def counter_as_size(loop: For) -> Var:
    """A size parameter with the name and the range of a loop's variable, by which its body can stand alone."""
    return Var(loop.var.name, bound=max(most(loop) - 1, 1))


@derived
def _in_loop_variables(block: Block) -> Store:
    (store,) = block.body
    assert isinstance(store, Store)
    return substitute(store, block.bindings)


@dataclass(frozen=True)
class Nest:
    """Serial loops, outermost first, one for each axis of a block that is one store.

    `store` is written in the loops' variables. An index of a loop that runs once may be that loop's variable or 0.
    """

    block: Block
    loops: tuple[For, ...]
    store: Store

    @classmethod
    def of(cls, stmt: Stmt) -> Self | None:
        """A statement as such a nest, if it is one."""
        loops = []
        while isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and len(stmt.body) == 1:
            loops.append(stmt)
            stmt = stmt.body[0]
        match stmt:
            case Block(body=(Store(),)) if stmt.guard == TRUE:
                bound = [axis.value for axis in stmt.axes if not isinstance(axis.value, Const)]
                own = {loop.var for loop in loops}
                if len(bound) == len(own) and set(bound) == own and not own & variables([x.extent for x in loops]):
                    return cls(stmt, tuple(loops), _in_loop_variables(stmt))
        return None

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
