"""Readers of the int8 operators that the transformer optimiser writes for cuBLASLt. None has a zero point."""

from __future__ import annotations

from typing import Required, TypedDict, Unpack

from refcomp import ops
from refcomp.frontend.networks import by_heads, by_tokens, hiding
from refcomp.frontend.onnx.context import Ints
from refcomp.frontend.onnx.readers.microsoft.attention import kept_keys
from refcomp.frontend.onnx.readers.microsoft.fused import plus
from refcomp.frontend.onnx.scope import Scope, refuse
from refcomp.spec.dtypes import F32, I8, I32
from refcomp.spec.tensor import Tensor

_BY_COLUMNS, _BY_ROWS = 0, 1
"""cuBLASLt's plain orders. Its others are tiles."""


class _Attention(TypedDict, total=False):
    num_heads: Required[int]
    order_input: Required[int]
    order_weight: Required[int]
    order_output: Required[int]
    unidirectional: int


def _coded(y: Tensor, scale: Tensor) -> Tensor:
    return ops.quantize(y, scale, ops.constant(0, I8))


def _product(x: Tensor, x_scale: Tensor, y: Tensor, y_scale: Tensor) -> Tensor:
    return ops.matmul(x, y, I32).astype(F32) * (x_scale * y_scale)


def _weights(stored: Tensor) -> Tensor:
    """A matrix that has its own shape, but whose elements are stored column by column."""
    *batch, rows, columns = stored.shape
    return ops.moveaxis(ops.reshape(stored, (*batch, columns, rows)), -1, -2)


def QOrderedGelu(
    scope: Scope, x: Tensor, x_scale: Tensor, scale: Tensor, *, order_X: int = _BY_ROWS, order_Y: int = _BY_ROWS
) -> Tensor:
    refuse(order_Y=order_Y != order_X)
    return _coded(ops.gelu(x.astype(F32) * x_scale), scale)


def QOrderedLayerNormalization(
    scope: Scope, x: Tensor, *params: Tensor, order_X: int = 1, order_Y: int = 1, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    refuse(order_X=order_X != _BY_ROWS, order_Y=order_Y != _BY_ROWS)
    x_scale, gamma, beta, scale = params
    y, *_ = scope.standard("LayerNormalization", x.astype(F32) * x_scale, gamma, beta, axis=axis, epsilon=epsilon)
    return _coded(y, scale)


def QOrderedMatMul(scope: Scope, *inputs: Tensor, order_A: int, order_B: int, order_Y: int) -> Tensor:
    refuse(order_A=order_A != _BY_ROWS, order_B=order_B != _BY_COLUMNS, order_Y=order_Y != _BY_ROWS)
    a, a_scale, b, b_scale, scale, *more = inputs
    refuse(ninth_input=len(more) > 3)
    bias, c, c_scale = map(dict(enumerate(more)).get, range(3))
    return _coded(plus(_product(a, a_scale, _weights(b), b_scale), bias, c and c.astype(F32) * c_scale), scale)


def QOrderedAttention(
    scope: Scope, x: Tensor, x_scale: Tensor, *inputs: Tensor, qkv_hidden_sizes: Ints = (), **form: Unpack[_Attention]
) -> Tensor:
    """The `inputs` start with threes, for queries, keys and values: scales, weights, weights' scales, and biases."""
    orders = form["order_input"], form["order_weight"], form["order_output"]
    refuse(order=orders != (_BY_ROWS, _BY_COLUMNS, _BY_ROWS), unidirectional=form.get("unidirectional"))
    refuse(past=any(inputs[16:17]), attention_bias=any(inputs[17:]))
    refuse(qkv_hidden_sizes=qkv_hidden_sizes and [*qkv_hidden_sizes] != [weight.shape[1] for weight in inputs[3:6]])

    def projected(scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor) -> Tensor:
        return by_heads(_coded(_product(x, x_scale, _weights(weight), weight_scale) + bias, scale), form["num_heads"])

    (q, k, v), (q_scale, k_scale, v_scale) = (projected(*inputs[at:12:3]) for at in range(3)), inputs[:3]
    score_scale, weight_scale, scale = inputs[12:15]
    scores = _coded(_product(q, q_scale, ops.moveaxis(k, -1, -2), k_scale), score_scale)
    scores = scores.astype(F32) * (score_scale * int(q.shape[-1]) ** -0.5)
    for mask in filter(None, inputs[15:16]):
        scores += hiding(kept_keys(mask, q.shape[0], k.shape[2]), F32)
    return by_tokens(_coded(_product(_coded(ops.softmax(scores), weight_scale), weight_scale, v, v_scale), scale))
