"""Keeps a model's specialisations in the kernel cache, so that a warm start reads no node, even past a graph break.

For each generic program and history, an index lists the guards of the traces that are stored. A call that one accepts
gets that trace, as if this process had made the call that it was made for. What follows a break is not stored, since
it is a reader's state: if it has to be traced after all, the call before it is traced again to get it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from refcomp.graph.specialize import Continuation, Entry, Generic, Guard, History, Inputs, Nested, Specialization, each
from refcomp.runtime.memo import recall, remember
from refcomp.spec.backend import Array
from refcomp.spec.tensor import Data

_MOST_GUARDS = 64
_MOST_BYTES_READ = 1 << 10
"""A trace that reads more of its inputs' values than this is unlikely to serve again."""


class _Argument(NamedTuple):
    """What a trace saw of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    contents: bytes | None

    def array(self) -> np.ndarray:
        if self.contents is None:
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        return np.frombuffer(self.contents, self.dtype).reshape(self.shape)


_Call = Mapping[str, "Nested[_Argument]"]


@dataclass(frozen=True, eq=False)
class _Cached(Generic):
    """The generic program that `source` gives, which `identity` and the `weights` that it covers identify."""

    identity: str
    weights: Sequence[Data]
    source: Callable[[], Generic]

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        before, key = deepcopy(history), f"traces {self.identity} {history} {inputs.outline}"
        index: list[tuple[Guard, _Call]] = recall(key) or []
        for guard, call in index:
            if guard.sizes(inputs) is not None and (found := recall(f"{key} {call}", self.weights)):
                made, history.seen = found
                return self._linked(made, f"{key} {call}", cache(partial(self._again, call, inputs.shared, before)))
        read: dict[int, bytes] = {}

        def host(array: Array) -> np.ndarray:
            read[id(array)] = (values := inputs.host(array)).tobytes()
            return values

        made = self.source().specialize(replace(inputs, host=host), history)
        if sum(map(len, read.values())) > _MOST_BYTES_READ:
            return made
        seen = (each(x, lambda a: _Argument(a.shape, a.dtype, read.get(id(a)))) for x in inputs.feeds.values())
        call = dict(zip(inputs.feeds, seen, strict=True))
        remember(f"{key} {call}", (_with_parts(made, lambda part: _Absent()), history.seen), self.weights)
        remember(key, [(made.guard, call), *index][:_MOST_GUARDS])
        return self._linked(made, f"{key} {call}", lambda: made)

    def _again(self, call: _Call, shared: tuple[tuple[str, str], ...], history: History) -> Specialization:
        feeds = {name: each(value, _Argument.array) for name, value in call.items()}
        return self.source().specialize(Inputs(feeds, shared=shared), deepcopy(history))

    def _linked(self, made: Specialization, key: str, whole: Callable[[], Specialization]) -> Specialization:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()

        def source(part: str) -> Generic:
            following = whole().results
            assert isinstance(following, Continuation)
            return following.loop.body if following.loop and part == "body" else following.rest

        return _with_parts(made, lambda part: _Cached(f"{digest} {part}", self.weights, partial(source, part)))


def through_cache(entry: Entry) -> Generic:
    """An entry whose traces are stored, if it is worth that."""
    return _Cached(*identity, lambda: entry) if (identity := entry.identity()) else entry


class _Absent(Generic):
    """Holds the place of a program in what is stored."""

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        raise AssertionError("a trace from the cache is linked before it is used")


def _with_parts(made: Specialization, part: Callable[[str], Generic]) -> Specialization:
    """A specialisation with other programs for the "rest" and the loop's "body", if it ends at a graph break."""
    if not isinstance(following := made.results, Continuation):
        return made
    loop = following.loop and replace(following.loop, body=part("body"))
    return replace(made, results=replace(following, rest=part("rest"), loop=loop))
