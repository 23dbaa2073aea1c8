"""The Relay reader against TVM's recorded answers, and on text as people save it and damage it."""

import base64
import itertools
import os
import random
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp import InvalidProgram
from refcomp.frontend.relay.operators import READERS
from tests.relay_models import ANSWERS, CASES, function, metadata
from tests.support import run_if_small

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
ROOT = Path(__file__).parents[2]
EDGES = (ROOT / "examples/edges.relay").read_text("utf-8")
RECORDED = dict(np.load(ANSWERS))


def hold(name, target):
    text, inputs = function(*CASES[name])
    kernel = refcomp.build(refcomp.parse(text), target)
    outputs = kernel.run(dict(zip("ab", inputs, strict=False)))
    assert f"{name}:{len(outputs)}" not in RECORDED
    for at, got in enumerate(outputs):
        tolerance = 1e-5 * (got.dtype.kind == "f")  # TVM sums floats in another order, and has its own exp
        np.testing.assert_allclose(got, RECORDED[f"{name}:{at}"], tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_each_operator(name):
    hold(name, "interp")
    assert refcomp.parse(RECORDED[f"{name}:printed"].tobytes()) == refcomp.parse(function(*CASES[name])[0])


@pytest.mark.parametrize("target", ["cpu", "cortex-m7", "aarch64"])
def test_compiled(target):
    hold("qnn.conv-NCHW-OIHW", target)


def test_every_layout_is_one_convolution():
    numbers = np.random.default_rng(0)
    x, weight = numbers.integers(-128, 128, (2, 4, 5, 3), "int8"), numbers.integers(-128, 128, (2, 3, 3, 6), "int8")
    want = np.einsum(
        "nyxihw,hwio->nyxo", np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2)), weight, dtype="i"
    )
    orders = list(itertools.permutations(range(4)))
    for first, second, third in zip(orders, orders[5:] + orders[:5], orders[::-1], strict=True):
        data, kernel, out = ("".join(a[n] for n in b) for a, b in (("NHWC", first), ("HWIO", second), ("NHWC", third)))
        text = f"""fn (%x: Tensor[{x.transpose(first).shape}, int8]) {{ nn.conv2d(%x, meta[relay.Constant][0],
            data_layout="{data}", kernel_layout="{kernel}", out_layout="{out}", out_dtype="int32") }}"""
        got = refcomp.build(refcomp.parse(text + metadata([weight.transpose(second)])), "interp")(x.transpose(first))
        np.testing.assert_array_equal(got, want.transpose(third), strict=True)


def test_a_quantised_layer_is_one_sum_and_one_rescaling_in_either_layout():
    for name, ends in (("qnn.conv-NHWC-HWIO", 0), ("qnn.conv-NCHW-OIHW", 1)):
        callees = [node.callee for node in refcomp.parse(function(*CASES[name])[0]).nodes]
        assert callees == ["transpose"] * ends + ["pad", "conv", "requantize"] + ["transpose"] * ends + ["clip"]


def test_names_types_and_literals():
    text = """def @net(%in/put.1:0: Tensor[(2i64,), float32] /* ty=... */, %on::off:bool,
             output_tensor_names=["y:0", "z"]) {
        let %pair: (Tensor[(2), float32], int64) = (clip(%in/put.1:0, a_min=-inff, a_max=1e+00f), -3i64);
        %0 = where(%on::off, %pair.0, 2.5f);  // a comment(with, a call)
        ((%0), %pair.1)
    }"""
    kernel = refcomp.build(refcomp.parse(text), "interp")
    assert (kernel.input_names, kernel.output_names) == (("in/put.1:0", "on::off"), ("y:0", "z"))
    y, z = kernel(np.float32([-9, 9]), np.array(True))
    assert (y.tolist(), z.tolist(), z.dtype) == ([-9, 1], -3, "int64")
    assert refcomp.parse(text, [0]).output_names == ("0",)
    with pytest.raises(InvalidProgram, match="has no tensor %pair"):
        refcomp.parse(text, ["pair"])


@pytest.mark.parametrize(
    "data",
    [
        EDGES.encode("utf-8-sig"),
        EDGES.replace("\n", "\r\n").encode("utf-16"),
        EDGES.replace("\n", "\r").encode(),
        EDGES.replace("  ", "\t").replace("\n", " \n\n").encode(),
        EDGES.replace("  ", "\xa0\xa0").encode(),
        EDGES.replace("An int8", "\xc0n int8").encode("cp1252"),
        f"\n```relay\n{textwrap.indent(EDGES, '    ')}```\n".encode(),
        EDGES.partition("\n")[2].rstrip().encode() + b"\x1a",
        re.sub("(?m)^(.+)$", "\x1b[32m\\1\x1b[0m", EDGES).encode(),
    ],
    ids=range(9),
)
def test_text_as_people_save_it(data, tmp_path):
    (path := tmp_path / "model.txt").write_bytes(data)
    assert refcomp.load(path) == refcomp.parse(EDGES)


ARRAY = re.search(r'"b64ndarrays": \["(.*?)"', EDGES)[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.0.5", "0.0.4", "line 1, column 13: expected '\"0.0.5\"'"),
        ("(1, 6, 6, 1)", "(?, 6, 6, 1)", r"line 3, column 27: expected a fixed extent, but found '\?'"),
        ("(1, 6, 6, 1)", "(1, 60000, 60000, 1)", "line 3, .* 2,147,483,647 elements"),
        ("int8])", "int4])", "line 3, column 40: unknown dtype 'int4'"),
        ("(1, 2, 2, 2)", "(1, 2, 2, 3)", r"this gives int8\[1, 2, 2, 2\], but its type says int8\[1, 2, 2, 3\]"),
        ("(%sums", "(%sum", "line 5, column 27: %sum is not defined"),
        ("(%sums", "(%sums.1", "line 5, .* there is no item 1"),
        ('"int32");', '"int32")', "line 5, column 3: expected ';'"),
        ("[0], -128", "[1], -128", "line 4, .* there is no constant 1"),
        ("channels=2", "channels=3", "line 4, column 11: qnn.conv2d: .* channels"),
        ("channels=2", "chanels=2", "line 4, column 11: qnn.conv2d: .*'chanels'"),
        ("channels=2", "channels=2, channels=2", "channels is given twice"),
        ('"OHWI"', '"OHWI4i"', "cannot go from the layout OHWI4i"),
        (", -128, 0, 0.004f, 0.5f", "", "line 4, column 11: qnn.conv2d: "),
        ("0.002f", "%image", "line 5, column 12: qnn.requantize: image .* must be a constant"),
        (
            'qnn.requantize(%sums, 0.002f, 0, 0.02f, 0, axis=3, out_dtype="int8")',
            "qnn.tanh(%sums, 1f, 0, 1f, 0)",
            "8 bits",
        ),
        ("(%edges", "(((%edges,),)", "a tuple within a tuple"),
        ("-128, 0, 0.004f, 0.5f", "0.004f, 0.5f, -128, 0", "zero points, which come first"),
        ("0.02f", "0f", "line 5, column 12: qnn.requantize: "),
        ("axis=3", 'compute_dtype="float32"', "compute in int64"),
        ("// An", "/* An", "line 2, column 1: this comment never ends"),
        ("\n}\n\n", "\n}\ndef @more() { 1 }\n", "line 8, column 1: .* only one function"),
        (EDGES[EDGES.index("#[meta") :], "", "line 4, .* the metadata is missing; .*show_meta_data=True"),
        ('"root": 1', '"root" 1', "line 11, column 10: the metadata is truncated or corrupt"),
        ('"root"', '"stem"', "line 9, column 1: the metadata is corrupt: it lacks 'root'"),
        (ARRAY, "A" + ARRAY[1:], "an array has a damaged header"),
        (ARRAY, base64.b64encode(base64.b64decode(ARRAY)[:-1]).decode(), r"int8\[2, 3, 3, 1\] has 17 bytes"),
        ("(%edges", "(" * 200 + "%edges", "nest more than 100 deep"),
        ("(%edges", "(" + "abs(1)," * 100_000, "more than 100,000 operators"),
        ("// An", " " * 4_000_000 + "//", "more than 4,000,000 characters"),
        (
            "(%edges",
            "(nn.lrn(take(nn.lrn(%edges)))",
            "line 6, column 17: these operators are not supported: nn.lrn, take\n",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_errors(old, new, message):
    with pytest.raises(InvalidProgram, match=message):
        refcomp.parse(EDGES.replace(old, new, 1))


def test_a_truncated_text_is_refused():
    for length in range(12, len(EDGES.rstrip()), 7):
        with pytest.raises(InvalidProgram, match=r"^line \d+, column \d+: "):
            refcomp.parse(EDGES[:length])


@pytest.mark.filterwarnings("error")
def test_damaged_texts_are_refused_or_run():
    texts, refused = [function(*parts)[0].partition("#[metadata]") for parts in CASES.values()], 0
    pieces = [re.findall(r'"[^"]*"|[\w.%-]+|\s+|.', code) for code, _, _ in texts]
    odd = ["0", "-1", "2", "99999999999", "1e99f", "nanf", "[]", "()", "None", "True", '""', "%a", "\0", "\u0663"]
    for seed in range(count := 1000 * SCALE):
        pick = random.Random(seed)
        words, rest = list(pieces[at := pick.randrange(len(texts))]), list("".join(texts[at][1:]))
        for _ in range(pick.choice([1, 1, 2])):
            valued = [n for n, word in enumerate(words) if n > 12 and re.match(r'[\w"%-]', word)]
            part, place = (rest, pick.randrange(len(rest))) if rest and seed % 5 == 0 else (words, pick.choice(valued))
            part[place] = pick.choice([pick.choice(odd), pick.choice(odd), pick.choice(pick.choice(pieces))])
        try:
            graph = refcomp.parse("".join(words + rest))
        except InvalidProgram as error:
            assert re.match(r"line \d+, column \d+: ", str(error))
            refused += 1
            continue
        run_if_small(graph)
    assert count / 2 < refused < count


def test_only_models_have_inner_tensors():
    for name in ("matmul.tvmscript", "stripes.onnxtxt"):
        with pytest.raises(InvalidProgram, match="only a TFLite or Relay model"):
            refcomp.load(ROOT / "examples" / name, ["C"])


def test_each_operator_is_in_the_manual():
    manual = (ROOT / "docs/guides/readers.md").read_text("utf-8")
    assert [name for name in READERS if f"`{name}`" not in manual] == []
