"""Decompositions of the fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` infer with.

Torch has none. These give operators that have readers, and nothing in place, since the graph is already functional.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_PADDING = 1
"""The type of a mask that has a row for each sample. The others broadcast to the scores as they are."""


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x.flatten(0, 1), weight.t()).view(*x.shape[:2], weight.shape[0])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (_linear(*each).unflatten(2, (num_head, -1)).transpose(1, 2) for each in projections)
    scores = (q * (embed_dim // num_head) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:  # the fused operator takes a mask of floats as bool too
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    y = _linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return y, (weights.mean(1) if average_attn_weights else weights) if need_weights else y.new_empty(0)


def _encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _attention(x, x, x, embed_dim, num_heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = torch.nn.functional.gelu if use_gelu else torch.relu
        return _linear(activation(_linear(x, ffn_weight_1, ffn_bias_1)), ffn_weight_2, ffn_bias_2)

    for block, *affine in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            src = src + block(torch.layer_norm(src, [embed_dim], *affine, eps))
        else:
            src = torch.layer_norm(src + block(src), [embed_dim], *affine, eps)
    return src


DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
