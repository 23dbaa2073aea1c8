"""Turns packed codes into floats by their bits. A card converts integers more slowly than its memory gives them."""

from __future__ import annotations

from refcomp.spec.affine import interval
from refcomp.spec.dtypes import F32, I32, INDEX, U8
from refcomp.spec.expr import Const, Expr, Op, bitcast, cast, const, op
from refcomp.spec.ir import Func
from refcomp.spec.node import Node, rewrite

_BIAS, _FRACTION = 127, 23


def _field(code: Expr) -> tuple[Expr, Expr] | None:
    """For `(byte >> shift) & mask`, with a shift below 8: the code's bits where they stand, and the shift."""
    match code:
        case Op("cast", (Op("and", (Op("shr", (byte, Op("cast", (places,)) as shift)), Const(mask) as bits)),)):
            if byte.dtype is I32 and places.dtype is INDEX and 0 <= mask <= U8.highest:
                least, most = interval(places, {})
                return (op("and", byte, op("shl", bits, shift)), shift) if least >= 0 and most < U8.bits else None
    return None


def _by_bits(node: Node) -> Expr | None:
    match node:
        case Op("cast", (Op("sub", (Op("cast", (code,)), Op("cast", (zero,)))) as steps,)) if node.dtype is F32:
            if steps.dtype is I32 and code.dtype is zero.dtype is U8 and (field := _field(code)):
                bits, shift = field
                power = op("shl", const(_BIAS + _FRACTION, I32) - shift, const(_FRACTION, I32))
                own, other = (bitcast(op("or", x, power), F32) for x in (bits, op("shl", cast(zero, I32), shift)))
                return own - other
    return None


def convert_codes(func: Func) -> Func:
    """`float32(code - zero)` as a difference of two floats, each of which is 2^(23 - shift) plus one of the two.

    At that exponent bit `shift` of the fraction is worth 1, so a code needs one mask and no shift. All of it is exact.
    """
    return rewrite(func, _by_bits)
