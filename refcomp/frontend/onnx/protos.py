"""Reads ONNX files, tensors and attributes, and refuses those that are damaged."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper, numpy_helper

from refcomp.spec.dtypes import DType
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.graph import constant
from refcomp.spec.tensor import Tensor

DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}


def dtype_of(code: int) -> DType:
    """The dtype that ONNX numbers `code`."""
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise InvalidProgram(f"the ONNX element type {name} is not supported")
    return DTYPES[code]


def _brief(error: Exception) -> str:
    text = error.args[0].decode(errors="replace") if error.args and isinstance(error.args[0], bytes) else str(error)
    return " ".join(text.split())[:200]


def read_model(source: Any) -> tuple[ModelProto, Path | None]:
    """The model in a path, in bytes or in a proto, and the folder that its external data may be in."""
    if not isinstance(source, ModelProto | bytes | bytearray | memoryview | str | os.PathLike):
        raise InvalidProgram(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    what = f"{str(path)[:200]!r}" if path else "the model"
    try:
        if path and path.suffix.lower() == ".onnxtxt":
            model = onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
        elif isinstance(source, ModelProto):
            model = source
        else:
            model = ModelProto.FromString(path.read_bytes() if path else bytes(source))  # type: ignore[arg-type]
    except OSError as error:
        raise InvalidProgram(f"cannot read {what}: {error.strerror}") from None
    except Exception as error:  # protobuf's and onnx's parsers share no narrower class
        raise InvalidProgram(f"{what} is truncated, corrupt or not ONNX: {_brief(error)}") from None
    if not model.graph.output or not model.opset_import:
        lacks = "opset" if model.graph.output else "graph with outputs"
        raise InvalidProgram(f"{what} is truncated, corrupt or not ONNX: it has no {lacks}")
    return model, path.parent if path else None


def _external(proto: TensorProto, folder: Path | None) -> np.ndarray:
    info = external_data_helper.ExternalDataInfo(proto)
    if folder is None:
        raise InvalidProgram(f"{proto.name} is stored outside the model, so the model must be given by its path")
    file = (folder / info.location).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise InvalidProgram(f"the external data of {proto.name}, {info.location!r}, is outside the model's folder")
    if not file.is_file():
        raise InvalidProgram(f"the external data of {proto.name}, {info.location!r}, is missing")
    return np.memmap(file, dtype_of(proto.data_type).numpy, "r", info.offset or 0, tuple(proto.dims))


def read_tensor(proto: Any, folder: Path | None) -> Tensor:
    """A dense or sparse tensor as a constant."""
    sparse = isinstance(proto, onnx.SparseTensorProto)
    stored = proto.values if sparse else proto
    dtype = dtype_of(stored.data_type)
    try:
        outside = external_data_helper.uses_external_data(stored) and 0 not in stored.dims
        array = _external(stored, folder) if outside else numpy_helper.to_array(stored)
        if sparse:
            places, values = read_tensor(proto.indices, folder).constant.array, array
            array = np.zeros(tuple(proto.dims), dtype.numpy)
            array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = values
    except (ValueError, TypeError, IndexError, OSError, OverflowError, MemoryError) as error:
        raise InvalidProgram(f"the tensor {stored.name!r} is truncated or corrupt: {_brief(error)}") from None
    return constant(array, name=stored.name or "constant")


def initializers(graph: GraphProto, folder: Path | None) -> dict[str, Tensor]:
    """A graph's stored tensors by name."""
    protos = [(p.name, p) for p in graph.initializer] + [(p.values.name, p) for p in graph.sparse_initializer]
    return {name: read_tensor(proto, folder) for name, proto in protos}


def read_attribute(attribute: AttributeProto, folder: Path | None) -> Any:
    """An attribute as a number, text, a constant, a graph, or a tuple of those."""

    def convert(value: Any) -> Any:
        if isinstance(value, TensorProto | onnx.SparseTensorProto):
            return read_tensor(value, folder)
        if isinstance(value, list):
            return tuple(map(convert, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return convert(onnx.helper.get_attribute_value(attribute))


def nested_nodes(nodes: Any) -> Iterator[NodeProto]:
    """Some nodes, and those of the graphs within them."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nested_nodes(attribute.g.node)


def names_read(nodes: Any) -> set[str]:
    """The names that some nodes, or the graphs within them, may read."""
    inner = list(nested_nodes(nodes))
    returned = {output.name for node in inner for attribute in node.attribute for output in attribute.g.output}
    return {name for node in inner for name in node.input} | returned
