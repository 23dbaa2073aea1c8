"""dlight. Each of its rules is a name for the target's default rules, which choose among themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from refcomp import tuner
from refcomp.compat.tvm.building import Target
from refcomp.compat.tvm.modules import Mod, Pass, listed, replaced
from refcomp.compat.tvm.names import export, export_all, namespace
from refcomp.compat.tvm.schedules import adopted
from refcomp.driver.compiler import is_scheduled
from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.spec.ir import Block, Func, statements
from refcomp.spec.scalar import Dim, as_dim
from refcomp.support.errors import Error

Rule = Callable[[Func, Target, bool], Schedule | Sequence[Schedule] | None]
_GPU_RULES = "Matmul GEMV LowBatchGEMV Reduction GeneralReduction Transpose RMSNorm"


@export("dlight.ScheduleRule dlight.base.ScheduleRule dlight.base.schedule_rule.ScheduleRule")
class ScheduleRule:
    """A subclass's `apply` gives the schedule of a func, or None to leave it to the next rule."""

    def apply(self, func: Func, target: Target, tunable: bool) -> Schedule | Sequence[Schedule] | None:
        raise NotImplementedError

    @staticmethod
    def from_callable(name: str) -> Callable[[Rule], ScheduleRule]:
        return lambda rule: type(name, (ScheduleRule,), {"apply": staticmethod(rule)})()


class _Default(ScheduleRule):
    def apply(self, func: Func, target: Target, tunable: bool) -> Schedule:
        return adopted(tuner.Task(func.name, func, str(Target(target))).schedule())


@export("dlight.gpu.Fallback")
class Fallback(_Default):
    """It takes every func, so no rule after it is asked."""


@export("dlight.ApplyDefaultSchedule")
def apply_default_schedule(*rules: ScheduleRule) -> Pass:
    """A pass that gives a user's own rules the module's unscheduled funcs. `build` schedules the rest."""
    if not all(isinstance(rule, ScheduleRule) for rule in rules):
        raise Error("ApplyDefaultSchedule takes rules, such as dl.gpu.Matmul()")
    asked = rules[: next((at for at, rule in enumerate(rules) if isinstance(rule, Fallback)), None)]

    def scheduled(func: Func) -> Func:
        for rule in (rule for rule in asked if not isinstance(rule, _Default)):
            if found := rule.apply(func, Target(Target.current(allow_none=False)), False):
                return (found[0] if isinstance(found, Sequence) else found).func
        return func

    def apply(mod: Mod) -> Mod:
        funcs = {name: x for name, x in listed(mod).items() if isinstance(x, Func) and not is_scheduled(x)}
        return replaced(mod, {name: scheduled(func) for name, func in funcs.items()})

    return apply


@dataclass(frozen=True)
class BlockInfo:
    """A block with one loop for each of its `iters`."""

    name: str
    iters: Sequence[SimpleNamespace]
    block_rv: Handle

    def dom(self) -> list[Dim]:
        return [axis.dom for axis in self.iters]

    def dom_kind(self) -> str:
        return "".join(axis.kind for axis in self.iters)

    def is_injective(self) -> bool:
        return set(self.dom_kind()) <= {"S"}

    def is_reduction(self) -> bool:
        return "R" in self.dom_kind()


@export("dlight.normalize_prim_func dlight.analysis.normalize_prim_func")
def normalize_prim_func(sch: Schedule) -> list[BlockInfo] | None:
    """The blocks of a func, or None unless each stands in loops of its own that are its axes, in order."""
    found = []
    for block in (node for node in statements(sch.func) if isinstance(node, Block)):
        loops = sch.get_loops(handle := sch.get_block(block.name))
        nodes = [Schedule.get(sch, loop) for loop in loops]
        if [x.var for x in nodes] != [axis.value for axis in block.axes] or any(len(x.body) > 1 for x in nodes):
            return None
        iters = [
            SimpleNamespace(
                kind={"spatial": "S", "reduce": "R"}.get(x.kind, "O"), var=x.var, dom=as_dim(x.extent), loop_rv=loop
            )
            for x, loop in zip(block.axes, loops, strict=True)
        ]
        found.append(BlockInfo(block.name, iters, handle))
    return found or None


export_all("dlight.gpu", **{name: type(name, (_Default,), {}) for name in _GPU_RULES.split()})
export_all("dlight.cpu", **{name: type(name, (_Default,), {}) for name in ("GEMV", "Reduction")})
export("tir.dlight")(namespace("dlight"))
