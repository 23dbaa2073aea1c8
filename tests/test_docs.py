"""The manual's snippets and commands run and print what it says, its links lead somewhere, and its lists are whole."""

import doctest
import inspect
import re
import shlex
import shutil
from functools import reduce
from pathlib import Path

import pytest

import refcomp
from refcomp import cli
from refcomp.spec import instructions
from refcomp.store import cache, records

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
API = (ROOT / "docs/api.md").read_text("utf-8")
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def assert_printed(capsys, shown):
    printed = "".join(capsys.readouterr())
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not shown or doctest.OutputChecker().check_output(shown, printed, flags), f"{printed}\nis not\n{shown}"


@pages
def test_snippets(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(instructions, "REGISTERED", {})
    names = {"__name__": "page"}
    for count, (language, text, shown) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        if language == "python":
            (path := tmp_path / f"snippet{count}.py").write_text(text, "utf-8")  # decorators read their source
            exec(compile(text, path, "exec"), names)
            assert_printed(capsys, shown)
        for command, shown in re.findall(r"^\$ refcomp (.*)\n((?:[^$].*\n|\n)*)", text, re.M) * (language == "console"):
            status = cli.main(shlex.split(command, comments=True))
            assert status == int(command.partition("# exits with ")[2] or 0), command
            assert_printed(capsys, shown.strip("\n") and shown)


@pages
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page_and_the_command_that_ci_runs():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert re.search(r"^(.*) && (.*/tox)$", readme, re.M).expand(r"\1\n\2\n") in (ROOT / ".ci/run").read_text()


def section(title):
    return API.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_the_public_names_are_those_listed():
    listed = set(re.findall(r"(?:^\||`,) `refcomp\.([\w.]+)", section("Names"), re.M))
    modules = ("debug", "interp", "onnx", "script", "tuner")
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


def test_the_stored_formats_are_marked_as_listed(capsys):
    schedule = refcomp.Schedule(refcomp.load(ROOT / "examples/matmul.tvmscript"))
    cli.main(["verify", "absent", "absent", "--json"])
    samples = [schedule.func, schedule.trace, schedule.trace.to_json(), capsys.readouterr().out]
    samples += [f"version = {records.VERSION}", cache.MAGIC]
    marks = re.findall(r"`(.*)`", section("Stored formats"))
    assert [mark for mark, sample in zip(marks, samples, strict=True) if mark not in str(sample)] == []


def test_every_option_is_in_the_manual(capsys):
    manual = (ROOT / "docs/cli.md").read_text("utf-8")
    for command in cli._COMMANDS:
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        options = set(re.findall(r"--\w+", capsys.readouterr().out)) - {"--help"}
        assert f"## refcomp {command}\n" in manual and options <= set(re.findall(r"--\w+", manual))
