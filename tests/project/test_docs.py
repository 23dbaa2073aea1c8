"""The manual's snippets and commands run and print what it says, its links lead somewhere, and its lists are whole."""

import inspect
import re
import shutil
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import pytest

import refcomp
from refcomp.spec import instructions
from refcomp.tools import cli
from tests import blocks, contributing
from tests.blocks import BLOCK

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("C*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
API = (ROOT / "docs/reference/api.md").read_text("utf-8")
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pages
def test_snippets(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(instructions, "REGISTERED", {})
    blocks.run(page, [blocks.QUICK])


def lines_of(text):
    return {line.partition("  #")[0].strip() for line in text.replace(" && ", "\n").splitlines()}


@pages
def test_something_answers_for_every_block(page):
    """It is a test that names the page, or a file that has each of the block's lines. Only a diagram needs none."""
    assert "```" not in BLOCK.sub("", page.read_text("utf-8")).replace("` ```", ""), "a fence is malformed"
    for block in blocks.blocks(page):
        is_diagram = not block.language and set(block.text) & set("─│▶▼")
        if not is_diagram and not (block.runner in (blocks.QUICK, blocks.SLOW) and block.language in blocks.DEFAULTS):
            assert block.runner, f"nothing runs {block}"
            source = (ROOT / block.runner).read_text("utf-8")
            names_it = block.runner.endswith(".py") and re.search(rf'["/]{page.name}"', source)
            assert names_it or all(line in source for line in lines_of(block.text)), block


@pages
def test_the_scripts_options_and_environments_that_are_named_exist(page):
    text, tox = page.read_text("utf-8"), (ROOT / "tox.ini").read_text()
    environments = {*re.findall(r"\[testenv:(\w+)]", tox), "py311-install", "py315-install"}
    assert set(",".join(re.findall(r"tox -e ([a-z0-9,-]+)", text)).split(",")) <= {"", *environments}
    for path in re.findall(r"(?<!new\s`)\b(?:benchmarks|conformance|docs|examples|refcomp|tests)/[\w/*]+\.\w+", text):
        assert list(ROOT.glob(path)), path
    for script, rest in re.findall(r"\bpython (benchmarks/\w+\.py)([^`#\n]*)", text):
        source = (ROOT / script).read_text("utf-8")
        assert [option for option in re.findall(r"--[\w-]+", rest) if option not in source] == [], script
    for module in re.findall(r"\bpython -m ((?:conformance|docs|tests)\.\w+)", text):
        assert find_spec(module), module


@pages
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_modules_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(paths) > 30 and [path for path in paths if not (ROOT / "refcomp" / path).exists()] == []


def test_the_recipes_diffs_still_apply(tmp_path):
    """Following a recipe is too slow for the default run, and a diff is what an unrelated change outdates."""
    found = contributing.BLOCK.findall("".join(contributing.RECIPES.values()))
    diffs = [(file, text) for file, language, text in found if language == "diff"]
    assert diffs
    for file, text in diffs:
        contributing.patch(Path(shutil.copy(ROOT / file, tmp_path)), text)


def test_the_template_on_the_cpu_page_is_the_real_one():
    (shown,) = (block.text for block in blocks.blocks(ROOT / "docs/internals/cpu.md") if block.language == "llvm")
    assert shown.split() == dict(instructions.lookup("dot_4x2_sse2").emit)["llvm"].split()


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if not re.search(rf"[/(]{page.name}\)", index)] == ["index.md"]


def section(title):
    return API.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_the_public_names_are_those_listed():
    listed = set(re.findall(r"(?:^\||`,) `refcomp\.([\w.]+)", section("Names"), re.M))
    modules = ("debug", "interp", "onnx", "script", "torch", "tuner")
    public = {
        *refcomp.__all__,
        *(f"{module}.{name}" for module in modules for name in getattr(refcomp, module).__all__),
    }
    assert listed == public - set(modules)


def test_the_signatures_are_those_listed():
    for name, listed in re.findall(r"^\| `refcomp\.([\w.]+)(\(.*?\))`", section("Names"), re.M):
        signature = inspect.signature(reduce(getattr, name.split("."), refcomp))
        bare = [param.replace(annotation=param.empty) for param in signature.parameters.values()]
        assert listed == str(signature.replace(parameters=bare, return_annotation=signature.empty)).replace("'", '"')


def test_the_settings_are_those_listed():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "refcomp").rglob("*.py"))
    assert set(re.findall(r"REFCOMP_\w+", source)) == set(re.findall(r"REFCOMP_\w+", section("Settings")))


def test_every_option_is_in_the_manual(capsys):
    manual = (ROOT / "docs/reference/cli.md").read_text("utf-8")
    for command in cli.COMMANDS:
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        options = set(re.findall(r"--\w+", capsys.readouterr().out)) - {"--help"}
        assert f"## refcomp {command}\n" in manual and options <= set(re.findall(r"--\w+", manual))
