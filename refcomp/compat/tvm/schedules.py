"""`tir.Schedule`, whose loops and blocks answer a schedule function's questions as TVM's do."""

from __future__ import annotations

from enum import IntEnum

from refcomp import schedule
from refcomp.compat.tvm.names import SEE_GUIDE, export, export_all, namespace
from refcomp.schedule.handles import Handle
from refcomp.spec.ir import Block, For, Func, LoopKind
from refcomp.support.errors import ScheduleError


@export("tir.ForKind")
class ForKind(IntEnum):
    """TVM's numbers for the kinds of loop."""

    SERIAL, PARALLEL, VECTORIZED, UNROLLED, THREAD_BINDING = range(5)


_KINDS = (LoopKind.SERIAL, LoopKind.PARALLEL, LoopKind.VECTOR, LoopKind.UNROLLED, LoopKind.BOUND)


class Statement:
    """A loop or a block. It has the fields of refcomp's own, but TVM's values in those that TVM has too."""

    def __init__(self, node: For | Block | Func) -> None:
        self._node = node
        if isinstance(node, For):
            self.kind, self.min, self.loop_var = ForKind(_KINDS.index(node.kind)), 0, node.var
        else:
            self.init = getattr(node, "init", None) or None
            self.name_hint = node.name if isinstance(node, Block) else "root"

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(self._node, name):
            raise AttributeError(f"a loop or block has no {name!r}; {SEE_GUIDE}")
        return getattr(self._node, name)

    def __eq__(self, other: object) -> bool:
        return self._node == (other._node if isinstance(other, Statement) else other)

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return str(self._node)


@export("tir.Schedule")
class Schedule(schedule.Schedule):
    """refcomp's schedule. Only `get` differs."""

    def get(self, handle: Handle | str | int | None) -> object:
        found = super().get(handle)
        return Statement(found) if isinstance(found, For | Block | Func) else found


def adopted(sch: schedule.Schedule) -> schedule.Schedule:
    """A schedule that refcomp made, given TVM's `get`. It keeps what its own class does, such as the tuner's draws."""
    if not isinstance(sch, Schedule):
        kind = type(sch)  # the object itself changes, since its maker reads the steps from it
        sch.__class__ = Schedule if kind is schedule.Schedule else type(kind.__name__, (Schedule, kind), {})
    return sch


export_all("tir", ScheduleError=ScheduleError, PrimFunc=Func)
export("tirx s_tir tir.schedule")(namespace("tir"))
