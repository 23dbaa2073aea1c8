"""The target `cc`: lowered funcs are printed as C, built by the system's compiler, and called through ctypes."""

from __future__ import annotations

import ctypes
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from refcomp import TargetError
from refcomp.backend import Backend, Cache, Pass, Plan, Target, host_passes
from refcomp_cc.printer import Printer

COMMAND = ["cc", "-std=c11", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
"""refcomp rounds a product before it adds to it, and a plan reuses memory for other dtypes."""


def _shared_library(source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "plan.so")
        command = [*COMMAND, "-o", str(output), "-x", "c", "-", "-lm"]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            raise TargetError(f"cc could not build the generated code:\n{done.stderr[:2000]}")
        return output.read_bytes()


class CcExecutable:
    """A C function for each func of a plan. They are built at the first call, so `source` needs no compiler."""

    def __init__(self, plan: Plan, constants: Sequence[np.ndarray], cache: Cache) -> None:
        self.plan, self.constants, self.cache = plan, constants, cache
        printer = Printer()
        self.symbols = [printer.function(step.func) for step in plan.steps]
        self.source, self.faults = printer.source(), printer.faults

    @cached_property
    def library(self) -> ctypes.CDLL:
        code = self.cache(f"{COMMAND} {platform.machine()}\n{self.source}", lambda: _shared_library(self.source))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "plan.so")).write_bytes(code)
            return ctypes.CDLL(str(path))

    def __call__(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int]) -> None:
        arena = np.empty(self.plan.arena_bytes, np.uint8)  # one for each call, since threads may call at once
        spaces = {"argument": arguments, "constant": self.constants}
        for step, symbol in zip(self.plan.steps, self.symbols, strict=True):
            arrays = [arena[slot.at :] if slot.space == "arena" else spaces[slot.space][slot.at] for slot in step.slots]
            buffers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
            values = (ctypes.c_int64 * len(step.func.sizes))(*(sizes[var.name] for var in step.func.sizes))
            if fault := self.library[symbol](buffers, values):
                raise self.faults[fault - 1]()


class CcBackend(Backend):
    """It has no rules and no instructions, and runs every loop in order on one thread."""

    def target(self, spelling: str) -> Target | None:
        return Target("cc") if spelling == "cc" else None

    def passes(self, target: Target) -> Sequence[Pass]:
        return host_passes("c")

    def compile(
        self, plan: Plan, constants: Sequence[np.ndarray], target: Target, threads: int | None, cache: Cache
    ) -> CcExecutable:
        return CcExecutable(plan, constants, cache)

    def unavailable(self, target: Target) -> str | None:
        return None if shutil.which(COMMAND[0]) else "there is no cc on the PATH"

    def adopt(self, array: Any) -> np.ndarray:
        return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])


BACKEND = CcBackend()
