"""Numbers that are stored in 8 bits or fewer, and widened when they are loaded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from refcomp.ops import te
from refcomp.ops.base import (
    Shape,
    as_float,
    axis_of,
    elementwise,
    flat_index,
    floats,
    operator,
    pointwise,
    put,
    require,
    spread,
)
from refcomp.ops.movement import pad, reshape
from refcomp.spec.dtypes import F32, F64, I8, I32, I64, U8
from refcomp.spec.scalar import Dim, Scalar, ceil_div, product
from refcomp.spec.tensor import Tensor


@dataclass(frozen=True)
class Format:
    """A storage format, under its name in ml_dtypes. An element's bits are its *code*, which a uint8 holds.

    A float has a sign, an exponent with a `bias`, and a `mantissa` of so many bits. Without the sign, `top` is the code
    of the largest finite value. `nan` is the code that NaN is given; if that is the sign bit alone, there is no -0.
    """

    name: str
    bits: int
    mantissa: int = 0
    bias: int = 0
    top: int = 0
    nan: int = 0

    @property
    def numpy(self) -> np.dtype:
        """The dtype of an array that has one code in each byte."""
        return np.dtype(getattr(ml_dtypes, self.name))

    def bytes_for(self, shape: Shape) -> Dim:
        """How many bytes hold a packed tensor."""
        return ceil_div(product(shape), 8 // self.bits)


E5M2 = Format("float8_e5m2", 8, mantissa=2, bias=15, top=0x7B, nan=0x7E)
"""The only one with infinities."""
E8M0 = Format("float8_e8m0fnu", 8, bias=127, top=0xFE, nan=0xFF)
"""The scale of the microscaling formats: a power of two, with no sign and no zero."""
FORMATS = {
    each.name: each
    for each in (
        *(Format(f"{kind}{bits}", bits) for kind in ("int", "uint") for bits in (4, 2)),
        Format("float4_e2m1fn", 4, mantissa=1, bias=1, top=0x7, nan=0x8),  # it has no NaN, and ml_dtypes gives -0
        Format("float8_e4m3fn", 8, mantissa=3, bias=7, top=0x7E, nan=0x7F),
        Format("float8_e4m3fnuz", 8, mantissa=3, bias=8, top=0x7F, nan=0x80),
        Format("float8_e5m2fnuz", 8, mantissa=2, bias=16, top=0x7F, nan=0x80),
        E5M2,
        E8M0,
    )
}
_CARRIES = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}
"""What, added to the bits of a float64, rounds it to a power of two in each way."""


def _format(name: str) -> Format:
    require(name in FORMATS, "packed.1", f"there is no format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]


def _value_of(code: Scalar, format: Format) -> Scalar:
    """The number that the low bits of an int32 stand for. Most vector units cannot shift bytes."""
    spare, sign = 32 - format.bits, 1 << format.bits - 1
    if format.name.startswith("uint"):
        return (code & 2 * sign - 1).astype(U8)
    if "int" in format.name:  # the shift back fills the spare bits with the sign
        return (code << spare >> spare).astype(I8)
    if format is E8M0:  # the code is float32's exponent. The least, 2^-127, is subnormal there
        return te.select(code == format.nan, math.nan, te.reinterpret(F32, te.max(code << 23, 1 << 22)))
    magnitude = code & sign - 1
    normal = te.reinterpret(F32, (magnitude << 23 - format.mantissa) + (127 - format.bias << 23))
    subnormal = magnitude.astype(F32) * 2.0 ** (1 - format.bias - format.mantissa)
    value = te.select(magnitude < 1 << format.mantissa, subnormal, normal)
    if format.bits == 8:
        value = te.select(code == sign if format.nan == sign else magnitude > format.top, math.nan, value)
    if format is E5M2:
        value = te.select(magnitude == format.top + 1, math.inf, value)
    return value * te.select(code & sign == 0, 1.0, -1.0)


def _float_code(x: Scalar, format: Format, saturate: bool) -> Scalar:
    """The code nearest to a float32 or float64, with ties to even."""
    whole, digits, bias = (I32, 23, 127) if x.dtype is F32 else (I64, 52, 1023)
    magnitude, least = te.min(abs(x), 2.0**17), bias + 1 - format.bias  # every format overflows below 2^17
    # Count steps of the last place. Subnormals have the steps of the least exponent, and a count that rounds up to the
    # next power of two carries into the exponent, since codes are in the order of their values.
    exponent = te.max(te.reinterpret(whole, magnitude) >> digits, least)
    steps = te.round(magnitude * te.reinterpret(x.dtype, 2 * bias + format.mantissa - exponent << digits))
    overflow = format.top if saturate or format.bits < 8 else format.top + 1  # the next code is infinity or NaN
    code = te.min((exponent - least << format.mantissa) + steps.astype(whole), overflow)
    negative, sign = te.reinterpret(whole, x) < 0, 1 << format.bits - 1
    if format.nan == sign == 0x80:
        negative &= code != 0
    return te.select(te.isnan(x), format.nan, code | te.select(negative, sign, 0))


def _power_code(x: Scalar, saturate: bool, rounding: str) -> Scalar:
    """The code in E8M0 of a magnitude."""
    code = (te.reinterpret(I64, abs(x.astype(F64))) + _CARRIES[rounding] >> 52) - 1023 + E8M0.bias
    kept = te.max(te.min(code, E8M0.top), 0)
    return te.select(te.isnan(x), E8M0.nan, kept if saturate else te.select(code == kept, code, E8M0.nan))


@pointwise
def encode(x: Tensor, format: str, saturate: bool = True, rounding: str = "up") -> Tensor:
    """Each element's code in a [storage format](#packed-storage), as a uint8.

    Without `saturate`, an integer wraps, and a float that is out of range becomes an infinity or NaN if there is one.
    Only `float8_e8m0fnu` has a `rounding`: "up", "down" or "nearest".
    """
    stored = _format(format)
    require(rounding in _CARRIES, "packed.2", f"there is no rounding {rounding!r}")

    def element(value: Scalar) -> Scalar:
        if "float" in format:
            return _power_code(value, saturate, rounding) if stored is E8M0 else _float_code(value, stored, saturate)
        limits = ml_dtypes.iinfo(stored.numpy)
        value = te.max(te.min(value, int(limits.max)), int(limits.min)) if saturate else value
        return value.astype(I32) & (1 << stored.bits) - 1

    return elementwise("encode", lambda v: element(v).astype(U8), as_float(x) if saturate or "float" in format else x)


@pointwise
def decode(codes: Tensor, format: str) -> Tensor:
    """The exact value of each code: an int8, a uint8 or a float32."""
    require(codes.dtype is U8, "packed.3", f"codes must be uint8, not {codes.dtype}")
    return elementwise("decode", lambda code: _value_of(code.astype(I32), _format(format)), codes)


@pointwise
def look_up(codes: Tensor, values: Sequence[float]) -> Tensor:
    """The float32 among 2, 4, 8 or 16 `values` that the low bits of each uint8 name. It reads no table in memory."""
    fits = codes.dtype is U8 and len(values) in (2, 4, 8, 16)
    require(fits, "packed.6", f"{codes} are not codes for {len(values)} values")

    def element(code: Scalar, among: Sequence[float] = values) -> Scalar:
        if not (half := len(among) // 2):
            return te.const(among[0], F32)
        return te.select(code.astype(I32) & half == 0, element(code, among[:half]), element(code, among[half:]))

    return elementwise("look_up", element, codes)


@operator
def pack(x: Tensor, format: str, saturate: bool = True, rounding: str = "up") -> Tensor:
    """The codes of `encode` as a vector of bytes: in row-major order, from the low bits up, and then zeros."""
    bits, count = _format(format).bits, product(x.shape)
    each, length = 8 // bits, _format(format).bytes_for(x.shape)
    codes = pad(reshape(encode(x, format, saturate, rounding), [count]), [(0, length * each - count)])
    return te.compute([length], lambda at: sum(codes[at * each + n] << n * bits for n in range(each)), "pack")


@operator
def unpack(data: Tensor, format: str, shape: Shape, axis: int | None = None) -> Tensor:
    """The values in the bytes that `pack` gives. With an `axis`, each line along it was packed by itself."""
    stored, axis = _format(format), axis if axis is None else axis_of(axis, len(shape))
    lengths = (stored.bytes_for(shape),) if axis is None else put(shape, axis, stored.bytes_for([shape[axis]]))
    fits = data.dtype is U8 and data.shape == lengths
    require(fits, "packed.4", f"{data} is not the bytes of {format} in the shape {shape}")

    def element(*at: Scalar) -> Scalar:
        place, each = te.const(flat_index(at, shape)) if axis is None else at[axis], 8 // stored.bits
        byte = data[place // each] if axis is None else data[put(at, axis, place // each)]
        return _value_of(byte.astype(I32) >> (place % each * stored.bits).astype(I32), stored)

    return te.compute(shape, element, "unpack")


@operator
def dequantize_blocks(x: Tensor, scale: Tensor, zero: Tensor, axis: int, size: int) -> Tensor:
    """`dequantize`, where each block of `size` elements along an axis has one scale, and one zero point or a scalar."""
    axis, factor = axis_of(axis, x.ndim), floats(scale, "dequantize_blocks")
    fits = size > 0 and scale.shape == put(x.shape, axis, ceil_div(x.shape[axis], size))
    fits = fits and zero.shape in ((), scale.shape)
    require(fits, "packed.5", f"{scale} and {zero} are not one number for each block of {size} in {x}")
    exact = I32 if x.dtype.is_int and zero.dtype.is_int else factor.dtype

    def element(*at: Scalar) -> Scalar:
        block = put(at, axis, at[axis] // size)
        steps = x[at].astype(exact) - zero[spread(zero.shape, block)].astype(exact)
        return steps.astype(factor.dtype) * factor[block]

    return te.compute(x.shape, element, "dequantize").astype(scale.dtype)
