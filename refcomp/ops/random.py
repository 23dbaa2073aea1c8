"""Random numbers from a counter-based generator, so that they are a plain function of a key and a place."""

from __future__ import annotations

import math
from functools import partial

from ml_dtypes import finfo

from refcomp.ops import te
from refcomp.ops.base import Shape, elementwise, flat_index, operator, pointwise, require
from refcomp.ops.elementwise import bitwise_and, cos, log, right_shift, sqrt
from refcomp.spec.dtypes import F32, F64, U64, DType, DTypeLike, as_dtype
from refcomp.spec.scalar import Scalar
from refcomp.spec.tensor import Tensor

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10


def _round(step: int, words: Scalar, key: Scalar) -> Scalar:
    """(high, low) becomes the product of `high`, with `low` and the round's key folded into its high word."""
    return (words >> 32) * _MULTIPLIER ^ (words ^ key + step * _KEY_STEP) << 32


@pointwise
def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Philox2x32-10 (Salmon et al., 2011) of each uint64 `counter`, high word first, under the low 32 bits of `key`."""
    require(counter.dtype is key.dtype is U64, "random.1", f"the counter {counter} and the key {key} must be uint64")
    for step in range(_ROUNDS):  # a stage for each, since a loop within an element would not be vectorised
        counter = elementwise("philox", partial(_round, step), counter, key)
    return counter


def _bits(shape: Shape, start: Tensor, key: Tensor, dtype: DTypeLike) -> tuple[Tensor, DType]:
    """64 bits for each element, from consecutive counters; and the dtype to make a number of them in."""
    require(as_dtype(dtype).is_float and not start.ndim + key.ndim, "random.2", "it makes floats, from two scalars")
    counters = te.compute(shape, lambda *at: start[()] + te.const(flat_index(at, shape)).astype(start.dtype), "count")
    return philox(counters, key), F64 if as_dtype(dtype) is F64 else F32


@operator
def random_uniform(shape: Shape, start: Tensor, key: Tensor, dtype: DTypeLike = "float32") -> Tensor:
    """Numbers from 0 to below 1, each from the top bits of `philox(start + its row-major position, key)`."""
    (bits, exact), digits = _bits(shape, start, key, dtype), int(finfo(as_dtype(dtype).numpy).nmant) + 1
    return (
        right_shift(bits, 64 - digits).astype("int64" if exact is F64 else "int32").astype(exact) * 2.0**-digits
    ).astype(dtype)


@operator
def random_normal(shape: Shape, start: Tensor, key: Tensor, dtype: DTypeLike = "float32") -> Tensor:
    """Standard normal numbers: the Box-Muller transform of the two words that `random_uniform` draws from."""
    bits, exact = _bits(shape, start, key, dtype)
    high, low = (word.astype("int32").astype(exact) for word in (right_shift(bits, 33), bitwise_and(bits, 2**31 - 1)))
    return (sqrt(log((high + 0.5) * 2.0**-31) * -2) * cos(low * (math.tau * 2.0**-31))).astype(dtype)
