"""Readers of matrix products and attention.

Torch flattens the batch axes around each product. Here the product takes the operands as they were before, so that the
views cancel, and what comes next can join its kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.networks import by_heads, by_tokens, hiding, repeated_heads, scaled_scores, unless_hidden
from refcomp.frontend.torch.call import Call, Ints, Operand, Readers, before, counting, equals, opmath, typed, viewed
from refcomp.ops.base import is_one, wide
from refcomp.spec.dtypes import BOOL
from refcomp.spec.graph import leaves
from refcomp.spec.scalar import Dim, as_dim, surely
from refcomp.spec.tensor import Tensor

reads = Readers()


def _unflattened(x: Tensor, kept: int) -> Tensor:
    """`x` before a view that joined all but its last `kept` axes."""
    source = before(x, ops.reshape)
    return source if source and source.ndim > x.ndim and source.buffer.shape[-kept:] == x.buffer.shape[-kept:] else x


def _unexpanded(x: Tensor, kept: int = 0) -> Tensor:
    """`x` before a broadcast that left its last `kept` axes alone."""
    source = before(x, ops.expand)
    return source if source and (not kept or source.buffer.shape[-kept:] == x.buffer.shape[-kept:]) else x


def _affine(call: Call, x: Tensor, y: Tensor, bias: Tensor | None, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`alpha * x @ y + beta * bias`, rounded once. With a `beta` of 0, even a NaN in the bias has no say."""

    def scaled(term: Tensor, factor: Operand) -> Tensor:
        return term if equals(factor, 1) else term * typed(factor, term.dtype)

    if bias is None:
        return ops.matmul(x, y, None if call.dtype is x.dtype else call.dtype)
    total = scaled(ops.matmul(x, y, wide(x).dtype), alpha)
    return (total if equals(beta, 0) else total + scaled(opmath(bias, call.dtype), beta)).astype(call.dtype)


@reads("mm mm.dtype mv dot vdot")
def mm(call: Call, x: Tensor, y: Tensor, *_: str) -> Tensor:
    return _affine(call, _unflattened(x, 1) if y.ndim == 2 else x, y, None)


@reads("_int_mm")
def int_mm(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return ops.matmul(_unflattened(x, 1), y, call.dtype)


@reads("addmm addmv")
def addmm(call: Call, bias: Tensor, x: Tensor, y: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    by_columns = y.ndim == 2 and all(map(is_one, bias.shape[:-1]))
    return _affine(call, _unflattened(x, 1) if by_columns else x, y, bias, beta, alpha)


@reads("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _affine(call, x, ops.transpose(weight), bias)


@reads("bmm bmm.dtype")
def bmm(call: Call, x: Tensor, y: Tensor, *_: str) -> Tensor:
    left, right = _unflattened(x, 2), _unflattened(y, 2)
    if left.buffer.shape[:-2] != right.buffer.shape[:-2]:
        left, right = x, y
    product = _affine(call, _unexpanded(left, 2), _unexpanded(right, 2), None)
    return ops.expand(product, (*left.shape[:-1], right.shape[-1]))


@reads("baddbmm")
def baddbmm(call: Call, bias: Tensor, x: Tensor, y: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _affine(call, x, y, bias, beta, alpha)


@reads("addbmm")
def addbmm(call: Call, bias: Tensor, x: Tensor, y: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    (batch, rows, depth), columns = x.shape, y.shape[2]
    left, right = ops.reshape(ops.moveaxis(x, 0, 1), (rows, batch * depth)), ops.reshape(y, (batch * depth, columns))
    return _affine(call, left, right, bias, beta, alpha)


@reads("_trilinear")
def trilinear(call: Call, *given: Tensor | Ints | int) -> Tensor:
    factors = [wide(x) for x in given if isinstance(x, Tensor)]
    *absent, summed = (axes for axes in given if isinstance(axes, tuple))
    labels = "abcdefghijklmnopqrstuvwxyz"[: factors[0].ndim + len(absent[0])]
    terms = ["".join(x for at, x in enumerate(labels) if at not in axes) for axes in (*absent, summed)]
    return ops.einsum(f"{','.join(terms[:-1])}->{terms[-1]}", factors)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, reach: Dim | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Attention over (batch, heads, tokens, size) and its scores. Query `i` sees the keys up to `i + reach`."""
    need(not dropout, "dropout draws from torch's generator")
    heads, scores = q.shape[1], scaled_scores(q, repeated_heads(k, q.shape[1]), scale)
    bias = None if reach is None else hiding(ops.arange(k.shape[2]) - counting(q.shape[2], 0, 2) <= reach, scores.dtype)
    if mask is not None:
        given = _unexpanded(mask)
        given = viewed(given, given.shape or [1])
        given = hiding(given, scores.dtype) if given.dtype is BOOL else given.astype(scores.dtype)
        bias = given if bias is None else bias + given
    scores = scores if bias is None else scores + bias
    weights = ops.softmax(scores)
    if bias is not None and (mask is not None or not surely(reach is not None and reach >= 0)):
        weights = unless_hidden(weights, bias)
    return ops.matmul(weights, repeated_heads(v, heads).astype(weights.dtype)).astype(q.dtype), scores


@reads("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, *, attn_mask: Tensor | None, scale: float
) -> tuple[Tensor, ...]:
    y, scores = _attend(q, k, v, attn_mask, dropout, 0 if causal else None, scale)
    if not call.wants(1):
        return (y,)
    totals = ops.logsumexp(scores, -1)
    return y, ops.where(ops.equal(totals, -math.inf), 0, totals)


@reads("_scaled_dot_product_flash_attention")
def flash_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, _: bool, *, scale: float | None
) -> Tensor:
    return _attend(q, k, v, None, dropout, as_dim(k.shape[2] - q.shape[2]) if causal else None, scale)[0]


@reads("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *form: float, scale: float | None
) -> Tensor:
    _, dropout, causal, *_ = form
    return _attend(q, k, v, mask, dropout, 0 if causal else None, scale)[0]


def _multi_head(
    call: Call, given: Sequence[Tensor], heads: int, params: Sequence[Tensor], mask: object, mask_type: object
) -> tuple[Tensor, Tensor]:
    """`nn.MultiheadAttention`'s fast path, and its weights. A mask hides where true, and is by sample if of type 1."""
    weight, bias, *projection = params
    parts = (ops.split(part, 0, [weight.shape[1]] * 3) for part in (weight, bias))
    q, k, v = (by_heads(linear(call, *operands), heads) for operands in zip(given, *parts, strict=True))
    scores = scaled_scores(q, k, None)
    if isinstance(mask, Tensor):
        by_sample = mask.ndim == 2 and mask_type == 1
        scores += hiding(~(ops.expand_dims(mask, (1, 2)) if by_sample else mask).astype(BOOL), scores.dtype)
    weights = ops.softmax(scores)
    return linear(call, by_tokens(ops.matmul(weights, v.astype(weights.dtype)).astype(q.dtype)), *projection), weights


@reads("_native_multi_head_attention")
def multi_head_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *rest: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    params, (mask, needs_weights, averaged, mask_type) = leaves(rest[:4], Tensor), rest[4:]
    y, weights = _multi_head(call, (q, k, v), heads, params, mask, mask_type)
    return y, ops.full([0], 0) if not needs_weights else ops.reduce_mean(weights, 1) if averaged else weights


@reads("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Tensor, _: int, heads: int, *rest: Tensor | float | None) -> Tensor:
    (uses_gelu, norm_first, epsilon), params = rest[4:7], leaves(rest[:-2], Tensor)

    def attend(y: Tensor) -> Tensor:
        return _multi_head(call, [y] * 3, heads, params[:4], *rest[-2:])[0]

    def feed_forward(y: Tensor) -> Tensor:
        return linear(call, (ops.gelu if uses_gelu else ops.relu)(linear(call, y, *params[8:10])), *params[10:])

    for block, norm in ((attend, params[4:6]), (feed_forward, params[6:8])):
        if norm_first:
            x = x + block(ops.layer_norm(x, *norm, -1, epsilon))
        else:
            x = ops.layer_norm(x + block(x), *norm, -1, epsilon)
    return x
