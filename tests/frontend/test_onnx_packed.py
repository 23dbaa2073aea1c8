"""ONNX's types of 8 bits or fewer: how they are stored, passed and refused."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from refcomp import Error, InvalidProgram
from refcomp.onnx import InferenceSession

DEPTH, WIDTH, BLOCK = 512, 384, 32  # a whole number of panels, so that none is padded


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "local" : 1]> {text}')


def layer(dtype, rows=1):
    """A product with weights in blocks, and the same weights in float32."""
    random = np.random.default_rng(0)
    codes, zeros = (random.integers(-2, 2, shape).astype(dtype) for shape in ((DEPTH, WIDTH), (DEPTH // BLOCK, WIDTH)))
    scales = np.float32(random.integers(1, 4, zeros.shape))
    model = parsed(f"""f (float[{rows}, {DEPTH}] x) => (float[{rows}, {WIDTH}] y) {{
        w = DequantizeLinear<axis = 0, block_size = {BLOCK}>(codes, scales, zeros) y = MatMul(x, w) }}""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (codes, scales, zeros), ("codes", "scales", "zeros")))
    return model, (np.float32(codes) - np.float32(zeros).repeat(BLOCK, 0)) * scales.repeat(BLOCK, 0)


def activations(rows=1):
    return np.float32(np.random.default_rng(1).integers(-4, 4, (rows, DEPTH)))


@pytest.mark.parametrize("where", ["bytes", "int32_data", "external"])
def test_weights_are_read_wherever_they_are_stored(where, tmp_path):
    model, weights = layer(ml_dtypes.int4)
    if where == "int32_data":
        model.graph.initializer[0].int32_data.extend(model.graph.initializer[0].raw_data)
        model.graph.initializer[0].ClearField("raw_data")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=where == "external")
    kernel = InferenceSession(tmp_path / "m.onnx", target="interp").kernel
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(each(activations()), activations() @ weights)


@pytest.mark.parametrize(
    ("dtype", "bits", "rows"), [(ml_dtypes.int4, 4, 1), (ml_dtypes.int2, 2, 16), (ml_dtypes.float8_e4m3fn, 8, 1)]
)
def test_weights_stay_packed_in_the_built_kernel(dtype, bits, rows):
    model, weights = layer(dtype, rows)
    kernel = InferenceSession(model).kernel
    np.testing.assert_array_equal(kernel(activations(rows)), activations(rows) @ weights)
    blocks = weights.size // BLOCK
    assert (
        sum(data.array.nbytes for _, data in kernel.program.constants)
        == (weights.size + blocks) * bits // 8 + 2 * blocks  # these scales are exact in 16 bits
    )
    assert sum(not isinstance(node.callee, str) for node in kernel.program.nodes) == 1


def test_truncated_weights_are_refused():
    model, _ = layer(ml_dtypes.int4)
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-1]
    with pytest.raises(InvalidProgram, match="'codes' is truncated or corrupt"):
        InferenceSession(model)


def test_inputs_and_outputs_are_arrays_of_ml_dtypes():
    session = InferenceSession(parsed("f (int4[n] x) => (float8e5m2[n] y) { y = Cast<to = 19>(x) }"))
    x = np.arange(-8, 8).astype(ml_dtypes.int4)
    for feed in (x, x, x, x.tolist()):  # a repeated call may take another path
        (y,) = session.run(None, {"x": feed})
        assert y.dtype == ml_dtypes.float8_e5m2 and y.tolist() == list(range(-8, 8))
    with pytest.raises(Error, match=r"x must be a NumPy array of ml_dtypes\.int4"):
        session.run(None, {"x": x.view(np.uint8)})


def test_the_zero_point_gives_its_type_through_a_reshape_and_into_a_branch():
    model = parsed("""f (float[3] x, bool c) => (float[3] y) <float one = {1}> {
        zero = Squeeze(stored)
        y = If<then_branch = a () => (p) { q = QuantizeLinear(x, one, zero) p = DequantizeLinear(q, one, zero) },
          else_branch = b () => (r) { r = Neg(x) }>(c) }""")
    model.graph.initializer.append(helper.make_tensor("stored", TensorProto.INT4, [1], [2]))
    (y,) = InferenceSession(model).run(None, {"x": np.float32([-100, 1, 100]), "c": np.array(True)})
    assert y.tolist() == [-10, 1, 5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ q = Cast<to = 22>(x) y = Add(q, q) }", "Add 'y': this operator is not supported on int4"),
        (
            "{ y = If<then_branch = a () => (p) { p = Cast<to = 22>(x) }, "
            "else_branch = b () => (q) { q = Neg(x) }>(x) }",
            "If 'y': this operator is not supported on int4",
        ),
        (
            '{ y = local.g(x) } <domain: "local", opset_import: ["" : 21]> g (a) => (b) { b = Cast<to = 22>(a) }',
            "element types that are not supported: INT4",
        ),
        (
            '{ y = local.g<t = 22>(x) } <domain: "local", opset_import: ["" : 21]> g <t> (a) => (b) '
            "{ b = Cast<to: int = @t>(a) }",
            "INT4 is not supported",
        ),
    ],
)
def test_codes_never_reach_an_operator_that_takes_them_for_numbers(body, message):
    with pytest.raises(InvalidProgram, match=message):
        InferenceSession(parsed(f"f (float[1] x) => (y) {body}"))
