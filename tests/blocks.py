"""Reads and runs the fenced blocks of a page. `python tests/blocks.py PAGE` runs the slow ones too, in this folder.

A block's first line gives its language, and then the file that answers for it, unless the language has a default. A
`text` block that follows another is what that one prints.
"""

import doctest
import importlib
import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

QUICK, SLOW = "tests/project/test_docs.py", "tests/manual.py"
DEFAULTS = {"python": QUICK, "console": QUICK, "sh": SLOW}
BLOCK = re.compile(r"^( *)```(\w*) ?(\S*)\n(.*?)^\1```\n(?:\n?```text\n(.*?)^```\n)?", re.M | re.S)
TESTS = re.compile(r"^(?:python -m )?(?=tox|pytest)", re.M)


class Block(NamedTuple):
    language: str
    runner: str | None
    text: str
    shown: str


def blocks(page):
    found = BLOCK.findall(page.read_text("utf-8"))
    return [Block(kind, runner or DEFAULTS.get(kind), text, shown) for _, kind, runner, text, shown in found]


def _expect(shown, action, *arguments):
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        action(*arguments)
    flags, printed = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, printed.getvalue()
    assert not shown or doctest.OutputChecker().check_output(shown, printed, flags), f"{printed}\nis not\n{shown}"


def _python(text, names):
    (path := Path(f"snippet{len(list(Path().glob('snippet*.py')))}.py").absolute()).write_text(text, "utf-8")
    importlib.invalidate_caches()  # an earlier block may have installed something
    try:
        exec(compile(text, path, "exec"), names)  # decorators read their source from the file
    except Exception as error:
        if not text.splitlines()[error.__traceback__.tb_next.tb_lineno - 1].endswith("# raises"):
            raise
        print(f"{type(error).__name__}: {error}")


def _command(line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "refcomp", f"{line}: a console block is for refcomp's own commands; use an sh block"
    status = importlib.import_module("refcomp.tools.cli").main(arguments)
    assert status == int(line.partition("# exits with ")[2] or 0), f"{line}\n{sys.stdout.getvalue()}"


def _shell(text):
    """A line that starts tests is a test already, so it only has to find them."""
    script = re.sub(r"^tox\b", "tox config", TESTS.sub("", text), flags=re.M)
    environment = os.environ | {"PYTEST_ADDOPTS": "--collect-only"}
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
    print(done.stdout, end="")


def run(page, runners):
    """Run a page's blocks in order, and hold each to what the page says it prints."""
    names = {"__name__": "page"}
    for block in (block for block in blocks(page) if block.runner in runners and block.language in DEFAULTS):
        if block.language == "python":
            _expect(block.shown, _python, block.text, names)
        elif block.language == "sh":
            _expect(block.shown, _shell, block.text)
        else:
            assert block.language == "console" and block.text.startswith("$ "), block
            for line, shown in re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", block.text, re.M):
                _expect(shown.strip("\n") and shown, _command, line)


if __name__ == "__main__":
    run(Path(sys.argv[1]), (QUICK, SLOW))
