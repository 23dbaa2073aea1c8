"""Structural equality, which passes over the names of variables, buffers and blocks."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

from refcomp.compat.tvm.building import members
from refcomp.compat.tvm.names import offer
from refcomp.spec.expr import Buffer, Var
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Block, Func
from refcomp.spec.node import Node
from refcomp.spec.scalar import Scalar

_LABELS = {Var: ["name"], Buffer: ["name"], Block: ["name"], Func: ["name"]}
_LABELS[Graph] = ["name", "input_names", "output_names", "model"]


def _form(value: Any, numbers: dict[Any, int]) -> Any:
    """A tree in which each variable and buffer has a number, in the order of their definitions, for its name."""
    if isinstance(value, tuple):
        return tuple(_form(part, numbers) for part in value)
    if not (isinstance(value, Node) and is_dataclass(value)):
        return repr(value) if isinstance(value, float) else value
    if isinstance(binder := vars(value).get("var"), Var):  # two loops may reuse a name
        numbers[binder] = max(numbers.values(), default=0) + 1
    number = numbers.setdefault(value, max(numbers.values(), default=0) + 1) if type(value) in (Var, Buffer) else None
    kept = [field.name for field in fields(value) if field.name not in _LABELS.get(type(value), ())]
    return type(value), number, *(_form(getattr(value, name), numbers) for name in kept)


def _forms(value: Any) -> Any:
    if isinstance(value, Scalar):
        return value.expr, value.dtype
    return {name: _form(x, {}) if isinstance(x, Func | Graph) else x for name, x in members(value).items()}


@offer("ir.structural_equal")
def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two programs differ only in the names within them."""
    if map_free_vars and isinstance(lhs, Scalar) and isinstance(rhs, Scalar):
        return lhs.dtype is rhs.dtype and _form(lhs.expr, {}) == _form(rhs.expr, {})
    return _forms(lhs) == _forms(rhs)


@offer("ir.assert_structural_equal")
def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise a ValueError unless two programs are structurally equal."""
    if not structural_equal(lhs, rhs, map_free_vars):
        raise ValueError(f"the programs differ:\n{lhs}\n\n{rhs}")
