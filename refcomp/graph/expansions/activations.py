"""GELU and the sigmoid of 16-bit floats on a GPU, from its own power of two.

In a matmul's epilogue the exact functions take as long as hundreds of its terms. These take a third of their
instructions, and err by under a fifth of what rounding the result to float16 does.
"""

from __future__ import annotations

from math import pi, sqrt

from refcomp import ops
from refcomp.graph.matching import producer
from refcomp.ops.base import elementwise
from refcomp.spec.dtypes import F32, HALVES
from refcomp.spec.scalar import Scalar, scalar_op
from refcomp.spec.tensor import Tensor


def sigmoid(x: Tensor) -> Tensor | None:
    """Also of what has just been widened from 16 bits, as the operand of a SiLU that rounds once has."""
    made = producer(x)
    widened = x.dtype is F32 and made is not None and made.callee is ops.astype and made.inputs[0].dtype in HALVES
    if x.dtype not in HALVES and not widened:
        return None
    return elementwise("sigmoid", lambda value: scalar_op("sigmoid_approx", value.astype(F32)).astype(x.dtype), x)


def gelu(x: Tensor, approximate: str) -> Tensor | None:
    """The "tanh" approximation is a sigmoid, as 1 + tanh(u) is twice that of 2u."""

    def element(value: Scalar) -> Scalar:
        y = value.astype(F32)
        if approximate == "none":
            return (y * 0.5 * (scalar_op("erf_approx", y * sqrt(0.5)) + 1)).astype(x.dtype)
        return (y * scalar_op("sigmoid_approx", (y + y * y * y * 0.044715) * (2 * sqrt(2 / pi)))).astype(x.dtype)

    return elementwise("gelu", element, x) if x.dtype in HALVES else None
