"""The manual's slow blocks, and Ctrl-C in each long command. It downloads packages and a model, and needs Arm's GCC."""

import os
import subprocess

import pytest

from tests import blocks
from tests.checkout_support import ROOT, clone, environment
from tests.project.test_docs import PAGES
from tests.terminal_support import assert_stops_cleanly, interrupted

SLOW_PAGES = [page for page in PAGES if any(block.runner == blocks.SLOW for block in blocks.blocks(page))]


@pytest.mark.parametrize("page", SLOW_PAGES, ids=lambda page: page.name)
def test_a_page_from_top_to_bottom(page, tmp_path):
    """A page that installs anything starts with nothing installed, so that it must name all it needs."""
    installs = any(block.runner == blocks.SLOW and "pip install" in block.text for block in blocks.blocks(page))
    folder = clone(tmp_path)
    variables = environment(folder / ".venv", os.environ["PATH"]) if installs else None
    subprocess.run(["python", blocks.__file__, page], cwd=folder, env=variables, check=True)


@pytest.fixture
def folder(tmp_path):
    """A long chain of layers that are all different, and a large matmul."""
    nodes = [f"x{n + 1} = Concat<axis=1>(x{n}, x0)\ny{n} = Softmax(x{n + 1})" for n in range(200)]
    outputs = ", ".join(f"float[8, {8 * n + 16}] y{n}" for n in range(200))
    head = f'<ir_version: 8, opset_import: ["" : 17]>\nlong (float[8, 8] x0) => ({outputs})'
    (tmp_path / "long.onnxtxt").write_text("\n".join([head, "{", *nodes, "}"]))
    matmul = (ROOT / "examples/matmul.tvmscript").read_text()
    (tmp_path / "large.tvmscript").write_text(large := matmul.replace("40", "40000"))
    (tmp_path / "turned.tvmscript").write_text(large.replace("A[vi, vk] * B[vk, vj]", "B[vk, vj] * A[vi, vk]"))
    return tmp_path


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("build long.onnxtxt -t cortex-m7 -o out", "exporting > "),
        ("run long.onnxtxt --check -o out.npz", "building > "),
        ("show long.onnxtxt --stage source", "compiling > "),
        ("verify large.tvmscript turned.tvmscript", "verifying > "),
        ("bench large.tvmscript --seconds 100", "timing, round "),
    ],
)
def test_ctrl_c(command, shown, folder):
    assert_stops_cleanly(command.split(), shown, folder)


def test_python_goes_on_after_ctrl_c(folder):
    script = f"""if True:
        import numpy, refcomp
        try:
            refcomp.build(refcomp.load("long.onnxtxt"))
        except KeyboardInterrupt:
            kernel = refcomp.build(refcomp.load({str(ROOT / "examples/matmul.tvmscript")!r}))
            print("then", kernel(numpy.ones((48, 40), "f"), numpy.ones((40, 64), "f")).min())
    """
    status, shown, _ = interrupted(["-c", script], "kernel ", folder)
    assert status == 0 and shown.endswith("then 40.0\r\n"), shown
