"""Turns a pair of graphs into a pair of funcs, so that they can be compared like any others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.ops.summation import ordered
from refcomp.spec.data import Data
from refcomp.spec.expr import Buffer, Const, Load, Var
from refcomp.spec.graph import Graph, freeze, trace
from refcomp.spec.ir import Body, For, Func, Store, nest
from refcomp.spec.names import rebind, unique_names
from refcomp.support.errors import Error


def as_funcs(graphs: Sequence[Graph]) -> tuple[list[Func], dict[int, np.ndarray]]:
    """Funcs whose parameters are the inputs, the outputs and the constants of all the graphs, and those constants."""
    counts = {(len(graph.inputs), len(graph.outputs)) for graph in graphs}
    if len(counts) > 1:
        raise Error("the graphs cannot be compared: they have different numbers of inputs or outputs")
    graphs = [freeze(graph.name, *trace(graph), graph.input_names, graph.output_names, ordered) for graph in graphs]
    shared: dict[Data, Buffer] = {}
    arrays = {}
    for buffer, data in (pair for graph in graphs for pair in graph.constants):
        if data.array is None:
            raise Error(f"the contents of the constant {buffer.name} are not loaded")
        if data not in shared:
            arrays[sum(*counts) + len(shared)] = data.array
            shared[data] = Buffer(f"constant {len(shared)}", tuple(map(Const, data.array.shape)), buffer.dtype)
    return [_chain(graph, shared) for graph in graphs], arrays


def _chain(graph: Graph, shared: dict[Data, Buffer]) -> Func:
    """A graph of funcs as one. Its names have spaces, so that none of the funcs' own can clash with them."""
    tensors = (*graph.inputs, *(result for node in graph.nodes for result in node.results))
    homes = {tensor: tensor.but(name=f"tensor {tensor.name}") for tensor in tensors}
    homes |= {constant: shared[data] for constant, data in graph.constants}
    scratch = [homes[tensor] for tensor in tensors[len(graph.inputs) :]]
    body: Body = ()
    lowered = False
    for at, node in enumerate(graph.nodes):
        func = node.callee
        assert isinstance(func, Func)
        names: dict[Any, Buffer] = {buffer: buffer.but(name=f"{buffer.name} of call {at}") for buffer in func.scratch}
        scratch += names.values()
        names.update(zip(func.params, map(homes.__getitem__, node.inputs + node.results), strict=True))
        body, lowered = body + rebind(func.body, names), lowered or func.lowered
    results = [y.but(name=f"output {at} ({graph.output_names[at]})") for at, y in enumerate(graph.outputs)]
    for result, buffer in zip(results, graph.outputs, strict=True):
        loops = [For(Var(f"axis {axis}"), extent, ()) for axis, extent in enumerate(result.shape)]
        indices = tuple(loop.var for loop in loops)
        body += nest(loops, (Store(result, indices, Load(homes[buffer], indices)),))
    params = (*map(homes.__getitem__, graph.inputs), *results, *shared.values())
    return unique_names(Func(graph.name, params, body, tuple(scratch), lowered))
