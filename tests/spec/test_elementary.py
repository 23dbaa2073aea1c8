"""The elementary functions against mpmath and the C library."""

import math
import os
from itertools import product

import mpmath
import numpy as np
import pytest

from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BF16, F16, F32, F64
from refcomp.spec.elementary import NAMES

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
LIMITS = {
    name: limit
    for limit, names in {
        1: "exp log log2 log10 log1p pow",
        2: "exp2 exp2_approx expm1 erf erf_approx rsqrt sin cos acos atan sinh cosh asinh atanh",
        3: "sigmoid sigmoid_approx tanh asin acosh",
        4: "tan",
    }.items()
    for name in names.split()
}
LIBM = {name: getattr(np, name, None) for name in NAMES} | {
    "exp2_approx": np.exp2,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
EXACT = {name: getattr(mpmath, name, None) for name in NAMES} | {
    "exp2_approx": lambda x: mpmath.power(2, x),
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}
for table in (LIBM, EXACT):
    table |= {"erf_approx": table["erf"], "sigmoid_approx": table["sigmoid"]}


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def operands(name, dtype, count):
    """Every binade, ordinary sizes, and the neighbourhoods of 1, of overflow and of the multiples of pi/2."""
    random = np.random.default_rng(1)
    most = math.log(np.finfo(dtype.numpy).max)
    anything = random.integers(0, 256, count * dtype.bytes, np.uint8).view(dtype.numpy)
    spread = [random.uniform(-limit, limit, count) for limit in (1, 2, 7, 1.1 * most, 1.6 * most)]
    near_one = 1 + random.normal(size=count) * 2.0 ** random.uniform(-30, 0, count)
    turns = np.round(2.0 ** random.uniform(0, 44, count)) * (np.pi / 2)
    x = np.concatenate([anything, *spread, near_one, near_one - 1, -near_one, turns]).astype(dtype.numpy)
    if name == "pow":
        return [np.abs(x), (random.uniform(-1.2, 1.1, x.size) * most / np.log(np.abs(x))).astype(dtype.numpy)]
    return [x[np.abs(x) < 2.0**45] if dtype is F64 and name in ("sin", "cos", "tan") else x]


def worst_error(name, dtype):
    """In units in the last place. Where the C library gives no finite number, the result must equal its result."""
    args = operands(name, dtype, SCALE * (10000 if dtype is F32 else 100))
    got, want = apply(name, args, dtype), LIBM[name](*[arg.astype(np.float64) for arg in args])
    finite = np.isfinite(want.astype(dtype.numpy))
    np.testing.assert_array_equal(got[~finite], want[~finite].astype(dtype.numpy))
    got, want, args = got[finite], want[finite], [arg[finite].tolist() for arg in args]
    error = got - want
    if dtype is F64:
        with mpmath.workprec(120):
            for at in np.flatnonzero((want != 0) & np.isfinite(args).all(axis=0)):
                unit = mpmath.mpf(np.spacing(abs(want[at])))
                error[at] = (mpmath.mpf(got[at]) - EXACT[name](*[mpmath.mpf(arg[at]) for arg in args])) / unit
        return np.abs(error).max()
    return np.abs(error / np.spacing(np.abs(want).astype(np.float32))).max()


@pytest.mark.parametrize(
    ("name", "dtype"), [x for x in product(NAMES, (F32, F64)) if x[1] is F64 or "approx" not in x[0]], ids=str
)
def test_error_is_within_the_documented_limit(name, dtype):
    assert worst_error(name, dtype) <= LIMITS[name]


def test_exp2_approx_has_twenty_one_bits_in_float32():
    (x,) = operands("exp2_approx", F32, SCALE * 10000)
    want = np.exp2(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(apply("exp2_approx", [x], F32), want, rtol=2.0**-21, atol=2.0**-126)


@pytest.mark.parametrize(("name", "rtol", "atol"), [("erf_approx", 0, 2.5e-6), ("sigmoid_approx", 5e-6, 2.0**-126)])
def test_the_approximate_activations_are_as_close_as_documented(name, rtol, atol):
    (x,) = operands(name, F32, SCALE * 2000)
    np.testing.assert_allclose(apply(name, [x], F32), LIBM[name](x.astype(np.float64)), rtol, atol)


def test_exp2_approx_has_the_bits_that_a_card_gave():
    pairs = """
    3a8c3faf 3f801850 b69f70f1 3f7fffc9 bef9c7ee 3f368cc2 4154b99d 461d135e b37e0b31 3f800000 3d672c11 3f851b4b
    bee07628 3f3cea69 b4cd81d4 3f7ffffb c029e70d 3e229c2d c18c72be 36ae1fd0 344f89cb 3f800001 402b4083 40cc7ac2"""
    x, want = np.uint32([int(word, 16) for word in pairs.split()]).view(np.float32).reshape(-1, 2).T
    np.testing.assert_array_equal(apply("exp2_approx", [x], F32), want)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_special_values(name, dtype):
    values = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 2, -2, 3, -3, 0.5, -0.5])
    args = [values[:, None], values] if name == "pow" else [values]
    want = np.vectorize(math_pow)(*args) if name == "pow" else LIBM[name](*args)
    got = apply(name, [arg.astype(dtype.numpy) for arg in args], dtype).astype(np.float64)
    special = ~np.isfinite(want) | (want == np.round(want))
    assert list(map(repr, got[special])) == list(map(repr, want[special]))


def math_pow(x, y):
    """C's pow. NumPy's takes a square root for an exponent of a half, which differs at -0 and -inf."""
    try:
        return math.pow(x, y)
    except ValueError:
        return np.power(x, y)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_results_that_a_float_holds_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    powers = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    x, y, want = np.array(powers, dtype.numpy).T
    np.testing.assert_array_equal(apply("pow", [x, y], dtype), want)
    counts = np.arange(-149, 128).astype(dtype.numpy)
    twos = np.ldexp(1.0, counts.astype(int)).astype(dtype.numpy)
    np.testing.assert_array_equal(apply("exp2", [counts], dtype), twos)
    np.testing.assert_array_equal(apply("log2", [twos], dtype), counts)
    assert apply("log10", [np.array([10**k for k in range(11)], dtype.numpy)], dtype).tolist() == list(range(11))


def test_a_float64_angle_past_the_limit_gives_nan():
    for name in ("sin", "cos", "tan"):
        assert np.isnan(apply(name, [np.array([2.0**45, -1e300])], F64)).all()
