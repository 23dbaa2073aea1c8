"""Keeps what is compiled with a model's weights as constants, for as long as those weights stay as they were."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Generic, TypeVar

import torch

Compiled = TypeVar("Compiled")
_MOST_CHANGES = 1
"""A weight that changes more often is state. It becomes an input, or every call might build."""


@dataclass(eq=False)
class _Model(Generic[Compiled]):
    """`fixed` are the positions of the constant weights. `compiled` is for their `addresses` and `versions`."""

    fixed: list[int]
    compiled: Compiled | None = None
    addresses: Sequence[int] = ()
    versions: list[int | None] = field(default_factory=list)
    changes: Counter[int] = field(default_factory=Counter)
    watches: list[object] = field(default_factory=list)


def _versions(weights: Sequence[torch.Tensor]) -> list[int | None]:
    try:
        return [x._version for x in weights]
    except RuntimeError:  # a tensor that was made in inference mode has none
        return [0 if x.is_inference() else x._version for x in weights]


class Freezer(Generic[Compiled]):
    """Models of one class share a graph. Each is known by its parameters' addresses, since it may replace a buffer.

    `start` makes an empty store for what is compiled with the weights at some positions as constants.
    """

    def __init__(self, start: Callable[[Sequence[int]], Compiled]) -> None:
        self.start, self._models = start, dict[tuple[int, ...], _Model[Compiled]]()
        self._is_parameter: list[bool] = []

    def __call__(self, weights: Sequence[torch.Tensor], addresses: Sequence[int]) -> Compiled:
        self._is_parameter = self._is_parameter or [isinstance(x, torch.nn.Parameter) for x in weights]
        key, versions = tuple(compress(addresses, self._is_parameter)), _versions(weights)
        old = self._models.get(key) or _Model(list(range(len(weights))), None, addresses, versions)
        if (compiled := old.compiled) and old.addresses == addresses and old.versions == versions:
            return compiled
        moved = [at for at in old.fixed if (old.addresses[at], old.versions[at]) != (addresses[at], versions[at])]
        if compiled and not moved:
            return compiled
        changes = old.changes + Counter(moved)
        fixed = [at for at in old.fixed if changes[at] <= _MOST_CHANGES]
        new = self._models[key] = _Model(fixed, compiled := self.start(fixed), addresses, versions, changes)
        for at, x in enumerate(weights):
            if at in fixed or self._is_parameter[at]:
                new.watches.append(weakref.ref(x.untyped_storage(), partial(self._freed, key, at)))
        return compiled

    def _freed(self, key: tuple[int, ...], at: int, _: object) -> None:
        """Another tensor may now get that weight's address, and its version too."""
        if self._is_parameter[at]:
            self._models.pop(key, None)
        elif model := self._models.get(key):
            model.compiled, model.versions[at] = None, None
