"""Keeps the outcome of slow work on a model in the kernel cache, without the model's weights."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from typing import TypeVar

from refcomp.runtime import kernel_cache
from refcomp.spec.tensor import Data

T = TypeVar("T")


def memoized(key: str, weights: Iterable[Data], make: Callable[[], T], keeps: Callable[[T], bool] = bool) -> T:
    """What `make` gives, from the cache. That names the `weights` by their digests, and holds none of them."""
    by_digest = {data.digest: data for data in weights}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: object) -> str | None:
            return item.digest if isinstance(item, Data) and item.digest in by_digest else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, digest: str) -> Data:
            return by_digest[digest]

    if entry := kernel_cache.load(key):
        return Reader(io.BytesIO(entry)).load()
    if keeps(made := make()):
        (Writer if by_digest else pickle.Pickler)(stream := io.BytesIO()).dump(made)
        kernel_cache.save(key, stream.getvalue())
    return made
