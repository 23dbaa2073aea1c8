"""Programs and the plain data around them as rows of JSON, with the bytes of their arrays apart.

A row is a kind and then its items. An item is a JSON scalar, or `[n]` for the object of the nth row, which comes
earlier. So what is shared stays shared, and reading needs no recursion. Unlike a pickle, rows call nothing but the
constructors of dataclasses and enums that are already imported.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum

import numpy as np

from refcomp.support.errors import Error

ALIGNMENT = 64
_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS: Mapping[str, Callable[[Iterable[object]], object]] = {"tuple": tuple, "list": list, "frozenset": frozenset}


class Writer:
    """Gathers `rows`, and the `blobs` that they refer to, each of which is to start at a multiple of ALIGNMENT."""

    def __init__(self) -> None:
        self.rows: list[list[object]] = []
        self.blobs: list[memoryview] = []
        self.blob_bytes = 0
        self._numbers: dict[int, int] = {}
        self._kept: list[object] = []  # so that no other object gets the id of one that has a number

    def item(self, value: object) -> object:
        """What stands for a value, after any rows that it needs."""
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._numbers:
            kind, parts = self._parts(value)
            self.rows.append([kind, *map(self.item, parts)])
            self._numbers[id(value)] = len(self.rows) - 1
            self._kept.append(value)
        return [self._numbers[id(value)]]

    def _blob(self, data: memoryview) -> int:
        start = self.blob_bytes
        self.blobs += [data, memoryview(bytes(-len(data) % ALIGNMENT))]
        self.blob_bytes += len(data) + len(self.blobs[-1])
        return start

    def _parts(self, value: object) -> tuple[str, Iterable[object]]:
        kind = type(value)
        match value:
            case tuple() | list() | frozenset() if kind.__name__ in _CONTAINERS:
                return kind.__name__, value
            case Mapping():
                return "dict", [part for pair in value.items() for part in pair]
            case bytes():
                return "bytes", [self._blob(memoryview(value)), len(value)]
            case np.ndarray():
                data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
                return "array", [self._blob(data), value.dtype, *value.shape]
            case np.generic():
                return "scalar", [np.array(value)]
            case np.dtype():
                return "dtype", [value.name]
            case range():
                return "range", [value.start, value.stop, value.step]
            case Enum():
                return f"{kind.__module__}:{kind.__name__}", [value.value]
        if not is_dataclass(value):
            raise Error(f"cannot save this kernel: it holds a {kind.__name__}")
        return f"{kind.__module__}:{kind.__name__}", [getattr(value, field.name) for field in fields(value)]


def _class(kind: str) -> Callable[..., object]:
    module, _, name = kind.partition(":")
    found = getattr(sys.modules.get(module), name, None)
    if not (isinstance(found, type) and (is_dataclass(found) or issubclass(found, Enum))):
        raise Error(f"the saved kernel needs {name} of {module}; import that first")
    return found


def read(rows: Iterable[Sequence[object]], blobs: memoryview) -> object:
    """The object of the last row. Its arrays are views of `blobs`."""

    def array(start: int, dtype: np.dtype, *shape: int) -> np.ndarray:
        return np.frombuffer(blobs, dtype, math.prod(shape), start).reshape(shape)

    makers: dict[object, Callable[..., object]] = {
        **{kind: lambda *items, make=make: make(items) for kind, make in _CONTAINERS.items()},
        "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
        "bytes": lambda start, size: bytes(blobs[start : start + size]),
        "array": array,
        "scalar": lambda array: array[()],
        "dtype": np.dtype,
        "range": range,
    }
    made: list[object] = []
    for kind, *items in rows:
        make = makers.get(kind) or makers.setdefault(kind, _class(str(kind)))
        made.append(make(*[made[item[0]] if type(item) is list else item for item in items]))
    return made[-1]
