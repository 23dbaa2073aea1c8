"""Infers which values of a model are of ONNX's types of 8 bits or fewer, for which refcomp has no arithmetic.

Such a value is read as a uint8 tensor of its codes, so it must reach only the readers that know of that.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import GraphProto, NodeProto

from refcomp.frontend.onnx.context import name_of, title
from refcomp.frontend.onnx.protos import STORAGE, types_named
from refcomp.ops.packed import Format
from refcomp.support.errors import InvalidProgram

_MOVERS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad"}
_TYPED_BY = dict.fromkeys(_MOVERS, 0) | {"CastLike": 1, "QuantizeLinear": 2, "com.microsoft.QuantizeLinear": 2}
"""The input whose type an operator's output has, unless an attribute gives it."""
_AWARE = {*_TYPED_BY, "Constant", "ConstantOfShape", "Shape", "Size", "Cast", "DequantizeLinear"}
_AWARE |= {"com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"}


def _graphs_in(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _output_format(node: NodeProto, formats: dict[str, Format | None]) -> Format | None:
    given, stated = [formats.get(name) for name in node.input], [STORAGE.get(code) for code in types_named(node)]
    returned = [formats.get(output.name) for inner in _graphs_in(node) for output in inner.output]
    used = next(filter(None, [*given, *stated, *returned]), None)
    if used and name_of(node) not in _AWARE:
        raise InvalidProgram(f"{title(node)}: this operator is not supported on {used.name}")
    place = _TYPED_BY.get(name_of(node), len(given))
    return next(filter(None, [*stated, *given[place : place + 1]]), None)


def formats_of(graph: GraphProto, nodes: Iterable[NodeProto]) -> dict[str, Format]:
    """The format of each such value, in a graph whose `nodes` are in running order, and in the graphs within it."""
    formats: dict[str, Format | None] = {}

    def define(name: str, format: Format | None) -> None:
        if name and formats.setdefault(name, format) != format:  # two branches may each use a name
            raise InvalidProgram(f"{name!r} has two types, which is not supported for a storage format")

    def visit(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
        for tensor in graph.initializer:
            define(tensor.name, STORAGE.get(tensor.data_type))
        for info in graph.input:
            define(info.name, STORAGE.get(info.type.tensor_type.elem_type))
        for node in nodes:
            for inner in _graphs_in(node):
                visit(inner, inner.node)
            format = _output_format(node, formats)
            for name in node.output:
                define(name, format)

    visit(graph, nodes)
    return {name: format for name, format in formats.items() if format}
