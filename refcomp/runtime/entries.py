"""How a func and a graph take their arguments. A model brings its own `Entry`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral

import numpy as np

from refcomp.graph.sizes import around, narrowed, size_range, solve_sizes
from refcomp.graph.specialize import Entry, Feeds, History, Inputs, Specialization, View
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Sizes
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Var
from refcomp.spec.graph import Graph
from refcomp.spec.identifiers import identifier
from refcomp.spec.ir import Func
from refcomp.support.errors import Error

_SIZE = "size "  # before the name of a size among the feeds. No parameter's name has a space


@lru_cache(maxsize=1024)
def _solved(params: tuple[Buffer, ...], sizes: tuple[Var, ...], *given: tuple[str, tuple[int, ...] | int]) -> Sizes:
    found = dict(given)
    buffers = [param for param in params if param.name in found]
    shapes = [shape for param in buffers if isinstance(shape := found[param.name], tuple)]
    named = {name.removeprefix(_SIZE): size for name, size in given if isinstance(size, int)}
    return solve_sizes(buffers, shapes, sizes, named)


@dataclass(frozen=True)
class _Declared:
    """A guard that refuses shapes which do not fit the declared ones, and accepts the sizes that are in `ranges`."""

    params: tuple[Buffer, ...]
    declared: tuple[Var, ...]
    names: tuple[str, ...]
    ranges: tuple[Var, ...] = ()
    by_shapes = True

    def sizes(self, inputs: Inputs) -> Sizes | None:
        if tuple(inputs.feeds) != self.names:
            return None
        pairs = zip(self.names, inputs.arrays, strict=True)
        given = ((name, x.item() if x.dtype.hasobject else x.shape) for name, x in pairs)
        sizes = _solved(self.params, self.declared, *given)
        return sizes if all(var.least <= sizes[var.name] <= (var.bound or 0) for var in self.ranges) else None


class FuncEntry(Entry):
    """Parameters go by position or name, and outputs may be left out. A size that no shape decides goes by name."""

    eager = True

    def __init__(self, func: Func) -> None:
        self.func = func
        self.output_names = tuple(param.name for param in func.outputs)
        self.input_names = tuple(param.name for param in func.params if param not in func.outputs)
        self._names = [param.name for param in func.params]

    @property
    def signature(self) -> str:
        return f"{self.func.name}({', '.join(self._names)})"

    size_params = property(lambda self: self.func.sizes)

    def interface(self) -> Func:
        return self.func

    def _usage(self) -> str:
        outputs = f", of which {', '.join(self.output_names)} may be left out" * bool(self.output_names)
        return f"({', '.join(self._names)}){outputs}"

    def bind(self, args: Sequence[object], named: Mapping[str, object]) -> dict[str, object]:
        func, named = self.func, {identifier(name): value for name, value in named.items()}
        values = {name: named.pop(name) for name in self._names if name in named}
        free = [name for name in self._names if name not in values]
        for name in reversed(self.output_names):  # the last outputs are the ones that are left out
            if len(free) > len(args) and name in free:
                free.remove(name)
        for name, value in named.items():
            if all(name != var.name for var in func.sizes):
                raise Error(f"{func.name} has no parameter {name}; it takes {self._usage()}")
            if not isinstance(value, Integral):
                raise Error(f"the size {name} must be an integer, not {type(value).__name__}")
        if len(free) != len(args):
            count = len(args) + len(values)
            raise Error(f"{func.name} takes {self._usage()}, but got {count} argument{'s' * (count != 1)}")
        for name in self._names[: self._names.index(free[-1]) if free else 0]:
            if name in values and name in self.input_names:
                raise Error(f"{func.name} got {name} twice")
        return values | dict(zip(free, args, strict=True)) | {_SIZE + name: size for name, size in named.items()}

    def accept(self, values: Mapping[str, object], view: View) -> Feeds:
        given = (param for param in self.func.params if param.name in values)
        arrays = {x.name: view(x.name, values[x.name], x.dtype, x.name in self.output_names) for x in given}
        sizes = {name: size for name, size in values.items() if name.startswith(_SIZE) and isinstance(size, Integral)}
        # A scalar parameter gives the size of its name, where no extent is just that size.
        extents = {extent for x in self.func.params if x.name in arrays for extent in x.shape}
        for var in self.func.sizes:
            scalar = arrays.get(var.name)
            if var not in extents and type(scalar) is np.ndarray and not scalar.shape and scalar.dtype.kind in "iu":
                sizes.setdefault(_SIZE + var.name, scalar.item())
        return arrays | {name: np.array(int(size), object) for name, size in sizes.items()}

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        places = {name: at for at, name in enumerate(inputs.feeds)}
        guard = _Declared(self.func.params, self.func.sizes, tuple(places))
        results = range(len(places), len(places) + len(self.output_names))
        return Specialization(guard, self.func, list(map(places.get, self._names)), list(results))


class GraphEntry(Entry):
    """One specialisation for each range of the sizes. Lowered kernels are fixed, so a graph of those has one in all."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.input_names, self.output_names = graph, graph.input_names, graph.output_names
        self._inputs = tuple(x.but(name=name) for x, name in zip(graph.inputs, self.input_names, strict=True))
        self._written = {name for _, name in graph.aliases}
        self._lowered = any(func.lowered for func in graph.funcs)
        self.eager = self._lowered or all(size_range(var.least)[1] >= (var.bound or 0) for var in graph.sizes)

    size_params = property(lambda self: self.graph.sizes)

    def interface(self) -> Graph:
        return self.graph.but(constants=(), nodes=())

    def zeros(self, sizes: Sizes) -> Feeds:
        return {x.name: np.broadcast_to(np.zeros((), x.dtype.numpy), shape_at(x, sizes)) for x in self._inputs}

    def covering(self) -> Specialization | None:
        bounded = all((var.bound or 0) < DEFAULT_BOUND for var in self.graph.sizes)
        return self._of(self.graph, ()) if bounded and not self.eager else None

    def _of(self, graph: Graph, ranges: tuple[Var, ...]) -> Specialization:
        guard, count = _Declared(self._inputs, self.graph.sizes, self.input_names, ranges), len(self._inputs)
        return Specialization(guard, graph, range(count), list(range(count, count + len(graph.outputs))))

    def accept(self, values: Mapping[str, object], view: View) -> Feeds:
        return {x.name: view(x.name, values[x.name], x.dtype, x.name in self._written) for x in self._inputs}

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        graph, whole = self.graph, self._of(self.graph, ())
        sizes = whole.guard.sizes(inputs) or {var.name: max(var.least, min(2, var.bound or 0)) for var in graph.sizes}
        return (
            whole if self._lowered else self._of(around(graph, sizes), tuple(narrowed(x, sizes) for x in graph.sizes))
        )
