"""Follows each recipe of CONTRIBUTING.md to the letter, in a copy of the checkout. `tox -e contributing` runs it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RECIPES = dict(
    re.findall(r"^## Add an? ([\w ]+)\n(.*?)(?=^## |\Z)", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.M | re.S)
)
BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?^```(\w+) tests/contributing.py\n(.*?)^```\n", re.M | re.S)
RESULTS = {
    "operator": ("soft_shrink", "operators.md", "cpu", "tests/spec/test_operators.py -k 'docs or each_check'"),
    "ONNX reader": ("ThresholdedRelu", "operators.md", None, "tests/spec/test_operators.py -k docs"),
    "rewrite": ("common_factor", None, None, None),
    "primitive": ("mirror", "primitives.md", "cpu", "tests/schedule -k 'reference_page or every_step'"),
    "instruction": (
        "add_16_saturating",
        "instruction_table.md",
        "cpu",
        "tests/project/test_conformance.py -k instruction_table",
    ),
    "rule": ("short_sums", None, None, None),
    "back end": ("reorder", None, "walk", None),
}
"""What each recipe adds, the page that must gain it, a target that must pass it, and the other tests that watch it."""


def patch(path, diff):
    """Apply a diff without headers, whose hunks a blank line parts."""
    text = path.read_text("utf-8")
    for hunk in diff.split("\n\n"):
        old, new = ("".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[0] != other) for other in "+-")
        assert text.count(old) == 1, f"{path.name} no longer has\n{old}"
        text = text.replace(old, new)
    path.write_text(text, "utf-8")


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe(recipe, tmp_path):
    name, page, target, watchers = RESULTS[recipe]
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    settings = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(clone), str(site)]),
    }

    def run(commands):
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=clone, env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, commands + done.stdout + done.stderr

    for file, language, text in BLOCK.findall(RECIPES[recipe]):
        if language == "sh":
            text = text.replace("pip install ", f"pip install --target '{site}' ")
            run(text.replace("pytest conformance ", "pytest conformance --table table.md "))
        elif language == "diff":
            patch(clone / file, text)
        else:
            (path := clone / file).parent.mkdir(exist_ok=True)
            path.write_text(path.read_text("utf-8") + "\n\n" + text if path.exists() else text, "utf-8")
    if target:
        header, *rows = (re.split(r" *\| *", line) for line in (clone / "table.md").read_text().splitlines())
        assert [row[header.index(target)] for row in rows if row[1:2] == [name]] == ["passed"]
    run("ruff check && ruff format --check")
    if page:
        after, before = ((folder / "docs/reference" / page).read_text("utf-8") for folder in (clone, ROOT))
        assert any(name in line for line in set(after.splitlines()) - set(before.splitlines()))
        run(f"pytest {watchers}")
