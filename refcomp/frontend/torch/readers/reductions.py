"""Readers of reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable

from refcomp import ops
from refcomp.frontend.networks import unless_hidden
from refcomp.frontend.torch.call import (
    Call,
    Ints,
    Operand,
    Reader,
    Readers,
    along,
    counting,
    equals,
    flat,
    literal,
    typed,
)
from refcomp.frontend.torch.readers.pointwise import is_nan
from refcomp.ops.base import Axes, axes_of, wide
from refcomp.spec.dtypes import BOOL, F64
from refcomp.spec.scalar import product
from refcomp.spec.tensor import Tensor

reads = Readers()
Dims = Ints | int | None


def _axes(x: Tensor, dims: Dims) -> Axes:
    """To torch, no dimensions mean all."""
    return None if dims == () or not x.ndim else dims


def _reducing(operator: Callable[..., Tensor], on_bools: Callable[..., Tensor] | None = None) -> Reader:
    def reader(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        chosen = on_bools if on_bools and call.dtype is BOOL else operator
        return chosen(typed(x, call.dtype), _axes(x, dims), keepdim)

    return reader


def _testing(operator: Callable[..., Tensor]) -> Reader:
    """For `any` and `all`, no dimensions mean none."""
    return lambda call, x, dims=None, keepdim=False: operator(x.astype(BOOL), dims if x.ndim else None, keepdim)


reads("sum sum.dim_IntList")(_reducing(ops.reduce_sum, ops.reduce_max))
reads("prod prod.dim_int")(_reducing(ops.reduce_prod, ops.reduce_min))
reads("mean mean.dim")(_reducing(ops.reduce_mean))
reads("amax max")(_reducing(ops.reduce_max))
reads("amin min")(_reducing(ops.reduce_min))
reads("logsumexp")(_reducing(ops.logsumexp))
reads("any any.dim any.dims")(_testing(ops.reduce_max))
reads("all all.dim all.dims")(_testing(ops.reduce_min))


def _place_of_extreme(largest: bool) -> Reader:
    def reader(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        return ops.arg_extreme(*along(flat(x) if dim is None else x, dim or 0), keepdim, largest)

    return reader


def _extreme(largest: bool) -> Reader:
    def reader(call: Call, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor | None]:
        best = (ops.reduce_max if largest else ops.reduce_min)(*along(x, dim), keepdim)
        return best, ops.arg_extreme(*along(x, dim), keepdim, largest) if call.wants(1) else None

    return reader


reads("argmax")(_place_of_extreme(True))
reads("argmin")(_place_of_extreme(False))
reads("max.dim")(_extreme(True))
reads("min.dim")(_extreme(False))


@reads("var.correction var_mean.correction")
def var_mean(call: Call, x: Tensor, dims: Dims, *, correction: Operand | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = axes_of(_axes(x, dims), x.ndim)
    mean, variance = ops.moments(x, axes)
    if not equals(correction, 0):
        count, lost = (
            typed(product(x.shape[axis] for axis in axes), F64),
            typed(1 if correction is None else correction, F64),
        )
        variance = variance * (count / ops.maximum(count - lost, 0)).astype(variance.dtype)
    return variance, mean


def p_norm(x: Tensor, p: float, axes: Axes, keepdim: bool = False) -> Tensor:
    """The norm of any order, which may be 0, negative or infinite."""
    if p == 0:
        return ops.reduce_sum(ops.not_equal(x, 0).astype(wide(x).dtype), axes, keepdim)
    if math.isinf(p):
        return (ops.reduce_max if p > 0 else ops.reduce_min)(ops.absolute(x), axes, keepdim)
    return ops.norm(x, axes, keepdim, p) if p > 0 else 1 / ops.norm(1 / wide(x), axes, keepdim, -p)


@reads("linalg_vector_norm")
def vector_norm(call: Call, x: Tensor, order: Operand, dims: Dims, keepdim: bool) -> Tensor:
    return p_norm(typed(x, call.dtype), literal(order, "the order"), _axes(x, dims), keepdim)


@reads("dist")
def dist(call: Call, x: Tensor, y: Tensor, order: Operand) -> Tensor:
    return p_norm(typed(x, call.dtype) - typed(y, call.dtype), literal(order, "the order"), None)


@reads("_cdist_forward")
def cdist(call: Call, x: Tensor, y: Tensor, order: float, *_: object) -> Tensor:
    return p_norm(ops.expand_dims(wide(x), -2) - ops.expand_dims(wide(y), -3), order, -1)


@reads("_pdist_forward")
def pdist(call: Call, x: Tensor, order: float) -> Tensor:
    above = counting(x.shape[0], 0, 2) < ops.arange(x.shape[0])
    return ops.gather(flat(cdist(call, x, x, order)), ops.true_positions(flat(above), call.shape[0]))


@reads("_softmax")
def softmax(call: Call, x: Tensor, dim: int, _: bool) -> Tensor:
    return ops.softmax(*along(x.astype(call.dtype), dim))


@reads("_log_softmax")
def log_softmax(call: Call, x: Tensor, dim: int, _: bool) -> Tensor:
    return ops.log_softmax(*along(x.astype(call.dtype), dim))


@reads("_safe_softmax")
def safe_softmax(call: Call, x: Tensor, dim: int, _: str | None) -> Tensor:
    scores = ops.moveaxis(*along(x.astype(call.dtype), dim), -1)
    return ops.moveaxis(unless_hidden(ops.softmax(scores), scores), -1, dim)


def _running(combine: str) -> Reader:
    return lambda call, x, dim: ops.accumulate(*along(typed(x, call.dtype), dim), combine)


reads("cumsum")(_running("add"))
reads("cumprod")(_running("mul"))
reads("logcumsumexp _logcumsumexp")(_running("logaddexp"))


def _running_extreme(combine: str) -> Reader:
    def reader(call: Call, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        y, axis = along(x.astype("uint8") if x.dtype is BOOL else x, dim)
        best = ops.accumulate(y, axis, combine)
        places = ops.where(ops.equal(y, best) | is_nan(y), counting(y.shape[axis], axis, y.ndim), 0)
        return best, ops.accumulate(places, axis, "max")

    return reader


reads("cummax")(_running_extreme("max"))
reads("cummin")(_running_extreme("min"))
