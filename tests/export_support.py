"""Exports a program with the command line, links it to its example, and runs that."""

import json
import subprocess

import numpy as np

import refcomp
from refcomp.tools.cli import main


def export(path, folder, capsys, *options):
    """The command's report."""
    assert main(["build", str(path), "-o", str(folder), "--json", *options]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def link(folder, compiler, *flags):
    sources = ["main.c", *(path.name for path in folder.glob("*.o"))]
    subprocess.run([compiler, "-std=c99", "-Wall", "-Werror", *sources, *flags, "-o", "main"], cwd=folder, check=True)


def assert_same_bytes(folder, command, program, target, arrays):
    """`command(files)` must write what the interpreter gives for the program as lowered for the target."""
    want = refcomp.build(refcomp.lower(program, target), "interp")(*arrays)
    want = want if isinstance(want, tuple) else (want,)
    files = [f"{at}.bin" for at in range(len(arrays) + len(want))]
    for file, array in zip(files, arrays, strict=False):
        array.tofile(folder / file)
    subprocess.run(command(files), cwd=folder, check=True, timeout=120)
    for file, array in zip(files[len(arrays) :], want, strict=True):
        assert (folder / file).read_bytes() == array.tobytes() and len(np.unique(array)) > 1


def quantized_model(folder):
    """The path of a small int8 network whose channel counts are not multiples of four, and an input for it."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (5, 3, 3, 3), "w2": (5, 1, 3, 3), "w3": (7, 5, 4, 4)}
    weights = ", ".join(
        f"int8{list(shape)} {name} = {{{', '.join(map(str, rng.integers(-90, 90, np.prod(shape))))}}}"
        for name, shape in shapes.items()
    )
    (folder / "net.onnxtxt").write_text(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (int8[1, 3, 9, 9] x) => (int8[1, 7, 1, 1] y, int8[1, 5, 9, 9] features)
        <{weights}, float s = {{1}}, float small = {{0.004}}, int8 z = {{-3}}, int8 none = {{0}}>
        {{
          features = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w1, small, none, s, z)
          b = QLinearConv<group = 5, strides = [2, 2]>(features, s, z, w2, small, none, s, z)
          y = QLinearConv(b, s, z, w3, small, none, s, z)
        }}""")
    return folder / "net.onnxtxt", rng.integers(-128, 128, (1, 3, 9, 9), np.int8)
