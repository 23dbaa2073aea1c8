"""Reads ONNX files, tensors and attributes, and refuses those that are damaged."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, external_data_helper, numpy_helper

from refcomp.frontend.files import read_text, refuse_kernel
from refcomp.frontend.onnx.wire import split_weights
from refcomp.frontend.ports import Port
from refcomp.ops.movement import reshape
from refcomp.ops.packed import FORMATS, unpack
from refcomp.spec.dtypes import U8, DType
from refcomp.spec.limits import MAX_CHARACTERS
from refcomp.spec.tensor import Tensor, copied_constant
from refcomp.spec.text.source import split
from refcomp.support.cores import usable_cores
from refcomp.support.errors import InvalidProgram
from refcomp.support.pages import WORTH_A_FILE, Copier, FileView, in_memory, page_out, spilling

DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}
_NUMPY_NAMES = {code: onnx.helper.tensor_dtype_to_np_dtype(code).name for code in onnx.helper.get_all_tensor_dtypes()}
STORAGE = {code: FORMATS[name] for code, name in _NUMPY_NAMES.items() if name in FORMATS}
"""The storage formats by their numbers in ONNX. An older onnx package lacks some."""
_MOST_READERS = 4
_T = TypeVar("_T")
Stored = TensorProto | SparseTensorProto


def dtype_of(code: int) -> DType:
    """The dtype that ONNX numbers `code`."""
    if code not in DTYPES:
        raise InvalidProgram(f"the ONNX element type {_type_name(code)} is not supported")
    return DTYPES[code]


def _type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def types_named(node: NodeProto) -> set[int]:
    """The element types that a node's attributes hold or ask for."""
    return {a.i if a.name in ("to", "output_dtype") else a.t.data_type for a in node.attribute}


def missing_types(model: ModelProto) -> set[str]:
    """The element types that a model stores, takes, gives or casts to, and that refcomp lacks."""
    graph = model.graph
    codes = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    codes |= {tensor.data_type for tensor in graph.initializer}
    codes = codes.union(*map(types_named, nested_nodes(graph.node))) - STORAGE.keys()
    for function in model.functions:  # a value's storage format is not followed through calls
        codes.update(*map(types_named, nested_nodes([*function.node, NodeProto(attribute=function.attribute_proto)])))
    return set(map(_type_name, codes - {TensorProto.UNDEFINED, *DTYPES}))


def port_of(info: onnx.ValueInfoProto) -> Port:
    """What a graph declares of an input or an output."""
    kind, spelling = info.type, "{}"
    while (wrapper := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        spelling = spelling.format("seq({})" if wrapper == "sequence_type" else "optional({})")
        kind = getattr(kind, wrapper).elem_type
    if wrapper not in (None, "tensor_type"):
        raise InvalidProgram(f"{info.name} is of the ONNX kind {wrapper}, which is not supported")
    tensor = kind.tensor_type
    dims = tensor.shape.dim
    shape = [n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param or None for n in dims]
    codes = tensor.elem_type in STORAGE and spelling == "{}"
    dtype = U8 if codes else dtype_of(tensor.elem_type) if tensor.elem_type else None
    spelling = spelling.format(f"tensor({TensorProto.DataType.Name(tensor.elem_type).lower()})")
    return Port(info.name, spelling, shape if tensor.HasField("shape") else None, dtype)


def _brief(error: Exception) -> str:
    return " ".join(str(_text(error.args[0]) if len(error.args) == 1 else error).split())[:200]


def _contents(path: Path) -> memoryview:
    """A file's bytes, without a copy unless it is empty or a pipe."""
    with path.open("rb") as file:
        try:
            return memoryview(FileView(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):
            return memoryview(file.read())


def read_model(source: object) -> tuple[ModelProto, Path | None, Mapping[int, memoryview]]:
    """The model in a path, in bytes or in a proto; its path, beside which its external data may be; and the raw data
    that was taken out of its initializers."""
    raw: Mapping[int, memoryview] = {}
    if not isinstance(source, ModelProto | bytes | bytearray | memoryview | str | os.PathLike):
        raise InvalidProgram(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    what = f"{str(path)[:200]!r}" if path else "the model"
    try:
        if path and path.suffix.lower() == ".onnxtxt":
            if len(text := read_text(path)) > MAX_CHARACTERS:
                raise InvalidProgram(f"{what} has more than {MAX_CHARACTERS:,} characters; save it as .onnx")
            model = onnx.parser.parse_model("\n".join(split(text)))
        elif isinstance(source, ModelProto):
            model = source
        else:
            data = _contents(path) if path else memoryview(bytes(source))  # type: ignore[arg-type]
            refuse_kernel(data, what)
            rest, raw = split_weights(data)
            model = ModelProto.FromString(rest)
    except OSError as error:
        raise InvalidProgram(f"cannot read {what}: {error.strerror}") from None
    except InvalidProgram:
        raise
    except Exception as error:  # protobuf's and onnx's parsers share no narrower class
        raise InvalidProgram(f"{what} is truncated, corrupt or not ONNX: {_brief(error)}") from None
    if not model.graph.output or not model.opset_import:
        lacks = "opset" if model.graph.output else "graph with outputs"
        raise InvalidProgram(f"{what} is truncated, corrupt or not ONNX: it has no {lacks}")
    graph, nodes = model.graph, list(_all_nodes(model))
    names = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    names += [item.domain for item in (*nodes, *model.opset_import)] + [node.op_type for node in nodes]
    if bytes in map(type, names):  # as protobuf gives a string that it cannot decode
        raise InvalidProgram(f"{what} is truncated, corrupt or not ONNX: a name in it is not UTF-8")
    return model, path.absolute() if path else None, raw


def without_weights(model: ModelProto) -> ModelProto:
    """A copy of a model that lacks its initializers, but for the types and shapes of those in a storage format."""

    def fields(message: ModelProto | GraphProto) -> dict[str, Any]:
        return {f.name: _text(value) for f, value in message.ListFields() if f.name not in ("graph", "initializer")}

    packed = [p for p in model.graph.initializer if p.data_type in STORAGE]
    types = [TensorProto(name=p.name, data_type=p.data_type, dims=p.dims) for p in packed]
    return ModelProto(graph=GraphProto(initializer=types, **fields(model.graph)), **fields(model))


def _text(value: _T | bytes) -> _T | str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _layout(proto: TensorProto) -> tuple[DType, tuple[int, ...]]:
    """The dtype and shape of a tensor's data, which for a storage format is a vector of bytes."""
    if format := STORAGE.get(proto.data_type):
        return U8, (int(format.bytes_for(proto.dims)),)
    return dtype_of(proto.data_type), tuple(proto.dims)


def stored_bytes(proto: TensorProto) -> int:
    """The size of a tensor's raw data."""
    dtype, shape = _layout(proto)
    return math.prod(shape) * dtype.bytes


def _external(proto: TensorProto, path: Path | None) -> np.ndarray:
    info = external_data_helper.ExternalDataInfo(proto)
    if path is None:
        raise InvalidProgram(f"{proto.name} is stored outside the model, so the model must be given by its path")
    file, what = (path.parent / info.location).resolve(), f"the external data of {proto.name}, {info.location!r},"
    # A download cache links the model and its data to files in another folder, which is then the model's too.
    if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise InvalidProgram(f"{what} is outside the model's folder")
    if not file.is_file():
        raise InvalidProgram(f"{what} is missing")
    dtype, shape = _layout(proto)
    array = np.memmap(file, dtype.numpy, "r", info.offset or 0, shape)
    if info.length not in (None, 0, array.nbytes):
        raise InvalidProgram(f"{what} has a length of {info.length} bytes, but its shape needs {array.nbytes}")
    return array


def read_tensor(proto: Stored, path: Path | None, copy: Copier = in_memory, raw: memoryview | None = None) -> Tensor:
    """A dense or sparse tensor as a constant. One in a storage format stays packed."""
    stored = proto.values if isinstance(proto, SparseTensorProto) else proto
    dtype, shape = _layout(stored)
    try:
        if raw is not None:
            array = np.frombuffer(raw, dtype.numpy).reshape(shape)
        elif external_data_helper.uses_external_data(stored):
            array = np.empty(shape, dtype.numpy) if 0 in shape else _external(stored, path)
        elif stored.data_type in STORAGE:  # an element of int32_data holds one byte of it
            packed = stored.raw_data or np.array(stored.int32_data).astype(np.uint8)
            array = np.frombuffer(packed, np.uint8).reshape(shape)
        else:
            array = numpy_helper.to_array(stored)
        if isinstance(proto, SparseTensorProto):
            places, values = read_tensor(proto.indices, path).constant.array, array
            array = np.zeros(tuple(proto.dims), dtype_of(stored.data_type).numpy)
            array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = values
    except (ValueError, TypeError, IndexError, OSError, OverflowError, MemoryError) as error:
        raise InvalidProgram(f"the tensor {stored.name!r} is truncated or corrupt: {_brief(error)}") from None
    return copied_constant(array, None, stored.name or "constant", copy)


def read_tensor_file(path: Path) -> tuple[str, np.ndarray]:
    """The name and values of the tensor in a file such as the input_0.pb of ONNX's test data."""
    data = bytes(_contents(path))
    try:
        proto = TensorProto.FromString(data)
        if proto.data_type and not external_data_helper.uses_external_data(proto):
            return _text(proto.name), numpy_helper.to_array(proto)
        reason = "it has no element type, or its values are in another file"
    except Exception as error:  # protobuf's and onnx's parsers share no narrower class
        reason = _brief(error)
    raise InvalidProgram(f"{path} is truncated, corrupt or not one ONNX tensor: {reason}")


def tensors_in(message: Any) -> Iterator[TensorProto]:
    """The tensors of a model or of a part of one, wherever in it they are."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_in(part)


def external_files(source: object, folder: Path | None = None) -> set[Path]:
    """The files in which a model's tensors are stored. They are beside it, or without a path in `folder`."""
    model, path, _ = read_model(source)
    names = (x.value for tensor in tensors_in(model) for x in tensor.external_data if x.key == "location")
    return {(path.parent if path else folder or Path()) / _text(name) for name in names}


def weights_of(graph: GraphProto, path: Path | None, raw: Mapping[int, memoryview]) -> dict[str, Tensor]:
    """A graph's initializers by name, as the constants that they are stored as."""
    protos = [(p.name, p) for p in graph.initializer] + [(p.values.name, p) for p in graph.sparse_initializer]
    sizes = list(map(stored_bytes, graph.initializer))

    def read(at: int) -> tuple[str, Tensor]:
        tensor = read_tensor(protos[at][1], path, copy, raw.get(at))
        page_out(tensor.constant.array)
        return protos[at][0], tensor

    # Copying and hashing are most of a warm start, and neither holds the interpreter's lock.
    with spilling(sizes) as copy, ThreadPoolExecutor(min(usable_cores(), _MOST_READERS)) as threads:
        tensors: Iterator[tuple[str, Tensor]] = map(read, range(len(protos)))
        with suppress(RuntimeError):  # no thread may start, as once the main one has ended
            tensors = threads.map(read, range(len(protos))) if sum(sizes) >= WORTH_A_FILE else tensors
        return dict(tensors)


def _unpacked(proto: Stored, data: Tensor) -> Tensor:
    """A stored tensor in its own shape. One in a storage format has a code in each element."""
    if not (isinstance(proto, TensorProto) and (format := STORAGE.get(proto.data_type))):
        return data
    return reshape(data, list(proto.dims)) if format.bits == 8 else unpack(data, f"uint{format.bits}", list(proto.dims))


def initializers(
    graph: GraphProto, path: Path | None, weights: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The values of a graph's initializers by name. They are read, unless `weights_of` has given them already."""
    stored = weights_of(graph, path, {}) if weights is None else weights
    return {**stored, **{p.name: _unpacked(p, stored[p.name]) for p in graph.initializer}}


def read_attribute(attribute: onnx.AttributeProto, path: Path | None) -> object:
    """An attribute as a number, text, a constant, a graph, or a tuple of those."""

    def convert(value: object) -> object:
        if isinstance(value, Stored):
            return _unpacked(value, read_tensor(value, path))
        if isinstance(value, list):
            return tuple(map(convert, value))
        return _text(value)

    return convert(onnx.helper.get_attribute_value(attribute))


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Some nodes, and those of the graphs within them."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nested_nodes(attribute.g.node)


def _all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return nested_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])


def reads_files(model: ModelProto) -> bool:
    """Whether a tensor within some node, or a function's default, is stored outside the model."""
    attributes = [a for node in _all_nodes(model) for a in node.attribute]
    attributes += [a for function in model.functions for a in function.attribute_proto]
    return any(b"location" in attribute.SerializeToString() for attribute in attributes)  # the key of a file's name


def names_read(nodes: Iterable[NodeProto]) -> set[str]:
    """The names that some nodes, or the graphs within them, may read."""
    inner = list(nested_nodes(nodes))
    returned = {output.name for node in inner for attribute in node.attribute for output in attribute.g.output}
    return {name for node in inner for name in node.input} | returned


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Nodes with each after those that it reads. ONNX asks for that order, but tools that edit models break it."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    if twice := [name for at, node in enumerate(nodes) for name in node.output if name and makers[name] != at]:
        raise InvalidProgram(f"two nodes define {twice[0]!r}")
    if all(makers.get(name, -1) < at for at, node in enumerate(nodes) for name in node.input):
        return list(nodes)
    needs = {at: sorted(makers[name] for name in names_read([node]) if name in makers) for at, node in enumerate(nodes)}
    try:
        return [nodes[at] for at in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise InvalidProgram(f"the nodes form a cycle through {nodes[error.args[1][0]].output[0]!r}") from None
