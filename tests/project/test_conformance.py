"""The conformance suite as its users run it: on the example back end, on a wrong one, and with cases missing."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import refcomp
from docs import instruction_table
from refcomp import backend
from refcomp.driver.backends import find_target
from tests.support import func

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/cc_backend"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the example back end needs cc")


def install_example(folder, name="cc", change=("", "")):
    """What pip would put in `folder`, under another `name` and with a `change` to its source."""
    shutil.copytree(EXAMPLE / "refcomp_cc", folder / f"refcomp_{name}")
    for path in (folder / f"refcomp_{name}").glob("*.py"):
        text = path.read_text().replace(*change).replace("refcomp_cc", f"refcomp_{name}")
        path.write_text(re.sub(r'(Target\(|== )"cc"', rf'\1"{name}"', text))
    ((group, entries),) = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (info := folder / f"refcomp_{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: refcomp-{name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {entries['cc'].replace('cc', name)}\n")


def suite(folder, *options, **settings):
    """The exit status, the output, and each row of the full table by its name."""
    table = folder / "table.md"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=line",
        "-p",
        "no:cacheprovider",
        f"--table={table}",
        *options,
    ]
    settings |= {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    rows = [re.split(r" *\| *", line)[1:-1] for line in table.read_text().splitlines()] if table.exists() else []
    return done.returncode, done.stdout + done.stderr, {row[0]: row[1:] for row in rows if row}


@needs_cc
def test_the_example_back_end_passes_a_slice_and_a_wrong_one_fails_it(tmp_path):
    install_example(tmp_path)
    install_example(tmp_path, "wrong", ("a / b - ROUNDED_UP(a, b)", "a / b"))
    chosen = "division or gathers or steps/rfactor or steps/tensorize or dot_4x4_sdot or unsafe_set_dtype"
    chosen = f"{chosen} or (cc- and (statements/ or faults/ or scalar and (basic-int8 or basic-bfloat16)))"
    options = "--target", "cc", "--target", "wrong", "--hardware", "-k", f"({chosen}) and not large"
    status, output, rows = suite(tmp_path, "conformance", *options)
    assert status == 1 and re.fullmatch(r"\d\d passed, \d+ n/a", rows["cc"][0]), output
    assert rows["floor_divide"] == ["passed", "FAILED"] and re.search("FAILED on wrong.*floor_divide", output)
    assert rows["gather"] == rows["rfactor"] == ["passed", "passed"]
    assert rows["tensorize"] == rows["dot_4x4_sdot"] == rows["unsafe_set_dtype"] == ["n/a", "n/a"]
    assert rows["softmax"] == ["not run", "not run"] and "NO CASE" not in output


FEW_CASES = """
from conformance import runner
from refcomp.spec import instructions
from refcomp import ops

kept = [(file, case) for file, case in runner.all_cases() if case.get("name") in ("split", "integer division")]
folded = {"name": "folded", "value": "exp(constant(0.0))", "want": "1.0"}
runner.all_cases = lambda: [*kept, ("extra", folded)]
instructions.INSTRUCTIONS = {"dot_4x4_sdot": instructions.INSTRUCTIONS["dot_4x4_sdot"]}
"""


def test_a_whole_run_fails_for_want_of_a_case_though_every_test_passes(tmp_path):
    (tmp_path / "few_cases.py").write_text(FEW_CASES)
    files = [f"conformance/test_{name}.py" for name in ("cases", "operators", "instructions")]
    status, output, rows = suite(tmp_path, *files, "-p", "few_cases", "-n", "2", "--target", "interp")
    assert status == 1 and "3 passed" in output and " failed" not in output, output
    assert (rows["floor_divide"], rows["split"], rows["dot_4x4_sdot"]) == (["passed"], ["passed"], ["n/a"])
    assert rows["exp"] == rows["softmax"] == rows["fuse"] == ["NO CASE"]
    assert re.search("NO CASE on interp, among the operators: absolute, ", output)


@pytest.mark.parametrize(("options", "wanted", "mark"), [([], 0, "interpreted"), (["--hardware"], 1, None)])
def test_what_did_not_run_on_hardware_is_told_apart(tmp_path, options, wanted, mark):
    chosen = "conformance/test_instructions.py", "-k", "shuffle_1_int32", "--target", "cuda"
    status, output, rows = suite(tmp_path, *chosen, *options, CUDA_VISIBLE_DEVICES="")
    assert status == wanted and ("NONE ON HARDWARE" if mark else "1 error") in output
    assert rows["shuffle_1_int32"] == [mark] * bool(mark)


@needs_cc
def test_the_example_keeps_a_users_text_out_of_its_code_and_refuses_what_it_lacks(tmp_path, monkeypatch):
    install_example(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    message = '*/ "\n#error é'
    program = func(
        "free: i32[2]; 長: i32[2]", f"for int in range(2):\n  assert free[int] > 0, {message!r}\n  長[int] = free[int]"
    )
    kernel, unaligned = refcomp.build(program, "cc"), np.zeros(9, np.uint8)[1:].view(np.int32)
    assert kernel.source.isascii() and "#error" not in kernel.source
    assert kernel(np.int32([3, 4]), unaligned).tolist() == [3, 4]
    with pytest.raises(refcomp.Trap, match=re.escape(message)):
        kernel(np.int32([3, 0]))
    with pytest.raises(refcomp.TargetError, match="no GPU threads"):
        refcomp.build(refcomp.lower(program, "cuda"), "cc")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(refcomp.TargetError, match="no cc on the PATH"):
        refcomp.build(program, "cc")(np.int32([3, 4]))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("unmade", ("= CcBackend()", "= CcBackend"), "must name an instance of refcomp.backend.Backend"),
        ("unfinished", ("def passes", "def pases"), "cannot be loaded: TypeError.*passes"),
    ],
)
def test_a_broken_back_end_says_why_and_leaves_the_others_alone(tmp_path, monkeypatch, name, change, message):
    install_example(tmp_path, name, change)
    install_example(tmp_path, "whole")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(refcomp.TargetError, match=message):
        find_target(name)
    assert find_target("whole")[1].name == "whole"


def test_the_example_imports_only_public_names():
    trees = [ast.parse(path.read_text()) for path in EXAMPLE.glob("refcomp_cc/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name.partition(".")[0] == "refcomp"} == {"refcomp", "refcomp.backend"}


def test_the_names_for_back_ends_are_those_listed():
    protocol, _, names = (ROOT / "docs/guides/backends.md").read_text("utf-8").partition("## Names")

    def first_column(text):
        return dict(re.findall(r"`(\w+)(?:\((.*?)\))?`", "".join(re.findall(r"^\| (`.*?) \|", text, re.M))))

    assert first_column(protocol).keys() == {name for name in vars(backend.Backend) if not name.startswith("_")}
    assert sorted(first_column(names)) == sorted(backend.__all__)
    for name, listed in first_column(names).items():
        assert not listed or f"{', '.join(field.name for field in fields(getattr(backend, name)))},".startswith(
            f"{listed},"
        )


def test_the_instruction_table_is_current():
    assert instruction_table.PAGE.read_text("utf-8") == instruction_table.page(), "run python -m docs.instruction_table"
