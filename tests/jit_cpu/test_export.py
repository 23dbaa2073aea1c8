"""`refcomp build`: its files, its figures and its refusals."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import refcomp
from refcomp.tools.cli import main
from tests.export_support import assert_same_bytes, export, link, quantized_model

STRIPES = Path(__file__).parents[2] / "examples" / "stripes.onnxtxt"
HEAD = '<ir_version: 8, opset_import: ["" : 17]>\n'
needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def model(folder, text, name="net"):
    (folder / f"{name}.onnxtxt").write_text(HEAD + text, encoding="utf-8")
    return folder / f"{name}.onnxtxt"


def run_on_host(path, arrays, folder, capsys, *options):
    report = export(path, folder, capsys, *options)
    link(folder, "cc", "-lm")
    assert_same_bytes(folder, lambda files: ["./main", *files], refcomp.load(path), "cpu", arrays)
    return report


@needs_c
def test_a_c_program_gives_the_same_bytes(tmp_path, capsys):
    path, image = quantized_model(tmp_path)
    run_on_host(path, [image], tmp_path, capsys)
    short = subprocess.run(["./main", "1.bin"], cwd=tmp_path, capture_output=True, text=True)
    assert short.returncode == 2 and "243 bytes" in short.stderr


@needs_c
def test_a_func_is_exported_at_the_given_size(tmp_path, capsys):
    n, k = refcomp.te.var("n", bound=64), refcomp.te.reduce_axis((0, 300), "k")
    a, b = refcomp.te.placeholder((n, 300), name="A"), refcomp.te.placeholder((300, 50), name="B")
    c = refcomp.te.compute((n, 50), lambda i, j: refcomp.te.sum(a[i, k] * b[k, j], k), "C")
    (tmp_path / "matmul.tvmscript").write_text(str(refcomp.te.create_prim_func([a, b, c])))
    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in ((23, 300), (300, 50))]
    run_on_host(tmp_path / "matmul.tvmscript", arrays, tmp_path, capsys, "--size", "n=23")


@needs_c
def test_names_that_c_cannot_spell_and_an_index_out_of_range(tmp_path, capsys):
    text = 'g (float[5] "int */", int64[3] "INT") => (float[3] "é") { "é" = Gather("int */", "INT") }'
    arrays = [np.arange(5, dtype=np.float32), np.array([4, 0, 2])]
    assert run_on_host(model(tmp_path, text, "3 net"), arrays, tmp_path, capsys)["function"] == "model_3_net_run"
    np.array([4, 5, 2]).tofile(tmp_path / "1.bin")
    failed = subprocess.run(["./main", "0.bin", "1.bin"], cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1 and "kernel 1 failed" in failed.stderr


@pytest.mark.parametrize(
    ("inputs", "node", "sizes", "shape"),
    [
        ("float[1, 1, n] x", "MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x)", ["n=5"], [1, 1, 3]),
        ('float["batch size", 3] x', "Squeeze(x)", ["batch size=1"], [3]),
        ("float[n] x, float[k] z", "Add(x, z)", ["n=1", "k=4"], [4]),
    ],
)
def test_a_model_takes_any_size_though_no_one_graph_covers_them_all(inputs, node, sizes, shape, tmp_path, capsys):
    path = model(tmp_path, f"g ({inputs}) => (y) {{ y = {node} }}")
    options = ["-t", "cortex-m7", *(f"--size={size}" for size in sizes)]
    export(path, tmp_path, capsys, *options)
    assert f"NET_OUT_Y_COUNT {np.prod(shape)} /* float32{shape} */" in (tmp_path / "net.h").read_text()
    assert main(["run", str(path), "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["outputs"][0]["shape"] == shape and report["instructions"] > np.prod(shape)


@pytest.mark.parametrize("target", ["cortex-m4", "aarch64"])
def test_the_object_needs_nothing_and_its_sizes_are_those_reported(target, tmp_path, capsys):
    report = export(quantized_model(tmp_path)[0], tmp_path, capsys, "-t", target)
    elf = ELFFile(io.BytesIO((tmp_path / "net.o").read_bytes()))
    symbols = elf.get_section_by_name(".symtab").iter_symbols()
    public = {(x.name, x["st_shndx"] == "SHN_UNDEF") for x in symbols if x["st_info"]["bind"] != "STB_LOCAL"}
    assert public == {("net_run", False)}
    loaded = [section for section in elf.iter_sections() if section["sh_flags"] & 2]
    zeroed = sum(section["sh_size"] for section in loaded if section["sh_type"] == "SHT_NOBITS")
    assert report["ram"]["arena"] == zeroed and report["ram"]["inputs and outputs"] == 243 + 7 + 405
    assert sum(report["flash"].values()) == sum(section["sh_size"] for section in loaded) - zeroed


@pytest.mark.parametrize("memory", ["ram", "flash"])
def test_a_model_over_a_limit_is_refused_and_nothing_is_written(memory, tmp_path, capsys):
    needed = sum(export(STRIPES, tmp_path / "a", capsys, "-t", "cortex-m7")[memory].values())
    command = ["build", str(STRIPES), "-t", "cortex-m7", "-o", str(tmp_path / "b"), f"--{memory}"]
    assert main([*command, str(needed - 1)]) == 2 and f"needs {needed:,} bytes" in capsys.readouterr().err
    assert not (tmp_path / "b").exists()
    assert main([*command, str(needed)]) == main([*command, "1M"]) == 0


def test_an_edited_example_is_kept(tmp_path, capsys):
    export(STRIPES, tmp_path, capsys)
    export(STRIPES, tmp_path, capsys, "--name", "other")
    example = (tmp_path / "main.c").read_text()
    assert "other_run" in example
    (tmp_path / "main.c").write_text(f"{example}/* mine */")
    assert len(export(STRIPES, tmp_path, capsys)["files"]) == 2 and (tmp_path / "main.c").read_text().endswith("*/")


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("g (float[n] x) => (float[n] y) { y = Relu(x) }", [], "--size n=N"),
        ("g (float[4] x) => (int64[1, m] y) { y = NonZero(x) }", [], "it has no fixed size"),
        ("g (float[4] x) => (float[4] y) { y = Relu(x) }", ["-t", "interp"], "cannot export for interp"),
        ("g (float[70000, 70000] x) => (y) { y = Relu(x) }", ["-t", "cortex-m7"], "cannot address"),
        ("g (double[4] x) => (double[4] y) { y = Mul(x, x) }", ["-t", "cortex-m4"], "float64"),
    ],
)
def test_what_cannot_be_exported(text, options, complaint, tmp_path, capsys):
    assert main(["build", str(model(tmp_path, text)), "-o", str(tmp_path), *options]) == 2
    assert complaint in capsys.readouterr().err
