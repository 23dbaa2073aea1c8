"""The default GPU rules: which one a func takes, and that the result is NumPy's. On a GPU, the bits must match too."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refcomp
from refcomp import ops, te
from refcomp.gate import match
from refcomp.spec.ir import Barrier, Call, For, statements
from tests.cuda_support import count, func, needs_gpu, on_gpu, run, whole_numbers

BF16 = np.dtype(ml_dtypes.bfloat16)
PAIRS = [("float16", "float16"), ("float16", "float32"), (BF16, "float32"), ("int8", "int32")]
KINDS = [("float16", "float32", "tensor cores"), on_gpu("int8", "int32", "tensor"), ("float32", "float32", "register")]


def matmul(rows, columns, depth, operand="float32", total="float32", turned=""):
    a = te.placeholder((depth, rows) if "A" in turned else (rows, depth), operand, "A")
    b = te.placeholder((columns, depth) if "B" in turned else (depth, columns), operand, "B")
    k = te.reduce_axis((0, depth), "k")

    def element(i, j):
        left, right = a[k, i] if "A" in turned else a[i, k], b[j, k] if "B" in turned else b[k, j]
        return te.sum(left.astype(total) * right.astype(total), k)

    return te.create_prim_func([a, b, te.compute((rows, columns), element, "C")])


def build(program, rule, **options):
    kernel = refcomp.build(program, "cuda -no-wgmma", **options)
    taken = [line for line in kernel.report.splitlines() if "declined" not in line]
    assert any(f": {rule}" in line for line in taken), kernel.report
    return kernel


def noise(shape, dtype, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    return (40 * values).clip(-128, 127).astype(dtype) if dtype == "int8" else values.astype(dtype)


@pytest.mark.parametrize("shape", [on_gpu((128, 128, 128)), (77, 45, 131), on_gpu((16, 24, 256))], ids=str)
@pytest.mark.parametrize(("operand", "total"), PAIRS, ids=str)
def test_tensor_cores_sum_in_ascending_blocks(operand, total, shape):
    rows, columns, depth = shape
    kernel = build(matmul(*shape, operand, total), "tensor cores")
    a, b = noise((rows, depth), operand), noise((depth, columns), operand, 1)
    want = refcomp.interp.mma(a, b, np.zeros((rows, columns), total), dict(kernel.program.annotations)["arch"])
    np.testing.assert_array_equal(run(kernel, a, b), want)
    assert '"mma.sync' in kernel.source and "ldmatrix" in kernel.source


@pytest.mark.parametrize("turned", [on_gpu("A"), on_gpu("B"), "AB"])
@pytest.mark.parametrize(("operand", "total", "rule"), KINDS)
def test_transposed_operands(operand, total, rule, turned):
    kernel = build(matmul(40, 24, 272, operand, total, turned), rule)
    a, b = whole_numbers((40, 272), operand), whole_numbers((272, 24), operand, 1)
    got = run(kernel, a.T.copy() if "A" in turned else a, b.T.copy() if "B" in turned else b)
    np.testing.assert_array_equal(got, a.astype(total) @ b.astype(total))


@pytest.mark.parametrize("rows", [on_gpu(300), on_gpu(1400), 4096])
@pytest.mark.parametrize(("operand", "rule"), [("float16", "tensor cores"), ("float32", "register tiles")])
def test_large_tiles(operand, rule, rows):
    """With a size parameter, the tiles are chosen for the bound and the call can be small."""
    n = te.var("n", bound=rows)
    kernel = build(matmul(n, 520, 104, operand), rule)
    for size in (0, 1, 131):
        a, b = whole_numbers((size, 104), operand), whole_numbers((104, 520), operand, 1)
        np.testing.assert_array_equal(run(kernel, a, b), a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize("operand", ["float16", "float32"])
def test_every_extent_may_be_a_size(operand):
    kernel = refcomp.build(matmul(te.var("m"), te.var("n"), te.var("k"), operand), "cuda")
    assert "tiles" in kernel.report
    for rows, columns, depth in [(3, 70, 5), (130, 2, 101)]:
        a, b = whole_numbers((rows, depth), operand), whole_numbers((depth, columns), operand, 1)
        np.testing.assert_array_equal(run(kernel, a, b), a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize(("operand", "total", "rule"), KINDS)
@pytest.mark.parametrize("channels", [on_gpu(3), 16])
def test_a_convolution_with_its_padding_and_epilogue_is_one_launch(operand, total, rule, channels):
    x, w = te.placeholder((2, 11, 9, channels), operand, "X"), te.placeholder((3, 3, channels, 20), operand, "W")
    y = ops.maximum(ops.conv(x, w, (2, 1), [(1, 1), (0, 2)], dtype=total) + 1, 0)
    kernel = build(te.create_prim_func([x, w, y]), rule, check=channels == 3)
    image, weight = whole_numbers(x.shape, operand), whole_numbers(w.shape, operand, 1)
    windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (0, 2), (0, 0)]), (3, 3), (1, 2))[:, ::2]
    want = np.einsum("nhwcrs,rsco->nhwo", windows.astype(total), weight.astype(total))
    np.testing.assert_array_equal(run(kernel, image, weight), np.maximum(want + 1, 0))
    # For tensor cores, pixels of 3 channels are first padded, and bytes are first turned to run along the sum.
    copies = (channels == 3 and operand != "float32") + (operand == "int8")
    assert (len(kernel.program.body), len(kernel.program.scratch)) == (1 + copies, copies)


def test_an_operand_may_be_both_factors():
    x, a = te.placeholder((40, 40), name="X"), whole_numbers((40, 40))
    np.testing.assert_array_equal(run(refcomp.build(te.create_prim_func([x, ops.matmul(x, x)]), "cuda"), a), a @ a)


def test_batches_broadcast():
    x, y = te.placeholder((3, 1, 33, 20), name="X"), te.placeholder((2, 20, 17), name="Y")
    kernel = build(te.create_prim_func([x, y, ops.matmul(x, y)]), "register tiles")
    a, b = whole_numbers(x.shape), whole_numbers(y.shape, seed=1)
    np.testing.assert_array_equal(run(kernel, a, b), a @ b)


@pytest.mark.parametrize("shape", [(5, 300), (2, 3, 33), (9, 20000)], ids=str)
def test_softmax_is_one_launch_with_a_block_for_each_row(shape):
    x = te.placeholder((te.var("n", bound=8), *shape), name="X")
    kernel, a = build(te.create_prim_func([x, ops.softmax(x)]), "block per row"), noise((2, *shape), "float32")
    weights = np.exp(a.astype("float64"))
    np.testing.assert_allclose(run(kernel, a), weights / weights.sum(-1, keepdims=True), rtol=1e-5)
    assert len(kernel.program.body) == 1


@pytest.mark.parametrize(
    ("shape", "axes", "rule"),
    [
        ((7, 1000), 1, "block per row"),
        ((1000, 7), 0, "block per row"),
        ((31, 37), None, "block per row"),
        ((40, 300), 0, "thread per sum"),
        ((300, 5), 1, "thread per sum"),
        ((1, 5), 1, "serial loops"),
    ],
    ids=str,
)
def test_reductions(shape, axes, rule):
    x, a = te.placeholder(shape, name="X"), whole_numbers(shape)
    kernel = build(te.create_prim_func([x, ops.reduce_sum(x, axes)]), rule, check=True)
    np.testing.assert_array_equal(run(kernel, a), a.sum(axes))


@pytest.mark.parametrize("shape", [(), (1,), (0, 5), (3, 0), (1, 67, 1), (3, 1 << 17)], ids=str)
def test_elementwise(shape):
    x, a = te.placeholder(shape, name="X"), whole_numbers(shape)
    kernel = refcomp.build(te.create_prim_func([x, x * 2 + 1]), "cuda")
    np.testing.assert_array_equal(run(kernel, a), a * 2 + 1)
    assert ("Pack<float32, 4>" in kernel.source) == (a.size > 1 << 18)


def test_more_sizes_than_a_grid_has_axes():
    x, a = te.placeholder([te.var(name) for name in "abcde"], name="X"), whole_numbers((2, 3, 2, 4, 5))
    np.testing.assert_array_equal(run(build(te.create_prim_func([x, -x]), "thread per output"), a), -a)


def strict_funcs():
    x = te.placeholder((9, 200), name="X")
    yield from (matmul(45, 37, 51, operand) for operand in ("float32", "float16"))
    yield from (te.create_prim_func([x, each(x)]) for each in (ops.softmax, ops.layer_norm, ops.reduce_sum))


@pytest.mark.parametrize("program", list(strict_funcs()), ids=["f32", "f16", "softmax", "layer_norm", "sum"])
def test_strict_keeps_the_bits_of_the_func_as_written(program):
    inputs = [noise([n.value for n in x.shape], x.dtype.numpy, at) for at, x in enumerate(program.params[:-1])]
    kernel = refcomp.build(program, "cuda", strict=True)
    assert run(kernel, *inputs).tobytes() == refcomp.build(program, "interp")(*inputs).tobytes()
    assert all(not call.instruction.tensor_core for call in statements(kernel.program) if isinstance(call, Call))


def test_a_scatter_and_a_while_loop_keep_their_order():
    body = """
        for i in range(6):
            B[At[i]] = i
        for j in range(4):
            while B[j] > 2:
                B[j] = B[j] - 2
    """
    kernel = refcomp.build(func('At: T.Buffer((6,), "int32"), B: T.Buffer((4,), "int64")', body), "cuda")
    np.testing.assert_array_equal(run(kernel, np.array([3, 0, 3, 1, 0, 3], "int32")), [2, 1, 0, 1])
    threads = [loop.extent.value for loop in statements(kernel.program) if isinstance(loop, For) and loop.thread]
    assert count(kernel.program, For) > len(threads) and max(threads) == 4


def test_a_scan_gives_its_inner_loop_to_the_threads_of_one_block():
    body = """
        for t in range(1, 9):
            for i in range(300):
                A[t, i] = A[t, i] + A[t - 1, 299 - i]
    """
    kernel, a = build(func('A: T.Buffer((9, 300), "float32")', body), "independent loops"), whole_numbers((9, 300))
    want = a.copy()
    for t in range(1, 9):
        want[t] += want[t - 1, ::-1]
    np.testing.assert_array_equal(run(kernel, a), want)
    assert count(kernel.program, Barrier) == 1


@needs_gpu
@pytest.mark.parametrize(("operand", "total"), [*PAIRS, ("float32", "float32")], ids=str)
def test_a_large_matmul_matches_the_interpreter_on_sampled_tiles(operand, total):
    kernel = refcomp.build(matmul(2000, 2048, 520, operand, total), "cuda -no-wgmma")
    a, b = noise((2000, 520), operand), noise((520, 2048), operand, 1)
    got = kernel(a, b)
    assert match(kernel.program, [a, b, np.zeros_like(got)], [a, b, got], {})


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_an_index_that_only_seems_to_move_does_not_hide_a_matmul(target):
    """TVM writes every convolution as a grouped one, with `co // CO * CI + rc` for the input's channel."""
    a, b, k = te.placeholder((32, 64), "int32", "a"), te.placeholder((64, 16), "int32", "b"), te.reduce_axis((0, 64))
    c = te.compute((32, 16), lambda i, j: te.sum(a[i, j // 16 * 64 + k] * b[k, j], axis=k), "c")
    kernel = refcomp.build(te.create_prim_func([a, b, c]), target)
    a, b = whole_numbers((32, 64), "int32"), whole_numbers((64, 16), "int32", 1)
    np.testing.assert_array_equal(kernel(a, b) if target == "cpu" else run(kernel, a, b), a @ b)
    assert any("tiles" in line and "declined" not in line for line in kernel.report.splitlines()), kernel.report


def test_two_matmuls_that_meet_in_one_stage_are_both_tiled():
    x, gate, up = (te.placeholder((32, 32), "float32", name) for name in ("x", "gate", "up"))
    kernel = refcomp.build(te.create_prim_func([x, gate, up, ops.matmul(x, gate) * ops.matmul(x, up)]), "cuda")
    x, gate, up = (whole_numbers((32, 32), seed=seed) for seed in range(3))
    np.testing.assert_array_equal(run(kernel, x, gate, up), (x @ gate) * (x @ up))
    assert sum("register tiles" in line and "declined" not in line for line in kernel.report.splitlines()) == 2


def test_a_long_sum_in_fewer_parts_than_a_warp_has_lanes():
    x, values = te.placeholder((2, 70001), "int32", "x"), whole_numbers((2, 70001), "int32")
    kernel = refcomp.build(te.create_prim_func([x, ops.reduce_sum(x, 1)]), "cuda")
    np.testing.assert_array_equal(run(kernel, values), values.sum(1))
    assert len(kernel.program.body) == 2


def test_tensor_cores_take_a_matmul_whose_rows_alone_are_ragged():
    kernel = build(matmul(33, 32, 64, "float16"), "tensor cores")
    a, b = whole_numbers((33, 64), "float16"), whole_numbers((64, 32), "float16", 1)
    np.testing.assert_array_equal(run(kernel, a, b), a.astype("float32") @ b)


@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_90"])
def test_a_gram_matrix_takes_tensor_cores_and_no_scratch(target):
    x, a = te.placeholder((40, 64), "float16", "x"), whole_numbers((40, 64), "float16")
    kernel = refcomp.build(refcomp.Graph.of(x, x @ ops.transpose(x)), target)
    assert "mma" in kernel.source and [node.callee.scratch for node in kernel.program.nodes] == [()]
    np.testing.assert_array_equal(run(kernel, a), a @ a.T)


def test_a_sum_in_float16_keeps_its_order():
    x, k = te.placeholder((2, 512), "float16", "x"), te.reduce_axis((0, 512), "k")
    kernel = refcomp.build(te.create_prim_func([x, te.compute((2,), lambda i: te.sum(x[i, k], k))]), "cuda")
    np.testing.assert_array_equal(run(kernel, np.tile(np.float16([6e4, -6e4]), (2, 256))), [0, 0])


def test_long_sums_are_shared_however_many_there_are():
    x = te.placeholder((1 << 14, 1 << 15), name="X")
    kernel = build(te.create_prim_func([x, ops.reduce_sum(x, 0)]), "thread per sum")
    assert "16 threads each" in kernel.report


@needs_gpu
@pytest.mark.parametrize(("shape", "axis"), [((40_000_000,), 0), ((3, 200_000), 1), ((20_000, 17_000), 0)], ids=str)
def test_a_long_mean_is_accurate(shape, axis):
    x = te.placeholder(shape, name="X")
    kernel = refcomp.build(refcomp.Graph.of(x, ops.reduce_mean(x, axis)), "cuda")
    np.testing.assert_allclose(kernel(np.full(shape, 0.7, "float32")), 0.7, 2e-5)


@pytest.mark.parametrize(
    ("shape", "window", "stride", "pad"),
    [((2, 16, 16, 16), (3, 3), 1, 1), ((1, 21, 37, 46), (2, 5), 2, 2), ((1, 1, 700, 13), (1, 4), 1, 0)],
    ids=str,
)
def test_a_depthwise_convolution_keeps_pixels_in_registers(shape, window, stride, pad):
    x, w = (np.round(noise(size, "float32") * 2) for size in (shape, (*window, 1, shape[-1])))
    image = te.placeholder(shape, name="x")
    graph = refcomp.Graph.of(image, ops.relu(ops.conv(image, w, (stride, stride), [(pad, pad)] * 2, groups=shape[-1])))
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, window, (1, 2))[:, ::stride, ::stride]
    want = np.maximum(np.einsum("nyxcrs,rsc->nyxc", windows, w[:, :, 0]), 0)
    np.testing.assert_array_equal(run(build(graph, "depthwise"), x), want)


@pytest.mark.parametrize("rows", [9, 13])
def test_a_few_rows_by_a_large_matrix_use_tensor_cores(rows):
    a, b = (np.round(noise(shape, "float16", seed)) for seed, shape in enumerate([(rows, 1024), (1024, 1024)]))
    kernel = build(matmul(rows, 1024, 1024, "float16", "float32"), "tensor cores")
    np.testing.assert_array_equal(run(kernel, a, b), np.float32(a) @ np.float32(b))


@pytest.mark.parametrize(
    ("shape", "order"), [((3, 70, 19, 17), (0, 2, 3, 1)), on_gpu((999, 5, 77), (2, 1, 0))], ids=str
)
def test_a_transpose_goes_through_shared_memory(shape, order):
    x, a = te.placeholder(shape, "float16", "x"), noise(shape, "float16")
    kernel = build(refcomp.Graph.of(x, -ops.transpose(x, order)), "transposed tiles")
    np.testing.assert_array_equal(run(kernel, a), -a.transpose(order))


@pytest.mark.parametrize(
    ("shape", "axis", "rule"), [((2, 17000), 1, "block per row"), ((1100, 17), 0, "thread per sum")]
)
def test_a_few_long_sums_are_cut_in_parts(shape, axis, rule):
    x, a = te.placeholder(shape, name="X"), whole_numbers(shape)
    kernel = build(te.create_prim_func([x, x - ops.reduce_sum(x, axis, True)]), rule)
    np.testing.assert_array_equal(run(kernel, a), a - a.sum(axis, keepdims=True))
    assert "; then" in kernel.report


def test_a_block_takes_several_short_rows_whose_length_is_a_size():
    x, a = te.placeholder((300, te.var("h", bound=64), te.var("w", bound=64)), name="X"), whole_numbers((300, 9, 35))
    kernel = build(te.create_prim_func([x, -x]), "thread per output")
    np.testing.assert_array_equal(run(kernel, a), -a)
    assert "threadIdx.y" in kernel.source
