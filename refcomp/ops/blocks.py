"""Products with weights that are quantised in blocks, and the panels in which a CPU keeps packed weights."""

from __future__ import annotations

from refcomp.ops import te
from refcomp.ops.base import floats, operator, require, spread, wide
from refcomp.ops.movement import pad, reshape
from refcomp.spec.dtypes import F32, I8, I32, U8, U32
from refcomp.spec.instructions.packed_dots import code_in, shift_of
from refcomp.spec.scalar import Reduction, Scalar, as_expr, ceil_div
from refcomp.spec.tensor import Tensor

LARGEST_BLOCK = 1 << 16
"""So many products of a uint8 and an int8 fit in int32."""
TINY = 2.0**-64


def _quantized(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The int8 codes of each block of a row, and what one of them is worth. Blocks go first, so rows lie together."""
    *rows, depth = x.shape
    blocks = ceil_div(depth, size)
    x = reshape(pad(x, [*[(0, 0)] * len(rows), (0, blocks * size - depth)]), (*rows, blocks, size))
    k = te.reduce_axis((0, size), "k")
    # Magnitudes are in the order of their bits, with NaN last.
    bits = te.compute(x.shape[:-1], lambda *at: te.max(te.reinterpret(I32, abs(x[(*at, k)])), k), "peaks")

    def code(block: Scalar, *at: Scalar) -> Scalar:
        # 127 over a tiny peak would overflow, and a power of two on both sides changes no code. Where the product is
        # NaN the code is 0: the step is then 0 for a block of zeros, and otherwise carries the NaN or the infinity.
        peak = te.reinterpret(F32, bits[(*at[:-1], block)])
        boost = te.select(peak < TINY, 1 / TINY, 1.0)
        return te.round(x[(*at[:-1], block, at[-1])] * boost * (127 / (peak * boost))).astype(I8)

    steps = te.compute((blocks, *rows), lambda block, *at: te.reinterpret(F32, bits[(*at, block)]) / 127, "steps")
    return te.compute((blocks, *rows, size), code, "codes"), steps


@operator
def matmul_blocks(x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor, size: int) -> Tensor:
    """`x @ dequantize_blocks(codes, scale, zero, 0, size)` in float32, after `x` is rounded to int8 in the same blocks.

    The codes fill whole blocks. [Products in blocks](#products-in-blocks) has the arithmetic.
    """
    fits = x.ndim > 0 and codes.ndim == 2 and 0 < size <= LARGEST_BLOCK and codes.dtype is zero.dtype is U8
    fits = fits and scale.shape == (ceil_div(x.shape[-1], size), codes.shape[1]) and zero.shape in ((), scale.shape)
    whole = fits and codes.shape[0] == scale.shape[0] * size and wide(scale).dtype is F32
    require(whole, "matmul_blocks.1", f"{codes}, {scale} and {zero} are not bytes in whole blocks of {size} for {x}")
    terms, steps = _quantized(floats(x, "matmul_blocks").astype(F32), size)
    rows, (blocks, columns) = x.shape[:-1], scale.shape
    k, block = te.reduce_axis((0, size), "k"), te.reduce_axis((0, blocks), "block")

    def dot(*at: Scalar) -> Reduction:
        *row, block, column = at
        return te.dot(terms[(block, *row, k)].astype(I32), codes[block * size + k, column].astype(I32), k)

    # The zero point comes off once for each block, as `zero * sum(terms)`. With one zero point, no column repeats that.
    shared = 1 if zero.ndim else zero[()].astype(I32)
    sums = te.compute(steps.shape, lambda *at: te.sum(terms[(*at, k)].astype(I32), k), "sums")
    offsets = te.compute(steps.shape, lambda *at: sums[at] * shared, "offsets")
    dots = te.compute((*rows, blocks, columns), dot, "dots")

    def element(*at: Scalar) -> Reduction:
        *row, column = at
        own = zero[spread(zero.shape, (block, column))].astype(I32) if zero.ndim else 1
        exact = dots[(*row, block, column)] - offsets[(block, *row)] * own
        # The product of the two scales could overflow or vanish where the term does not, so it is never formed.
        return te.dot(exact.astype(F32) * wide(scale[block, column]), steps[(block, *row)], block)

    return te.compute((*rows, columns), element, "matmul_blocks")


@operator
def to_panels(x: Tensor, lanes: int, streams: int = 1, bits: int = 0) -> Tensor:
    """A matrix as panels of `lanes` columns, which are dealt to `streams` in turn: `[streams, turns, rows, lanes]`.

    With `bits`, its bytes hold codes that are packed down each column, and the result has uint32 words of those.
    """
    fits = x.ndim == 2 and lanes > 0 and streams > 0 and (not bits or (bits in (2, 4, 8) and x.dtype is U8))
    require(fits, "panels.1", f"{x} makes no {streams} streams of panels with {lanes} columns and codes of {bits} bits")
    (rows, columns), height = x.shape, 4 if bits else 1
    x = pad(x, [(0, -rows % height), (0, -columns % (lanes * streams))])

    def element(stream: Scalar, turn: Scalar, row: Scalar, lane: Scalar) -> Scalar:
        column = (turn * streams + stream) * lanes + lane
        if not bits:
            return x[row, column]
        word, each = te.const(0, U32), 8 // bits
        for place in range(4 * each):
            code = x[row * 4 + place // each, column].astype(U32) >> place % each * bits & (1 << bits) - 1
            word |= code << Scalar(shift_of(as_expr(place), bits))
        return word

    return te.compute((streams, x.shape[1] // (lanes * streams), x.shape[0] // height, lanes), element, "to_panels")


@operator
def from_panels(panels: Tensor, rows: int, bits: int = 0, columns: Tensor | None = None) -> Tensor:
    """The first `rows` of the matrix that `to_panels` took, with a uint8 for each code and zeros past its last column.

    With `columns`, it gives only those, each along the last axis.
    """
    each = 32 // bits if bits else 1
    fits = panels.ndim == 4 and (not bits or (bits in (2, 4, 8) and panels.dtype is U32))
    require(fits and rows <= panels.shape[2] * each, "panels.2", f"{panels} is no panels of {rows} rows of {bits} bits")
    streams, turns, _, lanes = panels.shape

    def element(row: Scalar, column: Scalar) -> Scalar:
        stored = panels[column // lanes % streams, column // (lanes * streams), row // each, column % lanes]
        return Scalar(code_in(stored.expr, row.expr, bits)) if bits else stored

    if columns is None:
        return te.compute((rows, streams * turns * lanes), element, "from_panels")
    return te.compute((*columns.shape, rows), lambda *at: element(at[-1], columns[at[:-1]]), "from_panels")
