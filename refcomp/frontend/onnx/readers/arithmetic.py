"""Readers of elementwise operators, of reductions, and of each operator that is simply one of refcomp's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from refcomp import ops
from refcomp.frontend.onnx.context import Listed, Reader
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import Axes, as_float, axis_of, floats, require, wide
from refcomp.spec.dtypes import F16
from refcomp.spec.scalar import product, surely
from refcomp.spec.tensor import Tensor


def _one(name: str, **params: str) -> Reader:
    """The reader that calls an operator. `params` has the parameter that each of the node's attributes goes to."""
    return lambda scope, *inputs, **given: ops.OPERATORS[name](*inputs, **{params[key]: given[key] for key in given})


def _each(*names: str) -> list[Reader]:
    return list(map(_one, names))


Add, Sub, Mul, Div, Pow, Neg, Abs = _each("add", "subtract", "multiply", "divide", "power", "negative", "absolute")
Equal, Less, LessOrEqual, Greater, GreaterOrEqual = _each("equal", "less", "less_equal", "greater", "greater_equal")
And, Or, Xor, Not = _each("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
BitwiseAnd, BitwiseOr, BitwiseXor, BitwiseNot = And, Or, Xor, Not
Floor, Ceil, Round, Sign, Sqrt, Erf = _each("floor", "ceil", "rint", "sign", "sqrt", "erf")
Exp, Expm1, Log, Log1p, Sigmoid, Softplus = _each("exp", "expm1", "log", "log1p", "sigmoid", "softplus")
Sin, Cos, Tan, Asin, Acos, Atan = _each("sin", "cos", "tan", "asin", "acos", "atan")
Sinh, Cosh, Tanh, Asinh, Acosh, Atanh = _each("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
Relu, Where, MatMul, Det = _each("relu", "where", "matmul", "determinant")
LeakyRelu = _one("leaky_relu", alpha="slope")
Gelu = _one("gelu", approximate="approximate")
Transpose = _one("transpose", perm="axes")
Gather = _one("gather", axis="axis")
GatherElements = _one("gather_elements", axis="axis")
GatherND = _one("gather_nd", batch_dims="batch")
Scatter = ScatterElements = _one("scatter_elements", axis="axis", reduction="combine")
ScatterND = _one("scatter_nd", reduction="combine")


def _variadic(operator: Callable[[Tensor, Tensor], Tensor]) -> Reader:
    return lambda scope, *inputs: reduce(operator, inputs)


Max, Min = map(_variadic, (ops.maximum, ops.minimum))


def Sum(scope: Scope, *inputs: Tensor) -> Tensor:
    # A sum of two rounds once as it is, so only a longer one needs to be widened.
    return reduce(ops.add, map(wide, inputs) if inputs[2:] else inputs).astype(inputs[0].dtype)


def Mean(scope: Scope, *inputs: Tensor) -> Tensor:
    terms, count = list(map(wide, inputs)), len(inputs)
    total, shares = reduce(ops.add, terms), reduce(ops.add, (term / count for term in terms))
    # Dividing first rounds more often, so it is for a total that overflows.
    return ops.where(ops.absolute(total) < math.inf, total / count, shares).astype(inputs[0].dtype)


def Reciprocal(scope: Scope, x: Tensor) -> Tensor:
    return 1 / x


def Mod(scope: Scope, x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    return ops.fmod(x, y) if fmod else ops.remainder(x, y)


def BitShift(scope: Scope, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return {"LEFT": ops.left_shift, "RIGHT": ops.right_shift}[direction](x, y)


def IsNaN(scope: Scope, x: Tensor) -> Tensor:
    return ops.not_equal(x, x)


def IsInf(scope: Scope, x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    ends = [float(end) for end, wanted in (("-inf", detect_negative), ("inf", detect_positive)) if wanted]
    return reduce(ops.bitwise_or, [ops.equal(x, end) for end in ends or [math.nan]])  # nothing equals NaN


def Clip(scope: Scope, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    # A float16 may be kept as a larger float32, which an end that was left out must not clip, as in onnxruntime.
    largest = x.dtype.finite_range[1] if x.dtype.is_float and x.dtype is not F16 else None
    low, high = (ops.reshape(end, ()) if isinstance(end, Tensor) and end.ndim else end for end in (min, max))
    return ops.clip(x, largest and -largest if low is None else low, largest if high is None else high)


def Shrink(scope: Scope, x: Tensor, bias: float = 0, lambd: float = 0.5) -> Tensor:
    y = as_float(x)  # ONNX's own function would round both attributes to an integer dtype
    return ops.where(y < -lambd, y + bias, ops.where(y > lambd, y - bias, 0)).astype(x.dtype)


def PRelu(scope: Scope, x: Tensor, slope: Tensor) -> Tensor:
    by_channel = scope.opset < 7 and slope.ndim == 1
    return ops.leaky_relu(x, ops.expand_dims(slope, range(1, x.ndim - 1)) if by_channel else slope)


def _exponential_unit(x: Tensor, alpha: float, gain: float = 1, width: float = 1) -> Tensor:
    y = floats(x, "an exponential linear unit")
    unit = ops.where(y < 0, ops.expm1(y if width == 1 else y / width) * alpha, y)
    return (unit if gain == 1 else unit * gain).astype(x.dtype)


def Elu(scope: Scope, x: Tensor, alpha: float = 1) -> Tensor:
    return _exponential_unit(x, alpha)


def Selu(
    scope: Scope, x: Tensor, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return _exponential_unit(x, alpha, gain=gamma)


def Celu(scope: Scope, x: Tensor, alpha: float = 1) -> Tensor:
    return _exponential_unit(x, alpha, width=alpha)


def _reduction(operator: Callable[[Tensor, Axes, bool], Tensor]) -> Reader:
    def reader(
        scope: Scope, x: Tensor, axes: Listed = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        return operator(x, scope.ints(axes) or (() if noop_with_empty_axes else None), bool(keepdims))

    return reader


ReduceSum, ReduceProd, ReduceMean = map(_reduction, (ops.reduce_sum, ops.reduce_prod, ops.reduce_mean))
ReduceMax, ReduceMin = map(_reduction, (ops.reduce_max, ops.reduce_min))
ReduceL2, ReduceLogSumExp = map(_reduction, (ops.norm, ops.logsumexp))
ReduceL1 = _reduction(lambda x, *rest: ops.norm(x, *rest, p=1))
ReduceLogSum = _reduction(lambda x, *rest: ops.log(ops.reduce_sum(as_float(x), *rest)).astype(x.dtype))
ReduceSumSquare = _reduction(lambda x, *rest: ops.reduce_sum(wide(x) * wide(x), *rest).astype(x.dtype))


def _extreme(largest: bool) -> Reader:
    def reader(scope: Scope, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        require(x.shape[axis_of(axis, x.ndim)] != 0, "arg_extreme.1", f"axis {axis} of {x} is empty")  # a slice may be
        return ops.arg_extreme(x, axis, bool(keepdims), largest, bool(select_last_index))

    return reader


ArgMax, ArgMin = _extreme(True), _extreme(False)


def _along(operator: Callable[[Tensor, int | range], Tensor]) -> Reader:
    """Before opset 13, these work on all the axes from `axis` on."""

    def reader(scope: Scope, x: Tensor, axis: int | None = None) -> Tensor:
        if scope.opset >= 13:
            return operator(x, -1 if axis is None else axis)
        return operator(x, range(axis_of(1 if axis is None else axis, x.ndim), x.ndim))

    return reader


def _hardmax(x: Tensor, axes: int | range) -> Tensor:
    if surely(product(x.shape) == 0):
        return x
    if isinstance(axes, int):
        rows = ops.moveaxis(x, axes, -1)
    else:
        rows = ops.reshape(x, [*x.shape[: axes[0]], product(x.shape[axes[0] :])])
    hot = ops.equal(ops.arg_extreme(rows, -1, True), ops.arange(rows.shape[-1])).astype(x.dtype)
    return ops.moveaxis(hot, -1, axes) if isinstance(axes, int) else ops.reshape(hot, x.shape)


Softmax, LogSoftmax, Hardmax = map(_along, (ops.softmax, ops.log_softmax, _hardmax))


def Einsum(scope: Scope, *inputs: Tensor, equation: str) -> Tensor:
    chained = len(inputs) > 2  # each product but the last is then an operand of the next
    return ops.einsum(equation, list(map(wide, inputs)) if chained else inputs).astype(inputs[0].dtype)


def Gemm(
    scope: Scope,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else as_float(x) * factor

    left, right = (ops.moveaxis(x, -1, -2) if trans and x.ndim > 1 else x for x, trans in ((a, transA), (b, transB)))
    y = scaled(ops.matmul(left, right, wide(a).dtype), alpha)
    return (y if c is None or beta == 0 else y + scaled(wide(c), beta).astype(y.dtype)).astype(a.dtype)
