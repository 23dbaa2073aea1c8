"""Scans, sorts, scatters, recurrent layers and thin products on a GPU: NumPy's results, with work for many threads."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.jit_cuda.launch import Launch, launches_of
from refcomp.spec.ir import Func
from refcomp.spec.nests import volume
from tests.cuda_support import on_gpu, run, whole_numbers

RANDOM = np.random.default_rng


def build(function, *arrays, **options):
    inputs = [te.placeholder(x.shape, x.dtype, f"x{at}") for at, x in enumerate(arrays)]
    return refcomp.build(Graph.of(inputs, function(*inputs)), "cuda -arch=sm_90a", **options)


def launches(kernel):
    """Each launch's threads in all, and how many times the host repeats it."""
    funcs = [node.callee for node in kernel.program.nodes if isinstance(node.callee, Func)]
    found = [launch for func in funcs for launch in launches_of(func.body)]
    return [(volume(Launch.of(stmt).loops.values()), volume(around)) for stmt, around in found]


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 50, 40), 1), on_gpu((1 << 17,), 0), on_gpu((3, 32000), 1), on_gpu((700, 5), 0)], ids=str
)
@pytest.mark.parametrize("dtype", ["float16", on_gpu("float32"), on_gpu("float64"), on_gpu("int64")])
def test_a_scan_has_more_threads_than_lines(shape, axis, dtype):
    x = whole_numbers(shape, dtype)
    kernel = build(lambda x: ops.accumulate(x, axis), x)
    np.testing.assert_array_equal(run(kernel, x), x.cumsum(axis, "float64").astype(dtype))
    assert launches(kernel)[-1][0] > x.size // shape[axis]


def test_a_strict_scan_adds_in_order():
    x = np.tile(np.float32([1e30, -1e30, 1]), 7)
    np.testing.assert_array_equal(run(build(lambda x: ops.accumulate(x, 0), x, strict=True), x)[2::3], np.ones(7))


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((9, 21), 21),
        ((3, 70), 1),
        ((1, 1100), 1100),
        ((1, 1100), 3),
        on_gpu((3, 4096), 4096),
        on_gpu((2, 9001), 200),
        on_gpu((1, 5001), 900),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float64", on_gpu("float16")])
def test_a_sort_is_stable(shape, count, dtype):
    x = RANDOM(0).choice([np.nan, -np.inf, 0.0, -0.0, *range(50)], shape).astype(dtype)
    kernel = build(lambda x: ops.argsort(x, -1, count), x)
    np.testing.assert_array_equal(run(kernel, x), np.argsort(x, kind="stable")[:, :count])


@pytest.mark.parametrize("count", [5, 90, on_gpu(2100)])
@pytest.mark.parametrize("combine", ["add", on_gpu("none"), on_gpu("max"), on_gpu("mean")])
def test_a_scatter_keeps_the_bits_of_its_definition(count, combine):
    x, updates = (
        RANDOM(n).normal(size=(n, 33)).astype("float32") for n in (count // (4 if count > 90 else 20) + 2, count)
    )
    at = RANDOM(1).integers(-len(x), len(x), (count, 1))
    graph = Graph.of(
        inputs := [te.placeholder(a.shape, a.dtype, f"x{n}") for n, a in enumerate((x, at, updates))],
        ops.scatter_nd(*inputs, combine),
    )
    kernel = refcomp.build(graph, "cuda", strict=True)
    assert run(kernel, x, at, updates).tobytes() == refcomp.build(graph, "interp")(x, at, updates).tobytes()
    assert max(threads for threads, _ in launches(kernel)[1:]) >= (33 if count == 5 else x.size)


def test_a_sorted_scatter_traps_on_each_part_of_an_index():
    x, at, updates = np.zeros((4, 5), "int32"), np.zeros((90, 2), "int64"), np.ones(90, "int32")
    at[7, 1] = 5  # as a position in all of x, this would be in range
    program = build(ops.scatter_nd, x, at, updates).program
    with pytest.raises(refcomp.Trap, match="out of bounds"):
        refcomp.build(program, "interp")(x, at, updates)


def test_an_operator_that_is_made_of_sorts_and_scans_gets_their_forms():
    mask = RANDOM(0).random((2, 300)) < 0.1
    kernel = build(lambda mask: ops.true_positions(mask, 40), mask)
    want = [np.pad(np.flatnonzero(row), (0, 40), constant_values=300)[:40] for row in mask]
    np.testing.assert_array_equal(run(kernel, mask), want)
    assert min(threads for threads, _ in launches(kernel)) >= 64


@pytest.mark.parametrize(("batch", "hidden"), [(2, 64), on_gpu(40, 64)])
def test_the_host_repeats_two_launches_for_each_step_of_a_recurrent_layer(batch, hidden):
    w, r, x = (
        RANDOM(0).normal(size=n).astype("float32") / 8 for n in [(4 * hidden, 3), (4 * hidden, hidden), (7, batch, 3)]
    )
    bias, h, c = np.zeros(4 * hidden, "float32"), *np.zeros((2, batch, hidden), "float32")
    activations = [("sigmoid",), ("tanh",), ("tanh",)]
    kernel = build(lambda x: ops.recurrent("lstm", x, [w, bias, r, bias], [h, c], activations, reverse=True)[1], x)
    for row in np.float64(x[::-1]):
        *gates, candidate = np.split(row @ w.T + h @ r.T, 4, 1)
        admitted, shown, kept = 1 / (1 + np.exp(-np.array(gates)))
        c = kept * c + admitted * np.tanh(candidate)
        h = shown * np.tanh(c)
    np.testing.assert_allclose(run(kernel, x), h, atol=1e-5)
    assert [threads >= batch * hidden for threads, repeats in launches(kernel) if repeats == 7] == [True, True]


@pytest.mark.parametrize(
    ("rows", "terms", "columns", "dtype"),
    [
        (1, 200, 72, "float16"),
        on_gpu(11, 1000, 777, "float32"),
        on_gpu(2, 2048, 1024, "float16"),
        on_gpu(3, 515, 64, "int8"),
    ],
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_few_rows_by_a_matrix_in_either_layout(rows, terms, columns, dtype, turned):
    x, w, total = (
        whole_numbers((rows, terms), dtype),
        whole_numbers((terms, columns), dtype, 1),
        "int32" if "int" in dtype else "float32",
    )
    stored = w.T.copy() if turned else w
    kernel = build(lambda x, w: ops.matmul(x, ops.transpose(w) if turned else w, total) + 1, x, stored)
    np.testing.assert_array_equal(run(kernel, x, stored), x.astype(total) @ w.astype(total) + 1)
    assert "thin product: declined" not in kernel.report and len(launches(kernel)) == 1


@pytest.mark.parametrize(("rows", "rule"), [(1, "thin product"), (5, "thin product"), on_gpu(70, "warpgroups")])
def test_packed_weights_stay_packed(rows, rule):
    codes, x = RANDOM(0).integers(0, 256, (128, 64), np.uint8), whole_numbers((rows, 256), "float16")
    scales = np.float16(2.0 ** RANDOM(1).integers(-6, -2, (8, 64)))

    def product(x):
        steps, zero = ops.constant(scales).astype("float32"), ops.constant(8, "uint8")
        return x.astype("float32") @ ops.dequantize_blocks(ops.unpack(codes, "uint4", (256, 64), 0), steps, zero, 0, 32)

    kernel, values = build(product, x), np.stack([codes & 15, codes >> 4], 1).reshape(256, 64)
    np.testing.assert_array_equal(run(kernel, x), x @ ((values - 8.0) * scales.repeat(32, 0)))
    assert f"matmul: {rule}: declined" not in kernel.report and (rows > 32 or len(launches(kernel)) == 1)
    assert sum(data.array.nbytes for _, data in kernel.program.constants) <= codes.nbytes + 2 * scales.nbytes


@pytest.mark.parametrize("boxes", [45, on_gpu(300)])
def test_suppression_keeps_what_a_greedy_pass_keeps(boxes):
    low = RANDOM(0).integers(0, boxes // 4, (1, boxes, 2))
    corners, scores = np.float32(np.concatenate([low, low + 6], -1)), RANDOM(1).random((1, 2, boxes), np.float32)
    every, limit = np.tile(np.arange(boxes), (1, 2, 1)), ops.constant(0.25, "float32")
    kernel = build(lambda *given: ops.suppress_overlaps(*given, boxes // 2, limit), corners, scores, every)
    for got, own in zip(run(kernel, corners, scores, every)[0], scores[0], strict=True):
        kept = []
        for box in np.argsort(-own, kind="stable"):
            shared = np.maximum(6 - abs(low[0, kept] - low[0, box]), 0).prod(-1)
            kept += [box] * bool((shared / (72 - shared) <= 0.25).all())
        np.testing.assert_array_equal(got, [*kept, *[-1] * boxes][: boxes // 2])


@pytest.mark.parametrize(
    ("length", "inverse"), [(30, True), on_gpu(400, False), on_gpu(521, False), on_gpu(4096, True)]
)
def test_a_fourier_transform_takes_all_its_passes_in_one_launch(length, inverse):
    x = RANDOM(0).normal(size=(11, length - 1, 2)).astype("float32")
    kernel = build(lambda x: ops.fourier(x, 1, length, inverse), x)
    want = (np.fft.ifft if inverse else np.fft.fft)(np.float64(x).view("complex128")[..., 0], length)
    np.testing.assert_allclose(run(kernel, x).view("complex64")[..., 0], want, atol=5e-7 * abs(want).max())
    assert len(launches(kernel)) <= 3 + (length == 521)


def test_the_merges_of_one_row_of_any_length_use_many_blocks():
    x = te.placeholder((1, te.var("n", bound=4096)), "int8", "x")
    program = refcomp.lower(Graph.of(x, ops.argsort(x)), "cuda")
    merges = [stmt for func in program.funcs for stmt, around in launches_of(func.body) if around]
    assert [volume(Launch.of(stmt).loops.values()) for stmt in merges] == [1024]
