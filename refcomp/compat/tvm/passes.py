"""Passes and pipelines. Building does the work of TVM's own, so those leave a module as it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce

from refcomp.compat.tvm.modules import Mod, Pass, bind_params, listed, replaced
from refcomp.compat.tvm.names import SEE_GUIDE, accept_only, export, export_all
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.support.errors import Error

_DONE_BY_BUILD = (
    "LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR DeadCodeElimination InferType DefaultGPUSchedule "
    "Normalize CanonicalizeBindings EliminateCommonSubexpr DecomposeOpsForInference FuseTransposeMatmul "
    "RewriteDataflowReshape ToNonDataflow RemovePurityChecking CallTIRRewrite StaticPlanBlockMemory RewriteCUDAGraph "
    "LowerAllocTensor KillAfterLastUse LowerRuntimeBuiltin VMShapeLower AttachGlobalSymbol"
)
_PASS_HINTS = (  # each chooses among ways to compute the same results
    "disable_vectorize disable_storage_rewrite disable_cse_tir disable_assert noalias use_async_copy merge_static_smem "
    "enable_buffer_level_predication usmp LoopPartition UnrollLoop Simplify InjectDoubleBuffer FuseOps backend"
)
Pipeline = Callable[..., Pass]


@export("relax.get_default_pipeline")
def _identity_pass(*options: object, **named: object) -> Pass:
    """A pass whose work `build` always does, and which therefore leaves a module as it is."""
    if any(isinstance(option, Mapping) and option for option in (*options, *named.values())):
        raise Error(f"a pass cannot be given rules of your own; {SEE_GUIDE}")
    return lambda mod: mod


def _standard(**options: object) -> Pass:
    accept_only(options, "enable_warning")
    return _identity_pass()


_PIPELINES: dict[str, Pipeline] = dict.fromkeys(("zero", "default", "default_build"), _standard)


@export("relax.register_pipeline")
def register_pipeline(name: str) -> Callable[[Pipeline], Pipeline]:
    if name in _PIPELINES:
        raise Error(f"there is a pipeline {name!r} already")
    return partial(_PIPELINES.setdefault, name)


@export("relax.get_pipeline")
def get_pipeline(name: str = "zero", **options: object) -> Pass:
    if name not in _PIPELINES:
        raise Error(f"there is no pipeline {name!r}; {SEE_GUIDE}")
    return _PIPELINES[name](**options)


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


def _users_pass(kind: type | None, pass_func: Callable[..., Mod] | None = None, **labels: object) -> object:
    """A decorator for a function or a class that changes a module, or each of its members of one `kind`."""
    accept_only(labels, "opt_level name traceable")
    if pass_func is None:
        return partial(_users_pass, kind)

    def run(change: Callable[..., Mod], mod: Mod) -> Mod:
        if kind is None:
            return change(replaced(mod, {}), None)
        members = listed(mod).items()
        return replaced(mod, {name: change(x, mod, None)["main"] for name, x in members if isinstance(x, kind)})

    if not inspect.isclass(pass_func):
        return partial(run, pass_func)
    method = "transform_function" if kind else "transform_module"
    return type(pass_func.__name__, (pass_func,), {"__call__": lambda self, mod: run(getattr(self, method), mod)})


export_all("relax.transform relay.transform tir.transform", **dict.fromkeys(_DONE_BY_BUILD.split(), _identity_pass))
export_all("transform ir.transform", Sequential=lambda passes: partial(reduce, lambda mod, step: step(mod), passes))
export_all("transform ir.transform", module_pass=partial(_users_pass, None))
export("relax.transform.function_pass")(partial(_users_pass, Graph))
export("tir.transform.prim_func_pass")(partial(_users_pass, Func))
export("relax.transform.BindParams")(lambda func_name, params: partial(bind_params, params=params, func_name=func_name))
