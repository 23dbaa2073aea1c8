"""Turns ONNX nodes into calls of operators: through a reader of ours, or else through the node's function body."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper
from onnx.defs import OpSchema

from refcomp import ops
from refcomp.frontend.onnx.context import OLDEST_OPSET, Context, Value, attributes_of, domain_of, name_of, title
from refcomp.frontend.onnx.protos import initializers, names_read, nested_nodes, read_attribute
from refcomp.graph.matching import producer
from refcomp.graph.specialize import FEW_INTEGERS, RANDOM_STATE, Rows, flat
from refcomp.graph.values import Values
from refcomp.ops.base import wide
from refcomp.spec.affine import greatest
from refcomp.spec.dtypes import F16, F32
from refcomp.spec.expr import DEFAULT_BOUND, Expr, Var, sizes_in, variables
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.identifiers import Names
from refcomp.spec.limits import MAX_NODES
from refcomp.spec.node import find
from refcomp.spec.scalar import Dim, Scalar, Undecided, as_dim, as_expr
from refcomp.spec.tensor import Tensor, in_order
from refcomp.support.errors import InvalidProgram

OWN = "\0 "
"""What starts a name that a reader keeps among the model's own. Such a value is always live."""
_STANDARD_OPSET = 23
Step = NodeProto | Callable[["Scope"], None]
"""A node, or something that a reader does to a scope between nodes."""


@dataclass(frozen=True)
class Trips:
    """A loop for the host to drive. `steps` make one trip from `feeds`. Its outputs are states, and then `rows`."""

    steps: Sequence[Step]
    outputs: Sequence[str]
    fixed: Mapping[str, Value]
    feeds: Mapping[str, Value]
    rows: Sequence[Rows]
    context: Context


class GraphBreak(Exception):
    """Reading cannot go on without what only a run can give: a tensor's elements, or the results of a host loop.

    If those follow from a few small `inputs`, the graph is specialised to their values. Otherwise it ends here, and
    the rest of the model is read later, with the answer as one more input, called `key`.
    """

    def __init__(self, key: str, needs: Tensor | Trips, inputs: Sequence[Tensor] = ()) -> None:
        self.key, self.needs, self.inputs = key, needs, inputs


class Tracer:
    """The state of one attempt to read some nodes. Its `env` also has the answers to earlier graph breaks.

    `data_sizes` gives the question that each size from the data stands for. A question in `declined` had such a size
    in an earlier attempt, which some operator could not work with, so now it breaks the graph instead.
    If it `breaks_at_floats`, so does a number that comes from sizes through floats, and has no integer formula.
    """

    def __init__(
        self, env: MutableMapping[str, Value], inputs: Set[Tensor], names: Names, declined: Set[str], headroom: int
    ) -> None:
        self.env, self.inputs, self.names, self.declined, self.headroom = env, inputs, names, declined, headroom
        self.values, self.data_sizes, self.guesses = Values(), dict[Var, str](), set[Var]()
        self.breaks_at_floats = False
        self.shared: Sequence[tuple[str, str]] = ()
        self._ended: set[Tensor] = set()
        self._numbers: dict[object, int] = {}
        self._counted: dict[tuple[int, int], tuple[object, Scalar]] = {}

    def data_size(self, key: str, count: Tensor, bound: int) -> Scalar:
        size = ops.data_size(count, bound, self.names("count"))
        self.data_sizes.update(dict.fromkeys(variables(size.expr), key))
        return size

    def shared_size(self, key: str, count: Tensor, bound: int, env: object) -> Scalar:
        """One size for counts that are worked out alike, so that `x[mask] + y[mask]` is known to fit.

        A size cannot leave the region that binds it, so only the nodes of one `env` share it.
        """
        place = self._number(count), bound
        if place not in self._counted or self._counted[place][0] is not env:
            self._counted[place] = env, self.data_size(key, count, bound)
        return self._counted[place][1]

    def _number(self, tensor: Tensor) -> int:
        """Value numbering: equal calls on equal tensors give the same number."""
        numbers = self._numbers

        def number(x: Tensor | Scalar) -> object:
            return x.expr if isinstance(x, Scalar) else ("tensor", numbers.setdefault(x.constant or x, len(numbers)))

        for call in in_order([tensor], lambda x: None if x in numbers else producer(x)):
            arguments = mapped(mapped(call.arguments, float, float.hex), Tensor | Scalar, number)
            for at, y in enumerate(call.outputs):
                numbers[y] = numbers.setdefault((call.callee, arguments, at), len(numbers))
        return numbers.setdefault(tensor, len(numbers))

    def sources(self, tensor: Tensor) -> list[Tensor]:
        """The inputs, and the results of control flow, on whose values a tensor depends."""
        stages = in_order([tensor], lambda x: x.stage if x.varies else None)
        read = dict.fromkeys([tensor, *(x for stage in stages for x in stage.inputs)])
        return [x for x in read if x.varies and not x.stage]

    def end_node(self, results: object, casts: bool) -> None:
        """Unless a node `casts`, mark its conversions to float16 as ones that the model did not ask for."""
        new = in_order(leaves(results, Tensor), lambda x: x.origins[-1] if x.origins and x not in self._ended else None)
        for origin in new:
            self._ended.update(origin.outputs)
            if origin.callee is ops.astype and (y := origin.outputs[0]).dtype is F16 and not casts:
                y.origins[-1] = replace(origin, arguments=(*origin.arguments[:2], True))


def refuse(**options: object) -> None:
    """Refuse a node that uses any of these inputs or attributes."""
    if used := [name for name, value in options.items() if value]:
        raise InvalidProgram(f"its {', '.join(used)} is not supported")


def is_fixed(value: Value) -> bool:
    """Whether a value is the same for every input that a graph covers."""
    tensors = flat([value])
    if any(x.varies for x in tensors):
        return False
    return not any(sizes_in(stage.body) for stage in in_order(tensors, lambda x: x.stage))


def _narrowed(y: Value, port: OpSchema.FormalParameter, schema: OpSchema, inputs: Sequence[Value]) -> Value:
    """A result in the dtype of the input that shares its type variable, or else of the first floating-point input."""
    given = [(formal, x) for formal, x in zip(schema.inputs, inputs, strict=False) if isinstance(x, Tensor)]
    alike = [x for formal, x in given if formal.type_str == port.type_str] or [x for _, x in given if x.dtype.is_float]
    return y.astype(alike[0].dtype) if isinstance(y, Tensor) and y.dtype is F32 and alike else y


@dataclass(frozen=True)
class Scope:
    """The values that names have in one graph or function. A reader gets the scope, with the `node` it is reading.

    `path` says where that node is. With the count of the questions it has asked, that names a question in the same
    way in every attempt.
    """

    context: Context
    tracer: Tracer
    env: MutableMapping[str, Value]
    path: str = ""
    node: NodeProto = field(default_factory=NodeProto)
    asked: Iterator[int] = field(default_factory=count)

    @property
    def opset(self) -> int:
        return self.context.opsets[domain_of(self.node)]

    def wants(self, place: int) -> bool:
        """Whether the node has an output at this place."""
        return any(self.node.output[place : place + 1])

    def shares(self, given: int, result: int) -> bool:
        """Whether the caller has one buffer for the node's input and its output at these places."""
        pair = *self.node.output[result : result + 1], *self.node.input[given : given + 1]
        return self.env is self.tracer.env and pair in self.tracer.shared

    def key(self, label: object = None) -> str:
        """The name of one of the node's questions: by default, the next."""
        return f"{self.path}?{next(self.asked) if label is None else label}"

    def known(self, tensor: Tensor, specialize: bool = True, key: str | None = None) -> np.ndarray:
        """A tensor's elements. If they depend on data, this raises a GraphBreak.

        With `specialize`, the graph may be made for the values of a few integers that they come from instead.
        """
        answer = self.tracer.env.get(key := key or self.key())
        if (tensor := answer if isinstance(answer, Tensor) else tensor).varies:
            sources = self.tracer.sources(tensor)
            few = all(not x.dtype.is_float and x.ndim < 2 and x.shape <= (FEW_INTEGERS,) for x in sources)
            given = self.tracer.inputs >= set(sources) and (tensor in sources or (few and specialize))
            raise GraphBreak(key, tensor, sources if given else ())
        try:
            return self.tracer.values[tensor]
        except Undecided as undecided:
            # Where floats round away from every formula, narrower ranges would hold only a few sizes each.
            if self.tracer.breaks_at_floats and any(node.dtype.is_float for node in find(undecided.expr, Expr)):
                raise GraphBreak(key, tensor) from None
            raise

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

    def extent(self, count: Tensor, most: Dim | None = None) -> Dim:
        """A number that is worked out from the data. One that is at `most` so much needs no graph break."""
        key, bound = self.key(), DEFAULT_BOUND + 1 if most is None else greatest(as_expr(most), {})
        if (
            count.varies
            and 0 < bound <= DEFAULT_BOUND
            and key not in self.tracer.declined
            and key not in self.tracer.env
        ):
            return self.tracer.shared_size(key, count, bound, self.env)
        return as_dim(self.known(count, specialize=False, key=key).item())

    def lookup(self, name: str) -> Value:
        if name and name not in self.env:
            raise InvalidProgram(f"{name!r} is read before anything defines it")
        return self.env[name] if name else None

    def within(self, label: object, values: Mapping[str, Value]) -> Scope:
        """A scope inside this node, in which some names have other values."""
        return Scope(self.context, self.tracer, ChainMap(dict(values), self.env), f"{self.path}/{label}")

    def run_all(self, steps: Iterable[Step], outputs: Iterable[str]) -> tuple[Value, ...]:
        """The values of some names after some steps."""
        for at, step in enumerate(steps):
            self.run(step, f"{self.path}/{at}")
        return tuple(map(self.lookup, outputs))

    def inline(self, label: object, graph: GraphProto, inputs: Sequence[Value] = ()) -> tuple[Value, ...]:
        """The outputs of a graph within this node."""
        given = dict(zip((info.name for info in graph.input), inputs, strict=False))
        scope = self.within(label, {**initializers(graph, self.context.path), **given})
        return scope.run_all(graph.node, (output.name for output in graph.output))

    def standard(self, name: str, *inputs: Value, outputs: int = 1, **attributes: object) -> tuple[Tensor, ...]:
        """The outputs of one of ONNX's own operators, which a fused one is made of."""
        env = {f"x{at}": x for at, x in enumerate(inputs)}
        node = helper.make_node(name, list(env), [f"y{at}" for at in range(outputs)])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items() if item[1] != ())
        context = replace(self.context, opsets={"": _STANDARD_OPSET}, functions={}, formats={})
        results = Scope(context, self.tracer, ChainMap(env, self.env), self.key(), node)._results(node)
        return tuple(leaves(results, Tensor))[:outputs]

    def _call(
        self, function: FunctionProto, inputs: list[Value], attributes: dict[str, AttributeProto]
    ) -> tuple[Value, ...]:
        attributes = {default.name: default for default in function.attribute_proto} | attributes
        env = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        env[RANDOM_STATE] = self.env.get(RANDOM_STATE)
        if graphs := [attribute for attribute in attributes.values() if attribute.HasField("g")]:
            captured = {name: self.env[name] for name in names_read([NodeProto(attribute=graphs)]) if name in self.env}
            if both := captured.keys() & {
                *env,
                *(name for node in nested_nodes(function.node) for name in node.output),
            }:
                raise InvalidProgram(f"a graph that reads {min(both)!r} is not supported, as the function has one too")
            env |= captured
        Scope(self.context.within(function, attributes), self.tracer, env, self.path).run_all(function.node, ())
        return tuple(map(env.get, function.output))

    def _results(self, node: NodeProto) -> Value | tuple[Value, ...]:
        context, inputs = self.context, [self.lookup(name) for name in node.input]
        attributes = attributes_of(node)
        named = {a.name: context.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in attributes}
        given = {name: attribute for name, attribute in named.items() if attribute is not None}
        if function := context.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, inputs, given)
        if reader := context.reader(node):
            values = {name: read_attribute(attribute, context.path) for name, attribute in given.items()}
            return reader(self, *inputs, **values)
        schema = context.schema(node)
        if schema is None or not (schema.has_function or schema.has_context_dependent_function):
            raise InvalidProgram("this operator is not supported")
        defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        # A body is many nodes but one operator, so it computes on 16-bit floats in f32 and rounds once, at its end.
        widened = mapped(inputs, Tensor, wide)
        results = self._call(context.body(node, widened, given), widened, defaults | given)
        return tuple(_narrowed(y, port, schema, inputs) for y, port in zip(results, schema.outputs, strict=False))

    def run(self, node: Step, path: str) -> None:
        """Define a node's outputs."""
        if callable(node):
            node(replace(self, path=path))
            return
        try:
            results = Scope(self.context, self.tracer, self.env, path, node)._results(node)
            results = results if isinstance(results, tuple) else (results,)
            if beyond := [name for name in node.output[len(results) :] if name]:
                raise InvalidProgram(f"its output {beyond[0]!r} is not supported")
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
