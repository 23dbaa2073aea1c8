"""The integer arithmetic of quantised networks, bit for bit that of TFLite's reference kernels and of Relay."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from refcomp.ops import te
from refcomp.ops.base import Axes, Shape, axes_of, elementwise, floats, operator, pointwise, require, spread
from refcomp.ops.elementwise import where
from refcomp.ops.linear import Pads, SlidingWindow, Steps
from refcomp.ops.reductions import reduce_max, reduce_sum
from refcomp.spec.dtypes import I8, I16, I32, I64, U8, DType, DTypeLike, as_dtype
from refcomp.spec.expr import Expr
from refcomp.spec.scalar import Reduction, Scalar, product
from refcomp.spec.tensor import Tensor, constant

_Fixed = TypeVar("_Fixed", np.ndarray, Scalar)
PerChannel = float | Sequence[float]
_Integers = np.ndarray | int
"""One constant, or one for each channel."""


class _Correction(NamedTuple):
    """A term of `_multiply_shift`, as a function of `x + bias` and of the channel's `amount`."""

    term: Callable[[Scalar, Scalar], Scalar]
    amount: _Integers


def _fixed_point(scale: PerChannel) -> tuple[np.ndarray, np.ndarray]:
    """A multiplier below 2^31 and a right shift that stand for each scale, as TFLite's QuantizeMultiplier gives."""
    require(np.all((np.array(scale) >= 0) & (np.array(scale) < 2**29)), "scale.1", "a scale must be from 0 to 2^29")
    fraction, exponent = np.frexp(scale)
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    shift = 31 - exponent - (carry := multiplier >> 31)  # a fraction just below 1 rounds up to 2^31
    vanishes = (shift > 62) | (multiplier == 0)
    return np.where(vanishes, 0, multiplier >> carry), np.where(vanishes, 32, shift)


def _by_channel(element: Callable[..., Scalar], x: Tensor, *columns: tuple[_Integers, DType]) -> Tensor:
    """`element` of `x` and of some constants with their dtypes. One that is the same for every channel is a literal."""
    arrays = [np.ravel(values).astype(dtype.numpy) for values, dtype in columns]
    tables = [constant(array if np.any(array != array[0]) else array[0]) for array in arrays]
    return elementwise("rescale", element, x, *tables, same=False)


def _multiply_shift(
    x: Tensor,
    factor: np.ndarray,
    offset: np.ndarray,
    shift: np.ndarray,
    bias: _Integers,
    zero: int,
    more: _Correction | None = None,
) -> Tensor:
    """`zero + (((x + bias) * factor + offset + more) >> shift)`: a long multiply-add, and a shift of its high word."""
    # The zero point moves into the offset if that stays within 64 bits, and the bias does unless `more` needs it.
    inside, early = zero if abs(zero) << int(np.max(shift)) < 2**61 else 0, bias if more else 0
    offset = offset + (bias - early) * factor + (inside << shift)
    high_word = bool(np.min(shift) >= 32)

    def element(value: Scalar, before: Scalar, times: Scalar, start: Scalar, amount: Scalar, right: Scalar) -> Scalar:
        value = (value.astype(I32) + before).astype(I64)
        total = value * times + start + (more.term(value, amount) if more else 0)
        return ((total >> 32).astype(I32) if high_word else total) >> right

    amount, right = more.amount if more else 0, shift - 32 * high_word
    y = _by_channel(element, x, (early, I32), (factor, I32), (offset, I64), (amount, I32), (right, I8))
    return y if inside == zero else y + zero


def _ties_away(
    x: Tensor, multiplier: np.ndarray, shift: np.ndarray, bias: _Integers, zero: int, low: int, twice: bool
) -> Tensor:
    """Rounding with ties away from zero. With `twice`, the product is first rounded to its high 32 bits, ties up."""
    signed = low < zero  # under a ReLU, every negative value is clipped anyway

    def element(value: Scalar, before: Scalar, excess: Scalar, right: Scalar) -> Scalar:
        value = value.astype(I32) + before
        # Twice the multiplier is 2^32 + excess, so this is gemmlowp's doubling high multiply.
        value = value + ((value.astype(I64) * excess.astype(I64) + 2**31) >> 32).astype(I32)
        # `value >> 31` takes 1 from a negative value, which turns its ties downward.
        return (((value + (value >> 31) if signed else value) >> (right & 31)) + (2 * zero + 1)) >> 1

    if twice and abs(zero) < 2**16 and np.all((multiplier == 0) | (multiplier >= 2**30) & (shift > 32)):
        # The usual case needs only the high word of a product, and 9 bytes of constants for each channel.
        right = np.where(multiplier, shift - 32, 31)
        return _by_channel(element, x, (bias, I32), (2 * multiplier - 2**32, I32), (right, I8))
    first = np.where(shift > 31, 2**30, 0) if twice else 0
    downward = _Correction(lambda value, less: (value >> 63) & less, -2 * first if twice else -1) if signed else None
    return _multiply_shift(x, multiplier, first + (1 << shift - 1), shift, bias, zero, downward)


def _as_floats(x: Tensor, scale: PerChannel, bias: np.ndarray, zero: int, levels: range) -> Tensor:
    """A float64 product, rounded. Integers do instead if a line reaches each of the `levels` at the same `x`."""
    multiplier, shift = _fixed_point(scale)
    if 0 < len(levels) < 256:
        # `first` is the least x whose float64 product rounds to each level. The quotient may miss that by one.
        level, slope = np.array(levels, np.int64)[:, None], np.where(multiplier, scale, 0.25)
        first = np.ceil((level - 0.5) / slope).astype(np.int64) - 1
        for _ in range(2):
            first += np.where(level > 0, first * slope < level - 0.5, first * slope <= level - 0.5)
        # The slope's 53 bits are 31 in `factor` and 22 in `fine`. The offset must lift `first` to its level, and
        # leave `first - 1` below it.
        factor, fine = np.divmod(np.ldexp(slope, shift + 22).astype(np.int64) + 1, 2**22)
        enough, too_much = ((level << shift) - at * factor - (at * fine >> 22) for at in (first, first - 1))
        if np.all(enough.max(0) < too_much.min(0)):
            factor, offset, fine = (part * (multiplier > 0) for part in (factor, enough.max(0), fine))
            low_bits = _Correction(lambda value, more: value * more >> 22, fine)
            return _multiply_shift(x, factor, offset, shift, bias, zero, low_bits)
    exact = (x.astype(I32) + constant(bias, I32)).astype("float64") * constant(scale, "float64")
    return (round_away(exact) + zero).astype(I32)


def _limits(dtype: DTypeLike, low: int | None, high: int | None) -> tuple[int, int]:
    kind = as_dtype(dtype)
    require(kind.is_int and kind.highest <= I32.highest, "quantized.1", f"{kind} does not fit in int32")
    least, most = int(kind.lowest), int(kind.highest)
    return least if low is None else max(low, least), most if high is None else min(high, most)


def _narrowed(y: Tensor, dtype: DTypeLike, low: int, high: int) -> Tensor:
    if (low, high) == (I32.lowest, I32.highest):
        return y.astype(dtype)
    return elementwise("clip", lambda value: te.min(te.max(value, low), high).astype(dtype), y)


@pointwise
def round_away(x: Tensor) -> Tensor:
    """The nearest whole number, with ties away from zero."""
    y = floats(x, "round_away")
    # Just under a half, or the float just under 0.5 would round up to 1 in the sum.
    half = float(np.nextafter(y.dtype.numpy.type(0.5), y.dtype.numpy.type(0)))
    return elementwise("round_away", lambda v: te.trunc(te.select(v < 0, v - half, v + half)), y).astype(x.dtype)


@operator
def requantize(
    x: Tensor,
    scale: PerChannel,
    zero: int = 0,
    dtype: DTypeLike = "int8",
    low: int | None = None,
    high: int | None = None,
    bias: PerChannel = 0,
    rounding: str = "twice",
) -> Tensor:
    """`(x + bias) * scale`, [rounded](../guides/readers.md#rounding), moved by `zero` and clipped to `low` and `high`.

    `scale` and `bias` are numbers, or one for each index of the last axis. `x + bias` must fit in int32.
    """
    require(rounding in ("twice", "up", "away", "float"), "requantize.1", f"there is no rounding {rounding!r}")
    fits = {np.shape(scale), np.shape(bias)} <= {(), (1,), x.shape[-1:]} and np.size(scale) * np.size(bias)
    require(fits, "requantize.2", f"{x} needs one scale and one bias, or one for each index of its last axis")
    _limits(x.dtype, None, None)
    low, high = _limits(dtype, low, high)
    (multiplier, shift), biases = _fixed_point(scale), np.array(bias, np.int64)
    if rounding == "up":
        y = _multiply_shift(x, multiplier, 1 << shift - 1, shift, biases, zero)
    elif rounding == "float":
        y = _as_floats(x, scale, biases, zero, range(low + 1 - zero, high + 1 - zero))
    else:
        y = _ties_away(x, multiplier, shift, biases, zero, low, rounding == "twice")
    return _narrowed(y, dtype, low, high)


@operator
def quantized_add(
    x: Tensor,
    y: Tensor,
    scales: Sequence[float],
    zeros: Sequence[int],
    low: int | None = None,
    high: int | None = None,
    subtract: bool = False,
) -> Tensor:
    """TFLite's sum or difference. `scales` and `zeros` are those of `x`, `y` and the result."""
    common = 2 * max(scales[:2])  # both sides are brought to this scale, with 20 more bits

    def widened(side: Tensor, scale: float, zero: int) -> Tensor:
        exact = scale == common / 2
        wide = elementwise("widen", lambda value: (value.astype(I32) - zero) << 20 - exact, _bytes(side))
        return wide if exact else requantize(wide, scale / common, 0, I32)

    left, right = map(widened, (x, y), scales, zeros)
    total = left - right if subtract else left + right
    return requantize(total, common / (2**20 * scales[2]), zeros[2], x.dtype, low, high)


@operator
def quantized_mean(x: Tensor, axes: Axes, keepdims: bool, scale: float, zeros: Sequence[int]) -> Tensor:
    """TFLite's mean. `scale` is that of `x` over that of the result, and `zeros` has the zero points of both."""
    count = max(int(product(x.shape[axis] for axis in axes_of(axes, x.ndim))), 1)
    multiplier, shift = _fixed_point(scale)
    # The division by the count goes into the multiplier, which is first shifted up to keep its precision.
    extra = min(count.bit_length() - 1, 32, 62 - shift)
    total, (low, high) = reduce_sum(_bytes(x).astype(I32), axes, keepdims), _limits(x.dtype, None, None)
    y = _ties_away(total, (multiplier << extra) // count, shift + extra, -zeros[0] * count, zeros[1], low, True)
    return _narrowed(y, x.dtype, low, high)


@operator
def integer_pool(
    x: Tensor,
    kernel: Shape,
    strides: Steps = None,
    pads: Pads = None,
    dilations: Steps = None,
    ceil: bool = False,
    count_padding: bool = False,
    nearest: bool = True,
) -> Tensor:
    """`average_pool` of integers, summed in int32. It rounds to `nearest` with ties away from zero, or toward zero."""
    _limits(x.dtype, None, None)
    window = SlidingWindow(x, kernel, strides, pads, dilations, ceil)
    total = window.fold("sum_pool", lambda value, axes: te.sum(value.astype(I32), axes), window.padded(x))
    count = window.count(x, I32, count_padding)
    total = where(total < 0, total - count // 2, total + count // 2) if nearest else total
    return (total / count).astype(x.dtype)


def _bytes(x: Tensor) -> Tensor:
    require(x.dtype in (I8, U8), "quantized.2", f"{x} is not int8 or uint8")
    return x


@operator
def saturating_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """The int32 product of uint8 rows and an int8 matrix, in which terms `2k` and `2k + 1` together saturate to int16.

    x86 computes that without VNNI. A model gets it only [where nothing saturates](../guides/graphs.md#rewrites).
    """
    fits = (x.dtype, weight.dtype, weight.ndim) == (U8, I8, 2) and x.shape[-1:] == weight.shape[:1]
    require(fits and x.shape[-1] % 2 == 0, "saturating_matmul.1", f"{x} and {weight} are not uint8 and int8 in pairs")
    k = te.reduce_axis((0, x.shape[-1] // 2), "k")

    def element(*at: Scalar) -> Reduction:
        even, odd = (x[(*at[:-1], term)].astype(I32) * weight[term, at[-1]].astype(I32) for term in (k * 2, k * 2 + 1))
        return te.sum(te.min(te.max(even + odd, I16.lowest), I16.highest), k)

    return te.compute((*x.shape[:-1], weight.shape[1]), element, "matmul")


@operator
def lookup(x: Tensor, table: Tensor) -> Tensor:
    """The entry of `table` for each element of an 8-bit `x`. The first of the 256 is for the lowest value."""
    require(table.shape == (256,), "lookup.1", f"a table needs 256 entries, and is {table}")
    return elementwise("lookup", lambda v: table[(v.astype(I64) - x.dtype.lowest) % 256], _bytes(x))


def _times(a: _Fixed, b: _Fixed | int) -> _Fixed:
    """The product of two fractions with 31 bits after the point, in int64."""
    return (a * b + 2**30) >> 31


def _exponentials(scale: float) -> np.ndarray:
    """`exp(-scale * n)` for `n` up to 255, with 31 bits after the point and with the errors of gemmlowp's `exp`."""
    multiplier, shift = _fixed_point(min(scale * 2**26, I32.highest) / 2**26)
    steps = np.arange(256, dtype=np.int64)
    power = (-steps * multiplier + (1 << shift - 27)) >> shift - 26 if shift > 26 else -steps * multiplier
    rest = power % 2**24 - 2**24  # from -1/4 to 0; whole quarters are factors, below
    x = (rest << 5) + 2**28
    square, middle = _times(x, x), round(math.exp(-1 / 8) * 2**31)
    # Taylor's series around -1/8, to the fourth power. 715827883 is a third.
    series = (_times(((_times(square, square) + 2) >> 2) + _times(square, x), 715827883) + square + 1) >> 1
    values = middle + _times(x + series, middle)
    for bit in range(7):
        factor = round(math.exp(-(2**bit) / 4) * 2**31)
        values = np.where((rest - power) >> 24 + bit & 1, _times(values, factor), values)
    return np.where(power == 0, I32.highest, np.where(steps <= (31 << int(shift)) >> 31, values, 0))


@operator
def quantized_softmax(x: Tensor, scale: float) -> Tensor:
    """TFLite's softmax of `x * scale` along the last axis, in 256ths counted from the lowest value of the dtype."""
    table = constant(_exponentials(scale), I32)
    weights = lookup((reduce_max(_bytes(x), -1, True) - x).astype(U8), table).astype(I64)
    total = reduce_sum((weights + 2**11) // 2**12, -1, True)
    doublings = range(20, 20 + int(x.shape[-1]).bit_length())
    over = elementwise("log2", lambda v: sum((v >= 2**bit).astype(I64) for bit in doublings), total)

    def reciprocal(*at: Scalar) -> Reduction:
        # gemmlowp's: three steps of Newton's method from 48/17 - 32/17 * half, where `half` is from 1/2 to 1.
        half = (total[at] << 11) >> over[at]

        def newton(guess: Expr) -> Expr:
            return (Scalar(guess) + (_times(Scalar(guess), 2**29 - _times(half, Scalar(guess))) << 2)).expr

        return Reduction((te.reduce_axis((0, 3), "step"),), (1515870810 + _times(half, -1010580540)).expr, newton)

    inverse = te.compute(total.shape, reciprocal, "reciprocal")

    def share(*at: Scalar) -> Scalar:
        row = spread(total.shape, at)
        halves = _times(te.min(inverse[row] << 1, I32.highest), weights[at]) >> over[row] + 22
        return (te.min((halves + 1) >> 1, 255) + x.dtype.lowest).astype(x.dtype)

    return te.compute(x.shape, share, "share")
