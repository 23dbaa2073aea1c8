"""Gives a product of bytes to x86's pmaddubsw, which is quicker than pmaddwd, where the weights prove it exact.

That instruction adds two products of a uint8 and an int8, and saturates the sum to int16. With 255 for each uint8, that
happens only if the two weights have one sign and add up to more than 128, as no two weights of 7 bits do.
"""

from __future__ import annotations

import numpy as np

from refcomp import ops
from refcomp.graph.folding import constant_value
from refcomp.graph.matching import Site
from refcomp.spec.dtypes import I8, I16, I32, U8
from refcomp.spec.tensor import Origin, Tensor

LARGEST_PAIR = int(I16.highest // U8.highest)
SPLIT_SHARES = (32, 8)
"""One row of weights in so many may be split off. Few choices make for few distinct kernels in a model."""


def rewrite(y: Tensor, site: Site, columns: int) -> Tensor | None:
    """`x @ w` is `saturating_matmul(x, w)` if no pair of rows of `w` can saturate. The target takes so many `columns`.

    If a few can, as with one scale for a whole matrix, the second row of each such pair goes to a plain product.
    """
    match site.producer(y):
        case Origin(ops.matmul, [x, weight, _]) if (y.dtype, weight.dtype) == (I32, I8) and x.dtype in (U8, I8):
            values = constant_value(weight) if weight.ndim == 2 <= x.ndim and site.known(weight) else None
        case _:
            return None
    if values is None or not values.size or values.shape[0] % 4 or values.shape[1] % columns:
        return None
    depth = len(values)
    (unsafe,) = np.nonzero((np.abs(values[::2].astype(np.int16) + values[1::2]) > LARGEST_PAIR).any(1))
    count = next((n for n in (0, *(depth // share // 2 * 2 for share in SPLIT_SHARES)) if n >= len(unsafe)), None)
    if count is None:
        return None
    safe = np.setdiff1d(np.arange(depth // 2), unsafe)  # some of which make up the count
    moved = np.sort(np.concatenate([unsafe, safe[: count - len(unsafe)]])) * 2 + 1
    kept = np.isin(np.arange(depth), moved, invert=True)[:, None]
    paired = ops.where(kept, weight, 0) if count else weight
    if x.dtype is U8:
        total = ops.saturating_matmul(x, paired)
    else:
        total = ops.saturating_matmul((x.astype(I16) + 128).astype(U8), paired)
        total -= ops.constant(128 * values.sum(0, np.int32, where=kept))
    return ops.matmul(ops.gather(x, moved, -1), ops.gather(weight, moved), I32) + total if count else total
