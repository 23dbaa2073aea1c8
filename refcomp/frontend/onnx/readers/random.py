"""Readers of the operators that draw random numbers. `frontend/onnx/streams.py` says where each draw starts."""

from __future__ import annotations

import math

from refcomp import ops
from refcomp.frontend.onnx.context import Ints
from refcomp.frontend.onnx.protos import dtype_of
from refcomp.frontend.onnx.scope import Scope
from refcomp.frontend.onnx.streams import start_and_key
from refcomp.graph.specialize import RANDOM_STATE
from refcomp.ops.base import Operator, Shape, floats, require, wide
from refcomp.spec.affine import greatest
from refcomp.spec.dtypes import F32, F64, I32, I64, DType
from refcomp.spec.scalar import as_expr
from refcomp.spec.tensor import Tensor


def _draw(scope: Scope, operator: Operator, shape: Shape, dtype: DType, seed: float | None) -> Tensor:
    """Numbers of a floating-point dtype, in float32 if that is narrower."""
    require(dtype.is_float, "dtype.2", f"{operator.name} needs floating point, not {dtype}")
    state = scope.env[RANDOM_STATE]
    assert isinstance(state, Tensor)
    return operator(shape, *start_and_key(state, seed, scope.path), F64 if dtype is F64 else F32)


def RandomUniform(
    scope: Scope, *, shape: Ints, dtype: int = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Tensor:
    return RandomUniformLike(scope, ops.full(shape, 0), dtype, low, high, seed)


def RandomUniformLike(
    scope: Scope, x: Tensor, dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Tensor:
    kind = dtype_of(dtype) if dtype else x.dtype
    share = _draw(scope, ops.random_uniform, x.shape, kind, seed)
    return (share * (high - low) + low).astype(kind)


def RandomNormal(
    scope: Scope, *, shape: Ints, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Tensor:
    return RandomNormalLike(scope, ops.full(shape, 0), dtype, mean, scale, seed)


def RandomNormalLike(
    scope: Scope, x: Tensor, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Tensor:
    kind = dtype_of(dtype) if dtype else x.dtype
    return (_draw(scope, ops.random_normal, x.shape, kind, seed) * scale + mean).astype(kind)


def Bernoulli(scope: Scope, odds: Tensor, dtype: int = 0, seed: float | None = None) -> Tensor:
    hits = _draw(scope, ops.random_uniform, odds.shape, odds.dtype, seed) < wide(odds)
    return hits.astype(dtype_of(dtype) if dtype else odds.dtype)


def Multinomial(
    scope: Scope, logits: Tensor, dtype: int = 0, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    require(
        logits.ndim == 2 and logits.shape[1] > 0, "multinomial.1", f"{logits} is not a row of classes for each sample"
    )
    y = floats(logits, "Multinomial")
    y = ops.where(ops.absolute(y) < math.inf, y, -math.inf)  # as in onnxruntime, only a finite logit can be drawn
    # Inverse transform sampling: the class is the count of running totals that a uniform point has passed.
    totals = ops.accumulate(ops.exp(y - ops.reduce_max(y, 1, True)).astype(F64), 1, "add")
    last = logits.shape[1] - 1
    points = _draw(scope, ops.random_uniform, (y.shape[0], sample_size), F64, seed) * ops.take_range(totals, 1, last, 1)
    passed = ops.full(points.shape, 0, I64)
    for bit in reversed(range(greatest(as_expr(last), {}).bit_length())):  # a binary search
        more = ops.minimum(passed + (1 << bit), last)
        passed = ops.where(ops.gather_elements(totals, ops.maximum(more - 1, 0), 1) <= points, more, passed)
    return passed.astype(dtype_of(dtype) if dtype else I32)


def Dropout(
    scope: Scope,
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | int | None = None,
    seed: int | None = None,
    is_test: int = 0,
) -> tuple[Tensor, Tensor]:
    flags = "bool" if scope.opset >= 10 else x.dtype
    training = int(not is_test) if scope.opset < 7 else training
    if training is None or not scope.number(training):
        return x, ops.full(x.shape, 1, flags)
    y, share = floats(x, "Dropout"), 0.5 if ratio is None else scope.number(ratio)
    require(0 <= share < 1, "dropout.1", f"the ratio {share} is not from 0 to below 1")
    kept = _draw(scope, ops.random_uniform, x.shape, x.dtype, seed) >= share
    return (y * kept.astype(y.dtype) / (1 - share)).astype(x.dtype), kept.astype(flags)
