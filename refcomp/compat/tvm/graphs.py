"""Relax's and Relay's ways to make a graph. A variable, an expression and a tensor's type are all `te` tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import refcomp
from refcomp import Graph, InvalidProgram
from refcomp.compat.tvm.building import IRModule
from refcomp.compat.tvm.expressions import emit_te, placeholder
from refcomp.compat.tvm.expressions import var as size
from refcomp.compat.tvm.names import PAGE, Partial, fill, ignore, offer
from refcomp.ops import te
from refcomp.spec.graph import leaves
from refcomp.spec.identifiers import fresh
from refcomp.spec.scalar import as_dim
from refcomp.support.locks import lazy_import


@offer("relax.TensorStructInfo relax.TensorType relay.TensorType")
def tensor_type(shape: Any = None, dtype: Any = "float32", ndim: int = -1) -> Any:
    """A placeholder that stands for its type. An extent that is a name is a size parameter."""
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise InvalidProgram(f"a tensor's type needs a shape, as none is inferred; {PAGE}")
    return placeholder([size(n, "int64") if isinstance(n, str) and n.isidentifier() else n for n in shape], dtype)


@offer("relax.Var relay.var")
def var(name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: Any = "float32", **named: Any) -> Any:
    """An input."""
    ignore(named, "struct_info ty span")
    kind = type_annotation or named.get("struct_info") or named.get("ty") or shape
    kind = kind if isinstance(kind, te.Tensor) else tensor_type(kind, dtype)
    return placeholder(kind.shape, kind.dtype, name_hint)


@offer("relay.Function")
def relay_function(params: Any, body: Any, ret_type: Any = None) -> Graph:
    if ret_type is not None and repr(ret_type) != repr(body):
        raise InvalidProgram(f"the function gives {body}, but its type says {ret_type}")
    return function(params, body)


def function(params: Any, body: Any, name: str = "main") -> Graph:
    """The graph of a tensor or a tuple. The outputs' names tell a tuple of one from a tensor."""
    several = {f"output.{at}": x for at, x in enumerate(body)} if isinstance(body, Sequence) else None
    return Graph.of(params, {"output": body} if several is None else several, name)


@offer("relay.analysis.free_vars")
def free_vars(expr: Any) -> list[Any]:
    """The inputs that a Relay expression reads, from left to right."""
    found, pending = dict[Any, None](), leaves(expr, te.Tensor)[::-1]
    while pending:
        if (x := pending.pop()) not in found:
            found[x] = None
            pending += (x.origins[-1].inputs if x.origins else x.op.inputs)[::-1]
    return [x for x in found if not (x.origins or x.stage or x.constant)]


@offer("relax.BlockBuilder")
class BlockBuilder(Partial):
    """Collects a module. A tensor already knows how it is computed, so to emit one is to return it."""

    dataflow = staticmethod(nullcontext)
    emit = emit_output = normalize = staticmethod(lambda expr, name_hint="": expr)
    emit_te = call_te = staticmethod(emit_te)

    def __init__(self, mod: Mapping[str, Any] | None = None) -> None:
        self._module = IRModule(mod or {})
        self._open: list[tuple[str, Any]] = []

    @contextmanager
    def function(self, name: str, params: Any = None, attrs: Any = None, **options: Any) -> Iterator[None]:
        ignore(options, "pure private")
        self._open.append((name, params))
        self._module.pop(name, None)
        try:
            yield
        finally:
            self._open.pop()
        if name not in self._module:
            raise InvalidProgram(f"the function {name} ends without emit_func_output")

    def emit_func_output(self, output: Any, params: Any = None) -> None:
        if not self._open:
            raise InvalidProgram("emit_func_output belongs within `with bb.function(...)`")
        name, declared = self._open[-1]
        self._module[name] = function(declared or params or [], output, name)

    def add_func(self, func: Any, func_name: str) -> Any:
        return self._module.setdefault(name := fresh(func_name, self._module), func.but(name=name))

    def get(self) -> IRModule:
        return IRModule(self._module)

    finalize = get


@offer("relax.frontend.onnx.from_onnx")
def from_onnx(
    model: Any, shape_dict: Any = None, dtype_dict: Any = None, opset: int | None = None, **options: Any
) -> Any:
    """The graph of an ONNX model, with its weights as constants, and with the shapes that `shape_dict` gives."""
    from onnx.helper import make_tensor_value_info, tensor_dtype_to_np_dtype

    with lazy_import():
        from refcomp.frontend.onnx import read
    ignore(options, "shape dtype freeze_params keep_params_in_input sanitize_input_names")
    if opset is not None and opset not in [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]:
        raise InvalidProgram(f"a model is read at its own opset, which is not {opset}; {PAGE}")
    if isinstance(dtypes := dtype_dict or options.get("dtype"), Mapping):  # a string overrides nothing in TVM
        ports = [port for port in model.graph.input if port.name in dtypes]
        _agree("dtype", dtypes, {x.name: tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type).name for x in ports})
    model, shapes = copy.deepcopy(model), dict(shape_dict or options.get("shape") or {})
    for port in (port for port in model.graph.input if port.name in shapes):
        shape = [n if isinstance(n, str) else int(n) for n in shapes.pop(port.name)]
        port.CopyFrom(make_tensor_value_info(port.name, port.type.tensor_type.elem_type, shape))
    if shapes:
        raise InvalidProgram(f"the model has no input {min(shapes)!r}")
    return read(model)


@offer("relay.frontend.from_tflite")
def from_tflite(model: Any, shape_dict: Any = None, dtype_dict: Any = None) -> tuple[Graph, dict[str, Any]]:
    """The graph of a TFLite model, and no parameters."""
    graph = refcomp.parse(bytes(model._tab.Bytes))
    inputs = dict(zip(graph.input_names, graph.inputs, strict=True))
    shapes = {name: tuple(map(int, shape)) for name, shape in (shape_dict or {}).items()}
    _agree("shape", shapes, {name: tuple(map(as_dim, x.shape)) for name, x in inputs.items()})
    _agree("dtype", dtype_dict or {}, {name: x.dtype for name, x in inputs.items()})
    return graph, {}


def _agree(what: str, given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse to give a model's input another type than its own."""
    for name in given.keys() & own.keys():
        if str(given[name]) != str(own[name]):
            raise InvalidProgram(f"the {what} of the input {name!r} is {own[name]}, and cannot be made {given[name]}")


fill("relay.frontend", from_onnx=lambda *args, **named: (from_onnx(*args, **named), {}))
fill("relax relay", Tuple=tuple, TupleGetItem=lambda tuple_value, index: tuple_value[index], ShapeExpr=tuple)
offer("relax.frontend.detach_params")(lambda mod: (mod, {"main": []}))
offer("parser.parse parser.fromtext relay.parse relay.fromtext")(lambda source: refcomp.parse(source))
