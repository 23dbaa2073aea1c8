"""Corners of ONNX's operator definitions and of its IR. Each expected value is worked out from their text."""

import numpy as np
import onnx
import pytest

import refcomp
from refcomp.onnx import InferenceSession
from tests.frontend.test_onnx_operators import floats, ints, load

LARGEST = float(np.finfo("float32").max)
SQUARE = [[1, 2], [3, 4]]
TWICE = "n = Constant<value = int64 {2}>() t = Constant<value = bool {1}>()"
ANSWERS = {
    "clip's ends default to the largest numbers": (
        (13, "float[3] x, float m", "y = Clip(x) y1 = Clip(x, m)"),
        {"x": [np.inf, -np.inf, 1], "m": 0},
        [[LARGEST, -LARGEST, 1], [LARGEST, 0, 1]],
    ),
    "so they did as attributes": ((7, "float[2] x", "y = Clip<min = 0.0>(x)"), {"x": [np.inf, -1]}, [[LARGEST, 0]]),
    "clip keeps a scalar's rank": ((13, "float x, float[1] m", "y = Clip(x, m)"), {"x": 1, "m": [2]}, [2]),
    "negative classes were off before opset 11": (
        (9, "int64[2] x", ints("d", 2) + floats("v", 0, 1) + "y = OneHot(x, d, v)"),
        {"x": [-1, 1]},
        [[[0, 0], [0, 1]]],
    ),
    "a slope went by channel before opset 7": (
        (6, "float[1,2,2] x, float[2] s", "y = PRelu(x, s)"),
        {"x": [[[-1, -1], [-1, 1]]], "s": [2, 3]},
        [[[[-2, -2], [-3, 1]]]],
    ),
    "dropout had a test mode": ((6, "float[1] x", "y = Dropout<is_test = 1>(x)"), {"x": [3]}, [[3]]),
    "shrink compares integers with real bounds": (
        (9, "uint8[4] x", "y = Shrink<lambd = 1.5, bias = 0.5>(x)"),
        {"x": [0, 1, 2, 9]},
        [[0, 0, 1, 8]],
    ),
    "the farthest diagonal": (
        (
            14,
            "float[2,2] x",
            f"k = Constant<value = int64 {{{2**63 - 1}}}>() y = Trilu<upper = 0>(x, k) y1 = Trilu(x, k)",
        ),
        {"x": SQUARE},
        [SQUARE, [[0, 0], [0, 0]]],
    ),
    "the mean of uint64": ((13, "uint64[2] x", "y = ReduceMean(x)"), {"x": [2**63, 2]}, [[2**62 + 1]]),
    "a centred crop and pad, by int32": (
        (18, "float[4,1] x", "s = Constant<value = int32[2] {1, 4}>() y = CenterCropPad(x, s)"),
        {"x": [[1], [2], [3], [4]]},
        [[[0, 2, 0, 0]]],
    ),
    "an int32 scale": (
        (23, "int32[3] x, int32 s", "y = QuantizeLinear(x, s)"),
        {"x": [3, 5, 1000], "s": 2},
        [[2, 2, 255]],
    ),
    "overlapping blocks of bool are joined by or": (
        (18, "bool[1,2,2] x", ints("image", 1, 3) + ints("block", 1, 2) + "y = Col2Im(x, image, block)"),
        {"x": [[[1, 1], [1, 0]]]},
        [[[[[True, True, False]]]]],
    ),
    "the hardmax of nothing": ((11, "float[1,0,2] x", "y = Hardmax(x)"), {"x": np.zeros((1, 0, 2))}, [[[]]]),
    "pads that say what auto_pad does": (
        (13, "float[1,1,2] x", 'y = MaxPool<kernel_shape = [2], auto_pad = "SAME_LOWER", pads = [1, 0]>(x)'),
        {"x": [[[1, 2]]]},
        [[[[1, 2]]]],
    ),
    "a mapped graph sees the names around it": (
        (
            17,
            "float[1] x, float[1] k",
            "s = SequenceConstruct(x, k) y = SequenceMap<body = b (e, f) => (o) { p = Add(e, k) o = Mul(p, f) }>(s, x)",
        ),
        {"x": [2], "k": [10]},
        [[[24], [40]]],
    ),
    "before IR 4 a loop's initializers were inputs too": (
        (
            9,
            "float[1] x",
            TWICE
            + "y = Loop<body = b (int64 i, bool c, float[1] a, float[1] w = {3}) => (c, o) { o = Add(a, w) }>(n, t, x)"
            "y1 = Scan<num_scan_inputs = 1, body = b (float a, float w = {5}) => (o) { o = Add(a, w) }>(x)",
        ),
        {"x": [1]},
        [[7], [6]],
    ),
    "a tool's own attributes": ((13, "float[1] x", "y = Neg<__note = 1>(x)"), {"x": [1]}, [[-1]]),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_answer_is_the_specifications(name):
    case, values, wanted = ANSWERS[name]
    model, feeds = load(*case)
    results = InferenceSession(model, target="interp").run(
        None, {x: np.array(values[x], feeds[x].dtype) for x in feeds}
    )
    assert [np.asarray(y).tolist() for y in results] == wanted


IMAGE = "float[1,1,4,4] x"


@pytest.mark.parametrize(
    ("opset", "inputs", "nodes", "complaint"),
    [
        (
            10,
            IMAGE,
            floats("s", 1, 1, 2, 2) + 'y = Resize<nearest_mode = "ceil">(x, s)',
            "no attribute nearest_mode in",
        ),
        (13, IMAGE, "y = Split<axes = 1>(x)", "no attribute axes in opset 13"),
        (13, IMAGE, "y = If<then_branch = a () => (x) {}>(x)", "needs the attribute else_branch"),
        (
            17,
            IMAGE,
            "a = SequenceConstruct(x) b = SequenceEmpty() y = SequenceMap<body = g (e, f) => (e) {}>(a, b)",
            "the sequences differ in length",
        ),
        (13, IMAGE, "y, y1 = Neg(x)", "cannot give 2 outputs"),
        (13, IMAGE, "y = Neg(x) y = Abs(x)", "two nodes define 'y'"),
        (6, IMAGE, "y = Add<broadcast = 1>(x, x)", "this form, from before opset 7, is not supported"),
        (13, IMAGE, ints("s", 1, 1, 2) + "y, y1 = Split<axis = 2>(x, s)", "must make its 2 outputs"),
        (13, IMAGE, 'y = ConvTranspose<auto_pad = "SAME">(x, x)', "no auto_pad is 'SAME'"),
        (22, f"{IMAGE}, float[1,32,1,1] o", "y = DeformConv<kernel_shape = [2, 2]>(x, x, o)", "kernel_shape"),
        (24, IMAGE, 'y = TensorScatter<mode = "ring">(x, x)', "not valid .'ring'"),
        (
            16,
            f"{IMAGE}, float[1,4] r, int64[1] i",
            'y = RoiAlign<coordinate_transformation_mode = "half">(x, r, i)',
            "not valid .'half'",
        ),
    ],
)
def test_an_attribute_that_cannot_be_honoured_is_refused(opset, inputs, nodes, complaint):
    with pytest.raises(refcomp.InvalidProgram, match=complaint):
        InferenceSession(load(opset, inputs, nodes)[0], target="interp")


GIVES_A_GRAPH = """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
main (float[1] x, bool c) => (y) { k = Neg(x) y = local.either<g = a () => (o) { o = Add(k, k) }>(c, x) }
<domain: "local", opset_import: ["" : 17]>
either <g> (test, OTHER) => (r) { r = If<then_branch: graph = @g, else_branch = b () => (OTHER) {}>(test) }
"""


def test_a_graph_given_to_a_function_reads_the_callers_names():
    def run(other):
        session = InferenceSession(onnx.parser.parse_model(GIVES_A_GRAPH.replace("OTHER", other)), target="interp")
        return session.run(None, {"x": [3], "c": np.array(True)})[0].tolist()

    assert run("value") == [-6]
    with pytest.raises(refcomp.InvalidProgram, match="a graph that reads 'k' is not supported"):
        run("k")


def test_external_data_may_be_a_scalar_or_empty(tmp_path):
    model, _ = load(13, "float[1] x", "a = Concat<axis = 0>(x, e) y = Add(a, s)")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (np.float32(3), np.float32([])), "se"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, location="weights")
    assert InferenceSession(tmp_path / "model.onnx", target="interp").run(None, {"x": [1]})[0].tolist() == [4]
