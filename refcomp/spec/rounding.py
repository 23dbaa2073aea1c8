"""Conversions between types that round only once, and the error-free transformations that they are made of."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from refcomp.spec.dtypes import BF16, BOOL, F16, F64, DType
from refcomp.support.fenv import default_floats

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
