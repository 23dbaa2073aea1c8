"""A whole ATen graph with its names, and the choice of the sizes that one graph of refcomp's covers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refcomp.frontend.torch.reading import Reading
from refcomp.frontend.torch.records import Block
from refcomp.graph.sizes import Extents, duck_sizes, narrowed, size_range, solve_sizes
from refcomp.graph.specialize import Entry, Feeds, History, Inputs, Specialization, TracedGuard, View
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Sizes
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import DEFAULT_BOUND, ZERO, Buffer, Const, Expr, Var, sizes_in, substitute
from refcomp.spec.graph import Graph, Program, freeze, resized
from refcomp.spec.identifiers import Names
from refcomp.spec.scalar import Undecided, as_dim, as_expr, as_shape
from refcomp.spec.tensor import Tensor


def _carrier(name: str, record: Buffer | Expr) -> Buffer:
    """The input that brings a tensor or a number. A size comes as the extent of an array with no elements."""
    if isinstance(record, Buffer):
        return record.but(name=name)
    return Buffer(name, (record, ZERO), BOOL) if sizes_in(record) else Buffer(name, (), record.dtype)


@dataclass(eq=False, repr=False)
class Model(Program, Entry):
    """Torch proves more about sizes than their ranges tell, such as that two lengths add up to less than a table's.

    Where an operator asks such a question, the ranges narrow until they answer it, and other sizes are read again.
    """

    block: Block
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...]
    traced: Sizes

    def __post_init__(self) -> None:
        self.inputs = tuple(map(_carrier, self.input_names, self.block.inputs))

    def __str__(self) -> str:
        return str(self.graph())

    @property
    def size_params(self) -> Sequence[Var]:
        return sizes_in([extent for x in self.inputs for extent in x.shape])

    def _read(self, sizes: Mapping[Var, Expr], taken: Sizes) -> Graph:
        inputs = [Tensor(as_shape(substitute(x.shape, sizes)), x.dtype, x.name) for x in self.inputs]
        pairs = zip(self.block.inputs, inputs, strict=True)
        given = [x.shape[0] if isinstance(record, Expr) and x.ndim else x for record, x in pairs]
        outputs = Reading(sizes, Names(taken)).block(self.block, given)
        names = [*self.output_names, *(f"check {at}" for at in range(len(self.output_names), len(outputs)))]
        return freeze("main", inputs, outputs, self.input_names, names).but(aliases=self.aliases).validated()

    def _around(self, sizes: Sizes, ranges: Sequence[Var]) -> Graph:
        """The graph for these sizes, and for as many within the `ranges` as give the same answers."""
        extents, keys = Extents(size_range, {}), [(var.name, 0) for var in ranges]
        extents.extents, extents.actual = dict(zip(keys, ranges, strict=True)), dict(sizes)
        while True:
            found = dict(zip(self.size_params, (as_expr(as_dim(extents.extents[key])) for key in keys), strict=True))
            try:
                return self._read(found, extents.actual)
            except Undecided as undecided:
                # Each layer may ask whether its keys are as long as its values, so answer that for all at once.
                if merged := duck_sizes(resized(self.inputs, found), extents.actual):
                    extents.extents = {key: substitute(extent, merged) for key, extent in extents.extents.items()}
                else:
                    extents.settle(undecided.question)

    def graph(self) -> Graph:
        """The graph for the sizes that torch traced with. If it does not cover all, `build` compiles this model."""
        graph = self._around(self.traced, self.size_params)
        covers = [x.shape for x in graph.inputs] == [Tensor.like(x).buffer.shape for x in self.inputs]
        return graph if covers else graph.but(model=self)

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        sizes = solve_sizes(self.inputs, [x.shape for x in inputs.arrays], self.size_params)
        return self._guarded(self._around(sizes, [narrowed(var, sizes) for var in self.size_params]), inputs)

    def covering(self) -> Specialization | None:
        """It leaves out the empty tensors, which are what most questions are about."""
        ranges = [var.but(least=max(var.least, 1)) for var in self.size_params]
        if any((var.bound or 0) >= DEFAULT_BOUND for var in ranges):
            return None
        graph = self._around(self.traced, ranges)
        return self._guarded(graph, Inputs(self.example())) if graph.sizes == tuple(ranges) else None

    def _guarded(self, graph: Graph, inputs: Inputs) -> Specialization:
        count = len(self.inputs)
        extents = Buffer("extents", tuple(extent for x in graph.inputs for extent in x.shape), INDEX)
        results = list(range(count, count + len(graph.outputs)))
        return Specialization(TracedGuard(extents, inputs.outline, [], {}), graph, range(count), results)

    def at(self, sizes: Sizes) -> Graph:
        return self._read({var: Const(sizes[var.name]) for var in self.size_params}, sizes)

    def accept(self, values: Mapping[str, object], view: View) -> Feeds:
        written = {name for _, name in self.aliases}
        return {x.name: view(x.name, values[x.name], x.dtype, x.name in written) for x in self.inputs}

    def zeros(self, sizes: Sizes) -> Feeds:
        return {x.name: np.broadcast_to(np.zeros((), x.dtype.numpy), shape_at(x, sizes)) for x in self.inputs}

    def example(self) -> Feeds:
        return self.zeros(self.traced)

    def interface(self) -> Graph:
        return self.graph().but(inputs=self.inputs, constants=(), nodes=(), model=None)
