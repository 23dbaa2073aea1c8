"""A compiled plan, and the memory and threads of one call."""

from __future__ import annotations

import ctypes
import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.entry import emit
from refcomp.jit_cpu.codegen.frame import ENTRY, Frame, frame_layout, messages
from refcomp.jit_cpu.codegen.workspace import workspace
from refcomp.jit_cpu.runtime.pool import pool
from refcomp.jit_cpu.runtime.shortcut import address, builtin
from refcomp.jit_cpu.target import CpuTarget, unavailable
from refcomp.spec.affine import interval
from refcomp.spec.backend import ARENA_ALIGNMENT, Cache, Operand, Plan
from refcomp.spec.expr import variables
from refcomp.spec.ir import For, LoopKind, statements
from refcomp.support.errors import TargetError, Trap
from refcomp.support.fenv import default_floats
from refcomp.support.pages import aligned_empty, in_memory

_MOST_OPERANDS = 1024  # a shortcut keeps its frame on the stack


def _aligned(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous and array.ctypes.data % 64 == 0 else in_memory(array)


class Compiled:
    """A plan as an object file, and what a caller must know to fill its frame."""

    def __init__(
        self, plan: Plan, constants: Sequence[np.ndarray], target: CpuTarget, threads: int, cache: Cache
    ) -> None:
        funcs = {func: at for at, func in enumerate(dict.fromkeys(step.func for step in plan.steps))}
        loops = (stmt for func in funcs for stmt in statements(func) if isinstance(stmt, For))
        self.threads = threads if any(loop.kind is LoopKind.PARALLEL for loop in loops) else 1
        self.plan, self.target, self.constants = plan, target, [_aligned(constant) for constant in constants]
        self.arguments, self.size_names = frame_layout(plan)
        self.arena_bytes = plan.arena_bytes + -plan.arena_bytes % target.arena_alignment
        self._workspaces = {workspace(func, target)[1] for func in funcs}
        self._size_vars = variables(self._workspaces)
        self._workspace_at = lru_cache(maxsize=64)(self._measure_workspace)
        steps = [(funcs[step.func], step.slots) for step in plan.steps]
        key = repr((native.VERSION, target, self.threads > 1, list(funcs), steps))
        self.image = cache(hashlib.sha256(key.encode()).hexdigest(), lambda: native.compile_object(self.source, target))

    @cached_property
    @default_floats()
    def source(self) -> str:
        """The LLVM IR, before LLVM's own passes."""
        return emit(self.plan, self.target, self.threads > 1)

    def _measure_workspace(self, *sizes: int) -> int:
        ranges = {var: (size, size) for var, size in zip(self._size_vars, sizes, strict=True)}
        return max((int(interval(total, ranges)[1]) for total in self._workspaces), default=0)

    def workspace_bytes(self, sizes: Mapping[str, int]) -> int:
        """The memory that each thread needs after the arena."""
        return self._workspace_at(*[sizes[var.name] for var in self._size_vars])

    def trap(self, step: int, status: int) -> Trap:
        """The error for what a call returned and left in its frame."""
        func = self.plan.steps[step - 1].func
        return Trap.asserted(func.name, messages(func)[status - 1])


class CpuExecutable(Compiled):
    """Runs a plan as one native call, without the GIL. Calls that overlap each take memory of their own."""

    def __init__(
        self, plan: Plan, constants: Sequence[np.ndarray], target: CpuTarget, threads: int, cache: Cache
    ) -> None:
        super().__init__(plan, constants, target, threads, cache)
        self._frame_type = ctypes.c_int64 * (Frame.ARGUMENTS + self.arguments + len(self.size_names))
        self._constant_table = (ctypes.c_int64 * len(constants))(*(array.ctypes.data for array in self.constants))
        self.spare: list[np.ndarray] = []
        """Memory that no call is using: an arena, and then each thread's workspace."""
        self._obstacle, self._cache = unavailable(target), cache
        if not self._obstacle:
            self._pool, dispatch = pool(cache) if self.threads > 1 else (0, 0)
            imports = {"refcomp_parallel": dispatch} if dispatch else {}
            self._library = native.Library(self.image, (ENTRY,), imports)
            self.entry = self._library.symbols[ENTRY]
            self._run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.entry)

    def _words(self, start: int, clock: int, addresses: Sequence[int], sizes: Mapping[str, int]) -> list[int]:
        """A call's frame."""
        head = [0, self._pool, self.threads, start + self.arena_bytes, self.workspace_bytes(sizes), start]
        return [
            *head,
            ctypes.addressof(self._constant_table),
            clock,
            *addresses,
            *map(sizes.__getitem__, self.size_names),
        ]

    def _memory_bytes(self, sizes: Mapping[str, int]) -> int:
        return self.arena_bytes + self.workspace_bytes(sizes) * self.threads

    def shortcut(self, operands: Sequence[Operand], sizes: Mapping[str, int]) -> Any:
        """A builtin that repeats a call: see `spec.backend.Operand`."""
        updates = any(operand.make is None and operand.result is not None for operand in operands)
        if len(operands) > _MOST_OPERANDS or (updates and any(messages(step.func) for step in self.plan.steps)):
            return None  # the call that reports a trap would find its outputs changed
        frame = self._words(0, 0, [0] * self.arguments, sizes)
        return builtin(self, frame, self._memory_bytes(sizes), operands, self._cache)

    def step_seconds(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int]) -> list[float]:
        """Run once, and return how long each step took."""
        table = np.zeros((len(self.plan.steps) + 2, 2), np.int64)
        table[0] = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0, time.CLOCK_MONOTONIC
        self(arguments, sizes, table.ctypes.data)
        return (np.diff(table[1:], axis=0) @ (1.0, 1e-9)).tolist()

    def __call__(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int], clock: int = 0) -> None:
        if self._obstacle:
            raise TargetError(self._obstacle)
        needed = self._memory_bytes(sizes)
        try:
            memory = self.spare.pop()
        except IndexError:
            memory = None
        if memory is None or memory.size < needed:
            memory = aligned_empty((needed,), np.dtype(np.uint8), ARENA_ALIGNMENT)
        addresses = list(map(address, arguments[: self.arguments]))
        frame = self._frame_type(*self._words(address(memory), clock, addresses, sizes))
        with default_floats():  # the pool's threads start within a call, and so inherit these modes for good
            failed = self._run(frame)
        self.spare.append(memory)
        if failed:
            raise self.trap(failed, frame[Frame.STATUS])
