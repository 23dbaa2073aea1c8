"""The text form, TVMScript: what TVM prints loads, and what refcomp prints loads back equal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from refcomp.spec.ir import Func
from refcomp.spec.node import Listing, Node
from refcomp.spec.text import printer
from refcomp.spec.text.module import GraphReader, read_module
from refcomp.spec.text.source import quoting, split, syntax
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats

T = TypeVar("T")


@default_floats()
def parse_module(text: str, origin: str = "", read_graph: GraphReader[T] | None = None) -> dict[str, Func | T]:
    """The funcs of a text by name, and its graphs if there is a reader for them. Errors name `origin`, as a file."""
    lines = split(text)
    with quoting(lines, origin):
        return read_module(syntax(lines).body, read_graph)


class Module(dict[str, T], Listing):
    """Several programs, by name."""

    def __missing__(self, name: str) -> T:
        if name == "main" and len(self) == 1:
            return next(iter(self.values()))
        raise InvalidProgram(f"the module has no {name!r}; it has {', '.join(self)}")

    def __str__(self) -> str:
        return printer.module(str(x.but(name=name) if isinstance(x, Node) else x) for name, x in self.items())


def as_program(programs: Mapping[str, T]) -> T | Module[T]:
    """The only program of a module, or else the module."""
    return next(iter(programs.values())) if len(programs) == 1 else Module(programs)
