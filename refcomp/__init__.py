"""A tensor compiler that checks its own work. Each public name is imported when it is first used."""

from importlib import import_module
from typing import Any

from refcomp.spec.errors import CompilerBug, Error, InvalidProgram, ScheduleError, TargetError, Trap

__version__ = "0.1.0"

_MODULES = {
    "te": "refcomp.spec.te",
    "ops": "refcomp.spec.ops",
    **{name: f"refcomp.{name}" for name in ("backend", "debug", "interp", "onnx", "script", "tuner", "tvm")},
}
_NAMES = {
    "parse": "refcomp.frontend",
    "load": "refcomp.frontend",
    "Graph": "refcomp.spec.graph",
    "Schedule": "refcomp.schedule",
    "build": "refcomp.driver",
    "lower": "refcomp.driver",
    "register_instruction": "refcomp.driver.instructions",
    "tune": "refcomp.tuner",
    "verify": "refcomp.gate",
}
__all__ = ["CompilerBug", "Error", "InvalidProgram", "ScheduleError", "TargetError", "Trap"]
__all__ += [*_MODULES, *_NAMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        found = import_module(_MODULES[name])
    elif name in _NAMES:
        found = getattr(import_module(_NAMES[name]), name)
    else:
        raise AttributeError(f"module 'refcomp' has no attribute {name!r}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return sorted(__all__)
