"""How large and how deep a program may be, so that it fits in memory and recursive passes fit Python's stack."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from refcomp.spec.node import Node, children
from refcomp.support.errors import Error, InvalidProgram

MAX_CHARACTERS = 4_000_000
MAX_LINES = 100_000
MAX_NODES = 1_000_000
MAX_CALLS = 100_000
"""The operators of a model, with the bodies of its functions counted at each call."""
MAX_EXPANSION = 200_000
"""The syntax nodes of a func's macros and helper functions, counted at each call."""
MAX_NESTED_CALLS = 16
MAX_ITEMS = 4096
"""The items of a tuple in a func's text."""
MAX_LANES = 32_768
MAX_STEPS = 10_000
"""The statements of a trace."""
MAX_DEPTH = 150
"""Statements and expressions within one another, counted together."""
MAX_INDENT = 90
"""Levels of indentation in the text form. Python reads at most 100."""
MAX_RANK = 32
MAX_BYTES = 2**62


def measure(root: Node) -> tuple[int, int]:
    """The number of nodes in a tree, and its depth. It does not recurse, and visits a shared subtree once."""
    pending = [root]
    while pending:
        state = pending[-1].__dict__
        if "_measure" not in state:
            below = children(pending[-1])
            missing = [child for child in below if "_measure" not in child.__dict__]
            if missing:
                pending += missing
                continue
            size = depth = 0
            for child in below:
                count, deep = child.__dict__["_measure"]
                size, depth = size + count, deep if deep > depth else depth
            state["_measure"] = size + 1, depth + 1
        pending.pop()
    return root.__dict__["_measure"]


def excess(root: Node) -> str | None:
    """Which limit a tree is past, if any."""
    size, depth = measure(root)
    if depth > MAX_DEPTH:
        return f"statements and expressions nest more than {MAX_DEPTH} deep"
    return f"the program has more than {MAX_NODES:,} nodes" if size > MAX_NODES else None


@contextmanager
def bounded() -> Iterator[None]:
    """Around work on a user's program, or as its decorator: what runs out before a limit is met is an error too."""
    try:
        yield
    except RecursionError as error:
        raise InvalidProgram("the program nests too deep for Python's stack") from error.with_traceback(None)
    except MemoryError as error:
        raise Error(f"this does not fit in memory{': ' * bool(str(error))}{error}") from None
