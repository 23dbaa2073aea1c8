"""The discrete Fourier transform: a direct sum if it is short, and otherwise an FFT. All of it is in f64."""

from __future__ import annotations

import math
from collections.abc import Callable

from refcomp.ops import te
from refcomp.ops.base import axis_of, floats, operator, put, reduce_axes, require
from refcomp.ops.linear import matmul
from refcomp.ops.movement import moveaxis, pad, reshape, take_range
from refcomp.spec.dtypes import F64, DType
from refcomp.spec.scalar import Dim, Reduction, Scalar, greatest_of, product, smallest
from refcomp.spec.tensor import Tensor

_RADIX = 24
"""About the largest factor that one pass takes. A pass is a matmul, whose work for each point grows with that."""
_DIRECT = 256
"""A length, or a factor, that has no smaller factors is summed directly up to here."""
_LONGEST_CHIRP = 1 << 21
"""Bluestein's algorithm pads to the most that a length can be, so a size parameter needs a bound below this."""


def root(power: Scalar, order: Dim, part: Scalar) -> Scalar:
    """The real or the imaginary `part` of `exp(-2 pi i power / order)`."""
    angle = (power % order).astype(F64) * (-2 * math.pi) / order
    return te.select(part == 0, te.cos(angle), te.sin(angle))


def _rotation(power: Scalar, order: Dim, source: Scalar, target: Scalar) -> Scalar:
    """An element of the real 2x2 matrix that multiplies by that number."""
    return root(power, order, source ^ target) * te.select(source > target, -1, 1).astype(F64)


def _times(a: Callable[[Dim], Scalar], b: Callable[[Dim], Scalar], part: Scalar) -> Scalar:
    """A part of the product of two complex numbers, each of which is a function from a part to its value."""
    return te.fma(a(part), b(0), a(1 - part) * b(1) * (2 * part - 1).astype(b(1).dtype))


def _radices(n: int) -> list[int]:
    """Factors of `n`, as few and as even as `_RADIX` allows. The last may be too large for a pass."""
    passes = math.ceil(math.log(n, _RADIX))
    divisors = [factor for factor in range(2, min(n, _DIRECT + 1)) if n % factor == 0]
    if n <= _RADIX or not divisors:
        return [n]
    radix = min(divisors, key=lambda factor: abs(math.log(factor) - math.log(n) / passes))
    return [radix, *_radices(n // radix)]


def _pass(x: Tensor, radix: int, done: int) -> Tensor:
    """One pass of Stockham's FFT, which decimates in frequency, after passes whose radices multiply to `done`.

    Going in, a point's index is (digit, rest, frequency so far). The digit turns into the next one of the frequency,
    and it comes out as (rest, digit, frequency so far). So the last pass leaves the spectrum in order.
    """
    rows, parts, n = x.shape
    rest = n // radix // done
    matrix = te.compute((2, radix, parts, radix), lambda to, k, part, j: _rotation(j * k, radix, part, to), "dft")
    y = matmul(reshape(matrix, (2 * radix, parts * radix)), reshape(x, (rows, parts * radix, n // radix)))
    if rest > 1:
        twiddles = te.compute((2, radix, rest), lambda part, k, m: root(k * m, radix * rest, part), "twiddles")
        sums = reshape(y, (rows, 2, radix, rest, done))

        def turned(row: Scalar, part: Scalar, m: Scalar, k: Scalar, low: Scalar) -> Scalar:
            return _times(lambda own: sums[row, own, k, m, low], lambda own: twiddles[own, k, m], part)

        y = te.compute((rows, 2, rest, radix, done), turned, "turned")
    return reshape(y, (rows, 2, n))


def _stockham(x: Tensor) -> Tensor:
    done = 1
    for radix in _radices(int(x.shape[2])):
        x, done = _pass(x, radix, done), done * radix
    return x


def _multiplied(x: Tensor, y: Tensor, conjugate: bool = False) -> Tensor:
    """Each row of `x`, which may be real or longer, times the one row of `y`; or the conjugate of that."""

    def element(row: Scalar, part: Scalar, k: Scalar) -> Scalar:
        if x.shape[1] == 1:
            return x[row, 0, k] * y[0, part, k]
        value = _times(lambda own: x[row, own, k], lambda own: y[0, own, k], part)
        return value * (1 - 2 * part).astype(x.dtype) if conjugate else value

    return te.compute((x.shape[0], 2, y.shape[2]), element, "product")


def _conjugate(x: Tensor) -> Tensor:
    return te.compute(x.shape, lambda *at: te.select(at[1] == 0, x[at], -x[at]), "conjugate")


def chirp_length(n: Dim) -> int:
    """The length of the transforms by which `bluestein` takes `n` points. It has only small factors."""
    least = 2 * greatest_of(n) - 1
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


def bluestein(x: Tensor, fft: Callable[[Tensor], Tensor] = _stockham) -> Tensor:
    """Any length, as a convolution with a chirp, since `2 j k = j^2 + k^2 - (k - j)^2`. FFTs do the convolution."""
    n, size = x.shape[2], chirp_length(x.shape[2])
    chirp = te.compute((1, 2, n), lambda _, part, k: root(k * k, 2 * n, part), "chirp").astype(x.dtype)

    def response(_: Scalar, part: Scalar, k: Scalar) -> Scalar:
        lag = te.min(k, size - k)
        return te.select(lag < n, root(-lag * lag, 2 * n, part) / size, 0)

    spectrum = fft(reshape(pad(_multiplied(x, chirp), [(0, 0), (0, 0), (0, size - n)]), (x.shape[0], 2, size)))
    spectrum = _multiplied(
        spectrum, _stockham(te.compute((1, 2, size), response, "response")).astype(x.dtype), conjugate=True
    )
    return _multiplied(_conjugate(fft(spectrum)), chirp)


def _direct(x: Tensor, count: Dim) -> Tensor:
    rows, parts, n = x.shape
    rotations = te.compute((n, 2, 2), lambda power, source, target: _rotation(power, n, source, target), "rotations")
    j, part = reduce_axes((n, parts))

    def element(row: Scalar, to: Scalar, k: Scalar) -> Reduction:
        return te.dot(x[row, part, j], rotations[j * k % n, part, to], [j, part])

    return te.compute((rows, 2, count), element, "fourier")


def _forward(x: Tensor, count: Dim) -> Tensor:
    """The first `count` frequencies of (rows, 1 or 2 parts, points)."""
    n = x.shape[2]
    if type(n) is int and len(radices := _radices(n)) > 1 and radices[-1] <= _DIRECT:
        return take_range(_stockham(x), 2, 0, count)
    return take_range(bluestein(x), 2, 0, count) if _DIRECT < greatest_of(n) <= _LONGEST_CHIRP else _direct(x, count)


def transformed(
    forward: Callable[[Tensor, Dim], Tensor],
    dtype: DType,
    x: Tensor,
    axis: int,
    length: Dim,
    inverse: bool,
    onesided: bool,
) -> Tensor:
    """The result of `fourier`, from a `forward` transform of rows in some dtype."""
    axis = axis_of(axis, x.ndim)
    y, half, real = moveaxis(floats(x, "fourier").astype(dtype), axis, -1), length // 2 + 1, inverse and onesided
    others, given = put(x.shape[:-1], axis), smallest(x.shape[axis], half if real else length)

    def point(*at: Scalar) -> Scalar:
        # In half a spectrum, each term but the constant and the Nyquist one stands for its conjugate too.
        value = te.select((at[-1] == 0) | (2 * at[-1] == length), y[at], y[at] * 2) if real else y[at]
        return te.if_then_else(at[-1] < given, value, 0)

    points = reshape(te.compute((*y.shape[:-1], length), point, "points"), (product(others), y.shape[-2], length))
    if inverse:  # it is the forward transform between two conjugates
        y = take_range(_conjugate(forward(_conjugate(points), length)), 1, 0, 1 if real else 2) / length
    else:
        y = forward(points, half if onesided else length)
    return moveaxis(reshape(y, (*others, *y.shape[1:])), -1, axis).astype(x.dtype)


@operator
def fourier(x: Tensor, axis: int, length: Dim, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The discrete Fourier transform of `length` points, in f64. The last axis is (real, imaginary).

    A `onesided` spectrum is the first half of a real signal's.
    """
    axis = axis_of(axis, x.ndim)
    fits = axis < x.ndim - 1 and x.shape[-1] in (1, 2) and length > 0
    require(fits, "fourier.1", f"{x} does not hold real or complex signals of length {length} along axis {axis}")
    return transformed(_forward, F64, x, axis, length, inverse, onesided)
