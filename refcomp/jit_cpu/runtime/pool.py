"""The threads that run parallel loops: one pool for the process, whose code is in pool.ll."""

from __future__ import annotations

import ctypes
import os
from functools import cache, partial
from pathlib import Path
from string import Template

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.modes import run_in_default_modes
from refcomp.jit_cpu.target import Isa, host
from refcomp.spec.backend import Cache
from refcomp.support.locks import once

_STATE_BYTES = 1024 + 128 * 1024  # the fields, and a share for each of the most threads that a build may ask for
_SPIN_HINTS = {Isa.X86: "call void @llvm.x86.sse2.pause()", Isa.AARCH64: "call void @llvm.aarch64.isb(i32 15)"}
_FIELDS = "done gap busy gap2 task table extent chunks team hired sleepers started region rank gap3 mutex signal shares"


@cache
def _source() -> str:
    fields = [f"%{x} = getelementptr %Pool, ptr %pool, i32 0, i32 {at}" for at, x in enumerate(_FIELDS.split())]
    template, pause = Template(Path(__file__).with_name("pool.ll").read_text("utf-8")), _SPIN_HINTS[host().isa]
    words = {"triple": host().triple, "pause": pause, "size": _STATE_BYTES, "modes": run_in_default_modes(host())}
    return template.substitute(words, fields="\n  ".join(fields))


def pool_image(store: Cache) -> bytes:
    """The pool's machine code."""
    return native.runtime_image(_source(), store)


def _started(state: int, reset_at: int) -> int:
    reset = partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(reset_at), state)
    reset()
    os.register_at_fork(after_in_child=reset)
    return state


@once
def _symbols(image: bytes) -> dict[str, int]:
    names = ("pool", "guest", "parallel", "reset", "host")
    symbols = native.resident(image, tuple(f"refcomp_{name}" for name in names), {})
    return {name: symbols[f"refcomp_{name}"] for name in names}


@once
def pool(image: bytes) -> tuple[int, int]:
    """The addresses of the pool's state and of `refcomp_parallel`. Workers never end, so neither is ever freed."""
    symbols = _symbols(image)
    return _started(symbols["pool"], symbols["reset"]), symbols["parallel"]


@once
def guest_pool(key: tuple[bytes, ctypes.CDLL]) -> int:
    """The state of a pool that runs on the threads of a library's OpenMP runtime.

    libgomp hangs in a forked child, so there the pool starts workers of its own.
    """
    symbols, openmp = _symbols(key[0]), key[1]
    state, word = _started(symbols["guest"], symbols["reset"]), ctypes.c_void_p
    ctypes.CFUNCTYPE(None, word, word, word)(symbols["host"])(state, openmp.GOMP_parallel, openmp.omp_get_thread_num)
    return state
