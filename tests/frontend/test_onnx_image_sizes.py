"""An image model that is run at 200 sizes builds a handful of variants, whatever its padding, pooling and resizing."""

import numpy as np
import onnx
import pytest

from refcomp.onnx import InferenceSession
from refcomp.tools.cli.bench import peer_session

pytest.importorskip("onnxruntime")
LINEAR = 'Resize<mode = "linear"'
MODELS = {  # the most variants, the constants and the nodes
    "padding and pooling": (
        1,
        "float[1, 1, 3, 3] w = {1, 2, 3, -4, 5, 6, 7, 8, -9}",
        """a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
        b = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a) s = Shape(x)
        y = Resize<mode = "linear">(b, , , s)""",
    ),
    "antialiasing to one size": (1, "int64[4] s = {1, 1, 50, 32}", f"y = {LINEAR}, antialias = 1>(x, , , s)"),
    # These have no integer formula. The graph breaks there, and the rest takes each new size as a parameter.
    "scales that round": (6, "float[4] s = {1, 1, 0.7, 1.3}", f"y = {LINEAR}>(x, , s)"),
    "the short side": (
        6,
        "float[1] side = {40}, int64[2] ones = {1, 1}",
        f"""s = Shape<start = 2>(x) r = Cast<to = 1>(s) m = ReduceMin(r) f = Div(side, m) n = Mul(r, f)
        k = Cast<to = 7>(n) sizes = Concat<axis = 0>(ones, k) y = {LINEAR}>(x, , , sizes)""",
    ),
    "scales from sizes": (
        6,
        "float[4] wanted = {1, 1, 50, 60}",
        f"s = Shape(x) r = Cast<to = 1>(s) f = Div(wanted, r) y = {LINEAR}>(x, , f)",
    ),
    "a kept aspect ratio": (
        6,
        "int64[2] s = {120, 120}",
        f'y = {LINEAR}, axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, , , s)',
    ),
    "a count from a size": (1, "int64[1] d = {7}", "s = Shape<start = 3>(x) k = Div(s, d) y, i = TopK(x, k)"),
}


@pytest.mark.parametrize("name", MODELS)
def test_200_sizes_share_a_few_variants(name):
    most, constants, nodes = MODELS[name]
    header = '<ir_version: 9, opset_import: ["" : 19]> f (float[1, 1, h, w] x) => (float[1, 1, a, b] y)'
    model = onnx.parser.parse_model(f"{header} <{constants}> {{ {nodes} }}").SerializeToString()
    ours, theirs, random = InferenceSession(model, threads=1), peer_session(model, 1), np.random.default_rng(0)
    for height, width in random.integers(48, 96, (200, 2)):
        feeds = {"x": random.random((1, 1, height, width), np.float32)}
        np.testing.assert_allclose(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=2e-4, strict=True)
    assert ours.kernel.compiled <= most
