"""A matmul or convolution as one kind of thing, and the folding of zero points that every quantised one gets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from refcomp import ops
from refcomp.graph.folding import constant_value
from refcomp.ops.linear import Pads, Steps
from refcomp.spec.dtypes import I8, I16, I32, DType
from refcomp.spec.tensor import Origin, Tensor


class Window(NamedTuple):
    """The arguments of `conv` that follow its operands."""

    strides: Steps
    pads: Pads
    dilations: Steps
    groups: int


class Product(NamedTuple):
    """`x @ weight`, or with a `window` their convolution. The last axis of `weight` is the result's."""

    x: Tensor
    weight: Tensor
    window: Window | None = None

    @staticmethod
    def of(call: Origin | None) -> Product | None:
        """A call as a product, if it is one."""
        match call:
            case Origin(ops.conv, [x, weight, strides, pads, dilations, groups, _]):
                return Product(x, weight, Window(strides, pads, dilations, groups))
            case Origin(ops.matmul, [x, weight, _]):
                return Product(x, weight)
        return None

    def result(self, dtype: DType | str | None = None) -> Tensor:
        x, weight, window = self
        return ops.conv(x, weight, *window, dtype) if window else ops.matmul(x, weight, dtype)

    def quantized(
        self, zero: Tensor | int, weight_zero: Tensor, bias: Tensor | None = None, channels: int = 1
    ) -> Tensor:
        """The int32 product of `x - zero` and `weight - weight_zero`, plus a `bias`.

        With `w = weight - weight_zero`, that is `x @ w + (bias - zero * sum(w))`. So `x` keeps its 8 bits for the dot
        product instructions, and the rest is work on constants. A convolution's `channels` are padded to a multiple.
        """
        x, window = self.x, self.window
        weight, values = _centred(self.weight, weight_zero)
        axes = tuple(range(weight.ndim - 1)) if window else (-2,)
        batched = not window and weight.ndim > 2
        if isinstance(zero, Tensor) or zero:
            if values is None:
                sums = ops.reduce_sum(weight.astype(I32), axes, batched)
            else:
                sums = values.sum(axes, np.int32, keepdims=batched)
            correction = -sums * (zero.astype(I32) if isinstance(zero, Tensor) else zero)
            bias = correction if bias is None else bias + correction
        if window:
            # The padding stands for a real 0, so it holds the zero point, and the correction is the same everywhere.
            more, space = -weight.shape[-2] % channels if channels > 1 else 0, [(0, 0)] * (x.ndim - 2)
            x = ops.pad(x, [(0, 0), *(window.pads or space), (0, more)], value=zero)
            weight, window = ops.pad(weight, [*space, (0, more), (0, 0)]), window._replace(pads=None)
        total = Product(x, weight, window).result(I32)
        return total if bias is None else total + bias


def _centred(weight: Tensor, zero: Tensor) -> tuple[Tensor, np.ndarray | None]:
    """`weight - zero` in a narrow dtype, and its values if they are known."""
    values, zeros = constant_value(weight), constant_value(zero)
    shifted = zeros is None or zeros.any()
    dtype = I16 if weight.dtype.bits == zero.dtype.bits == 8 else I32
    wide = weight.astype(dtype) - zero.astype(dtype) if shifted else weight
    if values is None or zeros is None:
        return wide, None
    values = values.astype(np.int32) - zeros if shifted else values
    narrowest = next((kind for kind in (I8, I16) if np.array_equal(values, values.astype(kind.numpy))), I32)
    return wide.astype(narrowest), values
