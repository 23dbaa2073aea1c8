"""`IRModule`, and structural equality, which passes over names.

A module is a dict of refcomp's programs. As `refcomp.parse` does, one program alone may stand for its module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import MappingProxyType

from refcomp.compat.tvm.arrays import NDArray, Values, to_host
from refcomp.compat.tvm.calls import linked
from refcomp.compat.tvm.names import export, export_all
from refcomp.spec.expr import Buffer, Var
from refcomp.spec.graph import Graph, Program
from refcomp.spec.ir import Block, Func
from refcomp.spec.node import GlobalVar, Node
from refcomp.spec.scalar import Scalar
from refcomp.spec.tensor import Tensor
from refcomp.spec.text import Module
from refcomp.support.errors import InvalidProgram

Member = Func | Program
Mod = Member | Mapping[str, Member]
Params = Mapping[str | Tensor, Values]
Pass = Callable[[Mod], Mod]
Tensors = Tensor | Sequence[Tensor]


@export("IRModule ir.IRModule ir.module.IRModule")
class IRModule(Module):
    """Programs by name. An importer leaves the weights in `params`, and a tuning pass its records in `database`."""

    params: Mapping[str, Sequence[NDArray]] = MappingProxyType({})
    database: object = None
    from_expr = staticmethod(lambda expr: IRModule({"main": expr}))
    update_func = Module.__setitem__
    clone = lambda self: replaced(self, {})  # noqa: E731


def replaced(mod: Mod, changes: Mapping[str, Member], **attributes: object) -> IRModule:
    """A copy of a module, with some members or attributes changed."""
    result = IRModule({**listed(mod), **changes})
    vars(result).update(vars(mod) if isinstance(mod, IRModule) else {}, **attributes)
    return result


def listed(mod: Mod) -> Mapping[str, Member]:
    """The programs of a module, by name, as it holds them."""
    return mod if isinstance(mod, Mapping) else {getattr(mod, "name", "main"): mod}


def members(mod: Mod) -> dict[str, Member]:
    """The programs of a module, by name.

    A graph holds its callees by value, where TVM's holds their names. So the graphs are linked again here, to the
    module's funcs as they are now, which may be after a schedule.
    """
    given = listed(mod)
    return {name: linked(x, given) if isinstance(x, Graph) else x for name, x in given.items()}


@export("relay.build_module.bind_params_by_name")
def bind_params(mod: Mod, params: Params | None, func_name: str = "main") -> Mod:
    """A module in which some inputs of one graph are constants."""
    if not params:
        return mod
    if not isinstance(graph := mod[func_name], Graph):
        raise InvalidProgram(f"params can be bound only in a graph, and {func_name} is a {type(graph).__name__}")
    graph = graph.bind({key.name if isinstance(key, Tensor) else key: to_host(x) for key, x in params.items()})
    return replaced(mod, {func_name if func_name in mod else graph.name: graph}) if isinstance(mod, Mapping) else graph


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


@export("ir.structural_equal ffi.structural_equal")
def structural_equal(lhs: Mod | Scalar, rhs: Mod | Scalar, map_free_vars: bool = False) -> bool:
    """Whether two programs differ only in the names within them."""
    return _key(lhs, map_free_vars) == _key(rhs, map_free_vars)


@export("ir.assert_structural_equal")
def assert_structural_equal(lhs: Mod | Scalar, rhs: Mod | Scalar, map_free_vars: bool = False) -> None:
    """Raise a ValueError unless two programs are structurally equal."""
    if not structural_equal(lhs, rhs, map_free_vars):
        raise ValueError(f"the programs differ:\n{lhs}\n\n{rhs}")


export_all("ir relax", GlobalVar=GlobalVar)
