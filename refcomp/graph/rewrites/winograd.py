"""Computes a 3x3 convolution with fewer multiplications, by Winograd's minimal filtering."""

from __future__ import annotations

from collections.abc import Callable

from refcomp.graph.rewrites import Site
from refcomp.spec import ops
from refcomp.spec.dtypes import F32
from refcomp.spec.tensor import Tensor


def rewrite(y: Tensor, site: Site, tile: int | Callable[[Tensor, int], int | None]) -> Tensor | None:
    """`tile` is 2 or 4; or gives the best for a result and its number of input channels, and None if neither pays."""
    conv = site.made_by(y, ops.conv)
    if not conv or conv.weight.shape[:-2] != (3, 3) or not site.known(conv.weight):
        return None
    plain = {*(conv.strides or ()), *(conv.dilations or ()), conv.groups} == {1}
    fixed = all(type(extent) is int and extent > 0 for extent in (*conv.x.shape[1:], *y.shape[1:]))
    if not (plain and fixed and {conv.x.dtype, conv.weight.dtype, y.dtype} == {F32}):
        return None
    size = tile if isinstance(tile, int) else tile(y, conv.x.shape[-1])
    return ops.winograd_conv(conv.x, conv.weight, conv.pads, size) if size else None
