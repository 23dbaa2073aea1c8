"""Recognises a contraction, in any layout, and says which of its loops are a matmul's batch, rows and columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from refcomp.schedule.library.patterns import Stage, is_fixed
from refcomp.schedule.library.rules import require
from refcomp.spec.access import update_of
from refcomp.spec.affine import quotient_or_remainder
from refcomp.spec.dtypes import I32, DType
from refcomp.spec.expr import ONE, TRUE, Expr, Load, Op, variables
from refcomp.spec.ir import For
from refcomp.spec.nests import most
from refcomp.spec.node import find

ROW, COLUMN, TERM = -3, -2, -1
"""The places of a matmul's M, N and K among its axes, which start with those of its batch."""


@dataclass(frozen=True)
class Contraction:
    """A sum of `left * right`, where each factor is one load, perhaps cast: a matmul, a batched one or a convolution.

    `rows` move only `left`, `columns` only `right`, and `batch` both or neither. Loops that run once are left out.
    In `Y[n, y, x, o] += X[n, y + r, x + s, c] * W[r, s, c, o]`, the rows are n, y and x, and the columns are o.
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

    @cached_property
    def axes(self) -> list[list[For]]:
        """The loops that fuse into each axis of `C[..., i, j] += A[..., i, k] * B[..., k, j]`.

        Rows or columns that cannot join the last ones become part of the batch. The terms must all be fusable.
        """
        (*more_rows, rows), (*more_columns, columns) = fusable(self.rows) or [[]], fusable(self.columns) or [[]]
        return [*fusable(self.batch), *more_rows, *more_columns, rows, columns, *self.terms]

    @cached_property
    def terms(self) -> list[list[For]]:
        """The reduce loops, in fusable groups."""
        return fusable([loop for loop in self.stage.reduce if loop.extent != ONE])

    @cached_property
    def image(self) -> Load | None:
        """The factor that a window slides over, in a convolution that has one."""
        taps, pixels = {x.var for x in self.stage.reduce if most(x) > 1}, {x.var for x in self.rows + self.columns}
        slid = (x for x in (self.left, self.right) for at in map(variables, x.indices) if at & taps and at & pixels)
        return next(slid, None)

    @property
    def is_grouped(self) -> bool:
        """Whether the last two loops over outputs are a batch and the columns, as a convolution's are by groups."""
        return bool(self.rows) and (*self.batch, *self.columns) == self.stage.spatial[-2:] and len(self.batch) == 1

    def is_contiguous(self, load: Load, axis: int) -> bool:
        """Whether an operand's neighbours along one of the `axes` are neighbours in memory."""
        return self.stage.stride(load, self.axes[axis][-1]) == 1

    def fits(self, left: DType, right: DType) -> bool:
        """Whether an instruction's operands, of these dtypes, hold every value of the factors."""
        return left.holds(self.left.dtype) and right.holds(self.right.dtype)


def as_contraction(stage: Stage) -> Contraction | None:
    """`stage` as a contraction, if it is one. The factor that the output's last axis moves is `right`."""
    update = update_of(stage.store)
    term = _uncast(update.term) if update and update.op == "add" and stage.reduce else None
    if not isinstance(term, Op) or term.name != "mul":
        return None
    left, right = map(_uncast, term.args)
    if not isinstance(left, Load) or not isinstance(right, Load) or not {left, right} <= {*stage.loads}:
        return None
    loops = [loop for loop in stage.spatial if most(loop) != 1]

    def only(moved: Load, still: Load) -> tuple[For, ...]:
        own = stage.address_vars(moved) - stage.address_vars(still)
        return tuple(loop for loop in loops if loop.var in own)

    rows, columns = only(left, right), only(right, left)
    found = Contraction(stage, left, right, tuple(loop for loop in loops if loop not in rows + columns), rows, columns)
    last = next((index for index in reversed(stage.store.indices) if variables(index) & {x.var for x in loops}), TRUE)
    return found.swapped() if any(loop.var in variables(last) for loop in rows) else found


def integer_product(stage: Stage, batched: bool = False) -> Contraction:
    """`stage` as what integer dot-product instructions compute: one matmul of two arrays, in int32. Or it declines."""
    found = require(as_contraction(stage), "it is not a sum of products")
    require(batched or not found.batch, "it is not a matrix product, or a convolution in one group")
    dtypes = {node.dtype for node in find(stage.store.value, Op) if find(node, Load)}
    require(dtypes == {I32} and found.left.buffer != found.right.buffer, "it is not an int32 sum over two arrays")
    return found


def groups(stage: Stage) -> dict[For, int]:
    """The output loops that an index divides evenly, as a grouped convolution's channels, and each one's divisor."""
    divisors = dict(filter(None, (quotient_or_remainder(node, "floordiv") for node in find(stage.loads, Op))))
    divided = {loop: divisors[loop.var] for loop in stage.spatial if loop.var in divisors and is_fixed(loop)}
    return {loop: each for loop, each in divided.items() if most(loop) % each == 0}


def fusable(loops: Sequence[For]) -> list[list[For]]:
    """Adjacent loops in groups that can be fused. Only a group's first may vary, since the others become divisors."""
    groups: list[list[For]] = []
    for loop in loops:
        if groups and is_fixed(loop):
            groups[-1].append(loop)
        else:
            groups.append([loop])
    return groups


def _uncast(expr: Expr) -> Expr:
    return _uncast(expr.args[0]) if isinstance(expr, Op) and expr.name == "cast" else expr
