"""Tensor expressions under TVM's names: say what each element is, and get the func that computes them all."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from types import FunctionType
from typing import TypeVar, overload

from refcomp.spec.dtypes import BOOL, DTypeLike, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, Expr, Var, bitcast, cast, op
from refcomp.spec.expr import const as literal
from refcomp.spec.identifiers import identifier
from refcomp.spec.ir import Body, Func, Let, Store
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.scalar import Dim, Local, ReduceAxis, Reduction, Scalar, as_dim, as_expr, plain, scalar_op, surely
from refcomp.spec.tensor import Stage, Tensor, block_nest, define, in_order, make_func
from refcomp.spec.validity import validate
from refcomp.support.errors import InvalidProgram
from refcomp.support.signatures import check_arguments

_T = TypeVar("_T")
_Value = Scalar | Expr | int | float
_Element = _Value | Reduction | Sequence[_Value | Reduction]
_Shape = Sequence[Dim] | Dim
_Computed = Tensor | tuple["_Computed", ...]
_Axes = ReduceAxis | Sequence[ReduceAxis]


def var(name: str = "n", dtype: DTypeLike = "int64", bound: int = DEFAULT_BOUND) -> Scalar:
    """A size parameter, from 0 to `bound`. Its name identifies it, and it is an int64 whatever `dtype` says."""
    if not as_dtype(dtype).is_int or not isinstance(bound, int) or not 0 <= bound < 2**63:
        raise InvalidProgram(f"the size parameter {name} needs an integer dtype and a bound from 0 to 2^63 - 1")
    return Scalar(Var(identifier(str(name)), bound=bound))


size_var = var


def const(value: object, dtype: DTypeLike | None = None) -> Scalar:
    """A literal, by default an int32 or a float32."""
    return Scalar(plain(value) if dtype is None else as_expr(value, as_dtype(dtype)))


def _as_tuple(items: Sequence[_T] | _T) -> tuple[_T, ...]:
    """As in TVM, one item may stand for a list of one."""
    return tuple(items) if isinstance(items, Sequence) else (items,)


def placeholder(shape: _Shape, dtype: DTypeLike | None = "float32", name: str = "placeholder") -> Tensor:
    """An input tensor."""
    return Tensor(_as_tuple(shape), as_dtype("float32" if dtype is None else dtype), name)


def reduce_axis(dom: Sequence[Dim | Expr], name: str = "rv") -> ReduceAxis:
    """An index for a reduction, over the range `dom = (start, stop)`."""
    if not isinstance(dom, Sequence) or len(dom) != 2:
        raise InvalidProgram(f"reduce_axis takes a range (start, stop), not {dom!r}")
    return ReduceAxis(Local(name), dom[0], as_expr(as_dim(scalar_op("sub", dom[1], dom[0]))))


def _index_names(fcompute: Callable[..., _Element], rank: int, name: str) -> list[str]:
    """The names of a stage's loops: those of the function's parameters, and then i0, i1 and so on."""
    if not callable(fcompute):
        raise InvalidProgram(f"{name} needs a function from indices to an element, not a {type(fcompute).__name__}")
    code = fcompute.__code__ if type(fcompute) is FunctionType and not vars(fcompute) else None
    if code and not code.co_argcount and code.co_flags & inspect.CO_VARARGS:  # spares the slow signature()
        return [f"i{axis}" for axis in range(rank)]
    params = inspect.signature(fcompute).parameters.values()
    named = [param for param in params if param.kind in (param.POSITIONAL_ONLY, param.POSITIONAL_OR_KEYWORD)]
    needed = [param for param in named if param.default is param.empty]
    starred = [param for param in params if param.kind is param.VAR_POSITIONAL]
    if len(needed) > rank or (len(named) < rank and not starred):
        raise InvalidProgram(f"{name} has {rank} axes, but its function takes {len(named)} indices")
    return [param.name for param in named[:rank]] + [f"i{axis}" for axis in range(len(named), rank)]


def _reduced(shape: tuple[Dim, ...], spatial: tuple[Local, ...], fold: Reduction, name: str) -> _Computed:
    """The results of one reduction block. A joint reduction has several, such as an index and a value."""
    joint = isinstance(fold.init, tuple)
    starts = fold.init if joint else (fold.init,)
    results = [Tensor(shape, start.dtype, f"{name}_v{n}" if joint else name) for n, start in enumerate(starts)]

    def assign(values: Sequence[Expr]) -> Body:
        return tuple(Store(result.buffer, spatial, value) for result, value in zip(results, values, strict=True))

    updated = fold.update(*([result[spatial].expr for result in results] if fold.axes else starts))
    names = [Local(result.name, result.dtype) for result in results]
    body = assign(names if joint else [updated])
    if joint:  # every new value is worked out before any is stored
        for var, value in reversed(list(zip(names, updated, strict=True))):
            body = (Let(var, value, body),)
    outer = [(var, "spatial", extent) for var, extent in zip(spatial, results[0].buffer.shape, strict=True)]
    inner = [(axis.loop, "reduce", axis.extent) for axis in fold.axes]
    if [extent for _, _, extent in inner if surely(Scalar(extent) <= 0)]:  # no terms, so `init` would never run
        nests = block_nest(name, outer, assign(starts))
    else:
        nests = block_nest(name, outer + inner, body, assign(starts) if inner else ())
    define(results, nests)
    return tuple(results) if joint else results[0]


def _stage(shape: tuple[Dim, ...], spatial: tuple[Local, ...], value: object, name: str) -> _Computed:
    if isinstance(value, Reduction):
        return _reduced(shape, spatial, value, name)
    result = Tensor(shape, plain(value).dtype, name)
    ranges = [(var, "spatial", extent) for var, extent in zip(spatial, result.buffer.shape, strict=True)]
    body = (Store(result.buffer, spatial, plain(value)),)
    define([result], (*result.buffer.shape, *body), partial(block_nest, name, ranges, body))
    return result


@overload
def compute(shape: _Shape, fcompute: Callable[..., _Value | Reduction], name: str = ..., tag: str = ...) -> Tensor: ...
@overload
def compute(shape: _Shape, fcompute: Callable[..., _Element], name: str = ..., tag: str = ...) -> _Computed: ...
@check_arguments
def compute(
    shape: _Shape,
    fcompute: Callable[..., _Element],
    name: str = "compute",
    tag: str = "",
    attrs: object = None,
    varargs_names: Sequence[str] | None = (),
) -> _Computed:
    """The tensor whose element at some indices is `fcompute(*indices)`. A tuple of elements gives a tensor each."""
    shape = _as_tuple(shape)
    labels = _index_names(fcompute, len(shape), name)
    labels[len(labels) - len(varargs_names or ()) :] = map(str, varargs_names or ())
    spatial = tuple(map(Local, labels))
    value = fcompute(*map(Scalar, spatial))
    if isinstance(value, tuple | list):
        return tuple(_stage(shape, spatial, part, f"{name}_v{place}") for place, part in enumerate(value))
    return _stage(shape, spatial, value, name)


def _axes(axis: _Axes) -> tuple[ReduceAxis, ...]:
    axes = _as_tuple(axis)
    if [part for part in axes if not isinstance(part, ReduceAxis)] or len(set(map(id, axes))) < len(axes):
        raise InvalidProgram("a reduction runs over distinct axes made by te.reduce_axis")
    if len(axes) > MAX_RANK:
        raise InvalidProgram(f"a reduction has {len(axes):,} axes, and the limit is {MAX_RANK}")
    return axes


@dataclass(frozen=True)
class _Reducer:
    """A monoid, applied along reduce axes or to several scalars. Terms may be tuples, as argmax's (index, value)."""

    combine: Callable[..., _Element]
    identity: Callable[..., _Element]
    name: str

    @overload
    def __call__(self, expr: object, axis: _Axes, where: object = ..., *, init: object = ...) -> Reduction: ...  # type: ignore[overload-overlap]  # an axis is a Scalar too
    @overload
    def __call__(self, expr: object, axis: _Value, *more: _Value) -> Scalar: ...
    def __call__(
        self, expr: object = None, axis: object = None, *more: object, where: object = None, init: object = None
    ) -> object:
        """Combine `expr` over reduce axes in ascending order, where `where` holds; or combine several scalars."""
        if expr is None or axis is None or not _as_tuple(expr):
            raise InvalidProgram(f"{self.name} takes an expression and `axis=` from te.reduce_axis, or several scalars")
        if not isinstance(axis, ReduceAxis | Sequence):
            return reduce(self.combine, (expr, axis, *more))
        where = more[0] if more else where  # TVM's third positional argument
        terms = [Scalar(plain(term)) for term in _as_tuple(expr)]
        if init is not None and len(_as_tuple(init)) != len(terms):
            raise InvalidProgram(f"{self.name} takes one term or more, and an `init` for each or for none")

        def typed(values: object) -> tuple[Expr, ...]:
            return tuple(cast(as_expr(v, t.dtype), t.dtype) for v, t in zip(_as_tuple(values), terms, strict=True))

        neutral = typed(self.identity(*(term.dtype for term in terms)))
        if where is not None:  # a term that is masked out counts as the identity
            terms = [if_then_else(where, term, other) for term, other in zip(terms, neutral, strict=True)]
        axes, starts = _axes(axis), neutral if init is None else typed(init)
        if isinstance(expr, Sequence):
            return Reduction(axes, starts, lambda *totals: typed(self.combine(tuple(map(Scalar, totals)), terms)))
        return Reduction(axes, starts[0], lambda total: typed(self.combine(Scalar(total), terms[0]))[0])


def comm_reducer(
    fcombine: Callable[..., _Element], fidentity: Callable[..., _Element], name: str = "reduce"
) -> _Reducer:
    """A reduction like `sum`, from `fcombine(total, term)` and `fidentity(dtype)`. Both may work on tuples."""
    return _Reducer(fcombine, fidentity, name)


def _function(name: str) -> Callable[..., Scalar]:
    return lambda *operands: scalar_op(name, *operands)


sum = comm_reducer(_function("add"), lambda dtype: 0, "sum")
prod = comm_reducer(_function("mul"), lambda dtype: 1, "prod")
max = comm_reducer(_function("max"), lambda dtype: dtype.lowest, "max")
min = comm_reducer(_function("min"), lambda dtype: dtype.highest, "min")


def dot(left: _Value, right: _Value, axis: _Axes) -> Reduction:
    """The sum of `left * right` over reduce axes in ascending order. Floats accumulate with `fma`."""
    product = scalar_op("mul", left, right)
    if not product.dtype.is_float:
        return sum(product, _axes(axis))
    return Reduction(_axes(axis), literal(0, product.dtype), lambda total: fma(left, right, total).expr)


if_then_else, select, fma, abs, power = map(_function, ("if_then_else", "select", "fma", "abs", "pow"))
div, truncmod, floordiv, floormod = map(_function, ("div", "mod", "floordiv", "floormod"))
truncdiv, fmod, indexdiv, indexmod = div, truncmod, floordiv, floormod
floor, ceil, trunc, round, nearbyint = map(_function, ("floor", "ceil", "trunc", "round", "round"))
sqrt, rsqrt, erf, sigmoid, exp2_approx = map(_function, ("sqrt", "rsqrt", "erf", "sigmoid", "exp2_approx"))
exp, exp2, expm1, log, log2, log10, log1p = map(_function, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))


def _connect(name: str, conditions: Sequence[_Value]) -> Scalar:
    parts: list[Expr] = [cast(as_expr(condition), BOOL) for condition in conditions or [name == "and"]]
    return Scalar(reduce(lambda left, right: op(name, left, right), parts))


def all(*conditions: _Value) -> Scalar:
    """Whether every condition holds."""
    return _connect("and", conditions)


def any(*conditions: _Value) -> Scalar:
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


def logaddexp(x: Scalar, y: Scalar) -> Scalar:
    """`log(exp(x) + exp(y))`, without overflow."""
    return scalar_op("max", x, y) + log1p(exp(-abs(select(x == y, 0, x - y))))


def min_value(dtype: DTypeLike) -> Scalar:
    """The lowest finite value of a type."""
    return const(as_dtype(dtype).finite_range[0], dtype)


def max_value(dtype: DTypeLike) -> Scalar:
    """The highest finite value of a type."""
    return const(as_dtype(dtype).finite_range[1], dtype)


def reinterpret(dtype: DTypeLike, x: Scalar) -> Scalar:
    """The bits of `x`, read as `dtype`."""
    return Scalar(bitcast(plain(x), as_dtype(dtype)))


def stages(tensors: Tensor | Sequence[Tensor]) -> list[Stage]:
    """The `op` of every computed tensor that these need, in the order of the blocks that `create_prim_func` makes."""
    if [tensor for tensor in _as_tuple(tensors) if not isinstance(tensor, Tensor)]:
        raise InvalidProgram("stages takes a tensor, or a list of them")
    return in_order(_as_tuple(tensors), lambda tensor: tensor.stage)


@check_arguments
def create_prim_func(
    ops: Tensor | Scalar | Sequence[Tensor | Scalar], index_dtype_override: object = None, *, name: str = "main"
) -> Func:
    """The func with one parameter for each tensor, which computes those that are not placeholders.

    Size parameters in the list are passed over, since a call reads them from its arrays. Indices are always int64.
    """
    items: tuple[object, ...] = _as_tuple(ops)
    tensors = list(dict.fromkeys(item for item in items if isinstance(item, Tensor)))
    sizes = [item for item in items if isinstance(item, Scalar) and isinstance(item.expr, Var)]
    if len(tensors) + len(sizes) < len(items):
        raise InvalidProgram("create_prim_func takes a list of distinct tensors")
    needed = stages(tensors)
    for tensor in (tensor for stage in needed for tensor in stage.inputs):
        if tensor.stage is None and tensor not in tensors:
            raise InvalidProgram(f"the placeholder {tensor.name} is read, but is not in the list of parameters")
    func = make_func(name, tensors, needed)
    validate(func)
    return func


# What `refcomp.te` exports. Within this module, sum, min, max, abs, round, all and any are these and not Python's.
_DEFINED_HERE = {name for name, value in list(globals().items()) if getattr(value, "__module__", "") == __name__}
PUBLIC_NAMES = sorted({"Tensor", *(name for name in _DEFINED_HERE if not name.startswith("_"))})
