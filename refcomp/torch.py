"""PyTorch's exported programs as graphs. `torch.compile(model, backend="refcomp")` needs no import at all."""

from __future__ import annotations

from importlib.util import find_spec

from refcomp.spec.graph import Graph
from refcomp.support.errors import Error
from refcomp.support.extras import lacking
from refcomp.support.locks import lazy_import

__all__ = ["from_exported_program"]


def from_exported_program(program: object) -> Graph:
    """The graph of what `torch.export.export` gave, with its weights as constants and its dynamic shapes as sizes."""
    if not find_spec("torch"):
        raise Error(lacking("reading a torch model", "torch"))
    with lazy_import():
        from refcomp.frontend.torch import interface
    return interface.from_exported_program(program)
