"""Computes a transposed convolution by its stride phases, as a sub-pixel convolution (Shi et al., 2016).

With a stride of `s`, the pixel `q * s + p` is `sum(x[q - j] * weight[j * s + p])` over `j`. So one plain convolution
gives all `s` phases `p` as its channels, and no zeros are inserted. Its sums stay in registers, where the definition
stores every product's share of a patch and adds those up from memory.
"""

from __future__ import annotations

import numpy as np

from refcomp import ops
from refcomp.graph.folding import constant_value
from refcomp.graph.matching import Site
from refcomp.ops.linear import Pads, transposed_filters
from refcomp.spec.scalar import product, surely
from refcomp.spec.tensor import Origin, Tensor

DEEPEST = 64
"""With more input channels than this, on a CPU, the patches cost little beside the products that make them."""


def _phases(x: Tensor, weight: Tensor, y: Tensor, strides: list[int], pads: Pads) -> Tensor | None:
    *kernel, outputs, channels = weight.shape
    rank, taps = len(kernel), [int(size) // stride for size, stride in zip(kernel, strides, strict=True)]
    borders, crops = [], []
    for n, stride, ends in zip(taps, strides, pads or [(0, 0)] * rank, strict=True):
        # Whole strides that the pads crop need not be made.
        skipped = [min(max(end, 0) // stride, n - 1) if type(end) is int else 0 for end in ends]
        borders.append([n - 1 - each for each in skipped])
        crops.append([end - each * stride for end, each in zip(ends, skipped, strict=True)])
    # The borders are multiplied too, which a small image would feel. So the result may be only one place longer.
    if product(taps) == 1 or any(sum(border) > n for border, n in zip(borders, taps, strict=True)):
        return None
    pairs = [extent for pair in zip(taps, strides, strict=True) for extent in pair]
    filters = ops.flip(ops.reshape(transposed_filters(weight, 1), (*pairs, channels, outputs)), range(0, 2 * rank, 2))
    filters = ops.transpose(filters, (*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2)))
    filters = ops.reshape(filters, (*taps, channels, product(strides) * outputs))
    sums = ops.conv(x, filters, pads=borders, dtype=y.dtype)
    # These patches do not overlap, so this only interleaves and crops them.
    return ops.overlap_add(ops.reshape(sums, (*sums.shape[:-1], *strides, outputs)), y.shape[1:-1], strides, crops)


def rewrite(y: Tensor, site: Site, deepest: int = DEEPEST) -> Tensor | None:
    """The choice changes the bits, so the batch and the image have no say in it."""
    match site.producer(y):
        case Origin(ops.conv_transpose, [x, weight, strides, pads, dilations, 1, _]) if site.known(weight):
            kernel, strides = weight.shape[:-2], list(strides or [1] * (x.ndim - 2))
            whole = all(surely(size % stride == 0) for size, stride in zip(kernel, strides, strict=True))
            suits = whole and set(dilations or ()) <= {1} and surely(weight.shape[-1] <= deepest) and y.dtype.is_float
            # A border's zero times an infinite weight would be NaN.
            if suits and (values := constant_value(weight)) is not None and np.isfinite(values).all():
                return _phases(x, weight, y, strides, pads)
    return None
