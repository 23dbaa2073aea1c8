"""The operators through the Python API: what their conformance cases cannot say, and the readers' checks."""

import numpy as np
import onnx
import pytest

import refcomp
from conformance.runner import all_cases
from docs import operator_tables
from refcomp import InvalidProgram, Trap, ops, te
from refcomp.onnx import InferenceSession

RNG = np.random.default_rng(0)


def node(text, inputs="float[1,2,3,3] x", opset=22):
    """Runs one ONNX node on zeros."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> g ({inputs}) => (float y) {{ {text} }}'
    )
    session = InferenceSession(model, target="interp")
    session.run(None, {port.name: np.zeros(port.shape, "float32") for port in session.get_inputs()})


X = te.placeholder((3, 4))
SCALES = "s = Constant<value = float[4] {1, 1, 2, 2}>()"
BREAKS = {
    "activation.1": lambda: node('y = com.microsoft.FusedConv<activation = "Sin">(x, x)'),
    "blocks.1": lambda: node("y = com.microsoft.MatMulNBits<K = 4, N = 4, block_size = 16>(x, x, x)"),
    "mask.1": lambda: node("y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x, , x)"),
    "AffineGrid.1": lambda: node("size = Shape(x) y = AffineGrid(x, size)"),
    "Attention.1": lambda: node("y = Attention(x, x, x)", "float[1,2,4] x", 23),
    "Attention.2": lambda: node("y = Attention(x, x, x, , x)", opset=23),
    "Attention.3": lambda: node("y = Attention<qk_matmul_output_mode = 4>(x, x, x)", opset=23),
    "batch_norm.1": lambda: node("y, a, b, c, d = BatchNormalization(x, p, p, p, p)", "float[1,2] x, float[2] p", 9),
    "constant.1": lambda: node('y = Constant<value_string = "a">()'),
    "loss.1": lambda: node('y = NegativeLogLikelihoodLoss<reduction = "max">(x, x)'),
    "loss.2": lambda: node("y = SoftmaxCrossEntropyLoss(x, x)"),
    "dft.1": lambda: node("y = DFT<inverse = 1>(x)", "float[1,4,2] x"),
    "conv.2": lambda: node("y = Conv<kernel_shape = [9, 9]>(x, x)"),
    "conv.3": lambda: node("b = Constant<value = float[7] {1, 2, 3, 4, 5, 6, 7}>() y = Conv(x, x, b)"),
    "step.1": lambda: node("z = Constant<value = int64[1] {0}>() y = Slice(x, z, z, z, z)"),
    "window.5": lambda: node("y = MaxPool<kernel_shape = [2, 2], pads = [1, 1]>(x)"),
    "dropout.1": lambda: node("on = Constant<value = bool {1}>() r = Cast<to = 1>(on) y = Dropout(x, r, on)"),
    "multinomial.1": lambda: node("y = Multinomial(x)"),
    "resize.1": lambda: node(SCALES + 'y = Resize<coordinate_transformation_mode = "middle">(x, , s)'),
    "resize.2": lambda: node("y = Resize(x)"),
    "window.4": lambda: node('y = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME">(x)'),
    "window.6": lambda: node('y = Conv<auto_pad = "VALID", pads = [1, 1, 1, 1]>(x, x)'),
    "split.2": lambda: node("y = Split<axis = 2, num_outputs = 2>(x)"),
    "quantize.2": lambda: node("z = Cast<to = 3>(x) y = QuantizeLinear<output_dtype = 2>(x, x, z)"),
    "recurrent.3": lambda: node("y = RNN<hidden_size = 99>(x, x, x)"),
}


@pytest.mark.parametrize("rule", sorted(operator_tables.checks().keys() - {x.get("breaks") for _, x in all_cases()}))
def test_each_check_can_be_broken(rule):
    assert rule in BREAKS, "an operator's check needs a conformance case that `breaks` it, and a reader's a row here"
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


def test_one_sorting_graph_serves_every_length():
    x = te.placeholder((te.var("n", bound=100),), "int32")
    kernel = refcomp.build(refcomp.Graph.of([x], ops.argsort(x)), "interp")
    for length in (0, 1, 2, 3, 17, 32, 33, 100):
        values = RNG.integers(0, 9, length).astype("int32")
        np.testing.assert_array_equal(kernel(values), np.argsort(values, kind="stable"))


def test_half_precision_softmax_survives_a_sum_beyond_its_range():
    """Too long a sum for a conformance case, which the interpreter would replay at every step."""
    x, zeros = te.placeholder((2, 300, 300), "float16"), np.zeros((2, 300, 300), "float16")
    kernel = refcomp.build(refcomp.Graph.of([x], ops.softmax(x, (1, 2))))
    np.testing.assert_array_equal(kernel(zeros), zeros + np.float16(1 / 90_000))
