"""Separate compilation: an object file for each kernel of a plan, and one for its entry.

So kernels compile on all cores. Each is stored under its LLVM IR, which has no name from the program, and so serves
every model and every range of sizes that comes to the same code.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.builder import Module
from refcomp.jit_cpu.codegen.emitter import define_kernel, module_text
from refcomp.jit_cpu.codegen.entry import emit
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.backend import Cache, Plan
from refcomp.spec.ir import For, Func, LoopKind, statements_of
from refcomp.spec.limits import measure
from refcomp.support import workers
from refcomp.support.fenv import default_floats


@dataclass(frozen=True)
class _KernelJob:
    """Gives a kernel's symbol, and the object file that defines it."""

    func: Func
    target: CpuTarget
    threaded: bool
    cache: Cache

    def __call__(self) -> tuple[str, bytes]:
        name = define_kernel(module := Module(), self.func, self.target, self.threaded, ())
        symbol = f"@kernel_{hashlib.sha256(f'{name}{module}'.encode()).hexdigest()[:32]}"
        text = module_text(module, self.target, f"{symbol} = alias void (), ptr {name}")
        make = partial(native.compile_object, text, self.target)
        return symbol, self.cache(f"{native.fingerprint(self.target)} {text}", make)


def _jobs(funcs: Sequence[Func], target: CpuTarget, threaded: bool, cache: Cache) -> tuple[list[_KernelJob], list[int]]:
    """The jobs and their costs. The emulator's loader takes one object file, and a lone kernel needs no more."""
    funcs = [] if target.emulated or len(funcs) < 2 else funcs
    return [_KernelJob(x.but(name=""), target, threaded, cache) for x in funcs], [measure(x)[0] for x in funcs]


def compile_ahead(funcs: Sequence[Func], target: CpuTarget, threads: int, cache: Cache) -> None:
    """Have any workers begin on the kernels of a plan that is yet to be made."""
    workers.ahead(*_jobs(funcs, target, threads > 1 and has_parallel_loops(funcs), cache))


def has_parallel_loops(funcs: Iterable[Func]) -> bool:
    """Whether some kernels can use more than one thread."""
    return any(loop.kind is LoopKind.PARALLEL for func in funcs for loop in statements_of(func, For))


@default_floats()
def compile_plan(plan: Plan, target: CpuTarget, threaded: bool, cache: Cache) -> bytes:
    """A plan's machine code."""
    jobs, costs = _jobs(funcs := list(dict.fromkeys(step.func for step in plan.calls)), target, threaded, cache)
    if not (made := workers.gather("compiling kernel", jobs, costs)):
        return native.compile_object(emit(plan, target, threaded), target)
    symbols = {func: symbol for func, (symbol, _) in zip(funcs, made, strict=True)}
    return native.bundle([native.compile_object(emit(plan, target, threaded, symbols), target), *dict(made).values()])
