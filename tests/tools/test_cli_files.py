"""The command line's files: the forms that inputs come in, and that no output replaces one."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx.numpy_helper import from_array, to_array

from refcomp.driver.records import Records
from refcomp.tools import cli
from tests.tools.test_cli import MATMUL, TRACE

A, B = np.float32([5, 7]), np.float32([1, 2])
HEADER = '<ir_version: 10, opset_import: ["" : 21]>\n'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub.onnxtxt").write_text(HEADER + "sub (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    np.save("a.npy", A), np.save("b.npy", B), np.savez("plain.npz", A, B), np.savez("one.npz", B)
    np.savez("mixed.npz", B, a=A), np.savez("three.npz", A, B, B), np.savez("none.npz")
    tensors = {"a": from_array(A, "a"), "b": from_array(B, "b"), "nameless": from_array(A), "z": from_array(B, "z")}
    for name, tensor in tensors.items():
        onnx.save_tensor(tensor, f"{name}.pb")
    shutil.copy("z.pb", "input_1.pb")
    Path("cut.pb").write_bytes(Path("a.pb").read_bytes()[:-3]), Path("empty.pb").touch()


def run(inputs):
    return cli.main(["run", "sub.onnxtxt", "-t", "interp", "-o", "y.pb", *(f"--input={x}" for x in inputs.split())])


@pytest.mark.parametrize(
    "inputs",
    [
        *("plain.npz", "mixed.npz", "a.npy one.npz", "b=one.npz a.npy", "b.npy a=a.npy"),
        *("b.pb a.pb", "nameless.pb b.pb", "b=z.pb nameless.pb", "input_1.pb nameless.pb"),
    ],
)
def test_each_array_finds_its_input(inputs):
    assert run(inputs) == 0
    assert to_array(saved := onnx.load_tensor("y.pb")).tolist() == [4, 5] and saved.name == "y"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("three.npz", "no input left for it"),
        ("none.npz", "holds no array"),
        ("a=plain.npz", "no array called a; it has arr_0, arr_1"),
        ("z.pb", "there is no input z"),
        ("cut.pb", "cut.pb is truncated"),
        ("empty.pb", "not one ONNX tensor"),
        ("absent.pb", "absent.pb: No such file"),
    ],
)
def test_an_array_with_no_place_or_no_values_is_refused(inputs, message, capsys):
    assert run(inputs) == 2 and message in capsys.readouterr().err


def test_a_sequence_is_saved_part_by_part():
    text = "f (float[2] a, float[2] b) => (seq(float[2]) y) { y = SequenceConstruct(b, a) }"
    Path("seq.onnxtxt").write_text(HEADER + text)
    assert cli.main(["run", "seq.onnxtxt", "-t", "interp", "-i", "plain.npz", "-o", "y.npz"]) == 0
    assert {name: x.tolist() for name, x in np.load("y.npz").items()} == {"y[0]": [1, 2], "y[1]": [5, 7]}


@pytest.mark.parametrize(
    "command",
    [
        "run sub.onnxtxt -o sub.onnxtxt",
        "run sub.onnxtxt -o out/../sub.onnxtxt",
        "run sub.onnxtxt -o soft.svg",
        "run sub.onnxtxt -o hard",
        "run sub.onnxtxt -i a.npy -o ./a.npy",
        "run sub.onnxtxt -i b=b.pb -o b.pb",
        "run sub.onnxtxt --work-dir records -o records/records.sqlite",
        "run out/net.onnx -o out/net.o",
        "run out/net.onnx -o out/c",
        "run matmul.h --trace steps -o steps",
        "show matmul.h --html matmul.h",
        "show matmul.h --trace steps --html steps",
        "verify matmul.h sub.onnxtxt -o matmul.h",
        "verify sub.onnxtxt out/net.onnx -o out/net.o",
        "tune sub.onnxtxt --work-dir records --plot soft.svg",
        "build matmul.h --trace steps -o .",
        "build out/net.onnx -o out",
    ],
)
def test_no_output_replaces_an_input(command, capsys):
    model = onnx.parser.parse_model(HEADER + "net (float[2] x) => (float[2] y) { s = Add(x, c) y = Add(s, w) }")
    model.graph.initializer.append(from_array(A, "w"))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=from_array(B, "c")))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "net.o")
    onnx.external_data_helper.set_external_data(model.graph.node[0].attribute[0].t, "c")
    os.mkdir("out"), onnx.save(model, "out/net.onnx"), Records("records").add()
    shutil.copy(MATMUL, "matmul.h"), shutil.copy(TRACE, "steps")
    os.symlink("sub.onnxtxt", "soft.svg"), os.link("sub.onnxtxt", "hard")

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = contents()
    assert cli.main(command.split()) == 2 and "it would replace the input" in capsys.readouterr().err
    assert contents() == before
