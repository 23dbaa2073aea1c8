"""Computes a 3x3 convolution with fewer multiplications, by Winograd's minimal filtering."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from refcomp.graph.rewrites import Site
from refcomp.spec import ops
from refcomp.spec.dtypes import F32
from refcomp.spec.tensor import Tensor

FAINTEST_TAP = 2.0**-8
"""A tap whose weights all lie below this share of the largest is as good as masked."""
MOST_HEADROOM = 16
"""The most bits of range that the scaled inputs may give up at the small end."""


def _headroom(weights: np.ndarray | None) -> int | None:
    """How many bits to scale the inputs down by for F(2x2, 3x3), or None if that does not suit these weights.

    Each output is then made from its own window alone, but within the window the terms cancel. So a zero tap would
    feel the pixel that it masks, and a filter of one sign could give the other sign, or NaN for an infinity.
    """
    if weights is None or not weights.size:
        return None
    sizes, present = np.abs(weights), weights != 0
    taps = sizes.max((2, 3))
    masks = (present.any((0, 1)) != present.all((0, 1))).any() or taps.min() < FAINTEST_TAP * taps.max()
    one_sign = ((weights > 0).any((0, 1, 2)) != (weights < 0).any((0, 1, 2))).any()
    # A transformed input is at most 4 times the largest pixel, and a filter's transformed weights add up to at most 4
    # times its own. With that much room, and a bit for rounding, no sum of finite pixels overflows on the way.
    growth = 32 * float(sizes.sum((0, 1, 2), np.float64).max())
    return None if masks or one_sign or not growth <= 2**MOST_HEADROOM else math.ceil(math.log2(max(growth, 4)))


def rewrite(y: Tensor, site: Site, tile: int | Callable[[Tensor, int, bool], int | None]) -> Tensor | None:
    """`tile` is 2 or 4; or gives the best for a result, its input channels and `fast_math`, and None if neither pays.

    A tile of 4 mixes all of its 6x6 inputs into each output, so it needs `fast_math`.
    """
    conv = site.made_by(y, ops.conv)
    if not conv or conv.weight.shape[:-2] != (3, 3) or not site.known(conv.weight):
        return None
    plain = {*(conv.strides or ()), *(conv.dilations or ()), conv.groups} == {1}
    fixed = all(type(extent) is int and extent > 0 for extent in (*conv.x.shape[1:], *y.shape[1:]))
    if not (plain and fixed and {conv.x.dtype, conv.weight.dtype, y.dtype} == {F32}):
        return None
    size = tile if isinstance(tile, int) else tile(y, conv.x.shape[-1], site.fast_math)
    headroom = 0 if site.fast_math else _headroom(site.value(conv.weight)) if size == 2 else None
    return ops.winograd_conv(conv.x, conv.weight, conv.pads, size, headroom) if size and headroom is not None else None
