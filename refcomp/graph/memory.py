"""Gives every tensor of a graph of kernels and views a place: an argument, a constant, or a span of one arena."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from refcomp import ops
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import Ranges
from refcomp.spec.backend import ARENA_ALIGNMENT, Plan, Slot, Step
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Func
from refcomp.spec.scalar import as_shape
from refcomp.spec.tensor import Tensor, make_func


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
            y = ops.copy(x := Tensor(as_shape(output.shape), output.dtype, "x"))
            outputs[at] = output.but(name=names("copied"))
            nodes.append(Apply(make_func(names("copy"), [x, y], [y.stage], "xy"), (output,), (outputs[at],)))
        free.discard(owner(output))
    return graph.but(nodes=tuple(nodes), outputs=tuple(outputs))


def _pack(sizes: Mapping[Any, int], lives: Mapping[Any, range]) -> dict[Any, int]:
    """Where each tensor starts. From the largest down, each takes the lowest span that is free in all its steps."""
    keys = sorted(sizes, key=sizes.__getitem__, reverse=True)
    first, end = np.array([(lives[key].start, lives[key].stop) for key in keys]).reshape(-1, 2).T
    low, high = np.zeros((2, len(keys)), np.int64 if sum(sizes.values()) < 2**63 else object)
    for at, key in enumerate(keys):
        (others,) = np.nonzero((first[:at] < end[at]) & (end[:at] > first[at]))
        others = others[np.argsort(low[others], kind="stable")]
        starts = np.concatenate([[0], np.maximum.accumulate(high[others])])
        low[at] = starts[np.argmax(np.append(starts[:-1] + sizes[key] <= low[others], True))]
        high[at] = low[at] + sizes[key]
    return dict(zip(keys, map(int, low), strict=True))


def plan_memory(graph: Graph, ranges: Ranges, alignment: int = ARENA_ALIGNMENT) -> tuple[Plan, list[np.ndarray]]:
    """The plan of a graph whose outputs own their memory, and its constants. Its arguments are inputs, then outputs."""
    owner = _owners(graph)
    slots: dict[Any, Slot] = {
        owner(buffer): Slot("argument", at) for at, buffer in enumerate(graph.inputs + graph.outputs)
    }
    slots |= {buffer: Slot("constant", at) for at, (buffer, _) in enumerate(graph.constants)}
    kernels = [(node, node.callee) for node in graph.nodes if isinstance(node.callee, Func)]
    last_use = {owner(buffer): at for at, (node, _) in enumerate(kernels) for buffer in node.inputs}
    lives: dict[Any, tuple[Buffer, range]] = {}
    for at, (node, func) in enumerate(kernels):
        lives.update((y, (y, range(at, last_use.get(y, at) + 1))) for y in node.results if y not in slots)
        lives.update(((at, buffer), (buffer, range(at, at + 1))) for buffer in func.scratch)
    sizes = {key: -(-footprint(buffer, ranges) // alignment) * alignment for key, (buffer, _) in lives.items()}
    starts = _pack(sizes, {key: during for key, (_, during) in lives.items()})
    slots |= {key: Slot("arena", start) for key, start in starts.items()}
    steps = []
    for at, (node, func) in enumerate(kernels):
        keys = [*map(owner, node.inputs + node.results), *((at, buffer) for buffer in func.scratch)]
        steps.append(Step(func, tuple(slots[key] for key in keys)))
    peak = max((start + sizes[key] for key, start in starts.items()), default=0)
    return Plan(tuple(steps), peak), [np.asarray(data.array) for _, data in graph.constants]
