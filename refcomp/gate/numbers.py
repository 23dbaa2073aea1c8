"""Two number systems that stand in for floats, to tell a difference in rounding from a difference in meaning."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any
from zlib import crc32

import ml_dtypes
import numpy as np

from refcomp.interp.values import Floats
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BOOL, F64, I64, DType
from refcomp.spec.expr import COMPARISONS, Op

PRIME = 2**31 - 1
HALF = PRIME // 2
ROUNDOFF = 2.0**-52
"""The gap between neighbouring float64s, relative to them: twice what one basic operation can lose."""
ELEMENTARY_ULPS = 16
"""More than any float64 elementary function is from the true value."""
TINY = 2.0**-1022
Array = np.ndarray


def _residue(x: Array) -> Array:
    """The member of `x`'s class from -HALF to HALF."""
    return x - (x + HALF) // PRIME * PRIME


class Field(Floats):
    """Floats as integers modulo 2^31 - 1, where sums and products regroup freely and nothing rounds.

    Residues are held signed, and min, max and comparisons use that order. Other functions hash their operands.
    If any of those ran, the result is `shaky`: two equal programs may still give different residues.
    """

    rounds = False

    def storage(self, dtype: DType) -> np.dtype[Any]:
        return I64.numpy

    def lift(self, array: Array) -> Array:
        fraction, exponent = np.frexp(np.nan_to_num(array.astype(np.float64)))
        scaled = _residue(_residue((fraction * 2.0**53).astype(np.int64)) << (exponent - 53) % 31)  # 2^31 is 1
        ordinary = np.abs(array) < ml_dtypes.finfo(array.dtype).max  # the others are how people start a max or a min
        return np.where(ordinary, scaled, np.where(array < 0, -HALF, HALF))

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
        self.shaky = True
        if name in ("min", "max", "abs", *COMPARISONS) or (name == "cast" and op.dtype is BOOL):
            return apply(name, args, I64 if op.dtype.is_float else op.dtype)
        mixed = np.asarray(crc32(name.encode()))
        for arg in args:
            mixed = _residue((mixed + arg.astype(np.int64) % PRIME) * 48271)
            mixed = _residue((mixed ^ mixed >> 13) * 69621)
        return mixed if op.dtype.is_float else mixed.astype(op.dtype.numpy)


def _inverse(x: Array) -> Array:
    """`x` to the power PRIME - 2, which is 1 / x, or 0 for 0."""
    result = x
    for bit in f"{PRIME - 2:b}"[1:]:
        result = _residue(result * result)
        result = _residue(result * x) if bit == "1" else result
    return result


class Enclosure(Floats):
    """Every float as a float64 and a bound on its distance from the value over the reals: a real and an imaginary part.

    Each operation adds its own rounding to what its operands' errors can cause. The bound is void, or `shaky`, if
    rounding may have swayed a choice.
    """

    rounds = False

    def storage(self, dtype: DType) -> np.dtype[Any]:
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
        result = self.lift(exact)
        result.imag = spread
        return result

    def _spread(self, name: str, values: Sequence[Array], errors: Sequence[Array], exact: Array) -> Array:
        """How far `exact`, which float64 computed from `values`, can be from the true result on the true operands."""
        if name in ("cast", "neg", "abs", "min", "max"):
            return errors[0] if len(errors) == 1 else np.maximum(*errors)
        own = ROUNDOFF * np.abs(np.where(np.isinf(exact), 0, exact))
        if name in ("add", "sub"):
            return own + errors[0] + errors[1]
        if name in ("mul", "fma"):
            left, right = np.abs(values[0]), np.abs(values[1])
            spread = own + TINY + left * errors[1] + errors[0] * (right + errors[1])
            return spread if name == "mul" else spread + errors[2] + ROUNDOFF * left * right
        if name in ("floor", "ceil", "trunc", "round"):
            own = own * 0
        spread = errors[0] if name in ("sin", "cos") else np.zeros(exact.shape)
        for signs in product((-1, 1), repeat=len(values)) if any(error.any() for error in errors) else ():
            corner = apply(name, [x + sign * error for x, sign, error in zip(values, signs, errors, strict=True)], F64)
            self.shaky |= bool((np.isnan(corner) != np.isnan(exact)).any())
            spread = np.maximum(spread, np.where(corner == exact, 0, np.abs(corner - exact)))
        if name in ("div", "mod", "floordiv", "floormod", "tan"):  # these have poles or jumps between the corners
            near = np.abs(np.cos(values[0]) if name == "tan" else values[1]) < errors[-1]
            jumps = name in ("mod", "floormod") and (errors[0] + errors[1]) * 2 > np.abs(values[1])
            spread = np.where(near | jumps, np.inf, spread)
            self.shaky |= name != "tan" and not values[1].all()
        return spread + own * ELEMENTARY_ULPS + TINY * (own > 0)

    def _decide(self, op: Op, values: Sequence[Array], errors: Sequence[Array]) -> Array:
        """An operation whose result cannot carry an error: a comparison, a cast to an integer, or a bit cast."""
        if op.name == "bitcast":
            self.shaky |= bool(errors[0].any())
            bits = apply("bitcast", [values[0].astype(op.args[0].dtype.numpy)], op.dtype)
            return self.lift(bits) if op.dtype.is_float else bits
        if op.name == "cast" and op.dtype is not BOOL:
            low, high = (apply("cast", [values[0] + sign * errors[0]], op.dtype) for sign in (-1, 1))
            self.shaky |= bool((low != high).any())
        elif op.args[:1] != op.args[1:]:  # a test for NaN compares a value with itself, whatever its error
            gap, doubt = np.abs(values[0] - sum(values[1:])), np.asarray(sum(errors))
            self.shaky |= bool(((doubt != 0) & ~(gap > doubt)).any())
        return apply(op.name, values, op.dtype)


def separated(left: Array, right: Array) -> Array:
    """Where two enclosures cannot hold the same real number, or only one of them holds a number at all."""
    bound = (left.imag + right.imag) * (1 + 2.0**-20)  # the bounds were rounded too
    sure_left, sure_right = np.isfinite(left), np.isfinite(right)
    lost = (sure_left & np.isnan(right.real)) | (sure_right & np.isnan(left.real))
    return lost | (sure_left & sure_right & (np.abs(left.real - right.real) > bound))
