"""How a launch's threads share a multiprocessor's registers."""

from __future__ import annotations

from typing import NamedTuple

from refcomp.jit_cuda.launch import Launch
from refcomp.spec import ir
from refcomp.spec.expr import Const

_PER_LANE, _UNIT, _MOST = 512, 8, 232
"""A multiprocessor's registers for each lane of a warpgroup, the step in which they are given, and a thread's most."""
_FOR_TMA, _FOR_GATHER = 24, 88
"""What a producer needs."""


class Handover(NamedTuple):
    """The branch that parts consumers from their producer, and the registers that each side asks for there."""

    branch: ir.If
    consumer: int
    producer: int


def handover(launch: Launch) -> Handover | None:
    """In a launch with a producer, the consumers take the registers that it does not need (PTX's `setmaxnreg`)."""
    match [launch.extent(axis) for axis in ir.THREAD_AXES], launch.body:
        case [Const(128), Const(groups), Const(1)], (*_, ir.If() as last) if groups > 2:
            queues = {call.instruction.queue for call in ir.statements_of(last.orelse, ir.Call)}
            if "mbarrier" not in queues or "wgmma" in queues:
                return None
            if last.condition != (launch.loops["threadIdx.y"].var < groups - 1):
                return None
            start = _whole(_PER_LANE // groups)
            needed = _FOR_GATHER if "copy" in queues else _FOR_TMA
            consumer = min(_whole((groups * start - needed) // (groups - 1)), _MOST)
            return Handover(last, consumer, groups * start - (groups - 1) * consumer) if consumer > start else None
    return None


def _whole(registers: int) -> int:
    return registers // _UNIT * _UNIT
