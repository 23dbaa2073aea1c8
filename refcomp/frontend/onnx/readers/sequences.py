"""Readers of sequences and optionals. A sequence is a list, and an optional is its value or None."""

from __future__ import annotations

from refcomp import ops
from refcomp.frontend.onnx.context import Value
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import axis_of
from refcomp.ops.movement import moveaxis
from refcomp.spec.limits import MAX_CALLS
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram, Trap


def _position(scope: Scope, items: list[Tensor], position: Tensor | None, spare: int = 0) -> int:
    """A place in a sequence, by default the last. With `spare`, that is one past its end."""
    at = len(items) - 1 + spare if position is None else int(scope.number(position))
    if not -len(items) <= at < len(items) + spare:
        raise Trap(f"{scope.node.op_type}: the position {at} is outside a sequence of {len(items)}", "bounds")
    return at + len(items) if at < 0 else at


def SequenceEmpty(scope: Scope, dtype: int = 0) -> list[Tensor]:
    return []


def SequenceConstruct(scope: Scope, *items: Tensor) -> list[Tensor]:
    return list(items)


def SequenceLength(scope: Scope, items: list[Tensor]) -> Tensor:
    return ops.constant(len(items), "int64")


def SequenceAt(scope: Scope, items: list[Tensor], position: Tensor) -> Tensor:
    return items[_position(scope, items, position)]


def SequenceInsert(scope: Scope, items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = _position(scope, items, position, 1)
    return [*items[:at], item, *items[at:]]


def SequenceErase(scope: Scope, items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    at = _position(scope, items, position)
    return items[:at] + items[at + 1 :]


def SplitToSequence(
    scope: Scope, x: Tensor, sizes: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if sizes is not None and sizes.ndim:
        return list(ops.split(x, axis, scope.numbers(sizes)))
    length, each = int(x.shape[axis_of(axis, x.ndim)]), 1 if sizes is None else int(scope.number(sizes))
    if len(range(0, length, each)) > MAX_CALLS:
        raise InvalidProgram(f"the sequence would have more than {MAX_CALLS:,} tensors")
    parts = ops.split(x, axis, [min(each, length - start) for start in range(0, length, each)])
    return [part if keepdims or sizes is not None else ops.squeeze(part, axis) for part in parts]


def ConcatFromSequence(scope: Scope, items: list[Tensor | list[Tensor]], *, axis: int, new_axis: int = 0) -> Tensor:
    def part(item: Tensor | list[Tensor]) -> Tensor:
        if isinstance(item, Tensor):
            return ops.expand_dims(item, axis) if new_axis else item
        (stack,) = item  # the items that a loop appended, as the rows of one tensor
        y = moveaxis(stack, 0, at := axis_of(axis, stack.ndim - (not new_axis)))
        return y if new_axis else ops.reshape(y, [*y.shape[:at], y.shape[at] * y.shape[at + 1], *y.shape[at + 2 :]])

    return ops.concat(list(map(part, items)), axis)


def Optional(scope: Scope, value: Value = None, type: object = None) -> Value:
    return value


def OptionalHasElement(scope: Scope, value: Value = None) -> Tensor:
    return ops.constant(value is not None)


def OptionalGetElement(scope: Scope, value: Value) -> Value:
    if value is None:
        raise Trap("OptionalGetElement: the optional is empty")
    return value
