"""MetaSchedule and AutoTVM, as calls of `refcomp.tune`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import refcomp
from refcomp import Error, ops, tuner
from refcomp.compat.tvm.building import Database, Scope, Target, bound, build, members
from refcomp.compat.tvm.expressions import operator
from refcomp.compat.tvm.names import PAGE, Partial, fill, ignore, namespace, offer
from refcomp.compat.tvm.schedules import adopted
from refcomp.driver.records import WINNERS, Records
from refcomp.frontend import read_text
from refcomp.ops import te

_LOG = "# refcomp log 1: the records are in "
_STRATEGIES = {"evolutionary": "evolution", "replay-trace": "random", "replay-func": "random"}
_IGNORED = "builder runner cost_model measure_callbacks task_scheduler num_trials_per_iter num_tuning_cores"
_TEMPLATES: dict[str, Callable[..., Any]] = {}


def _tasks(mod: Any, params: Any, target: Any, template: Any = None) -> list[Any]:
    programs = members(bound(mod, params)).values()
    graphs = [x for x in programs if hasattr(x, "input_names")]  # their kernels include the funcs that they call
    return [task for x in graphs or programs for task in tuner.tasks(x, str(Target(target)), template=template)]


def _designs(space: Callable[[Any], Any], sch: Any, cfg: Any) -> Any:
    """A `ScheduleFn` as a template. It may return several schedules."""
    return (
        made[cfg.define_knob("design", range(len(made)))] if isinstance(made := space(adopted(sch)), Sequence) else made
    )


@offer("meta_schedule.relax_integration.tune_relax meta_schedule.relay_integration.tune_relay")
def tune_graph(mod: Any, params: Any, target: Any, work_dir: Any, max_trials_global: int, **named: Any) -> Database:
    """Tune a module. As in TVM, the database outlives `work_dir`."""
    ignore(named, f"strategy space seed database max_trials_per_task module_equality {_IGNORED}")
    if not callable(space := named.get("space", "post-order-apply")) and space != "post-order-apply":
        raise Error(f'space must be "post-order-apply" or a ScheduleFn, not {space!r}; {PAGE}')
    tasks = _tasks(mod, params, target, partial(_designs, space) if callable(space) else None)
    records, strategy = Records(work_dir), _STRATEGIES.get(name := named.get("strategy", "evolutionary"), name)
    trials = (
        min(max_trials_global, each * len(tasks)) if (each := named.get("max_trials_per_task")) else max_trials_global
    )
    refcomp.tune(tasks, trials=trials, work_dir=work_dir, strategy=strategy, seed=named.get("seed") or 0)
    if isinstance(database := named.get("database"), Database) and Path(database.work_dir) != Path(work_dir):
        Records(database.work_dir).add(*records.read(WINNERS))
    Records((copy := TemporaryDirectory(prefix="refcomp-")).name).add(*records.read(WINNERS))
    return Database(copy.name, copy)


@offer("meta_schedule.tir_integration.compile_tir")
def compile_tir(database: Database, mod: Any, target: Any) -> Any:
    """The best schedule of a func, or None if it was not tuned."""
    found = tuner.recorded(mod["main"], str(Target(target)), database.work_dir)
    return found and adopted(found)


@offer("meta_schedule.relax_integration.compile_relax")
def compile_relax(database: Database, mod: Any, target: Any, params: Any = None) -> Any:
    with database:
        return build(mod, target=target, params=params)


def _matmul(n: int, m: int, k: int, in_dtype: str = "float32", out_dtype: str = "float32") -> Any:
    a, b, r = te.placeholder((n, k), in_dtype, "A"), te.placeholder((k, m), in_dtype, "B"), te.reduce_axis((0, k), "k")
    return a, b, te.compute((n, m), lambda i, j: te.sum(a[i, r].astype(out_dtype) * b[r, j].astype(out_dtype), r), "C")


def _conv2d_nhwc(
    N: int, H: int, W: int, CI: int, CO: int, kernel_size: int, stride: int = 1, padding: int = 0, dilation: int = 1,
    groups: int = 1, in_dtype: str = "float32", out_dtype: str = "float32",
) -> Any:  # fmt: skip
    x = te.placeholder((N, H, W, CI), in_dtype, "inputs")
    weight = te.placeholder((kernel_size, kernel_size, CI // groups, CO), in_dtype, "weight")
    return x, weight, ops.conv(x, weight, [stride] * 2, [(padding, padding)] * 2, [dilation] * 2, groups, out_dtype)


class Config(Scope, Partial):
    """What `autotvm.get_config` gives a template: each decision is defined, and then looked up."""

    is_fallback = False

    def __init__(self, cfg: Any = None) -> None:
        self._cfg, self._made = cfg or tuner.Config(), dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        return self._made[name]

    def define_knob(self, name: str, candidate: Sequence[Any]) -> None:
        self._made[name] = SimpleNamespace(val=self._cfg.define_knob(name, candidate))

    def define_split(self, name: str, axis: Any, policy: str = "factors", **named: Any) -> None:
        size = self._cfg.define_split(name, getattr(axis, "length", axis), policy=policy, **named)
        self._made[name] = SimpleNamespace(size=size, apply=lambda s, op, axis: s[op].divide(axis, [None, *size[1:]]))

    def add_flop(self, flop: float) -> None:
        """Nothing: the tuner reports times, not rates."""


@offer("autotvm.template")
def template(task_name: str) -> Callable[[Any], Any]:
    """Registers a function that returns a te schedule and its arguments. A call then takes the best on record."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def best(*args: Any, **named: Any) -> Any:
            with Config():
                s, tensors = function(*args, **named)
            if database := Database.current():
                s.tuned = compile_tir(database, te.create_prim_func(tensors), None)
            return s, tensors

        _TEMPLATES[task_name] = function
        return best

    return decorate


class Task(Partial):
    """One of the tuner's tasks. Its configurations are numbered."""

    def __init__(self, task: Any) -> None:
        self.task, self.name, self.target, self.config_space = task, task.name, Target(task.target), range(task.size)


@offer("autotvm.task.create")
def create(task_name: str, args: Sequence[Any], target: Any, target_host: Any = None) -> Task:
    if task_name not in _TEMPLATES:
        raise Error(f"no function is under @autotvm.template({task_name!r}); {PAGE}")

    def call(cfg: Any) -> Any:
        with Config(cfg), Target(target):
            return _TEMPLATES[task_name](*args)

    def schedule(sch: Any, cfg: Any) -> Any:
        s, tensors = call(cfg)
        return s.apply(tensors, replay=False)

    (task,) = tuner.tasks(te.create_prim_func(call(None)[1]), str(Target(target)), template=schedule)
    return Task(replace(task, name=task_name))


@offer("autotvm.task.extract_from_program")
def extract_from_program(mod: Any, params: Any, target: Any, ops: Any = None) -> list[Task]:
    """A task for each kernel."""
    if ops is not None:
        raise Error(f"tasks are kernels after fusion, and cannot be chosen by `ops`; {PAGE}")
    return [*map(Task, _tasks(mod, params, target))]


def _tuner(strategy: str, task: Task, *options: Any, **named: Any) -> Any:
    def tune(n_trial: int, measure_option: Any = None, early_stopping: Any = None, callbacks: Any = ()) -> None:
        if not (logs := [log for log in callbacks if isinstance(log, Path)]) or any(map(callable, callbacks)):
            raise Error(f"the callbacks must include autotvm.callback.log_to_file, and none of your own; {PAGE}")
        _point(logs[0], folder := f"{logs[0]}.records")
        print(refcomp.tune(task.task, trials=n_trial, work_dir=folder, strategy=strategy))

    return SimpleNamespace(tune=tune)


def _point(log: Any, folder: Any) -> None:
    with open(log, "a", encoding="utf-8") as stream:
        print(_LOG + os.path.relpath(folder, Path(log).parent), file=stream)


@offer("autotvm.apply_history_best")
def history(log: Any) -> Database:
    """The records that a log last pointed to."""
    if not Path(log).is_file() or not (found := re.findall(f"{_LOG}(.*)", read_text(Path(log)))):
        raise Error(f"{log} is not a log that refcomp's tuner wrote; {PAGE}")
    return Database(Path(log).parent / found[-1].strip())


offer("meta_schedule.tune_tir meta_schedule.tir_integration.tune_tir")(
    lambda mod, *args, **named: tune_graph(mod, None, *args, **named)
)
offer("meta_schedule.database.JSONDatabase")(
    lambda path_workload="", path_tuning_record="", work_dir=None: Database(work_dir or Path(path_workload).parent)
)
offer("meta_schedule.space_generator.ScheduleFn")(lambda sch_fn: sch_fn)
fill("meta_schedule.testing.te_workload", matmul=operator(_matmul), conv2d_nhwc=operator(_conv2d_nhwc))
offer("tir.meta_schedule")(namespace("meta_schedule"))
fill("autotvm.tuner", RandomTuner=partial(_tuner, "random"), GridSearchTuner=partial(_tuner, "random"))
fill("autotvm.tuner", XGBTuner=partial(_tuner, "evolution"), GATuner=partial(_tuner, "evolution"))
fill("autotvm", **dict.fromkeys(("measure_option", "LocalBuilder", "LocalRunner"), lambda *options, **named: None))
fill("autotvm.callback", log_to_file=Path, progress_bar=lambda total, prefix="": None)
offer("autotvm.record.pick_best")(lambda in_file, out_file: _point(out_file, history(in_file).work_dir))
offer("autotvm.get_config")(lambda: Config.current() or Config())
