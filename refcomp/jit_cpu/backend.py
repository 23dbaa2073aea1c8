"""The CPU back end, behind the protocol of `spec.backend`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from refcomp.jit_cpu.spellings import SHORTHANDS, parse_target
from refcomp.jit_cpu.target import CpuTarget, describe, unavailable
from refcomp.spec.backend import Backend, Cache, Executable, Options, Pass, Plan, Scheduled, Target
from refcomp.spec.dtypes import I8, I32, U8
from refcomp.spec.ir import For, Func, statements_of
from refcomp.support.cores import usable_cores
from refcomp.support.errors import TargetError
from refcomp.support.locks import lazy_import
from refcomp.support.pages import aligned_empty


def _cpu(target: Target) -> CpuTarget:
    assert isinstance(target, CpuTarget)
    return target


class CpuBackend(Backend):
    """Compiles through LLVM, and runs in this process. LLVM and the scheduler are imported when first needed."""

    control_flow = invariant_sums = True
    aliases = tuple(SHORTHANDS)

    def target(self, spelling: str) -> Target | None:
        return parse_target(spelling)

    def rewrites(self, target: Target) -> dict[str, dict[str, object]]:
        with lazy_import():
            from refcomp.jit_cpu.rules.winograd import tile_for
        cpu, wanted = _cpu(target), dict[str, dict[str, object]](batch_norm={}, factors={}, phases={})
        wanted |= {"scores": {}, "packed": {}}
        if cpu.has_vectors:
            wanted["panels"] = {"lanes": cpu.lanes([I32])}
        has_vnni = bool(cpu.features & {"avx512vnni", "avxvnni"})
        if has_vnni:  # the types and the depth that each dot product takes
            wanted["qdq"] = {"activations": U8, "channels": 4}
        elif cpu.features & {"sse2", "dotprod", "dsp"}:
            wanted["qdq"] = {"channels": 2} if "sse2" in cpu.features else {"activations": I8}
        if "ssse3" in cpu.features and not has_vnni:
            wanted["pairs"] = {"columns": cpu.lanes([I32])}
        if not cpu.bare_metal:  # without VNNI, x86 multiplies int16 as quickly as bytes
            wanted["winograd"] = {"tile": partial(tile_for, cpu), "integers": "sse2" in cpu.features and not has_vnni}
        return wanted

    def keeps_float32(self, target: Target) -> bool:
        return True

    def largest_scores(self, target: Target) -> int | None:
        return 2 * cpu.l2_bytes if (cpu := _cpu(target)).has_caches else None

    def convolves_planes(self, target: Target) -> bool:
        return _cpu(target).has_vectors

    def schedule(self, func: Func, target: Target, options: Options) -> Scheduled:
        with lazy_import():
            from refcomp.jit_cpu.rules import schedule
        return schedule(func, _cpu(target), options)

    def passes(self, target: Target) -> Sequence[Pass]:
        with lazy_import():
            from refcomp.jit_cpu.lowering import passes
        return passes(_cpu(target))

    def compile(
        self, plan: Plan, constants: Sequence[np.ndarray], target: Target, threads: int | None, cache: Cache
    ) -> Executable:
        with lazy_import():
            from refcomp.jit_cpu.runtime.emulator import EmulatedExecutable
            from refcomp.jit_cpu.runtime.executable import CpuExecutable
        for name in {step.func.name for step in plan.calls if any(x.thread for x in statements_of(step.func, For))}:
            raise TargetError(f"{name} was lowered for a GPU; build it for cuda or interp, or build its source")
        if _cpu(target).emulated:
            return EmulatedExecutable(plan, constants, _cpu(target), 1, cache)
        return CpuExecutable(plan, constants, _cpu(target), threads or usable_cores(), cache)

    def anticipate(self, funcs: Sequence[Func], target: Target, threads: int | None, cache: Cache) -> None:
        with lazy_import():
            from refcomp.jit_cpu.codegen.objects import compile_ahead
        compile_ahead(funcs, _cpu(target), threads or usable_cores(), cache)

    def unavailable(self, target: Target) -> str | None:
        return unavailable(_cpu(target))

    def hardware(self, target: Target, threads: int | None) -> str:
        return describe(_cpu(target), threads or usable_cores())

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return aligned_empty(shape, np.dtype(dtype))


BACKEND = CpuBackend()
