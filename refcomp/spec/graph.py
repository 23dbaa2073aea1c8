"""The graph IR: calls of operators and funcs, in static single assignment form.

A graph is immutable. It is built and rewritten as tensors that remember their calls: `freeze` turns those into a graph,
and `trace` turns a graph back into them.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from refcomp.spec.expr import Buffer, Expr, Var, sizes_in, substitute, variables
from refcomp.spec.identifiers import Names, identifier
from refcomp.spec.ir import Func, allocated, loaded
from refcomp.spec.names import rebind
from refcomp.spec.node import Node, Standalone, sweep, text_of
from refcomp.spec.scalar import Dim, Scalar, as_dim, as_shape
from refcomp.spec.tensor import (
    OPERATORS,
    Data,
    DataSize,
    Origin,
    Stage,
    Tensor,
    constant,
    in_order,
    make_func,
    type_text,
)
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments

T = TypeVar("T")
Callee = TypeVar("Callee", Func, "Graph")
Tensors = Tensor | Sequence[Tensor] | Mapping[str, object]
BRANCH, LOOP, BIND_SIZE = CONTROL = ("branch", "loop", "bind_size")
"""The operators of `ops.control`. They have no loops of their own, and the plan carries them out."""
ALIASES = "aliases"
"""A func's annotation `(result, argument, ...)`: in a graph, that result starts with the contents of that argument."""


def mapped(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to everything of one kind, through nested tuples and lists."""
    if isinstance(value, kind):
        return change(value)
    return type(value)([mapped(part, kind, change) for part in value]) if type(value) in (tuple, list) else value


def leaves(value: object, kind: type[T]) -> list[T]:
    """Everything of one kind in nested tuples and lists."""
    if not isinstance(value, tuple | list) or type(value) not in (tuple, list):
        return [value] if isinstance(value, kind) else []
    found: list[T] = []
    for part in value:
        if isinstance(part, kind):
            found.append(part)
        elif type(part) in (tuple, list):
            found += leaves(part, kind)
    return found


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """A call. An operator, given by name, takes `arguments`. A func's parameters are `arguments` and then `results`."""

    callee: str | Func
    arguments: tuple[Any, ...]
    results: tuple[Buffer, ...]

    def _key(self) -> tuple[Any, ...]:
        return self.callee, mapped(self.arguments, float, float.hex), self.results

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        """The tensors among the arguments."""
        return tuple(leaves(self.arguments, Buffer))

    @property
    def sizes(self) -> list[Var]:
        """The size parameters that it uses, apart from those in its tensors' shapes."""
        return _sizes_used(self.callee, self.arguments)

    @property
    def regions(self) -> list[Graph]:
        """The graphs among the arguments. Each is closed: it reads only its own inputs and constants."""
        return [argument for argument in self.arguments if isinstance(argument, Graph)]

    @property
    def aliases(self) -> dict[int, int]:
        """For each result that starts with an input's contents, the position of that input.

        This says nothing about storage. The memory plan lets the two share it once nothing reads the old value later.
        """
        if not isinstance(func := self.callee, Func):
            return {at: at for at in range(len(self.results))} if func == LOOP else {}
        places = {param.name: at for at, param in enumerate(func.params)}
        return {places[y] - len(self.arguments): places[x] for y, x in aliases_of(func).items()}


def aliases_of(func: Func) -> dict[str, str]:
    """The name of the argument that each aliased result starts as."""
    names = func.annotation(ALIASES, ())
    if not isinstance(names, tuple) or len(names) % 2:
        raise InvalidProgram(f"the aliases of {func.name} must be pairs of a result and an argument, not {names!r}")
    return dict(zip(names[::2], names[1::2], strict=True))


def _sizes_used(callee: object, arguments: Sequence[object]) -> list[Var]:
    if isinstance(callee, Func):
        return list(callee.sizes)
    used = list(variables([*leaves(arguments, Expr), *(x.expr for x in leaves(arguments, Scalar))]))
    return used + [size for region in leaves(arguments, Graph) for size in region.sizes]


class Program(Standalone):
    """What `build` takes besides a func: a graph, or a model that gives a graph once its inputs are known."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Graph(Node, Program):
    """Calls in order, each defining its results once. Callers know the inputs and outputs by any names they like.

    Each of `aliases` names an output and an input: a call stores that output in the caller's array for that input.
    A graph read from a `model` may cover fewer sizes than the model does, so `build` compiles the model instead.
    """

    name: str
    inputs: tuple[Buffer, ...]
    constants: tuple[tuple[Buffer, Data], ...]
    nodes: tuple[Apply, ...]
    outputs: tuple[Buffer, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...] = ()
    model: Program | None = None

    def _key(self) -> tuple[Any, ...]:
        return self._fields()[:-1]

    __str__ = text_of

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The size parameters that must have values before it runs, by name."""
        free, bound = set(variables([extent for buffer in self.inputs for extent in buffer.shape])), set()
        for node in self.nodes:
            if node.callee == BIND_SIZE:
                bound.add(node.arguments[1])
            free.update(size for size in node.sizes if size not in bound)
        return tuple(sorted(free, key=lambda var: var.name))

    @property
    def data_sizes(self) -> list[Var]:
        """The size parameters that get their values as it runs, here or in a region."""
        return [node.arguments[1] for node in self.walk() if node.callee == BIND_SIZE]

    @property
    def in_place(self) -> dict[int, int]:
        """`aliases` by position."""
        return {self.output_names.index(y): self.input_names.index(x) for y, x in self.aliases}

    def walk(self) -> Iterator[Apply]:
        """Every call, and after each those in its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    @property
    def funcs(self) -> list[Func]:
        """The distinct funcs that it or a region calls."""
        return list(dict.fromkeys(node.callee for node in self.walk() if isinstance(node.callee, Func)))

    def with_funcs(self, changes: Mapping[Func, Func]) -> Graph:
        """The graph with some funcs replaced in its own calls."""
        changed = (
            x.but(callee=changes.get(x.callee, x.callee)) if isinstance(x.callee, Func) else x for x in self.nodes
        )
        return self.but(nodes=tuple(changed)) if changes else self

    def validated(self) -> Graph:
        """The graph itself, unless its sizes or aliases break a rule."""
        names = [size.name for size in (*self.sizes, *self.data_sizes)]
        if len(set(names)) < len(names):
            raise InvalidProgram(f"each size needs a name of its own, and one value before its first use: {names}")
        inputs, outputs = (dict(zip(*side, strict=True)) for side in self._sides())
        for y, x in self.aliases:
            if y not in outputs or x not in inputs or outputs[y] != inputs[x].but(name=outputs[y].name):
                raise InvalidProgram(f"an alias needs an output and an input of one type, and {y!r} and {x!r} are not")
        if any(len(set(side)) < len(side) for side in zip(*self.aliases, strict=True)):
            raise InvalidProgram(f"an input or an output is in two aliases: {self.aliases}")
        return self

    def _sides(self) -> list[tuple[tuple[str, ...], tuple[Buffer, ...]]]:
        return [(self.input_names, self.inputs), (self.output_names, self.outputs)]

    @staticmethod
    @check_arguments
    @default_floats()
    def of(inputs: Tensors, outputs: Tensors, name: str = "main", aliases: Mapping[str, str] | None = None) -> Graph:
        """The graph that computes `outputs` from `inputs`. Each is a tensor, a list of them, or a dict by name.

        `aliases` gives, for the name of an output, the input that it is to replace in place.
        """
        (input_names, sources), (output_names, results) = _named(inputs, "inputs"), _named(outputs, "outputs")
        if len(set(input_names)) < len(sources) or len(set(sources)) < len(sources) or any(x.constant for x in sources):
            raise InvalidProgram(f"a graph's inputs must be distinct placeholders with distinct names: {input_names}")
        graph = freeze(name, sources, results, input_names, output_names)
        given = variables([extent for buffer in graph.inputs for extent in buffer.shape])
        if not results or not given >= set(graph.sizes):
            raise InvalidProgram(
                "a graph needs an output, and each size needs a name of its own and an input that has it"
            )
        return graph.but(aliases=tuple(dict(aliases or {}).items())).validated()

    @check_arguments
    def bind(self, arrays: Mapping[str, object]) -> Graph:
        """The graph with some inputs, by name, made constants."""
        inputs, constants = dict(zip(self.input_names, self.inputs, strict=True)), list(self.constants)
        for name, array in arrays.items():
            given, buffer = constant(array), inputs.pop(name, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (given.buffer.shape, given.dtype):
                known = dict(zip(self.input_names, trace(self)[0], strict=True))
                raise InvalidProgram(f"there is no input {name!r} of {given}; the inputs are {known}")
            constants.append((buffer, given.constant))
        bound = self.but(inputs=tuple(inputs.values()), input_names=tuple(inputs), constants=tuple(constants))
        return bound.like(*trace(bound)).validated()

    def names(self) -> Names:
        """A source of names that no tensor or func of this graph has."""
        buffers = [*self.inputs, *self.outputs, *(buffer for buffer, _ in self.constants)]
        buffers += [buffer for node in self.nodes for buffer in (*node.inputs, *node.results)]
        return Names(item.name for items in (buffers, self.sizes, self.data_sizes, self.funcs) for item in items)

    def like(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        """A graph with this one's names, over other tensors."""
        return freeze(self.name, inputs, outputs, self.input_names, self.output_names).but(aliases=self.aliases)


def _named(tensors: Tensors, side: str) -> tuple[list[str], list[Tensor]]:
    given = list(tensors.values()) if isinstance(tensors, Mapping) else tensors
    items = list(given) if isinstance(given, list | tuple) else [given]
    listed = [item for item in items if isinstance(item, Tensor)]
    if strays := [type(tensor).__name__ for tensor in items if not isinstance(tensor, Tensor)]:
        raise InvalidProgram(f"a graph's {side} must be tensors, not {strays[0]}")
    if isinstance(tensors, Mapping):
        return list(map(str, tensors)), listed
    names = [tensor.name for tensor in listed]
    return names if side == "inputs" else list(map(Names(()), names)), listed


_MANY_NODES = 300
Rule = Callable[[Any, tuple[Any, ...]], Any]


def _sizes_of(step: Stage | Origin) -> tuple[Var, ...]:
    used = step.body if isinstance(step, Stage) else _sizes_used(step.callee, step.arguments)
    return sizes_in([*used, *(extent for y in step.outputs for extent in y.buffer.shape)])


def needs(step: Stage | Origin) -> list[Tensor]:
    """The tensors that a call reads, and the sources of the sizes from the data that it uses."""
    sources = (size.source for size in _sizes_of(step) if isinstance(size, DataSize))
    return [*step.inputs, *(source for source in sources if source not in step.outputs)]


def outermost(tensor: Tensor) -> Stage | Origin | None:
    """The call that gave a tensor to its user: an operator's or a func's, or else a `te.compute`."""
    return tensor.origins[-1] if tensor.origins else tensor.stage


class _Freezer:
    """Gives tensors, funcs and regions their names in one graph. Equal constants become one, and so do equal calls."""

    def __init__(self, inputs: Sequence[Tensor], sizes: Iterable[Var]) -> None:
        self.fresh, self.fresh_callee = Names(var.name for var in sizes), Names(())
        self.buffers = {tensor: self.declare(tensor) for tensor in inputs}
        self.constants: dict[Data, Buffer] = {}
        self.callees: dict[Func | Graph, str] = {}
        self.nodes: dict[Apply, Apply] = {}

    def declare(self, tensor: Tensor) -> Buffer:
        return Buffer(self.fresh(tensor.name), tensor.buffer.shape, tensor.dtype)

    def named(self, item: Callee) -> Callee:
        name = self.callees.get(item) or self.callees.setdefault(item, self.fresh_callee(item.name))
        return item if name == item.name else item.but(name=name)

    def value(self, item: Tensor | Scalar | Graph) -> Buffer | Expr | Graph:
        return item.expr if isinstance(item, Scalar) else self.named(item) if isinstance(item, Graph) else self[item]

    def __getitem__(self, tensor: Tensor) -> Buffer:
        if tensor not in self.buffers:
            if (data := tensor.constant) is None:
                raise InvalidProgram(f"the placeholder {tensor.name} is read, but is not among the graph's inputs")
            self.buffers[tensor] = self.constants.get(data) or self.constants.setdefault(data, self.declare(tensor))
        return self.buffers[tensor]

    def add(self, callee: str | Func, arguments: Sequence[object], outputs: Sequence[Tensor]) -> None:
        callee = callee if isinstance(callee, str) else self.named(callee)
        key = Apply(callee, mapped(arguments, Tensor | Scalar | Graph, self.value), ())
        node = self.nodes.get(key) or self.nodes.setdefault(key, key.but(results=tuple(map(self.declare, outputs))))
        self.buffers.update(zip(outputs, node.results, strict=True))


def freeze(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str],
    expand: Callable[[Stage], Sequence[Stage]] | None = None,
) -> Graph:
    """The calls that `outputs` need, each once: the outermost operators, or with `expand` a func for each stage."""

    def maker(tensor: Tensor) -> Stage | Origin | None:
        if tensor in given or (tensor.constant and expand):
            return None
        return (tensor.stage or next(iter(tensor.origins), None)) if expand else outermost(tensor)

    given = set(inputs)
    steps = in_order(outputs, maker, needs)
    sizes = [*(extent for x in inputs for extent in x.buffer.shape), *(x for step in steps for x in _sizes_of(step))]
    frozen = _Freezer(inputs, variables(sizes))
    for step in steps:
        if isinstance(step, Origin):
            frozen.add(step.callee if isinstance(step.callee, Func) else step.callee.name, step.arguments, step.outputs)
        else:
            func = make_func(step.outputs[0].name, [*step.inputs, *step.outputs], expand(step) if expand else [step])
            frozen.add(func, step.inputs, step.outputs)
    sources, results = (tuple(frozen[tensor] for tensor in side) for side in (inputs, outputs))
    constants, nodes = tuple((x, data) for data, x in frozen.constants.items()), tuple(frozen.nodes.values())
    graph = Graph(identifier(name), sources, constants, nodes, results, tuple(input_names), tuple(output_names))
    own = [node.arguments[1] for node in nodes if node.callee == BIND_SIZE]  # in a graph they are plain variables
    return resized(graph, {size: Var(size.name, size.dtype, size.bound, size.least) for size in own})


def call(callee: Any, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The results of an operator, or of a func whose first parameters are `arguments`."""
    if not isinstance(callee, Func):
        return tuple(leaves(callee(*arguments), Tensor))
    given, rest = callee.params[: len(arguments)], callee.params[len(arguments) :]
    types = [type_text(param.dtype, as_shape(param.shape)) for param in given]
    if list(map(repr, arguments)) != types or not rest or set(given) & set(callee.outputs):
        wanted = list(map(Tensor.like, given))
        raise InvalidProgram(f"{callee.name} must only read {wanted} and have results, but is given {list(arguments)}")
    sources = {param.name: param for param in given}
    for y, x in aliases_of(callee).items():
        if x not in sources or sources.pop(x).but(name=y) not in rest:
            raise InvalidProgram(f"{callee.name} aliases {y!r} to {x!r}, which are not a result and its like argument")
        if any(buffer.name == x for buffer in loaded(callee.body)):  # in place, it would see its own stores
            raise InvalidProgram(f"{callee.name} aliases {y!r} to {x!r}, so it must read {y!r} and not {x!r}")
    results = tuple(Tensor.like(param, callee.name) for param in rest)
    origin = Origin(callee, tuple(arguments), tuple(arguments), results)
    for result in results:
        result.origins.append(origin)
    return results


def resized(item: T, sizes: Mapping[Var, Expr]) -> T:
    """A func, a graph or a part of one, with some size parameters replaced."""

    def change(part: Node) -> Node:
        match part:
            case Expr():
                return substitute(part, sizes)
            case Buffer():
                return part.but(shape=substitute(part.shape, sizes))
            case Func() if not sizes.keys().isdisjoint(part.sizes):
                buffers = {buffer: change(buffer) for buffer in (*part.params, *part.scratch, *allocated(part))}
                body = rebind(substitute(part.body, sizes), buffers)
                return part.but(params=resized(part.params, sizes), scratch=resized(part.scratch, sizes), body=body)
            case Apply() | Graph():
                return type(part)(*resized(part._fields(), sizes))
        return part

    return mapped(item, Node, change) if sizes else item


def trace(
    graph: Graph, rule: Rule = call, sizes: Mapping[Var, Expr] | None = None, inputs: Sequence[Tensor] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """A graph's inputs and outputs as tensors: new placeholders, or the given `inputs`.

    `rule` stands in for `call`, which is how a pass rewrites the graph, and `sizes` replaces size parameters.
    """

    def thaw(item: Buffer | Expr | Graph) -> Tensor | Dim | Graph:
        if isinstance(item, Buffer):
            return tensors[item]
        return as_dim(substitute(item, values)) if isinstance(item, Expr) else resized(item, values)

    values = dict(sizes or {})
    inputs = inputs or [Tensor.like(resized(x, values)) for x in graph.inputs]
    tensors = dict(zip(graph.inputs, inputs, strict=True))
    tensors |= {x: Tensor(as_shape(x.shape), x.dtype, x.name, constant=data) for x, data in graph.constants}
    for node in graph.nodes:
        if node.callee == BIND_SIZE:
            size = node.arguments[1]
            values[size] = DataSize(size.name, size.dtype, size.bound, size.least)
        callee = OPERATORS[node.callee] if isinstance(node.callee, str) else resized(node.callee, values)
        results = rule(callee, mapped(node.arguments, Buffer | Expr | Graph, thaw))
        tensors.update(zip(node.results, results, strict=True))
    return list(inputs), [tensors[buffer] for buffer in graph.outputs]


def collect_traces(graph: Graph) -> None:
    """Free what passes over a large graph have left. Tensors lie in cycles, and a build seldom collects by itself."""
    if len(graph.nodes) > _MANY_NODES:
        gc.collect(1)
        sweep()
