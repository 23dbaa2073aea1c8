"""`IRModule`, calls between its members, the passes over it, and structural equality, which passes over names.

A module is a dict of refcomp's programs. As `refcomp.parse` does, one program alone may stand for its module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from functools import partial, reduce

from refcomp.compat.tvm.arrays import Values, to_host
from refcomp.compat.tvm.names import SEE_GUIDE, accept_only, export, export_all
from refcomp.spec.expr import Buffer, Var
from refcomp.spec.graph import Graph, Program, call, leaves, resized, trace
from refcomp.spec.ir import Block, Func
from refcomp.spec.node import Node
from refcomp.spec.scalar import Scalar
from refcomp.spec.tensor import Tensor
from refcomp.spec.text import Module, as_program
from refcomp.support.errors import Error, InvalidProgram

Member = Func | Program
Mod = Member | Mapping[str, Member]
Params = Mapping[str | Tensor, Values]
Pass = Callable[[Mod], Mod]
Tensors = Tensor | Sequence[Tensor]

_DONE_BY_BUILD = (
    "LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR DeadCodeElimination InferType DefaultGPUSchedule"
)
_PASS_HINTS = (  # each chooses among ways to compute the same results
    "disable_vectorize disable_storage_rewrite disable_cse_tir disable_assert noalias use_async_copy merge_static_smem "
    "enable_buffer_level_predication usmp LoopPartition UnrollLoop Simplify InjectDoubleBuffer FuseOps backend"
)


@export("IRModule ir.IRModule ir.module.IRModule")
class IRModule(Module):
    """Programs by name."""

    from_expr = staticmethod(lambda expr: IRModule({"main": expr}))
    update_func = Module.__setitem__


def call_tir(gvar: Func, args: Tensors, out_sinfo: Tensors | None = None, out_ty: Tensors | None = None) -> Tensors:
    """The results of a func, whose size parameters take the extents of the arguments and of the stated results."""
    if not isinstance(gvar, Func):
        raise InvalidProgram(f"only a func of the module can be called, not {gvar!r}; {SEE_GUIDE}")
    given, wanted = leaves(args, Tensor), leaves([out_sinfo, out_ty], Tensor)
    pairs = [zip(p.shape, x.buffer.shape, strict=False) for p, x in zip(gvar.params, given + wanted, strict=False)]
    func = resized(gvar, {size: extent for pair in pairs for size, extent in pair if isinstance(size, Var)})
    results = call(func.with_attr("member", gvar.name), given)  # `members` finds the func again by this name
    if repr(list(results)) != repr(wanted):
        raise InvalidProgram(f"{gvar.name} gives {list(results)}, but the call says {wanted}")
    return results if isinstance(out_sinfo or out_ty, Sequence) else results[0]


def members(mod: Mod) -> dict[str, Member]:
    """The programs of a module, by name.

    A graph holds its callees by value, where TVM's holds their names. So the graphs are linked again here, to the
    module's funcs as they are now, which may be after a schedule.
    """
    if not isinstance(mod, Mapping):
        return {getattr(mod, "name", "main"): mod}

    def call_latest(callee: object, args: Sequence[Tensor]) -> Tensors:
        results, name = call(callee, args), dict(getattr(callee, "annotations", ())).get("member", "")
        return call_tir(func.but(name=name), args, results) if isinstance(func := mod.get(name), Func) else results

    callers = {name: x for name, x in mod.items() if isinstance(x, Graph) and not x.model and len(mod) > 1}
    return {**mod, **{name: graph.like(*trace(graph, call_latest)) for name, graph in callers.items()}}


@export("relay.build_module.bind_params_by_name")
def bind_params(mod: Mod, params: Params | None, func_name: str = "main") -> Mod:
    """A module in which some inputs of one graph are constants."""
    if not params:
        return mod
    if not isinstance(graph := mod[func_name], Graph):
        raise InvalidProgram(f"params can be bound only in a graph, and {func_name} is a {type(graph).__name__}")
    graph = graph.bind({key.name if isinstance(key, Tensor) else key: to_host(x) for key, x in params.items()})
    return as_program({**mod, func_name: graph}) if isinstance(mod, Mapping) else graph


@export("relax.get_default_pipeline")
def _identity_pass(*options: object, **named: object) -> Pass:
    """A pass whose work `build` always does, and which therefore leaves a module as it is."""
    if any(isinstance(option, Mapping) and option for option in (*options, *named.values())):
        raise Error(f"a pass cannot be given rules of your own; {SEE_GUIDE}")
    return lambda mod: mod


@export("relax.get_pipeline")
def get_pipeline(name: str = "zero", **options: object) -> Pass:
    """One of Relax's standard pipelines, all of whose work `build` does."""
    if name not in ("zero", "default", "default_build"):
        raise Error(f"there is no pipeline {name!r}; {SEE_GUIDE}")
    accept_only(options, "enable_warning")
    return _identity_pass()


@export("transform.PassContext ir.transform.PassContext")
def pass_context(
    opt_level: int = 2,
    required_pass: object = None,
    disabled_pass: object = None,
    instruments: object = None,
    config: Mapping[str, object] | None = None,
) -> AbstractContextManager[None]:
    """Which passes run changes no result. An option that would, or that would call the user's code, is refused."""
    unknown = [key for key in config or () if key.partition(".")[2].partition(".")[0] not in _PASS_HINTS.split()]
    accept_only([*unknown, "instruments"] if instruments else unknown, "")
    return nullcontext()


export_all("relax.transform relay.transform tir.transform", **dict.fromkeys(_DONE_BY_BUILD.split(), _identity_pass))
export_all("transform ir.transform", Sequential=lambda passes: partial(reduce, lambda mod, step: step(mod), passes))
export("relax.transform.BindParams")(lambda func_name, params: partial(bind_params, params=params, func_name=func_name))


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
