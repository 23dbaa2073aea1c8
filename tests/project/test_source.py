"""The shape of the package's source: short parts that each say their job, light layers, and nothing unused."""

import ast
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEXTS = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in sorted(ROOT.glob("refcomp/**/*.py"))}
MOST_LINES_A_FILE, MOST_LINES_A_FUNCTION = 500, 60
DRAWN_WITH_RICH = ("refcomp/support/progress.py", "refcomp/support/tables.py")
FOUND_BY_NAME = (
    "refcomp/frontend/onnx/readers/",
    "refcomp/ops/",
    "refcomp/compat/",
)
"""Their public names are looked up by a reader's table, or belong to another library's interface."""


@cache
def trees():
    return {name: ast.parse(text) for name, text in TEXTS.items()}


@cache
def statements():
    return [(name, node) for name, tree in trees().items() for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def nodes(kinds):
    return [(name, node) for name, node in statements() if isinstance(node, kinds)]


def test_every_module_opens_with_its_job():
    assert len(trees()) > 100
    assert not [name for name, tree in trees().items() if not ast.get_docstring(tree)]


def test_files_and_functions_are_short():
    assert not [name for name, text in TEXTS.items() if text.count("\n") > MOST_LINES_A_FILE]
    lengths = {f"{name}: {node.name}": node.end_lineno - node.lineno + 1 for name, node in nodes(ast.FunctionDef)}
    assert not [function for function, length in lengths.items() if length > MOST_LINES_A_FUNCTION]


def test_no_function_rebinds_a_global():
    assert not [f"{name}: {node.names}" for name, node in nodes(ast.Global)]


def test_functions_import_our_own_modules_under_the_import_lock():
    """The command line has one thread. Elsewhere, write `with lazy_import():` around the import."""
    locked = {part for _, node in nodes(ast.With) if "lazy_import" in ast.unparse(node.items[0]) for part in node.body}
    inner = [(name, part) for name, node in nodes(ast.FunctionDef) for part in ast.walk(node) if part not in locked]
    ours = [(name, part) for name, part in inner if isinstance(part, ast.ImportFrom) and "refcomp" in part.module]
    assert not [f"{name}:{part.lineno}" for name, part in ours if not name.startswith("refcomp/tools/cli/")]


def test_spec_and_interp_need_only_numpy_and_ml_dtypes():
    """Imports within functions count too. Only what a terminal shows is drawn with another library."""
    imported = [(name, node.module) for name, node in nodes(ast.ImportFrom)]
    imported += [(name, alias.name) for name, node in nodes(ast.Import) for alias in node.names]
    imported = [(name, module) for name, module in imported if name not in DRAWN_WITH_RICH]
    light = {module.split(".")[0] for name, module in imported if name.split("/")[1] in ("support", "spec", "interp")}
    assert light - sys.stdlib_module_names == {"refcomp", "numpy", "ml_dtypes"}


def defined(node):
    """The names that a top-level statement defines. A decorator may register a function, which is a use."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [] if isinstance(node, ast.FunctionDef) and node.decorator_list else [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]


def test_every_top_level_name_is_used():
    """A test's use does not count. One in a benchmark, the API's page or pyproject.toml does."""
    others = [
        ROOT / "docs/reference/api.md",
        ROOT / "pyproject.toml",
        *ROOT.glob("benchmarks/*.py"),
        *ROOT.glob("docs/*.py"),
    ]
    everything = "\n".join([*TEXTS.values(), *(path.read_text("utf-8") for path in others)])
    mentions = Counter(re.findall(r"\w+", everything))
    unused = [
        f"{name}: {word}"
        for name, tree in trees().items()
        for word in (word for node in tree.body for word in defined(node))
        if mentions[word] == 1 and not word.startswith("__") and (word[0] == "_" or not name.startswith(FOUND_BY_NAME))
    ]
    assert not unused
