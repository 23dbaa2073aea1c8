"""The contents of constants, which live outside the IR and are known by their digests."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from refcomp.spec.dtypes import as_dtype
from refcomp.spec.node import Node
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats
from refcomp.support.pages import Copier, in_memory, require_memory


@dataclass(frozen=True, eq=False)
class Data(Node):
    """A constant's contents, which only `digest` identifies. `array` is None if a text named data that is not here."""

    digest: str
    array: np.ndarray | None = field(repr=False)

    def _key(self) -> tuple[Any, ...]:
        return (self.digest,)

    @staticmethod
    def of(array: np.ndarray, copy: Copier | None = None) -> Data:
        """The data equal to a contiguous array. Without a way to `copy` the array, it makes that read-only."""
        digest = hashlib.sha256(f"{as_dtype(array.dtype)}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
        if (data := _LIVE.get(key := digest.hexdigest()[:32])) is None:
            array = copy(array) if copy else array
            array.flags.writeable = False
            data = _LIVE.setdefault(key, Data(key, array))  # another thread may have made it meanwhile
        return data


_LIVE: WeakValueDictionary[str, Data] = WeakValueDictionary()
"""Data by digest, for as long as something else holds it. Equal constants share memory, and texts find theirs."""


def data_named(digest: str) -> Data:
    """The data with this digest."""
    return _LIVE.get(digest) or Data(digest, None)


@default_floats()
def constant(value: Any, dtype: Any = None, name: str = "constant", copy: Copier = in_memory) -> Tensor:
    """A tensor that holds a copy of an array."""
    require_memory(name, getattr(value, "nbytes", 0))  # a view may stand for far more than it holds
    try:
        array = np.asarray(value, None if dtype is None else as_dtype(dtype).numpy, order="C")
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidProgram(f"a constant needs a rectangular array of numbers that fit its dtype: {error}") from None
    kind = as_dtype(array.dtype)
    return Tensor(array.shape, kind, name, constant=Data.of(array.astype(kind.numpy, copy=False), copy))
