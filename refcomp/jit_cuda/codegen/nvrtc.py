"""CUDA C to machine code, through NVRTC. It needs no GPU."""

from __future__ import annotations

import ctypes
import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from refcomp.support.errors import CompilerBug, TargetError
from refcomp.support.extras import lacking

OPTIONS = ("-std=c++17", "-fmad=false", "-ftz=false", "-prec-div=true", "-prec-sqrt=true", "-w", "-Xptxas=-v")
_LIMITS = {
    r"parameter space overflowed \((\d+) bytes required, max (\d+)": (
        "a launch needs {} bytes to name its buffers, at 8 each, but a GPU allows {}; use fewer in one stage"
    ),
    r"Insufficient registers \((\d+)\).*target of (\d+)": (
        "a block this large leaves each thread {} registers, but an instruction needs {}; bind shorter loops"
    ),
}
"""What NVRTC says when a program asks for more than the card has, and what that means."""


@dataclass(frozen=True)
class Compiled:
    """Machine code, and the assembler's report of registers and spills."""

    cubin: bytes
    log: str


@cache
def _library() -> ctypes.CDLL:
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(root, "cu13", "lib") for root in (wheels and wheels.submodule_search_locations) or ()]
    for folder in folders:
        if (folder / "libnvrtc.so.13").exists():
            for builtins in folder.glob("libnvrtc-builtins.so.*"):  # NVRTC opens this by its bare name
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(folder / "libnvrtc.so.13"))
    try:
        return ctypes.CDLL("libnvrtc.so.13")
    except OSError:
        raise TargetError(lacking("building for CUDA", "nvrtc")) from None


def version() -> str:
    """NVRTC's version."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _result(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, data)
    return data.raw


def compile_source(source: str, arch: str) -> Compiled:
    """Compile for an architecture such as "sm_80", with no contraction and with subnormals kept."""
    library, program = _library(), ctypes.c_void_p()
    options = [option.encode() for option in (f"-arch={arch}", *OPTIONS)]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        status = library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        log = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            for pattern, meaning in _LIMITS.items():
                if found := re.search(pattern, log):
                    raise TargetError(meaning.format(*found.groups()))
            lines = "\n".join(f"  {line[:200]}" for line in log.splitlines()[:6])
            raise CompilerBug(f"NVRTC refused the code generated for {arch}:\n{lines}")
        return Compiled(_result(program, "CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
