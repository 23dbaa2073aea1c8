"""The threads that run parallel loops: one pool for the process, whose code is in pool.ll."""

from __future__ import annotations

import ctypes
import os
from functools import cache, partial
from pathlib import Path
from string import Template

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.target import Isa, host
from refcomp.spec.backend import Cache
from refcomp.support.locks import once

_STATE_BYTES = 1024 + 128 * 1024  # the fields, and a share for each of the most threads that a build may ask for
_SPIN_HINTS = {Isa.X86: "call void @llvm.x86.sse2.pause()", Isa.AARCH64: "call void @llvm.aarch64.isb(i32 15)"}
_FIELDS = "done gap busy gap2 task table extent chunks team hired sleepers started gap3 mutex signal shares"


@cache
def _source() -> str:
    fields = [f"%{x} = getelementptr %Pool, ptr %pool, i32 0, i32 {at}" for at, x in enumerate(_FIELDS.split())]
    template, pause = Template(Path(__file__).with_name("pool.ll").read_text("utf-8")), _SPIN_HINTS[host().isa]
    return template.substitute(triple=host().triple, fields="\n  ".join(fields), pause=pause, size=_STATE_BYTES)


def pool_image(store: Cache) -> bytes:
    """The pool's machine code."""
    return native.runtime_image(_source(), store)


@once
def pool(image: bytes) -> tuple[int, int]:
    """The addresses of the pool's state and of `refcomp_parallel`. Workers never end, so neither is ever freed."""
    symbols = native.resident(image, ("refcomp_pool", "refcomp_parallel", "refcomp_reset"), {})
    reset = partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(symbols["refcomp_reset"]), symbols["refcomp_pool"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return symbols["refcomp_pool"], symbols["refcomp_parallel"]
