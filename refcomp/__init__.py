"""A tensor compiler that checks its own work. Each public name is imported when it is first used."""

from importlib import import_module
from typing import Any

from refcomp.support import display
from refcomp.support.errors import CompilerBug, Error, InvalidProgram, ScheduleError, TargetError, Trap

__version__ = "0.1.0"

_MODULES = ("backend", "debug", "interp", "onnx", "ops", "script", "te", "torch", "tuner", "tvm")
_NAMES = {
    "parse": "refcomp.frontend",
    "load": "refcomp.frontend",
    "load_compiled": "refcomp.driver.loading",
    "Graph": "refcomp.spec.graph",
    "Schedule": "refcomp.schedule",
    "build": "refcomp.driver",
    "lower": "refcomp.driver",
    "export": "refcomp.tools.exporting",
    "register_instruction": "refcomp.driver.instructions",
    "tune": "refcomp.tuner",
    "verify": "refcomp.driver.verify",
}
__all__ = ["CompilerBug", "Error", "InvalidProgram", "ScheduleError", "TargetError", "Trap"]
__all__ += [*_MODULES, *_NAMES]
display.HTML["Schedule"] = lambda schedule: __getattr__("debug").notebook(schedule)


def __getattr__(name: str) -> Any:
    if name not in _MODULES and name not in _NAMES:
        raise AttributeError(f"module 'refcomp' has no attribute {name!r}")
    with import_module("refcomp.support.locks").lazy_import():
        found = import_module(f"refcomp.{name}") if name in _MODULES else getattr(import_module(_NAMES[name]), name)
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return sorted(__all__)
