"""ONNX's operators where a careless formula overflows, cancels or misplaces. NumPy in float64 gives the answers."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import refcomp
from refcomp.onnx import InferenceSession

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
RNG = np.random.default_rng(0)


def model(nodes, feeds, opset=24, **constants):
    found = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : {opset}]> case () => () {{ {nodes} }}')
    for name, x in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        found.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    found.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x), name) for name, x in constants.items())
    found.graph.output.add(name="y")
    return found


def run(nodes, feeds, opset=24, target="cpu", **constants):
    """With `strict`, so that it is the operator that keeps float32, and no pass."""
    return InferenceSession(model(nodes, feeds, opset, **constants), target=target, strict=True).run(None, feeds)[0]


def normal(*shape, mean=0, deviation=1):
    return RNG.normal(mean, deviation, shape)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


SMALL = np.array([-2e-4, -7e-4, -0.01, -1, 3])
ROUNDED_ONCE = {
    "Elu(a)": ([SMALL], lambda a: np.where(a < 0, np.expm1(a), a)),
    "Selu(a)": ([SMALL], lambda a: 1.050700987 * np.where(a < 0, 1.673263242 * np.expm1(a), a)),
    "Celu<alpha = 2.0>(a)": ([SMALL], lambda a: np.where(a < 0, 2 * np.expm1(a / 2), a)),
    "LeakyRelu<alpha = 1e-7>(a)": ([np.array([-6e4, 1])], lambda a: np.where(a < 0, a * 1e-7, a)),
    "HardSwish(a)": ([np.linspace(-2.9, -2.5, 20)], lambda a: a * (a / 6 + 0.5)),
    "Swish(a)": ([np.linspace(-18, -9, 20)], lambda a: a / (1 + np.exp(-a))),
    "Mean(a, b, c)": ([normal(9, mean=3e4, deviation=99) for _ in range(3)], lambda *x: sum(x) / 3),
    "Sum(a, b, c)": ([np.array([n, 1]) for n in (6e4, 6e4, -6e4)], lambda *x: sum(x)),
    "LpNormalization<p = 1>(a)": ([normal(2, 1024, mean=100)], lambda a: a / a.sum(-1, keepdims=True)),
    "MeanVarianceNormalization(a)": ([normal(2, 3, 4, 4, deviation=300)], lambda a: standard(a, (0, 2, 3))),
    "RMSNormalization(a, b)": (
        [normal(2, 9, deviation=900), normal(9)],
        lambda a, b: a / np.sqrt((a * a).mean(-1, keepdims=True)) * b,
    ),
    "GroupNormalization<num_groups = 1>(a, b, c)": (
        [normal(1, 2, 40, deviation=900), np.full(2, 3), np.ones(2)],
        lambda a, b, c: standard(a, (1, 2)) * 3 + 1,
    ),
    'Einsum<equation = "i,i,i->i">(a, b, c)': ([np.array([n]) for n in (500, 600, 1e-3)], lambda a, b, c: a * b * c),
    "ConvTranspose(a, b, c)": (
        [np.full((1, 1, 2), 301), np.full((1, 1, 1), 300), np.array([-6e4])],
        lambda a, b, c: a * b + c,
    ),
    "Attention(a, b, c)": (
        [np.zeros((1, 1, 1, 2)), np.zeros((1, 1, 300007, 2)), normal(1, 1, 300007, 2, mean=5)],
        lambda a, b, c: c.mean(2, keepdims=True),
    ),
    "Attention(a, b, c, d)": (
        [*(normal(1, 1, 3, 8, mean=n, deviation=0.1) for n in (3, -3, 1)), np.full((3, 3), -256)],
        lambda a, b, c, d: softmax(a @ b.swapaxes(2, 3) / 8**0.5) @ c,
    ),
}


@pytest.mark.parametrize("dtype", [HALF, BRAIN])
@pytest.mark.parametrize("node", ROUNDED_ONCE)
def test_an_operator_on_16_bits_rounds_once(node, dtype):
    operands, formula = ROUNDED_ONCE[node]
    feeds = {name: x.astype(dtype) for name, x in zip("abcd", operands, strict=False)}
    got, limits = run(f"y = {node}", feeds), ml_dtypes.finfo(dtype)
    want = formula(*(x.astype(float) for x in feeds.values()))
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype(float), want, 0.52 * float(limits.eps), float(limits.smallest_subnormal) / 2)


def test_a_row_that_the_lowest_number_masks_whole_stays_finite():
    feeds = {
        name: normal(1, 1, 2, 8, mean=n, deviation=0.1).astype(HALF) for name, n in zip("qkv", (3, -3, 1), strict=True)
    }
    got = run("y = Attention(q, k, v, mask)", feeds, mask=np.full((2, 2), np.finfo(HALF).min))
    np.testing.assert_allclose(got, 1, atol=0.4)


def test_a_mean_loss_is_finite_where_the_sum_is_not():
    feeds = {"x": np.zeros((30000, 16), HALF), "labels": np.arange(30000) % 17 - 1}
    assert run("y = SoftmaxCrossEntropyLoss<ignore_index = -1>(x, labels)", feeds) == HALF(np.log(16))


def test_a_variance_is_not_a_difference_of_squares():
    x = normal(1, 4, 8, 8, mean=3000).astype("float32")
    np.testing.assert_allclose(
        run("y = MeanVarianceNormalization(x)", {"x": x}), standard(x.astype(float), (0, 2, 3)), atol=2e-3
    )


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_a_vector_has_a_direction_where_its_squares_leave_the_range(size):
    np.testing.assert_allclose(
        run("y = LpNormalization(x)", {"x": np.float32([3, -4]) * np.float32(size)}), [0.6, -0.8], 1e-6
    )


def test_long_running_sums_are_as_accurate_as_short_ones():
    x, counts = np.full(1_000_000, 0.7, "float32"), np.arange(1, 1_000_001)
    np.testing.assert_allclose(run("y = CumSum(x, axis)", {"x": x}, axis=0), counts * float(x[0]), 1e-7)
    np.testing.assert_allclose(run("y = LogCumSumExp(x)", {"x": x}, 29), np.log(counts) + float(x[0]), 5e-7)
    scattered = run('y = ScatterElements<reduction = "add">(z, i, x)', {"x": x, "i": counts * 0}, z=np.float32([0]))
    np.testing.assert_allclose(scattered, x.sum(dtype=float), 1e-7)


def test_a_running_sum_keeps_an_infinity():
    x = np.float32([1, 3e38, 3e38, -5])
    assert run("y = CumSum(x, axis)", {"x": x}, axis=0).tolist() == [1, x[1], np.inf, np.inf]


def test_a_wide_filter_and_a_large_region_have_accurate_sums():
    x = np.full((1, 1, 1000, 1000), 0.7, "float32")
    pooled = run("y = RoiAlign(x, box, image)", {"x": x}, box=np.float32([[1, 1, 999, 999]]), image=[0])
    shrunk = run('y = Resize<mode = "linear", antialias = 1>(x, , , size)', {"x": x.ravel()}, size=[2])
    np.testing.assert_allclose([*pooled.ravel(), *shrunk], 0.7, 1e-5)


@pytest.mark.parametrize(("old", "new"), [(26, 7), (14, 6), (5, 8_500_000)])
def test_a_nearest_position_is_exact(old, new):
    node = 'y = Resize<nearest_mode = "round_prefer_ceil">(x, , , size)'
    got = run(node, {"x": np.arange(old, dtype="int8")}, size=[new])
    assert np.array_equal(got, (2 * np.arange(new) + 1) * old // (2 * new))


def test_a_position_far_along_a_signal_keeps_its_fraction():
    n = 1_000_001
    x = np.arange(n, dtype="float32") % 2
    node = 'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , size)'
    np.testing.assert_allclose(
        run(node, {"x": x}, size=[8]), np.interp(np.linspace(0, n - 1, 8), np.arange(n), x), atol=1e-6
    )
    grid = np.float32([0.3333, 0.77777, 0.9999])
    got = run("y = GridSample<align_corners = 1>(x, grid)", {"x": x[None, None], "grid": grid[None, :, None]})
    np.testing.assert_allclose(
        got.ravel(), np.interp((grid.astype(float) + 1) / 2 * (n - 1), np.arange(n), x), atol=1e-6
    )


@pytest.mark.parametrize(("padding", "want"), [("border", [5, 1, 3]), ("zeros", [0, 0, 0])])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_point_at_infinity_is_outside_the_image(mode, padding, want):
    feeds = {
        "x": np.arange(9, dtype="float32").reshape(1, 1, 3, 3),
        "grid": np.float32([[[[np.inf, 0], [0, -np.inf], [-3e38, 0]]]]),
    }
    got = run(f'y = GridSample<mode = "{mode}", padding_mode = "{padding}">(x, grid)', feeds, target="interp")
    np.testing.assert_allclose(got.ravel(), want, 1e-6)


def test_a_tap_without_weight_does_not_spread_an_infinity():
    node = 'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , size)'
    assert run(node, {"x": np.float32([1, np.inf, 3])}, size=[5], target="interp").tolist() == [1, *[np.inf] * 3, 3]


@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 1, 5), (1, 1, 1, 1), (1, 2, 3, 1, 2)])
@pytest.mark.parametrize("corners", [0, 1])
def test_an_affine_grid_may_have_extents_of_one(size, corners):
    theta = normal(size[0], len(size) - 2, len(size) - 1).astype("float32")
    lines = [np.linspace(-1, 1, n) if corners else (2 * np.arange(n) + 1) / n - 1 for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    got = run(f"y = AffineGrid<align_corners = {corners}>(theta, size)", {"theta": theta}, target="interp", size=size)
    np.testing.assert_allclose(got, np.einsum("...j,nij->n...i", points, theta), atol=1e-6)


SCAN = "y = Scan<num_scan_inputs = 2, body = b (p, q) => (o) { o = MatMul(p, q) }>(a, b)"


@pytest.mark.parametrize(
    ("node", "shapes", "want"),
    [
        ('y = SoftmaxCrossEntropyLoss<reduction = "sum">(a, i)', [(0, 5, 2), (0, 2)], ()),
        ('y = SoftmaxCrossEntropyLoss<reduction = "none">(a, i)', [(3, 5, 2, 0), (3, 2, 0)], (3, 2, 0)),
        ("y = RotaryEmbedding<num_heads = 2>(a, b, b)", [(2, 0, 16), (2, 0, 4)], (2, 0, 16)),
        ("s = Constant<value = int64[3] {0, 2, -1}>() y = Reshape(a, s)", [(0, 6)], (0, 2, 3)),
        (SCAN, [(2, 3, 0), (2, 0, 4)], (2, 3, 4)),
    ],
)
def test_an_empty_axis_is_a_valid_shape(node, shapes, want):
    names = "ai" if "Loss" in node else "ab"
    feeds = {name: np.zeros(shape, int if name == "i" else "f") for name, shape in zip(names, shapes, strict=False)}
    np.testing.assert_array_equal(run(node, feeds, target="interp"), np.zeros(want, "f"), strict=True)


@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
def test_a_window_in_float64_has_all_its_digits(name):
    got = run(f"y = {name}Window<periodic = 0, output_datatype = 11>(n)", {}, 29, "interp", n=33)
    want = {"Hann": np.hanning, "Hamming": np.hamming, "Blackman": np.blackman}[name](33)
    np.testing.assert_allclose(got, want, atol=1e-7 if name == "Hamming" else 1e-14)  # its attributes are float32


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric"])
def test_a_rounded_scale_picks_the_elements_that_onnxruntime_does(transform, rounding):
    onnxruntime = pytest.importorskip("onnxruntime")
    node = f'y = Resize<nearest_mode = "{rounding}", coordinate_transformation_mode = "{transform}">(x, , s)'
    feeds = {"x": np.arange(333, dtype="float32")}
    for scale in (0.3, 0.6, 1.2, 1.3):
        theirs = onnxruntime.InferenceSession(model(node, feeds, s=np.float32([scale])).SerializeToString())
        assert np.array_equal(run(node, feeds, target="interp", s=np.float32([scale])), theirs.run(None, feeds)[0])


@pytest.mark.parametrize("target", ["interp", "cpu"])
@pytest.mark.parametrize("node", ["y = RNN<hidden_size = 1>(x, w, w, , n)", "y = ReverseSequence(x, n)"])
def test_a_sequence_length_out_of_range_is_an_error(node, target):
    x, dtype = np.ones((3, 2, 1), "float32"), "int32" if "RNN" in node else "int64"
    given = {"x": x, "n": np.array([0, 3], dtype)}
    session = InferenceSession(model(node, given, w=x[:1, :1]), target=target)
    session.run(None, given)
    for length in (-1, 4):
        with pytest.raises(refcomp.Trap, match="sequence_lens must be from 0 to"):
            session.run(None, {"x": x, "n": np.array([1, length], dtype)})
