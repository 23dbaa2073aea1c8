"""A compiled plan, and the memory and threads of one call."""

from __future__ import annotations

import ctypes
import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from refcomp.jit_cpu import emitter, native
from refcomp.jit_cpu.expansion import workspace
from refcomp.jit_cpu.pool import pool
from refcomp.jit_cpu.target import CpuTarget, unavailable
from refcomp.spec.affine import interval
from refcomp.spec.backend import ARENA_ALIGNMENT, Cache, Plan
from refcomp.spec.errors import Error, TargetError, Trap
from refcomp.spec.expr import variables
from refcomp.spec.ir import For, LoopKind, statements


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any], alignment: int = 64) -> np.ndarray:
    """A new array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    try:
        raw = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate {size:,} bytes of memory") from None
    return np.ndarray(tuple(shape), dtype, raw.data, -raw.ctypes.data % alignment)


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


class Compiled:
    """A plan as an object file, and what a caller must know to fill its frame."""

    def __init__(
        self, plan: Plan, constants: Sequence[np.ndarray], target: CpuTarget, threads: int, cache: Cache
    ) -> None:
        funcs = {func: at for at, func in enumerate(dict.fromkeys(step.func for step in plan.steps))}
        loops = (stmt for func in funcs for stmt in statements(func) if isinstance(stmt, For))
        self.threads = threads if any(loop.kind is LoopKind.PARALLEL for loop in loops) else 1
        self.plan, self.target, self.constants = plan, target, [_aligned(constant) for constant in constants]
        self.arguments, self.size_names = emitter.frame_layout(plan)
        self.arena_bytes = plan.arena_bytes + -plan.arena_bytes % target.arena_alignment
        self._workspaces = {workspace(func, target)[1] for func in funcs}
        self._size_vars = variables(self._workspaces)
        self._workspace_at = lru_cache(maxsize=64)(self._measure_workspace)
        steps = [(funcs[step.func], step.slots) for step in plan.steps]
        key = repr((native.VERSION, target, self.threads > 1, list(funcs), steps))
        self.image = cache(hashlib.sha256(key.encode()).hexdigest(), lambda: native.compile_object(self.source, target))

    @cached_property
    def source(self) -> str:
        """The LLVM IR, before LLVM's own passes."""
        return emitter.emit(self.plan, self.target, self.threads > 1)

    def _measure_workspace(self, *sizes: int) -> int:
        ranges = {var: (size, size) for var, size in zip(self._size_vars, sizes, strict=True)}
        return max((int(interval(total, ranges)[1]) for total in self._workspaces), default=0)

    def workspace_bytes(self, sizes: Mapping[str, int]) -> int:
        """The memory that each thread needs after the arena."""
        return self._workspace_at(*[sizes[var.name] for var in self._size_vars])

    def trap(self, step: int, status: int) -> Trap:
        """The error for what a call returned and left in its frame."""
        func = self.plan.steps[step - 1].func
        message = emitter.messages(func)[status - 1]
        return Trap(f"{func.name}: {message}", "bounds" if "out of bounds" in message else "assert")


class CpuExecutable(Compiled):
    """Runs a plan as one native call, without the GIL. Calls that overlap each take memory of their own."""

    def __init__(
        self, plan: Plan, constants: Sequence[np.ndarray], target: CpuTarget, threads: int, cache: Cache
    ) -> None:
        super().__init__(plan, constants, target, threads, cache)
        self._frame_type = ctypes.c_int64 * (emitter.Frame.ARGUMENTS + self.arguments + len(self.size_names))
        self._constant_table = (ctypes.c_int64 * len(constants))(*(array.ctypes.data for array in self.constants))
        self._spare: list[tuple[np.ndarray, int]] = []
        self._obstacle = unavailable(target)
        self._pool = pool() if self.threads > 1 and not self._obstacle else None
        if not self._obstacle:
            imports = {"refcomp_parallel": self._pool.dispatch} if self._pool else {}
            self._library = native.Library(self.image, (emitter.ENTRY,), imports)
            self._run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self._library.symbols[emitter.ENTRY])

    def step_seconds(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int]) -> list[float]:
        """Run once, and return how long each step took."""
        table = np.zeros((len(self.plan.steps) + 2, 2), np.int64)
        table[0] = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value, time.CLOCK_MONOTONIC
        self(arguments, sizes, table.ctypes.data)
        return (np.diff(table[1:], axis=0) @ (1.0, 1e-9)).tolist()

    def __call__(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int], clock: int = 0) -> None:
        if self._obstacle:
            raise TargetError(self._obstacle)
        stride = self.workspace_bytes(sizes)
        needed = self.arena_bytes + stride * self.threads
        try:
            memory, start = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or memory.size < needed:
            memory = aligned_empty((needed,), np.dtype(np.uint8), ARENA_ALIGNMENT)
            start = memory.ctypes.data
        if self._pool:
            self._pool.grow(self.threads)
        frame = self._frame_type(
            *(0, self._pool.state if self._pool else 0, self.threads, start + self.arena_bytes, stride, start),
            ctypes.addressof(self._constant_table),
            clock,
            *[array.ctypes.data for array in arguments[: self.arguments]],
            *[sizes[name] for name in self.size_names],
        )
        failed = self._run(frame)
        self._spare.append((memory, start))
        if failed:
            raise self.trap(failed, frame[emitter.Frame.STATUS])
