"""MetaSchedule and AutoTVM, as calls of `refcomp.tune`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from refcomp import ops, tuner
from refcomp.compat.tvm.building import Database, Library, Scope, Target, TargetLike, build
from refcomp.compat.tvm.expressions import for_tvm
from refcomp.compat.tvm.modules import Mod, Params, Pass, bind_params, members, replaced
from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, accept_only, export, export_all, namespace
from refcomp.compat.tvm.passes import register_pipeline
from refcomp.compat.tvm.schedules import adopted
from refcomp.compat.tvm.stages import Axis, TeSchedule
from refcomp.driver.records import WINNERS, Records
from refcomp.frontend.files import read_text
from refcomp.ops import te
from refcomp.schedule import Schedule
from refcomp.spec.graph import Program
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import Error
from refcomp.tuner.templates import Template

_LOG = "# refcomp log 1: the records are in "
_STRATEGIES = {"evolutionary": "evolution", "replay-trace": "random", "replay-func": "random"}
_IGNORED = "builder runner cost_model measure_callbacks task_scheduler num_trials_per_iter num_tuning_cores"
TeTemplate = Callable[..., tuple[TeSchedule, Sequence[Tensor]]]
_TEMPLATES: dict[str, TeTemplate] = {}


def _tasks(mod: Mod, params: Params | None, target: TargetLike, template: Template | None = None) -> list[tuner.Task]:
    programs = members(bind_params(mod, params)).values()
    graphs = [x for x in programs if isinstance(x, Program)]  # their kernels include the funcs that they call
    return [task for x in graphs or programs for task in tuner.tasks(x, str(Target(target)), template=template)]


def _designs(space: Callable[[Schedule], object], sch: Schedule, cfg: tuner.Config) -> object:
    """A `ScheduleFn` as a template. If it returns several schedules, which one to take is a knob."""
    made = space(adopted(sch))
    return made[cfg.define_knob("design", range(len(made)))] if isinstance(made, Sequence) else made


@export("meta_schedule.relax_integration.tune_relax meta_schedule.relay_integration.tune_relay")
def tune_graph(
    mod: Mod,
    params: Params | None,
    target: TargetLike,
    work_dir: str | Path,
    max_trials_global: int,
    *,
    space: str | Callable[[Schedule], object] = "post-order-apply",
    strategy: str = "evolutionary",
    max_trials_per_task: int | None = None,
    seed: int | None = None,
    **named: object,
) -> Database:
    """Tune a module. As in TVM, the database outlives `work_dir`."""
    accept_only(named, f"database module_equality {_IGNORED}")
    if not callable(space) and space != "post-order-apply":
        raise Error(f'space must be "post-order-apply" or a ScheduleFn, not {space!r}; {SEE_GUIDE}')
    tasks = _tasks(mod, params, target, partial(_designs, space) if callable(space) else None)
    records, strategy = Records(work_dir), _STRATEGIES.get(strategy, strategy)
    trials = min(max_trials_global, max_trials_per_task * len(tasks)) if max_trials_per_task else max_trials_global
    tuner.tune(tasks, trials=trials, work_dir=work_dir, strategy=strategy, seed=seed or 0)
    if isinstance(database := named.get("database"), Database) and Path(database.work_dir) != Path(work_dir):
        Records(database.work_dir).add(*records.read(WINNERS))
    return _kept(work_dir)


def _kept(work_dir: str | Path) -> Database:
    """Scripts often tune in a temporary folder and compile after it has gone, so the winners are copied."""
    Records((copy := TemporaryDirectory(prefix="refcomp-")).name).add(*Records(work_dir).read(WINNERS))
    return Database(copy.name, copy)


@export("relax.transform.MetaScheduleTuneIRMod")
def tuning_pass(
    params: Params | None, work_dir: str, max_trials_global: int, max_trials_per_task: int | None = None
) -> Pass:
    """A pass that tunes for the target that is entered, and leaves the module as it is."""

    def tune(mod: Mod) -> Mod:
        target = Target.current(allow_none=False)
        tune_graph(mod, params, target, work_dir, max_trials_global, max_trials_per_task=max_trials_per_task)
        return mod

    return tune


@export("relax.transform.MetaScheduleApplyDatabase")
def apply_database(work_dir: str | None = None, enable_warning: bool = False) -> Pass:
    """A pass that has a module built with the records of a folder, or else of the database that is entered."""
    return lambda mod: replaced(mod, {}, database=_kept(work_dir) if work_dir else Database.current(allow_none=False))


@register_pipeline("static_shape_tuning")
def static_shape_tuning(
    total_trials: int,
    target: TargetLike,
    work_dir: str = "tuning_logs",
    cpu_weight_prepack: bool = False,
    max_trials_per_task: int | None = None,
) -> Pass:
    def tune(mod: Mod) -> Mod:
        if total_trials:
            tune_graph(mod, None, target, work_dir, total_trials, max_trials_per_task=max_trials_per_task)
        return apply_database(work_dir)(mod)

    return tune


@export("meta_schedule.relax_integration.extract_tasks")
def extract_tasks(mod: Mod, target: TargetLike, params: Params | None = None) -> list[SimpleNamespace]:
    """The kernels of a module, each with how often it is called."""
    return [
        SimpleNamespace(task_name=x.name, weight=x.calls, mod=x.func, dispatched=[x.func], target=Target(target))
        for x in _tasks(mod, params, target)
    ]


@export("meta_schedule.database.JSONDatabase")
def json_database(path_workload: str = "", path_tuning_record: str = "", work_dir: str | None = None) -> Database:
    """The records in the folder where TVM would keep its two files."""
    return Database(work_dir or Path(path_workload).parent)


@export("meta_schedule.tir_integration.compile_tir")
def compile_tir(database: Database, mod: Func | Mapping[str, Func], target: TargetLike) -> Schedule | None:
    """The best schedule of a func, or None if it was not tuned."""
    found = tuner.recorded(mod["main"], str(Target(target)), database.work_dir)
    return found and adopted(found)


@export("meta_schedule.relax_integration.compile_relax")
def compile_relax(database: Database, mod: Mod, target: TargetLike, params: Params | None = None) -> Library:
    with database:
        return build(mod, target=target, params=params)


def _matmul(n: int, m: int, k: int, in_dtype: str = "float32", out_dtype: str = "float32") -> Sequence[Tensor]:
    a, b, r = te.placeholder((n, k), in_dtype, "A"), te.placeholder((k, m), in_dtype, "B"), te.reduce_axis((0, k), "k")
    return a, b, te.compute((n, m), lambda i, j: te.sum(a[i, r].astype(out_dtype) * b[r, j].astype(out_dtype), r), "C")


def _conv2d_nhwc(
    N: int, H: int, W: int, CI: int, CO: int, kernel_size: int, stride: int = 1, padding: int = 0, dilation: int = 1,
    groups: int = 1, in_dtype: str = "float32", out_dtype: str = "float32",
) -> Sequence[Tensor]:  # fmt: skip
    x = te.placeholder((N, H, W, CI), in_dtype, "inputs")
    weight = te.placeholder((kernel_size, kernel_size, CI // groups, CO), in_dtype, "weight")
    return x, weight, ops.conv(x, weight, [stride] * 2, [(padding, padding)] * 2, [dilation] * 2, groups, out_dtype)


class Config(Scope):
    """What `autotvm.get_config` gives a template: each decision is defined, and then looked up."""

    is_fallback = False

    def __init__(self, cfg: tuner.Config | None = None) -> None:
        self._cfg, self._made = cfg or tuner.Config(), dict[str, SimpleNamespace]()

    def __getitem__(self, name: str) -> SimpleNamespace:
        return self._made[name]

    def define_knob(self, name: str, candidate: Sequence[object]) -> None:
        self._made[name] = SimpleNamespace(val=self._cfg.define_knob(name, candidate))

    def define_split(self, name: str, axis: Axis | int, policy: str = "factors", **named: object) -> None:
        define: Callable[..., Sequence[int | None]] = self._cfg.define_split
        size = define(name, getattr(axis, "length", axis), policy=policy, **named)
        self._made[name] = SimpleNamespace(size=size, apply=lambda s, op, axis: s[op].divide(axis, [None, *size[1:]]))

    def add_flop(self, flop: float) -> None:
        """Nothing: the tuner reports times, not rates."""


@export("autotvm.template")
def template(task_name: str) -> Callable[[TeTemplate], TeTemplate]:
    """Registers a function that returns a te schedule and its arguments. A call then takes the best on record."""

    def decorate(function: TeTemplate) -> TeTemplate:
        @wraps(function)
        def best(*args: object, **named: object) -> tuple[TeSchedule, Sequence[Tensor]]:
            with Config():  # each knob's first choice gives the tensors, and the steps if none are on record
                s, tensors = function(*args, **named)
            if database := Database.current():
                s.tuned = compile_tir(database, te.create_prim_func(tensors), None)
            return s, tensors

        _TEMPLATES[task_name] = function
        return best

    return decorate


class Task(Incomplete):
    """One of the tuner's tasks. Its configurations are numbered."""

    def __init__(self, task: tuner.Task) -> None:
        self.task, self.name, self.target, self.config_space = task, task.name, Target(task.target), range(task.size)


@export("autotvm.task.create")
def create(task_name: str, args: Sequence[object], target: TargetLike, target_host: object = None) -> Task:
    if task_name not in _TEMPLATES:
        raise Error(f"no function is under @autotvm.template({task_name!r}); {SEE_GUIDE}")

    def call(cfg: tuner.Config | None) -> tuple[TeSchedule, Sequence[Tensor]]:
        with Config(cfg), Target(target):
            return _TEMPLATES[task_name](*args)

    def schedule(sch: Schedule, cfg: tuner.Config) -> Schedule:
        s, tensors = call(cfg)
        return s.apply(tensors, replay=False)

    (task,) = tuner.tasks(te.create_prim_func(call(None)[1]), str(Target(target)), template=schedule)
    return Task(replace(task, name=task_name))


@export("autotvm.task.extract_from_program")
def extract_from_program(mod: Mod, params: Params | None, target: TargetLike, ops: object = None) -> list[Task]:
    """A task for each kernel."""
    if ops is not None:
        raise Error(f"tasks are kernels after fusion, and cannot be chosen by `ops`; {SEE_GUIDE}")
    return [*map(Task, _tasks(mod, params, target))]


def _tuner(strategy: str, task: Task, *options: object, **named: object) -> SimpleNamespace:
    def tune(
        n_trial: int, measure_option: object = None, early_stopping: object = None, callbacks: Sequence[object] = ()
    ) -> None:
        if not (logs := [log for log in callbacks if isinstance(log, Path)]) or any(map(callable, callbacks)):
            raise Error(f"the callbacks must include autotvm.callback.log_to_file, and none of your own; {SEE_GUIDE}")
        _point_to(logs[0], folder := f"{logs[0]}.records")
        print(tuner.tune(task.task, trials=n_trial, work_dir=folder, strategy=strategy))

    return SimpleNamespace(tune=tune)


def _point_to(log: str | Path, folder: str | Path) -> None:
    """TVM's users keep a log file, and refcomp keeps a folder. So the log gets a line that points to the folder."""
    with open(log, "a", encoding="utf-8") as stream:
        print(_LOG + os.path.relpath(folder, Path(log).parent), file=stream)


@export("autotvm.apply_history_best")
def history(log: str | Path) -> Database:
    """The records that a log last pointed to."""
    if not Path(log).is_file() or not (found := re.findall(f"{_LOG}(.*)", read_text(Path(log)))):
        raise Error(f"{log} is not a log that refcomp's tuner wrote; {SEE_GUIDE}")
    return Database(Path(log).parent / found[-1].strip())


export("meta_schedule.tune_tir meta_schedule.tir_integration.tune_tir")(
    lambda mod, *args, **named: tune_graph(mod, None, *args, **named)
)
export("relax.transform.MetaScheduleTuneTIR")(partial(tuning_pass, None))
export("meta_schedule.space_generator.ScheduleFn")(lambda sch_fn: sch_fn)
export_all("meta_schedule.testing.te_workload", matmul=for_tvm(_matmul), conv2d_nhwc=for_tvm(_conv2d_nhwc))
export("tir.meta_schedule")(namespace("meta_schedule"))
export_all("autotvm.tuner", RandomTuner=partial(_tuner, "random"), GridSearchTuner=partial(_tuner, "random"))
export_all("autotvm.tuner", XGBTuner=partial(_tuner, "evolution"), GATuner=partial(_tuner, "evolution"))
export("autotvm.measure_option autotvm.LocalBuilder autotvm.LocalRunner")(lambda *options, **named: None)
export_all("autotvm.callback", log_to_file=Path, progress_bar=lambda total, prefix="": None)
export("autotvm.record.pick_best")(lambda in_file, out_file: _point_to(out_file, history(in_file).work_dir))
export("autotvm.get_config")(lambda: Config.current() or Config())
