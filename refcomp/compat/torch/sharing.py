"""Which of a call's tensors share memory with one that it writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch


def _span(x: torch.Tensor) -> np.ndarray:
    """An array with a tensor's addresses, which may be on a GPU. Its elements must never be read."""
    size = x.element_size()
    layout = {"shape": tuple(x.shape), "strides": tuple(step * size for step in x.stride()), "typestr": f"V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (x.data_ptr(), True), **layout}))


def sharing(
    watched: Sequence[int], written: Sequence[int], merged: bool, args: Sequence[torch.Tensor]
) -> set[tuple[int, ...]]:
    """The pairs of `watched` arguments that have an element in common, of which the first is `written`.

    If the graph takes such arguments `merged`, as their one storage, any two in a storage count, with their offsets.
    """
    starts = [args[at].untyped_storage().data_ptr() for at in watched]
    if len(set(starts)) == len(starts):
        return set()
    owners = defaultdict[int, dict[int, torch.Tensor]](dict)
    for at, start in zip(watched, starts, strict=True):
        if args[at].numel():
            owners[start][at] = args[at]
    return {
        (a, b, x.storage_offset(), y.storage_offset())
        for group in owners.values()
        if len(group) > 1
        for a, x in group.items()
        for b, y in group.items()
        if a != b and a in written and (merged or np.shares_memory(_span(x), _span(y)))
    }
