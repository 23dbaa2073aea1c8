"""Turns a pair of graphs into a pair of funcs, so that they can be compared like any others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from refcomp.ops.summation import ordered
from refcomp.spec.affine import greatest
from refcomp.spec.expr import Buffer, Const, Expr, Load, Var, op, substitute, variables
from refcomp.spec.graph import BIND_SIZE, BRANCH, LOOP, Apply, Graph, freeze, mapped, trace
from refcomp.spec.ir import Assert, Body, For, Func, If, Let, Store, While, allocated, nest
from refcomp.spec.names import rebind, unique_names
from refcomp.spec.tensor import Data
from refcomp.support.errors import Error


def _expanded(graph: Graph) -> Graph:
    """A graph, and each of its regions, with a func in place of each stage of an operator."""
    graph = freeze(graph.name, *trace(graph), graph.input_names, graph.output_names, ordered)
    return graph.but(nodes=tuple(x.but(arguments=mapped(x.arguments, Graph, _expanded)) for x in graph.nodes))


def _constants(graph: Graph) -> list[tuple[Buffer, Data]]:
    return [pair for each in (graph, *(x for node in graph.walk() for x in node.regions)) for pair in each.constants]


def as_funcs(graphs: Sequence[Graph]) -> tuple[list[Func], dict[int, np.ndarray]]:
    """Funcs whose parameters are the inputs, the outputs and the constants of all the graphs, and those constants."""
    counts = {(len(graph.inputs), len(graph.outputs)) for graph in graphs}
    if len(counts) > 1:
        raise Error("the graphs cannot be compared: they have different numbers of inputs or outputs")
    graphs = list(map(_expanded, graphs))
    shared: dict[Data, Buffer] = {}
    arrays = {}
    for buffer, data in (pair for graph in graphs for pair in _constants(graph)):
        if data.array is None:
            raise Error(f"the contents of the constant {buffer.name} are not loaded")
        if data not in shared:
            arrays[sum(*counts) + len(shared)] = data.array
            shared[data] = Buffer(f"constant {len(shared)}", tuple(map(Const, data.array.shape)), buffer.dtype)
    return [_Inliner(graph, shared).func for graph in graphs], arrays


class _Inliner:
    """A graph of funcs as one func. Its names have spaces, so that none of the funcs' own can clash with them.

    A size from the data becomes a plain variable, and a buffer whose shape has one gets room for its bound.
    """

    def __init__(self, graph: Graph, constants: Mapping[Data, Buffer]) -> None:
        self.constants, self.scratch, self.calls = constants, list[Buffer](), count()
        self.sizes = {size: Var(f"size {size.name}") for size in graph.data_sizes}
        inputs = [x.but(name=f"tensor {x.name}") for x in graph.inputs]
        outputs = [self.roomy(y, f"output {at} ({graph.output_names[at]})") for at, y in enumerate(graph.outputs)]
        body, lowered = self.graph(graph, inputs, outputs, ""), any(func.lowered for func in graph.funcs)
        params = (*inputs, *outputs, *constants.values())
        self.func = unique_names(Func(graph.name, params, body, tuple(self.scratch), lowered))

    def roomy(self, buffer: Buffer, name: str) -> Buffer:
        shape = (Const(greatest(n, {})) if variables(n) & self.sizes.keys() else n for n in buffer.shape)
        return buffer.but(name=name, shape=tuple(shape))

    def new(self, buffer: Buffer, name: str) -> Buffer:
        self.scratch.append(self.roomy(buffer, name))
        return self.scratch[-1]

    def copies(self, targets: Sequence[Buffer], sources: Sequence[Buffer], likes: Sequence[Buffer]) -> Body:
        body: Body = ()
        for target, source, like in zip(targets, sources, likes, strict=True):
            loops = [For(Var(f"axis {at}"), n, ()) for at, n in enumerate(substitute(like.shape, self.sizes))]
            indices = tuple(loop.var for loop in loops)
            body += nest(loops, (Store(target, indices, Load(source, indices)),))
        return body

    def node(self, node: Apply, inputs: list[Buffer], results: list[Buffer]) -> Body:
        where = f" of call {next(self.calls)}"
        aliases = node.aliases.items()
        body = sum((self.copies([results[y]], [inputs[x]], [node.results[y]]) for y, x in aliases), ())
        if isinstance(func := node.callee, Func):
            homes = {x: self.new(x, x.name + where) for x in func.scratch}
            homes |= {x: self.roomy(x, x.name) for x in allocated(func)}
            homes.update(zip(func.params, inputs + results, strict=True))
            return body + rebind(substitute(func.body, self.sizes), homes)
        if func == BRANCH:
            then, otherwise = (self.graph(x, inputs[1:], results, f" in {x.name}{where}") for x in node.regions)
            return (If(inputs[0][()], then, otherwise),)
        if func == LOOP:
            following = [self.new(y, f"next {y.name}{where}") for y in node.results]
            trip = self.graph(node.regions[0], results + inputs[len(results) :], following, where)
            return (*body, While(results[0][()], trip + self.copies(results, following, node.results)))
        size, value = node.arguments[1], inputs[0][()]
        check = Assert(op("and", value >= size.least, value <= size.bound), f"{size.name} is outside its range")
        return (check, *self.copies(results, inputs, node.results))

    def graph(self, graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer], where: str) -> Body:
        homes = dict(zip(graph.inputs, inputs, strict=True)) | {x: self.constants[data] for x, data in graph.constants}
        homes |= {y: self.new(y, f"tensor {y.name}{where}") for node in graph.nodes for y in node.results}
        parts = [self.node(x, [*map(homes.__getitem__, x.inputs)], [homes[y] for y in x.results]) for x in graph.nodes]
        body = self.copies(outputs, [homes[y] for y in graph.outputs], graph.outputs)
        for node, part in zip(reversed(graph.nodes), reversed(parts), strict=True):
            if node.callee == BIND_SIZE:  # its value holds in all that follows
                size = node.arguments[1]
                value: Expr = op("min", op("max", homes[node.results[0]][()], size.least), size.bound)
                body = (Let(self.sizes[size], value, body),)
            body = part + body
        return body
