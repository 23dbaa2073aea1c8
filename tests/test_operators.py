"""The operators through the Python API: their checks, their traps, and those that NumPy can answer for."""

import numpy as np
import onnx
import pytest

import refcomp
from docs import operator_tables
from refcomp import InvalidProgram, Trap, ops, te
from refcomp.onnx import InferenceSession

RNG = np.random.default_rng(0)


def t(*shape, dtype="float32"):
    return te.placeholder(shape, dtype)


def node(text, inputs="float[1,2,3,3] x", opset=22):
    """Runs one ONNX node on zeros."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g ({inputs}) => (float y) {{ {text} }}'
    )
    session = InferenceSession(model, target="interp")
    session.run(None, {port.name: np.zeros(port.shape, "float32") for port in session.get_inputs()})


X, IMAGE, FLAGS, PLACES = t(3, 4), t(1, 5, 4), t(3, 4, dtype="bool"), t(3, 4, dtype="int64")
HALVES = t(3, 4, dtype="float16")
WEIGHTS = [t(2, 4), t(2), t(2, 2), t(2)]
SCALES = "s = Constant<value = float[4] {1, 1, 2, 2}>()"
BREAKS = {
    "accumulate.1": lambda: ops.accumulate(X, 0, "sub"),
    "accumulate.2": lambda: ops.accumulate(FLAGS, 0),
    "arg_extreme.1": lambda: ops.arg_extreme(t(2, 0), 1),
    "argsort.1": lambda: ops.argsort(X, 0, 4),
    "attention.1": lambda: ops.attention(X, X, X),
    "attention.2": lambda: ops.attention(HALVES, t(3, 5, dtype="float16"), HALVES),
    "attention.3": lambda: ops.attention(HALVES, HALVES, HALVES, mask=t(2, 3, 3)),
    "attention.4": lambda: ops.attention(HALVES, HALVES, HALVES, reach=-1),
    "average_pool.1": lambda: ops.average_pool(IMAGE, [2], [3], None, [2], True, True),
    "axis.1": lambda: ops.softmax(X, 2),
    "axis.2": lambda: ops.reduce_sum(X, [1, -1]),
    "batch_norm.1": lambda: node("y, a, b, c, d = BatchNormalization(x, p, p, p, p)", "float[1,2] x, float[2] p", 9),
    "bitcast.1": lambda: ops.bitcast(X, "int8"),
    "broadcast.1": lambda: X + t(3),
    "concat.1": lambda: ops.concat([]),
    "concat.2": lambda: ops.concat([X, t(4, 3)]),
    "constant.1": lambda: node('y = Constant<value_string = "a">()'),
    "conv.1": lambda: ops.conv(IMAGE, t(2, 2, 3), groups=2),
    "conv_transpose.1": lambda: ops.conv_transpose(IMAGE, t(2, 2, 3)),
    "winograd_conv.1": lambda: ops.winograd_conv(t(1, 4, 4, 2), t(3, 3, 2, 2), tile=3),
    "winograd_conv.2": lambda: ops.winograd_conv(t(1, 2, 4, 2), t(3, 3, 2, 2)),
    "determinant.1": lambda: ops.determinant(X),
    "dft.1": lambda: node("y = DFT<inverse = 1>(x)", "float[1,4,2] x"),
    "conv.2": lambda: node("y = Conv<kernel_shape = [9, 9]>(x, x)"),
    "conv.3": lambda: node("b = Constant<value = float[7] {1, 2, 3, 4, 5, 6, 7}>() y = Conv(x, x, b)"),
    "step.1": lambda: node("z = Constant<value = int64[1] {0}>() y = Slice(x, z, z, z, z)"),
    "window.5": lambda: node("y = MaxPool<kernel_shape = [2, 2], pads = [1, 1]>(x)"),
    "dropout.1": lambda: node("on = Constant<value = bool {1}>() y = Dropout(x, , on)"),
    "dtype.1": lambda: X * PLACES,
    "dtype.2": lambda: ops.softmax(PLACES),
    "dtype.3": lambda: ops.exp(PLACES),
    "dtype.4": lambda: X @ t(4, 2, dtype="float16"),
    "einsum.1": lambda: ops.einsum("ij,jk", [X]),
    "einsum.2": lambda: ops.einsum("ij->k", [X]),
    "fourier.1": lambda: ops.fourier(X, 0, 3),
    "gather_elements.1": lambda: ops.gather_elements(IMAGE, PLACES),
    "gather_nd.1": lambda: ops.gather_nd(X, PLACES),
    "gelu.1": lambda: ops.gelu(X, "sigmoid"),
    "index.1": lambda: ops.gather(X, X),
    "interpolate.1": lambda: ops.interpolate(X, X, 0),
    "lookup.1": lambda: ops.lookup(t(3, dtype="int8"), X),
    "matmul.1": lambda: X @ t(),
    "matmul.2": lambda: X @ X,
    "norm.1": lambda: ops.norm(X, p=0),
    "overlap_add.1": lambda: ops.overlap_add(IMAGE, [3]),
    "pad.1": lambda: ops.pad(X, [(1, 1)]),
    "pad.2": lambda: ops.pad(X, [(1, 1)] * 2, "mirror"),
    "pad.3": lambda: ops.pad(t(0), [(1, 1)], "edge"),
    "quantize.1": lambda: ops.quantize(X, X, X),
    "quantized.1": lambda: ops.requantize(X, 0.5),
    "quantized.2": lambda: ops.quantized_softmax(PLACES, 0.5),
    "recurrent.1": lambda: ops.recurrent("rnn", IMAGE, WEIGHTS, [t(5, 2)], [["swish"]]),
    "recurrent.2": lambda: ops.recurrent("gru", IMAGE, WEIGHTS, [t(5, 2)], [["tanh"]] * 2),
    "reduce_prod.1": lambda: ops.reduce_prod(FLAGS),
    "reduce_sum.1": lambda: ops.reduce_sum(FLAGS),
    "requantize.1": lambda: ops.requantize(t(3, dtype="int32"), 0.5, rounding="even"),
    "requantize.2": lambda: ops.requantize(t(3, dtype="int32"), [0.5, 0.5]),
    "reshape.1": lambda: ops.reshape(X, [5, -1]),
    "resize.1": lambda: node(SCALES + 'y = Resize<coordinate_transformation_mode = "middle">(x, , s)'),
    "resize.2": lambda: node("y = Resize(x)"),
    "roi_align.1": lambda: ops.roi_align(IMAGE, PLACES, X, X, (1, 1), 1, True),
    "sample.1": lambda: ops.sample(IMAGE, t(1, 2, 1), "quintic"),
    "sample.2": lambda: ops.sample(IMAGE, t(1, 2, 2)),
    "sample.3": lambda: ops.sample(IMAGE, t(1, 2, 1), padding="wrap"),
    "scale.1": lambda: ops.requantize(t(3, dtype="int32"), -1),
    "scatter.1": lambda: ops.scatter_elements(X, PLACES, X, 0, "sub"),
    "scatter.2": lambda: ops.scatter_elements(X, PLACES, PLACES),
    "scatter_elements.1": lambda: ops.scatter_elements(X, PLACES, t(3, 3)),
    "scatter_nd.1": lambda: ops.scatter_nd(X, t(2, 1, dtype="int64"), t(2, 3)),
    "split.1": lambda: ops.split(X, 0, [1, 1]),
    "squeeze.1": lambda: ops.squeeze(X, 0),
    "suppress_overlaps.1": lambda: ops.suppress_overlaps(IMAGE, t(1, 2, 6), t(1, 2, 6), 1, t()),
    "take_range.1": lambda: ops.take_range(X, 0, 2, 2),
    "tile.1": lambda: ops.tile(X, [2]),
    "transpose.1": lambda: ops.transpose(X, [0]),
    "triangle.1": lambda: ops.triangle(t(3)),
    "where.1": lambda: ops.where(X, X, X),
    "window.1": lambda: ops.max_pool(IMAGE, [2, 2]),
    "window.2": lambda: ops.max_pool(IMAGE, [2], [0]),
    "window.3": lambda: ops.max_pool(IMAGE, [9]),
    "window.4": lambda: node('y = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME">(x)'),
}


@pytest.mark.parametrize("rule", operator_tables.checks())
def test_each_check_can_be_broken(rule):
    with pytest.raises(InvalidProgram, match=rf"\b{rule}: "):
        BREAKS[rule]()


@pytest.mark.parametrize(
    "mistake", [lambda: ops.relu(), lambda: ops.relu(1), lambda: ops.reshape(X, 12), lambda: ops.pad(X, [1, 1])]
)
def test_an_argument_of_the_wrong_kind_names_the_operator(mistake):
    with pytest.raises(InvalidProgram, match=r"^(relu|reshape|pad): "):
        mistake()


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < operator_tables.NEWEST_OPSET, reason="this onnx is too old")
def test_the_docs_are_current():
    assert operator_tables.PAGE.read_text("utf-8") == operator_tables.page(), "run python -m docs.operator_tables"


def run(define, *arrays, target="interp"):
    """Through a graph's text, so that every argument is shown to survive that."""
    inputs = [te.placeholder(x.shape, x.dtype, f"x{n}") for n, x in enumerate(arrays)]
    graph = refcomp.Graph.of(inputs, define(*inputs))
    assert refcomp.parse(str(graph)) == graph
    return refcomp.build(graph, target)(*arrays)


@pytest.mark.parametrize("target", ["interp", "cpu"])
@pytest.mark.parametrize(
    "define",
    [
        ops.gather,
        ops.gather_elements,
        ops.gather_nd,
        lambda x, at: ops.scatter_elements(x, at, at.astype(x.dtype)),
        lambda x, at: ops.scatter_nd(x, at, ops.full((2, 4), 1)),
    ],
)
def test_an_index_out_of_range_traps(define, target):
    inputs = [te.placeholder((3, 4), name="x"), te.placeholder((2, 1), "int64", "at")]
    kernel, x = refcomp.build(refcomp.Graph.of(inputs, define(*inputs)), target), np.ones((3, 4), "float32")
    for index in (3, -4, 2**62, -(2**63)):
        with pytest.raises(Trap):
            kernel(x, np.array([[0], [index]]))
    assert kernel(x, np.array([[2], [-3]])).any()


@pytest.mark.parametrize("target", ["interp", "cpu"])
@pytest.mark.parametrize(("length", "count"), [(1, 1), (2, 1), (13, 13), (64, 3)])
def test_sorting_is_stable_with_nan_largest(length, count, target):
    x = RNG.choice([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan], (length, 3)).astype("float32")
    up, down = run(lambda x: [ops.argsort(x, 0, count), ops.argsort(x, 0, count, True)], x, target=target)
    np.testing.assert_array_equal(up, np.argsort(x, 0, kind="stable")[:count])
    ranks = np.nan_to_num(x, nan=9, posinf=8, neginf=-8)
    np.testing.assert_array_equal(down, np.argsort(-ranks, 0, kind="stable")[:count])


def test_one_sorting_graph_serves_every_length():
    x = te.placeholder((te.var("n", bound=100),), "int32")
    kernel = refcomp.build(refcomp.Graph.of([x], ops.argsort(x)), "interp")
    for length in (0, 1, 2, 3, 17, 32, 33, 100):
        values = RNG.integers(0, 9, length).astype("int32")
        np.testing.assert_array_equal(kernel(values), np.argsort(values, kind="stable"))


@pytest.mark.parametrize("length", [1, 6, 7])
def test_fourier_transforms(length):
    x = RNG.normal(size=(5, 2))
    signal = x[:, 0] + 1j * x[:, 1]
    got = run(
        lambda x: [ops.fourier(x, 0, length), ops.fourier(x, 0, length, True), ops.fourier(x, 0, length, True, True)], x
    )
    for parts, transform in zip(got, (np.fft.fft, np.fft.ifft, np.fft.irfft), strict=True):
        np.testing.assert_allclose(parts @ [1, 1j][: parts.shape[1]], transform(signal, length), atol=1e-13)


def test_determinants_of_singular_and_permuted_matrices():
    x = np.array([[[0, 0, 2], [0, 3, 0], [5, 0, 0]], [[1, 2, 3], [2, 4, 6], [0, 0, 1]], np.zeros((3, 3))])
    np.testing.assert_array_equal(run(ops.determinant, x), [-30, 0, 0])


def test_half_precision_softmax_survives_a_sum_beyond_its_range():
    x = np.zeros((2, 300, 300), "float16")
    np.testing.assert_array_equal(run(lambda x: ops.softmax(x, (1, 2)), x, target="cpu"), x + np.float16(1 / 90_000))


def test_a_transposed_convolution_keeps_an_infinity_to_its_own_window():
    x, w = np.array([[[np.inf], [1], [2]]], "float32"), np.ones((2, 1, 1), "float32")
    got = run(lambda x, w: ops.conv_transpose(x, w, [3]), x, w)
    np.testing.assert_array_equal(got.ravel(), [np.inf, np.inf, 0, 1, 1, 0, 2, 2])


def test_a_recurrent_network_carries_its_state():
    x = np.arange(1, 5, dtype="float32").reshape(4, 1, 1)
    weights = [ops.constant(value, "float32") for value in ([[1]], [0], [[2]], [0])]
    states, last = run(lambda x: ops.recurrent("rnn", x, weights, [ops.full((1, 1), 0)], [["relu"]]), x)
    assert (states.ravel().tolist(), last.item()) == ([1, 4, 11, 26], 26)
