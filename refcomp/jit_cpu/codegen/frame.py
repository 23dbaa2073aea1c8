"""The calling convention of a compiled plan: one entry function, which takes a frame of 8-byte words."""

from __future__ import annotations

from enum import IntEnum

from refcomp.spec.backend import Plan
from refcomp.spec.ir import Assert, Func, statements_of

ENTRY = "refcomp_run"
"""`i32 (ptr frame)`: runs the plan. Returns 0, or 1 + the position of the first step in which an assertion failed."""


class Frame(IntEnum):
    """The 8-byte words of a call's frame. From `ARGUMENTS` on come the arguments' addresses, and then the sizes."""

    STATUS = 0  # 1 + the position in `messages` of the assertion that failed
    POOL = 1
    THREADS = 2
    WORKSPACE = 3
    WORKSPACE_STRIDE = 4
    ARENA = 5
    CONSTANTS = 6  # the address of a table of addresses
    CLOCK = 7  # null, or a table: `clock_gettime`, its clock, and room for the time before each step and at the end
    ARGUMENTS = 8


def messages(func: Func) -> list[str]:
    """What each of a func's assertions says."""
    return list(dict.fromkeys(stmt.message for stmt in statements_of(func, Assert)))


def frame_layout(plan: Plan) -> tuple[int, list[str]]:
    """How many arguments a plan's frame holds, and the names of the sizes that follow them."""
    used = [slot.at for step in plan.steps for slot in step.slots if slot.space == "argument"]
    return max(used, default=-1) + 1, sorted({size.name for step in plan.steps for size in step.func.sizes})
