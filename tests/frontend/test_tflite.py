"""The TFLite reader against LiteRT's answers, and on damaged files. With REFCOMP_TEST_SCALE, it runs LiteRT itself."""

import os
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import tflite

import refcomp
from refcomp import InvalidProgram
from refcomp.frontend.tflite.operators import READERS
from refcomp.tools import cli
from tests.support import run_if_small
from tests.tflite_models import ANSWERS, CASES, Maker, T, case, ints, litert, write

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
RECORDED = dict(np.load(ANSWERS))


def hold(name, seed, target):
    model, inputs = case(name, seed)
    want = litert(model, inputs) if SCALE > 1 else RECORDED[f"{name}:{seed}"]
    kernel = refcomp.build(refcomp.parse(model), target)
    got = np.stack(kernel.run(dict(zip(kernel.input_names, inputs, strict=True))))
    tolerance = 1e-5 * name.startswith("float")  # LiteRT sums floats in another order, and without fma
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=f"seed {seed}", strict=True)


@pytest.mark.parametrize("name", CASES)
def test_each_operator(name):
    for seed in range(sum(key.startswith(f"{name}:") for key in RECORDED) * SCALE):
        hold(name, seed, "interp")


def network():
    """Float in and out, and int8 within: a convolution, a residual depthwise one, a mean, a dense layer, a softmax."""
    maker, window = Maker("int8", 3), {"StrideH": 1, "StrideW": 1, "FusedActivationFunction": 1}
    image, (x, a, b, c) = T((1, 5, 4, 3), "float32", name="image:0"), (maker.tensor((1, 5, 4, n)) for n in (3, 6, 6, 6))
    mean, logits, shares = (
        maker.tensor((1, 6)),
        T((1, 4), "int8", 0.03, 5, name="logits"),
        T((1, 4), "int8", 2**-8, -128),
    )
    return [
        ("QUANTIZE", [image], [x]),
        ("CONV_2D", [x, *maker.weights(x, (6, 3, 3, 3), 0)], [a], "Conv2D", window),
        ("DEPTHWISE_CONV_2D", [a, *maker.weights(a, (1, 3, 3, 6), 3)], [b], "DepthwiseConv2D", window),
        ("ADD", [a, b], [c], "Add", {}),
        ("MEAN", [c, ints([1, 2])], [mean], "Reducer", {}),
        ("FULLY_CONNECTED", [mean, *maker.weights(mean, (4, 6), 0)], [logits], "FullyConnected", {}),
        ("SOFTMAX", [logits], [shares], "Softmax", {"Beta": 1}),
        ("DEQUANTIZE", [shares], [T((1, 4), "float32", name="scores/0")]),
    ]


MODEL, IMAGE = write(network()), Maker("float32", 0).values((1, 5, 4, 3), "float32")
NETWORK_ANSWERS = ([-3, -7, -9, 15], [58, 51, 48, 99])
"""LiteRT's logits, and its scores in 256ths."""


@pytest.mark.parametrize("target", ["interp", "cpu", "cortex-m4", "aarch64"])
def test_a_network_and_its_logits(target):
    kernel = refcomp.build(refcomp.parse(MODEL, ["logits", "scores/0"]), target)
    logits, scores = kernel(**{"image:0": IMAGE})
    assert (logits[0].tolist(), (scores[0] * 256).tolist()) == NETWORK_ANSWERS
    assert kernel.output_names == ("logits", "scores/0")


def test_a_file_is_known_by_its_contents_and_a_tensor_by_its_number(tmp_path, capsys):
    (path := tmp_path / "model.bin").write_bytes(MODEL)
    assert refcomp.load(path) == refcomp.parse(str(refcomp.parse(MODEL)))
    assert cli.main(["run", str(path), "--tensor", "logit"]) == 2
    number = re.search(r"(\d+): logits", "".join(capsys.readouterr()))[1]
    assert refcomp.load(path, int(number)) == refcomp.load(path, [number]) == refcomp.load(path, "logits")


def test_int8_weights_in_a_float_model_are_dequantised():
    x, steps = np.float32([[1, 2, -1]]), np.int8([[4, 0, 8], [1, 1, 1]])
    weights = T((2, 3), "int8", [0.25, 3], data=steps)
    model = write([("FULLY_CONNECTED", [T((1, 3), "float32"), weights], [T((1, 2), "float32")])])
    assert refcomp.build(refcomp.parse(model), "interp")(x).tolist() == [[-1, 6]]


def test_every_unsupported_operator_is_named_unless_it_is_not_needed():
    a, b, c, d, e = (T((4,), "float32", name=name) for name in "abcde")
    model = write([("RELU", [a], [b]), ("SVDF", [b], [c]), ("Detect", [c], [d]), ("GELU", [d], [e])])
    with pytest.raises(InvalidProgram, match=r"not supported: GELU, SVDF, the custom 'Detect'$"):
        refcomp.parse(model)
    assert refcomp.parse(model, ["b"]).output_names == ("b",)


def _six(*shape, **more):
    return T(shape, "int32", **more)


SIX = np.arange(6, dtype="int32")
SCHEMA = {
    "an open extent is stored as 1": (("RESHAPE", [_six(6), ints([-1, 2])], [_six(1, 2, signature=[-1, 2])]), (3, 2)),
    "a rank may be unknown": (("EXPAND_DIMS", [_six(6), ints(-1)], [_six()]), (6, 1)),
    "a shape may be an option": (("RESHAPE", [_six(6)], [_six()], "Reshape", {"NewShape": [2, -1]}), (2, 3)),
    "only some axes are squeezed": (("SQUEEZE", [_six(1, 6, 1)], [_six()], "Squeeze", {"SqueezeDims": [-1]}), (1, 6)),
    "absent options are 0": (("STRIDED_SLICE", [_six(6), ints([0]), ints([6]), ints([1])], [_six(6)]), (6,)),
    "so is an absent axis": (("CONCATENATION", [_six(6)], [_six(6)]), (6,)),
}
"""Nodes that only rearrange six numbers, and the shapes that LiteRT gives."""


@pytest.mark.parametrize("name", SCHEMA)
def test_shapes_follow_from_the_operators_and_either_field_names_one(name):
    node, shape = SCHEMA[name]
    model, x = write([node], old_codes=False), SIX.reshape(node[1][0].shape)
    want = litert(model, [x])[0] if SCALE > 1 else SIX.reshape(shape)
    np.testing.assert_array_equal(refcomp.build(refcomp.parse(model), "interp")(x), want, strict=True)


def _weights(**more):
    return T((2, 2), "int8", data=np.int8([[1, 2], [3, 4]]), **more)


def _bytes(shape=(4,), scale=0.5, zero=0, **more):
    return T(shape, "int8", scale, zero, **more)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("RELU", [_bytes()], [_bytes((5,))]), r"operator 0 \(RELU\): it gives int8\[4\], but the file says int8\[5\]"),
        (("RELU", [T((4,), "int16", 0.5)], [T((4,), "int16", 0.5)]), "must have 8 bits"),
        (("RELU", [_bytes()], [_bytes(scale=0)]), "one positive scale"),
        (("RELU", [_bytes()], [_bytes(scale=None)]), "one positive scale"),
        (("RELU", [_bytes(scale=np.nan)], [_bytes()]), "impossible scale or zero point"),
        (("RELU", [_bytes(zero=128)], [_bytes()]), "impossible scale or zero point"),
        (("RELU", [T((4,), "string")], [_bytes()]), "dtype 'string'"),
        (("RELU", [_bytes((2**16, 2**15))], [_bytes()]), "2,147,483,647 elements"),
        (("RELU", [_bytes((1,) * 33)], [_bytes()]), "the limit is 32"),
        (("RELU", [_bytes(data=np.int8([1]))], [_bytes()]), r"has 1 bytes of data for int8\[4\]"),
        (("EXP", [_bytes()], [_bytes()]), "only on floats"),
        (("DIV", [_bytes(), _bytes()], [_bytes()]), "only on floats"),
        (("ADD", [_bytes(), _bytes()], [_bytes()], "Add", {"FusedActivationFunction": 4}), "fused activation 4"),
        (("MAXIMUM", [_bytes(), _bytes(scale=0.3)], [_bytes()]), "one scale and zero point"),
        (("TRANSPOSE", [_bytes(), T((1,), "int32", name="order")], [_bytes()]), "order .* must be a constant"),
        (("SOFTMAX", [_bytes()], [_bytes()], "Softmax", {"Beta": 1}), "in 256ths"),
        (("RESHAPE", [_six(6), ints([3, 2])], [_six(2, 3)]), r"it gives int32\[3, 2\], but the file says"),
        (("REDUCE_MAX", [_bytes(), ints([0])], [_bytes((), 0.3)]), "one scale and zero point"),
        (("LEAKY_RELU", [_bytes()], [_bytes()], "LeakyRelu", {"Alpha": -1}), "negative alpha"),
        (("FULLY_CONNECTED", [T((1, 2), "float32"), _weights()], [T((1, 2), "float32")]), "has no scale"),
        (("FULLY_CONNECTED", [T((1, 2), "float32"), _weights(details=2)], [T((1, 2), "float32")]), "in blocks"),
        (("FULLY_CONNECTED", [_bytes((1, 2)), _weights(scale=[1, 2], axis=1)], [_bytes((1, 2))]), "by output channel"),
        (("DEQUANTIZE", [_weights(scale=[1, 2, 3])], [T((2, 2), "float32")]), "not one scale for each of axis 0"),
    ],
)
def test_refusals(node, message):
    with pytest.raises(InvalidProgram, match=message):
        refcomp.parse(write([node]))


def test_limits(tmp_path):
    data = bytearray(write([("RELU", [_bytes()], [_bytes()])]))
    table = tflite.Model.GetRootAs(data).Subgraphs(0)._tab
    struct.pack_into("<I", data, table.Vector(table.Offset(10)) - 4, 100_001)  # the length of its operators
    with pytest.raises(InvalidProgram, match="100,001 entries, and the limit is 100,000"):
        refcomp.parse(bytes(data))
    with (path := tmp_path / "large.tflite").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InvalidProgram, match="more than 2,147,483,648 bytes"):
        refcomp.load(path)


@pytest.mark.parametrize("data", [b"", b"version https://git-lfs.github.com/spec/v1", MODEL[1:]])
def test_what_is_not_a_model(data, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(data)
    with pytest.raises(InvalidProgram, match=r"model\.tflite: this is not a TFLite model"):
        refcomp.load(path)


def test_a_truncated_file_says_so():
    for length in range(8, len(MODEL) - 16, 29):
        with pytest.raises(InvalidProgram, match="truncated"):
            refcomp.parse(MODEL[:length])


@pytest.mark.filterwarnings("error")
def test_damaged_files_are_refused_or_run():
    models, refused = [MODEL, *(case(name, 0)[0] for name in CASES)], 0
    for seed in range(count := 600 * SCALE):
        pick = random.Random(seed)
        data = bytearray(pick.choice(models))
        for _ in range(pick.choice([1, 1, 2, 6])):
            at, word = pick.randrange(8, len(data) - 4), pick.choice([0, 1, 2, 3, -1, -2, 2**31 - 1, 2**20])
            at, new = pick.choice([(at, pick.randbytes(1)), (at & ~3, word.to_bytes(4, "little", signed=True))])
            data[at : at + len(new)] = new
        try:
            graph = refcomp.parse(bytes(data))
        except InvalidProgram:
            refused += 1
            continue
        if seed % 4 == 0:
            run_if_small(graph)
    assert count / 4 < refused < count


def test_each_operator_has_a_case_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/guides/readers.md").read_text("utf-8")
    assert {name.split("-")[1].split(".")[0] for name in CASES} == READERS.keys()
    assert [name for name in READERS if f"`{name}`" not in manual] == []
