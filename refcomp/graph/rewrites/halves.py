"""Gives a GPU a product with quantised weights as a plain matmul, whose activations keep their 16 bits.

A few rows then read the packed weights in one launch. Many rows take the weights in 16 bits too, for the tensor cores.
"""

from __future__ import annotations

import numpy as np

from refcomp import ops
from refcomp.graph.matching import Site, producer
from refcomp.ops.base import wide
from refcomp.ops.blocks import TINY
from refcomp.spec.dtypes import F32, HALVES, I8, DType
from refcomp.spec.scalar import ceil_div, greatest_of, product
from refcomp.spec.tensor import Origin, Tensor

_MOST_STEPS = 255
"""How far a code can be from its zero point."""


def _rounded(x: Tensor, size: int) -> Tensor:
    """The values that `matmul_blocks` rounds `x` to, in float32 and in whole blocks."""
    *rows, depth = x.shape
    blocks = ceil_div(depth, size)
    x = ops.reshape(ops.pad(x, [*[(0, 0)] * len(rows), (0, blocks * size - depth)]), (*rows, blocks, size)).astype(F32)
    peak = ops.reduce_max(ops.absolute(x), -1, True)
    boost = ops.where(peak < TINY, ops.constant(1 / TINY, F32), 1)
    return ops.rint(x * boost * (127 / (peak * boost))).astype(I8).astype(F32) * (peak / 127)


def _stays_finite(scale: Tensor, half: DType) -> bool:
    """Whether scales are stored in a 16-bit float, and so small that it holds each weight."""
    match producer(scale):
        case Origin(ops.reshape | ops.transpose | ops.astype, [source, *_]):
            return _stays_finite(source, half)
    values = scale.constant.array if scale.constant and scale.dtype is half else None
    return values is not None and _MOST_STEPS * float(np.abs(values).max(initial=0)) <= half.finite_range[1]


def rewrite(y: Tensor, site: Site, rows: int) -> Tensor | None:
    """Products with more `rows` than this are worth tensor cores."""
    many = y.ndim > 1 and greatest_of(product(y.shape[:-1])) > rows
    match site.producer(y):
        case Origin(ops.matmul_blocks, [x, codes, scale, zero, size]):
            half = x.dtype if many and x.dtype in HALVES and _stays_finite(scale, x.dtype) else F32
            terms = ops.reshape(_rounded(x, size).astype(half), (*x.shape[:-1], codes.shape[0]))
            return ops.matmul(terms, ops.dequantize_blocks(codes, wide(scale), zero, 0, size).astype(half), F32)
        case Origin(ops.matmul, [wider, w, None]) if (
            y.dtype is F32 and (x := site.before(wider, ops.astype)).dtype in HALVES
        ):
            match producer(w):
                case Origin(ops.dequantize_blocks, [codes, scale, zero, *_]):
                    in_bytes = codes.dtype is zero.dtype and codes.dtype.is_int and codes.dtype.bytes == 1
                    narrows = many and in_bytes and _stays_finite(scale, x.dtype)
                    return ops.matmul(x, w.astype(x.dtype) if narrows else w, F32)
    return None
