"""Gives every tensor of a graph of kernels and views a place: an argument, a constant, or a span of one arena."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable

import numpy as np

from refcomp.spec import ops
from refcomp.spec.access import footprint
from refcomp.spec.affine import Ranges, interval
from refcomp.spec.backend import ARENA_ALIGNMENT, Plan, Slot, Step
from refcomp.spec.expr import Buffer, Const, Layout
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Tensor, make_func


def most_bytes(buffer: Buffer, ranges: Ranges | None = None) -> int:
    """The most memory that a buffer needs while its size parameters are in their ranges."""
    size = buffer.dtype.bytes
    for extent in buffer.shape if buffer.layout == Layout() else (Const(footprint(buffer) // size),):
        size *= extent.value if isinstance(extent, Const) else max(interval(extent, ranges or {})[1], 0)
    return size


def _owners(graph: Graph) -> Callable[[Buffer], Buffer]:
    """Gives the tensor whose memory a tensor is: itself, unless it is a view."""
    viewed: dict[Buffer, Buffer] = {}
    for node in graph.nodes:
        if not isinstance(node.callee, Func):
            viewed[node.results[0]] = viewed.get(node.inputs[0], node.inputs[0])
    return lambda buffer: viewed.get(buffer, buffer)


def own_outputs(graph: Graph) -> Graph:
    """Copy each output whose memory is an input's, a constant's or another output's."""
    owner, names = _owners(graph), graph.names()
    free = {result for node in graph.nodes for result in node.results}
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for at, output in enumerate(graph.outputs):
        if owner(output) not in free:
            y = ops.copy(x := Tensor(output.shape, output.dtype, "x"))
            outputs[at] = output.but(name=names("copied"))
            nodes.append(Apply(make_func(names("copy"), [x, y], [y.stage], "xy"), (output,), (outputs[at],)))
        free.discard(owner(output))
    return graph.but(nodes=tuple(nodes), outputs=tuple(outputs))


def plan_memory(graph: Graph, ranges: Ranges) -> tuple[Plan, list[np.ndarray]]:
    """The plan of a graph whose outputs own their memory, and its constants. Its arguments are inputs, then outputs.

    Each tensor takes the lowest span that is free from its kernel to its last reader.
    """
    owner = _owners(graph)
    slots = {owner(buffer): Slot("argument", at) for at, buffer in enumerate(graph.inputs + graph.outputs)}
    slots |= {buffer: Slot("constant", at) for at, (buffer, _) in enumerate(graph.constants)}
    kernels = [(node, node.callee) for node in graph.nodes if isinstance(node.callee, Func)]
    last_use = {owner(buffer): at for at, (node, _) in enumerate(kernels) for buffer in node.inputs}
    live: list[tuple[int, int, int]] = []
    steps, peak = [], 0

    def reserve(buffer: Buffer, until: int) -> Slot:
        size, start = -(-most_bytes(buffer, ranges) // ARENA_ALIGNMENT) * ARENA_ALIGNMENT, 0
        for low, high, _ in live:
            if start + size <= low:
                break
            start = max(start, high)
        insort(live, (start, start + size, until))
        return Slot("arena", start)

    for at, (node, func) in enumerate(kernels):
        slots.update((y, reserve(y, last_use.get(y, at))) for y in node.results if y not in slots)
        scratch = [reserve(buffer, at) for buffer in func.scratch]
        steps.append(Step(func, (*(slots[owner(buffer)] for buffer in node.inputs + node.results), *scratch)))
        peak = max([peak, *(high for _, high, _ in live)])
        live[:] = [span for span in live if span[2] > at]
    return Plan(tuple(steps), peak), [np.asarray(data.array) for _, data in graph.constants]
