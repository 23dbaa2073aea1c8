"""What the expansions for GPUs share."""

from __future__ import annotations

from collections.abc import Callable

from refcomp.ops import te
from refcomp.ops.base import clamped
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import INDEX
from refcomp.spec.scalar import Dim, Scalar, greatest_of

THREADS = 256
"""A tile has work for so many threads at a time, which is the size of the block that the rules give it."""


def power_of_two(extent: Dim) -> int:
    """The least power of two that an extent never exceeds."""
    return 1 << max(greatest_of(extent) - 1, 0).bit_length()


def count_up_to(code: Code, element: Callable[[Scalar], Scalar], n: Dim, limit: Scalar) -> Scalar:
    """How many of `n` ascending elements are at most `limit`: a binary search that settles one bit a step."""
    count, bits = code.variable(te.const(0, INDEX), "count"), greatest_of(n).bit_length()
    with code.loop(bits, "bit") as bit:
        trial = code.let(count + (te.const(1 << bits - 1, INDEX) >> bit), "trial")
        with code.when(trial <= n):
            code.set(count, te.select(element(clamped(trial - 1, n)) <= limit, trial, count))
    return count
