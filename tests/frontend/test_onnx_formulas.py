"""Shapes that are formulas of a named dimension: one build serves a whole range, and gives onnxruntime's values."""

import numpy as np
import onnx
import pytest

import refcomp
from refcomp.frontend.onnx import read
from refcomp.onnx import InferenceSession

onnxruntime = pytest.importorskip("onnxruntime")
END = 2**63 - 1
HEADER = '<ir_version: 8, opset_import: ["" : 18]>'


def ints(**values):
    return " ".join(f"{name} = Constant<value_ints = {list(value)}>()" for name, value in values.items())


def sliced(start, end, step=1):
    return f"{ints(s=[start], e=[end], a=[2], k=[step])} y = Slice(x, s, e, a, k)"


LENGTH = "shape = Shape(x) two = Constant<value_int = 2>() n = Gather(shape, two)"
WEIGHT = "w = Constant<value = float[1, 2, 3] {1, 2, -1, 3, 0, 2}>()"
BODIES = {
    "slice to": sliced(0, 10),
    "slice from": sliced(5, END),
    "slice the last": sliced(-7, END),
    "slice the middle": sliced(3, -4, 2),
    "slice backwards": sliced(20, -15, -3),
    "slice and flatten": f"{ints(s=[5], e=[END], a=[2], f=[1, 2, -1])} t = Slice(x, s, e, a) y = Reshape(t, f)",
    "split": "a, b, c = Split<axis = 2, num_outputs = 3>(x) y = Concat<axis = 2>(b, a, c)",
    "range": f"{LENGTH} ten = Constant<value_int = 10>() y = Range(ten, n, two)",
    "range of floats": f"{LENGTH} f = Cast<to = 1>(n) h = Constant<value_float = 0.75>() y = Range(h, f, h)",
    "ceil_mode": "y = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1>(x)",
    "ceil_mode mean": "y = AveragePool<kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1>(x)",
    "same": f'{WEIGHT} y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, w)',
    "same lower": f'{WEIGHT} y = Conv<auto_pad = "SAME_LOWER", strides = [4]>(x, w)',
    "resize": 's = Constant<value_floats = [1.0, 1.0, 0.6]>() y = Resize<mode = "linear">(x, , s)',
    "resize as torch exports it": """f = Constant<value_floats = [1.0, 1.0, 1.3]>() s = Shape(x) g = Cast<to = 1>(s)
        m = Mul(g, f) r = Floor(m) sizes = Cast<to = 7>(r) y = Resize<mode = "linear">(x, , , sizes)""",
    "crop or pad": f"{ints(s=[12])} y = CenterCropPad<axes = [2]>(x, s)",
    "pad to a length": f"""{ints(z=[0] * 5, k=[12])} n = Shape<start = 2>(x) d = Sub(k, n) p = Concat<axis = 0>(z, d)
        y = Pad(x, p)""",
    "pad to a multiple": f"""{ints(z=[0] * 5, k=[7])} n = Shape<start = 2>(x) m = Neg(n) d = Mod(m, k)
        p = Concat<axis = 0>(z, d) y = Pad<mode = "edge">(x, p)""",
}


def model_of(body, inputs="float[1, 2, n] x"):
    kind = "int64" if "Range(ten" in body else "float"
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18]> f ({inputs}) => ({kind}[] y) {{ {body} }}'
    )


def compare(model, target, shapes):
    ours, theirs = InferenceSession(model, target=target), onnxruntime.InferenceSession(model.SerializeToString())
    random = np.random.default_rng(0)
    for each in shapes:
        feeds = {name: random.integers(-9, 9, shape).astype("float32") for name, shape in each.items()}
        np.testing.assert_allclose(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=1e-4, strict=True)
    return ours.kernel


@pytest.mark.parametrize("name", BODIES)
def test_one_build_serves_a_range_without_guards(name):
    lengths = [n for n in range(2, 33) if name != "split" or n not in (2, 4)]  # onnxruntime refuses an empty part
    kernel = compare(model_of(BODIES[name]), "cpu", [{"x": (1, 2, n)} for n in lengths])
    assert kernel.compiled == 1
    assert "out of bounds" not in str(kernel.program)


@pytest.mark.parametrize("name", [name for name in BODIES if "resize" not in name and "floats" not in name])
def test_the_formulas_are_proved_for_every_size_and_parse_back(name):
    graph = read(model_of(BODIES[name]))
    (size,) = graph.sizes
    assert (size.least, size.bound) == (1, 2**31 - 1)
    assert refcomp.parse(str(graph)) == graph


def test_an_index_from_the_data_does_have_a_guard():
    model = model_of("i = Cast<to = 7>(z) y = Gather(x, i)", "float[n] x, float[m] z")
    assert "out of bounds" in str(compare(model, "cpu", [{"x": 9, "z": 3}]).program)


def test_a_clamp_that_the_range_settles_leaves_no_formula():
    body = f"{ints(s=[0], t=range(100))} n = Shape<start = 2>(x) p = Slice(t, s, n) f = Cast<to = 1>(p) y = Add(x, f)"
    graph = read(model_of(body))
    assert graph.sizes[0].bound == 100 and "min" not in str(graph)


def test_a_clamped_size_may_equal_another():
    model = model_of(f"{ints(s=[0], e=[10])} t = Slice(x, s, e) y = Add(t, z)", "float[n] x, float[m] z")
    assert compare(model, "interp", [{"x": n, "z": min(n, 10)} for n in range(2, 20)]).compiled == 2


@pytest.mark.parametrize(
    "body",
    [
        "y = SpaceToDepth<blocksize = 4>(x)",
        f"{ints(s=[1, -1, 4, 2])} y = Reshape(x, s)",
        """down = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(x)
        s = Constant<value_floats = [1.0, 1.0, 4.0, 4.0]>()
        up = Resize(down, , s) y = Concat<axis = 1>(x, up)""",
    ],
    ids=["blocks", "patches", "skip connection"],
)
def test_sizes_that_must_be_multiples_share_a_build(body):
    sides = [(h, w) for h in range(8, 33, 4) for w in (8, 20, 32)]
    kernel = compare(model_of(body, "float[1, 2, h, w] x"), "cpu", [{"x": (1, 2, *side)} for side in sides])
    assert kernel.compiled == 1
    with pytest.raises(refcomp.InvalidProgram):
        kernel(np.zeros((1, 2, 9, 9), "float32"))


def test_a_slice_that_turns_out_empty_has_no_largest_element():
    session = InferenceSession(model_of(f"{ints(s=[5], e=[END])} t = Slice(x, s, e) y = ArgMax(t)", "float[n] x"))
    assert session.run(None, {"x": np.arange(9, dtype="float32")})[0] == 3
    with pytest.raises(refcomp.InvalidProgram, match="is empty"):
        session.run(None, {"x": np.zeros(4, "float32")})
