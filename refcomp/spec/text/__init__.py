"""The text form, TVMScript: what TVM prints loads, and what refcomp prints loads back equal."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from refcomp.spec import ir
from refcomp.spec.expr import Buffer, Expr
from refcomp.spec.text import printer
from refcomp.spec.text.spelling import HEADER, VERSION

GRAPH_TEXT = "refcomp.spec.graph_text"


def _program_lines(program: Any) -> list[str]:
    return printer.function(program) if isinstance(program, ir.Func) else import_module(GRAPH_TEXT).lines(program)


def show(node: Any) -> str:
    """The text of an expression, a statement, a tuple of statements, a func, a graph, or a module of those by name."""
    match node:
        case Expr():
            return printer.expression(node)
        case ir.Tile():
            return printer.element(node.buffer, node.indices)
        case ir.Axis():
            return printer.axis_line(node)
        case Buffer():
            return f"{node.name}: T.Buffer({printer.buffer_type(node)})"
        case ir.Stmt() | tuple():
            return "\n".join(printer.suite(node if isinstance(node, tuple) else (node,), {}))
        case Mapping():
            members = [line for program in node.values() for line in ("", *_program_lines(program))]
            lines = ["@I.ir_module", "class Module:", *printer.indent(members[1:])]
        case _:
            lines = _program_lines(node)
    return "\n".join([f"{HEADER}{VERSION}", *lines])
