"""Runs the steps of a block through their readers, and holds each result to the type that torch gave it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import partial, reduce

from refcomp import ops
from refcomp.frontend.layers import MISFITS, need
from refcomp.frontend.torch.call import Call, Operand, typed, viewed
from refcomp.frontend.torch.readers import READERS
from refcomp.frontend.torch.records import Block, Step
from refcomp.ops import te
from refcomp.spec.access import reads_memory
from refcomp.spec.dtypes import INDEX, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, ZERO, Buffer, Const, Expr, Load, Var, substitute, variables
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.identifiers import Names
from refcomp.spec.node import find
from refcomp.spec.scalar import Scalar, Undecided, as_dim, as_expr, as_shape, decide, surely, without_floats
from refcomp.spec.tensor import DataSize, Handle, Tensor
from refcomp.support.errors import InvalidProgram


def title(operator: str) -> str:
    """An overload's name in torch."""
    if operator.startswith(("prims.", "higher_order.")):
        return operator
    return f"aten.{operator}" if "." in operator else f"aten.{operator}.default"


class Reading:
    """The tensors of one block. `values` has each variable's meaning: a formula of sizes, or a tensor's element."""

    def __init__(self, values: Mapping[Var, Expr], fresh: Names) -> None:
        self.values, self.fresh = dict(values), fresh
        self.tensors: dict[str, Tensor] = {}
        self.checks: list[Tensor] = []

    def number(self, expr: Expr) -> Operand:
        """A formula as a constant, as a size, or else as a tensor of no axes."""
        need(self.values.keys() >= variables(expr), f"no input decides {expr}")
        found = substitute(expr, self.values)
        if isinstance(found, Load) and isinstance(found.buffer, Handle):
            return found.buffer.tensor
        if not reads_memory(found):
            if found.dtype is INDEX:
                rounds = any(part.dtype.is_float for part in find(found, Expr))
                return without_floats(Scalar(found)) if rounds else as_dim(found)
            if isinstance(found := decide(found, {}), Const):
                return found.value
        return te.compute((), lambda: Scalar(found), "number")

    def _thawed(self, item: Buffer | Expr | Block) -> object:
        if isinstance(item, Block):
            return partial(self._region, item)
        return self.tensors[item.name] if isinstance(item, Buffer) else self.number(item)

    def _region(self, block: Block, *given: Operand) -> list[Tensor]:
        return Reading(self.values, self.fresh).block(block, given)

    def bind(self, record: Buffer | Expr, x: Operand) -> None:
        """Name a tensor or a number. A symbol that is new comes from the data, and now has its meaning."""
        if isinstance(record, Buffer):
            assert isinstance(x, Tensor)
            self.tensors[record.name] = x
            for extent, n in zip(record.shape, x.shape, strict=True):
                self.bind(extent, n)
        elif isinstance(record, Var) and record not in self.values:
            if not isinstance(x, Tensor):
                self.values[record] = as_expr(x, record.dtype)
            elif record.bound is None:
                self.values[record] = ops.reshape(x, ()).astype(record.dtype)[()].expr
            else:
                need(record.bound < DEFAULT_BOUND, "a size from the data needs an upper bound, from torch._check")
                self.values[record] = ops.data_size(x, max(record.bound, 1), self.fresh(record.name)).expr

    def _fitted(self, y: Tensor, record: Buffer) -> Tensor:
        """A reader may leave out or add axes of extent 1, and need not round its result."""
        y = typed(y, record.dtype)
        if not self.values.keys() >= variables(record.shape):
            return y
        shape = as_shape(as_expr(self.number(extent)) for extent in record.shape)
        y = y if y.ndim == len(shape) else viewed(y, shape)
        differs = any(a != b for a, b in zip(y.shape, shape, strict=True) if not surely(a == b))
        need(not differs, f"torch gives it the shape {shape}, and refcomp {y.shape}")
        return y

    def run(self, step: Step) -> None:
        call = Call(step, self.number, self.values.keys(), self.fresh, self.checks)
        kept = [y for y in step.results if y is not None]
        try:
            shapes = [y.shape if isinstance(y, Buffer) else () for y in kept]
            is_plain = kept and not step.operator.startswith("higher_order.")
            if is_plain and all(ZERO in shape and self.values.keys() >= variables(shape) for shape in shapes):
                for y, shape in zip(kept, shapes, strict=True):  # there is nothing to compute
                    self.bind(y, ops.full(list(map(self.number, shape)), 0, y.dtype))
                return
            arguments, keywords = mapped((step.arguments, step.keywords), Buffer | Expr | Block, self._thawed)
            results = READERS[step.operator](call, *arguments, **dict(keywords))
            listed = [results] if isinstance(results, Tensor) else list(results)
            for at, record in enumerate(step.results):
                if record is not None:
                    result = listed[at] if at < len(listed) else None
                    if result is None:
                        raise InvalidProgram(f"its result {at} is not supported")
                    self.bind(record, self._fitted(result, record) if isinstance(record, Buffer) else result)
        except Undecided as undecided:
            if any(isinstance(var, DataSize) for var in variables(undecided.expr)):
                raise InvalidProgram(f"{title(step.operator)}: it depends on {undecided.expr}, from the data") from None
            raise
        except InvalidProgram as error:
            raise InvalidProgram(f"{title(step.operator)}: {error}") from None
        except MISFITS as error:
            raise InvalidProgram(f"{title(step.operator)}: these arguments are not supported ({error!r})") from error

    def block(self, block: Block, given: Sequence[Operand]) -> list[Tensor]:
        """A block's outputs. A number among them becomes a tensor of no axes."""
        for record, x in zip(block.inputs, given, strict=True):
            self.bind(record, x)
        for buffer, data in block.constants:
            assert data.array is not None
            weight = Tensor(data.array.shape, as_dtype(data.array.dtype), buffer.name, constant=data)
            need(weight.dtype is buffer.dtype and weight.ndim == len(buffer.shape), f"{buffer.name} cannot be {weight}")
            self.bind(buffer, weight)
        for step in block.steps:
            self.run(step)
        outputs = [
            self.tensors[y.name] if isinstance(y, Buffer) else typed(self.number(y), y.dtype) for y in block.outputs
        ]
        if self.checks and outputs:  # a graph computes only what its outputs need
            outputs[0] = ops.where(reduce(ops.bitwise_and, self.checks), outputs[0], outputs[0])
        return outputs or self.checks


def rehearse(step: Step, from_data: Container[Var]) -> None:
    """Read one step on placeholders, which raises what reading it in a graph would. Some sizes are `from_data`."""
    reading, given = Reading({}, Names(())), (step.arguments, step.keywords)
    for var in variables([*leaves(given, Expr), *(n for x in leaves(given, Buffer) for n in x.shape)]):
        value = Tensor((), var.dtype, var.name)
        if var.bound is not None and var in from_data:
            reading.values[var] = as_expr(
                as_dim(ops.data_size(value, max(var.bound - var.least, 1), var.name) + var.least)
            )
        else:
            reading.values[var] = var if var.is_size else value[()].expr
    for x in leaves(given, Buffer):
        reading.tensors[x.name] = Tensor(as_shape(substitute(x.shape, reading.values)), x.dtype, x.name)
    reading.run(step)
