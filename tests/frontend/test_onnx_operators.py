"""What onnx's node tests leave out, against onnxruntime: old opsets, rare attributes and empty tensors.

A case is an opset, the inputs, and nodes in ONNX's text form. The outputs are the names that start with y.
"""

import itertools
import re

import numpy as np
import onnx
import pytest

import refcomp
from refcomp.onnx import InferenceSession

onnxruntime = pytest.importorskip("onnxruntime")


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


def floats(name, *values):
    return f"{name} = Constant<value = float[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


IMAGE, CUBE = "float[2,4,5,7] x", "float[3,4,5] x"
ACTIVATIONS = ("Elu<alpha = 0.5>", "Selu", "HardSigmoid<beta = 0.4>", "Softsign", "Softplus", "LeakyRelu<alpha = 0.3>")
OLD_OPSETS = [
    *((7, CUBE, f"y = {node}(x)") for node in ACTIVATIONS),
    *((7, CUBE, f"y = {node}(x)") for node in ("Softmax", "LogSoftmax<axis = 0>", "Hardmax", "Flatten<axis = 2>")),
    *((n, CUBE, f"y = Reduce{kind}<axes = [0, 2]>(x)") for n in (7, 12) for kind in ("Sum", "Mean", "L2", "LogSumExp")),
    (13, CUBE, "y = ReduceMax<axes = [-1], keepdims = 0>(x) y1 = ReduceProd<axes = [1]>(x) y2 = ReduceL1(x)"),
    (7, CUBE, "y = Clip<min = -0.5, max = 0.25>(x) y1 = Clip<max = 0.0>(x) y2 = ArgMax<axis = 1>(x)"),
    (7, CUBE, "y = Pad<pads = [0, 1, -2, 1, 0, 2], value = 1.5>(x)"),
    (
        7,
        CUBE,
        'y = Pad<pads = [0, 3, 1, 2, 0, 4], mode = "reflect">(x) y1 = Pad<pads = [0, 3, 1, 2, 0, 4], mode = "edge">(x)',
    ),
    (7, CUBE, "y = Slice<starts = [1, -3], ends = [100, -1], axes = [0, 2]>(x)"),
    (7, CUBE, "y, y1 = Split<axis = 2, split = [1, 4]>(x) y2, y3 = Split<axis = 1>(x)"),
    (7, CUBE, "y = Unsqueeze<axes = [4, 0]>(x) y1 = Squeeze<axes = [0]>(y) y2 = Squeeze(y)"),
    (7, CUBE, "y, y1 = TopK<k = 3, axis = 1>(x)"),
    (7, CUBE, floats("two", 2) + floats("three", 3) + "y = Pow(x, two) y1 = Pow(x, three)"),
    (7, CUBE, "y = Dropout<ratio = 0.3>(x)"),
    (7, "float[3,4] x, float[5,4] w, float[5] c", "y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(x, w, c)"),
    (7, f"{CUBE}, float[4,5] p", "v = Abs(p) y = BatchNormalization<spatial = 0>(x, p, v, p, v)"),
    (9, f"{IMAGE}, float[4] p", "v = Abs(p) y = BatchNormalization<epsilon = 0.1>(x, p, v, p, v)"),
    (7, f"{IMAGE}, float[4] p", "y = InstanceNormalization(x, p, p) y1 = LRN<size = 3>(x) y2 = LpNormalization(x)"),
    (9, IMAGE, "y = MeanVarianceNormalization(x) y1 = Shrink<bias = 0.5>(x) y2 = IsNaN(x) y3 = Sign(x)"),
    (10, IMAGE, "y = ThresholdedRelu<alpha = 0.5>(x) y1 = GlobalLpPool<p = 3>(x)"),
    (7, "float[2,4,6,4] x", "y = SpaceToDepth<blocksize = 2>(x) y1 = DepthToSpace<blocksize = 2>(x)"),
    (9, CUBE, "i = ArgMax<axis = 1>(x) u = ReduceSum<axes = [1]>(x) y = Scatter<axis = 1>(x, i, u)"),
    (
        7,
        IMAGE,
        "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x) y1 = Upsample<scales = [1.0, 1.0, 2.0, 3.0], "
        'mode = "linear">(x)',
    ),
    (9, IMAGE, floats("s", 1, 1, 2.5, 2) + 'y = Upsample(x, s) y1 = Upsample<mode = "linear">(x, s)'),
    (10, IMAGE, floats("s", 1, 1, 0.6, 1.7) + 'y = Resize(x, s) y1 = Resize<mode = "linear">(x, s)'),
    (
        11,
        IMAGE,
        floats("s", 1, 1, 0.6, 1.7)
        + floats("e")
        + 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, e, s)',
    ),
    (11, IMAGE, ints("s", 2, 4, 9, 3) + floats("e") + 'y = Resize<mode = "cubic">(x, e, e, s)'),
    (
        10,
        f"{IMAGE}, float[3,4] r",
        "a = Abs(r) " + ints("i", 1, 0, 1) + "y = RoiAlign<spatial_scale = 3.0, output_height = 2>(x, a, i)",
    ),
    (17, "float[2,6,5,1] x", "y = DFT(x) y1 = DFT<axis = 2, onesided = 1>(x)"),
    (18, f"{IMAGE}, float[2] p", "y = GroupNormalization<num_groups = 2>(x, p, p)"),
]
TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
FILTERS = (
    'nearest_mode = "ceil"',
    'nearest_mode = "round_prefer_ceil"',
    'mode = "linear"',
    'mode = "linear", antialias = 1',
)
FILTERS += ('mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5',)
DOUBLED = "s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, two) l = Floor(m) i = Cast<to = 7>(l) y = Resize(x, , , i)"
RESAMPLING = [
    (18, IMAGE, floats("two", 1, 1, 2, 2) + DOUBLED),
    *(
        (19, IMAGE, f'{target} y = Resize<{mode}, coordinate_transformation_mode = "{transform}">(x, , {gap} s)')
        for mode, transform in itertools.product(FILTERS, TRANSFORMS)
        for target, gap in ((floats("s", 1, 1, 0.7, 2.3), ""), (ints("s", 2, 4, 11, 1), ","))
    ),
    *(
        (
            opset,
            f"{IMAGE}, float[2,3,6,2] g",
            f'y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {n}>(x, g)',
        )
        for opset, mode in ((16, "nearest"), (16, "bilinear"), (20, "cubic"))
        for padding, n in itertools.product(("zeros", "border", "reflection"), (0, 1))
    ),
    *(
        (
            16,
            f"{IMAGE}, float[3,2] r",
            "a = Abs(r) b = Add(a, a) c = Concat<axis = 1>(r, b)"
            + ints("i", 1, 0, 1)
            + f'y = RoiAlign<mode = "{mode}", sampling_ratio = {n}, spatial_scale = 3.0, output_width = 3>(x, c, i)',
        )
        for mode, n in itertools.product(("avg", "max"), (0, 2))
    ),
]
WINDOWS = [
    *(
        (
            11,
            f"{IMAGE}, float[4,3,2,3] w, float[6] b",
            f"y = ConvTranspose<group = 2, strides = [2, 3], {more}>(x, w, b)",
        )
        for more in (
            'auto_pad = "SAME_UPPER"',
            'auto_pad = "SAME_LOWER"',
            'auto_pad = "VALID"',
            "output_shape = [9, 20]",
            "output_padding = [1, 2], dilations = [3, 1]",
        )
    ),
    *(
        (
            11,
            f"{IMAGE}, float[6,2,2,4] w",
            f'y = Conv<group = 2, strides = [2, 3], auto_pad = "{pad}">(x, w) '
            f'y1 = AveragePool<kernel_shape = [2, 4], strides = [2, 2], auto_pad = "{pad}">(x)',
        )
        for pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    (12, IMAGE, 'y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID", ceil_mode = 1>(x)'),
    (12, IMAGE, "y, y1 = MaxPool<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 0, 1], storage_order = 1>(x)"),
    (
        12,
        IMAGE,
        "m, i = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x) y = MaxUnpool<kernel_shape = [3, 3], "
        "strides = [2, 2]>(m, i)",
    ),
    (18, IMAGE, "y = LpPool<kernel_shape = [2, 3], strides = [2, 3], p = 3, ceil_mode = 1>(x)"),
    (19, IMAGE, "y = AveragePool<kernel_shape = [2, 3], strides = [2, 3], ceil_mode = 1, count_include_pad = 1>(x)"),
    (
        22,
        f"{IMAGE}, float[6,2,2,2] w, float[2,16,2,6] o, float[2,8,2,6] m",
        "y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2], pads = [0, 1, 0, "
        "0]>(x, w, o, , m)",
    ),
]
LENGTHS = "n = Constant<value = int32[3] {5, 1, 3}>()\n"
RECURRENT = [
    (
        opset,
        f"float[5,3,2] x, float[2,{4 * gates},2] w, float[2,{4 * gates},4] r, float[2,{8 * gates}] b, "
        f"float[2,3,4] h, float[2,12] p",
        LENGTHS + f'{"y, y1, y2" if gates == 4 else "y, y1"} = {cell}<hidden_size = 4, direction = "bidirectional", '
        f"{more}>(x, w, r, b, n, h{', h, p' * (gates == 4)})",
    )
    for opset, cell, gates, more in (
        (7, "RNN", 1, 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]'),
        (
            14,
            "RNN",
            1,
            'activations = ["ScaledTanh", "Affine"], activation_alpha = [0.5, 0.2], activation_beta = [2.0, '
            "0.1], clip = 1.5",
        ),
        (7, "GRU", 3, "linear_before_reset = 1"),
        (
            14,
            "GRU",
            3,
            'activations = ["HardSigmoid", "Softsign", "Sigmoid", "Elu"], activation_alpha = [0.3, 0.9], '
            "activation_beta = [0.4], clip = 2.0",
        ),
        (7, "LSTM", 4, "input_forget = 1"),
        (14, "LSTM", 4, "clip = 0.8"),
    )
]
SELECTION = [
    *(
        (11, "int32[3,37,2] x", ints("k", k) + f"y, y1 = TopK<axis = 1, largest = {up}>(x, k)")
        for k in (0, 1, 5, 37)
        for up in (0, 1)
    ),
    *(
        (11, "int64[23,2] x", f"y, y1, y2, y3 = Unique<{axis} sorted = {up}>(x)")
        for axis in ("", "axis = 0,", "axis = 1,")
        for up in (0, 1)
    ),
    (13, "int32[3,1,4] x", "y = NonZero(x) z = Sub(x, x) y1 = NonZero(z)"),
    (11, f"{CUBE}, int32[3] c", "m = Cast<to = 9>(c) y = Compress<axis = -1>(x, m) y1 = Compress(x, m)"),
    (14, "int64[3,4,5] x", "a = Constant<value = int32 {-2}>() y = CumSum<exclusive = 1, reverse = 1>(x, a)"),
    (11, "float[2,3,5,5] x", "y = Det(x)"),
    *(
        (
            11,
            "float[2,19,4] b, float[2,3,19] s",
            ints("n", most) + floats("o", 0.1) + floats("t", least) + "y = NonMaxSuppression(b, s, n, o, t)",
        )
        for most, least in ((3, -9), (2**63 - 1, 0.2), (0, 0), (5, 99))
    ),
    *(
        (18, f"{CUBE}, float[2,7,5] u, int64[2,7,5] i", f'y = ScatterElements<axis = 1, reduction = "{how}">(x, i, u)')
        for how in ("add", "mul", "min", "max")
    ),
    (
        11,
        f"{CUBE}, float[3,4,5] z",
        ints("p", 0) + "s = SplitToSequence<axis = 1, keepdims = 0>(x) e = SequenceErase(s) t = SequenceAt(e, p) "
        "u = SequenceInsert(e, t) y = ConcatFromSequence<axis = -1, new_axis = 1>(u)",
    ),
]
EMPTY = [
    (11, "float[1,0,4] b, float[1,3,0] s", ints("n", 3) + "y = NonMaxSuppression(b, s, n)"),
    (16, f"{IMAGE}, float[0,4] r, int64[0] i", "y = RoiAlign<output_height = 2>(x, r, i)"),
    (
        18,
        "float[2,0,3] x",
        "y = Softmax(x) y1 = ReduceLogSumExp(x) y2 = Transpose(x) y3 = NonZero(x) y4 = Concat<axis = 1>(x, x)",
    ),
    (
        18,
        "float[2,0,3] x",
        "a = Constant<value = int64 {1}>() y = CumSum(x, a) " + ints("k", 2) + "y1, y2 = TopK(x, k)",
    ),
    (18, "float[2,0,3] x", ints("p", 0, 1, 0, 0, 1, 0) + "y = Pad(x, p) " + ints("r", 2, 3, 0) + "y1 = Tile(x, r)"),
    (18, "float[0] x", "y, y1, y2, y3 = Unique(x)"),
    (18, f"{CUBE}, int64[0,2] i, float[0,5] u", "y = ScatterND(x, i, u) y1 = GatherND(x, i)"),
]
SCALES = floats("s", 0.05) + floats("t", 0.0213, 0.0107, 0.0431, 0.0319) + "z = Constant<value = uint8 {120}>()\n"
SCALES += "o = Constant<value = int8[4] {0, 0, 0, 0}>() q = QuantizeLinear(x, s, z)\n"
QUANTISED = [
    (
        13,
        f"{IMAGE}, int8[4,2,3,3] w, int32[4] b",
        SCALES + "y = QLinearConv<group = 2, pads = [1, 0, 2, 1]>(q, s, z, w, t, o, s, z, b)",
    ),
    (13, f"{IMAGE}, int8[7,4] w", SCALES + "y = QLinearMatMul(q, s, z, w, t, o, s, z)"),
    (13, f"{IMAGE}, int8[7,4] w, int8[4] c", SCALES + "y = MatMulInteger(q, w, z, c)"),
    (13, f"{IMAGE}, uint8[3,4,2,2] w", SCALES + "y = ConvInteger<pads = [1, 0, 2, 1], strides = [2, 1]>(q, w, z, z)"),
    (
        13,
        f"{IMAGE}, int8[4,4,3,3] w, int32[4] b",
        SCALES + "a = DequantizeLinear(q, s, z) k = DequantizeLinear<axis = 0>(w, t, o) u = Mul(s, t) "
        "c = DequantizeLinear<axis = 0>(b, u) d = Conv(a, k, c) e = QuantizeLinear(d, s, z) "
        "y = DequantizeLinear(e, s, z)",
    ),
    (21, "int8[4,7] x, float[4,3] s, int8[4,3] z", "y = DequantizeLinear<block_size = 3>(x, s, z)"),
    (11, IMAGE, "y, y1, y2 = DynamicQuantizeLinear(x)"),
]
CASES = QUANTISED + OLD_OPSETS + RESAMPLING + WINDOWS + RECURRENT + SELECTION + EMPTY


def load(opset, inputs, nodes):
    """A case's model and seeded inputs."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> case ({inputs}) => () {{ {nodes} }}'
    )
    model.graph.output.extend(
        onnx.ValueInfoProto(name=y) for node in model.graph.node for y in node.output if y[0] == "y"
    )
    rng, feeds = np.random.default_rng(0), {}
    for port in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        shape = [n.dim_value for n in port.type.tensor_type.shape.dim]
        feeds[port.name] = (rng.normal(size=shape) if dtype.kind == "f" else rng.integers(-2, 3, shape)).astype(dtype)
    return model, feeds


def label(case):
    return f"{case[0]}-{'-'.join(name for name in re.findall('= ([A-Z][A-Za-z0-9]+)', case[2]) if name != 'Constant')}"


def compare(model, feeds, target="interp"):
    want = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    session = InferenceSession(model, target=target)
    for ours, theirs in zip(session.run(None, feeds), want, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)
    return session


@pytest.mark.parametrize("case", CASES, ids=label)
def test_the_answer_is_onnxruntimes(case):
    compare(*load(*case))


@pytest.mark.parametrize(
    ("target", "activations", "instruction"),
    [("cortex-m4", "uint8", "smlad"), ("aarch64", "int8", "sdot"), ("cpu", "uint8", "")],
)
@pytest.mark.parametrize(
    ("shapes", "node"),
    [
        (("1,3,5,5", "4,3,3,3"), "QLinearConv<pads = [1, 0, 2, 1]>(x, s, z, w, t, o, s, z)"),
        (("1,4,5,5", "4,4,1,1"), "ConvInteger(x, w, z)"),
        (("7,33", "33,4"), "QLinearMatMul(x, s, z, w, t, o, s, z)"),
        (("2,3,9", "9,4"), "MatMulInteger(x, w, z)"),
    ],
)
def test_a_quantised_product_uses_the_instructions_for_small_integers(shapes, node, target, activations, instruction):
    constants = SCALES.partition("q =")[0].replace("uint8", activations)
    model, feeds = load(13, f"{activations}[{shapes[0]}] x, int8[{shapes[1]}] w", f"{constants} y = {node}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop("w") * 3, model.graph.input.pop().name))
    session = compare(model, feeds, target)
    assert instruction in session.kernel.source


def test_a_matrix_may_have_a_zero_point_for_each_row():
    """onnxruntime lacks this."""
    nodes = "y = MatMulInteger(a, b, p, q) y1 = MatMulInteger(a, v, p)"
    model, feeds = load(13, "uint8[3,5] a, int8[5,4] b, uint8[3] p, int8[4] q, int8[5] v", nodes)
    a, b, p, q, v = (x.astype(int) for x in feeds.values())
    y, y1 = InferenceSession(model, target="interp").run(None, feeds)
    assert (y == (a - p[:, None]) @ (b - q)).all() and (y1 == (a - p[:, None]) @ v).all()


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("Neg<axis = 1>(x)", "Neg 'y': it has no attribute axis in opset 18"),
        ("Conv<stride = 2>(x, x)", "Conv 'y': it has no attribute stride in opset 18"),
        ("MaxPool(x)", "MaxPool 'y': it needs the attribute kernel_shape"),
        ("Conv(x, x, x, x, x, x)", "Conv 'y': it cannot take 6 inputs"),
    ],
)
def test_a_node_that_breaks_its_schema(node, complaint):
    with pytest.raises(refcomp.InvalidProgram, match=f"^{complaint}$"):
        InferenceSession(load(18, IMAGE, f"y = {node}")[0], target="interp")


def test_resized_integers_are_rounded_once():
    model, _ = load(19, "uint8[2,2] x", floats("s", 2, 2) + 'y = Resize<mode = "linear">(x, , s)')
    (got,) = InferenceSession(model, target="interp").run(None, {"x": np.array([[0, 0], [2, 253]], "uint8")})
    weights = np.array([[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]])
    np.testing.assert_array_equal(got, np.rint(weights @ [[0, 0], [2, 253]] @ weights.T).astype("uint8"), strict=True)


@pytest.mark.parametrize("case", [RESAMPLING[0], *CASES[::4]], ids=label)
def test_so_it_is_with_every_dimension_open(case):
    model, feeds = load(*case)
    for dim in (dim for port in model.graph.input for dim in port.type.tensor_type.shape.dim):
        dim.ClearField("dim_value")
    compare(model, feeds)
