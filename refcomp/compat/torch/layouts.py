"""A graph's tensors are row-major, and torch's have strides. This lets a graph read and write those where they lie."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

from refcomp import ops
from refcomp.spec.graph import Graph, trace
from refcomp.spec.tensor import Tensor

Extent = TypeVar("Extent")


class Layout(NamedTuple):
    """A strided tensor as a row-major one: its axes lie in `order`, and those that are `repeated` have one element."""

    order: tuple[int, ...]
    repeated: tuple[int, ...] = ()

    @staticmethod
    def row_major(rank: int) -> Layout:
        return Layout(tuple(range(rank)))

    def stored(self, shape: Sequence[Extent]) -> tuple[Extent | int, ...]:
        """The shape of the row-major tensor."""
        return tuple(1 if axis in self.repeated else shape[axis] for axis in self.order)

    def restored(self, stored: Sequence[Extent]) -> tuple[Extent, ...]:
        """Something of each axis of the row-major tensor, in the order of torch's axes."""
        return tuple(stored[self.order.index(axis)] for axis in range(len(stored)))

    def strides(self, stored: Sequence[int]) -> tuple[int, ...]:
        """Torch's strides, given the shape of the row-major tensor."""
        return self.restored([math.prod(max(n, 1) for n in stored[at + 1 :]) for at in range(len(stored))])


def _order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost in memory. One that moves nothing keeps its place."""
    moving = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    outermost_first = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(outermost_first) if axis in moving else axis for axis in range(len(shape)))


@lru_cache(maxsize=1024)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout | None:
    """None if there are gaps between the elements, as in a slice, or if they overlap other than by broadcasting."""
    if 0 in shape:
        return Layout.row_major(len(shape))
    layout = Layout(_order(shape, strides), tuple(axis for axis, n in enumerate(shape) if n > 1 and not strides[axis]))
    axes = zip(shape, strides, layout.strides(layout.stored(shape)), strict=True)
    return layout if all(n == 1 or stride in (0, dense) for n, stride, dense in axes) else None


def _example(fake: torch.Tensor) -> tuple[tuple[int, ...], ...]:
    """A fake tensor's shape and strides as it was traced. If the data decides a size, all sizes are made up."""
    parts = fake.shape, fake.stride()
    symbolic = [n.node for part in parts for n in part if isinstance(n, torch.SymInt)]
    made_up = {symbol: 64 for n in symbolic for symbol in n.expr.free_symbols}
    hinted = all(n.hint is not None for n in symbolic)

    def value(n: torch.SymInt | int) -> int:
        return n if isinstance(n, int) else int(n.node.hint if hinted else n.node.expr.xreplace(made_up))

    return tuple(tuple(map(value, part)) for part in parts)


def result_layout(fake: torch.Tensor) -> Layout:
    """The dense layout whose axes lie in the order of a fake tensor's."""
    return Layout(_order(*_example(fake)))


def is_dense(fake: torch.Tensor) -> bool:
    """Whether its elements fill a span of memory, each in a place of its own."""
    return (layout := layout_of(*_example(fake))) is not None and not layout.repeated


def is_static(fake: torch.Tensor) -> bool:
    """Whether its shape and strides are the same at every call."""
    return all(isinstance(n, int) for n in (*fake.shape, *fake.stride()))


def _moved(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else ops.transpose(x, order)


def as_stored(graph: Graph, layouts: Mapping[str, Layout]) -> Graph:
    """The graph over the row-major forms of its inputs and outputs, whose `layouts` are given by name."""
    if all(layout == Layout.row_major(len(layout.order)) for layout in layouts.values()):
        return graph
    stored, inputs = [], []
    for name, buffer in zip(graph.input_names, graph.inputs, strict=True):
        x = Tensor.like(buffer)
        layout = layouts[name]
        stored.append(Tensor(layout.stored(x.shape), x.dtype, x.name))
        turned = _moved(stored[-1], layout.restored(range(x.ndim)))
        inputs.append(ops.expand(turned, x.shape) if layout.repeated else turned)
    outputs = zip(graph.output_names, trace(graph, inputs=inputs)[1], strict=True)
    return graph.like(stored, [_moved(y, layouts[name].order) if name in layouts else y for name, y in outputs])
