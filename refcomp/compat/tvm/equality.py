"""Structural equality: alpha-equivalence, which passes over the names of variables, buffers and blocks."""

from __future__ import annotations

from dataclasses import fields, is_dataclass

from refcomp.compat.tvm.modules import Mod, members
from refcomp.compat.tvm.names import export
from refcomp.spec.expr import Buffer, Var
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Block, Func
from refcomp.spec.node import Node
from refcomp.spec.scalar import Scalar

_LABELS = {Var: ["name"], Buffer: ["name"], Block: ["name"], Func: ["name"]}
_LABELS[Graph] = ["name", "input_names", "output_names", "model"]


def _canonical(value: object, numbers: dict[Node, int]) -> object:
    """A tree in which each variable and buffer has a number, in the order of their definitions, for its name."""
    if isinstance(value, tuple):
        return tuple(_canonical(part, numbers) for part in value)
    if not (isinstance(value, Node) and is_dataclass(value)):
        return repr(value) if isinstance(value, float) else value  # so that -0.0 is not 0.0, and NaN is NaN
    if isinstance(binder := vars(value).get("var"), Var):  # two loops may reuse a name
        numbers[binder] = max(numbers.values(), default=0) + 1
    number = numbers.setdefault(value, max(numbers.values(), default=0) + 1) if type(value) in (Var, Buffer) else None
    kept = [field.name for field in fields(value) if field.name not in _LABELS.get(type(value), ())]
    return type(value), number, *(_canonical(getattr(value, name), numbers) for name in kept)


def _key(value: Mod | Scalar, map_free_vars: bool) -> object:
    if isinstance(value, Scalar):  # all of an expression's variables are free
        return _canonical(value.expr, {}) if map_free_vars else value.expr, value.dtype
    return {name: _canonical(x, {}) if isinstance(x, Func | Graph) else x for name, x in members(value).items()}


@export("ir.structural_equal")
def structural_equal(lhs: Mod | Scalar, rhs: Mod | Scalar, map_free_vars: bool = False) -> bool:
    """Whether two programs differ only in the names within them."""
    return _key(lhs, map_free_vars) == _key(rhs, map_free_vars)


@export("ir.assert_structural_equal")
def assert_structural_equal(lhs: Mod | Scalar, rhs: Mod | Scalar, map_free_vars: bool = False) -> None:
    """Raise a ValueError unless two programs are structurally equal."""
    if not structural_equal(lhs, rhs, map_free_vars):
        raise ValueError(f"the programs differ:\n{lhs}\n\n{rhs}")
