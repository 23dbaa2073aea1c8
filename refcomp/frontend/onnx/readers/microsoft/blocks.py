"""Readers of the operators whose weights are quantised in blocks. The weights stay packed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Required, TypedDict, Unpack

import numpy as np

from refcomp import ops
from refcomp.frontend.onnx.readers.microsoft.fused import SwiGLU, plus
from refcomp.frontend.onnx.scope import Scope, refuse
from refcomp.graph.folding import constant_value
from refcomp.graph.rewrites.packed import slices
from refcomp.ops.base import axis_of, is_one, put, require, wide
from refcomp.spec.dtypes import F32, I64, U8
from refcomp.spec.scalar import Dim, ceil_div, product
from refcomp.spec.tensor import Tensor

_FP4 = [0.0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NF4 = [
    *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
]
_BNB_VALUES = [*_FP4, *(-value for value in _FP4)], _NF4
"""What the 16 codes of bitsandbytes stand for, by `quant_type`. NF4's are quantiles of the normal distribution."""


def _codes(data: Tensor, bits: int, axis: int, count: Dim) -> Tensor:
    """The first `count` of the unsigned integers that are packed along an axis."""
    refuse(bits=bits not in (2, 4, 8))
    data = ops.take_range(data, axis, 0, ceil_div(count, 8 // bits))
    return data if bits == 8 else ops.unpack(data, f"uint{bits}", put(data.shape, axis, count), axis)


def _by_columns(x: Tensor, count: int) -> Tensor:
    """Some stored rows as columns. The build transposes the bytes once, and a vector of weights is then one load."""
    return ops.transpose(ops.reshape(x, (count, -1)))


def _in_order_of_groups(
    a: Tensor, stored: Tensor, groups: Tensor, bits: int, size: int
) -> tuple[Tensor, Tensor] | None:
    """Both factors with their terms sorted by the block that each names, if that makes blocks of `size` again."""
    if (names := constant_value(groups)) is None:
        return None
    order, each = np.argsort(names, kind="stable"), 8 // bits
    if not np.array_equal(names[order], np.arange(len(names)) // size):
        return None
    # Plain arithmetic, since a build folds that, and would leave `unpack` to each call.
    fields = [
        ops.right_shift(ops.gather(stored, terms // each), (terms % each * bits).astype("u1")[:, None])
        & (1 << bits) - 1
        for terms in np.pad(order, (0, -len(order) % each)).reshape(-1, each).T
    ]
    packed = reduce(ops.bitwise_or, (ops.left_shift(field, at * bits) for at, field in enumerate(fields)))
    return ops.gather(a, order, -1), packed


def MatMulNBits(
    scope: Scope,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` 4 lets `a` round to int8. As in onnxruntime, only for constant weights with packed zeros."""
    refuse(weight_prepacked=weight_prepacked, bits=bits not in (2, 4, 8))
    if 0 in b.shape:  # a projection that is left out, as an adapter may be
        return plus(ops.full((*a.shape[:-1], N), 0, a.dtype), bias).astype(a.dtype)
    blocks = ceil_div(K, block_size)
    fits = b.dtype is U8 and product(b.shape) * 8 == N * blocks * block_size * bits
    require(fits, "blocks.1", f"{b} is not {N} by {K} weights of {bits} bits, in blocks of {block_size}")
    stored, steps = _by_columns(b, N), _by_columns(wide(scales), N)
    if zeros is None:
        zeros = ops.constant(1 << bits - 1, U8)
    else:
        zeros = _codes(_by_columns(zeros, N), bits, 0, blocks) if zeros.dtype is U8 else _by_columns(zeros, N)
    if accuracy_level == 4 and groups is None and zeros.dtype is U8 and not b.varies:
        y = ops.matmul_blocks(a, _codes(stored, bits, 0, blocks * block_size), steps, zeros, block_size)
        return plus(y, bias).astype(a.dtype)
    if groups is not None:  # GPTQ's reordered rows each name their block
        groups = ops.take_range(groups, 0, 0, K)
        if found := _in_order_of_groups(a, stored, groups, bits, block_size):
            a, stored = found
        else:
            (steps, zeros), block_size = (ops.gather(x, groups) if x.ndim else x for x in (steps, zeros)), 1
    weights = ops.dequantize_blocks(_codes(stored, bits, 0, K), steps, zeros, 0, block_size)
    return plus(ops.matmul(wide(a), weights), bias).astype(a.dtype)


class _Blocks(TypedDict, total=False):
    K: Required[int]
    block_size: Required[int]
    bits: int
    accuracy_level: int


def _projections(
    scope: Scope, a: Tensor, inputs: Sequence[Tensor], widths: Sequence[int], epsilon: float, form: _Blocks
) -> list[Tensor]:
    """Products of the RMS norm of `a` plus a residual, and then that sum.

    The `inputs` are the residual and the norm's scale, and then the weights, scales and bias of each product.
    """
    skip, gamma, *rest = inputs
    total = plus(a, skip)
    x = total if gamma is None else scope.standard("RMSNormalization", total, wide(gamma), epsilon=epsilon)[0]
    parts = zip(zip_longest(rest[::3], rest[1::3], rest[2::3]), widths, strict=True)
    products = [MatMulNBits(scope, x, b, scales, bias=bias, N=N, **form) for (b, scales, bias), N in parts]
    return [y.astype(a.dtype) for y in (*products, total)]


def MatMulNBitsQkv(
    scope: Scope, a: Tensor, *inputs: Tensor, Nq: int, Nkv: int, epsilon: float = 1e-6, **form: Unpack[_Blocks]
) -> tuple[Tensor, ...]:
    return tuple(_projections(scope, a, inputs, (Nq, Nkv, Nkv), epsilon, form))


def MatMulNBitsMlp(
    scope: Scope, a: Tensor, *inputs: Tensor, N: int, activation: str, epsilon: float = 1e-5, **form: Unpack[_Blocks]
) -> tuple[Tensor, Tensor]:
    refuse(activation=activation != "silu")
    gate, up, total = _projections(scope, a, inputs, (N, N), epsilon, form)
    return SwiGLU(scope, gate, up), total


def MatMulNBitsQLoRA(
    scope: Scope,
    a: Tensor,
    *inputs: Tensor,
    N: int,
    lora_bits: int = 8,
    lora_block_size: int = 32,
    **form: Unpack[_Blocks],
) -> Tensor:
    b, scales, down, down_scales, up, up_scales = inputs
    y, rank = (
        MatMulNBits(scope, a, b, scales, N=N, **form),
        int(product(down_scales.shape, [ceil_div(form["K"], lora_block_size)])),
    )
    if not product(up.shape):
        return y
    adapter = partial(MatMulNBits, scope, bits=lora_bits, block_size=lora_block_size)
    return y + adapter(adapter(a, down, down_scales, K=form["K"], N=rank), up, up_scales, K=rank, N=N)


def MatMulBnb4(
    scope: Scope,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """`training_mode` only keeps onnxruntime from holding on to the dequantised weights."""
    refuse(quant_type=quant_type not in (0, 1))
    lines = 1 if K % block_size else N  # a block may run on into the next row
    swapped = _by_columns(ops.left_shift(b, 4) | ops.right_shift(b, 4), lines)  # the first code is the high nibble
    values = ops.look_up(_codes(swapped, 4, 0, N * K // lines), _BNB_VALUES[quant_type])
    weights = ops.dequantize_blocks(values, _by_columns(wide(scales), lines), ops.constant(0, F32), 0, block_size)
    weights = weights if lines == N else ops.transpose(ops.reshape(weights, (N, K)))
    return ops.matmul(wide(a), weights if transB else ops.transpose(weights)).astype(a.dtype)


def GatherBlockQuantized(
    scope: Scope,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    format = scope.context.formats.get(scope.node.input[0])
    axis, along = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    refuse(gather_axis=not format and bits < 8 and axis in (along, data.ndim - 1))
    count, indices = data.shape[axis], indices.astype(I64)
    inside = (indices >= -count) & (indices < count)  # any other index gives zeros
    indices = ops.where(inside, ops.where(indices < 0, indices + count, indices), 0)
    size = block_size or int(data.shape[along])
    blocks = indices // size if axis == along else indices

    def picked(x: Tensor, at: Tensor, last: Dim) -> Tensor:
        """Slices of the data or of its zero points. Bytes are packed along the last axis, which has `last` codes."""
        if format:
            return ops.decode(slices(x, at, axis), format.name)
        rows = ops.gather(x, at, axis)
        return rows if bits == 8 else _codes(rows, bits, rows.ndim - 1, last)

    values = picked(data, indices, data.shape[-1] * 8 // bits)
    steps = wide(ops.gather(scales, blocks * 0 if is_one(scales.shape[axis]) else blocks, axis))
    usual = ops.constant(0 if format else 1 << bits - 1, values.dtype)
    zero = usual if zeros is None else picked(zeros, blocks, scales.shape[-1])
    if axis == along:
        y = ops.dequantize(values, steps, zero)
    else:
        along += indices.ndim - 1 if along > axis else 0
        steps = ops.expand(steps, put(values.shape, along, steps.shape[along]))
        y = ops.dequantize_blocks(values, steps, zero, along, size)
    return ops.where(ops.reshape(inside, (*inside.shape, *[1] * (data.ndim - axis - 1))), y, 0).astype(scales.dtype)
