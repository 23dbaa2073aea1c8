"""Turns text into a Python syntax tree of bounded size, without running it, and places errors in that text."""

from __future__ import annotations

import ast
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refcomp.spec.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_LINES, excess
from refcomp.spec.node import N
from refcomp.spec.text.spelling import HEADER, VERSIONS
from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import across_forks

_SYNTAX_DEPTH = MAX_DEPTH + 10  # a module, a class, a def and a typed literal add levels that the IR lacks
_FILE = "<tvmscript>"
_PARSING = across_forks(threading.RLock())
"""Some releases of Python 3.11 and 3.12 count the depth of `ast.parse` for all threads together, and then fail."""
_BLANKS = " \t\f\xa0"
_PASTED_SPACE = re.compile(r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)|\xa0""")  # a web page's, outside strings
_GENERIC = re.compile(r"( *def \w+)\[([\w ,:]*)\]")  # how TVM declares sizes under Python 3.12, which 3.11 cannot parse
_TOO_DEEP = f"statements and expressions nest more than {MAX_DEPTH} deep"


class ParseError(InvalidProgram):
    """A fault at a known place. `column` counts from 0, in UTF-8 bytes as `ast` does."""

    def __init__(self, reason: str, line: int = 1, column: int = 0) -> None:
        super().__init__(f"line {line}, column {column + 1}: {reason}")
        self.reason, self.line, self.column = reason, line, column


def fail(node: ast.AST, reason: str) -> ParseError:
    """The error to raise for a fault at `node`."""
    return ParseError(reason, getattr(node, "lineno", 1), getattr(node, "col_offset", 0))


def limited(node: ast.AST, tree: N) -> N:
    """What `node` was read as, unless that is past a limit. Checking each part as it is made bounds all recursion."""
    if reason := excess(tree):
        raise fail(node, reason)
    return tree


@contextmanager
def placing(node: ast.AST) -> Iterator[None]:
    """Put an error raised within at `node`, unless it has a place already."""
    try:
        yield
    except InvalidProgram as error:
        raise error if isinstance(error, ParseError) else fail(node, str(error)) from None


@contextmanager
def quoting(lines: list[str], origin: str = "") -> Iterator[None]:
    """Add the faulty line, and a caret, to an error raised within."""
    try:
        yield
    except ParseError as error:
        line = lines[min(error.line, len(lines)) - 1]
        column = len(line.encode(errors="replace")[: error.column].decode(errors="ignore"))
        start = max(column - 60, min(column, len(line) - len(line.lstrip())))
        excerpt = "".join(char if char.isprintable() else " " for char in line[start : start + 110]).rstrip()
        reason = error.reason if len(error.reason) < 400 else f"{error.reason[:400]}..."
        place = f"{origin}{', ' * bool(origin)}line {error.line}, column {column + 1}"
        quoted = f"\n    {excerpt}\n    {' ' * (column - start)}^" if excerpt else ""
        raise InvalidProgram(f"{place}: {reason}{quoted}") from None


def split(text: str) -> list[str]:
    """The lines of a text, whatever its line ends, and without a terminal's colours."""
    # The cut leaves a text that is past the limit still past it, even if it is all CR LF.
    text = text[: 2 * MAX_CHARACTERS + 4].removeprefix("\ufeff").removesuffix("\x1a")
    if len(text) <= MAX_CHARACTERS:
        text = re.sub(r"\x1b\[[\d;]*m", "", text)  # the colours of TVM's show()
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n", MAX_LINES)


def _check_lines(lines: list[str]) -> None:
    seen = -1
    for number, line in enumerate(lines, 1):
        seen += len(line) + 1
        if seen > MAX_CHARACTERS or number > MAX_LINES:
            raise ParseError(f"the text has more than {MAX_CHARACTERS:,} characters or {MAX_LINES:,} lines", number)
        if bad := re.search("[\0\ud800-\udfff]", line):
            raise ParseError(f"this is not text: it holds {bad[0]!r}", number, len(line[: bad.start()].encode()))
        if (header := re.match(rf"\s*{HEADER}(\d+)", line)) and header[1] not in VERSIONS:
            raise ParseError(f"this is version {header[1]} of the text form, but the newest is {VERSIONS[-1]}", number)


def _parse(lines: list[str], tab: int) -> ast.Module:
    """Parse with the margin of the first definition taken off, and report columns as they were with it."""
    rests = [line.lstrip(_BLANKS) for line in lines]
    rests = [_PASTED_SPACE.sub(lambda found: found[1] or " ", rest) if "\xa0" in rest else rest for rest in rests]
    widths = [len(line[: len(line) - len(rest)].expandtabs(tab)) for line, rest in zip(lines, rests, strict=True)]
    # What stands before the first definition, such as imports and its decorator, may have any margin.
    first = next((place for place, rest in enumerate(rests) if rest.startswith(("def ", "class "))), 0)
    widths = [max(width - widths[first], 0) * (place > first) for place, width in enumerate(widths)]
    clean = ["" if rest.startswith("```") else " " * width + rest for width, rest in zip(widths, rests, strict=True)]

    # `def f[n](...)` loses its brackets here, keeping its columns, and gets `n = TypeVar` as a first statement below.
    generics = {number: found for number, line in enumerate(clean, 1) if (found := _GENERIC.match(line))}
    for number, found in generics.items():
        clean[number - 1] = found[1].ljust(found.end()) + found.string[found.end() :]

    def column(line: int, offset: int) -> int:
        original, rest = lines[line - 1], rests[line - 1]
        return max(offset - widths[line - 1], 0) + len(original[: len(original) - len(rest)].encode())

    try:
        with _PARSING:
            warnings.filterwarnings("ignore", module=_FILE)  # `catch_warnings` would change them for every thread
            tree = ast.parse("\n".join(clean), _FILE)
    except SyntaxError as error:
        line = min(max(error.lineno or 1, 1), len(lines))
        offset = len(clean[line - 1][: max((error.offset or 1) - 1, 0)].encode())
        raise ParseError(error.msg, line, column(line, offset)) from None
    except (RecursionError, MemoryError):  # Python's own parser overflowed, and does not say where
        line = 1 + max(range(len(lines)), key=lambda place: len(rests[place]))
        raise ParseError(_TOO_DEEP, line, column(line, 0)) from None
    except ValueError as error:
        raise ParseError(str(error)) from None
    # Not recursive, since this is what finds out whether the tree is too deep for recursion.
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if hasattr(node, "lineno") and hasattr(node, "col_offset"):
            node.col_offset = column(node.lineno, node.col_offset)
            if depth > _SYNTAX_DEPTH:
                raise fail(node, _TOO_DEEP)
        if isinstance(node, ast.FunctionDef) and node.lineno in generics:
            for name in re.findall(r"(\w+)(?:\s*:\s*\w+)?", generics[node.lineno][2]):
                size = ast.Assign([ast.Name(name)], ast.Name("TypeVar"), lineno=node.lineno, end_lineno=node.lineno)
                node.body.insert(0, ast.fix_missing_locations(size))
        pending += [(child, depth + (type(child) is not ast.Tuple)) for child in ast.iter_child_nodes(node)]
    return tree


def _outline(tree: ast.Module) -> list[tuple[int, int | None]]:
    return [(node.lineno, node.end_lineno) for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def syntax(lines: list[str]) -> ast.Module:
    """The syntax tree of some lines. Tabs may stand for four columns or eight, if only one reading makes sense."""
    _check_lines(lines)
    tabbed = next((number for number, line in enumerate(lines, 1) if re.match(r" *\t", line)), 0)
    trees, errors = [], []
    for tab in (4, 8) if tabbed else (4,):
        try:
            trees.append(_parse(lines, tab))
        except ParseError as error:
            errors.append(error)
    if not trees:
        raise errors[0]
    if len(trees) > 1 and _outline(trees[0]) != _outline(trees[1]):
        raise ParseError("the nesting depends on how wide a tab is; indent with only tabs or only spaces", tabbed)
    return trees[0]


def dotted(node: ast.AST) -> str:
    """A name such as `T.axis.remap`, or that of the function called. It is empty for anything else."""
    node = node.func if isinstance(node, ast.Call) else node
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *parts[::-1]]) if isinstance(node, ast.Name) else ""


def api(node: ast.AST) -> str:
    """What follows `T.` in a name or a call, with TVM's newer names for blocks and copies put back to the older."""
    found = re.fullmatch(r"(?:T|Tx|(?:(?:tvm|refcomp)\.(?:script\.)?)?tirx?)\.(.+)", dotted(node))
    return found[1].replace("sblock", "block").replace("ptx.cp.async_.", "ptx_") if found else ""


def plain(node: ast.expr) -> Any:
    """The value of a Python literal."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError):
        raise fail(node, "expected a literal") from None


def arguments(call: ast.expr, required: str, optional: str = "", ignored: str = "") -> dict[str, ast.expr]:
    """A call's arguments by name. Each of the three lists of names is separated by spaces."""
    if not isinstance(call, ast.Call):
        raise fail(call, f"{dotted(call)} must be called")
    names = f"{required} {optional}".split()
    if len(call.args) > len(names):
        raise fail(call, f"{dotted(call)} takes at most {len(names)} arguments, not {len(call.args)}")
    given = dict(zip(names, call.args, strict=False))
    for keyword in call.keywords:
        if keyword.arg in given or keyword.arg not in names + ignored.split():
            raise fail(keyword, f"{dotted(call)} does not take `{keyword.arg or '**'}` here")
        given[str(keyword.arg)] = keyword.value
    for name in required.split():
        if name not in given:
            raise fail(call, f"{dotted(call)} needs its `{name}`")
    return given


def argument(call: ast.expr, name: str) -> ast.expr:
    """The only argument of a call."""
    return arguments(call, name)[name]


def items(node: ast.expr) -> list[ast.expr]:
    """The items of a tuple or a list, or else the expression alone."""
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
