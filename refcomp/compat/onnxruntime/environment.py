"""onnxruntime's functions of the whole process: what is available, and settings of parts that refcomp lacks."""

from __future__ import annotations

from enum import IntEnum

import refcomp
from refcomp.driver.backends import find_target

VERSION = "1.32.0"
"""The release of onnxruntime whose interface this is. Clients compare it with the least that they need."""
TARGETS = {"CUDAExecutionProvider": "cuda", "CPUExecutionProvider": "cpu"}

OrtMemType = IntEnum("OrtMemType", {"CPU_INPUT": -2, "CPU_OUTPUT": -1, "CPU": -1, "DEFAULT": 0})
OrtAllocatorType = IntEnum("OrtAllocatorType", {"INVALID": -1, "ORT_DEVICE_ALLOCATOR": 0, "ORT_ARENA_ALLOCATOR": 1})


def why_unavailable(target: str) -> str | None:
    """Why a target cannot run on this machine, or None if it can."""
    backend, found = find_target(target)
    return backend.unavailable(found)


def get_all_providers() -> list[str]:
    """The providers that refcomp has."""
    return list(TARGETS)


def get_available_providers() -> list[str]:
    """The providers that can run on this machine."""
    return [provider for provider, target in TARGETS.items() if not why_unavailable(target)]


def get_device() -> str:
    """The name "GPU" if one can be used, and otherwise "CPU"."""
    return "CPU" if why_unavailable("cuda") else "GPU"


def get_version_string() -> str:
    """The same as `__version__`."""
    return VERSION


def get_build_info() -> str:
    """Which refcomp this is."""
    return f"refcomp {refcomp.__version__}, with the interface of onnxruntime {VERSION}"


def print_debug_info() -> None:
    """Print the version and the providers. `refcomp doctor` says more."""
    print(get_build_info(), f"providers: {', '.join(get_available_providers())}", sep="\n")


def has_collective_ops() -> bool:
    """False: a model runs on one device."""
    return False


def without_effect(*args: object, **named: object) -> None:
    """Accepted, and without effect: it tunes a log, an allocator, a pool or a library that only onnxruntime has."""


class AllocatorSetting:
    """What scripts pass to `create_and_register_allocator`, which has no effect."""

    __init__ = without_effect
