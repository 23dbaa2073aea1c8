"""Chooses the 3x3 convolutions that take Winograd's minimal filtering, and their tiles."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from refcomp import ops
from refcomp.graph.folding import constant_value
from refcomp.graph.matching import Site
from refcomp.ops.linear import EXACT_CHANNELS, has_pixels
from refcomp.spec.dtypes import F32, I8, I32, U8
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Origin, Tensor

FAINTEST_TAP = 2.0**-8
"""A filter's tap whose weights all lie below this share of its largest is as good as masked."""
LEAST_SIGN = 2.0**-5
"""A filter with less than this share of its weight in one sign is as good as all of the other."""
LEAST_MIXED = 2.0**-3
"""And so is one in which fewer than this share of the input channels meet both signs: those may be the silent ones."""


def _limit(weights: np.ndarray | None) -> float | None:
    """The largest pixel that F(2x2, 3x3) takes without overflow, or None if that does not suit these weights.

    Each output is then made from its own window alone, but within the window the terms cancel. So a zero tap would
    feel the pixel that it masks, and a filter of one sign could give the other sign.
    """
    if weights is None or not weights.size:
        return None
    weights = np.ascontiguousarray(weights)  # or NumPy's inner loops would run over the nine taps
    sizes, present = np.abs(weights), weights != 0
    taps, mass = sizes.max(2), sizes.sum((0, 1, 2), np.float64)
    masks = (present.any((0, 1)) != present.all((0, 1))).any() or (taps < FAINTEST_TAP * taps.max((0, 1))).any()
    one_sign = (np.abs(weights.sum((0, 1, 2), np.float64)) > (1 - 2 * LEAST_SIGN) * mass).any()
    mixed = (weights > 0).any((0, 1)) & (weights < 0).any((0, 1))
    one_sign |= (mixed.sum(0) < LEAST_MIXED * present.any((0, 1)).sum(0)).any()
    # A transformed input is at most 4 times the largest pixel, and a filter's transformed weights add up to at most 4
    # times its own. With that much room, and a bit for rounding, no sum overflows on the way.
    growth = max(32 * float(mass.max()), 4)
    return None if masks or one_sign or not growth < 2**100 else 2.0 ** (127 - math.ceil(math.log2(growth)))


def rewrite(
    y: Tensor, site: Site, tile: int | Callable[[Tensor, int, bool], int | None], integers: bool = False
) -> Tensor | None:
    """`tile` is 2 or 4; or gives the best for a result, its input channels and `fast_math`, and None if neither pays.

    A tile of 4 mixes all of its 6x6 inputs into each output, so it needs `fast_math`. With `integers`, a
    convolution of bytes may take tiles of 2, which are exact.
    """
    match site.producer(y):
        case Origin(ops.conv, [x, weight, strides, pads, dilations, 1, _]) if weight.shape[:-2] == (3, 3):
            plain = {*(strides or ()), *(dilations or ())} <= {1}
            if not (plain and site.known(weight) and has_pixels(x.shape[1:], y.shape[1:])):
                return None
            if integers and (weight.dtype, y.dtype) == (I8, I32) and x.dtype in (I8, U8):
                pays = isinstance(tile, int) or tile(y, x.shape[-1], False)
                return ops.winograd_conv(x, weight, pads, 2) if pays and surely(x.shape[-1] <= EXACT_CHANNELS) else None
            if {x.dtype, weight.dtype, y.dtype} == {F32}:
                size = tile if isinstance(tile, int) else tile(y, x.shape[-1], site.fast_math)
                limit = 0 if site.fast_math else _limit(constant_value(weight)) if size == 2 else None
                return ops.winograd_conv(x, weight, pads, size, limit) if size and limit is not None else None
    return None
