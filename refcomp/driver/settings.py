"""What a user chooses for a build: the device, the level of arithmetic, and whether it is checked."""

from __future__ import annotations

import os
from dataclasses import dataclass
from numbers import Integral

from refcomp.runtime.device import Device
from refcomp.spec.backend import Decisions, Options
from refcomp.support.errors import Error

MAX_THREADS = 1024


@dataclass(frozen=True)
class Settings(Device):
    """The keywords of `build`."""

    strict: bool = False
    check: bool = False
    fast_math: bool = False

    def options(self, constants: frozenset[str], decisions: Decisions | None = None) -> Options:
        """What the default rules may assume."""
        return Options(self.strict, self.check, constants, decisions, fast_math=self.fast_math)


def thread_count(threads: object) -> int | None:
    """The count that a user asked for, in the call or the environment."""
    name = "threads"
    if threads is None:
        name = "REFCOMP_NUM_THREADS"
        if not (setting := os.environ.get(name, "").strip()):
            return None
        threads = int(setting) if setting.isdecimal() and len(setting) < 9 else setting
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise Error(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)
