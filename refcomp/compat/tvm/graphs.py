"""Relax's and Relay's ways to make a `refcomp.Graph`. A variable, an expression and a type are all `te` tensors."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from refcomp.compat import tvmscript
from refcomp.compat.tvm import expressions
from refcomp.compat.tvm.calls import (
    SIZE,
    Value,
    assume,
    call_function,
    flattened,
    nested,
    operands,
    size_carrier,
    solved,
    written_through,
)
from refcomp.compat.tvm.modules import IRModule, Member, Mod, Tensors, replaced
from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, accept_only, export, export_all
from refcomp.spec.dtypes import DTypeLike
from refcomp.spec.expr import Expr, Var, substitute, variables
from refcomp.spec.graph import Graph, freeze, leaves, mapped, trace
from refcomp.spec.identifiers import fresh, identifier
from refcomp.spec.ir import Func
from refcomp.spec.scalar import Dim, Scalar, as_dim, as_expr, as_shape
from refcomp.spec.tensor import Tensor
from refcomp.spec.text.declarations import quoted_extent
from refcomp.spec.text.expressions import Evaluator
from refcomp.spec.text.values import held
from refcomp.support.errors import InvalidProgram


@dataclass(frozen=True)
class Shapeless:
    """The type of a tensor whose extents have no names."""

    dtype: DTypeLike
    ndim: int


def _extent(given: object) -> object:
    """A name is a size parameter, and a text such as "n * 4" a formula of those."""
    text = (
        given.__name__
        if isinstance(given, TypeVar)
        else str(given)
        if isinstance(given, type(tvmscript.tir))
        else given
    )
    if not isinstance(text, str):
        return given
    scope, formula = Evaluator(), quoted_extent(ast.Pass(lineno=1, col_offset=0), text)
    for name in {part.id for part in ast.walk(formula) if isinstance(part, ast.Name)} - {"T"}:
        scope.scalars[name] = expressions.var(name, "int64").expr
    return as_dim(held(scope.value(formula)))


@export("relax.TensorStructInfo relax.TensorType relay.TensorType script.relax.Tensor")
def tensor_type(
    shape: object = None, dtype: DTypeLike | None = None, vdevice: object = None, ndim: int = -1
) -> Tensor | Shapeless:
    """A placeholder that stands for its type. There is one device, so `vdevice` says nothing."""
    shape, dtype = (None, shape) if isinstance(shape, str) and dtype is None else (shape, dtype)
    if shape is None:
        return Shapeless(dtype or "float32", ndim)
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise InvalidProgram(f"a tensor's type needs a shape, not {shape!r:.40}")
    return expressions.placeholder(shape_type(shape) or (), dtype)


@export("relax.ShapeStructInfo relax.ShapeType script.relax.Shape")
def shape_type(values: Sequence[object] | None = None, ndim: int = -1) -> tuple[Dim, ...] | None:
    """A shape stands for its own type."""
    return None if values is None else mapped(tuple(map(_extent, values)), Scalar, _wide)


def _wide(size: Scalar) -> Scalar:
    return size if isinstance(size, expressions.Typed) else expressions.Typed(size.expr)


@export("relax.PrimStructInfo relax.PrimType script.relax.Prim")
def prim_type(dtype: DTypeLike = "int64", value: object = None) -> object:
    """A number is a size if it has a name as one, and else a tensor with no axes."""
    return tensor_type((), dtype) if value is None else _extent(value)


@export("relax.Var relay.var")
def var(
    name_hint: str, type_annotation: object = None, shape: object = None, dtype: DTypeLike = "float32", **named: object
) -> Value:
    """An input. Each version of TVM has its own keyword for the type."""
    accept_only(named, "struct_info ty span")
    given = type_annotation or named.get("struct_info") or named.get("ty") or shape
    is_shape = isinstance(given, Sequence) and not leaves(given, Tensor) and not leaves(given, Shapeless)
    relays = is_shape and (given is shape or isinstance(given, list) or not leaves(given, Scalar))
    return declare(name_hint, tensor_type(given, dtype) if relays and not isinstance(given, str) else given)


def declare(name: str, kind: object) -> Value:
    """A parameter of some type."""
    match kind:
        case Tensor():
            return expressions.placeholder(kind.shape, kind.dtype, name)
        case Shapeless(dtype, ndim) if ndim >= 0:
            sizes = [expressions.var(identifier(f"{name}_dim{axis}"), "int64") for axis in range(min(ndim, 99))]
            return expressions.placeholder(sizes, dtype, name)
        case tuple():
            return tuple(declare(f"{name}.{at}", part) for at, part in enumerate(kind))
        case Scalar() | int():
            return kind
    raise InvalidProgram(f"the type of {name} needs a shape or an ndim, as none is inferred; {SEE_GUIDE}")


@expressions.for_tvm
def match_cast(value: Value, kind: object, sizes: dict[Var, Expr], known: Collection[Var]) -> Value:
    """A value, checked against a type. Each size of the type that is not `known` is added to `sizes`."""
    if isinstance(value, tuple) and isinstance(kind, tuple) and len(value) == len(kind):
        return tuple(match_cast(*pair, sizes, known) for pair in zip(value, kind, strict=True))
    if isinstance(value, Scalar | int) and isinstance(kind, Scalar | int):
        sizes |= solved([(as_expr(kind), as_expr(value))], {*known, *sizes})
        if as_dim(substitute(as_expr(kind), sizes)) != as_dim(value):
            raise InvalidProgram(f"match_cast: {value} is not {kind}")
        return value
    if not isinstance(value, Tensor) or not isinstance(kind, Tensor | Shapeless):
        raise InvalidProgram(f"match_cast: {value} does not have the type {kind}")
    if value.dtype != kind.dtype or kind.ndim not in (-1, value.ndim):
        raise InvalidProgram(f"match_cast: {value} is not {kind}")
    if isinstance(kind, Shapeless):
        return value
    sizes |= solved(zip(kind.buffer.shape, value.buffer.shape, strict=True), {*known, *sizes})
    return assume(value, as_shape(substitute(kind.buffer.shape, sizes)))


def function(params: Sequence[object], body: object, name: str = "main") -> Graph:
    """The graph of a tensor or of nested tuples. It keeps them as its `source`, for a user's pass."""
    given = operands(*params)
    inputs = [x if isinstance(x, Tensor) else size_carrier(x, f"{at}{SIZE}") for at, x in enumerate(given)]
    graph = written_through(Graph.of(inputs, flattened(body), name))
    vars(graph)["source"] = params, body
    return graph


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
    emit_output = normalize = property(lambda self: self.emit)
    emit_te = call_te = staticmethod(expressions.emit_te)

    def __init__(self, mod: Mod | None = None) -> None:
        self._module = replaced(mod or {}, {})
        self._open: list[tuple[str, Sequence[Tensor]]] = []
        self._sizes: dict[Var, Expr] = {}

    def emit(self, expr: object, name_hint: str = "") -> object:
        return expr

    def match_cast(self, value: Tensor, ty: object, name_hint: str = "") -> Value:
        """The result has the sizes that `ty` names. They become the formulas that they matched as the function ends."""
        params = leaves([list(given) for _, given in self._open], Tensor)
        match_cast(value, ty, self._sizes, variables([n for x in params for n in x.buffer.shape]))
        return expressions.for_tvm(assume)(value, as_shape(ty.buffer.shape)) if isinstance(ty, Tensor) else value

    @contextmanager
    def function(self, name: str, params: Sequence[Tensor] = (), attrs: object = None, **flags: bool) -> Iterator[None]:
        accept_only(flags, "pure private")
        self._open.append((name, params))
        self._module.pop(name, None)
        try:
            yield
        finally:
            self._open.pop()
            self._sizes = {}
        if name not in self._module:
            raise InvalidProgram(f"the function {name} ends without emit_func_output")

    def emit_func_output(self, output: object, params: Sequence[Tensor] = ()) -> Callable[..., object]:
        """End the function. What it returns makes a call of it."""
        if not self._open:
            raise InvalidProgram("emit_func_output belongs within `with bb.function(...)`")
        name, declared = self._open[-1]
        params = declared or params or []
        if self._sizes:
            inputs, outputs = leaves(list(params), Tensor), flattened(output)
            draft = freeze(name, inputs, leaves([*outputs.values()], Tensor), [x.name for x in inputs], [*outputs])
            output = nested(draft.output_names, trace(draft, sizes=self._sizes, inputs=inputs)[1])
        self._module[name] = graph = function(params, output, name)
        return partial(call_function, graph)

    def add_func(self, func: Func, func_name: str) -> Member:
        return self._module.setdefault(name := fresh(func_name, self._module), func.but(name=name))

    def update_func(self, gv: str, updated_func: Member) -> None:
        self._module[gv] = updated_func

    def get(self) -> IRModule:
        return replaced(self._module, {})

    finalize = get


export_all("relax relay", Tuple=tuple, TupleGetItem=lambda tuple_value, index: tuple_value[index], ShapeExpr=tuple)
export_all("relax", TupleType=tuple, TupleStructInfo=tuple, Function=Graph, Expr=Tensor)
export_all("relax", PrimValue=lambda value: value, prim_value=lambda value: value)
