"""An ONNX model that has been read, and found to need nothing that is missing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx

from refcomp.frontend.onnx import control, protos
from refcomp.frontend.onnx.context import Context, only_concatenated, opsets_of
from refcomp.frontend.onnx.decoders import caches_of, decoder_of
from refcomp.frontend.onnx.narrow import formats_of
from refcomp.frontend.onnx.protos import port_of
from refcomp.frontend.onnx.readers import READERS, microsoft
from refcomp.frontend.onnx.segments import Segment
from refcomp.frontend.onnx.streams import draws
from refcomp.frontend.ports import ModelMetadata, Ports
from refcomp.graph.specialize import RANDOM_STATE, Feeds, History, Inputs, Specialization
from refcomp.spec.addresses import extent_at
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Const, Expr, Var, variables
from refcomp.spec.graph import Graph, Program
from refcomp.spec.limits import MAX_CALLS, bounded
from refcomp.spec.tensor import Data, constant
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats

_WORTH_CACHING = 32  # nodes
_MACHINE_DOMAINS = "com.microsoft.nchwc.", "com.ms.internal.nhwc."
_MACHINE_REMEDY = (
    ". onnxruntime saved this file in the layout of one machine. Load the original model, or save it again with "
    "graph_optimization_level = ORT_ENABLE_EXTENDED"
)


def _metadata(proto: onnx.ModelProto) -> ModelMetadata:
    graph, custom = proto.graph, {entry.key: entry.value for entry in proto.metadata_props}
    texts = proto.producer_name, graph.name, graph.doc_string, proto.domain, proto.doc_string
    return ModelMetadata(*texts, proto.model_version, custom)


class Model(Program, Ports):
    """Nodes and weights. A graph is traced from them for each kind of input that the model meets."""

    @bounded()
    @default_floats()
    def __init__(
        self,
        source: Any,
        folder: str = "",
        edit: Callable[[onnx.GraphProto], None] | None = None,
        supply: Callable[[onnx.GraphProto], Mapping[int, memoryview]] = lambda graph: {},
    ) -> None:
        """`folder` has the external data of a model without a path. `edit` may change the types in a copy of it.

        `supply` gives raw data for some initializers, by their positions, in place of what the model stores.
        """
        proto, path, raw = protos.read_model(source)
        raw = {**raw, **supply(proto.graph)}
        self._open(proto, path or (Path(folder, "model.onnx").absolute() if folder else None), raw, edit=edit)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.proto, self.entry.context.path, {name: x.constant.array for name, x in self.weights.items()}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        proto, path, arrays = state
        self._open(proto, path, {}, {name: constant(array, name=name) for name, array in arrays.items()})

    def _open(
        self,
        proto: onnx.ModelProto,
        path: Any,
        raw: Mapping[int, Any],
        weights: Any = None,
        edit: Callable[[onnx.GraphProto], None] | None = None,
    ) -> None:
        self.proto = protos.without_weights(proto)
        graph, opsets = self.proto.graph, opsets_of(proto)
        if edit:
            edit(graph)
        functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}
        context = Context({**READERS, **control.READERS}, opsets, functions, path, vendor=microsoft.READERS)
        if opsets.get("", 0) > onnx.defs.onnx_opset_version():
            raise InvalidProgram(f"the model is of opset {opsets['']}, which is newer than the installed onnx package")
        if context.calls(graph.node, {}) > MAX_CALLS:
            raise InvalidProgram(f"the model has more than {MAX_CALLS:,} operators, counting each call of a function")
        lacks = {"operators": context.missing(graph.node), "element types": protos.missing_types(proto)}
        parts = [f"{kind} that are not supported: {', '.join(sorted(some))}" for kind, some in lacks.items() if some]
        if parts:
            bound = any(name.startswith(_MACHINE_DOMAINS) for name in lacks["operators"])
            raise InvalidProgram(f"the model needs {'; and '.join(parts)}{_MACHINE_REMEDY if bound else ''}")
        context.check(graph.node)
        for function in functions.values():
            context.within(function, {}).check(function.node)
        nodes = protos.in_running_order(graph.node)
        formats, joined = formats_of(graph, nodes), only_concatenated(nodes, (info.name for info in graph.output))
        context = replace(context, formats=formats, concatenated=joined)
        self.weights = protos.weights_of(proto.graph, path, raw) if weights is None else weights
        weights = protos.initializers(graph, path, self.weights)
        self.ports = {info.name: port_of(info) for info in graph.input}
        self.results = [port_of(info) for info in graph.output]
        self.input_names = tuple(name for name in self.ports if name not in weights)
        self.output_names = tuple(port.name for port in self.results)
        ports = [self.ports[name] for name in self.input_names]
        if untyped := [port.name for port in ports if port.dtype is None]:
            raise InvalidProgram(f"the input {untyped[0]} has no type")
        # The inputs and outputs that callers have as arrays of ml_dtypes, and a graph as uint8.
        self.coded = {name: formats[name].numpy for name in (*self.ports, *self.output_names) if name in formats}
        self.plain = not self.coded and all(port.type.startswith("tensor") and port.shape is not None for port in ports)
        labels = {port.name: port.labels for port in ports if port.type.startswith("tensor")}
        self.eager = self.plain and not self.size_params
        flags = {name: x.constant.array for name, x in self.weights.items() if x.dtype is DType.BOOL}
        false, opset = {name for name, x in flags.items() if name not in self.ports and not x.any()}, opsets.get("", 0)
        drawing = draws(nodes, opset, false) or any(draws(function.node, opset) for function in functions.values())
        self.random_state = {RANDOM_STATE: np.zeros((1, 2), np.uint64)} if drawing else {}
        labels |= {name: [None, None] for name in self.random_state}
        self.caches = caches_of(nodes, {port.name: port for port in ports}, self.output_names)
        self.decoder = decoder = decoder_of(nodes, ports, self.results, self.caches) if self.plain else None
        self.entry = Segment(context, nodes, self.output_names, weights, labels)
        if decoder:
            self.entry = replace(self.entry, labels={**labels, **decoder.labels}, ranges=decoder.ranges)
        self.metadata = _metadata(self.proto)

    def __str__(self) -> str:
        try:
            return onnx.printer.to_text(self.proto)
        except UnicodeDecodeError:
            raise InvalidProgram("the model cannot be printed: some text in it is not UTF-8") from None

    def identity(self) -> tuple[str, list[Data]] | None:
        if len(self.entry.steps) < _WORTH_CACHING or protos.reads_files(self.proto):  # which a digest would not cover
            return None
        weights = {name: weight.constant for name, weight in self.weights.items()}
        text = f"{onnx.__version__} {[(name, data.digest) for name, data in weights.items()]}"
        return hashlib.sha256(text.encode() + self.proto.SerializeToString()).hexdigest(), list(weights.values())

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        return self.entry.specialize(inputs, history)

    def expected(self, inputs: Inputs) -> Sequence[Inputs]:
        return self.decoder.expected(inputs) if self.decoder else ()

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """The inputs' types, with a size parameter for each dimension that is not fixed."""
        found = []
        for port in map(self.ports.__getitem__, self.input_names):
            dims = zip(port.labels, port.shape or (), strict=True)
            shape = tuple(Const(size) if label is None else Var(label, bound=DEFAULT_BOUND) for label, size in dims)
            found.append(Buffer(port.name, shape, port.dtype or DType.F32))
        return tuple(found)

    @property
    def size_params(self) -> Sequence[Var]:
        return sorted(variables([extent for x in self.inputs for extent in x.shape]), key=lambda var: var.name)

    def zeros(self, sizes: Mapping[str, int]) -> Feeds | None:
        return self.example(sizes=sizes) if self.plain else None

    def at(self, sizes: Mapping[str, int]) -> Graph | None:
        whole = self.plain and replace(self.entry, labels={}).whole(self.example(1, sizes))
        return whole.program if whole and isinstance(whole.program, Graph) and not whole.speculates else None

    def example(self, size: int = 2, sizes: Mapping[str, int] = MappingProxyType({})) -> dict[str, np.ndarray]:
        """Inputs of zeros that take no memory, with `size` for each dimension that is neither fixed nor in `sizes`."""

        def length(extent: Expr) -> int:
            return extent_at(extent, {var.name: sizes.get(var.name, size) for var in variables(extent)})

        try:
            zeros = {x.name: np.broadcast_to(np.zeros((), x.dtype.numpy), [*map(length, x.shape)]) for x in self.inputs}
        except ValueError:
            raise InvalidProgram("an input's shape is too large for memory") from None
        return zeros | self.random_state
