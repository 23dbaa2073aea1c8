"""A feature whose extra is missing gives the command that adds it. install.py runs those commands."""

import re
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from refcomp.support import extras

ROOT = Path(__file__).parents[2]
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture
def installed(monkeypatch):
    listed = ["numpy>=2", 'unicorn<2.2,>=2.1; extra == "arm"', "tflite ; extra == 'arm'", 'dask; extra == "farm"']
    monkeypatch.setattr(metadata, "requires", lambda name: listed)


@pytest.mark.parametrize(
    ("pip", "start"),
    [(True, [sys.executable, "-m", "pip", "install"]), (None, ["uv", "pip", "install", "--python", sys.executable])],
)
def test_the_command_names_this_python_and_the_packages(installed, monkeypatch, pip, start):
    monkeypatch.setattr(extras, "find_spec", lambda name: pip)
    assert shlex.split(extras.install_command("arm")) == [*start, "unicorn<2.2,>=2.1", "tflite"]


def test_a_checkout_that_is_not_installed(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no such package"))
    assert shlex.split(extras.install_command("arm"))[-2:] == ["-e", f"{ROOT}[arm]"]


def test_there_is_one_message_and_every_extra_for_users_has_it():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "refcomp").rglob("*.py"))
    assert "pip install" not in source
    assert set(re.findall(r'lacking\(".*", "(\w+)"\)', source)) == DECLARED.keys() - {
        "test",
        "lint",
        "browser",
        "bench",
    }
