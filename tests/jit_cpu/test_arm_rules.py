"""The Arm rules give NumPy's results on awkward shapes, with the instructions that they are meant to use."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refcomp
from refcomp import Graph, ops, te
from refcomp.lowering import unswitch_loops
from refcomp.spec.ir import For, If, statements
from tests.support import func

every_target = pytest.mark.parametrize("target", ["cortex-m7", "aarch64"])


def draw(shape, dtype="int8", seed=0):
    """Random values, a third of them at the ends of the range."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    ends = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 1 / 3, ends, rng.integers(limits.min, limits.max, shape)).astype(dtype)


def windows(x, kernel, stride, pad, fill=0, dilation=1):
    padded = np.pad(x.astype(np.int64), [(0, 0), pad, pad, (0, 0)], constant_values=fill)
    view = sliding_window_view(padded, [(n - 1) * dilation + 1 for n in kernel], (1, 2))
    return view[:, ::stride, ::stride, :, ::dilation, ::dilation]


def run(target, compute, x, **options):
    given = te.placeholder(x.shape, x.dtype.name, "x")
    kernel = refcomp.build(Graph.of(given, compute(given)), target, **options)
    return kernel(x), kernel


def taken(kernel):
    return "\n".join(line for line in kernel.report.splitlines() if "declined" not in line)


CONVOLUTIONS = {  # input, weights, stride, pad, dilation
    "one channel": ((1, 7, 9, 1), (3, 3, 1, 12), 1, (0, 0), 1),
    "odd everything": ((1, 7, 5, 3), (3, 3, 3, 7), 1, (1, 1), 1),
    "odd rows too long to unroll": ((1, 6, 7, 7), (5, 5, 7, 5), 2, (1, 2), 1),
    "pointwise": ((2, 3, 5, 20), (1, 1, 20, 18), 1, (0, 0), 1),
    "strided pointwise": ((1, 7, 7, 8), (1, 1, 8, 6), 2, (0, 0), 1),
    "weights too many to widen": ((1, 5, 5, 18), (3, 3, 18, 17), 1, (1, 1), 1),
    "a prime number of channels": ((1, 3, 4, 37), (2, 1, 37, 33), 1, (0, 1), 1),
    "dilated": ((1, 8, 8, 4), (2, 3, 4, 4), 1, (2, 2), 2),
    "one output pixel": ((1, 4, 4, 6), (4, 4, 6, 9), 1, (0, 0), 1),
    "one term": ((1, 6, 6, 1), (1, 1, 1, 8), 1, (0, 0), 1),
    "one output channel": ((1, 6, 6, 5), (3, 3, 5, 1), 1, (1, 1), 1),
}


@every_target
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_with_its_epilogue(name, target):
    shape, weight_shape, stride, pad, dilation = CONVOLUTIONS[name]
    x, w, bias = draw(shape), draw(weight_shape, seed=1), draw(weight_shape[-1:], "int16").astype("int32")

    def layer(given):
        padded = ops.pad(given, [(0, 0), pad, pad, (0, 0)], value=-7)
        return ops.relu(ops.conv(padded, ops.constant(w), (stride,) * 2, None, (dilation,) * 2, 1, "int32") + bias)

    got, kernel = run(target, layer, x)
    want = np.einsum("nyxcrs,rsco->nyxo", windows(x, w.shape[:2], stride, pad, -7, dilation), w)
    np.testing.assert_array_equal(got, np.maximum(want + bias, 0))
    plain = name == "one term" or (name, target) == ("one output channel", "aarch64")
    assert ("dot product" in taken(kernel)) != plain


@every_target
@pytest.mark.parametrize(("data", "weights"), [("ncyx", "ocrs"), ("nyxc", "rsoc"), ("ncyx", "orsc"), ("yxnc", "cors")])
def test_a_func_in_any_layout(data, weights, target):
    sizes = {"n": 2, "c": 3, "y": 6, "x": 7, "o": 5, "r": 3, "s": 2}
    x, w = (te.placeholder([sizes[axis] for axis in order], "int8", order) for order in (data, weights))
    r, s, c = (te.reduce_axis((0, sizes[axis]), axis) for axis in "rsc")

    def element(*at):
        out = dict(zip(data.replace("c", "o"), at, strict=True))
        place = out | {"y": out["y"] + r, "x": out["x"] + s, "r": r, "s": s, "c": c}
        left, right = (
            t[tuple(place[axis] for axis in order)].astype("int32") for t, order in ((x, data), (w, weights))
        )
        return te.sum(left * right, [r, s, c])

    y = te.compute([(sizes | {"y": 4, "x": 6, "c": 5})[axis] for axis in data], element, "conv")
    kernel = refcomp.build(te.create_prim_func([x, w, y]), target)
    a, b = draw(x.shape), draw(w.shape, seed=1)
    patches = windows(np.einsum(f"{data}->nyxc", a), (3, 2), 1, (0, 0))
    np.testing.assert_array_equal(kernel(a, b), np.einsum(f"nyxcrs,{weights}->{data.replace('c', 'o')}", patches, b))
    assert "dot product" in taken(kernel)


@pytest.mark.parametrize(
    ("target", "shape", "dtypes", "instruction"),
    [
        ("cortex-m4", (1, 128, 64), ("int8", "int8"), "dot_1x4_smlad"),
        ("cortex-m7", (1, 131, 21), ("int8", "int8"), "smlad"),
        ("cortex-m7", (5, 70, 40), ("uint8", "int8"), "dot_2x2_smlad"),
        ("cortex-m7", (5, 70, 41), ("uint8", "int16"), "dot_1x2_smlad"),
        ("cortex-m7", (5, 70, 40), ("uint8", "uint8"), "dot_1x2_smlad"),
        ("cortex-m7", (5, 7, 9), ("uint16", "int8"), "scalar window"),
        ("aarch64", (1, 128, 20), ("int8", "int8"), "dot_4x4_sdot"),
        ("aarch64", (9, 31, 35), ("int8", "int8"), "dot_4x4_sdot"),
        ("aarch64", (9, 31, 35), ("uint8", "int8"), "contraction"),
        ("llvm -mtriple=aarch64 -mcpu=cortex-a53", (9, 31, 35), ("int8", "int8"), "contraction"),
    ],
)
def test_a_dense_layer_takes_an_instruction_that_holds_its_values(target, shape, dtypes, instruction):
    x, w = draw(shape[:2], dtypes[0]), draw(shape[1:], dtypes[1], 1)
    got, kernel = run(target, lambda given: ops.matmul(given, ops.constant(w), "int32"), x)
    np.testing.assert_array_equal(got, (x.astype(np.int64) @ w).astype(np.int32))
    assert instruction in taken(kernel)


@every_target
@pytest.mark.parametrize(
    ("shape", "size", "stride", "multiplier"),
    [((1, 5, 5, 16), 3, 1, 1), ((1, 6, 13, 7), 3, 2, 1), ((2, 7, 11, 3), 5, 1, 2)],
)
def test_a_depthwise_convolution(shape, size, stride, multiplier, target):
    channels, pad = shape[-1], (1, size // 2)
    x, w = draw(shape), draw((size, size, 1, channels * multiplier), seed=1)
    got, _ = run(
        target, lambda given: ops.conv(given, ops.constant(w), (stride,) * 2, [pad] * 2, None, channels, "int32"), x
    )
    patches = np.repeat(windows(x, (size, size), stride, pad), multiplier, 3)
    np.testing.assert_array_equal(got, np.einsum("nyxcrs,rsc->nyxc", patches, w[:, :, 0]))


@every_target
def test_one_kernel_serves_every_batch_size(target):
    x, w = te.placeholder((te.var("n", bound=30), 2, 2, 5), "int8", "x"), draw((2, 2, 5, 6), seed=1)
    kernel = refcomp.build(Graph.of(x, ops.conv(x, ops.constant(w), pads=[(0, 1)] * 2, dtype="int32")), target)
    for batch in (2, 3, 7):
        a = draw((batch, 2, 2, 5))
        np.testing.assert_array_equal(kernel(a), np.einsum("nyxcrs,rsco->nyxo", windows(a, (2, 2), 1, (0, 1)), w))
    assert "dot product" in taken(kernel)


@every_target
def test_a_pool(target):
    x = draw((1, 9, 11, 6))
    got, kernel = run(target, lambda given: ops.max_pool(given, (3, 3), (2, 2), [(1, 1)] * 2), x)
    np.testing.assert_array_equal(got, windows(x, (3, 3), 2, (1, 1), -128).max((4, 5)))
    assert "window" in taken(kernel)


def test_a_float_convolution_on_a_microcontroller():
    x, w = draw((1, 7, 7, 3)), draw((3, 3, 3, 5), seed=1)
    got, _ = run(
        "cortex-m4", lambda given: ops.conv(given, w.astype("float32"), pads=[(1, 1)] * 2), x.astype("float32")
    )
    np.testing.assert_array_equal(got, np.einsum("nyxcrs,rsco->nyxo", windows(x, (3, 3), 1, (1, 1)), w))


@pytest.mark.parametrize("groups", [1, 3])
def test_each_step_passes_its_replay_and_no_padded_image_is_stored(groups):
    x, w = draw((1, 3, 8, 3)), ops.constant(draw((3, 3, 3 // groups, 3), seed=1))
    _, kernel = run(
        "cortex-m7", lambda given: ops.conv(given, w, None, [(1, 1)] * 2, None, groups, "int32"), x, check=True
    )
    assert all(kernel.verdicts) and kernel.verdicts
    assert not any(node.callee.scratch for node in kernel.program.nodes)


def test_a_test_for_padding_leaves_the_loops_that_do_not_change_it():
    body = """
    for i, j, c in T.grid(4, 4, 3):
        B[i, j, c] = T.Cast("int16", T.if_then_else(0 < i and 0 < j, A[i - 1, j - 1, c], T.int8(-7)))
    """
    after = unswitch_loops(func("A: i8[3, 3, 3]; B: i16[4, 4, 3]", body))
    assert [type(stmt) for stmt in statements(after)[:5]] == [For, If, For, If, For]
    x = draw((3, 3, 3))
    want = np.pad(x, [(1, 0), (1, 0), (0, 0)], constant_values=-7)
    np.testing.assert_array_equal(refcomp.build(after, "interp")(x), want)


def test_a_long_term_that_is_a_whole_sum():
    x, k = te.placeholder((40, 17, 1), name="x"), te.reduce_axis((0, 1))
    total = te.compute((40, 17), lambda i, j: te.sum(sum(x[i, j, k] * n for n in range(2, 8)), k))
    program = te.create_prim_func([x, te.compute((40, 17), lambda i, j: total[i, j] + 1)])
    given = draw((40, 17, 1)).astype(np.float32)
    assert (refcomp.build(program, "cortex-m4")(given) == 27 * given[..., 0] + 1).all()


def test_small_weights_are_widened_where_that_saves_a_fifth_of_the_instructions():
    x, weights = draw((8, 64)), draw((64, 32), seed=1)
    y, kernel = run("cortex-m7", lambda given: ops.matmul(given, ops.constant(weights), "int32"), x)
    assert np.array_equal(y, x.astype(np.int32) @ weights) and kernel.instructions < x.size * 32
