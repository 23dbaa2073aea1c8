"""Sorts, scans and FFTs at the lengths where their algorithms change, against NumPy."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te


def run(function, *arrays, target="cpu"):
    inputs = [te.placeholder(x.shape, x.dtype, f"x{at}") for at, x in enumerate(arrays)]
    return refcomp.build(Graph.of(inputs, function(*inputs)), target)(*arrays)


def hard_keys(dtype, shape):
    """Many ties, and the values at which a key could collide with padding or change its sign."""
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    return random.choice(np.concatenate([np.array(edges, dtype), random.integers(-99, 99, 40).astype(dtype)]), shape)


def stable_order(x, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, kind="stable")


@pytest.mark.parametrize(
    ("dtype", "n", "count", "descending"),
    [
        ("float32", 700, 700, True),
        ("float32", 1100, 1100, False),
        ("float64", 1345, 1100, True),
        ("float16", 9000, 50, False),
        ("uint32", 33, 33, False),
        ("uint64", 600, 600, True),
        ("int8", 1, 1, True),
    ],
)
def test_a_sort_is_stable_and_puts_nan_last(dtype, n, count, descending):
    x = hard_keys(dtype, (3, n))
    got = run(lambda x: ops.argsort(x, -1, count, descending), x)
    np.testing.assert_array_equal(got, stable_order(x, descending)[:, :count])


def test_one_merge_sort_serves_a_range_of_lengths():
    x = te.placeholder((te.var("n"),), name="x")
    kernel = refcomp.build(Graph.of(x, ops.argsort(x)), "cpu")
    for n in (2049, 4096, 4097, 8192):
        keys = hard_keys("float32", n)
        np.testing.assert_array_equal(kernel(keys), stable_order(keys, False))
    assert kernel.compiled == 1


@pytest.mark.parametrize(
    ("given", "length", "parts", "inverse", "onesided"),
    [(400, 400, 1, False, True), (900, 1024, 2, True, False), (600, 2 * 263, 2, False, False), (40, 75, 2, True, True)],
)
def test_an_fft_agrees_with_numpy(given, length, parts, inverse, onesided):
    x = np.random.default_rng(0).standard_normal((2, given, 3, parts))
    transform = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    want = transform(x @ [1, 1j] if parts == 2 else x[..., 0], length, axis=1)
    got = run(lambda x: ops.fourier(x, 1, length, inverse, onesided), x)
    np.testing.assert_allclose(got @ [1, 1j][: got.shape[-1]], want, atol=1e-12 * abs(want).max())


def test_a_repeated_call_gets_the_size_that_its_own_data_gives():
    x = te.placeholder((40,), name="x")
    count = ops.data_size(ops.reduce_sum((x > 0).astype("int64")), 40)
    kernel = refcomp.build(Graph.of(x, ops.gather(x, ops.true_positions(x > 0, count))), "cpu")
    inputs = [np.arange(40, dtype="float32") - shift for shift in (20, 35, -1, 99, 7)]
    for values, got in zip(inputs, [kernel(values) for values in inputs], strict=True):
        np.testing.assert_array_equal(got, values[values > 0], strict=True)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_pad_may_be_wider_than_a_row_of_any_length(mode):
    x = te.placeholder((te.var("n", bound=31) + 1,), name="x")
    kernel = refcomp.build(Graph.of(x, ops.pad(x, [(3, 2)], mode)), "cpu")
    for values in map(np.arange, np.float32([1, 2, 3, 4, 19])):
        np.testing.assert_array_equal(kernel(values.astype("float32")), np.pad(values, (3, 2), mode))


def test_scans_and_scatters_get_vectors_along_their_rows():
    x, rows = te.placeholder((50, 37), name="x"), te.placeholder((50, 1), "int64", "rows")
    kernel = refcomp.build(Graph.of([x, rows], [ops.accumulate(x, 0), ops.scatter_nd(x, rows, x, "add")]), "cpu")
    random = np.random.default_rng(0)
    values, places = random.integers(-99, 99, x.shape).astype("float32"), random.integers(0, 9, rows.shape)
    totals, scattered = kernel(values, places)
    np.add.at(want := values.copy(), places[:, 0], values)
    np.testing.assert_array_equal(totals, values.cumsum(0))
    np.testing.assert_array_equal(scattered, want)
    assert str(kernel.report).count("independent loops: vectors along") == 2
