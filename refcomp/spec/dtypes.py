"""The scalar types, and conversions between them that round only once, by error-free transformations."""

from __future__ import annotations

import math
from enum import StrEnum
from fractions import Fraction

import ml_dtypes
import numpy as np

from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats


class DType(StrEnum):
    """A scalar type. It equals the name that NumPy and TVMScript give it."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    def __init__(self, spelling: str) -> None:
        self.numpy: np.dtype = np.dtype(ml_dtypes.bfloat16 if spelling == "bfloat16" else spelling)
        self.bytes: int = self.numpy.itemsize
        self.bits: int = 8 * self.bytes
        self.is_float = "float" in spelling
        self.is_int = "int" in spelling
        self.is_signed = spelling.startswith("int")

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return self.value

    @property
    def lowest(self) -> int | float:
        """The value that no other is below: the identity of `max`."""
        if self.is_float:
            return -np.inf
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int | float:
        """The value that no other is above: the identity of `min`."""
        if self.is_float:
            return np.inf
        return (1 << self.bits - self.is_signed) - 1 if self.is_int else 1

    @property
    def finite_range(self) -> tuple[float, float]:
        """The least and the greatest value that is not an infinity."""
        top = float(ml_dtypes.finfo(self.numpy).max) if self.is_float else self.highest
        return -top if self.is_float else self.lowest, top

    def holds(self, other: DType) -> bool:
        """Whether both are integer types, and every value of `other` is one of this."""
        return self.is_int and other.is_int and self.lowest <= other.lowest and other.highest <= self.highest


BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 = DType
HALVES = (F16, BF16)
"""The floats that are computed in float32."""
INDEX = I64
"""The type of every loop variable, block axis, size parameter and index."""


DTypeLike = str | np.dtype | type
"""A `DType`, its name, a NumPy dtype or a NumPy scalar type."""


def as_dtype(spelling: DTypeLike) -> DType:
    """The type that a spelling stands for."""
    if isinstance(spelling, DType):
        return spelling
    try:
        return DType(spelling if isinstance(spelling, str) else np.dtype(spelling).name)
    except (ValueError, TypeError):
        known = ", ".join(dtype.value for dtype in DType)
        raise InvalidProgram(f"unknown dtype {str(spelling)!r}; the dtypes are {known}") from None


Array = np.ndarray
NUMPY_HALVES = (F16.numpy, BF16.numpy)


@default_floats()
@np.errstate(all="ignore")
def round_float(value: float, dtype: DType) -> float:
    """The value of `dtype` that is nearest to a Python number, with ties to even."""
    if isinstance(value, int):
        # An integer past 53 bits would round twice. Rounding it to odd first keeps a sticky bit of what is cut.
        spare = max(value.bit_length() - 53, 0) if dtype is not F64 else 0
        value = nearest_double((value >> spare | (value % (1 << spare) != 0)) << spare)
    return float(value) if dtype is F64 else float(convert(np.array(float(value)), dtype))


def nearest_double(value: int | Fraction) -> float:
    """`float(value)`, which overflows to an infinity."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def bits_of(x: Array) -> Array:
    """Floats as signed integers of the same width."""
    return np.asarray(x).view(f"i{x.itemsize}")


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's TwoSum: the rounded sum, and exactly what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def to_odd(rounded: Array, error: Array) -> Array:
    """`rounded + error`, rounded to odd. Rounding that to a type with two bits fewer is then a single rounding."""
    inexact = np.abs(error) > 0
    too_far = inexact & (np.signbit(error) != np.signbit(rounded))
    return np.asarray((bits_of(rounded) - too_far) | inexact).view(rounded.dtype)


def convert(x: Array, dtype: DType) -> Array:
    """What a cast means. Floats round to nearest even, and saturate into integers with NaN as 0. Integers wrap."""
    if x.dtype in NUMPY_HALVES:
        x = x.astype(np.float32)
    if dtype is BOOL:
        return x != 0
    if dtype.is_int and x.dtype.kind == "f":
        x = x.astype(np.float64, copy=False)
        # An int64's highest is no float64, so compare with the power of two above it, which is exact.
        above = x >= float(dtype.highest + 1)
        inside = np.where(above | np.isnan(x), 0, np.maximum(x, float(dtype.lowest))).astype(dtype.numpy)
        return np.where(above, dtype.numpy.type(dtype.highest), inside)
    if dtype is BF16 and x.dtype != np.float32:
        # ml_dtypes goes through float32, which would round twice. So get there by rounding to odd (Boldo and
        # Melquiond, 2008), and to float64 likewise from the two halves of a 64-bit integer.
        if x.dtype.kind != "f" and x.itemsize == 8:
            x = to_odd(*two_sum((x >> 32) * 2.0**32, (x & 0xFFFFFFFF) * 1.0))
        wide = x.astype(np.float64)
        narrow = wide.astype(np.float32)
        x = to_odd(narrow, wide - narrow)
    return x.astype(dtype.numpy, copy=False)
