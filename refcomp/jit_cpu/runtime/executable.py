"""A compiled plan, and the memory and threads of one call."""

from __future__ import annotations

import ctypes
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import cast

import numpy as np

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.entry import emit
from refcomp.jit_cpu.codegen.frame import ENTRY, SUSPENDED, Frame, frame_layout, messages
from refcomp.jit_cpu.codegen.objects import compile_plan, has_parallel_loops
from refcomp.jit_cpu.codegen.workspace import workspace
from refcomp.jit_cpu.runtime.fast_call import NativeCall, address, builtin, builtin_image, load_builtin
from refcomp.jit_cpu.runtime.pool import guest_pool, pool, pool_image
from refcomp.jit_cpu.target import CpuTarget, page_out_llvm, unavailable
from refcomp.spec import backend
from refcomp.spec.affine import interval
from refcomp.spec.expr import variables
from refcomp.spec.ir import Func
from refcomp.support.cancellation import CHECKPOINT
from refcomp.support.errors import TargetError, Trap
from refcomp.support.fenv import default_floats
from refcomp.support.pages import HUGE_PAGE, aligned_empty, in_memory, on_small_pages

_MOST_OPERANDS = 1024  # a fast call keeps its frame on the stack
_FUEL = 1 << 28  # tens of milliseconds of small kernels, or under a second of matmuls


def _aligned(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous and array.ctypes.data % 64 == 0 else in_memory(array)


class Compiled(backend.Executable):
    """A plan as an object file, and what a caller must know to fill its frame."""

    def __init__(
        self, plan: backend.Plan, constants: Sequence[np.ndarray], target: CpuTarget, threads: int, cache: backend.Cache
    ) -> None:
        funcs = {func: at for at, func in enumerate(dict.fromkeys(step.func for step in plan.calls))}
        self.threads = threads if has_parallel_loops(funcs) else 1
        self.plan, self.target, self.constants = plan, target, [_aligned(constant) for constant in constants]
        self.arguments, self.size_names = frame_layout(plan)
        self.arena_bytes = plan.arena_bytes + -plan.arena_bytes % target.arena_alignment
        self._steps = list(backend.flattened(plan.steps))
        self._binds = any(isinstance(step, backend.BindSize) for step in self._steps)
        self._workspaces = {workspace(func, target)[1] for func in funcs}
        self._size_vars = variables(self._workspaces)
        self._workspace_at = lru_cache(maxsize=64)(self._measure_workspace)
        key = repr((native.VERSION, target, self.threads > 1, list(funcs), _outline(plan.steps, funcs)))
        make = partial(compile_plan, plan, target, self.threads > 1, cache)
        self.image = cache(hashlib.sha256(key.encode()).hexdigest(), make)
        """All the plan's machine code, as `native.Library` loads it."""

    @cached_property
    @default_floats()
    def source(self) -> str:
        """The LLVM IR, as one module and before LLVM's own passes."""
        return emit(self.plan, self.target, self.threads > 1)

    def _measure_workspace(self, *sizes: int | None) -> int:
        ranges = {var: (size, size) for var, size in zip(self._size_vars, sizes, strict=True) if size is not None}
        return max((int(interval(total, ranges)[1]) for total in self._workspaces), default=0)

    def workspace_bytes(self, sizes: backend.Sizes) -> int:
        """The memory that each thread needs after the arena. A size that the plan binds counts at its bound."""
        return self._workspace_at(*[sizes.get(var.name) for var in self._size_vars])

    def frame(self, fields: Mapping[int, int], addresses: Sequence[int], sizes: backend.Sizes) -> list[int]:
        """The words of a call's frame. Any field that is left out is 0."""
        head = [fields.get(at, 0) for at in range(Frame.ARGUMENTS)]
        return [*head, *addresses, *(sizes.get(name, 0) for name in self.size_names)]

    def complete(
        self, enter: Callable[[], int], frame: np.ndarray | ctypes.Array[ctypes.c_int64]
    ) -> backend.Sizes | None:
        """Enter the code until it ends. Raises its trap, or returns the sizes that it bound."""
        while (status := enter()) == SUSPENDED:
            CHECKPOINT.get()()  # and Python has run its signal handlers, such as Ctrl-C's
        if not status and not self._binds:
            return None
        sizes = dict(zip(self.size_names, map(int, frame[Frame.ARGUMENTS + self.arguments :]), strict=True))
        match self._steps[status - 1] if status else None:
            case backend.Step(func):
                raise Trap.asserted(func.name, messages(func)[frame[Frame.STATUS] - 1])
            case backend.BindSize(_, size):
                raise Trap.size(size.name, sizes[size.name], size.least, size.bound)
        return sizes


def _outline(steps: backend.Steps, numbers: Mapping[Func, int]) -> list[object]:
    """What a cache key needs of some steps, with a number in place of each func."""

    def part(step: backend.Step | backend.Branch | backend.Loop | backend.BindSize) -> object:
        match step:
            case backend.Step(func, slots):
                return numbers[func], slots
            case backend.Branch(slot) | backend.Loop(slot):
                sides = [step.body] if isinstance(step, backend.Loop) else [step.then, step.otherwise]
                return slot, [_outline(side, numbers) for side in sides]
        return step

    return list(map(part, steps))


class CpuExecutable(Compiled):
    """Runs a plan as one native call, without the GIL. Calls that overlap each take memory of their own."""

    takes_sizes = True

    def __init__(
        self, plan: backend.Plan, constants: Sequence[np.ndarray], target: CpuTarget, threads: int, cache: backend.Cache
    ) -> None:
        super().__init__(plan, constants, target, threads, cache)
        self._frame_type = ctypes.c_int64 * (Frame.ARGUMENTS + self.arguments + len(self.size_names))
        self._constant_table = (ctypes.c_int64 * len(constants))(*(array.ctypes.data for array in self.constants))
        self.spare: list[np.ndarray] = []
        """Memory that no call is using: an arena, and then each thread's workspace."""
        self._obstacle, self._cache = unavailable(target), cache
        if not self._obstacle:
            self._pool, dispatch = pool(pool_image(cache)) if self.threads > 1 else (0, 0)
            imports = {"refcomp_parallel": dispatch} if dispatch else {}
            self._library = native.Library(self.image, (ENTRY,), imports)
            self.entry = self._library.symbols[ENTRY]
            self._run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.entry)
            if sum(array.nbytes for array in constants) >= HUGE_PAGE:  # be done with LLVM before those are read
                load_builtin(cache)
                page_out_llvm()

    def share_threads(self, openmp: ctypes.CDLL) -> None:
        if self.threads > 1 and not self._obstacle:
            self._pool = guest_pool((pool_image(self._cache), openmp))

    def free_scratch(self) -> None:
        self.spare.clear()

    def prefetch(self) -> None:
        builtin_image(self._cache)
        pool_image(self._cache)

    def _words(self, start: int, clock: int, addresses: Sequence[int], sizes: backend.Sizes) -> list[int]:
        fields: dict[int, int] = {
            Frame.POOL: self._pool,
            Frame.THREADS: self.threads,
            Frame.WORKSPACE: start + self.arena_bytes,
            Frame.WORKSPACE_STRIDE: self.workspace_bytes(sizes),
            Frame.ARENA: start,
            Frame.CONSTANTS: ctypes.addressof(self._constant_table),
            Frame.CLOCK: clock,
            Frame.FUEL: _FUEL,
        }
        return self.frame(fields, addresses, sizes)

    def _memory_bytes(self, sizes: backend.Sizes) -> int:
        return self.arena_bytes + self.workspace_bytes(sizes) * self.threads

    def fast_call(self, operands: Sequence[backend.Operand], sizes: backend.Sizes | None) -> backend.FastCall | None:
        if len(operands) > _MOST_OPERANDS or any(isinstance(x, backend.Loop) for x in self._steps):
            return None  # a loop must be able to suspend
        call, unknown = NativeCall(self.entry, self.arguments, self.arena_bytes, self.spare, self), [0] * self.arguments

        def frame(sizes: backend.Sizes) -> np.ndarray:
            return np.array([*self._words(0, 0, unknown, sizes), self._memory_bytes(sizes), 0], np.int64)

        if sizes is not None:
            # This builtin treats a trap as a miss, and the call is then made again. That must find the same arrays.
            updates = any(operand.make is None and operand.result is not None for operand in operands)
            traps = self._binds or any(messages(step.func) for step in self.plan.calls)
            return None if updates and traps else builtin(call, frame(sizes), operands, self._cache)
        if (run := builtin(call, len(frame({})), operands, self._cache)) is None:
            return None

        def at_sizes(given: tuple[object, ...]) -> tuple[backend.Array, ...] | None:
            sizes = cast(dict[str, int], given[-1])
            if (results := run((*given[:-1], words := frame(sizes)))) is not None:
                sizes.update(self.complete(words[-1].item, words[:-2]) or {})
            return results

        return at_sizes

    def step_seconds(self, arguments: Sequence[np.ndarray], sizes: backend.Sizes) -> list[float]:
        return self.timed(arguments, sizes)[1]

    def timed(self, arguments: Sequence[np.ndarray], sizes: backend.Sizes) -> tuple[backend.Sizes | None, list[float]]:
        table = np.zeros(3 + len(self.plan.calls), np.int64)
        table[:2] = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0, time.CLOCK_MONOTONIC
        return self(arguments, sizes, table.ctypes.data), (table[3:] / 1e9).tolist()

    def __call__(self, arguments: Sequence[np.ndarray], sizes: backend.Sizes, clock: int = 0) -> backend.Sizes | None:
        if self._obstacle:
            raise TargetError(self._obstacle)
        needed = self._memory_bytes(sizes)
        try:
            memory = self.spare.pop()
        except IndexError:
            memory = None
        if memory is None or memory.size < needed:
            memory = aligned_empty((needed,), np.dtype(np.uint8), backend.ARENA_ALIGNMENT)
            if self.plan.sparse:
                on_small_pages(memory)
        addresses = list(map(address, arguments[: self.arguments]))
        frame = self._frame_type(*self._words(address(memory), clock, addresses, sizes))
        try:
            with default_floats():  # the pool's threads start within a call, and so inherit these modes for good
                return self.complete(partial(self._run, frame), frame)
        finally:
            self.spare.append(memory)
