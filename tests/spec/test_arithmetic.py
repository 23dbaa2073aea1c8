"""Scalar operations against exact integer and rational arithmetic."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BF16, BOOL, F16, F32, F64, DType, round_float

pytestmark = pytest.mark.filterwarnings("error")
INTS = [dtype for dtype in DType if dtype.is_int]
FORMATS = {F16: (11, -14, 15), BF16: (8, -126, 127), F32: (24, -126, 127), F64: (53, -1022, 1023)}


def nearest(value, dtype):
    """A rational, rounded to nearest even."""
    digits, least, most = FORMATS[dtype]
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, least) - digits + 1)
    rounded = round(size / unit) * unit
    return (math.inf if rounded >= 2 ** (most + 1) else float(rounded)) * (-1 if value < 0 else 1)


def same(got, want):
    assert [repr(float(value)) for value in np.ravel(got)] == [repr(float(value)) for value in want]


def edges(dtype):
    near = [0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, dtype.bits + 1, 100]
    near += [dtype.lowest, dtype.lowest + 1, dtype.highest - 1, dtype.highest]
    return sorted({value for value in near if dtype.lowest <= value <= dtype.highest})


def wrap(value, dtype):
    return (value - dtype.lowest) % (1 << dtype.bits) + dtype.lowest


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else 0


INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": quotient,
    "mod": lambda a, b: a - quotient(a, b) * b,
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << (b if 0 <= b < 64 else 64),
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}


@pytest.mark.parametrize("dtype", INTS, ids=str)
def test_integer_operations(dtype):
    values = edges(dtype)
    array = np.array(values, dtype.numpy)
    for name, exact in INTEGER.items():
        want = [[wrap(exact(a, b), dtype) for b in values] for a in values]
        got = apply(name, [array[:, None], array], dtype)
        assert (name, got.dtype, got.tolist()) == (name, dtype.numpy, want)
        for at, b in enumerate(values):  # NumPy has other loops for a scalar operand
            assert apply(name, [array, np.array(b, dtype.numpy)], dtype).tolist() == [row[at] for row in want]
    for name, exact in {"neg": operator.neg, "abs": abs, "not": operator.invert}.items():
        assert apply(name, [array], dtype).tolist() == [wrap(exact(a), dtype) for a in values]


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_fma_rounds_once(dtype):
    digits, least, most = FORMATS[dtype]
    random = np.random.default_rng(0)
    ulp = 2.0 ** (1 - digits)
    # Products that fall just short of half a unit of the addend, among normal and among subnormal numbers.
    cases = [(1 + ulp, sign * (1 - ulp) * ulp / 2, 1 + ulp) for sign in (1, -1)]
    cases += [((1 + ulp) * 2.0**-digits, sign * (1 - ulp) * 2.0**least, 2.0**least * (0.5 + ulp)) for sign in (1, -1)]
    cases += [(2.0**most, 2.0, -(2.0**most)), (2.0**most, 2.0**most, 1.0), (2.0**least, -(2.0**least), 0.0)]
    for spread in (2, 30, most - 3):
        a, b, c = (random.normal(size=(3, 300)) * 2.0 ** random.integers(-spread, spread, (3, 300))).astype(dtype.numpy)
        cases += zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
        cases += [(x, y, -nearest(x * y, dtype)) for x, y in zip(a.tolist(), b.tolist(), strict=True) if abs(x * y) < 9]
    want = [nearest(Fraction(a) * Fraction(b) + Fraction(c), dtype) for a, b, c in cases]
    same(apply("fma", list(np.array(cases, dtype.numpy).T), dtype), want)
    same([apply("fma", [np.array(x, dtype.numpy) for x in case], dtype) for case in cases], want)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_special_values(dtype):
    inf, nan, big = math.inf, math.nan, 2.0 ** FORMATS[dtype][2]
    for name, operands, want in [
        ("min", (0.0, -0.0), -0.0),
        ("min", (-0.0, 0.0), -0.0),
        ("max", (0.0, -0.0), 0.0),
        ("max", (-0.0, 0.0), 0.0),
        ("min", (1, nan), nan),
        ("max", (nan, inf), nan),
        ("fma", (big, big, -inf), -inf),
        ("fma", (inf, 0, 1), nan),
        ("fma", (-0.0, 1, -0.0), -0.0),
        ("fma", (3, 2, -6), 0.0),
        ("div", (-1, 0.0), -inf),
        ("mod", (-5.5, 2), -1.5),
        ("mod", (1, 0), nan),
        ("floormod", (-5.5, 2), 0.5),
        ("floordiv", (-5.5, 2), -3),
        ("round", (2.5,), 2),
        ("round", (-0.5,), -0.0),
        ("sqrt", (-1,), nan),
    ]:
        got = apply(name, [np.array(x, dtype.numpy) for x in operands], dtype)
        assert got.dtype == dtype.numpy
        same(got, [want])


@pytest.mark.parametrize("target", FORMATS, ids=str)
def test_casts_to_floats_round_once(target):
    digits = FORMATS[target][0]
    for source in INTS:
        ties = [(2**digits + odd) << shift for odd in (1, 3) for shift in range(64)]
        values = [sign * tie + off for tie, off, sign in itertools.product(ties, (-1, 0, 1), (1, -1))] + edges(source)
        values = [value for value in values if source.lowest <= value <= source.highest]
        want = [nearest(value, target) for value in values]
        same(apply("cast", [np.array(values, source.numpy)], target), want)
        same([round_float(value, target) for value in values], want)
    ties = [(1 + odd * 2.0**-digits) * 2.0**scale for odd in (0, 1, 3) for scale in (-150, -134, -25, 0, 15, 127, 128)]
    values = [sign * tie * (1 + off) for tie in ties for off in (-(2.0**-52), 0, 2.0**-52) for sign in (1, -1)]
    same(apply("cast", [np.array(values)], target), [nearest(value, target) for value in values])
    assert round_float(-(10**400), target) == -math.inf


@pytest.mark.parametrize("source", FORMATS, ids=str)
def test_casts_from_floats_saturate(source):
    powers = [
        sign * 2.0**bits * scale for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for scale in (1, 0.99)
    ]
    values = [nearest(value, source) for value in (0, 0.9, -0.9, -1.5, 2.5, *powers)] + [math.inf, -math.inf]
    array = np.array([*values, math.nan], source.numpy)
    for target in INTS:
        want = [int(min(max(value, target.lowest), target.highest)) for value in values]
        assert apply("cast", [array], target).tolist() == [*want, 0]
    assert apply("cast", [array], BOOL).tolist() == [value != 0 for value in values] + [True]
