"""The calling convention of a compiled plan: one entry function, which takes a frame of 8-byte words."""

from __future__ import annotations

from enum import IntEnum

from refcomp.spec.backend import BindSize, Plan, Step, flattened
from refcomp.spec.ir import Assert, Func, statements_of

ENTRY = "refcomp_run"
"""`i32 (ptr frame)`: runs the plan. It returns 0; or 1 + the position, among the flattened steps, of the first that
trapped; or `SUSPENDED`."""
SUSPENDED = -1
"""A loop has used up its fuel. All its state is in the frame and the arena, so another call goes on from there."""


class Frame(IntEnum):
    """The 8-byte words of a call's frame. From `ARGUMENTS` on come the arguments' addresses, and then the sizes."""

    STATUS = 0  # 1 + the position in `messages` of the assertion that failed
    POOL = 1
    THREADS = 2
    WORKSPACE = 3
    WORKSPACE_STRIDE = 4
    ARENA = 5
    CONSTANTS = 6  # the address of a table of addresses
    CLOCK = 7  # null, or a table: `clock_gettime`, its clock, the last time, and the nanoseconds of each call
    FUEL = 8  # about how many bytes a plan's loops may touch before they suspend
    RESUME = 9  # 1 + the position of the loop to go on with, or 0 to start
    ARGUMENTS = 10


def messages(func: Func) -> list[str]:
    """What each of a func's assertions says."""
    return list(dict.fromkeys(stmt.message for stmt in statements_of(func, Assert)))


def frame_layout(plan: Plan) -> tuple[int, list[str]]:
    """How many arguments a plan's frame holds, and the names of the sizes that follow them."""
    controls = [step for step in flattened(plan.steps) if not isinstance(step, Step)]
    slots = [slot for step in plan.calls for slot in step.slots] + [step.slot for step in controls]
    sizes = [size for step in plan.calls for size in step.func.sizes]
    sizes += [step.size for step in controls if isinstance(step, BindSize)]
    used = [slot.at for slot in slots if slot.space == "argument"]
    return max(used, default=-1) + 1, sorted({size.name for size in sizes})
