"""The state from which each call of a model draws its random numbers."""

from __future__ import annotations

import os
from itertools import count
from types import SimpleNamespace

import numpy as np

from refcomp.support.signatures import check_arguments

_process = SimpleNamespace(seed=int.from_bytes(os.urandom(8)))
_SPREAD = 0x9E3779B97F4A7C15  # odd, so seeds stay distinct, and neighbours end far apart


@check_arguments
def set_seed(seed: int) -> None:
    """Seed the random nodes that have no seed of their own, in the models that are built from now on."""
    _process.seed = seed


class RandomStates:
    """One kernel's series of states. Threads may share it: each call takes a number of its own."""

    def __init__(self) -> None:
        self._calls, self._start = count(), int(_process.seed) * _SPREAD

    def take(self) -> np.ndarray:
        call = next(self._calls)
        return np.array([[call, (self._start + call) % 2**64]], np.uint64)
