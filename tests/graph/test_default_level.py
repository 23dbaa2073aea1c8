"""By default, what is finite as written stays finite, and no output feels an input that it does not read."""

import numpy as np
import onnx.parser
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.driver.compiler import Compiler
from refcomp.driver.pipeline import fused
from refcomp.onnx import InferenceSession
from refcomp.spec.expr import Op
from refcomp.spec.node import find

RANDOM = np.random.default_rng(0)


def built(make, *arrays, **options):
    inputs = [te.placeholder(x.shape, x.dtype, f"x{at}") for at, x in enumerate(arrays)]
    return refcomp.build(Graph.of(inputs, make(*inputs)), "cpu", **options)


def run(make, *arrays, **options):
    return built(make, *arrays, **options)(*arrays)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))


def conv(x, w):
    return np.einsum("nhwcrs,rsco->nhwo", windows(x.astype("f8")), w.astype("f8"))


IMAGE, FILTERS = RANDOM.standard_normal((1, 18, 18, 48), "f4"), RANDOM.standard_normal((3, 3, 48, 48), "f4") / 20


@pytest.mark.parametrize("outlier", [1e30, np.inf, np.nan])
def test_an_outlier_stays_in_its_windows(outlier):
    kernel, spoiled = built(lambda x: ops.conv(x, FILTERS), IMAGE), IMAGE.copy()
    assert "winograd" in kernel.report
    spoiled[0, 7, 8, 0] = outlier
    apart = (windows(spoiled) == windows(IMAGE)).all((3, 4, 5))
    assert np.array_equal(kernel(spoiled)[apart], kernel(IMAGE)[apart])


@pytest.mark.parametrize("outlier", [-np.inf, 3e38])
def test_its_own_windows_get_the_direct_sum(outlier):
    spoiled = IMAGE.copy()
    spoiled[0, 0, 8, 0] = outlier
    got = run(lambda x: ops.sigmoid(ops.conv(x, FILTERS, pads=[(1, 1)] * 2)), spoiled)
    with np.errstate(over="ignore"):
        want = 1 / (1 + np.exp(-conv(np.pad(spoiled, [(0, 0), (1, 1), (1, 1), (0, 0)]), FILTERS)))
    assert np.allclose(got, want, atol=1e-5)


def test_tiny_pixels_keep_their_precision():
    x = IMAGE * np.float32(1e-37)
    assert np.abs(run(lambda x: ops.conv(x, FILTERS), x) - conv(x, FILTERS)).max() < 1e-42


def test_a_convolution_has_the_same_bits_whether_its_sizes_are_named_or_fixed():
    x = te.placeholder((1, te.var("height", bound=32), te.var("width", bound=32), 48), name="x")
    kernel = refcomp.build(Graph.of(x, ops.conv(x, FILTERS, pads=[(1, 1)] * 2)), "cpu")
    for image in (IMAGE[:, :7].copy(), IMAGE[:, :1, :3].copy()):
        assert np.array_equal(kernel(image), run(lambda x: ops.conv(x, FILTERS, pads=[(1, 1)] * 2), image))


def test_only_fast_math_lets_it_out():
    kernel, spoiled = built(lambda x: ops.conv(x, FILTERS), IMAGE, fast_math=True), IMAGE.copy()
    spoiled[0, 7, 8, 0] = 1e30
    apart = (windows(spoiled) == windows(IMAGE)).all((3, 4, 5))
    assert np.abs(kernel(spoiled)[apart]).max() > 1e10


def test_pixels_near_the_largest_float_do_not_overflow_in_a_transform():
    x, w = np.sign(IMAGE) * np.float32(3e38), FILTERS / 50
    assert np.abs(run(lambda x: ops.conv(x, w), x) - conv(x, w)).max() < 1e-5 * np.abs(conv(x, w)).max()


@pytest.mark.parametrize("silent", [0, 2])
def test_a_convolution_of_squares_is_not_negative(silent):
    """Only channels that hold nothing have negative weights."""
    x, w = IMAGE * (RANDOM.random((1, 18, 18, 1)) < 0.1) * 1e3, np.abs(FILTERS)
    x[..., :silent], w[:, :, :silent] = 0, FILTERS[:, :, :silent] * 99
    assert (run(lambda x: ops.conv(x * x, w), x.astype("f4")) >= 0).all()


def test_a_batch_norm_of_its_mean_is_its_bias():
    mean, variance = RANDOM.standard_normal(64, "f4"), RANDOM.random(64, "f4")
    assert not run(lambda x: ops.normalize(x, mean, variance), mean[None]).any()


def test_a_funcs_float16_sum_does_not_overflow_in_lanes():
    x, k = te.placeholder((2, 2048), "float16", "x"), te.reduce_axis((0, 2048), "k")
    func = te.create_prim_func([x, te.compute((2,), lambda i: te.sum(x[i, k], k), "y")])
    assert not refcomp.build(func, "cpu")(np.tile(np.float16([1000, -1000]), (2, 1024))).any()


def test_a_masked_tap_lets_nothing_through():
    causal = FILTERS * (np.arange(9) < 5).reshape(3, 3, 1, 1).astype("f4")
    kernel, later = built(lambda x: ops.conv(x, causal), IMAGE), IMAGE.copy()
    later[0, 9:] *= 1e6
    assert np.array_equal(kernel(later)[0, :8], kernel(IMAGE)[0, :8])


def test_a_batch_norm_is_not_folded_into_weights_that_would_overflow():
    x, w = np.full((2, 4), 1e-30, "f4"), np.full((4, 3), 1e30, "f4")
    zero, tiny = np.zeros(3, "f4"), np.full(3, 1e-24, "f4")
    assert np.allclose(run(lambda x: ops.normalize(x @ w, zero, tiny, epsilon=0), x), 4e12)


def test_factors_stay_where_they_are_written():
    a, b = np.arange(200, dtype="f4")[:, None], np.full((1, 1), 41, "f4")
    assert np.array_equal(run(lambda a, b: ops.floor(a @ b / 41), a, b), a)
    big = np.full((2, 2), 1e25, "f4")
    assert np.allclose(run(lambda a, b: (a * 1e-20) @ (b * 1e-20), big, big), 2e10)


HALVES = np.array([[300, -1000.5, 0.1, 7]], "f2")


def onnx_result(body, **options):
    text = f'<ir_version: 10, opset_import: ["": 21]> main (float16[1, 4] x) => (float16[1, 4] y) {{ {body} }}'
    return InferenceSession(onnx.parser.parse_model(text).SerializeToString(), **options).run(None, {"x": HALVES})[0]


def test_float16_keeps_float32_between_operators_unless_strict():
    def root(x):
        return ops.sqrt(ops.transpose(x * x))

    assert np.array_equal(run(root, HALVES), np.abs(HALVES.T))
    assert np.isinf(run(root, HALVES, strict=True)[:2]).all()


def test_it_does_so_after_a_node_that_is_read_as_several_operators():
    got = onnx_result("square = Gemm<transB = 1, alpha = 4.0>(x, x) length = Sqrt(square) y = Div(x, length)")
    assert np.allclose(got, HALVES / np.linalg.norm(HALVES.astype("f8")) / 2, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    "between",
    [
        "low = Sub(x, x) least = ReduceMin<keepdims = 0>(low) kept = Clip(square, least)",
        "at = NonZero(x) count = Size(at) n = Cast<to = 10>(count) one = Div(n, n) kept = Mul(square, one)",
    ],
    ids=["a clip with one end", "a shape that depends on the data"],
)
def test_and_across(between):
    assert np.array_equal(onnx_result(f"square = Mul(x, x) {between} y = Sqrt(kept)"), np.abs(HALVES))


def test_a_cast_that_is_asked_for_still_rounds():
    with np.errstate(over="ignore"):
        want = np.sqrt(HALVES * HALVES)
    body = "wide = Cast<to = 1>(x) square = Mul(wide, wide) narrow = Cast<to = 10>(square) y = Sqrt(narrow)"
    assert np.array_equal(onnx_result(body), want)
    assert np.array_equal(
        run(lambda x: ops.sqrt((x.astype("float32") * x.astype("float32")).astype(x.dtype)), HALVES), want
    )


def test_a_number_beside_a_float16_tensor_is_a_float16():
    assert np.array_equal(run(lambda x: ops.equal(x + 0, 0.1), HALVES), np.float16(0.1) == HALVES)


def test_a_slope_is_not():
    want = np.maximum(HALVES, HALVES.astype("f8") * 1e-7).astype("f2")
    assert np.array_equal(run(lambda x: ops.leaky_relu(x, 1e-7), HALVES), want)


def test_float16_weights_stay_float16():
    w = RANDOM.standard_normal((4, 512)).astype("f2")
    kernel = built(lambda x: ops.relu(x + 1) @ w + ops.gather(ops.constant(w), ops.astype(x > 0, "int64"), 0), HALVES)
    assert {data.array.dtype for _, data in kernel.program.constants} == {np.dtype("f2")}


def test_a_softmax_of_float16_counts_weights_that_float16_cannot_hold():
    x = np.full(1 << 20, -18, "f2")
    x[0] = 0
    assert run(ops.softmax, x, strict=True)[0] == np.float16(1 / np.exp(x.astype("f8")).sum())


def test_a_float16_square_is_a_product_and_a_left_operand_is_widened_once():
    x, weight = te.placeholder((8, 32), "float16"), np.ones((32, 32), np.float16)
    graph = Graph.of(x, ops.power(x @ weight, ops.constant(2, "float16")))
    kernels = fused(graph, Compiler.create("cpu"))[0]
    assert [[str(param.dtype) for param in func.params] for func in kernels.funcs] == [
        ["float16", "float32"],
        ["float32", "float16", "float16"],
    ]
    assert "pow" not in {op.name for func in kernels.funcs for op in find(func, Op)}
