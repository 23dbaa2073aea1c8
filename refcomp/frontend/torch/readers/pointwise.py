"""Readers of the operators that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.torch.call import Call, Operand, Reader, Readers, equals, literal, operands, opmath, typed
from refcomp.ops.base import wide
from refcomp.spec.dtypes import BOOL, F64, HALVES, INDEX, DType
from refcomp.spec.scalar import Scalar, surely
from refcomp.spec.tensor import Tensor

reads = Readers()


def _promoting(operator: Callable[..., Tensor]) -> Reader:
    """The reader that brings the operands to the result's dtype."""
    return lambda call, *given: operator(*(typed(x, call.dtype) for x in given))


def _widening(formula: Callable[..., Tensor]) -> Reader:
    """The same for a formula of several steps, which 16-bit floats take in float32."""
    return lambda call, *given: formula(*(opmath(x, call.dtype) for x in given))


def _comparing(operator: Callable[..., Tensor]) -> Reader:
    return lambda call, *given: operator(*(typed(x, call.promoted) for x in given))


def _rounding(operator: Callable[[Tensor], Tensor]) -> Reader:
    return lambda call, x: operator(x) if x.dtype.is_float else x


for _name in "sqrt erf sigmoid exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan".split():  # noqa: SIM905
    reads(_name)(_promoting(ops.OPERATORS[_name]))
for _name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "relu", "minimum", "maximum", "bitwise_not"):
    reads(_name)(_promoting(ops.OPERATORS[_name]))
for _name, _own in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    reads(_name)(_rounding(ops.OPERATORS[_own]))
for _name, _own in {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}.items():
    reads(f"{_name}.Tensor {_name}.Scalar")(_comparing(ops.OPERATORS[_own]))
for _name in ("and", "or", "xor"):
    _forms = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor logical_{_name}"
    reads(_forms)(_promoting(ops.OPERATORS[f"bitwise_{_name}"]))
for _name in ("left", "right"):
    _forms = " ".join(f"bitwise_{_name}_shift.{form}" for form in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
    reads(f"{_forms} __{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar")(
        _promoting(ops.OPERATORS[f"{_name}_shift"])
    )
reads("gt.Tensor gt.Scalar")(_comparing(ops.greater))
reads("ge.Tensor ge.Scalar")(_comparing(ops.greater_equal))
reads("neg")(_promoting(ops.negative))
reads("logical_not")(_promoting(ops.bitwise_not))
reads("reciprocal")(_promoting(lambda x: 1 / x))
reads("rsqrt")(_widening(lambda x: 1 / ops.sqrt(x)))
reads("prims.fma")(_widening(lambda x, y, z: x * y + z))
reads("silu")(_widening(lambda x: x * ops.sigmoid(x)))
reads("hardsigmoid")(_widening(lambda x: ops.clip(x + 3, 0, 6) / 6))
reads("hardswish")(_widening(lambda x: x * ops.clip(x + 3, 0, 6) / 6))
reads("angle")(_promoting(lambda x: ops.where(x < 0, math.pi, ops.where(is_nan(x), x, 0))))
reads("fmax")(_promoting(lambda x, y: ops.where(is_nan(y) | (x > y), x, y)))
reads("fmin")(_promoting(lambda x, y: ops.where(is_nan(y) | (x < y), x, y)))
reads("isnan")(lambda call, x: is_nan(x))
reads("isinf")(lambda call, x: _is_infinite(x))


def is_nan(x: Tensor) -> Tensor:
    return ops.not_equal(x, x)


def _is_infinite(x: Tensor) -> Tensor:
    return ops.equal(ops.absolute(x), math.inf) if x.dtype.is_float else is_nan(x)


def _bits(x: Tensor) -> Tensor:
    return ops.bitcast(x, f"int{x.dtype.bits}")


def _with_sign(x: Tensor, of: Tensor) -> Tensor:
    return ops.where(_bits(of) < 0, -ops.absolute(x), ops.absolute(x))


reads("copysign.Tensor copysign.Scalar")(_promoting(_with_sign))


@reads("signbit")
def signbit(call: Call, x: Tensor) -> Tensor:
    return (_bits(x) if x.dtype.is_float else x) < 0


@reads("abs")
def absolute(call: Call, x: Tensor) -> Tensor:
    return x if x.dtype is BOOL else ops.absolute(x)


@reads("sign sgn")
def sign(call: Call, x: Tensor) -> Tensor:
    return x if x.dtype is BOOL else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)  # so that of NaN is 0


def _combined(dtype: DType, operator: Callable[..., Tensor], x: Operand, y: Operand, alpha: Operand) -> Tensor:
    if dtype is BOOL:
        return typed(x, BOOL) | (typed(y, BOOL) & typed(alpha, BOOL))
    if equals(alpha, 1):
        return operator(*operands(dtype, x, y))
    return operator(opmath(x, dtype), opmath(y, dtype) * opmath(alpha, dtype))


@reads("add.Tensor add.Scalar")
def add(call: Call, x: Operand, y: Operand, alpha: Operand) -> Tensor:
    return _combined(call.dtype, ops.add, x, y, alpha)


@reads("sub.Tensor sub.Scalar")
def sub(call: Call, x: Operand, y: Operand, alpha: Operand) -> Tensor:
    return _combined(call.dtype, ops.subtract, x, y, alpha)


@reads("rsub.Tensor rsub.Scalar")
def rsub(call: Call, x: Operand, y: Operand, alpha: Operand) -> Tensor:
    return sub(call, y, x, alpha)


@reads("mul.Tensor mul.Scalar")
def mul(call: Call, x: Operand, y: Operand) -> Tensor:
    return (ops.bitwise_and if call.dtype is BOOL else ops.multiply)(*operands(call.dtype, x, y))


def _divisor(call: Call, y: Operand) -> Tensor:
    divisor = typed(y, call.dtype)
    is_safe = surely(y > 0) if isinstance(y, Scalar) else divisor.constant and divisor.constant.array.all()
    if call.dtype.is_int and not is_safe:
        call.check(divisor, "ZeroDivisionError: an integer is divided by zero")
    return divisor


def _floor_quotient(x: Tensor, y: Tensor) -> Tensor:
    """Python's `//` on floats. It goes by the exact remainder, since `x / y` may round up to a whole number."""
    rest = ops.fmod(x, y)
    short = ops.not_equal(rest, 0) & ops.not_equal(y < 0, rest < 0)
    near = (x - rest) / y - short.astype(x.dtype)
    whole = ops.floor(near)
    whole = ops.where(ops.equal(near, 0), _with_sign(near, x / y), whole + (near - whole > 0.5).astype(x.dtype))
    return ops.where(ops.equal(y, 0), x / y, whole)


@reads("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor prims.div")
def div(call: Call, x: Operand, y: Operand, rounding_mode: str | None = None) -> Tensor:
    if call.dtype.is_int:
        return (ops.floor_divide if rounding_mode == "floor" else ops.divide)(typed(x, call.dtype), _divisor(call, y))
    if rounding_mode is None:
        return ops.divide(*operands(call.dtype, x, y))
    top, bottom = opmath(x, call.dtype), opmath(y, call.dtype)
    if rounding_mode == "floor":
        return _floor_quotient(top, bottom)
    return ops.trunc((top / bottom).astype(call.dtype) if bottom.ndim else top / bottom)  # as torch's kernels round


@reads("floor_divide floor_divide.Scalar")
def floor_divide(call: Call, x: Operand, y: Operand) -> Tensor:
    return div(call, x, y, "floor")


@reads("fmod.Tensor fmod.Scalar")
def fmod(call: Call, x: Operand, y: Operand) -> Tensor:
    return ops.fmod(typed(x, call.dtype), _divisor(call, y))


@reads("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(call: Call, x: Operand, y: Operand) -> Tensor:
    rest = ops.remainder(dividend := typed(x, call.dtype), _divisor(call, y))
    return ops.where(ops.equal(rest, 0), dividend * 0, rest) if call.dtype.is_float else rest  # a zero has its sign


_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0.5: ops.sqrt,
    -0.5: lambda x: 1 / ops.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
"""The exponents that torch does not leave to `pow`, from which they differ at -0 and the infinities."""


@reads("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(call: Call, x: Operand, y: Operand) -> Tensor:
    if call.dtype is BOOL:
        return typed(x, BOOL) | ~typed(y, BOOL)
    if call.dtype.is_float and isinstance(y, int | float) and y in _POWERS:
        return _POWERS[y](opmath(x, call.dtype))
    return typed(x, call.dtype) if equals(y, 1) else ops.power(typed(x, call.dtype), typed(y, call.dtype))


@reads("round.decimals")
def round_to(call: Call, x: Tensor, *, decimals: int) -> Tensor:
    y, step = opmath(x, call.dtype), 10.0 ** abs(decimals)
    return ops.rint(y * step) / step if decimals >= 0 else ops.rint(y / step) * step


@reads("atan2")
def atan2(call: Call, rise: Tensor, run: Tensor) -> Tensor:
    y, x = opmath(rise, call.dtype), opmath(run, call.dtype)
    slope = ops.where(ops.equal(y, 0) & ~is_nan(x), 0, ops.absolute(y / x))
    angle = ops.atan(ops.where(_is_infinite(y) & _is_infinite(x), 1, slope))
    return _with_sign(ops.where(_bits(x) < 0, math.pi - angle, angle), y)


@reads("hypot")
def hypot(call: Call, *sides: Tensor) -> Tensor:
    x, y = (ops.absolute(opmath(side, call.dtype)) for side in sides)
    long, short = ops.maximum(x, y), ops.minimum(x, y)
    ratio = ops.where(ops.equal(short, 0), 0, short / long)  # whose square cannot overflow
    return ops.where(_is_infinite(x) | _is_infinite(y), math.inf, long * ops.sqrt(ratio * ratio + 1))


@reads("nextafter")
def nextafter(call: Call, start: Tensor, goal: Tensor) -> Tensor:
    x, y = typed(start, call.dtype), typed(goal, call.dtype)
    bits, is_zero = _bits(x), ops.equal(x, 0)
    step = ops.where(is_zero | ops.equal(x < y, x > 0), bits + 1, bits - 1)
    moved = _with_sign(ops.bitcast(step, x.dtype), ops.where(is_zero, y, x))
    return ops.where(is_nan(x) | is_nan(y), math.nan, ops.where(ops.equal(x, y), y, moved))


@reads("ldexp.Tensor")
def ldexp(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    return x.astype(F64) * ops.exp2(exponent.astype(F64))


@reads("frexp.Tensor")
def frexp(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    tiny = ops.absolute(y := x.astype(F64)) < 2.0**-1000
    bits, ordinary = _bits(ops.where(tiny, y * 2.0**100, y)), (ops.absolute(y) < math.inf) & ops.not_equal(y, 0)
    exponent = (ops.right_shift(bits, 52) & 2047) - 1022 - tiny.astype(INDEX) * 100
    fraction = ops.bitcast((bits & ~(2047 << 52)) | (1022 << 52), F64)
    return ops.where(ordinary, fraction, y), ops.where(ordinary, exponent, 0)


@reads("clamp clamp.Tensor hardtanh")
def clamp(call: Call, x: Tensor, *ends: Operand | None) -> Tensor:
    return ops.clip(typed(x, call.dtype), *(end if end is None else typed(end, call.dtype) for end in ends))


@reads("clamp_min clamp_min.Tensor")
def clamp_min(call: Call, x: Tensor, low: Operand) -> Tensor:
    return clamp(call, x, low, None)


@reads("clamp_max clamp_max.Tensor")
def clamp_max(call: Call, x: Tensor, high: Operand) -> Tensor:
    return clamp(call, x, None, high)


@reads("where.self")
def where(call: Call, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ops.where(condition.astype(BOOL), typed(x, call.dtype), typed(y, call.dtype))


@reads("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return ops.where(mask, typed(value, x.dtype), x)


@reads("leaky_relu")
def leaky_relu(call: Call, x: Tensor, slope: Operand) -> Tensor:
    return ops.leaky_relu(x, literal(slope, "the slope"))


@reads("elu")
def elu(call: Call, x: Tensor, alpha: Operand, scale: Operand, input_scale: Operand) -> Tensor:
    def scaled(y: Tensor, factor: Operand) -> Tensor:
        return y if equals(factor, 1) else y * typed(factor, y.dtype)

    return scaled(ops.where(x < 0, scaled(ops.expm1(scaled(wide(x), input_scale)), alpha), wide(x)), scale)


@reads("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return ops.gelu(x, approximate)


@reads("_to_copy prims.convert_element_type")
def convert(call: Call, x: Tensor, *_: object) -> Tensor:
    # Torch goes from float64 to a 16-bit float through float32, and so rounds twice.
    return x.astype("float32") if x.dtype is F64 and call.dtype in HALVES else x


@reads("view.dtype view_copy.dtype")
def reinterpret(call: Call, x: Tensor, _: str) -> Tensor:
    need(x.dtype.bits == call.dtype.bits, f"{x.dtype} cannot be viewed as {call.dtype}, which has another width")
    return ops.bitcast(x, call.dtype)
