"""Relax's and Relay's ways to make a `refcomp.Graph`. A variable, an expression and a type are all `te` tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from refcomp import frontend
from refcomp.compat.tvm import expressions
from refcomp.compat.tvm.modules import IRModule, Member, Tensors
from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, accept_only, export, export_all
from refcomp.spec.dtypes import DTypeLike
from refcomp.spec.graph import Graph, Program, leaves
from refcomp.spec.identifiers import fresh
from refcomp.spec.ir import Func
from refcomp.spec.scalar import Dim, as_shape
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import lazy_import

if TYPE_CHECKING:
    import onnx
    import tflite

Shape = Sequence[Dim | str]


@export("relax.TensorStructInfo relax.TensorType relay.TensorType")
def tensor_type(shape: object = None, dtype: DTypeLike = "float32", ndim: int = -1) -> Tensor:
    """A placeholder that stands for its type. An extent that is a name is a size parameter."""
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise InvalidProgram(f"a tensor's type needs a shape, as none is inferred; {SEE_GUIDE}")
    extents = [expressions.var(n, "int64") if isinstance(n, str) and n.isidentifier() else n for n in shape]
    return expressions.placeholder(extents, dtype)


@export("relax.Var relay.var")
def var(
    name_hint: str, type_annotation: object = None, shape: object = None, dtype: DTypeLike = "float32", **named: object
) -> Tensor:
    """An input. Each version of TVM has its own keyword for the type."""
    accept_only(named, "struct_info ty span")
    given = type_annotation or named.get("struct_info") or named.get("ty") or shape
    kind = given if isinstance(given, Tensor) else tensor_type(given, dtype)
    return expressions.placeholder(kind.shape, kind.dtype, name_hint)


def function(params: Sequence[Tensor], body: object, name: str = "main") -> Graph:
    """The graph of a tensor or a tuple. The outputs' names tell a tuple of one from a tensor."""
    outputs = {f"output.{at}": x for at, x in enumerate(body)} if isinstance(body, Sequence) else {"output": body}
    return Graph.of(params, outputs, name)


@export("relay.Function")
def relay_function(params: Sequence[Tensor], body: Tensors, ret_type: Tensors | None = None) -> Graph:
    if ret_type is not None and repr(ret_type) != repr(body):
        raise InvalidProgram(f"the function gives {body}, but its type says {ret_type}")
    return function(params, body)


@export("relay.analysis.free_vars")
def free_vars(expr: Tensors) -> list[Tensor]:
    """The inputs that a Relay expression reads, from left to right."""
    found, pending = dict[Tensor, None](), leaves(expr, Tensor)[::-1]
    while pending:
        if (x := pending.pop()) not in found:
            found[x] = None
            pending += (x.origins[-1].inputs if x.origins else x.op.inputs)[::-1]
    return [x for x in found if not (x.origins or x.stage or x.constant)]


@export("relax.BlockBuilder")
class BlockBuilder(Incomplete):
    """Collects a module. A tensor already knows how it is computed, so to emit one is to return it."""

    dataflow = staticmethod(nullcontext)
    emit = emit_output = normalize = staticmethod(lambda expr, name_hint="": expr)
    emit_te = call_te = staticmethod(expressions.emit_te)

    def __init__(self, mod: Mapping[str, Member] | None = None) -> None:
        self._module = IRModule(mod or {})
        self._open: list[tuple[str, Sequence[Tensor]]] = []

    @contextmanager
    def function(self, name: str, params: Sequence[Tensor] = (), attrs: object = None, **flags: bool) -> Iterator[None]:
        accept_only(flags, "pure private")
        self._open.append((name, params))
        self._module.pop(name, None)
        try:
            yield
        finally:
            self._open.pop()
        if name not in self._module:
            raise InvalidProgram(f"the function {name} ends without emit_func_output")

    def emit_func_output(self, output: Tensors, params: Sequence[Tensor] = ()) -> None:
        if not self._open:
            raise InvalidProgram("emit_func_output belongs within `with bb.function(...)`")
        name, declared = self._open[-1]
        self._module[name] = function(declared or params or [], output, name)

    def add_func(self, func: Func, func_name: str) -> Member:
        return self._module.setdefault(name := fresh(func_name, self._module), func.but(name=name))

    def get(self) -> IRModule:
        return IRModule(self._module)

    finalize = get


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


export_all("relax relay", Tuple=tuple, TupleGetItem=lambda tuple_value, index: tuple_value[index], ShapeExpr=tuple)
export("relay.frontend.from_onnx")(lambda *args, **named: (from_onnx(*args, **named), {}))
export("relax.frontend.detach_params")(lambda mod: (mod, {"main": []}))
export("parser.parse parser.fromtext relay.parse relay.fromtext")(lambda source: frontend.parse(source))
