"""The quantised operators against their arithmetic, stated in Python's own integers."""

import math
import os
from fractions import Fraction

import numpy as np
import pytest

import refcomp
from refcomp import ops, te

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
ROUNDINGS = ["twice", "float", "up", "away"]


def up(value):
    return math.floor(value + Fraction(1, 2))


def away(value):
    return up(Fraction(value)) if value >= 0 else -up(Fraction(-value))


def scaled(total, scale, rounding):
    fraction, exponent = math.frexp(scale)
    multiplier = up(Fraction(fraction) * 2**31)
    multiplier, exponent = (2**30, exponent + 1) if multiplier == 2**31 else (multiplier, exponent)
    high, power = Fraction(total * multiplier, 2**31), Fraction(2) ** exponent
    if rounding == "float":
        return away(total * scale)
    if exponent < -31:
        return 0
    if rounding == "twice" and exponent < 0:
        return away(up(high) * power)
    return (away if rounding == "away" else up)(high * power)


def graph_of(define, *arrays):
    inputs = [te.placeholder(x.shape, x.dtype, f"x{at}") for at, x in enumerate(arrays)]
    graph = refcomp.Graph.of(inputs, define(*inputs))
    assert refcomp.parse(str(graph)) == graph
    return graph


def hold(rounding, scales, zero, dtype, low, target, random):
    """Sums on both sides of ties, and at the ends of int32."""
    bias, limits = random.integers(-9999, 9999, len(scales)), np.iinfo(dtype)
    ties = (random.integers(-200, 200, (20, 1)) + 0.5) / np.maximum(scales, 1e-9)
    ends = np.broadcast_to([[-(2**31)], [2**31], [0], [-1]], (4, len(scales)))
    totals = np.concatenate([np.floor(ties) + step for step in (-1, 0, 1)] + [ends])
    totals = np.clip(totals, 10**4 - 2**31, 2**31 - 10**4).astype("int64")
    x = (totals - bias).astype("int32")
    graph = graph_of(lambda x: ops.requantize(x, scales, zero, dtype, low, None, bias.tolist(), rounding), x)
    want = [
        [scaled(n, scale, rounding) + zero for n, scale in zip(row, scales, strict=True)] for row in totals.tolist()
    ]
    np.testing.assert_array_equal(refcomp.build(graph, target)(x), np.clip(want, low or limits.min, limits.max))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_requantize(rounding):
    for seed in range(40 * SCALE):
        random = np.random.default_rng(seed)
        exponents = random.integers(*[(-12, -2), (-35, -2), (-12, 4), (-2, 1)][seed % 4], random.integers(1, 6))
        scales = np.ldexp(
            random.choice([0, 1, 1 - 2**-40, 2 / 3, 0.6, *random.uniform(0.5, 1, 5)], len(exponents)), exponents
        )
        dtype = random.choice(["int8", "int8", "uint8", "int16"]).item()
        zero = int(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max))
        hold(rounding, scales.tolist(), zero, dtype, zero if random.random() < 0.3 else None, "interp", random)


@pytest.mark.parametrize("target", ["cpu", "cortex-m4"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_8_bit_results_need_no_float64_even_with_dead_channels(rounding, target):
    random = np.random.default_rng(0)
    hold(rounding, [0, 1e-12, 0.125, 1 / 6, *2 ** random.uniform(-31, -3, 20)], -5, "int8", None, target, random)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_round_away(dtype):
    ties = np.array([0.5, 1.5, 2.5, 2 ** np.finfo(dtype).nmant - 0.5, 2 ** np.finfo(dtype).nmant + 1], dtype)
    x = np.concatenate([sign * near for sign in (1, -1) for near in (ties, np.nextafter(ties, 0), ties * 3)])
    assert refcomp.build(graph_of(ops.round_away, x), "interp")(x).tolist() == list(map(away, x.tolist()))


@pytest.mark.parametrize(("length", "scale"), [(1, 0.1), (7, 1e-9), (7, 100), (600, 0.001), (5000, 0.05)])
def test_softmax_is_within_a_step_of_the_real_one(length, scale):
    x = np.random.default_rng(0).integers(-128, 128, (3, length), "int8")
    weights = np.exp((x - x.max(1, keepdims=True).astype(float)) * scale)
    got = refcomp.build(graph_of(lambda x: ops.quantized_softmax(x, scale), x), "interp")(x)
    assert np.abs(np.minimum(256 * weights / weights.sum(1, keepdims=True), 255) - 128 - got).max() < 0.51
