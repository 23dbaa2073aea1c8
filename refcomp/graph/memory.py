"""Gives every tensor of a graph of kernels and views a place: an argument, a constant, or a span of one arena."""

from __future__ import annotations

from bisect import insort

import numpy as np

from refcomp.spec import ops
from refcomp.spec.access import footprint
from refcomp.spec.affine import Ranges, interval
from refcomp.spec.backend import ARENA_ALIGNMENT, Plan, Slot, Step
from refcomp.spec.expr import Buffer, Layout
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Func, fresh
from refcomp.spec.tensor import Tensor, make_func


def most_bytes(buffer: Buffer, ranges: Ranges | None = None) -> int:
    """The most memory that a buffer needs while its size parameters are in their ranges."""
    size = buffer.dtype.bytes
    for extent in buffer.shape if buffer.layout == Layout() else (footprint(buffer),):
        size *= max(interval(extent, ranges or {})[1], 0)
    return size


def _owners(graph: Graph) -> dict[Buffer, Buffer]:
    """For each tensor, the one whose memory it is: itself, unless it is a view."""
    owners = {buffer: buffer for buffer in (*graph.inputs, *(buffer for buffer, _ in graph.constants))}
    for node in graph.nodes:
        owners.update((y, y if isinstance(node.callee, Func) else owners[node.inputs[0]]) for y in node.results)
    return owners


def own_outputs(graph: Graph) -> Graph:
    """Copy each output whose memory is an input's, a constant's or another output's."""
    owners = _owners(graph)
    free = {result for node in graph.nodes for result in node.results}
    taken = {buffer.name for buffer in owners} | {n.callee.name for n in graph.nodes if isinstance(n.callee, Func)}
    nodes, outputs = list(graph.nodes), []
    for output in graph.outputs:
        if owners[output] not in free:
            taken.add(name := fresh("copy", taken))
            x = Tensor(output.shape, output.dtype, "x")
            y = ops.copy(x)
            nodes.append(Apply(make_func(name, [x, y], [y.stage]), (output,), (output.but(name=name),)))
        outputs.append(output if owners[output] in free else nodes[-1].results[0])
        free.discard(owners[output])
    return graph.but(nodes=tuple(nodes), outputs=tuple(outputs))


def plan_memory(graph: Graph, ranges: Ranges) -> tuple[Plan, list[np.ndarray]]:
    """The plan of a graph whose outputs own their memory, and its constants. Its arguments are inputs, then outputs.

    Each tensor takes the lowest span that is free from its kernel to its last reader.
    """
    owners = _owners(graph)
    slots = {owners[buffer]: Slot("argument", at) for at, buffer in enumerate(graph.inputs + graph.outputs)}
    slots |= {buffer: Slot("constant", at) for at, (buffer, _) in enumerate(graph.constants)}
    kernels = [(node, node.callee) for node in graph.nodes if isinstance(node.callee, Func)]
    last_use = {owners[buffer]: at for at, (node, _) in enumerate(kernels) for buffer in node.inputs}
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
        steps.append(Step(func, (*(slots[owners[buffer]] for buffer in node.inputs + node.results), *scratch)))
        peak = max([peak, *(high for _, high, _ in live)])
        live[:] = [span for span in live if span[2] > at]
    return Plan(tuple(steps), peak), [np.asarray(data.array) for _, data in graph.constants]
