"""Cuts an ATen graph into regions for refcomp to compile, and the nodes between them, which torch runs.

Views, constants and arithmetic on sizes *float*: they belong to no region, and are repeated wherever they are read. So
a view that leaves a region is made by torch from its base, and aliases what it does in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from refcomp.compat.torch.layouts import is_dense
from refcomp.frontend.torch import refusal

aten = torch.ops.aten
_NO_ARITHMETIC = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided),
    *(aten.clone, aten.copy, aten.copy_, aten.lift_fresh_copy, aten._local_scalar_dense, aten.set_, aten.resize_),
    *(aten.as_strided_copy, aten.as_strided_scatter),
    *(aten._assert_async, aten._assert_scalar, aten._assert_tensor_metadata),
    *(aten.sym_constrain_range, aten.sym_constrain_range_for_size),
}
CONTROL_FLOW = {"cond", "while_loop", "invoke_subgraph"}
"""The higher-order operators that only call their subgraphs."""


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The fake tensors that a node gives."""
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _is_scalar(node: Node) -> bool:
    """Whether it is arithmetic on Python's numbers, or asks a tensor for a size."""
    is_number = isinstance(node.meta.get("val"), (*torch.types.py_sym_types, int, float))
    return is_number and (not any(map(tensors_of, node.all_input_nodes)) or str(node.target).startswith("aten.sym_"))


def computes(node: Node) -> bool:
    """Whether it does more than allocate, copy, make a view, check a claim or call a subgraph."""
    packet, name = getattr(node.target, "overloadpacket", None), getattr(node.target, "__name__", "")
    if packet is aten._to_copy:
        return tensors_of(node)[0].dtype != tensors_of(node.all_input_nodes[0])[0].dtype
    moves = packet in _NO_ARITHMETIC or node.target is operator.getitem or _is_view(node)
    return node.op == "call_function" and not (moves or name in CONTROL_FLOW or _is_scalar(node))


def _devices(node: Node) -> set[torch.device]:
    """Where a node's tensors are. As in torch, a scalar on the CPU goes with any device."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    return {x.device for x in tensors if x.ndim or x.device.type != "cpu"}


def _obstacle(node: Node) -> str | None:
    if _mutates(node):
        return f"{node.target}: it works in place"
    devices = _devices(node)
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        return f"{node.target}: it has tensors on {' and '.join(sorted(map(str, devices)))}"
    if any(x.layout is not torch.strided for each in (node, *node.all_input_nodes) for x in tensors_of(each)):
        return f"{node.target}: it has a tensor that is not strided"
    return refusal(node)


@dataclass(eq=False)
class Region:
    """Nodes that become one call. `updates` has the new value of each input that it overwrites."""

    device: torch.device | None = None
    nodes: list[Node] = field(default_factory=list)
    updates: dict[Node, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class Cut:
    """A region as a graph of its own, whose placeholders stand for `inputs`. The first few are `weights`.

    After the results that others read, it returns the new value of each input whose position is in `updated`.
    """

    module: GraphModule
    inputs: list[Node]
    weights: int
    updated: list[int]
    device: torch.device


class Partition:
    """`steps` are the regions and torch's nodes in an order that they can run in.

    `lacking` says, for each node that torch has to compute, why refcomp does not.
    """

    def __init__(self, module: GraphModule, weights: Container[Node]) -> None:
        self.module, self.weights, self.steps = module, weights, list[Region | Node]()
        self.lacking: dict[Node, str] = {}
        self._homes: dict[Node, Region] = {}
        self._floating: dict[Node, list[Node]] = {}
        """For each node that floats, those that it comes from and that do not."""
        self._aliased: set[Node] = set()
        """The tensors that torch makes a view of, which a region may get as another input."""
        self._open = Region()
        for node in module.graph.nodes:
            self._place(node)

    def _sources(self, nodes: Iterable[Node]) -> list[Node]:
        return list(dict.fromkeys(source for x in nodes for source in self._floating.get(x, [x])))

    def _close(self) -> None:
        self.steps += [self._open] * bool(self._open.nodes)
        self._open = Region()

    def _place(self, node: Node) -> None:
        inputs, is_call = node.all_input_nodes, node.op == "call_function"
        picks = node.target is operator.getitem
        if node.op == "get_attr" or (picks and inputs[0] in self._floating):
            self._floating[node] = self._sources(inputs)
        elif picks and (region := self._homes.get(inputs[0])):
            self._join(node, region)
        elif self._is_update(node):
            self._open.updates[node.args[0]] = node.args[1]
            self._floating[node] = [node.args[0]]
        elif not is_call or picks:
            self._leave(node)
        elif obstacle := _obstacle(node):
            self.lacking |= {node: obstacle} if computes(node) else {}
            self._leave(node)
        elif _is_view(node) or _is_scalar(node):
            self._floating[node] = self._sources(inputs)
        elif not tensors_of(node) and node.meta.get("val") is not None:  # as `item` does, it gives Python a number
            self._leave(node)
        else:
            device = next(iter(_devices(node)), self._open.device)
            if self._open.device not in (None, device):
                self._close()
            self._open.device = device
            self._join(node, self._open)

    def _join(self, node: Node, region: Region) -> None:
        region.nodes.append(node)
        self._homes[node] = region

    def _leave(self, node: Node) -> None:
        """Torch runs it: ahead of the open region if it can, so that one goes on."""
        sources = self._sources(node.all_input_nodes)
        self._aliased.update(sources if _is_view(node) else ())
        waits = any(self._homes.get(x) is self._open for x in sources)
        if waits or node.op == "output" or _mutates(node):
            self._close()
        self.steps.append(node)

    def _is_update(self, node: Node) -> bool:
        """Whether it is one of the `copy_`s that end a functional graph, and the open region can write in its place."""
        if node.target is not aten.copy_.default or node.users:
            return False
        target, value = node.args[:2]
        (old,), (new,) = tensors_of(target), tensors_of(value)
        is_own = {self._homes.get(x) for x in self._sources([value])} == {self._open}
        alike = (old.dtype, old.device, str(old.shape)) == (new.dtype, new.device, str(new.shape))
        is_free = target.op == "placeholder" and target not in self._aliased and target not in self._open.updates
        return is_own and alike and is_free and is_dense(old) and self._is_last_read(node)

    def _is_last_read(self, update: Node) -> bool:
        """Whether no later copy reads the old value of the input that this one overwrites."""
        later = update.next
        while later.op != "output":
            if update.args[0] in self._sources(later.all_input_nodes):
                return False
            later = later.next
        return True

    def _copier(self, graph: Graph, known: dict[Node, Node]) -> Callable[[Node], Node]:
        """Gives a node's counterpart in `graph`, and adds it first if it floats."""

        def copy(node: Node) -> Node:
            if node not in known:
                known[node] = graph.node_copy(node, copy)
            return known[node]

        return copy

    def _results(self, region: Region) -> list[Node]:
        def escapes(node: Node) -> bool:
            users = (x for x in node.users if x.target is not aten.copy_.default or x not in self._floating)
            return any(escapes(x) if x in self._floating else self._homes.get(x) is not region for x in users)

        return list(filter(escapes, region.nodes))

    def _symbol_sources(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """The graph's integer arguments that some nodes' shapes depend on."""
        symbols = {s for node in nodes for x in tensors_of(node) for n in x.shape for s in _symbols(n)}
        return (x for x in self.module.graph.find_nodes(op="placeholder") if symbols & _symbols(x.meta.get("val")))

    def _cut(self, region: Region, results: list[Node]) -> Cut:
        device = region.device or torch.device("cpu")
        read = self._sources([*(x for node in region.nodes for x in node.all_input_nodes), *region.updates])
        inputs = [x for x in read if self._homes.get(x) is not region]
        sizes = list(self._symbol_sources([*inputs, *region.nodes]))
        weights = [x for x in inputs if x in self.weights and tensors_of(x)[0].device == device]
        inputs = list(dict.fromkeys([*weights, *inputs, *sizes]))
        graph, known = Graph(), dict[Node, Node]()
        for node in inputs:
            known[node] = graph.placeholder(node.name)
            known[node].meta = dict(node.meta)
        for node in sizes:  # the reader takes only the numbers that something reads
            graph.call_function(operator.pos, (known[node],)).meta = dict(node.meta)
        copy = self._copier(graph, known)
        for node in region.nodes:
            copy(node)
        graph.output(tuple(map(copy, [*results, *region.updates.values()])))
        updated = list(map(inputs.index, region.updates))
        return Cut(GraphModule(self.module, graph), inputs, len(weights), updated, device)

    def assemble(self, compile: Callable[[Cut], Callable[..., object]]) -> GraphModule:
        """The whole graph, in which each region is a call of what `compile` makes of it."""
        graph, known = Graph(), dict[Node, Node]()
        copy = self._copier(graph, known)
        for step in self.steps:
            if isinstance(step, Node):
                copy(step)
            else:
                cut = self._cut(step, results := self._results(step))
                call = graph.call_function(compile(cut), tuple(map(copy, cut.inputs)))
                known |= {y: graph.call_function(operator.getitem, (call, at)) for at, y in enumerate(results)}
        return GraphModule(self.module, graph)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _symbols(size: object) -> set[object]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
