"""Targets, modules, `build` and what it returns."""

from __future__ import annotations

import copy
import json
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
from refcomp.spec.text import Module, as_program
from refcomp.tvm.arrays import Device, NDArray, array, device, to_host
from refcomp.tvm.names import PAGE, Partial, fill, ignore, offer
from refcomp.tvm.operators import linked
from refcomp.tvm.stages import Stages

_ENTERED = ContextVar[tuple[Any, ...]]("entered", default=())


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
        return next((scope for scope in _ENTERED.get()[::-1] if isinstance(scope, cls)), None)


@offer("target.Target")
class Target(str, Scope, Partial):
    """A target's spelling, from TVM's text, dict or JSON. The host is always this machine."""

    kind = property(lambda self: SimpleNamespace(name="cuda" if device(self).type == "cuda" else self.split()[0]))

    def __new__(cls, target: Any = None, host: Any = None) -> Self:
        target = target or cls.current() or "llvm"
        target = json.loads(target) if isinstance(target, str) and target.startswith("{") else target
        if isinstance(target, Mapping):
            options = {key: ",".join(v) if isinstance(v, list) else v for key, v in target.items() if key != "host"}
            kind = options.pop("tag", "") or options.get("kind")
            target = " ".join([str(kind), *(f"-{key}={value}" for key, value in options.items() if key != "kind")])
        kind, *words = re.sub(r"( -[\w-]+) +(?=\w)", r"\1=", str(target)).split() or [""]
        on_gpu = device(kind).type == "cuda"  # a GPU's limits follow from its architecture
        return super().__new__(cls, " ".join([kind, *(w for w in words if not on_gpu or "-arch=" in w)]))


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
    if isinstance(mod, Stages):
        mod = sch if (sch := mod.apply(args)).trace else sch.func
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
        self._inputs: dict[str, NDArray] = {}
        self._outputs: tuple[NDArray, ...] = ()

    def __getitem__(self, name: str) -> Callable[..., GraphModule]:
        return lambda *devices: copy.copy(self)

    def set_input(self, key: str | int | None = None, value: Any = None, **named: Any) -> None:
        """Copy inputs in, by name or position. Those that `params` made constant are passed over."""
        names = self.kernel.input_names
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


@offer("ir.assert_structural_equal")
def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise a ValueError unless two programs are equal, in their names too."""
    if members(lhs) != members(rhs):
        raise ValueError(f"the programs differ:\n{lhs}\n\n{rhs}")


def _done_by_build(*options: Any, **named: Any) -> Callable[[Any], Any]:
    """A pass whose work `build` always does, and which therefore leaves a module as it is."""
    return lambda mod: mod


@offer("relax.get_pipeline")
def get_pipeline(name: str = "zero", **options: Any) -> Callable[[Any], Any]:
    if name not in ("zero", "default", "default_build"):
        raise refcomp.Error(f"there is no pipeline {name!r}; {PAGE}")
    return _done_by_build()


_PASSES = (
    "LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR DeadCodeElimination InferType DefaultGPUSchedule"
)
fill("relax.transform relay.transform tir.transform", **dict.fromkeys(_PASSES.split(), _done_by_build))
fill("transform ir.transform", PassContext=lambda *level, **options: nullcontext())
fill("transform ir.transform", Sequential=lambda passes: partial(reduce, lambda mod, step: step(mod), passes))
offer("relax.transform.BindParams")(lambda func_name, params: partial(bound, params=params, func_name=func_name))
offer("relax.get_default_pipeline")(_done_by_build)
offer("relax.VirtualMachine contrib.graph_executor.GraphModule")(lambda built, *device, **options: built)
offer("target.cuda")(lambda model="", arch="": Target(f"cuda -arch={arch}" if arch else "cuda"))
offer("ir.structural_equal")(lambda lhs, rhs, map_free_vars=False: members(lhs) == members(rhs))
offer("TVMError error.TVMError")(refcomp.Error)
