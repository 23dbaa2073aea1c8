"""Operators add in the order that the manual gives: accurately, and whatever the batch, padding, threads or vectors."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def graph(make, *shapes):
    inputs = [te.placeholder(shape, name=f"x{at}") for at, shape in enumerate(shapes)]
    return Graph.of(inputs, make(*inputs))


def run(make, *arrays, target="cpu", **options):
    return refcomp.build(graph(make, *(x.shape for x in arrays)), target, **options)(*arrays)


def padded(x, axis, length, value=0):
    widths = [(0, length - n if at == axis % x.ndim else 0) for at, n in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=value)


def chain(x):
    """The sum along the first axis, term by term."""
    return np.cumsum(x, 0, x.dtype)[-1]


def tree(x):
    while len(x) > 1:
        x = chain(np.moveaxis(padded(x, 0, -(-len(x) // 64) * 64).reshape(-1, 64, *x.shape[1:]), 1, 0))
    return x[0]


def blocked(x, axes):
    """The manual's order, in NumPy."""
    x = np.moveaxis(x, axes, range(len(axes)))
    for _ in axes[1:]:
        x = tree(x)
    x = padded(x, 0, -(-len(x) // 1024) * 1024).reshape(-1, 64, 16, *x.shape[1:])
    return chain(tree(chain(np.moveaxis(x, 1, 0))))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 13), [1]),
        ((70, 197), [1]),
        ((130, 9), [0]),
        ((70_001,), [0]),
        ((2, 70, 3, 20), [1, 3]),
        ((5, 3, 9), [0, 1]),
        ((8, 100, 1), [1, 2]),
    ],
)
@pytest.mark.parametrize("options", [{"target": "interp"}, {"strict": True}, {}], ids=str)
def test_a_sum_has_the_bits_of_the_documented_order(shape, axes, options):
    x = normal(*shape)
    assert np.array_equal(run(lambda x: ops.reduce_sum(x, axes), x, **options), blocked(x, axes))


@pytest.mark.parametrize("target", ["cortex-m7", "aarch64"])
def test_an_arm_core_adds_in_the_same_order(target):
    x = normal(3, 1100)
    assert np.array_equal(run(lambda x: ops.reduce_sum(x, 1), x, target=target), blocked(x, [1]))


def test_a_size_parameter_leaves_the_order_alone():
    sums = graph(lambda x: ops.reduce_sum(x, 1), (2, te.var("n")))
    for kernel in (refcomp.build(sums, "cpu"), refcomp.build(refcomp.lower(sums, "cpu"), "cpu")):
        assert not kernel(normal(2, 0)).any()
        for x in (normal(2, n) for n in (1, 17, 1025, 2000)):
            assert np.array_equal(kernel(x), blocked(x, [1]))


LONG = 1 << 21


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (ops.reduce_sum, [(LONG,)]),
        (lambda x: ops.reduce_sum(x, (0, 1)), [(2048, 1024, 2)]),
        (lambda x: ops.einsum("ij->", [x]), [(2048, 1024)]),
        (lambda x: ops.average_pool(x, (2048, 1024)) * LONG, [(1, 2048, 1024, 1)]),
        (ops.matmul, [(2, LONG), (LONG, 2)]),
        (lambda x, y: ops.einsum("ij,ij->", [x, y]), [(2, LONG // 2)] * 2),
        (ops.conv, [(1, 2048, 1024, 1), (2048, 1024, 1, 1)]),
    ],
)
def test_a_long_sum_is_accurate(make, shapes):
    """One chain is 2% off."""
    first, *rest = shapes
    got = run(make, np.full(first, 0.7, np.float32), *(np.ones(shape, np.float32) for shape in rest), strict=True)
    assert np.abs(got / (float(np.float32(0.7)) * LONG) - 1).max() < 2e-5


def test_each_term_of_a_long_dot_product_counts_once():
    kernel = refcomp.build(graph(ops.matmul, (2, n := te.var("n")), (n, 3)), "cpu")
    for length in (5120, 5121, 8193, 20_480, 20_481, 21_504, 24_001):
        x, y = (RANDOM.integers(-9, 10, shape).astype(np.float32) for shape in ((2, length), (length, 3)))
        assert np.array_equal(kernel(x, y), x.astype(int) @ y.astype(int))


def test_a_large_pool_takes_each_window():
    x = RANDOM.integers(0, 9, (2, 41, 40, 3)).astype(np.float32)
    got = run(lambda x: ops.norm_pool(x, (16, 18), (2, 3), [(1, 0), (0, 0)], (2, 1), p=1), x)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]), (31, 18), (1, 2))
    assert np.array_equal(got, windows[:, ::2, ::3, :, ::2].sum((-2, -1)))


def attention(q, k, v, mask):
    return ops.layer_norm(ops.softmax(q @ ops.transpose(k) * 0.2 + mask) @ v)


@pytest.mark.parametrize("tokens", [1, 20, 100])
def test_masked_padding_changes_no_bit(tokens):
    q, k, v = (normal(tokens, 48) for _ in range(3))
    mask = np.zeros(tokens, np.float32)
    want = run(attention, q, k, v, mask)
    for length in (130, 1100):
        longer = (padded(x, 0, length, 3) for x in (q, k, v))
        assert np.array_equal(run(attention, *longer, padded(mask, 0, length, -1e9))[:tokens], want)


def test_zeros_at_the_end_of_a_long_dot_product_change_no_bit():
    x, y = normal(2, 17_000), normal(17_000, 2)
    assert np.array_equal(run(ops.matmul, padded(x, 1, 90_000), padded(y, 0, 90_000)), run(ops.matmul, x, y))


FILTERS, DENSE = normal(3, 3, 48, 48), normal(48, 70)


def network(x):
    features = ops.reduce_mean(ops.relu(ops.conv(x, FILTERS, pads=[(1, 1)] * 2)), (1, 2))
    return ops.softmax(ops.layer_norm(features) @ DENSE)


def user_func(batch):
    """Written with `te`: a matrix product, and each row's sum of squares."""
    x, w = te.placeholder((batch, 100), name="x"), te.placeholder((40, 100), name="w")
    k, j = te.reduce_axis((0, 100), "k"), te.reduce_axis((0, 40), "j")
    y = te.compute((batch, 40), lambda i, n: te.sum(x[i, k] * w[n, k], k), "y")
    return te.create_prim_func([x, w, te.compute((batch,), lambda i: te.sum(y[i, j] * y[i, j], j), "z")])


def on_any_width(program, *arrays):
    """Results on the host, and of what the rules make for narrower and wider vectors."""
    yield from (refcomp.build(program, "cpu", threads=threads)(*arrays) for threads in (1, 2))
    for target in ("llvm -mcpu=haswell", "llvm -mcpu=skylake-avx512", "aarch64"):
        yield refcomp.build(refcomp.lower(program, target), "cpu")(*arrays)


def test_a_sample_does_not_feel_its_batch_the_threads_or_the_vector_width():
    x = normal(9, 6, 20, 48)
    want = run(network, x[:1])
    assert all(np.array_equal(got[:1], want) for got in on_any_width(graph(network, x.shape), x))


def test_nor_does_it_in_a_func():
    x, w = normal(70, 100), normal(40, 100)
    want = refcomp.build(user_func(1), "cpu")(x[:1], w)
    assert all(np.array_equal(got[:1], want) for got in on_any_width(user_func(70), x, w))


@pytest.mark.parametrize("columns", [1, 2])
def test_a_matrix_by_a_vector_gives_a_column_of_the_whole_product(columns):
    x, y = normal(43, 150), normal(150, 64)
    assert np.array_equal(run(ops.matmul, x, y[:, :columns].copy()), run(ops.matmul, x, y)[:, :columns])


def test_a_short_func_sums_as_a_long_one_does():
    def rows(count):
        x, k = te.placeholder((count, 100), name="x"), te.reduce_axis((0, 100), "k")
        return te.create_prim_func([x, te.compute((count,), lambda i: te.sum(x[i, k] * x[i, k], k), "y")])

    x = normal(20, 100)
    one = refcomp.build(rows(1), "cpu")
    assert np.array_equal(np.concatenate([one(row[None]) for row in x]), refcomp.build(rows(20), "cpu")(x))
