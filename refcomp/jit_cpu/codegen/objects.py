"""Separate compilation: an object file for each kernel of a plan, and one for its entry.

So kernels compile on all cores. Each is stored under its LLVM IR, which has no name from the program, and so serves
every model and every range of sizes that comes to the same code.
"""

from __future__ import annotations

import hashlib
from functools import partial

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.builder import Module
from refcomp.jit_cpu.codegen.emitter import define_kernel, module_text
from refcomp.jit_cpu.codegen.entry import emit
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.backend import Cache, Plan
from refcomp.spec.ir import Func
from refcomp.spec.limits import measure
from refcomp.support import workers
from refcomp.support.fenv import default_floats


def _kernel_object(func: Func, target: CpuTarget, threaded: bool, cache: Cache) -> tuple[str, bytes]:
    """A kernel's symbol, and the object file that defines it."""
    name = define_kernel(module := Module(), func, target, threaded, ())
    symbol = f"@kernel_{hashlib.sha256(f'{name}{module}'.encode()).hexdigest()[:32]}"
    text = module_text(module, target, f"{symbol} = alias void (), ptr {name}")
    return symbol, cache(f"{native.fingerprint(target)} {text}", partial(native.compile_object, text, target))


@default_floats()
def compile_plan(plan: Plan, target: CpuTarget, threaded: bool, cache: Cache) -> bytes:
    """A plan's machine code. The emulator's loader takes one object file, and a lone kernel gains nothing from two."""
    funcs = list(dict.fromkeys(step.func for step in plan.calls))
    if target.emulated or len(funcs) < 2:
        return native.compile_object(emit(plan, target, threaded), target)
    jobs = [partial(_kernel_object, func, target, threaded, cache) for func in funcs]
    made = workers.gather("compiling kernel", jobs, [measure(func)[0] for func in funcs])
    symbols = {func: symbol for func, (symbol, _) in zip(funcs, made, strict=True)}
    return native.bundle([native.compile_object(emit(plan, target, threaded, symbols), target), *dict(made).values()])
