"""Graphs: calls of operators and funcs over tensors. `Graph.of` freezes tensors into one, and `trace` thaws it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from refcomp.spec.data import Data, constant
from refcomp.spec.expr import Buffer, Expr, Var, substitute, variables
from refcomp.spec.identifiers import Names, identifier
from refcomp.spec.ir import Func
from refcomp.spec.names import rebind
from refcomp.spec.node import Node, Standalone, text_of
from refcomp.spec.scalar import Scalar, as_dim, as_shape
from refcomp.spec.tensor import OPERATORS, Origin, Stage, Tensor, in_order, make_func
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments


def mapped(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to everything of one kind, through nested tuples and lists."""
    if isinstance(value, kind):
        return change(value)
    return type(value)(mapped(part, kind, change) for part in value) if type(value) in (tuple, list) else value


def leaves(value: Any, kind: Any) -> list[Any]:
    """Everything of one kind in nested tuples and lists."""
    found: list[Any] = []
    mapped(value, kind, found.append)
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


class Program(Standalone):
    """What `build` takes besides a func: a graph, or a model that gives a graph once its inputs are known."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Graph(Node, Program):
    """Calls in order, each defining its results once. Callers know the inputs and outputs by any names they like.

    A graph read from a `model` may cover fewer sizes than the model does, so `build` compiles the model instead.
    """

    name: str
    inputs: tuple[Buffer, ...]
    constants: tuple[tuple[Buffer, Data], ...]
    nodes: tuple[Apply, ...]
    outputs: tuple[Buffer, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    model: Program | None = None

    def _key(self) -> tuple[Any, ...]:
        return self._fields()[:-1]

    __str__ = text_of

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The size parameters, by name."""
        used = [extent for buffer in self.inputs for extent in buffer.shape]
        for node in self.nodes:
            used += node.callee.sizes if isinstance(node.callee, Func) else leaves(node.arguments, Expr)
        return tuple(sorted(variables(used), key=lambda var: var.name))

    @staticmethod
    @check_arguments
    @default_floats()
    def of(inputs: Any, outputs: Any, name: str = "main") -> Graph:
        """The graph that computes `outputs` from `inputs`. Each is a tensor, a list of them, or a dict by name."""
        (input_names, sources), (output_names, results) = _named(inputs, "inputs"), _named(outputs, "outputs")
        if len(set(input_names)) < len(sources) or len(set(sources)) < len(sources) or any(x.constant for x in sources):
            raise InvalidProgram(f"a graph's inputs must be distinct placeholders with distinct names: {input_names}")
        graph = freeze(name, sources, results, input_names, output_names)
        given = variables([extent for buffer in graph.inputs for extent in buffer.shape])
        if not results or len({var.name for var in graph.sizes}) < len(graph.sizes) or not given >= set(graph.sizes):
            raise InvalidProgram(
                "a graph needs an output, and each size needs a name of its own and an input that has it"
            )
        return graph

    @check_arguments
    def bind(self, arrays: Mapping[str, Any]) -> Graph:
        """The graph with some inputs, by name, made constants."""
        inputs, constants = dict(zip(self.input_names, self.inputs, strict=True)), list(self.constants)
        for name, array in arrays.items():
            given, buffer = constant(array), inputs.pop(name, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (given.buffer.shape, given.dtype):
                known = dict(zip(self.input_names, trace(self)[0], strict=True))
                raise InvalidProgram(f"there is no input {name!r} of {given}; the inputs are {known}")
            constants.append((buffer, given.constant))
        bound = self.but(inputs=tuple(inputs.values()), input_names=tuple(inputs), constants=tuple(constants))
        return bound.like(*trace(bound))

    def names(self) -> Names:
        """A source of names that no tensor or func of this graph has."""
        items: list[Any] = [*self.inputs, *self.outputs, *self.sizes, *(buffer for buffer, _ in self.constants)]
        items += [item for node in self.nodes for item in (node.callee, *node.inputs, *node.results)]
        return Names(item.name for item in items if not isinstance(item, str))

    def like(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        """A graph with this one's names, over other tensors."""
        return freeze(self.name, inputs, outputs, self.input_names, self.output_names)


def _named(tensors: Any, side: str) -> tuple[list[str], list[Tensor]]:
    listed = list(tensors.values()) if isinstance(tensors, Mapping) else tensors
    listed = list(listed) if isinstance(listed, list | tuple) else [listed]
    if strays := [type(tensor).__name__ for tensor in listed if not isinstance(tensor, Tensor)]:
        raise InvalidProgram(f"a graph's {side} must be tensors, not {strays[0]}")
    if isinstance(tensors, Mapping):
        return list(map(str, tensors)), listed
    names = [tensor.name for tensor in listed]
    return names if side == "inputs" else list(map(Names(()), names)), listed


Rule = Callable[[Any, tuple[Any, ...]], Any]


def freeze(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str],
    expand: Callable[[Stage], Sequence[Stage]] | None = None,
) -> Graph:
    """The calls that `outputs` need, each once: the outermost operators, or with `expand` a func for each stage."""

    def maker(tensor: Tensor) -> Any:
        if tensor in given or (tensor.constant and expand):
            return None
        if expand:
            return tensor.stage or next(iter(tensor.origins), None)
        return tensor.origins[-1] if tensor.origins else tensor.stage

    def declare(tensor: Tensor) -> Buffer:
        return Buffer(fresh(tensor.name), tensor.buffer.shape, tensor.dtype)

    def value(item: Tensor | Scalar) -> Any:
        if isinstance(item, Scalar):
            return item.expr
        if item not in buffers:
            if item.constant is None:
                raise InvalidProgram(f"the placeholder {item.name} is read, but is not among the graph's inputs")
            buffers[item] = constants.get(item.constant) or constants.setdefault(item.constant, declare(item))
        return buffers[item]

    given = set(inputs)
    fresh = Names(var.name for var in variables([extent for tensor in inputs for extent in tensor.buffer.shape]))
    buffers = {tensor: declare(tensor) for tensor in inputs}
    constants: dict[Data, Buffer] = {}
    funcs: dict[Func, Func] = {}
    func_names = Names(())
    nodes: dict[Apply, Apply] = {}
    for step in in_order(outputs, maker):
        if isinstance(step, Origin):
            callee, arguments = step.callee, step.arguments
        else:
            callee = make_func(step.outputs[0].name, [*step.inputs, *step.outputs], expand(step) if expand else [step])
            arguments = step.inputs
        if isinstance(callee, Func):
            callee = funcs.get(callee) or funcs.setdefault(callee, callee.but(name=func_names(callee.name)))
        key = Apply(callee if isinstance(callee, Func) else callee.name, mapped(arguments, Tensor | Scalar, value), ())
        node = nodes.get(key) or nodes.setdefault(key, key.but(results=tuple(map(declare, step.outputs))))
        buffers.update(zip(step.outputs, node.results, strict=True))
    results = tuple(map(value, outputs))
    return Graph(
        identifier(name),
        tuple(buffers[tensor] for tensor in inputs),
        tuple((buffer, data) for data, buffer in constants.items()),
        tuple(nodes.values()),
        results,
        tuple(input_names),
        tuple(output_names),
    )


def call(callee: Any, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The results of an operator, or of a func whose first parameters are `arguments`."""
    if not isinstance(callee, Func):
        return tuple(leaves(callee(*arguments), Tensor))
    given, rest = callee.params[: len(arguments)], callee.params[len(arguments) :]
    wanted = [Tensor(as_shape(param.shape), param.dtype, param.name) for param in given]
    if list(map(repr, arguments)) != list(map(repr, wanted)) or not rest or set(given) & set(callee.outputs):
        raise InvalidProgram(f"{callee.name} must only read {wanted} and have results, but is given {list(arguments)}")
    results = tuple(Tensor(as_shape(param.shape), param.dtype, callee.name) for param in rest)
    origin = Origin(callee, tuple(arguments), tuple(arguments), results)
    for result in results:
        result.origins.append(origin)
    return results


def resized(func: Func, sizes: Mapping[Var, Expr]) -> Func:
    """A func with some size parameters replaced."""
    names = {buffer: buffer.but(shape=substitute(buffer.shape, sizes)) for buffer in (*func.params, *func.scratch)}
    params, scratch = (tuple(names[buffer] for buffer in buffers) for buffers in (func.params, func.scratch))
    return func.but(params=params, scratch=scratch, body=rebind(substitute(func.body, sizes), names))


def trace(
    graph: Graph, rule: Rule = call, sizes: Mapping[Var, Expr] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """A graph's inputs and outputs as tensors. `rule` stands in for `call`, and `sizes` replaces size parameters."""

    def thaw(item: Buffer | Expr) -> Any:
        return tensors[item] if isinstance(item, Buffer) else as_dim(substitute(item, sizes or {}))

    leaf_data = [*((buffer, None) for buffer in graph.inputs), *graph.constants]
    tensors = {
        b: Tensor(as_shape(substitute(b.shape, sizes or {})), b.dtype, b.name, constant=data) for b, data in leaf_data
    }
    for node in graph.nodes:
        callee: Any = OPERATORS[node.callee] if isinstance(node.callee, str) else node.callee
        callee = resized(callee, sizes) if sizes and isinstance(callee, Func) else callee
        tensors.update(zip(node.results, rule(callee, mapped(node.arguments, Buffer | Expr, thaw)), strict=True))
    return [tensors[buffer] for buffer in graph.inputs], [tensors[buffer] for buffer in graph.outputs]


def size_range(size: int) -> tuple[int, int]:
    """The sizes that share compiled code with this one: 0, 1, then up to 32, 128, 512 and so on."""
    low, high = (size, size) if size < 2 else (2, 32)
    while size > high:
        low, high = high + 1, high * 4
    return low, high
