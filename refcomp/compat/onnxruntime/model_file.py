"""What `optimized_model_filepath` gets: the session's model as ONNX, with all that its options gave it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper

from refcomp.compat.onnxruntime.options import SAVED_DATA, SAVED_DATA_FROM, SessionOptions
from refcomp.frontend.onnx import protos
from refcomp.frontend.onnx.model import Model
from refcomp.support.drafts import writing
from refcomp.support.errors import Error

MOST_INLINE = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)
"""Weights of more bytes than this go to a file of their own, since protobuf's limit must leave room for the nodes."""


def _with_tensors(model: Model) -> tuple[onnx.ModelProto, list[tuple[TensorProto, np.ndarray]]]:
    """A copy of the model that names no other file, and the data of each tensor in it that now lacks its own."""
    (proto := onnx.ModelProto()).CopyFrom(model.proto)
    outside = filter(external_data_helper.uses_external_data, protos.tensors_in(proto))
    pairs = [(tensor, protos.read_tensor(tensor, model.entry.context.path).constant.array) for tensor in outside]
    for tensor, _ in pairs:
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    packed = {tensor.name: tensor for tensor in proto.graph.initializer}
    sparse = {tensor.values.name for tensor in proto.graph.sparse_initializer}
    for name, array in ((name, x.constant.array) for name, x in model.weights.items() if name not in sparse):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        pairs.append(
            (packed.get(name) or proto.graph.initializer.add(name=name, data_type=kind, dims=array.shape), array)
        )
    return proto, pairs


def _same(first: Path, second: Path | str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def save_model(
    model: Model, options: SessionOptions, source: str | None, data_files: Callable[[], Iterable[Path]]
) -> None:
    """Write the model, and its weights beside it if they are large or an entry asks.

    `source` is the file that it was read from, if there is one, and `data_files` are those of its tensors.
    """
    (proto, pairs), path = _with_tensors(model), Path(options.optimized_model_filepath)
    name, least = options.entries.get(SAVED_DATA, ""), options.entries.get(SAVED_DATA_FROM, "1024")
    if not name and sum(array.nbytes for _, array in pairs) > MOST_INLINE:
        name = f"{path.name}.data"
    if not least.isdecimal():
        raise Error(f"{SAVED_DATA_FROM} must be a whole number, not {least!r:.60}")
    files = [path, *[path.parent / name] * bool(name)]
    if name and (_same(*files) or ".." in Path(name).parts or Path(name).is_absolute()):
        raise Error(f"{SAVED_DATA} must name another file within the folder of {path}, not {name!r}")
    if not (source and _same(path, source)):  # a model may be saved over itself, but not over its parts
        for needed in (*data_files(), *map(Path, filter(None, [source]))):
            if any(_same(file, needed) for file in files):
                raise Error(f"cannot write {path}: it would replace {needed}, which the model is read from")
    with writing(*files) as (stream, *beside):
        for tensor, array in pairs:
            if beside and array.nbytes >= max(int(least), 1):
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in (("location", name), ("offset", beside[0].tell()), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                beside[0].write(array.reshape(-1).view(np.uint8).data)
            else:
                tensor.raw_data = array.tobytes()
        as_text = path.suffix.lower() == ".onnxtxt"
        stream.write(onnx.printer.to_text(proto).encode() if as_text else proto.SerializeToString())
