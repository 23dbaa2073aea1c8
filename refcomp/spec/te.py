"""Tensor expressions under TVM's names: say what each element is, and get the func that computes them all."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import ml_dtypes

from refcomp.spec.dtypes import BOOL, as_dtype
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.expr import DEFAULT_BOUND, Expr, Var, bitcast, cast, op
from refcomp.spec.expr import const as literal
from refcomp.spec.ir import Body, Func, Store, identifier
from refcomp.spec.tensor import (
    Local,
    ReduceAxis,
    Reduction,
    Scalar,
    Tensor,
    as_dim,
    as_expr,
    block_nest,
    define,
    in_order,
    make_func,
    scalar_op,
    surely,
)


def var(name: str = "n", dtype: Any = "int64", bound: int = DEFAULT_BOUND) -> Scalar:
    """A size parameter, from 0 to `bound`. Its name identifies it, and it is an int64 whatever `dtype` says."""
    if not as_dtype(dtype).is_int or not isinstance(bound, int) or not 0 <= bound < 2**63:
        raise InvalidProgram(f"the size parameter {name} needs an integer dtype and a bound from 0 to 2^63 - 1")
    return Scalar(Var(identifier(name), bound=bound))


def const(value: Any, dtype: Any = None) -> Scalar:
    """A literal."""
    return Scalar(as_expr(value, None if dtype is None else as_dtype(dtype)))


def _shape(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def placeholder(shape: Any, dtype: Any = "float32", name: str = "placeholder") -> Tensor:
    """An input tensor."""
    return Tensor(_shape(shape), as_dtype(dtype or "float32"), name)


def reduce_axis(dom: Any, name: str = "rv") -> ReduceAxis:
    """An index for a reduction, over the range `dom = (start, stop)`."""
    if not isinstance(dom, Sequence) or len(dom) != 2:
        raise InvalidProgram(f"reduce_axis takes a range (start, stop), not {dom!r}")
    return ReduceAxis(name, dom[0], as_expr(as_dim(dom[1] - dom[0])))


def _index_names(fcompute: Callable[..., Any], rank: int, name: str) -> list[str]:
    if not callable(fcompute):
        raise InvalidProgram(f"{name} needs a function from indices to an element, not a {type(fcompute).__name__}")
    params = inspect.signature(fcompute).parameters.values()
    named = [param for param in params if param.kind in (param.POSITIONAL_ONLY, param.POSITIONAL_OR_KEYWORD)]
    needed = [param for param in named if param.default is param.empty]
    starred = [param for param in params if param.kind is param.VAR_POSITIONAL]
    if len(needed) > rank or (len(named) < rank and not starred):
        raise InvalidProgram(f"{name} has {rank} axes, but its function takes {len(named)} indices")
    return [param.name for param in named[:rank]] + [f"i{axis}" for axis in range(len(named), rank)]


def _stage(shape: tuple[Any, ...], spatial: Sequence[Local], value: Any, name: str) -> Tensor:
    folds = isinstance(value, Reduction)
    result = Tensor(shape, (value.init if folds else as_expr(value)).dtype, name)
    ranges = [(var, "spatial", extent) for var, extent in zip(spatial, result.buffer.shape, strict=True)]
    ranges += [(axis.var, "reduce", axis.extent) for axis in value.axes] if folds else []
    element = result[tuple(spatial)].expr
    init: Body = (Store(result.buffer, tuple(spatial), value.init),) if folds else ()
    body: Body = (Store(result.buffer, tuple(spatial), value.update(element) if folds else as_expr(value)),)
    if folds and not value.axes:
        init, body = (), (Store(result.buffer, tuple(spatial), value.update(value.init)),)
    elif folds and [axis for axis in value.axes if surely(Scalar(axis.extent) <= 0)]:
        ranges, init, body = ranges[: len(spatial)], (), init
    define([result], block_nest(name, ranges, body, init))
    return result


def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute", tag: str = "", attrs: Any = None) -> Any:
    """The tensor whose element at some indices is `fcompute(*indices)`. A tuple of elements gives a tensor each."""
    shape = _shape(shape)
    spatial = [Local(label) for label in _index_names(fcompute, len(shape), name)]
    value = fcompute(*map(Scalar, spatial))
    if isinstance(value, tuple | list):
        return tuple(_stage(shape, spatial, part, f"{name}_v{place}") for place, part in enumerate(value))
    return _stage(shape, spatial, value, name)


def _axes(axis: Any) -> tuple[ReduceAxis, ...]:
    axes = _shape(axis)
    if [part for part in axes if not isinstance(part, ReduceAxis)] or len(set(map(id, axes))) < len(axes):
        raise InvalidProgram("a reduction runs over distinct axes made by te.reduce_axis")
    return axes


def _reducer(name: str, identity: Callable[[Any], Any]) -> Callable[..., Any]:
    def reducer(expr: Any, axis: Any, *more: Any, where: Any = None, init: Any = None) -> Any:
        """Combine `expr` over reduce axes in ascending order, where `where` holds; or combine several scalars."""
        if not isinstance(axis, ReduceAxis | Sequence):
            return reduce(lambda left, right: scalar_op(name, left, right), (expr, axis, *more))
        term, where = as_expr(expr), more[0] if more else where
        neutral = literal(identity(term.dtype), term.dtype)
        if where is not None:
            term = if_then_else(where, term, neutral).expr
        start = neutral if init is None else cast(as_expr(init, term.dtype), term.dtype)
        return Reduction(_axes(axis), start, lambda total: op(name, total, term))

    return reducer


sum = _reducer("add", lambda dtype: 0)
prod = _reducer("mul", lambda dtype: 1)
max = _reducer("max", lambda dtype: dtype.lowest)
min = _reducer("min", lambda dtype: dtype.highest)


def dot(left: Scalar, right: Scalar, axis: Any) -> Reduction:
    """The sum of `left * right` over reduce axes in ascending order. Floats accumulate with `fma`."""
    if not left.dtype.is_float:
        return sum(left * right, _axes(axis))
    return Reduction(_axes(axis), literal(0, left.dtype), lambda total: op("fma", left.expr, right.expr, total))


def _function(name: str) -> Callable[..., Scalar]:
    return lambda *operands: scalar_op(name, *operands)


if_then_else, select, fma, abs, power = map(_function, ("if_then_else", "select", "fma", "abs", "pow"))
div, truncmod, floordiv, floormod = map(_function, ("div", "mod", "floordiv", "floormod"))
truncdiv, fmod, indexdiv, indexmod = div, truncmod, floordiv, floormod
floor, ceil, trunc, round, nearbyint = map(_function, ("floor", "ceil", "trunc", "round", "round"))
sqrt, rsqrt, erf, sigmoid = map(_function, ("sqrt", "rsqrt", "erf", "sigmoid"))
exp, exp2, expm1, log, log2, log10, log1p = map(_function, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))


def _connect(name: str, conditions: Sequence[Any]) -> Scalar:
    parts: list[Expr] = [cast(as_expr(condition), BOOL) for condition in conditions or [name == "and"]]
    return Scalar(reduce(lambda left, right: op(name, left, right), parts))


def all(*conditions: Any) -> Scalar:
    """Whether every condition holds."""
    return _connect("and", conditions)


def any(*conditions: Any) -> Scalar:
    """Whether some condition holds."""
    return _connect("or", conditions)


def isnan(x: Scalar) -> Scalar:
    """Whether `x` is NaN."""
    return x != x


def isinf(x: Scalar) -> Scalar:
    """Whether `x` is an infinity."""
    return abs(x) == float("inf")


def isfinite(x: Scalar) -> Scalar:
    """Whether `x` is neither NaN nor an infinity."""
    return abs(x) < float("inf")


def min_value(dtype: Any) -> Scalar:
    """The lowest finite value of a type."""
    return const(_finite_range(dtype)[0], dtype)


def max_value(dtype: Any) -> Scalar:
    """The highest finite value of a type."""
    return const(_finite_range(dtype)[1], dtype)


def _finite_range(spelling: Any) -> tuple[Any, Any]:
    dtype = as_dtype(spelling)
    top = float(ml_dtypes.finfo(dtype.numpy).max) if dtype.is_float else dtype.highest
    return -top if dtype.is_float else dtype.lowest, top


def reinterpret(dtype: Any, x: Scalar) -> Scalar:
    """The bits of `x`, read as `dtype`."""
    return Scalar(bitcast(x.expr, as_dtype(dtype)))


def create_prim_func(ops: Sequence[Tensor], name: str = "main") -> Func:
    """The func with one parameter for each tensor, which computes those that are not placeholders."""
    from refcomp.spec.validity import validate

    tensors = list(ops)
    if [tensor for tensor in tensors if not isinstance(tensor, Tensor)] or len(set(map(id, tensors))) < len(tensors):
        raise InvalidProgram("create_prim_func takes a list of distinct tensors")
    stages = in_order(tensors, lambda tensor: tensor.stage)
    for tensor in (tensor for stage in stages for tensor in stage.inputs):
        if tensor.stage is None and tensor not in tensors:
            raise InvalidProgram(f"the placeholder {tensor.name} is read, but is not in the list of parameters")
    func = make_func(name, tensors, stages)
    validate(func)
    return func
