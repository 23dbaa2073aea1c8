"""What ONNX nodes mean at one place in a model: their schemas, and the functions that define them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, OperatorSetIdProto
from onnx.defs import OpSchema

from refcomp.frontend.onnx.protos import nested_nodes
from refcomp.frontend.onnx.signatures import misfit
from refcomp.graph.specialize import Nested
from refcomp.ops.packed import Format
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

Value: TypeAlias = "Nested[Tensor]"
"""What a name stands for: a tensor, a sequence, or an optional that is empty."""
Reader = Callable[..., "Value | tuple[Value, ...]"]
Ints = Sequence[int]
Listed = Tensor | Ints | None
"""An input of integers, which older opsets have as an attribute."""
FunctionKey = tuple[str, str, str]
"""A function's domain, name and overload."""

MAX_NESTING = 40
OLDEST_OPSET = 7
"""Older ones are read only as far as they agree with it."""


@dataclass(frozen=True)
class Context:
    """`attributes` are those of the function call that the nodes are within.

    The values that `formats` names are of a storage format, and their tensors hold its codes. Nothing but
    ConcatFromSequence reads the sequences that are `concatenated`, so in those `[stack]` may stand for its rows.
    `vendor` has the readers of operators that ONNX does not define.
    """

    readers: Mapping[str, Reader]
    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, FunctionProto]
    path: Path | None
    formats: Mapping[str, Format] = field(default_factory=dict)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0
    concatenated: Set[str] = frozenset()
    vendor: Mapping[str, Reader] = field(default_factory=dict)

    def within(self, function: FunctionProto, attributes: Mapping[str, AttributeProto]) -> Context:
        """The context of a function's body."""
        if self.depth > MAX_NESTING:
            raise InvalidProgram(f"functions call each other more than {MAX_NESTING} deep")
        opsets = {**self.opsets, **opsets_of(function)}
        graphs = NodeProto(attribute=[attribute for attribute in attributes.values() if attribute.HasField("g")])
        joined = only_concatenated([*function.node, graphs], function.output)
        return replace(
            self, opsets=opsets, formats={}, attributes=attributes, depth=self.depth + 1, concatenated=joined
        )

    def schema(self, node: NodeProto) -> Any:
        """ONNX's definition of a node's operator, or None. onnx's stub of `OpSchema` lacks its functions."""
        domain = domain_of(node)
        return _schema(node.op_type, self.opsets[domain], domain) if domain in self.opsets else None

    def reader(self, node: NodeProto) -> Reader | None:
        """What reads a node, if its function body does not."""
        return (self.readers if self.schema(node) else self.vendor).get(name_of(node))

    def check(self, nodes: Iterable[NodeProto]) -> None:
        """Refuse a node, among these or within them, that breaks its operator's schema."""
        for node in nested_nodes(nodes):
            reason = None
            if schema := self.schema(node):
                reason = _misfit(node, schema, self.opsets[schema.domain])
            elif (node.domain, node.op_type, node.overload) not in self.functions and (reader := self.reader(node)):
                reason = misfit(reader, node.input, {attribute.name for attribute in attributes_of(node)})
            if reason:
                raise InvalidProgram(f"{title(node)}: {reason}")

    def body(self, node: NodeProto, inputs: Sequence[Value], attributes: Mapping[str, AttributeProto]) -> FunctionProto:
        """The function that ONNX defines a node by, given its inputs and what its attributes refer to."""
        resolved = NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        body = (schema := self.schema(node)) and _body(schema, self.opsets[schema.domain], resolved, inputs)
        if not body or not body.node:
            raise InvalidProgram("ONNX defines no body for these inputs and attributes")
        return body

    def calls(self, nodes: Iterable[NodeProto], counts: dict[FunctionKey, int]) -> int:
        """How many nodes these come to once the model's functions are inlined. `counts` has those of the functions."""
        total = 0
        for node in nested_nodes(nodes):
            function = self.functions.get(key := (node.domain, node.op_type, node.overload))
            if function and key not in counts:
                counts[key] = 1 + self.within(function, {}).calls(function.node, counts)
            total += counts.get(key, 1)
        return total

    def missing(self, nodes: Iterable[NodeProto]) -> set[str]:
        """The operators among some nodes, and within them, that cannot be read."""
        found = set()
        for node in {(n.domain, n.op_type, n.overload): n for n in nested_nodes(nodes)}.values():
            function, schema = self.functions.get((node.domain, node.op_type, node.overload)), self.schema(node)
            if function:
                found |= self.within(function, {}).missing(function.node)
            elif not (self.reader(node) or (schema and schema.has_context_dependent_function)):
                body = schema and schema.has_function and _body(schema, self.opsets[schema.domain], node, [])
                if not body or self.within(body, {}).missing(body.node):
                    found.add(name_of(node))
        return found


def domain_of(node: NodeProto | OperatorSetIdProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def name_of(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}" if domain_of(node) else node.op_type


def title(node: NodeProto) -> str:
    """How an error names a node."""
    return f"{name_of(node)} {(node.name or next(iter(node.output), ''))[:80]!r}"


def attributes_of(node: NodeProto) -> list[AttributeProto]:
    """A node's attributes, but for those that a tool keeps there for itself."""
    return [attribute for attribute in node.attribute if not attribute.name.startswith("__")]


def only_concatenated(nodes: Iterable[NodeProto], outputs: Iterable[str]) -> set[str]:
    """The names that ConcatFromSequence reads, and that no other node reads and no graph returns."""
    joined, others = set[str](), set(outputs)
    for node in nested_nodes(nodes):
        (joined if name_of(node) == "ConcatFromSequence" else others).update(node.input)
        others.update(info.name for attribute in node.attribute for info in attribute.g.output)
    return joined - others


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    """The version of each domain that a model or function imports."""
    return {domain_of(entry): entry.version for entry in owner.opset_import}


@lru_cache(maxsize=1024)
def _schema(name: str, opset: int, domain: str) -> Any:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def _misfit(node: NodeProto, schema: OpSchema, opset: int) -> str | None:
    given, allowed = {attribute.name for attribute in attributes_of(node)}, schema.attributes
    if unknown := sorted(given - allowed.keys()):
        return f"it has no attribute {', '.join(unknown)} in opset {opset}"
    if absent := sorted(name for name, attribute in allowed.items() if attribute.required and name not in given):
        return f"it needs the attribute {', '.join(absent)}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"it cannot take {len(node.input)} inputs"
    return f"it cannot give {len(node.output)} outputs" if len(node.output) > schema.max_output else None


def _type(value: Value) -> onnx.TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type(value[0] if value else None))
    if value is None:
        return onnx.TypeProto()
    shape = [extent if type(extent) is int else None for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)


def _body(schema: Any, opset: int, node: NodeProto, inputs: Sequence[Value]) -> FunctionProto:
    """A schema's function, in the newest version that an opset has. Some are made for the types of the inputs."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if not schema.has_context_dependent_function:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [_type(value).SerializeToString() for value in inputs]
    body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    return FunctionProto.FromString(body)
