"""Graphs: calls of operators and funcs over tensors. `Graph.of` freezes tensors into one, and `trace` thaws it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from refcomp.spec.dtypes import as_dtype
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.expr import Buffer, Expr, Var, substitute, variables
from refcomp.spec.ir import Func, identifier
from refcomp.spec.node import Node
from refcomp.spec.tensor import Origin, Scalar, Tensor, as_dim, in_order, make_func, rebind


@dataclass(frozen=True, eq=False)
class Data(Node):
    """A constant's contents, which only `digest` identifies. `array` is None if a text named data that is not here."""

    digest: str
    array: np.ndarray | None

    def _key(self) -> tuple[Any, ...]:
        return (self.digest,)


_LIVE: WeakValueDictionary[str, Data] = WeakValueDictionary()
"""Data by digest, for as long as something else holds it. Equal constants share memory, and texts find theirs."""


def data_named(digest: str) -> Data:
    """The data with this digest."""
    return _LIVE.get(digest) or Data(digest, None)


def constant(value: Any, dtype: Any = None, name: str = "constant") -> Tensor:
    """A tensor that holds a copy of an array."""
    array = np.asarray(value, None if dtype is None else as_dtype(dtype).numpy, order="C")
    kind = as_dtype(array.dtype)
    array = array.astype(kind.numpy, copy=False)
    digest = hashlib.sha256(f"{kind}{array.shape}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    if (data := _LIVE.get(key := digest.hexdigest()[:32])) is None:
        array = array.copy()
        array.flags.writeable = False
        data = _LIVE[key] = Data(key, array)
    return Tensor(array.shape, kind, name, constant=data)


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


class Program:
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

    def __str__(self) -> str:
        from refcomp.spec.text import show

        return show(self)

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The size parameters, by name."""
        used = [extent for buffer in self.inputs for extent in buffer.shape]
        for node in self.nodes:
            used += node.callee.sizes if isinstance(node.callee, Func) else leaves(node.arguments, Expr)
        return tuple(sorted(variables(used), key=lambda var: var.name))

    @staticmethod
    def of(inputs: Sequence[Tensor], outputs: Tensor | Sequence[Tensor], name: str = "main") -> Graph:
        """The graph that computes `outputs` from the placeholders `inputs`."""
        results = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        if [tensor for tensor in (*inputs, *results) if not isinstance(tensor, Tensor)]:
            raise InvalidProgram("a graph's inputs and outputs must be tensors")
        if len({tensor.name for tensor in inputs}) < len(inputs):
            raise InvalidProgram("a graph's inputs need distinct names")
        return freeze(name, inputs, results, [t.name for t in inputs], [t.name for t in results])

    def like(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> Graph:
        """A graph with this one's names, over other tensors."""
        return freeze(self.name, inputs, outputs, self.input_names, self.output_names)


Rule = Callable[[Any, tuple[Any, ...]], Any]


class _Names:
    """Hands out distinct identifiers."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.uses = dict.fromkeys(taken, 0)

    def __call__(self, text: str) -> str:
        name = stem = identifier(text)
        while name in self.uses:
            self.uses[stem] += 1
            name = f"{stem}_{self.uses[stem]}"
        self.uses[name] = 0
        return name


def freeze(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> Graph:
    """The calls that `outputs` need, each once. A tensor comes from the outermost call that gave it."""

    def maker(tensor: Tensor) -> Any:
        return None if tensor in given else tensor.origins[-1] if tensor.origins else tensor.stage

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
    fresh = _Names(var.name for var in variables([extent for tensor in inputs for extent in tensor.buffer.shape]))
    buffers = {tensor: declare(tensor) for tensor in inputs}
    constants: dict[Data, Buffer] = {}
    funcs: dict[Func, Func] = {}
    func_names = _Names(())
    nodes: dict[Apply, Apply] = {}
    for step in in_order(outputs, maker):
        if isinstance(step, Origin):
            callee, arguments = step.callee, step.arguments
        else:
            callee, arguments = make_func(step.outputs[0].name, [*step.inputs, *step.outputs], [step]), step.inputs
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
    wanted = [Tensor(param.shape, param.dtype, param.name) for param in given]
    if list(map(repr, arguments)) != list(map(repr, wanted)) or not rest or set(given) & set(callee.outputs):
        raise InvalidProgram(f"{callee.name} must only read {wanted} and have results, but is given {list(arguments)}")
    results = tuple(Tensor(param.shape, param.dtype, callee.name) for param in rest)
    origin = Origin(callee, tuple(arguments), tuple(arguments), results)
    for result in results:
        result.origins.append(origin)
    return results


def _resized(func: Func, sizes: Mapping[Var, Expr]) -> Func:
    names = {buffer: buffer.but(shape=substitute(buffer.shape, sizes)) for buffer in (*func.params, *func.scratch)}
    params, scratch = (tuple(names[buffer] for buffer in buffers) for buffers in (func.params, func.scratch))
    return func.but(params=params, scratch=scratch, body=rebind(substitute(func.body, sizes), names))


def trace(
    graph: Graph, rule: Rule = call, sizes: Mapping[Var, Expr] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """A graph's inputs and outputs as tensors. `rule` stands in for `call`, and `sizes` replaces size parameters."""
    from refcomp.spec.ops import OPERATORS

    def thaw(item: Buffer | Expr) -> Any:
        return tensors[item] if isinstance(item, Buffer) else as_dim(substitute(item, sizes or {}))

    leaf_data = [*((buffer, None) for buffer in graph.inputs), *graph.constants]
    tensors = {b: Tensor(substitute(b.shape, sizes or {}), b.dtype, b.name, constant=data) for b, data in leaf_data}
    for node in graph.nodes:
        callee: Any = OPERATORS[node.callee] if isinstance(node.callee, str) else node.callee
        callee = _resized(callee, sizes) if sizes and isinstance(callee, Func) else callee
        tensors.update(zip(node.results, rule(callee, mapped(node.arguments, Buffer | Expr, thaw)), strict=True))
    return [tensors[buffer] for buffer in graph.inputs], [tensors[buffer] for buffer in graph.outputs]


def size_range(size: int) -> tuple[int, int]:
    """The sizes that share compiled code with this one: 0, 1, then up to 32, 128, 512 and so on."""
    low, high = (size, size) if size < 2 else (2, 32)
    while size > high:
        low, high = high + 1, high * 4
    return low, high
