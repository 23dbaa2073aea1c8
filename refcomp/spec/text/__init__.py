"""The text form, TVMScript: what TVM prints loads, and what refcomp prints loads back equal."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from refcomp.spec import ir
from refcomp.spec.expr import Expr
from refcomp.spec.node import Printable
from refcomp.spec.text import printer
from refcomp.spec.text.spelling import HEADER, VERSION
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats

GRAPH_TEXT = "refcomp.spec.graph_text"


def _program_lines(program: Any) -> list[str]:
    return printer.function(program) if isinstance(program, ir.Func) else import_module(GRAPH_TEXT).lines(program)


@default_floats()
def show(node: Any) -> str:
    """The text of an expression, a statement, a tuple of statements, a func, a graph, or a module of those by name."""
    match node:
        case Expr():
            return printer.expression(node)
        case ir.Stmt() | tuple():
            return "\n".join(printer.suite(node if isinstance(node, tuple) else (node,), {}))
        case Mapping():
            members = [line for name, x in node.items() for line in ("", *_program_lines(x.but(name=name)))]
            lines = ["@I.ir_module", "class Module:", *printer.indent(members[1:])]
        case _:
            lines = _program_lines(node)
    return "\n".join([f"{HEADER}{VERSION}", *lines])


@default_floats()
def parse_module(text: str, origin: str = "") -> dict[str, Any]:
    """The funcs and graphs of a text, by name. Errors name `origin`, such as a file."""
    from refcomp.spec.text.module import read_module
    from refcomp.spec.text.source import quoting, split, syntax

    lines = split(text)
    with quoting(lines, origin):
        return read_module(syntax(lines).body)


class Module(dict[str, Any], Printable):
    """Several programs, by name."""

    def __missing__(self, name: str) -> Any:
        if name == "main" and len(self) == 1:
            return as_program(self)
        raise InvalidProgram(f"the module has no {name!r}; it has {', '.join(self)}")

    def __str__(self) -> str:
        return show(self)


def as_program(programs: Mapping[str, Any]) -> Any:
    """The only program of a module, or else the module."""
    return next(iter(programs.values())) if len(programs) == 1 else Module(programs)
