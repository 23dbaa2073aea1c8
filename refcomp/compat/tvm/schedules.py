"""`tir.Schedule`, whose loops and blocks answer a schedule function's questions as TVM's do."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from refcomp import schedule
from refcomp.analysis.dataflow import box_loops
from refcomp.compat.tvm.names import SEE_GUIDE, export, export_all, namespace
from refcomp.lowering import edit
from refcomp.schedule.handles import Handle
from refcomp.spec.access import accesses, inner_vars, window
from refcomp.spec.expr import ZERO, Buffer, Expr, Var
from refcomp.spec.ir import Block, For, Func, LoopKind
from refcomp.support.errors import ScheduleError


@export("tir.ForKind")
class ForKind(IntEnum):
    """TVM's numbers for the kinds of loop."""

    SERIAL, PARALLEL, VECTORIZED, UNROLLED, THREAD_BINDING = range(5)


_KINDS = (LoopKind.SERIAL, LoopKind.PARALLEL, LoopKind.VECTOR, LoopKind.UNROLLED, LoopKind.BOUND)


class Range(NamedTuple):
    min: Expr
    extent: Expr


@dataclass(frozen=True)
class IterVar:
    """An axis of a block, or the GPU axis of a loop. `iter_type` is one of the numbers below."""

    var: Var
    dom: Range
    iter_type: int
    thread_tag: str = ""

    DataPar, ThreadIndex, CommReduce, Ordered, Opaque = range(5)


_ITER_TYPES = {
    "spatial": IterVar.DataPar,
    "reduce": IterVar.CommReduce,
    "scan": IterVar.Ordered,
    "opaque": IterVar.Opaque,
}


class BufferRegion(NamedTuple):
    """The box of a buffer that one run of a block reads or writes. It is derived from the block's body."""

    buffer: Buffer
    region: list[Range]


class Statement:
    """A loop or a block. It has the fields of refcomp's own, but TVM's values in those that TVM has too."""

    def __init__(self, node: For | Block | Func) -> None:
        self._node, self.annotations = node, dict(node.annotations)
        if isinstance(node, For):
            self.kind, self.min, self.loop_var = ForKind(_KINDS.index(node.kind)), ZERO, node.var
            bound = IterVar(node.var, Range(ZERO, node.extent), IterVar.ThreadIndex, node.thread)
            self.thread_binding = bound if node.thread else None
        else:
            self.init = getattr(node, "init", None) or None
            self.name_hint, axes = (node.name, node.axes) if isinstance(node, Block) else ("root", ())
            self.iter_vars = [IterVar(x.var, Range(ZERO, x.extent), _ITER_TYPES[x.kind]) for x in axes]

    @property
    def reads(self) -> list[BufferRegion]:
        return self._regions(writes=False)

    @property
    def writes(self) -> list[BufferRegion]:
        return self._regions(writes=True)

    def _regions(self, writes: bool) -> list[BufferRegion]:
        """In the order in which steps number them."""
        if not isinstance(block := self._node, Block):
            return []
        found = [x for x in accesses(block.init + block.body, box_loops(block.axes)) if x.writes == writes]
        own = {buffer: [x for x in found if x.buffer == buffer] for buffer in edit.touched(block, writes)}
        boxes = {buffer: window(each, inner_vars(each, len(block.axes))) for buffer, each in own.items() if each}
        return [BufferRegion(x, [Range(*side) for side in boxes.get(x) or ((ZERO, n) for n in x.shape)]) for x in own]

    def same_as(self, other: object) -> bool:
        return self == other

    @property
    def stmt(self) -> Statement:
        """It is its own `StmtSRef`."""
        return self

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


@dataclass(frozen=True)
class _Class:
    """`tir.For` or `tir.SBlock`, for `isinstance`."""

    kind: type

    def __instancecheck__(self, found: object) -> bool:
        return isinstance(found._node if isinstance(found, Statement) else found, self.kind)


@export("tir.Schedule")
class Schedule(schedule.Schedule):
    """refcomp's schedule. Only what a script reads from it differs."""

    def get(self, handle: Handle | str | int | None) -> object:
        found = super().get(handle)
        return Statement(found) if isinstance(found, For | Block | Func) else found

    get_sref = get


def adopted(sch: schedule.Schedule) -> schedule.Schedule:
    """A schedule that refcomp made, given TVM's `get`. It keeps what its own class does, such as the tuner's draws."""
    if not isinstance(sch, Schedule):
        kind = type(sch)  # the object itself changes, since its maker reads the steps from it
        sch.__class__ = Schedule if kind is schedule.Schedule else type(kind.__name__, (Schedule, kind), {})
    return sch


export_all("tir", ScheduleError=ScheduleError, PrimFunc=Func, IterVar=IterVar)
export_all("tir", For=_Class(For), SBlock=_Class(Block), Block=_Class(Block))
export("tirx s_tir tir.schedule")(namespace("tir"))
