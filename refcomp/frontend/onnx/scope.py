"""Turns ONNX nodes into calls of operators: through a reader of ours, or else through the node's function body."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from refcomp import ops
from refcomp.frontend.onnx.context import OLDEST_OPSET, Context, attributes_of, domain_of, name_of, title
from refcomp.frontend.onnx.protos import initializers, names_read, nested_nodes, read_attribute
from refcomp.frontend.onnx.values import Values
from refcomp.ops.base import wide
from refcomp.spec.dtypes import F16, F32
from refcomp.spec.expr import variables
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.limits import MAX_NODES
from refcomp.spec.scalar import Dim, Scalar, Undecided, as_dim
from refcomp.spec.tensor import Tensor, in_order
from refcomp.support.errors import InvalidProgram

PINNED_ELEMENTS = 16


class Pin(Exception):
    """Tracing needs the values of these inputs, so the graph must be specialised to them."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self.inputs = list(inputs)


class Pause(Exception):
    """The segment ends here. The host gives the values of `needs` to `resume`, and its result is called `name`."""

    def __init__(self, name: str, needs: Any, resume: Callable[..., Any]) -> None:
        self.name, self.needs, self.resume = name, needs, resume


class Tracer:
    """One attempt at a segment. The host's answers to the current node's questions are in `env`, numbered in order."""

    def __init__(self, env: MutableMapping[str, Any]) -> None:
        self.env, self.values = env, Values()
        self.prefix, self.asked = "", 0
        self._sources: dict[Tensor, frozenset[Tensor]] = {}
        self._ended: set[Tensor] = set()

    def sources(self, tensor: Tensor) -> frozenset[Tensor]:
        """The inputs whose values a tensor depends on."""
        for stage in in_order([tensor], lambda x: None if x in self._sources else x.stage):
            self._sources.update(dict.fromkeys(stage.outputs, frozenset().union(*map(self.sources, stage.inputs))))
        return self._sources.get(tensor, frozenset(() if tensor.constant else (tensor,)))

    def is_fixed(self, value: Any) -> bool:
        """Whether a value is the same for every input that this graph covers."""
        tensors = leaves(value, Tensor)
        if any(map(self.sources, tensors)):
            return False
        return all(var.bound is None for stage in in_order(tensors, lambda x: x.stage) for var in variables(stage.body))

    def end_node(self, results: Any, casts: bool) -> None:
        """Unless a node `casts`, mark its conversions to float16 as ones that the model did not ask for."""
        new = in_order(leaves(results, Tensor), lambda x: x.origins[-1] if x.origins and x not in self._ended else None)
        for origin in new:
            self._ended.update(origin.outputs)
            if origin.callee is ops.astype and (y := origin.outputs[0]).dtype is F16 and not casts:
                y.origins[-1] = replace(origin, arguments=(*origin.arguments[:2], True))

    def question(self) -> str:
        self.asked += 1
        return f"{self.prefix}{self.asked}"


def _narrowed(
    y: Tensor | None, port: OpSchema.FormalParameter, schema: OpSchema, inputs: Sequence[Tensor | None]
) -> Tensor | None:
    """A result in the dtype of the input that shares its type variable, or else of the first floating-point input."""
    given = [(formal, x) for formal, x in zip(schema.inputs, inputs, strict=False) if x is not None]
    alike = [x for formal, x in given if formal.type_str == port.type_str] or [x for _, x in given if x.dtype.is_float]
    return y.astype(alike[0].dtype) if y is not None and y.dtype is F32 and alike else y


@dataclass(frozen=True)
class Scope:
    """The values that names have in one graph or function. A reader gets the scope, with the `node` it is reading."""

    context: Context
    tracer: Tracer
    env: MutableMapping[str, Any]
    node: Any = None

    @property
    def opset(self) -> int:
        return self.context.opsets[domain_of(self.node)]

    def wants(self, place: int) -> bool:
        """Whether the node has an output at this place."""
        return any(self.node.output[place : place + 1])

    def known(self, tensor: Tensor, pin_sources: bool = True) -> np.ndarray:
        """A tensor's elements. If they depend on data, tracing stops, and starts again when the host has them.

        With `pin_sources`, a few integers that they come from are fixed instead, which saves a segment.
        """
        name = self.tracer.question()
        tensor = self.tracer.env.get(name, tensor)
        if sources := self.tracer.sources(tensor):
            small = all(not x.dtype.is_float and x.ndim < 2 and x.shape <= (PINNED_ELEMENTS,) for x in sources)
            if tensor in sources or (small and pin_sources):
                raise Pin(sources)
            raise Pause(name, tensor, lambda array, run: array)
        return self.tracer.values[tensor]

    def numbers(self, value: Any) -> Any:
        """The elements of a tensor or an attribute, as a flat list in which integers may be symbolic; or None."""
        if not isinstance(value, Tensor):
            return None if value is None else list(value) if isinstance(value, tuple) else [value]
        if math.prod(n for n in value.shape if type(n) is int) > MAX_NODES:
            raise InvalidProgram(f"{value!r} is to be a list of numbers, but has more than {MAX_NODES:,} of them")
        elements = self.known(value).ravel().tolist()
        for element in elements:
            if isinstance(element, Scalar) and not element.dtype.is_int:
                raise Undecided(element.expr)
        return [as_dim(element) if isinstance(element, Scalar) else element for element in elements]

    def ints(self, value: Any) -> Any:
        """`numbers` that must be constants."""
        return None if value is None else list(map(int, self.numbers(value)))

    def number(self, value: Any) -> Any:
        """The one element of a tensor or attribute."""
        (element,) = self.numbers(value)
        return element

    def extent(self, count: Tensor) -> Dim:
        """A number that is worked out from the data. It becomes a size parameter once it is seen to change."""
        return as_dim(self.known(count, pin_sources=False).item())

    def on_host(self, needs: Any, resume: Callable[..., Any]) -> Any:
        """The tensors that the host gives, by calling `resume` with the values of `needs` and a segment runner."""
        name = self.tracer.question()
        if name not in self.tracer.env:
            raise Pause(name, needs, resume)
        return self.tracer.env[name]

    def lookup(self, name: str) -> Any:
        if name and name not in self.env:
            raise InvalidProgram(f"{name!r} is read before anything defines it")
        return self.env[name] if name else None

    def inline(self, graph: GraphProto, inputs: Sequence[Any] = ()) -> tuple[Any, ...]:
        """The outputs of a graph within this one."""
        given = dict(zip((info.name for info in graph.input), inputs, strict=False))
        scope = replace(self, env=ChainMap(initializers(graph, self.context.path) | given, self.env))
        for node in graph.node:
            scope.run(node)
        return tuple(scope.lookup(output.name) for output in graph.output)

    def _call(self, function: FunctionProto, inputs: list[Any], attributes: dict[str, Any]) -> tuple[Any, ...]:
        attributes = {default.name: default for default in function.attribute_proto} | attributes
        env = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        if graphs := [attribute for attribute in attributes.values() if attribute.HasField("g")]:
            captured = {name: self.env[name] for name in names_read([NodeProto(attribute=graphs)]) if name in self.env}
            if both := captured.keys() & {
                *env,
                *(name for node in nested_nodes(function.node) for name in node.output),
            }:
                raise InvalidProgram(f"a graph that reads {min(both)!r} is not supported, as the function has one too")
            env |= captured
        scope = Scope(self.context.within(function, attributes), self.tracer, env)
        for node in function.node:
            scope.run(node)
        return tuple(map(env.get, function.output))

    def _results(self, node: NodeProto) -> Any:
        context, inputs = self.context, [self.lookup(name) for name in node.input]
        attributes = attributes_of(node)
        named = {a.name: context.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in attributes}
        given = {name: attribute for name, attribute in named.items() if attribute is not None}
        if function := context.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, inputs, given)
        if reader := context.readers.get(name_of(node)):
            values = {name: read_attribute(attribute, context.path) for name, attribute in given.items()}
            return reader(replace(self, node=node), *inputs, **values)
        schema = context.schema(node)
        if schema is None or not (schema.has_function or schema.has_context_dependent_function):
            raise InvalidProgram("this operator is not supported")
        defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        # A body is many nodes but one operator, so it computes on 16-bit floats in f32 and rounds once, at its end.
        widened = mapped(inputs, Tensor, wide)
        results = self._call(context.body(node, widened, given), widened, defaults | given)
        return tuple(_narrowed(y, port, schema, inputs) for y, port in zip(results, schema.outputs, strict=False))

    def run(self, node: NodeProto) -> None:
        """Define a node's outputs."""
        try:
            results = self._results(node)
            results = results if isinstance(results, tuple) else (results,)
            self.tracer.end_node(results, casts=node.op_type in ("Cast", "CastLike"))
            self.env.update((name, results[place]) for place, name in enumerate(node.output) if name)
        except Undecided:
            raise
        except (InvalidProgram, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = str(error)
            if not isinstance(error, InvalidProgram):
                old = self.context.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET
                cause = f"its inputs or attributes are not valid ({error})"
                cause = f"this form, from before opset {OLDEST_OPSET}, is not supported" if old else cause
            raise InvalidProgram(f"{name_of(node) if self.context.depth else title(node)}: {cause[:400]}") from None
