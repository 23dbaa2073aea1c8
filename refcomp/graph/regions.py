"""Cuts a graph at its control flow into basic blocks, so that the other passes see only straight-line graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from refcomp.graph.folding import live_part
from refcomp.spec.expr import Buffer, variables
from refcomp.spec.graph import CONTROL, Apply, Graph, mapped
from refcomp.spec.identifiers import Names
from refcomp.spec.tensor import Data


def has_control_flow(graph: Graph) -> bool:
    """Whether it branches, loops or binds a size."""
    return any(node.callee in CONTROL for node in graph.nodes)


def _block(graph: Graph, nodes: Sequence[Apply], outputs: Sequence[Buffer]) -> Graph:
    """The graph of those of `nodes` that `outputs` need. Whatever else they read is an input."""
    part, needed = live_part(graph, nodes, outputs)
    made = {y for node in part.nodes for y in node.results} | dict(part.constants).keys()
    inputs = tuple(x for x in needed if x not in made)
    input_names, output_names = (tuple(x.name for x in side) for side in (inputs, outputs))
    return Graph(graph.name, inputs, part.constants, part.nodes, part.outputs, input_names, output_names)


def _parts(graph: Graph) -> list[Graph | Apply]:
    """The basic blocks and the control nodes, in order.

    Work on constants alone belongs to no block. Each that reads it repeats it, so that it can be folded there.
    """
    known, shared, rest = {x for x, _ in graph.constants}, list[Apply](), list[Apply]()
    for node in graph.nodes:
        sized = variables([extent for y in node.results for extent in y.shape]) or node.sizes
        if fixed := known.issuperset(node.inputs) and node.callee not in CONTROL and not sized:
            known.update(node.results)
        (shared if fixed else rest).append(node)
    parts: list[Graph | Apply] = []
    live = dict.fromkeys(graph.outputs)  # what later parts read, found from the end
    for control, group in groupby(reversed(rest), lambda node: node.callee in CONTROL):
        nodes = list(group)
        if control:
            parts += nodes
        else:
            made = {y for node in nodes for y in node.results}
            parts.append(_block(graph, [*shared, *nodes[::-1]], [y for y in live if y in made]))
        live.update(dict.fromkeys(x for part in (nodes if control else parts[-1:]) for x in part.inputs))
    # The first block gives the constants that a control node or the caller takes directly.
    return [_block(graph, shared, [x for x in live if x in known]), *parts[::-1]]


class _Joiner:
    """Puts parts end to end, under fresh names. `values` has what stands for each tensor of the old graph."""

    def __init__(self, graph: Graph) -> None:
        self.fresh = Names([*(x.name for x in graph.inputs), *(var.name for var in (*graph.sizes, *graph.data_sizes))])
        self.values = {x: x for x in graph.inputs}
        self.constants: dict[Data, Buffer] = {}
        self.nodes: list[Apply] = []

    def add(self, nodes: Iterable[Apply], values: dict[Buffer, Buffer]) -> None:
        for node in nodes:
            results = tuple(y.but(name=self.fresh(y.name)) for y in node.results)
            self.nodes.append(Apply(node.callee, mapped(node.arguments, Buffer, values.__getitem__), results))
            values.update(zip(node.results, results, strict=True))

    def inline(self, old: Graph, new: Graph) -> None:
        inner = {x: self.values[outer] for x, outer in zip(new.inputs, old.inputs, strict=True)}
        for x, data in new.constants:
            inner[x] = self.constants.get(data) or self.constants.setdefault(data, x.but(name=self.fresh(x.name)))
        self.add(new.nodes, inner)
        self.values.update(zip(old.outputs, map(inner.__getitem__, new.outputs), strict=True))


def map_blocks(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with `change` applied to each basic block, in its regions too."""
    if not has_control_flow(graph):
        return change(graph)
    joiner = _Joiner(graph)
    for part in _parts(graph):
        if isinstance(part, Apply):
            arguments = mapped(part.arguments, Graph, lambda region: map_blocks(region, change))
            joiner.add([part.but(arguments=arguments)], joiner.values)
        elif part.outputs:
            joiner.inline(part, change(part) if part.nodes else part)
    constants = tuple((x, data) for data, x in joiner.constants.items())
    outputs = tuple(map(joiner.values.get, graph.outputs))
    return graph.but(constants=constants, nodes=tuple(joiner.nodes), outputs=outputs)
