"""A buffer's shape at given sizes, where its layout puts each element, and how much memory that takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from refcomp.spec.affine import Ranges, Simplifier, greatest
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.expr import ONE, ZERO, Buffer, Const, Expr, Layout, op, variables


def extent_at(extent: Expr, sizes: Mapping[str, int]) -> int:
    """The value of a formula of size parameters, which are given by name. It may be negative."""
    if isinstance(extent, Const):
        return extent.value
    return evaluate(extent, {var: sizes[var.name] for var in variables(extent)})


def shape_at(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """A buffer's extents at some sizes. A negative one holds nothing."""
    return tuple(max(extent_at(extent, sizes), 0) for extent in buffer.shape)


def strides(buffer: Buffer) -> tuple[Expr, ...]:
    """How many elements apart neighbours along each axis are, before any swizzle. The buffer has no panels."""
    aligns = {axis: (factor, offset) for axis, factor, offset in buffer.layout.aligns}
    rules = Simplifier({})
    found: list[Expr] = []
    stride: Expr = ONE
    for axis in reversed(range(len(buffer.shape))):
        if axis in aligns:
            factor, offset = aligns[axis]
            stride = stride + (offset - stride) % factor
        found.append(rules.simplify(stride))
        stride = found[-1] * buffer.shape[axis]
    return tuple(found[::-1])


def in_panels(buffer: Buffer) -> Buffer:
    """A buffer as it is stored. If its layout has panels, they get an axis before the last two."""
    if not (width := buffer.layout.panel):
        return buffer
    *lead, rows, columns = buffer.shape
    shape = (*lead, (columns + width - 1) // width, rows, Const(width))
    return buffer.but(shape=shape, layout=Layout(swizzle=buffer.layout.swizzle))


def address(buffer: Buffer, indices: Sequence[Expr], swizzled: bool = True) -> Expr:
    """The offset of an element from the start of its buffer, in elements and unsimplified."""
    if width := buffer.layout.panel:
        buffer, indices = in_panels(buffer), (*indices[:-2], indices[-1] // width, indices[-2], indices[-1] % width)
    offset = sum((place * stride for place, stride in zip(indices, strides(buffer), strict=True)), start=ZERO)
    if buffer.layout.swizzle and swizzled:
        bits, low, high = buffer.layout.swizzle  # bits of the row flip bits of the column, to avoid bank conflicts
        span = 1 << low + bits  # what lies above it stays out of the xor, so that it can be an instruction's offset
        return offset // span * span + op("xor", offset % span, offset // (1 << high) % (1 << bits) * (1 << low))
    return offset


def footprint(buffer: Buffer, ranges: Ranges | None = None) -> int:
    """The most bytes that a buffer takes, with padding, while its size parameters are in their ranges."""
    buffer = in_panels(buffer)
    aligns = {axis: (factor, offset) for axis, factor, offset in buffer.layout.aligns}
    count = 1
    for axis in reversed(range(len(buffer.shape))):
        if axis in aligns:
            count += (aligns[axis][1] - count) % aligns[axis][0]
        count *= greatest(buffer.shape[axis], ranges or {})
    if buffer.layout.swizzle:
        bits, low, _ = buffer.layout.swizzle
        count += -count % (1 << low + bits)  # the swizzle may move an element anywhere within a span this long
    return count * buffer.dtype.bytes
