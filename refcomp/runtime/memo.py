"""Keeps the outcome of slow work on a model in the kernel cache, without the model's weights."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from refcomp.runtime import kernel_cache
from refcomp.spec.tensor import Data

T = TypeVar("T")


def recall(key: str, weights: Iterable[Data] = ()) -> T | None:
    """What is stored under a key, or None."""
    by_digest = {data.digest: data for data in weights}

    class Reader(pickle.Unpickler):
        def persistent_load(self, name: tuple[str, bool]) -> object:
            digest, bare = name
            return by_digest[digest].array if bare else by_digest[digest]

    return Reader(io.BytesIO(entry)).load() if (entry := kernel_cache.load(key)) else None


def remember(key: str, value: object, weights: Collection[Data] = ()) -> None:
    """Store a value. The entry names the `weights` and their arrays by their digests, and holds none of them."""
    digests, arrays = {data.digest for data in weights}, {id(x.array): x.digest for x in weights if x.array is not None}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: object) -> tuple[str, bool] | None:
            if type(item) is Data:
                return (item.digest, False) if item.digest in digests else None
            return (arrays[id(item)], True) if id(item) in arrays else None

    (Writer if weights else pickle.Pickler)(stream := io.BytesIO()).dump(value)
    kernel_cache.save(key, stream.getvalue())


def memoized(key: str, weights: Collection[Data], make: Callable[[], T]) -> T:
    """What `make` gives, from the cache."""
    made: T | None = recall(key, weights)
    if made is None:
        remember(key, made := make(), weights)
    return made
