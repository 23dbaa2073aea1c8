"""The graph operators, each defined once: its checks, and the tensor expressions that compute it."""

from importlib import import_module
from types import MappingProxyType
from typing import Any

from refcomp.ops.base import Operator
from refcomp.ops.control import cond, data_size, scan, while_loop
from refcomp.ops.movement import split
from refcomp.spec.tensor import constant

FAMILIES = (
    "elementwise",
    "special",
    "movement",
    "reductions",
    "linear",
    "sampling",
    "spectra",
    "loops",
    "caches",
    "factorizations",
    "recurrence",
    "ordering",
    "quantized",
    "packed",
    "blocks",
    "random",
    "control",
)
OPERATORS = MappingProxyType(
    {
        value.name: value
        for family in FAMILIES
        for value in vars(import_module(f"{__name__}.{family}")).values()
        if isinstance(value, Operator)
    }
)
__all__ = ["cond", "constant", "data_size", "scan", "split", "while_loop"]
__all__ += OPERATORS


def __getattr__(name: str) -> Any:
    if name not in OPERATORS:
        raise AttributeError(f"there is no operator {name!r}")
    return OPERATORS[name]


def __dir__() -> list[str]:
    return sorted(__all__)
