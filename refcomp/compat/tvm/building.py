"""Targets, modules, `build` and what it returns."""

from __future__ import annotations

import copy
import json
import platform
import re
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

import refcomp
from refcomp.compat.tvm.arrays import Device, NDArray, array, device, to_host
from refcomp.compat.tvm.names import PAGE, Partial, fill, ignore, offer
from refcomp.compat.tvm.operators import linked
from refcomp.compat.tvm.stages import Stages
from refcomp.spec.text import Module, as_program

_ENTERED = ContextVar[tuple[Any, ...]]("entered", default=())
_GPU_HINTS = (  # a GPU's limits follow from its architecture, and a library would only change the speed
    "keys tag model libs device max_num_threads max_threads_per_block max_shared_memory_per_block registers_per_block "
    "thread_warp_size l2_cache_size_bytes"
)
_PASS_HINTS = (  # each chooses among ways to compute the same results
    "disable_vectorize disable_storage_rewrite disable_cse_tir disable_assert noalias use_async_copy merge_static_smem "
    "enable_buffer_level_predication usmp LoopPartition UnrollLoop Simplify InjectDoubleBuffer FuseOps backend"
)


class Scope(AbstractContextManager[Any]):
    """A setting that holds within a `with` statement."""

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *error: Any) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    @classmethod
    def current(cls, allow_none: bool = True) -> Any:
        """The innermost one, or None."""
        found = next((scope for scope in _ENTERED.get()[::-1] if isinstance(scope, cls)), None)
        if found is None and not allow_none:
            raise refcomp.Error(f"no {cls.__name__} is entered")
        return found


@offer("target.Target")
class Target(str, Scope, Partial):
    """A target's spelling, from TVM's text, dict or JSON. The host is always this machine."""

    kind = property(lambda self: SimpleNamespace(name="cuda" if device(self).type == "cuda" else self.split()[0]))

    def __new__(cls, target: Any = None, host: Any = None) -> Self:
        target = target or cls.current() or "llvm"
        _check_host(host)
        target = json.loads(target) if isinstance(target, str) and target.startswith("{") else target
        if isinstance(target, Mapping):
            _check_host(target.get("host"))
            options = {key: ",".join(v) if isinstance(v, list) else v for key, v in target.items() if key != "host"}
            kind = options.pop("tag", "") or options.get("kind")
            target = " ".join([str(kind), *(f"-{key}={value}" for key, value in options.items() if key != "kind")])
        kind, *words = re.sub(r"( -[\w-]+) +(?=\w)", r"\1=", str(target)).split() or [""]
        if device(kind).type == "cuda":
            ignore([word.lstrip("-").partition("=")[0] for word in words], f"arch {_GPU_HINTS}")
            words = [word for word in words if "-arch=" in word]
        return super().__new__(cls, " ".join([kind, *words]))


def _check_host(host: Any) -> None:
    """The code that calls a kernel always runs here, so a host that names another machine is refused."""
    if host and (triple := re.search(r"-mtriple=(\w+)", Target(host))) and triple[1] != platform.machine():
        raise refcomp.TargetError(f"the host is always this machine, not {triple[1]}; {PAGE}")


class Database(Scope, Partial):
    """A folder of tuning records, which `build` uses within a `with`. It holds on to the folder's `owner`."""

    def __init__(self, work_dir: Any, owner: Any = None) -> None:
        self.work_dir, self._owner = work_dir, owner


def members(mod: Any) -> dict[str, Any]:
    """The programs of a module, by name."""
    return linked(mod) if isinstance(mod, Mapping) else {getattr(mod, "name", "main"): mod}


@offer("IRModule ir.IRModule ir.module.IRModule")
class IRModule(Module):
    """Programs by name."""

    from_expr = staticmethod(lambda expr: IRModule({"main": expr}))
    update_func = Module.__setitem__


class Library(Partial):
    """Built `kernels`, by name. It is TVM's runtime module, its executable and its virtual machine."""

    entry_name = property(lambda self: "main" if "main" in self.kernels else next(iter(self.kernels)))
    mod = module = property(lambda self: self)
    imports = imported_modules = property(lambda self: [self])

    def __init__(self, kernels: Mapping[str, Any]) -> None:
        self.kernels = Module(kernels)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(_call, self.kernels[name])

    get_function = __getitem__

    def __call__(self, *args: Any) -> Any:
        return self[self.entry_name](*args)

    def get_source(self, fmt: str = "") -> str:
        """LLVM IR or CUDA C."""
        return "\n".join(kernel.source for kernel in self.kernels.values())

    inspect_source = get_source

    def time_evaluator(self, func_name: str, dev: Device, *counts: int, **named: int) -> Callable[..., Any]:
        """A function that times calls with its arguments."""
        return lambda *args: _timed(partial(self[func_name], *args), dev, *counts, **named)


def _call(kernel: Any, *args: Any, **named: Any) -> Any:
    result = kernel(*(value.array if isinstance(value, NDArray) else value for value in args), **named)
    result = (result,) if getattr(kernel, "output_names", ()) == ("output.0",) else result
    return tuple(map(NDArray, result)) if isinstance(result, tuple) else None if result is None else NDArray(result)


def _timed(call: Callable[[], Any], dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: int = 0) -> Any:
    """The seconds that a call takes: the mean of `number` calls, `repeat` times, after one to warm up."""
    if min(number, repeat) < 1:
        raise refcomp.Error(f"number and repeat must be at least 1, not {number} and {repeat}")
    call()
    results: list[float] = []
    while len(results) < repeat:
        dev.sync()
        start = time.perf_counter()
        for _ in range(number):
            call()
        dev.sync()
        if (seconds := time.perf_counter() - start) * 1e3 < min_repeat_ms:
            number *= 2
        else:
            results.append(seconds / number)
    summary = {name: float(getattr(np, name)(results)) for name in ("mean", "median", "min", "max", "std")}
    return SimpleNamespace(**summary, results=tuple(results))


@offer("build compile tir.build relax.build")
def build(mod: Any, args: Any = None, target: Any = None, *, name: str = "", params: Any = None, **passes: Any) -> Any:
    """Compile a func, a graph, a module, or a te schedule with its `args`. The target may come second."""
    ignore(passes, "target_host pipeline relax_pipeline tir_pipeline exec_mode executor runtime mod_name system_lib")
    args, target = (None, args) if isinstance(args, str | Mapping) else (args, target)
    _check_host(passes.get("target_host"))
    if isinstance(mod, Stages):
        mod = sch if (sch := mod.apply(args)).trace else sch.func
    for step in filter(None, map(passes.get, ("pipeline", "relax_pipeline", "tir_pipeline"))):
        mod = (step if callable(step) else get_pipeline(step))(mod)
    programs = members(bound(mod, params))
    if list(programs) == ["main"]:
        programs = {name or getattr(programs["main"], "name", "main"): programs["main"]}
    work_dir = Database.current() and Database.current().work_dir
    return Library({key: refcomp.build(x, str(Target(target)), work_dir=work_dir) for key, x in programs.items()})


@offer("lower")
def lower(mod: Any, args: Any = None, name: str = "main", simple_mode: bool = False) -> Any:
    """The loops of a te schedule, as a func."""
    return mod.apply(args).func.with_attr("global_symbol", name) if isinstance(mod, Stages) else mod


@offer("relay.build_module.bind_params_by_name")
def bound(mod: Any, params: Mapping[Any, Any] | None, func_name: str = "main") -> Any:
    """A module in which some inputs of one graph are constants."""
    if not params:
        return mod
    graph = mod[func_name].bind({getattr(key, "name", key): to_host(value) for key, value in params.items()})
    return as_program({**mod, func_name: graph}) if isinstance(mod, Mapping) else graph


@offer("relay.build")
class GraphModule(Partial):
    """A built Relay module. It is also the executor that `module["default"](device)` gives."""

    def __init__(self, ir_mod: Any, target: Any = None, *, params: Any = None, **executor: Any) -> None:
        (self.kernel,) = build(ir_mod["main"], target=target, params=params, **executor).kernels.values()
        self._device, self._bound = device(Target(target)), set(params or ())
        self._name = executor.get("mod_name", "default")
        self._inputs: dict[str, NDArray] = {}
        self._outputs: tuple[NDArray, ...] = ()

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name in ("set_input", "run", "get_output", "get_num_outputs"):
            return getattr(self, name)
        if name != self._name:
            raise refcomp.Error(f"the module has no function {name!r}; {PAGE}")
        return lambda *devices: copy.copy(self)

    def set_input(self, key: str | int | None = None, value: Any = None, **named: Any) -> None:
        """Copy inputs in, by name or position. Keywords that `params` made constant are passed over."""
        names = self.kernel.input_names
        if key in self._bound:
            raise refcomp.Error(f"{key!r} is a constant, since it was among the params that the module was built with")
        named |= {} if key is None else {dict[Any, str](enumerate(names)).get(key, str(key)): value}
        if unknown := named.keys() - {*names, *self._bound}:
            raise refcomp.Error(f"there is no input {min(unknown)!r}; the inputs are {', '.join(names)}")
        self._inputs = self._inputs | {name: array(named[name], self._device) for name in names if name in named}

    def run(self, **named: Any) -> None:
        """Compute the outputs."""
        self.set_input(**named)
        result = _call(self.kernel, **{name: value.array for name, value in self._inputs.items()})
        self._outputs = result if isinstance(result, tuple) else (result,)

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """An output of the last run."""
        if index not in range(len(self._outputs)):
            raise refcomp.Error(f"there is no output {index}: `run` has given {len(self._outputs)}")
        return self._outputs[index].copyto(out) if out else self._outputs[index]

    def get_num_outputs(self) -> int:
        return len(self.kernel.output_names)

    def benchmark(self, device: Device, repeat: int = 5, number: int = 5, min_repeat_ms: int = 0) -> Any:
        """The time of `run`."""
        return _timed(self.run, device, number, repeat, min_repeat_ms)


def _done_by_build(*options: Any, **named: Any) -> Callable[[Any], Any]:
    """A pass whose work `build` always does, and which therefore leaves a module as it is."""
    if any(isinstance(option, Mapping) and option for option in (*options, *named.values())):
        raise refcomp.Error(f"a pass cannot be given rules of your own; {PAGE}")
    return lambda mod: mod


@offer("transform.PassContext ir.transform.PassContext")
def pass_context(
    opt_level: int = 2,
    required_pass: Any = None,
    disabled_pass: Any = None,
    instruments: Any = None,
    config: Any = None,
) -> AbstractContextManager[None]:
    """Which passes run changes no result. An option that would, or that would call the user's code, is refused."""
    unknown = [key for key in config or () if key.partition(".")[2].partition(".")[0] not in _PASS_HINTS.split()]
    ignore([*unknown, *["instruments"] * bool(instruments)], "")
    return nullcontext()


@offer("relax.get_pipeline")
def get_pipeline(name: str = "zero", **options: Any) -> Callable[[Any], Any]:
    if name not in ("zero", "default", "default_build"):
        raise refcomp.Error(f"there is no pipeline {name!r}; {PAGE}")
    ignore(options, "enable_warning")
    return _done_by_build()


_PASSES = (
    "LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR DeadCodeElimination InferType DefaultGPUSchedule"
)
fill("relax.transform relay.transform tir.transform", **dict.fromkeys(_PASSES.split(), _done_by_build))
fill("transform ir.transform", Sequential=lambda passes: partial(reduce, lambda mod, step: step(mod), passes))
offer("relax.transform.BindParams")(lambda func_name, params: partial(bound, params=params, func_name=func_name))
offer("relax.get_default_pipeline")(_done_by_build)
offer("relax.VirtualMachine contrib.graph_executor.GraphModule")(lambda built, *device, **options: built)
offer("target.cuda")(lambda model="", arch="": Target(f"cuda -arch={arch}" if arch else "cuda"))
offer("TVMError error.TVMError")(refcomp.Error)
