"""The arithmetic of NVIDIA's tensor cores, bit for bit."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from refcomp.spec.dtypes import BF16, F16, F32, I8, I32, U8
from refcomp.spec.expr import Load
from refcomp.spec.ir import Instruction, Store
from refcomp.spec.node import find
from refcomp.support.errors import Error, TargetError
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments

_INSTRUCTIONS = ("wmma", "mma.sync", "wgmma")
_TYPES = {(a.numpy, c.numpy) for a, c in ((F16, F16), (F16, F32), (BF16, F32), (F32, F32), (I8, I32), (U8, I32))}


@dataclass(frozen=True)
class Rule:
    """How a card sums products: `block` at a time, each truncated `kept` bits below the largest exponent."""

    block: int
    kept: int


def rule(arch: str) -> Rule:
    """The rule of an architecture such as "sm_90", which alone has been held against a card."""
    found = re.fullmatch(r"sm_(\d{2,3})[af]?", arch) if isinstance(arch, str) else None
    if not found or int(found[1]) < 75:
        raise TargetError(f"no tensor-core rule for {arch!r}; there are rules for sm_75 and later")
    return Rule(8, 24) if int(found[1]) < 90 else Rule(16, 25)


@np.errstate(all="ignore")
@default_floats()
@check_arguments
def mma(a: np.ndarray, b: np.ndarray, c: np.ndarray, arch: str = "sm_90", instruction: str = "wmma") -> np.ndarray:
    """`c + a @ b` with a tensor core's bits. Leading axes broadcast, and float32 inputs are read as tf32."""
    try:
        a, b, c = np.asarray(a), np.asarray(b), np.asarray(c)
    except (ValueError, TypeError) as error:
        raise Error(f"mma needs three rectangular arrays on the host: {error}") from None
    card, shape = rule(arch), _result_shape(a, b, c)
    if instruction not in _INSTRUCTIONS:
        raise Error(f"unknown tensor-core instruction {instruction!r}; they are {', '.join(_INSTRUCTIONS)}")
    if a.dtype != b.dtype or (a.dtype, c.dtype) not in _TYPES:
        known = ", ".join(sorted(f"{inputs} into {total}" for inputs, total in _TYPES))
        raise Error(f"a tensor core cannot multiply {a.dtype} by {b.dtype} into {c.dtype}; it takes {known}")
    total = np.array(np.broadcast_to(c, shape))
    if c.dtype == np.int32:  # exact in float64 for any K below 2^37
        return total + (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)
    block, least = card.block, _least_exponent(a)
    if a.dtype == np.float32:
        block = 4 if instruction == "wmma" else card.block // 2
        # tf32 keeps 10 bits of the fraction. The low 13 are dropped, not rounded.
        a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
    # With K in front, a term of the sum is a slice, and a block's terms broadcast against the total.
    a, b = (x.reshape((1,) * (len(shape) - x.ndim) + x.shape) for x in (a, b))
    left = np.moveaxis(a, -1, 0)[..., :, None].astype(np.float64, order="C")
    right = np.moveaxis(b, -2, 0)[..., None, :].astype(np.float64, order="C")
    for k in range(0, len(left), block):
        total = _add_block(left[k : k + block], right[k : k + block], total, least, card.kept)
    return total


def transposed_operands(instruction: Instruction) -> list[bool]:
    """For A, B and C of an instruction that means `C += A @ B`, whether its body reads the tile column by column."""
    store = find(instruction.body, Store)[-1]
    a, b, c = (next(x.indices for x in find(store, Load) if x.buffer == param) for param in instruction.body.params)
    row, (depth,) = store.indices[0], set(a) - set(store.indices)
    return [a[0] != row, b[0] != depth, c[0] != row]


def _result_shape(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[int, ...]:
    if min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-2]:
        with suppress(ValueError):
            return np.broadcast_shapes((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1]), c.shape)
    raise Error(f"mma needs shapes (..., M, K), (..., K, N) and (..., M, N), not {a.shape}, {b.shape} and {c.shape}")


def _least_exponent(x: np.ndarray) -> int:
    return -14 if x.dtype == np.float16 else -126


def _exponents(x: np.ndarray, least: int) -> np.ndarray:
    """Each element's exponent. A zero's is so low that it never counts."""
    return np.where(x == 0, -1000, np.maximum(np.frexp(x)[1] - 1, least)).astype(np.int16)


def _add_block(left: np.ndarray, right: np.ndarray, c: np.ndarray, least: int, kept: int) -> np.ndarray:
    """One block of products added to `c`. float64 holds every step exactly, and carries infinities and NaN along."""
    wide = c.astype(np.float64)
    # The adder aligns every term to the largest exponent, keeps `kept` bits below it, and truncates the rest. A
    # product's exponent is the sum of its factors', before any normalisation.
    floor = (4 if c.dtype == np.float16 else -108) - kept
    largest = (_exponents(left, least) + _exponents(right, least)).max(axis=0, initial=floor)
    scale = np.ldexp(1.0, kept - np.maximum(largest, _exponents(wide, _least_exponent(c))))
    total = np.trunc(wide * scale)
    step = max(1, (1 << 16) // max(c.size, 1))  # as many terms at once as stay in the cache
    for k in range(0, len(left), step):
        terms = left[k : k + step] * right[k : k + step] * scale
        total += np.trunc(terms, out=terms).sum(axis=0)
    total /= scale
    rounded = total.astype(c.dtype)
    bits = rounded.view(f"i{c.itemsize}")
    if c.dtype == np.float32:
        bits -= (np.abs(rounded) > np.abs(total)) & (np.abs(total) < 2.0**128)  # toward zero
    # A zero is always positive, and there is one NaN.
    bits[rounded == 0] = 0
    bits[np.isnan(total)] = np.iinfo(bits.dtype).max
    return rounded
