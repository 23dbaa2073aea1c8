"""Relax's and Relay's importers, over refcomp's readers."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from refcomp import frontend
from refcomp.compat.tvm.arrays import NDArray, array
from refcomp.compat.tvm.calls import HIDDEN
from refcomp.compat.tvm.modules import IRModule, Mod, replaced
from refcomp.compat.tvm.names import SEE_GUIDE, accept_only, export
from refcomp.spec.graph import Graph, Program
from refcomp.spec.scalar import Dim, as_shape
from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import lazy_import

if TYPE_CHECKING:
    import onnx
    import tflite
    from torch.export import ExportedProgram

Shape = Sequence[Dim | str]


@export("relax.frontend.onnx.from_onnx")
def from_onnx(
    model: onnx.ModelProto,
    shape_dict: Mapping[str, Shape] | None = None,
    dtype_dict: Mapping[str, str] | str | None = None,
    opset: int | None = None,
    *,
    shape: Mapping[str, Shape] | None = None,
    **options: object,
) -> Program:
    """The graph of an ONNX model, with its weights as constants. Relay says `shape` and `dtype` for Relax's dicts."""
    with lazy_import():  # the onnx package is slow to import
        from onnx.helper import make_tensor_value_info, tensor_dtype_to_np_dtype

        from refcomp.frontend.onnx import read

    accept_only(options, "dtype freeze_params keep_params_in_input sanitize_input_names")
    if opset is not None and opset not in [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]:
        raise InvalidProgram(f"a model is read at its own opset, which is not {opset}; {SEE_GUIDE}")
    if isinstance(dtypes := dtype_dict or options.get("dtype"), Mapping):  # a string overrides nothing in TVM
        ports = [port for port in model.graph.input if port.name in dtypes]
        _agree("dtype", dtypes, {x.name: tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type).name for x in ports})
    model, shapes = copy.deepcopy(model), dict(shape_dict or shape or {})
    for port in (port for port in model.graph.input if port.name in shapes):
        extents = [n if isinstance(n, str) else int(n) for n in shapes.pop(port.name)]
        port.CopyFrom(make_tensor_value_info(port.name, port.type.tensor_type.elem_type, extents))
    if shapes:
        raise InvalidProgram(f"the model has no input {min(shapes)!r}")
    return read(model)


@export("relay.frontend.from_tflite")
def from_tflite(
    model: tflite.Model, shape_dict: Mapping[str, Shape] | None = None, dtype_dict: Mapping[str, str] | None = None
) -> tuple[Graph, dict[str, object]]:
    """The graph of a TFLite model, and no parameters."""
    graph = frontend.parse(bytes(model._tab.Bytes))
    assert isinstance(graph, Graph)
    inputs = dict(zip(graph.input_names, graph.inputs, strict=True))
    shapes = {name: tuple(map(int, shape)) for name, shape in (shape_dict or {}).items()}
    _agree("shape", shapes, {name: as_shape(x.shape) for name, x in inputs.items()})
    _agree("dtype", dtype_dict or {}, {name: x.dtype for name, x in inputs.items()})
    return graph, {}


def _agree(what: str, given: Mapping[str, object], own: Mapping[str, object]) -> None:
    """Refuse to give a model's input another type than its own."""
    for name in given.keys() & own.keys():
        if str(given[name]) != str(own[name]):
            raise InvalidProgram(f"the {what} of the input {name!r} is {own[name]}, and cannot be made {given[name]}")


@export("relax.frontend.torch.from_exported_program")
def from_exported_program(
    exported_program: ExportedProgram,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    run_ep_decomposition: bool = True,
    custom_convert_map: Mapping[str, object] | None = None,
) -> IRModule:
    """The module of what `torch.export.export` gave. As in TVM, `main` returns a tuple unless it is told to unwrap."""
    with lazy_import():
        from refcomp.frontend.torch import fx, interface, model

    accept_only(["custom_convert_map"] if custom_convert_map else [], "")
    graph = interface.from_exported_program(exported_program, keep_params_as_input)
    read = graph.model or graph
    written = dict(graph.aliases)
    own = [name for name in read.output_names if name not in written and not name.startswith("check ")]
    names = {name: name + HIDDEN for name in graph.output_names}
    names |= {
        name: "output" if unwrap_unit_return_tuple and len(own) == 1 else f"output.{at}" for at, name in enumerate(own)
    }
    aliases = tuple((names[y], x) for y, x in graph.aliases)
    if isinstance(read, model.Model):
        graph = graph.but(
            model=replace(read, output_names=tuple(map(names.__getitem__, read.output_names)), aliases=aliases)
        )
    graph = graph.but(output_names=tuple(names.values()), aliases=aliases)
    kept = exported_program.parameters() if keep_params_as_input else ()
    weights = [array(np.asarray(fx.data_of(x).array)) for x in kept]
    return replaced(graph, {}, params={"main": weights})


@export("relax.frontend.detach_params")
def detach_params(mod: Mod) -> tuple[Mod, Mapping[str, Sequence[NDArray]]]:
    """A module, and the weights that its importer left to be passed to each function."""
    if isinstance(mod, IRModule) and mod.params:
        return replaced(mod, {}, params={}), dict(mod.params)
    return mod, {"main": []}


export("relay.frontend.from_onnx")(lambda *args, **named: (from_onnx(*args, **named), {}))
export("relax.frontend.tflite.from_tflite")(lambda *args, **named: from_tflite(*args, **named)[0])
export("parser.parse parser.fromtext relay.parse relay.fromtext")(lambda source: frontend.parse(source))
