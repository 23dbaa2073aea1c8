"""Turns a pair of graphs into a pair of funcs, so that they can be compared like any others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.spec.errors import Error
from refcomp.spec.expr import Buffer, Const, Load, Var
from refcomp.spec.graph import Data, Graph, trace
from refcomp.spec.ir import Body, For, Func, Store, nest, unique_names
from refcomp.spec.tensor import rebind


def as_funcs(graphs: Sequence[Graph]) -> tuple[list[Func], dict[int, np.ndarray]]:
    """Funcs whose parameters are the inputs, the outputs and the constants of all the graphs, and those constants."""
    counts = {(len(graph.inputs), len(graph.outputs)) for graph in graphs}
    if len(counts) > 1:
        raise Error("the graphs cannot be compared: they have different numbers of inputs or outputs")
    graphs = [graph.like(*trace(graph), keep=lambda origin: isinstance(origin.callee, Func)) for graph in graphs]
    shared: dict[Data, Buffer] = {}
    arrays = {}
    for data in dict.fromkeys(data for graph in graphs for _, data in graph.constants):
        buffer = next(buffer for graph in graphs for buffer, own in graph.constants if own == data)
        if data.array is None:
            raise Error(f"the contents of the constant {buffer.name} are not loaded")
        arrays[sum(*counts) + len(shared)] = data.array
        shared[data] = Buffer(f"constant {len(shared)}", tuple(map(Const, data.array.shape)), buffer.dtype)
    return [_chain(graph, shared) for graph in graphs], arrays


def _chain(graph: Graph, shared: dict[Data, Buffer]) -> Func:
    constants = {buffer: shared[data] for buffer, data in graph.constants}
    scratch: list[Buffer] = []
    body: Body = ()
    for at, node in enumerate(graph.nodes):
        func = node.callee
        assert isinstance(func, Func)
        names: dict[Any, Buffer] = {buffer: buffer.but(name=f"{buffer.name} of call {at}") for buffer in func.scratch}
        scratch += [*names.values(), *node.results]
        for param, buffer in zip(func.params, (*node.arguments, *node.results), strict=True):
            names[param] = constants.get(buffer, buffer)
        body += rebind(func.body, names)
    results = [
        buffer.but(name=f"output {name}") for buffer, name in zip(graph.outputs, graph.output_names, strict=True)
    ]
    for result, buffer in zip(results, graph.outputs, strict=True):
        loops = [For(Var(f"axis {axis}"), extent, ()) for axis, extent in enumerate(result.shape)]
        indices = tuple(loop.var for loop in loops)
        body += nest(loops, (Store(result, indices, Load(constants.get(buffer, buffer), indices)),))
    return unique_names(Func(graph.name, (*graph.inputs, *results, *shared.values()), body, tuple(scratch)))
