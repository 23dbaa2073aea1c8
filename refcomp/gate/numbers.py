"""Two number systems that stand in for floats, to tell a difference in rounding from a difference in meaning."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from zlib import crc32

import numpy as np

from refcomp.interp.vectorized.memory import Floats
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BOOL, F64, I64, DType, two_sum
from refcomp.spec.expr import COMPARISONS, Op

PRIME = 2**31 - 1
HALF = PRIME // 2
SHIFT = 826_431_977
"""Any residue that no program is likely to hold as a constant."""
ROUNDOFF = 2.0**-52
"""The gap between neighbouring float64s, relative to them: twice what one basic operation can lose."""
ELEMENTARY_ULPS = 16
"""More than any float64 elementary function is from the true value."""
TINY = 2.0**-1022
TIGHT = 2.0**-26
"""A bound that is a larger share of its value than this could hide a difference that float32 shows."""
Array = np.ndarray


def _residue(x: Array) -> Array:
    """The member of `x`'s class from -HALF to HALF."""
    return x - (x + HALF) // PRIME * PRIME


def _hash(name: str, *args: Array) -> Array:
    mixed = np.asarray(crc32(name.encode()))
    for arg in args:
        mixed = _residue((mixed + arg.astype(np.int64) % PRIME) * 48271)
        mixed = _residue((mixed ^ mixed >> 13) * 69621)
    return mixed


def _sign(x: Array) -> Array:
    """A made-up sign that is odd in `x`, and 0 a third of the time, so that ties are as common as the other cases."""
    return (_hash("sign", np.abs(x)) % 3 - 1) * np.sign(x)


def _greater(x: Array, y: Array) -> Array:
    """A made-up max. It regroups and commutes as max does, but unlike max it depends on every operand."""
    return _residue(_residue(x + SHIFT) * _residue(y + SHIFT) - SHIFT)


class Field(Floats):
    """Floats as integers modulo 2^31 - 1, where sums and products regroup freely and nothing rounds.

    This is polynomial identity testing: by the Schwartz-Zippel lemma, two polynomials of degree d that differ agree at
    a random point with a chance of d / 2^31 at most.

    Every other function is replaced by one that keeps only its laws of regrouping and hides no operand,
    so residues that agree are strong evidence. If such a function ran, the result is `inconclusive`:
    two equal programs may then give different residues.
    """

    rounds = False

    def storage(self, dtype: DType) -> np.dtype[np.generic]:
        return I64.numpy

    def lift(self, array: Array) -> Array:
        # A float is an integer times a power of two, so it has an exact residue, and 0.5 * 2.0 is 1 here too.
        wide = array.astype(np.float64)
        fraction, exponent = np.frexp(np.where(np.isfinite(wide), wide, 0))
        scaled = _residue(_residue((fraction * 2.0**53).astype(np.int64)) << (exponent - 53) % 31)  # 2^31 is 1
        lowest = 1 - SHIFT  # the identity of the made-up max
        return np.select([np.isnan(wide), wide == -np.inf, wide == np.inf], [_hash("nan"), lowest, -lowest], scaled)

    def apply(self, op: Op, args: Sequence[Array]) -> Array:
        name, source = op.name, op.args[0].dtype
        if name in ("add", "sub", "mul", "neg"):
            return _residue(apply(name, args, I64))
        if name == "fma":
            return _residue(args[0] * args[1] + args[2])
        if name == "div":
            return _residue(args[0] * _inverse(args[1]))
        if name == "cast" and op.dtype.is_float:
            wide = args[0] % np.uint64(PRIME) if args[0].dtype == np.uint64 else args[0]
            return args[0] if source.is_float else _residue(wide.astype(np.int64) % PRIME)
        self.inconclusive = True
        if name in ("min", "max"):
            return _greater(*args) if name == "max" else -_greater(-args[0], -args[1])
        if name in COMPARISONS:
            return apply(name, [_sign(_residue(args[0] - args[1])), np.asarray(0)], BOOL)
        if name == "cast" and op.dtype is BOOL:
            return _sign(args[0]) != 0
        # An uninterpreted function: equal operands give equal results, and nothing else is known of it.
        mixed = _hash(name, np.abs(args[0])) if name == "abs" else _hash(name, *args)
        return mixed if op.dtype.is_float else mixed.astype(op.dtype.numpy)


def _inverse(x: Array) -> Array:
    """1 / x, or 0 for 0. By Fermat's little theorem that is `x` to the power PRIME - 2."""
    result = x
    for bit in f"{PRIME - 2:b}"[1:]:
        result = _residue(result * result)
        result = _residue(result * x) if bit == "1" else result
    return result


class Enclosure(Floats):
    """Ball arithmetic: every float as a float64 and a bound on its distance from the value over the reals.

    The two travel as the real and the imaginary part of one number, so the interpreter moves them together.
    Each operation adds its own rounding to what its operands' errors can cause. An infinite bound says that the value
    is unknown, as after an overflow. The run is `inconclusive` if rounding may have swayed a choice.
    """

    rounds = False

    def storage(self, dtype: DType) -> np.dtype[np.generic]:
        return np.dtype(np.complex128)

    def lift(self, array: Array) -> Array:
        return array.astype(np.float64).astype(np.complex128)

    def apply(self, op: Op, args: Sequence[Array]) -> Array:
        name = op.name
        if not op.args[0].dtype.is_float:
            exact = apply(name, args, F64 if name == "cast" else op.dtype).astype(np.float64)
            spread = np.where((np.abs(exact) > 2.0**53) & (name == "cast"), ROUNDOFF * np.abs(exact), 0)
        else:
            values, errors = [arg.real for arg in args], [arg.imag for arg in args]
            if not op.dtype.is_float or name == "bitcast":
                return self._decide(op, values, errors)
            exact = np.asarray(values[0] * values[1] + values[2]) if name == "fma" else apply(name, values, F64)
            spread = self._spread(name, values, errors, exact)
            if not np.isfinite(spread).all():
                spread = _past_the_reals(name, values, errors, exact, spread)
        result = self.lift(exact)
        result.imag = spread
        return result

    def _spread(self, name: str, values: Sequence[Array], errors: Sequence[Array], exact: Array) -> Array:
        """How far `exact`, which float64 computed from `values`, can be from the true result on the true operands."""
        if name in ("cast", "neg", "abs"):
            return errors[0]
        if name in ("min", "max"):
            # Where the intervals are far apart, the result is one operand, with its error alone.
            clear = np.abs(values[0] - values[1]) > 2 * (errors[0] + errors[1])
            return np.where(clear, np.where(exact == values[0], *errors), np.maximum(*errors))
        if name in ("add", "sub"):
            return self._of_sum(values[0], values[1] if name == "add" else -values[1], exact) + errors[0] + errors[1]
        # (x + dx) * (y + dy) - x * y is x * dy + dx * (y + dy).
        if name in ("mul", "fma"):
            left, right = np.abs(values[0]), np.abs(values[1])
            spread = self._of_product(left, right) + left * errors[1] + errors[0] * (right + errors[1])
            if name == "mul":
                return spread
            return spread + errors[2] + self._of_sum(values[0] * values[1], values[2], exact)
        own = ROUNDOFF * ELEMENTARY_ULPS * np.abs(exact) + TINY * (values[0] != 0)
        if name in ("floor", "ceil", "trunc", "round"):
            own = np.zeros(exact.shape)
        if name == "div":
            own = np.where(_short(exact) & _short(values[1]) & (exact * values[1] == values[0]), 0, own)
        # Try each corner of the operands' intervals. sin and cos may peak in between, but their slope is at most 1.
        spread = errors[0] if name in ("sin", "cos") else np.zeros(exact.shape)
        for signs in product((-1, 1), repeat=len(values)) if any(error.any() for error in errors) else ():
            ends = [_moved(x, sign, error) for x, sign, error in zip(values, signs, errors, strict=True)]
            corner = apply(name, ends, F64)
            gap = np.where(np.isnan(corner) != np.isnan(exact), np.inf, np.abs(corner - exact))
            spread = np.fmax(spread, gap)
        if name in ("div", "mod", "floordiv", "floormod", "tan"):  # these have poles or jumps between the corners
            near = np.abs(np.cos(values[0]) if name == "tan" else values[1]) <= errors[-1]
            jumps = name in ("mod", "floormod") and (errors[0] + errors[1]) * 2 > np.abs(values[1])
            spread = np.where(near | jumps, np.inf, spread)
        return spread + own

    def _of_sum(self, left: Array, right: Array, total: Array) -> Array:
        """What rounding can have taken from a sum."""
        return ROUNDOFF * np.abs(total)

    def _of_product(self, left: Array, right: Array) -> Array:
        """What rounding can have taken from the product of two numbers that are not negative."""
        return ROUNDOFF * (left * right) + TINY

    def _decide(self, op: Op, values: Sequence[Array], errors: Sequence[Array]) -> Array:
        """An operation whose result cannot carry an error: a comparison, a cast to an integer, or a bit cast."""
        if op.name == "bitcast":
            self.inconclusive |= bool(errors[0].any())
            bits = apply("bitcast", [values[0].astype(op.args[0].dtype.numpy)], op.dtype)
            return self.lift(bits) if op.dtype.is_float else bits
        if op.name == "cast" and op.dtype is not BOOL:
            # The result is sure only if both ends of the interval give it.
            low, high = (apply("cast", [_moved(values[0], sign, errors[0])], op.dtype) for sign in (-1, 1))
            self.inconclusive |= bool((low != high).any())
        elif op.args[:1] != op.args[1:]:  # a test for NaN compares a value with itself, whatever its error
            gap, doubt = np.abs(values[0] - sum(values[1:])), np.asarray(sum(errors))
            self.inconclusive |= bool(((doubt != 0) & ~(gap > doubt)).any())
        return apply(op.name, values, op.dtype)


class SharpEnclosure(Enclosure):
    """A slower enclosure in which exact sums and products stay exact, so that a tie between them is a sure one."""

    def _of_sum(self, left: Array, right: Array, total: Array) -> Array:
        return np.abs(two_sum(left, right)[1])

    def _of_product(self, left: Array, right: Array) -> Array:
        exact = (_short(left) & _short(right)) | (left == 0) | (right == 0)
        return np.where(exact, 0 * left * right, super()._of_product(left, right))  # NaN for an infinite operand


def _moved(x: Array, sign: int, error: Array) -> Array:
    """An end of an enclosure, rounded outward: an error below half an ulp would otherwise vanish."""
    return np.where(error > 0, np.nextafter(x + sign * error, sign * np.inf), x)


def _short(x: Array) -> Array:
    """Where `x` has at most 26 significant bits and a middling exponent. The product of two such is exact."""
    x = np.asarray(np.abs(x))
    return (x.view(np.int64) & (1 << 27) - 1 == 0) & ((x > 2.0**-500) & (x < 2.0**500) | (x == 0))


def _past_the_reals(name: str, values: Sequence[Array], errors: Sequence[Array], exact: Array, spread: Array) -> Array:
    """`spread` where infinities and NaNs take part. One that was given is sure; one from an overflow or pole is not."""
    given = reduce(np.logical_or, [~np.isfinite(value) for value in values])
    unknown = reduce(np.logical_or, [np.isinf(error) for error in errors])
    undefined = np.isnan(exact) & ~np.isinf(spread) & (name not in ("div", "mod", "floordiv", "floormod"))
    sure = np.where(np.isfinite(exact), np.where(np.isnan(spread), np.inf, spread), np.inf)
    return np.where(unknown, np.inf, np.where(~np.isfinite(exact) & (given | undefined), 0, sure))


def separated(left: Array, right: Array) -> Array:
    """Where two enclosures cannot hold the same value."""
    bound = (left.imag + right.imag) * (1 + 2.0**-20)  # the bounds were rounded too
    lost = np.isnan(left.real) != np.isnan(right.real)
    return np.isfinite(bound) & (lost | (np.abs(left.real - right.real) > bound))


def tight(left: Array, right: Array) -> Array:
    """Where the bounds are small enough beside the values to have shown a difference."""
    bound, size = left.imag + right.imag, np.abs(left.real) + np.abs(right.real)
    # A value that cancels to nearly nothing is held to its neighbours' size.
    typical = np.median(size[known]) if (known := np.isfinite(size) & (bound <= TIGHT * size)).any() else 2.0**-16
    return bound <= TIGHT * np.maximum(size, typical)
