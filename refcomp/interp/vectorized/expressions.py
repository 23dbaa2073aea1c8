"""Closure compilation of expressions: each becomes a Python function of a machine, so the tree is walked once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from refcomp.interp.vectorized.accessors import Accessor, Prelude
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Affine, Place, Value
from refcomp.interp.vectorized.plan import Plan
from refcomp.spec.access import reads_memory
from refcomp.spec.arithmetic import apply, evaluate, settled
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import CHOICES, Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.ir import Call, Stmt
from refcomp.support.errors import InvalidProgram

Compute = Callable[[Machine], Value]
Step = Callable[[Machine], None]


class Extension:
    """Hooks into a program as it is compiled. GPU threads, the debugger and the gate's coverage each use some."""

    stops = False
    """Whether it may stop the program. It then sees whole buffers, and hears of no race."""
    instruments = False
    """Whether `instrument` is called. Its hooks must see every access as the serial loops make it."""

    def start(self) -> None:
        """Forget what has run: the program starts, or starts again."""

    def statement(self, stmt: Stmt, scope: Scope) -> Step | None:
        """The closure for a statement, or None to leave it to the engine."""

    def instrument(self, accessor: Accessor, indices: Sequence[Expr], scope: Scope) -> None:
        """Give a load or store a hook to run `before` or `after` it."""

    def operands(self, op: Op, operands: list[Compute]) -> list[Compute]:
        """What to use in place of an operation's operands."""
        return operands

    def probe(self, scope: Scope, entering: bool) -> list[Step]:
        """What to run on `entering` a block, or else after a store or an instruction."""
        return []


@dataclass
class Frame:
    """The slots of one compiled func. Slot 0 holds the trial, and `constants` says which slots hold float literals."""

    plan: Plan
    extensions: Sequence[Extension]
    size: int = 1
    constants: dict[Const, int] = field(default_factory=dict)

    def slot(self) -> int:
        """A new slot."""
        self.size += 1
        return self.size - 1


class Scope(NamedTuple):
    """What the names mean at a point in a program. A variable that is no index is a sum of just its own slot."""

    frame: Frame
    values: Mapping[Var, Affine]
    place: Place
    call: Call | None = None
    in_init: bool = False
    accumulating: Buffer | None = None
    peeks: bool = False

    def at(self, place: Place) -> Scope:
        """This scope at another place."""
        return self._replace(place=place)

    def declaring(self, slots: Mapping[Var, int]) -> Scope:
        """This scope with more variables, each the contents of a slot."""
        return self._replace(values={**self.values, **{var: Affine(((slot, 1),)) for var, slot in slots.items()}})

    def binding(self, values: Mapping[Var, Expr], prelude: Prelude) -> Scope:
        """This scope with more variables, which have their values once `prelude` has run."""
        return self._replace(values={**self.values, **{var: self.sum(expr, prelude) for var, expr in values.items()}})

    def sum(self, expr: Expr, prelude: Prelude) -> Affine:
        """`expr` as a sum of slots. Whatever in it is not linear gets a slot of its own, filled by `prelude`."""
        if isinstance(expr, Var):
            if expr not in self.values:
                raise InvalidProgram(f"the variable {expr.name} is not defined")
            return self.values[expr]
        if expr.dtype is INDEX:
            if isinstance(expr, Const):
                return Affine((), expr.value)
            if isinstance(expr, Op) and _is_linear(expr):
                left, right = (self.sum(arg, prelude) for arg in expr.args)
                if expr.name != "mul":
                    return left.plus(right, 1 if expr.name == "add" else -1)
                return Affine().plus(left, right.offset) if left.terms else Affine().plus(right, left.offset)
        prelude.append((slot := self.frame.slot(), self.compute(expr)))
        return Affine(((slot, 1),))

    def accessor(self, buffer: Buffer, indices: Sequence[Expr]) -> Accessor:
        """An access to one element."""
        if buffer not in self.place.buffers:
            raise InvalidProgram(f"the buffer {buffer.name} is not declared")
        prelude: Prelude = []
        sums = [self.sum(index, prelude) for index in indices]
        storage, reduces = self.place.buffers[buffer], buffer == self.accumulating
        accessor = Accessor(buffer, storage, sums, prelude, self.place, reduces, self.peeks)
        for extension in self.frame.extensions:
            if extension.instruments:
                extension.instrument(accessor, indices, self)
        return accessor

    def compute(self, expr: Expr) -> Compute:
        """A closure that gives the value of `expr`."""
        if isinstance(expr, Load):
            return self.accessor(expr.buffer, expr.indices).load
        if isinstance(expr, Const):
            # A float literal gets a slot, since its value depends on the run's number system.
            if expr.dtype.is_float:
                slot = self.frame.constants.get(expr) or self.frame.constants.setdefault(expr, self.frame.slot())
                return lambda machine: machine.slots[slot]
            value = evaluate(expr, {})
            return lambda machine: value
        if isinstance(expr, Op) and not (expr.dtype is INDEX and _is_linear(expr)):
            operands = [self.compute(arg) for arg in expr.args]
            for extension in self.frame.extensions:
                operands = extension.operands(expr, operands)
            return _operation(expr, operands)
        prelude: Prelude = []
        total = self.sum(expr, prelude)
        if len(total.terms) == 1 and total.terms[0][1] == 1 and not total.offset:
            slot = total.terms[0][0]
            return after(prelude, lambda machine: machine.slots[slot])
        return after(prelude, lambda machine: machine.value_of(total))


def after(prelude: Prelude, then: Compute) -> Compute:
    """A closure that fills the slots of `prelude` first."""

    def run(machine: Machine) -> Value:
        for slot, compute in prelude:
            machine.slots[slot] = compute(machine)
        return then(machine)

    return run if prelude else then


def _is_linear(op: Op) -> bool:
    return op.name in ("add", "sub") or (op.name == "mul" and any(isinstance(arg, Const) for arg in op.args))


def _operation(op: Op, args: Sequence[Compute]) -> Compute:
    name, dtype = op.name, op.dtype
    dtypes = {dtype, *(arg.dtype for arg in op.args)}
    # A branch that loads must run under a mask, or a lane that does not take it could trap there.
    if name == "if_then_else" and (reads_memory(op.args[1]) or reads_memory(op.args[2])):
        return either(*args)
    # Index arithmetic repeats on every trip of an inner loop, so it goes through the memo.
    if dtypes <= {INDEX, BOOL} and name != "cast" and not reads_memory(op):
        return lambda machine: machine.index_op(name, dtype, [arg(machine) for arg in args])
    if name in CHOICES or not any(one.is_float for one in dtypes):
        return lambda machine: settled(apply(name, [np.asarray(arg(machine)) for arg in args], dtype))
    return lambda machine: settled(machine.floats.apply(op, [np.asarray(arg(machine)) for arg in args]))


def either(condition: Compute, yes: Compute, no: Compute) -> Compute:
    """A closure that runs each branch in the lanes that take it, and merges their values if they have any."""

    def run(machine: Machine) -> Value:
        holds, mask, values = condition(machine), machine.mask, []
        for wanted, branch in ((True, yes), (False, no)):
            if machine.narrow(holds, wanted):
                values.append(branch(machine))
                machine.mask = mask
        return np.where(holds, *values) if len(values) == 2 and values[0] is not None else values[0]

    return run
