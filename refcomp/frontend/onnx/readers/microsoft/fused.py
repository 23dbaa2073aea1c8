"""Readers of activations, and of the matmuls and convolutions that onnxruntime has fused them into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

from refcomp import ops
from refcomp.frontend.networks import channels_first, channels_last
from refcomp.frontend.onnx.context import Ints, Reader, Value
from refcomp.frontend.onnx.readers.arithmetic import Gemm
from refcomp.frontend.onnx.readers.networks import Window
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import axis_of, floats, require, wide
from refcomp.spec.graph import leaves
from refcomp.spec.scalar import product
from refcomp.spec.tensor import Tensor

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Softmax": ("axis",),
    "Clip": ("min", "max"),
}
"""The standard operators that may be fused, with their parameters in the order of `activation_params`."""


class Convolution(Window, total=False):
    """The attributes of `Conv`."""

    group: int
    kernel_shape: Ints


class _ActivatedConv(Convolution, total=False):
    activation: str
    activation_params: Sequence[float]


class _Seed(TypedDict, total=False):
    seed: int


class _Product(TypedDict, total=False):
    alpha: float
    transA: int
    transB: int


class _Activated(_Product, total=False):
    activation: str
    activation_alpha: float
    activation_beta: float
    activation_gamma: float


class _ActivatedGemm(_Activated, total=False):
    beta: float


class _ActivatedMatMul(_Activated, total=False):
    activation_axis: int
    transBatchA: int
    transBatchB: int


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    """`x` and the terms that are given, added in the dtype that accumulates `x`."""
    total = wide(x)
    return sum((term.astype(total.dtype) for term in terms if term is not None), total)


def _activated(scope: Scope, x: Tensor, name: str, params: Mapping[str, object]) -> Tensor:
    """`x` through the standard operator of this name, if there is a name."""
    known = (not name or name in _ACTIVATIONS) and set(params) <= set(_ACTIVATIONS.get(name, ()))
    require(known, "activation.1", f"the activation {name!r} with the parameters {params} is not supported")
    if name == "Clip":
        return ops.clip(x, params.get("min"), params.get("max"))
    return scope.standard(name, x, outputs=1, **params)[0] if name else x


def Gelu(scope: Scope, x: Tensor) -> Tensor:
    return ops.gelu(x)


def BiasGelu(scope: Scope, x: Tensor, bias: Tensor) -> Tensor:
    return ops.gelu(plus(x, bias)).astype(x.dtype)


def FastGelu(scope: Scope, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(plus(x, bias), "tanh").astype(x.dtype)


def QuickGelu(scope: Scope, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    y = floats(x, "QuickGelu")
    return (y * ops.sigmoid(y if alpha == 1 else y * alpha)).astype(x.dtype)


def BiasSplitGelu(scope: Scope, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = ops.split(plus(x, bias), -1, [x.shape[-1] // 2] * 2)
    return (value * ops.gelu(gate)).astype(x.dtype)


def SwiGLU(
    scope: Scope,
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    limit: float = 0,
    round_activation: int = 0,
) -> Tensor:
    g, line = map(wide, ops.split(gate, -1, [gate.shape[-1] // 2] * 2) if up is None else (gate, up))
    if limit > 0:
        g, line = ops.minimum(g, limit), ops.clip(line, -limit, limit)
    g = QuickGelu(scope, g, alpha=activation_alpha)
    g = wide(g.astype(gate.dtype)) if round_activation else g
    return (g * (line + activation_beta if activation_beta else line)).astype(gate.dtype)


def BiasDropout(
    scope: Scope,
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    **seed: Unpack[_Seed],
) -> tuple[Tensor, Tensor]:
    y, mask = scope.standard("Dropout", plus(x, bias), ratio, training, outputs=2, **seed)
    return plus(y, residual).astype(x.dtype), mask


def BiasAdd(scope: Scope, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(x, bias, skip).astype(x.dtype)


def BiasSoftmax(scope: Scope, x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    axis = axis_of(axis, x.ndim)
    # Only the count of the bias's rows matters: each serves a run of rows of `x`, or they are taken in turn.
    width = product(x.shape[axis:])
    own = product(bias.shape, [width])
    repeats = product(x.shape[:axis], [own])
    rows = ops.reshape(x, (own, repeats, width) if is_inner_broadcast else (repeats, own, width))
    total = plus(rows, ops.reshape(bias, (own, 1, width) if is_inner_broadcast else (own, width)))
    return ops.reshape(ops.softmax(total).astype(x.dtype), x.shape)


def GemmFastGelu(scope: Scope, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return FastGelu(scope, ops.matmul(x, weight, wide(x).dtype), bias).astype(x.dtype)


def FusedMatMul(
    scope: Scope, a: Tensor, b: Tensor, *, transBatchA: int = 0, transBatchB: int = 0, **form: Unpack[_Product]
) -> Tensor:
    left, right = (ops.moveaxis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    return Gemm(scope, left, right, **form)


TransposeMatMul = FusedMatMul


def _then_activated(scope: Scope, reader: Reader, inputs: Sequence[Tensor | None], form: _Activated) -> Tensor:
    """What a reader gives for the attributes that are its own, through the activation that the others describe."""
    own = {name: value for name, value in form.items() if not name.startswith("activation")}
    params = {name.removeprefix("activation_"): value for name, value in form.items() if name.startswith("activation_")}
    (y,) = leaves(reader(scope, *inputs, **own), Tensor)
    return _activated(scope, y, form.get("activation", ""), params)


def FusedMatMulActivation(scope: Scope, a: Tensor, b: Tensor, **form: Unpack[_ActivatedMatMul]) -> Tensor:
    return _then_activated(scope, FusedMatMul, (a, b), form)


def FusedGemm(scope: Scope, a: Tensor, b: Tensor, c: Tensor | None = None, **form: Unpack[_ActivatedGemm]) -> Tensor:
    return _then_activated(scope, Gemm, (a, b, c), form)


def FusedConv(
    scope: Scope,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    **form: Unpack[_ActivatedConv],
) -> Tensor:
    activation, values = form.pop("activation", ""), form.pop("activation_params", ())
    names = _ACTIVATIONS.get(activation, ())
    params = {names[at] if at < len(names) else str(at): value for at, value in enumerate(values)}
    (y,) = scope.standard("Conv", x, weight, bias, **form)
    return _activated(scope, y if residual is None else y + residual, activation, params)


def NhwcFusedConv(
    scope: Scope,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    **form: Unpack[_ActivatedConv],
) -> Tensor:
    return channels_last(FusedConv(scope, channels_first(x), weight, bias, z and channels_first(z), **form))


def NhwcConv(
    scope: Scope, x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Unpack[Convolution]
) -> Tensor:
    return channels_last(scope.standard("Conv", channels_first(x), channels_first(weight), bias, **window)[0])


def MemcpyFromHost(scope: Scope, x: Value) -> Value:
    return x


MemcpyToHost = MemcpyFromHost
