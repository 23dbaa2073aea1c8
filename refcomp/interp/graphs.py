"""The definition of what a graph of kernels means: values in, values out, with no memory plan and nothing in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Sizes
from refcomp.spec.graph import BIND_SIZE, BRANCH, LOOP, Apply, Graph
from refcomp.spec.ir import Func
from refcomp.support.errors import Trap

RunKernel = Callable[[Apply, Func, list[np.ndarray], Sizes], None]
"""Runs a call's func on an array for each of its parameters."""


def evaluate(graph: Graph, inputs: Sequence[np.ndarray], sizes: Sizes, run: RunKernel) -> list[np.ndarray]:
    """The outputs of a graph whose calls are funcs, reshapes and control flow."""
    sizes = dict(sizes)
    values = {buffer: np.asarray(data.array) for buffer, data in graph.constants}
    values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arrays = [values[x] for x in node.inputs]
        if isinstance(node.callee, Func):
            results = [np.zeros(shape_at(y, sizes), y.dtype.numpy) for y in node.results]
            for y, x in node.aliases.items():
                results[y][...] = arrays[x]
            run(node, node.callee, arrays + results, sizes)
        elif node.callee == BRANCH:
            then, otherwise = node.regions
            results = evaluate(then if arrays[0] else otherwise, arrays[1:], sizes, run)
        elif node.callee == LOOP:
            results, operands = arrays[: len(node.results)], arrays[len(node.results) :]
            while results[0]:
                results = evaluate(node.regions[0], results + operands, sizes, run)
        elif node.callee == BIND_SIZE:
            size, results = node.arguments[1], arrays
            if not size.least <= arrays[0] <= size.bound:
                raise Trap.size(size.name, int(arrays[0]), size.least, size.bound)
            sizes[size.name] = int(arrays[0])
        else:
            results = [arrays[0].reshape(shape_at(node.results[0], sizes))]
        values.update(zip(node.results, results, strict=True))
    return [values[y] for y in graph.outputs]
