"""Operators that work element by element, broadcasting as NumPy does."""

from __future__ import annotations

import math

from refcomp.ops import te
from refcomp.ops.base import Operator, broadcast, elementwise, floats, pointwise, require, spread, wide
from refcomp.spec.arithmetic import SIGNATURES
from refcomp.spec.dtypes import BOOL, F64, DTypeLike, as_dtype
from refcomp.spec.scalar import Reduction, Scalar, scalar_op
from refcomp.spec.tensor import Tensor

Operand = Tensor | Scalar | float
"""A tensor, or a number that takes the dtype of the tensors that it meets."""


def _lifted(name: str, scalar: str = "") -> Operator:
    """The operator that applies one scalar operation."""
    scalar = scalar or name

    def element(*values: Scalar) -> Scalar:
        require(values[0].dtype in SIGNATURES[scalar].dtypes, "dtype.3", f"{name} does not take {values[0].dtype}")
        return scalar_op(scalar, *values)

    def unary(x: Tensor) -> Tensor:
        return elementwise(name, element, x)

    def binary(x: Operand, y: Operand) -> Tensor:
        return elementwise(name, element, x, y)

    define = unary if SIGNATURES[scalar].arity == 1 else binary
    define.__name__, define.__doc__ = name, f"The scalar operation `{scalar}`."
    return pointwise(define)


add, subtract, multiply = _lifted("add"), _lifted("subtract", "sub"), _lifted("multiply", "mul")
divide, fmod, negative = _lifted("divide", "div"), _lifted("fmod", "mod"), _lifted("negative", "neg")
floor_divide = _lifted("floor_divide", "floordiv")
minimum, maximum, absolute = _lifted("minimum", "min"), _lifted("maximum", "max"), _lifted("absolute", "abs")
equal, not_equal = _lifted("equal", "eq"), _lifted("not_equal", "ne")
less, less_equal = _lifted("less", "lt"), _lifted("less_equal", "le")
greater, greater_equal = _lifted("greater", "gt"), _lifted("greater_equal", "ge")
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = (_lifted(f"bitwise_{n}", n) for n in ("and", "or", "xor", "not"))
left_shift, right_shift, rint = _lifted("left_shift", "shl"), _lifted("right_shift", "shr"), _lifted("rint", "round")
floor, ceil, trunc, sqrt, erf, sigmoid = map(_lifted, ("floor", "ceil", "trunc", "sqrt", "erf", "sigmoid"))
exp, exp2, expm1, log, log2, log10, log1p = map(_lifted, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_lifted, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_lifted, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))


@pointwise
def copy(x: Tensor) -> Tensor:
    """The same elements in new memory."""
    return elementwise("copy", lambda value: value, x)


@pointwise
def astype(x: Tensor, dtype: DTypeLike, storage: bool = False) -> Tensor:
    """Conversion to another dtype. Floats round to nearest, and truncate and saturate on the way to integers.

    With `storage` it only ends a model's node, so a CPU may hand the float32 on in place of a float16.
    """
    return x if x.dtype is as_dtype(dtype) else elementwise("astype", lambda value: value.astype(dtype), x)


@pointwise
def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bits, read as another dtype."""
    require(x.dtype.bits == as_dtype(dtype).bits, "bitcast.1", f"{x.dtype} and {dtype} differ in width")
    if BOOL in (x.dtype, as_dtype(dtype)):
        return astype(x, dtype)
    return elementwise("bitcast", lambda value: te.reinterpret(dtype, value), x)


@pointwise
def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    dtypes = {side.dtype for side in (x, y) if isinstance(side, Tensor)}
    require(condition.dtype is BOOL and len(dtypes) == 1, "where.1", "it needs a bool tensor and values of one dtype")
    return elementwise("where", te.select, condition, x, y, same=False)


@pointwise
def remainder(x: Operand, y: Operand) -> Tensor:
    """The exact remainder with the sign of the divisor."""

    def element(a: Scalar, b: Scalar) -> Scalar:
        if not a.dtype.is_float:
            return a % b
        # fmod is exact, where `a - floor(a / b) * b` is not. It has the sign of `a`, so it may be one `b` short.
        rest, zero = te.fmod(a, b), te.const(0, a.dtype)
        return te.select(rest == 0, te.select(b < 0, -zero, zero), te.select((rest < 0) != (b < 0), rest + b, rest))

    return elementwise("remainder", element, x, y)


@pointwise
def power(x: Tensor, y: Operand) -> Tensor:
    """`x` to the power `y`, in the dtype of `x`. A constant square or cube is a product."""
    data = y.constant.array if isinstance(y, Tensor) and y.constant and y.ndim <= x.ndim else None
    if (degree := data.item() if data is not None and data.size == 1 else y) in (2, 3):
        return x * x if degree == 2 else (wide(x) * wide(x) * wide(x)).astype(x.dtype)
    if not isinstance(y, Tensor) or (x.dtype.is_float and x.dtype is y.dtype):
        return elementwise("power", te.power, x if x.dtype.is_float else x.astype(F64), y).astype(x.dtype)
    if x.dtype.is_float or y.dtype.is_float:
        return power(x.astype(F64), y.astype(F64)).astype(x.dtype)

    # Integers are exact, by binary exponentiation from the top bit. A negative power is 0 unless the base is 1 or -1.
    shape = broadcast([x.shape, y.shape])
    step = te.reduce_axis((0, y.dtype.bits), "bit")

    def square_and_multiply(*at: Scalar) -> Reduction:
        base, exponent = x[spread(x.shape, at)], y[spread(y.shape, at)]
        chosen = (exponent >> (y.dtype.bits - 1 - step).astype(y.dtype)) & 1 == 1
        factor = te.select(chosen, te.select((exponent < 0) & (abs(base) != 1), 0, base), 1)
        return Reduction((step,), te.const(1, x.dtype).expr, lambda total: total * total * factor.expr)

    return te.compute(shape, square_and_multiply, "power")


@pointwise
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. NaN stays."""
    return elementwise("sign", lambda v: te.select(v > 0, 1, te.select(v < 0, -te.const(1, v.dtype), v)), x)


@pointwise
def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x` raised to `low` and then lowered to `high`. NaN stays."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@pointwise
def relu(x: Tensor) -> Tensor:
    """The positive part."""
    return maximum(x, 0)


@pointwise
def leaky_relu(x: Tensor, slope: Tensor | float = 0.01) -> Tensor:
    """`x`, scaled by `slope` where it is negative."""
    scaled = x * slope if isinstance(slope, Tensor) else (wide(x) * slope).astype(x.dtype)
    return where(x < 0, scaled, x)


@pointwise
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    y = floats(x, "softplus")
    return (relu(y) + log1p(exp(-absolute(y)))).astype(x.dtype)


@pointwise
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, or its "tanh" approximation."""
    require(approximate in ("none", "tanh"), "gelu.1", f"there is no approximation {approximate!r}")
    y = floats(x, "gelu")
    exact = approximate == "none"
    odd = erf(y * math.sqrt(0.5)) if exact else tanh((y + y * y * y * 0.044715) * math.sqrt(2 / math.pi))
    return (y * 0.5 * (odd + 1)).astype(x.dtype)


@pointwise
def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`x / scale` rounded to even, moved by `zero`, and saturated to the integer dtype of `zero`."""
    require(zero.dtype.is_int, "quantize.1", f"the zero point must be an integer, not {zero.dtype}")
    steps = floats(rint(x.astype(scale.dtype) / scale), "quantize")
    return (steps + zero.astype(steps.dtype)).astype(zero.dtype)


@pointwise
def dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`(x - zero) * scale`, in the dtype of `scale`."""
    factor = floats(scale, "dequantize")
    exact = factor.dtype if x.dtype.is_float else "int32"
    return ((x.astype(exact) - zero.astype(exact)).astype(factor.dtype) * factor).astype(scale.dtype)
