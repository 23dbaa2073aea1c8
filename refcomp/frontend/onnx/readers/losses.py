"""Readers of the losses. ONNX's function bodies would refuse a batch with no samples."""

from __future__ import annotations

from typing import TypedDict, Unpack

from refcomp import ops
from refcomp.frontend.onnx.scope import Scope
from refcomp.ops.base import floats, put, require, wide
from refcomp.spec.tensor import Tensor


class _Form(TypedDict, total=False):
    ignore_index: int
    reduction: str


def NegativeLogLikelihoodLoss(
    scope: Scope, x: Tensor, labels: Tensor, weights: Tensor | None = None, **form: Unpack[_Form]
) -> Tensor:
    ignore_index, reduction = form.get("ignore_index"), form.get("reduction", "mean")
    require(reduction in ("none", "sum", "mean"), "loss.1", f"there is no reduction {reduction!r}")
    require(x.ndim > 1 and labels.shape == put(x.shape, 1), "loss.2", f"{labels} is not one label for each row of {x}")
    y, labels = floats(x, "a loss"), labels.astype("int64")
    counted = ops.full(labels.shape, 1, "bool") if ignore_index is None else ops.not_equal(labels, ignore_index)
    labels = ops.where(counted, labels, 0)  # an ignored label need not be a class, and must not trap
    shares = counted.astype(y.dtype) if weights is None else ops.where(counted, ops.gather(wide(weights), labels), 0)
    chosen = ops.squeeze(ops.gather_elements(y, ops.expand_dims(labels, 1), 1), 1)
    losses = ops.where(counted, -chosen * shares, 0)
    if reduction != "none":
        losses = ops.reduce_sum(losses) / ops.reduce_sum(shares) if reduction == "mean" else ops.reduce_sum(losses)
    return losses.astype(x.dtype)


def SoftmaxCrossEntropyLoss(scope: Scope, x: Tensor, *inputs: Tensor, **form: Unpack[_Form]) -> tuple[Tensor, Tensor]:
    logs = ops.log_softmax(wide(x), 1)
    return NegativeLogLikelihoodLoss(scope, logs, *inputs, **form).astype(x.dtype), logs.astype(x.dtype)
