"""Where two results differ, and the witness that shows it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

from refcomp.gate.subjects import Arrays
from refcomp.gate.verdict import Witness
from refcomp.spec.dtypes import as_dtype
from refcomp.spec.ir import Func

Differences = dict[int, np.ndarray]
"""For some parameters, by position, which of their elements differ."""


def different_bits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where two arrays of one dtype differ. Any NaN equals any NaN."""
    differs = np.asarray(left.view(f"u{left.itemsize}") != right.view(f"u{left.itemsize}"))
    if left.dtype.kind not in "biu" and differs.any():
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(left) & np.isnan(right))
    return differs


def witness_of(
    func: Func, given: Arrays, sizes: Mapping[str, int], kind: str, found: Differences, *results: Arrays
) -> Witness:
    """The first of some differences between `results`, which came from the arguments `given`."""
    witness = Witness({param.name: array for param, array in zip(func.params, given, strict=True)}, sizes, kind)
    for at, differs in found.items():
        index = tuple(int(place) for place in np.unravel_index(differs.argmax(), differs.shape))
        values = tuple(arrays[at][index] for arrays in results)
        return replace(witness, buffer=func.params[at].name, index=index, values=values, count=int(differs.sum()))
    return witness


def furthest_apart(left: np.ndarray, right: np.ndarray) -> list[int]:
    """The flat indices at which two arrays differ most: outright, and for their size. A NaN counts as the most."""
    if not len(places := np.flatnonzero(different_bits(left, right))):
        return []
    with np.errstate(all="ignore"):
        ours, theirs = (array.ravel()[places].astype(np.float64) for array in (left, right))
        gaps, sizes = np.abs(ours - theirs), np.abs(ours) + np.abs(theirs)
        finite = np.where(np.isfinite(gaps), gaps, 0)  # an overflow may be only rounding, and must not hide the rest
        shares = np.nan_to_num(finite / sizes)
    return list(dict.fromkeys(int(places[each.argmax()]) for each in (gaps, finite, shares)))


def gross(left: np.ndarray, right: np.ndarray) -> bool:
    """Whether finite values differ by more than ordinary rounding would make them: a thousandth of the largest.

    In a 16-bit float that is a single rounding, so there it is eight steps.
    """
    share = max(1e-3, 8 * float(ml_dtypes.finfo(left.dtype).eps)) if as_dtype(left.dtype).is_float else 1e-3
    ours, theirs = left.astype(np.float64), right.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    return bool((np.abs(ours - theirs)[finite] > np.abs(ours[finite]).max(initial=0) * share).any())
