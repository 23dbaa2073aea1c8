"""The scalar types."""

from __future__ import annotations

from enum import StrEnum

import ml_dtypes
import numpy as np

from refcomp.support.errors import InvalidProgram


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
