"""Readers of normalisations, with the residual sums and embeddings that onnxruntime has fused into them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Required, TypedDict, Unpack

from refcomp import ops
from refcomp.frontend import networks as layouts
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.readers import networks
from refcomp.frontend.onnx.readers.microsoft.fused import plus
from refcomp.frontend.onnx.scope import Scope, refuse
from refcomp.ops.base import axis_of, wide
from refcomp.spec.dtypes import F32, I32
from refcomp.spec.tensor import Tensor


class _Rows(TypedDict, total=False):
    axis: int
    epsilon: float
    stash_type: int


class _Groups(TypedDict, total=False):
    groups: Required[int]
    activation: Required[int]
    channels_last: int
    epsilon: float


def LayerNormalization(
    scope: Scope, x: Tensor, scale: Tensor, bias: Tensor | None = None, **form: Unpack[_Rows]
) -> tuple[Tensor, ...]:
    # Unlike the standard operator of opset 17, this gives the dtype of its scale.
    y, *statistics = networks.LayerNormalization(scope, wide(x), scale, bias, **form)
    return y.astype(scale.dtype), *statistics


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return 1 / ops.sqrt(ops.reduce_mean(x * x, range(axis_of(axis, x.ndim), x.ndim), True) + epsilon)


def SimplifiedLayerNormalization(
    scope: Scope, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    y = networks.RMSNormalization(scope, x, scale, axis, epsilon, stash_type)
    return y, _inverse_rms(wide(x), axis, epsilon).astype(dtype_of(stash_type))


def SkipLayerNormalization(
    scope: Scope,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    y, *statistics = networks.LayerNormalization(scope, total, gamma, beta, epsilon=epsilon)
    return y.astype(x.dtype), *statistics, total.astype(x.dtype)


def SkipSimplifiedLayerNormalization(
    scope: Scope, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    y, inverse = SimplifiedLayerNormalization(scope, total, wide(gamma), epsilon=epsilon)
    return y.astype(x.dtype), ops.full(inverse.shape, 0, F32), inverse, total.astype(x.dtype)


def _embedded(
    rows: Sequence[Tensor | None], gamma: Tensor, beta: Tensor, mask: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The norm of the sum of some embeddings, how many tokens of each sample the mask keeps, and that sum."""
    words, *others = rows
    assert words is not None
    total = plus(words, *others)
    counts = ops.full(total.shape[:1], 0, I32) if mask is None else ops.reduce_sum(ops.equal(mask, 1).astype(I32), 1)
    return ops.layer_norm(total, gamma, beta, -1, epsilon).astype(gamma.dtype), counts, total.astype(gamma.dtype)


def EmbedLayerNormalization(
    scope: Scope,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    refuse(mask_index_type=mask_index_type not in (0, 1))  # 0 says only that nothing reads the counts
    places = ops.arange(ids.shape[1]) if position_ids is None else position_ids
    tables = (words, ids), (positions, places), (segments, segment_ids)
    return _embedded([table and ops.gather(table, at) for table, at in tables], gamma, beta, mask, epsilon)


def QEmbedLayerNormalization(
    scope: Scope,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *scales_and_zeros: Tensor,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    tables = (words, ids), (positions, ops.arange(ids.shape[1])), (segments, segment_ids)
    codes = [*(table and ops.gather(table, at) for table, at in tables), gamma, beta]
    parts = zip(codes, scales_and_zeros[:5], scales_and_zeros[5:], strict=True)
    *rows, scale, bias = (x and ops.dequantize(x, step, zero) for x, step, zero in parts)
    assert scale and bias
    return _embedded(rows, scale, bias, mask, epsilon)[:2]


def GroupNorm(scope: Scope, x: Tensor, gamma: Tensor, beta: Tensor, **form: Unpack[_Groups]) -> Tensor:
    refuse(activation=form["activation"] not in (0, 1))
    last, epsilon = form.get("channels_last", 1), form.get("epsilon", 1e-5)
    planes = wide(layouts.channels_first(x) if last else x)
    (y,) = scope.standard("GroupNormalization", planes, gamma, beta, num_groups=form["groups"], epsilon=epsilon)
    y = (y * ops.sigmoid(y) if form["activation"] else y).astype(x.dtype)
    return layouts.channels_last(y) if last else y


def SkipGroupNorm(
    scope: Scope,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    **form: Unpack[_Groups],
) -> tuple[Tensor, Tensor]:
    refuse(channels_last=form.get("channels_last") == 0)
    total = plus(x, ops.expand_dims(skip, (1, 2)) if skip.ndim == 2 else skip, bias)
    return GroupNorm(scope, total, gamma, beta, **form).astype(x.dtype), total.astype(x.dtype)
