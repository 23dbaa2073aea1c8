"""Targets, `build`, and the runtime modules and executors that it returns."""

from __future__ import annotations

import copy
import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Self

import numpy as np

from refcomp import driver
from refcomp.compat.tvm import arrays, libraries
from refcomp.compat.tvm.arrays import Device, NDArray, Values, array, device
from refcomp.compat.tvm.calls import SIZE, nested
from refcomp.compat.tvm.graphs import function
from refcomp.compat.tvm.intrinsics import implemented
from refcomp.compat.tvm.modules import Mod, Params, bind_params, listed, members
from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, accept_only, export, export_all
from refcomp.compat.tvm.passes import get_pipeline
from refcomp.compat.tvm.stages import TeSchedule
from refcomp.runtime.entries import FuncEntry
from refcomp.runtime.kernel import Kernel
from refcomp.runtime.saved import Ranges
from refcomp.spec.graph import Program, leaves, mapped
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Tensor
from refcomp.spec.text import Module
from refcomp.support.errors import Error, TargetError

TargetLike = str | Mapping[str, object] | None

_EXECUTOR = ".executor"
"""Ends the name of a Relay module's kernel in a library, which gives an executor for it."""
_ENTERED = ContextVar[tuple["Scope", ...]]("entered", default=())
_GPU_HINTS = (  # a GPU's limits follow from its architecture, and a library would only change the speed
    "keys tag model libs device max_num_threads max_threads_per_block max_shared_memory_per_block registers_per_block "
    "thread_warp_size l2_cache_size_bytes"
)


class Scope(Incomplete):
    """A setting that holds within a `with` statement."""

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    @classmethod
    def current(cls, allow_none: bool = True) -> Self | None:
        """The innermost one, or None."""
        found = next((scope for scope in _ENTERED.get()[::-1] if isinstance(scope, cls)), None)
        if found is None and not allow_none:
            raise Error(f"no {cls.__name__} is entered")
        return found


@export("target.Target")
class Target(str, Scope):
    """A target's spelling, from TVM's text, dict or JSON. The host is always this machine."""

    kind = property(lambda self: SimpleNamespace(name="cuda" if device(self).type == "cuda" else self.split()[0]))

    from_device = staticmethod(
        lambda dev: Target("cuda" if device(str(getattr(dev, "type", dev))).type == "cuda" else "llvm")
    )

    def __new__(cls, target: TargetLike = None, host: TargetLike = None) -> Self:
        _check_host(host)
        given = target or cls.current() or "llvm"
        given = json.loads(given) if isinstance(given, str) and given.startswith("{") else given
        if isinstance(given, Mapping):
            _check_host(given.get("host"))
            options = {key: ",".join(v) if isinstance(v, list) else v for key, v in given.items() if key != "host"}
            kind = options.pop("tag", "") or options.get("kind")
            given = " ".join([str(kind), *(f"-{key}={value}" for key, value in options.items() if key != "kind")])
        kind, *words = re.sub(r"( -[\w-]+) +(?=\w)", r"\1=", str(given)).split() or [""]  # "-key value" is "-key=value"
        if device(kind).type == "cuda":
            accept_only([word.lstrip("-").partition("=")[0] for word in words], f"arch {_GPU_HINTS}")
            words = [word for word in words if "-arch=" in word]
        return super().__new__(cls, " ".join([kind, *words]))


def _check_host(host: object) -> None:
    """The code that calls a kernel always runs here, so a host that names another machine is refused."""
    spelling = Target(host if isinstance(host, Mapping) else str(host)) if host else ""
    if (triple := re.search(r"-mtriple=(\w+)", spelling)) and triple[1] != platform.machine():
        raise TargetError(f"the host is always this machine, not {triple[1]}; {SEE_GUIDE}")


class Database(Scope):
    """A folder of tuning records, which `build` uses within a `with`. A temporary one lives as long as its `owner`."""

    def __init__(self, work_dir: str | Path, owner: object = None) -> None:
        self.work_dir, self._owner = work_dir, owner


class Library(Incomplete):
    """Built `kernels`, by name. It is TVM's runtime module, its executable and its virtual machine."""

    entry_name = property(lambda self: "main" if "main" in self.kernels else next(iter(self.kernels)))
    mod = module = property(lambda self: self)
    imports = imported_modules = property(lambda self: [self])

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self.kernels = Module(kernels)

    def jit(self) -> Library:
        return self

    def export_library(
        self, file_name: str | os.PathLike[str], *, workspace_dir: object = None, sizes: Ranges | None = None
    ) -> None:
        """Write every function into one file, for `load_module`. `sizes` is as for `Kernel.save`."""
        libraries.save(file_name, self.kernels, sizes)

    def __getitem__(self, name: str) -> Callable[..., object]:
        if kernel := self.kernels.get(name + _EXECUTOR):
            return lambda dev, *others: GraphModule(kernel, dev, (), name)
        if name == "stats" and name not in self.kernels:
            return lambda: "\n".join(f"{name}: {kernel!r}" for name, kernel in self.kernels.items())
        return partial(_call, self.kernels[name])

    def get_function(self, name: str) -> Callable[..., object]:
        return self[name]

    def __call__(self, *args: Values) -> object:
        return self[self.entry_name](*args)

    def get_source(self, fmt: str = "") -> str:
        """LLVM IR or CUDA C."""
        return "\n".join(kernel.source for kernel in self.kernels.values())

    inspect_source = get_source

    def time_evaluator(self, func_name: str, dev: Device, *counts: int, **named: int) -> Callable[..., SimpleNamespace]:
        """A function that times calls with its arguments."""
        return lambda *args: _timed(partial(self[func_name], *args), dev, *counts, **named)


@export("relax.VirtualMachine runtime.vm.VirtualMachine")
class VirtualMachine(Library):
    """A library that can also keep a function's arguments and results between calls."""

    def __init__(
        self, rt_mod: Library, device: object = None, memory_cfg: object = None, profile: bool = False
    ) -> None:
        super().__init__(rt_mod.kernels)
        self._inputs: dict[str, Callable[[], object]] = {}
        self._outputs: dict[str, object] = {}
        self._saved: dict[str, Callable[..., object]] = {"invoke_stateful": self.invoke_stateful}

    def __getitem__(self, name: str) -> Callable[..., object]:
        return self._saved.get(name) or super().__getitem__(name)

    def _bound(self, name: str, args: Sequence[object], named: Mapping[str, Values]) -> Callable[[], object]:
        return partial(self[name], *args, **{key: getattr(x, "array", x) for key, x in named.items()})

    def set_input(self, func_name: str, *args: object, **named: Values) -> None:
        self._inputs[func_name] = self._bound(func_name, args, named)

    def invoke_stateful(self, func_name: str) -> None:
        if func_name not in self._inputs:
            raise Error(f"{func_name} has no inputs; call set_input first")
        self._outputs[func_name] = self._inputs[func_name]()

    def get_outputs(self, func_name: str) -> object:
        if func_name not in self._outputs:
            raise Error(f"{func_name} has no outputs; call invoke_stateful first")
        return self._outputs[func_name]

    def save_function(self, func_name: str, saved_name: str, *args: object, **named: Values) -> None:
        """Give a name to a call with these arguments."""
        self._saved[saved_name] = self._bound(func_name, args, named)


def _items(args: Sequence[object]) -> list[object]:
    return [x for arg in args for x in (_items(arg) if isinstance(arg, tuple | list) else [arg])]


def _call(kernel: Kernel, /, *args: object, **named: object) -> object:
    """A graph takes a tuple as its items, and a size as the extent of an empty array. Its outputs' names nest them."""
    names, items = kernel.input_names, _items(args)
    if not isinstance(kernel.entry, FuncEntry) and len(items) == len(names):
        args = tuple(
            np.empty((x, 0), bool) if name.endswith(SIZE) and isinstance(x, int | np.integer) else x
            for name, x in zip(names, items, strict=True)
        )
    result = kernel(*(value.array if isinstance(value, NDArray) else value for value in args), **named)
    if isinstance(kernel.entry, FuncEntry) and kernel.entry.func.returns:
        return (result[-1] if isinstance(result, tuple) else result).item()
    given = {id(x.array): x for x in args if isinstance(x, NDArray)}  # one that is written in place comes back itself
    results = [
        given.get(id(y)) or NDArray(y) for y in (result if isinstance(result, tuple) else [result]) if y is not None
    ]
    if isinstance(kernel.entry, FuncEntry):
        return tuple(results) if isinstance(result, tuple) else next(iter(results), None)
    return nested(kernel.output_names, results)


def _timed(
    call: Callable[[], object], dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: int = 0
) -> SimpleNamespace:
    """The seconds that a call takes: the mean of `number` calls, `repeat` times, after one to warm up."""
    if min(number, repeat) < 1:
        raise Error(f"number and repeat must be at least 1, not {number} and {repeat}")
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


@export("build compile tir.build relax.build")
def build(
    mod: Mod | TeSchedule,
    args: Sequence[Tensor] | TargetLike = None,
    target: TargetLike = None,
    *,
    name: str = "",
    params: Params | None = None,
    **options: object,
) -> Library:
    """Compile a func, a graph, a module, or a te schedule with its `args`. The target may come second."""
    pipelines = "pipeline relax_pipeline tir_pipeline"
    accept_only(options, f"{pipelines} target_host exec_mode executor runtime mod_name system_lib")
    tensors, target = ((), args) if isinstance(args, str | Mapping) else (args or (), target)
    _check_host(options.get("target_host"))
    sch = None
    if isinstance(mod, TeSchedule):
        mod = (sch := mod.apply(tensors)).func
    for step in filter(None, map(options.get, pipelines.split())):
        mod = (step if callable(step) else get_pipeline(str(step)))(mod)
    mod = bind_params(mod, params)
    programs = members({key: implemented(x) if isinstance(x, Func) else x for key, x in listed(mod).items()})
    if list(programs) == ["main"]:
        programs = {name or getattr(programs["main"], "name", "main"): programs["main"]}
    database = getattr(mod, "database", None) or Database.current()
    work_dir = database.work_dir if database else None
    subjects = {key: sch if sch and sch.trace else x for key, x in programs.items()}  # or the default rules would apply
    return Library({key: driver.build(x, str(Target(target)), work_dir=work_dir) for key, x in subjects.items()})


@export("lower")
def lower(mod: Mod | TeSchedule, args: Sequence[Tensor] = (), name: str = "main", simple_mode: bool = False) -> Mod:
    """The loops of a te schedule, as a func."""
    return mod.apply(args).func.with_attr("global_symbol", name) if isinstance(mod, TeSchedule) else mod


class GraphModule(Incomplete):
    """A built Relay module. It is also the executor that `module["default"](device)` gives."""

    def __init__(self, kernel: Kernel, device: Device, bound: Iterable[object], name: str) -> None:
        self.kernel, self._device, self._bound, self._name = kernel, device, set(bound), name
        # These two are replaced and never changed in place, so that a shallow copy is an executor of its own.
        self._inputs: dict[str, NDArray] = {}
        self._outputs: tuple[NDArray, ...] = ()

    def __getitem__(self, name: str) -> Callable[..., object]:
        if name in ("set_input", "run", "get_output", "get_num_outputs"):
            return getattr(self, name)
        if name != self._name:
            raise Error(f"the module has no function {name!r}; {SEE_GUIDE}")
        return lambda *devices: copy.copy(self)

    def export_library(self, file_name: str | os.PathLike[str]) -> None:
        libraries.save(file_name, {self._name + _EXECUTOR: self.kernel})

    def set_input(self, key: str | int | None = None, value: Values = (), **named: Values) -> None:
        """Copy inputs in, by name or position. Keywords that `params` made constant are passed over."""
        if key in self._bound:
            raise Error(f"{key!r} is a constant, since it was among the params that the module was built with")
        if key is not None:
            named[dict[object, str](enumerate(self.kernel.input_names)).get(key, str(key))] = value
        self._copy_in(named)

    def _copy_in(self, values: Mapping[str, Values]) -> None:
        names = self.kernel.input_names
        if unknown := values.keys() - {*names, *self._bound}:
            raise Error(f"there is no input {min(unknown)!r}; the inputs are {', '.join(names)}")
        self._inputs = self._inputs | {name: array(values[name], self._device) for name in names if name in values}

    def run(self, **named: Values) -> None:
        """Compute the outputs."""
        self._copy_in(named)
        result = _call(self.kernel, **{name: value.array for name, value in self._inputs.items()})
        self._outputs = tuple(leaves(result, NDArray))

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """An output of the last run."""
        if index not in range(len(self._outputs)):
            raise Error(f"there is no output {index}: `run` has given {len(self._outputs)}")
        return self._outputs[index].copyto(out) if out else self._outputs[index]

    def get_num_outputs(self) -> int:
        return len(self.kernel.output_names)

    def benchmark(self, device: Device, repeat: int = 5, number: int = 5, min_repeat_ms: int = 0) -> SimpleNamespace:
        """The time of `run`."""
        return _timed(self.run, device, number, repeat, min_repeat_ms)


@export("relay.build")
def relay_build(ir_mod: Mod, target: TargetLike = None, *, params: Params | None = None, **options: str) -> GraphModule:
    (kernel,) = build(ir_mod["main"], target=target, params=params, **options).kernels.values()
    return GraphModule(kernel, device(Target(target)), params or (), options.get("mod_name", "default"))


@export("relay.create_executor relay.build_module.create_executor")
def create_executor(
    kind: str = "debug",
    mod: Mod | None = None,
    device: Device | None = None,
    target: TargetLike = "llvm",
    params: Params | None = None,
) -> SimpleNamespace:
    """Its `evaluate` gives the callable of `main` or of a function, or the value of an expression."""
    if kind not in ("debug", "graph", "vm", "aot"):
        raise Error(f"an executor is debug, graph, vm or aot, not {kind!r}")
    place = device or arrays.device(Target(target))

    def evaluate(expr: object = None) -> object:
        if expr is None and mod is None:
            raise Error("evaluate needs a function or an expression, as the executor has no module")
        program = mod[expr or "main"] if mod is not None and isinstance(expr, str | None) else expr
        if not isinstance(program, Program):
            return build(function([], program), target=target)()
        (kernel,) = build(program, target=target, params=params).kernels.values()

        def moved(value: object) -> object:
            return mapped(value, NDArray | np.ndarray, lambda x: array(x, place))

        return lambda *args, **named: _call(
            kernel, *map(moved, args), **{key: array(x, place).array for key, x in named.items()}
        )

    return SimpleNamespace(evaluate=evaluate)


export("runtime.load_module")(lambda path: Library(libraries.load(path)))
export_all("runtime", Module=Library, Executable=Library, ShapeTuple=tuple, convert=lambda value: value)
export_all("ffi", Array=tuple, Shape=tuple)
export("contrib.graph_executor.GraphModule")(lambda built, *device, **options: built)
export("target.cuda")(lambda model="", arch="": Target(f"cuda -arch={arch}" if arch else "cuda"))
export("TVMError error.TVMError")(Error)
